"""What must be known of a model type to write it as GGUF, and to read it back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from lazyckpt.namings.checked import Settings
from lazyckpt.namings.gguf.rules import outer_weights
from lazyckpt.namings.naming import WeightRule

Derived: TypeAlias = Callable[[Settings], Any]


class Key(NamedTuple):
    """A GGUF key, and the setting of the config that it stores."""

    gguf: str
    """Without the architecture's name before it."""
    setting: str
    kind: type = int
    absent: Any = None
    """What llama.cpp assumes without it."""
    is_nullable: bool = False
    """Whether the key is left out, or zero, for a setting of None."""


_RMS_EPSILON = Key("attention.layer_norm_rms_epsilon", "rms_norm_eps", float)


def common_keys(epsilon: Key = _RMS_EPSILON) -> Sequence[Key]:
    """The GGUF metadata keys that every decoder has, such as `block_count`. `epsilon` is the key for its norms."""
    return (
        Key("block_count", "num_hidden_layers"),
        Key("context_length", "max_position_embeddings"),
        Key("embedding_length", "hidden_size"),
        Key("attention.head_count", "num_attention_heads"),
        epsilon,
        Key("vocab_size", "vocab_size"),
    )


@dataclass(frozen=True)
class GgufArchitecture:
    """How one model type's weights and settings map to a GGUF's tensors and keys."""

    name: str
    """`general.architecture`."""
    model_class: str
    rules: Sequence[WeightRule]
    """The weights of each layer, without the layer's prefix."""
    keys: Sequence[Key] = ()
    """The settings that it stores besides `common_keys`."""
    common_keys: Sequence[Key] = field(default_factory=common_keys)
    outer: Sequence[WeightRule] = field(default_factory=outer_weights)
    """The weights outside the layers."""
    layers: str = "model.layers"
    """The module that holds the layers in transformers."""
    derived: Mapping[str, Derived] = field(default_factory=dict)
    """Keys that follow from the settings."""
    recovered: Mapping[str, Derived] = field(default_factory=dict)
    """Settings that follow from the keys."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """Settings that llama.cpp has built in: a value, or a function of the others. A model that differs is refused."""
    flags: Mapping[str, str] = field(default_factory=dict)
    """Settings that are true if some layer has this tensor."""
    ropes: Sequence[str] = ("default", "linear", "yarn")
    """The types of RoPE that llama.cpp follows for it. Empty for a model without RoPE."""
    is_tied: bool | None = None
    """Whether llama.cpp needs the head to be the embedding, or to be a tensor of its own. None if it takes either."""
    ignores_window: bool = False
    """Whether llama.cpp attends to all earlier tokens, whatever `sliding_window` says."""
    obstacle: Callable[[Settings], tuple[str, str] | None] = lambda settings: None
    """Why llama.cpp would fail on a model of these settings, and the remedy."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Other spellings of a part of a weight's name."""
