"""Rounds rows of a matrix so that the model's predictions, and not the weights, stay close to the original's.

GPTQ: https://arxiv.org/abs/2210.17323. It is computed in the equivalent form of LDLQ, which needs the Cholesky factor
of the Hessian itself and no inverse: https://arxiv.org/abs/2307.13304, section 3. Errors also pass from row to row,
as in YAQA: https://arxiv.org/abs/2505.22988.
"""

import contextlib
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lazyckpt.engine.gpu.backend import Stream
from lazyckpt.graph.cpu import run_kernel
from lazyckpt.graph.device import HostArray
from lazyckpt.inference.gptq.curvature import Columns, lower_factor
from lazyckpt.inference.gptq.gpu_rounding import KERNEL, GpuRounding, UntrustedError
from lazyckpt.model.grids import EncoderGrid, Rounded, ScalarGrid, WeightGrid

BLOCK_ELEMENTS = 1 << 22
"""About how many weights are rounded as one block of rows. Blocks pass no error to each other."""
_TILE = 32  # The rows that the kernel rounds at once.
_LARGEST_GROWTH = 0.75  # Of its row's largest weight: how far a weight may be moved away from zero.
_ROW_FLOOR = 0.3  # Of the mean share of a row, added to each diagonal of the outputs' Hessian.


