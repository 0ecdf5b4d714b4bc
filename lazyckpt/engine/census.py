"""Groups a job's producers by their structure, so that each kind is sized once however often it occurs."""

import math
from collections import deque
from collections.abc import Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass

from lazyckpt.graph.evaluate import chain, cost_of, stages_behind, structure
from lazyckpt.graph.node import JointPart, Node, Precomputed, Producer, Statistic
from lazyckpt.graph.regions import Region, volume, whole
from lazyckpt.graph.scratch_array import StoredStage
from lazyckpt.graph.stages import LargeStatistic, Stage
from lazyckpt.graph.stored import Stored
from lazyckpt.graph.views import Reshape, reshape
from lazyckpt.storage.source import ByteSource

_NEIGHBOURS = 4
"""How many recent producers are remembered, so that the adjacent parts of a weight are counted once."""


def producer_of(node: Node) -> tuple[Producer, int | None]:
    """The graph operation that computes a node, and which of its outputs the node is (None if it has one)."""
    if isinstance(node, Reshape):
        node = node.source
    if isinstance(node, JointPart):
        return node.joint, node.index
    if isinstance(node, Stored) and node.strides is None:
        return reshape(node, (math.prod(node.shape),)), None
    return node, None


def remote_reads(statistic: Precomputed) -> list[tuple[Stored, Region]]:
    """Lists the regions of remote tensors that are downloaded to compute a statistic, such as a global scale."""
    reads = []
    for node in statistic.inputs:
        reads += cost_of(node, whole(node.shape)).reads
    return [(stored, region) for stored, region in reads if stored.source.remote]


@dataclass(slots=True)
class ProducerKind:
    """A group of graph operations with equal structure and cost, held as one example and a count."""

    example: Producer
    count: int = 0


class ProducerCensus:
    """A survey of a job's computation graph for planning: its operations grouped by structure, and their memory.

    A job may have millions of operations. They are visited once here, and later planning uses one example per group.
    """

    def __init__(self, nodes: Iterable[Node]) -> None:
        self.remote = False
        """Whether anything is read over the network."""
        self.pending_sources: dict[ByteSource, None] = {}
        """The sources that are read and are yet to be computed, such as a calibration, in order."""
        self.partial_bytes = 0
        """The most bytes that the partial results of one producer's statistics hold."""
        self.largest_statistic = 0
        self.reread_bytes = 0
        """The bytes that statistics download and cache on disk, for later tasks to read again."""
        self.largest_reread = 0
        self.stages: list[Stage] = []
        self.stage_bytes = 0
        """The most that the stages behind one producer take, in memory or on disk."""
        self.stage_working_bytes = 0
        """The most memory that reducing one producer's large statistics takes."""
        self._kinds: dict[Hashable, ProducerKind] = {}

        counted: set[Precomputed] = set()
        recent: deque[Producer] = deque(maxlen=_NEIGHBOURS)
        for node in nodes:
            # Most nodes of a quantized model are parts, so they get the shortest way.
            producer = node.joint if type(node) is JointPart else producer_of(node)[0]
            if producer in recent:
                continue
            recent.appendleft(producer)
            self._add(producer, counted)
            if self.stages:
                self._measure_stages(producer)

    @property
    def kinds(self) -> Collection[ProducerKind]:
        return self._kinds.values()

    @property
    def examples(self) -> list[Producer]:
        """One representative graph operation from each group of structurally equal ones."""
        return [kind.example for kind in self.kinds]

    def links(self) -> Iterator[Producer]:
        """Yields one example of each distinct graph operation, and the upstream operations that are fused into it."""
        for example in self.examples:
            yield from chain(example)

    def _add(self, producer: Producer, counted: set[Precomputed]) -> int:
        """Counts a graph operation, and any statistics (such as a global scale) it needs that are not yet `counted`.

        Returns the bytes of memory that computing those statistics holds.
        """
        if 0 in producer.shape:
            return 0
        precomputed: list[Precomputed] = []
        key = structure(producer, precomputed, {})
        kind = self._kinds.get(key) or self._add_kind(key, producer)
        kind.count += 1

        partial_bytes = 0
        for node in precomputed:
            if node not in counted:
                counted.add(node)
                partial_bytes += self._add_pass(node, counted)
        if partial_bytes > self.partial_bytes:
            self.partial_bytes = partial_bytes
        return partial_bytes

    def _add_kind(self, key: Hashable, example: Producer) -> ProducerKind:
        self._kinds[key] = ProducerKind(example)
        for source in (link.source for link in chain(example) if isinstance(link, Stored)):
            self.remote |= source.remote
            if not source.is_available:
                self.pending_sources[source] = None
        return self._kinds[key]

    def _add_pass(self, node: Precomputed, counted: set[Precomputed]) -> int:
        if isinstance(node, Stage):
            self.stages.append(node)
            return sum(self._add(partial, counted) for partial in node.partials)
        assert isinstance(node, Statistic)
        partial_bytes = node.partial_bytes
        for partial in node.partials:
            partial_bytes += self._add(partial, counted)
        self.largest_statistic = max(self.largest_statistic, node.nbytes)
        if self.remote:
            self._count_rereads(node)
        return partial_bytes

    def _count_rereads(self, statistic: Precomputed) -> None:
        reads = remote_reads(statistic)
        if not reads:
            return
        size = sum(volume(region) * stored.dtype.itemsize for stored, region in reads)
        first_read, _ = reads[0]
        if first_read.source.can_keep(size):
            self.reread_bytes += size
            self.largest_reread = max(self.largest_reread, size)

    def _measure_stages(self, producer: Producer) -> None:
        stages = stages_behind(producer)
        self.stage_bytes = max(self.stage_bytes, sum(stage.held_bytes for stage in stages))
        working_bytes = 0
        for stage in stages:
            if isinstance(stage, LargeStatistic):
                working_bytes += stage.working_bytes + StoredStage.gather_bytes
        self.stage_working_bytes = max(self.stage_working_bytes, working_bytes)
