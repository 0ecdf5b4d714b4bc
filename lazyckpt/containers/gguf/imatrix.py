"""Writes llama.cpp's importance matrix as a GGUF, and reads one in that or the older flat form."""

import math
import struct
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lazyckpt.containers.gguf.header import MAGIC, MAX_TENSORS, GgufTensor, Strings, plain, read_header
from lazyckpt.containers.gguf.source import GgufSource
from lazyckpt.errors import RefusedError
from lazyckpt.formats.codecs.ggml_types import F32
from lazyckpt.formats.conventions.gguf import language_model
from lazyckpt.formats.importance import Imatrix, InputStatistics, measured_matrices
from lazyckpt.graph.dtypes import FLOAT32
from lazyckpt.graph.node import Node
from lazyckpt.graph.scaling import Scaled
from lazyckpt.graph.stored import Stored, constant
from lazyckpt.graph.views import reshape
from lazyckpt.model import Model
from lazyckpt.storage.source import ByteSource

_SUMS = ".in_sum2"
_COUNTS = ".counts"
_INTEGER = struct.Struct("<i")
_LONGEST_NAME = 4096


def as_imatrix(calibration: Model, statistics: InputStatistics, model: Model, lengths: Sequence[int]) -> Model:
    """Converts the `calibration` of a dense `model` to an imatrix. `lengths` are those of its token sequences."""
    found = language_model(model.root)
    # For each GGUF tensor, the importance and the count of tokens of each of its matrices.
    entries: dict[str, list[tuple[Node, Node]]] = defaultdict(list)
    for name, weight in found.weights.items():
        place = found.blueprint.places[name]
        if not place.is_matrix or name == found.blueprint.embedding:
            continue
        for matrix in filter(statistics.positions.__contains__, measured_matrices(model.root, weight.name)):
            vectors = place.arrangement.columns(statistics.importance(matrix))
            for tensor, shape, vector in zip(
                place.tensors, place.arrangement.shapes(place.shape), vectors, strict=True
            ):
                # Where the columns are no inputs of the weight, all count alike.
                vector = vector or constant(np.ones(shape[-1], np.float32), FLOAT32)
                heads = math.prod(shape[:-2]) if len(place.shape) == 2 else 1
                entries[tensor] += [(vector, statistics.tokens(matrix))] * heads

    one = constant(np.ones(1, np.float32), FLOAT32)
    tensors = {}
    for name, matrices in sorted(entries.items()):
        # An expert that saw no token has its layer's statistics, which llama.cpp would drop at a count of zero.
        sums: list[Node] = [Scaled(vector, count, least=1) for vector, count in matrices]
        counts: list[Node] = [Scaled(one, count, least=1) for _, count in matrices]
        tensors[name + _SUMS] = GgufTensor((len(matrices), sums[0].shape[0]), F32, sums)
        tensors[name + _COUNTS] = GgufTensor((len(matrices), 1), F32, counts)
    keys = {
        "general.type": "imatrix",
        "imatrix.datasets": Strings.of([statistics.data_digest]),
        "imatrix.chunk_count": np.uint32(len(lengths)),
        "imatrix.chunk_size": np.uint32(max(lengths)),
    }
    source = GgufSource(keys, tensors, calibration.root, {}, "This GGUF holds no model.")
    return replace(calibration, container=source)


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
