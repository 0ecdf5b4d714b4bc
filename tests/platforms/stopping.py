"""Runs the command, and stops it at a chosen step.

python -m tests.platforms.stopping HOW STEP COUNT ARGUMENT ...

At call number COUNT of STEP (`write`, or `rename` of a folder), it gets the signal named HOW. With `wait`, it prints
"waiting" and waits to be killed.
"""

import itertools
import os
import signal
import subprocess
import sys
import threading

from lazyckpt import cli
from lazyckpt.engine import ranges
from lazyckpt.storage import system

RANGE_BYTES = 50_000
_STEPS = {"write": [(system, "write_at")], "rename": [(os, "rename"), (system, "exchange")]}


def start(*arguments, module=__spec__.name):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-m", module, *map(str, arguments)], **pipes)


def command(*arguments, module="lazyckpt"):
    """The exit status, and the bytes of standard output and of standard error."""
    with start(*arguments, module=module) as child:
        output, errors = child.communicate()
    return child.returncode, output, errors


def main(how, step, count, *arguments):
    counter = itertools.count(1)

    def stopping(function):
        def call(*given):
            if (step == "write" or os.path.isdir(given[0])) and next(counter) == int(count):
                if how == "wait":
                    print("waiting", flush=True)
                    threading.Event().wait()
                signal.raise_signal(getattr(signal, how))
                threading.Event().wait()  # Or so small a job would end before its main thread noticed.
            return function(*given)

        return call

    for module, name in _STEPS[step]:
        setattr(module, name, stopping(getattr(module, name)))
    ranges.RANGE_BYTES = RANGE_BYTES
    sys.argv[1:] = arguments
    return cli.main()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
