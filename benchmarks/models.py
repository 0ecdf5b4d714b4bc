"""Synthetic checkpoints, written without lazyckpt and in little memory."""

import json
import math
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import ml_dtypes
import numpy as np

Shapes = Mapping[str, tuple[int, ...]]

HIDDEN, MLP, HEADS, KEY_HEADS, VOCABULARY = 4096, 14336, 32, 8, 32000
LINEAR = {
    "self_attn.q_proj": (HIDDEN, HIDDEN),
    "self_attn.k_proj": (HIDDEN * KEY_HEADS // HEADS, HIDDEN),
    "self_attn.v_proj": (HIDDEN * KEY_HEADS // HEADS, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HIDDEN),
    "mlp.gate_proj": (MLP, HIDDEN),
    "mlp.up_proj": (MLP, HIDDEN),
    "mlp.down_proj": (HIDDEN, MLP),
}
TINY_VOCABULARY = 512
_TINY_SIZES = {HIDDEN: 256, MLP: 512, HIDDEN * KEY_HEADS // HEADS: 128, VOCABULARY: TINY_VOCABULARY}
_POOL = 1 << 23
_PIECE = 1_000_003  # Prime, so that no two rows or blocks repeat.


def standard_shapes(layers: int = 4) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {"model.embed_tokens.weight": (VOCABULARY, HIDDEN)}
    for layer in range(layers):
        prefix = f"model.layers.{layer}"
        shapes |= {f"{prefix}.{name}.weight": shape for name, shape in LINEAR.items()}
        shapes |= {f"{prefix}.{name}_layernorm.weight": (HIDDEN,) for name in ("input", "post_attention")}
    return shapes | {"model.norm.weight": (HIDDEN,), "lm_head.weight": (VOCABULARY, HIDDEN)}


def standard_config(layers: int = 4) -> dict[str, object]:
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "hidden_size": HIDDEN,
        "intermediate_size": MLP,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KEY_HEADS,
        "num_hidden_layers": layers,
        "vocab_size": VOCABULARY,
        "tie_word_embeddings": False,
    }


def write_standard_model(folder: Path, layers: int = 4) -> Path:
    """Llama-shaped bfloat16, N(0, 0.02), in 1.2 GB shards: 2.27 GB with four layers."""
    return write_model(folder, standard_shapes(layers), standard_config(layers), shard_bytes=1_200_000_000)


def write_tiny_model(folder: Path) -> Path:
    """The standard model's tensors at about a 400th of their size. A job on it takes only its start-up time."""
    config = {
        key: _TINY_SIZES.get(value, value) if type(value) is int else value for key, value in standard_config().items()
    }
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 2048, "rms_norm_eps": 1e-6}
    return write_model(folder, _tiny(standard_shapes()), config | heads)


def _tiny(shapes: Shapes) -> Shapes:
    return {name: tuple(_TINY_SIZES.get(extent, extent) for extent in shape) for name, shape in shapes.items()}


def write_sparse_llama(folder: Path, hidden: int, mlp: int, vocabulary: int, layers: int, group: int = 8) -> Path:
    """A Llama whose weights are all zero, with heads of size 128 in groups that share their keys."""
    shapes: dict[str, tuple[int, ...]] = {"model.norm.weight": (hidden,)}
    shapes |= dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), (vocabulary, hidden))
    block = {
        **dict.fromkeys(("self_attn.q_proj", "self_attn.o_proj"), (hidden, hidden)),
        **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (hidden // group, hidden)),
        **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (mlp, hidden)),
        "mlp.down_proj": (hidden, mlp),
        **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (hidden,)),
    }
    shapes |= {f"model.layers.{layer}.{name}.weight": shape for layer in range(layers) for name, shape in block.items()}
    sizes = {"hidden_size": hidden, "intermediate_size": mlp, "vocab_size": vocabulary}
    heads = {"num_attention_heads": hidden // 128, "num_key_value_heads": hidden // 128 // group}
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(standard_config(layers) | sizes | heads))
    with (folder / "model.safetensors").open("wb") as file:
        file.truncate(file.write(header(shapes)) + 2 * sum(map(math.prod, shapes.values())))
    return folder


