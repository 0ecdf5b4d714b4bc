"""Reads a protocol buffer without its schema, as SentencePiece's files need."""

from collections.abc import Iterator
from typing import Any


def protobuf_fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """Each field of a protocol buffer: its number, and an integer or bytes."""
    position = 0
    while position < len(message):
        tag, position = _varint(message, position)
        if tag & 7 == 0:
            value, position = _varint(message, position)
            yield tag >> 3, value
            continue
        length, position = _varint(message, position) if tag & 7 == 2 else ({1: 8, 5: 4}[tag & 7], position)
        if position + length > len(message):
            raise ValueError("it is truncated")
        yield tag >> 3, message[position : position + length]
        position += length


def _varint(data: bytes, position: int) -> tuple[int, int]:
    value = 0
    for index in range(10):
        value |= (data[position + index] & 127) << 7 * index
        if data[position + index] < 128:
            return value, position + index + 1
    raise ValueError("a number does not end")
