"""Sorts what a job computes into kinds, so that each kind is sized once however often it occurs."""

import math
from collections.abc import Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass

from lazyckpt.graph.evaluate import chain, cost_of, structure
from lazyckpt.graph.node import JointPart, Node, Producer, Statistic
from lazyckpt.graph.regions import Region, volume, whole
from lazyckpt.graph.stored import Stored
from lazyckpt.graph.views import Reshape, reshape

_NEIGHBOURS = 4
"""The parts of a weight lie side by side, so their joint is among this many of the latest."""


def producer_of(node: Node) -> tuple[Producer, int | None]:
    """What to compute for a node's bytes. If that is a joint, also which of its outputs they are."""
    if isinstance(node, Reshape):
        node = node.source
    if isinstance(node, JointPart):
        return node.joint, node.index
    if isinstance(node, Stored) and node.strides is None:
        return reshape(node, (math.prod(node.shape),)), None
    return node, None


def remote_reads(statistic: Statistic) -> list[tuple[Stored, Region]]:
    """What a statistic's pass downloads. The task that needs the statistic reads the same again."""
    reads = []
    for node in statistic.inputs:
        reads += cost_of(node, whole(node.shape)).reads
    return [(stored, region) for stored, region in reads if stored.source.remote]


@dataclass
class Kind:
    """Producers that cost the same to compute, as the same weight in each layer of a model does."""

    example: Producer
    has_statistics: bool
    count: int = 0


class ProducerCensus:
    """The kinds of producer behind a set of nodes, those in the passes of statistics included."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self.remote = False
        """Whether anything is read over the network."""
        self.partial_bytes = 0
        """The most that the partial results of one producer's statistics hold."""
        self.largest_statistic = 0
        self.reread_bytes = 0
        """What the passes of statistics download and leave on disk, for the tasks to read again."""
        self.largest_reread = 0
        self._kinds: dict[Hashable, Kind] = {}

        counted: set[Statistic] = set()
        recent: list[Producer] = []
        for node in nodes:
            producer, _ = producer_of(node)
            if producer not in recent:
                recent = [producer, *recent[: _NEIGHBOURS - 1]]
                self._add(producer, counted)

    @property
    def kinds(self) -> Collection[Kind]:
        return self._kinds.values()

    @property
    def examples(self) -> list[Producer]:
        """One producer of each kind."""
        return [kind.example for kind in self.kinds]

    def links(self) -> Iterator[Producer]:
        """Every producer in the chains of the examples."""
        for example in self.examples:
            yield from chain(example)

    def _add(self, producer: Producer, counted: set[Statistic]) -> int:
        """Returns the bytes of partial results for those of its statistics not yet `counted`."""
        if 0 in producer.shape:
            return 0
        kind = self._kind_of(producer)
        kind.count += 1
        if not kind.has_statistics:
            return 0
        partial_bytes = 0
        for link in chain(producer):
            if isinstance(link, Statistic) and link not in counted:
                counted.add(link)
                partial_bytes += self._add_statistic(link, counted)
        self.partial_bytes = max(self.partial_bytes, partial_bytes)
        return partial_bytes

    def _kind_of(self, producer: Producer) -> Kind:
        key = structure(producer)
        kind = self._kinds.get(key)
        if kind is None:
            links = list(chain(producer))
            kind = Kind(producer, has_statistics=any(isinstance(link, Statistic) for link in links))
            self._kinds[key] = kind
            self.remote |= any(isinstance(link, Stored) and link.source.remote for link in links)
        return kind

    def _add_statistic(self, statistic: Statistic, counted: set[Statistic]) -> int:
        self.largest_statistic = max(self.largest_statistic, statistic.nbytes)
        partial_bytes = 0
        for node in statistic.partials:
            partial_bytes += self._add(node, counted) + node.nbytes
        if self.remote:
            self._count_rereads(statistic)
        return partial_bytes

    def _count_rereads(self, statistic: Statistic) -> None:
        reads = remote_reads(statistic)
        if not reads:
            return
        size = sum(volume(region) * stored.dtype.itemsize for stored, region in reads)
        first_read, _ = reads[0]
        if first_read.source.can_keep(size):
            self.reread_bytes += size
            self.largest_reread = max(self.largest_reread, size)
