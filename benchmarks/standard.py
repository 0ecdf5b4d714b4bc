"""Every job on the standard model with default options, beside the limit and the fastest peer.

Each figure is a whole process followed by `sync`: the best of several, but by default one run of a peer. The limit is
`bound.py`: all cores read the input and write as many bytes as the output has, in plain writes. For the ratio to it,
both sides have their start-up taken off, which is the time of the same command on a tiny model.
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
from benchmarks.measure import LAZYCKPT, measure, peer_python, touch_memory, verdict
from lazyckpt.storage.sizes import GIB, MIB

PEER_BYTES = 9 * GIB
"""The memory that a peer's run may take, its output on tmpfs included."""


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

    def take(self, commands: Sequence[Sequence[object]], outputs: Path, memory: int = 3 * GIB) -> None:
        """Times the commands once more, and deletes what they wrote. `memory` is about as much as they need."""
        outputs.mkdir()
        os.sync()
        touch_memory(memory)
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
    """How many times as long as the limit it may take, on tmpfs."""
    first_run_mib: float = 0
    ours: Timings = field(default_factory=Timings)
    limit: Timings = field(default_factory=Timings)
    peer: Timings = field(default_factory=Timings)
    start_up: Timings = field(default_factory=Timings)
    limit_start_up: Timings = field(default_factory=Timings)

    @property
    def times_limit(self) -> float:
        return (self.ours.best - self.start_up.best) / (self.limit.best - self.limit_start_up.best)


VERIFY = "verify"
_CHAIN = "--dequantize --lora ADAPTER --quantize nvfp4"
JOBS = [
    Job("reshard", "dense", "", ["transformers"]),
    Job("to fp8", "dense", "--quantize fp8", ["llmcompressor FP8_DYNAMIC"], 1.4),
    Job("to fp8-block", "dense", "--quantize fp8-block", ["llmcompressor FP8_BLOCK"]),
    Job("to int8", "dense", "--quantize int8"),
    Job("to int4", "dense", "--quantize int4", ["llmcompressor W4A16"]),
    Job("to nf4", "dense", "--quantize nf4", ["bitsandbytes"]),
    Job("to mxfp4", "dense", "--quantize mxfp4", ["llmcompressor MXFP4A16"]),
    Job("to nvfp4", "dense", "--quantize nvfp4", ["llmcompressor NVFP4A16"], 2.0),
    Job("to mlx", "dense", "--quantize mlx"),
    *(
        Job(f"to {name} by search", "dense", f"--quantize {name} --calibration CALIBRATION")
        for name in ("int4", "mxfp4", "nvfp4")
    ),
    Job("from fp8", "dense:fp8", "--dequantize", ["compressed_tensors"], 1.4),
    *(
        Job(f"from {name}", f"dense:{name}", "--dequantize")
        for name in ("fp8-block", "int8", "int4", "nf4", "mxfp4", "nvfp4", "mlx")
    ),
    Job("from gpt-oss mxfp4", "gpt-oss:mxfp4", "--dequantize", ["transformers_mxfp4"]),
    Job("lora merge", "dense", "--lora ADAPTER", ["peft ADAPTER"], 1.6),
    Job("chain", "dense:fp8", _CHAIN, ["compressed_tensors", "peft ADAPTER", "llmcompressor NVFP4A16"], 3.5),
    Job(VERIFY, "dense:fp8", ""),
]


class Inputs:
    """The models, adapter and calibration that the jobs read, at full size or tiny. Each is made on first use."""

    def __init__(self, folder: Path, *, tiny: bool = False) -> None:
        self._folder = folder
        self._is_tiny = tiny
        self._adapter = models.write_standard_adapter(folder / "adapter", tiny=tiny)

    def source(self, name: str) -> Path:
        if self._is_tiny:
            name = name.replace("gpt-oss", "dense")
        path, (base, _, format) = self._folder / name.replace(":", "-"), name.partition(":")
        if path.exists():
            return path
        if format:
            measure([*LAZYCKPT, "convert", self.source(base), path, "--quantize", format])
            return path
        if self._is_tiny:
            return models.write_tiny_model(path)
        return (models.write_gpt_oss if base == "gpt-oss" else models.write_standard_model)(path)

    def words(self, text: str) -> list[object]:
        inputs = {"ADAPTER": self._adapter}
        if "CALIBRATION" in text:
            inputs["CALIBRATION"] = self._calibration
        return [inputs.get(word, word) for word in text.split()]

    def read_by(self, job: Job) -> list[Path]:
        return [self.source(job.source), *([self.source("dense")] if job.name == VERIFY else [])]

    def command(self, job: Job, target: Path) -> list[object]:
        if job.name == VERIFY:
            return [*LAZYCKPT, VERIFY, *self.read_by(job)]
        return [*LAZYCKPT, "convert", self.source(job.source), target, *self.words(job.flags)]

    @functools.cached_property
    def _calibration(self) -> Path:
        ids = self._folder / "ids.json"
        ids.write_text(json.dumps([list(range(128))]))
        file = self._folder / "importance.safetensors"
        measure([*LAZYCKPT, "calibrate", self.source("dense"), file, "--data", ids])
        return file


