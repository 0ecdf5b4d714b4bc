"""Keeps each shared block from the first task that reads it to the last."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from lazyckpt.engine.ranges import output_count, result_of
from lazyckpt.engine.schedule import Countdown, SharedFindings, Task
from lazyckpt.engine.sharing.lockstep import Turn
from lazyckpt.engine.sharing.pages import KeptBytes, PagePool
from lazyckpt.engine.sharing.survey import Block, BlockGrid, Survey
from lazyckpt.engine.thread_pool import ThreadPool
from lazyckpt.graph.cpu import CpuDevice
from lazyckpt.graph.device import Array, Findings, HostArray
from lazyckpt.graph.node import Joint, Producer
from lazyckpt.graph.passes import Deliver
from lazyckpt.graph.regions import Region, extents, overlap, relative_to, volume, within
from lazyckpt.graph.scratch_array import StoredStage
from lazyckpt.graph.stored import Stored
from lazyckpt.storage.source import ByteSource


class _Entry:
    """A shared block that is being computed, or is kept."""

    def __init__(self) -> None:
        self.ready = threading.Event()
        self.findings = SharedFindings()
        self.results: list[KeptBytes] | None = None
        """The bytes of each of the block's outputs. None if there was no room for them."""
        self.users = 0
        """The threads that fill or read it now."""


class SharedBlocks:
    """The shared blocks of one run. The first thread that needs one computes it, and the others copy from it."""

    def __init__(self, survey: Survey, pages: PagePool, pool: ThreadPool) -> None:
        self._survey = survey
        self._pages = pages
        self._pool = pool
        self._unfinished = survey.readers[:]
        """How many tasks have yet to finish with each block."""
        self._entries: dict[int, _Entry] = {}
        self._lock = threading.Lock()

    def tasks(self, turns: Iterable[Turn]) -> Iterator[Task]:
        """Makes each turn a task that reads shared blocks from here, and lets them go when it is done."""
        for task, blocks in turns:
            if task.countdown:
                task.countdown.add(1)
            unfinished = Countdown(1, partial(self._finish, task, blocks))
            yield replace(task, countdown=unfinished, lender=self._lend_to)
            unfinished.done()

    def _finish(self, task: Task, blocks: Iterable[Block]) -> None:
        with self._lock:
            for block in blocks:
                self._unfinished[block.number] -= 1
                self._free_if_unneeded(block.number)
        if task.countdown:
            task.countdown.done()

    def _lend_to(self, task: Task, producer: Producer, region: Region, device: CpuDevice) -> Array | None:
        return self._lend(task.findings, task.output, None, producer, region, device)

    def _lend(
        self,
        findings: Findings,
        output: int,
        being_computed: Producer | None,
        producer: Producer,
        region: Region,
        device: CpuDevice,
    ) -> Array | None:
        """Gives a region of a tensor from shared blocks, or None if it has to be computed as usual."""
        if producer is being_computed or not volume(region):
            return None
        copy = partial(self._copy, findings, output, device)
        if isinstance(producer, Stored):
            grid = self._survey.of_file(producer.source)
            start, length = producer.byte_range(region)
            if not grid or not self._is_shared(grid, ((start, start + length),)):
                return None
            file = _SharedFile(producer.source, partial(copy, grid))
            return device.read(Stored(file, producer.offset, producer.shape, producer.dtype, producer.strides), region)
        grid = self._survey.of_tensor(producer)
        if not grid or not self._is_shared(grid, region):
            return None
        results = (result_of(producer, index, region) for index in range(output_count(producer)))
        arrays = tuple(device.empty(extents(own), dtype) for dtype, _, own in results)
        copy(grid, region, arrays)
        return arrays if isinstance(producer, Joint) else arrays[0]

    def _is_shared(self, grid: BlockGrid, region: Region) -> bool:
        return grid.is_kept and any(self._survey.readers[block.number] > 1 for block in grid.blocks(region))

    def _copy(
        self,
        findings: Findings,
        output: int,
        device: CpuDevice,
        grid: BlockGrid,
        region: Region,
        arrays: Sequence[HostArray],
    ) -> None:
        """Fills `arrays`, one for each of a tensor's outputs, with a region of it."""
        producer = grid.producer

        def compute(part: Region, found: Findings, deliver: Deliver) -> None:
            device.compute_aside(producer, part, found, deliver, partial(self._lend, found, output, producer))

        def place(part: Region, results: Sequence[HostArray]) -> None:
            for target, result in zip(_views(producer, part, region, arrays), results, strict=True):
                target[...] = result

        for block in grid.blocks(region):
            part = overlap(region, block.region)
            with self._using(block, compute) as entry:
                if entry.results is None:
                    compute(part, findings, place)
                    continue
                entry.findings.pass_on(findings, output)
                for index, target in enumerate(_views(producer, part, region, arrays)):
                    _read(entry.results[index], block, index, part, target)

    @contextmanager
    def _using(self, block: Block, compute: Callable[[Region, Findings, Deliver], None]) -> Iterator[_Entry]:
        """Computes a block, or waits for the thread that does. Its pages stay until the `with` block ends."""
        with self._lock:
            is_first = block.number not in self._entries
            entry = self._entries.setdefault(block.number, _Entry())
            entry.users += 1
        try:
            if is_first:
                compute(block.region, entry.findings, partial(self._keep, entry))
                entry.ready.set()
            self._pool.wait_for(entry.ready)
            yield entry
        finally:
            with self._lock:
                entry.users -= 1
                self._free_if_unneeded(block.number)

    def _keep(self, entry: _Entry, region: Region, arrays: Sequence[HostArray]) -> None:
        results = [kept for array in arrays if (kept := self._pages.keep(array.reshape(-1).view(np.uint8).data))]
        if len(results) == len(arrays):
            entry.results = results
        else:
            for kept in results:
                kept.free()

    def _free_if_unneeded(self, number: int) -> None:
        entry = self._entries.get(number)
        if entry and not entry.users and self._unfinished[number] <= 0:
            del self._entries[number]
            for kept in entry.results or ():
                kept.free()


class _SharedFile(ByteSource):
    """A remote file as one thread reads it through the shared blocks."""

    def __init__(self, original: ByteSource, copy: Callable[[Region, Sequence[HostArray]], None]) -> None:
        self.label = original.label
        self.size = original.size
        self.remote = original.remote
        self._original = original
        self._copy = copy

    @property
    def identity(self) -> str:
        return self._original.identity

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self._copy(((offset, offset + len(buffer)),), [np.frombuffer(buffer, np.uint8)])


def _views(producer: Producer, part: Region, region: Region, arrays: Sequence[HostArray]) -> Iterator[HostArray]:
    """Picks a `part` out of the arrays that hold each output of a tensor's `region`."""
    for index, array in enumerate(arrays):
        (_, _, inner), (_, _, outer) = (result_of(producer, index, each) for each in (part, region))
        yield array[within(inner, outer)] if inner else array  # Indexing with no axes would copy.


def _read(kept: KeptBytes, block: Block, index: int, part: Region, target: HostArray) -> None:
    """Copies a part of one of a kept block's outputs into `target`."""
    dtype, _, outer = result_of(block.grid.producer, index, block.region)
    _, _, inner = result_of(block.grid.producer, index, part)
    values = target if target.flags.c_contiguous else np.empty_like(target, order="C")
    StoredStage(kept, 0, extents(outer), dtype).read_into(relative_to(inner, outer), values)
    if values is not target:
        target[...] = values
