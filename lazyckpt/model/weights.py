"""Dense and quantized weights, and the interfaces of codecs and conventions, which `formats/` implements."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Flag, auto
from typing import TYPE_CHECKING, ClassVar, TypeAlias

from lazyckpt.architectures.configs import Config
from lazyckpt.architectures.names import module_of
from lazyckpt.graph.cast import cast
from lazyckpt.graph.dtypes import DType
from lazyckpt.graph.node import Node
from lazyckpt.graph.regions import Shape

if TYPE_CHECKING:
    from lazyckpt.model.component import Component

Parts: TypeAlias = tuple[Node, ...]
"""The tensors that a codec makes of one weight, such as codes and scales."""
Importance: TypeAlias = Sequence[Node | None]
"""How much each input of a weight matters: one vector for each tensor that its codec encodes. None weighs all alike."""


# Weights are never changed in place. They are not `frozen`, which makes each four times slower to build.
@dataclass(slots=True)
class Dense:
    """An unquantized weight: one tensor, stored under its own name."""

    name: str
    node: Node

    @property
    def shape(self) -> Shape:
        return self.node.shape

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    def decode(self, dtype: DType) -> Node:
        return cast(self.node, dtype, self.name)

    def tensors(self) -> dict[str, Node]:
        return {self.name: self.node}


@dataclass(slots=True, eq=False)
class Quantized:
    """One logical weight that several tensors store. Its name and shape are those that it has when dense."""

    name: str
    shape: Shape
    format: "Format"
    parts: Parts
    """The tensors in the form that the codec takes, codes first."""
    stored: Parts
    """The tensors as they lie in a file, one for each of the format's names: parts, their views, or metadata."""
    dtype: DType | None = None
    """The float type that was encoded, where that is known."""
    companions: tuple[tuple[str, Node], ...] = ()
    """Tensors that mean nothing once the weight is dense, such as its activation scale, each with its template."""

    def decode(self, dtype: DType) -> Node:
        """The dense weight, in any of the dense float types."""
        return self.format.codec.decode(self, dtype)

    def stored_names(self) -> list[str]:
        """The names of the tensors that decoding needs, codes first."""
        return spell(self.format.names, self.name)

    def tensors(self) -> dict[str, Node]:
        """All that is stored for this weight, by name, codes first and companions last."""
        tensors = dict(zip(spell(self.format.names, self.name), self.stored, strict=True))
        for template, node in self.companions:
            (name,) = spell((template,), self.name)
            tensors[name] = node
        return tensors


Weight: TypeAlias = Dense | Quantized


def spell(templates: tuple[str, ...], name: str) -> list[str]:
    """Fills in name templates, such as `{weight}_scale` and `{module}.qzeros`, for the weight of that name."""
    return [(module_of(name) if of_module else name) + ending for of_module, ending in _parsed(templates)]


@functools.cache
def _parsed(templates: tuple[str, ...]) -> list[tuple[bool, str]]:
    """Splits each template into whether it starts with the module's name, and its suffix. `str.format` is too slow."""
    return [(template.startswith("{module}"), template.partition("}")[2]) for template in templates]


class Capability(Flag):
    """What a codec offers to a quantization method, besides rounding to the nearest code."""

    NONE = 0
    SEARCH = auto()
    """It can search for the scales that leave the least error, weighted by importance."""
    SEARCH_WITHOUT_DATA = auto()
    """Its search gains something even without a calibration."""
    ALWAYS_SEARCHES = auto()
    """Its plain encoding is that search too, and it does without the importance of the embedding and the head."""
    LEVELS = auto()
    """Its search tells the values that a code can stand for, and packs codes that GPTQ chose."""
    INPUT_SCALES = auto()
    """It stores a scale for each layer's activations."""


