"""The GGUF record of Qwen4-Exp: Qwen3.5's layers with several residual streams, an indexer and an n-gram table."""

import functools
import itertools
import math
from dataclasses import replace
from typing import Any

from lazyckpt.architectures.settings_rules import FULL_ATTENTION
from lazyckpt.namings.arrangements import Arrangement, Split, Squeezed
from lazyckpt.namings.checked import Settings
from lazyckpt.namings.gguf import keys, rules
from lazyckpt.namings.gguf.families.indexed import INDEXED
from lazyckpt.namings.gguf.families.qwen import EVEN_SECTIONS, QWEN3_5_MOE
from lazyckpt.namings.gguf.keys import LINEAR_ATTENTION, in_layers
from lazyckpt.namings.gguf.record import Key, Limit
from lazyckpt.namings.gguf.rules import norms, only, weights
from lazyckpt.namings.naming import WeightRule

_STREAMS = "hc_count*hidden"
_RATIOS = "attention.compress_ratios"
_RECURRENT = "attention.recurrent_layers"
_INTERVAL = "full_attention_interval"
_TABLE = "ple.ple_embedding"
_HEAD_SIZES = "ple.head_vocab_sizes"
_MOST_SHARDS = 65536


def _respelled(stated: Settings) -> dict[str, Any]:
    usual = keys.full_every(stated.count(_INTERVAL), stated, LINEAR_ATTENTION)
    kinds = keys.listed(stated, "layer_types") if stated["layer_types"] else usual
    ending = stated.get("eos_token_id")
    return {
        "layer_types": [INDEXED if kind == FULL_ATTENTION else kind for kind in kinds],
        "output_gate_type": stated["output_gate_type"] or stated["hidden_act"],
        "eos_token_id": ending[0] if isinstance(ending, list) and ending else ending,  # An n-gram starts after it.
    }


def _stated_types(stated: Settings) -> list[str]:
    if _RECURRENT in stated:
        return [LINEAR_ATTENTION if flag else FULL_ATTENTION for flag in keys.by_layer(stated, _RECURRENT)]
    period = stated.count(_INTERVAL) if _INTERVAL in stated else 4
    return keys.full_every(period, Settings(num_hidden_layers=stated["block_count"]), LINEAR_ATTENTION)


def _mixer(module: str, stored: str) -> list[WeightRule]:
    """Maps the weights that mix the residual streams into one input."""
    return [
        *norms(plus_one=True, shape=_STREAMS, **{f"{stored}_norm": f"{module}.hc_norm"}),
        *weights(
            WeightRule(f"{module}.input_mix_weight_down", f"{stored}_down", f"hc_lowrank {_STREAMS}"),
            WeightRule(f"{module}.input_mix_weight_up", f"{stored}_up", f"{_STREAMS} hc_lowrank"),
        ),
    ]


def _connection(module: str, stored: str) -> list[WeightRule]:
    inject = WeightRule(f"{module}.block_inject_weight", f"{stored}_inject", f"hc_count {_STREAMS}")
    return [*_mixer(module, stored), *weights(inject)]


def _queries_and_key(settings: Settings) -> Arrangement:
    return Split((rules.size_of("indexer_n_heads*indexer_head_dim", settings), settings["indexer_head_dim"]))


