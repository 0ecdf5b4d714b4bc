"""Cuts a producer into chunks that fit a memory limit, by asking the graph what a chunk would cost."""

import math
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from lazyckpt.graph.evaluate import chain, cost_of, structure
from lazyckpt.graph.node import Node, Part, Producer, Statistic
from lazyckpt.graph.regions import Region, Shape, ceil_div, volume, whole
from lazyckpt.graph.stored import Stored
from lazyckpt.graph.views import Reshape, reshape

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


def origin(node: Node) -> tuple[Producer, int | None]:
    """What to compute for a node's bytes, and which of its outputs they are."""
    if isinstance(node, Reshape):
        node = node.source
    if isinstance(node, Part):
        return node.joint, node.index
    if isinstance(node, Stored) and node.strides is None:
        return reshape(node, (math.prod(node.shape),)), None
    return node, None


def downloads(statistic: Statistic) -> list[tuple[Stored, Region]]:
    """What a statistic's pass fetches over the network. The task that needs the statistic reads it again."""
    reads = (read for node in statistic.inputs for read in cost_of(node, whole(node.shape)).reads)
    return [(node, region) for node, region in reads if node.source.remote]


@dataclass
class Survey:
    """One producer of each kind in a job, with the passes that come before them."""

    kinds: dict[Hashable, Producer] = field(default_factory=dict)
    counts: dict[Hashable, int] = field(default_factory=dict)
    statistic_bytes: int = 0
    """The most that one producer's statistics hold while they are gathered."""
    largest_statistic: int = 0
    kept_bytes: int = 0
    """What first passes download and leave on disk for the second."""
    largest_kept: int = 0
    remote: bool = False

    def __post_init__(self) -> None:
        self._two_pass: set[Hashable] = set()
        self._statistics: set[Statistic] = set()

    def add_nodes(self, nodes: Iterable[Node]) -> "Survey":
        recent: list[Producer] = []
        for node in nodes:
            producer, _ = origin(node)
            if producer not in recent:  # The parts of a weight lie side by side, and count once.
                recent = [producer, *recent[:3]]
                self.add(producer)
        return self

    def add(self, producer: Producer) -> int:
        """Returns the bytes that the producer's statistics hold, unless they were counted before."""
        if not math.prod(producer.shape):
            return 0
        kind = structure(producer)
        self.counts[kind] = count = self.counts.get(kind, 0) + 1
        if count == 1:
            self.kinds[kind] = producer
            self.remote |= any(isinstance(link, Stored) and link.source.remote for link in chain(producer))
            if any(isinstance(link, Statistic) for link in chain(producer)):
                self._two_pass.add(kind)
        held = 0
        if self._two_pass and kind in self._two_pass:
            for link in chain(producer):
                if isinstance(link, Statistic) and link not in self._statistics:
                    self._statistics.add(link)
                    self.largest_statistic = max(self.largest_statistic, link.nbytes)
                    for node in link.inputs:
                        held += self.add(node) + (node.nbytes if isinstance(node, Node) else 0)
                    if self.remote:
                        self._count_kept(link)
        self.statistic_bytes = max(self.statistic_bytes, held)
        return held

    def _count_kept(self, statistic: Statistic) -> None:
        reads = downloads(statistic)
        size = sum(volume(region) * node.dtype.itemsize for node, region in reads)
        if reads and reads[0][0].source.can_keep(size):
            self.kept_bytes, self.largest_kept = self.kept_bytes + size, max(self.largest_kept, size)

    def links(self) -> Iterator[Producer]:
        return (link for producer in self.kinds.values() for link in chain(producer))

    def least_chunk(self) -> int:
        return max((_smallest(producer)[1].memory for producer in self.kinds.values()), default=0)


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


def smallest_region(producer: Producer) -> Region:
    return tuple((0, size) for size in _tile(producer, 1))
