"""The GGUF record of DeepSeek-V4, which attends to a short window and to compressed groups of earlier tokens."""

from typing import Any

from lazyckpt.architectures.settings_rope import PARAMETERS, PARTIAL, SCALING, THETA
from lazyckpt.architectures.settings_rules import SLIDING_ATTENTION
from lazyckpt.namings.arrangements import Indices
from lazyckpt.namings.checked import Settings
from lazyckpt.namings.gguf import keys, rope, rules
from lazyckpt.namings.gguf.families import indexed
from lazyckpt.namings.gguf.families.hyper_connected import (
    CLAMPS,
    CONSTRAINED_MIXERS,
    FOUR_STREAMS,
    HAS_CLAMP,
    SINKHORN,
    STATED_CLAMP,
    STREAMS,
    mixer,
)
from lazyckpt.namings.gguf.families.indexed import INDEXER, INDEXER_KEYS
from lazyckpt.namings.gguf.keys import in_layers
from lazyckpt.namings.gguf.record import Derived, GgufArchitecture, Key, Limit
from lazyckpt.namings.gguf.rules import mlp, norms, only, renamed, weights
from lazyckpt.namings.naming import WeightRule

_SPARSE, _HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
_RATIOS = {SLIDING_ATTENTION: 0, _SPARSE: 4, _HEAVY: 128}
_RATIOS_KEY = "attention.compress_ratios"
_COMPRESSED_THETA = "attention.compress_rope_freq_base"
_ORIGINAL = "original_max_position_embeddings"
_YARN_KEYS = {"rope.scaling.factor": "factor", "rope.scaling.original_context_length": _ORIGINAL}
_SQRT_SOFTPLUS = 4


def _compression_types(stated: Settings) -> list[Any]:
    if stated["layer_types"] is not None:
        return keys.listed(stated, "layer_types")
    if stated["compress_ratios"] is None:
        return [_SPARSE if layer > 2 and layer % 2 else _HEAVY for layer in keys.layer_numbers(stated)]
    ratios = keys.listed(stated, "compress_ratios")
    return [next((kind for kind in _RATIOS if _RATIOS[kind] == ratio), None) for ratio in ratios]


def _two_ropes(stated: Settings) -> dict[str, Any]:
    """The RoPE of the layers that only slide (`main`), and of those that compress. Scaling concerns only those."""
    given = keys.section(stated, SCALING) or keys.section(stated, PARAMETERS)
    if all(isinstance(given.get(label), dict) for label in ("main", "compress")):
        return {label: given[label] for label in ("main", "compress")}
    share = stated.get(PARTIAL)
    if share is None:
        share = stated.count("qk_rope_head_dim") / stated.count("head_dim") if stated["qk_rope_head_dim"] else 0.125
    kind = given.get("rope_type", given.get("type", "default"))
    scaling = {**({"attention_factor": 1.0} if kind == "yarn" else {}), **given, "rope_type": kind}
    return {
        "main": {"rope_type": "default", THETA: stated.get(THETA, 10000.0), PARTIAL: share},
        "compress": {**scaling, THETA: stated["compress_rope_theta"], PARTIAL: share},
    }


def _deepseek_respelled(stated: Settings) -> dict[str, Any]:
    hashed = 3 if stated["num_hash_layers"] is None else stated.count("num_hash_layers", least=0)
    kinds = stated["mlp_layer_types"] or ["hash_moe" if n < hashed else "moe" for n in keys.layer_numbers(stated)]
    hashes = keys.layers_of_kind(Settings(stated | {"mlp_layer_types": kinds}), "hash_moe", "mlp_layer_types")
    rates = {_SPARSE: stated["compress_rate_csa"], _HEAVY: stated["compress_rate_hca"]}
    usual_rates = keys.section(stated, "compress_rates") or {kind: _RATIOS[kind] for kind in rates}
    return {
        "layer_types": _compression_types(stated),
        "mlp_layer_types": kinds[: len(hashes)],
        "num_hash_layers": [*hashes, False].index(False),
        "compress_rates": usual_rates | {kind: rate for kind, rate in rates.items() if rate is not None},
        PARAMETERS: _two_ropes(stated),
        SCALING: None,
    }