_INDEXER = [
    *weights(
        WeightRule(
            "self_attn.indexer.index_qk_proj",
            "indexer.q_proj indexer.k_proj",
            "indexer_n_heads*indexer_head_dim+indexer_head_dim hidden",
            _queries_and_key,
        )
    ),
    *norms(
        plus_one=True,
        shape="indexer_head_dim",
        **{f"indexer.{part}_norm": f"self_attn.indexer.{part}_layernorm" for part in "qk"},
    ),
]
_EMBEDDING, _, _HEAD = rules.outer_weights()
_NGRAM_SETTINGS = ("ple_embed_dim", "ple_conv_kernel_size", "*ngram*", "seed")
_WITHOUT_TABLE = replace(
    QWEN3_5_MOE,
    name="qwen4exp",
    model_class="Qwen4ExpForCausalLM",
    rules=[
        *_connection("attn_hyper_connection", "hc_attn"),
        *_connection("mlp_hyper_connection", "hc_ffn"),
        *only(in_layers(LINEAR_ATTENTION), rules.LINEAR_ATTENTION),
        *only(in_layers(INDEXED), [*rules.GATED_ATTENTION, *_INDEXER]),
        *rules.EXPERTS,
        *rules.GATED_SHARED_EXPERT,
    ],
    keys=(
        *QWEN3_5_MOE.keys,
        Key("hyper_connection.count", "hc_count"),
        Key("hyper_connection.low_rank", "hc_lowrank"),
        Key("attention.indexer.head_count", "indexer_n_heads"),
        Key("attention.indexer.key_length", "indexer_head_dim"),
        Key("attention.indexer.top_k", "indexer_budget"),
    ),
    outer=[_EMBEDDING, *_mixer("model.hyper_connection_mixer", "output_hc"), _HEAD],
    respelled=_respelled,
    derived={
        "ssm.inner_size": keys.size("linear_values"),
        _RECURRENT: lambda settings: keys.layers_of_kind(settings, LINEAR_ATTENTION),
        _RATIOS: lambda settings: [
            settings.count("indexer_compress_ratio") * attends for attends in keys.layers_of_kind(settings, INDEXED)
        ],
    },
    recovered={
        "layer_types": _stated_types,
        "indexer_compress_ratio": lambda stated: max(keys.counts_by_layer(stated, _RATIOS)),
    },
    fixed={
        **keys.SILU,
        "linear_value_head_dim": keys.size("linear_key_head_dim"),
        "output_gate_type": "sigmoid",
        "indexer_kv_heads": 1,
    },
    limits=[
        keys.SMALL_EPSILON,
        EVEN_SECTIONS,
        keys.both_kinds(LINEAR_ATTENTION),
        keys.positive("indexer_budget"),
        Limit("hc_count", "of at least 2", lambda settings: settings.count("hc_count") > 1),
    ],
    inert=_NGRAM_SETTINGS,
    unread=(_INTERVAL,),
)


def _ngram_heads(settings: Settings) -> int:
    return (settings.count("ngram_size", least=2, most=8) - 1) * settings.count("heads_per_ngram", most=64)


@functools.lru_cache(maxsize=8)
def _primes_from(start: int, count: int) -> list[int]:
    numbers = itertools.count(max(start, 2))
    primes = (number for number in numbers if all(number % factor for factor in range(2, math.isqrt(number) + 1)))
    return list(itertools.islice(primes, count))


def _head_sizes(settings: Settings) -> list[int]:
    """The rows of the n-gram table for each hash head: consecutive primes. llama.cpp has at most 64 heads."""
    if _ngram_heads(settings) > 64:
        raise settings.unexpected("heads_per_ngram", "at most 64 heads for all lengths up to ngram_size")
    return _primes_from(settings.count("ngram_vocab_size_base"), _ngram_heads(settings))


