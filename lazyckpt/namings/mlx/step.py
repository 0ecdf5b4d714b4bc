"""The record of Step-3.5, whose config mlx-lm reads as its publisher spells it, with an item for each layer."""

from typing import Any

from lazyckpt.architectures.settings_rope import PARAMETERS, PARTIAL, SCALING, THETA
from lazyckpt.namings.mlx.arrangements import ShiftedNorm, rule
from lazyckpt.namings.mlx.record import MlxModel
from lazyckpt.namings.mlx.rope import SCALED, TYPE, UNSCALED, checked_rope, scaling_of
from lazyckpt.namings.mlx.translation import LAYER_TYPES, Translation
from lazyckpt.namings.mlx.translators import FULL, MLP_TYPES, SLIDING, listed_windows

_PARTIALS = "partial_rotary_factors"
_SLIDING_HEADS = "num_sliding_attention_heads"
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_NORMS = ("input_layernorm", "post_attention_layernorm", "model.norm", "q_norm", "k_norm")


def _without_multi_token_items(model: Translation) -> None:
    """Cuts off the items that the config's lists have for multi-token layers."""
    model[THETA] = model.section.get(THETA, 10_000.0)
    for key in (LAYER_TYPES, MLP_TYPES, THETA, _PARTIALS, "swiglu_limits", "swiglu_limits_shared"):
        if isinstance(model[key], list):
            model[key] = model[key][: len(model.layers)]
            model.state(**{key: model.by_layer(key)})


def _layers_with_experts(model: Translation) -> None:
    numbers, flags = model["moe_layers_enum"], model["moe_layer_freq"]
    if model[MLP_TYPES] is not None:
        sparse = [number for number, kind in enumerate(model.by_layer(MLP_TYPES)) if kind == "sparse"]
    elif numbers is not None:
        listed = {str(item).strip() for item in (numbers if isinstance(numbers, list) else str(numbers).split(","))}
        sparse = [number for number in model.layers if str(number) in listed]
    elif isinstance(flags, list):
        sparse = [number for number, flag in zip(model.layers, flags, strict=False) if flag]
    else:
        sparse = list(model.layers[3:])
    model.require(MLP_TYPES, sparse, f"no experts among num_hidden_layers = {len(model.layers)}")
    model.state(moe_layers_enum=",".join(map(str, sparse)))


def _sliding_heads(model: Translation) -> None:
    older = model["attention_other_setting"] if isinstance(model["attention_other_setting"], dict) else {}
    heads = model.section.get(_SLIDING_HEADS) or older.get("num_attention_heads") or model["num_attention_heads"]
    sizes = {"num_attention_heads": heads, "num_attention_groups": model["num_key_value_heads"]}
    model.state(attention_other_setting=older | sizes)
    model.accept(_SLIDING_HEADS, "per_layer_config")
    if "per_layer_config" in model.section:  # It then decides, and must say the same.
        stated = model.section["per_layer_config"] or {}
        by_layer = {str(key).lstrip("0"): own for key, own in stated.items()} if isinstance(stated, dict) else {}
        usual = {"num_attention_heads": model["num_attention_heads"]}
        wanted = [{"num_attention_heads": heads} if kind == SLIDING else usual for kind in model[LAYER_TYPES]]
        if [by_layer.get(str(number).lstrip("0")) or usual for number in model.layers] != wanted:
            cause = f"other than {LAYER_TYPES}, num_attention_heads and {_SLIDING_HEADS} say"
            model.require("per_layer_config", condition=False, value=cause)


def _attention_scale(model: Translation) -> None:
    scalar = model["query_pre_attn_scalar"]
    model.require("query_pre_attn_scalar", scalar == model["head_dim"], f"{scalar}, not head_dim")


def _rope_of(model: Translation, kind: str) -> dict[str, Any]:
    """The RoPE of one type of layer: from `rope_parameters` if that has all types, or else from the older lists."""
    stated, kinds = model.section.get(PARAMETERS), model[LAYER_TYPES]
    if isinstance(stated, dict) and all(isinstance(stated.get(str(each)), dict) for each in kinds):
        rope = dict(stated[kind])
    else:
        first, scaling = kinds.index(kind), model.section.get(SCALING)
        rope = {THETA: model[THETA][first] if isinstance(model[THETA], list) else model[THETA]}
        rope |= {PARTIAL: model.by_layer(_PARTIALS)[first]} if model[_PARTIALS] else {}
        rope |= scaling if kind == FULL and isinstance(scaling, dict) else {}
    return checked_rope(model, {TYPE: "default"} | rope, SCALED if kind == FULL else UNSCALED, [PARTIAL])


def _rope(model: Translation) -> None:
    kinds = [SLIDING if kind == SLIDING else FULL for kind in model[LAYER_TYPES]]
    ropes = {kind: _rope_of(model, kind) for kind in (FULL, SLIDING) if kind in model[LAYER_TYPES]}
    by_layer = [ropes.get(kind, {}) for kind in kinds]
    model.state(rope_theta=[rope.get(THETA) for rope in by_layer], yarn_only_types=[FULL])
    model.state(partial_rotary_factors=[rope.get(PARTIAL) for rope in by_layer])
    model.state(rope_scaling=scaling_of(ropes[FULL]) if FULL in ropes else None)


STEP3P5 = MlxModel(
    translators=[
        _without_multi_token_items,
        listed_windows(),
        _layers_with_experts,
        _sliding_heads,
        _attention_scale,
        _rope,
    ],
    inert="hidden_act num_local_experts moe_layer_freq",
    rules=[
        *(rule(f"moe.{leaf}.weight", f"mlp.switch_mlp.{leaf}.weight") for leaf in _PROJECTIONS),
        *(rule(f"share_expert.{leaf}.weight", f"mlp.share_expert.{leaf}.weight") for leaf in _PROJECTIONS),
        rule("moe.gate.weight", "mlp.gate.gate.weight"),
        rule("moe.router_bias", "mlp.gate.router_bias"),
        *(rule(f"{norm}.weight", arrangement=ShiftedNorm()) for norm in _NORMS),
    ],
)
