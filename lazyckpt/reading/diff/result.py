"""The result of `diff`, as data, as text and as a picture."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

from lazyckpt.architectures.settings import SettingDifference
from lazyckpt.errors import printable, some
from lazyckpt.model.text import shared_length
from lazyckpt.model.vocabulary import TokenDifference
from lazyckpt.reading.comparison import PairSums, metrics_columns
from lazyckpt.reading.diff import picture
from lazyckpt.reading.diff.heat_map import MARKS, HeatMap, as_lines, mark_of, percent, place_of
from lazyckpt.results import Displayable, Row, shortened

_MOST_LISTED = 12
_MOST_TOKENS = 5
_LONGEST_NAME = 100
_LONGEST_VALUE = 100
_EXCERPT = 60
_CONTEXT = 15


class Diff(Displayable):
    """What differs between two checkpoints, from `A.diff(B)`. Errors are relative to B."""

    def __init__(
        self,
        measured: PairSums,
        maps: Sequence[HeatMap],
        settings: Sequence[SettingDifference],
        text: Sequence[SettingDifference],
        tokens: Sequence[TokenDifference],
        notes: Sequence[str],
    ) -> None:
        self._maps = maps
        self.overall = measured.metrics(measured.pairs)
        self.tensors = {key: measured.metrics([key]) for key in measured.pairs}
        """The figures of each weight that both have, in one shape."""
        self._states = {key: MARKS.get(mark_of(key, measured) or "", "differs") for key in self.tensors}
        self._states |= {key: MARKS[mark_of(key, measured) or ""] for key in measured.unpaired}
        self.identical = sum(map(measured.is_identical, measured.pairs))
        """How many of the weights have equal values on both sides."""
        unpaired = measured.unpaired.items()
        self.only_in_a = [key for key, each in unpaired if each.theirs is None]
        self.only_in_b = [key for key, each in unpaired if each.ours is None]
        self.mismatched = {key: (each.ours, each.theirs) for key, each in unpaired if each.ours and each.theirs}
        """Each weight whose shapes differ, or that is complex on one side, with what it is in A and in B."""
        self.settings = {key: (a, b) for key, a, b in settings}
        """Each setting of the config that differs, with its values in A and in B."""
        self.text = {key: (a, b) for key, a, b in text}
        """The same for stop tokens, special tokens, chat templates and sampling."""
        self.tokens = {number: (a, b) for number, a, b in tokens}
        """The same for each id of the vocabulary. An unused id has None."""
        self.notes = [*measured.warnings, *notes]

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Saves the heat map as a `.png`, `.svg` or `.pdf` file. It needs the extra `plot`."""
        picture.save(self._maps, self._summary(), path)

    def to_dict(self) -> dict[str, Any]:
        both_sides = {
            name: {str(key): {"a": a, "b": b} for key, (a, b) in getattr(self, name).items()}
            for name in ("mismatched", "settings", "text", "tokens")
        }
        plain = {name: getattr(self, name) for name in ("identical", "only_in_a", "only_in_b", "notes")}
        tensors = {row.pop("tensor"): row for row in self._rows()}
        return {"overall": asdict(self.overall), **plain, **both_sides, "tensors": tensors}

    def _rows(self) -> Iterator[Row]:
        for key, state in self._states.items():
            figures = metrics_columns(self.tensors.get(key))
            yield {"tensor": key, **place_of(key)._asdict(), "state": state, **figures}

    def to_text(self, *, color: bool = False) -> str:
        """The heat map and the other differences. With `color`, the map has a terminal's escape codes."""
        lines = [self._summary(), "", *as_lines(self._maps, color=color), "", *map(printable, self._others())]
        return "\n".join(lines)

    __str__ = __repr__ = to_text

    def _summary(self) -> str:
        differing = len(self.tensors) - self.identical
        amount = f", by {percent(self.overall.relative_error)} over all" if self.overall.relative_error else ""
        return f"{differing} of the {len(self.tensors)} weights that were compared differ{amount}."

    def _others(self) -> Iterator[str]:
        for label, keys in (("A", self.only_in_a), ("B", self.only_in_b)):
            if keys:
                yield f"Only in {label}: {some(shortened(key, _LONGEST_NAME) for key in keys)}"
        shapes = (f"{shortened(key, _LONGEST_NAME)}: {a} in A, {b} in B" for key, (a, b) in self.mismatched.items())
        yield from _section("Weights that do not match", shapes, len(self.mismatched))
        for title, found, most in (
            ("Settings", self.settings, _MOST_LISTED),
            ("Stop tokens, templates and sampling", self.text, _MOST_LISTED),
            ("Tokens, by id", self.tokens, _MOST_TOKENS),
        ):
            lines = (_described(str(key), a, b) for key, (a, b) in found.items())
            yield from _section(title, lines, len(found), most)
        if not (self.settings or self.text or self.tokens):
            yield "No difference was found in settings, tokens or chat template."
        yield from (f"Note: {note}" for note in self.notes)


def _section(title: str, lines: Iterable[str], count: int, most: int = _MOST_LISTED) -> Iterator[str]:
    if count:
        yield f"{title}:"
    yield from (f"  {line}" for _, line in zip(range(most), lines, strict=False))
    if count > most:
        yield f"  and {count - most} more"


def _described(key: str, a: object, b: object) -> str:
    """One line on a value that differs. Of two long texts, it quotes the place where they part."""
    key = shortened(key, _LONGEST_NAME)
    if isinstance(a, str) and isinstance(b, str) and max(len(a), len(b)) > _EXCERPT:
        start = max(0, shared_length(a, b) - _CONTEXT)
        key, a, b = f"{key}, from character {start}", a[start : start + _EXCERPT], b[start : start + _EXCERPT]
    ours, theirs = ("unset" if value is None else shortened(repr(value), _LONGEST_VALUE) for value in (a, b))
    return f"{key}: {ours} in A, {theirs} in B"
