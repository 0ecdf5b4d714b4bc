"""Computes output files and writes them to a store."""

import itertools
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from lazyckpt.containers.layout import OutputFile
from lazyckpt.engine import ranges
from lazyckpt.engine.compute import Computation
from lazyckpt.engine.ranges import Portion
from lazyckpt.engine.schedule import Countdown, Task
from lazyckpt.engine.thread_pool import ThreadPool
from lazyckpt.graph.device import Findings, HostArray
from lazyckpt.graph.regions import Region, ceil_div, extents, runs
from lazyckpt.storage.checksum import Checksum
from lazyckpt.storage.remote.retry import BrokenStreamError, RetryPolicy
from lazyckpt.storage.sink import Receipt, Sink, Spans
from lazyckpt.storage.sizes import MIB
from lazyckpt.storage.store import Store

MOST_OPEN_FILES = 16
_POLL_SECONDS = 0.1
_BUFFERED_BYTES = 256 * MIB  # By how much attempts may differ though none of them has sent anything.


@dataclass(frozen=True)
class Listener:
    """Two callbacks for writing output, called from many threads: one for finished pieces, one for byte counts."""

    record: Callable[[Receipt], None]
    """Takes the receipt of each range once it is written, and of each file once it is durable."""
    advance: Callable[[int], None]
    """Takes each count of newly written bytes."""


@dataclass(frozen=True)
class Delivery:
    """The files of one output that have yet to be written, and where they and their receipts go."""

    files: Sequence[OutputFile]
    store: Store
    listener: Listener
    earlier_ranges: Mapping[str, Sequence[Receipt]] | None = None
    """The byte ranges that an interrupted run finished, which are skipped. If None, only whole files are recorded."""


def write_files(deliveries: Sequence[Delivery], computation: Computation) -> None:
    """Computes and writes the files of one output, or of several together.

    An upload that a network outage breaks off is computed and sent again.
    """
    retries = None
    furthest = 0
    while deliveries := [delivery for delivery in deliveries if delivery.files]:
        attempts = [_AttemptProgress(delivery.listener) for delivery in deliveries]
        pairs = list(zip(deliveries, attempts, strict=True))
        try:
            _write_once([replace(one, listener=attempt.listener) for one, attempt in pairs], computation)
            return
        except BrokenStreamError as error:
            before = sum(len(delivery.files) for delivery in deliveries)
            deliveries = [_without(one, attempt.take_back_unfinished()) for one, attempt in pairs]
            has_finished = sum(len(delivery.files) for delivery in deliveries) < before
            advanced = sum(attempt.advanced for attempt in attempts)
            # An attempt that got well beyond the others has met another outage.
            if retries is None or has_finished or advanced > furthest + _BUFFERED_BYTES * len(attempts):
                retries = RetryPolicy(error.label)
                furthest = 0 if has_finished else advanced
            if not retries.wait(error.cause, is_outage=True):
                raise


def _without(delivery: Delivery, finished: Collection[str]) -> Delivery:
    return replace(delivery, files=[file for file in delivery.files if file.path not in finished])


class _AttemptProgress:
    """Forwards and counts the progress of one attempt at writing, so that a retry can undo it."""

    def __init__(self, listener: Listener) -> None:
        self.listener = Listener(self._record, self._advance)
        self._outer = listener
        self._lock = threading.Lock()
        self._finished: dict[str, int] = {}
        self.advanced = 0
        self._ended = False

    def take_back_unfinished(self) -> Collection[str]:
        """Ends the attempt, and undoes the progress of its unfinished files. Returns the finished paths."""
        with self._lock:
            self._ended = True
        self._outer.advance(sum(self._finished.values()) - self.advanced)
        return self._finished.keys()

    def _record(self, receipt: Receipt) -> None:
        self._outer.record(receipt)
        with self._lock:
            if not receipt.spans and not self._ended:
                self._finished[receipt.path] = receipt.size

    def _advance(self, count: int) -> None:
        with self._lock:
            if self._ended:
                return
            self.advanced += count
        self._outer.advance(count)


def _write_once(deliveries: Sequence[Delivery], computation: Computation) -> None:
    pool = ThreadPool()
    open_writers: set[_FileWriter] = set()

    def finish(writer: _FileWriter, listener: Listener, free_slots: threading.Semaphore) -> None:
        receipt = writer.finish()
        open_writers.discard(writer)
        listener.record(receipt)
        free_slots.release()

    def tasks(delivery: Delivery, files: Iterable[OutputFile], queue_count: int) -> Iterator[Task]:
        # While one queue waits no other is drawn on, so it must wait only for files of its own.
        free_slots = threading.Semaphore(ceil_div(MOST_OPEN_FILES, queue_count))
        for file in files:
            while not free_slots.acquire(timeout=_POLL_SECONDS):
                if pool.error:
                    return
            earlier = None if delivery.earlier_ranges is None else delivery.earlier_ranges.get(file.path, ())
            writer = _FileWriter(file, delivery.store, delivery.listener, earlier)
            open_writers.add(writer)
            if pool.error:  # Opening may have outlasted the run, and the store must get its place back.
                writer.abort()
                return
            # Flushing takes a thread of its own, so that computing goes on meanwhile.
            yield from writer.tasks(then=partial(pool.start, partial(finish, writer, delivery.listener, free_slots)))

    def abort() -> None:
        while open_writers:
            open_writers.pop().abort()

    if len(deliveries) == 1:
        (delivery,) = deliveries
        count = delivery.store.files_at_once if computation.takes_several_queues else 1
        queues = [tasks(delivery, files, count) for files in _file_queues(delivery.files, count)]
        return computation.run(*queues, pool=pool, on_failure=abort)

    from lazyckpt.engine.sharing import Sharing

    sharing = Sharing([(delivery.files, delivery.earlier_ranges or {}) for delivery in deliveries], computation.budget)
    queues = [tasks(delivery, delivery.files, len(deliveries)) for delivery in deliveries]
    with sharing.interleaved(queues, pool) as queue:
        return computation.run(queue, pool=pool, on_failure=abort)


