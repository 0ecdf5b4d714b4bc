"""The invertible operations that turn a weight, as transformers stores it, into the tensors of another layout."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from lazyckpt.errors import RefusedError
from lazyckpt.graph.cast import cast
from lazyckpt.graph.device import Array, Device
from lazyckpt.graph.dtypes import FLOAT32, INT32, INT64, DType
from lazyckpt.graph.node import Node
from lazyckpt.graph.regions import Region, Shape, extents
from lazyckpt.graph.views import Unary, concatenate, cut, permute, reshape, transpose


@dataclass(frozen=True)
class Arrangement:
    """Rearranges one weight into one or more tensors, and back. The base class leaves the weight as it is."""

    def forward(self, weight: Node) -> Sequence[Node]:
        return (weight,)

    def backward(self, tensors: Sequence[Node]) -> Node:
        return tensors[0]

    def shapes(self, shape: Shape) -> Sequence[Shape]:
        """The shapes of the tensors that a weight of this shape becomes."""
        return (shape,)

    def columns(self, vector: Node) -> Sequence[Node | None]:
        """Permutes a per-input-channel vector, such as importance, to match the columns of each rearranged tensor.

        It gives None for a tensor whose columns are not the weight's input channels.
        """
        return (vector,)

    @property
    def moves_whole_rows(self) -> bool:
        """Whether the arrangement only reorders whole rows, and so also works on quantized rows."""
        return True


@dataclass(frozen=True)
class Chained(Arrangement):
    """Two reversible tensor rearrangements, such as a transpose and then a split, applied one after the other."""

    first: Arrangement
    then: Arrangement

    def forward(self, weight: Node) -> Sequence[Node]:
        return self.then.forward(*self.first.forward(weight))

    def backward(self, tensors: Sequence[Node]) -> Node:
        return self.first.backward([self.then.backward(tensors)])

    def shapes(self, shape: Shape) -> Sequence[Shape]:
        return self.then.shapes(*self.first.shapes(shape))

    def columns(self, vector: Node) -> Sequence[Node | None]:
        (moved,) = self.first.columns(vector)
        return self.then.columns(moved or vector)

    @property
    def moves_whole_rows(self) -> bool:
        return self.first.moves_whole_rows and self.then.moves_whole_rows


@dataclass(frozen=True)
class Regrouped(Arrangement):
    """Permutes one axis: from `start` on, views it as `[groups, outer, inner, width]`, and swaps outer and inner."""

    outer: int
    inner: int
    width: int = 1
    axis: int = 0
    start: int = 0

    def forward(self, weight: Node) -> Sequence[Node]:
        return (self._swapped(weight, self.axis, self.outer, self.inner),)

    def backward(self, tensors: Sequence[Node]) -> Node:
        return self._swapped(tensors[0], self.axis, self.inner, self.outer)

    def columns(self, vector: Node) -> Sequence[Node | None]:
        return (self._swapped(vector, 0, self.outer, self.inner) if self.axis else vector,)

    @property
    def moves_whole_rows(self) -> bool:
        return self.axis == 0

    def _swapped(self, node: Node, axis: int, outer: int, inner: int) -> Node:
        if 1 in (outer, inner):
            return node
        kept = cut(node, axis, range(self.start))
        moved = cut(node, axis, range(self.start, node.shape[axis]))
        groups = moved.shape[axis] // (outer * inner * self.width)
        grid = reshape(moved, (*node.shape[:axis], groups, outer, inner, self.width, *node.shape[axis + 1 :]))
        order = list(range(len(grid.shape)))
        order[axis + 1], order[axis + 2] = order[axis + 2], order[axis + 1]
        return concatenate([kept, reshape(permute(grid, order), moved.shape)], axis)


@dataclass(frozen=True)
class RotaryPairs(Arrangement):
    """The rotary (RoPE) permutation of a query or key matrix: moves the two rows of each pair next to each other.

    transformers rotates each row of a head with the one half a head on. Meta's code rotates it with its neighbour.
    """

    head_size: int

    def forward(self, weight: Node) -> Sequence[Node]:
        return self._permutation(weight).forward(weight)

    def backward(self, tensors: Sequence[Node]) -> Node:
        return self._permutation(tensors[0]).backward(tensors)

    def _permutation(self, node: Node) -> Regrouped:
        if not node.shape or not self.head_size or self.head_size % 2 or node.shape[0] % self.head_size:
            raise ValueError(f"{list(node.shape)} is not made of heads of {self.head_size} rows in pairs")
        return Regrouped(2, self.head_size // 2)


class Squeezed(Arrangement):
    """Drops the middle axis, of length 1, from a convolution."""

    def forward(self, weight: Node) -> Sequence[Node]:
        return (reshape(weight, *self.shapes(weight.shape)),)

    def backward(self, tensors: Sequence[Node]) -> Node:
        channels, taps = tensors[0].shape
        return reshape(tensors[0], (channels, 1, taps))

    def shapes(self, shape: Shape) -> Sequence[Shape]:
        return (shape[::2],)


@dataclass(frozen=True)
class Reshaped(Arrangement):
    """Gives a weight of shape `before` the shape `after`, with its elements in the same order."""

    before: Shape
    after: Shape

    def forward(self, weight: Node) -> Sequence[Node]:
        return (reshape(weight, self.after),)

    def backward(self, tensors: Sequence[Node]) -> Node:
        return reshape(tensors[0], self.before)

    def shapes(self, shape: Shape) -> Sequence[Shape]:
        return (self.after,)

    @property
    def moves_whole_rows(self) -> bool:
        return False


class InputsLast(Arrangement):
    """Transposes a matrix, or each in a stack of experts, from `[in, out]` to `[out, in]`."""

    def forward(self, weight: Node) -> Sequence[Node]:
        return (transpose(weight),)

    def backward(self, tensors: Sequence[Node]) -> Node:
        return transpose(tensors[0])

    def shapes(self, shape: Shape) -> Sequence[Shape]:
        *experts, inputs, outputs = shape
        return ((*experts, outputs, inputs),)


class Halves(Arrangement):
    """Splits a joined gate and up projection, or a stack of them, into the first and the second half of its rows."""

    def forward(self, weight: Node) -> Sequence[Node]:
        axis = len(weight.shape) - 2
        half = weight.shape[axis] // 2
        return cut(weight, axis, range(half)), cut(weight, axis, range(half, 2 * half))

    def backward(self, tensors: Sequence[Node]) -> Node:
        return concatenate(tensors, len(tensors[0].shape) - 2)

    def shapes(self, shape: Shape) -> Sequence[Shape]:
        *experts, rows, columns = shape
        return [(*experts, rows // 2, columns)] * 2

    def columns(self, vector: Node) -> Sequence[Node | None]:
        return vector, vector


@dataclass(frozen=True)
class Deinterleaved(Arrangement):
    """Sorts rows that come in `groups`, each with parts of these `heights`, by part: `q k v q k v` to `q q k k v v`."""

    groups: int
    heights: tuple[int, ...]

    def forward(self, weight: Node) -> Sequence[Node]:
        if self.groups == 1:
            return (weight,)
        rest = weight.shape[1:]
        grid = reshape(weight, (self.groups, sum(self.heights), *rest))
        parts = (cut(grid, 1, span) for span in _spans(self.heights))
        return (concatenate([reshape(part, (self.groups * part.shape[1], *rest)) for part in parts], 0),)

    def backward(self, tensors: Sequence[Node]) -> Node:
        (tensor,) = tensors
        if self.groups == 1:
            return tensor
        parts = (cut(tensor, 0, span) for span in _spans([self.groups * height for height in self.heights]))
        grids = [reshape(part, (self.groups, part.shape[0] // self.groups, *part.shape[1:])) for part in parts]
        return reshape(concatenate(grids, 1), tensor.shape)


@dataclass(frozen=True)
class Split(Arrangement):
    """Cuts a matrix into consecutive blocks of rows, of these `heights`."""

    heights: tuple[int, ...]

    def forward(self, weight: Node) -> Sequence[Node]:
        return [cut(weight, 0, span) for span in _spans(self.heights)]

    def backward(self, tensors: Sequence[Node]) -> Node:
        return concatenate(tensors, 0)

    def shapes(self, shape: Shape) -> Sequence[Shape]:
        return [(height, *shape[1:]) for height in self.heights]

    def columns(self, vector: Node) -> Sequence[Node | None]:
        return [vector] * len(self.heights)


@dataclass(frozen=True)
class Undone(Arrangement):
    """The inverse of a permutation of a weight's rows."""

    permutation: Arrangement

    def forward(self, weight: Node) -> Sequence[Node]:
        return (self.permutation.backward([weight]),)

    def backward(self, tensors: Sequence[Node]) -> Node:
        return self.permutation.forward(tensors[0])[0]


