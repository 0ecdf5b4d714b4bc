"""Hands out a job's chunks in order, putting each statistic's pass just before the task that needs it."""

import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from lazyckpt.engine.chunking import Chunker, downloads
from lazyckpt.graph.device import Findings, HostArray
from lazyckpt.graph.evaluate import chain
from lazyckpt.graph.node import Node, Producer, Statistic
from lazyckpt.graph.regions import Region, ceil_div, tiles, whole, within
from lazyckpt.storage.sizes import MIB

ALWAYS_REMEMBERED = 4
"""How many of the latest statistics are kept whatever their size."""
_REMEMBERED_COUNT, _REMEMBERED_BYTES = 1024, 2 * MIB


class StoppedError(Exception):
    """Unwinds a worker after another one failed."""


class Countdown:
    """Calls `then` once, when `count` things and all those added later are done."""

    def __init__(self, count: int, then: Callable[[], None]) -> None:
        self._count, self._then, self._lock = count, then, threading.Lock()

    def add(self, count: int) -> None:
        with self._lock:
            self._count += count

    def done(self) -> None:
        with self._lock:
            self._count -= 1
            last = not self._count
        if last:
            self._then()


@dataclass(frozen=True)
class Task:
    producer: Producer
    deliver: Callable[[Region, Sequence[HostArray]], None]
    """Takes a chunk: one array for a node, or one for each output of a joint. Called from many threads."""
    findings: Findings = field(default_factory=Findings)
    countdown: Countdown | None = None
    """Gains one for each of the task's chunks, and loses it on delivery."""


class Pending:
    """A statistic's value, once its pass has finished."""

    def __init__(self) -> None:
        self.ready = threading.Event()
        self.value: HostArray


class Chunk(NamedTuple):
    task: Task
    region: Region
    statistics: Mapping[Statistic, Pending]
    """Computed by earlier chunks. Whoever holds such a chunk must complete it before waiting for these."""


def collect_into(out: HostArray) -> Callable[[Region, Sequence[HostArray]], None]:
    def deliver(region: Region, arrays: Sequence[HostArray]) -> None:
        out[within(region, whole(out.shape))] = arrays[0]

    return deliver


class Schedule:
    """Shared by all workers: each calls `take`, computes the chunk, and calls `complete`."""

    def __init__(self, tasks: Iterable[Task], chunker: Chunker) -> None:
        self.error: BaseException | None = None
        self._chunker = chunker
        self._chunks = (chunk for task in tasks for chunk in self._chunks_of(task))
        self._taking = threading.Lock()
        self._remembered: OrderedDict[Statistic, Pending] = OrderedDict()
        self._remembered_bytes = 0

    def take(self) -> Chunk | None:
        """The next chunk; None when all are taken, or the job has failed. May wait for the destination."""
        with self._taking:
            return None if self.error else next(self._chunks, None)

    def complete(self, chunk: Chunk, arrays: Sequence[HostArray]) -> None:
        if self.error:
            raise StoppedError
        chunk.task.deliver(chunk.region, arrays)
        if chunk.task.countdown:
            chunk.task.countdown.done()

    def value(self, pending: Pending) -> HostArray:
        while not pending.ready.wait(0.05):
            if self.error:
                raise StoppedError
        return pending.value

    def fail(self, error: BaseException) -> None:
        self.error = self.error or error

    def _chunks_of(self, task: Task) -> Iterator[Chunk]:
        producer = task.producer
        if not math.prod(producer.shape):
            return
        statistics = {}
        for link in chain(producer):
            if isinstance(link, Statistic):
                statistics[link] = self._remembered.get(link) or (yield from self._gather(link, task.findings))
        tile = self._chunker.tiling(producer).tile
        if task.countdown:
            task.countdown.add(math.prod(map(ceil_div, producer.shape, tile)))
        for region in tiles(producer.shape, tile):
            yield Chunk(task, region, statistics)

    def _gather(self, statistic: Statistic, findings: Findings) -> Generator[Chunk, None, Pending]:
        pending = Pending()
        for stored, region in downloads(statistic):
            stored.keep(region)
        nodes = [node for node in statistic.inputs if isinstance(node, Node)]
        values = [np.empty(node.shape, node.dtype.carrier) for node in nodes]
        countdown = Countdown(1, partial(_reduce, statistic, values, pending))
        for node, value in zip(nodes, values, strict=True):
            yield from self._chunks_of(Task(node, collect_into(value), findings, countdown))
        countdown.done()

        # Tasks that share a statistic are neighbours, so only the latest are worth keeping.
        self._remembered[statistic] = pending
        self._remembered_bytes += statistic.nbytes
        while len(self._remembered) > ALWAYS_REMEMBERED and (
            len(self._remembered) > _REMEMBERED_COUNT or self._remembered_bytes > _REMEMBERED_BYTES
        ):
            self._remembered_bytes -= self._remembered.popitem(last=False)[0].nbytes
        return pending


def _reduce(statistic: Statistic, values: list[HostArray], pending: Pending) -> None:
    pending.value = np.asarray(statistic.reduce(values)).reshape(statistic.shape)
    if pending.value.dtype != statistic.dtype.carrier:
        raise TypeError(f"{type(statistic).__name__} promised {statistic.dtype} and gave {pending.value.dtype}")
    pending.ready.set()
