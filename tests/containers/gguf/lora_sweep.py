"""Finds the tensors to which llama.cpp applies a LoRA, by adapting each kind alone in each tiny model.

python -m tests.containers.gguf.lora_sweep [MODEL_TYPE ...] brings their lines of `adaptable.json` up to date.
"""

import json
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

from lazyckpt import Checkpoint
from lazyckpt.containers.gguf.lora import ADAPTABLE, tensor_kind
from lazyckpt.namings.gguf.tensors import is_quantizable
from tests import llama_cpp
from tests.containers.gguf import models
from tools.transformers_models import silence

_RANK = 4


def write_lora(path, architecture, shapes, alpha=8.0, **keys):
    """Writes random factors for tensors of these shapes, through llama.cpp's own package."""
    generator = np.random.default_rng(0)
    writer = llama_cpp.gguf().GGUFWriter(path, architecture)
    for key, value in ({"general.type": "adapter", "adapter.type": "lora"} | keys).items():
        writer.add_string(key, value)
    writer.add_float32("adapter.lora.alpha", alpha)
    for name, (*stack, rows, columns) in shapes.items():
        a, b = ((rows, _RANK), (columns, _RANK)) if name == "token_embd.weight" else ((_RANK, columns), (rows, _RANK))
        for ending, shape in ((".lora_a", a), (".lora_b", b)):
            writer.add_tensor(name + ending, generator.normal(0, 0.1, (*stack, *shape)).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def matrices_in(path):
    """A GGUF's architecture, and the shape of each matrix or stack that can be adapted at all."""
    keys, tensors = llama_cpp.read(path)
    architecture = keys["general.architecture"]
    shapes = {name: tuple(shape[::-1]) for name, (_, shape, _) in tensors.items()}
    if "output.weight" not in shapes:
        del shapes["token_embd.weight"]
    return architecture, {
        name: shape for name, shape in shapes.items() if is_quantizable(architecture, name, shape) or "_inp.w" in name
    }


def adaptable_in(model_type):
    """The architecture of a tiny model's GGUF, and for each kind of matrix whether an adapter changes the logits."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "model.gguf")
        Checkpoint.open(models.write_model(Path(scratch, "source"), model_type)).save(path)
        architecture, shapes = matrices_in(path)
        usual = llama_cpp.logits(path, models.IDS)
        results = {}
        for kind in dict.fromkeys(map(tensor_kind, shapes)):
            name = next(name for name in shapes if tensor_kind(name) == kind)
            lora = write_lora(Path(scratch, "lora.gguf"), architecture, {name: shapes[name]})
            try:
                results[kind] = not np.array_equal(llama_cpp.logits(path, models.IDS, lora=lora), usual)
            except llama_cpp.LoadError:
                results[kind] = False
    return architecture, results


def main(model_types):
    silence()
    table = json.loads(ADAPTABLE.read_text())
    found = defaultdict(dict)
    for model_type in model_types:
        architecture, results = adaptable_in(model_type)
        found[architecture] |= {kind: works and found[architecture].get(kind, True) for kind, works in results.items()}
    for architecture, results in found.items():
        known = dict.fromkeys(table.get(architecture, "").split(), True) | results
        table[architecture] = " ".join(sorted(kind for kind in known if known[kind]))
        if ignored := [kind for kind in results if not results[kind]]:
            print(f"{architecture} passes over {', '.join(ignored)}")
    ADAPTABLE.write_text(json.dumps(table, indent=0, sort_keys=True) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:] or models.RUNNABLE)
