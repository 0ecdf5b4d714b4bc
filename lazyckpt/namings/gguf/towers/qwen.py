"""The towers of Qwen2-VL, Qwen2.5-VL and Qwen3-VL. Qwen3.5 and later have Qwen3-VL's, without DeepStack."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

from lazyckpt.namings.checked import Settings
from lazyckpt.namings.gguf.towers.arrangements import Frames, Thirds
from lazyckpt.namings.gguf.towers.record import (
    CLIP_COLOURS,
    MOST_LAYERS,
    Tower,
    TowerConfig,
    TowerPlan,
    activation_keys,
    head_count,
    module,
    require,
    require_rope,
    require_unequal_widths,
    require_values,
    under_layers,
)
from lazyckpt.namings.naming import WeightRule

_EPSILON = 1e-6
_MERGE = 2
_WINDOW = 112
_WARM_UP_SIZE = 560  # These towers take any size, but llama.cpp asks for one.
_BLOCKS = "visual.blocks"
_DEEPSTACK = "deepstack_visual_indexes"
_FULL_ATTENTION = "fullatt_block_indexes"

_PATCHES = WeightRule(
    "visual.patch_embed.proj.weight",
    "v.patch_embd.weight v.patch_embd.weight.1",
    "width 3 2 patch patch",
    lambda _: Frames(),
)
_OUTPUT = module("attn.proj", "attn_out", "width width")
_SPLIT_QKV = [
    WeightRule(f"attn.qkv.{leaf}", f"attn_q.{leaf} attn_k.{leaf} attn_v.{leaf}", shape, lambda _: Thirds())
    for leaf, shape in (("weight", "qkv width"), ("bias", "qkv"))
]


def _norms(*, bias: bool) -> list[WeightRule]:
    return [*module("norm1", "ln1", "width", bias=bias), *module("norm2", "ln2", "width", bias=bias)]


def _sizes(config: TowerConfig, width_name: str, output_name: str) -> dict[str, int]:
    vision = config.vision
    require_values(vision, in_channels=3, spatial_merge_size=_MERGE, temporal_patch_size=2)
    require_values(vision, **{output_name: config.language["hidden_size"]})
    require_rope(vision, 10000.0)
    width = vision.count(width_name)
    return {
        "width": width,
        "qkv": 3 * width,
        "merged": width * _MERGE**2,
        "layers": vision.count("depth", most=MOST_LAYERS),
        "heads": head_count(vision, "num_heads", width, multiple=4),
        "patch": vision.count("patch_size"),
        "image": _WARM_UP_SIZE,
    }


def _keys(config: TowerConfig) -> dict[str, Any]:
    """The activation, and the least and most pixels of an image, which processors spell in three ways."""
    keys: dict[str, Any] = {**activation_keys(config.vision, "hidden_act"), "vision.spatial_merge_size": _MERGE}
    processor, size = config.processor, config.processor.get("size")
    size = size if isinstance(size, dict) else {}
    for name, edge in (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge")):
        if pixels := processor.get(name) or size.get(edge) or size.get(name):
            keys[f"vision.image_{name}"] = Settings.of({name: pixels}, processor.label).count(name)
    return keys


def _layer_numbers(vision: Settings, name: str) -> list[int]:
    numbers = vision.get(name)
    if not isinstance(numbers, list) or not all(type(number) is int for number in numbers):
        raise vision.unexpected(name, "a list of layer numbers")
    return numbers


def _qwen2_rules(mlp: list[WeightRule], *, norm_bias: bool) -> list[WeightRule]:
    return [
        _PATCHES,
        *under_layers(_BLOCKS, [*_norms(bias=norm_bias), *_SPLIT_QKV, *_OUTPUT, *mlp]),
        *module("visual.merger.ln_q", "v.post_ln", "width", bias=norm_bias),
        *module("visual.merger.mlp.0", "mm.0", "merged merged"),
        *module("visual.merger.mlp.2", "mm.2", "text merged"),
    ]


def _qwen2(config: TowerConfig) -> TowerPlan:
    sizes = _sizes(config, "embed_dim", "hidden_size")
    sizes["mlp"] = int(sizes["width"] * config.vision.number("mlp_ratio"))
    require_unequal_widths(config.vision, "mlp_ratio", sizes)
    mlp = [*module("mlp.fc1", "ffn_up", "mlp width"), *module("mlp.fc2", "ffn_down", "width mlp")]
    return TowerPlan(_qwen2_rules(mlp, norm_bias=True), sizes, _EPSILON, _keys(config))


def _qwen2_5(config: TowerConfig) -> TowerPlan:
    vision = config.vision
    sizes = _sizes(config, "hidden_size", "out_hidden_size")
    sizes["mlp"] = vision.count("intermediate_size")
    require_unequal_widths(vision, "intermediate_size", sizes)
    token = sizes["patch"] * _MERGE
    require(vision, "patch_size", f"of at most {_WINDOW // _MERGE}", holds=token <= _WINDOW)
    require(vision, "window_size", f"= {_WINDOW}", holds=vision.count("window_size") // token == _WINDOW // token)
    depth = sizes["layers"]
    full = set(_layer_numbers(vision, _FULL_ATTENTION)).intersection(range(depth))
    period = min(full, default=depth) + 1
    is_regular = full == set(range(period - 1, depth, period))
    require(vision, _FULL_ATTENTION, "at equal intervals over its whole depth", holds=is_regular)
    mlp = [
        *module("mlp.gate_proj", "ffn_gate", "mlp width"),
        *module("mlp.up_proj", "ffn_up", "mlp width"),
        *module("mlp.down_proj", "ffn_down", "width mlp"),
    ]
    keys = _keys(config) | {"vision.n_wa_pattern": period}
    return TowerPlan(_qwen2_rules(mlp, norm_bias=False), sizes, _EPSILON, keys)


def _qwen3(config: TowerConfig, *, has_deepstack: bool) -> TowerPlan:
    vision = config.vision
    sizes = _sizes(config, "hidden_size", "out_hidden_size")
    positions = vision.count("num_position_embeddings")
    side = math.isqrt(positions)
    require(vision, "num_position_embeddings", "a square", holds=side**2 == positions)
    sizes |= {"mlp": vision.count("intermediate_size"), "positions": positions, "image": side * sizes["patch"]}
    layer = [
        *_norms(bias=True),
        *module("attn.qkv", "attn_qkv", "qkv width"),
        *_OUTPUT,
        *module("mlp.linear_fc1", "ffn_up", "mlp width"),
        *module("mlp.linear_fc2", "ffn_down", "width mlp"),
    ]
    rules = [
        _PATCHES,
        WeightRule("visual.patch_embed.proj.bias", "v.patch_embd.bias", "width"),
        *module("visual.pos_embed", "v.position_embd", "positions width", bias=False),
        *under_layers(_BLOCKS, layer),
        *module("visual.merger.norm", "v.post_ln", "width"),
        *module("visual.merger.linear_fc1", "mm.0", "merged merged"),
        *module("visual.merger.linear_fc2", "mm.2", "text merged"),
    ]
    tapped = _layer_numbers(vision, _DEEPSTACK) if has_deepstack else []
    layers = range(sizes["layers"])
    are_layers = len(set(tapped).intersection(layers)) == len(tapped)
    require(vision, _DEEPSTACK, "that name different layers within its depth", holds=are_layers)
    merger = [
        *module("norm", "norm", "merged"),
        *module("linear_fc1", "fc1", "merged merged"),
        *module("linear_fc2", "fc2", "text merged"),
    ]
    for index, number in enumerate(tapped):
        rules += (rule.under(f"visual.deepstack_merger_list.{index}.", f"v.deepstack.{number}.") for rule in merger)
    keys = _keys(config) | {"vision.is_deepstack_layers": [number in tapped for number in layers]}
    return TowerPlan(rules, sizes, _EPSILON, keys)


_QWEN2 = Tower("qwen2vl_merger", "qwen2_vl_vision", ("visual.",), _qwen2, CLIP_COLOURS)
_QWEN3 = replace(
    _QWEN2, projector="qwen3vl_merger", vision_type="qwen3_vl_vision", plan=partial(_qwen3, has_deepstack=True)
)
_QWEN3_5 = replace(_QWEN3, plan=partial(_qwen3, has_deepstack=False))

TOWERS = {
    "qwen2_vl": _QWEN2,
    "qwen2_5_vl": replace(_QWEN2, projector="qwen2.5vl_merger", vision_type="qwen2_5_vl_vision", plan=_qwen2_5),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), _QWEN3),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen4_exp"), _QWEN3_5),
}
