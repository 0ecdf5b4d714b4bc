"""The rules for the weights of common parts (norms, attention, MLPs, experts), which the GGUF records combine."""

import math
from collections.abc import Iterable

from lazyckpt.namings.arrangements import (
    Alternating,
    Arrangement,
    Chained,
    Decay,
    Halves,
    InputsLast,
    LatentHeads,
    PlusOne,
    Regrouped,
    Reshaped,
    RotaryPairs,
    Squeezed,
)
from lazyckpt.namings.checked import Settings
from lazyckpt.namings.naming import Condition, WeightRule

GGUF_EMBEDDING = "token_embd.weight"
GGUF_HEAD = "output.weight"


SIZES = {
    "hidden": "hidden_size",
    "queries": "num_attention_heads*head_dim",
    "keys": "num_key_value_heads*head_dim",
    "joined_attention": "queries+2*keys",
    "gate_and_up": "2*intermediate_size",
    "shared_experts": "moe_intermediate_size*n_shared_experts",
    "latent_key_width": "qk_nope_head_dim+qk_rope_head_dim",
    "latent_queries": "num_attention_heads*latent_key_width",
    "latent_cache": "kv_lora_rank+qk_rope_head_dim",
    "latent_head": "qk_nope_head_dim+v_head_dim",
    "latent_heads": "num_attention_heads*latent_head",
    "latent_values": "num_attention_heads*v_head_dim",
    "linear_keys": "linear_num_key_heads*linear_key_head_dim",
    "linear_values": "linear_num_value_heads*linear_value_head_dim",
    "linear_channels": "2*linear_keys+linear_values",
}
"""Short names for the axis lengths that several rules use."""


def size_of(axis: str, settings: Settings) -> int:
    """Computes an axis length that is written as a sum of products of settings, such as `queries+2*keys`."""

    def factor(name: str) -> int:
        if name.isdecimal():
            return int(name)
        return size_of(SIZES[name], settings) if name in SIZES else settings.count(name)

    return sum(math.prod(map(factor, term.split("*"))) for term in axis.split("+"))


def flagged(name: str, *, wanted: bool = True) -> Condition:
    """A condition for a weight rule: that a config setting is true, or with `wanted=False` that it is not."""
    return lambda settings, layer: bool(settings.get(name)) == wanted


def only(condition: Condition, rules: Iterable[WeightRule]) -> list[WeightRule]:
    """Limits tensor-name mapping rules to the layers for which `condition` holds, such as the MoE layers."""

    def both(first: Condition) -> Condition:
        return lambda settings, layer: condition(settings, layer) and first(settings, layer)

    return [rule._replace(when=both(rule.when)) for rule in rules]


def weights(*rules: WeightRule) -> list[WeightRule]:
    """Appends `.weight` to the transformers name and the GGUF name of each name-mapping rule."""
    return [
        rule._replace(name=f"{rule.name}.weight", stored=" ".join(f"{name}.weight" for name in rule.stored.split()))
        for rule in rules
    ]


def biases(rules: Iterable[WeightRule]) -> list[WeightRule]:
    """Derives the transformers-to-GGUF name mappings of biases from those of their weights."""

    def of_bias(name: str) -> str:
        return name.replace(".weight", ".bias")

    return [
        rule._replace(name=of_bias(rule.name), stored=of_bias(rule.stored), shape=rule.shape.split()[0])
        for rule in rules
    ]


def norms(*, plus_one: bool = False, shape: str = "hidden", **names: str) -> list[WeightRule]:
    """Maps norm weights between transformers and GGUF names, given as in `attn_norm="input_layernorm"`."""
    arrangement = PlusOne() if plus_one else Arrangement()
    return weights(*(WeightRule(name, gguf, shape, lambda settings: arrangement) for gguf, name in names.items()))


def layer_norms(*, plus_one: bool = False, **names: str) -> list[WeightRule]:
    """Maps LayerNorms' weights and biases between transformers and GGUF names, given as in `attn_norm="ln_1"`."""
    return [*norms(plus_one=plus_one, shape="hidden", **names), *biases(norms(plus_one=False, **names))]


