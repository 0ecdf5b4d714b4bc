"""Computes chunks on CPU threads."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lazyckpt.engine.budget import MAPPED_PER_THREAD, Budget, Limits, with_slack
from lazyckpt.engine.census import ProducerCensus
from lazyckpt.engine.chunking import least_chunk_bytes, smallest_region
from lazyckpt.engine.executor import Executor
from lazyckpt.engine.schedule import Chunk, Schedule
from lazyckpt.errors import JobError, RefusedError
from lazyckpt.graph.device import Array, Device, HostArray, Observer
from lazyckpt.graph.dtypes import DType
from lazyckpt.graph.evaluate import as_arrays, chain, evaluate
from lazyckpt.graph.node import Precomputed, Statistic
from lazyckpt.graph.regions import Region, Shape, extents, volume
from lazyckpt.graph.stages import Stage
from lazyckpt.graph.stored import Stored
from lazyckpt.storage import system
from lazyckpt.storage.sizes import MIB
from lazyckpt_kernels.cpu import CompileError, kernel

_CACHE_LINE = 64
_COMPILER = 192 * MIB
_LARGEST_WARM_UP = 64 * MIB


def run_kernel(name: str, /, *arguments: Any) -> None:
    try:
        kernel(name)(*arguments)
    except CompileError as error:
        raise JobError(str(error)) from error


class CpuDevice(Device):
    """Computes chunks on one CPU thread. Its arrays are cut from one buffer, which each chunk reuses."""

    def __init__(self, buffer_bytes: int, *, skips_gaps: bool = False) -> None:
        self._skips_gaps = skips_gaps
        self._buffer = system.untouched_buffer(buffer_bytes)
        self._used_bytes = 0
        self._mapped_bytes = 0
        self._windows = contextlib.ExitStack()
        self._watched: list[tuple[HostArray, Observer]] = []
        self._precomputed = {}

    def process(self, chunk: Chunk, schedule: Schedule) -> None:
        """Computes a chunk and delivers it."""
        producer = chunk.task.producer
        with self._start(schedule.precomputed_for(chunk)):
            result = evaluate(producer, chunk.region, self)
            for array, observe in self._watched:
                observe(array, chunk.task.findings)
            schedule.complete(chunk, as_arrays(producer, result))

    def _start(self, precomputed: Mapping[Precomputed, Any]) -> contextlib.ExitStack:
        """Begins a chunk. Its mapped windows stay valid until the returned stack closes."""
        self._used_bytes = 0
        self._mapped_bytes = 0
        self._watched = []
        self._precomputed = precomputed
        return self._windows

    def run(self, kernel_name: str, /, *arguments: Any) -> None:
        run_kernel(kernel_name, *arguments)

    def empty(self, shape: Shape, dtype: DType) -> Array:
        return self._allocate(shape, dtype.carrier)

    def zeros(self, shape: Shape, dtype: DType) -> Array:
        array = self.empty(shape, dtype)
        array.fill(0)
        return array

    def copy(self, target: Array, source: Array) -> None:
        np.copyto(target, source, casting="no")

    def contiguous(self, array: Array) -> Array:
        if array.flags.c_contiguous:
            return array
        out = self._allocate(array.shape, array.dtype)
        self.copy(out, array)
        return out

    def permute(self, array: Array, axes: Sequence[int]) -> Array:
        rank = array.ndim
        swaps_last_two = list(axes) == [*range(rank - 2), rank - 1, rank - 2]
        if not swaps_last_two or array.itemsize > 4:
            return self.contiguous(array.transpose(axes))
        *lead, rows, columns = array.shape
        out = self._allocate((*lead, columns, rows), array.dtype)
        bits = f"u{array.itemsize}"
        self.run(
            "dense.transpose",
            array.reshape(-1, rows, columns).view(bits),
            out.reshape(-1, columns, rows).view(bits),
        )
        return out

    def reinterpret(self, array: Array, dtype: DType) -> Array:
        return array.view(dtype.carrier)

    def upload(self, array: HostArray) -> Array:
        return self.contiguous(array)

    def read(self, node: Stored, region: Region) -> Array:
        size = volume(region) * node.dtype.itemsize
        if self._mapped_bytes + size <= MAPPED_PER_THREAD:
            view = node.view(region, self._windows)
            if view is not None:
                self._mapped_bytes += size
                return view
        out = self.empty(extents(region), node.dtype)
        if self._skips_gaps:
            node.read_exactly_into(region, out)
        else:
            node.read_into(region, out)
        return out

    def watch(self, array: Array, observe: Observer) -> None:
        self._watched.append((array, observe))

    def _allocate(self, shape: Shape, carrier: np.dtype[Any]) -> HostArray:
        start = self._used_bytes
        size = math.prod(shape) * carrier.itemsize
        if start + size > len(self._buffer):
            return np.empty(shape, carrier)
        self._used_bytes += size + -size % _CACHE_LINE
        return np.ndarray(shape, carrier, self._buffer, start)


class _WarmUp(CpuDevice):
    """Runs each of a job's chains once on made-up data, which reads nothing and loads its kernels."""

    is_warm_up = True

    def warm_up(self, census: ProducerCensus) -> None:
        warmed_up = set()
        for producer in census.examples:
            links = list(chain(producer))
            if any(link.uses_torch for link in links):
                continue  # The user's own function is never called on made-up data.
            recipe = tuple((type(link), getattr(link, "dtype", None)) for link in links)
            if recipe in warmed_up or not any(link.kernels for link in links):
                continue
            warmed_up.add(recipe)
            with self._start({}), contextlib.suppress(RefusedError):
                evaluate(producer, smallest_region(producer), self)

    def read(self, node: Stored, region: Region) -> Array:
        return self.zeros(extents(region), node.dtype)

    def statistic(self, node: Statistic) -> HostArray:
        return np.ones(node.shape, node.dtype.carrier)

    def stage(self, node: Stage) -> Stored:
        return node.stand_in


