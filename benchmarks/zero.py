"""Converts a ZeRO-3 checkpoint to FP8 under a 256 MiB cap, beside `cp` of the same master weights.

    python -m benchmarks.zero [--layers 4] [--ranks 3] [--rounds 3] [--folder DIR] [--only open|convert]

The checkpoint is the standard model in float32, 4.5 GB with four layers, laid out as DeepSpeed does. It lacks the
optimizer's moments, which are never read, so that `cp` copies only the bytes that the job needs.
Each figure is the best time of a whole process followed by `sync`.

First it opens a run of Qwen3-30B-A3B's 18,867 tensors, each tiny, on 64 ranks under the same cap.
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
from benchmarks.models import Shapes, write_standard_model
from lazyckpt import Checkpoint

JOBS = {"FP8": ["--quantize", "fp8"], "bfloat16, then FP8": ["--cast", "bfloat16", "--quantize", "fp8"]}
_LISTING = "zero_pp_rank_{}_mp_rank_00_model_states.pt"
_MOST_TIMES_COPY = 2
_MANY_RANKS, _MANY_TENSORS, _CAP_MIB = 64, 18_867, 256


def listing_of(shapes: Shapes) -> dict[str, object]:
    return {
        "module": {name: torch.empty(0) for name in shapes},
        "buffer_names": [],
        "param_shapes": [{name: torch.Size(shape) for name, shape in shapes.items()}],
        "shared_params": {},
    }


def write_partition(folder: Path, rank: int, ranks: int, flat: torch.Tensor) -> None:
    state = {"zero_stage": 3, "partition_count": ranks, "fp32_flat_groups": [flat]}
    torch.save({"optimizer_state_dict": state}, folder / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")


def write_zero3(folder: Path, base: Path, ranks: int) -> Path:
    folder.mkdir()
    tensors = Checkpoint.open(base)
    shares = {name: -(-torch.Size(tensor.shape).numel() // ranks) for name, tensor in tensors.items()}
    listing = listing_of({name: tensor.shape for name, tensor in tensors.items()})
    for rank in range(ranks):
        flat = torch.zeros(sum(shares.values()))
        for place, (name, share) in zip(flat.split(list(shares.values())), shares.items(), strict=True):
            values = tensors[name].torch().flatten()[rank * share : (rank + 1) * share]
            place[: len(values)] = values
        write_partition(folder, rank, ranks, flat)
        torch.save(listing, folder / _LISTING.format(rank))
    return folder


def open_many_ranks(folder: Path) -> None:
    folder.mkdir()
    shapes = {f"model.layers.{number // 393}.weights.{number}": (8, _MANY_RANKS) for number in range(_MANY_TENSORS)}
    torch.save(listing_of(shapes), folder / _LISTING.format(0))
    for rank in range(_MANY_RANKS):
        write_partition(folder, rank, _MANY_RANKS, torch.zeros(8 * _MANY_TENSORS))
        if rank:
            shutil.copy(folder / _LISTING.format(0), folder / _LISTING.format(rank))
    command = [*LAZYCKPT, "convert", folder, folder.with_name("output"), "--dry-run", "--max-memory", f"{_CAP_MIB}MiB"]
    run = measure(command, check=False)
    outcome = "is refused after" if run.status else "opens and is planned in"
    print(
        f"{_MANY_TENSORS} tensors on {_MANY_RANKS} ranks: {outcome} {run.seconds:.1f} s, {run.peak_mib:.0f} MiB.",
        end=" ",
    )
    print(f"The target is {_CAP_MIB} MiB: {verdict(is_met=not run.status and run.peak_mib <= _CAP_MIB)}.", flush=True)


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
    parser.add_argument("--only", choices=["open", "convert"])
    arguments = parser.parse_args()
    if arguments.only != "convert":
        with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
            open_many_ranks(Path(scratch, "many"))
    if arguments.only == "open":
        return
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
