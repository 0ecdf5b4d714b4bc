"""The GGUF records of decoders that have LayerNorm in place of RMSNorm: GPT-2 and its heirs, and Cohere's."""

from dataclasses import replace

from lazyckpt.namings.arrangements import (
    Arrangement,
    Deinterleaved,
    InputsLast,
)
from lazyckpt.namings.checked import Settings
from lazyckpt.namings.gguf import keys, rules
from lazyckpt.namings.gguf.record import TENSOR_NAMES, GgufArchitecture, Key, Limit
from lazyckpt.namings.gguf.rules import (
    biases,
    flagged,
    layer_norms,
    mlp,
    norms,
    only,
    plain_mlp,
    renamed,
    weights,
)
from lazyckpt.namings.naming import WeightRule

_USUAL_NORMS = layer_norms(attn_norm="input_layernorm", ffn_norm="post_attention_layernorm")
_FOUR_TIMES = {"n_inner": keys.size("4*hidden")}


def _with_biases(layer: list[WeightRule]) -> list[WeightRule]:
    return [*layer, *biases(layer)]


def _outer(
    embedding: str = "model.embed_tokens", norm: str = "model.norm", head: str = "lm_head", *, plus_one: bool = False
) -> list[WeightRule]:
    """Maps the embedding, the final LayerNorm with its bias, and the output head to GGUF names."""
    outer = rules.outer_weights(embedding, norm, head, plus_one=plus_one)
    return [*outer, WeightRule(f"{norm}.bias", "output_norm.bias", "hidden")]


