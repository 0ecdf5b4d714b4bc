"""Divides a memory cap between what a job always holds and the chunks of its threads."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from lazyckpt.engine.census import ProducerCensus
from lazyckpt.engine.options import RunOptions, SaveOptions
from lazyckpt.errors import RefusedError
from lazyckpt.graph.chunking import Chunker, least_chunk_bytes
from lazyckpt.graph.regions import ceil_div
from lazyckpt.hazards import Risk, allowed_risks
from lazyckpt.storage import system, watchdog
from lazyckpt.storage.sizes import GIB, MIB, format_memory, parse_size

ALWAYS_REMEMBERED = 4
"""How many of the latest statistics a run keeps cached, whatever their size."""

_BOOKKEEPING = 12 * MIB
_SHARED_BLOCKS = 6 * MIB  # From which small remote reads are served.

# Measured costs of libraries that are loaded only once a job needs them.
_LINKER = 56 * MIB
_TORCH = 280 * MIB

_SMALL_CHUNK = MIB // 4
_USUAL_CHUNK = 8 * MIB + MIB // 2
_LARGEST_CHUNK = 128 * MIB
_BESIDE_BUFFER = 16 * MIB  # The most that a chunk holds elsewhere: mapped pages, and NumPy's temporary arrays.
_CORES_PER_GROWTH = 4
_MOST_GROWTH = 4

MOST_THREADS = 32
_CONNECTIONS = 16
_LARGEST_DEFAULT_CAP = 2 * GIB


class _ProcessSize(NamedTuple):
    resident: int
    peak: int


_after_planning: _ProcessSize | None = None


class CapError(RefusedError):
    """Raised when the user's `max_memory` is too low for a job."""


@dataclass(frozen=True)
class Limits:
    """The memory, threads and device that the user allows a job to use."""

    max_memory: int | None = None
    threads: int | None = None
    device: str = "cpu"
    max_device_memory: int | None = None
    whole_process: bool = False
    """Whether the cap also covers what the process held before the job, as it does for the command."""
    floor: int = 0
    """The memory that a helper process of the job needs, which the cap has to cover too."""
    skips_gaps: bool = False
    """Whether to read a slice of columns row by row, which is slower than reading through the gaps."""
    allowed: frozenset[Risk] = frozenset()
    """The hazards that do not stop the job."""

    @property
    def cores(self) -> int:
        """How many cores the job can keep busy: those of the machine, or `threads` if that is fewer."""
        cores = system.core_count()
        return min(cores, self.threads or cores)


def run_limits(options: RunOptions) -> Limits:
    """Validates the user's memory, thread and hazard options, and turns them into `Limits` for the CPU."""
    threads = options["threads"]
    if threads is not None and (type(threads) is not int or threads < 1):
        raise RefusedError(f"threads: expected a whole number from 1 up, found {threads!r}.")
    max_memory = _parse_cap(options["max_memory"], "max_memory")
    return Limits(max_memory, threads, whole_process=options["whole_process"], allowed=allowed_risks(options["allow"]))


def save_limits(options: SaveOptions) -> Limits:
    """Turns the options of `save` into `Limits`, including the device and its memory cap."""
    return on_device(run_limits(options), options["device"], options["max_device_memory"])


def on_device(limits: Limits, device: str, max_device_memory: int | str | None) -> Limits:
    """The same limits with a device and its memory cap, as the user gave them."""
    cap = _parse_cap(max_device_memory, "max_device_memory")
    return replace(limits, device=str(device).strip().lower(), max_device_memory=cap)


def _parse_cap(size: int | str | None, option: str) -> int | None:
    return None if size is None else parse_size(size, option)


@dataclass(frozen=True)
class Budget:
    """How a job divides its memory cap: the number of threads, and the size of their chunks."""

    cap: int
    least: int
    """The smallest cap under which this job runs."""
    peak: int
    """The most memory that the job is expected to hold."""
    threads: int
    chunker: Chunker
    chunk_bytes: int
    """The memory that the largest chunk holds."""
    stages_on_disk: bool
    skips_gaps: bool = False


def with_slack(chunk_bytes: int) -> int:
    """The size of a buffer for chunks of this size, with a margin, since only some chunks were measured."""
    return chunk_bytes * 9 // 8


def thread_bytes(chunk_bytes: int, *, remote: bool = False) -> int:
    """The memory that one worker thread uses: its buffer, memory-mapped input, stack and connection."""
    stack_and_connection = MIB if remote else MIB // 4
    return with_slack(chunk_bytes) + min(chunk_bytes, _BESIDE_BUFFER) + stack_and_connection


def fixed_bytes(census: ProducerCensus, limits: Limits, reserved: int) -> int:
    """The memory that a job holds whatever the size of its chunks, the caller's `reserved` bytes included."""
    fixed = _BOOKKEEPING + reserved
    fixed += 2 * census.partial_bytes  # One pass begins while the last is reduced.
    fixed += ALWAYS_REMEMBERED * census.largest_statistic
    fixed += census.stage_working_bytes
    if census.remote:
        fixed += _SHARED_BLOCKS
    if "llvmlite.binding" not in sys.modules and any(link.kernels for link in census.links()):
        fixed += _LINKER
    if "torch" not in sys.modules and any(link.uses_torch for link in census.links()):
        fixed += _TORCH
    if limits.whole_process:
        system.return_freed_memory()
        fixed += system.resident_bytes()
    return fixed


