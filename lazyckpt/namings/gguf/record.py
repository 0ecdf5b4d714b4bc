"""What must be known of a model type to write it as GGUF, and to read it back."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from lazyckpt.graph.device import HostArray
from lazyckpt.namings.checked import Settings
from lazyckpt.namings.gguf.rules import outer_weights
from lazyckpt.namings.naming import WeightRule

Derived: TypeAlias = Callable[[Settings], Any]

TENSOR_NAMES = "tensor names"
"""Under this entry, the keys that `GgufArchitecture.recovered` is given also hold the names of the file's tensors."""
VECTORS = "vectors"
"""Under this entry, they hold the values of the file's tensors that follow from settings, such as `rope_freqs`."""
STATED_WINDOW = "stated sliding_window"
"""Under this entry, the settings keep the config's `sliding_window` even if no layer slides."""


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


class Limit(NamedTuple):
    """A condition on a config setting, beyond which llama.cpp fails or computes something else than transformers."""

    setting: str
    needed: str
    """The condition in words that follow the setting's name, such as "of at most 4"."""
    holds: Callable[[Settings], bool]


class Wrapper(NamedTuple):
    """The multimodal model that holds a language model for which transformers has no class of its own."""

    model_type: str
    prefixes: Mapping[str, str]
    """For the start of a weight's name in a text-only model, such as `model.`, the start that it has there."""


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
    """How one model type's weights and settings map to a GGUF's tensors and keys.

    A model is written only if its keys and tensor names give its settings back. So a setting that the record does not
    mention must have transformers' default, and any other value is refused.
    """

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
    respelled: Callable[[Settings], Mapping[str, Any]] = lambda stated: {}
    """Settings that transformers takes from other spellings. It is given the stated config over the defaults."""
    by_layer: Mapping[str, Callable[[Settings], Sequence[int]]] = field(default_factory=dict)
    """Sizes in the weights' shapes that differ from layer to layer."""
    unused: Sequence[WeightRule] = ()
    """Weights of a layer that published files hold, though neither transformers nor llama.cpp uses them."""
    in_keys: Sequence[WeightRule] = ()
    """A layer's short vectors of integers that a GGUF holds as keys. `stored` names the key."""
    shards: Callable[[Settings], Sequence[tuple[WeightRule, range]]] = lambda settings: ()
    """The weights that are blocks of rows of one GGUF tensor. Each has the whole tensor's shape, and its own rows."""
    vectors: Callable[[Settings], Mapping[str, HostArray]] = lambda settings: {}
    """Tensors that llama.cpp needs and transformers lacks, as they follow from the settings."""
    vector_names: Sequence[str] = ()
    """Their names, apart from RoPE's. A `*` stands for any text."""
    implied: Mapping[str, Derived] = field(default_factory=dict)
    """Settings that transformers works out from the others when the config omits them, or has None."""
    derived: Mapping[str, Derived] = field(default_factory=dict)
    """Keys that follow from the settings. One whose value is None is left out."""
    recovered: Mapping[str, Derived] = field(default_factory=dict)
    """Settings that follow from the keys."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """Settings that llama.cpp has built in: a value, or a function of the others. A model that differs is refused."""
    flags: Mapping[str, str] = field(default_factory=dict)
    """Settings that are true if some layer has this tensor."""
    limits: Sequence[Limit] = ()
    inert: Sequence[str] = ()
    """Settings that need not come back, as they change nothing within the `limits`. A `*` stands for any text."""
    unread: Sequence[str] = ()
    """Keys that llama.cpp's converter writes, and that llama.cpp does not read for this architecture."""
    ropes: Sequence[str] = ("default", "linear", "yarn")
    """The types of RoPE that llama.cpp follows for it. Empty for a model without RoPE."""
    rotates_part: bool = False
    """Whether llama.cpp follows a `partial_rotary_factor`."""
    shares_theta: bool = False
    """Whether sliding layers take `rope.freq_base` where a file states no base for them. Else they take 10,000."""
    sections: Sequence[int] = ()
    """For M-RoPE, which rotates by time, height and width, the `mrope_section` of a config that states none."""
    is_tied: bool | None = None
    """Whether llama.cpp needs the head to be the embedding, or to be a tensor of its own. None if it takes either."""
    ignores_window: bool = False
    """Whether llama.cpp attends to all earlier tokens, whatever `sliding_window` says."""
    obstacle: Callable[[Settings], tuple[str, str] | None] = lambda settings: None
    """Why llama.cpp would fail on a model of these settings, and the remedy."""
    deviation: Callable[[Settings], tuple[str, str] | None] = lambda settings: None
    """How llama.cpp would compute something else, though the file states the setting, and the remedy."""
    towers: Sequence[str] = ()
    """Modules of its vision or audio towers whose names do not say so."""
    task_heads: tuple[str, ...] = ()
    """In an encoder, how the names start of the heads for pretraining, which llama.cpp does not run."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Other spellings of a part of a weight's name."""
    comes_back_as: str | None = None
    """The model type of the config that is read back, if transformers runs this one only beside a vision tower."""
    comes_back_in: Wrapper | None = None
    """The model that it is read back in, without the tower, if no text model is like it."""
    applies: Callable[[Settings], bool] = lambda settings: True
    """Whether a model takes this record. If not, it takes `otherwise`."""
    otherwise: "GgufArchitecture | None" = None

    def variants(self) -> Iterator["GgufArchitecture"]:
        """This record and its alternatives, for a model type whose settings decide its architecture in llama.cpp."""
        yield self
        if self.otherwise:
            yield from self.otherwise.variants()
