"""A memory watchdog that holds the process under its cap while a job is opened and planned.

That memory is spent on millions of small objects in many places. So a timer looks at the size of the
process, and only the few large allocations announce themselves.
"""

import errno
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from lazyckpt.errors import JobError, LazyCkptError, RefusedError
from lazyckpt.storage import system
from lazyckpt.storage.sizes import MIB, format_memory, parse_size

_INTERVAL_SECONDS = 0.004
_BARE_PROCESS = 48 * MIB
_LOWEST_CEILING = 72 * MIB  # Under a lower cap a small job is still planned, to tell which cap it needs.
# Under `ulimit -v`, loading a library or starting a thread fails in any of these ways.
_FOR_LACK_OF_ROOM = (MemoryError, ImportError, RuntimeError, SystemError)

_ceiling: int | None = None


class _OverCapError(BaseException):
    """Raised when the process exceeds `max_memory`. It is a BaseException, so `except Exception` lets it pass."""


@contextmanager
def process_limits(max_memory: int | str | None = None) -> Iterator[None]:
    """Holds the whole process under `max_memory` around one job, for a program that owns its process.

    The job is refused before opening and planning take the whole process past `max_memory`. For that it
    takes SIGALRM (SIGABRT on Windows), in the main thread. A failure for lack of address space becomes a
    JobError that says so.
    """
    with _naming_address_space_limit(), nullcontext() if max_memory is None else _watching(max_memory):
        yield


@contextmanager
def _watching(max_memory: int | str) -> Iterator[None]:
    global _ceiling
    cap = parse_size(max_memory, "max_memory")
    system.resident_bytes()  # It may import a library, which a signal handler must not.
    _ceiling = max(cap, _LOWEST_CEILING)
    try:
        with system.calling_often(_check_size, _INTERVAL_SECONDS):
            yield
    except _OverCapError:
        raise RefusedError(
            f"max_memory is {format_memory(cap)}, but opening and planning this job would take more. "
            "Raise max_memory (--max-memory): without it, explain (--dry-run) gives the least that works."
        ) from None
    finally:
        stop()


def stop() -> None:
    """Stops the memory watchdog, once planning is over and the job's own memory budget applies."""
    global _ceiling
    _ceiling = None


def check_allocation(size: int) -> None:
    """Refuses the job if allocating `size` more bytes would exceed `max_memory`. Call it before allocating."""
    ceiling = _ceiling  # Another thread may stop the watchdog meanwhile.
    if ceiling is not None and with_headroom(system.resident_bytes()) + size > ceiling:
        stop()
        raise _OverCapError


def with_headroom(resident: int) -> int:
    """The `max_memory` that a process of `resident` bytes needs: its size, plus a margin for sudden growth."""
    return resident + max(0, resident - _BARE_PROCESS) // 6


def _check_size() -> bool:
    check_allocation(0)
    return _ceiling is not None


@contextmanager
def _naming_address_space_limit() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        limit = system.address_space_limit()
        if limit is None or not _may_lack_room(error):
            raise
        cause = str(error).strip().rpartition("\n")[2] or "Out of memory"
        raise JobError(
            f"{cause.rstrip('.')}. The address space is limited to {format_memory(limit)} (ulimit -v), which also "
            "counts what libraries and threads reserve and never use. Raise that limit: max_memory bounds what is used."
        ) from error


def _may_lack_room(error: BaseException | None) -> bool:
    while isinstance(error, LazyCkptError):
        error = error.__cause__
    if isinstance(error, OSError):
        return error.errno in (None, errno.ENOMEM)  # A library that cannot be loaded has no number.
    return isinstance(error, _FOR_LACK_OF_ROOM) and not isinstance(error, ModuleNotFoundError | RecursionError)
