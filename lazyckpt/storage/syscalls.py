"""Linux calls that Python lacks. Each reports when it is unavailable, so that callers can fall back."""

import contextlib
import ctypes
import errno
import fcntl
import os
import signal
import sys
from pathlib import Path

_LINUX = sys.platform == "linux"
_libc = ctypes.CDLL(None, use_errno=True)
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_SYNC_WAIT_BEFORE, _SYNC_WRITE, _SYNC_WAIT_AFTER = 1, 2, 4
_MADV_POPULATE_READ = 22


def exchange(first: Path, second: Path) -> bool:
    """Swaps two paths atomically; False if the file system cannot."""
    if not hasattr(_libc, "renameat2"):
        return False
    if _libc.renameat2(_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE) == 0:
        return True
    code = ctypes.get_errno()
    if code in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
        return False
    raise OSError(code, os.strerror(code), str(second))


def write_back(descriptor: int, offset: int, length: int, evict: bool = False) -> None:
    """Starts sending a written range to the disk, so that the final flush has little left to do.

    With `evict`, waits for it and frees its pages: reusing those is quicker than claiming fresh ones.
    """
    if not _LINUX:
        return
    flags = _SYNC_WRITE | (_SYNC_WAIT_BEFORE | _SYNC_WAIT_AFTER if evict else 0)
    # A write error is reported only once, so one seen here must not be left for fsync to find.
    if _libc.sync_file_range(descriptor, ctypes.c_int64(offset), ctypes.c_int64(length), flags):
        code = ctypes.get_errno()
        if code in (errno.EIO, errno.ENOSPC, errno.EDQUOT):
            raise OSError(code, os.strerror(code))
    if evict:
        with contextlib.suppress(OSError):
            os.posix_fadvise(descriptor, offset, length, os.POSIX_FADV_DONTNEED)


def populate(address: int, length: int) -> bool:
    """Faults a mapping in with one call. A page that cannot be read gives False here, not SIGBUS later."""
    return _LINUX and not _libc.madvise(ctypes.c_void_p(address), ctypes.c_size_t(length), _MADV_POPULATE_READ)


def hold_off_writers(descriptor: int) -> bool:
    """Takes a read lease: until `admit_writers`, whoever would write or truncate the file waits."""
    if not _LINUX:
        return False
    try:
        # A waiting writer signals the holder; SIGURG is ignored by default, where SIGIO kills.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError:
        return False
    return True


def admit_writers(descriptor: int) -> None:
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except BlockingIOError:  # The kernel has already broken a lease that was held too long.
        return


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems sync only files.
            raise
    finally:
        os.close(descriptor)
