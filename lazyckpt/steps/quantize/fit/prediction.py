"""Predicts how much a format raises the KL divergence, by encoding a few rows of a group of weights.

`InputStatistics.sensitivity` has the formula. Rows are drawn in proportion to their share in it, at even steps and
not at random, and nothing here calls BLAS, so that every machine makes the same choice.
"""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lazyckpt.errors import RefusedError
from lazyckpt.formats.importance import InputStatistics, blended_importance
from lazyckpt.graph.cast import cast
from lazyckpt.graph.device import HostArray
from lazyckpt.graph.dtypes import FLOAT32
from lazyckpt.graph.node import Node
from lazyckpt.graph.peek import downloaded, peek
from lazyckpt.graph.stored import constant
from lazyckpt.graph.views import concatenate, reshape, sliced
from lazyckpt.model import Codec, Dense, Format
from lazyckpt.model.grids import EncoderGrid, ScalarGrid
from lazyckpt.model.origins import Origins
from lazyckpt.model.weights import Capability
from lazyckpt.steps.quantize.fit.menu import Group, Menu, Piece

SAMPLED_ROWS = 32
LEFT_BY_GPTQ = {ScalarGrid: 0.4, EncoderGrid: 0.6}
"""The share of a search's KL divergence that is left under GPTQ, by the kind of a format's grid."""


@dataclass
class _Draw:
    """The rows that were drawn from a group, and how much the whole group's errors matter."""

    rows: dict[tuple[int, str | None], Counter[int]]
    """How often each row was drawn, by its piece's number and the calibrated matrix that it comes from, if known."""
    strength: float
    """Twice the KL divergence of errors that are as large as the weights."""
    is_reached: bool


class _Rows(NamedTuple):
    """Some sampled rows of one matrix."""

    weight: Dense
    values: HostArray
    importance: Node
    row_factors: HostArray
    column_factors: HostArray


class Sample:
    """A few rows of a group of weights, in memory."""

    def __init__(self, batches: Sequence[_Rows], *, by_gptq: bool) -> None:
        self._batches = batches
        self._by_gptq = by_gptq

    def divergence(self, format: Format | None) -> float:
        """The KL divergence that the whole group is predicted to add in this format."""
        return sum(self._divergence(format, rows) for rows in self._batches) if format else 0.0

    def _divergence(self, format: Format, rows: _Rows) -> float:
        codec, weights = format.codec, [rows.weight]
        can_search = Capability.SEARCH in codec.capabilities
        (parts,) = codec.search(weights, [(rows.importance,)]) if can_search else codec.encode(weights)
        errors = peek(format.holding(rows.weight, parts).decode(FLOAT32)) - rows.values
        by_row = (np.square(errors) * rows.column_factors).sum(1)
        return float((by_row * rows.row_factors).sum()) * self._share_left(codec, rows.weight)

    def _share_left(self, codec: Codec, weight: Dense) -> float:
        grids = codec.grids(weight) if self._by_gptq else ()
        return next((share for kind, share in LEFT_BY_GPTQ.items() if grids and isinstance(grids[0], kind)), 1.0)


