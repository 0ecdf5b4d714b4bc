"""Sizes the GPU pipeline's buffers to fit the cap on the host, and the cap on each GPU."""

import sys
from dataclasses import dataclass, replace
from functools import partial

from lazyckpt.engine.budget import (
    MOST_THREADS,
    Budget,
    Limits,
    fixed_bytes,
    largest_fitting_chunk,
    settle_cap,
    stage_memory,
    thread_bytes,
    with_slack,
)
from lazyckpt.engine.census import ProducerCensus
from lazyckpt.engine.gpu.backend import UnusableError
from lazyckpt.graph.chunking import Chunker, least_chunk_bytes
from lazyckpt.graph.regions import ceil_div
from lazyckpt.storage import system
from lazyckpt.storage.sizes import KIB, MIB, format_memory

# Estimates of host memory.
_TORCH = 640 * MIB  # A build for GPUs.
_TRITON = 128 * MIB
_COMPILER = 256 * MIB  # Triton's, at work.
_CONTEXT = 320 * MIB  # The driver's state for each GPU.

_TARGET_CHUNK = 8 * MIB + MIB // 2
_PAGE = 4 * KIB
# While a chunk is uploaded, computed or downloaded its thread sleeps, and another can use the core.
_STREAMS = 3
# torch takes device memory in steps, and rounds a modest request up to a whole segment.
_DEVICE_STEP = 2 * MIB
_DEVICE_SEGMENT = 20 * MIB


def slot_bytes(chunk_bytes: int) -> int:
    """The size of one thread's buffer for chunks of this size, in whole pages."""
    return (with_slack(chunk_bytes) // _PAGE + 2) * _PAGE


def pinned_bytes(size: int) -> int:
    """The pinned memory that torch takes for `size` bytes: the next power of two."""
    return 1 << (size - 1).bit_length()


def device_bytes(size: int) -> int:
    """What torch takes from a GPU for an array of this size."""
    return max(_DEVICE_SEGMENT, ceil_div(size, _DEVICE_STEP) * _DEVICE_STEP)


def runtime_bytes(gpu_count: int) -> int:
    """The host memory that starting this many GPUs will add to the process."""
    added = _TRITON + _COMPILER + gpu_count * _CONTEXT
    if "torch" not in sys.modules:
        added += _TORCH
    return added


@dataclass(frozen=True)
class HostBudget:
    """The host memory granted to a GPU job. It is settled before importing torch, which could pass the cap."""

    cap: int
    least: int
    fixed: int
    """The bytes that the job holds with one GPU, whatever the size of its chunks."""
    gpu_count: int
    """How many GPUs the cap has room for."""
    expected_resident: int
    """The expected resident memory of the process, once torch and one GPU have started."""
    stages_on_disk: bool

    @classmethod
    def settle(cls, census: ProducerCensus, limits: Limits, reserved: int, gpu_count: int) -> "HostBudget":
        """Plans the host memory of a GPU job. Refuses a cap that is too small for `gpu_count` GPUs."""
        fixed = fixed_bytes(census, limits, reserved + runtime_bytes(1))
        least_chunk = max(least_chunk_bytes(census.examples), MIB)
        needed = fixed + _variable_bytes(gpu_count, gpu_count, least_chunk, remote=census.remote)
        cap, least = settle_cap(limits, needed)
        for_stages = stage_memory(census, cap - needed)
        fixed += for_stages

        # A further GPU is worth its context only if full-sized chunks still keep every stream busy.
        full_chunk = max(least_chunk, _TARGET_CHUNK)
        for count in range(gpu_count + 1, MOST_THREADS + 1):
            if fixed + _variable_bytes(count, count * _STREAMS, full_chunk, remote=census.remote) <= cap:
                gpu_count = count
        expected_resident = system.resident_bytes() + runtime_bytes(1) - _COMPILER
        return cls(cap, least, fixed, gpu_count, expected_resident, stages_on_disk=for_stages < census.stage_bytes)

    def measured(self, gpu_count: int) -> "HostBudget":
        """Corrects the host memory budget by what starting the GPUs really used, as measured now."""
        expected = self.expected_resident + (gpu_count - 1) * _CONTEXT
        excess = ceil_div(max(0, system.resident_bytes() - expected), MIB) * MIB
        return replace(self, least=self.least + excess, fixed=self.fixed + excess)


def _variable_bytes(gpu_count: int, threads: int, chunk_bytes: int, *, remote: bool) -> int:
    """The host memory that grows with GPUs and threads: extra CUDA contexts, pinned buffers and CPU buffers."""
    ring = pinned_bytes(threads * slot_bytes(chunk_bytes))
    return (gpu_count - 1) * _CONTEXT + ring + threads * thread_bytes(chunk_bytes, remote=remote)


def make_gpu_budget(
    census: ProducerCensus, limits: Limits, host: HostBudget, gpu_count: int, device_cap: int
) -> Budget:
    """Chooses the thread count and chunk size that fit the host's memory cap, and `device_cap` on each GPU."""
    least_chunk = least_chunk_bytes(census.examples)
    least_on_device = device_bytes(slot_bytes(least_chunk))
    if least_on_device > device_cap:
        raise UnusableError(
            f"it needs {format_memory(least_on_device)} on each GPU, and max_device_memory (--max-device-memory) "
            f"or what is free allows {device_cap // MIB}MiB"
        )

    def peak(threads: int, chunk_bytes: int) -> int:
        return host.fixed + _variable_bytes(gpu_count, threads, chunk_bytes, remote=census.remote)

    def fits(threads: int, chunk_bytes: int) -> bool:
        on_device = device_bytes(ceil_div(threads, gpu_count) * slot_bytes(chunk_bytes))
        return on_device <= device_cap and peak(threads, chunk_bytes) <= host.cap

    threads = limits.threads or min(MOST_THREADS, system.core_count() + _STREAMS * gpu_count)
    while threads > gpu_count and not fits(threads, max(least_chunk, _TARGET_CHUNK // 2)):
        threads -= 1
    limit = largest_fitting_chunk(least_chunk, partial(fits, threads))
    if not fits(threads, limit):
        raise UnusableError(f"max_memory (--max-memory) would have to be {format_memory(host.least)}")
    chunker = Chunker(_TARGET_CHUNK, limit)
    chunk_bytes = chunker.largest_chunk_bytes(census.examples)
    return Budget(host.cap, host.least, peak(threads, chunk_bytes), threads, chunker, chunk_bytes, host.stages_on_disk)