def head_norms(query: str = "q_norm", key: str = "k_norm", *, plus_one: bool = False) -> list[WeightRule]:
    """The GGUF naming rules for the query and key norms of attention (QK-norm)."""
    return norms(plus_one=plus_one, shape="head_dim", attn_q_norm=f"self_attn.{query}", attn_k_norm=f"self_attn.{key}")


def renamed(rules: Iterable[WeightRule], **modules: str) -> list[WeightRule]:
    """Copies name-mapping rules for a model whose modules have other names in transformers: `o_proj="dense"`."""
    return [rule._replace(name=".".join(modules.get(part, part) for part in rule.name.split("."))) for rule in rules]


def halves(settings: Settings) -> Arrangement:
    """The arrangement of a joined gate and up projection that GGUF stores as two tensors."""
    return Halves()


def _rotary_pairs(settings: Settings) -> Arrangement:
    if settings.count("head_dim") % 2:
        raise settings.unexpected("head_dim", "an even number")
    return RotaryPairs(settings["head_dim"])


def outer_weights(
    embedding: str = "model.embed_tokens", norm: str = "model.norm", head: str = "lm_head", *, plus_one: bool = False
) -> list[WeightRule]:
    """Maps the embedding, the final norm and the output head from these transformers modules to GGUF names."""
    return [
        WeightRule(f"{embedding}.weight", GGUF_EMBEDDING, "vocab_size hidden"),
        *norms(plus_one=plus_one, output_norm=norm),
        WeightRule(f"{head}.weight", GGUF_HEAD, "vocab_size hidden"),
    ]


def mlp(module: str = "mlp", ending: str = "", width: str = "intermediate_size") -> list[WeightRule]:
    """Maps a gated MLP's gate, up and down weights to GGUF names. `ending` is a suffix there, such as `_exps`."""
    return weights(
        WeightRule(f"{module}.gate_proj", f"ffn_gate{ending}", f"{width} hidden"),
        WeightRule(f"{module}.up_proj", f"ffn_up{ending}", f"{width} hidden"),
        WeightRule(f"{module}.down_proj", f"ffn_down{ending}", f"hidden {width}"),
    )


def plain_mlp(up: str = "up_proj", down: str = "down_proj", width: str = "intermediate_size") -> list[WeightRule]:
    """Maps the two weights of an MLP without a gate to GGUF names."""
    return weights(
        WeightRule(f"mlp.{up}", "ffn_up", f"{width} hidden"), WeightRule(f"mlp.{down}", "ffn_down", f"hidden {width}")
    )


def experts(router: str = "mlp.gate", width: str = "moe_intermediate_size") -> list[WeightRule]:
    """Maps a router and its experts, each a gated MLP of its own in transformers, to GGUF's stacks."""
    return [
        *weights(WeightRule(router, "ffn_gate_inp", "experts hidden")),
        *mlp("mlp.experts.{expert}", "_exps", width),
    ]


