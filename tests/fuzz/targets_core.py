"""The safetensors header, the index, the config, the journal, the manifest, and what users type."""

import json
import math
import zlib

from lazyckpt import Checkpoint
from lazyckpt.containers.layout import CopiedFile, Layout
from lazyckpt.engine.audit import audit
from lazyckpt.engine.budget import Limits
from lazyckpt.hazards import Risk
from lazyckpt.storage.addresses import HubAddress
from lazyckpt.storage.destination import Destination
from lazyckpt.storage.identity import JobIdentity
from lazyckpt.storage.journal import FileLog, Journal
from lazyckpt.storage.locate import locate
from lazyckpt.storage.sizes import parse_size
from lazyckpt.storage.source import MemorySource
from lazyckpt.storage.staging import Staging
from tests.fuzz import Target, mutate_json

WIDTHS = {"BF16": 2, "F32": 4, "F8_E4M3": 1, "I64": 8, "U8": 1}
DENSE = {
    "model.embed_tokens.weight": ("BF16", [8, 4]),
    "model.layers.0.mlp.up_proj.weight": ("BF16", [4, 4]),
    "step": ("I64", []),
    "empty": ("F32", [0, 3]),
}
FP8 = {
    "model.layers.0.a.weight": ("F8_E4M3", [4, 6]),
    "model.layers.0.a.weight_scale_inv": ("F32", [2, 3]),
    "model.layers.0.b.weight": ("F8_E4M3", [4, 6]),
    "model.layers.0.b.weight_scale": ("BF16", [4, 1]),
    "model.layers.0.c.weight": ("F8_E4M3", [4, 6]),
    "model.layers.0.c.weight.scale": ("F32", [4]),
}
GROUP = {
    "targets": ["re:.*b$", "Linear"],
    "weights": {"strategy": "block", "block_structure": [2, 2], "group_size": None},
}
CONFIGS = [
    {"model_type": "llama", "dtype": "bfloat16", "vocab_size": 8, "num_hidden_layers": 1, "num_nextn_predict_layers": 1}
    | extra
    for extra in (
        {"quantization_config": {"quant_method": "fp8", "weight_block_size": [2, 2], "modules_to_not_convert": ["x"]}},
        {
            "text_config": {
                "quantization_config": {
                    "quant_method": "compressed-tensors",
                    "ignore": [],
                    "config_groups": {"a": GROUP, "b": GROUP},
                }
            }
        },
    )
]


def safetensors_bytes(tensors):
    header, position = {"__metadata__": {"format": "pt"}}, 0
    for name, (dtype, shape) in tensors.items():
        size = math.prod(shape) * WIDTHS[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [position, position + size]}
        position += size
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + b"\x3c" * position


def mutate_header(data, generator):
    end = 8 + int.from_bytes(data[:8], "little")
    text = mutate_json(data[8:end], generator)
    return len(text).to_bytes(8, "little") + text + data[end:]


def subfolder(folder, **files):
    folder = folder / "model"
    folder.mkdir(exist_ok=True)
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return folder


def exercise(path):
    checkpoint = Checkpoint.open(path)
    dense = checkpoint.dequantize("float32")
    for tensor in (*checkpoint.values(), *dense.values()):
        tensor.numpy()
    dense.quantize("fp8").explain().to_dict()
    return checkpoint


def run_header(folder, data):
    exercise(subfolder(folder, **{"model.safetensors": data}))


def index_seeds(folder):
    subfolder(folder, **{"a.safetensors": safetensors_bytes(DENSE), "b.safetensors": safetensors_bytes(FP8)})
    weight_map = dict.fromkeys(DENSE, "a.safetensors") | dict.fromkeys(FP8, "./b.safetensors")
    return [json.dumps({"metadata": {"total_size": 1}, "weight_map": weight_map}).encode()]


