"""All that is particular to an operating system.

Each function has a plain alternative in portable Python, which it takes where the system lacks the
call. The alternatives are slower or know less, but a job writes the same bytes with them.
"""

import contextlib
import ctypes
import errno
import functools
import math
import mmap
import os
import re
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lazyckpt.storage.sizes import GIB, KIB, MIB

# NumPy is imported where it is used: this module must load under a limit at which NumPy does not.
if TYPE_CHECKING:
    import numpy as np

POSIX = os.name == "posix"
LINUX = sys.platform == "linux"

if POSIX:
    import fcntl
    import resource

# From Linux's and glibc's headers, for the calls that Python lacks.
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
_FALLOC_FL_KEEP_SIZE = 1
_FALLOC_FL_PUNCH_HOLE = 2
_SYNC_FILE_RANGE_WAIT_BEFORE = 1
_SYNC_FILE_RANGE_WRITE = 2
_SYNC_FILE_RANGE_WAIT_AFTER = 4
_MADV_POPULATE_READ = 22
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3

_CGROUPS = Path("/sys/fs/cgroup")
_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA, AMD, and either under WSL.
_ASSUMED_FREE_MEMORY = 2 * GIB

# Without pread and pwrite, threads share each file's position.
_seeking = threading.Lock()


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _linux_call(name: str) -> Any:
    """Looks up a libc function by name. None if libc lacks it, or the system is not Linux."""
    return getattr(_libc(), name, None) if LINUX else None


def _call_or_raise(name: str, *arguments: object) -> None:
    function = _linux_call(name)
    if function is None or function(*arguments):
        code = ctypes.get_errno() if function else errno.ENOSYS
        raise OSError(code, os.strerror(code))


# Reading and writing


def read_at(descriptor: int, offset: int, buffer: memoryview) -> bool:
    """Fills `buffer` from an offset of a file. False if the file ends first. Thread-safe."""
    while buffer:
        if POSIX:
            count = os.preadv(descriptor, [buffer], offset)
        else:
            with _seeking, open(descriptor, "rb", buffering=0, closefd=False) as file:
                file.seek(offset)
                count = file.readinto(buffer)
        if not count:
            return False
        offset += count
        buffer = buffer[count:]
    return True


def write_at(descriptor: int, offset: int, data: memoryview) -> None:
    """Writes all of `data` at an offset of a file. Thread-safe."""
    while data:
        if POSIX:
            count = os.pwrite(descriptor, data, offset)
        else:
            with _seeking:
                os.lseek(descriptor, offset, os.SEEK_SET)
                count = os.write(descriptor, data)
        offset += count
        data = data[count:]


def write_back(descriptor: int, offset: int, length: int, *, evict: bool = False) -> None:
    """Starts flushing a written range of a file to disk, so that the final fsync is quick. Only Linux does this.

    With `evict`, it also waits for the flush, and drops the range from the page cache. See
    https://man7.org/linux/man-pages/man2/sync_file_range.2.html.
    """
    sync_file_range = _linux_call("sync_file_range")
    if sync_file_range is None:
        return
    flags = _SYNC_FILE_RANGE_WRITE
    if evict:
        flags |= _SYNC_FILE_RANGE_WAIT_BEFORE | _SYNC_FILE_RANGE_WAIT_AFTER
    # A write error is reported only once, so one seen here must not be left for fsync to find.
    if sync_file_range(descriptor, ctypes.c_int64(offset), ctypes.c_int64(length), flags):
        code = ctypes.get_errno()
        if code in (errno.EIO, errno.ENOSPC, errno.EDQUOT):
            raise OSError(code, os.strerror(code))
    if evict:
        with contextlib.suppress(OSError):
            os.posix_fadvise(descriptor, offset, length, os.POSIX_FADV_DONTNEED)


def punch_hole(descriptor: int, offset: int, length: int) -> None:
    """Frees the disk space of a range of a file, which then reads as zeros. Raises OSError where it cannot.

    See https://man7.org/linux/man-pages/man2/fallocate.2.html.
    """
    mode = _FALLOC_FL_PUNCH_HOLE | _FALLOC_FL_KEEP_SIZE
    _call_or_raise("fallocate", descriptor, mode, ctypes.c_int64(offset), ctypes.c_int64(length))


