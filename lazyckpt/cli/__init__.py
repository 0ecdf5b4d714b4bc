"""The `lazyckpt` command: flags and printing, over the library's public API.

Results go to standard output, and all else to standard error.
"""

import gc
import os
import signal
import sys
import threading
import warnings
from collections.abc import Sequence

from lazyckpt import LazyCkptError, LazyCkptWarning, RefusedError
from lazyckpt.cli.arguments import build_parser
from lazyckpt.cli.commands import FAILED, INTERRUPTED, REFUSED, Command
from lazyckpt.cli.printing import say


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit status.

    Given `argv`, it is a guest in another program, whose settings and memory are left out of it.
    """
    arguments = build_parser().parse_args(argv)
    arguments.whole_process = argv is None
    if arguments.whole_process:
        _own_the_process()
    command: Command = arguments.command
    try:
        with warnings.catch_warnings():
            # A command either prints warnings within its result, or asks for them as they arise.
            warnings.simplefilter("ignore", LazyCkptWarning)
            status = command.run(arguments)
        sys.stdout.flush()
        return status
    except RefusedError as error:
        say(error)
        return REFUSED
    except LazyCkptError as error:
        say(error)
        return FAILED
    except KeyboardInterrupt:
        advice = " Run the same command again to resume." if command.resumes else ""
        say(f"interrupted.{advice}")
        return INTERRUPTED
    except BrokenPipeError:
        # As in `lazyckpt inspect | head`. Python would fail again as it flushes on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED


def _own_the_process() -> None:
    # NumPy would start a thread for each core, for matrix routines that lazyckpt never calls.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Indexing makes millions of objects and no cycles, so frequent collections only cost time.
    gc.set_threshold(100_000, 50, 100)
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    if reconfigure := getattr(sys.stdout, "reconfigure", None):
        reconfigure(errors="backslashreplace")
