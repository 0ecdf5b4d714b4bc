"""Many small reads, and jobs on many tiny tensors, each beside a peer or its natural limit.

    python -m benchmarks.small_reads [--tensors 2000] [--rounds 3] [CASE ...]

Here the time goes on planning and bookkeeping, and not on bytes. Each figure is the best of some rounds within one
process, with default options and the files on tmpfs. A first, untimed round loads the libraries and kernels.
"""

import argparse
import itertools
import random
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import dask.array
import torch
import zarr
from mergekit.sparsify import magnitude
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from benchmarks.limits import write_experts
from benchmarks.measure import verdict
from benchmarks.merging import write_tuned
from benchmarks.models import write_model
from lazyckpt import Checkpoint
from tests import llama_cpp

_TARGET = 8
_MATRIX = (2048, 2048)
_DENSITY = 0.5
_REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_ZARR_SHARE = 4  # zarr-python takes milliseconds for an array, so it gets only every fourth tensor.


class Race(NamedTuple):
    """One job, as lazyckpt does it and as the peer does. `count` is its number of reads or tensors."""

    label: str
    count: int
    ours: Callable[[], object]
    peer_label: str
    peer: Callable[[], object]


class Inputs:
    """A model of tiny tensors, two fine-tunes of it, and a model of one matrix."""

    def __init__(self, folder: Path, count: int) -> None:
        self.count = count
        self.base = write_experts(folder / "base", count, 64)
        self.tuned = [write_tuned(self.base, folder / f"tuned-{seed}", seed) for seed in (1, 2)]
        self.matrix = write_model(folder / "matrix", {"weight": _MATRIX}, {})
        self._folder = folder
        self._numbers = itertools.count()

    def new_path(self, suffix: str = "") -> Path:
        return self._folder / f"output-{next(self._numbers)}{suffix}"


def load_folder(folder: Path) -> dict[str, torch.Tensor]:
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def read_all(checkpoint: Checkpoint) -> list[torch.Tensor]:
    return [tensor.torch() for tensor in checkpoint.values()]


def cast(inputs: Inputs) -> Iterator[Race]:
    plain = Checkpoint.open(inputs.base)
    wide = plain.cast("float32")
    yield Race("Read after `cast`", inputs.count, lambda: read_all(wide), "a plain read", lambda: read_all(plain))


def rows(inputs: Inputs) -> Iterator[Race]:
    gguf, path = llama_cpp.gguf(), inputs.new_path(".gguf")
    Checkpoint.open(_REAL_MODEL).quantize("q4_0").save(path)
    ours = Checkpoint.open(path).dequantize("float32")["model.embed_tokens.weight"]
    theirs = next(tensor for tensor in gguf.GGUFReader(path).tensors if tensor.name == "token_embd.weight")
    picked = range(0, len(ours), 32)
    yield Race(
        "Single rows of a GGUF",
        len(picked),
        lambda: [ours[token].numpy() for token in picked],
        "gguf-py",
        lambda: [gguf.dequantize(theirs.data[token], theirs.tensor_type) for token in picked],
    )


def columns(inputs: Inputs) -> Iterator[Race]:
    def ours(picked: Sequence[int]) -> list[torch.Tensor]:
        matrix = Checkpoint.open(inputs.matrix)["weight"]
        return [matrix[:, column].torch() for column in picked]

    def peer(picked: Sequence[int]) -> list[torch.Tensor]:
        matrix = safe_open(inputs.matrix / "model.safetensors", "pt").get_slice("weight")
        return [matrix[:, column].contiguous() for column in picked]

    every = range(_MATRIX[1])
    scattered = random.Random(0).sample(every, 128)
    for label, picked in {
        "One column": [7],
        "Single columns in turn": every,
        "Single columns at random": scattered,
    }.items():
        yield Race(label, len(picked), partial(ours, picked), "safetensors", partial(peer, picked))


