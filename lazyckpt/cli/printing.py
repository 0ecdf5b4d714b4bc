"""Prints results to standard output, and messages to standard error."""

import json
import logging
import math
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from lazyckpt import LazyCkptWarning, showing_progress
from lazyckpt.cli.console import shows_color


class Printable(Protocol):
    """A command's result, which prints as text and has `to_dict` for `--json`."""

    def to_dict(self) -> dict[str, Any]: ...


def print_result(result: Printable, *, as_json: bool, in_color: Callable[[], str] | None = None) -> None:
    """Prints a result as JSON or as text. `in_color` gives the text for a terminal that shows colours."""
    with showing_progress(progress=False):
        if as_json:
            json.dump(_as_json(result.to_dict()), sys.stdout, indent=2, allow_nan=False)
            print()
        else:
            print(in_color() if in_color and shows_color() else result)


def _as_json(value: Any) -> Any:
    """A result with each infinity and NaN replaced by text, since JSON has neither."""
    if not _holds_non_finite(value):
        return value
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    return json.dumps(value)


def _holds_non_finite(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_holds_non_finite, value.values()))
    if isinstance(value, (list, tuple)):
        return any(map(_holds_non_finite, value))
    return isinstance(value, float) and not math.isfinite(value)


def say(message: object) -> None:
    print(f"lazyckpt: {message}", file=sys.stderr)


@contextmanager
def saying_what_happens() -> Iterator[None]:
    """Prints the library's warnings and its log as they arise, and not when a long job ends."""
    show_as_usual = warnings.showwarning

    def show(message: Warning | str, *details: Any, **named_details: Any) -> None:
        if isinstance(message, LazyCkptWarning):
            say(f"warning: {message}")
        else:
            show_as_usual(message, *details, **named_details)

    with warnings.catch_warnings(), _saying_log():  # The first also puts `showwarning` back.
        warnings.simplefilter("always", LazyCkptWarning)
        warnings.showwarning = show
        yield


@contextmanager
def _saying_log() -> Iterator[None]:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(logging.Formatter("lazyckpt: %(message)s"))
    logger = logging.getLogger("lazyckpt")
    earlier_level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(earlier_level)
