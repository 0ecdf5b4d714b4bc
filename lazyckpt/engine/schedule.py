"""Hands out chunks in order, with the pass of a statistic or stage just before its first reader."""

import math
import threading
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from lazyckpt.engine.budget import ALWAYS_REMEMBERED, Budget
from lazyckpt.engine.cache import Result, ResultCache
from lazyckpt.engine.census import remote_reads
from lazyckpt.engine.thread_pool import StoppedError, ThreadPool
from lazyckpt.graph.cpu import CpuDevice
from lazyckpt.graph.device import Array, Findings, HostArray
from lazyckpt.graph.evaluate import chain, stages_behind
from lazyckpt.graph.node import Node, Precomputed, Producer, Statistic
from lazyckpt.graph.passes import Deliver, collectors_for, finish_stage, reduced, write_into
from lazyckpt.graph.regions import Region, ceil_div, extents, tiles_within, whole
from lazyckpt.graph.scratch_array import ScratchArray
from lazyckpt.graph.stages import LargeStatistic, Stage
from lazyckpt.storage.sizes import MIB

_REMEMBERED_COUNT = 1024
_REMEMBERED_BYTES = 2 * MIB


class Countdown:
    """A thread-safe counter of unfinished things, which calls `then` once when it reaches zero."""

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
    """A graph operation to compute chunk by chunk, with the callback that receives each chunk's results."""

    producer: Producer
    deliver: Deliver
    findings: Findings = field(default_factory=Findings)
    countdown: Countdown | None = None
    """Counts the task's chunks that have not been delivered yet."""
    region: Region | None = None
    """The part of the producer to compute, if not all. Its edges lie on the producer's grain."""
    output: int = 0
    """The number of the output that it is for, if several are written together."""
    lender: Callable[["Task", Producer, Region, CpuDevice], Array | None] | None = None
    """Gives a task the regions that those outputs share."""


class SharedFindings(Findings):
    """What was found while computing a value that many tasks read. Each output must count it once."""

    def __init__(self) -> None:
        super().__init__()
        self._told: set[int] = set()

    def pass_on(self, findings: Findings, output: int) -> None:
        with self._lock:
            is_first = output not in self._told
            self._told.add(output)
        if is_first:
            findings.absorb(self.to_dict())
        else:  # The piece of output that got them first may be lost in a kill.
            findings.hazards.update(self.hazards)


class PendingValue:
    """A future for a value that is computed in an earlier pass, such as a global scale or an intermediate."""

    def __init__(self) -> None:
        self.ready = threading.Event()
        self.value: Any
        self.findings = SharedFindings()

    def set(self, value: Any) -> None:
        self.value = value
        self.ready.set()


class Chunk(NamedTuple):
    """One region of one task's tensor, which a single thread reads, computes and delivers."""

    task: Task
    region: Region
    precomputed: Mapping[Precomputed, PendingValue]
    """The statistics and stages that the chunk needs, which earlier chunks compute."""


