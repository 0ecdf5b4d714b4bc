"""Lets many threads write one file on a RAM disk (tmpfs) at once.

Linux lets one thread at a time write to a file, and on tmpfs most of that time goes to allocating pages of 4 KiB. With
huge pages allocated beforehand, outside that lock, only the copy is left under it. The call for that is MADV_COLLAPSE,
from Linux 6.1 on. See https://man7.org/linux/man-pages/man2/madvise.2.html.
"""

import ctypes
import errno
import mmap
import os
import sys
import threading
import time

from lazyckpt.storage.sizes import MIB
from lazyckpt.storage.system import host
from lazyckpt.storage.system.files import MADV_POPULATE_READ
from lazyckpt.storage.system.memory import address_space_limit

if sys.platform != "win32":
    import fcntl

_HUGE_PAGE = 2 * MIB
_SMALLEST_FILE = 16 * MIB
# Huge pages are slow where memory must be compacted first, or fetched back from a virtual machine's host.
_SECONDS_OF_SMALL_PAGES = 0.001  # About what writing takes to allocate as many bytes as one huge page has.
_TOLERATED_LOSS = 0.01  # Seconds.

# From Linux's headers.
_MAP_FIXED = 0x10
_MADV_COLLAPSE = 25


class HugePages:
    """Allocates the huge pages of one file as its writers reach them. It never changes a byte of the file."""

    def __init__(self, descriptor: int, size: int) -> None:
        """Maps a file that is open to read and write, and extends it to `size`. Raises OSError if it cannot."""
        import numpy as np

        # A huge page needs an aligned address, so the file is mapped over an aligned part of a larger reservation,
        # and goes with it. No byte is touched through the mapping, so a full disk cannot raise SIGBUS.
        self._reservation = mmap.mmap(-1, size + _HUGE_PAGE, mmap.MAP_PRIVATE, mmap.PROT_READ)
        start = np.frombuffer(self._reservation, np.uint8).ctypes.data
        self._address = start + -start % _HUGE_PAGE
        parameters: list[type] = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
        self._advise = ctypes.CFUNCTYPE(ctypes.c_int, *parameters, use_errno=True)(("madvise", host.libc()))
        parameters += [ctypes.c_int, ctypes.c_int, ctypes.c_int64]
        map_at = ctypes.CFUNCTYPE(ctypes.c_void_p, *parameters, use_errno=True)(("mmap", host.libc()))
        if map_at(self._address, size, mmap.PROT_READ, mmap.MAP_SHARED | _MAP_FIXED, descriptor, 0) != self._address:
            raise OSError(ctypes.get_errno(), "mmap failed")
        if os.fstat(descriptor).st_size < size:
            os.ftruncate(descriptor, size)
        self._unallocated = bytearray([1]) * (size // _HUGE_PAGE)
        """A byte for each huge page of the file: 1 until a writer takes on allocating it."""
        self._seconds_lost = 0.0
        self._lock = threading.Lock()

    def allocate(self, offset: int, length: int) -> None:
        """Allocates the pages of a range that is about to be written. Where that fails, the write takes small ones."""
        with self._lock:
            stop = (offset + length - 1) // _HUGE_PAGE + 1
            first = self._unallocated.find(1, offset // _HUGE_PAGE, stop)
            if first < 0:
                return
            count = self._unallocated.rfind(1, first, stop) + 1 - first
            self._unallocated[first : first + count] = bytes(count)
        address = self._address + first * _HUGE_PAGE
        size = count * _HUGE_PAGE
        started = time.thread_time()
        for page in range(address, address + size, _HUGE_PAGE):  # Linux collapses no range that is wholly a hole.
            self._advise(page, mmap.PAGESIZE, MADV_POPULATE_READ)
        # EAGAIN is another thread's write to the same page. Any other failure would come again.
        has_failed = self._advise(address, size, _MADV_COLLAPSE) and ctypes.get_errno() != errno.EAGAIN
        self._advise(address, size, mmap.MADV_DONTNEED)  # Mapped pages would count against the memory cap.
        with self._lock:
            self._seconds_lost += time.thread_time() - started - count * _SECONDS_OF_SMALL_PAGES
            if has_failed or self._seconds_lost > _TOLERATED_LOSS:
                self._unallocated.clear()


def huge_pages_for(descriptor: int, size: int) -> HugePages | None:
    """The allocator for a file that is to have `size` bytes. None unless it is large, and on tmpfs."""
    if not host.LINUX or size < _SMALLEST_FILE or address_space_limit():
        return None
    try:
        fcntl.fcntl(descriptor, fcntl.F_GET_SEALS)  # Only a file in memory has seals.
        return HugePages(descriptor, size)
    except OSError:
        return None
