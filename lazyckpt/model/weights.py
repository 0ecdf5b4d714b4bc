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
from lazyckpt.model.grids import WeightGrid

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
    """A quantized weight, stored as several tensors such as codes and scales. It has its dense name and shape."""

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
        """Dequantizes the weight, lazily, to a float dtype."""
        return self.format.codec.decode(self, dtype)

    def stored_names(self) -> list[str]:
        """The names of the tensors that decoding needs, codes first."""
        return spell(self.format.names, self.name)

    def tensors(self) -> dict[str, Node]:
        """All tensors stored for this quantized weight, by name: codes, scales, then extras such as input scales."""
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
    """Parses name templates such as `{module}.qzeros` into (starts with the module?, suffix), to fill them fast."""
    return [(template.startswith("{module}"), template.partition("}")[2]) for template in templates]


class Capability(Flag):
    """What a quantized format supports besides round-to-nearest, such as scale search, GPTQ or input scales."""

    NONE = 0
    SEARCH = auto()
    """It can search for the scales that leave the least error, weighted by importance."""
    SEARCH_WITHOUT_DATA = auto()
    """Its search gains something even without a calibration."""
    ALWAYS_SEARCHES = auto()
    """Its plain encoding is that search too, and it does without the importance of the embedding and the head."""
    GPTQ = auto()
    """It has `grids`, which tell GPTQ the values that it can store."""
    INPUT_SCALES = auto()
    """It stores a scale for each layer's activations."""


class Codec(ABC):
    """The arithmetic of a quantized format: how to quantize and dequantize. It is hashable, and has no tensor names."""

    @abstractmethod
    def decode(self, weight: Quantized, dtype: DType) -> Node:
        """Dequantizes a weight from its codes and scales into a dense lazy tensor."""

    @abstractmethod
    def encode(self, weights: Sequence[Dense]) -> Iterator[Parts]:
        """Quantizes dense weights, and yields each one's lazy tensors (codes, scales) in order.

        Each weight's first tensors must be the outputs of one graph operation (a `Joint`). Weights are passed together
        because some share a scale, as q, k and v do in NVFP4.
        """

    @property
    def capabilities(self) -> Capability:
        return Capability.NONE

    @property
    def uses_importance(self) -> bool:
        """Whether calibration statistics (the importance of each input channel) change the scales that are chosen."""
        return Capability.SEARCH in self.capabilities

    @property
    def cast_dtype(self) -> DType | None:
        """The target dtype of a format that is only a float cast, such as llama.cpp's f16. None if it quantizes."""
        return None

    def search(self, weights: Sequence[Dense], importances: Sequence[Importance]) -> Iterator[Parts]:
        """Quantizes weights with a search for the scales of least importance-weighted error, where supported."""
        raise NotImplementedError

    def views(self, node: Node) -> Sequence[Node]:
        """The tensors that a dense weight is encoded as, each with its inputs along the last axis where it can be."""
        return [self.encoder_view(node)]

    def grids(self, weight: Dense) -> Sequence[WeightGrid]:
        """How GPTQ rounds each of a weight's `views`. Empty if it cannot."""
        return []

    def importance_from(self, vector: Node, name: str) -> Importance:
        """Reorders a weight's per-input-channel importance to match the columns of the tensors that get quantized."""
        return (vector,)

    def obstacle(self, shape: Shape) -> str | None:
        """The reason why a weight of this shape cannot be quantized to this format, or None if it can."""
        return None if len(shape) == 2 else "it is not a matrix"

    def scale_sets(self, names: Iterable[str]) -> list[list[str]]:
        """Partitions the names of weights into those that share a scale, and so must be encoded together."""
        return [[name] for name in names]

    def joining(self, siblings: tuple[tuple[str, ...], ...]) -> "Codec":
        """A copy of this quantizer in which each given set of layers, such as q, k and v, shares any global scale."""
        return self

    def compared_by_part(self, weight: Quantized, dense: Sequence[Node], dtype: DType) -> list[list[Node]]:
        """For a weight stored as separately quantized pieces, pairs each decoded piece with its slices of `dense`."""
        return []

    def encoder_view(self, node: Node) -> Node:
        """Reshapes or transposes a dense weight into the layout in which this format's quantizing kernel reads it."""
        return node


@dataclass(frozen=True)
class Change:
    """A model's weights before and after a step such as `quantize`, from which its quantization config is updated."""

    before: "Component"
    after: "Component"
    added: Sequence[Quantized]
    """The weights that the step put into a format that they did not have."""
    renamed: Mapping[str, str]
    """The new name of each weight that got one."""


class Convention(ABC):
    """How one library, such as bitsandbytes, stores a quantized weight's tensors and describes them in a config."""

    method: ClassVar[str | None] = None
    """The value of `quant_method` in its quantization config."""
    fits_in_folder: ClassVar[bool] = True
    """Whether a folder of safetensors can hold its weights. Otherwise they need their own kind of file."""
    config_follows_from_weights: ClassVar[bool] = False
    """Whether its quantization config says nothing that the weights do not, and so can always be written anew."""

    def store(self, codec: Codec, weight: Dense, parts: Parts) -> Parts:
        """Converts a weight's codes and scales into the tensors that this library's checkpoints hold."""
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
        """Builds a `Quantized` weight in this format, from a dense weight and the codes and scales made of it."""
        stored = self.convention.store(self.codec, weight, parts)
        return Quantized(weight.name, weight.node.shape, self, parts, stored, weight.node.dtype)
