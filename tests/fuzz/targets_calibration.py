"""The calibration file in both versions, read and then used for a search and for a fit."""

import json
import struct

import numpy as np
from safetensors.numpy import save

from lazyckpt import Checkpoint
from tests.containers.gguf.models import write_llama
from tests.fuzz import Target
from tests.fuzz.targets_core import mutate_header
from tests.support import read_tensors

_FLOATS = [0.0, -0.0, -1.0, 1e-45, 1e-30, 1e19, 3e38, float("inf"), float("nan")]


def seeds(folder):
    tensors = read_tensors(write_llama(folder / "source", 32, 32, 1))
    shapes = {name: tensor.shape for name, tensor in tensors.items() if tensor.ndim == 2}
    first = {f"{name}.importance": np.ones(shape[1], np.float32) for name, shape in shapes.items()}
    first |= {"amax": np.ones(len(shapes), np.float32), "tokens": np.full(len(shapes), 99, np.int64)}
    second = first | {f"{name}.sensitivity": np.ones(sum(shape), np.float32) for name, shape in shapes.items()}
    return [save(first, {"lazyckpt.calibration": "1"}), save(second, {"lazyckpt.calibration": "2"})]


def mutate(data, generator):
    """Damages the header, or fills one tensor or a part of it with an extreme value."""
    if generator.random() < 0.4:
        return mutate_header(data, generator)
    end = 8 + int.from_bytes(data[:8], "little")
    entries = [entry for name, entry in json.loads(data[8:end]).items() if name != "__metadata__"]
    start, stop = generator.choice(entries)["data_offsets"]
    values = struct.pack("<f", generator.choice(_FLOATS)) * generator.choice([1, 32, (stop - start) // 4])
    values = values[: stop - start]
    return data[: end + stop - len(values)] + values + data[end + stop :]


def run(folder, data):
    file = folder / "calibration.safetensors"
    file.write_bytes(data)
    source = Checkpoint.open(folder / "source")
    fitting = {"fit": "14.5bpw"} if b".sensitivity" in data else {}
    result = source.quantize("compressed-tensors" if fitting else "int4", calibration=file, **fitting)
    assert not fitting or 0 <= result._model.steps[-1].predicted_kl < np.inf
    for name, tensor in result.dequantize("float32").select("mlp").items():
        assert np.isfinite(tensor.numpy()).all(), name


TARGETS = {"calibration": Target(seeds, run, mutate)}
