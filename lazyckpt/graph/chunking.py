"""Cuts a producer into chunks that fit in memory, by asking the graph what a chunk would cost."""

import math
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from lazyckpt.graph.evaluate import chain, cost_of, structure
from lazyckpt.graph.node import Producer
from lazyckpt.graph.regions import Region, Shape, ceil_div, volume, whole
from lazyckpt.graph.stored import Stored

_SMALLEST_CHUNK = 1 << 14  # Elements.
_CHEAP_CHUNK = 1 << 20  # Bytes.
_SAMPLES = 5
_MOST_TARGETS = 4
_TOLERATED_WORK = 1.3  # Times that of the most efficient chunk.


class Tiling(NamedTuple):
    """A chunk shape for computing a lazy tensor, with its cost in memory, reads and downloads."""

    tile: Shape
    memory: int
    """The most bytes that one chunk holds."""
    transfer: int
    """The bytes that one chunk reads from its sources."""
    download: int
    """The bytes that all chunks together fetch over the network."""

    @property
    def work_per_element(self) -> float:
        return (self.memory + self.transfer) / math.prod(self.tile)


class Chunker:
    """Chooses the shape of the chunks that a tensor is computed in, aiming at `target` bytes and at most `limit`.

    `growth` multiplies the target, except for slow chains: their threads hardly touch Python, and large chunks would
    leave some of them idle.
    """

    def __init__(self, target: int, limit: int, growth: int = 1) -> None:
        self.target = min(target * growth, limit)
        self._slow_target = min(target, limit)
        self.limit = limit
        self._tilings: dict[Hashable, Tiling] = {}

    def tiling(self, producer: Producer) -> Tiling:
        if isinstance(producer, Stored) and len(producer.shape) == 1 and producer.strides is None:
            return self._tiling_of_copy(producer)
        kind = structure(producer, [], {})
        if kind not in self._tilings:
            self._tilings[kind] = self._search(producer)
        return self._tilings[kind]

    def largest_chunk_bytes(self, producers: Iterable[Producer]) -> int:
        return max((self.tiling(producer).memory for producer in producers), default=0)

    def _tiling_of_copy(self, stored: Stored) -> Tiling:
        """Chooses the chunk size for copying a flat tensor unchanged: a power of two within the memory target."""
        elements = max(self.target // stored.dtype.itemsize, _SMALLEST_CHUNK)
        length = min(stored.shape[0], _power_of_two_up_to(elements))
        size = length * stored.dtype.itemsize
        download = stored.nbytes if stored.source.remote else 0
        return Tiling((length,), size, size, download)

    def _search(self, producer: Producer) -> Tiling:
        """Picks a tensor's chunk shape: the largest within the memory target, or a larger one if that saves work."""
        fitting = self._fitting_tilings(producer)
        # Each kernel costs a chunk some time in Python, which only a larger chunk repays.
        links = list(chain(producer))
        kernel_count = sum(bool(link.kernels) for link in links)
        target = self._slow_target if any(link.is_slow for link in links) else self.target
        target *= min(max(1, kernel_count), _MOST_TARGETS)
        within_target = sum(tiling.memory <= target for tiling in fitting)
        candidates = fitting[max(0, within_target - 1) :]

        good_enough = min(tiling.work_per_element for tiling in fitting) * _TOLERATED_WORK
        for tiling in candidates:
            if tiling.work_per_element <= good_enough:
                return tiling
        return candidates[0]

    def _fitting_tilings(self, producer: Producer) -> list[Tiling]:
        """Lists the candidate chunk shapes, doubling from the smallest until the memory limit is reached."""
        elements, smallest = _smallest(producer)
        fitting = [smallest]
        while fitting[-1].tile != producer.shape:
            elements *= 2
            if tile_of(producer, elements) == fitting[-1].tile:
                continue
            larger = _measure(producer, elements)
            if larger.memory > self.limit:
                break
            fitting.append(larger)
        return fitting


def least_chunk_bytes(producers: Iterable[Producer]) -> int:
    """The least memory, in bytes, that is enough to compute any of these lazy tensors one small chunk at a time."""
    least = 0
    for producer in producers:
        _, tiling = _smallest(producer)
        least = max(least, tiling.memory)
    return least


def smallest_region(producer: Producer) -> Region:
    """The smallest block that a lazy tensor can be computed in, placed at the tensor's origin."""
    return whole(tile_of(producer, 1))


def _smallest(producer: Producer) -> tuple[int, Tiling]:
    """Finds the smallest worthwhile chunk of a lazy tensor. Returns its element count, and its shape and cost."""
    elements = _SMALLEST_CHUNK
    tiling = _measure(producer, elements)
    if tiling.memory <= _CHEAP_CHUNK:
        return elements, tiling
    # For a reduction, a few elements can already cost megabytes of input.
    enough = max(_CHEAP_CHUNK, _measure(producer, 1).memory * 5 // 4)
    while tiling.memory > enough:
        elements //= 2
        tiling = _measure(producer, elements)
    return elements, tiling


def tile_of(producer: Producer, elements: int) -> Shape:
    """Chooses a chunk shape of about `elements` elements for a lazy tensor, such as 256 whole rows of a matrix.

    The axis that is cut gets a power-of-two number of the tensor's blocks, such as its quantization groups, so that
    chunks line up with the blocks of its inputs too.
    """
    shape = producer.shape
    tile = [min(step, extent) for step, extent in zip(producer.grain, shape, strict=True)]
    for axis in reversed(range(len(shape))):
        grains = max(1, elements // math.prod(tile))
        if tile[axis] * grains < shape[axis]:
            tile[axis] *= _power_of_two_up_to(grains)
            break
        tile[axis] = shape[axis]
    return tuple(tile)


def _power_of_two_up_to(number: int) -> int:
    return 1 << (number.bit_length() - 1)


def _measure(producer: Producer, elements: int) -> Tiling:
    tile = tile_of(producer, elements)
    memory = transfer = download = sampled_elements = 0
    for region in _sample_regions(producer.shape, tile):
        cost = cost_of(producer, region)
        chunk_transfer = 0
        for stored, needed in cost.reads:
            size = stored.transfer_size(needed)
            chunk_transfer += size
            if stored.source.remote:
                download += size
        memory = max(memory, cost.memory)
        transfer = max(transfer, chunk_transfer)
        sampled_elements += volume(region)
    return Tiling(tile, memory, transfer, download * math.prod(producer.shape) // sampled_elements)


def _sample_regions(shape: Shape, tile: Shape) -> list[Region]:
    """Picks a few chunks whose cost is measured: evenly spaced ones, and the second, which may straddle a block."""
    counts = list(map(ceil_div, shape, tile))
    last = math.prod(counts) - 1
    numbers = {last * step // (_SAMPLES - 1) for step in range(_SAMPLES)} | {min(1, last)}
    return [_nth_tile(shape, tile, counts, number) for number in numbers]


def _nth_tile(shape: Shape, tile: Shape, counts: list[int], number: int) -> Region:
    region = []
    for extent, size, count in zip(reversed(shape), reversed(tile), reversed(counts), strict=True):
        number, position = divmod(number, count)
        region.append((position * size, min((position + 1) * size, extent)))
    return tuple(reversed(region))
