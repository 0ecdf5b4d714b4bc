"""Turns a config into a GGUF's keys and the place of each weight, and a GGUF's keys back into a config."""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from lazyckpt.architectures.configs import Config, sections
from lazyckpt.architectures.settings import ModelSettings, is_same
from lazyckpt.architectures.settings_rope import PARAMETERS, SCALING, USUAL_ROPE, rope_of
from lazyckpt.architectures.settings_table import ALL_LAYERS, ConfigSchema, schema_of
from lazyckpt.errors import RefusedError, some
from lazyckpt.graph.regions import Shape
from lazyckpt.namings.checked import Settings
from lazyckpt.namings.gguf import rope
from lazyckpt.namings.gguf.rules import GGUF_EMBEDDING, GGUF_HEAD, size_of
from lazyckpt.namings.gguf.table import LANGUAGE_MODELS, RECORDS, is_70b, model_type_of
from lazyckpt.namings.naming import EXPERT, LAYER, Location, TableNaming, WeightRule

# llama.cpp's own limits.
MOST_LAYERS = 512
_MOST_EXPERTS = 1024
_WIDEST_HEAD = 65536

_WRAPPER = re.compile(r"^(?:model\.language_model\.|language_model\.model\.)|^language_model\.(?=lm_head)")
_KEPT_AS_FLOAT32 = ("ffn_gate_inp.weight", "ssm_conv1d.weight")
_ROTATED = "rope.dimension_count"
_DRAFT_LAYERS = "nextn_predict_layers"
_BY_LAYER = ("attention.head_count", "attention.head_count_kv", "feed_forward_length")
"""Keys that may list one number for each layer."""
# Keys of other writers that change nothing in what the weights compute: with any value, or with this one.
_WITHOUT_EFFECT = ("pooling_type", "rope.scaling.original_context_length", "feed_forward_length", _DRAFT_LAYERS)
_NEUTRAL_VALUES = {
    "attention.causal": True,
    "expert_count": 0,
    "expert_used_count": 0,
    "expert_shared_feed_forward_length": 0,
    "expert_group_count": 0,
    "expert_group_used_count": 0,
    "rope.scaling.type": "none",
    "rope.scaling.finetuned": True,
    "rope.scaling.yarn_beta_fast": 32.0,
    "rope.scaling.yarn_beta_slow": 1.0,
}


@dataclass(slots=True, unsafe_hash=True)
class Place(Location):
    """Where a GGUF keeps one weight, and the shape that the weight has in transformers."""

    shape: Shape

    @property
    def expert(self) -> int | None:
        """The expert's index in its GGUF tensor, if that stacks the matrices of several experts."""
        return self.position

    @property
    def is_matrix(self) -> bool:
        """Whether llama.cpp accepts this weight quantized. Other weights, such as norms, must be float32."""
        name = self.tensors[0]
        return math.prod(self.shape[:-1]) > 1 and name.endswith(".weight") and not name.endswith(_KEPT_AS_FLOAT32)


