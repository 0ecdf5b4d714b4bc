"""Groups the differences between two models' weights by layer and module, and draws them as text."""

import bisect
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from lazyckpt.architectures.names import LAYER, kind_of
from lazyckpt.reading.comparison import PairSums
from lazyckpt.results import shortened

IDENTICAL, ONLY_A, ONLY_B, MISMATCHED, NOT_FINITE = ".AB#!"
MARKS = {
    IDENTICAL: "identical",
    ONLY_A: "only in A",
    ONLY_B: "only in B",
    MISMATCHED: "other shapes or parts",
    NOT_FINITE: "NaN or infinity",
}
LONGEST_LABEL = 40

_MOST_MAPS = 6
_MOST_MODULES = 32
_MOST_LAYERS = 150
_LAYERS_IN_A_LINE = 50
_LAYERS_IN_A_GROUP = 10
_WIDEST_RANGE = 1000  # Or a few barely changed norms would push all else into one level.
_COLORS = (230, 229, 228, 221, 215, 209, 203, 196, 160)  # Of the terminal's 256, from pale yellow to red.


class MapPlace(NamedTuple):
    """Where a weight lies in a heat map. Outside the layers, `stack` and `layer` are None."""

    stack: str | None
    layer: int | None
    module: str


def place_of(key: str) -> MapPlace:
    """Splits a weight's name at its layer's number. Further numbers, as of experts, become `*`."""
    found = LAYER.match(key)
    module = kind_of(key[found.end() :] if found else key).removesuffix(".weight")
    return MapPlace(found["stack"], int(found["number"]), module) if found else MapPlace(None, None, module)


class Cell(NamedTuple):
    """The difference in some weights together."""

    relative_error: float | None
    """Over those that could be compared, if any."""
    mark: str | None
    """One of `MARKS`, where a number would mislead."""

    @classmethod
    def of(cls, keys: Sequence[str], measured: PairSums) -> "Cell":
        paired = [key for key in keys if key in measured.pairs]
        error = measured.metrics(paired).relative_error if paired else None
        marks = {mark_of(key, measured) for key in keys}
        if len(marks) == 1:
            return cls(error, marks.pop())
        if marks <= {IDENTICAL, None}:
            return cls(error, None)
        return cls(error, NOT_FINITE if NOT_FINITE in marks else MISMATCHED)


def mark_of(key: str, measured: PairSums) -> str | None:
    """A weight's entry of `MARKS`, or None if it simply has other values."""
    if unpaired := measured.unpaired.get(key):
        return ONLY_A if unpaired.theirs is None else ONLY_B if unpaired.ours is None else MISMATCHED
    sums = measured.sums(key)
    return NOT_FINITE if sums.not_finite else None if sums.largest_error else IDENTICAL


@dataclass(frozen=True)
class HeatMap:
    """The differences in one stack of layers, or in the weights outside all layers. It holds only what is drawn."""

    stack: str | None
    layers: Sequence[int | None]
    cells: Mapping[tuple[str, int | None], Cell]
    totals: Mapping[str, Cell]
    """Each module over all layers."""
    is_cut: bool
    """Whether some modules, layers or further stacks did not fit."""

    @classmethod
    def all_of(cls, measured: PairSums) -> list["HeatMap"]:
        stacks: dict[str | None, dict[MapPlace, list[str]]] = defaultdict(lambda: defaultdict(list))
        for key in (*measured.pairs, *measured.unpaired):
            place = place_of(key)
            stacks[place.stack][place].append(key)
        shown = sorted(stacks, key=lambda stack: (stack is not None, -len(stacks[stack]), stack))[:_MOST_MAPS]
        shown.sort(key=lambda stack: stack is None)
        return [cls._of(stack, stacks[stack], measured, is_cut=len(shown) < len(stacks)) for stack in shown]

    @classmethod
    def _of(
        cls, stack: str | None, places: Mapping[MapPlace, list[str]], measured: PairSums, *, is_cut: bool
    ) -> "HeatMap":
        by_module: dict[str, list[str]] = defaultdict(list)
        for place, keys in places.items():
            by_module[place.module] += keys
        totals = {module: Cell.of(keys, measured) for module, keys in by_module.items()}
        modules = sorted(totals, key=lambda module: _interest(totals[module]), reverse=True)[:_MOST_MODULES]
        layers = sorted({place.layer for place in places}, key=lambda layer: layer or 0)[:_MOST_LAYERS]
        cells = {
            (module, layer): Cell.of(own, measured)
            for module in modules
            for layer in layers
            if (own := places.get(MapPlace(stack, layer, module)))
        }
        ordered = {module: totals[module] for module in sorted(modules)}
        return cls(stack, layers, cells, ordered, is_cut or len(cells) < len(places))

    @property
    def title(self) -> str:
        return "Outside the layers" if self.stack is None else shortened(self.stack, LONGEST_LABEL)


