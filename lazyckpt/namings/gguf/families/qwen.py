"""The GGUF records of Qwen's models, and of the language models of Qwen-VL."""

from dataclasses import replace

from lazyckpt.architectures.settings_rules import FULL_ATTENTION
from lazyckpt.namings.arrangements import Arrangement, Chained, Decay, Deinterleaved, Split, Squeezed
from lazyckpt.namings.checked import Settings
from lazyckpt.namings.gguf import keys, rope, rules
from lazyckpt.namings.gguf.record import GgufArchitecture, Key, Limit
from lazyckpt.namings.gguf.rules import (
    biases,
    flagged,
    head_norms,
    mlp,
    norms,
    only,
    weights,
)
from lazyckpt.namings.naming import WeightRule

_INTERVAL = "full_attention_interval"
_DEEPSTACK = "n_deepstack_layers"
_SHARED_WIDTH = Key(keys.SHARED_WIDTH, "shared_expert_intermediate_size")
_ALL_SPARSE = {"decoder_sparse_step": 1, "mlp_only_layers": []}


def _interval(settings: Settings) -> int:
    """The period of full-attention layers in a hybrid linear-attention model. Past the last layer if there are none."""
    kinds = settings.get("layer_types")
    if not isinstance(kinds, list):
        return settings.count(_INTERVAL)
    return [*kinds, FULL_ATTENTION].index(FULL_ATTENTION) + 1


def _is_linear(settings: Settings, layer: int) -> bool:
    return (layer + 1) % _interval(settings) > 0


def _rotates_all_pairs(settings: Settings) -> bool:
    """Whether interleaved M-RoPE rotates text as transformers does.

    llama.cpp deals a head's pairs to time, height and width in turn, and leaves those beyond a section unrotated.
    Qwen3-VL's published sections leave out two pairs, which hardly turn.
    """
    sections = rope.sections(settings, [24, 20, 20] if _DEEPSTACK in settings else [11, 11, 10])
    parameters = rope.parameters(settings)
    pairs = int(settings.count("head_dim", most=65536) * parameters.number("partial_rotary_factor")) // 2
    sectors = [pair % max(sum(sections), 1) for pair in range(pairs)]
    unrotated = (pair for pair, sector in enumerate(sectors) if sector >= 3 * sections[sector % 3])
    fit = sum(sections) <= settings["head_dim"]  # Else llama.cpp aborts.
    return fit and all(parameters.number("rope_theta") ** (-pair / pairs) < 1e-5 for pair in unrotated)


EVEN_SECTIONS = Limit(
    "rope_parameters",
    "whose mrope_section shares out the pairs that head_dim, partial_rotary_factor and rope_theta give in equal thirds",
    _rotates_all_pairs,
)


def _deepstack_count(settings: Settings) -> int:
    """How many layers of the vision tower add their features to the first layers of the language model."""
    tower = settings.get("vision_config")
    layers = tower.get("deepstack_visual_indexes", [8, 16, 24]) if isinstance(tower, dict) else []
    return len(layers) if isinstance(layers, list) else 0


def _beside_tower(record: GgufArchitecture, model_type: str, name: str, sections: list[int]) -> GgufArchitecture:
    """Derives the record of Qwen-VL's language model, which has M-RoPE, from that of the plain `model_type`."""
    record = replace(record, name=name, comes_back_as=model_type, sections=sections)
    if name == "qwen2vl":
        # llama.cpp does not read the epsilon of this architecture, and takes zero.
        limit = Limit("rms_norm_eps", "of at most 1e-6", lambda settings: settings.number("rms_norm_eps") <= 1e-6)
        return replace(record, limits=[limit])
    deepstack = Key(_DEEPSTACK, _DEEPSTACK, absent=0)
    return replace(
        record, keys=(*record.keys, deepstack), implied={_DEEPSTACK: _deepstack_count}, limits=[EVEN_SECTIONS]
    )


_QWEN2 = GgufArchitecture(
    "qwen2",
    "Qwen2ForCausalLM",
    [*rules.USUAL_NORMS, *rules.ATTENTION, *biases(rules.QKV), *mlp()],
    keys.DENSE,
    fixed=keys.NO_WINDOW | keys.windows(1) | keys.HEADS_FILL_WIDTH,
)
_QWEN2_MOE = GgufArchitecture(
    "qwen2moe",
    "Qwen2MoeForCausalLM",
    [
        *rules.USUAL_NORMS,
        *rules.ATTENTION,
        *only(flagged("qkv_bias"), biases(rules.QKV)),
        *rules.EXPERTS,
        *rules.GATED_SHARED_EXPERT,
    ],
    (*keys.DENSE, *keys.EXPERTS, _SHARED_WIDTH),
    fixed={**_QWEN2.fixed, **_ALL_SPARSE, "norm_topk_prob": False},
    flags={"qkv_bias": "attn_q.bias"},
    inert=("sliding_window", "max_window_layers"),
    is_tied=False,
)
_QWEN3 = GgufArchitecture(
    "qwen3",
    "Qwen3ForCausalLM",
    [*rules.USUAL_NORMS, *rules.ATTENTION, *head_norms(), *mlp()],
    keys.DENSE,
    fixed=keys.NO_WINDOW | keys.windows(1),
)
_QWEN3_MOE = GgufArchitecture(
    "qwen3moe",
    "Qwen3MoeForCausalLM",
    [*rules.USUAL_NORMS, *rules.ATTENTION, *head_norms(), *rules.EXPERTS],
    (*keys.DENSE, *keys.EXPERTS),
    fixed={**keys.NO_WINDOW, **_ALL_SPARSE, "norm_topk_prob": True},
)