class Schedule:
    """The work queue from which threads `take` chunks of tensors to compute, and to which they report `complete`.

    Each of the `queues` of tasks is handed out in order. A thread gets its chunk from the least busy queue.
    """

    def __init__(
        self,
        queues: Sequence[Iterable[Task]],
        budget: Budget,
        pool: ThreadPool,
        earlier_runs: ResultCache | None = None,
    ) -> None:
        self._budget = budget
        self._pool = pool
        self._earlier_runs = earlier_runs
        self._queues = [self._chunks_of_all(tasks) for tasks in queues]
        self._taking = threading.Lock()
        self._unfinished: dict[int, Iterator[Chunk]] = {}
        """The queue of each chunk that was taken and is not yet complete, by the chunk's `id`."""
        self._remembered: OrderedDict[Statistic, PendingValue] = OrderedDict()
        self._remembered_bytes = 0
        self._stages: dict[Stage, PendingValue] = {}
        self._scratch: dict[ScratchArray, Stage] = {}

    def take(self) -> Chunk | None:
        """Returns the next chunk for a worker thread to compute, blocking if need be. None when done or failed."""
        with self._taking:
            while self._queues and not self._pool.error:
                busy = list(self._unfinished.values())
                queue = min(self._queues, key=busy.count)
                if chunk := next(queue, None):
                    self._unfinished[id(chunk)] = queue
                    return chunk
                self._queues.remove(queue)
            return None

    def precomputed_for(self, chunk: Chunk) -> dict[Precomputed, Any]:
        """Waits for the statistics and intermediate tensors that a chunk needs, and returns them."""
        values = {}
        for node, pending in chunk.precomputed.items():
            self._pool.wait_for(pending.ready)
            pending.findings.pass_on(chunk.task.findings, chunk.task.output)
            values[node] = pending.value
        return values

    def compute_on(self, device: CpuDevice, chunk: Chunk) -> None:
        """Computes one chunk of a tensor on the CPU, and passes the result to its task's callback."""
        task = chunk.task
        precomputed = self.precomputed_for(chunk)
        device.lender = task.lender and partial(task.lender, task)
        device.compute(
            task.producer, chunk.region, precomputed, task.findings, lambda _, arrays: self.complete(chunk, arrays)
        )

    def complete(self, chunk: Chunk, arrays: Sequence[HostArray]) -> None:
        if self._pool.error:
            raise StoppedError
        chunk.task.deliver(chunk.region, arrays)
        if chunk.task.countdown:
            chunk.task.countdown.done()
        del self._unfinished[id(chunk)]

    def close(self) -> None:
        """Frees the memory and scratch files of all intermediate tensors, once the run has ended or failed."""
        for array in list(self._scratch):
            array.close()

    def _chunks_of_all(self, tasks: Iterable[Task]) -> Iterator[Chunk]:
        for task in tasks:
            yield from self._chunks_of(task, task.producer)

    def _chunks_of(self, task: Task, goal: Producer) -> Iterator[Chunk]:
        """Yields the chunks of one tensor to compute, after those of any global scale or intermediate that it needs."""
        producer = task.producer
        if 0 in producer.shape:
            return
        precomputed: dict[Precomputed, PendingValue] = {}
        for link in chain(producer):
            if isinstance(link, Statistic):
                precomputed[link] = yield from self._provide_statistic(link, task, goal)
            elif isinstance(link, Stage):
                precomputed[link] = yield from self._provide_stage(link, task, goal)
        tile = self._budget.chunker.tiling(producer).tile
        wanted = task.region or whole(producer.shape)
        if task.countdown:
            task.countdown.add(math.prod(map(ceil_div, extents(wanted), tile)))
        for region in tiles_within(wanted, tile):
            yield Chunk(task, region, precomputed)

    def _pass_of(
        self,
        node: Precomputed,
        deliveries: Sequence[Deliver],
        then: Callable[[], None],
        findings: Findings,
        reader: Task,
        goal: Producer,
    ) -> Iterator[Chunk]:
        """Yields the chunks of a preliminary pass, such as row maxima for a global scale, then calls `then`."""
        countdown = Countdown(1, then)
        for partial_result, deliver in zip(node.partials, deliveries, strict=True):
            task = Task(partial_result, deliver, findings, countdown, output=reader.output, lender=reader.lender)
            yield from self._chunks_of(task, goal)
        countdown.done()

    def _provide_statistic(
        self, statistic: Statistic, reader: Task, goal: Producer
    ) -> Generator[Chunk, None, PendingValue]:
        """Yields the chunks that compute a value such as a global scale, unless it is cached. Returns its future."""
        if statistic in self._remembered:
            return self._remembered[statistic]
        pending = PendingValue()
        if self._earlier_runs and (result := self._earlier_runs.get(statistic)):
            pending.findings.hazards.update(result.hazards)
            pending.set(result.arrays[0])
        else:
            for stored, region in () if reader.lender else remote_reads(statistic):  # A lender keeps them itself.
                stored.keep(region)
            partials, deliveries = collectors_for(statistic)
            reduce = partial(self._reduce, statistic, partials, pending)
            yield from self._pass_of(statistic, deliveries, reduce, pending.findings, reader, goal)
        self._remember(statistic, pending)
        return pending

    def _reduce(self, statistic: Statistic, partials: Sequence[HostArray], pending: PendingValue) -> None:
        value = reduced(statistic, partials)
        if self._earlier_runs:
            self._earlier_runs.put(statistic, Result({0: value}, frozenset(pending.findings.hazards)))
        pending.set(value)

    def _remember(self, statistic: Statistic, pending: PendingValue) -> None:
        """Caches a whole-tensor statistic such as a global scale, and evicts the oldest ones beyond a size limit."""
        self._remembered[statistic] = pending
        self._remembered_bytes += statistic.nbytes
        while len(self._remembered) > ALWAYS_REMEMBERED:
            if len(self._remembered) <= _REMEMBERED_COUNT and self._remembered_bytes <= _REMEMBERED_BYTES:
                break
            oldest, _ = self._remembered.popitem(last=False)
            self._remembered_bytes -= oldest.nbytes

    def _provide_stage(self, stage: Stage, reader: Task, goal: Producer) -> Generator[Chunk, None, PendingValue]:
        """Yields the chunks that compute an intermediate tensor, unless it is under way. Returns its future."""
        if stage in self._stages:
            return self._stages[stage]
        self._free_stages_except(stages_behind(goal))
        pending = self._stages[stage] = PendingValue()
        out = self._allocate(stage, stage)
        if isinstance(stage, LargeStatistic):
            partials = [self._allocate(node, stage) for node in stage.partials]
        else:
            partials = [out]
        deliveries = [write_into(array) for array in partials]
        yield from self._pass_of(
            stage, deliveries, lambda: pending.set(finish_stage(stage, partials, out)), pending.findings, reader, goal
        )
        return pending

    def _allocate(self, node: Node, owner: Stage) -> ScratchArray:
        array = ScratchArray(node, owner.name, on_disk=self._budget.stages_on_disk)
        self._scratch[array] = owner
        if self._pool.error:  # `close` may have come and gone.
            array.close()
            raise StoppedError
        return array

    def _free_stages_except(self, needed: set[Stage]) -> None:
        """Frees the intermediate tensors that are not `needed`, once the running chunks have finished."""
        if self._stages.keys() <= needed:
            return
        while self._unfinished:  # These may still be reading them.
            self._pool.pause()
        self._stages = {stage: pending for stage, pending in self._stages.items() if stage in needed}
        for array, owner in list(self._scratch.items()):
            if owner not in needed:
                array.close()
                del self._scratch[array]


class Executor(ABC):
    """The base of the CPU and GPU back ends, whose threads compute tensors chunk by chunk within a memory cap."""

    device: str
    """The device as the user names it, such as `cpu` or `cuda:0,1`."""
    reason: str
    """Why this device was chosen, for the plan."""
    budget: Budget

    @abstractmethod
    def workers(self, schedule: Schedule) -> list[Callable[[], None]]:
        """Returns one function for each worker thread, which computes chunks from the queue until none is left."""
