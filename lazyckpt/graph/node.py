"""The vocabulary of the lazy graph.

A producer says which regions of its inputs one of its own regions needs, and how to compute it from
them. Pulling a region through a chain of producers is the fusion: no intermediate tensor ever exists.
Producers are immutable, can be pickled, and use `__slots__`, since a model may have a million.
"""

import functools
import math
from abc import abstractmethod
from collections.abc import Hashable, Sequence
from typing import ClassVar, NamedTuple, TypeAlias

from lazyckpt.graph.device import Array, Device, HostArray
from lazyckpt.graph.dtypes import DType
from lazyckpt.graph.regions import Region, Shape, ceil_div, volume, whole, within

Need: TypeAlias = tuple["Producer", Region]


class Producer:
    """Not an ABC, since planning calls `isinstance` millions of times. mypy checks the abstract methods."""

    __slots__ = ("shape",)
    shape: Shape

    kernels: ClassVar[tuple[str, ...]] = ()
    """The kernels that `compute` may run. A chain goes to a GPU only if all of its kernels exist there."""
    host_only: ClassVar[bool] = False
    """Whether `compute` needs NumPy arrays, or looks at their values."""
    uses_torch: ClassVar[bool] = False
    """Whether `compute` imports torch and calls the user's code."""

    @property
    @abstractmethod
    def inputs(self) -> Sequence["Producer"]: ...

    @property
    def grain(self) -> Shape:
        """`needs` and `compute` see only regions whose edges are multiples of this, or the tensor's end."""
        return (1,) * len(self.shape)

    @property
    def variant(self) -> Hashable:
        """Whatever changes `needs` or `scratch` beyond the class, shapes, dtypes and grain.

        Producers that agree in all of these are sized once and share the result.
        """
        return None

    def needs(self, region: Region) -> Sequence[Need]:
        """Any region of any input. The default suits a step that works element by element."""
        return [(node, region) for node in self.inputs]

    @abstractmethod
    def scratch(self, region: Region) -> int:
        """The bytes that `compute` allocates, its results included."""

    @abstractmethod
    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        """`arrays` are contiguous and read-only, one for each of `needs`. The result is contiguous too."""


class Node(Producer):
    """A lazy tensor."""

    __slots__ = ("dtype",)
    dtype: DType

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def scratch(self, region: Region) -> int:
        return volume(region) * self.dtype.itemsize


class Output(NamedTuple):
    """One result of a `Joint`. Along an axis, each `per` positions of the joint make `gives` of it (default 1)."""

    dtype: DType
    per: Shape
    gives: Shape | None = None

    def shape(self, joint_shape: Shape) -> Shape:
        return _output_shape(self, joint_shape)

    def region(self, joint_region: Region) -> Region:
        counts = self.gives or (1,) * len(self.per)
        return tuple(
            [
                (start * count // per, ceil_div(stop * count, per))
                for (start, stop), per, count in zip(joint_region, self.per, counts, strict=True)
            ]
        )


@functools.lru_cache(maxsize=1024)
def _output_shape(output: Output, joint_shape: Shape) -> Shape:
    return tuple([stop for _, stop in output.region(whole(joint_shape))])


class Joint(Producer):
    """Computes several tensors at once, as one encode fills codes, scales and zero points.

    Its shape is that of the weight, and `compute` returns a tuple with one array for each of `outputs`.
    Its grain must make every output's edges whole numbers.
    """

    __slots__ = ("__weakref__",)

    @property
    @abstractmethod
    def outputs(self) -> Sequence[Output]: ...

    def parts(self) -> list["JointPart"]:
        return [JointPart(self, index, output) for index, output in enumerate(self.outputs)]

    def scratch(self, region: Region) -> int:
        return sum([volume(output.region(region)) * output.dtype.itemsize for output in self.outputs])

    def allocate(self, region: Region, device: Device) -> tuple[Array, ...]:
        return tuple(
            device.empty(tuple([stop - start for start, stop in output.region(region)]), output.dtype)
            for output in self.outputs
        )


class JointPart(Node):
    """One output of a `Joint`. Parts that are written together, or read by one node, share one computation."""

    __slots__ = ("index", "joint")

    def __init__(self, joint: Joint, index: int, output: Output) -> None:
        self.joint, self.index, self.dtype, self.shape = joint, index, output.dtype, output.shape(joint.shape)

    @property
    def inputs(self) -> Sequence[Producer]:
        return (self.joint,)

    @property
    def variant(self) -> Hashable:
        return self.index

    @property
    def grain(self) -> Shape:
        return self.joint.outputs[self.index].shape(self.joint.grain)

    def needs(self, region: Region) -> Sequence[Need]:
        covering = zip(region, self.grain, self.joint.grain, self.joint.shape, strict=True)
        return [
            (
                self.joint,
                tuple(
                    [
                        (start // step * joint_step, min(ceil_div(stop, step) * joint_step, extent))
                        for (start, stop), step, joint_step, extent in covering
                    ]
                ),
            )
        ]

    def scratch(self, region: Region) -> int:
        return 0

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        return arrays[0][self.index]


class Precomputed(Node):
    """A node that depends on whole tensors, so it takes a pass of its own before its readers."""

    __slots__ = ("__weakref__",)

    @property
    def partials(self) -> Sequence[Node]:
        """What the pass computes: the inputs, which here are never joints."""
        return self.inputs  # type: ignore[return-value]

    def needs(self, region: Region) -> Sequence[Need]:
        return ()


class Statistic(Precomputed):
    """A small tensor that depends on whole tensors, such as a shared scale.

    Its inputs are small nodes of partial results over fixed blocks, such as a maximum for each row.
    The engine computes them whole and calls `reduce` once, so chunking cannot change the value.
    All of this is held in memory. For what may not fit there, see `stages.LargeStatistic`.
    """

    __slots__ = ()

    @abstractmethod
    def reduce(self, values: Sequence[HostArray]) -> HostArray:
        """From one array for each of `inputs`, an array of this node's shape and carrier type."""

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        value = device.statistic(self)
        if region:  # Indexing with no axes would give a scalar, not an array.
            value = value[within(region, whole(self.shape))]
        return device.upload(value)
