"""The models that mlx-lm is known to run as transformers does, and the settings that it follows in each.

A setting that no record lists is taken not to be followed. The tests compare logits for each that is listed.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from lazyckpt.architectures.configs import Config
from lazyckpt.architectures.settings import is_same
from lazyckpt.architectures.sizes import is_positive, is_size

_FULL = "full_attention"
_SLIDING = "sliding_attention"
_ROPE = "rope_parameters"
_PARTIAL = "partial_rotary_factor"
_PATTERN = "sliding_window_pattern"
_LENGTH = "max_position_embeddings"
_ORIGINAL_LENGTH = "original_max_position_embeddings"

_USUAL_SIZES = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
_NULLABLE = ("q_lora_rank", "sliding_window")
# These change nothing by themselves, or have rules of their own below.
_JUDGED_APART = (
    *("model_type", "id2label", "tie_word_embeddings", "num_mtp_layers", "max_window_layers", _ORIGINAL_LENGTH),
    *(_LENGTH, _ROPE, "head_dim", "layer_types", "sliding_window", _PATTERN),
)
_SCALING_KEYS = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor", _LENGTH),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL_LENGTH),
    "yarn": ("factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "attention_factor", _ORIGINAL_LENGTH),
}
"""The kinds of RoPE that it follows. Of longrope it takes the long factors at every length, unlike transformers."""


@dataclass(frozen=True)
class MlxModel:
    """What mlx-lm's code for one model type reads from a config, and what it has built in."""

    reads: str = ""
    """The settings that it follows besides the sizes, with spaces between."""
    fixed: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    """Settings that it has built in, each with the values that compute the same."""
    scales_rope: bool = False
    rotates_part: bool = False
    """Whether it follows `partial_rotary_factor`."""
    windows: Literal["none", "listed", "both kinds", "periodic"] = "none"
    """How it learns which layers slide. By a list it needs a full layer, or one of both kinds."""
    is_tied: bool | None = None
    """Whether the head must be the embedding, or a weight of its own. None if it takes either."""
    own_keys: Mapping[str, Any] = field(default_factory=lambda: {"rope_traditional": False})
    """Keys that only mlx-lm reads, each with the value under which it agrees with transformers."""
    sizes: str = _USUAL_SIZES
    """The sizes that it reads, with spaces between."""
    embedding: str = "model.embed_tokens.weight"
    head: str = "lm_head.weight"


def _model(reads: str, fixed: Mapping[str, Any] | None = None, **fields: Any) -> MlxModel:
    """Builds the `MlxModel` of a model type with RMS norms and SiLU. `fixed` are settings that mlx-lm hard-codes."""
    built_in = {key: (value,) for key, value in {"hidden_act": "silu", **(fixed or {})}.items()}
    return MlxModel(f"rms_norm_eps {reads}", built_in, **fields)


# Its exact GELU and transformers' approximation differ by far less than a rounding to eight bits.
_GELU = ("gelu", "gelu_pytorch_tanh")
_GEMMA = {"hidden_act": _GELU, "hidden_activation": _GELU, "attention_bias": (False,)}
_GEMMA |= {"use_bidirectional_attention": (None, False)}
_LLAMA = _model("head_dim attention_bias mlp_bias", scales_rope=True, windows="listed")
_ROUTING = "moe_intermediate_size n_routed_experts n_shared_experts num_experts_per_tok norm_topk_prob n_group"
_ROUTING += " topk_group routed_scaling_factor first_k_dense_replace attention_bias"

