"""Sizes the ring of slots so that it fits the cap on the host, and the cap on each GPU."""

import sys
from dataclasses import dataclass, replace

from lazyckpt.engine.budget import Budget, Limits, fixed_bytes, settle_cap, thread_bytes
from lazyckpt.engine.census import ProducerCensus
from lazyckpt.engine.chunking import Chunker, least_chunk_bytes
from lazyckpt.engine.gpu.backend import UnusableError
from lazyckpt.graph.regions import ceil_div
from lazyckpt.storage import system
from lazyckpt.storage.sizes import KIB, MIB, format_memory

# Estimates of host memory: a GPU build of torch, Triton, its compiler at work, and the driver's state for each GPU.
_TORCH, _TRITON, _COMPILER, _CONTEXT = 640 * MIB, 128 * MIB, 256 * MIB, 320 * MIB
_TARGET_CHUNK, _LARGEST_CHUNK = 8 * MIB + MIB // 2, 128 * MIB
_MOST_THREADS = 32
# While a chunk is uploaded, computed or downloaded its thread sleeps, and another can use the core.
_STAGES = 3
# torch takes device memory in steps, and rounds a modest request up to a whole segment.
_DEVICE_STEP, _DEVICE_SEGMENT = 2 * MIB, 20 * MIB


def slot_bytes(chunk_bytes: int) -> int:
    """With room for uneven chunks."""
    return (chunk_bytes * 9 // 8 // (4 * KIB) + 2) * 4 * KIB


def pinned_bytes(size: int) -> int:
    """torch rounds pinned memory up to a power of two."""
    return 1 << (size - 1).bit_length()


def device_bytes(size: int) -> int:
    return max(_DEVICE_SEGMENT, size + -size % _DEVICE_STEP)


def runtime_bytes(gpu_count: int) -> int:
    return (0 if "torch" in sys.modules else _TORCH) + _TRITON + _COMPILER + gpu_count * _CONTEXT


@dataclass(frozen=True)
class HostRoom:
    """The cap on the host. Settled before torch is imported, since that alone could break it."""

    cap: int
    least: int
    fixed: int
    """Held whatever the chunks are, with one GPU."""
    gpu_count: int
    """How many GPUs the cap has room for."""
    expected_resident: int
    """What the process should hold once torch and one GPU have started."""

    @classmethod
    def settle(cls, census: ProducerCensus, limits: Limits, reserved: int, gpu_count: int) -> "HostRoom":
        """Refuses a cap that is too small for `gpu_count` GPUs."""
        fixed = fixed_bytes(census, limits, reserved + runtime_bytes(1))
        chunk = max(least_chunk_bytes(census.examples), MIB)
        cap, least = settle_cap(limits, fixed + _growth(gpu_count, gpu_count, chunk, census.remote))
        # A further GPU is worth its context only if full-sized chunks still keep every stage busy.
        chunk = max(chunk, _TARGET_CHUNK)
        counts = range(gpu_count + 1, _MOST_THREADS + 1)
        gpu_count += sum(fixed + _growth(count, count * _STAGES, chunk, census.remote) <= cap for count in counts)
        return cls(cap, least, fixed, gpu_count, system.resident_bytes() + runtime_bytes(1) - _COMPILER)

    def measured(self, gpu_count: int) -> "HostRoom":
        """Once the GPUs have started: whatever they took beyond the estimate comes out of the buffers."""
        excess = max(0, system.resident_bytes() - self.expected_resident - (gpu_count - 1) * _CONTEXT)
        excess += -excess % MIB
        return replace(self, least=self.least + excess, fixed=self.fixed + excess)


def _growth(gpu_count: int, threads: int, chunk_bytes: int, remote: bool) -> int:
    """Each thread has a slot of the ring, and a buffer of its own for what stays on the CPU."""
    ring = pinned_bytes(threads * slot_bytes(chunk_bytes))
    return (gpu_count - 1) * _CONTEXT + ring + threads * thread_bytes(chunk_bytes, remote)


def make_gpu_budget(census: ProducerCensus, limits: Limits, room: HostRoom, gpu_count: int, device_cap: int) -> Budget:
    remote, least_chunk = census.remote, least_chunk_bytes(census.examples)
    if (least := device_bytes(slot_bytes(least_chunk))) > device_cap:
        raise UnusableError(
            f"it needs {format_memory(least)} on each GPU, and max_device_memory (--max-device-memory) "
            f"or what is free allows {device_cap // MIB}MiB"
        )

    def peak(threads: int, chunk_bytes: int) -> int:
        return room.fixed + _growth(gpu_count, threads, chunk_bytes, remote)

    def fits(threads: int, chunk_bytes: int) -> bool:
        on_device = device_bytes(ceil_div(threads, gpu_count) * slot_bytes(chunk_bytes))
        return on_device <= device_cap and peak(threads, chunk_bytes) <= room.cap

    threads = limits.threads or min(_MOST_THREADS, system.core_count() + _STAGES * gpu_count)
    while threads > gpu_count and not fits(threads, max(least_chunk, _TARGET_CHUNK // 2)):
        threads -= 1
    limit = _LARGEST_CHUNK
    while limit > least_chunk and not fits(threads, limit):
        limit = limit * 15 // 16
    if not fits(threads, max(limit, least_chunk)):
        raise UnusableError(f"max_memory (--max-memory) would have to be {format_memory(room.least)}")
    chunker = Chunker(_TARGET_CHUNK, max(limit, least_chunk))
    largest = max((chunker.tiling(producer).memory for producer in census.examples), default=0)
    return Budget(room.cap, room.least, peak(threads, largest), threads, chunker, largest)