def to_dask(inputs: Inputs) -> Iterator[Race]:
    wide = Checkpoint.open(inputs.base).cast("float32")
    yield Race(
        "`to_dask` after `cast`",
        inputs.count,
        lambda: dask.compute(*[tensor.to_dask() for tensor in wide.values()]),
        "safetensors, `from_array`",
        lambda: dask.compute(*[dask.array.from_array(x.float().numpy()) for x in load_folder(inputs.base).values()]),
    )
    matrix = Checkpoint.open(inputs.matrix).cast("float32")["weight"]
    ours, theirs = matrix.to_dask(), dask.array.from_array(matrix.numpy())
    picked = range(0, _MATRIX[0], 16)
    yield Race(
        "Single rows through `to_dask`",
        len(picked),
        lambda: [ours[number].compute() for number in picked],
        "`from_array` of the matrix in memory",
        lambda: [theirs[number].compute() for number in picked],
    )


def zarr_store(inputs: Inputs) -> Iterator[Race]:
    source = Checkpoint.open(write_experts(inputs.new_path(), inputs.count // _ZARR_SHARE, 64))
    arrays = {name: tensor.numpy().view("u2") for name, tensor in source.items()}
    stored = inputs.new_path(".zarr")
    source.save(stored)

    def write() -> None:
        group = zarr.create_group(inputs.new_path(".zarr"))
        for name, array in arrays.items():
            group.create_array(name, data=array, compressors=None)

    def read() -> list[object]:
        group = zarr.open_group(stored, mode="r")
        return [group[name][...] for name in arrays]

    yield Race("Write zarr", len(arrays), lambda: source.save(inputs.new_path(".zarr")), "zarr-python", write)
    yield Race("Read zarr", len(arrays), lambda: read_all(Checkpoint.open(stored)), "zarr-python", read)


def ties(inputs: Inputs) -> Iterator[Race]:
    first, second = inputs.tuned

    def ours() -> None:
        merged = Checkpoint.open(first).merge(second, method="ties", base=inputs.base, density=_DENSITY)
        merged.save(inputs.new_path())

    def peer() -> None:
        merged, models = {}, [load_folder(folder) for folder in inputs.tuned]
        for name, base in load_folder(inputs.base).items():
            deltas = torch.stack([magnitude(model[name] - base, _DENSITY) for model in models])
            agrees = deltas.sign() == deltas.sum(0).sign()
            merged[name] = base + (deltas * agrees).sum(0) / agrees.sum(0).clamp(min=1)
        save_file(merged, inputs.new_path(".safetensors"))

    yield Race("TIES", inputs.count, ours, "a torch loop with mergekit's trim", peer)


def verify(inputs: Inputs) -> Iterator[Race]:
    def peer() -> list[object]:
        figures, tuned = [], load_folder(inputs.tuned[0])
        for name, reference in load_folder(inputs.base).items():
            ours, theirs = tuned[name].double().flatten(), reference.double().flatten()
            error, norm = (ours - theirs).abs(), theirs.norm()
            figures.append((ours @ theirs / ours.norm() / norm, error.mean(), error.max(), error.norm() / norm))
        return figures

    yield Race(
        "`verify`",
        inputs.count,
        lambda: Checkpoint.open(inputs.tuned[0]).verify(inputs.base),
        "a torch loop for the same four figures",
        peer,
    )


CASES = {case.__name__: case for case in (cast, rows, columns, to_dask, zarr_store, ties, verify)}


def seconds(job: Callable[[], object]) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def row(race: Race, rounds: int) -> str:
    _, *timings = [(seconds(race.ours), seconds(race.peer)) for _ in range(1 + rounds)]
    ours, peer = (1e6 * min(column) / race.count for column in zip(*timings, strict=True))
    outcome = f"{ours / peer:.1f} | {_TARGET}: {verdict(is_met=ours < _TARGET * peer)}"
    return f"| {race.label} | {race.count} | {ours:.0f} | {race.peer_label} | {peer:.0f} | {outcome} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--tensors", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", default="/dev/shm" if Path("/dev/shm").is_dir() else None)
    arguments = parser.parse_args()
    print("| Job | Count | µs each | Peer or limit | µs each | Times | Target |")
    print("|---|--:|--:|---|--:|--:|---|")
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        inputs = Inputs(Path(scratch), arguments.tensors)
        for name in arguments.cases:
            for race in CASES[name](inputs):
                print(row(race, arguments.rounds), flush=True)


if __name__ == "__main__":
    main()
