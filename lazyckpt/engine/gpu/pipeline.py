"""Moves chunks through GPUs.

Each thread owns one slot of a ring of pinned buffers. It reads a chunk into the slot, queues it on its GPU's three
streams, sleeps until the download ends, and writes the result. So the stages of different chunks overlap, and a
thread never waits for a statistic or for the destination while it holds work that others need.
"""

import contextlib
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from lazyckpt.engine.budget import Budget, with_slack
from lazyckpt.engine.census import ProducerCensus
from lazyckpt.engine.cpu import load_kernels
from lazyckpt.engine.gpu.backend import Gpu
from lazyckpt.engine.gpu.memory import pinned_bytes, slot_bytes
from lazyckpt.engine.gpu.proving import Proofs, same_bytes
from lazyckpt.engine.gpu.recording import DoesNotFitError, Recording, Slot
from lazyckpt.engine.gpu.routing import suits_gpu
from lazyckpt.engine.schedule import Chunk, Executor, Schedule
from lazyckpt.errors import some
from lazyckpt.graph.cpu import CpuDevice
from lazyckpt.graph.device import Findings, HostArray
from lazyckpt.graph.dtypes import FLOAT16, FLOAT32, FLOAT64, DType
from lazyckpt.graph.evaluate import Computed, as_arrays, chain, evaluate
from lazyckpt.graph.node import Precomputed

_COMPARED_AT_ONCE = 1 << 16


