"""Cuts the work on an output file into ranges, from which a stopped job resumes.

The cuts depend on the layout alone, and not on the memory cap, the threads or the device. So a job can
resume under other limits.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from lazyckpt.containers.layout import OutputFile, Placement
from lazyckpt.engine.census import producer_of
from lazyckpt.graph.chunking import tile_of
from lazyckpt.graph.dtypes import UINT8, DType
from lazyckpt.graph.node import Joint, Node, Producer
from lazyckpt.graph.regions import Region, Shape, runs, tiles, volume
from lazyckpt.graph.stored import Stored
from lazyckpt.storage.sink import Spans
from lazyckpt.storage.sizes import MIB

RANGE_BYTES = 64 * MIB
"""The size of a range, the unit of resuming. An interruption seldom loses more than two in each file."""


class FileSlot(NamedTuple):
    """The byte offset and size in the output file at which one computed tensor is written."""

    output: int
    """The index among a joint's outputs. A node has only output 0."""
    offset: int
    size: int


class Portion(NamedTuple):
    """One unit of writing: a graph operation, or a slice of a large one, with its outputs' offsets in the file."""

    producer: Producer
    slots: Sequence[FileSlot]
    region: Region | None = None


def portions_of(file: OutputFile) -> Iterator[Portion]:
    """Lists the graph operations that fill an output file, in file order, each with its tensors' offsets."""
    return _by_producer(_join_copies(file.placements()))


def split_portions_of(file: OutputFile) -> Iterator[Portion]:
    """The same, with each tensor that is larger than a range in several slices."""
    for portion in portions_of(file):
        yield from _split(portion) if file.splits_tensors else [portion]


def ranges_of(file: OutputFile) -> Iterator[tuple[list[Portion], Spans]]:
    """Splits the writing of a file into resumable ranges of about 64 MiB. Yields their work and byte spans."""
    portions: list[Portion] = []
    spans: list[tuple[int, int]] = []
    filled = 0
    for portion in split_portions_of(file):
        own = list(_spans_of(portion))
        size = sum(stop - start for start, stop in own)
        if not size:
            continue
        if portions and filled + size > RANGE_BYTES:
            yield portions, _merged(spans)
            portions = []
            spans = []
            filled = 0
        portions.append(portion)
        spans += own
        filled += size
    if portions:
        yield portions, _merged(spans)


def result_of(producer: Producer, output: int, region: Region) -> tuple[DType, Shape, Region]:
    """The dtype and shape of one output of a graph operation, such as the scales, and its slice within `region`."""
    if isinstance(producer, Joint):
        result = producer.outputs[output]
        return result.dtype, result.shape(producer.shape), result.region(region)
    assert isinstance(producer, Node)
    return producer.dtype, producer.shape, region


def output_count(producer: Producer) -> int:
    return len(producer.outputs) if isinstance(producer, Joint) else 1


def result_bytes(producer: Producer, region: Region) -> int:
    """The size of all that a graph operation gives for a region."""
    results = (result_of(producer, output, region) for output in range(output_count(producer)))
    return sum(volume(own) * dtype.itemsize for dtype, _, own in results)


def _join_copies(placements: Iterable[Placement]) -> Iterator[Placement]:
    """Merges tensors that are adjacent in both the source and the output into one byte copy."""
    held: Placement | None = None
    for placement in placements:
        if held and (joined := _joined(held, placement)):
            held = joined
            continue
        if held:
            yield held
        held = placement
    if held:
        yield held


def _joined(first: Placement, second: Placement) -> Placement | None:
    left = first.node
    right = second.node
    if not (isinstance(left, Stored) and isinstance(right, Stored)):
        return None
    if left.source is not right.source or left.strides is not None or right.strides is not None:
        return None
    size = left.nbytes
    if right.offset != left.offset + size or second.offset != first.offset + size:
        return None
    size += right.nbytes
    if size > RANGE_BYTES:  # Or a file that does not split tensors would become one range.
        return None
    return Placement(first.offset, Stored(left.source, left.offset, (size,), UINT8))


def _by_producer(placements: Iterable[Placement]) -> Iterator[Portion]:
    """Groups a file's tensors by the operation that computes them, so codes and scales are encoded only once."""
    waiting: dict[Producer, list[FileSlot]] = {}
    for offset, node in placements:
        producer, output = producer_of(node)
        slots = waiting.setdefault(producer, [])
        slots.append(FileSlot(output or 0, offset, node.nbytes))
        # A part whose size is odd lies at the end of the file. Its weight waits for it, and to keep
        # the order, so does all that follows.
        if len(slots) >= output_count(producer) and len(waiting) == 1:
            yield Portion(*waiting.popitem())
    for producer, slots in waiting.items():
        yield Portion(producer, slots)


def _split(portion: Portion) -> Iterator[Portion]:
    """Splits the writing of a large tensor into regions that fit a resumable range and cut no quantized block."""
    producer = portion.producer
    size = sum(slot.size for slot in portion.slots)
    if size <= RANGE_BYTES:
        yield portion
        return
    elements = math.prod(producer.shape) * RANGE_BYTES // size
    for region in tiles(producer.shape, tile_of(producer, elements)):
        yield Portion(producer, portion.slots, region)


def _spans_of(portion: Portion) -> Iterator[tuple[int, int]]:
    for slot in portion.slots:
        if portion.region is None:
            if slot.size:
                yield slot.offset, slot.offset + slot.size
            continue
        dtype, shape, region = result_of(portion.producer, slot.output, portion.region)
        if volume(region):
            for first, count in runs(region, shape):
                start = slot.offset + first * dtype.itemsize
                yield start, start + count * dtype.itemsize


def _merged(spans: Iterable[tuple[int, int]]) -> Spans:
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(spans):
        if merged and merged[-1][1] == start:
            start, _ = merged.pop()
        merged.append((start, stop))
    return tuple(merged)