def _by_key_head(settings: Settings) -> Arrangement:
    """Sorts a joined projection that has the queries, key and value of each key head together into Q, K and V."""
    groups, size = settings.count("num_key_value_heads"), settings.count("head_dim")
    return Deinterleaved(groups, (settings.count("num_attention_heads") // groups * size, size, size))


def _neox_matrices(attention: str, width: str) -> list[WeightRule]:
    """The rules for the four matrices of a layer that has GPT-NeoX's names."""
    return [
        *weights(
            WeightRule(f"{attention}.query_key_value", "attn_qkv", "joined_attention hidden", _by_key_head),
            WeightRule(f"{attention}.dense", "attn_output", "hidden hidden"),
        ),
        *plain_mlp("dense_h_to_4h", "dense_4h_to_h", width),
    ]


def _as_conv1d(rule: WeightRule) -> WeightRule:
    """Changes a linear layer's rule to that of transformers' Conv1D, whose weight is `[in, out]`."""
    return rule._replace(shape=" ".join(rule.shape.split()[::-1]), arrangement=lambda settings: InputsLast())


_GPT2_NORMS = layer_norms(attn_norm="ln_1", ffn_norm="ln_2")
_GPT2_MATRICES = [
    *weights(
        WeightRule("attn.c_attn", "attn_qkv", "joined_attention hidden"),
        WeightRule("attn.c_proj", "attn_output", "hidden hidden"),
    ),
    *plain_mlp("c_fc", "c_proj", "n_inner"),
]
_GPT2 = GgufArchitecture(
    "gpt2",
    "GPT2LMHeadModel",
    [*_GPT2_NORMS, *map(_as_conv1d, _GPT2_MATRICES), *biases(_GPT2_MATRICES)],
    [keys.WIDTH._replace(setting="n_inner")],
    keys.layer_norm_keys("layer_norm_epsilon"),
    [
        *_outer("transformer.wte", "transformer.ln_f"),
        WeightRule("transformer.wpe.weight", "position_embd.weight", "max_position_embeddings hidden"),
    ],
    "transformer.h",
    implied=_FOUR_TIMES,
    limits=[keys.gelu("activation_function")],
    inert=("activation_function", "summary_*", "reorder_and_upcast_attn", "*softmax_in_fp32"),
    ropes=(),
)
_GPT_BIGCODE = replace(
    _GPT2,
    name="starcoder",
    model_class="GPTBigCodeForCausalLM",
    rules=[*_GPT2_NORMS, *_with_biases([_GPT2_MATRICES[0]._replace(arrangement=_by_key_head), *_GPT2_MATRICES[1:]])],
    implied={
        **_FOUR_TIMES,
        "num_key_value_heads": lambda settings: 1 if settings.get("multi_query") else settings.count("n_head"),
    },
    recovered={"multi_query": lambda stated: stated.count(keys.KEY_HEADS.gguf) == 1},
)
_GPT_NEOX = GgufArchitecture(
    "gptneox",
    "GPTNeoXForCausalLM",
    [*_USUAL_NORMS, *_with_biases(_neox_matrices("attention", "intermediate_size"))],
    (keys.WIDTH, Key("use_parallel_residual", "use_parallel_residual", bool)),
    keys.layer_norm_keys("layer_norm_eps"),
    _outer("gpt_neox.embed_in", "gpt_neox.final_layer_norm", "embed_out"),
    "gpt_neox.layers",
    limits=[keys.gelu("hidden_act")],
    inert=("hidden_act", "is_decoder"),
    rotates_part=True,
    is_tied=False,
)
_BLOOM = GgufArchitecture(
    "bloom",
    "BloomForCausalLM",
    [*_USUAL_NORMS, *_with_biases(_neox_matrices("self_attention", "4*hidden"))],
    common_keys=keys.layer_norm_keys("layer_norm_epsilon"),
    outer=[
        *_outer("transformer.word_embeddings", "transformer.ln_f"),
        *layer_norms(token_embd_norm="transformer.word_embeddings_layernorm"),
    ],
    layers="transformer.h",
    implied={"max_position_embeddings": lambda settings: settings.get("seq_length", 2048)},
    derived={keys.WIDTH.gguf: keys.size("4*hidden")},
    limits=[
        Limit("n_embed", "= hidden_size", lambda settings: settings.get("n_embed") in (None, settings["hidden_size"]))
    ],
    inert=("slow_but_exact", "n_embed"),
    ropes=(),
)


def _falcon_key_heads(settings: Settings) -> int:
    is_shared = settings.get("multi_query") and not settings.get("new_decoder_architecture")
    return 1 if is_shared else settings.count("num_kv_heads")


def _falcon_norm_count(settings: Settings) -> int:
    return 2 if settings.get("new_decoder_architecture") else 1


def _has_two_norms(settings: Settings, layer: int) -> bool:
    return bool(settings["num_ln_in_parallel_attn"] == 2)


_FALCON = GgufArchitecture(
    "falcon",
    "FalconForCausalLM",
    [
        *only(_has_two_norms, layer_norms(attn_norm="ln_mlp", attn_norm_2="ln_attn")),
        *only(lambda settings, layer: not _has_two_norms(settings, layer), layer_norms(attn_norm="input_layernorm")),
        *_neox_matrices("self_attention", "ffn_hidden_size"),
    ],
    (keys.WIDTH._replace(setting="ffn_hidden_size"), keys.KEY_HEADS._replace(setting="num_kv_heads")),
    keys.layer_norm_keys("layer_norm_epsilon"),
    _outer("transformer.word_embeddings", "transformer.ln_f"),
    "transformer.h",
    implied={"num_key_value_heads": _falcon_key_heads, "num_ln_in_parallel_attn": _falcon_norm_count},
    derived={keys.KEY_HEADS.gguf: _falcon_key_heads},
    # The newer kind of layer can express each of the older ones.
    recovered={
        "new_decoder_architecture": lambda stated: True,
        "num_ln_in_parallel_attn": lambda stated: 1 + ("blk.0.attn_norm_2.weight" in stated[TENSOR_NAMES]),
    },
    fixed={"num_key_value_heads": _falcon_key_heads},
    limits=[keys.gelu("activation")],
    inert=("activation", "multi_query", "new_decoder_architecture", "num_kv_heads", "n_embed"),
    unread=("tensor_data_layout",),
)
_PHI = GgufArchitecture(
    "phi2",
    "PhiForCausalLM",
    [
        *layer_norms(attn_norm="input_layernorm"),
        *_with_biases([*renamed(rules.ATTENTION, o_proj="dense"), *plain_mlp("fc1", "fc2")]),
    ],
    keys.DENSE,
    keys.layer_norm_keys("layer_norm_eps"),
    [*_outer(norm="model.final_layernorm"), WeightRule("lm_head.bias", "output.bias", "vocab_size")],
    fixed=keys.HEADS_FILL_WIDTH,
    limits=[keys.gelu("hidden_act")],
    inert=("hidden_act",),
    rotates_part=True,
    is_tied=False,
)
_STABLELM = GgufArchitecture(
    "stablelm",
    "StableLmForCausalLM",
    [
        *layer_norms(attn_norm="input_layernorm"),
        *only(flagged("use_parallel_residual", wanted=False), layer_norms(ffn_norm="post_attention_layernorm")),
        *rules.ATTENTION,
        *only(flagged("use_qkv_bias"), biases(rules.QKV)),
        *mlp(),
    ],
    keys.DENSE,
    keys.layer_norm_keys("layer_norm_eps"),
    _outer(),
    recovered={"use_parallel_residual": lambda stated: "blk.0.ffn_norm.weight" not in stated[TENSOR_NAMES]},
    fixed=keys.HEADS_FILL_WIDTH,
    flags={"use_qkv_bias": "attn_q.bias"},
    unread=("use_parallel_residual",),
    rotates_part=True,
    is_tied=False,
)
_STARCODER2 = GgufArchitecture(
    "starcoder2",
    "Starcoder2ForCausalLM",
    [*_USUAL_NORMS, *_with_biases([*rules.ATTENTION, *plain_mlp("c_fc", "c_proj")])],
    keys.DENSE,
    keys.layer_norm_keys("norm_epsilon"),
    _outer(),
    fixed=keys.HEADS_FILL_WIDTH,
    limits=[keys.gelu("hidden_act")],
    inert=("hidden_act",),
    ignores_window=True,
)
_NEMOTRON = GgufArchitecture(
    "nemotron",
    "NemotronForCausalLM",
    [
        *layer_norms(plus_one=True, attn_norm="input_layernorm", ffn_norm="post_attention_layernorm"),
        *rules.ATTENTION,
        *plain_mlp(),
        *only(flagged("attention_bias"), biases(rules.ATTENTION)),
        *only(flagged("mlp_bias"), biases(plain_mlp())),
    ],
    keys.DENSE,
    keys.layer_norm_keys("norm_eps"),
    _outer(plus_one=True),
    fixed=keys.HEADS_FILL_WIDTH,
    flags={"attention_bias": "attn_q.bias", "mlp_bias": "ffn_up.bias"},
    rotates_part=True,
    is_tied=False,
)
_JAIS2 = GgufArchitecture(
    "jais2",
    "Jais2ForCausalLM",
    [*_USUAL_NORMS, *_with_biases([*rules.ATTENTION, *plain_mlp()])],
    keys.DENSE,
    keys.layer_norm_keys("layer_norm_eps"),
    _outer(),
)

_COHERE_LAYER = [*norms(attn_norm="input_layernorm"), *rules.ATTENTION, *mlp()]
_COHERE = GgufArchitecture(
    "command-r",
    "CohereForCausalLM",
    [
        *_COHERE_LAYER,
        *only(flagged("use_qk_norm"), norms(shape="num_attention_heads head_dim", attn_q_norm="self_attn.q_norm")),
        *only(flagged("use_qk_norm"), norms(shape="num_key_value_heads head_dim", attn_k_norm="self_attn.k_norm")),
    ],
    (*keys.DENSE, Key("logit_scale", "logit_scale", float, absent=1.0)),
    keys.layer_norm_keys("layer_norm_eps"),
    fixed=keys.HEADS_FILL_WIDTH,
    flags={"use_qk_norm": "attn_q_norm.weight"},
    limits=[
        Limit(
            "use_qk_norm",
            "set from num_hidden_layers = 64 on, and not below",
            lambda settings: bool(settings.get("use_qk_norm")) == (settings["num_hidden_layers"] >= 64),
        )
    ],
    is_tied=True,
)
_COHERE2 = replace(
    _COHERE,
    name="cohere2",
    model_class="Cohere2ForCausalLM",
    rules=_COHERE_LAYER,
    keys=(*_COHERE.keys, Key(keys.WINDOW, "sliding_window")),
    fixed=keys.HEADS_FILL_WIDTH | keys.windows(4),
    flags={},
    limits=[keys.positive("sliding_window")],
)

RECORDS = {
    "gpt2": _GPT2,
    "gpt_bigcode": _GPT_BIGCODE,
    "gpt_neox": _GPT_NEOX,
    "bloom": _BLOOM,
    "falcon": _FALCON,
    "phi": _PHI,
    "stablelm": _STABLELM,
    "starcoder2": _STARCODER2,
    "nemotron": _NEMOTRON,
    "jais2": _JAIS2,
    "cohere": _COHERE,
    "cohere2": _COHERE2,
}
