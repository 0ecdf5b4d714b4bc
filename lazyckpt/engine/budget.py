"""Divides a memory cap between what a job always holds and the chunks of its threads."""

import sys
from dataclasses import dataclass, replace

from lazyckpt.engine.census import ProducerCensus
from lazyckpt.engine.chunking import Chunker, least_chunk_bytes
from lazyckpt.engine.options import RunOptions, SaveOptions
from lazyckpt.errors import RefusedError
from lazyckpt.storage import system
from lazyckpt.storage.sizes import GIB, MIB, format_memory, parse_size

MAPPED_PER_THREAD = 8 * MIB
"""A chunk's reads beyond this are copied into the thread's own buffer, not mapped."""

ALWAYS_REMEMBERED = 4
"""How many of the latest statistics a run keeps, whatever their size."""

_BOOKKEEPING = 12 * MIB
_SHARED_BLOCKS = 6 * MIB  # From which small remote reads are served.
# Measured costs of libraries that are loaded only once a job needs them.
_LINKER, _TORCH = 56 * MIB, 280 * MIB
_LOCAL_CHUNK, _REMOTE_CHUNK, _LARGEST_CHUNK = 4 * MIB + MIB // 4, 8 * MIB + MIB // 2, 128 * MIB
_MOST_THREADS, _CONNECTIONS = 32, 16
_LARGEST_DEFAULT_CAP = 2 * GIB


@dataclass(frozen=True)
class Limits:
    """What the user allows a job to use."""

    max_memory: int | None = None
    threads: int | None = None
    device: str = "cpu"
    max_device_memory: int | None = None
    whole_process: bool = False
    """Whether the cap also covers what the process held before the job, as it does for the command."""
    floor: int = 0
    """What a helper process of the job needs. The cap has to cover that too."""


def run_limits(options: RunOptions) -> Limits:
    """The limits of a run on the CPU. Refuses a value that makes no sense."""
    threads = options["threads"]
    if threads is not None and (type(threads) is not int or threads < 1):
        raise RefusedError(f"threads: expected a whole number from 1 up, found {threads!r}.")
    max_memory = _parse_cap(options["max_memory"], "max_memory")
    return Limits(max_memory, threads, whole_process=options["whole_process"])


def save_limits(options: SaveOptions) -> Limits:
    """The limits of a save, which may use GPUs."""
    return replace(
        run_limits(options),
        device=str(options["device"]).strip().lower(),
        max_device_memory=_parse_cap(options["max_device_memory"], "max_device_memory"),
    )


def _parse_cap(size: int | str | None, option: str) -> int | None:
    return None if size is None else parse_size(size, option)


@dataclass(frozen=True)
class Budget:
    cap: int
    least: int
    """The smallest cap under which this job runs."""
    peak: int
    """The most that the job is expected to hold."""
    threads: int
    chunker: Chunker
    chunk_bytes: int
    """What the largest chunk holds."""


def thread_bytes(chunk_bytes: int, remote: bool = False) -> int:
    """A thread's buffer with room for uneven chunks, its mapped windows, its stack and its connection."""
    return chunk_bytes * 9 // 8 + min(chunk_bytes, MAPPED_PER_THREAD) + (MIB if remote else MIB // 4)


def fixed_bytes(census: ProducerCensus, limits: Limits, reserved: int) -> int:
    """What a job holds whatever its chunks are. `reserved` is what its caller adds to that."""
    links = list(census.links())
    fixed = _BOOKKEEPING + reserved + 2 * census.partial_bytes + ALWAYS_REMEMBERED * census.largest_statistic
    if census.remote:
        fixed += _SHARED_BLOCKS
    if any(link.kernels for link in links) and "llvmlite.binding" not in sys.modules:
        fixed += _LINKER
    if any(link.uses_torch for link in links) and "torch" not in sys.modules:
        fixed += _TORCH
    return fixed + (system.resident_bytes() if limits.whole_process else 0)


def default_cap() -> int:
    return min(system.available_bytes() // 2, _LARGEST_DEFAULT_CAP)


def settle_cap(limits: Limits, least: int) -> tuple[int, int]:
    """The cap in force, and the least to suggest. Refuses a cap below `least`."""
    least = max(least, limits.floor, system.peak_resident_bytes() if limits.whole_process else 0)
    # The process's own size varies a little from run to run, and the suggestion has to work next time.
    suggested = -(-least // MIB) * MIB + 4 * MIB
    cap = limits.max_memory
    if cap is None:
        room = system.available_bytes() + (system.resident_bytes() if limits.whole_process else 0)
        if room < least:
            raise RefusedError(
                f"This job needs {format_memory(suggested)} of memory, but only {format_memory(room)} is free. "
                "Free some, or set max_memory (--max-memory) to run regardless."
            )
        cap = max(least, min(room // 2, _LARGEST_DEFAULT_CAP))
    if cap < least:
        raise RefusedError(
            f"max_memory is {format_memory(cap)}, but this job needs at least {format_memory(suggested)}. "
            "Raise max_memory (--max-memory)."
        )
    return cap, suggested


def make_budget(census: ProducerCensus, limits: Limits, reserved: int = 0) -> Budget:
    remote, least_chunk = census.remote, least_chunk_bytes(census.examples)
    fixed = fixed_bytes(census, limits, reserved)
    cap, least = settle_cap(limits, fixed + thread_bytes(max(least_chunk, MIB // 4), remote))

    room, target = cap - fixed, _REMOTE_CHUNK if remote else _LOCAL_CHUNK
    wanted = limits.threads or min(_MOST_THREADS, max(system.core_count(), _CONNECTIONS if remote else 1))
    threads = max(1, min(wanted, room // thread_bytes(max(least_chunk, target // 2), remote)))
    limit = _LARGEST_CHUNK
    while limit > least_chunk and threads * thread_bytes(limit, remote) > room:
        limit = limit * 15 // 16
    chunker = Chunker(target, max(limit, least_chunk))
    largest = max([chunker.target, *(chunker.tiling(producer).memory for producer in census.examples)])
    return Budget(cap, least, min(cap, fixed + threads * thread_bytes(largest, remote)), threads, chunker, largest)