def write_gpt_oss(folder: Path) -> Path:
    """One dense layer of gpt-oss-20b, with a smaller vocabulary: 2.01 GB."""
    width, experts, layer = 2880, 32, "model.layers.0"
    shapes: dict[str, tuple[int, ...]] = {
        "model.embed_tokens.weight": (VOCABULARY, width),
        "lm_head.weight": (VOCABULARY, width),
        f"{layer}.self_attn.sinks": (64,),
        f"{layer}.mlp.experts.gate_up_proj": (experts, width, 2 * width),
        f"{layer}.mlp.experts.gate_up_proj_bias": (experts, 2 * width),
        f"{layer}.mlp.experts.down_proj": (experts, width, width),
        f"{layer}.mlp.experts.down_proj_bias": (experts, width),
    }
    linear = {"q": (4096, width), "k": (512, width), "v": (512, width), "o": (width, 4096)}
    modules = {f"self_attn.{name}_proj": shape for name, shape in linear.items()} | {"mlp.router": (experts, width)}
    for module, shape in modules.items():
        shapes |= {f"{layer}.{module}.weight": shape, f"{layer}.{module}.bias": shape[:1]}
    for norm in ("model.norm", f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"):
        shapes[f"{norm}.weight"] = (width,)
    config = {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "dtype": "bfloat16",
        "hidden_size": width,
        "intermediate_size": width,
        "num_hidden_layers": 1,
        "num_local_experts": experts,
        "vocab_size": VOCABULARY,
    }
    return write_model(folder, shapes, config)


def write_standard_adapter(folder: Path, rank: int = 16, layers: int = 4, *, tiny: bool = False) -> Path:
    """A PEFT adapter on every linear layer of the standard model, or of the tiny one."""
    shapes: dict[str, tuple[int, ...]] = {}
    for layer in range(layers):
        for name, (rows, columns) in LINEAR.items():
            module = f"base_model.model.model.layers.{layer}.{name}"
            shapes |= {f"{module}.lora_A.weight": (rank, columns), f"{module}.lora_B.weight": (rows, rank)}
    folder.mkdir(parents=True)
    write_file(folder / "adapter_model.safetensors", _tiny(shapes) if tiny else shapes)
    targets = [name.rpartition(".")[2] for name in LINEAR]
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": 2 * rank,
        "target_modules": targets,
    }
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def write_model(folder: Path, shapes: Shapes, config: Mapping[str, object], shard_bytes: int = 1 << 60) -> Path:
    shards: list[dict[str, tuple[int, ...]]] = [{}]
    filled = 0
    for name, shape in shapes.items():
        if shards[-1] and filled + 2 * math.prod(shape) > shard_bytes:
            shards.append({})
            filled = 0
        shards[-1][name] = shape
        filled += 2 * math.prod(shape)
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    if len(shards) == 1:
        write_file(folder / "model.safetensors", shapes)
        return folder
    weight_map = {}
    for number, shard in enumerate(shards, start=1):
        file_name = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        write_file(folder / file_name, shard)
        weight_map |= dict.fromkeys(shard, file_name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return folder


def header(shapes: Shapes) -> bytes:
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    position = 0
    for name, shape in shapes.items():
        entries[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [position, position + 2 * math.prod(shape)]}
        position += 2 * math.prod(shape)
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def write_file(path: Path, shapes: Shapes) -> None:
    with path.open("wb") as file:
        file.write(header(shapes))
        file.writelines(_values(path.name, sum(map(math.prod, shapes.values()))))


def _values(seed: str, count: int) -> Iterator[memoryview]:
    """Random stretches of one pool of normal values, which is far quicker than drawing each one."""
    generator = np.random.default_rng(zlib.crc32(seed.encode()))
    pool = (generator.standard_normal(min(_POOL, 2 * count), np.float32) * 0.02).astype(ml_dtypes.bfloat16)
    for done in range(0, count, _PIECE):
        length = min(_PIECE, count - done)
        start = generator.integers(len(pool) - length)
        yield pool[start : start + length].view(np.uint8).data
