"""The `lazyckpt` command: flags and printing only. Results go to standard output, all else to standard error."""

import gc
import os
import signal
import sys
import threading
import warnings
from collections.abc import Sequence

from lazyckpt.cli.arguments import build_parser
from lazyckpt.errors import LazyCkptError, LazyCkptWarning, RefusedError

FAILED, REFUSED, INTERRUPTED = 1, 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    if argv is None:
        _own_the_process()
    arguments.whole_process = argv is None
    try:
        from lazyckpt.cli import commands

        with warnings.catch_warnings():
            warnings.simplefilter("ignore", LazyCkptWarning)  # The commands print them in their place.
            status: int = getattr(commands, arguments.command)(arguments)
        sys.stdout.flush()
        return status
    except LazyCkptError as error:
        print(f"lazyckpt: {error}", file=sys.stderr)
        return REFUSED if isinstance(error, RefusedError) else FAILED
    except KeyboardInterrupt:
        resume = " Run the same command again to resume." if arguments.command == "convert" else ""
        print(f"lazyckpt: interrupted.{resume}", file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:  # As in `lazyckpt inspect | head`.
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
