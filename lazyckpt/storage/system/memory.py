"""Measures memory, and tunes the allocator.

Linux is asked through /proc, which knows control groups and costs no import. Other systems are asked through psutil.
"""

import ctypes
import mmap
import sys
from typing import TYPE_CHECKING, Any

from lazyckpt.storage.sizes import GIB, KIB, MIB
from lazyckpt.storage.system import host, kernel_files

# NumPy is imported where it is used: this module must load under a limit at which NumPy does not.
if TYPE_CHECKING:
    import numpy as np

if sys.platform != "win32":
    import resource

# From glibc's headers.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3

_ASSUMED_FREE_MEMORY = 2 * GIB


def untouched_buffer(size: int) -> "np.ndarray[Any, np.dtype[np.uint8]]":
    """Allocates bytes whose pages cost no memory until they are touched, and return to the system when freed."""
    import numpy as np

    # On Windows every such mapping is private, and one that copies on write would be charged twice.
    access = mmap.ACCESS_COPY if host.POSIX else mmap.ACCESS_WRITE
    return np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE, access=access), np.uint8)


def keep_heaps_small() -> None:
    """Makes glibc's malloc return freed memory to the system promptly, by fixing its trim and mmap thresholds.

    Otherwise each thread's heap keeps tens of megabytes. See https://man7.org/linux/man-pages/man3/mallopt.3.html.
    """
    if mallopt := host.linux_call("mallopt"):
        mallopt(_M_TRIM_THRESHOLD, 2 * MIB)
        mallopt(_M_MMAP_THRESHOLD, 4 * MIB)


def reuse_freed_memory() -> None:
    """Makes glibc keep freed blocks of up to 32 MiB until `return_freed_memory`, and not fault them in anew."""
    if mallopt := host.linux_call("mallopt"):
        mallopt(_M_TRIM_THRESHOLD, 512 * MIB)
        mallopt(_M_MMAP_THRESHOLD, 32 * MIB)


def return_freed_memory() -> None:
    """Has malloc give back to the system what it keeps for reuse."""
    if malloc_trim := host.linux_call("malloc_trim"):
        malloc_trim(0)
    elif pressure_relief := host.macos_call("malloc_zone_pressure_relief"):
        pressure_relief(None, ctypes.c_size_t(0))  # From all zones, as much as possible.


def address_space_limit() -> int | None:
    """The limit that `ulimit -v` sets, in bytes, if there is one."""
    if not host.POSIX:
        return None
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    return None if limit == resource.RLIM_INFINITY else limit


def resident_bytes() -> int:
    """This process's resident memory (RSS, or on Windows its working set) in bytes. Without /proc, Linux's peak."""
    if not host.LINUX:
        return int(_psutil().Process().memory_info().rss)
    return kernel_files.number_in("/proc/self/statm", 1) * mmap.PAGESIZE or peak_resident_bytes()


def peak_resident_bytes() -> int:
    """The most memory that this process has held."""
    if host.WINDOWS:
        return int(_psutil().Process().memory_info().peak_wset)
    if peak := kernel_files.field_in("/proc/self/status", "VmHWM:"):
        return peak * KIB
    # On Linux it is second choice, since it also counts the parent's memory at the time of the fork.
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if host.MACOS else KIB)


def available_bytes() -> int:
    """The free memory, on this machine and within this process's control groups."""
    if not host.LINUX:
        return int(_psutil().virtual_memory().available)
    room = kernel_files.field_in("/proc/meminfo", "MemAvailable:") * KIB or _ASSUMED_FREE_MEMORY
    for group in kernel_files.control_groups("memory"):
        limit = kernel_files.number_in(group / "memory.max") or kernel_files.number_in(group / "memory.limit_in_bytes")
        if limit:
            # The page cache is left out: it counts as used, but gives way.
            usage = group / "memory.stat"
            used = kernel_files.field_in(usage, "anon") or kernel_files.field_in(usage, "total_rss")
            room = min(room, limit - used)
    return max(0, room)


def _psutil() -> Any:
    import psutil

    return psutil