def _file_queues(files: Sequence[OutputFile], count: int) -> Iterator[Iterator[OutputFile]]:
    """Shares the output files among `count` queues. Files after the last weight file are written last."""
    end = max((number + 1 for number, file in enumerate(files) if file.tensor_count), default=0)
    waiting = iter(files[:end])
    ended = itertools.count(1)

    def queue() -> Iterator[OutputFile]:
        yield from waiting
        if next(ended) == count:
            yield from files[end:]

    return (queue() for _ in range(count))


def write_ranges(
    wanted: Mapping[OutputFile, Collection[Spans]], store: Store, computation: Computation, listener: Listener
) -> None:
    """Computes and writes only the given byte ranges of each output file, without finalizing the files."""

    def tasks() -> Iterator[Task]:
        for file, spans in wanted.items():
            yield from _FileWriter(file, store, listener, earlier=()).tasks_of_ranges(spans)

    if wanted:
        computation.run(tasks())


class _FileWriter:
    """Writes one output file: opens it, yields the tasks that fill it, and finally returns its size and checksum."""

    def __init__(self, file: OutputFile, store: Store, listener: Listener, earlier: Sequence[Receipt] | None) -> None:
        self._file = file
        self._listener = listener
        self._earlier = {receipt.spans: receipt for receipt in earlier or ()}
        wants_ranges = earlier is not None and file.size > ranges.RANGE_BYTES
        self._sink = file.open(store, in_ranges=wants_ranges)
        self._in_ranges = wants_ranges and self._sink.keeps_ranges
        self._checksum = Checksum(file.size)
        self._findings = Findings()

    def tasks(self, then: Callable[[], None]) -> Iterator[Task]:
        """Yields the tasks that compute the file's unwritten tensors. `then` is called once all are written."""
        unwritten = Countdown(1, then)
        if self._in_ranges:
            for portions, spans in ranges.ranges_of(self._file):
                if spans in self._earlier:
                    self._restore(self._earlier[spans])
                else:
                    yield from self._range_tasks(portions, spans, unwritten)
        else:
            for portion in ranges.split_portions_of(self._file):
                yield self._task(portion, self._checksum, self._findings, unwritten)
        unwritten.done()

    def tasks_of_ranges(self, wanted: Collection[Spans]) -> Iterator[Task]:
        unwritten = Countdown(1, lambda: None)
        for portions, spans in ranges.ranges_of(self._file):
            if spans in wanted:
                yield from self._range_tasks(portions, spans, unwritten)

    def finish(self) -> Receipt:
        if self._checksum.covered != self._file.size:
            raise AssertionError(f"{self._file.path}: wrote {self._checksum.covered} of {self._file.size} bytes")
        receipt = self._sink.finish(self._checksum.value)
        return replace(receipt, findings=self._findings.to_dict())

    def abort(self) -> None:
        self._sink.abort()

    def _range_tasks(self, portions: Iterable[Portion], spans: Spans, of_file: Countdown) -> Iterator[Task]:
        share = Checksum(self._file.size)
        findings = Findings()

        def settle() -> None:
            details = self._sink.finish_range(spans)
            receipt = Receipt(self._file.path, share.covered, share.value, details, findings.to_dict(), spans)
            self._listener.record(receipt)
            self._count(receipt)
            of_file.done()

        of_file.add(1)
        unwritten = Countdown(1, settle)
        for portion in portions:
            yield self._task(portion, share, findings, unwritten)
        unwritten.done()

    def _restore(self, receipt: Receipt) -> None:
        self._sink.restore(receipt)
        self._count(receipt)
        self._listener.advance(receipt.size)

    def _count(self, receipt: Receipt) -> None:
        """Adds a finished byte range's checksum and diagnostics to those of the whole file."""
        assert receipt.crc32 is not None
        self._checksum.add_share(receipt.crc32, receipt.size)
        self._findings.absorb(receipt.findings)

    def _task(self, portion: Portion, checksum: Checksum, findings: Findings, countdown: Countdown) -> Task:
        deliver = partial(_write_chunk, portion, self._sink, checksum, self._listener.advance)
        return Task(portion.producer, deliver, findings, countdown, portion.region)


def _write_chunk(
    portion: Portion,
    sink: Sink,
    checksum: Checksum,
    advance: Callable[[int], None],
    chunk_region: Region,
    arrays: Sequence[HostArray],
) -> None:
    admitted = False
    for slot in portion.slots:
        array = arrays[slot.output]
        dtype, shape, region = ranges.result_of(portion.producer, slot.output, chunk_region)
        if array.shape != extents(region) or array.dtype != dtype.carrier:
            promised = f"{dtype}{extents(region)}"
            raise AssertionError(
                f"{type(portion.producer).__name__} promised {promised}, not {array.dtype}{array.shape}"
            )
        data = array.reshape(-1).view(np.uint8).data
        for first, count in runs(region, shape):
            offset = slot.offset + first * dtype.itemsize
            if not admitted:
                sink.wait_for_turn(offset)
                admitted = True
            run = data[: count * dtype.itemsize]
            checksum.add(offset, run)
            sink.write(offset, run)
            data = data[len(run) :]
        advance(array.nbytes)
