"""The records of the language models whose layers are all attention, without latent attention."""

from dataclasses import replace
from typing import Any

from lazyckpt.architectures.configs import Config
from lazyckpt.architectures.settings_rope import PARAMETERS, PARTIAL, THETA
from lazyckpt.architectures.sizes import is_size
from lazyckpt.namings.arrangements import Alternating, Chained, InputsLast
from lazyckpt.namings.mlx.arrangements import GateAndUp, Scalar, rule
from lazyckpt.namings.mlx.record import MlxModel, Prefix
from lazyckpt.namings.mlx.rope import (
    ORIGINAL_CONTEXT,
    SCALED,
    TYPE,
    UNSCALED,
    checked_rope,
    plain_rope,
    rope_by_layer_type,
    scaling_of,
)
from lazyckpt.namings.mlx.translation import LAYER_TYPES, WINDOW, Translation
from lazyckpt.namings.mlx.translators import (
    FULL,
    MLP_TYPES,
    SLIDING,
    assuming,
    listed_windows,
    mlp_types,
    no_listed_windows,
    normalized_routing,
    pass_window,
    periodic,
    require_layer_types,
    rope_sections,
    stating,
)

_PATTERN = "sliding_window_pattern"
_GROUPED_ROUTING = (normalized_routing, assuming(topk_method="noaux_tc"))
_GPT_OSS_YARN = {THETA: 150_000, "factor": 32, ORIGINAL_CONTEXT: 4096, "beta_fast": 32, "beta_slow": 1}
GRANITE_EXPERTS = (
    rule("block_sparse_moe.input_linear.weight", " ".join(
        f"block_sparse_moe.switch_mlp.{half}_proj.weight" for half in ("gate", "up")
    ), GateAndUp()),
    rule("block_sparse_moe.output_linear.weight", "block_sparse_moe.switch_mlp.down_proj.weight"),
    rule("router.layer.weight"),
    rule("router.weight", "router.layer.weight"),
)  # fmt: skip


def _mistral_windows(model: Translation) -> None:
    """Passes on `layer_types`, if the config has that list: transformers then takes a Mistral for a Ministral."""
    if model.section.get(LAYER_TYPES) is not None:
        model[LAYER_TYPES] = model.section[LAYER_TYPES]
        listed_windows(FULL)(model)


def _ministral3_rope(model: Translation) -> None:
    plain_rope(model, also=["llama_4_scaling_beta"])


def _smollm3_layers(model: Translation) -> None:
    if model[LAYER_TYPES] is None:
        model[LAYER_TYPES] = [FULL] * len(model.layers)
    listed_windows(FULL)(model)


def _gemma3_rope(model: Translation) -> None:
    ropes = model[PARAMETERS]
    if FULL in ropes:
        rope = checked_rope(model, ropes[FULL], SCALED)
        model.state(rope_theta=rope.get(THETA), rope_scaling=scaling_of(rope))
    if SLIDING in ropes:
        model.state(rope_local_base_freq=checked_rope(model, ropes[SLIDING], UNSCALED).get(THETA))
    model.accept("rope_local_base_freq")


def _olmo3_rope(model: Translation) -> None:
    """States OLMo 3's RoPE. mlx-lm has one base for all layers, and scales only those with full attention."""
    _gemma3_rope(model)
    local = model.keys_to_write.pop("rope_local_base_freq", None)
    model.require(f"{PARAMETERS}.{THETA}", local in (None, model.keys_to_write.get(THETA)), local)


def _gemma4(model: Translation) -> None:
    if model[LAYER_TYPES] is None:
        model[LAYER_TYPES] = [SLIDING if (number + 1) % 6 else FULL for number in model.layers]
    model[LAYER_TYPES] = [*model.by_layer(LAYER_TYPES)[:-1], FULL]
    listed_windows()(model)
    rope_by_layer_type(model)
    model.state(final_logit_softcapping=model["final_logit_softcapping"])
    if "per_layer_config" in model.section:
        _gemma4_full_layers(model)


def _gemma4_full_layers(model: Translation) -> None:
    """Reads the heads of the full-attention layers from `per_layer_config`, where transformers 5 saves them."""
    stated = model.section["per_layer_config"] or {}
    is_valid = isinstance(stated, dict) and all(str(key).isdecimal() and type(stated[key]) is dict for key in stated)
    own = {int(key): keys for key, keys in stated.items() if keys} if is_valid else {}
    full: dict[str, Any] = next(iter(own.values()), {})
    wanted = {number: full for number, kind in enumerate(model[LAYER_TYPES]) if kind == FULL and full}
    known = {"head_dim", *["num_key_value_heads"] * bool(model["attention_k_eq_v"])}
    if not (is_valid and own == wanted and known.issuperset(full)):
        model.require(
            "per_layer_config",
            condition=False,
            value=f"heads that layer_types and attention_k_eq_v do not allow: {stated}",
        )
    model.accept("per_layer_config")
    model.state(global_head_dim=full.get("head_dim", model["head_dim"]))
    model.state(num_global_key_value_heads=full.get("num_key_value_heads"))


