"""Reads and writes the header of one GGUF file: its keys, and its table of tensors.

A key's value is a `str`, a `Strings`, or a NumPy scalar or vector of the very type that the file has.
"""

import struct
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from lazyckpt.containers.checks import checked_shape
from lazyckpt.errors import RefusedError
from lazyckpt.formats.codecs.ggml import stored_shape
from lazyckpt.formats.codecs.ggml_types import BY_NUMBER, GgmlType
from lazyckpt.graph.dtypes import FLOAT64, UINT8
from lazyckpt.graph.node import Node
from lazyckpt.graph.regions import Shape
from lazyckpt.graph.stored import Stored
from lazyckpt.storage.sizes import KIB, MIB, format_size
from lazyckpt.storage.source import ByteSource

MAGIC = b"GGUF"
ALIGNMENT = 32
ALIGNMENT_KEY = "general.alignment"

MAX_HEADER_BYTES = 64 * MIB
MAX_KEYS = 65536
MAX_TENSORS = 131072
MAX_ARRAY_STRINGS = 4_000_000
_MAX_RANK = 4
_MAX_NAME_BYTES = 4096

_VERSION = 3
_STRING = 8
_ARRAY = 9
_NUMBER_TYPES = {0: "u1", 1: "i1", 2: "u2", 3: "i2", 4: "u4", 5: "i4", 6: "f4", 7: "?", 10: "u8", 11: "i8", 12: "f8"}
_TYPE_NUMBERS = {np.dtype(name): number for number, name in _NUMBER_TYPES.items()}
_U32 = struct.Struct("<I")
_U64 = struct.Struct("<Q")

Keys: TypeAlias = Mapping[str, Any]


def _text(data: bytes | bytearray) -> str:
    """Decodes UTF-8, keeping invalid bytes, which some vocabularies hold."""
    return data.decode(errors="surrogateescape")


def _string(text: str) -> bytes:
    try:
        data = text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        raise RefusedError(f"{text!a:.60} is not valid Unicode, so a GGUF cannot hold it.") from None
    return _U64.pack(len(data)) + data


@dataclass(frozen=True)
class Strings:
    """A GGUF array of strings, kept as raw bytes. As Python strings, a vocabulary takes five times the memory."""

    count: int
    data: bytes

    @classmethod
    def of(cls, texts: Iterable[str]) -> "Strings":
        data = bytearray()
        count = 0
        for text in texts:
            data += _string(text)
            count += 1
        return cls(count, bytes(data))

    def __iter__(self) -> Iterator[str]:
        stop = 0
        for _ in range(self.count):
            start = stop + _U64.size
            stop = start + _U64.unpack_from(self.data, stop)[0]
            yield _text(self.data[start:stop])

    def __repr__(self) -> str:
        return f"{self.count} strings"


class GgufTensor(NamedTuple):
    """One tensor of a GGUF: its shape, its ggml type and its bytes."""

    shape: Shape
    """In weights, outermost axis first."""
    kind: GgmlType
    pieces: list[Node]
    """Its bytes, in order. One that was read from a file is one piece."""

    @property
    def nbytes(self) -> int:
        return sum(piece.nbytes for piece in self.pieces)


class GgufHeader(NamedTuple):
    """The parsed header of one GGUF file."""

    keys: dict[str, Any]
    tensors: dict[str, GgufTensor]
    ends: dict[str, int]
    """The position in the file just after each key's value."""


class _Cursor:
    """Parses a GGUF header field by field, reading the file in growing steps since the length is not known."""

    def __init__(self, source: ByteSource) -> None:
        self._source = source
        self._data = bytearray()
        self.position = 0

    def damaged(self, cause: str) -> RefusedError:
        return RefusedError(
            f"{self._source.label}: {cause}. The file is damaged, or is not a GGUF that lazyckpt reads."
        )

    def _load(self, stop: int) -> None:
        if stop > self._source.size:
            raise self.damaged(f"its header runs past its end, at {self._source.size} bytes")
        if stop > MAX_HEADER_BYTES:
            raise RefusedError(f"{self._source.label}: the limit for a header is {format_size(MAX_HEADER_BYTES)}.")
        loaded = len(self._data)
        ahead = min(max(stop, loaded + min(max(loaded, 64 * KIB), 4 * MIB)), self._source.size)
        self._data += self._source.read(loaded, ahead - loaded)

    def take(self, length: int) -> bytearray:
        start = self.position
        self.position += length
        if self.position > len(self._data):
            self._load(self.position)
        return self._data[start : self.position]

    def number(self, layout: struct.Struct, what: str = "", limit: int | None = None) -> int:
        number: int = layout.unpack(self.take(layout.size))[0]
        if limit is not None and number > limit:
            raise self.damaged(f"it claims {number} {what}, and the limit is {limit}")
        return number

    def name(self) -> str:
        try:
            return self.take(self.number(_U64, "bytes in a name", _MAX_NAME_BYTES)).decode()
        except UnicodeDecodeError:
            raise self.damaged(f"the name before byte {self.position} is not UTF-8") from None

    def value(self, key: str) -> Any:
        kind = self.number(_U32)
        if kind == _STRING:
            return _text(self.take(self.number(_U64)))
        if kind != _ARRAY:
            return self._numbers(key, kind, 1)[0]
        kind = self.number(_U32)
        if kind == _STRING:
            return self._strings(self.number(_U64, f"strings in {key}", MAX_ARRAY_STRINGS))
        return self._numbers(key, kind, self.number(_U64))

    def _numbers(self, key: str, kind: int, count: int) -> Any:
        if kind not in _NUMBER_TYPES:
            raise self.damaged(f"{key} has values of type {kind}")
        dtype = np.dtype(_NUMBER_TYPES[kind])
        data = self.take(count * dtype.itemsize)
        return np.frombuffer(data, np.uint8) != 0 if dtype.kind == "b" else np.frombuffer(data, dtype)

    def _strings(self, count: int) -> Strings:
        stop = self.position
        data = self._data
        for _ in range(count):
            if stop + _U64.size > len(data):
                self._load(stop + _U64.size)
            stop += _U64.size + _U64.unpack_from(data, stop)[0]
        return Strings(count, bytes(self.take(stop - self.position)))