def _table_rows(settings: Settings) -> int:
    multiple = settings.count("make_ngram_vocab_size_divisible_by")
    return -(-sum(_head_sizes(settings)) // multiple) * multiple


def _table_layer(settings: Settings) -> int:
    """The number of the layer that adds the n-grams' embeddings. The config counts from one."""
    numbers, kinds = settings["ple_layer_ids"], keys.layers_of_kind(settings, LINEAR_ATTENTION)
    allowed = [[layer + 1] for layer, is_linear in enumerate(kinds) if is_linear]
    if numbers not in allowed:
        raise settings.unexpected("ple_layer_ids", "one layer, which is among the linear layer_types")
    return int(numbers[0]) - 1


def _has_table(settings: Settings, layer: int) -> bool:
    return layer == _table_layer(settings)


def _shards(settings: Settings) -> list[tuple[WeightRule, range]]:
    rows = range(settings.count("ngram_rows"))
    height = -(-len(rows) // settings.count("split_ngram_parts", most=_MOST_SHARDS))
    module = f"model.layers.{_table_layer(settings)}.{_TABLE}.ngram_embedding"
    table = WeightRule("", "per_layer_token_embd.weight", "ngram_rows ngram_width")
    return [
        (table._replace(name=f"{module}.shard_{number}.weight"), rows[start : start + height])
        for number, start in enumerate(rows[::height])
    ]


def _first(stated: Settings, key: str) -> int:
    values = stated.get(key)
    return Settings.of({key: values[0] if isinstance(values, list) and values else None}, stated.label).count(key, 0)


_NGRAMS = [
    *weights(
        WeightRule("ple.key_proj", "ple_key", f"{_STREAMS} hidden"),
        WeightRule("ple.value_proj", "ple_value", "hidden hidden"),
        WeightRule("ple.conv1d", "ple_conv1d", f"{_STREAMS} 1 ple_conv_kernel_size", lambda settings: Squeezed()),
    ),
    *norms(
        plus_one=True, shape=_STREAMS, **{f"ple_norm_{part}": f"ple.norm_{part}" for part in ("key", "query", "conv")}
    ),
]
_HASH_CONSTANTS = [
    WeightRule(f"{_TABLE}.layer_multipliers", "ple.layer_multipliers", "ngram_size"),
    WeightRule(f"{_TABLE}.ngram_heads_offsets", "ple.head_offsets", "ngram_heads"),
    WeightRule(f"{_TABLE}.ngram_heads_vocab_sizes", _HEAD_SIZES, "ngram_heads"),
]
_QWEN4_EXP = replace(
    _WITHOUT_TABLE,
    rules=[*_WITHOUT_TABLE.rules, *only(_has_table, _NGRAMS)],
    keys=(
        *_WITHOUT_TABLE.keys,
        Key("ple.ngram_size", "ngram_size"),
        Key("ple.heads_per_ngram", "heads_per_ngram"),
        Key("ple.conv_kernel", "ple_conv_kernel_size"),
        Key("ple.eos_token_id", "eos_token_id"),
        Key("ple.image_token_id", "image_token_id", is_nullable=True),
        # llama.cpp has no use for these two. They give the table's shards back.
        Key("ple.shard_count", "split_ngram_parts", absent=128),
        Key("ple.row_multiple", "make_ngram_vocab_size_divisible_by", absent=128),
    ),
    in_keys=only(_has_table, _HASH_CONSTANTS),
    shards=_shards,
    implied={
        "split_ngram_parts": keys.constant(512),
        "ngram_heads": _ngram_heads,
        "ngram_rows": _table_rows,
        "ngram_width": lambda settings: settings.count("hidden_size") // _ngram_heads(settings),
    },
    derived={
        **_WITHOUT_TABLE.derived,
        "ple.layers": lambda settings: [_table_layer(settings)],
        "embedding_length_per_layer_input": keys.size("ngram_width"),
        _HEAD_SIZES: _head_sizes,  # The stored vector takes its place.
    },
    recovered={
        **_WITHOUT_TABLE.recovered,
        "ple_layer_ids": lambda stated: [_first(stated, "ple.layers") + 1],
        "ngram_vocab_size_base": lambda stated: _first(stated, _HEAD_SIZES),
    },
    fixed={**_WITHOUT_TABLE.fixed, "ple_embed_dim": keys.size("hidden")},
    inert=("seed", "ngram_vocab_size_base"),  # They only start the hash constants, which are stored.
    unread=(_INTERVAL, *(rule.stored for rule in _HASH_CONSTANTS)),
    applies=lambda settings: bool(settings["ple_layer_ids"]),
    otherwise=_WITHOUT_TABLE,
)

RECORDS = {"qwen4_exp_text": _QWEN4_EXP}
