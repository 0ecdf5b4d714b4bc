"""Sizes the GPU pipeline's buffers to fit the cap on the host, and the cap on each GPU."""

import sys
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

# The room that must be free before a library starts. What it then takes is measured, and only that counts afterwards.
_LIBRARIES = {"torch": 640 * MIB, "triton": 128 * MIB}
_CONTEXT = 320 * MIB  # The driver's state for each GPU.
_COMPILER = 256 * MIB  # Triton's. It runs at any time, so this stays set aside.
KERNEL_LIBRARY_BYTES = _LIBRARIES["triton"] + _COMPILER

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


class HostBudget:
    """The host memory of a GPU job, which is measured as its libraries and GPUs start.

    Each of them starts only if the cap has room for an estimate of it, beside what the earlier ones really took.
    """

    def __init__(self, census: ProducerCensus, limits: Limits, reserved: int) -> None:
        self._census = census
        self._limits = limits
        self._reserved = reserved
        self._resident_before = system.resident_bytes()
        self._least_chunk = least_chunk_bytes(census.examples)
        self._cap = self._least = 0

    @property
    def reserved(self) -> int:
        """The caller's own memory, and what has been started so far unless the process's size counts that."""
        taken = 0 if self._limits.whole_process else max(0, system.resident_bytes() - self._resident_before)
        return self._reserved + ceil_div(taken, MIB) * MIB

    def require_room_for_everything(self, threads: int) -> None:
        """Refuses a cap under which the libraries, as estimated, would leave too little for so many threads."""
        self._require(_library_bytes() + _CONTEXT + self._working_bytes(threads, _TARGET_CHUNK // 2))

    def require_room_for_libraries(self, gpu_count: int) -> None:
        self._require(_library_bytes(), later=gpu_count * _CONTEXT + self._working_bytes(gpu_count, MIB))

    def require_room_for_context(self, started: int, gpu_count: int) -> None:
        self._require(_CONTEXT, later=(gpu_count - started - 1) * _CONTEXT + self._working_bytes(gpu_count, MIB))

    def has_room_for_another_gpu(self, started: int) -> bool:
        """A further GPU is worth its context only if full-sized chunks still keep every stream busy."""
        return self._held() + _CONTEXT + self._working_bytes((started + 1) * _STREAMS, _TARGET_CHUNK) <= self._cap

    def divide(self, gpu_count: int, device_cap: int) -> Budget:
        """Chooses the thread count and chunk size that fit the host's memory cap, and `device_cap` on each GPU."""
        census, least_chunk = self._census, self._least_chunk
        least_on_device = device_bytes(slot_bytes(least_chunk))
        if least_on_device > device_cap:
            raise too_little_on_device(least_on_device, device_cap)
        working = self._working_bytes(gpu_count, MIB)
        held = self._require(working)
        for_stages = stage_memory(census, self._cap - held - working)

        def peak(threads: int, chunk_bytes: int) -> int:
            return held + for_stages + self._working_bytes(threads, chunk_bytes)

        def fits(threads: int, chunk_bytes: int) -> bool:
            on_device = device_bytes(ceil_div(threads, gpu_count) * slot_bytes(chunk_bytes))
            return on_device <= device_cap and peak(threads, chunk_bytes) <= self._cap

        threads = self._limits.threads or min(MOST_THREADS, system.core_count() + _STREAMS * gpu_count)
        while threads > gpu_count and not fits(threads, max(least_chunk, _TARGET_CHUNK // 2)):
            threads -= 1
        chunker = Chunker(_TARGET_CHUNK, largest_fitting_chunk(least_chunk, partial(fits, threads)))
        chunk_bytes = chunker.largest_chunk_bytes(census.examples)
        stages_on_disk = for_stages < census.stage_bytes
        return Budget(self._cap, self._least, peak(threads, chunk_bytes), threads, chunker, chunk_bytes, stages_on_disk)

    def _held(self) -> int:
        return fixed_bytes(self._census, self._limits, self.reserved)

    def _require(self, more: int, later: int = 0) -> int:
        """Refuses a cap without room for `more` bytes, naming one that also covers `later`. Returns the bytes held."""
        held = self._held()
        is_short = self._limits.max_memory is not None and held + more > self._limits.max_memory
        self._cap, least = settle_cap(self._limits, held + more + later * is_short)
        self._least = max(self._least, least)
        return held

    def _working_bytes(self, threads: int, chunk_bytes: int) -> int:
        """The host memory that is yet to come once all has started: Triton's compiler, pinned and plain buffers."""
        chunk_bytes = max(chunk_bytes, self._least_chunk)
        ring = pinned_bytes(threads * slot_bytes(chunk_bytes))
        return _COMPILER + ring + threads * thread_bytes(chunk_bytes, remote=self._census.remote)


def too_little_on_device(needed: int, allowed: int) -> UnusableError:
    return UnusableError(
        f"it needs {format_memory(ceil_div(needed, MIB) * MIB)} on each GPU, and max_device_memory "
        f"(--max-device-memory) or what is free allows {allowed // MIB}MiB"
    )


def _library_bytes() -> int:
    return sum(size for name, size in _LIBRARIES.items() if name not in sys.modules)
