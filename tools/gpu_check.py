"""Proves the GPU path on this host, with its own Python and packages. It installs nothing, and needs no network.

Each step runs in a process of its own, and is stopped after five minutes. One that fails does not stop the others.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LIMIT_SECONDS = 300
_HAS_GPU = "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch finds no GPU.')"
_BENCHMARK = "benchmarks.gpu"


def _tests(selection: str) -> list[str]:
    return ["-m", "pytest", "tests/engine/gpu/test_real_device.py", "-q", "-rs", "-k", selection]


STEPS = {
    "compile": ["-c", "import tools.gpu_check as check; check.compile_cpu_kernels()"],
    "kernels": _tests("(test_a_kernel and not ggml_k and not gptq) or test_offsets or test_nan"),
    "searches": _tests("(test_a_kernel and (ggml_k or gptq)) or test_a_gguf"),
    "conversions": _tests("test_a_conversion"),
    "memory": _tests("device_memory"),
    "models": _tests("test_calibration"),
    "kernel-speed": ["-m", _BENCHMARK, "kernels"],
    "job-speed": ["-m", _BENCHMARK, "jobs"],
    "file-speed": ["-m", _BENCHMARK, "files"],
    "gptq-speed": ["-m", _BENCHMARK, "gptq", "--layers", "6"],
    "core-scaling": ["-m", _BENCHMARK, "cores"],
}
"""Python's arguments for each step."""
_AFTER_COMPILING = {"kernels", "searches", "conversions"}
_WITHOUT_GPU = {"compile", "core-scaling"}


def compile_cpu_kernels() -> None:
    """Fills the cache with the CPU's kernels that the GPU's are compared with, on all cores."""
    from lazyckpt.storage.system import core_count
    from lazyckpt_kernels.gpu import TWINS

    with ProcessPoolExecutor(core_count()) as pool:
        list(pool.map(_compile, sorted(TWINS)))


def _compile(name: str) -> None:
    from lazyckpt_kernels import cpu
    from tests.kernels.cases import CASES, call

    for arguments in CASES[name]:
        call(cpu.kernel(name), arguments)


def run_step(arguments: Sequence[str]) -> str:
    """Runs Python with these arguments, and says how that went."""
    search_path = [str(ROOT), str(ROOT / "kernels"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(search_path), "PYTHONUNBUFFERED": "1"}
    with subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=environment, start_new_session=True) as child:
        try:
            return "failed" if child.wait(LIMIT_SECONDS) else "passed"
        except subprocess.TimeoutExpired:
            return "timed out"
        finally:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)  # With the jobs that it has started.


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", metavar="STEP", help=f"any of {', '.join(STEPS)} (default: all)")
    parser.add_argument("--folder", help="for the benchmarks' scratch files (default: the temporary folder)")
    options = parser.parse_args(arguments)
    wanted = set(options.steps or STEPS)
    if unknown := wanted - STEPS.keys():
        parser.error(f"there is no step {', '.join(sorted(unknown))}")
    if wanted & _AFTER_COMPILING:
        wanted.add("compile")
    # Without a GPU the tests would be skipped, and so seem to pass.
    if wanted - _WITHOUT_GPU and run_step(["-c", _HAS_GPU]) != "passed":
        return 1

    outcomes = {}
    for name in filter(wanted.__contains__, STEPS):
        print(f"\n== {name}", flush=True)
        folder = ["--folder", os.path.abspath(options.folder)] if options.folder and _BENCHMARK in STEPS[name] else []
        start = time.monotonic()
        outcomes[name] = run_step([*STEPS[name], *folder]), time.monotonic() - start
    print()
    for name, (outcome, seconds) in outcomes.items():
        print(f"{name}: {outcome} after {seconds:.0f} s")
    return int(any(outcome != "passed" for outcome, _ in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
