"""Reads a config's language model for writing a GGUF, rebuilds a config from a GGUF's keys, and compares the two."""

from collections.abc import Collection, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from lazyckpt.architectures.configs import Config, sections
from lazyckpt.architectures.modules import Modules
from lazyckpt.architectures.settings import NOT_COMPARED, ModelSettings, is_same, modernized
from lazyckpt.architectures.settings_rope import PARAMETERS, SCALING, USUAL_ROPE, rope_of
from lazyckpt.architectures.settings_table import ALL_LAYERS, ConfigSchema, schema_of
from lazyckpt.errors import RefusedError
from lazyckpt.namings.checked import Settings
from lazyckpt.namings.gguf import rope
from lazyckpt.namings.gguf.keys import counts_by_layer
from lazyckpt.namings.gguf.record import STATED_WINDOW, TENSOR_NAMES, VECTORS, GgufArchitecture
from lazyckpt.namings.gguf.rules import GGUF_HEAD
from lazyckpt.namings.gguf.table import MULTIMODAL, OTHER_NAMES, RECORDS

_TIED = "tie_word_embeddings"
_PART_OF = "text_model_type"
"""In a config that was read back as a plain language model, the model type that it had beside its vision tower."""


def language_type(config: Config | None) -> str:
    """The model type of the language model, as `RECORDS` lists it. Refuses one that has no record."""
    outer, inner = sections(config)[0], sections(config)[-1]
    model_type = outer.get("model_type")
    if not isinstance(model_type, str):
        raise RefusedError("GGUF needs a transformers config with a model_type, and this checkpoint has none.")
    if model_type in MULTIMODAL:
        stated = inner.get("model_type")
        is_stated = isinstance(stated, str) and stated not in ("", model_type)
        model_type = str(stated) if is_stated else schema_for(model_type).parts["text_config"]
    model_type = OTHER_NAMES.get(model_type, model_type)
    part_of = str(inner.get(_PART_OF))
    if part_of in RECORDS and RECORDS[part_of].comes_back_as == model_type:
        return part_of
    if model_type not in RECORDS:
        known = ", ".join(sorted({*RECORDS, *MULTIMODAL}))
        raise RefusedError(f"lazyckpt cannot write the model type {model_type:.60} as GGUF. It writes: {known}.")
    return model_type


def schema_for(model_type: str) -> ConfigSchema:
    """How transformers reads a config of this model type. One that it lacks has no defaults, and the usual RoPE."""
    return schema_of(model_type) or ConfigSchema(rope=USUAL_ROPE)


