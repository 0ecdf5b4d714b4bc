"""The classes of the lazy graph: producers, nodes, joints and statistics.

A producer says which regions of its inputs one of its own regions needs, and how to compute it from
them. Pulling a region through a chain of producers fuses them: no whole tensor exists on the way.

Producers are immutable, are compared by identity, and can be pickled. They use `__slots__`, since a
model may have a million.
"""

import functools
import math
from abc import abstractmethod
from collections.abc import Hashable, Sequence
from typing import ClassVar, NamedTuple, TypeAlias

from lazyckpt.graph.device import Array, Device, HostArray
from lazyckpt.graph.dtypes import INT64, DType
from lazyckpt.graph.regions import Region, Shape, ceil_div, extents, volume, whole, within

Need: TypeAlias = tuple["Producer", Region]


class Producer:
    """The base class of the lazy graph's operations: a `Node` has one output tensor, and a `Joint` several.

    It is not an ABC, which would slow planning's millions of `isinstance` calls. mypy checks the
    abstract methods instead.
    """

    __slots__ = ("shape",)
    shape: Shape

    kernels: ClassVar[tuple[str, ...]] = ()
    """The kernels that `compute` may run. A chain goes to a GPU only if all of them exist there."""
    host_only: ClassVar[bool] = False
    """Whether `compute` needs NumPy arrays, or looks at their values."""
    uses_torch: ClassVar[bool] = False
    """Whether `compute` imports torch and calls the user's code."""
    is_slow: ClassVar[bool] = False
    """Whether `compute` takes far longer than a copy of its result, as a search for scales does."""
    decodes: ClassVar[bool] = False
    """Whether the producer dequantizes, so that its values are the levels of a quantized format."""
    may_spoil_blocks: ClassVar[bool] = False
    """Whether it decodes a format whose encoder may give up a block's other values for one important value."""

    @property
    @abstractmethod
    def inputs(self) -> Sequence["Producer"]: ...

    @property
    def grain(self) -> Shape:
        """The block shape that chunks of this tensor must align to, such as (1, 128) for groups of 128 columns."""
        return (1,) * len(self.shape)

    @property
    def variant(self) -> Hashable:
        """Extra parameters, such as a slice's ranges, that change this operation's memory use or reads.

        They are part of the cache key by which operations of one class, shape and dtype share their choice of chunk
        size.
        """
        return None

    def needs(self, region: Region) -> Sequence[Need]:
        """Lists the region of each input that is needed to compute `region`. By default, that same region."""
        return [(node, region) for node in self.inputs]

    def is_zero(self, region: Region, device: Device) -> bool:
        """Whether `region` of this tensor is already known to be all zeros, so that its inputs need not be read."""
        return False

    @abstractmethod
    def scratch(self, region: Region) -> int:
        """The bytes of memory that this operation allocates to compute one `region`, its results included."""

    @abstractmethod
    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        """Computes one `region` of the output as a contiguous array, from read-only `arrays` of the input regions."""


class Node(Producer):
    """A lazy tensor."""

    __slots__ = ("dtype",)
    dtype: DType

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def defining_arguments(self) -> Hashable:
        """All that fixes the values, besides the class, shape, dtype and inputs. None if the class does not say.

        Outputs that are saved together compute a slow node once if they have it with the same arguments.
        """
        return None

    def scratch(self, region: Region) -> int:
        return volume(region) * self.dtype.itemsize


