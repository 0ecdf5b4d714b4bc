"""The safetensors header: eight bytes of length, then JSON that gives each tensor's type, shape and range.

The format: https://github.com/huggingface/safetensors#format
"""

import functools
import json
import math
from collections.abc import Mapping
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
_FIELDS = {"dtype", "shape", "data_offsets"}

quoted = json.encoder.encode_basestring_ascii


class Header(NamedTuple):
    tensors: dict[str, Node]
    metadata: dict[str, str]


class _Listing(NamedTuple):
    """One tensor's entry in a header, not yet checked against the others."""

    dtype: DType | str
    """The text from the file, if it names no known dtype."""
    shape: Shape
    start: int
    stop: int


def read_header(source: ByteSource) -> Header:
    """Indexes a file. Refuses one whose tensors do not cover its data exactly."""
    text = _read_header_text(source)
    data_start = _LENGTH_BYTES + len(text)
    entries = parse_object(text, f"The header of {source.label}", functools.partial(_compact, {}))
    metadata = _checked_metadata(entries.pop(METADATA, None) or {}, source.label)
    for name, listing in entries.items():  # In place, so that the header is never held twice.
        entries[name] = _stored(source, data_start, name, listing)
    _refuse_overlaps_and_gaps(source, data_start, entries)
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
    """A JSON object as a `_Listing` if it is one, and otherwise as a dictionary.

    A large header stays small in memory, since no listing is kept as a dictionary and equal shapes are shared.
    """
    fields = unique_keys(pairs)
    if not fields.keys() >= _FIELDS:
        return fields
    shape = fields["shape"]
    offsets = fields["data_offsets"]
    if type(shape) is not list or type(offsets) is not list:
        return fields
    if len(offsets) != 2 or not _are_counts(shape + offsets):
        return fields
    code = fields["dtype"]
    dtype = BY_CODE.get(code, code) if isinstance(code, str) else repr(code)
    shape = tuple(shape)
    return _Listing(dtype, known_shapes.setdefault(shape, shape), *offsets)


def _checked_metadata(metadata: object, label: str) -> dict[str, str]:
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise RefusedError(f"{label}: expected {METADATA} to map names to text.")
    for text in (*metadata, *metadata.values()):
        refuse_broken_text(text, label)
    return metadata


def _are_counts(numbers: list[Any]) -> bool:
    return set(map(type, numbers)) == {int} and min(numbers) >= 0


def _stored(source: ByteSource, data_start: int, name: str, listing: object) -> Stored:
    def refusal(problem: str) -> RefusedError:
        return RefusedError(f"{source.label}: tensor {name} {problem}.")

    refuse_broken_text(name, source.label)
    if not isinstance(listing, _Listing):
        raise refusal("needs a dtype, a shape and two data_offsets, the last two as whole numbers from 0 up")
    dtype, shape, start, stop = listing
    if isinstance(dtype, str):
        raise refusal(f"has dtype {dtype}, which is not one of {', '.join(BY_CODE)}")
    if len(shape) > MAX_RANK:
        raise refusal(f"has {len(shape)} axes; the limit is {MAX_RANK}")
    if dtype is FLOAT4_PAIR:  # The file counts values, and a node counts the bytes that hold two.
        if not shape or shape[-1] % 2:
            raise refusal(f"holds 4-bit floats, so its last axis must be even, but its shape is {list(shape)}")
        shape = (*shape[:-1], shape[-1] // 2)
    size = math.prod(shape) * dtype.itemsize
    if size >= MAX_BYTES or (size == 0 and is_too_large(shape, dtype)):
        raise refusal("has a shape too large for any file")
    if stop - start != size:
        raise refusal(f"is {dtype}{list(shape)}, which takes {size} bytes, but its offsets give {stop - start}")
    return Stored(source, data_start + start, shape, dtype)


def _refuse_overlaps_and_gaps(source: ByteSource, data_start: int, tensors: Mapping[str, Stored]) -> None:
    def file_order(name: str) -> int:
        """By offset, with an empty tensor before the one that starts at the same byte."""
        return 2 * tensors[name].offset + (tensors[name].nbytes > 0)

    position = data_start
    previous = "the header"
    for name in sorted(tensors, key=file_order):
        node = tensors[name]
        if node.offset != position:
            problem = "overlaps" if node.offset < position else "leaves a gap after"
            raise RefusedError(f"{source.label} is damaged: tensor {name} {problem} {previous}.")
        position += node.nbytes
        previous = name
    if position != source.size:
        problem = "is truncated" if position > source.size else "has data after its last tensor"
        raise RefusedError(
            f"{source.label} {problem}: its header describes {position} bytes, and the file has {source.size}. "
            "Download or copy it again."
        )


def header_entry(name: str, node: Node, start: int, stop: int) -> str:
    """One tensor's key and value in a header, as compact JSON."""
    if node.dtype is FLOAT4_PAIR and not node.shape:
        raise RefusedError(f"{name} is a pair of 4-bit floats without an axis, which safetensors cannot hold.")
    return f'{quoted(name)}:{{{_type_and_shape(node.dtype, node.shape)},"data_offsets":[{start},{stop}]}}'


@functools.lru_cache(maxsize=1024)
def _type_and_shape(dtype: DType, shape: Shape) -> str:
    stored = (*shape[:-1], 2 * shape[-1]) if dtype is FLOAT4_PAIR else shape
    return f'"dtype":"{dtype.code}","shape":[{",".join(map(str, stored))}]'