class Codec(ABC):
    """The arithmetic of a quantized format: encoding and decoding. It is a hashable value, and knows no stored name."""

    @abstractmethod
    def decode(self, weight: Quantized, dtype: DType) -> Node:
        """Decodes a weight's parts into a dense tensor."""

    @abstractmethod
    def encode(self, weights: Sequence[Dense]) -> Iterator[Parts]:
        """Encodes the weights, in order. Each one's parts start with the outputs of one `Joint`.

        Weights come together because some share a scale.
        """

    @property
    def capabilities(self) -> Capability:
        return Capability.NONE

    @property
    def uses_importance(self) -> bool:
        """Whether importance changes the result of `search`."""
        return Capability.SEARCH in self.capabilities

    @property
    def cast_dtype(self) -> DType | None:
        """The float type of a codec that only casts, and whose weights therefore stay dense."""
        return None

    def search(self, weights: Sequence[Dense], importances: Sequence[Importance]) -> Iterator[Parts]:
        """Encodes as `encode` does, with the scales that leave the least error. It needs `Capability.SEARCH`."""
        raise NotImplementedError

    def importance_from(self, vector: Node, name: str) -> Importance:
        """Arranges a calibration's importance of each input channel of a weight as `search` needs it."""
        return (vector,)

    def obstacle(self, shape: Shape) -> str | None:
        """Why a weight of this shape cannot be encoded."""
        return None if len(shape) == 2 else "it is not a matrix"

    def scale_sets(self, names: Iterable[str]) -> list[list[str]]:
        """Partitions the names of weights into those that share a scale, and so must be encoded together."""
        return [[name] for name in names]

    def joining(self, siblings: tuple[tuple[str, ...], ...]) -> "Codec":
        """This codec, for a model in which a serving engine fuses each of these sets of siblings into one matrix."""
        return self

    def compared_by_part(self, weight: Quantized, dense: Sequence[Node], dtype: DType) -> list[list[Node]]:
        """For a format whose parts decode alone, lines each part's values up with slices of `dense`. Else empty."""
        return []

    def encoder_view(self, node: Node) -> Node:
        """Reshapes or transposes a dense weight as the node that encodes it reads it."""
        return node


@dataclass(frozen=True)
class Change:
    """A component before and after a step changed its weights, from which the new quantization config is derived."""

    before: "Component"
    after: "Component"
    added: Sequence[Quantized]
    """The weights that the step put into a format that they did not have."""
    renamed: Mapping[str, str]
    """The new name of each weight that got one."""


class Convention(ABC):
    """How one ecosystem stores a codec's parts, and describes them in a config. It is a hashable value."""

    method: ClassVar[str | None] = None
    """The value of `quant_method` in its quantization config."""
    fits_in_folder: ClassVar[bool] = True
    """Whether a folder of safetensors can hold its weights. Otherwise they need their own kind of file."""
    config_follows_from_weights: ClassVar[bool] = False
    """Whether its quantization config says nothing that the weights do not, and so can always be written anew."""

    def store(self, codec: Codec, weight: Dense, parts: Parts) -> Parts:
        """The tensors to write for the parts that `weight` was encoded into."""
        return parts

    def warnings(self, weights: Iterable[Quantized]) -> list[str]:
        """Warnings of how loaders misread weights in this format, for a checkpoint that has no model config."""
        return []

    @abstractmethod
    def describe(self, change: Change) -> Config:
        """The `quantization_config` that is true after the change; empty if there is to be none."""


@dataclass(frozen=True)
class Format:
    """A quantized format: its arithmetic (a codec), and how its tensors are named and described (a convention)."""

    name: str
    """The name that users know the format by."""
    codec: Codec
    convention: Convention
    names: tuple[str, ...]
    """A template for the name of each stored tensor, codes first. See `spell`."""
    writable: bool = True
    """Whether lazyckpt can encode weights in exactly this layout. Otherwise it only reads it."""
    endings: tuple[str, ...] = ("",)
    """A weight's name must end in one of these for readers to recognise its tensors."""

    def joining(self, siblings: tuple[tuple[str, ...], ...]) -> "Format":
        return replace(self, codec=self.codec.joining(siblings))

    def encode(self, weights: Sequence[Dense]) -> Iterator[Quantized]:
        for weight, parts in zip(weights, self.codec.encode(weights), strict=True):
            yield self.holding(weight, parts)

    def holding(self, weight: Dense, parts: Parts) -> Quantized:
        """Wraps the parts that the codec made of a dense weight as a quantized weight in this format."""
        stored = self.convention.store(self.codec, weight, parts)
        return Quantized(weight.name, weight.node.shape, self, parts, stored, weight.node.dtype)
