"""Hands out chunks in order, with each statistic's pass just before the task that needs it."""

import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from lazyckpt.engine.budget import ALWAYS_REMEMBERED, Budget
from lazyckpt.engine.cache import Result, ResultCache
from lazyckpt.engine.census import remote_reads
from lazyckpt.engine.crew import Crew, StoppedError
from lazyckpt.graph.device import Findings, HostArray
from lazyckpt.graph.evaluate import chain
from lazyckpt.graph.node import Producer, Statistic
from lazyckpt.graph.regions import Region, ceil_div, tiles, whole, within
from lazyckpt.storage.sizes import MIB

_REMEMBERED_COUNT = 1024
_REMEMBERED_BYTES = 2 * MIB

Deliver: TypeAlias = Callable[[Region, Sequence[HostArray]], None]
"""Takes a chunk: one array for a node, or one for each output of a joint. Many threads call it."""


class Countdown:
    """Calls `then` once, when `count` things and all those added later are done."""

    def __init__(self, count: int, then: Callable[[], None]) -> None:
        self._count = count
        self._then = then
        self._lock = threading.Lock()

    def add(self, count: int) -> None:
        with self._lock:
            self._count += count

    def done(self) -> None:
        with self._lock:
            self._count -= 1
            was_last = not self._count
        if was_last:
            self._then()


@dataclass(frozen=True)
class Task:
    """A producer to compute, and where its chunks go."""

    producer: Producer
    deliver: Deliver
    findings: Findings = field(default_factory=Findings)
    countdown: Countdown | None = None
    """Gains one for each of the task's chunks, and loses it on delivery."""


class PendingValue:
    """A statistic's value, once its pass has finished."""

    def __init__(self) -> None:
        self.ready = threading.Event()
        self.value: HostArray

    def set(self, value: HostArray) -> None:
        self.value = value
        self.ready.set()


class Chunk(NamedTuple):
    """The unit of computing: one region of a task, which one thread pulls through the chain."""

    task: Task
    region: Region
    statistics: Mapping[Statistic, PendingValue]
    """Earlier chunks compute these. A thread must not wait for them while it holds such a chunk."""


def collect_into(out: HostArray) -> Deliver:
    """Delivers a node's chunks to their places in `out`."""

    def deliver(region: Region, arrays: Sequence[HostArray]) -> None:
        out[within(region, whole(out.shape))] = arrays[0]

    return deliver


class Schedule:
    """Shared by all workers: each calls `take`, computes the chunk, and calls `complete`."""

    def __init__(
        self, tasks: Iterable[Task], budget: Budget, crew: Crew, earlier_runs: ResultCache | None = None
    ) -> None:
        self._chunker = budget.chunker
        self._crew = crew
        self._earlier_runs = earlier_runs
        self._chunks = (chunk for task in tasks for chunk in self._chunks_of(task))
        self._taking = threading.Lock()
        self._remembered: OrderedDict[Statistic, PendingValue] = OrderedDict()
        self._remembered_bytes = 0

    def take(self) -> Chunk | None:
        """The next chunk, or None when all are taken or the run has failed. It may have to wait."""
        with self._taking:
            if self._crew.error:
                return None
            return next(self._chunks, None)

    def statistics_for(self, chunk: Chunk) -> dict[Statistic, HostArray]:
        """Waits until the statistics that a chunk needs are known."""
        values = {}
        for statistic, pending in chunk.statistics.items():
            self._crew.wait_for(pending.ready)
            values[statistic] = pending.value
        return values

    def complete(self, chunk: Chunk, arrays: Sequence[HostArray]) -> None:
        if self._crew.error:
            raise StoppedError
        chunk.task.deliver(chunk.region, arrays)
        if chunk.task.countdown:
            chunk.task.countdown.done()

    def _chunks_of(self, task: Task) -> Iterator[Chunk]:
        producer = task.producer
        if 0 in producer.shape:
            return
        statistics = {}
        for link in chain(producer):
            if isinstance(link, Statistic):
                statistics[link] = yield from self._provide(link, task.findings)
        tile = self._chunker.tiling(producer).tile
        if task.countdown:
            task.countdown.add(math.prod(map(ceil_div, producer.shape, tile)))
        for region in tiles(producer.shape, tile):
            yield Chunk(task, region, statistics)

    def _provide(self, statistic: Statistic, findings: Findings) -> Generator[Chunk, None, PendingValue]:
        """Yields the chunks of a statistic's pass, unless its value is known or on its way."""
        if statistic in self._remembered:
            return self._remembered[statistic]
        pending = PendingValue()
        if self._earlier_runs and (result := self._earlier_runs.get(statistic)):
            findings.warnings.update(result.warnings)
            pending.set(result.arrays[0])
        else:
            yield from self._pass_of(statistic, findings, pending)
        self._remember(statistic, pending)
        return pending

    def _pass_of(self, statistic: Statistic, findings: Findings, pending: PendingValue) -> Iterator[Chunk]:
        for stored, region in remote_reads(statistic):
            stored.keep(region)
        partials = [np.empty(node.shape, node.dtype.carrier) for node in statistic.partials]

        def reduce() -> None:
            value = _reduce(statistic, partials)
            if self._earlier_runs:
                self._earlier_runs.put(statistic, Result({0: value}, frozenset(findings.warnings)))
            pending.set(value)

        countdown = Countdown(1, reduce)
        for node, array in zip(statistic.partials, partials, strict=True):
            yield from self._chunks_of(Task(node, collect_into(array), findings, countdown))
        countdown.done()

    def _remember(self, statistic: Statistic, pending: PendingValue) -> None:
        """Tasks that share a statistic are neighbours, so only the latest are worth keeping."""
        self._remembered[statistic] = pending
        self._remembered_bytes += statistic.nbytes
        while len(self._remembered) > ALWAYS_REMEMBERED:
            if len(self._remembered) <= _REMEMBERED_COUNT and self._remembered_bytes <= _REMEMBERED_BYTES:
                break
            oldest, _ = self._remembered.popitem(last=False)
            self._remembered_bytes -= oldest.nbytes


def _reduce(statistic: Statistic, partials: Sequence[HostArray]) -> HostArray:
    value = np.asarray(statistic.reduce(partials)).reshape(statistic.shape)
    if value.dtype != statistic.dtype.carrier:
        raise TypeError(f"{type(statistic).__name__} promised {statistic.dtype} and gave {value.dtype}")
    return value