def _is_deepseeks_rope(settings: Settings) -> bool:
    main, compress = (rope.parameters(settings, label) for label in ("main", "compress"))
    plain = {THETA, PARTIAL, "rope_type"}
    is_yarn = compress["rope_type"] == "yarn" and compress.get("attention_factor") == 1
    is_known = compress["rope_type"] == "default" or (
        is_yarn and compress.keys() == {*plain, "factor", "attention_factor", _ORIGINAL}
    )
    width = _rotated(settings)
    fits = width % 2 == 0 and 0 < width < min(settings.count("head_dim"), settings.count("index_head_dim"))
    is_known = is_known and compress.number(THETA) > 1
    return is_known and fits and main["rope_type"] == "default" and main[PARTIAL] == compress[PARTIAL]


def _rotated(settings: Settings) -> int:
    return int(settings.count("head_dim") * rope.parameters(settings, "main").number(PARTIAL))


def _if_yarn(derive: Derived) -> Derived:
    def of_yarn(settings: Settings) -> Any:
        compress = rope.parameters(settings, "compress")
        return derive(compress) if compress["rope_type"] == "yarn" else None

    return of_yarn


def _stated_yarn(stated: Settings) -> dict[str, Any] | None:
    if stated.get("rope.scaling.type") != "yarn":
        return None
    return {"type": "yarn", **{name: stated.get(key) for key, name in _YARN_KEYS.items()}}


def _compressor(module: str, stored: str, size: str, kind: str) -> list[WeightRule]:
    """Maps the weights that pool groups of tokens into one key. Groups of four overlap, and so are twice as wide."""
    width = f"2*{size}" if kind == _SPARSE else size
    own = [
        WeightRule(f"{module}.wkv.weight", f"{stored}_kv.weight", f"{width} hidden"),
        WeightRule(f"{module}.wgate.weight", f"{stored}_gate.weight", f"{width} hidden"),
        WeightRule(f"{module}.norm.weight", f"{stored}_norm.weight", size),
        WeightRule(f"{module}.ape", f"{stored}_ape.weight", f"{_RATIOS[kind]} {width}"),
    ]
    return only(in_layers(kind), own)


