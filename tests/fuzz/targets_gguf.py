"""GGUF headers, the configs and tokenizers that are written into one, and importance matrices."""

import contextlib
import json

import numpy as np
import torch

from lazyckpt import Checkpoint, RefusedError
from lazyckpt.containers import own_checksums
from lazyckpt.containers.gguf import header
from lazyckpt.namings.gguf.blueprint import Blueprint
from lazyckpt.storage.locate import locate
from lazyckpt.storage.source import MemorySource
from tests.containers.gguf import models
from tests.fuzz import NUMBERS, Target, mutate_json
from tests.support import write_checkpoint

MODEL_TYPES = ("llama", "qwen3_5_moe_text", "gemma3_text", "phi3", "deepseek_v3", "gpt_oss")
MODEL_TYPES += ("granitemoehybrid", "falcon", "mellum", "ministral3", "hy_v3")
VALUES = [
    *(np.uint32(number % 2**32) for number in NUMBERS),
    *map(np.float32, (0, -1, 0.5, 1e-40, 3e38, np.inf, np.nan)),
    *(
        "",
        "yarn",
        "linear",
        "llama",
        "gpt2",
        "bert",
        "t5",
        "gemma4",
        "gptoss",
        "glm4moelite",
        "adapter",
        "\udcff",
        np.True_,
        np.int64(-1),
        np.zeros(0, np.int32),
    ),
    *(
        np.arange(models.VOCABULARY, dtype=np.float32),
        np.full(models.VOCABULARY, 3),
        header.Strings.of(["a b", "\udcff"]),
    ),
]


_MARKS_OF_OLLAMA = ("gemma3.rope.local.freq_base", "qwen35moe.ssm.v_head_reordered", "mistral3.vision.block_count")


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
    try:
        found = header.read_header(MemorySource(with_data(data)))
    except RefusedError:
        return data
    key = generator.choice([*found.keys, "split.count", "tokenizer.ggml.scores", *_MARKS_OF_OLLAMA])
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
    with contextlib.suppress(RefusedError):
        checkpoint.quantize("q4_0").explain(folder / "quantized.gguf")
    checkpoint.dequantize().explain(folder / "back")


def lora_seeds(folder):
    from tests.containers.gguf.lora_sweep import matrices_in, write_lora

    Checkpoint.open(hollow(folder, "granitemoehybrid")).save(folder / "base.gguf", overwrite=True)
    architecture, shapes = matrices_in(folder / "base.gguf")
    for part in ("attn", "ffn", "ssm"):
        chosen = {name: shape for name, shape in shapes.items() if part in name}
        data = write_lora(folder / "seed.gguf", architecture, chosen).read_bytes()
        yield data[: next(iter(header.read_header(MemorySource(data)).tensors.values())).pieces[0].offset]


def run_lora(folder, data):
    (folder / "lora.gguf").write_bytes(with_data(data))
    Checkpoint.open(folder / "granitemoehybrid").lora_merge(folder / "lora.gguf").explain(folder / "merged")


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


def vocabulary_seeds(folder):
    """Each is the name of a file, a line break, and what the file holds. The others keep their seeds."""
    from tokenizers import BertWordPieceTokenizer, SentencePieceUnigramTokenizer, Tokenizer

    from tests.containers.gguf.vocabularies import tiktoken_file, trained_sentencepiece

    bpe = Tokenizer.from_file(str(models.write_llama(folder / "source", 8, 8, 1) / "tokenizer.json"))
    bpe.model.save(str(folder))
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "##a", "##"]
    unigram = json.loads(SentencePieceUnigramTokenizer([("<unk>", 0.0), ("a", -1.0)]).to_str())
    unigram["normalizer"] = {"type": "Precompiled", "precompiled_charsmap": "BAAAAAAAAABhAA=="}
    unigram["model"]["unk_id"] = 0
    pieces, _ = trained_sentencepiece(model_type="unigram", byte_fallback=False, vocab_size=200, hard_vocab_limit=False)
    seeds = [
        ("tokenizer.json", BertWordPieceTokenizer({word: n for n, word in enumerate(words)}).to_str().encode()),
        ("tokenizer.json", json.dumps(unigram).encode()),
        ("vocab.txt", "\n".join(words).encode()),
        ("spiece.model", pieces),
        *((name, (folder / name).read_bytes()) for name in ("vocab.json", "merges.txt")),
        ("tiktoken.model", tiktoken_file(bpe)),
        ("tokenization_x.py", b"pat_str = '|'.join([r'[a-z]+', ' '])"),
        ("chat_template.jinja", b"{# a #}{%- include 'other.jinja' %}"),
    ]
    (folder / "seeds").mkdir()
    for name, content in seeds:
        (folder / "seeds" / name).write_bytes(content)
    return [b"%b\n%b" % (name.encode(), content) for name, content in seeds]


def mutate_vocabulary(data, generator):
    name, _, content = data.partition(b"\n")
    return name + b"\n" + mutate_json(content, generator)


def run_vocabulary(folder, data):
    from lazyckpt.containers.gguf import tokenizer_files, tokenizer_keys
    from lazyckpt.model.text import TextInterface

    name, _, content = data.partition(b"\n")
    name = name.decode(errors="replace")
    pairs = (
        {"vocab.json", "merges.txt"},
        {"tiktoken.model", "tokenization_x.py"},
        {"chat_template.jinja", "vocab.txt"},
    )
    beside = next((pair for pair in pairs if name in pair), ())
    files = {other: (folder / "seeds" / other).read_bytes() for other in beside} | {name: content}
    files |= {"other.jinja": b"b", "added_tokens.json": b'{"<|last|>": 399}'}
    text = TextInterface({path: MemorySource(held, path) for path, held in files.items()})
    keys = {}
    tokenizer_keys.add_tokenizer(keys, text, models.VOCABULARY, "gpt-2", tokenizer_keys.Remarks())
    for file in tokenizer_files.from_keys(keys, lambda _: None).values():
        file.read(0, file.size)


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
    "gguf-lora": Target(lora_seeds, run_lora, mutate_keys),
    "gguf-config": Target(config_seeds, run_config, mutate_json),
    "gguf-tokenizer": Target(tokenizer_seeds, run_tokenizer, mutate_json),
    "gguf-vocabulary": Target(vocabulary_seeds, run_vocabulary, mutate_vocabulary),
    "imatrix": Target(imatrix_seeds, run_imatrix),
}