class Blueprint(TableNaming):
    """One model's GGUF tensor names, shapes and metadata keys. Refuses a config that llama.cpp cannot follow."""

    def __init__(self, config: Config | None) -> None:
        self.model_type = _model_type(config)
        self.record = record = RECORDS[self.model_type]
        schema = _schema(self.model_type)
        settings = _settings(config, self.model_type)
        self._layer_rules = [rule.under(f"{record.layers}.{LAYER}.", f"blk.{LAYER}.") for rule in record.rules]
        super().__init__("llama.cpp", [*record.outer, *self._layer_rules], settings)
        outer = {rule.stored: rule.name for rule in record.outer}
        self.embedding, self.head = outer[GGUF_EMBEDDING], outer[GGUF_HEAD]
        """The names of those two weights in `places`."""
        self.layer_count = settings.count("num_hidden_layers", most=MOST_LAYERS)
        counts = (settings.count(key.setting, most=_MOST_EXPERTS) for key in record.keys if key.gguf == "expert_count")
        self.expert_count = settings["experts"] = next(counts, 0)
        self._refuse_unfixed()
        self.keys = self._plain_keys()
        """Without the architecture's name before them."""
        self.vectors: rope.Vectors = {}
        if record.ropes:
            width = Settings(self.keys).count(_ROTATED, most=_WIDEST_HEAD)
            rope_keys, self.vectors = rope.to_gguf(settings, schema, record, width)
            self.keys |= rope_keys

    @property
    def is_70b(self) -> bool:
        """Whether llama.cpp's quantization mixes treat the model as a 70B one, giving some matrices more bits."""
        return is_70b(self.record, self.settings)

    @property
    def ignored_window(self) -> int | None:
        """The config's `sliding_window`, if it is below the context length and llama.cpp will ignore it. Else None."""
        if not self.record.ignores_window or self.settings.get("sliding_window") is None:
            return None
        window = self.settings.count("sliding_window")
        return window if window < self.keys["context_length"] else None

    @cached_property
    def places(self) -> Mapping[str, Place]:
        """Maps each weight's name in a text-only model to its GGUF tensors. A tied output head is included."""
        places: dict[str, Place] = {}
        for layer, rules in [(0, self.record.outer), *((n, self._layer_rules) for n in range(self.layer_count))]:
            for rule in rules:
                if rule.when(self.settings, layer):
                    places.update(self._places_of(rule, layer))
        return places

    def layer_parameters(self, layer: int) -> list[str]:
        """The transformers names of one layer's weights, leaving out those of single experts."""
        rules = (rule for rule in self._layer_rules if EXPERT not in rule.name and rule.when(self.settings, layer))
        return [rule.name.format(layer=layer) for rule in rules]

    def plain_name(self, name: str) -> str:
        """Normalizes a weight's name to that in a text-only causal model, such as `model.layers.0...`."""
        name = _WRAPPER.sub(lambda match: "" if match[0] == "language_model." else "model.", name)
        name = self._missing_prefixes.get(name.partition(".")[0], "") + name
        for alias, usual in self.record.aliases.items():
            name = name.replace(alias, usual)
        return name

    @cached_property
    def _missing_prefixes(self) -> dict[str, str]:
        """Maps top-level modules such as `layers` to the prefix, such as `model.`, that headless checkpoints omit."""
        base = self.record.layers.rpartition(".")[0] + "."
        within = (rule.name.removeprefix(base) for rule in self.rules if rule.name.startswith(base))
        return {name.partition(".")[0]: base for name in within}

    def _places_of(self, rule: WeightRule, layer: int) -> Iterator[tuple[str, Place]]:
        shape = tuple(size_of(axis, self.settings) for axis in rule.shape.split())
        tensors = tuple(rule.stored.format(layer=layer).split())
        arrangement = rule.arrangement(self.settings)
        start, has_experts, end = rule.name.replace(LAYER, str(layer)).partition(EXPERT)
        if not has_experts:
            yield start, Place(tensors, arrangement, None, shape)
        for expert in range(self.expert_count if has_experts else 0):
            yield f"{start}{expert}{end}", Place(tensors, arrangement, expert, shape)

    def _refuse_unfixed(self) -> None:
        """Refuses a setting that differs from the value that llama.cpp has built in."""
        settings = self.settings
        stated = {**settings, "partial_rotary_factor": rope.parameters(settings)["partial_rotary_factor"]}
        for name, value in _fixed(self.record.fixed, settings).items():
            if stated.get(name) is not None and not is_same(value, stated[name]):
                key, needed, found = _first_difference(name, value, stated[name])
                raise RefusedError(
                    f"llama.cpp runs {self.model_type} only with {key} = {needed!r:.80}, and this model has "
                    f"{found!r:.80}. It would load, and compute something else."
                )

    def _plain_keys(self) -> dict[str, Any]:
        settings = self.settings
        keys = {"attention.value_length": settings["head_dim"]}
        if self.record.ropes:
            keys[_ROTATED] = rope.rotated_width(settings)
        for key in (*self.record.common_keys, *self.record.keys):
            if not (key.is_nullable and settings.get(key.setting) is None):
                keys[key.gguf] = settings.checked(key.setting, key.kind)
        keys |= {name: derive(settings) for name, derive in self.record.derived.items()}
        for name, value in keys.items():
            if type(value) is int:
                Settings(keys).count(name, least=0)
        return keys


def _first_difference(name: str, needed: Any, found: Any) -> tuple[str, Any, Any]:
    """Narrows a setting that is a list to its first entry that differs, since a message cannot show all of it."""
    pairs = zip(needed, found, strict=False) if isinstance(needed, list) and isinstance(found, list) else ()
    entries = ((f"{name}[{index}]", ours, theirs) for index, (ours, theirs) in enumerate(pairs) if ours != theirs)
    return next(entries, (name, needed, found))


def _model_type(config: Config | None) -> str:
    stated = (config or {}).get("model_type")
    if not isinstance(stated, str):
        raise RefusedError("GGUF needs a transformers config with a model_type, and this checkpoint has none.")
    model_type = LANGUAGE_MODELS.get(stated, stated)
    if model_type not in RECORDS:
        known = ", ".join(sorted({*RECORDS, *LANGUAGE_MODELS}))
        raise RefusedError(f"lazyckpt cannot write the model type {stated} as GGUF. It writes: {known}.")
    return model_type


def _schema(model_type: str) -> ConfigSchema:
    return schema_of(model_type) or ConfigSchema(rope=USUAL_ROPE)


