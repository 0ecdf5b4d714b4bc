"""The `lazyckpt` command: flags and printing, over the library's public API.

Results go to standard output, and all else to standard error.
"""

import atexit
import gc
import os
import signal
import sys
import threading
import warnings
from collections.abc import Sequence

import lazyckpt
from lazyckpt import LazyCkptWarning, RefusedError
from lazyckpt.cli.commands import FAILED, INTERRUPTED, REFUSED, Command, build_parser
from lazyckpt.cli.console import prepare_streams
from lazyckpt.cli.failures import discard_rest, explain_failure, guarded_output
from lazyckpt.cli.printing import say


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the `lazyckpt` command line, and returns its exit status.

    With `argv` it runs inside another program, so it changes no process-wide setting and caps only its own memory.
    """
    try:
        with guarded_output():
            return _run(argv)
    except BrokenPipeError:  # As in `lazyckpt inspect | head`.
        return FAILED
    except Exception as error:
        explained = explain_failure(error)
        if explained is None:
            raise
        return _report(explained, REFUSED if isinstance(explained, RefusedError) else FAILED)


def _run(argv: Sequence[str] | None) -> int:
    arguments = build_parser().parse_args(argv)
    arguments.whole_process = argv is None
    if arguments.whole_process:
        _own_the_process()
    command: Command = arguments.command
    cap = getattr(arguments, "max_memory", None) if arguments.whole_process else None
    try:
        with (
            lazyckpt.process_limits(cap),
            lazyckpt.showing_progress(getattr(arguments, "progress", None)),
            warnings.catch_warnings(),
        ):
            # A command either prints warnings within its result, or asks for them as they arise.
            warnings.simplefilter("ignore", LazyCkptWarning)
            return command.run(arguments)
    except KeyboardInterrupt:
        advice = " Run the same command again to resume." if command.resumes else ""
        return _report(f"interrupted.{advice}", INTERRUPTED)


def _report(message: object, status: int) -> int:
    try:
        say(message)
    except OSError:  # Standard error is full or closed, so the status has to tell.
        discard_rest(sys.stderr)
    return status


def _own_the_process() -> None:
    # NumPy would start a thread for each core, for matrix routines that lazyckpt never calls.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Indexing makes millions of objects and no cycles, so frequent collections only cost time.
    gc.set_threshold(100_000, 50, 100)
    atexit.register(_skip_last_collection)
    # oneDNN, within torch, keeps compiled code for each shape that it has met, by default for the last 1,024.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "96")
    if threading.current_thread() is threading.main_thread():
        for name in ("SIGTERM", "SIGBREAK"):  # The second is Windows' Ctrl-Break.
            if hasattr(signal, name):
                signal.signal(getattr(signal, name), signal.default_int_handler)
    prepare_streams()


def _skip_last_collection() -> None:
    """Skips the garbage collection at exit, which only costs time. With Triton it must run, or leaks are reported."""
    if "triton" not in sys.modules:
        gc.freeze()