def _interest(cell: Cell) -> tuple[bool, float]:
    return cell.mark not in (IDENTICAL, None), cell.relative_error or 0.0


class Scale:
    """A logarithmic scale from the smallest to the largest relative difference in some heat maps."""

    def __init__(self, maps: Iterable[HeatMap]) -> None:
        cells = (cell for each in maps for cell in each.cells.values() if cell.mark is None)
        errors = [cell.relative_error for cell in cells if 0 < (cell.relative_error or 0) < math.inf]
        self.high = max(filter(None, errors), default=1.0)
        lowest = min(filter(None, errors), default=1.0)
        # At least a factor of two, so that noise does not look like a pattern.
        self.low = min(max(lowest, self.high / _WIDEST_RANGE), self.high / 2)

    @cached_property
    def edges(self) -> list[float]:
        """The largest difference in each level."""
        return [self.low * (self.high / self.low) ** (level / len(_COLORS)) for level in range(1, len(_COLORS) + 1)]

    def level(self, error: float) -> int:
        return min(bisect.bisect_left(self.edges, error), len(_COLORS) - 1)


def percent(share: float) -> str:
    return f"{float(f'{100 * share:.3g}'):g}%"


def as_lines(maps: Sequence[HeatMap], *, color: bool) -> Iterator[str]:
    """Draws heat maps and their legend with one character for each cell: a digit from 1 to 9, or a mark."""
    scale = Scale(maps)

    def digit(level: int) -> str:
        return f"\x1b[38;5;16;48;5;{_COLORS[level]}m{level + 1}\x1b[0m" if color else str(level + 1)

    def character(cell: Cell | None) -> str:
        return " " if cell is None else cell.mark or digit(scale.level(cell.relative_error or 0.0))

    labels = {module: f"  {shortened(module, LONGEST_LABEL)}" for each in maps for module in each.totals}
    width = max(map(len, [*labels.values(), *(each.title for each in maps)]), default=0) + 2
    for each in maps:
        for line in _split(each.layers, _LAYERS_IN_A_LINE):
            groups = _split(line, _LAYERS_IN_A_GROUP)
            numbers = (str(group[0]).ljust(_LAYERS_IN_A_GROUP) for group in groups if each.stack is not None)
            yield f"{each.title:{width}}{' '.join(numbers)}".rstrip()
            for module, total in each.totals.items():
                drawn = ("".join(character(each.cells.get((module, layer))) for layer in group) for group in groups)
                figure = percent(total.relative_error) if total.relative_error and line[-1] == each.layers[-1] else ""
                yield f"{labels[module]:{width}}{' '.join(drawn)}  {figure}".rstrip()
            yield ""
    used = {cell.mark for each in maps for cell in each.cells.values()}
    if None in used:
        levels = (f"{digit(level)} {percent(edge)}" for level, edge in enumerate(scale.edges))
        yield f"|A - B| / |B| is up to:  {'  '.join(levels)}"
    if marks := [f"{mark} {meaning}" for mark, meaning in MARKS.items() if mark in used]:
        yield "   ".join(marks)
    if any(each.is_cut for each in maps):
        yield "Some modules or layers are not drawn. rows() and --json have every weight."


def _split(layers: Sequence[int | None], size: int) -> list[Sequence[int | None]]:
    return [layers[start : start + size] for start in range(0, len(layers), size)]
