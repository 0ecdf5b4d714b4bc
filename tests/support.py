"""Helpers shared by the tests. They read and write checkpoints with the safetensors library, never with lazyckpt."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
STORED_FORMATS = ["fp8", "fp8-block", "fp8-grok", "mxfp4", "nvfp4", "nf4", "int8", "int4"]


def weights(*shape, seed=0, dtype=torch.bfloat16, scale=0.02):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * scale).to(dtype)


def write_checkpoint(folder, tensors, config=None):
    """`tensors` is one dict, or a list with one for each shard."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    if isinstance(tensors, dict):
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return folder
    weight_map = {}
    for number, shard in enumerate(tensors, start=1):
        name = f"model-{number:05d}-of-{len(tensors):05d}.safetensors"
        save_file(shard, folder / name, {"format": "pt"})
        weight_map |= dict.fromkeys(shard, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return folder


def read_tensors(path):
    path = Path(path)
    files = [path] if path.is_file() else sorted(path.glob("*.safetensors"))
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def read_config(folder):
    return json.loads((Path(folder) / "config.json").read_text())


def read_files(folder):
    folder = Path(folder)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def computed(checkpoint):
    return {name: tensor.torch() for name, tensor in checkpoint.items()}


def assert_same_bits(found, expected, name=""):
    """Two tensors, or two dicts of them. Any NaN equals any other."""
    if isinstance(expected, dict):
        assert sorted(found) == sorted(expected)
        for key in expected:
            assert_same_bits(found[key], expected[key], key)
        return
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), name
    if not found.numel():
        return
    left, right = (tensor.contiguous().reshape(-1, 1).view(torch.uint8) for tensor in (found, expected))
    differs = (left != right).any(dim=1)
    if differs.any() and found.is_floating_point():
        differs &= ~(found.float().isnan() & expected.float().isnan()).reshape(-1)
    assert not differs.any(), (
        f"{name}: {int(differs.sum())} of {found.numel()} differ, first at {int(differs.nonzero()[0])}"
    )


def llama_tensors(hidden=128, mlp=256, layers=2, vocabulary=96, dtype=torch.bfloat16):
    """The tensors and config of a small Llama, made without importing transformers."""
    shapes = {"model.embed_tokens.weight": (vocabulary, hidden), "lm_head.weight": (vocabulary, hidden)}
    norms = ["model.norm.weight"]
    for layer in range(layers):
        prefix = f"model.layers.{layer}"
        shapes |= {f"{prefix}.self_attn.{name}_proj.weight": (hidden, hidden) for name in "qkvo"}
        shapes |= {f"{prefix}.mlp.{name}_proj.weight": (mlp, hidden) for name in ("gate", "up")}
        shapes[f"{prefix}.mlp.down_proj.weight"] = (hidden, mlp)
        norms += [f"{prefix}.input_layernorm.weight", f"{prefix}.post_attention_layernorm.weight"]
    tensors = {
        name: weights(*shape, seed=seed, dtype=dtype, scale=0.05) for seed, (name, shape) in enumerate(shapes.items())
    }
    tensors |= {name: 1 + weights(hidden, seed=seed, dtype=dtype) for seed, name in enumerate(norms)}
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": str(dtype).removeprefix("torch."),
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "num_hidden_layers": layers,
        "vocab_size": vocabulary,
        "tie_word_embeddings": False,
    }
    return tensors, config


def load_model(folder, auto_class=None, **options):
    """Loads with transformers, and requires that every tensor found its place."""
    from transformers import AutoModelForCausalLM

    model, info = (auto_class or AutoModelForCausalLM).from_pretrained(folder, output_loading_info=True, **options)
    # A GGUF has no place for BERT's pooler, which hidden states do not pass through.
    missing = [key for key in info["missing_keys"] if not (auto_class and key.startswith("pooler."))]
    assert not missing and not info["unexpected_keys"] and not info["mismatched_keys"], info
    return model.eval()


def logits(model):
    with torch.no_grad():
        return model(torch.arange(1, 13)[None] * 5).logits.float()


MTP = {
    "mtp.fc.weight": weights(128, 256),
    "mtp.layers.0.self_attn.q_proj.weight": weights(128, 128, seed=1),
    "model.layers.2.eh_proj.weight": weights(128, 256, seed=2),
    "model.layers.2.self_attn.q_proj.weight": weights(128, 128, seed=3),
    "model.layers.2.embed_tokens.weight": weights(96, 128, seed=4),
    "model.layers.2.shared_head.head.weight": weights(96, 128, seed=5),
}


def write_with_mtp(folder):
    tensors, config = llama_tensors()
    return write_checkpoint(folder, tensors | MTP, config | {"num_nextn_predict_layers": 1})
