"""The records of the language models that have latent attention, linear attention, convolutions or Mamba layers."""

import math
from dataclasses import replace
from typing import Any

from lazyckpt.architectures.configs import Config
from lazyckpt.architectures.settings_rope import PARTIAL
from lazyckpt.namings.checked import Settings
from lazyckpt.namings.mlx.arrangements import ChannelsLast, GateAndUp, ShiftedNorm, convolutions, rule
from lazyckpt.namings.mlx.decoders import GRANITE_EXPERTS
from lazyckpt.namings.mlx.record import MlxModel
from lazyckpt.namings.mlx.rope import SCALED, plain_rope
from lazyckpt.namings.mlx.translation import LAYER_TYPES, Translation
from lazyckpt.namings.mlx.translators import (
    FULL,
    LINEAR,
    assuming,
    dense_layers_first,
    latent_attention,
    normalized_routing,
    periodic,
    require_layer_types,
    rope_sections,
    with_older_keys,
)
from lazyckpt.namings.naming import WeightRule

_BLOCK_LETTERS = {LINEAR: "M", FULL: "*", "moe": "E", "mlp": "-"}
_BAILING_CLASS = "BailingMoeV3ForCausalLM"
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_INFINITY = {"__float__": "Infinity"}


def _deepseek_v3_depth(model: Translation) -> None:
    """Objects to more than 61 layers: mlx-lm drops the next one, as DeepSeek-V3's multi-token layer."""
    model.require("num_hidden_layers", len(model.layers) <= 61)


def _small_epsilon(model: Translation) -> None:
    """Objects to a large `rms_norm_eps`: mlx-lm gives it to latent attention's norms too, and transformers does not."""
    model.require("rms_norm_eps", model.number("rms_norm_eps") <= 1e-5)


def _indexed_attention(model: Translation) -> None:
    with_older_keys(model, num_experts="n_routed_experts")
    require_layer_types(model, ("indexed_attention",))
    model.require("q_lora_rank", model["q_lora_rank"])


def _an_indexer_in_each_layer(model: Translation) -> None:
    """Objects to layers that share another's indexer. The first of these settings that is stated decides."""
    kinds, pattern = model["indexer_types"], model["index_topk_pattern"]
    if kinds is not None:
        model.require("indexer_types", kinds == ["full"] * len(model.layers))
    elif pattern is not None:
        model.require("index_topk_pattern", pattern in ("F" * len(model.layers), ["full"] * len(model.layers)))
    else:
        model.require("index_topk_freq", model["index_topk_freq"] in (0, 1))
    model.accept("index_topk_pattern", "index_topk_freq", "index_skip_topk_offset")


def _mistral4_rope(model: Translation) -> None:
    model.count("qk_rope_head_dim")  # First, since transformers derives `partial_rotary_factor` from it.
    plain_rope(model, also=["llama_4_scaling_beta", *[PARTIAL] * (PARTIAL in model["rope_parameters"])])


def _kimi_linear(model: Translation) -> None:
    older = model["linear_attn_config"] if isinstance(model["linear_attn_config"], dict) else {}
    if model[LAYER_TYPES] is None and isinstance(older.get("kda_layers"), list):
        model[LAYER_TYPES] = [LINEAR if number + 1 in older["kda_layers"] else FULL for number in model.layers]
    elif model[LAYER_TYPES] is None:
        model[LAYER_TYPES] = [LINEAR if number % 4 or not number else FULL for number in model.layers]
    numbered = list(enumerate(require_layer_types(model, (FULL, LINEAR), (FULL, LINEAR)), start=1))
    sizes = {"head_dim": "linear_head_dim", "num_heads": "linear_num_heads"}
    sizes["short_conv_kernel_size"] = "linear_conv_kernel_dim"
    layers = {
        "kda_layers": [number for number, kind in numbered if kind == LINEAR],
        "full_attn_layers": [number for number, kind in numbered if kind == FULL],
    }
    model.state(linear_attn_config={key: model[setting] for key, setting in sizes.items()} | older | layers)
    model.accept(*sizes.values())


