"""Which operating system this is, and access to its C library and its kernel's files."""

import ctypes
import functools
import os
import sys
from pathlib import Path
from typing import Any

POSIX = os.name == "posix"
LINUX = sys.platform == "linux"
MACOS = sys.platform == "darwin"
WINDOWS = sys.platform == "win32"


@functools.cache
def libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def linux_call(name: str) -> Any:
    """Looks up a libc function by name. None if libc lacks it, or the system is not Linux."""
    return getattr(libc(), name, None) if LINUX else None


def linux_library(path: str) -> Any:
    """A shared library, for calls of its C functions and of those that it links. None if the system is not Linux."""
    return ctypes.CDLL(path) if LINUX else None


def macos_call(name: str) -> Any:
    """Looks up a libc function by name. None if libc lacks it, or the system is not macOS."""
    return getattr(libc(), name, None) if MACOS else None


def kernel_text(path: str | Path) -> str:
    """The text of a file in /proc or /sys. Empty if this system has no such file."""
    if not LINUX:
        return ""
    try:
        return os.fsdecode(Path(path).read_bytes())
    except OSError:
        return ""
