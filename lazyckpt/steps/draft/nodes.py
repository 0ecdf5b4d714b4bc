"""The two kinds of tensor that a new head needs: random matrices, and chosen rows of the base's."""

import hashlib
import math
from collections.abc import Hashable, Sequence

import numpy as np

from lazyckpt.graph.cast import cast
from lazyckpt.graph.device import Array, Device, HostArray
from lazyckpt.graph.dtypes import FLOAT32, KERNEL_FLOATS, DType
from lazyckpt.graph.evaluate import cost_of
from lazyckpt.graph.node import Need, Node, Producer
from lazyckpt.graph.regions import Region, Shape, extents
from lazyckpt.graph.stored import constant
from lazyckpt.graph.views import Unary, sliced

_WINDOW_ROWS = 16


class Uniform(Node):
    """A random matrix, uniform within ±1/√columns, as `torch.nn.Linear` starts its weight.

    A value depends only on `key` and on its position, and so not on how the matrix is chunked.
    """

    __slots__ = ("keys",)
    kernels = ("seeded.uniform",)

    def __init__(self, shape: Shape, dtype: DType, key: str) -> None:
        digest = hashlib.sha256(key.encode()).digest()
        self.shape = shape
        self.dtype = dtype
        self.keys = (int.from_bytes(digest[:4], "little"), int.from_bytes(digest[4:8], "little"))

    @property
    def inputs(self) -> Sequence[Producer]:
        return ()

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        out = device.empty(extents(region), self.dtype)
        (top, _), (left, _) = region
        device.run("seeded.uniform", out, *self.keys, top, left, 2.0**-23 / math.sqrt(self.shape[1]))
        return out


class PickedRows(Unary):
    """The lazy tensor `matrix[rows]` for scattered row numbers. Rows that lie close together share one read."""

    __slots__ = ("_digest", "_window_ranks", "_window_rows", "rows")

    def __init__(self, source: Node, rows: HostArray) -> None:
        super().__init__(source, (len(rows), source.shape[1]))
        self.rows = rows
        self._window_rows = math.lcm(_WINDOW_ROWS, source.grain[0])
        # For each picked row, how many of the windows that are fetched lie before its own.
        _, self._window_ranks = np.unique(rows // self._window_rows, return_inverse=True)
        self._digest = hashlib.sha256(rows.tobytes()).digest()

    @property
    def variant(self) -> Hashable:
        return self._digest

    def needs(self, region: Region) -> Sequence[Need]:
        return [(self.source, (span, region[1])) for span in self._spans(*region[0])]

    def scratch(self, region: Region) -> int:
        # Chunks are sized from a few samples, so each is charged for as many windows as the worst of its height.
        (start, stop), columns = region
        height = stop - start
        ranks = self._window_ranks
        widest_spread = (ranks[height - 1 :] - ranks[: len(ranks) - height + 1]).max()
        own_spread = ranks[stop - 1] - ranks[start]
        window = (0, min(self._window_rows, self.source.shape[0]))
        window_bytes = cost_of(self.source, (window, columns)).memory
        return super().scratch(region) + int(widest_spread - own_spread) * window_bytes

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        out = device.empty(extents(region), self.dtype)
        fetched = zip(self._spans(*region[0]), arrays, strict=True)
        bottom = 0
        position = 0
        for start, stop in _runs(self.rows[slice(*region[0])]):
            if start >= bottom:
                (top, bottom), array = next(fetched)
            device.copy(out[position : position + stop - start], array[start - top : stop - top])
            position += stop - start
        return out

    def _spans(self, start: int, stop: int) -> list[tuple[int, int]]:
        """The row ranges of the source matrix to read for `rows[start:stop]`, widened to aligned blocks of rows."""
        size = self._window_rows
        windows = np.unique(self.rows[start:stop] // size)
        return [(first * size, min(end * size, self.source.shape[0])) for first, end in _runs(windows)]


def _runs(increasing: HostArray) -> list[tuple[int, int]]:
    """The start and stop of each stretch of consecutive numbers."""
    breaks = np.flatnonzero(np.diff(increasing) != 1)
    starts = increasing[np.append(0, breaks + 1)]
    stops = increasing[np.append(breaks, -1)] + 1
    return list(zip(starts.tolist(), stops.tolist(), strict=True))


def pick_rows(node: Node, rows: HostArray) -> Node:
    """A lazy matrix of the given rows of another matrix. The row numbers must increase strictly."""
    first = int(rows[0])
    last = int(rows[-1])
    if last - first + 1 == len(rows):
        return sliced(node, (range(first, last + 1), range(node.shape[1])))
    return PickedRows(node, rows)


def initial_value(name: str, shape: Shape, dtype: DType, seed: int) -> Node:
    """The starting value of a new draft head's tensor: ones for a norm, and seeded random numbers for a matrix."""
    if len(shape) == 1:
        return cast(constant(np.ones(shape, np.float32), FLOAT32), dtype, name)
    generated = dtype if dtype in KERNEL_FLOATS else FLOAT32
    return cast(Uniform(shape, generated, f"{seed}:{name}"), dtype, name)
