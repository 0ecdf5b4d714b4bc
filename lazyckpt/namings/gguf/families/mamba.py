"""The GGUF records of Mamba, and of the models that mix its layers with attention."""

from dataclasses import replace
from typing import Any

from lazyckpt.architectures.settings import BLOCK_LETTERS
from lazyckpt.architectures.settings_rules import FULL_ATTENTION
from lazyckpt.namings.arrangements import Arrangement, Decay, RotaryHalves, Squeezed, Undone
from lazyckpt.namings.checked import Settings
from lazyckpt.namings.gguf import keys, rope, rules
from lazyckpt.namings.gguf.keys import LINEAR_ATTENTION, in_layers
from lazyckpt.namings.gguf.record import Derived, GgufArchitecture, Key, Limit
from lazyckpt.namings.gguf.rules import flagged, mlp, norms, only, renamed, weights
from lazyckpt.namings.naming import WeightRule

_INNER = "ssm.inner_size"
_RMS_EPSILON = "attention.layer_norm_rms_epsilon"
_BACKBONE = rules.outer_weights("backbone.embeddings", "backbone.norm_f")
_ONLY_HOW = ("*chunk_size", "use_*mambapy", "use_associative_scan", "use_mamba_kernels", "num_logits_to_keep")
_INERT = (
    *_ONLY_HOW,
    *(f"time_step_{name}" for name in ("scale", "min", "max", "init_scheme", "floor")),
    "rescale_prenorm_residual",
    "residual_in_fp32",
)
"""They choose a kernel or a precision, or concern the initial weights."""
_HYBRID_HEADS: dict[str, Derived] = {keys.KEY_HEADS.gguf: keys.hybrid_key_heads}


def _ssm_keys(*settings: str) -> list[Key]:
    """The keys for the convolution's size, the state's, the rank of the time step or the heads, and any groups."""
    names = ("conv_kernel", "state_size", "time_step_rank", "group_count")
    return [Key(f"ssm.{name}", setting) for name, setting in zip(names, settings, strict=False)]


def _mixer(module: str, kernel: str, state: str, rank: str) -> list[WeightRule]:
    """Maps the weights of a Mamba-1 mixer, which llama.cpp takes to be twice as wide as the hidden state."""
    own = [
        *weights(
            WeightRule("in_proj", "ssm_in", "4*hidden hidden"),
            WeightRule("conv1d", "ssm_conv1d", f"2*hidden 1 {kernel}", lambda settings: Squeezed()),
            WeightRule("x_proj", "ssm_x", f"{rank}+2*{state} 2*hidden"),
            WeightRule("dt_proj", "ssm_dt", f"2*hidden {rank}"),
            WeightRule("out_proj", "ssm_out", "hidden 2*hidden"),
        ),
        WeightRule("conv1d.bias", "ssm_conv1d.bias", "2*hidden"),
        WeightRule("dt_proj.bias", "ssm_dt.bias", "2*hidden"),
        WeightRule("A_log", "ssm_a", f"2*hidden {state}", lambda settings: Decay()),
        WeightRule("D", "ssm_d", "2*hidden"),
    ]
    return [rule.under(f"{module}.", "") for rule in own]


