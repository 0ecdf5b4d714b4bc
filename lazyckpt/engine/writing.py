"""Computes output files and writes them to a destination."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from lazyckpt.containers.layout import OutputFile, Placement
from lazyckpt.engine.census import producer_of
from lazyckpt.engine.compute import Computation
from lazyckpt.engine.crew import Crew
from lazyckpt.engine.schedule import Countdown, Task
from lazyckpt.graph.device import Findings, HostArray
from lazyckpt.graph.dtypes import UINT8
from lazyckpt.graph.node import Joint, Node, Producer
from lazyckpt.graph.regions import Region, extents, runs
from lazyckpt.graph.stored import Stored
from lazyckpt.storage.checksum import Checksum
from lazyckpt.storage.destination import Destination, Receipt, Sink

_MOST_OPEN_FILES = 16

# Where a producer's results go: the index of a joint's output (None for a node), and a file offset.
Slots = list[tuple[int | None, int]]


def write_files(
    files: Iterable[OutputFile],
    destination: Destination,
    computation: Computation,
    finished: Callable[[Receipt], None],
    advance: Callable[[int], None] = lambda count: None,
) -> None:
    """Calls `finished` as each file becomes durable, and `advance` with each count of bytes written."""
    open_sinks: set[Sink] = set()
    vacancies = threading.Semaphore(_MOST_OPEN_FILES)

    def finish(file: OutputFile, sink: Sink, checksum: Checksum, findings: Findings) -> None:
        if checksum.covered != file.size:
            raise AssertionError(f"{file.path}: wrote {checksum.covered} of {file.size} bytes")
        receipt = sink.finish(checksum.value)
        open_sinks.discard(sink)
        finished(Receipt(receipt.path, receipt.size, receipt.crc32, receipt.details, findings.to_dict()))
        vacancies.release()

    def tasks() -> Iterator[Task]:
        for file in files:
            while not vacancies.acquire(timeout=0.1):
                if crew.error:
                    return
            sink, checksum, findings = file.open(destination), Checksum(file.size), Findings()
            open_sinks.add(sink)
            # Flushing takes a thread of its own, so that computing goes on meanwhile.
            countdown = Countdown(1, partial(crew.start, partial(finish, file, sink, checksum, findings)))
            for producer, slots in _group(_join_copies(file.placements())):
                yield Task(producer, partial(_write, producer, slots, sink, checksum, advance), findings, countdown)
            countdown.done()

    def abort() -> None:
        while open_sinks:
            open_sinks.pop().abort()

    crew = Crew()
    computation.run(tasks(), crew, on_failure=abort)


def _join_copies(placements: Iterable[Placement]) -> Iterator[Placement]:
    """Tensors that are neighbours in the source and in the output become one copy."""
    run: Placement | None = None
    for placement in placements:
        node = placement.node
        if run and isinstance(node, Stored) and isinstance(earlier := run.node, Stored):
            size = earlier.nbytes
            follows = (node.offset, placement.offset) == (earlier.offset + size, run.offset + size)
            if follows and node.source is earlier.source and node.strides is None and earlier.strides is None:
                run = Placement(run.offset, Stored(node.source, earlier.offset, (size + node.nbytes,), UINT8))
                continue
        if run:
            yield run
        run = placement
    if run:
        yield run


def _group(placements: Iterable[Placement]) -> Iterator[tuple[Producer, Slots]]:
    """One entry for each producer, in file order, so that one encode fills all of a weight's parts."""
    entries: dict[Producer, Slots] = {}
    for offset, node in placements:
        producer, index = producer_of(node)
        if isinstance(producer, Joint):
            slots = entries.setdefault(producer, [])
            slots.append((index, offset))
            # A part whose size is odd lies at the end of the file, so its weight has to wait for it.
            if len(slots) >= len(producer.outputs) and len(entries) == 1:
                yield entries.popitem()
        elif entries:
            entries.setdefault(producer, []).append((index, offset))
        else:
            yield producer, [(index, offset)]
    yield from entries.items()


def _write(
    producer: Producer,
    slots: Slots,
    sink: Sink,
    checksum: Checksum,
    advance: Callable[[int], None],
    region: Region,
    arrays: Sequence[HostArray],
) -> None:
    for index, offset in slots:
        array, shape, own = arrays[index or 0], producer.shape, region
        if isinstance(producer, Joint):
            output = producer.outputs[index or 0]
            shape, own, dtype = output.shape(shape), output.region(region), output.dtype
        else:
            assert isinstance(producer, Node)
            dtype = producer.dtype
        if array.shape != extents(own) or array.dtype != dtype.carrier:
            raise AssertionError(
                f"{type(producer).__name__} promised {dtype}{extents(own)}, not {array.dtype}{array.shape}"
            )
        data, position = array.reshape(-1).view(np.uint8).data, 0
        for start, length in runs(own, shape):
            if not position and offset == slots[0][1]:
                sink.admit(offset + start * dtype.itemsize)
            piece = data[position : position + length * dtype.itemsize]
            checksum.add(offset + start * dtype.itemsize, piece)
            sink.write(offset + start * dtype.itemsize, piece)
            position += len(piece)
        advance(len(data))
