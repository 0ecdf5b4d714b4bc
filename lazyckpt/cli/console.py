"""Prepares standard output and standard error, so that a result prints alike on every system."""

import os
import sys

WINDOWS = sys.platform == "win32"


def prepare_streams() -> None:
    """Makes sure that any name can be printed. It changes the whole process."""
    for stream in (sys.stdout, sys.stderr):
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors="backslashreplace")
            # A pipe or a file would get the system's legacy code page, and other line ends than elsewhere.
            if WINDOWS and not stream.isatty() and not os.environ.get("PYTHONIOENCODING"):
                reconfigure(encoding="utf-8", errors="backslashreplace", newline="\n")


def shows_color() -> bool:
    """Whether standard output is a terminal in which colours are wanted. On Windows, this switches them on."""
    if not sys.stdout.isatty() or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return False
    if WINDOWS:
        from colorama.winterm import enable_vt_processing

        return bool(enable_vt_processing(sys.stdout.fileno()))
    return True