def _spans(lengths: Sequence[int]) -> list[range]:
    """Consecutive ranges of these lengths, from zero."""
    return [range(*edges) for edges in itertools.pairwise([0, *itertools.accumulate(lengths)])]


@dataclass(frozen=True)
class RotaryHalves(Arrangement):
    """Undoes the rotary (RoPE) permutation in the first `rotated` rows of each head: neighbours move half apart."""

    head_size: int
    rotated: int

    def forward(self, weight: Node) -> Sequence[Node]:
        return (self._within_heads(weight, Regrouped(self.rotated // 2, 2, axis=1)),)

    def backward(self, tensors: Sequence[Node]) -> Node:
        return self._within_heads(tensors[0], Regrouped(2, self.rotated // 2, axis=1))

    def _within_heads(self, node: Node, order: Regrouped) -> Node:
        heads = reshape(node, (node.shape[0] // self.head_size, self.head_size, *node.shape[1:]))
        moved, kept = (cut(heads, 1, span) for span in _spans([self.rotated, self.head_size - self.rotated]))
        return reshape(concatenate([*order.forward(moved), kept], 1), node.shape)


class Alternating(Arrangement):
    """De-interleaves a stack of experts into two: one of each expert's even outputs, and one of its odd ones."""

    def forward(self, weight: Node) -> Sequence[Node]:
        return [cut(weight, 1, range(first, weight.shape[1], 2)) for first in (0, 1)]

    def backward(self, tensors: Sequence[Node]) -> Node:
        experts, outputs, *inputs = tensors[0].shape
        pairs = concatenate([reshape(tensor, (experts, outputs, 1, *inputs)) for tensor in tensors], 2)
        return reshape(pairs, (experts, 2 * outputs, *inputs))

    def shapes(self, shape: Shape) -> Sequence[Shape]:
        return [(shape[0], shape[1] // 2, *shape[2:])] * 2

    def columns(self, vector: Node) -> Sequence[Node | None]:
        return vector, vector


@dataclass(frozen=True)
class LatentHeads(Arrangement):
    """Splits multi-head latent attention's `kv_b_proj` into per-head keys, transposed, and per-head values."""

    key_width: int
    value_width: int

    def forward(self, weight: Node) -> Sequence[Node]:
        width = self.key_width + self.value_width
        heads = reshape(weight, (weight.shape[0] // width, width, weight.shape[1]))
        return transpose(cut(heads, 1, range(self.key_width))), cut(heads, 1, range(self.key_width, width))

    def backward(self, tensors: Sequence[Node]) -> Node:
        keys, values = tensors
        heads = concatenate([transpose(keys), values], 1)
        count, width, rank = heads.shape
        return reshape(heads, (count * width, rank))

    def shapes(self, shape: Shape) -> Sequence[Shape]:
        count = shape[0] // (self.key_width + self.value_width)
        return (count, shape[1], self.key_width), (count, self.value_width, shape[1])

    def columns(self, vector: Node) -> Sequence[Node | None]:
        return None, vector

    @property
    def moves_whole_rows(self) -> bool:
        return False


class _Elementwise(Unary):
    """Applies NumPy functions in turn to a float32 vector. It works in float64, so that every machine rounds alike."""

    __slots__ = ("functions",)
    host_only = True

    def __init__(self, source: Node, *functions: Callable[[Array], Array]) -> None:
        super().__init__(cast(source, FLOAT32, "a vector"))
        self.functions = functions

    def scratch(self, region: Region) -> int:
        return 7 * super().scratch(region)

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        out = device.empty(extents(region), FLOAT32)
        values = arrays[0].astype(np.float64)
        with np.errstate(all="ignore"):
            for function in self.functions:
                values = function(values)
            out[...] = values
        return out


class PlusOne(Arrangement):
    """Adds one to the weight of a norm that multiplies by `1 + weight` in transformers."""

    def forward(self, weight: Node) -> Sequence[Node]:
        return (_Elementwise(weight, partial(np.add, 1)),)

    def backward(self, tensors: Sequence[Node]) -> Node:
        return _Elementwise(tensors[0], partial(np.add, -1))

    @property
    def moves_whole_rows(self) -> bool:
        return False


class Decay(Arrangement):
    """Converts a linear-attention layer's `A_log` to `-exp(A_log)`, as llama.cpp stores it, and back."""

    def forward(self, weight: Node) -> Sequence[Node]:
        return (_Elementwise(weight, np.exp, np.negative),)

    def backward(self, tensors: Sequence[Node]) -> Node:
        return _Elementwise(tensors[0], np.negative, np.log)

    @property
    def moves_whole_rows(self) -> bool:
        return False


class Exponential(Decay):
    """Converts a linear-attention layer's `A_log` to `exp(A_log)`, and back."""

    def forward(self, weight: Node) -> Sequence[Node]:
        return (_Elementwise(weight, np.exp),)

    def backward(self, tensors: Sequence[Node]) -> Node:
        return _Elementwise(tensors[0], np.log)


class _Integers(Unary):
    """Converts a tensor of integers to another width."""

    __slots__ = ()
    host_only = True

    def __init__(self, source: Node, dtype: DType) -> None:
        super().__init__(source, dtype=dtype)

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        out = device.empty(extents(region), self.dtype)
        out[...] = arrays[0]
        if not np.array_equal(out, arrays[0]):
            raise RefusedError(f"A table of indices has a value that does not fit {self.dtype}.")
        return out


class Indices(Arrangement):
    """Narrows a table of indices, such as each token's experts, from int64 to int32, and widens it back."""

    def forward(self, weight: Node) -> Sequence[Node]:
        return (_Integers(weight, INT32),)

    def backward(self, tensors: Sequence[Node]) -> Node:
        return _Integers(tensors[0], INT64)