class PartSpec(NamedTuple):
    """The dtype and relative shape of one output of a multi-output operation, such as a quantizer's scales.

    Along each axis, `per` elements of the weight give `gives` elements of this output, or one if `gives` is None. A
    scale for each 16 columns has `per=(1, 16)`.
    """

    dtype: DType
    per: Shape
    gives: Shape | None = None

    def shape(self, joint_shape: Shape) -> Shape:
        return _output_shape(self, joint_shape)

    def region(self, joint_region: Region) -> Region:
        counts = self.gives or (1,) * len(self.per)
        edges = []
        for (start, stop), per, count in zip(joint_region, self.per, counts, strict=True):
            edges.append((start * count // per, ceil_div(stop * count, per)))
        return tuple(edges)


@functools.lru_cache(maxsize=1024)
def _output_shape(output: PartSpec, joint_shape: Shape) -> Shape:
    return extents(output.region(whole(joint_shape)))


class Joint(Producer):
    """An operation with several output tensors, such as a quantizer that gives codes, scales and zero points.

    Its shape is that of the weight, and `compute` returns a tuple with one array for each of `outputs`. Its block shape
    (`grain`) must cover whole elements of every output, such as whole groups and whole packed bytes.
    """

    __slots__ = ("__weakref__",)

    @property
    @abstractmethod
    def outputs(self) -> Sequence[PartSpec]: ...

    def parts(self) -> list["JointPart"]:
        return [JointPart(self, index, output) for index, output in enumerate(self.outputs)]

    def scratch(self, region: Region) -> int:
        return sum([volume(output.region(region)) * output.dtype.itemsize for output in self.outputs])

    def allocate(self, region: Region, device: Device) -> tuple[Array, ...]:
        """Allocates an array for each output, such as codes and scales, sized for one `region` of the weight."""
        return tuple([device.empty(extents(output.region(region)), output.dtype) for output in self.outputs])


class JointPart(Node):
    """One output of a multi-output operation, as a lazy tensor. Outputs used together are computed once."""

    __slots__ = ("index", "joint")

    def __init__(self, joint: Joint, index: int, output: PartSpec) -> None:
        self.joint = joint
        self.index = index
        self.dtype = output.dtype
        self.shape = _output_shape(output, joint.shape)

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
        covering = []
        axes = zip(region, self.grain, self.joint.grain, self.joint.shape, strict=True)
        for (start, stop), step, joint_step, extent in axes:
            first_grain = start // step
            end_grain = ceil_div(stop, step)
            covering.append((first_grain * joint_step, min(end_grain * joint_step, extent)))
        return [(self.joint, tuple(covering))]

    def scratch(self, region: Region) -> int:
        return 0

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        return arrays[0][self.index]


class Precomputed(Node):
    """A lazy tensor that depends on whole input tensors, and so is computed in a separate, earlier pass."""

    __slots__ = ("__weakref__",)

    @property
    def partials(self) -> Sequence[Node]:
        """The lazy tensors of partial results, such as per-row maxima, that this value is computed from."""
        return self.inputs  # type: ignore[return-value]

    def needs(self, region: Region) -> Sequence[Need]:
        return ()


class Statistic(Precomputed):
    """A small lazy tensor that is reduced from whole tensors, such as a per-tensor scale.

    Its inputs are small partial results, such as each row's maximum. They are computed whole, in memory, and passed to
    `reduce` once, so the chunk size cannot change the value. `stages.LargeStatistic` is for ones too large for that.
    """

    __slots__ = ()

    @property
    def partial_bytes(self) -> int:
        """The memory, in bytes, for the partial results (such as per-row maxima) from which this value is reduced."""
        return sum([node.nbytes for node in self.partials])

    @abstractmethod
    def reduce(self, values: Sequence[HostArray]) -> HostArray:
        """Combines the partial results, one array for each input, into the statistic's final value."""

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        value = device.statistic(self)
        if region:  # Indexing with no axes would give a scalar, not an array.
            value = value[within(region, whole(self.shape))]
        return device.upload(value)


class Histogram(Statistic):
    """A histogram of a whole tensor, summed from its first input, which has a row of bin counts for each block.

    The rows are added up as they are computed, to save memory, so `reduce` gets one row of int64 totals.
    """

    __slots__ = ()

    @property
    def partial_bytes(self) -> int:
        counts, *others = self.partials
        return counts.shape[1] * INT64.itemsize + sum([node.nbytes for node in others])
