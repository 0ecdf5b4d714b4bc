"""What the nodes of all codecs have in common."""

import functools
from abc import abstractmethod
from collections.abc import Sequence

from lazyckpt.graph.device import Array, Device
from lazyckpt.graph.dtypes import BFLOAT16, FLOAT16, FLOAT32, KERNEL_FLOATS, DType
from lazyckpt.graph.node import Joint, Need, Node, Producer
from lazyckpt.graph.regions import Region, Shape, coarsen, extents, whole

EPSILON = {BFLOAT16: 2.0**-7, FLOAT16: 2.0**-10, FLOAT32: 2.0**-23}
"""What a scale of zero becomes in compressed-tensors."""


def not_finite(name: str) -> str:
    return f"{name} holds NaN or infinity, which would spoil its scale. Repair the tensor, or exclude it."


def ragged(inputs: int, group: int) -> str | None:
    """The obstacle that a weight meets if groups do not divide its inputs."""
    if inputs % group:
        return f"its {inputs} inputs do not make whole groups of {group}"
    return None


def kernel_float(dtype: DType) -> DType:
    """The type to decode to, on the way to `dtype`."""
    return dtype if dtype in KERNEL_FLOATS else FLOAT32


@functools.lru_cache(maxsize=256)  # A model has many weights and few shapes.
def along_last(shape: Shape, *steps: int) -> Shape:
    """A block that has `steps` along the last axes of `shape`, and 1 along the others."""
    return (1,) * (len(shape) - len(steps)) + steps


def flat(*arrays: Array) -> list[Array]:
    return [array.reshape(-1) for array in arrays]


class Encoder(Joint):
    """Fills all parts of the weight `name` from its dense `source`."""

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
        """Runs the kernels."""

    def invalid(self, device: Device) -> Array:
        """The flag with which a kernel refuses the weight."""
        return device.flag(not_finite(self.name))


class Decoder(Node):
    """A dense tensor, from parts that are grids over it."""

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
        """For each part, the block of the result that one of its elements serves. None if all of it serves all."""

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
        """Runs the kernels."""
