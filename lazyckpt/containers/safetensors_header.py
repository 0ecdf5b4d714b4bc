"""The safetensors header: eight bytes of length, then JSON that gives each tensor's type, shape and range.

The format: https://github.com/huggingface/safetensors#format
"""

import functools
import itertools
import json
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

from lazyckpt.containers.checks import MAX_BYTES, MAX_RANK, METADATA, is_too_large, refuse_broken_text
from lazyckpt.errors import RefusedError
from lazyckpt.graph.dtypes import BY_CODE, FLOAT4_PAIR, DType
from lazyckpt.graph.node import Node
from lazyckpt.graph.regions import Shape
from lazyckpt.graph.stored import Stored
from lazyckpt.storage.jsonfile import parse_object, refuse_placeholder, unique_keys
from lazyckpt.storage.sizes import KIB
from lazyckpt.storage.source import ByteSource

MAX_HEADER_BYTES = 100_000_000  # The safetensors library's own limit.
_LENGTH_BYTES = 8
_FIRST_READ = 64 * KIB  # Most headers fit, so that a remote one costs one request.

quoted = json.encoder.encode_basestring_ascii


class Header(NamedTuple):
    """A safetensors file's tensors and metadata."""

    tensors: dict[str, Node]
    metadata: dict[str, str]


@dataclass(slots=True)
class _Listing:
    """One tensor's dtype, shape and byte offsets from a safetensors header, before they are validated."""

    dtype: DType | str
    """The tensor's dtype, or the file's own text if that names no known dtype."""
    shape: Shape
    start: int
    stop: int


def read_header(source: ByteSource) -> Header:
    """Parses a safetensors header into lazy tensors. Refuses a file whose tensors do not cover its data exactly."""
    text = _read_header_text(source)
    data_start = _LENGTH_BYTES + len(text)
    entries = parse_object(text, f"The header of {source.label}", functools.partial(_compact, {}))
    metadata = _checked_metadata(entries.pop(METADATA, None) or {}, source.label)
    ranges = []
    for name, listing in entries.items():  # In place, so that the header is never held twice.
        entries[name] = _stored(source, data_start, name, listing)
        ranges.append((listing.start, listing.stop, name))
    _refuse_overlaps_and_gaps(source, data_start, ranges)
    return Header(entries, metadata)


def _read_header_text(source: ByteSource) -> bytes:
    start = source.read(0, min(source.size, _FIRST_READ))
    length = int.from_bytes(start[:_LENGTH_BYTES], "little")
    text = start[_LENGTH_BYTES:]
    if not text.lstrip().startswith(b"{"):
        refuse_placeholder(source.label, start)
        found = f"only {source.size} bytes" if source.size < 10 else f"{start[:12]!r}"
        raise RefusedError(f"{source.label} is not a safetensors file: expected a JSON header, found {found}.")
    if length > MAX_HEADER_BYTES:
        raise RefusedError(f"{source.label} claims a header of {length} bytes; the limit is {MAX_HEADER_BYTES}.")
    if length <= len(text):
        return text[:length]
    return source.read(_LENGTH_BYTES, length)


def _compact(known_shapes: dict[Shape, Shape], pairs: list[tuple[str, Any]]) -> _Listing | dict[str, Any]:
    """A JSON parser hook that turns a tensor's header entry into a small `_Listing`, and other objects into dicts.

    A large header stays small in memory, since no listing is kept as a dictionary and equal shapes are shared.
    """
    fields = unique_keys(pairs)
    try:
        code = fields["dtype"]
        shape = fields["shape"]
        offsets = fields["data_offsets"]
    except KeyError:
        return fields
    if type(shape) is not list or type(offsets) is not list or len(offsets) != 2:
        return fields
    for number in shape + offsets:
        if type(number) is not int or number < 0:
            return fields
    dtype = BY_CODE.get(code, code) if isinstance(code, str) else repr(code)
    shape = tuple(shape)
    start, stop = offsets
    return _Listing(dtype, known_shapes.setdefault(shape, shape), start, stop)


def _checked_metadata(metadata: object, label: str) -> dict[str, str]:
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise RefusedError(f"{label}: expected {METADATA} to map names to text.")
    for text in (*metadata, *metadata.values()):
        refuse_broken_text(text, label)
    return metadata


