"""Quantizes one layer's matrices from its tally: scales their channels, and rounds their rows in blocks on threads."""

import contextvars
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from lazyckpt.architectures.names import rows_with_feedback
from lazyckpt.errors import RefusedError
from lazyckpt.formats.codecs.nodes import not_finite
from lazyckpt.graph.device import HostArray
from lazyckpt.graph.dtypes import INT8
from lazyckpt.graph.node import Node
from lazyckpt.graph.stored import constant
from lazyckpt.graph.tracing import Trace
from lazyckpt.graph.views import cut, reshape
from lazyckpt.inference.gptq.curvature import Columns, CurvatureTally, InputHessian, InputSet
from lazyckpt.inference.gptq.gpu_rounding import GpuRounding
from lazyckpt.inference.gptq.solver import block_rows, round_block
from lazyckpt.inference.matrices import Matrix, tensor_of
from lazyckpt.model.folds import LARGEST_EXPONENT, STEPS_IN_AN_OCTAVE, Fold, divided, factors_of
from lazyckpt.model.grids import ScalarGrid, WeightGrid

_SCALING_POWER = 0.16
_LARGEST_GROWN = 4096.0
"""Scaling enlarges no activation beyond this. Engines may compute in float16, and other text may give larger ones."""
_NUDGES = np.array([0, -1, 1, -2, 2, -3, 3, -4])  # The steps of one octave, the smallest first.
_TOKENS_FOR_EACH_ROW = 4  # With fewer, the Hessian of a block's outputs is too noisy to pass errors on by.

_Task: TypeAlias = Callable[[], None]
_Map: TypeAlias = Callable[[Sequence[_Task]], None]
_OutputHessians: TypeAlias = dict[tuple[Matrix, bytes], list[Tensor]]
"""The Hessian of each block of rows, by the running model's matrix and the outputs that the rows give."""


@dataclass(eq=False)
class Target:
    """A tensor that GPTQ quantizes: a matrix, or a stack of them, with its inputs along the last axis."""

    name: str
    """That of its weight, for messages."""
    node: Node
    grid: WeightGrid
    matrices: Mapping[str, int]
    """The model's matrices that it is made of, each with its number of rows."""
    trace: Callable[[], Trace | None]
    results: Sequence[Node]
    """The reserved tensors for the arrays of the grid's layout, each of two axes."""
    global_scale: "GlobalScale | None" = None


@dataclass(eq=False)
class GlobalScale:
    """The one scale that some tensors share, as q, k and v do in NVFP4."""

    result: Node
    targets: list[Target] = field(default_factory=list)


class Scaling(NamedTuple):
    """A fold that GPTQ may use, the reserved tensor for its exponents, and its writer if that is a norm."""

    fold: Fold
    result: Node
    norm: Node | None


class _Piece(NamedTuple):
    """A run of a target's rows that one product of the running model computes with."""

    target: Target
    start: int
    name: str
    """The matrix that they are rows of. Empty if the target's columns are not the inputs of any."""
    rows: HostArray
    """Their numbers in that matrix."""
    inputs: HostArray
    """The input that each column reads."""
    matrix: Matrix | None = None
    outputs: HostArray | None = None
    """The product's output that each row gives."""


class LayerCurvature:
    """What the backward pass found of one layer. It keeps the Hessians of a set for all outputs that are made of it."""

    def __init__(
        self,
        tally: CurvatureTally,
        outputs: Mapping[Matrix, Trace],
        importance: Mapping[Matrix, Tensor],
        device: torch.device,
    ) -> None:
        self.tally = tally
        self._importance = importance
        self._device = device
        self.products: dict[str, list[tuple[Matrix, int, Trace]]] = defaultdict(list)
        """For each of the checkpoint's matrices: those of the running model that hold its rows, and its place there."""
        for matrix, found in outputs.items():
            for position, name in enumerate(matrix.names):
                self.products[name].append((tally.twins.get(matrix, matrix), position, found))

    def input_hessian(self, found: InputSet | None, width: int, matrix: Matrix | None) -> InputHessian:
        importance = self._importance.get(matrix) if matrix else None
        return InputHessian(found, torch.ones(width) if importance is None else importance, self._device)


