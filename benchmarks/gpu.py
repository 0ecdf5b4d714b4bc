"""Measures the GPU path: each kernel against a device copy and eager torch, then the standard model end to end.

python -m benchmarks.gpu [FOLDER]

FOLDER, for about 7 GB of scratch files, defaults to the temporary one. Fails if a GPU's output is not the CPU's, or if
a job outgrows its memory cap. A speed below its target is only reported.
"""

import filecmp
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.measure import LAZYCKPT, Run, measure
from benchmarks.models import write_standard_adapter, write_standard_model
from lazyckpt_kernels.gpu import kernel

_TARGET_SHARE = 0.6


class Case(NamedTuple):
    name: str
    arguments: Sequence[Any]
    eager: Callable[[], object]
    """The same work in plain torch. It is timed, and need not round alike."""
    has_target: bool = True


def kernel_cases(size: int, device: str) -> Iterator[Case]:
    """Every kernel, on a bfloat16 matrix of `size` by `size`. 128 divides `size`."""

    def ones(*shape: int, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
        return torch.ones(shape, dtype=dtype, device=device)

    def floats(*shape: int) -> torch.Tensor:
        return ones(*shape, dtype=torch.float32)

    def halves(*shape: int) -> torch.Tensor:
        return ones(*shape, dtype=torch.bfloat16).view(torch.uint16)

    def scaled(width: int) -> torch.Tensor:
        blocks = dense.view(-1, width)
        return blocks / blocks.abs().amax(1, keepdim=True)

    def pack(found: torch.Tensor) -> torch.Tensor:
        found = found.to(torch.uint8).view(-1, 2)
        return found[:, 0] | found[:, 1] << 4

    def unpack() -> torch.Tensor:
        return torch.stack([nibbles & 15, nibbles >> 4], -1)

    def to_table(width: int) -> torch.Tensor:
        return pack(torch.bucketize(scaled(width).float(), bounds, out_int32=True))

    def from_table(width: int) -> torch.Tensor:
        return (table[unpack().int()].view(-1, width) * maxima[: count // width, None]).bfloat16()

    def to_fp8(width: int) -> torch.Tensor:
        return (scaled(width) * 448).to(torch.float8_e4m3fn)

    def from_int4() -> torch.Tensor:
        return (unpack().view(size, -1, 128).bfloat16() - zeros[..., None]) * steps.view(torch.bfloat16)[..., None]

    count = size * size
    wide = torch.randn(size, size, device=device) * 0.02
    dense = wide.bfloat16()
    weight, out, flag = dense.view(torch.uint16), halves(size, size), ones(1, dtype=torch.int32)
    codes = torch.randint(0, 127, (size, size), dtype=torch.uint8, device=device)
    nibbles, words = codes[:, ::2].contiguous(), ones(size // 8, size, dtype=torch.int32)
    table, bounds = torch.linspace(-1, 1, 16, device=device), torch.linspace(-0.9, 0.9, 15, device=device)
    flat, flat_out, flat_nibbles, maxima = weight.view(-1), out.view(-1), nibbles.view(-1), floats(count // 16)
    grid, steps, zeros = floats(size // 128, size // 128), halves(size, size // 128), ones(size, size // 128)
    mx, nv, absmax, one = ones(count // 32) * 120, ones(count // 16) * 56, maxima[: count // 64], floats(1)

    yield Case("dense.cast", (flat, flat_out.view(torch.int16), flag), dense.half)
    yield Case("fp8.encode_rows", (weight, 2.0**-7, codes, halves(size), flag), lambda: to_fp8(size))
    yield Case("fp8.encode_rows_multiplied", (weight, codes, floats(size), flag), lambda: to_fp8(size))
    yield Case("fp8.encode_blocks", (weight, 128, 128, False, codes, grid, flag), lambda: to_fp8(128))
    yield Case(
        "fp8.decode",
        (codes[None], grid[None], 128, 128, 0, False, out[None]),
        lambda: (
            codes.view(torch.float8_e4m3fn).float().view(-1, 128, len(grid), 128) * grid[:, None, :, None]
        ).bfloat16(),
    )

    turned = nibbles[None], mx.view(1, size, -1)
    yield Case("fp4.encode_mx", (flat, False, flat_nibbles, mx, flag), lambda: to_table(32))
    yield Case("fp4.decode_mx", (flat_nibbles, mx, flat_out), lambda: from_table(32))
    yield Case("fp4.encode_mx_transposed", (weight[None], *turned, flag), lambda: (dense.T.contiguous(), to_table(32)))
    yield Case("fp4.decode_mx_transposed", (*turned, out[None]), lambda: from_table(32).view(size, -1).T.contiguous())
    yield Case("fp4.row_amax", (weight, floats(size), flag), lambda: dense.abs().amax(1))
    yield Case("fp4.encode_nv", (flat, one * 2e4, flat_nibbles, nv), lambda: to_table(16))
    yield Case("fp4.decode_nv", (flat_nibbles, nv, one, True, flat_out), lambda: from_table(16))

    blocks, groups, small = absmax.view(1, -1), -(-len(absmax) // 256), ones(len(absmax))
    yield Case("nf4.encode", (flat, 64, bounds, flat_nibbles, absmax, flag), lambda: to_table(64))
    yield Case("nf4.decode", (flat_nibbles, absmax, 64, table, flat_out), lambda: from_table(64))
    yield Case("nf4.block_maxima", (flat[None], 64, blocks, flag), lambda: dense.view(-1, 64).abs().amax(1))
    arguments: tuple[Any, ...] = flat[None], 64, blocks, one / 20, bounds, table, flat_out[None]
    yield Case("nf4.round_trip", arguments, lambda: (to_table(64), from_table(64)))
    sums = ones(1, groups, dtype=torch.float64)
    yield Case("nf4.sum_groups", (blocks, sums), lambda: absmax.view(-1, 256).double().sum(1), has_target=False)
    arguments = absmax, one, ones(1 << 16), small, floats(groups)
    yield Case(
        "nf4.encode_scales", arguments, lambda: torch.bucketize((absmax - 1) / absmax.max(), table), has_target=False
    )
    arguments = small, floats(256), floats(groups), 256, one, absmax
    yield Case("nf4.decode_scales", arguments, lambda: table[small.int()] * 2 + 1, has_target=False)

    order = torch.arange(size, dtype=torch.int32, device=device) % (size // 128)
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=device)[:, None]
    arguments = weight, 4, False, 2.0**-7, nibbles, steps, zeros, flag
    yield Case("integer.encode", arguments, lambda: pack((scaled(128) * 7.5).round().clamp(-8, 7) + 8))
    yield Case("integer.decode", (nibbles, 4, steps, zeros, 0, 1.0, 1, 128, 0, out), from_int4)
    yield Case("integer.decode_indexed", (nibbles, 4, steps, zeros, 0, order, one, out, flag), from_int4)
    yield Case("integer.decode_interleaved", (words, steps, zeros, 128, out), from_int4)
    yield Case(
        "integer.pack_rows", (codes, 4, words), lambda: (codes.view(-1, 8, size) << shifts).sum(1), has_target=False
    )
    yield Case(
        "integer.unpack_rows",
        (words, 4, False, 0, codes, flag),
        lambda: words[:, None] >> shifts & 15,
        has_target=False,
    )
    yield Case("integer.unpack_columns", (nibbles, 4, codes), unpack, has_target=False)

    def candidates(count: int, width: int) -> torch.Tensor:
        errors = (((scaled(width) * share).round() / share).square().sum(1) for share in range(6, 6 + count))
        return torch.stack(list(errors)).argmin(0)

    searched = weight, floats(size)
    arguments = *searched, 4, False, 2.0**-7, nibbles, steps, zeros, flag
    yield Case("search.integers", arguments, lambda: candidates(16, 128), has_target=False)
    yield Case(
        "search.nvfp4", (*searched, one, nibbles, nv.view(size, -1), flag), lambda: candidates(8, 16), has_target=False
    )
    yield Case(
        "search.mxfp4", (*searched, nibbles, mx.view(size, -1), flag), lambda: candidates(3, 32), has_target=False
    )

    left, right, factors = floats(size, 16), floats(16, size), floats(size)
    lanes, squares = ones(3, 64, dtype=torch.float64), ones(size // 64, size, dtype=torch.float64)
    dither, starts = ones(3, dtype=torch.int64), ones(size, dtype=torch.int64).cumsum(0) * size
    sampled = (starts // size % 512 < 32).to(torch.uint8)
    yield Case("dense.round_runs", (wide, dither, starts, out, flag), wide.bfloat16, has_target=False)
    given = (
        weight,
        dense.roll(1).view(torch.uint16),
        grid,
        codes.clone(),
        grid.clone(),
        128,
        128,
        0,
        1.07,
        dither,
        starts,
    )
    arguments = *given, ones(128), codes, grid.clone()
    yield Case("recode.round_codes", arguments, lambda: to_fp8(128), has_target=False)
    arguments = weight, left, right, 2.0, dither, starts, sampled, one, one, out, flag, flag, lanes
    yield Case("lora.merge", arguments, lambda: (dense + left @ right * 2).bfloat16(), has_target=False)
    arguments = wide, factors, lanes[0], out, flag
    yield Case(
        "lora.normalize_rows", arguments, lambda: (wide / wide.norm(dim=1, keepdim=True)).bfloat16(), has_target=False
    )
    yield Case("lora.column_squares", (wide, 64, squares), lambda: wide.double().square().sum(0), has_target=False)
    yield Case("lora.scale_columns", (wide, factors, out, flag), lambda: (wide * factors).bfloat16(), has_target=False)
    arguments = flat, flat_out, flat.clone(), lanes
    yield Case(
        "lora.survival", arguments, lambda: [(dense - wide).double().square().sum() for _ in lanes], has_target=False
    )
    arguments = flat, flat_out, flat.clone(), ones(4, 64, dtype=torch.float64)
    yield Case("lora.alignment", arguments, lambda: [(dense * wide).double().sum() for _ in range(4)], has_target=False)
    yield Case("seeded.uniform", (out, 1, 2, 0, 0, 1e-8), lambda: torch.rand_like(dense), has_target=False)


def device_seconds(work: Callable[[], object], repeats: int = 10) -> float:
    work()
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(repeats):
        work()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) / 1000 / repeats


def measure_kernels(size: int, device: str, seconds: Callable[[Callable[[], object]], float]) -> None:
    source, target = torch.zeros(2, 2 * size * size, dtype=torch.uint8, device=device)
    copy = 2 * source.nbytes / seconds(lambda: target.copy_(source))
    print(f"Device copy: {copy / 1e9:.0f} GB/s, counting bytes read and written.\n")
    print("| Kernel | GB/s | Of a copy | Times eager torch | Target |\n|---|--:|--:|--:|---|")
    for case in kernel_cases(size, device):
        moved = sum(argument.nbytes for argument in case.arguments if isinstance(argument, torch.Tensor))
        ours = seconds(lambda case=case: kernel(case.name)(*case.arguments))
        share = moved / ours / copy
        verdict = ("met" if share >= _TARGET_SHARE else "MISSED") if case.has_target else ""
        print(
            f"| {case.name} | {moved / ours / 1e9:.0f} | {share:.0%} | {seconds(case.eager) / ours:.1f} | {verdict} |"
        )


def measure_jobs(model: Path, adapter: Path, scratch: Path, device: str, repeats: int = 2) -> None:
    """Whole processes, side by side. The first round compiles, so the best time counts, and the largest peak."""
    jobs = {"fp8": ["--quantize", "fp8"], "merge, then nvfp4": ["--lora", adapter, "--quantize", "nvfp4"]}
    print("\n| Job | `cp -r` s | CPU s | GPU s | GPU peak MiB | Planned MiB | Target |\n|---|--:|--:|--:|--:|--:|---|")
    for name, steps in jobs.items():
        convert = [*LAZYCKPT, "convert", model]
        commands = {
            "cp": ["cp", "-r", model, scratch / "cp"],
            "cpu": [*convert, scratch / "cpu", *steps, "--device", "cpu"],
            "gpu": [*convert, scratch / "gpu", *steps, "--device", device, "--json"],
        }
        runs: dict[str, list[Run]] = {side: [] for side in commands}
        for _ in range(repeats):
            for side, command in commands.items():
                shutil.rmtree(scratch / side, ignore_errors=True)
                runs[side].append(measure(command))
        names = sorted({*os.listdir(scratch / "cpu"), *os.listdir(scratch / "gpu")})
        if filecmp.cmpfiles(scratch / "cpu", scratch / "gpu", names, shallow=False)[0] != names:
            raise SystemExit(f"{name}: the GPU's output differs from the CPU's.")

        copy, cpu, gpu = (min(run.seconds for run in runs[side]) for side in commands)
        peak, plan = max(run.peak_mib for run in runs["gpu"]), json.loads(runs["gpu"][-1].stdout)
        planned, verdict = plan["expected_memory"] / 2**20, "met" if gpu <= cpu else "MISSED"
        print(f"| {name} | {copy:.2f} | {cpu:.2f} | {gpu:.2f} | {peak:.0f} | {planned:.0f} | {verdict} |", flush=True)
        if peak * 2**20 > plan["max_memory"]:
            raise SystemExit(f"{name}: the process outgrew its cap of {plan['max_memory'] >> 20} MiB.")


def main(arguments: Sequence[str]) -> None:
    if not torch.cuda.is_available():
        raise SystemExit("torch finds no GPU.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {os.cpu_count()} cores")
    measure_kernels(12288, "cuda", device_seconds)  # Far larger than the GPU's cache.
    torch.cuda.empty_cache()
    with tempfile.TemporaryDirectory(dir=arguments[0] if arguments else None) as name:
        folder = Path(name)
        measure_jobs(
            write_standard_model(folder / "model"), write_standard_adapter(folder / "adapter"), folder, "cuda:0"
        )


if __name__ == "__main__":
    main(sys.argv[1:])