def _usual_rank(settings: Settings) -> int:
    return -(-settings.count("hidden_size") // 16)


def _quotient(dividend: str, divisor: str) -> Derived:
    return lambda stated: stated.count(dividend) // stated.count(divisor)


_MAMBA = GgufArchitecture(
    "mamba",
    "MambaForCausalLM",
    [*norms(attn_norm="norm"), *_mixer("mixer", "conv_kernel", "state_size", "time_step_rank")],
    _ssm_keys("conv_kernel", "state_size", "time_step_rank"),
    common_keys=(
        Key("block_count", "num_hidden_layers"),
        Key("embedding_length", "hidden_size"),
        Key(_RMS_EPSILON, "layer_norm_epsilon", float),
        Key("vocab_size", "vocab_size"),
    ),
    outer=_BACKBONE,
    layers="backbone.layers",
    respelled=lambda stated: {
        "num_attention_heads": 1,
        "max_position_embeddings": 2**20,  # It has no limit, and llama.cpp needs one.
        **({"time_step_rank": _usual_rank(stated)} if stated["time_step_rank"] in (None, "auto") else {}),
    },
    implied={"intermediate_size": keys.size("expand*hidden")},
    derived={
        "context_length": keys.size("max_position_embeddings"),
        **dict.fromkeys((keys.WIDTH.gguf, "attention.head_count"), keys.constant(0)),
        **dict.fromkeys((keys.KEY_HEADS.gguf, "attention.key_length", "attention.value_length"), keys.constant(None)),
        _INNER: keys.size("2*hidden"),
        "ssm.dt_b_c_rms": lambda settings: settings["model_type"] == "falcon_mamba",
    },
    limits=[
        Limit(
            "intermediate_size",
            "(by default expand times hidden_size) of twice hidden_size",
            lambda settings: settings["intermediate_size"] == 2 * settings["hidden_size"],
        )
    ],
    inert=(*_INERT, "expand"),
    unread=("context_length",),
    ropes=(),
)


def _has_alike_epsilons(settings: Settings) -> bool:
    epsilons = {settings.number("mixer_rms_eps"), settings.number("layer_norm_epsilon")}
    return len(epsilons) == 1 or max(epsilons) <= 1e-5


_FALCON_MAMBA = replace(
    _MAMBA,
    model_class="FalconMambaForCausalLM",
    recovered={"mixer_rms_eps": lambda stated: stated[_RMS_EPSILON] if stated.number(_RMS_EPSILON) > 1e-5 else 1e-6},
    limits=[
        *_MAMBA.limits,
        Limit("mixer_rms_eps", "equal to layer_norm_epsilon, or both at most 1e-5", _has_alike_epsilons),
    ],
    inert=(*_MAMBA.inert, "mixer_rms_eps"),
)
_MAMBA2 = replace(
    _MAMBA,
    name="mamba2",
    model_class="Mamba2ForCausalLM",
    rules=[
        *norms(attn_norm="norm"),
        *rules.mamba2(
            "mixer",
            heads="num_heads",
            head_size="head_dim",
            groups="n_groups",
            state="state_size",
            kernel="conv_kernel",
            has_bias="use_conv_bias",
        ),
    ],
    keys=_ssm_keys("conv_kernel", "state_size", "num_heads", "n_groups"),
    implied={},
    derived={**_MAMBA.derived, _INNER: keys.size("num_heads*head_dim"), "ssm.dt_b_c_rms": keys.constant(None)},
    recovered={"head_dim": _quotient(_INNER, "ssm.time_step_rank"), "expand": _quotient(_INNER, "embedding_length")},
    limits=(),
    inert=(*_INERT, "time_step_rank"),
)


def _periodic(settings: Settings, kind: str) -> list[bool]:
    """For each layer of a Jamba, whether its `attn` or `expert` period and offset choose it."""
    period, offset = settings.count(f"{kind}_layer_period"), settings.count(f"{kind}_layer_offset", least=0)
    return [layer % period == offset for layer in keys.layer_numbers(settings)]


def _period_and_offset(kind: str, chosen: Derived) -> dict[str, Derived]:
    """Recovers a Jamba's period and offset from a function that tells which of a GGUF's layers they choose."""

    def first_two(stated: Settings) -> list[int]:
        count = stated.count("block_count")
        numbers = [layer for layer, is_chosen in enumerate(chosen(stated)) if is_chosen] or [count]
        return [*numbers, numbers[0] + count + 1][:2]

    return {
        f"{kind}_layer_offset": lambda stated: first_two(stated)[0],
        f"{kind}_layer_period": lambda stated: first_two(stated)[1] - first_two(stated)[0],
    }


def _has_experts(settings: Settings, layer: int) -> bool:
    return settings["experts"] > 1 and _periodic(settings, "expert")[layer]


_BLOCK_NORMS = norms(attn_norm="input_layernorm", ffn_norm="pre_ff_layernorm")
_JAMBA = GgufArchitecture(
    "jamba",
    "JambaForCausalLM",
    [
        *_BLOCK_NORMS,
        *only(in_layers(FULL_ATTENTION), rules.ATTENTION),
        *only(
            in_layers(LINEAR_ATTENTION),
            [
                *_mixer("mamba", "mamba_d_conv", "mamba_d_state", "mamba_dt_rank"),
                *norms(shape="mamba_dt_rank", ssm_dt_norm="mamba.dt_layernorm"),
                *norms(shape="mamba_d_state", ssm_b_norm="mamba.b_layernorm", ssm_c_norm="mamba.c_layernorm"),
            ],
        ),
        *only(_has_experts, renamed(rules.experts("mlp.router", "intermediate_size"), mlp="feed_forward")),
        *only(lambda settings, layer: not _has_experts(settings, layer), mlp("feed_forward")),
    ],
    (keys.WIDTH, *keys.EXPERTS[:2], *_ssm_keys("mamba_d_conv", "mamba_d_state", "mamba_dt_rank")),
    outer=rules.outer_weights(norm="model.final_layernorm"),
    respelled=lambda stated: {
        "layer_types": [FULL_ATTENTION if attends else LINEAR_ATTENTION for attends in _periodic(stated, "attn")],
        **({"mamba_dt_rank": _usual_rank(stated)} if stated["mamba_dt_rank"] in (None, "auto") else {}),
    },
    derived={**_HYBRID_HEADS, _INNER: keys.size("2*hidden")},
    recovered={
        "num_key_value_heads": keys.most_key_heads,
        **_period_and_offset("attn", lambda stated: keys.counts_by_layer(stated, keys.KEY_HEADS.gguf)),
        **_period_and_offset("expert", lambda stated: keys.has_tensor(stated, "ffn_gate_inp.weight")),
    },
    fixed=keys.HEADS_FILL_WIDTH,
    limits=[
        keys.both_kinds(FULL_ATTENTION)._replace(
            setting="attn_layer_offset",
            needed="and attn_layer_period that choose some of num_hidden_layers, but not all",
        )
    ],
    inert=(*_ONLY_HOW, "*_layer_period", "*_layer_offset"),  # The layers that they choose are what comes back.
    ropes=(),
)


def _bamba_respelled(stated: Settings) -> dict[str, Any]:
    chosen = stated["attn_layer_indices"] or []
    if not isinstance(chosen, list):
        raise stated.unexpected("attn_layer_indices", "a list")
    kinds = [FULL_ATTENTION if layer in chosen else LINEAR_ATTENTION for layer in keys.layer_numbers(stated)]
    head_size = rules.size_of("mamba_expand*hidden", stated) // stated.count("mamba_n_heads")
    # transformers overwrites this key, though not the one among `rope_parameters`.
    return {"layer_types": kinds, "mamba_d_head": head_size, "partial_rotary_factor": 0.5}


def _rotated_pairs(settings: Settings) -> Arrangement:
    return Undone(RotaryHalves(settings.count("head_dim"), rope.rotated_width(settings, _BAMBA)))


_BAMBA = GgufArchitecture(
    "granitehybrid",
    "BambaForCausalLM",
    [
        *_BLOCK_NORMS,
        *only(
            in_layers(FULL_ATTENTION),
            [*(rule._replace(arrangement=_rotated_pairs) for rule in rules.QKV[:2]), *rules.ATTENTION[2:]],
        ),
        *only(
            in_layers(LINEAR_ATTENTION),
            rules.mamba2(
                "mamba",
                heads="mamba_n_heads",
                head_size="mamba_d_head",
                groups="mamba_n_groups",
                state="mamba_d_state",
                kernel="mamba_d_conv",
                has_bias="mamba_conv_bias",
            ),
        ),
        *mlp("feed_forward"),
    ],
    (*keys.DENSE, *_ssm_keys("mamba_d_conv", "mamba_d_state", "mamba_n_heads", "mamba_n_groups")),
    outer=_JAMBA.outer,
    respelled=_bamba_respelled,
    derived={**_HYBRID_HEADS, _INNER: keys.size("2*hidden"), "rope.scaling.finetuned": lambda settings: True},
    recovered={
        "num_key_value_heads": keys.most_key_heads,
        "attn_layer_indices": lambda stated: [
            layer for layer, kind in enumerate(keys.hybrid_types(stated)) if kind == FULL_ATTENTION
        ],
    },
    fixed={"mamba_expand": 2},
    limits=[
        keys.both_kinds(FULL_ATTENTION)._replace(
            setting="attn_layer_indices", needed="that choose some of num_hidden_layers, but not all"
        )
    ],
    inert=(*_ONLY_HOW, "attn_layer_indices"),
    rotates_part=True,
)

_BLOCKS = "layers_block_type"
_OLDER_NAMES = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_dt_limit": "time_step_limit",
    "mamba_conv_bias": "use_conv_bias",
}


