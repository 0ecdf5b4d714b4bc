"""Patterns that choose tensors.

A pattern is a glob, or `re:` and a regular expression. It matches a name if it matches any unbroken run of
its dotted parts, which is to say a tensor or one of its modules, whole or by trailing parts.
"""

import difflib
import fnmatch
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from lazyckpt.errors import RefusedError
from lazyckpt.model import ROOT, Component, key_of

Patterns: TypeAlias = str | Iterable[str] | None
ByPattern: TypeAlias = float | Sequence[float] | Mapping[str, float | Sequence[float]] | None
"""One number for all models or one for each, perhaps by pattern."""
Names: TypeAlias = Mapping[str, Iterable[str]]
"""Names by folder."""


@dataclass(frozen=True)
class Selection:
    """The tensor names of one model that the user's `include` and `exclude` patterns match."""

    included: set[str] | None
    """None if there is no `include`."""
    excluded: set[str]

    def reason_to_skip(self, aliases: Sequence[str]) -> str | None:
        """Why `include` or `exclude` leaves out the weight that has these names. None if it is selected."""
        if not self.excluded.isdisjoint(aliases):
            return "it is excluded"
        if self.included is not None and self.included.isdisjoint(aliases):
            return "it is not included"
        return None


def select(names: Names, include: list[str] | None, exclude: list[str] | None) -> dict[str, Selection]:
    included = None if include is None else match(include, names, "include")
    excluded = match(exclude or (), names, "exclude")
    return {folder: Selection(None if included is None else included[folder], excluded[folder]) for folder in names}


def names_of(component: Component) -> list[str]:
    """The names that `include` patterns can match: a model's stored tensors, and its quantized weights' plain names."""
    return [*component.tensors, *component.quantized]


def as_list(patterns: Patterns, what: str) -> list[str] | None:
    if patterns is None:
        return None
    listed = list(patterns) if isinstance(patterns, Iterable) and not isinstance(patterns, str) else [patterns]
    if not all(isinstance(pattern, str) and pattern for pattern in listed):
        raise RefusedError(f"{what}: expected a pattern or a list of patterns, found {patterns!r}.")
    return listed


def match(patterns: Iterable[str], names: Names, what: str) -> dict[str, set[str]]:
    """The tensor names, by folder, that any of the patterns matches. Refuses a pattern that matches nothing."""
    matched: dict[str, set[str]] = {folder: set() for folder in names}
    for pattern in patterns:
        _, body = _split(pattern)
        folder = max((folder for folder in names if body.startswith(key_of(folder, ""))), key=len, default=ROOT)
        body = body.removeprefix(key_of(folder, ""))
        hits = list(filter(matcher(pattern, folder), names.get(folder, ())))
        if not hits:
            raise RefusedError(f"{what}: {pattern} matches no tensor.{_nearest(body, names)}")
        matched[folder].update(hits)
    return matched


def _split(pattern: str) -> tuple[str, str]:
    """Splits a pattern into its `re:` prefix, if it has one, and the rest."""
    marker = next((marker for marker in ("re:^", "re:") if pattern.startswith(marker)), "")
    return marker, pattern.removeprefix(marker)


def matcher(pattern: str, folder: str) -> Callable[[str], object]:
    """Compiles a pattern into a function that tests a tensor's name within its component."""
    marker, body = _split(pattern)
    body = body.removeprefix(key_of(folder, ""))
    if not body:
        return bool
    if not marker:
        glob = fnmatch.translate(body)[:-2]  # Without its end-of-text mark.
        return re.compile(rf"(?:^|\.)(?:{glob}|{re.escape(body)})(?:\.|$)").search
    try:
        expression = re.compile(marker.removeprefix("re:") + body)
    except re.error as error:
        raise RefusedError(f"{marker}{body} is not a valid regular expression: {error}.") from error

    def matches(name: str) -> bool:
        dots = [position for position, char in enumerate(name) if char == "."]
        starts, ends = [0, *(dot + 1 for dot in dots)], [*dots, len(name)]
        return any(expression.fullmatch(name, start, end) for start in starts for end in ends if end > start)

    return matches


def _nearest(body: str, names: Names) -> str:
    """The names most similar to a pattern that matched nothing, to suggest in the refusal."""
    wanted = body.strip("*.")
    length = wanted.count(".") + 1
    candidates = {
        key_of(folder, ".".join(parts[start : start + length]))
        for folder, group in names.items()
        for _, parts in zip(range(5000), (name.split(".") for name in group), strict=False)
        for start in range(max(1, len(parts) - length + 1))
    }
    close = difflib.get_close_matches(wanted, sorted(candidates), n=3, cutoff=0.3)
    return f" The nearest names are: {', '.join(close)}." if close else ""
