"""Quantizes one layer's matrices from its tally: scales their channels, and rounds their rows in blocks on threads."""

import contextvars
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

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
from lazyckpt.inference.gptq.solver import block_rows, round_block
from lazyckpt.inference.matrices import Matrix, tensor_of
from lazyckpt.model.folds import LARGEST_EXPONENT, STEPS_IN_AN_OCTAVE, Fold, divided, factors_of
from lazyckpt.model.grids import ScalarGrid, WeightGrid

_SCALING_POWER = 0.16
_TOKENS_FOR_EACH_ROW = 4  # With fewer, the Hessian of a block's outputs is too noisy to pass errors on by.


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
    ) -> None:
        """`scalings` has each fold under the name of its first reader."""
        self._curvature = curvature
        self._scalings = scalings
        self._write = write
        self._pieces = {target: list(self._pieces_of(target)) for target in targets}
        self.by_inputs: dict[object, list[_Piece]] = defaultdict(list)
        """By their `InputSet`. A piece that text never reached has a key of its own."""
        for piece in itertools.chain.from_iterable(self._pieces.values()):
            found = curvature.tally.sets.get(piece.matrix) if piece.matrix else None
            self.by_inputs[found or object()].append(piece)
        self._column_factors: dict[str, HostArray] = {}
        self._row_factors: dict[str, tuple[range, HostArray]] = {}
        self._finished: set[str] = set()
        self._global_scales: dict[GlobalScale, float] = {}

    def solve(self, key: object, hessian: InputHessian, shared: dict[object, Any], run: "_Map") -> None:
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
            columns = hessian.columns(first.inputs, factors, grid.group, sorts_within=isinstance(grid, ScalarGrid))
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
        if readers != set(fold.readers) or not readers <= names or fold.writer in self._finished:
            return
        energies = self._curvature.tally.column_energies(list(found.matrices))
        unexplained, energy = (np.bincount(fold.channels, each.numpy()) for each in (hessian.unexplained, energies))
        if not np.median(energy):
            return
        octaves = _SCALING_POWER * np.log2(unexplained / np.maximum(energy, 1e-6 * np.median(energy)))
        steps = np.rint(STEPS_IN_AN_OCTAVE * (octaves - np.median(octaves)))
        exponents = np.clip(steps, -LARGEST_EXPONENT, LARGEST_EXPONENT).astype(np.int8)
        self._write(scaling.result, exponents, 0)
        factors = factors_of(exponents)
        if scaling.norm is None:
            self._row_factors[fold.writer] = fold.rows, factors
        else:  # The columns make up for the norm as it is rounded.
            nodes = scaling.norm, divided(scaling.norm, fold.writer, fold, constant(exponents, INT8))
            before, after = (tensor_of(node).float().numpy() + fold.plus_one for node in nodes)
            np.divide(before, after, out=factors, where=(before != 0) & (after != 0))
        self._column_factors |= dict.fromkeys(fold.readers, factors[fold.channels])

    def _tasks(self, piece: _Piece, key: object, columns: Columns, shared: dict[object, Any]) -> Iterator[Any]:
        height = block_rows(len(piece.inputs))
        blocks = [slice(start, start + height) for start in range(0, len(piece.rows), height)]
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
        arrays = round_block(self._scaled_weights(piece, block), piece.target.grid, columns, hessian, scale)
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
                float(self._scaled_weights(piece, slice(start, start + 1024)).abs().max())
                for peer in shared.targets
                for piece in self._pieces[peer]
                for start in range(0, len(piece.rows), 1024)
            )
            scale = np.array([target.grid.global_range / largest if largest > 1e-30 else 1], np.float32)
            self._write(shared.result, scale, 0)
            self._global_scales[shared] = float(scale[0])
        return self._global_scales[shared]


_Map = Callable[[Sequence[Callable[[], None]]], None]


def solve_layer(
    curvature: LayerCurvature, solvers: Sequence[LayerSolver], is_expert: Callable[[Matrix], bool], threads: int
) -> None:
    """Quantizes a layer for each output. The results do not depend on `threads`, which only rounds blocks at once."""

    def solve_set(key: object, run: _Map) -> None:
        own = [solver for solver in solvers if key in solver.by_inputs]
        piece = own[0].by_inputs[key][0]
        hessian = curvature.input_hessian(key if isinstance(key, InputSet) else None, len(piece.inputs), piece.matrix)
        shared: dict[object, Any] = {}
        for solver in own:
            solver.solve(key, hessian, shared, run)

    # In the order of the backward pass, so that a matrix's rows are scaled for its readers before it is rounded.
    keys = dict.fromkeys([*curvature.tally.sets.values(), *(key for solver in solvers for key in solver.by_inputs)])
    wanted = [key for key in keys if any(key in solver.by_inputs for solver in solvers)]
    experts = dict.fromkeys(key for key in wanted if isinstance(key, InputSet) and all(map(is_expert, key.matrices)))
    with ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,)) as pool:

        def on_threads(tasks: Sequence[Callable[[], None]]) -> None:
            contexts = [contextvars.copy_context() for _ in tasks]
            list(pool.map(contextvars.Context.run, contexts, tasks))

        # Experts are many and small, so each thread takes whole ones.
        on_threads([partial(solve_set, key, _in_turn) for key in experts])
        for key in wanted:
            if key not in experts:
                solve_set(key, on_threads)


def _in_turn(tasks: Sequence[Callable[[], None]]) -> None:
    for task in tasks:
        task()


def _runs(values: HostArray) -> Iterator[tuple[int, int]]:
    """The start and stop of each run of equal values."""
    return itertools.pairwise([0, *(np.flatnonzero(np.diff(values)) + 1).tolist(), len(values)])


def _grouped(pieces: Sequence[_Piece], key: Callable[[_Piece], object]) -> Iterable[list[_Piece]]:
    groups = defaultdict(list)
    for piece in pieces:
        groups[key(piece)].append(piece)
    return groups.values()
