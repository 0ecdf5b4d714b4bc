"""Reads a language model's sizes from its config, in the spelling of transformers, Mistral or NeMo."""

import contextlib
import numbers
import sys
from typing import Any

from lazyckpt.architectures.configs import Config, language_path, sections
from lazyckpt.architectures.table import architecture_of

REAL_SETTINGS = ("rope_theta", "rms_norm_eps")
"""The settings that need not be whole numbers."""
LARGEST_SIZE = 2**31 - 1

LAYER_COUNTS = ("num_hidden_layers", "n_layers", "n_layer", "num_layers")

_SPELLINGS = {
    "hidden_size": ("hidden_size", "dim", "n_embd", "d_model"),
    "vocab_size": ("padded_vocab_size", "vocab_size"),
    "num_hidden_layers": LAYER_COUNTS,
    "intermediate_size": ("intermediate_size", "ffn_hidden_size", "hidden_dim", "n_inner", "ffn_dim"),
    "num_attention_heads": ("num_attention_heads", "n_heads", "n_head", "num_heads", "attention_heads"),
    "num_key_value_heads": (
        "num_key_value_heads",
        "n_kv_heads",
        "num_query_groups",
        "num_kv_heads",
        "multi_query_group_num",
    ),
    "head_dim": ("head_dim", "kv_channels"),
    "max_position_embeddings": (
        "max_position_embeddings",
        "n_positions",
        "max_seq_len",
        "seq_length",
        "encoder_seq_length",
    ),
    "rope_theta": ("rope_theta", "rotary_base", "rotary_emb_base"),
    "rms_norm_eps": ("rms_norm_eps", "norm_eps", "layernorm_epsilon", "layer_norm_epsilon", "layer_norm_eps"),
    "expert_size": ("moe_intermediate_size", "moe_ffn_hidden_size"),
    "active_experts": ("num_experts_per_tok", "moe_router_topk"),
}

# A Llama layer rotates the whole of each attention head, along one axis.
_NOT_SCALING = ("type", "rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")


def is_whole(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def is_size(value: Any) -> bool:
    return is_whole(value) and bool(0 < value <= LARGEST_SIZE)


def is_positive(value: Any) -> bool:
    is_real: bool = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return is_real and bool(0 < value <= sys.float_info.max)


def read_sizes(config: Config) -> dict[str, Any]:
    """The language model's sizes that the config states, under the keys that a Llama config uses."""
    section = sections(config)[-1]
    sizes = dict(architecture_of(section.get("model_type"), {}).config_defaults)
    for name, keys in _SPELLINGS.items():
        values = (_number(section, key, real=name in REAL_SETTINGS) for key in keys)
        if value := next(filter(None, values), None):
            sizes[name] = value
    if section.get("multi_query") is True and not section.get("new_decoder_architecture"):
        sizes["num_key_value_heads"] = 1
    active_experts = sizes.pop("active_experts", 1)
    if expert_size := sizes.pop("expert_size", None):
        sizes.setdefault("intermediate_size", expert_size * active_experts)
    return sizes | _read_rope(section)


def key_stating(config: Config | None, name: str) -> str | None:
    """The dotted key under which the config has the size that a Llama config calls `name`."""
    section = sections(config)[-1]
    key = next((key for key in _SPELLINGS[name] if is_size(section.get(key))), None)
    return key and language_path(config) + key


def _number(section: Config, key: str, *, real: bool) -> float | None:
    value = section.get(key)
    if isinstance(value, str) and value.startswith("${"):  # OmegaConf's reference to another key.
        value = section.get(value.strip("${}").rpartition(".")[2])
    if isinstance(value, list) and value and all(map(is_size, value)):  # One for each layer.
        value = max(value)
    if not real:
        return value if is_size(value) else None
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        number = float(value)  # type: ignore[arg-type]  # YAML 1.1 reads 1e-5 as text.
        return number if is_positive(number) else None
    return None


def _read_rope(section: Config) -> dict[str, Any]:
    rope = section.get("rope_scaling") or section.get("rope_parameters") or _mistral_yarn(section.get("yarn"))
    if isinstance(rope, dict) and "full_attention" in rope:
        rope = rope["full_attention"]
    if not isinstance(rope, dict):
        return {}
    found: dict[str, Any] = {}
    if theta := _number(rope, "rope_theta", real=True):
        found["rope_theta"] = theta
    kind = rope.get("rope_type") or rope.get("type")
    if kind not in (None, "default", "mrope"):
        found["rope_scaling"] = {key: rope[key] for key in rope if key not in _NOT_SCALING} | {"rope_type": kind}
        if original := _number(section, "original_max_position_embeddings", real=False):
            found["rope_scaling"].setdefault("original_max_position_embeddings", original)
    return found


def _mistral_yarn(yarn: object) -> dict[str, Any] | None:
    if not isinstance(yarn, dict):
        return None
    names = {"factor": "factor", "beta": "beta_fast", "alpha": "beta_slow"}
    rope = {ours: value for theirs, ours in names.items() if (value := _number(yarn, theirs, real=True))}
    original = _number(yarn, "original_max_position_embeddings", real=False)
    return {"rope_type": "yarn", **rope, "original_max_position_embeddings": original} if original else None