def _exaone_layers(model: Translation) -> list[Any]:
    """Returns EXAONE's `layer_types`. With a window, its full-attention layers have no RoPE."""
    window = model.section.get(WINDOW, 4096)
    kinds = require_layer_types(model, (FULL, SLIDING), (FULL,) if window is None else (FULL, SLIDING))
    pass_window(model)
    model.state(layer_types=kinds, sliding_window=window)
    return kinds


def _exaone4(model: Translation) -> None:
    letters = "".join("G" if kind == FULL else "L" for kind in _exaone_layers(model))
    model.state(sliding_window_pattern=letters if "L" in letters else None)


def _exaone_moe(model: Translation) -> None:
    _exaone_layers(model)
    model.state(is_moe_layer=[kind == "sparse" for kind in mlp_types(model)])


def _muse_glimmer(model: Translation) -> None:
    is_global = [number % 4 == 0 for number in reversed(model.layers)]
    if model[LAYER_TYPES] is None:
        model[LAYER_TYPES] = [FULL if flag else SLIDING for flag in is_global]
    if model["layer_rope_theta"] is None:
        model["layer_rope_theta"] = [0 if flag else model[PARAMETERS].get(THETA) for flag in is_global]
    listed_windows()(model)


def _mimo(model: Translation) -> None:
    if model[LAYER_TYPES] is None:
        model[LAYER_TYPES] = [SLIDING if number and (number + 1) % 6 else FULL for number in model.layers]
    kinds = require_layer_types(model, (FULL, SLIDING), (FULL, SLIDING))
    if model["sliding_window_size"] is not None:
        model[WINDOW] = model.count("sliding_window_size", least=0) + 1
    pass_window(model)
    ropes = {kind: checked_rope(model, rope, UNSCALED, [PARTIAL]) for kind, rope in model[PARAMETERS].items()}
    full, sliding = ropes.get(FULL, {}), ropes.get(SLIDING, {})
    model.require(f"{PARAMETERS}.{PARTIAL}", full.get(PARTIAL) == sliding.get(PARTIAL), sliding.get(PARTIAL))
    model.state(
        hybrid_layer_pattern=[int(kind == SLIDING) for kind in kinds],
        moe_layer_freq=[int(kind == "sparse") for kind in mlp_types(model)],
        sliding_window_size=model[WINDOW],
        layernorm_epsilon=model["rms_norm_eps"],
        rope_theta=full.get(THETA),
        swa_rope_theta=sliding.get(THETA),
        partial_rotary_factor=full.get(PARTIAL),
        swa_num_attention_heads=model["num_attention_heads"],
        swa_num_key_value_heads=2 * model.count("num_key_value_heads"),
        swa_head_dim=model["head_dim"],
        swa_v_head_dim=model["v_head_dim"],
    )
    model.assume(add_swa_attention_sink_bias=True, add_full_attention_sink_bias=False, n_shared_experts=None)
    model.accept("rms_norm_eps")


def _mimo_window_restored(section: Config) -> Config:
    """Renames `sliding_window_size`, which is the window in mlx-lm and one less than the window in transformers."""
    rest = {key: value for key, value in section.items() if key != "sliding_window_size"}
    return rest | {WINDOW: section["sliding_window_size"]} if is_size(section.get("sliding_window_size")) else section


def _minimax_m2(model: Translation) -> None:
    share = plain_rope(model, also=[PARTIAL]).get(PARTIAL, 1.0)
    model.state(rotary_dim=int(model.count("head_dim") * share))


def _minimax_m3(model: Translation) -> None:
    older = model.section.get("sparse_attention_config")
    older = older if isinstance(older, dict) else {}
    indexed, sparse = older.get("sparse_attention_freq"), model.section.get("moe_layer_freq")
    if model.section.get(LAYER_TYPES) is None and isinstance(indexed, list):
        model[LAYER_TYPES] = ["indexed_attention" if flag else FULL for flag in indexed]
    if model.section.get(MLP_TYPES) is None and isinstance(sparse, list):
        model[MLP_TYPES] = ["sparse" if flag else "dense" for flag in sparse]
    model.state(layer_types=require_layer_types(model, (FULL, "indexed_attention")), mlp_layer_types=mlp_types(model))
    turned = int(model.count("head_dim") * plain_rope(model).get(PARTIAL, 1.0))
    model.state(rotary_dim=turned)
    if "indexed_attention" in model[LAYER_TYPES] and turned > model.count("index_head_dim"):
        model.require("index_head_dim", condition=False, value=f"less than the {turned} channels that RoPE turns")


