"""Counts the cores that a job may use, and tells whether there may be a GPU."""

import math
import os

from lazyckpt.storage.system import host, kernel_files

_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA, AMD, and either under WSL.


def core_count() -> int:
    """The cores that this process may use, given its affinity and its control groups."""
    cores = len(os.sched_getaffinity(0)) if host.LINUX else os.cpu_count() or 1
    for group in kernel_files.control_groups("cpu"):
        quota = kernel_files.number_in(group / "cpu.max") or kernel_files.number_in(group / "cpu.cfs_quota_us")
        period = kernel_files.number_in(group / "cpu.max", 1) or kernel_files.number_in(group / "cpu.cfs_period_us")
        if quota and period:
            cores = min(cores, math.ceil(quota / period))
    return cores


def has_gpu_driver() -> bool:
    """Whether a GPU may be present. This costs far less than asking torch."""
    return host.LINUX and any(map(os.path.exists, _GPU_DRIVERS))
