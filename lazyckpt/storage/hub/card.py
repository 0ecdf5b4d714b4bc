"""The model card of an output on the Hub."""

import re

import yaml

from lazyckpt.storage.sizes import MIB
from lazyckpt.storage.source import ByteSource, MemorySource

CARD = "README.md"
_LARGEST_CARD = 10 * MIB
_FRONT_MATTER = re.compile(r"\ufeff?\s*---[ \t]*\r?\n(.*?)^---[ \t]*(?:\r?\n|\Z)", re.DOTALL | re.MULTILINE)


def with_base_model(card: ByteSource | None, base: str) -> ByteSource:
    """Keeps the text, the licence and all other metadata. A card that cannot be parsed stays as it is."""
    if card and card.size > _LARGEST_CARD:
        return card
    try:
        text = card.read(0, card.size).decode() if card else ""
        match = _FRONT_MATTER.match(text)
        metadata = (yaml.safe_load(match[1]) if match else None) or {}
    except (ValueError, RecursionError, yaml.YAMLError):
        metadata = None
    if card and not isinstance(metadata, dict):
        return card
    assert metadata is not None
    metadata.pop("base_model_relation", None)  # It described the source's relation to its own base.
    front = yaml.safe_dump(metadata | {"base_model": base}, sort_keys=False, allow_unicode=True)
    return MemorySource(f"---\n{front}---\n{text[match.end() :] if match else text}".encode(), CARD)
