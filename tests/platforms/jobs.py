"""The jobs whose output must be the same on every machine. None needs torch, which the emulated ones lack."""

import os
import re
import warnings
from pathlib import Path

from lazyckpt import Checkpoint

_FORMATS = ("fp8", "fp8-block", "nvfp4", "mxfp4", "nf4", "int8", "int4", "mlx")
_MIXES = ("q8_0", "q4_0", "q4_k_m", "q3_k_m", "iq4_xs")
_WEIGHED_MIXES = ("q5_k_m", "iq2_xxs", "iq3_s", "iq1_m")
_SPARSE_MERGES = ("ties", "dare_ties", "della")


def reference_folder():
    """On an emulated machine: the `inputs`, and the `outputs` and kernel `calls` of x86-64 Linux."""
    return Path(os.environ["LAZYCKPT_REFERENCE"])


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class Inputs:
    """Opens the inputs by their absolute paths, so that an output that named one would differ between machines."""

    def __init__(self, folder):
        self.folder = folder
        self.imatrix = folder / "imatrix.gguf"

    def __getattr__(self, name):
        return Checkpoint.open(self.folder / name)


def _saving(chain, name="model", **options):
    return lambda inputs, folder, **limits: chain(inputs).save(folder / name, **options, **limits)


def _quantizing(format, name="model", *, weighed=False, **options):
    def chain(inputs):
        return inputs.base.quantize(format, **options, **({"calibration": inputs.imatrix} if weighed else {}))

    return _saving(chain, name)


def _merging(method, **options):
    return _saving(lambda inputs: inputs.tuned.merge(inputs.other, method=method, base=inputs.base, **options))


def _there_and_back(format, name):
    def job(inputs, folder):
        _quantizing(format, name, weighed=format in _WEIGHED_MIXES)(inputs, folder)
        Checkpoint.open(folder / name).dequantize().save(folder / "decoded")

    return job


def _releasing(inputs, folder):
    inputs.base.release(folder / "chät-{variant}", ["q8_0", "fp8"])
    for record in folder.glob("*/release.json"):  # These digests cover the times of the inputs' files.
        record.write_bytes(re.sub(rb'"(source|request)": "\w+"', rb'"\1": null', record.read_bytes()))


def _verifying(inputs, folder):
    _quantizing("fp8")(inputs, folder)
    assert Checkpoint.open(folder / "model").verify(inputs.base).ok


JOBS = {
    "copy": _saving(lambda inputs: inputs.base, max_shard_size="300kB"),
    "one file": _saving(lambda inputs: inputs.base.cast("float16"), "model.safetensors"),
    **{format: _there_and_back(format, "model") for format in _FORMATS},
    **{mix: _there_and_back(mix, "model.gguf") for mix in (*_MIXES, *_WEIGHED_MIXES)},
    **{f"mlx {mode}": _quantizing("mlx", mode=mode) for mode in ("mxfp4", "nvfp4", "mxfp8")},
    "mlx search": _saving(
        lambda inputs: inputs.base.quantize("mlx", calibration=inputs.folder / "calibration.safetensors")
    ),
    "split gguf": _saving(lambda inputs: inputs.base.quantize("q8_0"), "model.gguf", max_shard_size="400kB"),
    "lora": _saving(lambda inputs: inputs.base.lora_merge(inputs.folder / "adapter").quantize("fp8")),
    **{
        name: _saving(lambda inputs, name=name: inputs.tuned.merge(inputs.other, method=name))
        for name in ("linear", "slerp")
    },
    **{method: _merging(method, density=0.5) for method in _SPARSE_MERGES},
    "model_stock": _merging("model_stock"),
    "draft head": _saving(lambda inputs: inputs.base.add_draft_head("eagle3", layout="modelopt")),
    "release": _releasing,
    "verify": _verifying,
}


def run(name, inputs, folder, **limits):
    """Runs a job into a new folder, and returns the bytes of each file."""
    folder.mkdir(parents=True)
    with warnings.catch_warnings(action="ignore"):
        JOBS[name](Inputs(inputs), folder, **limits)
    return files_in(folder)
