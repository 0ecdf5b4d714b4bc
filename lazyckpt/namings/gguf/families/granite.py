"""The GGUF records of IBM's Granite models, some of whose layers are Mamba-2 in place of attention."""

from dataclasses import replace

from lazyckpt.namings.checked import Settings
from lazyckpt.namings.gguf import keys, rules
from lazyckpt.namings.gguf.families.llama import LLAMA
from lazyckpt.namings.gguf.record import Derived, GgufArchitecture, Key, Limit
from lazyckpt.namings.gguf.rules import (
    biases,
    flagged,
    only,
    weights,
)
from lazyckpt.namings.naming import WeightRule

_KEY_HEADS = keys.KEY_HEADS.gguf
_HAS_ROPE = "rope.scaling.finetuned"  # llama.cpp borrows this key for whether a Granite has RoPE at all.
_SHARED_WIDTH = Key(keys.SHARED_WIDTH, "shared_intermediate_size", absent=0)
_MULTIPLIERS = (
    Key("attention.scale", "attention_multiplier", float),
    Key("embedding_scale", "embedding_multiplier", float),
    Key("residual_scale", "residual_multiplier", float),
    Key("logit_scale", "logits_scaling", float),
)
_ATTENTION = [*rules.PAIRED_ATTENTION, *only(flagged("attention_bias"), biases(rules.PAIRED_ATTENTION))]
_EXPERTS = weights(
    WeightRule("block_sparse_moe.router.layer", "ffn_gate_inp", "experts hidden"),
    WeightRule(
        "block_sparse_moe.input_linear", "ffn_gate_exps ffn_up_exps", "experts gate_and_up hidden", rules.halves
    ),
    WeightRule("block_sparse_moe.output_linear", "ffn_down_exps", "experts hidden intermediate_size"),
)
_AS_LOADED = {
    ".experts.gate_up_proj": ".input_linear.weight",
    ".experts.down_proj": ".output_linear.weight",
    ".router.weight": ".router.layer.weight",
}


def _shared_mlp(ending: str) -> list[WeightRule]:
    """The rules for Granite's `shared_mlp`. `ending` follows each GGUF name: `_shexp` beside experts, else nothing."""
    gate_and_up = f"ffn_gate{ending} ffn_up{ending}"
    return weights(
        WeightRule("shared_mlp.input_linear", gate_and_up, "2*shared_intermediate_size hidden", rules.halves),
        WeightRule("shared_mlp.output_linear", f"ffn_down{ending}", "hidden shared_intermediate_size"),
    )


_GRANITE = replace(
    LLAMA,
    name="granite",
    model_class="GraniteForCausalLM",
    keys=(*keys.DENSE, *_MULTIPLIERS),
    ropes=("default", "linear", "yarn"),
)
_GRANITE_MOE = GgufArchitecture(
    "granitemoe",
    "GraniteMoeForCausalLM",
    [*rules.USUAL_NORMS, *_ATTENTION, *_EXPERTS],
    (*keys.DENSE, *_MULTIPLIERS, *keys.LOCAL_EXPERTS),
    flags={"attention_bias": "attn_q.bias"},
    aliases=_AS_LOADED,
)
_GRANITE_MOE_SHARED = replace(
    _GRANITE_MOE,
    model_class="GraniteMoeSharedForCausalLM",
    rules=[*_GRANITE_MOE.rules, *only(flagged("shared_intermediate_size"), _shared_mlp("_shexp"))],
    keys=(*_GRANITE_MOE.keys, _SHARED_WIDTH),
)

_MAMBA_KEYS = (
    Key("ssm.conv_kernel", "mamba_d_conv"),
    Key("ssm.state_size", "mamba_d_state"),
    Key("ssm.group_count", "mamba_n_groups"),
    Key("ssm.time_step_rank", "mamba_n_heads"),
)
_MAMBA_RULES = rules.mamba2(
    "mamba",
    heads="mamba_n_heads",
    head_size="mamba_d_head",
    groups="mamba_n_groups",
    state="mamba_d_state",
    kernel="mamba_d_conv",
    has_bias="mamba_conv_bias",
)


def _mamba_head_size(settings: Settings) -> int:
    return 2 * settings.count("hidden_size") // settings.count("mamba_n_heads")


