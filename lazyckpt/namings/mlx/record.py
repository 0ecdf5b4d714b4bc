"""The records that describe a model type to mlx-lm, and the table of what its code for that type reads."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

from lazyckpt.architectures.configs import Config
from lazyckpt.architectures.transformers_table import table_line
from lazyckpt.namings.naming import WeightRule

if TYPE_CHECKING:
    from lazyckpt.namings.mlx.translation import Translation

CODE_TABLE = Path(__file__).with_name("mlx_lm.json")
"""Written by `python -m tools.mlx_table`."""

Translator: TypeAlias = Callable[["Translation"], None]
"""Restates some of transformers' settings as the config keys that mlx-lm reads, or objects to their values."""


@dataclass(frozen=True)
class Code:
    """What mlx-lm's source for one model type shows: the config keys that it takes, and its modules' names."""

    required: Sequence[str]
    """The keys without which it cannot load a model."""
    defaults: Mapping[str, Any]
    """The other keys, each with the value that it takes when a config has none."""
    unread: Sequence[str]
    """The keys that it takes and never uses."""
    names: Sequence[str]
    """Each word that may stand between the dots of a weight's name."""

    @property
    def keys(self) -> list[str]:
        return [*self.required, *self.defaults]

    def reads(self, key: str) -> bool:
        return (key in self.defaults or key in self.required) and key not in self.unread


@functools.lru_cache(maxsize=32)
def code_of(name: str) -> Code:
    """Looks up what mlx-lm's source shows for the `MlxModel` of this name."""
    return Code(**table_line(CODE_TABLE, name))


class Prefix(NamedTuple):
    """How the names of one part of a model, such as its vision tower, begin in MLX and in transformers."""

    pattern: str
    """A regular expression for each way in which checkpoints spell it."""
    in_mlx: str
    in_transformers: str


@dataclass(frozen=True)
class MlxModel:
    """How mlx-lm runs one type of language model. The defaults suit a model that is shaped like Llama.

    A setting that mlx-lm reads is taken to be followed. Any other must have transformers' default value.
    """

    source: str = ""
    """mlx-lm's module, as `module` or `module:ConfigClass`, if it is not named after the model type."""
    config_type: str = ""
    """The model type as which transformers reads the config, if that is not the record's own name."""
    translators: Sequence[Translator] = ()
    fixed: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    """Settings that are followed only at these values."""
    inert: str = ""
    """The keys whose values change the results of neither library, with spaces between."""
    ropes: Sequence[str] | None = None
    """The values of `rope_type` that it follows. None for all the usual ones, if it reads `rope_scaling`."""
    head: Literal["tied", "either"] | None = None
    """Whether the output head must, or may, be the embedding. None: it may if mlx-lm reads `tie_word_embeddings`."""
    restore: Callable[[Config], Config] = lambda section: section
    """Rewrites the keys of an MLX folder's config that transformers would understand differently."""

    embedding_name: str = "model.embed_tokens.weight"
    head_name: str = "lm_head.weight"
    prefixes: Sequence[Prefix] = ()
    rules: Sequence[WeightRule] = ()
    """The weights that mlx-lm renames or rearranges, apart from experts and latent attention."""
    experts: tuple[str, str] = ("experts", "switch_mlp")
    """The module that holds a layer's experts, in transformers' checkpoints and in mlx-lm."""
    fuses_experts: bool = False
    """Whether transformers reads the experts only as 3-D `gate_up_proj` and `down_proj`."""
    wrapper: str = ""
    """The multimodal model type under which alone mlx-lm knows this language model."""


@dataclass(frozen=True)
class MlxMultimodal:
    """How one type of multimodal model lies in an MLX folder. mlx-vlm runs all of it, and mlx-lm its language model."""

    languages: Mapping[str, str]
    """For each model type that its `text_config` may have, the usual one first, the name of the `MlxModel`."""
    prefixes: Sequence[Prefix]
    rules: Sequence[WeightRule] = ()
    """The towers' weights that mlx-vlm rearranges."""
    fixed: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    """The towers' settings, by dotted key, that mlx-vlm follows only at these values."""
    stores_head: bool = False
    """Whether the output head must be stored even if it is tied to the embedding."""
    complete: Callable[[Config], Config] = lambda config: config
    """Adds the keys that the engines look for in other places than transformers does."""
    has_text_class: bool = True
    """Whether transformers reads these weights of the language model without the rest."""
