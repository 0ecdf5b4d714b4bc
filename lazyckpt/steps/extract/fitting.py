"""Fits a product of low rank to a difference of any size, by randomized subspace iteration.

The method is algorithm 4.4 of Halko, Martinsson and Tropp: https://arxiv.org/abs/0909.4061
The difference is computed once, into memory or a scratch file, and read from there in bands of a fixed height.
"""

import hashlib
import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from lazyckpt.graph.cast import cast
from lazyckpt.graph.device import Array, Device, Findings, HostArray
from lazyckpt.graph.dtypes import FLOAT32, FLOAT64, KERNEL_FLOATS
from lazyckpt.graph.node import Need, Node, Producer
from lazyckpt.graph.regions import Region, whole
from lazyckpt.graph.scratch_array import ScratchArray
from lazyckpt.graph.stages import LargeStatistic
from lazyckpt.graph.stored import constant
from lazyckpt.graph.views import permute, reshape, sliced
from lazyckpt.steps.merge.nodes import Blend
from lazyckpt.storage.sizes import MIB

_ROUNDS = 4
_BAND_ELEMENTS = 1 << 20
_LIBRARY_BYTES = 16 * MIB  # What BLAS and LAPACK touch of their own buffers.
_BASIS_COPIES = 4  # In float64, while the basis is made orthonormal.
_MINUS = constant(np.array([1, -1], np.float32), FLOAT32)


class _Difference(Blend):
    __slots__ = ()

    def invalid(self, device: Device) -> Array:
        return device.flag(f"{self.key} holds NaN or infinity in one of the models, so no factors can be fitted to it.")


