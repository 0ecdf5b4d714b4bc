"""Well-formed files whose tensors and configs disagree: quantized weights of each format, and adapters.

Kernels check no bounds, so what detection lets through must be consistent. An input describes a checkpoint as JSON.
"""

import json
import math

from benchmarks.models import write_model
from lazyckpt import Checkpoint
from lazyckpt.graph.dtypes import BY_CODE, find_dtype
from tests.fuzz import Target, mutate_json

BASE = {"model.embed_tokens.weight": (8, 64), "model.layers.0.fc.weight": (32, 64), "lm_head.weight": (8, 64)}
CONFIG = {"model_type": "llama", "dtype": "bfloat16", "vocab_size": 8}
WRITTEN = [
    *((format, {}) for format in ("fp8", "mxfp4", "nvfp4", "nf4")),
    ("nf4", {"double_quant": True}),
    *(("mlx", {"mode": mode}) for mode in ("affine", "mxfp4", "nvfp4", "mxfp8")),
    ("int4", {"group_size": 32, "asymmetric": True}),
    ("int8", {"group_size": 32}),
]
READ_ONLY = [
    (
        {"quant_method": "gptq", "bits": 4, "group_size": 32, "checkpoint_format": "gptq", "desc_act": True},
        {"qweight": ("I32", [8, 32]), "qzeros": ("I32", [2, 4]), "scales": ("F16", [2, 32]), "g_idx": ("I32", [64])},
    ),
    (
        {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True},
        {"qweight": ("I32", [64, 4]), "qzeros": ("I32", [2, 4]), "scales": ("F16", [2, 32])},
    ),
    (
        {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq", "bits": 4, "group_size": 32}
        | {"sym": False, "extra_config": {".*": {"bits": 3, "group_size": -1}}},
        {"qweight": ("I32", [6, 32]), "qzeros": ("I32", [2, 3]), "scales": ("F16", [2, 32])},
    ),
    ({"quant_method": "bitsandbytes"}, {"weight": ("I8", [32, 64]), "SCB": ("F32", [32]), "weight_format": ("U8", [])}),
    (
        {"quant_method": "modelopt"},
        {"weight": ("U8", [32, 32]), "weight_scale": ("F8_E4M3", [32, 4]), "weight_scale_2": ("F32", [])},
    ),
    ({"quant_method": "mxfp4"}, {"down_proj_blocks": ("U8", [2, 32, 2, 16]), "down_proj_scales": ("U8", [2, 32, 2])}),
]


def describe(config, tensors):
    """`tensors` gives each name a dtype, a shape, and the text that its bytes repeat."""
    return json.dumps({"config": config, "tensors": tensors}).encode()


def mutate(data, generator):
    described = json.loads(data)
    if generator.random() < 0.7 or not isinstance(described, dict) or not isinstance(described["tensors"], dict):
        return mutate_json(data, generator)
    name = generator.choice(list(described["tensors"]))
    if isinstance(entry := described["tensors"][name], list):
        entry[:1] = [generator.choice([code for code in BY_CODE if code != "F4"])]
    return json.dumps(described).encode()


def write(folder, data, stem, config_name):
    """False if the input does not describe a small, well-formed file."""
    try:
        described, header, body = json.loads(data), {}, b""
        for name, (dtype, shape, text) in described["tensors"].items():
            size = math.prod(map(int, shape)) * BY_CODE[dtype].itemsize
            if not 0 <= size < 1 << 20:
                return False
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [len(body), len(body) + size]}
            pattern = text.encode("latin-1") or b"\0"
            body += (pattern * (size // len(pattern) + 1))[:size]
        config = json.dumps(described["config"])
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
        return False
    folder.mkdir(exist_ok=True)
    text = json.dumps(header).encode()
    (folder / f"{stem}.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + body)
    (folder / config_name).write_text(config)
    return True


def format_seeds(folder):
    base = Checkpoint.open(write_model(folder / "base", BASE, CONFIG))
    for format, options in WRITTEN:
        quantized = base.quantize(format, **options)
        tensors = {
            name: [find_dtype(tensor.dtype).code, tensor.shape, tensor.numpy().tobytes()[:256].decode("latin-1")]
            for name, tensor in quantized.select("fc").items()
        }
        yield describe(quantized.config, tensors)
    for settings, parts in READ_ONLY:
        tensors = {f"model.layers.0.experts.{name}": [*part, ""] for name, part in parts.items()}
        yield describe(CONFIG | {"quantization_config": settings}, tensors)


def run_format(folder, data):
    if write(folder / "model", data, "model", "config.json"):
        for tensor in Checkpoint.open(folder / "model").dequantize("bfloat16").values():
            tensor.numpy()


def adapter_seeds(folder):
    write_model(folder / "base", BASE, CONFIG)
    peft = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "rank_pattern": {"x": 3}, "alpha_pattern": {"fc": 2}}
    peft |= {"use_rslora": False, "init_lora_weights": True, "modules_to_save": ["lm_head"], "target_parameters": None}
    factors = {"model.layers.0.fc.lora_A.weight": [2, 64], "model.layers.0.fc.lora_B.weight": [32, 2]}
    embedding = {"model.embed_tokens.lora_embedding_A": [2, 8], "model.embed_tokens.lora_embedding_B": [64, 2]}
    for config, shapes in (
        (peft, factors | embedding | {"lm_head.weight": [8, 64]}),
        (peft | {"use_dora": True}, factors | {"model.layers.0.fc.lora_magnitude_vector": [32]}),
        (
            peft | {"trainable_token_indices": [1, 5]},
            factors | {"model.embed_tokens.token_adapter.trainable_tokens_delta": [2, 64]},
        ),
    ):
        yield describe(config, {f"base_model.model.{name}": ["F32", shape, "<"] for name, shape in shapes.items()})


def run_adapter(folder, data):
    if write(folder / "adapter", data, "adapter_model", "adapter_config.json"):
        for tensor in Checkpoint.open(folder / "base").lora_merge(folder / "adapter").values():
            tensor.numpy()


TARGETS = {"formats": Target(format_seeds, run_format, mutate), "adapter": Target(adapter_seeds, run_adapter, mutate)}
