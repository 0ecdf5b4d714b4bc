"""Base classes and helpers for the graph nodes that encode and decode weights."""

import functools
from abc import abstractmethod
from collections.abc import Hashable, Sequence
from typing import Generic, Protocol, TypeVar

from lazyckpt.graph.device import Array, Device
from lazyckpt.graph.dtypes import BFLOAT16, FLOAT16, FLOAT32, KERNEL_FLOATS, DType
from lazyckpt.graph.node import Joint, Need, Node, Producer
from lazyckpt.graph.regions import Region, Shape, coarsen, extents, whole

EPSILON = {BFLOAT16: 2.0**-7, FLOAT16: 2.0**-10, FLOAT32: 2.0**-23}
"""The value that compressed-tensors puts in place of a scale of zero, by dtype."""


def not_finite(name: str) -> str:
    """The message that refuses a weight with NaN or infinity."""
    return f"{name} holds NaN or infinity, which would spoil its scale. Repair the tensor, or exclude it."


def ragged(inputs: int, group: int) -> str | None:
    """The reason to give when a weight's input width is no multiple of the group size, or else None."""
    if inputs % group:
        return f"its {inputs} inputs do not make whole groups of {group}"
    return None


def kernel_float(dtype: DType) -> DType:
    """The float type that a kernel decodes to: `dtype` if kernels support it, and otherwise float32."""
    return dtype if dtype in KERNEL_FLOATS else FLOAT32


@functools.lru_cache(maxsize=256)  # A model has many weights and few shapes.
def along_last(shape: Shape, *steps: int) -> Shape:
    """Builds a block shape of the same rank as `shape`: `steps` on the last axes, and 1 on the others."""
    return (1,) * (len(shape) - len(steps)) + steps


def flat(*arrays: Array) -> list[Array]:
    """Reshapes each array to one axis."""
    return [array.reshape(-1) for array in arrays]


class Encoder(Joint):
    """The base of the graph nodes that quantize a dense weight into several outputs, such as codes and scales."""

    __slots__ = ("name", "source")

    def __init__(self, name: str, source: Node) -> None:
        self.name = name
        self.source = source
        self.shape = source.shape

    @property
    def inputs(self) -> Sequence[Producer]:
        return (self.source,)

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        outputs = self.allocate(region, device)
        self.fill(device, arrays, outputs)
        return outputs

    @abstractmethod
    def fill(self, device: Device, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        """Runs the kernels that quantize one slice of a weight, writing its codes and scales into `outputs`."""

    def invalid(self, device: Device) -> Array:
        """The device flag that a kernel sets to refuse a weight with NaN or infinity."""
        return device.flag(not_finite(self.name))


class _HasGroups(Hashable, Protocol):
    @property
    def group(self) -> int: ...


GroupedCodec = TypeVar("GroupedCodec", bound=_HasGroups)


class GroupEncoder(Encoder, Generic[GroupedCodec]):
    """An encoder for a codec that quantizes each group of `codec.group` values along the last axis by itself."""

    __slots__ = ("codec",)

    def __init__(self, codec: GroupedCodec, name: str, source: Node) -> None:
        super().__init__(name, source)
        self.codec = codec

    @property
    def grain(self) -> Shape:
        return along_last(self.shape, self.codec.group)

    @property
    def variant(self) -> Hashable:
        return self.codec


class Decoder(Node):
    """The base of the graph nodes that dequantize a weight from its stored parts, such as codes and scales."""

    __slots__ = ("parts",)
    decodes = True

    def __init__(self, parts: Sequence[Node], shape: Shape, dtype: DType) -> None:
        self.parts = tuple(parts)
        self.shape = shape
        self.dtype = dtype

    @property
    def inputs(self) -> Sequence[Producer]:
        return self.parts

    @property
    @abstractmethod
    def blocks(self) -> Sequence[Shape | None]:
        """For the codes and each scale tensor, the shape of the weight block that one value covers. None if global."""

    def needs(self, region: Region) -> Sequence[Need]:
        return [
            (part, whole(part.shape) if block is None else coarsen(region, block))
            for part, block in zip(self.parts, self.blocks, strict=True)
        ]

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        out = device.empty(extents(region), self.dtype)
        self.fill(device, region, arrays, out)
        return out

    @abstractmethod
    def fill(self, device: Device, region: Region, parts: Sequence[Array], out: Array) -> None:
        """Runs the kernels that dequantize one slice of a weight from its codes and scales, writing into `out`."""