class _Fit(LargeStatistic):
    """Fits low-rank LoRA factors to a batch of weight differences by randomized SVD.

    The result is one flat tensor: each A, each B, the norm of all the products, and that of all the differences.
    """

    __slots__ = ("differences", "key", "rank")

    def __init__(self, key: str, differences: Node, rank: int) -> None:
        count, rows, columns = differences.shape
        self.key = key
        self.name = f"the difference in {key}"
        self.differences = differences
        self.rank = rank
        self.shape = (count * rank * (columns + rows) + 2,)
        self.dtype = FLOAT32

    @property
    def inputs(self) -> Sequence[Producer]:
        return (self.differences,)

    @property
    def _width(self) -> int:
        """The number of vectors in the randomized SVD: the LoRA rank, plus oversampling for faster convergence."""
        return min(self.rank + max(16, self.rank // 2), *self.differences.shape[1:])

    @property
    def working_bytes(self) -> int:
        columns = self.differences.shape[2]
        bands = 4 * max(_BAND_ELEMENTS, columns) * FLOAT32.itemsize
        basis = (_BASIS_COPIES + 1) * columns * self._width * FLOAT64.itemsize
        return _LIBRARY_BYTES + bands + basis + 2 * self.rank * columns * FLOAT32.itemsize

    def reduce_into(self, partials: Sequence[ScratchArray], out: ScratchArray) -> None:
        count, rows, columns = self.differences.shape
        random = np.random.default_rng(list(hashlib.sha256(self.key.encode()).digest()))
        squares = np.zeros(2)
        for number in range(count):
            matrix = _Matrix(partials[0], number)
            directions, strengths = self._leading(matrix, random)
            # The two factors share each direction's strength, so that neither is tiny in a narrow type.
            roots = np.sqrt(strengths * matrix.norm).astype(np.float32)
            _write(out, number * self.rank * columns, self._padded(directions * roots).T)
            position = (count * columns + number * rows) * self.rank
            for band in matrix.bands():
                position = _write(out, position, self._padded(band @ directions * (np.float32(matrix.norm) / roots)))
            squares += np.square(matrix.norm) * np.array([np.square(strengths).sum(), 1])
        _write(out, self.shape[0] - 2, np.sqrt(squares))

    def _leading(self, matrix: "_Matrix", random: np.random.Generator) -> tuple[HostArray, HostArray]:
        """A matrix's leading right singular vectors, as columns, and their singular values, all above zero."""
        columns = self.differences.shape[2]
        if not matrix.norm:
            return np.zeros((columns, 0), np.float32), np.zeros(0)
        basis = random.standard_normal((columns, self._width), np.float32)
        compass = basis[:, 0].copy()
        for _ in range(_ROUNDS):
            images = np.zeros_like(basis)
            for band in matrix.bands():
                images += band.T @ (band @ basis)
            basis = np.linalg.qr(images).Q

        gram = np.zeros((self._width, self._width))
        for band in matrix.bands():
            projected = (band @ basis).astype(np.float64)
            gram += projected.T @ projected
        squares, turns = np.linalg.eigh(gram)
        largest = [index for index in np.argsort(-squares)[: self.rank] if squares[index] > 0]
        directions = basis @ turns[:, largest].astype(np.float32)
        # The signs are LAPACK's choice. Fixing them lets an A and a B from two machines fit together.
        directions *= np.where(compass @ directions < 0, -1, 1).astype(np.float32)
        return directions, np.sqrt(squares[largest])

    def _padded(self, factor: HostArray) -> HostArray:
        """A factor, padded with columns of zeros up to the rank."""
        return np.pad(factor, ((0, 0), (0, self.rank - factor.shape[1])))


class _Matrix:
    """One weight difference, read in blocks of rows and divided by its norm, so that squaring cannot overflow."""

    def __init__(self, stack: ScratchArray, number: int) -> None:
        self._stack = stack
        self._number = number
        squares = sum(float(np.einsum("ij,ij->", band, band, dtype=np.float64)) for band in self._plain_bands())
        self.norm = float(np.float32(np.sqrt(squares)))
        self._kept: list[HostArray] = []
        if math.prod(stack.shape[1:]) <= _BAND_ELEMENTS:  # A lone band is read once for all the passes.
            self._kept = list(self.bands())

    def _plain_bands(self) -> Iterator[HostArray]:
        _, rows, columns = self._stack.shape
        height = max(1, _BAND_ELEMENTS // columns)
        for top in range(0, rows, height):
            yield self._stack.read(((self._number, self._number + 1), (top, min(top + height, rows)), (0, columns)))[0]

    def bands(self) -> Iterator[HostArray]:
        if self._kept:
            yield from self._kept
            return
        for band in self._plain_bands():
            band /= np.float32(self.norm or 1)
            yield band


def _write(out: ScratchArray, start: int, values: HostArray) -> int:
    """Writes an array, flattened to float32, into a 1-D output at `start`. Returns the offset after it."""
    out.write(((start, start + values.size),), values.astype(np.float32).reshape(-1))
    return start + values.size


class _Measuring(Node):
    """Passes an extracted LoRA factor on unchanged, and records how much of `tuned - base` the factors capture."""

    __slots__ = ("factor", "key", "norms")
    host_only = True

    def __init__(self, factor: Node, norms: Node, key: str) -> None:
        self.factor = factor
        self.norms = norms
        self.key = key
        self.shape = factor.shape
        self.dtype = factor.dtype

    @property
    def inputs(self) -> Sequence[Producer]:
        return self.factor, self.norms

    def needs(self, region: Region) -> Sequence[Need]:
        return [(self.factor, region), (self.norms, whole(self.norms.shape))]

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        device.watch(arrays[1], partial(_record, self.key))
        return arrays[0]


def _record(key: str, norms: HostArray, findings: Findings) -> None:
    findings.add(_findings_key(key), [*(norm**2 for norm in norms.tolist()), 1])


def _findings_key(key: str) -> str:
    return f"extract_lora:{key}"


def measured_squares(findings: Findings, key: str) -> tuple[float, float] | None:
    """The squared norms of an extracted `B @ A` and of the `tuned - base` that it fits. None if not computed."""
    if _findings_key(key) not in findings.sums:
        return None
    captured, total, count = findings.sums[_findings_key(key)]
    return captured / count, total / count


def fitted(key: str, tuned: Node, base: Node, rank: int) -> tuple[Node, Node]:
    """Fits LoRA's A and B to `tuned - base`, which are two matrices or two stacks of `count` matrices.

    A is `[count * rank, columns]`. B is `[rows, rank * count]`, in which the columns of a stack's matrices alternate.
    """
    if tuned.dtype is not base.dtype or tuned.dtype not in KERNEL_FLOATS:
        tuned = cast(tuned, FLOAT32, key)
        base = cast(base, FLOAT32, key)
    count, rows, columns = (1, *tuned.shape)[-3:]
    differences = _Difference(key, tuned, base, _MINUS, FLOAT32)
    fit = _Fit(key, reshape(differences, (count, rows, columns)), rank)

    middle = count * rank * columns
    end = fit.shape[0] - 2
    down = reshape(sliced(fit, [range(middle)]), (count * rank, columns))
    up = reshape(sliced(fit, [range(middle, end)]), (count, rows, rank))
    if count > 1:
        up = permute(up, (1, 2, 0))
    return _Measuring(down, sliced(fit, [range(end, end + 2)]), key), reshape(up, (rows, rank * count))
