"""A model's settings: what its config says about the arithmetic, as transformers reads it.

Two configs that give one model have equal settings, whichever version of transformers wrote them, and whatever
defaults they leave out.
"""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from lazyckpt.architectures.configs import Config, language_path
from lazyckpt.architectures.settings_rope import (
    PARAMETERS,
    PARTIAL,
    SCALING,
    USUAL_ROPE,
    RopeSchemas,
    forgotten_parameters,
    rope_keys,
    rope_of,
)
from lazyckpt.architectures.settings_rules import FULL_ATTENTION, UNKNOWN, apply_rule
from lazyckpt.architectures.settings_table import ALL_LAYERS, ConfigSchema, schema_of

INERT_KEY = re.compile(
    r"_.*|.*(dropout|pdrop|drop_path|layerdrop|drop_rate|_loss|loss_|jitter|initializer|init_std|_token_id$).*"
    r"|(torch_)?dtype|transformers(_version|\.js_config)|architectures|auto_map|(use_)?cache(_implementation)?|return_dict"
    r"|output_(attentions|hidden_states|router_logits|scores|past)|chunk_size_feed_forward|gradient_checkpointing"
    r"|pretraining_tp|_?out_(indices|features)|label2id|id2label|problem_type|(quantization|compression)(_config)?|task_specific_params|unsloth_.*"
    r"|(begin_)?suppress_tokens|forced_decoder_ids|mask_(time|feature)_.*|apply_spec_augment|tokenizer_class|name_or_path"
)
"""Keys that concern training, storage or generation in any model, and not what a forward pass computes."""

_LENGTH = "max_position_embeddings"
# They bound the input, or the weights themselves show them.
NOT_COMPARED = re.compile(rf"(.*\.)?({_LENGTH}|vocab_size|tie_word_embeddings|\w*(mtp|nextn)_\w*layers)")
_INFINITY = {"__float__": "Infinity"}  # As transformers 5 writes it.
_LARGEST_FLOAT32 = 3.5e38
_UNNAMED_LABEL = re.compile(r"LABEL_\d+")
RENAMED_LAYER_TYPES = {
    "attention": "full_attention",
    "mamba": "linear_attention",
    **dict.fromkeys(("deepseek_sparse_attention", "qwen_sparse_attention", "minimax_m3_sparse"), "indexed_attention"),
}
BLOCK_LETTERS = {"M": "linear_attention", "*": FULL_ATTENTION, "E": "moe", "-": "mlp"}
"""The kind of layer that each letter of Nemotron-H's `hybrid_override_pattern` stands for."""
FULL_SIZES = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}
"""For a size of Gemma 4's sliding layers, the setting that holds it for those with full attention."""
_LAYER_LISTS = ("layer_types", "layers_block_type", "mtp_layer_types")


class SettingDifference(NamedTuple):
    """One setting in which two models differ."""

    key: str
    ours: Any
    theirs: Any


class ModelSettings(Mapping[str, Any]):
    """The keys of a config that change the model's outputs, with transformers' defaults filled in.

    Keys are dotted, as in `text_config.hidden_act`, and all RoPE settings are under `rope_parameters`. A key whose
    value cannot be derived is left out. For a model type that transformers lacks, no defaults are filled in.
    """

    def __init__(self, config: Config | None) -> None:
        self._config = config or {}
        self._values = dict(_flattened(self._config, schema_for(self._config), ""))

    @property
    def language_path(self) -> str:
        """The prefix of the language model's keys among these settings: `text_config.` or the like, or else empty."""
        return language_path(self._config) or ("text_config." if "text_config.hidden_size" in self else "")

    @property
    def language(self) -> dict[str, Any]:
        """The settings of the language model alone, by their plain keys."""
        path = self.language_path
        own = {key.removeprefix(path): value for key, value in self.items() if key.startswith(path)}
        return {key: value for key, value in own.items() if "." not in key}

    def differences(self, other: "ModelSettings") -> list[SettingDifference]:
        """The settings under which the other model would compute something else from the same weights."""
        shared = (key for key in self if key in other and not NOT_COMPARED.fullmatch(key))
        return differing_values(self, other, shared)

    def all_differences(self, other: "ModelSettings") -> list[SettingDifference]:
        """Every setting that differs, sizes and limits too. Of two model types, only those that both have."""
        if self.get("model_type") == other.get("model_type") and self.language_path == other.language_path:
            return differing_values(self, other, {**self, **other})
        ours, theirs = ({**each, **each.language} for each in (self, other))
        is_nested_alike = self.language_path == other.language_path
        return differing_values(ours, theirs, (key for key in (self if is_nested_alike else ours) if key in theirs))

    def __getitem__(self, key: str) -> Any:
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