def language_settings(config: Config | None, model_type: str) -> tuple[GgufArchitecture, Settings]:
    """The language model's GGUF record, and its config with all defaults and RoPE parameters filled in."""
    outer = config or {}
    stated = dict(modernized({**sections(config)[-1], "model_type": model_type}))
    schema = schema_for(model_type)
    stated |= RECORDS[model_type].respelled(Settings({**schema.defaults, **stated}))
    settings = Settings({**stated, **ModelSettings(stated), PARAMETERS: stated.get(PARAMETERS)})
    settings |= {alias: settings[key] for alias, key in schema.aliases.items() if key in settings}
    settings[STATED_WINDOW] = stated.get("sliding_window", schema.defaults.get("sliding_window"))
    for key in (SCALING, PARAMETERS):
        if settings.get(key) and not isinstance(settings[key], dict):
            raise settings.unexpected(key, "an object")
    if outer["model_type"] in MULTIMODAL:
        settings[_TIED] = Modules(outer).is_tied
        settings.setdefault("image_token_id", outer.get("image_token_id"))
        settings["vision_config"] = outer.get("vision_config") or {}
        settings |= MULTIMODAL[outer["model_type"]]

    record = next(variant for variant in RECORDS[model_type].variants() if variant.applies(settings))
    for name, imply in record.implied.items():
        if settings.get(name) is None:
            settings[name] = imply(settings)
    # Of every type of layer: a GGUF has keys even for a type that this model has no layer of.
    settings[PARAMETERS] = rope_of(settings, schema.rope, settings.count("max_position_embeddings"))
    if schema.rope and ALL_LAYERS not in schema.rope:
        rope.refuse_ignored(stated, settings)
    heads = settings.count("num_attention_heads")
    settings["num_key_value_heads"] = settings.get("num_key_value_heads") or heads
    settings["head_dim"] = settings.get("head_dim") or max(1, settings.count("hidden_size") // heads)
    return record, settings


def fixed_settings(record: GgufArchitecture, settings: Settings) -> dict[str, Any]:
    """The value of each setting that llama.cpp has built in, for a model with these other settings."""
    return {name: value(settings) if callable(value) else value for name, value in record.fixed.items()}


def rebuilt_config(
    model_type: str, record: GgufArchitecture, keys: Settings, tensors: Collection[str], vectors: rope.Vectors
) -> dict[str, Any]:
    """The transformers config that a GGUF's keys, tensor names and RoPE vectors stand for under one record."""
    config = Settings({"architectures": [record.model_class], "model_type": record.comes_back_as or model_type})
    if record.comes_back_as:
        config[_PART_OF] = model_type
    for key in (*record.common_keys, *record.keys):
        if key.setting in record.recovered:
            continue
        if key.is_nullable and not keys.get(key.gguf):
            config[key.setting] = None
        elif key.gguf not in keys and key.absent is not None:
            config[key.setting] = key.absent
        else:
            config[key.setting] = keys.checked(key.gguf, key.kind)
    with_names = Settings.of({**keys, TENSOR_NAMES: tensors, VECTORS: vectors}, keys.label)
    config |= {name: recover(with_names) for name, recover in record.recovered.items()}
    leaves = {name.split(".", 2)[-1] for name in tensors}
    config |= {name: tensor in leaves for name, tensor in record.flags.items()}
    schema = schema_for(config["model_type"])
    if record.ropes:
        config |= rope.from_gguf(keys, vectors, schema, record)
    config[_TIED] = GGUF_HEAD not in tensors
    config |= {name: value for name, value in fixed_settings(record, config).items() if name not in config}
    text = {schema.aliases.get(name, name): value for name, value in config.items()}
    if record.comes_back_in is None:
        return text
    outer = {"architectures": text.pop("architectures"), "model_type": record.comes_back_in.model_type}
    return {**outer, _TIED: text[_TIED], "text_config": text}


def lost_settings(record: GgufArchitecture, settings: Settings, rebuilt: Config) -> Iterator[tuple[str, Any]]:
    """Yields each setting that the `rebuilt` config of a model's GGUF has otherwise, with its value there."""
    model_type = settings["model_type"]
    _, back = language_settings(rebuilt, model_type)
    schema = schema_for(model_type)
    inert = (*record.inert, *(("sliding_window",) if record.ignores_window else ()))
    for name in schema.defaults:
        if name in schema.inputs or NOT_COMPARED.fullmatch(name) or matches(name, inert):
            continue
        if settings.get(name) is None and isinstance(back.get(name), list) and name in record.fixed:
            continue  # A list by layer that is not stated follows from settings that are judged themselves.
        values = (False if value is None else value for value in (settings.get(name), back.get(name)))
        if not _is_alike(*values):
            yield name, back.get(name)


def _is_alike(first: Any, second: Any) -> bool:
    """Whether two values of a setting are equal. A limit of 0 is not the same as none, which is given as False."""
    return is_same(first, second) and (first is False) == (second is False)


def matches(name: str, patterns: Collection[str]) -> bool:
    """Whether the name of a setting or key is among `patterns`, in which `*` stands for any text."""
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def settings_read_by(function: object, settings: Settings) -> list[str]:
    """The names of the settings on which a function of them depends, for a message. Empty for a plain value."""
    names: dict[str, None] = {}

    class Watched(Settings):
        def __getitem__(self, name: str) -> Any:
            names[name] = None
            return super().__getitem__(name)

        def get(self, name: str, default: Any = None) -> Any:
            names[name] = None
            return super().get(name, default)

    if callable(function):
        function(Watched(settings))
    return list(names)


def first_difference(name: str, needed: Any, found: Any) -> tuple[str, Any, Any]:
    """Narrows a setting that is a list to its first entry that differs, since a message cannot show all of it."""
    pairs = zip(needed, found, strict=False) if isinstance(needed, list) and isinstance(found, list) else ()
    entries = ((f"{name}[{index}]", ours, theirs) for index, (ours, theirs) in enumerate(pairs) if ours != theirs)
    return next(entries, (name, needed, found))


def with_implied_keys(stated: Mapping[str, Any]) -> Settings:
    """A GGUF's keys as llama.cpp understands them: with those that it derives when they are absent."""
    keys = Settings.of(stated, "the GGUF's keys")
    for name in ("attention.head_count", "attention.head_count_kv", "feed_forward_length"):
        sizes = keys.get(name)
        if isinstance(sizes, list) and sizes and all(size == sizes[0] for size in sizes[: keys.count("block_count")]):
            keys[name] = sizes[0]
    keys.setdefault("attention.head_count_kv", keys.get("attention.head_count"))
    heads = max(1, *counts_by_layer(keys, "attention.head_count"))
    keys.setdefault("attention.key_length", keys.count("embedding_length") // heads)
    keys.setdefault("attention.value_length", keys.count("embedding_length") // heads)
    return keys
