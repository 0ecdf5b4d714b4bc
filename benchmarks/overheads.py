"""Two costs of being written in Python: compiling kernels on first use, and the time that workers hold Python's lock.

python -m benchmarks.overheads
"""

import argparse
import re
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks import models
from benchmarks.gguf import add_tokenizer
from benchmarks.measure import LAZYCKPT, measure, touch_memory, verdict
from benchmarks.standard import JOBS, Inputs
from lazyckpt.storage.sizes import GIB

_MOST_TIMES_WARM = 12
_MOST_LOCK_SHARE = 0.02
_SAMPLES_PER_SECOND = 500
_REPEATS = 5
_CORES = (2, 16)

# One worker runs, so that the profiler has a core to itself. It gets the chunks that so many cores would get.
_PROFILED = """
import shutil, sys, time
from lazyckpt import cli
from lazyckpt.engine import cpu

repeats, cores, *command = sys.argv[1:]
all_workers = cpu.CpuExecutor.workers
seconds = []

def one_worker(executor, schedule):
    work = all_workers(executor, schedule)[0]

    def profiled_worker():
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)

    return [profiled_worker]

cpu.CpuExecutor.workers = one_worker
for _ in range(int(repeats)):
    assert not cli.main([*command, "--threads", cores])
    shutil.rmtree(command[2])
print("worked", sum(seconds))
"""


def first_run(folder: Path, rounds: int) -> str:
    """The first `q4_k_m` of a tiny model, with an empty kernel cache, beside the next."""
    source = models.write_tiny_model(folder / "tiny")
    add_tokenizer(source, models.TINY_VOCABULARY)
    command = [*LAZYCKPT, "convert", source, folder / "tiny.gguf", "--quantize", "q4_k_m"]
    cache = folder / "kernels"
    seconds = []
    for _ in range(rounds):
        shutil.rmtree(cache, ignore_errors=True)
        for _ in range(2):
            touch_memory(GIB)
            seconds.append(measure(command, {"LAZYCKPT_KERNEL_CACHE": str(cache)}).seconds)
            (folder / "tiny.gguf").unlink()
    cold, warm = statistics.median(seconds[::2]), statistics.median(seconds[1::2])
    return (
        f"The first q4_k_m of a tiny model takes {cold:.2f} s, {cold / warm:.1f} times the {warm:.2f} s of the next. "
        f"The target is under {_MOST_TIMES_WARM}: {verdict(is_met=cold < _MOST_TIMES_WARM * warm)}."
    )


def lock_share(arguments: list[object], cores: int, folder: Path) -> float:
    """The share of a worker's time in which py-spy finds it holding Python's global interpreter lock."""
    samples = folder / "samples.txt"
    spy: list[object] = [Path(sys.executable).with_name("py-spy"), "record", "--gil", "--nonblocking"]
    spy += ["--rate", _SAMPLES_PER_SECOND, "--format", "raw", "--output", samples, "--"]
    touch_memory(3 * GIB)
    # py-spy's own status is at times a failure, when the command ends between two samples.
    said = measure([*spy, sys.executable, "-c", _PROFILED, _REPEATS, cores, *arguments], check=False).stdout
    seconds = float(re.findall(r"^worked (\S+)", said, re.MULTILINE)[0])
    stacks = [line.rsplit(" ", 1) for line in samples.read_text().splitlines()]
    in_worker = sum(int(count) for stack, count in stacks if "profiled_worker" in stack)
    # A stack that changed while it was read is lost. Those are shared out as the others are.
    kept, lost = map(int, re.findall(r"Samples: (\d+) Errors: (\d+)", said)[0])
    return in_worker * (kept + lost) / kept / (seconds * _SAMPLES_PER_SECOND)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["compiling", "lock"])
    parser.add_argument("--folder", default="/dev/shm", help="with 7 GB free (default: tmpfs)")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
        folder = Path(name)
        if "compiling" in arguments.parts:
            print(first_run(folder, arguments.rounds), end="\n\n", flush=True)
        if "lock" not in arguments.parts:
            return
        inputs = Inputs(folder)
        print(f"| Job | {' | '.join(f'Lock held, with the chunks of {cores} cores' for cores in _CORES)} |")
        print("|---|---|---|")
        for job in filter(lambda job: job.target, JOBS):
            command = inputs.command(job, folder / "out")
            measure(command)  # It may have kernels to compile.
            shutil.rmtree(folder / "out")
            shares = [lock_share(command[len(LAZYCKPT) :], cores, folder) for cores in _CORES]
            cells = [f"{share:.1%}: {verdict(is_met=share < _MOST_LOCK_SHARE)}" for share in shares]
            print(f"| {job.name} | {' | '.join(cells)} |", flush=True)
        print(f"\nThe target is under {_MOST_LOCK_SHARE:.0%}.")


if __name__ == "__main__":
    main()
