"""The arithmetic of a merge, as lazy nodes over matrices."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lazyckpt.graph.cast import cast
from lazyckpt.graph.device import Array, Device, HostArray
from lazyckpt.graph.dtypes import FLOAT32, FLOAT64, INT64, KERNEL_FLOATS, DType
from lazyckpt.graph.evaluate import chain
from lazyckpt.graph.node import Need, Node, Producer, Statistic
from lazyckpt.graph.regions import Region, Shape, ceil_div, extents
from lazyckpt.graph.rounding import NEAREST, Dither, rounded
from lazyckpt.graph.stored import Stored
from lazyckpt.graph.views import Unary, transpose
from lazyckpt.steps.survival.nodes import SUMS_BYTES, SURVIVAL, Compared, Gauge, watched_change
from lazyckpt.storage.sizes import MIB

# The kernels' working space, in elements.
_PANEL = 1 << 16  # Part of the right factor, which fits the second cache.
_STRIP = (4, 1024)  # Running sums, which fit the first cache.
_TILE_COLUMNS = 64
_LANES = 64

_LARGEST_HELD_FACTOR = 16 * MIB
_LARGE_FACTOR = MIB
_TALL_CHUNK = 64  # The least rows of a chunk, when the right factor is large.
_BAND = 1024  # The rows of one partial sum of squares. Fixed, so that chunking changes no result.

# Stochastic rounding keeps the delta on average, so its figures are taken from one band of rows in every 16.
_BANDS_PER_SAMPLE = 16
_LEAST_SAMPLED_ROWS = 32
_LEAST_SAMPLED_ELEMENTS = 1 << 16


class Delta(NamedTuple):
    """An update to a matrix, `(left @ right) * scale`, kept as its factors."""

    left: Node
    right: Node
    scale: float

    @property
    def shape(self) -> Shape:
        return self.left.shape[0], self.right.shape[1]

    def transposed(self) -> "Delta":
        return Delta(transpose(self.right), transpose(self.left), self.scale)


class Rounding(NamedTuple):
    """How one LoRA-merged weight is rounded to its dtype, and where the error of that rounding is recorded."""

    dtype: DType
    name: str
    """The weight's name, for messages."""
    findings_key: str
    """Under which to measure how much of the delta the rounding to `dtype` keeps."""
    dither: Dither = NEAREST

    def of_part(self, label: str) -> "Rounding":
        """A copy with its own random stream for stochastic rounding, for a slice of a weight such as one expert."""
        return self._replace(dither=self.dither.derived(label))

    def applied_to(self, node: Node) -> Node:
        return rounded(node, self.dtype, self.name, self.dither)


class _Held(Statistic):
    """A LoRA factor that is downloaded once, and then serves every chunk from memory."""

    __slots__ = ("source",)

    def __init__(self, source: Node) -> None:
        self.source = source
        self.shape = source.shape
        self.dtype = source.dtype

    @property
    def inputs(self) -> Sequence[Producer]:
        return (self.source,)

    def reduce(self, values: Sequence[HostArray]) -> HostArray:
        return values[0]


def cached_if_remote(factor: Node) -> Node:
    """A LoRA factor, cached in memory after its first read if it is remote and small enough.

    A local factor is cheaper to map again than to keep, and a huge one would not fit the cap.
    """
    remote = any(isinstance(link, Stored) and link.source.remote for link in chain(factor))
    if remote and factor.nbytes <= _LARGEST_HELD_FACTOR:
        return _Held(factor)
    return factor


def _kernel_dtype(dtype: DType) -> DType:
    """The dtype in which the merge kernels handle a tensor: its own if they can, and otherwise float32."""
    return dtype if dtype in KERNEL_FLOATS else FLOAT32


def _not_finite(name: str) -> str:
    return (
        f"Merging gives NaN or infinity in {name}. Check that the weight and the adapter are finite, and that the "
        "scaling is right; if the sum is too large for float16, pass a wider dtype."
    )