def differing_values(
    ours: Mapping[str, Any], theirs: Mapping[str, Any], keys: Iterable[str]
) -> list[SettingDifference]:
    """Those of the keys whose values differ. A key that one side lacks is None there."""
    pairs = (SettingDifference(key, ours.get(key), theirs.get(key)) for key in keys)
    return [pair for pair in pairs if not is_same(pair.ours, pair.theirs)]


def is_same(first: Any, second: Any) -> bool:
    """Whether two values of a setting are equal. Floats need only agree to the precision of a float32."""
    first, second = (math.inf if _is_infinite(value) else value for value in (first, second))
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(is_same(first[key], second[key]) for key in first)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(is_same, first, second))
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=1e-6)
    return bool(first == second)


def _is_infinite(value: Any) -> bool:
    """Whether a setting is infinite as a float32. JSON has no infinity, so some configs state 1e308."""
    return bool(value > _LARGEST_FLOAT32 if isinstance(value, float) else value == _INFINITY)


def schema_for(section: Config, usual_line: str = "") -> ConfigSchema | None:
    """Looks up the defaults and aliases of a config or sub-config by its `model_type`, or else by `usual_line`."""
    stated = section.get("model_type")
    if "." in usual_line or not isinstance(stated, str) or not stated:  # A line with a dot is of a class of its own.
        return schema_of(usual_line) if usual_line else None
    return schema_of(stated)


def rope_schemas(schema: ConfigSchema | None) -> RopeSchemas:
    return USUAL_ROPE if schema is None else schema.rope


def _flattened(section: Config, schema: ConfigSchema | None, path: str) -> Iterator[tuple[str, Any]]:
    section = modernized(section)
    if not path and "model_type" in section:
        yield "model_type", section["model_type"]
    labels = section.get("id2label")
    if (
        not path
        and isinstance(labels, dict)
        and not all(_UNNAMED_LABEL.fullmatch(str(name)) for name in labels.values())
    ):
        yield "id2label", labels  # What each row of a classifier means.
    values = _stated(section) if schema is None else section_settings(section, schema)
    parts = (
        schema.parts
        if schema
        else {key: "" for key, value in values.items() if isinstance(value, dict) and key.endswith("config")}
    )
    for key, usual_line in parts.items():
        inner = section.get(key)
        if inner is None and key == "text_config" and usual_line and "hidden_size" in section:  # From transformers 4.
            inner = {name: value for name, value in section.items() if name != "model_type"}
        if isinstance(inner, dict):
            yield from _flattened(inner, schema_for(inner, usual_line), f"{path}{key}.")
    yield from ((path + key, value) for key, value in values.items() if key not in parts and value is not UNKNOWN)


def _stated(section: Config) -> dict[str, Any]:
    """Takes the settings of an unknown model type straight from its config, with RoPE normalized."""
    spellings = rope_keys(USUAL_ROPE)
    values = {key: value for key, value in section.items() if key not in spellings and not INERT_KEY.fullmatch(key)}
    if not spellings.isdisjoint(section):
        values[PARAMETERS] = rope_of(section, USUAL_ROPE, section.get(_LENGTH))
    return values


def section_settings(section: Config, schema: ConfigSchema) -> dict[str, Any]:
    """The settings of one config level that affect the model's outputs, with defaults and derived values filled in."""
    aliased = {key: section[alias] for alias, key in schema.aliases.items() if alias in section}
    values = {key: aliased.get(key, section.get(key, default)) for key, default in schema.defaults.items()}
    for key, switch in schema.switches.items():
        if not values[switch]:
            values[key] = None
    by_alias = {alias: values[key] for alias, key in schema.aliases.items() if key in values}
    for key, rule in schema.rules.items():
        if values[key] in (None, "auto"):
            values[key] = apply_rule(rule, by_alias | values)
    if UNKNOWN not in values.values():  # Otherwise they are all that is known of the keys that they decide.
        values = {key: value for key, value in values.items() if key not in schema.inputs}

    kinds = values.get("layer_types")
    if schema.rope:
        rope = values[PARAMETERS] = rope_of(section, schema.rope, (by_alias | values).get(_LENGTH))
        if ALL_LAYERS not in schema.rope and isinstance(kinds, list) and any(label in kinds for label in rope):
            values[PARAMETERS] = {label: rope[label] for label in rope if label in kinds}
    if isinstance(kinds, list) and "sliding_window" in values and all(kind == FULL_ATTENTION for kind in kinds):
        values["sliding_window"] = None
    return values


