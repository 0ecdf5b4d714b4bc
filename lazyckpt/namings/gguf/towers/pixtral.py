"""Mistral 3's tower, which is Pixtral's with a layer that merges patches."""

from lazyckpt.namings.arrangements import RotaryPairs
from lazyckpt.namings.gguf.towers.record import (
    CLIP_COLOURS,
    GELUS,
    MOST_LAYERS,
    Tower,
    TowerConfig,
    TowerPlan,
    activation_keys,
    head_count,
    module,
    require,
    require_rope,
    require_values,
    under_layers,
)
from lazyckpt.namings.naming import WeightRule

_EPSILON = 1e-5
_PROJECTOR = "multi_modal_projector"


def _layer(head_size: int) -> list[WeightRule]:
    return [
        WeightRule("attention_norm.weight", "ln1.weight", "width"),
        WeightRule("ffn_norm.weight", "ln2.weight", "width"),
        WeightRule("attention.q_proj.weight", "attn_q.weight", "width width", lambda _: RotaryPairs(head_size)),
        WeightRule("attention.k_proj.weight", "attn_k.weight", "width width", lambda _: RotaryPairs(head_size)),
        WeightRule("attention.v_proj.weight", "attn_v.weight", "width width"),
        WeightRule("attention.o_proj.weight", "attn_out.weight", "width width"),
        WeightRule("feed_forward.gate_proj.weight", "ffn_gate.weight", "mlp width"),
        WeightRule("feed_forward.up_proj.weight", "ffn_up.weight", "mlp width"),
        WeightRule("feed_forward.down_proj.weight", "ffn_down.weight", "width mlp"),
    ]


def _mistral3(config: TowerConfig) -> TowerPlan:
    vision, whole, language, _ = config
    require_values(vision, num_channels=3)
    require_rope(vision, 10000.0)
    require_values(language, rms_norm_eps=_EPSILON)  # The projector's norm has it, and llama.cpp has one for all norms.
    width, merge = vision.count("hidden_size"), whole.count("spatial_merge_size")
    sizes = {
        "width": width,
        "merged": width * merge**2,
        "mlp": vision.count("intermediate_size"),
        "layers": vision.count("num_hidden_layers", most=MOST_LAYERS),
        "heads": head_count(vision, "num_attention_heads", width, multiple=4),
        "patch": vision.count("patch_size"),
        "image": vision.count("image_size") if "image_size" in vision else 1024,
    }
    is_last = whole["vision_feature_layer"] in (-1, [-1], sizes["layers"], [sizes["layers"]])
    require(whole, "vision_feature_layer", "= -1", holds=is_last)
    require(whole, "projector_hidden_act", "= 'gelu'", holds=whole["projector_hidden_act"] in GELUS)
    bias = whole.checked("multimodal_projector_bias", bool)
    rules = [
        WeightRule("vision_tower.patch_conv.weight", "v.patch_embd.weight", "width 3 patch patch"),
        WeightRule("vision_tower.ln_pre.weight", "v.pre_ln.weight", "width"),
        *under_layers("vision_tower.transformer.layers", _layer(width // sizes["heads"])),
        WeightRule(f"{_PROJECTOR}.norm.weight", "mm.input_norm.weight", "width"),
        WeightRule(f"{_PROJECTOR}.patch_merger.merging_layer.weight", "mm.patch_merger.weight", "width merged"),
        *module(f"{_PROJECTOR}.linear_1", "mm.1", "text width", bias=bias),
        *module(f"{_PROJECTOR}.linear_2", "mm.2", "text text", bias=bias),
    ]
    keys = {**activation_keys(vision, "hidden_act"), "vision.spatial_merge_size": merge}
    return TowerPlan(rules, sizes, _EPSILON, keys)


TOWERS = {
    "mistral3": Tower(
        "pixtral",
        "pixtral",
        ("vision_tower.", f"{_PROJECTOR}."),
        _mistral3,
        CLIP_COLOURS,
        token_rows=(("v.token_embd.img_break", "[IMG_BREAK]"),),
    )
}