def config_seeds(folder):
    subfolder(folder, **{"model.safetensors": safetensors_bytes(DENSE | FP8)})
    return [json.dumps(config).encode() for config in CONFIGS]


def run_config(folder, data):
    checkpoint = exercise(subfolder(folder, **{"config.json": data}))
    chain = checkpoint.dequantize(include="b").rename({"model.layers.0": "model.layers.1"}).cast("fp16").drop("a")
    chain.explain(allow=list(Risk))  # The seeds are no whole models, and a refusal would end the trial early.


def manifest_seeds(folder):
    Checkpoint.open(subfolder(folder, **{"model.safetensors": safetensors_bytes(DENSE)})).save(folder / "out")
    return [(folder / "out" / "lazyckpt.json").read_bytes()]


def run_manifest(folder, data):
    (folder / "out" / "lazyckpt.json").write_bytes(data)
    str(audit(*locate(folder / "out"), Limits(threads=1), progress=False))


RECEIPT = {
    "path": "a",
    "size": 1,
    "crc32": 3904355907,
    "details": {},
    "findings": {"warnings": ["w"], "sums": {"s": [1]}},
}
RANGE = RECEIPT | {"path": "b", "spans": [[0, 1]]}
JOURNAL = [
    {"version": 1, "job": "job"},
    {"file": RECEIPT, "check": zlib.crc32(json.dumps(RECEIPT).encode())},
    {"range": RANGE, "check": zlib.crc32(json.dumps(RANGE).encode())},
    {"publishing": True},
]


def mutate_lines(data, generator):
    lines = data.splitlines()
    at = generator.randrange(len(lines) or 1)
    return b"\n".join([*lines[:at], mutate_json(lines[at], generator), *lines[at + 1 :]])


def run_journal(folder, data):
    from lazyckpt.graph.device import Findings

    store = Destination(folder / "out").open_store([], single_file=False)
    layout = Layout([CopiedFile("a", MemorySource(b"a"))])
    staging = Staging(store, layout, JobIdentity("recipe", "layout", []), lambda receipts: True)
    partial = folder / ".out.lazyckpt-partial"
    (partial / "new").mkdir(parents=True, exist_ok=True)
    (partial / "new" / "a").write_bytes(b"a")
    (partial / "journal").write_bytes(data)
    for receipt in Journal(FileLog(partial)).receipts():
        Findings().absorb(receipt.findings)
    try:
        store.check([], layout)
        staging.begin()
        assert set(staging.files) <= {"a"}
    finally:
        staging.close(keep_progress=True)


def text_seeds(folder):
    subfolder(folder, **{"model.safetensors": safetensors_bytes(DENSE)})
    return [
        b"0 1.5 GiB",
        b"1 hf://org/name@refs/pr/1/sub/folder",
        b"2 model.layers.[0-9].*_proj",
        b"2 re:^.*(up|down)_proj$",
        b"3 torch.bfloat16",
    ]


def run_text(folder, data):
    kind, _, text = data.decode(errors="surrogateescape").partition(" ")
    if kind == "0":
        parse_size(text, "size")
    elif kind == "1":
        HubAddress.parse(text)
    elif kind == "2":
        Checkpoint.open(folder / "model").select(text)
    else:
        Checkpoint.open(folder / "model").cast(text)


TARGETS = {
    "safetensors": Target(
        lambda folder: [safetensors_bytes(DENSE), safetensors_bytes(DENSE | FP8)], run_header, mutate_header
    ),
    "index": Target(
        index_seeds,
        lambda folder, data: exercise(subfolder(folder, **{"model.safetensors.index.json": data})),
        mutate_json,
    ),
    "config": Target(config_seeds, run_config, mutate_json),
    "manifest": Target(manifest_seeds, run_manifest, mutate_json),
    "journal": Target(lambda folder: ["\n".join(map(json.dumps, JOURNAL)).encode()], run_journal, mutate_lines),
    "arguments": Target(text_seeds, run_text),
}
