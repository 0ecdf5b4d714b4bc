"""Compares the cost of evaluating eight builds of a model in one command with that of evaluating one.

python -m benchmarks.evaluating [--model HuggingFaceTB/SmolLM2-135M-Instruct] [--samples 8] [--builds FOLDER]
"""

import argparse
import json
import resource
import statistics
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path

from benchmarks.measure import LAZYCKPT, measure, verdict
from lazyckpt import Checkpoint

BUILDS = ("q2_k.gguf", "q4_k_m.gguf", "q5_k_m.gguf", "q6_k.gguf", "q8_0.gguf", "mlx", "fp8", "nvfp4")
MOST_TIMES = 5


def evaluate(label: str, builds: Sequence[Path], model: str, samples: int) -> tuple[float, float, dict]:
    """Runs one command and prints its costs. Returns its seconds, its CPU seconds and its result."""
    before = cpu_seconds()
    run = measure([*LAZYCKPT, "evaluate", *builds, model, "--data", "builtin", "--samples", samples, "--json"])
    cpu = cpu_seconds() - before
    print(f"| {label} | {run.seconds:.1f} | {cpu:.1f} | {run.peak_mib:.0f} |", flush=True)
    return run.seconds, cpu, json.loads(run.stdout)


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def compare(model: str, folder: Path, samples: int) -> None:
    builds = [folder / name for name in BUILDS]
    with warnings.catch_warnings(action="ignore"):
        for build in builds:
            if not build.exists():
                Checkpoint.open(model).quantize(build.stem).save(build)
            Checkpoint.open(build).verify(model)  # Compiles its decoder, which is no part of the cost.

    print("| Evaluated | Seconds | CPU seconds | Peak MiB |\n|---|--:|--:|--:|")
    alone = [evaluate(build.name, [build], model, samples) for build in builds]
    seconds, cpu, together = evaluate("all eight", builds, model, samples)
    times = seconds / statistics.mean(each[0] for each in alone)
    cpu_times = cpu / statistics.mean(each[1] for each in alone)
    print(f"\nOn {alone[0][2]['tokens']} tokens, eight take {times:.2f} times as long as the mean of one,")
    print(f"and {cpu_times:.2f} times the CPU. At most {MOST_TIMES}: {verdict(is_met=times <= MOST_TIMES)}.")
    print(
        f"The figures are those of each alone: {verdict(is_met=[*together.values()] == [each[2] for each in alone])}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--samples", type=int, default=8, help="how many of the built-in texts to run on")
    parser.add_argument("--builds", type=Path, help="keep the builds in this folder")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        compare(arguments.model, arguments.builds or Path(scratch), arguments.samples)


if __name__ == "__main__":
    main()