def _nemotron_respelled(stated: Settings) -> dict[str, Any]:
    """Takes the kinds of layers from a list or from letters, and their number from that."""
    kinds = stated.get("layer_types") or stated[_BLOCKS]
    if kinds is None:
        if stated["hybrid_override_pattern"] is not None:  # Valid letters have been read already.
            raise stated.unexpected("hybrid_override_pattern", f"letters among {''.join(BLOCK_LETTERS)}")
        kinds = [BLOCK_LETTERS[letter] for letter in "ME*-"]
    if not isinstance(kinds, list) or any(kind not in BLOCK_LETTERS.values() for kind in kinds):
        raise stated.unexpected(_BLOCKS, f"a list of {', '.join(BLOCK_LETTERS.values())}, or hybrid_override_pattern")
    newer = {name: stated[older] for older, name in _OLDER_NAMES.items() if stated[older] is not None}
    return {**newer, _BLOCKS: kinds, "layer_types": kinds, "num_hidden_layers": len(kinds)}


def _letters(stated: Settings) -> str:
    """A Nemotron-H GGUF's `hybrid_override_pattern`. A layer with neither key heads nor an MLP is a Mamba layer."""
    sizes = (keys.counts_by_layer(stated, key.gguf) for key in (keys.KEY_HEADS, keys.WIDTH))
    forward = "E" if stated.get("expert_count") else "-"
    return "".join(forward if width else "*" if heads else "M" for heads, width in zip(*sizes, strict=True))


