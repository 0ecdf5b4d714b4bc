"""Which operating system this is, and access to its C library."""

import ctypes
import functools
import os
import sys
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
