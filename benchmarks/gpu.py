"""Measures the GPU path, and prints each figure beside its target.

python -m benchmarks.gpu [kernels] [jobs] [files] [gptq] [cores] [--layers LAYERS] [--folder FOLDER]

kernels  each kernel, against a device copy and eager torch
jobs     the standard model on the CPU, on a GPU and under `auto`, with 8 GB of scratch files
files    a model of 14 GB from file to file, against the disk, with 22 GB
gptq     GPTQ of a model shaped as Llama 3 8B, with 45 GB; fewer layers give an estimate sooner
cores    how the CPU's jobs scale over the cores, which needs no GPU

It fails if a GPU's output is not the CPU's, or if a job outgrows its memory cap. A missed speed is only reported.
"""

import argparse
import filecmp
import json
import os
import random
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks import models
from benchmarks.gguf import add_tokenizer
from benchmarks.measure import LAZYCKPT, ROOT, Run, measure, verdict
from benchmarks.standard import size_of
from lazyckpt.formats.codecs import ggml_types
from lazyckpt.formats.codecs.integer_grids import integer_grid
from lazyckpt.graph.dtypes import BFLOAT16
from lazyckpt.storage.sizes import GIB, MIB
from lazyckpt.storage.system import available_bytes, core_count
from lazyckpt_kernels.gpu import kernel

PARTS = ("kernels", "jobs", "files", "gptq", "cores")
_TARGET_SHARE = 0.6
_TARGET_RATE = 6e9  # Bytes of input a second.
_TARGET_MEMORY = 2 * GIB
_TARGET_GPTQ_SECONDS = 360
_NOISE = 1.05  # Two runs of the same job differ by this much.
_LAYERS_OF_8B = 32
_VOCABULARY_OF_8B = 128256


