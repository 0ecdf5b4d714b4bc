"""What this process has, and may use, of memory and cores."""

import math
import os
import resource
import sys
from collections.abc import Iterator
from pathlib import Path

from lazyckpt.storage.sizes import GIB, KIB

_CGROUPS = Path("/sys/fs/cgroup")


def resident_bytes() -> int:
    return _field("/proc/self/status", "VmRSS:", KIB) or peak_resident_bytes()


def peak_resident_bytes() -> int:
    # getrusage also counts the parent's memory at the time of the fork.
    return _field("/proc/self/status", "VmHWM:", KIB) or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else KIB
    )


def available_bytes() -> int:
    """What could be allocated now, on this machine and within this process's control groups."""
    room = [_field("/proc/meminfo", "MemAvailable:", KIB) or 2 * GIB]
    for group in _control_groups("memory"):
        limit = _number(group / "memory.max") or _number(group / "memory.limit_in_bytes")
        if limit:  # The page cache counts as used, but gives way.
            used = _field(group / "memory.stat", "anon") or _field(group / "memory.stat", "total_rss")
            room.append(limit - used)
    return max(0, min(room))


def core_count() -> int:
    cores = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for group in _control_groups("cpu"):
        quota = _number(group / "cpu.max") or _number(group / "cpu.cfs_quota_us")
        period = _number(group / "cpu.max", 1) or _number(group / "cpu.cfs_period_us")
        if quota and period:
            cores.append(math.ceil(quota / period))
    return min(cores)


def _control_groups(controller: str) -> Iterator[Path]:
    """This process's group and its ancestors, under either version of cgroups."""
    for line in _text("/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (_CGROUPS / (controller if controllers else "") / group for group in (own, *own.parents))


def _text(path: str | Path) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""


def _number(path: Path, position: int = 0) -> int:
    words = _text(path).split()
    return int(words[position]) if len(words) > position and words[position].isdigit() else 0


def _field(path: str | Path, name: str, unit: int = 1) -> int:
    lines = (line.split() for line in _text(path).splitlines())
    return next((int(words[1]) * unit for words in lines if words[:1] == [name]), 0)
