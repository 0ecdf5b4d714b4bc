"""Measures memory, cores and devices, and tunes the allocator.

Linux is asked through /proc, which knows control groups and costs no import. Other systems are asked through psutil.
"""

import ctypes
import math
import mmap
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lazyckpt.storage.sizes import GIB, KIB, MIB
from lazyckpt.storage.system import host

# NumPy is imported where it is used: this module must load under a limit at which NumPy does not.
if TYPE_CHECKING:
    import numpy as np

if sys.platform != "win32":
    import resource

# From glibc's headers.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3

_CGROUPS = Path("/sys/fs/cgroup")
_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA, AMD, and either under WSL.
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
    return _number("/proc/self/statm", 1) * mmap.PAGESIZE or peak_resident_bytes()


def peak_resident_bytes() -> int:
    """The most memory that this process has held."""
    if host.WINDOWS:
        return int(_psutil().Process().memory_info().peak_wset)
    if peak := _field("/proc/self/status", "VmHWM:"):
        return peak * KIB
    # On Linux it is second choice, since it also counts the parent's memory at the time of the fork.
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if host.MACOS else KIB)


def available_bytes() -> int:
    """The free memory, on this machine and within this process's control groups."""
    if not host.LINUX:
        return int(_psutil().virtual_memory().available)
    room = _field("/proc/meminfo", "MemAvailable:") * KIB or _ASSUMED_FREE_MEMORY
    for group in _control_groups("memory"):
        limit = _number(group / "memory.max") or _number(group / "memory.limit_in_bytes")
        if limit:
            # The page cache is left out: it counts as used, but gives way.
            usage = group / "memory.stat"
            used = _field(usage, "anon") or _field(usage, "total_rss")
            room = min(room, limit - used)
    return max(0, room)


def core_count() -> int:
    """The cores that this process may use, given its affinity and its control groups."""
    cores = len(os.sched_getaffinity(0)) if host.LINUX else os.cpu_count() or 1
    for group in _control_groups("cpu"):
        quota = _number(group / "cpu.max") or _number(group / "cpu.cfs_quota_us")
        period = _number(group / "cpu.max", 1) or _number(group / "cpu.cfs_period_us")
        if quota and period:
            cores = min(cores, math.ceil(quota / period))
    return cores


def has_gpu_driver() -> bool:
    """Whether a GPU may be present. This costs far less than asking torch."""
    return host.LINUX and any(map(os.path.exists, _GPU_DRIVERS))


def _psutil() -> Any:
    import psutil

    return psutil


def _control_groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and its ancestors, under either version of cgroups.

    See https://man7.org/linux/man-pages/man7/cgroups.7.html.
    """
    for line in host.kernel_text("/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            root = _CGROUPS  # Version 2 has one tree for all controllers.
        elif controller in controllers.split(","):
            root = _CGROUPS / controller
        else:
            continue
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            yield root / group


def _number(path: str | Path, position: int = 0) -> int:
    """Reads the word at `position` of a /proc or /sys file as an integer. 0 if it is missing or no number."""
    words = host.kernel_text(path).split()
    if position < len(words) and words[position].isdigit():
        return int(words[position])
    return 0


def _field(path: str | Path, name: str) -> int:
    """The number after `name` in a kernel file with one field a line, or 0."""
    for line in host.kernel_text(path).splitlines():
        words = line.split()
        if words[:1] == [name]:
            return int(words[1])
    return 0
