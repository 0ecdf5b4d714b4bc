"""Plans a job to NVFP4 on 140,000 tensors: Kimi-K2's, and as many dense weights.

Planning reads only headers, so Kimi-K2's files are sparse. Its matrices are an eighth as wide and as high, or the dry
run would find no room for the output.
"""

import json
import math
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchmarks.limits import write_experts
from benchmarks.measure import LAZYCKPT, measure, verdict

_TARGET_SECONDS = 5
_TARGET_MIB = 256

_LAYERS = 61
_BLOCK = 128
_ITEM_BYTES = {"F8_E4M3": 1, "BF16": 2, "F32": 4}
_DEEPSEEK_V3: dict[str, Any] = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "torch_dtype": "bfloat16",
    "num_hidden_layers": _LAYERS,
    "first_k_dense_replace": 3,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "vocab_size": 129280,
    "tie_word_embeddings": False,
    "quantization_config": {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [_BLOCK, _BLOCK],
    },
}
_SMALL_KIMI = _DEEPSEEK_V3 | {
    "model_type": "kimi_k2",
    "first_k_dense_replace": 1,
    "n_routed_experts": 384,
    "hidden_size": 896,
    "intermediate_size": 256,
    "moe_intermediate_size": 256,
    "num_attention_heads": 8,
    "q_lora_rank": 192,
    "kv_lora_rank": 64,
    "qk_rope_head_dim": 8,
    "vocab_size": 20480,
}

Tensors = dict[str, tuple[str, tuple[int, ...]]]


def layer_tensors(config: Mapping[str, Any], number: int) -> Tensors:
    """One layer of a model of DeepSeek-V3's kind, whose keys and values have 128 channels a head beside RoPE's."""
    hidden, heads, experts = config["hidden_size"], config["num_attention_heads"], config["n_routed_experts"]
    queries, keys, rotary = config["q_lora_rank"], config["kv_lora_rank"], config["qk_rope_head_dim"]
    norms = {"input": hidden, "post_attention": hidden, "self_attn.q_a": queries, "self_attn.kv_a": keys}
    tensors: Tensors = {f"{name}_layernorm.weight": ("BF16", (width,)) for name, width in norms.items()}
    matrices = {
        "self_attn.q_a_proj": (queries, hidden),
        "self_attn.q_b_proj": (heads * (128 + rotary), queries),
        "self_attn.kv_a_proj_with_mqa": (keys + rotary, hidden),
        "self_attn.kv_b_proj": (heads * 256, keys),
        "self_attn.o_proj": (hidden, heads * 128),
    }
    networks, width = ["mlp"], config["intermediate_size"]
    if number >= config["first_k_dense_replace"]:
        networks = ["mlp.shared_experts", *(f"mlp.experts.{expert}" for expert in range(experts))]
        width = config["moe_intermediate_size"]
        tensors["mlp.gate.weight"] = ("BF16", (experts, hidden))
        tensors["mlp.gate.e_score_correction_bias"] = ("F32", (experts,))
    for network in networks:
        matrices[f"{network}.gate_proj"] = (width, hidden)
        matrices[f"{network}.up_proj"] = (width, hidden)
        matrices[f"{network}.down_proj"] = (hidden, width)
    for module, shape in matrices.items():
        tensors[f"{module}.weight"] = ("F8_E4M3", shape)
        tensors[f"{module}.weight_scale_inv"] = ("F32", tuple(math.ceil(extent / _BLOCK) for extent in shape))
    return {f"model.layers.{number}.{name}": kind for name, kind in tensors.items()}


def write_sparse(path: Path, tensors: Tensors) -> None:
    entries = {}
    position = 0
    for name, (dtype, shape) in tensors.items():
        stop = position + _ITEM_BYTES[dtype] * math.prod(shape)
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [position, stop]}
        position = stop
    header = json.dumps(entries, separators=(",", ":")).encode()
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + position)


def write_deepseek(folder: Path, config: Mapping[str, Any] = _DEEPSEEK_V3) -> Path:
    """One shard for each layer, in FP8 blocks, as it is published."""
    folder.mkdir()
    vocabulary, hidden = config["vocab_size"], config["hidden_size"]
    shards = [layer_tensors(config, number) for number in range(_LAYERS)]
    shards[0]["model.embed_tokens.weight"] = ("BF16", (vocabulary, hidden))
    shards[-1]["lm_head.weight"] = ("BF16", (vocabulary, hidden))
    shards[-1]["model.norm.weight"] = ("BF16", (hidden,))
    weight_map = {}
    for number, tensors in enumerate(shards, start=1):
        name = f"model-{number:05d}-of-{_LAYERS:05d}.safetensors"
        write_sparse(folder / name, tensors)
        weight_map |= dict.fromkeys(tensors, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def row(label: str, source: Path, flags: str) -> str:
    command = [*LAZYCKPT, "convert", source, source.with_name("out"), *flags.split(), "--dry-run"]
    best = min((measure(command) for _ in range(3)), key=lambda run: run.seconds)
    least = int(re.search(r"least cap that works is (\d+)MiB", best.stdout)[1])
    time = f"{best.seconds:.1f} | {_TARGET_SECONDS}: {verdict(is_met=best.seconds <= _TARGET_SECONDS)}"
    return f"| {label} | {time} | {least} | {_TARGET_MIB}: {verdict(is_met=least <= _TARGET_MIB)} |"


def main() -> None:
    print("| Checkpoint | Seconds | Target | Least cap, MiB | Target |")
    print("|---|--:|---|--:|---|")
    with tempfile.TemporaryDirectory() as scratch:
        # The shards shrink with the matrices, so that each holds as many tensors as at full size.
        kimi = write_deepseek(Path(scratch, "kimi"), _SMALL_KIMI)
        print(row("Kimi-K2", kimi, "--dequantize --quantize nvfp4 --target vllm --max-shard-size 78MB"), flush=True)
        dense = write_experts(Path(scratch, "dense"), 140_000, _SMALL_KIMI["n_routed_experts"])
        print(row("140,000 dense weights", dense, "--quantize nvfp4 --target vllm --max-shard-size 1MB"))


if __name__ == "__main__":
    main()
