"""Small checkpoints whose bytes depend on no library's version.

Values come from SHAKE-256 of a tensor's name, and the files are written by hand.
"""

import hashlib
import io
import json
import math
import struct
import tarfile
from pathlib import Path

import numpy as np

MEGATRON_SAMPLES = Path(__file__).parents[1] / "containers" / "samples"
HIDDEN = 128
MLP = 256
VOCABULARY = 96
RANK = 4
LAYERS = 2
EXPERTS = 2


def seeded_bytes(name, shape, dtype):
    """Bell-shaped values within 1/8 of zero, as the bytes of `dtype`."""
    noise = hashlib.shake_256(name.encode()).digest(4 * math.prod(shape))
    pairs = np.frombuffer(noise, "<i2").reshape(-1, 2)
    values = (pairs.sum(axis=1) / 2**19).astype("<f4")
    if dtype == "BF16":
        upper_halves = values.view("<u2")[1::2]
        return upper_halves.tobytes()
    return values.astype({"F16": "<f2", "F32": "<f4"}[dtype]).tobytes()


def write_safetensors(path, shapes, dtype, seed=""):
    header = {"__metadata__": {"format": "pt"}}
    data = b""
    for name, shape in shapes.items():
        start = len(data)
        data += seeded_bytes(seed + name, shape, dtype)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, len(data)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def write_decoder(folder, mlp_shapes, dtype="BF16", seed="", **settings):
    """A model that is laid out like Llama, with these tensors in each layer's `mlp`."""
    vocabulary = settings.get("vocab_size", VOCABULARY)
    shapes = {
        "model.embed_tokens.weight": (vocabulary, HIDDEN),
        "model.norm.weight": (HIDDEN,),
    }
    if not settings.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = (vocabulary, HIDDEN)
    for number in range(LAYERS):
        layer = f"model.layers.{number}"
        shapes[f"{layer}.input_layernorm.weight"] = (HIDDEN,)
        shapes[f"{layer}.post_attention_layernorm.weight"] = (HIDDEN,)
        shapes |= {f"{layer}.self_attn.{name}_proj.weight": (HIDDEN, HIDDEN) for name in "qkvo"}
        shapes |= {f"{layer}.mlp.{name}": shape for name, shape in mlp_shapes.items()}
    write_safetensors(folder / "model.safetensors", shapes, dtype, seed)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}[dtype],
        "hidden_size": HIDDEN,
        "intermediate_size": MLP,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "num_hidden_layers": LAYERS,
        "vocab_size": VOCABULARY,
        "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(config | settings))
    (folder / "tokenizer_config.json").write_text('{"model_max_length": 64}')


def write_tokenizer(folder):
    """A byte-level BPE with one merge, which GGUF can hold."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    tokens = ["<|end|>", *map(chr, [*printable, *range(256, 256 + 68)]), "th"]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": 0, "content": tokens[0], "special": True, **flags}],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {token: id for id, token in enumerate(tokens)}, "merges": [["t", "h"]]},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    settings = {"eos_token": tokens[0], "chat_template": "{{ messages[0].content }}<|end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_gpt2(folder):
    """Its Conv1D weights are stored as `[in, out]`."""
    shapes = {
        "wte.weight": (VOCABULARY, HIDDEN),
        "h.0.ln_1.weight": (HIDDEN,),
        "h.0.attn.c_attn.weight": (HIDDEN, 3 * HIDDEN),
        "h.0.attn.c_attn.bias": (3 * HIDDEN,),
        "h.0.mlp.c_fc.weight": (HIDDEN, MLP),
        "h.0.mlp.c_proj.weight": (MLP, HIDDEN),
    }
    write_safetensors(folder / "model.safetensors", shapes, "F32")
    config = {"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2", "n_layer": 1}
    (folder / "config.json").write_text(json.dumps(config))


def write_adapter(folder, use_dora):
    modules = {"self_attn.q_proj": (HIDDEN, HIDDEN), "mlp.down_proj": (HIDDEN, MLP)}
    shapes = {}
    for number in range(LAYERS):
        for module, (rows, columns) in modules.items():
            prefix = f"base_model.model.model.layers.{number}.{module}"
            shapes[f"{prefix}.lora_A.weight"] = (RANK, columns)
            shapes[f"{prefix}.lora_B.weight"] = (rows, RANK)
            if use_dora:
                shapes[f"{prefix}.lora_magnitude_vector"] = (rows,)
    write_safetensors(folder / "adapter_model.safetensors", shapes, "F32")
    config = {
        "peft_type": "LORA",
        "r": RANK,
        "lora_alpha": 24,
        "target_modules": ["q_proj", "down_proj"],
        "use_dora": use_dora,
    }
    (folder / "adapter_config.json").write_text(json.dumps(config))


def write_nemo(path, sample):
    """Packs a checkpoint that Megatron wrote."""
    weights = MEGATRON_SAMPLES / sample
    members = {"model_config.yaml": b"num_layers: 2\nhidden_size: 32\n"}
    for file in weights.rglob("*"):
        if file.is_file():
            members[f"model_weights/{file.relative_to(weights).as_posix()}"] = file.read_bytes()
    with tarfile.open(path, "w:", format=tarfile.GNU_FORMAT) as archive:
        for name, data in sorted(members.items()):
            header = tarfile.TarInfo(name)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))


def write_inputs(folder):
    """Writes every source that a job names."""
    dense = {
        "gate_proj.weight": (MLP, HIDDEN),
        "up_proj.weight": (MLP, HIDDEN),
        "down_proj.weight": (HIDDEN, MLP),
    }
    write_decoder(folder / "llama", dense)
    write_decoder(folder / "llama-fp16", dense, "F16")
    write_decoder(folder / "llama-tied", dense, "F32", tie_word_embeddings=True)

    write_decoder(folder / "tuned", dense, seed="tuned")
    write_decoder(folder / "tuned-again", dense, seed="again")
    write_decoder(folder / "chat", dense, vocab_size=288, eos_token_id=0, bos_token_id=0)
    write_tokenizer(folder / "chat")

    router = {"gate.weight": (EXPERTS, HIDDEN)}
    single_experts = {f"experts.{number}.{name}": shape for number in range(EXPERTS) for name, shape in dense.items()}
    fused_experts = {
        "experts.gate_up_proj": (EXPERTS, 2 * MLP, HIDDEN),
        "experts.down_proj": (EXPERTS, HIDDEN, MLP),
    }
    qwen = {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "num_experts": EXPERTS,
        "moe_intermediate_size": MLP,
    }
    write_decoder(folder / "experts", router | single_experts, **qwen)
    write_decoder(folder / "fused-experts", router | fused_experts, **qwen)

    gpt_oss_experts = {
        "router.weight": (EXPERTS, HIDDEN),
        "experts.gate_up_proj": (EXPERTS, HIDDEN, 2 * MLP),
        "experts.gate_up_proj_bias": (EXPERTS, 2 * MLP),
        "experts.down_proj": (EXPERTS, MLP, HIDDEN),
        "experts.down_proj_bias": (EXPERTS, HIDDEN),
    }
    gpt_oss = {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "num_local_experts": EXPERTS,
    }
    write_decoder(folder / "gpt-oss", gpt_oss_experts, **gpt_oss)

    write_gpt2(folder / "gpt2")
    write_adapter(folder / "lora", use_dora=False)
    write_adapter(folder / "dora", use_dora=True)
    write_nemo(folder / "zarr.nemo", "megatron-zarr")
    write_nemo(folder / "torch-dist.nemo", "megatron-torch-dist")