def _widths(kind: str, setting: str) -> Derived:
    return lambda settings: [settings.count(setting) * chosen for chosen in keys.layers_of_kind(settings, kind)]


def _up_and_down(module: str, ending: str, width: str, outside: str = "hidden") -> list[WeightRule]:
    return weights(
        WeightRule(f"{module}.up_proj", f"ffn_up{ending}", f"{width} {outside}"),
        WeightRule(f"{module}.down_proj", f"ffn_down{ending}", f"{outside} {width}"),
    )


_NEMOTRON_MIXERS = [
    *norms(attn_norm="norm"),
    *only(in_layers(FULL_ATTENTION), renamed(rules.PAIRED_ATTENTION, self_attn="mixer")),
    *only(
        in_layers(LINEAR_ATTENTION),
        rules.mamba2(
            "mixer",
            heads="mamba_num_heads",
            head_size="mamba_head_dim",
            groups="n_groups",
            state="ssm_state_size",
            kernel="conv_kernel",
            has_bias="use_conv_bias",
        ),
    ),
]
_NEMOTRON_INERT = (
    *_INERT,
    *_OLDER_NAMES,
    "mamba_dt_*",
    "*expand",
    "*hybrid_override_pattern",
    "mtp_*",
    "sliding_window",
)
_NEMOTRON_EXPERT_KEYS = (
    *(key for key in keys.ROUTED_EXPERTS if key.setting not in ("n_shared_experts", "first_k_dense_replace")),
    Key(keys.SHARED_WIDTH, "moe_shared_expert_intermediate_size"),
    Key("moe_latent_size", "moe_latent_size", is_nullable=True),
)
_NEMOTRON_H = GgufArchitecture(
    "nemotron_h",
    "NemotronHForCausalLM",
    [*_NEMOTRON_MIXERS, *only(in_layers("mlp"), _up_and_down("mixer", "", "intermediate_size"))],
    (*keys.HEADS, *_ssm_keys("conv_kernel", "ssm_state_size", "mamba_num_heads", "n_groups")),
    common_keys=keys.layer_norm_keys("layer_norm_epsilon"),
    outer=_BACKBONE,
    layers="backbone.layers",
    respelled=_nemotron_respelled,
    derived={
        **_HYBRID_HEADS,
        keys.WIDTH.gguf: _widths("mlp", "intermediate_size"),
        _INNER: keys.size("mamba_num_heads*mamba_head_dim"),
        _RMS_EPSILON: lambda settings: settings.number("layer_norm_epsilon"),
    },
    recovered={
        "hybrid_override_pattern": _letters,
        "num_key_value_heads": keys.most_key_heads,
        "intermediate_size": lambda stated: max(1, *keys.counts_by_layer(stated, keys.WIDTH.gguf)),
        "mamba_head_dim": _quotient(_INNER, "ssm.time_step_rank"),
    },
    limits=[keys.both_kinds(FULL_ATTENTION, _BLOCKS), keys.both_kinds(LINEAR_ATTENTION, _BLOCKS)],
    inert=(*_NEMOTRON_INERT, "intermediate_size", *(key.setting for key in _NEMOTRON_EXPERT_KEYS)),
    unread=("rope.*", "expert_shared_count"),
    ropes=(),
    aliases={"model.": "backbone.", ".embedding.": ".embeddings."},
)
_NEMOTRON_EXPERTS = [
    WeightRule("mixer.gate.weight", "ffn_gate_inp.weight", "experts hidden"),
    WeightRule("mixer.gate.e_score_correction_bias", "exp_probs_b.bias", "experts"),
    *_up_and_down("mixer.experts.{expert}", "_exps", "moe_intermediate_size", "expert_inputs"),
    *_up_and_down("mixer.shared_experts", "_shexp", "moe_shared_expert_intermediate_size"),
    *only(
        flagged("moe_latent_size"),
        weights(
            WeightRule("mixer.fc1_latent_proj", "ffn_latent_down", "moe_latent_size hidden"),
            WeightRule("mixer.fc2_latent_proj", "ffn_latent_up", "hidden moe_latent_size"),
        ),
    ),
]
_NEMOTRON_H_MOE = replace(
    _NEMOTRON_H,
    name="nemotron_h_moe",
    rules=[*_NEMOTRON_MIXERS, *only(in_layers("moe"), _NEMOTRON_EXPERTS)],
    keys=(*_NEMOTRON_H.keys, *_NEMOTRON_EXPERT_KEYS),
    implied={"expert_inputs": lambda settings: settings.get("moe_latent_size") or settings.get("hidden_size")},
    derived={**_NEMOTRON_H.derived, keys.WIDTH.gguf: _widths("moe", "moe_intermediate_size")},
    limits=[*_NEMOTRON_H.limits, Limit(_BLOCKS, "without mlp beside moe", lambda model: "mlp" not in model[_BLOCKS])],
    inert=(*_NEMOTRON_INERT, "intermediate_size"),
    applies=lambda settings: "moe" in settings[_BLOCKS],
    otherwise=_NEMOTRON_H,
)

RECORDS = {
    "mamba": _MAMBA,
    "falcon_mamba": _FALCON_MAMBA,
    "mamba2": _MAMBA2,
    "jamba": _JAMBA,
    "bamba": _BAMBA,
    "nemotron_h": _NEMOTRON_H_MOE,
}
