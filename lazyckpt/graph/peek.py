"""Reads tensors' values while a chain is being built, which is before there is a job or a budget.

It computes one small chunk at a time on the calling thread, and keeps large intermediates on disk. It reports no
hazard, since the job computes the same values again and judges them then.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import numpy as np

from lazyckpt.graph.chunking import Chunker, tile_of
from lazyckpt.graph.cpu import CpuDevice
from lazyckpt.graph.device import Findings, HostArray
from lazyckpt.graph.evaluate import chain
from lazyckpt.graph.node import Node, Precomputed, Statistic
from lazyckpt.graph.passes import Deliver, collect_into, collectors_for, finish_stage, reduced, write_into
from lazyckpt.graph.regions import tiles, whole
from lazyckpt.graph.scratch_array import ScratchArray
from lazyckpt.graph.stages import LargeStatistic, Stage
from lazyckpt.graph.stored import Stored
from lazyckpt.graph.views import concatenate, reshape, sliced
from lazyckpt.storage import watchdog
from lazyckpt.storage.remote.downloads import download_pool
from lazyckpt.storage.sizes import MIB
from lazyckpt.storage.source import reads_are_scattered

_CHUNK_BYTES = 8 * MIB
_ELEMENTS_COMPARED_AT_ONCE = 1 << 20
_DOWNLOADS_AT_ONCE = 8


def peek(node: Node) -> HostArray:
    """Computes a lazy tensor now, as a NumPy array with narrow floats as integers. Slice a large tensor first."""
    with _Reader() as reader:
        return reader.read(node)


@contextmanager
def downloaded(samples: Sequence[Node], label: str) -> Iterator[list[Node]]:
    """Computes small samples of remote tensors once, several at a time, and yields them as read from scratch space."""

    def fill(sample: Node, array: ScratchArray, span: range) -> None:
        reads_are_scattered.set(True)
        array.write(((span.start, span.stop),), peek(sample).reshape(-1))

    with ExitStack() as stack:
        places: dict[Node, tuple[ScratchArray, range]] = {}
        for dtype in dict.fromkeys(sample.dtype for sample in samples):
            own = [sample for sample in samples if sample.dtype == dtype]
            counts = [math.prod(sample.shape) for sample in own]
            flat = concatenate([reshape(sample, (count,)) for sample, count in zip(own, counts, strict=True)], 0)
            array = stack.enter_context(closing(ScratchArray(flat, label, on_disk=flat.nbytes > _CHUNK_BYTES)))
            spans = itertools.starmap(range, itertools.pairwise(itertools.accumulate(counts, initial=0)))
            places |= {sample: (array, span) for sample, span in zip(own, spans, strict=True)}
        # A statistic takes a pass over whole tensors, and there is no budget for several of those at once.
        has_passes = any(isinstance(link, Precomputed) for sample in samples for link in chain(sample))
        # It waits, since the scratch arrays must stay open while a thread may write to one.
        with download_pool(1 if has_passes else _DOWNLOADS_AT_ONCE, wait=True) as pool:
            list(pool.map(lambda sample: fill(sample, *places[sample]), samples))
        yield [reshape(sliced(places[one][0].stored, [places[one][1]]), one.shape) for one in samples]


def same_values(first: Node, second: Node) -> bool:
    """Whether two tensors are the same to the bit. It reads both, a few rows at a time, until they differ."""
    if first is second:
        return True
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    if not first.nbytes:
        return True
    with _Reader() as reader:
        for region in tiles(first.shape, tile_of(first, _ELEMENTS_COMPARED_AT_ONCE)):
            ranges = [range(*edges) for edges in region]
            ours, theirs = (reader.read(sliced(node, ranges)).reshape(-1).view(np.uint8) for node in (first, second))
            if not np.array_equal(ours, theirs):
                return False
    return True


class _Reader(ExitStack):
    """Computes lazy tensors on the calling thread, and caches their intermediate results until it is closed."""

    def __init__(self) -> None:
        super().__init__()
        self._chunker = Chunker(_CHUNK_BYTES, _CHUNK_BYTES)
        self._device = CpuDevice(_CHUNK_BYTES)
        self._precomputed: dict[Precomputed, Any] = {}

    def read(self, node: Node) -> HostArray:
        watchdog.check_allocation(node.nbytes)
        values = np.empty(node.shape, node.dtype.carrier)
        if isinstance(node, Stored) and node.nbytes:
            node.read_into(whole(node.shape), values)
        else:
            self._compute([node], [collect_into(values)])
        return values

    def _compute(self, nodes: Sequence[Node], deliveries: Sequence[Deliver]) -> None:
        for node, deliver in zip(nodes, deliveries, strict=True):
            if not node.nbytes:
                continue
            for link in chain(node):
                if isinstance(link, Statistic | Stage) and link not in self._precomputed:
                    self._precomputed[link] = self._run_pass(link)
            for region in tiles(node.shape, self._chunker.tiling(node).tile):
                self._device.compute(node, region, self._precomputed, Findings(), deliver)

    def _run_pass(self, node: Statistic | Stage) -> HostArray | Stored:
        if isinstance(node, Statistic):
            arrays, deliveries = collectors_for(node)
            self._compute(node.partials, deliveries)
            return reduced(node, arrays)
        out = self._allocate(node, node.name)
        partials = [out]
        if isinstance(node, LargeStatistic):
            watchdog.check_allocation(node.working_bytes)
            partials = [self._allocate(partial, node.name) for partial in node.partials]
        self._compute(node.partials, [write_into(array) for array in partials])
        return finish_stage(node, partials, out)

    def _allocate(self, node: Node, label: str) -> ScratchArray:
        array = ScratchArray(node, label, on_disk=node.nbytes > _CHUNK_BYTES)
        self.callback(array.close)
        return array