def _laguna_rope(model: Translation) -> None:
    rope_by_layer_type(model, also=[PARTIAL])


def _hunyuan_rope(model: Translation) -> None:
    rope = plain_rope(model, also=["alpha"])
    if rope[TYPE] == "dynamic":  # mlx-lm knows only the variant that has a fixed `alpha`.
        model.require(f"{PARAMETERS}.{TYPE}", rope.get("alpha") and "factor" in rope, "dynamic")


def _gpt_oss_rope(model: Translation) -> None:
    """Accepts that mlx-lm rounds the ends of YaRN's ramp, for the published RoPE alone, where the effect is known."""
    rope = model[PARAMETERS]
    is_published = model["head_dim"] == 64 and all(
        rope.get(key, usual) == usual for key, usual in _GPT_OSS_YARN.items()
    )
    plain_rope(model, also=["truncate"] * is_published)


def _gpt_neox(model: Translation) -> None:
    rope = checked_rope(model, model[PARAMETERS], UNSCALED, [PARTIAL])
    model.state(rotary_emb_base=rope.get(THETA), rotary_pct=rope.get(PARTIAL))
    width = model.count("hidden_size")
    if model["intermediate_size"] != 4 * width:
        model.require(
            "intermediate_size", condition=False, value=f"{model['intermediate_size']} beside hidden_size = {width}"
        )
    model.accept("intermediate_size")


def _gpt2_width(model: Translation) -> None:
    model.require("n_inner", model["n_inner"] in (None, 4 * model.count("n_embd")))
    model.state(n_ctx=model["n_positions"])


def _gpt_bigcode_width(model: Translation) -> None:
    model.state(n_inner=4 * model.count("n_embd") if model["n_inner"] is None else model["n_inner"])


_LLAMA = MlxModel("llama", translators=[no_listed_windows])
_GEMMA4 = MlxModel(
    "gemma4_text",
    translators=[_gemma4],
    fixed={"use_bidirectional_attention": (None, "vision")},
    inert=f"{_PATTERN} output_proj_dims",
    ropes=(*SCALED, "proportional"),
    experts=("experts", "experts.switch_glu"),
    fuses_experts=True,
)
_QWEN2_VL = MlxModel("qwen2", translators=[rope_sections(16, 24, 24)])
_QWEN3_SECTIONS = rope_sections(24, 20, 20)
_GPT2_LINEAR = ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")
_GPT_OSS_EXPERTS = (
    rule(
        "experts.gate_up_proj", "experts.gate_proj.weight experts.up_proj.weight", Chained(InputsLast(), Alternating())
    ),
    rule("experts.gate_up_proj_bias", "experts.gate_proj.bias experts.up_proj.bias", Alternating()),
    rule("experts.down_proj", "experts.down_proj.weight", InputsLast()),
    rule("experts.down_proj_bias", "experts.down_proj.bias"),
)

