"""Cuts a producer into chunks that fit a memory limit, by asking the graph what a chunk would cost."""

import math
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from lazyckpt.graph.evaluate import chain, cost_of, structure
from lazyckpt.graph.node import Producer
from lazyckpt.graph.regions import Region, Shape, ceil_div
from lazyckpt.graph.stored import Stored

_SMALLEST_CHUNK = 1 << 14  # Elements.
_CHEAP_CHUNK = 1 << 20  # Bytes.
_SAMPLES = 5
_MOST_TARGETS = 4
_TOLERATED_WORK = 1.3  # Times that of the most efficient chunk.


class Tiling(NamedTuple):
    tile: Shape
    memory: int
    """The most that one chunk holds."""
    transfer: int
    """The bytes that one chunk reads from its sources."""
    download: int
    """The bytes that all chunks together fetch over the network."""


class Chunker:
    """Aims for chunks of `target` bytes for each step, and goes up to `limit` only where larger chunks save work."""

    def __init__(self, target: int, limit: int) -> None:
        self.target, self.limit = min(target, limit), limit
        self._tilings: dict[Hashable, Tiling] = {}

    def tiling(self, producer: Producer) -> Tiling:
        if isinstance(producer, Stored) and len(producer.shape) == 1 and producer.strides is None:
            itemsize = producer.dtype.itemsize  # A plain copy, of which no two need have the same length.
            length = min(producer.shape[0], 1 << max(self.target // itemsize, _SMALLEST_CHUNK).bit_length() - 1)
            return Tiling((length,), length * itemsize, length * itemsize, producer.nbytes * producer.source.remote)
        kind = structure(producer)
        if kind not in self._tilings:
            self._tilings[kind] = self._search(producer)
        return self._tilings[kind]

    def _search(self, producer: Producer) -> Tiling:
        """Weighs every size that fits: a transposed read repays a larger chunk only after several doublings."""
        elements, smallest = _smallest(producer)
        fitting = [smallest]
        while fitting[-1].tile != producer.shape:
            elements *= 2
            if _tile(producer, elements) != fitting[-1].tile:
                if (larger := _measure(producer, elements)).memory > self.limit:
                    break
                fitting.append(larger)
        good_enough = min(map(_work_per_element, fitting)) * _TOLERATED_WORK
        # Each step costs a chunk some time in Python, which only a larger chunk repays.
        steps = min(max(1, sum(bool(link.kernels) for link in chain(producer))), _MOST_TARGETS)
        modest = max(1, sum(tiling.memory <= self.target * steps for tiling in fitting)) - 1
        return next(
            (tiling for tiling in fitting[modest:] if _work_per_element(tiling) <= good_enough), fitting[modest]
        )


def _work_per_element(tiling: Tiling) -> float:
    return (tiling.memory + tiling.transfer) / math.prod(tiling.tile)


def _smallest(producer: Producer) -> tuple[int, Tiling]:
    """The fewest elements worth a chunk. For a reduction, a few of them can already cost megabytes of input."""
    elements = _SMALLEST_CHUNK
    tiling = _measure(producer, elements)
    enough = max(_CHEAP_CHUNK, _measure(producer, 1).memory * 5 // 4) if tiling.memory > _CHEAP_CHUNK else _CHEAP_CHUNK
    while tiling.memory > enough:
        elements //= 2
        tiling = _measure(producer, elements)
    return elements, tiling


def _tile(producer: Producer, elements: int) -> Shape:
    """Whole trailing axes, then a power of two of grains, so that chunks meet the blocks of earlier steps."""
    shape = producer.shape
    tile = [min(step, extent) for step, extent in zip(producer.grain, shape, strict=True)]
    for axis in reversed(range(len(shape))):
        grains = max(1, elements // math.prod(tile))
        if tile[axis] * grains < shape[axis]:
            tile[axis] <<= grains.bit_length() - 1
            break
        tile[axis] = shape[axis]
    return tuple(tile)


def _measure(producer: Producer, elements: int) -> Tiling:
    tile = _tile(producer, elements)
    counts = [ceil_div(extent, size) for extent, size in zip(producer.shape, tile, strict=True)]
    total = math.prod(counts)
    numbers = {min(1, total - 1), *((total - 1) * step // (_SAMPLES - 1) for step in range(_SAMPLES))}
    memory = transfer = download = sampled = 0
    for number in numbers:
        region = _nth_tile(producer.shape, tile, counts, number)
        cost = cost_of(producer, region)
        sizes = [(node.transfer_size(needed), node.source.remote) for node, needed in cost.reads]
        memory, transfer = max(memory, cost.memory), max(transfer, sum(size for size, _ in sizes))
        download += sum(size for size, remote in sizes if remote)
        sampled += math.prod(stop - start for start, stop in region)
    return Tiling(tile, memory, transfer, download * math.prod(producer.shape) // sampled)


def _nth_tile(shape: Shape, tile: Shape, counts: list[int], number: int) -> Region:
    region = []
    for extent, size, count in zip(reversed(shape), reversed(tile), reversed(counts), strict=True):
        number, position = divmod(number, count)
        region.append((position * size, min((position + 1) * size, extent)))
    return tuple(reversed(region))


def least_chunk_bytes(producers: Iterable[Producer]) -> int:
    """The memory that a chunk must be allowed, for each of `producers` to be computed at all."""
    return max((_smallest(producer)[1].memory for producer in producers), default=0)


def smallest_region(producer: Producer) -> Region:
    return tuple((0, size) for size in _tile(producer, 1))