MODELS = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": _model("", scales_rope=True),
    "qwen3": _model("head_dim", {"attention_bias": False}, scales_rope=True),
    "gemma": MlxModel("rms_norm_eps head_dim", _GEMMA, is_tied=True),
    "gemma2": MlxModel(
        "rms_norm_eps head_dim query_pre_attn_scalar attn_logit_softcapping final_logit_softcapping",
        _GEMMA,
        is_tied=True,
    ),
    "gemma3_text": MlxModel(
        "rms_norm_eps head_dim query_pre_attn_scalar sliding_window",
        _GEMMA | {"attn_logit_softcapping": (None,), "final_logit_softcapping": (None,)},
        scales_rope=True,
        windows="periodic",
    ),
    "phi3": _model("", rotates_part=True),
    "granite": _model(
        "attention_bias mlp_bias logits_scaling attention_multiplier embedding_multiplier residual_multiplier",
        scales_rope=True,
    ),
    "smollm3": replace(
        _LLAMA,
        reads=f"{_LLAMA.reads} no_rope_layers no_rope_layer_interval",
        fixed={**_LLAMA.fixed, "use_sliding_window": (False,)},
    ),
    "olmo2": _model("head_dim attention_bias", scales_rope=True),
    "olmo3": _model("head_dim attention_bias sliding_window layer_types", scales_rope=True, windows="both kinds"),
    "glm4": _model("head_dim attention_bias", rotates_part=True, is_tied=False, own_keys={"rope_traditional": True}),
    "cohere": MlxModel(
        "layer_norm_eps logit_scale attention_bias use_qk_norm", {"hidden_act": ("silu",)}, is_tied=True
    ),
    "starcoder2": MlxModel("norm_epsilon", {"hidden_act": _GELU, "use_bias": (True,)}),
    "seed_oss": _model("head_dim attention_bias attention_out_bias mlp_bias", scales_rope=True),
    "mixtral": _model("num_local_experts num_experts_per_tok"),
    "qwen2_moe": _model(
        "num_experts num_experts_per_tok moe_intermediate_size shared_expert_intermediate_size",
        {"norm_topk_prob": False, "decoder_sparse_step": 1, "mlp_only_layers": [], "qkv_bias": True}
        | {"use_sliding_window": False},
        is_tied=False,
    ),
    "qwen3_moe": _model(
        "head_dim num_experts num_experts_per_tok moe_intermediate_size norm_topk_prob decoder_sparse_step "
        "mlp_only_layers",
        {"attention_bias": False},
    ),
    "olmoe": _model(
        "head_dim attention_bias num_experts num_experts_per_tok norm_topk_prob", {"clip_qkv": None}, scales_rope=True
    ),
    "glm4_moe": _model(f"head_dim use_qk_norm {_ROUTING}", rotates_part=True, is_tied=False),
    "deepseek_v3": _model(
        f"head_dim kv_lora_rank q_lora_rank qk_rope_head_dim qk_nope_head_dim v_head_dim {_ROUTING}",
        {"rope_interleave": True},
        scales_rope=True,
        is_tied=False,
        own_keys={"moe_layer_freq": 1},
    ),
}


def keys_for_mlx_lm(settings: Config) -> dict[str, Any]:
    """The config keys to write for mlx-lm, which has its own defaults and ignores `rope_parameters`."""
    model = MODELS[settings["model_type"]]
    keys = {key: settings[key] for key in (*_read_by(model), _LENGTH) if key in settings}
    rope, local = _ropes(settings)
    scaling = {key: value for key, value in rope.items() if key not in ("rope_theta", _PARTIAL, _LENGTH)}
    keys["rope_theta"] = rope.get("rope_theta")
    # Some of its models look only for `type`.
    keys["rope_scaling"] = (
        None if rope.get("rope_type", "default") == "default" else {"type": rope["rope_type"], **scaling}
    )
    if model.rotates_part:
        keys[_PARTIAL] = rope.get(_PARTIAL, 1.0)
    if model.windows == "periodic":
        kinds = settings.get("layer_types")
        keys[_PATTERN] = kinds.index(_FULL) + 1 if isinstance(kinds, list) and _FULL in kinds else None
        keys["rope_local_base_freq"] = local.get("rope_theta")
    return {key: value for key, value in keys.items() if value is not None or key in (*_NULLABLE, "rope_scaling")}


def unfollowed_settings(config: Config, settings: Config) -> dict[str, Any]:
    """The settings, with their values, under which mlx-lm is not known to compute what transformers does."""
    return dict(_unfollowed(MODELS[settings["model_type"]], config, settings))


def _read_by(model: MlxModel) -> list[str]:
    return f"{model.sizes} {model.reads}".split()


def _unfollowed(model: MlxModel, config: Config, settings: Config) -> Iterator[tuple[str, Any]]:
    read = _read_by(model)
    for key, value in settings.items():
        if key in read:
            is_followed = value is not None or key in _NULLABLE
        else:
            is_followed = key in _JUDGED_APART or value in model.fixed.get(key, ())
        if not is_followed:
            yield key, value
    yield from ((key, config[key]) for key, usual in model.own_keys.items() if config.get(key, usual) != usual)

    width, heads = settings.get("hidden_size", 0), settings.get("num_attention_heads", 0)
    usual_size = width // heads if is_size(width) and is_size(heads) else None
    if "head_dim" not in read and settings.get("head_dim") not in (None, usual_size):
        yield "head_dim", settings["head_dim"]
    if "n_group" in read and settings.get("num_experts_per_tok") == 1 and settings.get("norm_topk_prob"):
        yield "norm_topk_prob", True  # It does not normalize the weight of a single expert.
    if not _follows_rope(model, config, settings):
        yield _ROPE, settings.get(_ROPE)
    if not _follows_windows(model, config, settings):
        key = "sliding_window" if model.windows == "none" or "layer_types" not in settings else "layer_types"
        yield key, config.get(key, settings.get(key))