DECODERS = {
    "llama": _LLAMA,
    "iquestcoder": _LLAMA,
    "idefics3_text": MlxModel("mlx_vlm/idefics3:TextConfig", config_type="llama"),
    "internlm3": MlxModel(ropes=("default", "linear", "dynamic")),
    "mistral": MlxModel("llama", translators=[_mistral_windows]),
    "mistral3_text": replace(_LLAMA, config_type="mistral"),
    "ministral3": MlxModel(translators=[_ministral3_rope, no_listed_windows], ropes=SCALED),
    "mixtral": MlxModel(),
    "smollm3": MlxModel(
        translators=[_smollm3_layers], fixed={"use_sliding_window": (False,)}, inert="no_rope_layer_interval"
    ),
    "qwen2": MlxModel(),
    "qwen2_moe": MlxModel(ropes=UNSCALED, inert="intermediate_size"),
    "qwen2_vl_text": _QWEN2_VL,
    "qwen2_5_vl_text": _QWEN2_VL,
    "qwen3": MlxModel(),
    "qwen3_moe": MlxModel(),
    "qwen3_vl_text": MlxModel("qwen3", translators=[_QWEN3_SECTIONS]),
    "qwen3_vl_moe_text": MlxModel(
        "qwen3_moe", translators=[_QWEN3_SECTIONS, stating(norm_topk_prob=True)], fuses_experts=True
    ),
    "gemma": MlxModel(head="tied"),
    "gemma2": MlxModel(head="tied"),
    "gemma3_text": MlxModel(translators=[periodic(_PATTERN, SLIDING), _gemma3_rope], head="either"),
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": replace(
        _GEMMA4, translators=[_gemma4, assuming(hidden_size_per_layer_input=0)], wrapper="gemma4_unified"
    ),
    "phi": MlxModel(),
    "phi3": MlxModel(ropes=UNSCALED),
    "granite": MlxModel(),
    "granitemoe": MlxModel(rules=GRANITE_EXPERTS),
    "olmo2": MlxModel(),
    "olmo3": MlxModel(translators=[listed_windows(FULL, SLIDING), _olmo3_rope]),
    "olmoe": MlxModel(),
    "glm4": MlxModel(),
    "glm4_moe": MlxModel(translators=[normalized_routing]),
    "solar_open": MlxModel(
        translators=[normalized_routing, assuming(first_k_dense_replace=0)], ropes=UNSCALED, inert="intermediate_size"
    ),
    "cohere": MlxModel(head="tied"),
    "cohere2": MlxModel(translators=[periodic(_PATTERN, SLIDING), Translation.require_usual_heads], head="tied"),
    "gpt_oss": MlxModel(
        translators=[listed_windows(FULL, SLIDING), _gpt_oss_rope],
        ropes=("default", "linear", "llama3", "yarn"),
        rules=_GPT_OSS_EXPERTS,
    ),
    "minimax_m2": MlxModel("minimax", translators=[_minimax_m2]),
    "minimax_m3_vl_text": MlxModel(
        "minimax_m3_vl:TextArgs",
        translators=[_minimax_m3],
        inert="hidden_act sparse_attention_config moe_layer_freq",
        ropes=SCALED,
    ),
    "mimo_v2_flash": MlxModel(translators=[_mimo, *_GROUPED_ROUTING], restore=_mimo_window_restored),
    "muse_glimmer_text": MlxModel("muse_glimmer", translators=[_muse_glimmer]),
    "laguna": MlxModel(
        translators=[listed_windows(FULL), _laguna_rope],
        fixed={"gating": (True, "per-head"), "attention_bias": (False,)},
        inert=PARTIAL,
        rules=[
            rule("mlp.gate.weight", "mlp.gate.proj.weight"),
            rule("mlp.experts.e_score_correction_bias", "mlp.gate.e_score_correction_bias"),
        ],
    ),
    "mellum": MlxModel(
        translators=[listed_windows(FULL), rope_by_layer_type],
        ropes=("default", "dynamic", "llama3", "yarn"),
        inert="intermediate_size",
    ),
    "afmoe": MlxModel(translators=[listed_windows(FULL), normalized_routing], experts=("experts", "experts")),
    "apertus": MlxModel(
        translators=[assuming(mlp_bias=False, post_norm=False, qk_norm=True)],
        rules=[rule(name, arrangement=Scalar()) for name in ("alpha_p", "alpha_n")],
    ),
    "ernie4_5": MlxModel(),
    "exaone4": MlxModel(translators=[_exaone4]),
    "exaone_moe": MlxModel(
        translators=[_exaone_moe, normalized_routing],
        inert=_PATTERN,
        rules=[rule("mlp.e_score_correction_bias", "mlp.gate.e_score_correction_bias")],
    ),
    "hunyuan_v1_dense": MlxModel(translators=[_hunyuan_rope], ropes=("default", "dynamic")),
    "nemotron": MlxModel(ropes=("default", "linear")),
    "seed_oss": MlxModel(),
    "stablelm": MlxModel(),
    "starcoder2": MlxModel(),
    "gpt2": MlxModel(
        translators=[_gpt2_width],
        inert="reorder_and_upcast_attn",
        head="tied",
        embedding_name="transformer.wte.weight",
        prefixes=[Prefix(r"(?:transformer|model)\.|(?=h\.|wte|wpe|ln_f)", "model.", "transformer.")],
        rules=[rule(f"{module}.weight", arrangement=InputsLast()) for module in _GPT2_LINEAR],
    ),
    "gpt_bigcode": MlxModel(
        translators=[_gpt_bigcode_width],
        fixed={"multi_query": (True,)},
        inert="num_key_value_heads attention_softmax_in_fp32 scale_attention_softmax_in_fp32",
        embedding_name="transformer.wte.weight",
    ),
    "gpt_neox": MlxModel(
        translators=[_gpt_neox],
        inert="is_decoder",
        embedding_name="gpt_neox.embed_in.weight",
        head_name="embed_out.weight",
        prefixes=[
            Prefix(r"(?:model\.)?(?:embed_out|lm_head)\.", "model.embed_out.", "embed_out."),
            Prefix(r"gpt_neox\.layers\.", "model.h.", "gpt_neox.layers."),
            Prefix(r"gpt_neox\.", "model.", "gpt_neox."),
        ],
    ),
}