def _bailing_layers(settings: Settings) -> list[Any]:
    """The types of layer that mlx-lm gives a Ling model: linear attention, but for the last of each group."""
    count, period = settings.count("num_hidden_layers", most=10_000), settings.count("layer_group_size")
    return [LINEAR if (number + 1) % period and number < count - count % period else FULL for number in range(count)]


def _bailing(model: Translation) -> None:
    kinds = require_layer_types(model, (FULL, LINEAR), (FULL,))
    model["layer_group_size"] = kinds.index(FULL) + 1 if FULL in kinds else 1
    if kinds != _bailing_layers(model):
        cause = f"{kinds} for num_hidden_layers = {len(kinds)} and layer_group_size = {model['layer_group_size']}"
        model.require(LAYER_TYPES, condition=False, value=cause)
    # transformers saves the size of linear attention's heads under a key of its own.
    model.state(head_dim=model.section.get("linear_head_dim") or model["head_dim"] or 128)
    model.assume(moe_shared_expert_intermediate_size=model["moe_intermediate_size"])
    # mlx-lm tells this model from an older one of the same type by the class alone.
    classes = _without_bailing_class(model.section).get("architectures") or ["BailingHybridForCausalLM"]
    model.state(architectures=list(dict.fromkeys([*classes, _BAILING_CLASS])))


def _without_bailing_class(section: Config) -> Config:
    classes = section.get("architectures")
    if not isinstance(classes, list) or classes[1:] != [_BAILING_CLASS]:
        return section
    return {**section, "architectures": classes[:1]}


def _is_linear_layer(settings: Settings, layer: int) -> bool:
    kinds = settings.get(LAYER_TYPES)
    return isinstance(kinds, list) and kinds[layer : layer + 1] == [LINEAR]


def _nemotron_h(model: Translation) -> None:
    older = {"mamba_n_groups": "n_groups", "mamba_d_conv": "conv_kernel", "mamba_dt_limit": "time_step_limit"}
    with_older_keys(model, **older, mamba_conv_bias="use_conv_bias")
    pattern = model.section.get("hybrid_override_pattern")
    kinds = model["layers_block_type"]
    if isinstance(pattern, str) and not (model.section.get("layers_block_type") or model.section.get(LAYER_TYPES)):
        kinds = [{letter: kind for kind, letter in _BLOCK_LETTERS.items()}.get(letter) for letter in pattern]
    letters = [_BLOCK_LETTERS.get(str(kind), "?") for kind in kinds] if isinstance(kinds, list) else []
    model.require("layers_block_type", "?" not in letters and "*" in letters and "M" in letters, kinds)
    model["layers_block_type"] = kinds
    model.state(hybrid_override_pattern="".join(letters), num_hidden_layers=len(letters), n_shared_experts=1)
    model.state(mamba_proj_bias=model["use_bias"])
    model.assume(attention_bias=False)
    model.accept("use_bias")
    _limit_time_step(model)


def _limit_time_step(model: Translation) -> None:
    """States the bounds of Mamba 2's time step, with infinity spelled so that the config stays valid JSON."""
    limit = model["time_step_limit"]
    is_pair = isinstance(limit, list) and len(limit) == 2
    model.require("time_step_limit", is_pair)
    if is_pair:
        model.state(time_step_limit=[limit[0], _INFINITY if limit[1] == math.inf else limit[1]])


def _granite_hybrid(model: Translation) -> None:
    kinds = require_layer_types(model, (FULL, LINEAR))
    model.state(layer_types=["attention" if kind == FULL else "mamba" for kind in kinds])
    model.state(position_embedding_type="rope" if model["position_embedding_type"] == "rope" else "nope")
    if model["mamba_d_head"] is None:
        model["mamba_d_head"] = model.count("mamba_expand") * model.count("hidden_size") // model.count("mamba_n_heads")
    if not model["num_local_experts"]:  # mlx-lm then takes the shared MLP for a plain one.
        model.state(intermediate_size=model["shared_intermediate_size"])
        model.require("shared_intermediate_size", model["shared_intermediate_size"])
        model.accept("num_local_experts", "num_experts_per_tok")
    if LINEAR in kinds:
        _limit_time_step(model)
        model.require("mamba_n_groups", model["mamba_n_groups"] == 1)  # Only transformers normalizes each apart.
    model.accept("time_step_limit")


