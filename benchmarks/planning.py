"""Plans a job to NVFP4 on 140,000 tensors: Kimi-K2's, and as many dense weights.

Planning reads only headers, so Kimi-K2's files are sparse. Its matrices are an eighth as wide and as high, or the dry
run would find no room for the output.
"""

import json
import math
import re
import tempfile
from pathlib import Path

from benchmarks.limits import write_experts
from benchmarks.measure import LAZYCKPT, measure, verdict

_TARGET_SECONDS = 5
_TARGET_MIB = 256

_LAYERS = 61
_EXPERTS = 384
_HIDDEN = 896
_EXPERT_WIDTH = 256
_VOCABULARY = 20480
_BLOCK = 128
_ATTENTION = {
    "q_a_proj": (192, _HIDDEN),
    "q_b_proj": (1536, 192),
    "kv_a_proj_with_mqa": (72, _HIDDEN),
    "kv_b_proj": (2048, 64),
    "o_proj": (_HIDDEN, 1024),
}
_ITEM_BYTES = {"F8_E4M3": 1, "BF16": 2, "F32": 4}
_CONFIG = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "kimi_k2",
    "torch_dtype": "bfloat16",
    "num_hidden_layers": _LAYERS,
    "n_routed_experts": _EXPERTS,
    "hidden_size": _HIDDEN,
    "vocab_size": _VOCABULARY,
    "tie_word_embeddings": False,
    "quantization_config": {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [_BLOCK, _BLOCK],
    },
}

Tensors = dict[str, tuple[str, tuple[int, ...]]]


def layer_tensors(number: int) -> Tensors:
    layer = f"model.layers.{number}"
    tensors: Tensors = {
        f"{layer}.{norm}_layernorm.weight": ("BF16", (_HIDDEN,)) for norm in ("input", "post_attention")
    }
    matrices = {f"self_attn.{name}": shape for name, shape in _ATTENTION.items()}
    networks = ["mlp"]
    if number:
        networks = ["mlp.shared_experts", *(f"mlp.experts.{expert}" for expert in range(_EXPERTS))]
        tensors[f"{layer}.mlp.gate.weight"] = ("BF16", (_EXPERTS, _HIDDEN))
    for network in networks:
        matrices[f"{network}.gate_proj"] = (_EXPERT_WIDTH, _HIDDEN)
        matrices[f"{network}.up_proj"] = (_EXPERT_WIDTH, _HIDDEN)
        matrices[f"{network}.down_proj"] = (_HIDDEN, _EXPERT_WIDTH)
    for module, shape in matrices.items():
        tensors[f"{layer}.{module}.weight"] = ("F8_E4M3", shape)
        tensors[f"{layer}.{module}.weight_scale_inv"] = ("F32", tuple(math.ceil(extent / _BLOCK) for extent in shape))
    return tensors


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


def write_kimi(folder: Path) -> Path:
    """One shard for each layer, in FP8 blocks, as it is published."""
    folder.mkdir()
    shards = [layer_tensors(number) for number in range(_LAYERS)]
    shards[0]["model.embed_tokens.weight"] = ("BF16", (_VOCABULARY, _HIDDEN))
    shards[-1]["lm_head.weight"] = ("BF16", (_VOCABULARY, _HIDDEN))
    shards[-1]["model.norm.weight"] = ("BF16", (_HIDDEN,))
    weight_map = {}
    for number, tensors in enumerate(shards, start=1):
        name = f"model-{number:05d}-of-{_LAYERS:05d}.safetensors"
        write_sparse(folder / name, tensors)
        weight_map |= dict.fromkeys(tensors, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(_CONFIG))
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
        kimi = write_kimi(Path(scratch, "kimi"))
        print(row("Kimi-K2", kimi, "--dequantize --quantize nvfp4 --max-shard-size 78MB"), flush=True)
        dense = write_experts(Path(scratch, "dense"), 140_000, _EXPERTS)
        print(row("140,000 dense weights", dense, "--quantize nvfp4 --max-shard-size 1MB"))


if __name__ == "__main__":
    main()