def read_header(source: ByteSource) -> GgufHeader:
    cursor = _Cursor(source)
    if cursor.take(len(MAGIC)) != MAGIC:
        raise cursor.damaged("it does not start with GGUF")
    version = cursor.number(_U32)
    if version not in (2, _VERSION):
        found = "is big-endian" if version in (2 << 24, _VERSION << 24) else f"has version {version}"
        raise RefusedError(f"{source.label} {found}. lazyckpt reads little-endian GGUF of versions 2 and 3.")
    tensor_count = cursor.number(_U64, "tensors", MAX_TENSORS)
    header = GgufHeader({}, {}, {})
    for _ in range(cursor.number(_U64, "keys", MAX_KEYS)):
        key = cursor.name()
        if key in header.keys:
            raise cursor.damaged(f"the key {key} appears twice")
        header.keys[key] = cursor.value(key)
        header.ends[key] = cursor.position
    alignment = header.keys.get(ALIGNMENT_KEY, np.uint32(ALIGNMENT))
    if not isinstance(alignment, np.uint32) or int(alignment).bit_count() != 1:
        raise cursor.damaged(f"{ALIGNMENT_KEY} is not a 32-bit power of two")
    entries = [_read_entry(cursor) for _ in range(tensor_count)]

    start = cursor.position + -cursor.position % int(alignment)
    expected = 0
    for name, shape, kind, offset in entries:
        if name in header.tensors:
            raise cursor.damaged(f"the tensor {name} appears twice")
        if offset != expected:
            raise cursor.damaged(f"{name} is at offset {offset}, where the tensors before it end at {expected}")
        node = Stored(source, start + offset, stored_shape(shape, kind), kind.dtype or UINT8)
        if node.offset + node.nbytes > source.size:
            raise RefusedError(
                f"{source.label}: {name} ends at byte {node.offset + node.nbytes}, but the file has {source.size}. "
                "It is truncated or damaged: download or copy it again."
            )
        header.tensors[name] = GgufTensor(shape, kind, [node])
        expected += node.nbytes + -node.nbytes % int(alignment)
    return header


def _read_entry(cursor: _Cursor) -> tuple[str, Shape, GgmlType, int]:
    name = cursor.name()
    extents = [cursor.number(_U64) for _ in range(cursor.number(_U32, f"axes of {name}", _MAX_RANK))]
    shape = checked_shape(extents[::-1], FLOAT64, name) or (1,)
    number = cursor.number(_U32)
    kind = BY_NUMBER.get(number)
    if kind is None:
        raise cursor.damaged(f"{name} has the unknown type {number}")
    if shape[-1] % kind.block:
        raise cursor.damaged(f"{name} has rows of {shape[-1]}, which are not whole {kind} blocks of {kind.block}")
    return name, shape, kind, cursor.number(_U64)


def _value(value: Any) -> Iterator[bytes]:
    if isinstance(value, str):
        yield _U32.pack(_STRING) + _string(value)
    elif isinstance(value, Node):
        yield _U32.pack(_STRING) + _U64.pack(value.nbytes)
    elif isinstance(value, Strings):
        yield _U32.pack(_ARRAY) + _U32.pack(_STRING) + _U64.pack(value.count)
        yield value.data
    elif isinstance(value, np.ndarray):
        yield _U32.pack(_ARRAY) + _U32.pack(_TYPE_NUMBERS[value.dtype]) + _U64.pack(value.size)
        yield value.tobytes()
    else:
        yield _U32.pack(_TYPE_NUMBERS[value.dtype]) + value.tobytes()


def keys_as_bytes(keys: Keys, tensor_count: int) -> bytes:
    """Serializes the start of a GGUF file: its magic number, version, counts and metadata keys.

    A value that is a lazy tensor stands for a string of its bytes, which are left out for the caller to insert.
    """
    pieces = [MAGIC, _U32.pack(_VERSION), _U64.pack(tensor_count), _U64.pack(len(keys))]
    for key, value in keys.items():
        pieces += [_string(key), *_value(value)]
    return b"".join(pieces)


def table_as_bytes(tensors: Mapping[str, GgufTensor]) -> bytes:
    pieces = []
    offset = 0
    for name, tensor in tensors.items():
        pieces += [_string(name), _U32.pack(len(tensor.shape)), *map(_U64.pack, reversed(tensor.shape))]
        pieces += [_U32.pack(tensor.kind.number), _U64.pack(offset)]
        offset += padded(tensor.nbytes)
    return b"".join(pieces)


def padded(size: int) -> int:
    return size + -size % ALIGNMENT


def typed(value: Any) -> Any:
    """Converts a Python value to the NumPy type that llama.cpp expects for a GGUF metadata value."""
    if isinstance(value, list):
        return np.array(value, {bool: np.bool_, float: np.float32}.get(type(value[0]), np.int32))
    return {bool: np.bool_, int: np.uint32, float: np.float32, str: str}[type(value)](value)


def plain(value: Any) -> Any:
    """Converts a GGUF metadata value from NumPy to Python. A float32 becomes the shortest decimal that rounds to it."""
    if isinstance(value, np.floating):
        return float(str(value))
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value
