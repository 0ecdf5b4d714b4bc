"""Rounds a matrix so that its outputs, and not its weights, stay close to the original's.

GPTQ: https://arxiv.org/abs/2210.17323. It is computed in the equivalent form of LDLQ, which needs the Cholesky factor
of H itself and no inverse: https://arxiv.org/abs/2307.13304, section 3. The drift term follows GPTAQ:
https://arxiv.org/abs/2504.02692.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from lazyckpt.engine.materialize import materialize
from lazyckpt.formats.codecs.search import Lattice, Search
from lazyckpt.graph.cpu import run_kernel
from lazyckpt.graph.device import HostArray
from lazyckpt.graph.dtypes import FLOAT32
from lazyckpt.graph.stored import constant
from lazyckpt.graph.views import sliced
from lazyckpt.inference.matrices import tensor_of
from lazyckpt.inference.stash import bytes_of

TILE_ROWS = 1024
"""How many rows of a matrix are rounded at a time. Rows are independent."""
_BLOCK = 32  # Columns that the kernel rounds between two matrix products.
_BAND = 256  # Columns of a Gram matrix that one product gives.
_DAMPINGS = (0.01, 0.1, 1.0)
_DRIFT_SHARE = 0.5
# As shares of a row's norm.
_LARGEST_SHIFT = 0.25
_LARGEST_ERROR = 0.5


class Moments:
    """Accumulates GPTQ's Hessian and error-correction sums from inputs Y (quantized model) and X (original)."""

    def __init__(self, width: int, device: torch.device) -> None:
        self.gram = torch.zeros(width, width, device=device)
        """The Hessian YᵀY. Only its lower triangle is summed."""
        self.input_drift: Tensor | None = None
        """Yᵀ(X - Y): how the quantized model's inputs have drifted from the original's."""
        self.output_drift: Tensor | None = None
        """For one matrix: Yᵀ times the rest of what its outputs lack, such as the residual stream's drift."""

    def add(self, inputs: Tensor) -> None:
        for start in range(0, inputs.shape[1], _BAND):
            band = slice(start, start + _BAND)
            self.gram[start:, band].addmm_(inputs[:, start:].T, inputs[:, band])

    def add_input_drift(self, inputs: Tensor, drift: Tensor) -> None:
        self.input_drift = _plus_product(self.input_drift, inputs, drift)

    def add_output_drift(self, inputs: Tensor, drift: Tensor) -> None:
        self.output_drift = _plus_product(self.output_drift, inputs, drift)


def _plus_product(total: Tensor | None, inputs: Tensor, other: Tensor) -> Tensor:
    return inputs.T @ other if total is None else total.addmm_(inputs.T, other)