def _settings(config: Config | None, model_type: str) -> Settings:
    """The language model's settings for writing a GGUF: its config, with defaults and RoPE parameters filled in."""
    stated = {**sections(config)[-1], "model_type": model_type}
    schema = _schema(model_type)
    settings = Settings({**stated, **ModelSettings(stated), PARAMETERS: stated.get(PARAMETERS)})
    settings |= {alias: settings[key] for alias, key in schema.aliases.items() if key in settings}
    for key in (SCALING, PARAMETERS):
        if settings.get(key) and not isinstance(settings[key], dict):
            raise settings.unexpected(key, "an object")
    # Of every type of layer: a GGUF has keys even for a type that this model has no layer of.
    settings[PARAMETERS] = rope_of(settings, schema.rope, settings.count("max_position_embeddings"))
    if ALL_LAYERS not in schema.rope:
        rope.refuse_ignored(stated, settings)
    if config and "tie_word_embeddings" in config:
        settings["tie_word_embeddings"] = config["tie_word_embeddings"]
    heads = settings.count("num_attention_heads")
    settings["num_key_value_heads"] = settings.get("num_key_value_heads") or heads
    settings["head_dim"] = settings.get("head_dim") or max(1, settings.count("hidden_size") // heads)
    return settings


def _fixed(fixed: Mapping[str, Any], settings: Settings) -> dict[str, Any]:
    return {name: value(settings) if callable(value) else value for name, value in fixed.items()}


def config_from_gguf(architecture: object, stated: Config, names: Collection[str], vectors: rope.Vectors) -> Config:
    """Rebuilds a transformers config from a GGUF's metadata keys, tensor names and RoPE vectors."""
    model_type = model_type_of(architecture, has_experts=bool(stated.get("expert_count")))
    if model_type is None:
        known = ", ".join(sorted({record.name for record in RECORDS.values()}))
        raise RefusedError(f"lazyckpt does not know the GGUF architecture {architecture!r:.60}. It knows: {known}.")
    record = RECORDS[model_type]
    keys = _with_implied_keys(Settings.of(stated, "the GGUF's keys"))
    if record.ropes:
        keys.setdefault(_ROTATED, keys["attention.key_length"])
    config = Settings({"architectures": [record.model_class], "model_type": model_type})
    for key in (*record.common_keys, *record.keys):
        if key.is_nullable and not keys.get(key.gguf):
            config[key.setting] = None
        elif key.gguf not in keys and key.absent is not None:
            config[key.setting] = key.absent
        else:
            config[key.setting] = keys.checked(key.gguf, key.kind)
    config |= {name: recover(keys) for name, recover in record.recovered.items()}
    leaves = {name.split(".", 2)[-1] for name in names}
    config |= {name: tensor in leaves for name, tensor in record.flags.items()}
    if record.ropes:
        config |= rope.from_gguf(keys, vectors, _schema(model_type), keys.count(_ROTATED, most=_WIDEST_HEAD))
    config["tie_word_embeddings"] = GGUF_HEAD not in names
    for name, value in _fixed(record.fixed, config).items():
        if name != "partial_rotary_factor":
            config.setdefault(name, value)
    _refuse_unexplained(keys, vectors, Blueprint(config))
    return dict(config)


def _with_implied_keys(keys: Settings) -> Settings:
    """Fills in the keys that llama.cpp derives when they are absent, and stops counting multi-token layers."""
    drafts = keys.count(_DRAFT_LAYERS, least=0) if _DRAFT_LAYERS in keys else 0
    keys["block_count"] = keys.count("block_count", least=drafts + 1, most=MOST_LAYERS) - drafts
    for name in _BY_LAYER:
        if isinstance(sizes := keys.get(name), list) and sizes and all(size == sizes[0] for size in sizes):
            keys[name] = sizes[0]
    heads = keys.count("attention.head_count")
    keys.setdefault("attention.head_count_kv", heads)
    keys.setdefault("attention.key_length", keys.count("embedding_length") // heads)
    keys.setdefault("attention.value_length", keys.count("embedding_length") // heads)
    return keys


def _refuse_unexplained(keys: Settings, vectors: rope.Vectors, blueprint: Blueprint) -> None:
    """Refuses a GGUF with metadata that the rebuilt config does not reproduce, as it may change the model."""
    kinds = _fixed(blueprint.record.fixed, blueprint.settings).get("layer_types", ())
    expected = _NEUTRAL_VALUES | blueprint.keys
    expected["attention.recurrent_layers"] = [kind == "linear_attention" for kind in kinds]
    unexplained = sorted(vectors.keys() - blueprint.vectors.keys())
    for name, value in keys.items():
        if name in _WITHOUT_EFFECT or (name == "rope.dimension_sections" and name in expected):
            continue
        if isinstance(value, list):
            value = value[: blueprint.layer_count]
        if name not in expected or not is_same(expected[name], value):
            unexplained.append(f"{name} = {value!r:.40}")
    if unexplained:
        raise RefusedError(f"A {blueprint.model_type} config cannot express this GGUF's {some(unexplained)}.")