def _ropes(settings: Config) -> tuple[Config, Config]:
    """The RoPE parameters of the full-attention layers, and those of the sliding-window layers if stated apart."""
    rope = settings.get(_ROPE) or {}
    by_kind = {kind: rope[kind] for kind in (_FULL, _SLIDING) if isinstance(rope.get(kind), dict)}
    return next(iter(by_kind.values()), rope), by_kind.get(_SLIDING, {})


def _follows_rope(model: MlxModel, config: Config, settings: Config) -> bool:
    if _ROPE not in settings:  # The model has none.
        return True
    rope, local = _ropes(settings)
    kind = rope.get("rope_type")
    if kind != "default" and not (model.scales_rope and isinstance(kind, str) and kind in _SCALING_KEYS):
        return False
    known = {"rope_type", "rope_theta", "finetuned", *_SCALING_KEYS[kind], *[_PARTIAL] * model.rotates_part}
    if not known.issuperset(rope) or (kind == "yarn" and not _scales_alike(rope)):
        return False
    local_theta = local.get("rope_theta") if model.windows == "periodic" else rope.get("rope_theta")
    if local and local != {"rope_type": "default", "rope_theta": local_theta}:
        return False
    return _is_stated_alike(config, settings)


def _is_stated_alike(config: Config, settings: Config) -> bool:
    """Whether a config's older RoPE keys, which mlx-lm reads, agree with its `rope_parameters`."""
    if not config.get(_ROPE):
        return True
    wanted = keys_for_mlx_lm(settings)
    # A `rope_scaling` takes the place of the newer key in transformers too.
    stated = {_PARTIAL: 1.0, **config, "rope_scaling": wanted["rope_scaling"] if config.get("rope_scaling") else None}
    if config.get("model_type") == "qwen3" and "rope_theta" not in config:  # This one falls back on the newer key.
        return True
    return all(is_same(stated.get(key), value) for key, value in wanted.items() if key.startswith(("rope_", _PARTIAL)))


def _scales_alike(yarn: Config) -> bool:
    """Whether mlx-lm and transformers derive the same attention factor from these YaRN parameters."""
    factor, top, bottom = yarn.get("factor"), yarn.get("mscale"), yarn.get("mscale_all_dim")
    if not all(is_positive(number) or number == 0 for number in (factor or -1, top or 0, bottom or 0)):
        return False

    def scale(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(yarn["factor"], 1))

    in_transformers = yarn.get("attention_factor") or (scale(top) / scale(bottom) if top and bottom else scale(1))
    return is_same(in_transformers, scale(1 if top is None else top) / scale(bottom or 0))


def _follows_windows(model: MlxModel, config: Config, settings: Config) -> bool:
    """Whether mlx-lm gives each layer the same sliding attention window as transformers does."""
    layers, context = settings.get("num_hidden_layers"), settings.get(_LENGTH)
    if not isinstance(layers, int) or not 0 < layers <= 10_000:
        return True  # The weights then contradict the config.

    def windows(kinds: object, window: Any) -> list[int | None]:
        is_narrow = is_size(window) and not (is_size(context) and window >= context)
        return [window if kind != _FULL and is_narrow else None for kind in _listed(kinds, layers)]

    # transformers takes a Mistral with such a list for a Ministral, and a Llama never has windows.
    kinds = settings.get("layer_types", config.get("layer_types") if model.windows == "listed" else None)
    slides = settings.get("use_sliding_window") is not False
    wanted = windows(kinds or [_SLIDING if slides else _FULL] * layers, settings.get("sliding_window"))

    own = _listed(None, layers)
    if model.windows == "periodic":
        period = config.get(_PATTERN, 6)
        own = [_SLIDING if not is_size(period) or number % period else _FULL for number in range(1, layers + 1)]
    elif model.windows != "none":
        own = _listed(config.get("layer_types") or settings.get("layer_types"), layers)
    can_run = _FULL in own and (model.windows != "both kinds" or _SLIDING in own)
    is_alike = model.windows in ("none", "listed") or own == kinds  # Each kind of layer has its own RoPE.
    return can_run and is_alike and windows(own, config.get("sliding_window", settings.get("sliding_window"))) == wanted


def _listed(kinds: object, layers: int) -> list[Any]:
    return kinds if isinstance(kinds, list) else [_FULL] * layers
