"""Every job on the standard model, beside the fastest peer and beside the limit.

Each figure is a whole process followed by `sync`. The limit is `cp -r` of the larger of input and output.
"""

import argparse
import functools
import json
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import chart, models
from benchmarks.measure import LAZYCKPT, measure, peer_python


@dataclass
class Timings:
    seconds: list[float] = field(default_factory=list)
    peak_mib: float = 0

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def take(self, commands: Sequence[Sequence[object]], outputs: Path) -> None:
        outputs.mkdir()
        os.sync()
        runs = [measure(command) for command in commands]
        start = time.perf_counter()
        os.sync()
        self.seconds.append(sum(run.seconds for run in runs) + time.perf_counter() - start)
        self.peak_mib = max(self.peak_mib, *(run.peak_mib for run in runs))
        shutil.rmtree(outputs)


@dataclass
class Job:
    name: str
    source: str
    """`dense`, `gpt-oss`, or either of them with `:FORMAT` for its quantized form."""
    flags: str
    peers: Sequence[str] = ()
    """Functions of `peers.py` with their argument, each working on the output of the one before."""
    first_run_mib: float = 0
    ours: Timings = field(default_factory=Timings)
    limit: Timings = field(default_factory=Timings)
    peer: Timings = field(default_factory=Timings)


LIMITS = "--max-memory 256MiB --max-shard-size 1.2GB"
JOBS = [
    Job("reshard", "dense", "", ["transformers"]),
    Job("to fp8", "dense", "--quantize fp8", ["llmcompressor FP8_DYNAMIC"]),
    Job("to fp8-block", "dense", "--quantize fp8-block", ["llmcompressor FP8_BLOCK"]),
    Job("to int4", "dense", "--quantize int4", ["llmcompressor W4A16"]),
    Job("to nf4", "dense", "--quantize nf4", ["bitsandbytes"]),
    Job("to mxfp4", "dense", "--quantize mxfp4", ["llmcompressor MXFP4A16"]),
    Job("to nvfp4", "dense", "--quantize nvfp4", ["llmcompressor NVFP4A16"]),
    *(
        Job(f"to {name} by search", "dense", f"--quantize {name} --calibration CALIBRATION")
        for name in ("int4", "mxfp4", "nvfp4")
    ),
    Job("from fp8", "dense:fp8", "--dequantize", ["compressed_tensors"]),
    *(
        Job(f"from {name}", f"dense:{name}", "--dequantize")
        for name in ("fp8-block", "int8", "int4", "nf4", "mxfp4", "nvfp4")
    ),
    Job("from gpt-oss mxfp4", "gpt-oss:mxfp4", "--dequantize", ["transformers_mxfp4"]),
    Job("lora merge", "dense", "--lora ADAPTER", ["peft ADAPTER"]),
    Job(
        "full chain",
        "dense:fp8",
        "--dequantize --lora ADAPTER --quantize nvfp4 --draft-head eagle3",
        ["compressed_tensors", "peft ADAPTER", "llmcompressor NVFP4A16"],
    ),
]


