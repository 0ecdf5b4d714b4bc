"""Makes glibc give freed memory back. It keeps a heap for each thread, and an upload's threads come and go."""

import ctypes
import functools

from lazyckpt.storage.sizes import MIB

_libc = ctypes.CDLL(None)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@functools.cache
def keep_heaps_small() -> None:
    """Fixes two thresholds that otherwise rise, until every heap keeps tens of megabytes that no trim reaches."""
    if configure := getattr(_libc, "mallopt", None):
        configure(_M_TRIM_THRESHOLD, 2 * MIB)
        configure(_M_MMAP_THRESHOLD, 4 * MIB)


def return_freed_memory() -> None:
    if trim := getattr(_libc, "malloc_trim", None):
        trim(0)