class Predictor:
    """Draws rows from each group of a menu by a calibration's sensitivities, and reads them when they are asked for."""

    def __init__(self, menu: Menu, origins: Origins, statistics: InputStatistics, *, by_gptq: bool) -> None:
        self._menu = menu
        self._origins = origins
        self._statistics = statistics
        self._by_gptq = by_gptq
        self._draws = [self._draw(group) for group in menu.groups]
        self._downloaded: dict[tuple[int, int, str | None], Node] = {}
        """The drawn rows of a remote model, by the group's number and their key in its `_Draw`."""
        typical = self._typical_strength()
        for group, draw in zip(menu.groups, self._draws, strict=True):
            if not draw.is_reached:
                draw.strength = typical * group.count

    def is_reached(self, number: int) -> bool:
        """Whether any token reached a group. If none did, each weight is taken to matter as the median one does."""
        return self._draws[number].is_reached

    @contextmanager
    def downloading_once(self) -> Iterator[None]:
        """Fetches all drawn rows at the start, since each group is sampled several times."""
        picks = {
            (number, *key): _picked(group.pieces[key[0]], counts)
            for number, (group, draw) in enumerate(zip(self._menu.groups, self._draws, strict=True))
            for key, counts in draw.rows.items()
        }
        with downloaded(list(picks.values()), "the rows that fit samples") as rows:
            self._downloaded = dict(zip(picks, rows, strict=True))
            yield

    def sample(self, number: int) -> Sample:
        """Reads the rows that were drawn from a group."""
        pieces, draw = self._menu.groups[number].pieces, self._draws[number]
        share = draw.strength / 2 / SAMPLED_ROWS
        # Tracing a stack of experts is slow, and all its rows have the same columns.
        column_order = functools.cache(lambda piece: self._column_order(pieces[piece]))
        batches = []
        for (piece, name), counts in draw.rows.items():
            picked = self._downloaded.get((number, piece, name)) or _picked(pieces[piece], counts)
            by_column = self._columns(pieces[piece], name, column_order(piece))
            batches.append(self._read(pieces[piece], picked, counts, share, by_column))
        return Sample(batches, by_gptq=self._by_gptq and draw.is_reached)

    def _typical_strength(self) -> float:
        pairs = zip(self._menu.groups, self._draws, strict=True)
        reached = sorted((draw.strength / group.count, group.count) for group, draw in pairs if draw.is_reached)
        if not reached:
            return 1.0
        counts = np.cumsum([count for _, count in reached])
        return reached[int(np.searchsorted(counts, counts[-1] / 2))][0]

    def _draw(self, group: Group) -> _Draw:
        shares, sources = zip(*map(self._row_shares, group.pieces), strict=True)
        edges = np.cumsum([0, *map(len, shares)])
        sums = np.cumsum(np.concatenate(shares))
        strength = float(sums[-1])
        if not strength:
            sums = np.arange(1.0, len(sums) + 1)
        rows: dict[tuple[int, str | None], Counter[int]] = defaultdict(Counter)
        for position in np.searchsorted(sums, (np.arange(SAMPLED_ROWS) + 0.5) * (sums[-1] / SAMPLED_ROWS)).tolist():
            piece = int(np.searchsorted(edges, position, side="right")) - 1
            row = position - int(edges[piece])
            names, matrices = sources[piece]
            rows[piece, names[matrices[row]] if strength and names else None][row] += 1
        return _Draw(rows, strength, is_reached=strength > 0)

    def _row_shares(self, piece: Piece) -> tuple[HostArray, tuple[Sequence[str], HostArray]]:
        """Each row's part in a group's strength. Also the calibrated matrices, and the one that each row is from."""
        shape = _view(piece).shape
        height = math.prod(shape[:-1])
        origin = self._origins.of(piece.matrix)
        unknown: tuple[Sequence[str], HostArray] = (), np.empty(0)
        if piece.matrix.name in self._menu.unmeasured or any(len(own) != 2 for own in origin.shapes.values()):
            return np.zeros(height), unknown
        vectors = (self._sensitivity(name, *own) for name, own in origin.shapes.items())
        by_matrix = [rows * columns.sum() for rows, columns in vectors]
        shares = np.concatenate(by_matrix)
        found = origin.trace(piece.codec, piece.view)
        if found is None:  # Its rows are not the outputs, so each gets an equal part.
            return np.full(height, shares.sum() * shape[-1] / sum(map(math.prod, origin.shapes.values()))), unknown
        firsts = np.cumsum([0, *map(len, by_matrix)])
        return shares[firsts[found.matrices] + found.rows], (list(origin.shapes), found.matrices)

    def _sensitivity(self, name: str, outputs: int, inputs: int) -> list[HostArray]:
        vectors = [peek(node).astype(np.float64) for node in self._statistics.sensitivity(name, (outputs, inputs))]
        if not all(0 <= vector.min() <= vector.max() < np.inf for vector in vectors):
            raise RefusedError(f"The calibration of {name} is damaged: it holds NaN, infinity or a negative.")
        return vectors

    def _read(
        self, piece: Piece, picked: Node, counts: Counter[int], share: float, by_column: tuple[HostArray, HostArray]
    ) -> _Rows:
        weight = Dense(piece.matrix.name, constant(peek(picked), picked.dtype))
        values = peek(cast(weight.node, FLOAT32, weight.name)).astype(np.float64)
        columns, importance = by_column
        squares = np.square(values).mean(1)
        row_factors = share * np.array(list(counts.values())) / np.where(squares > 0, squares, np.inf)
        return _Rows(weight, values, constant(importance, FLOAT32), row_factors, columns / columns.sum())

    def _column_order(self, piece: Piece) -> HostArray | None:
        """The input that each of a piece's columns reads. None if its columns are not the inputs."""
        found = self._origins.of(piece.matrix).trace(piece.codec, piece.view)
        return found.columns if found else None

    def _columns(self, piece: Piece, name: str | None, order: HostArray | None) -> tuple[HostArray, HostArray]:
        """How much each column of a piece's rows from one matrix matters, and the importance that its search gets."""
        if name is None or order is None:
            width = _view(piece).shape[-1]
            return np.ones(width), np.ones(width, np.float32)
        origin = self._origins.of(piece.matrix)
        _, columns = self._sensitivity(name, *origin.shapes[name])
        importance = peek(blended_importance(self._statistics, name, origin.shapes[name]))
        return columns[order], importance[order]


def _picked(piece: Piece, rows: Counter[int]) -> Node:
    """Some rows of a piece, as one lazy matrix."""
    view = _view(piece)
    *leading, width = view.shape
    places = ([range(index, index + 1) for index in np.unravel_index(row, leading)] for row in rows)
    return concatenate([reshape(sliced(view, [*place, range(width)]), (1, width)) for place in places], 0)


def _view(piece: Piece) -> Node:
    return piece.codec.views(piece.matrix.node)[piece.view]
