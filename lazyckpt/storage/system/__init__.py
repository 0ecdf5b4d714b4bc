"""All that is particular to an operating system: Linux, macOS or Windows.

Where a system lacks a call, a function does without it. It is then slower or knows less, but a job writes the same
bytes. docs/platforms.md lists the differences.
"""

from lazyckpt.storage.system.files import (
    abandon,
    allocated_bytes,
    change_time_ns,
    mapped,
    open_deletable,
    punch_hole,
    read_at,
    sync_disk,
    try_lock,
    write_at,
    write_back,
)
from lazyckpt.storage.system.folders import (
    exchange,
    is_mount_point,
    remove_tree,
    rename,
    replace,
    sync_folder,
    unlink_open,
)
from lazyckpt.storage.system.host import LINUX, POSIX, WINDOWS, linux_library
from lazyckpt.storage.system.huge_pages import huge_pages_for
from lazyckpt.storage.system.memory import (
    address_space_limit,
    available_bytes,
    keep_heaps_small,
    peak_resident_bytes,
    resident_bytes,
    return_freed_memory,
    reuse_freed_memory,
    untouched_buffer,
)
from lazyckpt.storage.system.paths import (
    comparable_parts,
    extended_path,
    folded,
    name_fault,
    path_of_file_url,
    real_path,
    usable_path,
)
from lazyckpt.storage.system.processes import (
    call_after_fork,
    calling_often,
    fork_safe_lock,
    hold_during_fork,
    seconds_without_a_core,
)
from lazyckpt.storage.system.processors import core_count, has_gpu_driver

__all__ = [
    "LINUX",
    "POSIX",
    "WINDOWS",
    "abandon",
    "address_space_limit",
    "allocated_bytes",
    "available_bytes",
    "call_after_fork",
    "calling_often",
    "change_time_ns",
    "comparable_parts",
    "core_count",
    "exchange",
    "extended_path",
    "folded",
    "fork_safe_lock",
    "has_gpu_driver",
    "hold_during_fork",
    "huge_pages_for",
    "is_mount_point",
    "keep_heaps_small",
    "linux_library",
    "mapped",
    "name_fault",
    "open_deletable",
    "path_of_file_url",
    "peak_resident_bytes",
    "punch_hole",
    "read_at",
    "real_path",
    "remove_tree",
    "rename",
    "replace",
    "resident_bytes",
    "return_freed_memory",
    "reuse_freed_memory",
    "seconds_without_a_core",
    "sync_disk",
    "sync_folder",
    "try_lock",
    "unlink_open",
    "untouched_buffer",
    "usable_path",
    "write_at",
    "write_back",
]