def _stored(source: ByteSource, data_start: int, name: str, listing: object) -> Stored:
    if not name.isascii():
        refuse_broken_text(name, source.label)
    try:
        if not isinstance(listing, _Listing):
            raise ValueError("needs a dtype, a shape and two data_offsets, the last two as whole numbers from 0 up")
        dtype, shape = _checked_kind(listing.dtype, listing.shape, listing.stop - listing.start)
    except ValueError as problem:
        raise RefusedError(f"{source.label}: tensor {name} {problem}.") from None
    return Stored(source, data_start + listing.start, shape, dtype)


@functools.lru_cache(maxsize=1024)  # A model has many tensors and few kinds.
def _checked_kind(dtype: DType | str, shape: Shape, length: int) -> tuple[DType, Shape]:
    """Validates a header entry's dtype and shape against its `length` in bytes. Raises ValueError if they misfit."""
    if isinstance(dtype, str):
        raise ValueError(f"has dtype {dtype}, which is not one of {', '.join(BY_CODE)}")
    if len(shape) > MAX_RANK:
        raise ValueError(f"has {len(shape)} axes; the limit is {MAX_RANK}")
    if dtype is FLOAT4_PAIR:  # The file counts values, and a node counts the bytes that hold two.
        if not shape or shape[-1] % 2:
            raise ValueError(f"holds 4-bit floats, so its last axis must be even, but its shape is {list(shape)}")
        shape = (*shape[:-1], shape[-1] // 2)
    size = math.prod(shape) * dtype.itemsize
    if size >= MAX_BYTES or (size == 0 and is_too_large(shape, dtype)):
        raise ValueError("has a shape too large for any file")
    if length != size:
        raise ValueError(f"is {dtype}{list(shape)}, which takes {size} bytes, but its offsets give {length}")
    return dtype, shape


def _refuse_overlaps_and_gaps(source: ByteSource, data_start: int, ranges: list[tuple[int, int, str]]) -> None:
    """Refuses tensors that do not cover the data exactly once. `ranges` has each start, stop and name."""
    covered = 0
    previous = "the header"
    for start, stop, name in sorted(ranges):
        if start != covered:
            problem = "overlaps" if start < covered else "leaves a gap after"
            raise RefusedError(f"{source.label} is damaged: tensor {name} {problem} {previous}.")
        covered = stop
        previous = name
    position = data_start + covered
    if position != source.size:
        problem = "is truncated" if position > source.size else "has data after its last tensor"
        raise RefusedError(
            f"{source.label} {problem}: its header describes {position} bytes, and the file has {source.size}. "
            "Download or copy it again."
        )


def header_entry(name: str, node: Node, start: int, stop: int) -> str:
    """Formats one tensor's entry for a safetensors header, as compact JSON with a leading comma."""
    return f',{quoted(name)}:{{{_type_and_shape(node.dtype, node.shape)},"data_offsets":[{start},{stop}]}}'


def entries_length(names: Sequence[str], nodes: Sequence[Node], sizes: Sequence[int]) -> int:
    """The total length of these tensors' entries in a safetensors header, computed without building the text.

    Planning needs only the length, and adding that up is several times faster than writing the text.
    """
    length = len(names) * len(',:{,"data_offsets":[,]}')
    length += sum(map(len, map(quoted, names)))

    kinds = Counter(map(attrgetter("dtype", "shape"), nodes))
    if (FLOAT4_PAIR, ()) in kinds:
        pairs = zip(names, nodes, strict=True)
        name = next(name for name, node in pairs if node.dtype is FLOAT4_PAIR and not node.shape)
        raise RefusedError(f"{name} is a pair of 4-bit floats without an axis, which safetensors cannot hold.")
    length += sum(count * len(_type_and_shape(*kind)) for kind, count in kinds.items())

    # The starts are the same numbers as the stops, but with 0 in place of the last.
    stop_digits = sum(map(len, map(str, itertools.accumulate(sizes))))
    start_digits = stop_digits - len(str(sum(sizes))) + len("0")
    return length + start_digits + stop_digits


@functools.lru_cache(maxsize=1024)
def _type_and_shape(dtype: DType, shape: Shape) -> str:
    stored = (*shape[:-1], 2 * shape[-1]) if dtype is FLOAT4_PAIR else shape
    return f'"dtype":"{dtype.code}","shape":[{",".join(map(str, stored))}]'
