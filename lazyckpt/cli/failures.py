"""Turns failures of the system, such as a full disk, no memory or no access, into one-line messages."""

import contextlib
import errno
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO

from lazyckpt import JobError, LazyCkptError
from lazyckpt.cli.console import WINDOWS


class _GuardedStream:
    """A wrapper of standard output that turns a failure to write into a clear error."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        with self.explained():
            return self.stream.write(text)

    def flush(self) -> None:
        with self.explained():
            self.stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    @contextlib.contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            discard_rest(self.stream)
            if isinstance(error, BrokenPipeError):
                raise
            if WINDOWS and error.errno == errno.EINVAL:  # This is how it reports a pipe whose reader has left.
                raise BrokenPipeError from error
            raise JobError(
                f"Cannot write to standard output: {error.strerror}. The work is done, and only its report is lost."
            ) from error


@contextlib.contextmanager
def guarded_output() -> Iterator[None]:
    """Guards standard output within the block, so that a failure to print or flush raises a JobError."""
    if sys.stdout is None:  # It was closed before the program started.
        with open(os.devnull, "w", encoding="utf-8", errors="ignore") as nowhere, contextlib.redirect_stdout(nowhere):
            yield
        return
    stream: Any = _GuardedStream(sys.stdout)
    with contextlib.redirect_stdout(stream):
        try:
            yield
        finally:
            stream.flush()


def discard_rest(stream: TextIO) -> None:
    """Points a broken stream at the null device, so that Python does not fail again as it flushes it on exit."""
    with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def explain_failure(error: Exception) -> LazyCkptError | None:
    """The error to show the user for an exception. None for one that is neither lazyckpt's nor the system's: a bug."""
    if isinstance(error, LazyCkptError):
        return error
    if isinstance(error, MemoryError):
        return JobError("The machine ran out of memory.")
    if isinstance(error, OSError) and error.strerror:
        return JobError(f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}.")
    return None