class LayerSolver:
    """Quantizes the targets of one output that lie in one layer. `write` takes a reserved tensor's rows."""

    def __init__(
        self,
        curvature: LayerCurvature,
        targets: Iterable[Target],
        scalings: Mapping[str, Scaling],
        write: Callable[[Node, HostArray, int], None],
        gpu: GpuRounding | None,
    ) -> None:
        """`scalings` has each fold under the name of its first reader."""
        self._curvature = curvature
        self._scalings = scalings
        self._write = write
        self._gpu = gpu
        self._pieces = {target: list(self._pieces_of(target)) for target in targets}
        self.by_inputs: dict[object, list[_Piece]] = defaultdict(list)
        """By their `InputSet`. A piece that text never reached has a key of its own."""
        self._by_matrix: dict[str, list[_Piece]] = defaultdict(list)
        for piece in itertools.chain.from_iterable(self._pieces.values()):
            self._by_matrix[piece.name].append(piece)
            found = curvature.tally.sets.get(piece.matrix) if piece.matrix else None
            self.by_inputs[found or object()].append(piece)
        self._column_factors: dict[str, HostArray] = {}
        self._row_factors: dict[str, tuple[range, HostArray]] = {}
        self._finished: set[str] = set()
        self._global_scales: dict[GlobalScale, float] = {}

    def solve(self, key: object, hessian: InputHessian, shared: _OutputHessians, run: _Map) -> None:
        """Quantizes the pieces that read the same inputs. `shared` keeps output Hessians for the other outputs."""
        pieces = self.by_inputs[key]
        names = {piece.name for piece in pieces}
        if isinstance(key, InputSet):
            for name in names & self._scalings.keys():
                self._scale(self._scalings[name], key, hessian, names)
        self._finished |= names

        def column_order(piece: _Piece) -> object:
            grid = piece.target.grid
            return grid.group, isinstance(grid, ScalarGrid), piece.inputs.tobytes(), piece.name in self._column_factors

        for alike in _grouped(pieces, column_order):
            first = alike[0]
            factors = self._column_factors.get(first.name, np.ones(len(first.inputs), np.float32))
            grid = first.target.grid
            columns = hessian.columns(first.inputs, factors, grid.group, by_column=isinstance(grid, ScalarGrid))
            run([task for piece in alike for task in self._tasks(piece, key, columns, shared)])
            del columns

    def _pieces_of(self, target: Target) -> Iterator[_Piece]:
        found = target.trace()
        if found is None:
            yield _Piece(target, 0, "", np.arange(math.prod(target.node.shape[:-1])), np.arange(target.node.shape[-1]))
            return
        names = list(target.matrices)
        for start, stop in _runs(found.matrices):
            name, rows = names[found.matrices[start]], found.rows[start:stop]
            products = self._curvature.products.get(name, [])
            # For each row of the checkpoint's matrix: which product has it, and as which output.
            places = np.full((target.matrices[name], 2), -1)
            for number, (_, position, outputs) in enumerate(products):
                (own,) = np.nonzero(outputs.matrices == position)
                places[outputs.rows[own]] = np.stack([np.full_like(own, number), own], 1)
            numbers, outputs_of_rows = places[rows].T
            for first, end in _runs(numbers):
                matrix = products[numbers[first]][0] if numbers[first] >= 0 else None
                own_outputs = np.ascontiguousarray(outputs_of_rows[first:end])
                yield _Piece(target, start + first, name, rows[first:end], found.columns, matrix, own_outputs)

    def _scale(self, scaling: Scaling, found: InputSet, hessian: InputHessian, names: set[str]) -> None:
        """Chooses a fold's factors, which enlarge the columns whose errors the other inputs can least make up for."""
        fold = scaling.fold
        readers = {name for matrix in found.matrices for name in matrix.names}
        # A norm's outputs may have a reader that the record does not know, such as a router.
        if readers != set(fold.readers) or not readers <= names:
            return
        if not all(map(self._can_scale, fold.readers if scaling.norm else (fold.writer, *fold.readers))):
            return
        energies = self._curvature.tally.column_energies(list(found.matrices))
        unexplained, energy = (np.bincount(fold.channels, each.numpy()) for each in (hessian.unexplained, energies))
        if not np.median(energy):
            return
        octaves = _SCALING_POWER * np.log2(unexplained / np.maximum(energy, 1e-6 * np.median(energy)))
        steps = np.rint(STEPS_IN_AN_OCTAVE * (octaves - np.median(octaves)))
        self._align_with_levels(fold, steps, np.unique(fold.channels[hessian.massive_inputs]))
        exponents = np.clip(steps, self._least_exponents(scaling, found), LARGEST_EXPONENT).astype(np.int8)
        factors = factors_of(exponents)
        if scaling.norm is None:
            self._row_factors[fold.writer] = fold.rows, factors
        else:
            nodes = scaling.norm, divided(scaling.norm, fold.writer, fold, constant(exponents, INT8))
            before, after = (tensor_of(node).float().numpy() + fold.plus_one for node in nodes)
            exponents[after == 0] = 0  # An entry that would be rounded to zero stays as it is.
            # The columns make up for the norm as it is rounded.
            factors = np.divide(before, after, out=factors_of(exponents), where=(before != 0) & (after != 0))
        self._write(scaling.result, exponents, 0)
        self._column_factors |= dict.fromkeys(fold.readers, factors[fold.channels])

    def _align_with_levels(self, fold: Fold, steps: HostArray, channels: HostArray) -> None:
        """Changes these channels' exponents by up to half an octave, so that their weights come to lie near levels.

        A scale that is a power of two cannot be fitted to its group's largest weight. If that weight reads a massive
        activation, GPTQ would spoil the whole row to make up for its error.
        """
        pieces = [piece for name in fold.readers for piece in self._by_matrix[name]]
        if not len(channels) or not all(piece.target.grid.has_power_of_two_scales for piece in pieces):
            return
        tried = np.minimum(steps[channels], LARGEST_EXPONENT - _NUDGES.max()) + _NUDGES[:, None]
        losses = np.zeros(tried.shape)
        for piece in pieces:
            (columns,) = np.nonzero(np.isin(fold.channels[piece.inputs], channels))
            places = np.searchsorted(channels, fold.channels[piece.inputs[columns]])
            for block in _blocks_of(piece):
                weights = self._scaled_weights(piece, block).numpy()[:, columns]
                for loss, factors in zip(losses, factors_of(tried)[:, places], strict=True):
                    errors = piece.target.grid.errors_of_largest(weights * factors) / factors
                    np.add.at(loss, places, np.square(errors).sum(0))
        steps[channels] = tried[losses.argmin(0), range(len(channels))]

    def _least_exponents(self, scaling: Scaling, found: InputSet) -> HostArray:
        """For each channel of a fold, the least exponent under which no activation grows beyond `_LARGEST_GROWN`."""
        fold, tally = scaling.fold, self._curvature.tally
        if scaling.norm:
            peaks = tensor_of(scaling.norm).float().abs().numpy()
        else:  # Its outputs are divided too, and may be larger than what the gate or the attention makes of them.
            writers = (matrix for matrix, _, _ in self._curvature.products[fold.writer])
            peaks = np.full(
                len(fold.rows), max((float(tally.output_peaks.get(one, 0)) for one in writers), default=0.0)
            )
        np.maximum.at(peaks, fold.channels, found.peaks)
        octaves = np.log2(np.clip(peaks / _LARGEST_GROWN, 1e-30, 1))
        return np.asarray(np.maximum(np.ceil(STEPS_IN_AN_OCTAVE * octaves), -LARGEST_EXPONENT))

    def _can_scale(self, name: str) -> bool:
        """Whether every row of a matrix is yet to be rounded here. One half of a split matrix may stay dense."""
        pieces = self._by_matrix.get(name)
        if not pieces or name in self._finished:
            return False
        return len(np.unique(np.concatenate([piece.rows for piece in pieces]))) == pieces[0].target.matrices[name]

    def _tasks(self, piece: _Piece, key: object, columns: Columns, shared: _OutputHessians) -> Iterator[_Task]:
        height = block_rows(len(piece.inputs))
        blocks = _blocks_of(piece)
        hessians: list[Tensor] = []
        has_tokens = isinstance(key, InputSet) and key.tokens >= _TOKENS_FOR_EACH_ROW * min(height, len(piece.rows))
        passing_on = rows_with_feedback(piece.name, piece.target.matrices.get(piece.name, 0))
        if piece.matrix and piece.outputs is not None and has_tokens and piece.rows.max() in passing_on:
            own = piece.matrix, piece.outputs.tobytes()
            if own not in shared:
                shared[own] = self._curvature.tally.output_hessians(piece.matrix, [piece.outputs[b] for b in blocks])
            hessians = shared[own]
        global_scale = self._global_scale(piece.target)
        for block, hessian in itertools.zip_longest(blocks, hessians):
            hessian = hessian if piece.rows[block].min() in passing_on else None
            yield partial(self._round, piece, block, columns, hessian, global_scale)

    def _round(self, piece: _Piece, block: slice, columns: Columns, hessian: Tensor | None, scale: float) -> None:
        if hessian is not None:
            factors = self._factors_of_rows(piece, block)
            hessian = hessian * factors * factors[:, None]
        arrays = round_block(self._scaled_weights(piece, block), piece.target.grid, columns, hessian, scale, self._gpu)
        for result, values in zip(piece.target.results, arrays, strict=True):
            self._write(result, values, piece.start + block.start)

    def _scaled_weights(self, piece: _Piece, block: slice) -> Tensor:
        node = piece.target.node
        start = piece.start + block.start
        flat = reshape(node, (math.prod(node.shape[:-1]), node.shape[-1]))
        weights = tensor_of(cut(flat, 0, range(start, start + len(piece.rows[block])))).float()
        if not weights.sum().isfinite():
            raise RefusedError(not_finite(piece.target.name))
        if piece.name in self._column_factors:
            weights *= torch.from_numpy(self._column_factors[piece.name][piece.inputs])
        if piece.name in self._row_factors:
            weights /= self._factors_of_rows(piece, block)[:, None]
        return weights

    def _factors_of_rows(self, piece: _Piece, block: slice) -> Tensor:
        factors = np.ones(piece.rows.max() + 1, np.float32)
        if piece.name in self._row_factors:
            rows, own = self._row_factors[piece.name]
            factors = np.ones(piece.target.matrices[piece.name], np.float32)
            factors[rows.start : rows.stop] = own
        return torch.from_numpy(factors[piece.rows[block]])

    def _global_scale(self, target: Target) -> float:
        shared = target.global_scale
        if shared is None or target.grid.global_range is None:
            return 1.0
        if shared not in self._global_scales:
            largest = max(
                float(self._scaled_weights(piece, block).abs().max())
                for peer in shared.targets
                for piece in self._pieces[peer]
                for block in _blocks_of(piece)
            )
            scale = np.array([target.grid.global_range / largest if largest > 1e-30 else 1], np.float32)
            self._write(shared.result, scale, 0)
            self._global_scales[shared] = float(scale[0])
        return self._global_scales[shared]