def sync_disk(descriptor: int) -> None:
    """Flushes all files and folders of the file system that holds a file. Raises OSError where it cannot."""
    _call_or_raise("syncfs", descriptor)


@contextlib.contextmanager
def mapped(descriptor: int, offset: int, length: int) -> Iterator[memoryview | None]:
    """Memory-maps a range of a file for the length of the block. Yields None if the caller must read it instead.

    Touching a mapped page that was truncated away kills the process. So a range is mapped only under
    a read lease, which makes whoever would write or truncate the file wait for the end of the block.
    See https://man7.org/linux/man-pages/man2/fcntl.2.html.
    """
    if not _take_lease(descriptor):
        yield None
        return
    try:
        yield _map(descriptor, offset, length)
    finally:
        # The kernel has already broken a lease that was held too long.
        with contextlib.suppress(BlockingIOError):
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)


def _take_lease(descriptor: int) -> bool:
    if not LINUX:
        return False
    try:
        # A waiting writer signals the holder. SIGURG is ignored by default, where SIGIO kills.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError:
        return False
    return True


def _map(descriptor: int, offset: int, length: int) -> memoryview | None:
    """Memory-maps a range of a file, until the last reference to the view goes. None if that fails."""
    import numpy as np

    skip = offset % mmap.ALLOCATIONGRANULARITY
    try:
        mapping = mmap.mmap(descriptor, skip + length, prot=mmap.PROT_READ, offset=offset - skip)
    except (OSError, ValueError):
        return None
    # One call faults all pages in. One that cannot be read fails here, and not with SIGBUS later.
    address = ctypes.c_void_p(np.frombuffer(mapping, np.uint8).ctypes.data)
    if _libc().madvise(address, ctypes.c_size_t(skip + length), _MADV_POPULATE_READ):
        return None
    return memoryview(mapping)[skip:]


# Folders and locks


def exchange(first: Path, second: Path) -> bool:
    """Swaps two paths atomically. Returns False where the system cannot, so that the caller renames twice.

    See https://man7.org/linux/man-pages/man2/rename.2.html.
    """
    renameat2 = _linux_call("renameat2")
    if renameat2 is None:
        return False
    if not renameat2(_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE):
        return True
    code = ctypes.get_errno()
    if code in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
        return False
    raise OSError(code, os.strerror(code), str(second))


def sync_folder(folder: Path) -> None:
    """Flushes a folder's entries to disk, where the file system can."""
    if not POSIX:
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network mounts flush only files.
            raise
    finally:
        os.close(descriptor)


def try_lock(descriptor: int) -> bool:
    """Locks a file until it is closed. False if another holds it; True also where there are no locks."""
    if not POSIX:
        return True
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP)
    return True


def allocated_bytes(status: os.stat_result) -> int:
    """The disk that a file takes, which for a sparse one is less than its size."""
    return status.st_blocks * 512 if POSIX else status.st_size


def is_mount_point(path: Path) -> bool:
    if os.path.ismount(path):
        return True
    # A bind mount from the same device shows only in this table, which writes some bytes in octal.
    escaped = re.sub(r"[ \t\n\\]", lambda match: f"\\{ord(match[0]):03o}", str(path))
    mounts = _kernel_text("/proc/self/mountinfo").split("\n")
    return any(mount.split(" ")[4:5] == [escaped] for mount in mounts)


# Memory, cores and devices


def untouched_buffer(size: int) -> "np.ndarray[Any, np.dtype[np.uint8]]":
    """Allocates bytes whose pages cost no memory until they are touched, and return to the system when freed."""
    import numpy as np

    if not POSIX:
        return np.empty(size, np.uint8)
    return np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE, mmap.MAP_PRIVATE), np.uint8)


def keep_heaps_small() -> None:
    """Makes glibc's malloc return freed memory to the system promptly, by fixing its trim and mmap thresholds.

    Otherwise each thread's heap keeps tens of megabytes. See https://man7.org/linux/man-pages/man3/mallopt.3.html.
    """
    if mallopt := _linux_call("mallopt"):
        mallopt(_M_TRIM_THRESHOLD, 2 * MIB)
        mallopt(_M_MMAP_THRESHOLD, 4 * MIB)


