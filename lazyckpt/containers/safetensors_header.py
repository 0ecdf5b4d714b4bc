"""The safetensors header: eight bytes of length, then JSON that gives each tensor's type, shape and range."""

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
_FIRST_READ = 64 * KIB  # Most headers fit, so that a remote one costs one request.
_FIELDS = {"dtype", "shape", "data_offsets"}

quoted = json.encoder.encode_basestring_ascii


class Header(NamedTuple):
    tensors: dict[str, Node]
    metadata: dict[str, str]


class _Entry(NamedTuple):
    dtype: Any
    shape: Any
    start: Any
    stop: Any


def read_header(source: ByteSource) -> Header:
    start = source.read(0, min(source.size, _FIRST_READ))
    length = int.from_bytes(start[:8], "little")
    if not start[8:].lstrip().startswith(b"{"):
        refuse_placeholder(source.label, start)
        found = f"only {source.size} bytes" if source.size < 10 else f"{start[:12]!r}"
        raise RefusedError(f"{source.label} is not a safetensors file: expected a JSON header, found {found}.")
    if length > MAX_HEADER_BYTES:
        raise RefusedError(f"{source.label} claims a header of {length} bytes; the limit is {MAX_HEADER_BYTES}.")
    text = start[8 : 8 + length] if 8 + length <= len(start) else source.read(8, length)
    shapes: dict[Shape, Shape] = {}

    def compact(pairs: list[tuple[str, Any]]) -> Any:
        """Keeps a large header small in memory, by never holding its entries as dictionaries."""
        fields = unique_keys(pairs)
        if not fields.keys() >= _FIELDS or type(fields["data_offsets"]) is not list:
            return fields
        shape, offsets = fields["shape"], fields["data_offsets"]
        if type(shape) is not list or len(offsets) != 2 or not _are_counts(shape + offsets):
            return fields
        dtype = BY_CODE.get(code, code) if isinstance(code := fields["dtype"], str) else repr(code)
        return _Entry(dtype, shapes.setdefault(tuple(shape), tuple(shape)), *offsets)

    entries = parse_object(text, f"The header of {source.label}", compact)
    metadata = entries.pop(METADATA, None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise RefusedError(f"{source.label}: expected {METADATA} to map names to text.")
    for text_value in (*metadata, *metadata.values()):
        refuse_broken_text(text_value, source.label)
    for name, entry in entries.items():
        entries[name] = _stored(source, 8 + length, name, entry)
    _refuse_overlaps_and_gaps(source, 8 + length, entries)
    return Header(entries, metadata)


def _are_counts(numbers: list[Any]) -> bool:
    return set(map(type, numbers)) == {int} and min(numbers) >= 0


def _stored(source: ByteSource, data_start: int, name: str, entry: Any) -> Stored:
    def refusal(problem: str) -> RefusedError:
        return RefusedError(f"{source.label}: tensor {name} {problem}.")

    refuse_broken_text(name, source.label)
    if not isinstance(entry, _Entry):
        raise refusal("needs a dtype, a shape and two data_offsets, the last two as whole numbers from 0 up")
    dtype, shape, start, stop = entry
    if isinstance(dtype, str):
        raise refusal(f"has dtype {dtype}, which is not one of {', '.join(BY_CODE)}")
    if len(shape) > MAX_RANK:
        raise refusal(f"has {len(shape)} axes; the limit is {MAX_RANK}")
    if dtype is FLOAT4_PAIR:
        if not shape or shape[-1] % 2:
            raise refusal(f"holds 4-bit floats, so its last axis must be even, but its shape is {list(shape)}")
        shape = (*shape[:-1], shape[-1] // 2)
    size = math.prod(shape) * dtype.itemsize
    if size >= MAX_BYTES or (size == 0 and is_too_large(shape, dtype)):
        raise refusal("has a shape too large for any file")
    if stop - start != size:
        raise refusal(f"is {dtype}{list(shape)}, which takes {size} bytes, but its offsets give {stop - start}")
    return Stored(source, data_start + start, shape, dtype)


def _refuse_overlaps_and_gaps(source: ByteSource, position: int, tensors: Mapping[str, Stored]) -> None:
    previous = "the header"
    for name in sorted(tensors, key=lambda name: 2 * tensors[name].offset + (tensors[name].nbytes > 0)):
        node = tensors[name]
        if node.offset != position:
            problem = "overlaps" if node.offset < position else "leaves a gap after"
            raise RefusedError(f"{source.label} is damaged: tensor {name} {problem} {previous}.")
        position, previous = position + node.nbytes, name
    if position != source.size:
        problem = "is truncated" if position > source.size else "has data after its last tensor"
        raise RefusedError(
            f"{source.label} {problem}: its header describes {position} bytes, and the file has {source.size}. "
            "Download or copy it again."
        )


def header_entry(name: str, node: Node, start: int, stop: int) -> str:
    if node.dtype is FLOAT4_PAIR and not node.shape:
        raise RefusedError(f"{name} is a pair of 4-bit floats without an axis, which safetensors cannot hold.")
    return f'{quoted(name)}:{{{_type_and_shape(node.dtype, node.shape)},"data_offsets":[{start},{stop}]}}'


@functools.lru_cache(maxsize=1024)
def _type_and_shape(dtype: DType, shape: Shape) -> str:
    stored = (*shape[:-1], 2 * shape[-1]) if dtype is FLOAT4_PAIR else shape
    return f'"dtype":"{dtype.code}","shape":[{",".join(map(str, stored))}]'