class Lane:
    """One GPU's upload, compute and download streams, which its threads share."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.label = gpu.label
        self._streams = gpu.stream(), gpu.stream(), gpu.stream()
        self._queueing = threading.Lock()

    def run(self, recording: Recording) -> None:
        """Uploads, computes and downloads one chunk on the GPU. Even on failure, it waits for the streams to end."""
        upload, compute, download = self._streams
        try:
            with self._queueing:
                recording.upload_on(upload)
                compute.wait(upload.record())
                recording.compute_on(compute)
                download.wait(compute.record())
                recording.download_on(download)
                downloaded = download.record()
            downloaded.synchronize()
        except Exception:
            for stream in self._streams:
                with contextlib.suppress(Exception):
                    stream.record().synchronize()
            raise


class _CheckingCpu(CpuDevice):
    """A CPU device that computes the chunks a GPU cannot, and recomputes GPU results to verify them."""

    def agrees(self, chunk: Chunk, precomputed: Mapping[Precomputed, Any], recording: Recording) -> bool:
        """Recomputes a chunk on the CPU, and says whether its bytes and error flags equal those from the GPU."""
        producer = chunk.task.producer
        self._start(precomputed)
        computed: Computed = {}
        results = as_arrays(producer, evaluate(producer, chunk.region, self, computed))
        # This raises for data that a kernel refuses, where the results need not match.
        for array, observe in self._watched:
            observe(array, Findings())

        for ours, theirs in zip(results, recording.results, strict=True):
            if not same_bytes(ours, theirs):
                return False
        for key, (theirs, dtype) in recording.intermediates.items():
            if not _same_but_for_nan(computed[key], theirs, dtype):
                return False
        watched = zip(self._watched, recording.watched, strict=True)
        return all(_same_finding(ours, theirs) for (ours, _), (theirs, _) in watched)


def _same_finding(left: HostArray, right: HostArray) -> bool:
    """Whether a CPU's and a GPU's diagnostic arrays (error flags or sums) agree, up to float rounding."""
    if left.dtype.kind != "f":
        return same_bytes(left, right)
    totals = left.sum(axis=-1)
    return np.allclose(totals, right.sum(axis=-1), rtol=0, atol=1e-9 * np.abs(totals).max(), equal_nan=True)


def _same_but_for_nan(left: HostArray, right: HostArray, dtype: DType) -> bool:
    if dtype not in (FLOAT16, FLOAT32, FLOAT64):
        return same_bytes(left, right)
    # In pieces, so that the masks stay small beside the chunk.
    count = left.size // _COMPARED_AT_ONCE + 1
    ours = np.array_split(left.reshape(-1).view(dtype.numpy), count)
    theirs = np.array_split(right.reshape(-1).view(dtype.numpy), count)
    return all(map(_same_numbers, ours, theirs))


def _same_numbers(left: HostArray, right: HostArray) -> bool:
    numbers = ~(np.isnan(left) & np.isnan(right))
    return same_bytes(left[numbers], right[numbers])


class GpuExecutor(Executor):
    """Computes chunks on GPUs. A fault ends the job if they were `required`, and otherwise the CPU takes over."""

    def __init__(
        self, census: ProducerCensus, budget: Budget, gpus: Sequence[Gpu], reason: str, *, required: bool
    ) -> None:
        self._census = census
        self.budget = budget
        self.reason = reason
        self._proofs = Proofs(required=required)
        self._gpus = gpus[: budget.threads]
        self.device = "cuda:" + ",".join(gpu.label.removeprefix("cuda:") for gpu in self._gpus)

    def workers(self, schedule: Schedule) -> list[Callable[[], None]]:
        load_kernels(self._census)
        try:
            with torch.inference_mode(mode=False):  # Other threads could not write to the caller's inference tensors.
                ring = self._make_ring()
        except Exception as error:
            self._proofs.give_up(f"{self.device} could not start", error)
            return [partial(self._work, schedule, None)] * self.budget.threads
        return [partial(self._work, schedule, place) for place in ring]

    def _make_ring(self) -> list[tuple[Lane, Slot]]:
        """Allocates a pinned host buffer and a GPU buffer for each thread, or fewer if GPU memory runs short."""
        size = slot_bytes(self.budget.chunk_bytes)
        threads = self.budget.threads
        pinned = self._gpus[0].pin(pinned_bytes(threads * size))
        ring: list[tuple[Lane, Slot]] = []
        for number, gpu in enumerate(self._gpus):
            count = len(range(number, threads, len(self._gpus)))
            while count:
                try:
                    memory = gpu.allocate(count * size)
                    lane = Lane(gpu)
                except MemoryError:
                    count //= 2
                    continue
                for device in memory.split(size):
                    ring.append((lane, Slot(pinned[len(ring) * size :][:size], device)))
                break
        if not ring:
            raise MemoryError(f"no room for {size} bytes")
        return ring

    def _work(self, schedule: Schedule, place: tuple[Lane, Slot] | None) -> None:
        host = _CheckingCpu(with_slack(self.budget.chunk_bytes))
        while chunk := schedule.take():
            if suits_gpu(chunk.task.producer):
                if place and not self._proofs.fault and (recording := self._compute(chunk, schedule, host, *place)):
                    for array, observe in recording.watched:
                        observe(array, chunk.task.findings)
                    schedule.complete(chunk, recording.results)
                    continue
                if self._proofs.fault:
                    chunk.task.findings.warn(self._proofs.fault)
            schedule.compute_on(host, chunk)

    def _compute(
        self, chunk: Chunk, schedule: Schedule, host: _CheckingCpu, lane: Lane, slot: Slot
    ) -> Recording | None:
        """Computes a chunk on the GPU. Returns None if the CPU has to compute it instead."""
        precomputed = schedule.precomputed_for(chunk)
        try:
            recording = Recording(slot, chunk.task.producer, chunk.region, precomputed)
        except DoesNotFitError:
            return None
        calls = lane.label, *recording.calls
        with self._proofs.turn(calls) as is_unproven:
            if self._proofs.fault:
                return None
            if is_unproven:
                recording.fetch_intermediates()
            try:
                # Triton compiles as it first launches, which must not hold up the threads that share the lane.
                (Lane(lane.gpu) if is_unproven else lane).run(recording)
            except Exception as error:
                self._proofs.give_up(f"{lane.label} failed", error, recoverable=isinstance(error, MemoryError))
                return None
            if recording.holds_nan:
                return None
            if is_unproven:
                if not host.agrees(chunk, precomputed, recording):
                    names = sorted({name for link in chain(chunk.task.producer) for name in link.kernels})
                    self._proofs.give_up(f"{lane.label} did not give the CPU's bytes in {some(names, 8)}")
                    return None
                self._proofs.record(calls)
        return recording