class _CacheCheck(_WarmUp):
    """A warm-up that runs no kernel, and only notes whether one has never been compiled."""

    must_compile = False

    def run(self, kernel_name: str, /, *arguments: Any) -> None:
        self.must_compile = self.must_compile or not kernel(kernel_name).is_compiled(*arguments)

    def empty(self, shape: Shape, dtype: DType) -> Array:
        # The cap is not settled yet, and a row may be larger than it. Pages that are not touched cost nothing.
        return np.zeros(shape, dtype.carrier)

    zeros = empty


def load_kernels(census: ProducerCensus) -> None:
    """Compiles a job's kernels before its buffers fill, so that the compiler does not add to them."""
    _WarmUp(0).warm_up(census)


def with_room_to_compile(limits: Limits, census: ProducerCensus) -> Limits:
    """Makes the cap cover the compiler's process too, if one of the job's kernels needs it."""
    if least_chunk_bytes(census.examples) > _LARGEST_WARM_UP:
        return replace(limits, floor=_COMPILER)  # Finding out could itself pass the cap.
    check = _CacheCheck(0)
    check.warm_up(census)
    if check.must_compile:
        return replace(limits, floor=_COMPILER)
    return limits


class CpuExecutor(Executor):
    device = "cpu"

    def __init__(self, census: ProducerCensus, budget: Budget, reason: str) -> None:
        self._census = census
        self.budget = budget
        self.reason = reason

    def workers(self, schedule: Schedule) -> list[Callable[[], None]]:
        def work() -> None:
            device = CpuDevice(with_slack(self.budget.chunk_bytes), skips_gaps=self.budget.skips_gaps)
            while chunk := schedule.take():
                device.process(chunk, schedule)

        load_kernels(self._census)
        return [work] * self.budget.threads
