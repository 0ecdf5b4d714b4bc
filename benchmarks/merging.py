"""Merges of the standard model, beside mergekit. Each figure is a whole process, and the two take turns.

At full size it needs 10 GB in the folder, and mergekit 9 GiB of memory more.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np

from benchmarks import models
from benchmarks.measure import LAZYCKPT, verdict
from benchmarks.standard import PEER_BYTES, Timings, limit_command, size_of

TARGETS = {"linear": 12, "slerp": 8, "ties": 15}
"""How many times as fast as mergekit each method is meant to be."""
DENSITY = 0.5
_PIECE = 1_000_003


def write_base(folder: Path, shrink: int) -> Path:
    shapes = {name: tuple(extent // shrink for extent in shape) for name, shape in models.standard_shapes().items()}
    config = models.standard_config()
    config |= {key: config[key] // shrink for key in ("hidden_size", "intermediate_size", "vocab_size")}
    return models.write_model(folder, shapes, config, shard_bytes=1_200_000_000 // shrink**2)


def write_tuned(base: Path, folder: Path, seed: int) -> Path:
    """The base plus N(0, 0.002), rounded to bfloat16, so that many deltas are equal, as those of a fine-tune are."""
    generator = np.random.default_rng(seed)
    noise = generator.standard_normal(8 * _PIECE, np.float32) * np.float32(0.002)
    folder.mkdir()
    for path in base.iterdir():
        with path.open("rb") as source, (folder / path.name).open("wb") as target:
            if path.suffix != ".safetensors":
                target.write(source.read())
                continue
            length = source.read(8)
            target.write(length + source.read(int.from_bytes(length, "little")))
            while piece := source.read(2 * _PIECE):
                values = np.frombuffer(piece, ml_dtypes.bfloat16).astype(np.float32)
                values += noise[generator.integers(7 * _PIECE) :][: len(values)]
                target.write(values.astype(ml_dtypes.bfloat16).tobytes())
    return folder


def commands(method: str, folder: Path, out: Path) -> tuple[list[object], list[object]]:
    """Ours, and mergekit's with its default options."""
    base, first, second = (folder / name for name in ("base", "first", "second"))
    flags = {"linear": [], "slerp": ["--t", 0.5], "ties": ["--base", base, "--density", DENSITY]}[method]
    ours: list[object] = [*LAZYCKPT, "convert", first, out]
    ours += ["--merge", second, "--method", method, *flags]
    settings = {
        "linear": {"parameters": {"weight": 1}},
        "slerp": {"base_model": str(first), "parameters": {"t": 0.5}},
        "ties": {"base_model": str(base), "parameters": {"weight": 1, "density": DENSITY}},
    }[method]
    entries = [{"model": str(first)}, {"model": str(second)}]
    recipe = folder / f"{method}.yaml"
    recipe.write_text(json.dumps({"merge_method": method, "models": entries, "dtype": "bfloat16", **settings}))
    return ours, [sys.executable, "-m", "mergekit.scripts.run_yaml", recipe, out, "--no-copy-tokenizer"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", default=list(TARGETS))
    parser.add_argument("--folder", default="/dev/shm", help="where the models lie (default: tmpfs)")
    parser.add_argument("--shrink", type=int, default=1, help="divide every width by this power of two")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer-rounds", type=int, default=1)
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
        folder = Path(name)
        outputs = folder / "outputs"
        base = write_base(folder / "base", arguments.shrink)
        tuned = [write_tuned(base, folder / "first", 1), write_tuned(base, folder / "second", 2)]
        print("| Method | Seconds | MiB | Times the limit | mergekit's seconds | MiB | Speed-up | Target |")
        print("|---|--:|--:|--:|--:|--:|--:|--:|")
        for method in arguments.methods:
            our_command, their_command = commands(method, folder, outputs / "out")
            Timings().take([our_command], outputs)  # It may have kernels to compile.
            inputs = [*tuned, base] if method == "ties" else tuned
            bound = limit_command(inputs, outputs / "out", size_of(base))
            ours = Timings()
            limit = Timings()
            theirs = Timings()
            for number in range(max(arguments.rounds, arguments.peer_rounds)):
                if number < arguments.rounds:
                    limit.take([bound], outputs)
                    ours.take([our_command], outputs)
                if number < arguments.peer_rounds:
                    theirs.take([their_command], outputs, PEER_BYTES)
            cells = [method, f"{ours.median:.2f}", f"{ours.peak_mib:.0f}", f"{ours.median / limit.median:.1f}"]
            cells += ["", "", ""]
            if theirs.seconds:
                cells[4:] = f"{theirs.median:.1f}", f"{theirs.peak_mib:.0f}", f"{theirs.median / ours.median:.1f}"
            outcome = f": {verdict(is_met=theirs.median >= TARGETS[method] * ours.median)}" if theirs.seconds else ""
            print(f"| {' | '.join(cells)} | {TARGETS[method]}{outcome} |", flush=True)


if __name__ == "__main__":
    main()
