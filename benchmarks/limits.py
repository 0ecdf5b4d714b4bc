"""Memory and time at the extremes: one huge tensor, very many tensors, a high rank, and ten times the standard model.

python -m benchmarks.limits [--folder DIR] [large] [many] [rank] [tenfold]
"""

import argparse
import itertools
import os
import shutil
import tempfile
from pathlib import Path

from benchmarks.measure import LAZYCKPT, Run, measure
from benchmarks.models import write_model, write_standard_adapter, write_standard_model


def convert(source: Path, *flags: str, environment: dict[str, str] | None = None, keep: str = "") -> Run:
    target = source.with_name(keep or "out")
    os.sync()
    run = measure([*LAZYCKPT, "convert", source, target, *flags], environment)
    if not keep:
        shutil.rmtree(target, ignore_errors=True)
    return run


def show(label: str, run: Run) -> None:
    print(f"{label:<58} {run.seconds:7.2f} s {run.peak_mib:5.0f} MiB", flush=True)


def large(folder: Path) -> None:
    source = write_model(folder / "large", {"a.weight": (65536, 65536)}, {})
    cap, cold = ("--max-memory", "256MiB"), {"LAZYCKPT_KERNEL_CACHE": str(folder / "kernels")}
    for format in ("fp8", "fp8-block"):
        show(
            f"8 GiB tensor, {format}, first run",
            convert(source, "--quantize", format, *cap, environment=cold, keep="a"),
        )
        show(
            f"8 GiB tensor, {format}, 2 GiB, 7 threads",
            convert(source, "--quantize", format, "--max-memory", "2GiB", "--threads", "7", keep="b"),
        )
        if (folder / "a" / "lazyckpt.json").read_text() != (folder / "b" / "lazyckpt.json").read_text():
            raise SystemExit("the checksums differ between caps")
        shutil.rmtree(folder / "b")
        show(f"8 GiB tensor, from {format}, first run", convert(folder / "a", "--dequantize", *cap, environment=cold))
        shutil.rmtree(folder / "a")


def many(folder: Path) -> None:
    for count, cap in ((50_000, "256MiB"), (100_000, "512MiB"), (200_000, "512MiB")):
        source = write_experts(folder / "many", count, 500)
        for job in ((), ("--quantize", "fp8")):
            flags, label = (*job, "--max-memory", cap), f"{count} tensors, {' '.join(job) or 'reshard'}"
            show(f"{label}, plan", convert(source, *flags, "--dry-run"))
            show(f"{label}, under {cap}", convert(source, *flags))
        shutil.rmtree(source)


def write_experts(folder: Path, count: int, experts: int) -> Path:
    names = (
        f"model.layers.{layer}.mlp.experts.{expert}.{leaf}_proj.weight"
        for layer in range(count)
        for expert in range(experts)
        for leaf in ("gate", "up", "down")
    )
    shapes = dict.fromkeys(itertools.islice(names, count), (32, 64))
    return write_model(folder, shapes, {"model_type": "qwen3_moe"}, 4096 * 2000)


def rank(folder: Path) -> None:
    source, adapter = write_standard_model(folder / "model"), write_standard_adapter(folder / "adapter", rank=256)
    show("rank-256 adapter", convert(source, "--lora", str(adapter), "--max-memory", "256MiB"))


def evict(folder: Path) -> None:
    os.sync()
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def tenfold(folder: Path) -> None:
    from benchmarks.cgroup import memory_cgroup

    for layers in (4, 51):
        source = write_standard_model(folder / "model", layers)
        size = f"{sum(path.stat().st_size for path in source.iterdir()) / 1e9:.2f} GB"
        flags = ("--quantize", "fp8", "--max-memory", "256MiB")
        evict(source)
        show(f"{size}, fp8, cold page cache", convert(source, *flags))
        evict(source)
        with memory_cgroup(512 << 20) as confined:
            show(
                f"{size}, fp8, cold page cache, 512 MiB cgroup",
                measure([*confined, *LAZYCKPT, "convert", source, folder / "out", *flags]),
            )
        shutil.rmtree(folder / "out")
        shutil.rmtree(source)


def main() -> None:
    parts = {"large": large, "many": many, "rank": rank, "tenfold": tenfold}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--folder", help="where the files go: up to 40 GB")
    arguments = parser.parse_args()
    for name in arguments.parts:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