class _Merge(Node):
    """`weight + delta`, summed in float32 and rounded to `dtype`."""

    __slots__ = ("dither", "findings_key", "is_final", "left", "name", "right", "scale", "weight")
    kernels = ("lora.merge",)

    def __init__(self, weight: Node, delta: Delta, rounding: Rounding, *, is_final: bool) -> None:
        """With `is_final`, rounding the LoRA sum here is the last rounding, so what it loses is measured."""
        self.dtype, self.name, self.findings_key, self.dither = rounding
        self.is_final = is_final
        self.weight = weight
        self.scale = float(delta.scale)
        self.shape = weight.shape
        self.left = cast(cached_if_remote(delta.left), FLOAT32, self.name)
        self.right = cast(cached_if_remote(delta.right), _kernel_dtype(delta.right.dtype), self.name)

    @property
    def inputs(self) -> Sequence[Producer]:
        return self.weight, self.left, self.right

    @property
    def grain(self) -> Shape:
        rows, columns = self.weight.grain
        # Each chunk reads and packs its columns of the right factor, which pays only over many rows.
        if self.right.nbytes > _LARGE_FACTOR:
            rows *= ceil_div(_TALL_CHUNK, rows)
        return rows, columns

    @property
    def _panel_size(self) -> int:
        """The element count of the cache-sized buffer into which the LoRA kernel copies tiles of one factor."""
        rank, columns = self.right.shape
        tile_size = rank * _TILE_COLUMNS
        tiles = min(_PANEL // tile_size, ceil_div(columns, _TILE_COLUMNS))
        return max(1, tiles) * tile_size

    def needs(self, region: Region) -> Sequence[Need]:
        rows, columns = region
        ranks = (0, self.right.shape[0])
        return (self.weight, region), (self.left, (rows, ranks)), (self.right, (ranks, columns))

    def scratch(self, region: Region) -> int:
        working_space = (self._panel_size + math.prod(_STRIP)) * FLOAT32.itemsize
        row_facts = 2 * extents(region)[0] * INT64.itemsize
        return super().scratch(region) + working_space + row_facts + SUMS_BYTES

    def _is_sampled(self, first: int, stop: int) -> HostArray:
        """A byte for each of these rows: whether it counts towards the estimate of how much of the delta survives."""
        if not self.is_final or not self.dither.is_stochastic:
            return np.full(stop - first, self.is_final, np.uint8)
        band = max(_LEAST_SAMPLED_ROWS, ceil_div(_LEAST_SAMPLED_ELEMENTS, self.shape[1]))
        period = band * _BANDS_PER_SAMPLE
        marks = np.zeros(stop - first, np.uint8)
        for top in range(-(first % period), stop - first, period):
            marks[max(top, 0) : max(top + band, 0)] = 1
        return marks

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        out = device.empty(extents(region), self.dtype)
        panel = device.empty((self._panel_size,), FLOAT32)
        sums = device.empty(_STRIP, FLOAT32)
        invalid = device.flag(_not_finite(self.name))
        changed = watched_change(device, self.findings_key)
        survived = Gauge(SURVIVAL, self.findings_key).sums(device)
        (first, stop), (column, _) = region
        width = self.shape[1]
        starts = device.upload(np.arange(first * width + column, stop * width, width, dtype=np.int64))
        sampled = device.upload(self._is_sampled(first, stop))
        rounding = self.dither.upload(device), starts, sampled
        device.run("lora.merge", *arrays, self.scale, *rounding, panel, sums, out, invalid, changed, survived)
        return out


class _Rescale(Node):
    """Rescales a float32 matrix, by one float32 value for each of its rows or columns."""

    __slots__ = ("name", "values", "vector")

    def __init__(self, values: Node, vector: Node, name: str) -> None:
        self.values = values
        self.vector = vector
        self.name = name
        self.shape = values.shape
        self.dtype = FLOAT32

    @property
    def inputs(self) -> Sequence[Producer]:
        return self.values, self.vector


class _NormalizeRows(_Rescale):
    """DoRA's rescaling of a matrix: divides each row by its Euclidean norm, and multiplies it by its magnitude."""

    __slots__ = ()
    kernels = ("lora.normalize_rows",)

    @property
    def grain(self) -> Shape:
        return self.values.grain[0], self.shape[1]

    def needs(self, region: Region) -> Sequence[Need]:
        return (self.values, region), (self.vector, region[:1])

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        out = device.empty(extents(region), self.dtype)
        lanes = device.empty((_LANES,), FLOAT64)
        device.run("lora.normalize_rows", *arrays, lanes, out, device.flag(_not_finite(self.name)))
        return out

    def scratch(self, region: Region) -> int:
        return super().scratch(region) + _LANES * FLOAT64.itemsize


class _ScaleColumns(_Rescale):
    """Multiplies each column of a matrix by its own factor, for DoRA on a weight that is stored transposed."""

    __slots__ = ()
    kernels = ("lora.scale_columns",)

    @property
    def grain(self) -> Shape:
        return self.values.grain

    def needs(self, region: Region) -> Sequence[Need]:
        return (self.values, region), (self.vector, region[1:])

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        out = device.empty(extents(region), self.dtype)
        device.run("lora.scale_columns", *arrays, out, device.flag(_not_finite(self.name)))
        return out


class _ColumnSquares(Unary):
    """The sum of squares of each column of a matrix, for each block of 1,024 rows. DoRA's norms come from these."""

    __slots__ = ()
    kernels = ("lora.column_squares",)

    def __init__(self, source: Node) -> None:
        rows, columns = source.shape
        super().__init__(source, (ceil_div(rows, _BAND), columns), FLOAT64)

    @property
    def grain(self) -> Shape:
        return 1, self.source.grain[1]

    def needs(self, region: Region) -> Sequence[Need]:
        (first, last), columns = region
        rows = (first * _BAND, min(last * _BAND, self.source.shape[0]))
        return [(self.source, (rows, columns))]

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        sums = device.empty(extents(region), FLOAT64)
        device.run("lora.column_squares", arrays[0], _BAND, sums)
        return sums


class _ColumnFactors(Statistic):
    """DoRA's scale for each column of a matrix: its trained magnitude over its Euclidean norm."""

    __slots__ = ("magnitudes", "squares")

    def __init__(self, values: Node, magnitudes: Node) -> None:
        self.squares = _ColumnSquares(values)
        self.magnitudes = magnitudes
        self.shape = magnitudes.shape
        self.dtype = FLOAT32

    @property
    def inputs(self) -> Sequence[Producer]:
        return self.squares, self.magnitudes

    def reduce(self, values: Sequence[HostArray]) -> HostArray:
        squares, magnitudes = values
        total = np.zeros(self.shape)
        for band in squares:
            total += band
        with np.errstate(all="ignore"):  # The kernel that applies them refuses what is not finite.
            return np.asarray(magnitudes / np.sqrt(total).astype(np.float32))


def merged(weight: Node, delta: Delta, rounding: Rounding) -> Node:
    """A lazy weight plus its LoRA update, summed in float32 and rounded once."""
    result = _Merge(weight, delta, rounding._replace(dtype=_kernel_dtype(rounding.dtype)), is_final=True)
    return cast(result, rounding.dtype, rounding.name)


def merged_with_magnitudes(weight: Node, delta: Delta, magnitudes: Node, axis: int, rounding: Rounding) -> Node:
    """`weight + delta`, with each row (axis 0) or column (axis 1) scaled to its magnitude.

    This is DoRA (https://arxiv.org/abs/2402.09353). The result is rounded once.
    """
    dtype, name, findings_key, dither = rounding
    values = _Merge(weight, delta, Rounding(FLOAT32, name, findings_key), is_final=False)
    vector = cast(cached_if_remote(magnitudes), FLOAT32, name)
    rescale: type[_Rescale] = _NormalizeRows
    if axis == 1:
        rescale = _ScaleColumns
        vector = _ColumnFactors(values, vector)
    wanted = rescale(values, vector, name)
    stored = rounded(wanted, _kernel_dtype(dtype), name, dither)
    return cast(Compared(weight, wanted, stored, [Gauge(SURVIVAL, findings_key)]), dtype, name)