class Bench:
    """Times jobs, with all files in one folder."""

    def __init__(self, folder: Path) -> None:
        self.outputs = folder / "outputs"
        self.full = Inputs(folder / "full")
        self.tiny = Inputs(folder / "tiny", tiny=True)

    def run(self, job: Job, rounds: int, peer_rounds: int) -> None:
        target = self.outputs / "out"
        ours, tiny = (inputs.command(job, target) for inputs in (self.full, self.tiny))
        # The first run compiles the kernels, and shows the output's size.
        shutil.rmtree(os.environ["LAZYCKPT_KERNEL_CACHE"], ignore_errors=True)
        self.outputs.mkdir()
        job.first_run_mib = measure(ours).peak_mib
        bound = limit_command(self.full.read_by(job), target, size_of(target))
        shutil.rmtree(self.outputs)

        for _ in range(rounds):
            job.limit.take([bound], self.outputs)
            job.ours.take([ours], self.outputs)
            job.limit_start_up.take([limit_command(self.tiny.read_by(job), target, 0)], self.outputs, MIB)
            job.start_up.take([tiny], self.outputs, 256 * MIB)
        source = self.full.source(job.source)
        for _ in range(peer_rounds if job.peers else 0):
            job.peer.take(self.peer_commands(job, source), self.outputs, PEER_BYTES)
        if ":" in job.source:  # tmpfs has no room for them all.
            shutil.rmtree(source)

    def peer_commands(self, job: Job, source: Path) -> list[list[object]]:
        commands = []
        for number, peer in enumerate(job.peers):
            name, *argument = self.full.words(peer)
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
    "Start-up",
    "MiB (first run)",
    "Times the limit",
    "Target",
    "Peer",
    "Its MiB",
    "Speed-up",
)


def row(job: Job) -> str:
    ours = job.ours.best
    cells = [job.name, f"{ours:.2f}", f"{job.start_up.best:.2f}", f"{job.ours.peak_mib:.0f} ({job.first_run_mib:.0f})"]
    cells.append(f"{job.times_limit:.2f}")
    cells.append(f"{job.target}: {verdict(is_met=job.times_limit <= job.target)}" if job.target else "")
    if job.peer.seconds:
        names = " + ".join(peer.split()[0].removesuffix("_mxfp4").replace("_", "-") for peer in job.peers)
        cells += [names, f"{job.peer.peak_mib:.0f}", f"{job.peer.best / ours:.0f}"]
    return f"| {' | '.join(cells + [''] * (len(_COLUMNS) - len(cells)))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help="run only the jobs whose names contain one of these")
    parser.add_argument("--targets-only", action="store_true", help="run only the jobs that have a target")
    parser.add_argument("--folder", default="/dev/shm", help="with 14 GB free (default: tmpfs)")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peer-rounds", type=int, default=1)
    parser.add_argument("--chart", type=Path, help="write an SVG chart here")
    arguments = parser.parse_args()
    jobs = [job for job in JOBS if not arguments.jobs or any(part in job.name for part in arguments.jobs)]
    jobs = [job for job in jobs if job.target or not arguments.targets_only]

    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        os.environ["LAZYCKPT_KERNEL_CACHE"] = f"{folder}/kernels"
        bench = Bench(Path(folder))
        print(f"| {' | '.join(_COLUMNS)} |\n|---|--:|--:|--:|--:|---|---|--:|--:|")
        for job in jobs:
            bench.run(job, arguments.rounds, arguments.peer_rounds)
            print(row(job), flush=True)
        dense, copy = bench.full.source("dense"), Timings()
        for _ in range(arguments.rounds):
            copy.take([["cp", "-r", "--reflink=never", dense, bench.outputs / "out"]], bench.outputs)
        inspections = [measure([*LAZYCKPT, "inspect", dense]).seconds for _ in range(arguments.rounds)]
        print(f"\n`cp -r` of the model: {copy.best:.2f} s. `lazyckpt inspect`: {min(inspections):.2f} s.")
    if arguments.chart:
        compared = {job.name: (job.limit.best, job.ours.best, job.peer.best) for job in jobs if job.peer.seconds}
        arguments.chart.write_text(chart.bars(compared, ("the limit", "lazyckpt", "peer")))


if __name__ == "__main__":
    main()
