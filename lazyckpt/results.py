"""What all plans and results share: they print as text, display in a notebook, and give rows for a data frame."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import islice
from typing import Any, TypeAlias

from lazyckpt.errors import printable

Row: TypeAlias = dict[str, Any]

_MOST_ROWS = 50
_MOST_LINES = 200
_LONGEST_TEXT = 300


class Displayable:
    """The base of a plan or result. A subclass gives `__str__` and `_rows`, which must read no weight."""

    __slots__ = ()

    def rows(self) -> list[Row]:
        """The result as a table: one dict for each row, all with the same keys, as `pandas.DataFrame` takes them."""
        return list(self._rows())

    def _rows(self) -> Iterator[Row]:
        raise NotImplementedError

    def _caption(self) -> str:
        """The text that a notebook shows above the rows."""
        return str(self)

    def _repr_html_(self) -> str:
        return as_html(self._caption(), self._rows())


class Verification(Displayable):
    """A result that passes or fails, and is true if it passes. By default it is a dataclass that lists `failures`."""

    failures: Mapping[str, str]

    @property
    def ok(self) -> bool:
        return not self.failures

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self: Any) -> dict[str, Any]:
        return {"ok": self.ok, **asdict(self)}


def shortened(text: str, length: int) -> str:
    """Text that is safe to print, with `...` in place of its middle if it is longer than `length`."""
    text = printable(text)
    kept = length - len("...")
    return text if len(text) <= length else f"{text[: kept // 2]}...{text[kept // 2 - kept :]}"


def as_html(caption: str, rows: Iterable[Row]) -> str:
    """Text and the first rows of a table as HTML. Every value is escaped, and the size is bounded."""
    lines = caption.split("\n")
    if len(lines) > _MOST_LINES:  # The last line is often the verdict.
        lines = [*lines[: _MOST_LINES - 2], "...", lines[-1]]
    text = "\n".join(map(_escaped, lines))
    # These classes keep a notebook from taking `$` for the start of a formula.
    start = '<div class="tex2jax_ignore mathjax_ignore">'
    return f"{start}<pre>{text}</pre>{_table(list(islice(rows, _MOST_ROWS + 1)))}</div>"


def _table(rows: Sequence[Row]) -> str:
    if not rows:
        return ""
    head = "".join(f"<th>{_escaped(key)}</th>" for key in rows[0])
    body = "".join(f"<tr>{''.join(map(_cell, row.values()))}</tr>" for row in rows[:_MOST_ROWS])
    more = f"<p>These are the first {_MOST_ROWS} rows. <code>rows()</code> gives all.</p>" * (len(rows) > _MOST_ROWS)
    table = f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
    return f'<div style="max-height: 24em; overflow: auto">{table}</div>{more}'


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"<td>{value:.6g}</td>"
    if type(value) is int:
        return f"<td>{value:,}</td>"
    return f'<td style="text-align: left">{"" if value is None else _escaped(str(value))}</td>'


def _escaped(text: str) -> str:
    import html  # Its table of entities would slow every start.

    return html.escape(shortened(text, _LONGEST_TEXT))
