"""Runs commands under a memory limit that the kernel enforces."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_ROOT = Path("/sys/fs/cgroup")


@contextmanager
def memory_cgroup(limit_bytes: int) -> Iterator[list[str]]:
    """Yields a prefix that runs a command in a new child of this process's own memory group."""
    groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    if "memory" in groups:
        parent, limit = _ROOT / "memory" / groups["memory"].lstrip("/"), "memory.limit_in_bytes"
        swap_limit, swap = "memory.memsw.limit_in_bytes", limit_bytes
    else:
        parent, limit = _ROOT / groups[""].lstrip("/"), "memory.max"
        swap_limit, swap = "memory.swap.max", 0
    group = parent / f"lazyckpt-{os.urandom(4).hex()}"
    try:
        try:
            group.mkdir()
            (group / limit).write_text(str(limit_bytes))
            if (group / swap_limit).exists():
                (group / swap_limit).write_text(str(swap))
        except OSError as error:
            raise RuntimeError(f"Cannot make a memory group in {parent}: {error.strerror}.") from error
        yield ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(group / "cgroup.procs")]
    finally:
        if group.exists():
            group.rmdir()
