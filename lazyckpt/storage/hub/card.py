"""The model card of an output on the Hub."""

import re
from typing import Any

import yaml

from lazyckpt.storage.sizes import MIB
from lazyckpt.storage.source import ByteSource, MemorySource

CARD = "README.md"
_LARGEST_CARD = 10 * MIB
_FRONT_MATTER = re.compile(r"\ufeff?\s*---[ \t]*\r?\n(.*?)^---[ \t]*(?:\r?\n|\Z)", re.DOTALL | re.MULTILINE)


def with_base_model(card: ByteSource | None, base: str) -> ByteSource:
    """Keeps the text, the licence and all other metadata. A card that cannot be parsed stays as it is."""
    if card is None:
        return _card({}, base, "")
    if card.size > _LARGEST_CARD:
        return card
    try:
        text = card.read(0, card.size).decode()
        match = _FRONT_MATTER.match(text)
        if match is None:
            return _card({}, base, text)
        metadata = yaml.safe_load(match[1]) or {}
    except (ValueError, RecursionError, yaml.YAMLError):
        return card
    if not isinstance(metadata, dict):
        return card
    metadata.pop("base_model_relation", None)  # It described the source's relation to its own base.
    return _card(metadata, base, text[match.end() :])


def _card(metadata: dict[str, Any], base: str, text: str) -> ByteSource:
    """See https://huggingface.co/docs/hub/model-cards#model-card-metadata."""
    front_matter = yaml.safe_dump(metadata | {"base_model": base}, sort_keys=False, allow_unicode=True)
    return MemorySource(f"---\n{front_matter}---\n{text}".encode(), CARD)
