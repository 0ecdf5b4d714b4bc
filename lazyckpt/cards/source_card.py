"""Reads a source's model card, for the metadata that also holds of a converted model, and for its text."""

import codecs
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lazyckpt.containers.yamlfile import read_yaml
from lazyckpt.errors import RefusedError
from lazyckpt.model.redaction import Redactor
from lazyckpt.storage.filenames import CARD
from lazyckpt.storage.hub.card import FRONT_MATTER
from lazyckpt.storage.sizes import MIB, format_size
from lazyckpt.storage.source import ByteSource, MemorySource

_MOST_READ = 4 * MIB
_MOST_VALUES = 20_000
_OWN_COMMENTS = re.compile(r"\A(<!-- (Written by lazyckpt|lazyckpt's record).* -->\n)+")
_INHERITED = re.compile(r"license|license_name|license_link|gated|extra_gated_\w+|language|pipeline_tag")


@dataclass(frozen=True)
class SourceCard:
    """What a source's README.md holds. It is empty if there is none."""

    metadata: Mapping[str, Any] = field(default_factory=dict)
    text: str = ""
    unread_metadata: str = ""
    """The text of metadata that is no valid YAML."""
    problem: str = ""
    """What could not be read, as a sentence for the user."""

    @property
    def inherited(self) -> dict[str, Any]:
        """The licence, the gating form, the languages and the task. Results, datasets and tags are the source's own."""
        return {key: value for key, value in self.metadata.items() if _INHERITED.fullmatch(key)}


def read_source_card(file: ByteSource | None, redactor: Redactor) -> SourceCard:
    """Reads a card in UTF-8 or UTF-16, with any line ends. Other bytes are kept as escapes, such as `\\xa9`."""
    if file is None:
        return SourceCard()
    data = file.read(0, min(file.size, _MOST_READ))
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    text = redactor.text(re.sub(r"\r\n?", "\n", data.decode(encoding, errors="backslashreplace")))
    problem = f"Only the first {format_size(_MOST_READ)} of the source's {CARD} are read." * (file.size > _MOST_READ)
    match = FRONT_MATTER.match(text)
    if match is None:
        return SourceCard({}, text, problem=problem)
    front_matter, text = match[2], _OWN_COMMENTS.sub("", text[match.end() :])
    if not re.search(r"^\s*[^#\s]", front_matter, re.MULTILINE):
        return SourceCard({}, text, problem=problem)
    source = MemorySource(front_matter.encode(), f"The metadata of the source's {CARD}")
    try:
        return SourceCard(read_yaml(source, _MOST_VALUES, yes_is_text=True), text, problem=problem)
    except RefusedError as error:
        return SourceCard({}, text, front_matter, f"{error} So the new card quotes it, and states no licence.")
