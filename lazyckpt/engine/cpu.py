"""Computes chunks on CPU threads."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lazyckpt.engine.budget import MAPPED_PER_THREAD, Budget, Limits
from lazyckpt.engine.census import ProducerCensus
from lazyckpt.engine.chunking import smallest_region
from lazyckpt.engine.executor import Executor
from lazyckpt.engine.schedule import Chunk, Schedule
from lazyckpt.errors import JobError, RefusedError
from lazyckpt.graph.device import Array, Device, Findings, HostArray
from lazyckpt.graph.dtypes import DType
from lazyckpt.graph.evaluate import chain, evaluate
from lazyckpt.graph.node import Joint, Statistic
from lazyckpt.graph.regions import Region, Shape, extents, volume
from lazyckpt.graph.stored import Stored
from lazyckpt.storage import system
from lazyckpt.storage.sizes import MIB
from lazyckpt_kernels.cpu import CompileError, kernel

_CACHE_LINE = 64
_COMPILER = 192 * MIB


class CpuDevice(Device):
    """One thread's device. Its arrays are cut from one buffer, which each chunk uses afresh."""

    def __init__(self, buffer_bytes: int) -> None:
        self._buffer = system.untouched_buffer(buffer_bytes)
        self._used = self._mapped = 0
        self._windows = contextlib.ExitStack()
        self._watched: list[tuple[HostArray, Callable[[HostArray, Findings], None]]] = []
        self._statistics: Callable[[Statistic], HostArray]

    def process(self, chunk: Chunk, schedule: Schedule) -> None:
        producer = chunk.task.producer
        values = schedule.statistics_for(chunk)
        with self._start(values.__getitem__):
            result = evaluate(producer, chunk.region, self)
            for array, observe in self._watched:
                observe(array, chunk.task.findings)
            schedule.complete(chunk, result if isinstance(producer, Joint) else (result,))

    def _start(self, statistics: Callable[[Statistic], HostArray]) -> contextlib.ExitStack:
        self._used = self._mapped = 0
        self._watched, self._statistics = [], statistics
        return self._windows

    def run(self, kernel_name: str, /, *arguments: Any) -> None:
        try:
            kernel(kernel_name)(*arguments)
        except CompileError as error:
            raise JobError(str(error)) from error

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
        if list(axes) != [*range(rank - 2), rank - 1, rank - 2] or array.itemsize > 4:
            return self.contiguous(array.transpose(axes))
        *lead, rows, columns = array.shape
        out, bits = self._allocate((*lead, columns, rows), array.dtype), f"u{array.itemsize}"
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
        if self._mapped + size <= MAPPED_PER_THREAD and (view := node.view(region, self._windows)) is not None:
            self._mapped += size
            return view
        out = self.empty(extents(region), node.dtype)
        node.read_into(region, out)
        return out

    def statistic(self, node: Statistic) -> HostArray:
        return self._statistics(node)

    def watch(self, array: Array, observe: Callable[[HostArray, Findings], None]) -> None:
        self._watched.append((array, observe))

    def _allocate(self, shape: Shape, carrier: np.dtype[Any]) -> HostArray:
        start, size = self._used, math.prod(shape) * carrier.itemsize
        if start + size > len(self._buffer):
            return np.empty(shape, carrier)
        self._used += size + -size % _CACHE_LINE
        return np.ndarray(shape, carrier, self._buffer, start)


class _Rehearsal(CpuDevice):
    """Runs each of a job's chains once on zeros, which reads nothing and loads its kernels."""

    def rehearse(self, census: ProducerCensus) -> None:
        seen = set()
        for producer in census.examples:
            links = list(chain(producer))
            recipe = tuple((type(link), getattr(link, "dtype", None)) for link in links)
            # The user's own function is never called on made-up data.
            if recipe in seen or not any(link.kernels for link in links) or any(link.uses_torch for link in links):
                continue
            seen.add(recipe)
            with self._start(lambda node: np.ones(node.shape, node.dtype.carrier)), contextlib.suppress(RefusedError):
                evaluate(producer, smallest_region(producer), self)

    def read(self, node: Stored, region: Region) -> Array:
        return self.zeros(extents(region), node.dtype)


class _CacheCheck(_Rehearsal):
    must_compile = False

    def run(self, kernel_name: str, /, *arguments: Any) -> None:
        self.must_compile = self.must_compile or not kernel(kernel_name).is_compiled(*arguments)

    def empty(self, shape: Shape, dtype: DType) -> Array:
        return np.zeros(shape, dtype.carrier)


def load_kernels(census: ProducerCensus) -> None:
    """Compiles what a job needs before its buffers fill, so that their memory and the compiler's do not add up."""
    _Rehearsal(0).rehearse(census)


def with_room_to_compile(limits: Limits, census: ProducerCensus) -> Limits:
    """Makes the cap cover the compiler's process too, if a kernel of this job has never been compiled."""
    check = _CacheCheck(0)
    check.rehearse(census)
    return replace(limits, floor=_COMPILER) if check.must_compile else limits


class CpuExecutor(Executor):
    device = "cpu"

    def __init__(self, census: ProducerCensus, budget: Budget, reason: str) -> None:
        self._census, self.budget, self.reason = census, budget, reason

    def workers(self, schedule: Schedule) -> list[Callable[[], None]]:
        def work() -> None:
            device = CpuDevice(self.budget.chunk_bytes * 9 // 8)
            while chunk := schedule.take():
                device.process(chunk, schedule)

        load_kernels(self._census)
        return [work] * self.budget.threads
