"""A container's limits on memory and cores, as either version of Linux's control groups states them."""

import os

import pytest

from lazyckpt.storage import system
from lazyckpt.storage.sizes import GIB
from lazyckpt.storage.system import kernel_files

GROUPS = "/sys/fs/cgroup"
MACHINE = {"/proc/meminfo": f"MemTotal: {128 * 2**20} kB\nMemAvailable: {64 * 2**20} kB\n"}
VERSION_1 = {
    "/proc/self/cgroup": "5:memory:/pod/job\n3:cpu,cpuacct:/pod/job\n1:name=systemd:/other\n",
    f"{GROUPS}/memory/pod/job/memory.limit_in_bytes": "9223372036854771712\n",
    f"{GROUPS}/cpu/pod/job/cpu.cfs_quota_us": "-1\n",
    f"{GROUPS}/cpu/pod/job/cpu.cfs_period_us": "100000\n",
}
LIMITS_1 = {
    f"{GROUPS}/memory/pod/memory.limit_in_bytes": f"{4 * GIB}\n",
    f"{GROUPS}/memory/pod/memory.stat": f"rss 0\ntotal_cache {2 * GIB}\ntotal_rss {GIB}\n",
    f"{GROUPS}/cpu/pod/cpu.cfs_quota_us": "250000\n",
    f"{GROUPS}/cpu/pod/cpu.cfs_period_us": "100000\n",
}
VERSION_2 = {
    "/proc/self/cgroup": "0::/pod/job\n",
    f"{GROUPS}/pod/job/memory.max": "max\n",
    f"{GROUPS}/pod/job/cpu.max": "max 100000\n",
}
LIMITS_2 = {
    f"{GROUPS}/pod/memory.max": f"{4 * GIB}\n",
    f"{GROUPS}/pod/memory.stat": f"anon {GIB}\nfile {2 * GIB}\nanon_thp 0\n",
    f"{GROUPS}/pod/cpu.max": "250000 100000\n",
}


@pytest.mark.parametrize(("groups", "limits"), [(VERSION_1, LIMITS_1), (VERSION_2, LIMITS_2)], ids=["v1", "v2"])
def test_the_limits_of_an_enclosing_group_count_and_its_page_cache_does_not(monkeypatch, groups, limits):
    files = MACHINE | groups
    monkeypatch.setattr(kernel_files, "text_of", lambda path: files.get(str(path), ""))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    assert (system.available_bytes(), system.core_count()) == (64 * GIB, 16)
    files |= limits
    assert (system.available_bytes(), system.core_count()) == (3 * GIB, 3)
