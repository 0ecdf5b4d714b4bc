"""Reads what Linux tells of this process in /proc and /sys. On other systems, every such file counts as empty."""

import os
from collections.abc import Iterator
from pathlib import Path

from lazyckpt.storage.system import host

_CGROUPS = Path("/sys/fs/cgroup")


def text_of(path: str | Path) -> str:
    """The text of a file in /proc or /sys. Empty if this system has no such file."""
    if not host.LINUX:
        return ""
    try:
        return os.fsdecode(Path(path).read_bytes())
    except OSError:
        return ""


def control_groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and its ancestors, under either version of cgroups.

    See https://man7.org/linux/man-pages/man7/cgroups.7.html.
    """
    for line in text_of("/proc/self/cgroup").splitlines():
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


def number_in(path: str | Path, position: int = 0) -> int:
    """Reads the word at `position` of a /proc or /sys file as an integer. 0 if it is missing or no number."""
    words = text_of(path).split()
    if position < len(words) and words[position].isdigit():
        return int(words[position])
    return 0


def field_in(path: str | Path, name: str) -> int:
    """The number after `name` in a kernel file with one field a line, or 0."""
    for line in text_of(path).splitlines():
        words = line.split()
        if words[:1] == [name]:
            return int(words[1])
    return 0