def _lfm2_layers(model: Translation) -> None:
    listed = model.get("full_attn_idxs")
    if model.section.get(LAYER_TYPES) is None and isinstance(listed, list):
        model[LAYER_TYPES] = [FULL if number in listed else "conv" for number in model.layers]
    kinds = require_layer_types(model, (FULL, "conv"), (FULL, "conv"))
    model.require("conv_L_cache", model.count("conv_L_cache") > 1)
    model.state(full_attn_idxs=[number for number, kind in enumerate(kinds) if kind == FULL])


def _lfm2_widths(model: Translation) -> None:
    with_older_keys(model, block_ff_dim="intermediate_size")
    model.state(block_dim=model["hidden_size"], block_ff_dim=model["intermediate_size"])
    if model["block_auto_adjust_ff_dim"]:  # Without a multiplier, only mlx-lm rounds the width up.
        model.require("block_ffn_dim_multiplier", model["block_ffn_dim_multiplier"] is not None)


def _mamba_widths(model: Translation) -> None:
    width = model.count("hidden_size")
    model.state(intermediate_size=model.section.get("intermediate_size") or model.count("expand") * width)
    model.state(time_step_rank=model["time_step_rank"] or -(-width // 16))
    model.accept("expand")


def _jamba_layers(model: Translation) -> None:
    period, offset = model.count("attn_layer_period"), model.count("attn_layer_offset", least=0)
    if len({number % period == offset for number in model.layers}) < 2:
        for key in ("attn_layer_period", "attn_layer_offset", "num_hidden_layers"):
            model.require(key, condition=False)
    # mlx-lm normalizes the weights of a token's experts, and transformers does not.
    model.require("num_experts", model["num_experts"] == 1)
    model.accept("expert_layer_period", "expert_layer_offset")
    model.count("mamba_d_state")
    model.state(mamba_dt_rank="auto" if model["mamba_dt_rank"] is None else model.count("mamba_dt_rank"))


def _has_no_experts(settings: Settings, layer: int) -> bool:
    return not settings.get("num_local_experts")


_DEEPSEEK = MlxModel("deepseek_v3", translators=[latent_attention, normalized_routing, _deepseek_v3_depth])
_INDEXED = [latent_attention, normalized_routing, dense_layers_first, _indexed_attention]
_SHIFTED_NORMS = ("input_layernorm", "post_attention_layernorm", "model.norm", "q_norm", "k_norm")
_GATED_DELTA = [
    *convolutions("conv1d"),
    *(rule(f"{norm}.weight", arrangement=ShiftedNorm()) for norm in _SHIFTED_NORMS),
]
_EACH_FOURTH = periodic("full_attention_interval", LINEAR)
_QWEN3_5 = MlxModel(
    "qwen3_5:TextModelArgs",
    translators=[_EACH_FOURTH, rope_sections(11, 11, 10)],
    ropes=SCALED,
    rules=_GATED_DELTA,
    wrapper="qwen3_5",
)
_KIMI_RULES = [
    *(rule(f"{part}_conv1d.weight", f"{part}_conv.conv.weight", ChannelsLast()) for part in "qkv"),
    rule("block_sparse_moe.gate.weight", "mlp.gate.weight"),
    rule("block_sparse_moe.gate.e_score_correction_bias", "mlp.e_score_correction_bias"),
    *(
        rule(f"block_sparse_moe.shared_experts.{leaf}.weight", f"mlp.shared_experts.{leaf}.weight")
        for leaf in _PROJECTIONS
    ),
    *(
        rule(f"{module}.{leaf}.weight", f"mlp.{leaf}.weight")
        for module in ("mlp", "block_sparse_moe")
        for leaf in _PROJECTIONS
    ),
]
_LAYER = "model.layers.{layer}."
_GRANITE_MLP = [
    each._replace(when=_has_no_experts)
    for each in (
        rule("shared_mlp.input_linear.weight", "mlp.gate_proj.weight mlp.up_proj.weight", GateAndUp()),
        rule("shared_mlp.output_linear.weight", "mlp.down_proj.weight"),
    )
]
_LFM2 = MlxModel(fixed={"tie_embedding": (None, True)}, head="tied", rules=convolutions("conv.conv"))
_LFM2_MLP = [
    rule(f"feed_forward.{old}.weight", f"feed_forward.{new}.weight")
    for old, new in zip(("w1", "w3", "w2"), _PROJECTIONS, strict=True)
]
_MAMBA = MlxModel(
    "mamba", translators=[_mamba_widths], embedding_name="backbone.embeddings.weight", rules=convolutions("conv1d")
)

HYBRIDS = {
    "deepseek_v2": MlxModel(translators=[latent_attention], ropes=("yarn",)),
    "deepseek_v3": _DEEPSEEK,
    "kimi_k2": replace(_DEEPSEEK, config_type="deepseek_v3"),
    "deepseek_v32": MlxModel(translators=_INDEXED),
    "glm_moe_dsa": MlxModel(
        translators=[*_INDEXED, _an_indexer_in_each_layer, assuming(topk_method="noaux_tc", moe_layer_freq=1)],
        ropes=SCALED,
    ),
    "glm4_moe_lite": MlxModel(translators=[latent_attention, normalized_routing, dense_layers_first, _small_epsilon]),
    "mistral4": MlxModel(translators=[latent_attention, _mistral4_rope], ropes=SCALED, fuses_experts=True),
    "kimi_linear": MlxModel(
        translators=[latent_attention, normalized_routing, dense_layers_first, _kimi_linear, _small_epsilon],
        rules=_KIMI_RULES,
        experts=("block_sparse_moe.experts", "mlp.switch_mlp"),
    ),
    "bailing_hybrid": MlxModel(
        "bailing_moe_v3",
        translators=[latent_attention, normalized_routing, dense_layers_first, _bailing, _small_epsilon],
        fixed={"kda_safe_gate": (True,)},
        restore=_without_bailing_class,
        embedding_name="model.word_embeddings.weight",
        rules=[
            *convolutions("q_conv1d", "k_conv1d", "v_conv1d"),
            WeightRule("attention.dense.weight", "attention.o_proj.weight", when=_is_linear_layer).under(
                _LAYER, _LAYER
            ),
        ],
    ),
    "qwen3_next": MlxModel(translators=[_EACH_FOURTH], rules=_GATED_DELTA),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": replace(_QWEN3_5, inert="intermediate_size", wrapper="qwen3_5_moe"),
    "nemotron_h": MlxModel(
        translators=[_nemotron_h, normalized_routing],
        inert="expand mamba_expand mamba_dt_min mamba_dt_max mamba_dt_init_floor sliding_window",
        embedding_name="backbone.embeddings.weight",
        rules=[
            *convolutions("conv1d"),
            rule("experts.{expert}.up_proj.weight", "switch_mlp.fc1.weight"),
            rule("experts.{expert}.down_proj.weight", "switch_mlp.fc2.weight"),
        ],
    ),
    "granitemoehybrid": MlxModel(
        translators=[_granite_hybrid],
        inert="mamba_expand",
        rules=[*convolutions("conv1d"), *GRANITE_EXPERTS, *_GRANITE_MLP],
    ),
    "lfm2": replace(_LFM2, translators=[_lfm2_layers, _lfm2_widths]),
    "lfm2_moe": replace(_LFM2, translators=[_lfm2_layers], rules=[*_LFM2.rules, *_LFM2_MLP]),
    "jamba": MlxModel(translators=[_jamba_layers], rules=convolutions("conv1d")),
    "mamba": _MAMBA,
    "falcon_mamba": _MAMBA,
    "mamba2": replace(
        _MAMBA,
        source="",
        translators=[_mamba_widths, _limit_time_step],
        fixed={"layer_norm_epsilon": (1e-5,), "n_groups": (1,)},
    ),
}
