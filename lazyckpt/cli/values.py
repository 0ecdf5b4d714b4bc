"""Reads the values of the flags that edit and merge. A bad one is refused while the command line is parsed."""

import json
import re
from argparse import ArgumentTypeError
from collections.abc import Sequence
from typing import Any, TypeAlias

Numbers: TypeAlias = float | list[float]

_ALL_OTHERS = "*"
_LAYER_RANGE = re.compile(r"\s*([0-9]{1,4})\s*(?:-\s*([0-9]{1,4})\s*)?")


def setting(text: str) -> tuple[str, Any]:
    """Parses the `KEY=VALUE` of `--set`, where the value is JSON or else text."""
    key, value = _pair(text, "KEY=VALUE")
    try:
        return key, json.loads(value)
    except (ValueError, RecursionError):
        # As text, these would pass for something else: "False" is true, and a broken object is no object.
        if value.strip() in ("True", "False", "None") or value.lstrip().startswith(("[", '{"', "{'")):
            raise ArgumentTypeError(
                f"{value!r} is not JSON. JSON has true, false and null, and puts text in double quotes"
            ) from None
        return key, value


def renaming(text: str) -> tuple[str, str]:
    """Parses the `OLD=NEW` of `--rename`. A prefix may be written with its dot."""
    old, new = _pair(text, "OLD=NEW")
    return old.removesuffix("."), new.strip().removesuffix(".")


def _pair(text: str, form: str) -> tuple[str, str]:
    key, found, value = text.partition("=")
    if not found or not key.strip():
        raise ArgumentTypeError(f"expected {form}, found {text!r}")
    return key.strip(), value


def layer_numbers(text: str) -> list[int]:
    """Parses the value of `--layers`: numbers, and ranges that include both ends, such as `0-11,20-23`."""
    numbers: list[int] = []
    for item in text.split(","):
        found = _LAYER_RANGE.fullmatch(item)
        if found is None or int(found[2] or found[1]) < int(found[1]):
            raise ArgumentTypeError(f"expected a number or a rising range such as 0-11, found {item!r}")
        numbers += range(int(found[1]), int(found[2] or found[1]) + 1)
    return numbers


def numbers_by_pattern(text: str) -> tuple[str, Numbers]:
    """Parses a merge option's value: `0.5`, `0.3,0.7`, or either after `PATTERN=`."""
    pattern, _, listed = text.rpartition("=")
    try:
        numbers = [float(number) for number in listed.split(",")]
    except ValueError:
        raise ArgumentTypeError(f"expected numbers such as 0.3,0.7, perhaps after PATTERN=, found {text!r}") from None
    return pattern.strip() or _ALL_OTHERS, numbers[0] if len(numbers) == 1 else numbers


def repeated_key(pairs: Sequence[tuple[str, Any]]) -> str | None:
    """The key of the last `KEY=VALUE` flag, if an earlier flag gave the same key. Otherwise None."""
    *earlier, (key, _) = pairs
    return key if key in dict(earlier) else None
