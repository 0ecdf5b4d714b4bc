"""Converts a 4 GB torch file and 4 GB .nemo archives under a 256 MiB cap, and checks the values.

python -m benchmarks.containers [--megabytes 4400] [--folder DIR]
"""

import argparse
import json
import os
import shutil
import tarfile
import tempfile
import warnings
from pathlib import Path

import torch
from safetensors import safe_open

from benchmarks.measure import LAZYCKPT, measure

COLUMNS = 4096
TARGET = "model.decoder.layers.mlp.linear_fc1.weight"


def make_state(megabytes: int) -> dict[str, torch.Tensor]:
    """Nearly all of it is one stack of layers, which passes zip's 4 GiB limit at the default size."""
    rows = 4096 if megabytes > 1000 else 1024
    layer = (torch.randn(rows, COLUMNS, generator=torch.Generator().manual_seed(0)) * 0.02).bfloat16()
    stack = torch.empty(megabytes * 10**6 // layer.nbytes, rows, COLUMNS, dtype=torch.bfloat16)
    for number in range(len(stack)):
        stack[number] = layer.roll(number, 0)
    return {TARGET: stack, "model.output_layer.weight": layer.T}


def pack(folder: Path) -> Path:
    (folder / "model_config.yaml").write_text(f"hidden_size: {COLUMNS}\n")
    with tarfile.open(path := folder.with_suffix(".nemo"), "w:") as archive:
        archive.add(folder, arcname=".")
    shutil.rmtree(folder)
    return path


def pack_distributed(state: dict[str, torch.Tensor], folder: Path) -> Path:
    from torch.distributed.checkpoint import save

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        save(state, checkpoint_id=folder / "model_weights", no_dist=True)
    (folder / "model_weights" / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist"}))
    return pack(folder)


def check_safetensors(folder: Path, state: dict[str, torch.Tensor]) -> None:
    names = []
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            names += file.keys()
            assert all(torch.equal(file.get_tensor(name), state[name]) for name in file.keys())  # noqa: SIM118
    assert sorted(names) == sorted(state)
    shutil.rmtree(folder)


def run(scratch: Path, megabytes: int, cap_mib: int, *, thorough: bool = True) -> dict[str, float]:
    """Each job's peak memory, in MiB."""
    state, peaks, out = make_state(megabytes), {}, scratch / "out"

    def convert(label: str, *arguments: object) -> None:
        result = measure([*LAZYCKPT, "convert", *arguments, "--max-memory", f"{cap_mib}MiB", "--device", "cpu"])
        peaks[label] = result.peak_mib
        print(f"{label:<40} {result.seconds:6.1f} s {result.peak_mib:6.0f} MiB", flush=True)

    def round_trip(label: str, source: Path) -> None:
        steps = ["--fake-quantize", "nf4-nemo", "--include", TARGET] if thorough else []
        convert(label, source, output := scratch / "out.nemo", *steps)
        measure([*LAZYCKPT, "verify", output])
        if thorough:
            measure([*LAZYCKPT, "verify", output, source, "--min-cosine", "0.99"])
        os.unlink(output)

    (folder := scratch / "plain").mkdir()
    torch.save(state, folder / "model_weights.ckpt")
    convert("torch file to safetensors", folder / "model_weights.ckpt", out)
    check_safetensors(out, state)
    round_trip(".nemo (ckpt) to .nemo", source := pack(folder))
    os.unlink(source)
    if thorough:
        round_trip(".nemo (torch_dist) to .nemo", source := pack_distributed(state, scratch / "distributed"))
        convert(".nemo (torch_dist) to zarr", source, store := scratch / "out.zarr")
        os.unlink(source)
        convert("zarr to safetensors", store, out)
        check_safetensors(out, state)
    return peaks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=4400)
    parser.add_argument("--folder", help="needs twice that size free")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        peaks = run(Path(scratch), arguments.megabytes, cap_mib=256)
    if max(peaks.values()) > 256:
        raise SystemExit("A job went over its cap.")


if __name__ == "__main__":
    main()
