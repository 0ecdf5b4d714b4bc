"""GGUF headers, the configs and tokenizers that are written into one, and importance matrices."""

import json

import numpy as np
import torch

from lazyckpt import Checkpoint
from lazyckpt.containers import own_checksums
from lazyckpt.containers.gguf import header
from lazyckpt.namings.gguf.blueprint import Blueprint
from lazyckpt.storage.locate import locate
from lazyckpt.storage.source import MemorySource
from tests.containers.gguf import models
from tests.fuzz import NUMBERS, Target, mutate_json
from tests.support import write_checkpoint

MODEL_TYPES = ("llama", "qwen3_5_moe_text", "gemma3_text", "phi3", "deepseek_v3", "gpt_oss")
VALUES = [
    *(np.uint32(number % 2**32) for number in NUMBERS),
    *map(np.float32, (0, -1, 0.5, 1e-40, 3e38, np.inf, np.nan)),
    *("", "yarn", "linear", "llama", "gpt2", "\udcff", np.True_, np.int64(-1), np.zeros(0, np.int32)),
    *(
        np.arange(models.VOCABULARY, dtype=np.float32),
        np.full(models.VOCABULARY, 3),
        header.Strings.of(["a b", "\udcff"]),
    ),
]


def config_of(model_type):
    return json.loads(models.config_of(model_type).to_json_string(use_diff=False))


def hollow(folder, model_type):
    config = config_of(model_type)
    tensors = {name: torch.zeros(place.shape) for name, place in Blueprint(config).places.items()}
    return models.add_tokenizer(write_checkpoint(folder / model_type, tensors, config))


def header_seeds(folder):
    for model_type in MODEL_TYPES:
        Checkpoint.open(hollow(folder, model_type)).save(folder / "seed.gguf", overwrite=True)
        data = (folder / "seed.gguf").read_bytes()
        yield data[: next(iter(header.read_header(MemorySource(data)).tensors.values())).pieces[0].offset]


def with_data(data):
    return data + np.ones(1 << 19, np.float32).tobytes()


def mutate_keys(data, generator):
    from lazyckpt import RefusedError

    try:
        found = header.read_header(MemorySource(with_data(data)))
    except RefusedError:
        return data
    key = generator.choice([*found.keys, "split.count", "tokenizer.ggml.scores"])
    if generator.random() < 0.2:
        found.keys.pop(key, None)
    else:
        found.keys[key] = generator.choice(VALUES)
    return header.keys_as_bytes(found.keys, len(found.tensors)) + header.table_as_bytes(found.tensors)


def run_header(folder, data):
    (folder / "m.gguf").write_bytes(with_data(data))
    checkpoint = Checkpoint.open(folder / "m.gguf")
    str(checkpoint.describe()), str(checkpoint.check())
    checkpoint.explain(folder / "copy.gguf")
    own_checksums(*locate(folder / "m.gguf"))
    checkpoint.dequantize().explain(folder / "back")


def run_config(folder, data):
    from lazyckpt.storage.jsonfile import parse_object

    source = folder / str(parse_object(data, "config.json").get("model_type"))[:40].strip("./\0\ud800")
    if source.name not in MODEL_TYPES:
        source = folder / "llama"
    (source / "config.json").write_bytes(data)
    Checkpoint.open(source).check(target="llama.cpp")


def config_seeds(folder):
    return [(hollow(folder, model_type) / "config.json").read_bytes() for model_type in MODEL_TYPES]


def tokenizer_seeds(folder):
    from tests.containers.gguf.vocabularies import trained_sentencepiece

    source = models.write_llama(folder / "source", 8, 8, 1)
    byte_level = (source / "tokenizer.json").read_bytes()
    pieces, _ = trained_sentencepiece(vocab_size=models.VOCABULARY)
    run_tokenizer(folder, pieces)
    Checkpoint.open(source).save(folder / "m.gguf")
    Checkpoint.open(folder / "m.gguf").save(folder / "back")
    return [byte_level, pieces, (folder / "back" / "tokenizer.json").read_bytes()]


def run_tokenizer(folder, data):
    source = folder / "source"
    (source / "tokenizer.json").unlink(missing_ok=True)
    (source / ("tokenizer.json" if data.startswith(b"{") else "tokenizer.model")).write_bytes(data)
    Checkpoint.open(source).explain(folder / "out.gguf")


def imatrix_seeds(folder):
    from tests.formats.imatrix_files import write_imatrix

    Checkpoint.open(models.write_llama(folder / "source", 32, 32, 1)).save(folder / "dense.gguf")
    return [write_imatrix(folder / "seed", folder / "dense.gguf", flat=flat).read_bytes() for flat in (False, True)]


def run_imatrix(folder, data):
    (folder / "imatrix.dat").write_bytes(data)
    quantized = Checkpoint.open(folder / "source").quantize("q4_0", calibration=folder / "imatrix.dat")
    quantized["model.layers.0.mlp.up_proj.weight"].numpy()


TARGETS = {
    "gguf": Target(header_seeds, run_header, mutate_keys),
    "gguf-config": Target(config_seeds, run_config, mutate_json),
    "gguf-tokenizer": Target(tokenizer_seeds, run_tokenizer, mutate_json),
    "imatrix": Target(imatrix_seeds, run_imatrix),
}
