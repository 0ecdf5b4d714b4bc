"""Reads llama.cpp's importance matrix, as a GGUF or in the older flat form."""

import struct

import numpy as np

from lazyckpt.containers.gguf.header import MAGIC, MAX_TENSORS, plain, read_header
from lazyckpt.errors import RefusedError
from lazyckpt.formats.codecs.ggml_types import F32
from lazyckpt.formats.importance import Imatrix
from lazyckpt.graph.dtypes import FLOAT32
from lazyckpt.graph.node import Node
from lazyckpt.graph.stored import Stored, constant
from lazyckpt.graph.views import reshape
from lazyckpt.storage.source import ByteSource

_SUMS = ".in_sum2"
_COUNTS = ".counts"
_INTEGER = struct.Struct("<i")
_LONGEST_NAME = 4096


def read_imatrix(source: ByteSource) -> Imatrix:
    is_gguf = source.read(0, min(source.size, len(MAGIC))) == MAGIC
    return Imatrix(source, _gguf_entries(source) if is_gguf else _flat_entries(source))


def _gguf_entries(source: ByteSource) -> dict[str, tuple[Node, Node]]:
    header = read_header(source)
    if plain(header.keys.get("general.type")) != "imatrix":
        raise RefusedError(f"{source.label} is a GGUF, but not an imatrix. llama-imatrix makes one.")
    entries = {}
    for name in {name.rpartition(".")[0] for name in header.tensors}:
        pair = [header.tensors.get(name + ending) for ending in (_SUMS, _COUNTS)]
        nodes = [tensor.pieces[0] for tensor in pair if tensor and tensor.kind is F32]
        if len(nodes) != len(pair):
            raise RefusedError(f"{source.label} is damaged: {name} needs float32 {_SUMS} and {_COUNTS}.")
        sums, counts = (reshape(node, (node.nbytes // FLOAT32.itemsize,)) for node in nodes)
        entries[name] = sums, counts
    return entries


def _flat_entries(source: ByteSource) -> dict[str, tuple[Node, Node]]:
    """Parses llama.cpp's older binary imatrix: a count, then each tensor's name, call count and float32 vector."""
    position = 0

    def take(length: int) -> bytes:
        nonlocal position
        position += length
        return source.read(position - length, length)

    def count(most: int) -> int:
        (number,) = _INTEGER.unpack(take(_INTEGER.size))
        if not 0 <= number <= most:
            raise RefusedError(f"{source.label} is not an imatrix of llama.cpp's, or it is damaged.")
        return int(number)

    entries: dict[str, tuple[Node, Node]] = {}
    for _ in range(count(MAX_TENSORS)):
        name = take(count(_LONGEST_NAME)).decode(errors="replace")
        calls = max(count(2**31), 1)
        length = count((source.size - position - _INTEGER.size) // FLOAT32.itemsize)
        entries[name] = Stored(source, position, (length,), FLOAT32), constant(np.array([calls], np.float32), FLOAT32)
        position += length * FLOAT32.itemsize
    return entries
