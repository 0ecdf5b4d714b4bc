"""An adapter's config, and its names and shapes."""

import json

from lazyckpt import Checkpoint
from tests.fuzz import Target, mutate_json
from tests.fuzz.targets_core import safetensors_bytes

LAYER = "model.layers.0"
BASE = {
    "model.embed_tokens.weight": [8, 4],
    f"{LAYER}.q_proj.weight": [6, 4],
    f"{LAYER}.q_proj.bias": [6],
    f"{LAYER}.conv.weight": [4, 2, 3],
    f"{LAYER}.norm.weight": [4],
    f"{LAYER}.mlp.experts.gate_up_proj": [2, 6, 4],
    f"{LAYER}.mlp.experts.down_proj": [2, 4, 3],
}
ADAPTERS = [
    {
        f"{LAYER}.q_proj.lora_A.weight": [2, 4],
        f"{LAYER}.q_proj.lora_B.weight": [6, 2],
        f"{LAYER}.q_proj.lora_B.bias": [6],
        f"{LAYER}.mlp.experts.lora_A.weight": [4, 3],
        f"{LAYER}.mlp.experts.lora_B.weight": [4, 4],
        f"{LAYER}.norm.weight": [4],
        "model.embed_tokens.token_adapter.trainable_tokens_delta": [2, 4],
    },
    {
        f"{LAYER}.conv.lora_down.weight": [2, 2, 3],
        f"{LAYER}.conv.lora_up.weight": [4, 2, 1],
        f"{LAYER}.conv.alpha": [],
        f"{LAYER}.mlp.experts.1.w1.lora_A.weight": [2, 4],
        f"{LAYER}.mlp.experts.1.w1.lora_B.weight": [3, 2],
        f"{LAYER}.mlp.experts.w2.lora_A.weight": [2, 2, 3],
        f"{LAYER}.mlp.experts.w2.lora_B.weight": [1, 4, 2],
        "model.embed_tokens.base_layer.weight": [9, 4],
        "model.embed_tokens.lora_embedding_A": [2, 9],
        "model.embed_tokens.lora_embedding_B": [4, 2],
        "model.embed_tokens.lora_magnitude_vector": [4],
    },
]
CONFIG = {
    "peft_type": "LORA",
    "peft_version": "0.22.0",
    "task_type": "CAUSAL_LM",
    "r": 2,
    "lora_alpha": 4,
    "use_rslora": False,
    "fan_in_fan_out": False,
    "init_lora_weights": "gaussian",
    "rank_pattern": {"q_proj": 2},
    "alpha_pattern": {".*proj": 3},
    "modules_to_save": ["norm"],
    "target_parameters": ["experts.down_proj"],
    "trainable_token_indices": {"embed_tokens": [1, 7]},
}


def write(folder, file_name, shapes, config_name, config):
    folder.mkdir(exist_ok=True)
    (folder / file_name).write_bytes(safetensors_bytes({name: ("BF16", shape) for name, shape in shapes.items()}))
    (folder / config_name).write_bytes(config)
    return folder


def merge(folder, shapes, config):
    base = write(folder / "base", "model.safetensors", BASE, "config.json", b'{"model_type": "x", "vocab_size": 8}')
    adapter = write(folder / "adapter", "adapter_model.safetensors", shapes, "adapter_config.json", config)
    for tensor in Checkpoint.open(base).lora_merge(adapter).values():
        tensor.numpy()


def run_shapes(folder, data):
    """The input describes a well-formed file, so that the damage reaches the merge."""
    try:
        shapes = json.loads(data)
        if not all(
            type(shape) is list and all(type(n) is int and 0 <= n < 20 for n in shape) for shape in shapes.values()
        ):
            return
    except (ValueError, AttributeError):
        return
    merge(folder, shapes, json.dumps(CONFIG).encode())


TARGETS = {
    "adapter-config": Target(
        lambda folder: [json.dumps(CONFIG).encode()], lambda folder, data: merge(folder, ADAPTERS[0], data), mutate_json
    ),
    "adapter-shapes": Target(
        lambda folder: [json.dumps(shapes).encode() for shapes in ADAPTERS], run_shapes, mutate_json
    ),
}