def modernized(section: Config) -> Config:
    """One section of a config, with outdated values replaced as transformers replaces them."""
    lists = {key: section[key] for key in _LAYER_LISTS if isinstance(section.get(key), list)}
    renamed = {key: [RENAMED_LAYER_TYPES.get(str(kind), kind) for kind in kinds] for key, kinds in lists.items()}
    return {**section, **renamed, **_of_model_type({**section, **renamed})}


def _of_model_type(section: Config) -> dict[str, Any]:
    match section:
        case {"model_type": "gemma", "hidden_act": "gelu"}:
            return {"hidden_act": "gelu_pytorch_tanh"}
        case {"model_type": "paligemma", "text_config": dict(text)} if text.get("use_bidirectional_attention") is None:
            return {"text_config": text | {"use_bidirectional_attention": True}}
        case {"model_type": "minimax_m2", "rotary_dim": int(rotated)} if abs(rotated) < 2**63:
            size = section.get("head_dim", 128)
            return {PARTIAL: section.get(PARTIAL, rotated / size)} if isinstance(size, int) and size else {}
        case {"model_type": "mimo_v2_flash", "sliding_window_size": int(size)}:  # It does not count the token itself.
            return {"sliding_window": size + 1}
        case {"model_type": "llama4_text", "no_rope_layers": []}:
            return {"no_rope_layers": None}
        case {"model_type": "lfm2"}:
            return _of_lfm2(section)
        case {"model_type": "nemotron_h", "hybrid_override_pattern": str(letters)} if set(letters) <= set(
            BLOCK_LETTERS
        ):
            kinds = section.get("layers_block_type") or [BLOCK_LETTERS[letter] for letter in letters]
            return {"layers_block_type": kinds, "hybrid_override_pattern": None}
        case {"model_type": "gemma4_text" | "gemma4_unified_text", "per_layer_config": dict(by_layer)}:
            layers = (sizes for sizes in by_layer.values() if isinstance(sizes, dict))
            return {key: sizes[name] for sizes in layers for name, key in FULL_SIZES.items() if name in sizes}
    return {}


def _of_lfm2(section: Config) -> dict[str, Any]:
    """Reads the keys of LFM2's published configs that transformers saves under other names."""
    renamed = {"block_ff_dim": "intermediate_size", "tie_embedding": "tie_word_embeddings"}
    found = {key: section[older] for older, key in renamed.items() if section.get(older) is not None}
    chosen = section.get("full_attn_idxs")
    layers = apply_rule(("repeated", [None]), {"num_hidden_layers": 32, **section})
    if section.get("layer_types") is None and isinstance(chosen, list) and layers is not UNKNOWN:
        found["layer_types"] = [FULL_ATTENTION if layer in chosen else "conv" for layer in range(len(layers))]
    return dict.fromkeys(renamed) | found


def rope_conflicts(config: Config, path: str = "", usual_line: str = "") -> Iterator[tuple[str, str]]:
    """Yields a cause and a remedy wherever a `rope_scaling` beside `rope_parameters` hides a config's RoPE base."""
    inner = {key: part for key, part in config.items() if key.endswith("config") and isinstance(part, dict)}
    has_both = config.get(SCALING) and config.get(PARAMETERS)
    if has_both and (names := forgotten_parameters(config, rope_schemas(schema_for(config, usual_line)))):
        stated = [f"{path}{name}={config[PARAMETERS][name]!r:.40}" for name in names]
        yield (
            f"The config's {path}{SCALING} replaces all of its {PARAMETERS}, so loaders forget {' and '.join(stated)}.",
            f"State that again with with_config (--set {' --set '.join(stated)}).",
        )
    schema = schema_for(config, usual_line) if any(SCALING in part for part in inner.values()) else None
    for key, part in inner.items():
        yield from rope_conflicts(part, f"{path}{key}.", schema.parts.get(key, "") if schema else "")