class Bench:
    def __init__(self, folder: Path) -> None:
        self.folder, self.outputs = folder, folder / "outputs"
        self.adapter = models.write_standard_adapter(folder / "adapter")

    def source(self, name: str) -> Path:
        path, (base, _, format) = self.folder / name.replace(":", "-"), name.partition(":")
        if not path.exists():
            if format:
                measure([*LAZYCKPT, "convert", self.source(base), path, "--quantize", format, *LIMITS.split()])
            else:
                (models.write_gpt_oss if base == "gpt-oss" else models.write_standard_model)(path)
        return path

    def words(self, text: str) -> list[object]:
        inputs = {"ADAPTER": self.adapter}
        if "CALIBRATION" in text:
            inputs["CALIBRATION"] = self.calibration
        return [inputs.get(word, word) for word in text.split()]

    @functools.cached_property
    def calibration(self) -> Path:
        ids = self.folder / "ids.json"
        ids.write_text(json.dumps([list(range(128))]))
        file = self.folder / "importance.safetensors"
        measure([*LAZYCKPT, "calibrate", self.source("dense"), file, "--data", ids])
        return file

    def run(self, job: Job, rounds: int, peer_rounds: int) -> None:
        source, target = self.source(job.source), self.outputs / "out"
        ours = [*LAZYCKPT, "convert", source, target, *self.words(f"{job.flags} {LIMITS}")]
        # The first run compiles the kernels, and shows whether the output is the larger side.
        shutil.rmtree(os.environ["LAZYCKPT_KERNEL_CACHE"], ignore_errors=True)
        self.outputs.mkdir()
        job.first_run_mib = measure(ours).peak_mib
        larger = source
        if size_of(target) > size_of(source):
            larger = target.rename(self.folder / "larger")
        shutil.rmtree(self.outputs)

        for _ in range(rounds):
            job.limit.take([["cp", "-r", "--reflink=never", larger, target]], self.outputs)
            job.ours.take([ours], self.outputs)
        shutil.rmtree(self.folder / "larger", ignore_errors=True)
        for _ in range(peer_rounds if job.peers else 0):
            job.peer.take(self.peer_commands(job, source), self.outputs)

    def peer_commands(self, job: Job, source: Path) -> list[list[object]]:
        commands = []
        for number, peer in enumerate(job.peers):
            name, *argument = self.words(peer)
            python = peer_python("llmcompressor") if name == "llmcompressor" else sys.executable
            target = self.outputs / str(number)
            commands.append([python, "-P", Path(__file__).with_name("peers.py"), name, source, target, *argument])
            source = target
        return commands


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def row(job: Job) -> str:
    ours, limit = job.ours.median, job.limit.median
    peaks = f"{job.ours.peak_mib:.0f} ({job.first_run_mib:.0f})"
    cells = [job.name, f"{ours:.2f}", peaks, f"{limit:.2f}", f"{ours / limit:.2f}"]
    if job.peer.seconds:
        names = " + ".join(peer.split()[0].removesuffix("_mxfp4").replace("_", "-") for peer in job.peers)
        cells += [names, f"{job.peer.median:.1f}", f"{job.peer.peak_mib:.0f}", f"{job.peer.median / ours:.1f}"]
    return f"| {' | '.join(cells + [''] * (9 - len(cells)))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help="run only the jobs whose names contain one of these")
    parser.add_argument("--folder", help="on the disk to measure, with 20 GB free (default: the temporary folder)")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peer-rounds", type=int, default=3)
    parser.add_argument("--chart", type=Path, help="write an SVG chart here")
    arguments = parser.parse_args()
    jobs = [job for job in JOBS if not arguments.jobs or any(part in job.name for part in arguments.jobs)]

    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        os.environ["LAZYCKPT_KERNEL_CACHE"] = f"{folder}/kernels"
        bench = Bench(Path(folder))
        print("| Job | Seconds | MiB (first run) | `cp` seconds | Times `cp` | Peer | Seconds | MiB | Speed-up |")
        print("|---|--:|--:|--:|--:|---|--:|--:|--:|")
        for job in jobs:
            bench.run(job, arguments.rounds, arguments.peer_rounds)
            print(row(job), flush=True)
            pairs = zip(job.ours.seconds, job.limit.seconds, strict=True)
            print("  each round, ours/cp:", *(f"{ours:.2f}/{limit:.2f}" for ours, limit in pairs), file=sys.stderr)
        inspections = [measure([*LAZYCKPT, "inspect", bench.source("dense")]).seconds for _ in range(5)]
        print(f"\n`lazyckpt inspect`: {statistics.median(inspections):.2f} s")
    if arguments.chart:
        compared = {job.name: (job.limit.median, job.ours.median, job.peer.median) for job in jobs if job.peer.seconds}
        arguments.chart.write_text(chart.bars(compared, ("cp -r", "lazyckpt", "peer")))


if __name__ == "__main__":
    main()