def reuse_freed_memory() -> None:
    """Makes glibc keep freed blocks of up to 32 MiB until `return_freed_memory`, and not fault them in anew."""
    if mallopt := _linux_call("mallopt"):
        mallopt(_M_TRIM_THRESHOLD, 512 * MIB)
        mallopt(_M_MMAP_THRESHOLD, 32 * MIB)


def return_freed_memory() -> None:
    if malloc_trim := _linux_call("malloc_trim"):
        malloc_trim(0)


def address_space_limit() -> int | None:
    """The limit that `ulimit -v` sets, in bytes, if there is one."""
    if not POSIX:
        return None
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    return None if limit == resource.RLIM_INFINITY else limit


def resident_bytes() -> int:
    """This process's resident memory (RSS) in bytes, or its peak where the current value is unknown."""
    return _number("/proc/self/statm", 1) * mmap.PAGESIZE or peak_resident_bytes()


def peak_resident_bytes() -> int:
    """The most memory that this process has held, or 0 where that is not known."""
    if peak := _field("/proc/self/status", "VmHWM:"):
        return peak * KIB
    if not POSIX:
        return 0
    # Second choice, since it also counts the parent's memory at the time of the fork.
    unit = 1 if sys.platform == "darwin" else KIB
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def available_bytes() -> int:
    """The free memory, on this machine and within this process's control groups."""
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
    cores = len(os.sched_getaffinity(0)) if LINUX else os.cpu_count() or 1
    for group in _control_groups("cpu"):
        quota = _number(group / "cpu.max") or _number(group / "cpu.cfs_quota_us")
        period = _number(group / "cpu.max", 1) or _number(group / "cpu.cfs_period_us")
        if quota and period:
            cores = min(cores, math.ceil(quota / period))
    return cores


def has_gpu_driver() -> bool:
    """Whether a GPU may be present. This costs far less than asking torch."""
    return LINUX and any(map(os.path.exists, _GPU_DRIVERS))


@contextlib.contextmanager
def calling_often(function: Callable[[], bool], seconds: float) -> Iterator[None]:
    """Calls `function` every `seconds` from a timer signal, until it returns False. POSIX main thread only."""
    if not POSIX or threading.current_thread() is not threading.main_thread():
        yield
        return
    ended = False

    def call(*_: object) -> None:
        if not ended and function():
            signal.setitimer(signal.ITIMER_REAL, seconds)

    earlier_handler = signal.signal(signal.SIGALRM, call)
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        yield
    finally:
        ended = True
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier_handler)


# Forks


def call_after_fork(function: Callable[[], None]) -> None:
    """Has `function` called in each child of this process, where processes fork at all."""
    if POSIX:
        os.register_at_fork(after_in_child=function)


def hold_during_fork(lock: "threading.RLock") -> None:
    """Makes each fork wait until no other thread holds `lock`."""
    if POSIX:
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


def fork_safe_lock() -> threading.Lock:
    """A lock that is free in a forked child, where the thread that held it does not exist."""
    lock = threading.Lock()
    _fork_safe_locks.add(lock)
    return lock


def _free_locks() -> None:
    for lock in _fork_safe_locks:
        if lock.locked():
            lock.release()


_fork_safe_locks: "weakref.WeakSet[threading.Lock]" = weakref.WeakSet()
call_after_fork(_free_locks)


# What the kernel tells


def _control_groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and its ancestors, under either version of cgroups.

    See https://man7.org/linux/man-pages/man7/cgroups.7.html.
    """
    for line in _kernel_text("/proc/self/cgroup").splitlines():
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


def _kernel_text(path: str | Path) -> str:
    """The text of a file in /proc or /sys. Empty if this system has no such file."""
    if not LINUX:
        return ""
    try:
        return os.fsdecode(Path(path).read_bytes())
    except OSError:
        return ""


def _number(path: str | Path, position: int = 0) -> int:
    """Reads the word at `position` of a /proc or /sys file as an integer. 0 if it is missing or no number."""
    words = _kernel_text(path).split()
    if position < len(words) and words[position].isdigit():
        return int(words[position])
    return 0


def _field(path: str | Path, name: str) -> int:
    """The number after `name` in a kernel file with one field a line, or 0."""
    for line in _kernel_text(path).splitlines():
        words = line.split()
        if words[:1] == [name]:
            return int(words[1])
    return 0
