"""Writes a small Llama in Meta's layout, split over ranks."""

import json

import torch

from tests.support import weights

PARAMS = {"dim": 48, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "norm_eps": 1e-6, "rope_theta": 10000.0}
HEAD = 12


def meta_tensors(seed=0):
    shapes = {"tok_embeddings": (64, 48), "output": (64, 48), "norm": (48,)}
    of_layer = {
        "attention.wq": (48, 48),
        "attention.wk": (24, 48),
        "attention.wv": (24, 48),
        "attention.wo": (48, 48),
        "feed_forward.w1": (80, 48),
        "feed_forward.w3": (80, 48),
        "feed_forward.w2": (48, 80),
        "attention_norm": (48,),
        "ffn_norm": (48,),
    }
    shapes |= {f"layers.{layer}.{name}": shape for layer in range(2) for name, shape in of_layer.items()}
    return {
        f"{name}.weight": weights(*shape, seed=seed + number, dtype=torch.float32, scale=0.2) + (len(shape) == 1)
        for number, (name, shape) in enumerate(shapes.items())
    } | {"rope.freqs": torch.ones(HEAD // 2)}


def write_ranks(folder, tensors, ranks, embedding_axis=0):
    folder.mkdir(exist_ok=True)
    (folder / "params.json").write_text(json.dumps(PARAMS))
    for rank in range(ranks):
        own = {}
        for name, tensor in tensors.items():
            axis = embedding_axis if "tok_" in name else int(name.endswith(("wo.weight", "w2.weight")))
            count = min(ranks, 2) if name.endswith(("wk.weight", "wv.weight")) else ranks
            own[name] = tensor if tensor.ndim == 1 else tensor.chunk(count, axis)[rank * count // ranks].clone()
        torch.save(own, folder / f"consolidated.{rank:02d}.pth")
    return folder
