"""Runs a command, and measures its time and peak memory."""

import contextlib
import json
import mmap
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LAZYCKPT = (sys.executable, "-m", "lazyckpt")
LLAMA_CPP = ROOT / ".venv-llamacpp"

# A child's peak starts from its parent's size, so a tiny parent stands between us and the command.
_LAUNCHER = """
import json, resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.call(sys.argv[2:])
seconds = time.perf_counter() - start
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
json.dump([status, seconds, peak], open(sys.argv[1], "w"))
"""


@dataclass(frozen=True)
class Run:
    status: int
    seconds: float
    peak_mib: float
    """The largest resident size that the command, or any process it started, reached."""
    stdout: str
    stderr: str


def checkout_environment(extra: Mapping[str, str] | None = None) -> dict[str, str]:
    """Makes a child process import this checkout, and keep its bytecode as an installed package does."""
    own = {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "kernels")]), "PYTHONDONTWRITEBYTECODE": ""}
    return {**os.environ, **own, **(extra or {})}


def measure(command: Sequence[object], environment: Mapping[str, str] | None = None, *, check: bool = True) -> Run:
    with tempfile.NamedTemporaryFile() as record:
        launcher = [sys.executable, "-S", "-c", _LAUNCHER, record.name, *map(str, command)]
        child = subprocess.run(launcher, env=checkout_environment(environment), capture_output=True, text=True)
        if child.returncode:
            raise RuntimeError(f"could not run {command}:\n{child.stderr}")
        status, seconds, peak = json.load(record)
    if check and status:
        raise RuntimeError(f"{command} exited with {status}:\n{child.stderr[-4000:]}")
    return Run(status, seconds, peak / 2**20, child.stdout, child.stderr)


def touch_memory(size: int) -> None:
    """Takes some memory and frees it, just before a run.

    A virtual machine's host may take free pages back, and the next to use them then waits ten times as long.
    """
    with mmap.mmap(-1, size, mmap.MAP_PRIVATE) as memory:
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        memory[:: mmap.PAGESIZE] = bytes(len(range(0, size, mmap.PAGESIZE)))


def verdict(*, is_met: bool) -> str:
    return "met" if is_met else "missed"


def peer_python(name: str) -> Path:
    """The interpreter of an environment that `make setup` builds from `requirements/NAME.txt`."""
    python = ROOT / f".venv-{name}" / "bin" / "python"
    if not python.exists():
        raise RuntimeError(f"{python} is missing: run `make setup`.")
    return python