def stage_memory(census: ProducerCensus, spare: int) -> int:
    """The memory granted to intermediate tensors: all they need if that is at most half of `spare`, else 0 (disk)."""
    if census.stage_bytes > spare // 2:
        return 0
    return census.stage_bytes


def end_planning(limits: Limits) -> None:
    """Stops the watchdog. If the cap covers the whole process, it also notes that one's size before any work."""
    global _after_planning
    watchdog.stop()
    if limits.whole_process and _after_planning is None:
        _after_planning = _ProcessSize(system.resident_bytes(), system.peak_resident_bytes())


def growth_since_planning(limits: Limits) -> int:
    """How much of the process's size, which the cap covers, was left behind by the job's earlier parts."""
    if not limits.whole_process or _after_planning is None:
        return 0
    return max(0, system.resident_bytes() - _after_planning.resident)


def default_cap() -> int:
    return min(system.available_bytes() // 2, _LARGEST_DEFAULT_CAP)


def refuse_planning_beyond(limits: Limits, needed: int) -> None:
    """Refuses a job up front if planning alone, at `needed` bytes, would exceed the user's `max_memory`.

    A job with a small plan is let through, so that the later refusal can state the memory that the whole job needs.
    """
    if limits.max_memory is not None and needed > max(limits.max_memory, _BOOKKEEPING):
        raise RefusedError(
            f"max_memory is {format_memory(limits.max_memory)}, but planning this job would take more. "
            "Raise max_memory (--max-memory): without it, explain (--dry-run) gives the least that works."
        )


def settle_cap(limits: Limits, least: int) -> tuple[int, int]:
    """Returns the memory cap to use and the smallest one to suggest. Refuses a cap below `least` bytes."""
    least = max(least, limits.floor)
    if limits.whole_process:
        # Only planning needs the headroom. An earlier part of the job may have filled the cap.
        planning_peak = _after_planning.peak if _after_planning else system.peak_resident_bytes()
        least = max(least, watchdog.with_headroom(planning_peak))
    # The process's size varies a little between runs, and the suggestion has to work next time.
    suggested = (ceil_div(least, MIB) + 4) * MIB

    if limits.max_memory is not None:
        if limits.max_memory < least:
            raise CapError(
                f"max_memory is {format_memory(limits.max_memory)}, "
                f"but this job needs at least {format_memory(suggested)}. Raise max_memory (--max-memory)."
            )
        return limits.max_memory, suggested

    room = system.available_bytes()
    if limits.whole_process:
        room += system.resident_bytes()
    if room < least:
        raise RefusedError(
            f"This job needs {format_memory(suggested)} of memory, but only {format_memory(room)} is free. "
            "Free some, or set max_memory (--max-memory) to run regardless."
        )
    # At its least cap a job has room for only one thread, so a large job such as GPTQ gets up to twice that.
    return max(least, min(room // 2, max(_LARGEST_DEFAULT_CAP, 2 * least))), suggested


def largest_fitting_chunk(least_chunk: int, fits: Callable[[int], bool]) -> int:
    """Searches downwards for the largest chunk size in bytes that `fits` accepts, stopping at `least_chunk`."""
    size = _LARGEST_CHUNK
    while size > least_chunk and not fits(size):
        size = size * 15 // 16
    return max(size, least_chunk)


def make_budget(census: ProducerCensus, limits: Limits, reserved: int = 0) -> Budget:
    """Chooses the thread count and chunk size for a CPU job so that it stays under the memory cap."""
    remote = census.remote
    least_chunk = least_chunk_bytes(census.examples)
    fixed = fixed_bytes(census, limits, reserved)
    needed = fixed + thread_bytes(max(least_chunk, _SMALL_CHUNK), remote=remote)
    cap, least = settle_cap(limits, needed)
    for_stages = stage_memory(census, cap - needed)
    fixed += for_stages
    room = cap - fixed

    affordable = room // thread_bytes(max(least_chunk, _USUAL_CHUNK // 2), remote=remote)
    threads = max(1, min(limits.threads or _default_threads(remote=remote), affordable))
    limit = largest_fitting_chunk(least_chunk, lambda size: threads * thread_bytes(size, remote=remote) <= room)
    chunker = Chunker(_USUAL_CHUNK, limit, _chunk_growth(threads, remote=remote))
    chunk_bytes = max(chunker.target, chunker.largest_chunk_bytes(census.examples))
    peak = min(cap, fixed + threads * thread_bytes(chunk_bytes, remote=remote))
    stages_on_disk = for_stages < census.stage_bytes
    return Budget(cap, least, peak, threads, chunker, chunk_bytes, stages_on_disk, limits.skips_gaps)


def _chunk_growth(threads: int, *, remote: bool) -> int:
    """How many times the usual size a chunk should have, so that the threads do not queue for Python's lock.

    Each chunk takes the lock for about the same time, whatever its size. A few threads do better with small chunks,
    which stay in the processor's cache.
    """
    busy = min(threads, system.core_count()) if remote else threads
    return min(ceil_div(busy, _CORES_PER_GROWTH), _MOST_GROWTH)


def _default_threads(*, remote: bool) -> int:
    threads = system.core_count()
    if remote:  # A thread that waits for the network needs no core.
        threads = max(threads, _CONNECTIONS)
    return min(threads, MOST_THREADS)
