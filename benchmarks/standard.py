"""Every job on the standard model, beside `cp`, the limit and the fastest peer.

Each figure is the best of several whole processes, each followed by `sync`. `cp -r` copies the larger of input and
output. The limit is `bound.py`: all cores read the input and write as many bytes as the output has.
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
from benchmarks.measure import LAZYCKPT, measure, peer_python, verdict


@dataclass
class Timings:
    seconds: list[float] = field(default_factory=list)
    peak_mib: float = 0

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def best(self) -> float:
        return min(self.seconds)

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
    target: float | None = None
    """How many times as long as `cp` it may take, on tmpfs."""
    first_run_mib: float = 0
    copy: Timings = field(default_factory=Timings)
    ours: Timings = field(default_factory=Timings)
    limit: Timings = field(default_factory=Timings)
    peer: Timings = field(default_factory=Timings)


LIMITS = "--max-memory 256MiB --max-shard-size 1.2GB"
VERIFY = "verify"
_CHAIN = "--dequantize --lora ADAPTER --quantize nvfp4"
JOBS = [
    Job("reshard", "dense", "", ["transformers"]),
    Job("to fp8", "dense", "--quantize fp8", ["llmcompressor FP8_DYNAMIC"], 0.85),
    Job("to fp8-block", "dense", "--quantize fp8-block", ["llmcompressor FP8_BLOCK"], 0.85),
    Job("to int8", "dense", "--quantize int8", target=0.85),
    Job("to int4", "dense", "--quantize int4", ["llmcompressor W4A16"], 0.85),
    Job("to nf4", "dense", "--quantize nf4", ["bitsandbytes"], 0.85),
    Job("to mxfp4", "dense", "--quantize mxfp4", ["llmcompressor MXFP4A16"], 0.85),
    Job("to nvfp4", "dense", "--quantize nvfp4", ["llmcompressor NVFP4A16"], 0.85),
    Job("to mlx", "dense", "--quantize mlx", target=0.85),
    *(
        Job(f"to {name} by search", "dense", f"--quantize {name} --calibration CALIBRATION", target=3)
        for name in ("int4", "mxfp4", "nvfp4")
    ),
    Job("from fp8", "dense:fp8", "--dequantize", ["compressed_tensors"], 1.0),
    *(
        Job(f"from {name}", f"dense:{name}", "--dequantize", target=1.0)
        for name in ("fp8-block", "int8", "int4", "nf4", "mxfp4", "nvfp4", "mlx")
    ),
    Job("from gpt-oss mxfp4", "gpt-oss:mxfp4", "--dequantize", ["transformers_mxfp4"], 1.0),
    Job("lora merge", "dense", "--lora ADAPTER", ["peft ADAPTER"], 1.0),
    Job("chain", "dense:fp8", _CHAIN, ["compressed_tensors", "peft ADAPTER", "llmcompressor NVFP4A16"], 1.3),
    Job(VERIFY, "dense:fp8", "", target=1.1),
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
        source = self.source(job.source)
        target = self.outputs / "out"
        inputs = [source]
        ours = [*LAZYCKPT, "convert", source, target, *self.words(f"{job.flags} {LIMITS}")]
        if job.name == VERIFY:
            inputs.append(self.source("dense"))
            ours = [*LAZYCKPT, VERIFY, *inputs, "--max-memory", "256MiB"]
        # The first run compiles the kernels, and shows the output's size.
        shutil.rmtree(os.environ["LAZYCKPT_KERNEL_CACHE"], ignore_errors=True)
        self.outputs.mkdir()
        job.first_run_mib = measure(ours).peak_mib
        written = size_of(target)
        larger = max(inputs, key=size_of)
        if written > size_of(larger):
            larger = target.rename(self.folder / "larger")
        shutil.rmtree(self.outputs)

        bound = limit_command(inputs, target, written)
        for _ in range(rounds):
            job.copy.take([["cp", "-r", "--reflink=never", larger, target]], self.outputs)
            job.limit.take([bound], self.outputs)
            job.ours.take([ours], self.outputs)
        shutil.rmtree(self.folder / "larger", ignore_errors=True)
        for _ in range(peer_rounds if job.peers else 0):
            job.peer.take(self.peer_commands(job, source), self.outputs)
        if ":" in job.source:  # tmpfs has no room for them all.
            shutil.rmtree(source)

    def peer_commands(self, job: Job, source: Path) -> list[list[object]]:
        commands = []
        for number, peer in enumerate(job.peers):
            name, *argument = self.words(peer)
            python = peer_python("llmcompressor") if name == "llmcompressor" else sys.executable
            target = self.outputs / str(number)
            commands.append([python, "-P", Path(__file__).with_name("peers.py"), name, source, target, *argument])
            source = target
        return commands


def limit_command(inputs: Sequence[Path], target: Path, written: int) -> list[object]:
    return [sys.executable, "-S", Path(__file__).with_name("bound.py"), target, written, *inputs]


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


_COLUMNS = (
    "Job",
    "Seconds",
    "MiB (first run)",
    "Times the limit",
    "Times `cp`",
    "Target",
    "Peer",
    "Its MiB",
    "Speed-up",
)


def row(job: Job) -> str:
    ours = job.ours.best
    times_copy = ours / job.copy.best
    cells = [job.name, f"{ours:.2f}", f"{job.ours.peak_mib:.0f} ({job.first_run_mib:.0f})"]
    cells += [f"{ours / job.limit.best:.1f}", f"{times_copy:.2f}"]
    cells.append(f"{job.target}: {verdict(is_met=times_copy <= job.target)}" if job.target else "")
    if job.peer.seconds:
        names = " + ".join(peer.split()[0].removesuffix("_mxfp4").replace("_", "-") for peer in job.peers)
        cells += [names, f"{job.peer.peak_mib:.0f}", f"{job.peer.best / ours:.0f}"]
    return f"| {' | '.join(cells + [''] * (len(_COLUMNS) - len(cells)))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help="run only the jobs whose names contain one of these")
    parser.add_argument("--folder", default="/dev/shm", help="with 12 GB free (default: tmpfs)")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peer-rounds", type=int, default=1)
    parser.add_argument("--chart", type=Path, help="write an SVG chart here")
    arguments = parser.parse_args()
    jobs = [job for job in JOBS if not arguments.jobs or any(part in job.name for part in arguments.jobs)]

    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        os.environ["LAZYCKPT_KERNEL_CACHE"] = f"{folder}/kernels"
        bench = Bench(Path(folder))
        print(f"| {' | '.join(_COLUMNS)} |\n|---|--:|--:|--:|--:|---|---|--:|--:|")
        for job in jobs:
            bench.run(job, arguments.rounds, arguments.peer_rounds)
            print(row(job), flush=True)
        inspections = [measure([*LAZYCKPT, "inspect", bench.source("dense")]).seconds for _ in range(5)]
        print(f"\n`lazyckpt inspect`: {min(inspections):.2f} s")
    if arguments.chart:
        compared = {job.name: (job.copy.best, job.ours.best, job.peer.best) for job in jobs if job.peer.seconds}
        arguments.chart.write_text(chart.bars(compared, ("cp -r", "lazyckpt", "peer")))


if __name__ == "__main__":
    main()