def _with_mamba(record: GgufArchitecture, mamba_layers: Derived) -> GgufArchitecture:
    """Derives a hybrid record from one whose layers all attend. `mamba_layers` gives a flag for each layer."""
    others = [rule for rule in record.rules if not rule.name.startswith("self_attn")]
    return replace(
        record,
        name="granitehybrid",
        rules=[
            *others,
            *only(lambda settings, layer: not mamba_layers(settings)[layer], _ATTENTION),
            *only(lambda settings, layer: mamba_layers(settings)[layer], _MAMBA_RULES),
        ],
        keys=(*record.keys, *_MAMBA_KEYS),
        implied={"mamba_d_head": _mamba_head_size},
        derived={
            **record.derived,
            "ssm.inner_size": keys.size("2*hidden"),
            _KEY_HEADS: lambda settings: [
                0 if is_mamba else settings["num_key_value_heads"] for is_mamba in mamba_layers(settings)
            ],
        },
        recovered={
            **record.recovered,
            "num_key_value_heads": lambda stated: keys.most_key_heads(stated) or stated.count("attention.head_count"),
        },
        # transformers normalizes all channels together, and llama.cpp each group alone.
        fixed={
            **record.fixed,
            "mamba_expand": 2,
            "mamba_n_groups": 1,
            "mamba_conv_bias": True,
            "mamba_d_head": _mamba_head_size,
        },
        limits=[*record.limits, keys.both_kinds(keys.LINEAR_ATTENTION)],
        inert=(*(name for name in record.inert if name not in _MAMBA_SETTINGS), "mamba_chunk_size"),
        unread=tuple(name for name in record.unread if name != "ssm.*"),
    )


def _has_experts(settings: Settings) -> bool:
    return settings.count("num_local_experts", least=0) > 0


def _mamba_layers(settings: Settings) -> list[bool]:
    return keys.layers_of_kind(settings, keys.LINEAR_ATTENTION)


_MAMBA_SETTINGS = ("mamba_*", "time_step_limit")
_GRANITE4_MOE = replace(
    _GRANITE_MOE_SHARED,
    model_class="GraniteMoeHybridForCausalLM",
    derived={_HAS_ROPE: lambda settings: settings.get("position_embedding_type") == "rope"},
    recovered={
        "position_embedding_type": lambda stated: "rope" if stated.get(_HAS_ROPE, True) else "nope",
        # The older names, which every release of transformers reads.
        "layer_types": lambda stated: [
            "attention" if count else "mamba" for count in keys.counts_by_layer(stated, _KEY_HEADS)
        ],
    },
    limits=[keys.positive("shared_intermediate_size")],
    inert=("position_embedding_type", *_MAMBA_SETTINGS),
    unread=("ssm.*",),
)
_GRANITE4_DENSE = replace(
    _GRANITE4_MOE,
    name="granite",
    rules=[*rules.USUAL_NORMS, *_ATTENTION, *_shared_mlp("")],
    keys=(Key("feed_forward_length", "shared_intermediate_size"), *keys.HEADS, *_MULTIPLIERS),
    recovered={**_GRANITE4_MOE.recovered, "num_local_experts": keys.constant(0)},
    inert=(*_GRANITE4_MOE.inert, "intermediate_size", "num_experts_per_tok"),
    unread=("ssm.*", _SHARED_WIDTH.gguf),
)
_NEEDS_ROPE = Limit(
    "position_embedding_type",
    "= 'rope' when it has experts, and layer_types has no Mamba layer",
    lambda settings: settings.get("position_embedding_type") == "rope",
)
# Without a Mamba layer, llama.cpp runs it as one of the earlier Granites.
_GRANITE4 = replace(
    _with_mamba(_GRANITE4_MOE, _mamba_layers),
    applies=lambda settings: any(_mamba_layers(settings)) and _has_experts(settings),
    otherwise=replace(
        _with_mamba(_GRANITE4_DENSE, _mamba_layers),
        applies=lambda settings: any(_mamba_layers(settings)),
        otherwise=replace(
            _GRANITE4_MOE, limits=[*_GRANITE4_MOE.limits, _NEEDS_ROPE], applies=_has_experts, otherwise=_GRANITE4_DENSE
        ),
    ),
)

RECORDS = {
    "granite": _GRANITE,
    "granitemoe": _GRANITE_MOE,
    "granitemoeshared": _GRANITE_MOE_SHARED,
    "granitemoehybrid": _GRANITE4,
}
