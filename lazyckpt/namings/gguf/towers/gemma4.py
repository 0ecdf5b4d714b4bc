"""Gemma 4's vision tower."""

from lazyckpt.namings.arrangements import Reshaped
from lazyckpt.namings.gguf.towers.arrangements import PatchConvolution
from lazyckpt.namings.gguf.towers.record import (
    MOST_LAYERS,
    Tower,
    TowerConfig,
    TowerPlan,
    activation_keys,
    head_count,
    require,
    require_rope,
    under_layers,
)
from lazyckpt.namings.naming import WeightRule

_WARM_UP_SIZE = 224  # The tower takes any size, but llama.cpp asks for one.
_NORMS = [
    WeightRule("input_layernorm.weight", "ln1.weight", "width"),
    WeightRule("post_attention_layernorm.weight", "attn_post_norm.weight", "width"),
    WeightRule("pre_feedforward_layernorm.weight", "ln2.weight", "width"),
    WeightRule("post_feedforward_layernorm.weight", "ffn_post_norm.weight", "width"),
    WeightRule("self_attn.q_norm.weight", "attn_q_norm.weight", "head"),
    WeightRule("self_attn.k_norm.weight", "attn_k_norm.weight", "head"),
]
_LINEARS = [
    *((f"self_attn.{part}_proj", f"attn_{part}", "width width") for part in "qkv"),
    ("self_attn.o_proj", "attn_out", "width width"),
    ("mlp.gate_proj", "ffn_gate", "mlp width"),
    ("mlp.up_proj", "ffn_up", "mlp width"),
    ("mlp.down_proj", "ffn_down", "width mlp"),
]
_MATRICES = [WeightRule(f"{name}.linear.weight", f"{stored}.weight", shape) for name, stored, shape in _LINEARS]
_CLIPPING_BOUNDS = [
    WeightRule(f"{name}.{bound}", f"{stored}.{bound}", "", lambda _: Reshaped((), (1,)))
    for name, stored, _ in _LINEARS
    for bound in ("input_min", "input_max", "output_min", "output_max")
]
_STANDARDIZING = [WeightRule(f"vision_tower.{name}", f"v.{name}", "width") for name in ("std_bias", "std_scale")]


def _gemma4(config: TowerConfig) -> TowerPlan:
    vision = config.vision
    width, patch = vision.count("hidden_size"), vision.count("patch_size")
    heads = head_count(vision, "num_attention_heads", width, multiple=4)
    for name, value, origin in (("num_key_value_heads", heads, ""), ("head_dim", width // heads, "hidden_size / ")):
        require(vision, name, f"= {origin}num_attention_heads", holds=vision.get(name) == value)
    require_rope(vision, 100.0)
    sizes = {
        "width": width,
        "head": width // heads,
        "mlp": vision.count("intermediate_size"),
        "layers": vision.count("num_hidden_layers", most=MOST_LAYERS),
        "heads": heads,
        "patch": patch,
        "pixels": 3 * patch**2,
        "positions": vision.count("position_embedding_size"),
        "image": _WARM_UP_SIZE,
    }
    bounds = _CLIPPING_BOUNDS if vision.checked("use_clipped_linears", bool) else []
    embedder = "vision_tower.patch_embedder"
    rules = [
        WeightRule(
            f"{embedder}.input_proj.weight", "v.patch_embd.weight", "width pixels", lambda _: PatchConvolution(patch)
        ),
        WeightRule(f"{embedder}.position_embedding_table", "v.position_embd.weight", "2 positions width"),
        *under_layers("vision_tower.encoder.layers", [*_NORMS, *_MATRICES, *bounds]),
        *(_STANDARDIZING if vision.checked("standardize", bool) else []),
        WeightRule("embed_vision.embedding_projection.weight", "mm.input_projection.weight", "text width"),
    ]
    keys = {
        **activation_keys(vision, "hidden_activation"),
        "vision.projector.scale_factor": vision.count("pooling_kernel_size"),
    }
    return TowerPlan(rules, sizes, vision.number("rms_norm_eps"), keys)


_RAW_COLOURS = {"image_mean": 0.0, "image_std": 1.0, "do_normalize": False}

TOWERS = {"gemma4": Tower("gemma4v", "gemma4_vision", ("vision_tower.", "embed_vision."), _gemma4, _RAW_COLOURS)}
