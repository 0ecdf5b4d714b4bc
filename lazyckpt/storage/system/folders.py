"""Renames, deletes and flushes the entries of folders."""

import contextlib
import ctypes
import errno
import os
import re
import shutil
import stat
import sys
import time
from collections.abc import Callable
from pathlib import Path

from lazyckpt.storage.system import host, kernel_files
from lazyckpt.storage.system.paths import extended_path

if sys.platform == "win32":
    from lazyckpt.storage.system import win32
else:
    import fcntl

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2  # macOS calls it RENAME_SWAP.
_F_FULLFSYNC = 51

# On Windows, a virus scanner or the search index opens each new file for a moment, and it cannot be renamed meanwhile.
_WAITS_FOR_OTHER_PROGRAMS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 1, 2)


def rename(source: Path, target: Path) -> None:
    """Renames a file or a folder to a name that is free."""
    _waiting_for_other_programs(lambda: os.rename(source, target))


def replace(source: Path, target: Path) -> None:
    """Renames a file, replacing any file of that name."""
    _waiting_for_other_programs(lambda: os.replace(source, target))


def _waiting_for_other_programs(change: Callable[[], None]) -> None:
    """Makes a rename. On Windows, it retries for five seconds while another program has the file open."""
    if not host.WINDOWS:
        return change()
    for seconds in _WAITS_FOR_OTHER_PROGRAMS:
        with contextlib.suppress(PermissionError):
            return change()
        time.sleep(seconds)
    try:
        return change()
    except PermissionError as error:  # Windows mostly says no more than "Access is denied".
        raise PermissionError(error.errno, "it is read-only, or open in another program", error.filename) from error


def exchange(first: Path, second: Path) -> bool:
    """Swaps two paths atomically. Returns False where the system cannot, so that the caller renames twice.

    See https://man7.org/linux/man-pages/man2/rename.2.html, and rename(2) on macOS.
    """
    if renameat2 := host.linux_call("renameat2"):
        failed = renameat2(_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE)
    elif renamex_np := host.macos_call("renamex_np"):
        failed = renamex_np(os.fsencode(first), os.fsencode(second), _RENAME_EXCHANGE)
    else:
        return False
    if not failed:
        return True
    code = ctypes.get_errno()
    if code in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP):
        return False
    raise OSError(code, os.strerror(code), str(second))


def unlink_open(path: Path) -> None:
    """Deletes a file, if there is one, that `open_deletable` may have opened. Its name is free at once."""
    with contextlib.suppress(FileNotFoundError):
        if host.WINDOWS:  # Some disks keep a deleted file's name taken until the file is closed.
            aside = path.with_name(f"{os.urandom(8).hex()}.deleted")
            rename(path, aside)
            path = aside
        path.unlink()


def remove_tree(folder: Path) -> None:
    """Deletes as much of a folder as can be deleted, read-only files included."""
    folder = extended_path(folder)
    shutil.rmtree(folder, ignore_errors=True)
    if not host.WINDOWS or not folder.exists():
        return
    for parent, _, names in os.walk(folder):
        for path in (parent, *(os.path.join(parent, name) for name in names)):
            with contextlib.suppress(OSError):
                if not os.path.islink(path):
                    os.chmod(path, stat.S_IRWXU)
    shutil.rmtree(folder, ignore_errors=True)


def sync_folder(folder: Path) -> None:
    """Flushes a folder's entries to disk, where the file system can."""
    if sys.platform == "win32":
        with contextlib.suppress(OSError):  # NTFS can, and some others cannot.
            descriptor = win32.open_deletable(folder, for_writing=True)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if host.MACOS:  # There fsync leaves data in the drive's cache. This flushes that of the folder's files too.
            with contextlib.suppress(OSError):
                fcntl.fcntl(descriptor, _F_FULLFSYNC)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP):  # Some network mounts flush only files.
            raise
    finally:
        os.close(descriptor)


def is_mount_point(path: Path) -> bool:
    """Whether a disk or, on Linux, a bind mount is mounted at `path`, which therefore cannot be renamed."""
    if os.path.ismount(path):
        return True
    # A bind mount from the same device shows only in this table, which writes some bytes in octal.
    escaped = re.sub(r"[ \t\n\\]", lambda match: f"\\{ord(match[0]):03o}", str(path))
    mounts = kernel_files.text_of("/proc/self/mountinfo").split("\n")
    return any(mount.split(" ")[4:5] == [escaped] for mount in mounts)
