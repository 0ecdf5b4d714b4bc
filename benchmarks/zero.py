"""Converts a ZeRO-3 checkpoint to FP8 under a 256 MiB cap, beside `cp` of the same master weights.

    python -m benchmarks.zero [--layers 4] [--ranks 3] [--rounds 3] [--folder DIR]

The checkpoint is the standard model in float32, 4.5 GB with four layers, laid out as DeepSpeed does. It lacks the
optimizer's moments, which are never read, so that `cp` copies only the bytes that the job needs.
Each figure is the best time of a whole process followed by `sync`.
"""

import argparse
import os
import shutil
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks.measure import LAZYCKPT, measure, verdict
from benchmarks.models import write_standard_model
from lazyckpt import Checkpoint

JOBS = {"FP8": ["--quantize", "fp8"], "bfloat16, then FP8": ["--cast", "bfloat16", "--quantize", "fp8"]}
_MOST_TIMES_COPY = 2


def write_zero3(folder: Path, base: Path, ranks: int) -> Path:
    folder.mkdir()
    tensors = Checkpoint.open(base)
    shares = {name: -(-torch.Size(tensor.shape).numel() // ranks) for name, tensor in tensors.items()}
    listing = {
        "module": {name: torch.empty(0) for name in tensors},
        "buffer_names": [],
        "param_shapes": [{name: torch.Size(tensor.shape) for name, tensor in tensors.items()}],
        "shared_params": {},
    }
    for rank in range(ranks):
        flat = torch.zeros(sum(shares.values()))
        for place, (name, share) in zip(flat.split(list(shares.values())), shares.items(), strict=True):
            values = tensors[name].torch().flatten()[rank * share : (rank + 1) * share]
            place[: len(values)] = values
        state = {"zero_stage": 3, "partition_count": ranks, "fp32_flat_groups": [flat]}
        torch.save({"optimizer_state_dict": state}, folder / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
        torch.save(listing, folder / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")
    return folder


def timed(command: Sequence[object], output: Path) -> tuple[float, float]:
    """Seconds and peak MiB."""
    shutil.rmtree(output, ignore_errors=True)
    os.sync()
    run = measure(command)
    start = time.perf_counter()
    os.sync()
    return run.seconds + time.perf_counter() - start, run.peak_mib


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--ranks", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path)
    arguments = parser.parse_args()
    rounds = range(arguments.rounds)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        base = write_standard_model(Path(scratch, "base"), arguments.layers)
        source = write_zero3(Path(scratch, "zero"), base, arguments.ranks)
        output = Path(scratch, "output")
        size = sum(file.stat().st_size for file in source.iterdir())
        copy = min(timed(["cp", "-r", "--reflink=never", source, output], output)[0] for _ in rounds)
        print(f"{size / 1e9:.2f} GB on {arguments.ranks} ranks. cp: {copy:.2f} s")
        for label, flags in JOBS.items():
            command = [*LAZYCKPT, "convert", source, output, "--like", base, *flags, "--max-memory", "256MiB"]
            runs = [timed(command, output) for _ in rounds]
            seconds = min(seconds for seconds, _ in runs)
            peak = max(peak for _, peak in runs)
            assert Checkpoint.open(output).verify(base, max_error=0.04)
            print(f"{label}: {seconds:.2f} s, {seconds / copy:.2f} of cp's time, {peak:.0f} MiB.", end=" ")
            print(f"The target is {_MOST_TIMES_COPY} times: {verdict(is_met=seconds <= _MOST_TIMES_COPY * copy)}.")


if __name__ == "__main__":
    main()
