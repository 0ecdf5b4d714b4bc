"""The checksum inside a card that lazyckpt wrote, which shows whether anyone has edited it since.

It is the CRC32 of the card with Unix line ends and without the checksum's own line, which follows the metadata.
"""

import re

from lazyckpt.storage.checksum import crc32
from lazyckpt.storage.sizes import MIB
from lazyckpt.storage.source import ByteSource

_LINE = "<!-- Written by lazyckpt, which never replaces a card that you have edited. CRC32: {} -->\n"
_SEAL = re.compile(b"(?<=\n---\n)" + _LINE.format("([0-9a-f]{8})").encode())
_LARGEST_CARD = 32 * MIB


def sealed(front_matter: str, body: str) -> bytes:
    """Joins a card's metadata, with its two lines of dashes, and its text, and puts their checksum between them."""
    before, after = (part.encode(errors="backslashreplace") for part in (front_matter, body))
    return before + _LINE.format(f"{crc32(before + after):08x}").encode() + after


def unedited_text(card: ByteSource) -> str | None:
    """The text of a card that lazyckpt wrote, or None if it is someone else's or has been edited."""
    if card.size > _LARGEST_CARD:
        return None
    data = card.read(0, card.size).replace(b"\r\n", b"\n")  # Git on Windows changes them, and that is no edit.
    seal = _SEAL.search(data)
    if seal is None or int(seal[1], 16) != crc32(data[: seal.start()] + data[seal.end() :]):
        return None
    return data.decode(errors="replace")
