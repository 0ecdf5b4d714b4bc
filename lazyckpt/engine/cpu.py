"""Computes chunks on CPU threads."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from lazyckpt.engine.budget import Budget, Limits, with_slack
from lazyckpt.engine.census import ProducerCensus
from lazyckpt.engine.progress import stage
from lazyckpt.engine.schedule import Executor, Schedule
from lazyckpt.errors import RefusedError
from lazyckpt.graph.chunking import least_chunk_bytes, smallest_region
from lazyckpt.graph.cpu import CpuDevice
from lazyckpt.graph.device import Array, HostArray
from lazyckpt.graph.dtypes import DType
from lazyckpt.graph.evaluate import chain, evaluate
from lazyckpt.graph.node import Statistic
from lazyckpt.graph.regions import Region, Shape, extents
from lazyckpt.graph.stages import Stage
from lazyckpt.graph.stored import Stored
from lazyckpt.storage import system
from lazyckpt.storage.sizes import MIB
from lazyckpt_kernels.cpu import compile_together, kernel

_COMPILER = 192 * MIB
_LARGEST_WARM_UP = 64 * MIB


class _WarmUp(CpuDevice):
    """A CPU device that runs each kind of operation once on dummy data, to load its kernels in advance."""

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
            self._start({})
            with contextlib.suppress(RefusedError):
                evaluate(producer, smallest_region(producer), self)

    def read(self, node: Stored, region: Region) -> Array:
        return self.zeros(extents(region), node.dtype)

    def statistic(self, node: Statistic) -> HostArray:
        return np.ones(node.shape, node.dtype.carrier)

    def stage(self, node: Stage) -> Stored:
        return node.stand_in


class _CacheCheck(_WarmUp):
    """A dry-run CPU device that runs no kernel, and only notes the calls whose kernels still have to be compiled."""

    def __init__(self) -> None:
        super().__init__(0)
        self.uncompiled: list[tuple[str, tuple[Any, ...]]] = []

    def run(self, kernel_name: str, /, *arguments: Any) -> None:
        if not kernel(kernel_name).is_compiled(*arguments):
            self.uncompiled.append((kernel_name, arguments))

    def empty(self, shape: Shape, dtype: DType) -> Array:
        # The cap is not settled yet, and a row may be larger than it. Pages that are not touched cost nothing.
        return np.zeros(shape, dtype.carrier)

    zeros = empty


def _uncompiled_calls(census: ProducerCensus) -> list[tuple[str, tuple[Any, ...]]]:
    check = _CacheCheck()
    check.warm_up(census)
    return check.uncompiled


def load_kernels(census: ProducerCensus, spare_bytes: int = 0) -> None:
    """Compiles or loads a job's CPU kernels up front, so that the compiler's memory does not add to the buffers'.

    Several compilers run at once if `spare_bytes` of memory cover them.
    """
    with stage("Compiling kernels"):
        if spare_bytes >= 2 * _COMPILER and (calls := _uncompiled_calls(census)):
            # More than the cores, since some kernels take far longer than others.
            compile_together(calls, min(spare_bytes // _COMPILER, 2 * system.core_count()))
        _WarmUp(0).warm_up(census)


def with_room_to_compile(limits: Limits, census: ProducerCensus) -> Limits:
    """Raises the least memory cap to cover the kernel compiler, if a kernel may not be compiled yet."""
    if least_chunk_bytes(census.examples) > _LARGEST_WARM_UP:
        return replace(limits, floor=_COMPILER)  # Finding out could itself pass the cap.
    if _uncompiled_calls(census):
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
                schedule.compute_on(device, chunk)

        load_kernels(self._census, self.budget.cap - self.budget.peak)
        return [work] * self.budget.threads