_HASHES = in_layers("hash_moe", "mlp_layer_types")
_ROUTER_BIAS = [WeightRule("ffn.gate.bias", "exp_probs_b.bias", "experts")]
_DEEPSEEK_V4 = GgufArchitecture(
    "deepseek4",
    "DeepseekV4ForCausalLM",
    [
        *norms(attn_norm="attn_norm", ffn_norm="ffn_norm"),
        *CONSTRAINED_MIXERS,
        *weights(
            WeightRule("attn.wq_a", "attn_q_a", "q_lora_rank hidden"),
            WeightRule("attn.q_norm", "attn_q_a_norm", "q_lora_rank"),
            WeightRule("attn.wq_b", "attn_q_b", "queries q_lora_rank"),
            WeightRule("attn.wkv", "attn_kv", "head_dim hidden"),
            WeightRule("attn.kv_norm", "attn_kv_a_norm", "head_dim"),
            WeightRule("attn.wo_a", "attn_output_a", "o_groups*o_lora_rank group_width"),
            WeightRule("attn.wo_b", "attn_output_b", "hidden o_groups*o_lora_rank"),
        ),
        WeightRule("attn.attn_sink", "attn_sinks.weight", "num_attention_heads"),
        *_compressor("attn.compressor", "attn_compressor", "head_dim", _HEAVY),
        *_compressor("attn.compressor", "attn_compressor", "head_dim", _SPARSE),
        *_compressor("attn.indexer.compressor", "indexer_compressor", "index_head_dim", _SPARSE),
        *only(in_layers(_SPARSE), renamed([INDEXER[0], INDEXER[3]], self_attn="attn")),
        *renamed(
            [*rules.EXPERTS, *mlp("mlp.shared_experts", "_shexp", "moe_intermediate_size")],
            mlp="ffn",
            gate_proj="w1",
            up_proj="w3",
            down_proj="w2",
        ),
        WeightRule(
            "ffn.gate.tid2eid",
            "ffn_gate_tid2eid.weight",
            "vocab_size num_experts_per_tok",
            lambda _: Indices(),
            _HASHES,
        ),
        *only(in_layers("hash_moe", "mlp_layer_types", wanted=False), _ROUTER_BIAS),
    ],
    (
        *keys.ROUTED_EXPERTS[:3],
        keys.ROUTED_SCALE,
        *INDEXER_KEYS,
        *STREAMS,
        SINKHORN,
        Key("attention.key_length", "head_dim"),
        Key("attention.q_lora_rank", "q_lora_rank"),
        Key(keys.WINDOW, "sliding_window"),
        Key("attention.output_group_count", "o_groups"),
        Key("attention.output_lora_rank", "o_lora_rank"),
        Key("hash_layer_count", "num_hash_layers"),
    ),
    outer=[*rules.outer_weights("embed", "norm", "head"), *mixer("hc_head", "output_hc", "hc_mult", 1)],
    layers="layers",
    respelled=_deepseek_respelled,
    unused=only(_HASHES, _ROUTER_BIAS),
    implied={"group_width": lambda settings: rules.size_of("queries", settings) // settings.count("o_groups")},
    derived={
        **CLAMPS,
        keys.KEY_HEADS.gguf: keys.constant(1),
        keys.GATING: keys.constant(_SQRT_SOFTPLUS),
        "expert_shared_count": keys.constant(1),
        "expert_weights_norm": keys.constant(value=True),
        "embedding_length_out": keys.size("hc_mult*hidden"),
        _RATIOS_KEY: lambda settings: [_RATIOS[kind] for kind in settings["layer_types"]],
        rope.ROTATED: _rotated,
        "rope.freq_base": lambda settings: rope.parameters(settings, "main").number(THETA),
        _COMPRESSED_THETA: lambda settings: rope.parameters(settings, "compress").number(THETA),
        "rope.scaling.type": _if_yarn(keys.constant("yarn")),
        "rope.scaling.factor": _if_yarn(lambda compress: compress.number("factor")),
        "rope.scaling.original_context_length": _if_yarn(lambda compress: compress.count(_ORIGINAL)),
    },
    recovered={
        **STATED_CLAMP,
        "compress_ratios": lambda stated: keys.by_layer(stated, _RATIOS_KEY),
        "qk_rope_head_dim": lambda stated: stated.count(rope.ROTATED),
        "num_nextn_predict_layers": keys.constant(0),
        THETA: lambda stated: stated.number("rope.freq_base"),
        "compress_rope_theta": lambda stated: stated.number(_COMPRESSED_THETA),
        SCALING: _stated_yarn,
    },
    fixed=FOUR_STREAMS,
    limits=[
        HAS_CLAMP,
        *map(keys.positive, ("sliding_window", "index_topk", "hc_sinkhorn_iters")),
        indexed.HADAMARD_HEADS,
        Limit("head_dim", "that is even", lambda settings: settings.count("head_dim") % 2 == 0),
        Limit(
            "o_groups",
            "that divide num_attention_heads",
            lambda settings: settings["num_attention_heads"] % settings.count("o_groups") == 0,
        ),
        Limit(
            "mlp_layer_types",
            "that hash in only the first of the num_hidden_layers",
            lambda settings: "hash_moe" not in settings["mlp_layer_types"][settings["num_hash_layers"] :],
        ),
        Limit(
            "layer_types",
            "whose compress_ratios are 0, 4 or 128, and 4 in one of the num_hidden_layers",
            lambda settings: {_SPARSE} <= set(map(str, settings["layer_types"])) <= _RATIOS.keys(),
        ),
        Limit(
            PARAMETERS,
            f"with one even {PARTIAL} of head_dim, a compress_rope_theta above 1, and no rope_type but "
            "yarn with an attention_factor of 1 for the compressed layers",
            _is_deepseeks_rope,
        ),
    ],
    inert=("compress_ratios", "compress_rate_*", "compress_rope_theta", "qk_rope_head_dim"),  # Others stand for them.
    ropes=(),
    is_tied=False,
    aliases={"model.": "", "embed_tokens.": "embed.", "hc_head.hc_": "hc_head_", ".attn.norm.": ".attn.kv_norm."},
)

RECORDS = {"deepseek_v4": _DEEPSEEK_V4}
