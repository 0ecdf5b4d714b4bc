"""Reads, writes, maps and locks open files."""

import contextlib
import ctypes
import errno
import io
import mmap
import os
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from lazyckpt.storage.sizes import GIB
from lazyckpt.storage.system import host

if sys.platform == "win32":
    from lazyckpt.storage.system import win32
else:
    import fcntl

# From Linux's headers, for the calls that Python lacks.
_FALLOC_FL_KEEP_SIZE = 1
_FALLOC_FL_PUNCH_HOLE = 2
_SYNC_FILE_RANGE_WAIT_BEFORE = 1
_SYNC_FILE_RANGE_WRITE = 2
_SYNC_FILE_RANGE_WAIT_AFTER = 4
MADV_POPULATE_READ = 22

_LARGEST_TRANSFER = GIB  # macOS refuses a read or a write of 2 GiB.
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)  # The last two differ on macOS.

_positions: dict[int, threading.Lock] = {}


def _call_or_raise(name: str, *arguments: object) -> None:
    function = host.linux_call(name)
    if function is None or function(*arguments):
        code = ctypes.get_errno() if function else errno.ENOSYS
        raise OSError(code, os.strerror(code))


def _position_lock(descriptor: int) -> threading.Lock:
    """Guards a file's position, which threads share where there is no pread and pwrite."""
    return _positions.setdefault(descriptor, threading.Lock())


def read_at(descriptor: int, offset: int, buffer: memoryview) -> bool:
    """Fills `buffer` from an offset of a file. False if the file ends first. Thread-safe."""
    while buffer:
        if host.POSIX:
            count = os.preadv(descriptor, [buffer[:_LARGEST_TRANSFER]], offset)
        else:
            with _position_lock(descriptor), open(descriptor, "rb", buffering=0, closefd=False) as file:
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
        if host.POSIX:
            count = os.pwrite(descriptor, data[:_LARGEST_TRANSFER], offset)
        else:
            with _position_lock(descriptor):
                os.lseek(descriptor, offset, os.SEEK_SET)
                count = os.write(descriptor, data)
        offset += count
        data = data[count:]


def open_deletable(path: Path) -> io.FileIO:
    """Opens an existing file to read and write, in such a way that `unlink_open` can delete it meanwhile."""
    if sys.platform == "win32":
        return io.FileIO(win32.open_deletable(path, for_writing=True), "r+")
    return io.FileIO(path, "r+")


def abandon(file: io.FileIO) -> None:
    """Lets an open file and its folder be renamed or deleted, while a stalled thread may still hold its descriptor.

    Only Windows needs this. The descriptor stays taken, so a late write fails, and cannot reach another file.
    """
    if host.WINDOWS:
        with contextlib.suppress(ValueError), open(os.devnull, "rb") as nothing:  # It may be closed already.
            os.dup2(nothing.fileno(), file.fileno(), inheritable=False)


def change_time_ns(file: Path | int, status: os.stat_result) -> int:
    """When anything about a file last changed, given its path or descriptor and its status. No program can set it back.

    On Windows `st_ctime` is the time of creation, except in some Pythons' `fstat`, so the system is asked.
    """
    if sys.platform == "win32":
        if isinstance(file, int):
            return win32.change_time_ns(file)
        descriptor = win32.open_deletable(file, for_writing=False)
        try:
            return win32.change_time_ns(descriptor)
        finally:
            os.close(descriptor)
    return status.st_ctime_ns


def try_lock(descriptor: int) -> bool:
    """Locks a file until it is closed. False if another holds it; True also where there are no locks."""
    if not host.POSIX:
        import filelock  # Its import would slow the start of every job elsewhere.

        try:
            return filelock.lock_descriptor(descriptor, blocking=False)
        except OSError:  # As on the network path to a disk of WSL.
            return True
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno in _NO_LOCKS
    return True


def allocated_bytes(status: os.stat_result) -> int:
    """The disk that a file takes, which for a sparse one is less than its size."""
    return status.st_blocks * 512 if host.POSIX else status.st_size


def write_back(descriptor: int, offset: int, length: int, *, evict: bool = False) -> None:
    """Starts flushing a written range of a file to disk, so that the final fsync is quick. Only Linux does this.

    With `evict`, it also waits for the flush, and drops the range from the page cache. See
    https://man7.org/linux/man-pages/man2/sync_file_range.2.html.
    """
    sync_file_range = host.linux_call("sync_file_range")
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
    if not host.LINUX:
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
    if host.libc().madvise(address, ctypes.c_size_t(skip + length), MADV_POPULATE_READ):
        return None
    return memoryview(mapping)[skip:]