class Case(NamedTuple):
    name: str
    arguments: Sequence[Any]
    eager: Callable[[], object] | None
    """The same work in plain torch, if that is short. It is timed, and need not round alike."""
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

    for name, kind in (("encode_with_minimums", ggml_types.Q4_K), ("encode_centred", ggml_types.Q6_K)):
        strips, packed = torch.from_numpy(kind.layout.strip_table).to(device), ones(count // 256, kind.size)
        arguments = wide.view(-1), floats(0), kind.layout.code_bits, strips, packed, ones(2, dtype=torch.int32)
        yield Case(f"ggml_k.{name}", arguments, None, has_target=False)
    settings = integer_grid(4, 128, BFLOAT16, has_zeros=False).kernel_settings()
    settings = [torch.from_numpy(each).to(device) if hasattr(each, "dtype") else each for each in settings]
    results = floats(128, 32), floats(size, 32), floats(size, 32), floats(size // 128, 2, 32)
    arguments = wide[:32].T.contiguous(), wide / 10, floats(size), *settings, floats(size // 128, 2, 32), *results
    yield Case("gptq.round_tile", arguments, None, has_target=False)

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
    print(f"| Kernel | ms | GB/s | Of a copy | Times eager torch | Target: {_TARGET_SHARE:.0%} |")
    print("|---|--:|--:|--:|--:|---|")
    for case in kernel_cases(size, device):
        moved = sum(argument.nbytes for argument in case.arguments if isinstance(argument, torch.Tensor))
        ours = seconds(lambda case=case: kernel(case.name)(*case.arguments))
        share = moved / ours / copy
        eager = f"{seconds(case.eager) / ours:.1f}" if case.eager else ""
        outcome = verdict(is_met=share >= _TARGET_SHARE) if case.has_target else ""
        print(f"| {case.name} | {1000 * ours:.2f} | {moved / ours / 1e9:.0f} | {share:.0%} | {eager} | {outcome} |")


def convert(source: Path, output: Path, *flags: object) -> Run:
    """Converts into a folder of its own, in a whole process that must keep its memory cap."""
    shutil.rmtree(output, ignore_errors=True)
    output.mkdir()
    name = "model.gguf" if "q4_k_m" in flags else "model"
    run = measure([*LAZYCKPT, "convert", source, output / name, *flags, "--json"])
    if run.peak_mib * MIB > (cap := json.loads(run.stdout)["max_memory"]):
        raise SystemExit(f"{' '.join(map(str, flags))}: the process outgrew its cap of {cap // MIB} MiB.")
    return run


def same_files(ours: Path, theirs: Path) -> bool:
    names = {path.relative_to(side) for side in (ours, theirs) for path in side.rglob("*") if path.is_file()}
    return len(filecmp.cmpfiles(ours, theirs, names, shallow=False)[0]) == len(names)


def measure_jobs(
    model: Path, jobs: Mapping[str, Sequence[object]], scratch: Path, device: str, repeats: int = 2
) -> None:
    """Whole processes, side by side. The first round compiles, so the best time counts, and the largest peak."""
    print("\n| Job | CPU s | GPU s | GPU peak MiB | `auto` s | `auto` took | Target: `auto` no slower than the CPU |")
    print("|---|--:|--:|--:|--:|---|---|")
    sides = {"cpu": "cpu", "gpu": device, "auto": "auto"}
    for name, steps in jobs.items():
        runs: dict[str, list[Run]] = {side: [] for side in sides}
        for _ in range(repeats):
            for side, own in sides.items():
                runs[side].append(convert(model, scratch / side, *steps, "--device", own))
        if not same_files(scratch / "gpu", scratch / "cpu"):
            raise SystemExit(f"{name}: the GPU's output differs from the CPU's.")
        cpu, gpu, auto = (min(run.seconds for run in runs[side]) for side in sides)
        peak, taken = max(run.peak_mib for run in runs["gpu"]), json.loads(runs["auto"][-1].stdout)["device"]
        outcome = verdict(is_met=auto <= _NOISE * cpu)
        print(f"| {name} | {cpu:.2f} | {gpu:.2f} | {peak:.0f} | {auto:.2f} | {taken} | {outcome} |", flush=True)


def measure_files(model: Path, tiny: Path, scratch: Path, device: str) -> None:
    """FP8 from file to file, less the same job on a tiny model, against reading and writing as many bytes."""
    flags = "--quantize", "fp8", "--device", device, "--max-memory", _TARGET_MEMORY
    start_up, run = (
        min((convert(source, scratch / "out", *flags) for _ in range(2)), key=lambda run: run.seconds)
        for source in (tiny, model)
    )
    read, written = size_of(model), size_of(scratch / "out" / "model")
    shutil.rmtree(scratch / "out")
    os.sync()
    start = time.perf_counter()
    measure([sys.executable, "-S", ROOT / "benchmarks" / "bound.py", scratch / "bound", written, model])
    os.sync()
    disk = read / (time.perf_counter() - start)
    rate, target = read / max(run.seconds - start_up.seconds, 1e-3), min(_TARGET_RATE, disk)
    print(
        f"\nFile to file: {read / 1e9:.1f} GB in {run.seconds:.1f} s, of which {start_up.seconds:.1f} s are start-up. "
        f"The rest is {rate / 1e9:.2f} GB/s, against {_TARGET_RATE / 1e9:.0f} GB/s or the disk's {disk / 1e9:.2f}: "
        f"{verdict(is_met=rate >= target)}.\nHost memory: {run.peak_mib:.0f} MiB, against {_TARGET_MEMORY // MIB}: "
        f"{verdict(is_met=run.peak_mib * MIB <= _TARGET_MEMORY)}."
    )


def write_8b_shaped(folder: Path, layers: int) -> Path:
    shapes = models.standard_shapes(layers)
    shapes |= dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), (_VOCABULARY_OF_8B, models.HIDDEN))
    config = models.standard_config(layers) | {"vocab_size": _VOCABULARY_OF_8B}
    return models.write_model(folder, shapes, config, shard_bytes=5_000_000_000)


def measure_gptq(
    write: Callable[[Path, int], Path], layers: int, scratch: Path, device: str, tokens: tuple[int, int] = (64, 512)
) -> None:
    """INT4 by GPTQ, on the default number of tokens. With fewer than 32 layers, the others' time is extrapolated."""
    ids = [random.Random(row).choices(range(models.TINY_VOCABULARY), k=tokens[1]) for row in range(tokens[0])]
    (scratch / "ids.json").write_text(json.dumps(ids))
    flags = "--quantize", "int4", "--method", "gptq", "--calibration", scratch / "ids.json", "--device", device
    flags = *flags, "--max-memory", min(32 * GIB, available_bytes() // 2)
    shallow = write(scratch / "shallow", 1)
    first = min(convert(shallow, scratch / "out", *flags).seconds for _ in range(2))  # The first run compiles.
    run = convert(write(scratch / "deep", layers), scratch / "out", *flags)
    each = (run.seconds - first) / (layers - 1)
    seconds = run.seconds + each * (_LAYERS_OF_8B - layers)
    print(
        f"\nGPTQ on {tokens[0] * tokens[1]} tokens: {run.seconds:.0f} s for {layers} layers, {each:.1f} s for each, in "
        f"{run.peak_mib:.0f} MiB of host memory. {'Measured' if layers == _LAYERS_OF_8B else 'Extrapolated'} for "
        f"{_LAYERS_OF_8B} layers: {seconds / 60:.1f} minutes, against {_TARGET_GPTQ_SECONDS // 60}: "
        f"{verdict(is_met=seconds <= _TARGET_GPTQ_SECONDS)}."
    )


def measure_cores(model: Path, tiny: Path, formats: Sequence[str], scratch: Path) -> None:
    """The CPU's jobs on ever more threads, less the same job on a tiny model. The ideal is as many times as fast."""
    cores = core_count()
    print("\n| Job | Threads | s | Times as fast as one | Of the ideal |\n|---|--:|--:|--:|--:|")
    for name in formats:
        flags = "--quantize", name, "--device", "cpu"
        start_up = min(convert(tiny, scratch / "out", *flags).seconds for _ in range(2))
        times = []
        for threads in sorted({cores, *(1 << power for power in range(cores.bit_length()))}):
            times.append(max(convert(model, scratch / "out", *flags, "--threads", threads).seconds - start_up, 1e-3))
            gain = times[0] / times[-1]
            print(f"| {name} | {threads} | {times[-1]:.2f} | {gain:.1f} | {gain / threads:.0%} |", flush=True)


def measure_part(part: str, layers: int, folder: Path) -> None:
    if part == "kernels":
        measure_kernels(12288, "cuda", device_seconds)  # Far larger than the GPU's cache.
        torch.cuda.empty_cache()
        return
    if part == "gptq":
        measure_gptq(write_8b_shaped, layers, folder, "cuda:0")
        return
    tiny = models.write_tiny_model(folder / "tiny")
    if part == "files":
        measure_files(models.write_standard_model(folder / "model", _LAYERS_OF_8B), tiny, folder, "cuda:0")
        return
    model = models.write_standard_model(folder / "model")
    add_tokenizer(model)
    if part == "cores":
        add_tokenizer(tiny, models.TINY_VOCABULARY)
        measure_cores(model, tiny, ("fp8", "q4_k_m"), folder)
        return
    jobs: dict[str, Sequence[object]] = {name: ["--quantize", name] for name in ("fp8", "q4_k_m")}
    jobs["merge, then nvfp4"] = ["--lora", models.write_standard_adapter(folder / "adapter"), "--quantize", "nvfp4"]
    measure_jobs(model, jobs, folder, "cuda:0")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=PARTS)
    parser.add_argument("--layers", type=int, choices=range(2, _LAYERS_OF_8B + 1), default=_LAYERS_OF_8B, metavar="N")
    parser.add_argument("--folder", help="for scratch files (default: the temporary folder)")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {', '.join(sorted(unknown))}")
    if set(arguments.parts) != {"cores"}:
        if not torch.cuda.is_available():
            raise SystemExit("torch finds no GPU.")
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {core_count()} cores")
    for part in arguments.parts:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            os.environ["HF_ASSETS_CACHE"] = str(Path(folder, "assets"))
            measure_part(part, arguments.layers, Path(folder))


if __name__ == "__main__":
    main()
