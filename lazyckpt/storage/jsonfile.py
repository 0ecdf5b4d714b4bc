"""Reads and writes the JSON files of a checkpoint."""

import json
from collections.abc import Callable
from typing import Any

from lazyckpt.errors import RefusedError
from lazyckpt.storage import watchdog
from lazyckpt.storage.sizes import MIB, format_size
from lazyckpt.storage.source import ByteSource, MemorySource

MAX_JSON_BYTES = 256 * MIB
MAX_NESTING = 64
_BYTES_PER_MARK = 120
_CONTAINERS = (dict, list)
_LFS_POINTER = b"version https://git-lfs"


def refuse_placeholder(label: str, start: bytes) -> None:
    """Refuses a Git LFS pointer or a web page, which a failed download often leaves in place of a file."""
    if start.startswith(_LFS_POINTER):
        raise RefusedError(f"{label} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    if start.lstrip()[:15].lower().startswith((b"<!doctype", b"<html")):
        raise RefusedError(f"{label} is a web page, not the file itself. Download it again from its raw address.")


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) != len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                raise ValueError(f"the key {key!r} appears twice")
            seen.add(key)
    return result


def parse_object(
    data: bytes, label: str, build: Callable[[list[tuple[str, Any]]], Any] = unique_keys
) -> dict[str, Any]:
    """Parses a JSON object in UTF-8, -16 or -32, with or without a byte order mark."""
    try:
        value = json.loads(data, object_pairs_hook=build)
    except ValueError as error:
        refuse_placeholder(label, data[:64])
        if not data.strip():
            raise RefusedError(f"{label} is empty. Download or copy it again.") from error
        near = f", at {error.doc[error.pos : error.pos + 20]!r}" if isinstance(error, json.JSONDecodeError) else ""
        raise RefusedError(f"{label} is not valid JSON: {error}{near}.") from error
    except RecursionError:
        raise _too_deep(label) from None
    if not isinstance(value, dict):
        raise RefusedError(f"{label}: expected a JSON object of names and values, found something else.")
    return value


def read_object(source: ByteSource) -> dict[str, Any]:
    if source.size > MAX_JSON_BYTES:
        raise RefusedError(
            f"{source.label} has {format_size(source.size)}; the limit for JSON is {format_size(MAX_JSON_BYTES)}."
        )
    data = source.read(0, source.size)
    # One call builds all of it: the text, its strings once more, and an object or an entry for each of these marks.
    watchdog.check_allocation(2 * len(data) + _BYTES_PER_MARK * sum(map(data.count, b",:[{")))
    value = parse_object(data, source.label)
    if is_too_deep(value):
        raise _too_deep(source.label)
    return value


def is_too_deep(value: dict[str, Any] | list[Any]) -> bool:
    level: list[Any] = [value]
    for _ in range(MAX_NESTING):
        level = _nested_in(level)
    return bool(level)


def json_source(value: Any, label: str) -> MemorySource:
    return MemorySource((json.dumps(value, indent=2) + "\n").encode(), label)


def _nested_in(parents: list[Any]) -> list[Any]:
    """The JSON objects and arrays that lie directly within `parents`."""
    nested = []
    for parent in parents:
        children = parent.values() if isinstance(parent, dict) else parent
        nested += [child for child in children if type(child) in _CONTAINERS]
    return nested


def _too_deep(label: str) -> RefusedError:
    return RefusedError(f"{label} is nested more than {MAX_NESTING} levels deep, which is the limit.")