def mamba2(
    module: str, *, heads: str, head_size: str, groups: str, state: str, kernel: str, has_bias: str
) -> list[WeightRule]:
    """Maps a Mamba-2 mixer's weights to GGUF names. The keywords name the settings that give its sizes."""
    inner = f"{heads}*{head_size}"
    channels = f"{inner}+2*{groups}*{state}"

    def column(settings: Settings) -> Arrangement:
        return Reshaped((settings.count(heads),), (settings.count(heads), 1))

    def by_group(settings: Settings) -> Arrangement:
        width = size_of(inner, settings)
        return Reshaped((width,), (settings.count(groups), width // settings.count(groups)))

    return [
        *weights(
            WeightRule(f"{module}.in_proj", "ssm_in", f"{inner}+{channels}+{heads} hidden"),
            WeightRule(f"{module}.conv1d", "ssm_conv1d", f"{channels} 1 {kernel}", lambda settings: Squeezed()),
            WeightRule(f"{module}.norm", "ssm_norm", inner, by_group),
            WeightRule(f"{module}.out_proj", "ssm_out", f"hidden {inner}"),
        ),
        WeightRule(f"{module}.conv1d.bias", "ssm_conv1d.bias", channels, when=flagged(has_bias)),
        WeightRule(f"{module}.dt_bias", "ssm_dt.bias", heads),
        WeightRule(f"{module}.A_log", "ssm_a", heads, lambda settings: Chained(Decay(), column(settings))),
        WeightRule(f"{module}.D", "ssm_d", heads, column),
    ]


USUAL_NORMS = norms(attn_norm="input_layernorm", ffn_norm="post_attention_layernorm")
POST_ATTENTION_NORMS = norms(attn_norm="input_layernorm", post_attention_norm="post_attention_layernorm")
WHOLE_QK_NORMS = [
    *norms(shape="queries", attn_q_norm="self_attn.q_norm"),
    *norms(shape="keys", attn_k_norm="self_attn.k_norm"),
]
QKV = weights(
    WeightRule("self_attn.q_proj", "attn_q", "queries hidden"),
    WeightRule("self_attn.k_proj", "attn_k", "keys hidden"),
    WeightRule("self_attn.v_proj", "attn_v", "keys hidden"),
)
OUTPUT = weights(WeightRule("self_attn.o_proj", "attn_output", "hidden queries"))
ATTENTION = [*QKV, *OUTPUT]
PAIRED_ATTENTION = [*(rule._replace(arrangement=_rotary_pairs) for rule in QKV[:2]), QKV[2], *OUTPUT]
GATED_ATTENTION = [QKV[0]._replace(shape="2*queries hidden"), *ATTENTION[1:], *head_norms(plus_one=True)]
JOINED_QKV = weights(WeightRule("self_attn.qkv_proj", "attn_qkv", "joined_attention hidden"))
JOINED_MLP = weights(
    WeightRule("mlp.gate_up_proj", "ffn_up", "gate_and_up hidden"),
    WeightRule("mlp.down_proj", "ffn_down", "hidden intermediate_size"),
)

EXPERTS = experts()
STACKED_EXPERTS = [
    WeightRule(
        "mlp.experts.gate_up_proj",
        "ffn_gate_exps.weight ffn_up_exps.weight",
        "experts 2*moe_intermediate_size hidden",
        halves,
    ),
    WeightRule("mlp.experts.down_proj", "ffn_down_exps.weight", "experts hidden moe_intermediate_size"),
]
"""For the model types whose experts transformers loads only as stacks."""
NUMBERED_EXPERTS = weights(
    WeightRule("block_sparse_moe.gate", "ffn_gate_inp", "experts hidden"),
    WeightRule("block_sparse_moe.experts.{expert}.w1", "ffn_gate_exps", "intermediate_size hidden"),
    WeightRule("block_sparse_moe.experts.{expert}.w3", "ffn_up_exps", "intermediate_size hidden"),
    WeightRule("block_sparse_moe.experts.{expert}.w2", "ffn_down_exps", "hidden intermediate_size"),
)
GATED_SHARED_EXPERT = [
    *mlp("mlp.shared_expert", "_shexp", "shared_expert_intermediate_size"),
    *weights(WeightRule("mlp.shared_expert_gate", "ffn_gate_inp_shexp", "1 hidden")),
]
LATE_EXPERTS = [
    *only(lambda settings, layer: layer < settings.count("first_k_dense_replace", least=0), mlp()),
    *only(
        lambda settings, layer: layer >= settings["first_k_dense_replace"],
        [
            *EXPERTS,
            WeightRule("mlp.gate.e_score_correction_bias", "exp_probs_b.bias", "experts"),
            *mlp("mlp.shared_experts", "_shexp", "shared_experts"),
        ],
    ),
]
_ROUTER = weights(WeightRule("mlp.router", "ffn_gate_inp", "experts hidden"))
INTERLEAVED_EXPERTS = [
    *_ROUTER,
    *biases(_ROUTER),
    WeightRule(
        "mlp.experts.gate_up_proj",
        "ffn_gate_exps.weight ffn_up_exps.weight",
        "experts hidden gate_and_up",
        lambda settings: Chained(InputsLast(), Alternating()),
    ),
    WeightRule(
        "mlp.experts.gate_up_proj_bias",
        "ffn_gate_exps.bias ffn_up_exps.bias",
        "experts gate_and_up",
        lambda settings: Alternating(),
    ),
    WeightRule(
        "mlp.experts.down_proj",
        "ffn_down_exps.weight",
        "experts intermediate_size hidden",
        lambda settings: InputsLast(),
    ),
    WeightRule("mlp.experts.down_proj_bias", "ffn_down_exps.bias", "experts hidden"),
]

LATENT_ATTENTION = weights(
    WeightRule("self_attn.q_proj", "attn_q", "latent_queries hidden", when=flagged("q_lora_rank", wanted=False)),
    WeightRule("self_attn.q_a_proj", "attn_q_a", "q_lora_rank hidden", when=flagged("q_lora_rank")),
    WeightRule("self_attn.q_a_layernorm", "attn_q_a_norm", "q_lora_rank", when=flagged("q_lora_rank")),
    WeightRule("self_attn.q_b_proj", "attn_q_b", "latent_queries q_lora_rank", when=flagged("q_lora_rank")),
    WeightRule("self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa", "latent_cache hidden"),
    WeightRule("self_attn.kv_a_layernorm", "attn_kv_a_norm", "kv_lora_rank"),
    WeightRule(
        "self_attn.kv_b_proj",
        "attn_k_b attn_v_b",
        "latent_heads kv_lora_rank",
        lambda settings: LatentHeads(settings.count("qk_nope_head_dim"), settings.count("v_head_dim")),
    ),
    WeightRule("self_attn.o_proj", "attn_output", "hidden latent_values"),
)


def _value_heads(settings: Settings, *, is_wide: bool = True, axis: int = 0, after_keys: bool = False) -> Arrangement:
    """Reorders linear attention's value heads from transformers' order (grouped by key head) to llama.cpp's (tiled)."""
    groups = settings.count("linear_num_key_heads")
    each, rest = divmod(settings.count("linear_num_value_heads"), groups)
    if rest:
        raise settings.unexpected("linear_num_value_heads", "a multiple of linear_num_key_heads")
    width = settings.count("linear_value_head_dim") if is_wide else 1
    return Regrouped(groups, each, width, axis, 2 * size_of("linear_keys", settings) if after_keys else 0)


def _channels(settings: Settings) -> Arrangement:
    return _value_heads(settings, after_keys=True)


def _gates(settings: Settings) -> Arrangement:
    return _value_heads(settings, is_wide=False)


LINEAR_ATTENTION = [
    *weights(
        WeightRule("linear_attn.in_proj_qkv", "attn_qkv", "linear_channels hidden", _channels),
        WeightRule("linear_attn.in_proj_z", "attn_gate", "linear_values hidden", _value_heads),
        WeightRule("linear_attn.in_proj_a", "ssm_alpha", "linear_num_value_heads hidden", _gates),
        WeightRule("linear_attn.in_proj_b", "ssm_beta", "linear_num_value_heads hidden", _gates),
        WeightRule(
            "linear_attn.conv1d",
            "ssm_conv1d",
            "linear_channels 1 linear_conv_kernel_dim",
            lambda settings: Chained(Squeezed(), _channels(settings)),
        ),
        WeightRule("linear_attn.norm", "ssm_norm", "linear_value_head_dim"),
        WeightRule(
            "linear_attn.out_proj", "ssm_out", "hidden linear_values", lambda model: _value_heads(model, axis=1)
        ),
    ),
    WeightRule("linear_attn.dt_bias", "ssm_dt.bias", "linear_num_value_heads", _gates),
    WeightRule("linear_attn.A_log", "ssm_a", "linear_num_value_heads", lambda model: Chained(Decay(), _gates(model))),
]