def block_rows(columns: int) -> int:
    """How many rows of so many columns are rounded as one block."""
    return min(max(BLOCK_ELEMENTS // columns // 128, 1) * 128, 1024)


def round_block(
    weights: Tensor,
    grid: WeightGrid,
    columns: Columns,
    output_hessian: Tensor | None,
    global_scale: float,
    gpu: GpuRounding | None = None,
) -> Sequence[HostArray]:
    """Quantizes a block of rows, and returns the arrays of the grid's layout. It runs on the calling thread alone."""
    rows, row_factor = _row_order(weights, output_hessian)
    # Rows are rounded in tiles from the last. The padding lies before the first.
    rows = np.concatenate([np.full(-len(rows) % _TILE, rows[0]), rows])
    in_tiles = partial(_round_in_tiles, weights, rows, columns.order, row_factor)
    if not isinstance(grid, ScalarGrid):
        assert isinstance(grid, EncoderGrid)
        return in_tiles(_EncoderRounder(grid, columns, len(weights)))
    if gpu and gpu.is_trusted:
        with contextlib.suppress(UntrustedError), gpu.own_stream() as stream:
            return in_tiles(_GpuRounder(grid, columns, weights.numpy(), global_scale, rows, gpu, stream))
    return in_tiles(_ScalarRounder(grid, columns, weights.numpy(), global_scale))


def _round_in_tiles(
    weights: Tensor,
    rows: HostArray,
    order: HostArray,
    row_factor: Tensor | None,
    rounder: "_ScalarRounder | _EncoderRounder",
) -> Sequence[HostArray]:
    padding = len(rows) - len(weights)
    device = rounder.device
    row_factor = None if row_factor is None else row_factor.to(device)
    # Until a row is rounded, this holds its weights.
    errors = weights[rows].to(device).index_select(1, torch.from_numpy(order).to(device))
    for start in reversed(range(0, len(rows), _TILE)):
        stop = start + _TILE
        first = max(start, padding)
        wanted = errors[start:stop].clone()
        if row_factor is not None and stop < len(rows):
            own = slice(first - padding, stop - padding)
            later = row_factor[stop - padding :, own]
            shares = torch.linalg.solve_triangular(row_factor[own, own], later, upper=False, left=False)
            wanted[first - start :].addmm_(shares.T, errors[stop:])
        rounded = rounder.round(wanted, rows[start:stop], first - start)
        if isinstance(rounder, _ScalarRounder):
            rounder.redo_strays(errors[first:stop], rounded[first - start :], rows[first:stop])
        errors[start:stop] -= rounded
    return rounder.packed()


def _row_order(weights: Tensor, hessian: Tensor | None) -> tuple[HostArray, Tensor | None]:
    """Orders rows from the least to the most sensitive, and gives the Cholesky factor of their damped Hessian."""
    sizes = weights.square().mean(1)
    if hessian is None or not (shares := hessian.diagonal() * sizes).any():
        return np.arange(len(weights)), None
    order = shares.argsort(stable=True)
    damped = hessian.index_select(0, order).index_select(1, order)
    damped.diagonal().mul_(2).add_(_ROW_FLOOR * shares.mean() / sizes[order].clamp(min=1e-4 * sizes.mean()))
    return order.numpy(), lower_factor(damped.div_(damped.diagonal().median()))


class _ScalarRounder:
    """Rounds tiles column by column, and chooses each group's scale among candidates when it reaches the group."""

    device = torch.device("cpu")

    def __init__(self, grid: ScalarGrid, columns: Columns, weights: HostArray, global_scale: float) -> None:
        self._grid = grid
        self._columns = columns
        self._unordered = np.argsort(columns.order)
        self._groups = columns.order[:: grid.group] // grid.group
        units = grid.units(weights, columns.pivots[self._unordered], global_scale)
        self._rounded = Rounded(np.empty(weights.shape, np.int16), np.empty_like(units), units)
        self._settings = grid.kernel_settings()

    def round(self, wanted: Tensor, rows: HostArray, padding: int) -> Tensor:
        """Rounds the values wanted for these `rows`, of which the first few are `padding`. Returns the results."""
        return self._round(wanted, rows, padding, self._columns.feedback, self._columns.pivots)

    def redo_strays(self, weights: Tensor, rounded: Tensor, rows: HostArray) -> None:
        """Rounds those rows again, with no error passed on, in which a weight has grown far. It updates `rounded`.

        Coarse scales leave errors so large that a quiet column must move very far to make up for them. That gains
        nothing on other text, and `verify` cannot tell it from damage.
        """
        if not self._grid.has_power_of_two_scales:
            return
        growth = ((rounded - weights).abs() * (rounded.abs() > weights.abs())).amax(1)
        (strays,) = np.nonzero((growth > _LARGEST_GROWTH * weights.abs().amax(1)).cpu().numpy())
        if len(strays):
            self._collect()
            padding = _TILE - len(strays)
            tile = np.pad(strays, (padding, 0), "edge")
            again = self._round(weights.cpu()[tile], rows[tile], padding, *self._without_feedback)
            rounded[strays] = again[padding:].to(rounded.device)

    def _collect(self) -> None:
        """A hook for a subclass that holds the results of some tiles elsewhere."""

    @cached_property
    def _without_feedback(self) -> tuple[HostArray, HostArray]:
        """A feedback of zeros, which take no memory while they are only read, and the Hessian's diagonal as pivots."""
        feedback, pivots = self._columns.feedback, self._columns.pivots
        return np.zeros(feedback.shape, np.float32), np.einsum("j,jk,jk->k", pivots, feedback, feedback)

    def _round(self, wanted: Tensor, rows: HostArray, padding: int, *passing_on: HostArray) -> Tensor:
        arguments = self._arguments(wanted, rows, *passing_on)
        run_kernel(KERNEL, *arguments)
        columns, *_, errors, levels, stored = arguments
        self._record(rows, padding, levels, stored)
        return torch.from_numpy(columns - errors).T

    def _arguments(self, wanted: Tensor, rows: HostArray, *passing_on: HostArray) -> Sequence[Any]:
        """The arguments of the CPU's kernel for one tile."""
        columns = wanted.T.contiguous().numpy()
        units = self._units(rows)
        scratch = np.empty((self._grid.group, _TILE), np.float32)
        results = np.empty_like(columns), np.empty_like(columns), np.empty_like(units)
        return columns, *passing_on, *self._settings, units, scratch, *results

    def _units(self, rows: HostArray) -> HostArray:
        return np.ascontiguousarray(self._rounded.units[rows][:, self._groups].transpose(1, 2, 0))

    def _record(self, rows: HostArray, padding: int, levels: HostArray, stored: HostArray) -> None:
        self._rounded.levels[rows[padding:]] = levels[self._unordered, padding:].T
        self._rounded.stored[rows[padding:, None], self._groups] = stored[..., padding:].transpose(2, 0, 1)

    def packed(self) -> Sequence[HostArray]:
        self._collect()
        return self._grid.pack(self._rounded)


class _GpuRounder(_ScalarRounder):
    """Queues tiles on a GPU's stream without waiting for any, and downloads their results together."""

    def __init__(
        self,
        grid: ScalarGrid,
        columns: Columns,
        weights: HostArray,
        global_scale: float,
        rows: HostArray,
        gpu: GpuRounding,
        stream: Stream,
    ) -> None:
        """`rows` are those of all tiles, which will come from the last."""
        super().__init__(grid, columns, weights, global_scale)
        self.device = gpu.device
        self._launch = partial(gpu.round_tile, stream)
        self._settings_on_gpu = [self._uploaded(one) if isinstance(one, np.ndarray) else one for one in self._settings]
        self._tile_units = list(self._uploaded(np.stack([self._units(tile) for tile in rows.reshape(-1, _TILE)])))
        self._scratch = torch.empty(grid.group, _TILE, device=gpu.device)
        self._queued: list[tuple[HostArray, int, Tensor, Tensor]] = []

    def round(self, wanted: Tensor, rows: HostArray, padding: int) -> Tensor:
        columns, units = wanted.T.contiguous(), self._tile_units.pop()
        errors, levels, stored = torch.empty_like(columns), torch.empty_like(columns), torch.empty_like(units)
        given = columns, *self._columns.on_device, *self._settings_on_gpu, units, self._scratch
        self._launch(
            [*given, errors, levels, stored],
            lambda: self._arguments(wanted.cpu(), rows, self._columns.feedback, self._columns.pivots),
        )
        self._queued.append((rows, padding, levels.to(torch.int16), stored))
        return (columns - errors).T

    def _collect(self) -> None:
        if self._queued:
            rows, paddings, *results = zip(*self._queued, strict=True)
            self._queued = []
            for tile in zip(rows, paddings, *(torch.stack(each).cpu().numpy() for each in results), strict=True):
                self._record(*tile)

    def _uploaded(self, array: HostArray) -> Tensor:
        return torch.from_numpy(array).to(self.device)


class _EncoderRounder:
    """Rounds tiles a whole group at a time by the format's own encoder, so errors pass on only between groups."""

    device = torch.device("cpu")

    def __init__(self, grid: EncoderGrid, columns: Columns, row_count: int) -> None:
        self._grid = grid
        self._columns = columns
        ((row_bytes, _),) = grid.layout(len(columns.order))
        groups = len(columns.order) // grid.group
        self._bytes = np.empty((row_count, groups, row_bytes // groups), np.uint8)

    def round(self, wanted: Tensor, rows: HostArray, padding: int) -> Tensor:
        """Rounds the values wanted for these `rows`, of which the first few are `padding`. Returns the results."""
        group = self._grid.group
        feedback, pivots = torch.from_numpy(self._columns.feedback), torch.from_numpy(self._columns.pivots)
        errors = wanted.clone()
        for start in reversed(range(0, len(pivots), group)):
            own, later = slice(start, start + group), slice(start + group, None)
            pressure = feedback[own, later] @ errors[:, later].T
            corrected = wanted[:, own] + torch.linalg.solve_triangular(feedback[own, own], pressure, upper=True).T
            importance = pivots[own] @ feedback[own, own].square()
            blocks, values = self._grid.round(corrected.contiguous().numpy(), importance.numpy())
            self._bytes[rows[padding:], self._columns.order[start] // group] = blocks[padding:]
            errors[:, own] -= torch.from_numpy(values)
        return wanted - errors

    def packed(self) -> Sequence[HostArray]:
        return [self._bytes.reshape(len(self._bytes), -1)]