def solve_layer(
    curvature: LayerCurvature, solvers: Sequence[LayerSolver], is_expert: Callable[[Matrix], bool], threads: int
) -> None:
    """Quantizes a layer for each output. The results do not depend on `threads`, which only rounds blocks at once."""

    def solve_set(key: object, run: _Map) -> None:
        own = [solver for solver in solvers if key in solver.by_inputs]
        piece = own[0].by_inputs[key][0]
        hessian = curvature.input_hessian(key if isinstance(key, InputSet) else None, len(piece.inputs), piece.matrix)
        shared: _OutputHessians = {}
        for solver in own:
            solver.solve(key, hessian, shared, run)

    # In the order of the backward pass, so that a matrix's rows are scaled for its readers before it is rounded.
    keys = dict.fromkeys([*curvature.tally.sets.values(), *(key for solver in solvers for key in solver.by_inputs)])
    wanted = [key for key in keys if any(key in solver.by_inputs for solver in solvers)]
    experts = dict.fromkeys(key for key in wanted if isinstance(key, InputSet) and all(map(is_expert, key.matrices)))
    with ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,)) as pool:

        def on_threads(tasks: Sequence[_Task]) -> None:
            contexts = [contextvars.copy_context() for _ in tasks]
            list(pool.map(contextvars.Context.run, contexts, tasks))

        # Experts are many and small, so each thread takes whole ones.
        on_threads([partial(solve_set, key, _in_turn) for key in experts])
        for key in wanted:
            if key not in experts:
                solve_set(key, on_threads)


def _in_turn(tasks: Sequence[_Task]) -> None:
    for task in tasks:
        task()


def _blocks_of(piece: _Piece) -> list[slice]:
    """The runs of a piece's rows that are loaded and rounded at once."""
    height = block_rows(len(piece.inputs))
    return [slice(start, start + height) for start in range(0, len(piece.rows), height)]


def _runs(values: HostArray) -> Iterator[tuple[int, int]]:
    """The start and stop of each run of equal values."""
    return itertools.pairwise([0, *(np.flatnonzero(np.diff(values)) + 1).tolist(), len(values)])


def _grouped(pieces: Sequence[_Piece], key: Callable[[_Piece], object]) -> Iterable[list[_Piece]]:
    groups = defaultdict(list)
    for piece in pieces:
        groups[key(piece)].append(piece)
    return groups.values()