class Solver:
    """Runs GPTQ on matrices that share one input, such as q, k and v. It frees the Hessian in `moments`."""

    def __init__(self, moments: Moments) -> None:
        self._moments = moments
        # From least to most important: columns are rounded from the last, while most is left to absorb their error.
        self._order = moments.gram.diagonal().argsort(stable=True)
        self._factor = _damped_factor(self._take_ordered_gram())

    @property
    def has_failed(self) -> bool:
        """Whether no damping made the Hessian positive definite. Its matrices then only get searched scales."""
        return self._factor is None

    def parts(self, search: Search, importance: Tensor) -> Iterator[tuple[int, list[HostArray]]]:
        """Quantizes a matrix tile by tile. Yields each tile's first row, and its codes and scales."""
        for start, weights in tiles(search):
            if self._factor is None:
                yield start, searched(search, weights, importance)
                continue
            original = weights.to(self._factor.device).float()
            weights = self._corrected(original, start, self._factor)
            rounded, *scales = parts = searched(search, weights, importance)
            lattice = search.lattice([*parts, *map(materialize, search.shared)])
            levels = self._levels(weights, lattice, self._factor)
            codes = search.codes(levels, lattice)
            strays = _strayed_rows(levels, lattice, original.cpu().numpy())
            codes[strays] = rounded[strays]
            yield start, [codes, *scales]

    def _take_ordered_gram(self) -> Tensor:
        gram = self._moments.gram
        del self._moments.gram
        for start in range(0, len(gram), _BAND):
            stop = start + _BAND
            gram[start:stop, stop:] = gram[stop:, start:stop].T
        ordered = torch.empty_like(gram)
        for rows, out in zip(torch.split(self._order, _BAND), torch.split(ordered, _BAND), strict=True):
            torch.index_select(gram[rows], 1, self._order, out=out)
        return ordered

    def _corrected(self, weights: Tensor, start: int, factor: Tensor) -> Tensor:
        """Adjusts weights before rounding, to partly offset the error that earlier quantized layers introduced."""
        moments = self._moments
        if moments.input_drift is None and moments.output_drift is None:
            return weights
        missing = weights.new_zeros(weights.T.shape)
        if moments.input_drift is not None:
            missing.addmm_(moments.input_drift, weights.T)
        if moments.output_drift is not None:
            missing += moments.output_drift[:, start : start + len(weights)]
        halfway = torch.linalg.solve_triangular(factor, missing[self._order], upper=False)
        missing[self._order] = torch.linalg.solve_triangular(factor.T, halfway, upper=True)
        shifts = _DRIFT_SHARE * missing.T
        # A channel with huge activations drifts by far more than its row could rightly make up for.
        allowed = _LARGEST_SHIFT * weights.norm(dim=1, keepdim=True) / shifts.norm(dim=1, keepdim=True)
        return weights + shifts * torch.nan_to_num(allowed).clamp(max=1)

    def _levels(self, weights: Tensor, lattice: Lattice, factor: Tensor) -> HostArray:
        columns = weights.T[self._order].contiguous()
        errors = torch.empty_like(columns)
        order = self._order.cpu().numpy()
        groups = order // (len(order) // lattice.steps.shape[1])
        steps = np.ascontiguousarray(lattice.steps.T)
        lowest = np.ascontiguousarray(lattice.lowest.T)
        levels = np.empty(columns.shape, np.float32)
        diagonal = factor.diagonal()
        for start in reversed(range(0, len(order), _BLOCK)):
            stop = start + _BLOCK
            block = slice(start, stop)
            corrections = factor[stop:, block].T @ errors[stop:] / diagonal[block, None]
            wanted = (columns[block] + corrections).cpu()
            feedback = (factor[block, block] / diagonal[block]).cpu().contiguous()
            own = np.empty(wanted.shape, np.float32)
            lattices = steps[groups[block]], lowest[groups[block]], float(lattice.span)
            run_kernel(
                "gptq.round_columns", columns[block].cpu().numpy(), wanted.numpy(), *lattices, feedback.numpy(), own
            )
            errors[block] = wanted
            levels[order[block]] = own
        return np.ascontiguousarray(levels.T)


def _strayed_rows(levels: HostArray, lattice: Lattice, original: HostArray) -> HostArray:
    """A mask of the rows that GPTQ moved too far from the original weights, which suggests overfitting."""
    values = levels.reshape(*lattice.steps.shape, -1) * lattice.steps[..., None]
    errors = np.linalg.norm(values.reshape(original.shape) - original, axis=1)
    return np.asarray(errors > _LARGEST_ERROR * np.linalg.norm(original, axis=1))


def _damped_factor(gram: Tensor) -> Tensor | None:
    """The lower Cholesky factor of the damped Hessian. None if no damping makes it positive definite."""
    diagonal = gram.diagonal().clone()
    for damping in _DAMPINGS:
        gram.diagonal().copy_(diagonal + damping * diagonal.mean())
        factor, failure = torch.linalg.cholesky_ex(gram)
        if not failure and factor.diagonal().isfinite().all():
            return torch.as_tensor(factor)
        del factor
    return None


def tiles(search: Search) -> Iterator[tuple[int, Tensor]]:
    """Yields a dense matrix in blocks of `TILE_ROWS` rows, each with the index of its first row."""
    rows, columns = search.shape
    for start in range(0, rows, TILE_ROWS):
        yield start, tensor_of(sliced(search.source, [range(start, min(start + TILE_ROWS, rows)), range(columns)]))


def searched(search: Search, weights: Tensor, importance: Tensor) -> list[HostArray]:
    """Quantizes these rows with searched scales and no GPTQ, and returns their codes and scales."""
    dtype = search.source.dtype
    stored = weights.to("cpu", getattr(torch, dtype.name)).contiguous()
    rows = np.frombuffer(bytes_of(stored), dtype.carrier).reshape(weights.shape)
    tile = search.of(constant(rows, dtype), constant(importance.numpy(), FLOAT32))
    return [materialize(part) for part in tile.parts()]
