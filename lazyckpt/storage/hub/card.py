"""Edits a model card that is copied. See https://huggingface.co/docs/hub/model-cards#model-card-metadata.

The metadata is edited as text. Loading and dumping it would drop comments, and turn `no` into `false`.
"""

import contextlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import yaml

from lazyckpt.storage.filenames import CARD
from lazyckpt.storage.sizes import MIB
from lazyckpt.storage.source import ByteSource, MemorySource

_BASE = "base_model"
_RELATION = "base_model_relation"  # It describes the source's relation to its own base, so it goes.
_LARGEST_CARD = 10 * MIB
_BYTE_ORDER_MARK = "\ufeff"
FRONT_MATTER = re.compile(r"\ufeff?\s*---[ \t]*(\r?\n)(.*?)^---[ \t]*(?:\r?\n|\Z)", re.DOTALL | re.MULTILINE)


@dataclass
class _Entry:
    """One top-level key and value of a model card's YAML metadata, with its start and end in the text."""

    key: str | None
    start: int
    stop: int = 0
    content: list[tuple[Any, ...]] = field(default_factory=list)
    """The entry's YAML parser events, with every value left as text."""


def with_base_model(card: ByteSource | None, base: str) -> ByteSource:
    """A model card with `base_model` set, and nothing else changed. One that cannot be parsed stays as it is."""
    if card is None:
        return MemorySource(_edited_card("", base).encode(), CARD)
    if card.size > _LARGEST_CARD:
        return card
    try:
        return MemorySource(_edited_card(card.read(0, card.size).decode(), base).encode(), CARD)
    except (ValueError, RecursionError, yaml.YAMLError):
        return card


def base_models(text: str) -> list[str]:
    """The `base_model` entries of a model card's metadata."""
    with contextlib.suppress(RecursionError, yaml.YAMLError):
        match = FRONT_MATTER.match(text)
        for entry in _entries(match[2]) if match else ():
            if entry.key == _BASE:
                return [value for _, value, _ in entry.content[1:] if value]
    return []


def with_base_models(text: str, bases: Sequence[str]) -> str:
    """Replaces `base_model` in a model card's text with `bases`, or removes the field if `bases` is empty."""
    try:
        return _edited_card(text, json.dumps(bases) if bases else "")
    except (ValueError, RecursionError, yaml.YAMLError):
        return text


def _edited_card(text: str, base: str) -> str:
    match = FRONT_MATTER.match(text)
    if match is None:
        return f"---\n{_BASE}: {base}\n---\n{text.removeprefix(_BYTE_ORDER_MARK)}"
    newline, metadata = match.groups()
    edited = _edited_metadata(metadata, base and f"{_BASE}: {base}", newline)
    if _other_entries(edited) != _other_entries(metadata):
        raise ValueError("the edit would change other entries")
    return text[: match.start(2)] + edited + text[match.end(2) :]


def _edited_metadata(metadata: str, line: str, newline: str) -> str:
    root = yaml.compose(metadata, yaml.BaseLoader)
    if root is None:
        return metadata + line + newline
    if not isinstance(root, yaml.MappingNode):
        raise ValueError("the metadata is no mapping")
    entries = _entries(metadata)
    has_base = any(entry.key == _BASE for entry in entries)
    if not has_base and not root.flow_style:
        metadata += " " * root.start_mark.column + line + newline
    for entry in reversed(entries):  # From the end, so that the earlier positions hold.
        before = metadata[: entry.start]
        after = metadata[entry.stop :]
        if entry.key == _BASE and line:
            metadata = before + line + after
        elif entry.key in (_BASE, _RELATION) and root.flow_style:
            metadata = before + after.lstrip().removeprefix(",")
        elif entry.key in (_BASE, _RELATION):
            metadata = before.rstrip(" ") + after.partition("\n")[2]
    if not has_base and root.flow_style:
        inside = root.start_mark.index + len("{")
        metadata = metadata[:inside] + line + (", " if entries else "") + metadata[inside:]
    return metadata


def _other_entries(metadata: str) -> list[list[tuple[Any, ...]]]:
    yaml.compose(metadata, yaml.BaseLoader)  # Fails for an alias whose anchor is gone.
    return [entry.content for entry in _entries(metadata) if entry.key not in (_BASE, _RELATION)]


def _entries(metadata: str) -> list[_Entry]:
    entries: list[_Entry] = []
    depth = 0
    is_key = True
    for event in yaml.parse(metadata, yaml.BaseLoader):
        assert event.start_mark and event.end_mark
        if isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if depth == 1 and isinstance(event, yaml.NodeEvent):
            if is_key:
                entries.append(_Entry(getattr(event, "value", None), event.start_mark.index))
            is_key = not is_key
        if depth:
            entry = entries[-1]
            entry.content.append((type(event), getattr(event, "value", None), getattr(event, "anchor", None)))
            start = event.start_mark.index
            own_text = metadata[start : event.end_mark.index].rstrip()
            # The end of a block has no text, and lies beyond the comments that follow the block.
            if own_text or isinstance(event, yaml.ScalarEvent):
                entry.stop = start + len(own_text)
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
    return entries
