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
    """Even within ±1/√columns, as torch starts a linear layer. A value depends only on the key and its position."""

    __slots__ = ("keys",)
    kernels = ("seeded.uniform",)

    def __init__(self, shape: Shape, dtype: DType, key: str) -> None:
        digest = hashlib.sha256(key.encode()).digest()
        self.shape, self.dtype = shape, dtype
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
    """Scattered rows of a matrix. They are fetched in windows, so that near neighbours share one read."""

    __slots__ = ("_digest", "_height", "_ranks", "rows")

    def __init__(self, source: Node, rows: HostArray) -> None:
        super().__init__(source, (len(rows), source.shape[1]))
        self.rows, self._height = rows, math.lcm(_WINDOW_ROWS, source.grain[0])
        self._ranks = np.unique(rows // self._height, return_inverse=True)[1]
        self._digest = hashlib.sha256(rows.tobytes()).digest()

    @property
    def variant(self) -> Hashable:
        return self._digest

    def needs(self, region: Region) -> Sequence[Need]:
        return [(self.source, (span, region[1])) for span in self._spans(*region[0])]

    def scratch(self, region: Region) -> int:
        # Chunks are sized from a few samples, so each is charged for as many windows as the worst of its height.
        (start, stop), ranks = region[0], self._ranks
        most = (ranks[stop - start - 1 :] - ranks[: len(ranks) - (stop - start) + 1]).max()
        spare = int(most - (ranks[stop - 1] - ranks[start]))
        window = cost_of(self.source, ((0, min(self._height, self.source.shape[0])), region[1])).memory
        return super().scratch(region) + spare * window

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        out, rows = device.empty(extents(region), self.dtype), self.rows[slice(*region[0])]
        fetched, bottom, position = zip(self._spans(*region[0]), arrays, strict=True), 0, 0
        for start, stop in _runs(rows):
            if start >= bottom:
                (top, bottom), array = next(fetched)
            device.copy(out[position : position + stop - start], array[start - top : stop - top])
            position += stop - start
        return out

    def _spans(self, start: int, stop: int) -> list[tuple[int, int]]:
        windows = np.unique(self.rows[start:stop] // self._height)
        return [(first * self._height, min(end * self._height, self.source.shape[0])) for first, end in _runs(windows)]


def _runs(increasing: HostArray) -> list[tuple[int, int]]:
    """The start and stop of each stretch of consecutive numbers."""
    breaks = np.flatnonzero(np.diff(increasing) != 1)
    starts, lasts = increasing[np.append(0, breaks + 1)], increasing[np.append(breaks, -1)]
    return list(zip(starts.tolist(), (lasts + 1).tolist(), strict=True))


def pick_rows(node: Node, rows: HostArray) -> Node:
    """`rows` increase strictly."""
    first, last = int(rows[0]), int(rows[-1])
    if last - first + 1 == len(rows):
        return sliced(node, (range(first, last + 1), range(node.shape[1])))
    return PickedRows(node, rows)


def initial_value(name: str, shape: Shape, dtype: DType, seed: int) -> Node:
    """Ones for a norm, and for a matrix a random stream of its own."""
    if len(shape) == 1:
        return cast(constant(np.ones(shape, np.float32), FLOAT32), dtype, name)
    return cast(Uniform(shape, dtype if dtype in KERNEL_FLOATS else FLOAT32, f"{seed}:{name}"), dtype, name)