_HYBRID_ATTENTION: list[WeightRule] = [
    *norms(plus_one=True, attn_norm="input_layernorm", post_attention_norm="post_attention_layernorm"),
    *only(_is_linear, rules.LINEAR_ATTENTION),
    *only(lambda settings, layer: not _is_linear(settings, layer), rules.GATED_ATTENTION),
]
_HYBRID_KEYS = (
    *keys.HEADS,
    Key("ssm.conv_kernel", "linear_conv_kernel_dim"),
    Key("ssm.state_size", "linear_key_head_dim"),
    Key("ssm.group_count", "linear_num_key_heads"),
    Key("ssm.time_step_rank", "linear_num_value_heads"),
)
_QWEN3_5 = GgufArchitecture(
    "qwen35",
    "Qwen3_5ForCausalLM",
    [*_HYBRID_ATTENTION, *mlp()],
    (keys.WIDTH, *_HYBRID_KEYS),
    derived={"ssm.inner_size": keys.size("linear_values"), _INTERVAL: _interval},
    recovered={_INTERVAL: lambda stated: stated.get(_INTERVAL, 4)},
    fixed={
        **keys.SILU,
        "layer_types": lambda settings: keys.full_every(_interval(settings), settings, "linear_attention"),
        "linear_value_head_dim": keys.size("linear_key_head_dim"),
    },
    limits=[
        keys.SMALL_EPSILON,
        EVEN_SECTIONS,
        Limit(
            "layer_types",
            "in which some of the num_hidden_layers have full attention, but not all",
            lambda settings: 1 < _interval(settings) <= settings["num_hidden_layers"],
        ),
    ],
    rotates_part=True,
    sections=[11, 11, 10],
    outer=rules.outer_weights(plus_one=True),
)
QWEN3_5_MOE = replace(
    _QWEN3_5,
    name="qwen35moe",
    model_class="Qwen3_5MoeForCausalLM",
    rules=[*_HYBRID_ATTENTION, *rules.EXPERTS, *rules.GATED_SHARED_EXPERT],
    keys=(*_HYBRID_KEYS, *keys.EXPERTS, _SHARED_WIDTH),
)


def _by_projection(settings: Settings) -> Arrangement:
    """Sorts the rows of `in_proj_qkvz`, which come by key head, into queries with keys and values, and the gate."""
    groups, width = settings.count("linear_num_key_heads"), settings.count("linear_key_head_dim")
    if settings.count("linear_num_value_heads") % groups:
        raise settings.unexpected("linear_num_value_heads", "a multiple of linear_num_key_heads")
    values = rules.size_of("linear_values", settings)
    heights = (width, width, values // groups, values // groups)
    return Chained(Deinterleaved(groups, heights), Split((rules.size_of("linear_channels", settings), values)))


_JOINED_LINEAR_ATTENTION = [
    *weights(
        WeightRule("in_proj_qkvz", "attn_qkv attn_gate", "linear_channels+linear_values hidden", _by_projection),
        WeightRule("in_proj_ba", "ssm_ba", "2*linear_num_value_heads hidden"),
        WeightRule("conv1d", "ssm_conv1d", "linear_channels 1 linear_conv_kernel_dim", lambda settings: Squeezed()),
        WeightRule("norm", "ssm_norm", "linear_value_head_dim"),
        WeightRule("out_proj", "ssm_out", "hidden linear_values"),
    ),
    WeightRule("dt_bias", "ssm_dt.bias", "linear_num_value_heads"),
    WeightRule("A_log", "ssm_a", "linear_num_value_heads", lambda settings: Decay()),
]
_QWEN3_NEXT = replace(
    QWEN3_5_MOE,
    name="qwen3next",
    model_class="Qwen3NextForCausalLM",
    rules=[
        *(rule for rule in QWEN3_5_MOE.rules if not rule.name.startswith("linear_attn")),
        *only(_is_linear, (rule.under("linear_attn.", "") for rule in _JOINED_LINEAR_ATTENTION)),
    ],
    keys=(keys.WIDTH, *QWEN3_5_MOE.keys),
    fixed={**_QWEN3_5.fixed, **_ALL_SPARSE, "norm_topk_prob": True},
    limits=[limit for limit in _QWEN3_5.limits if limit is not EVEN_SECTIONS],
    sections=(),
)

RECORDS = {
    "qwen2": _QWEN2,
    "qwen2_moe": _QWEN2_MOE,
    "qwen3": _QWEN3,
    "qwen3_moe": _QWEN3_MOE,
    "qwen3_next": _QWEN3_NEXT,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": QWEN3_5_MOE,
    "qwen2_5_vl_text": _beside_tower(_QWEN2, "qwen2", "qwen2vl", [16, 24, 24]),
    "qwen2_vl_text": _beside_tower(_QWEN2, "qwen2", "qwen2vl", [16, 24, 24]),
    "qwen3_vl_text": _beside_tower(_QWEN3, "qwen3", "qwen3vl", [24, 20, 20]),
    "qwen3_vl_moe_text": _beside_tower(_QWEN3_MOE, "qwen3_moe", "qwen3vlmoe", [24, 20, 20]),
}
