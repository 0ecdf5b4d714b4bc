"""Changes one setting of a config so that loaders follow it, or tells why they would not."""

import difflib
from typing import Any, NamedTuple

from lazyckpt.architectures.configs import Config, language_path, with_dotted
from lazyckpt.architectures.settings import INERT_KEY, ModelSettings, is_same, rope_schemas, schema_for
from lazyckpt.architectures.settings_rope import PARAMETERS, rope_keys, with_rope_key
from lazyckpt.architectures.settings_table import ConfigSchema

_DTYPE_KEYS = ("dtype", "torch_dtype")
# Every config has these, or engines read them from any.
_COMMON_KEYS = ("model_type", "is_encoder_decoder", "is_causal", "num_labels", "tie_word_embeddings")


class _Place(NamedTuple):
    """The section of a config in which a dotted key lies."""

    path: str
    """How the keys of that section begin, such as `text_config.`."""
    section: Config
    schema: ConfigSchema | None
    rest: str

    @property
    def key(self) -> str:
        return self.rest.partition(".")[0]


def _place_of(config: Config, dotted_key: str) -> _Place:
    place = _Place("", config, schema_for(config), dotted_key)
    while (
        "." in place.rest and place.key.endswith("config") and isinstance(inner := place.section.get(place.key), dict)
    ):
        usual_line = place.schema.parts.get(place.key, "") if place.schema else ""
        place = _Place(f"{place.path}{place.key}.", inner, schema_for(inner, usual_line), place.rest.partition(".")[2])
    if place.schema and "text_config" in place.schema.parts and "text_config" not in place.section:
        inner_schema = schema_for({}, place.schema.parts["text_config"])  # transformers 4 had its keys at the top.
        if inner_schema and "hidden_size" in place.section and place.key not in _keys_of(place.schema):
            return place._replace(schema=inner_schema)
    return place


def _keys_of(schema: ConfigSchema) -> set[str]:
    return {*schema.defaults, *schema.aliases, *schema.inert, *schema.parts, *rope_keys(schema.rope)}


def with_setting(config: Config, dotted_key: str, value: Any) -> Config:
    """Sets a key such as `text_config.rope_theta`, and each other spelling of it that the config has."""
    place = _place_of(config, dotted_key)
    ropes = rope_schemas(place.schema)
    if place.key in rope_keys(ropes):
        section = with_rope_key(place.section, ropes, place.rest, value)
    else:
        section = with_dotted(place.section, place.rest, value)
        section = {**section, **{key: section[place.key] for key in _spellings(place) if key in section}}
    return with_dotted(config, place.path.removesuffix("."), section) if place.path else section


def _spellings(place: _Place) -> list[str]:
    if place.key in _DTYPE_KEYS:
        return list(_DTYPE_KEYS)
    aliases = place.schema.aliases if place.schema else {}
    usual = aliases.get(place.key, place.key)
    return [usual, *(alias for alias, key in aliases.items() if key == usual)]


def setting_named(config: Config, dotted_key: str) -> str:
    """The key of `ModelSettings` that a dotted key of the config sets."""
    place = _place_of(config, dotted_key)
    return place.path + (PARAMETERS if place.key in rope_keys(rope_schemas(place.schema)) else _spellings(place)[0])


def why_ignored(before: Config, after: Config, dotted_key: str, value: Any) -> str | None:
    """Why loaders will ignore a key that was set, among others, on the way from `before` to `after`."""
    place = _place_of(after, dotted_key)
    known = _keys_of(place.schema) if place.schema else set()
    is_general = INERT_KEY.fullmatch(place.key) or place.key in _COMMON_KEYS
    path = language_path(after)
    if path and not place.path and place.key not in known and place.key not in before and not is_general:
        inner = _place_of(after, path + dotted_key)
        if inner.key in inner.section or (inner.schema and inner.key in _keys_of(inner.schema)):
            return f"the language model's own is {path}{dotted_key}"
    if place.schema is None or "auto_map" in after or is_general:  # A model's own code may read anything.
        return None
    if place.key not in known:
        alike = difflib.get_close_matches(place.key, sorted(known), n=1)
        return "this model type has no such setting" + (f", though it has {alike[0]}" if alike else "")
    if place.key in place.schema.inert:
        return "no layer of this model type reads it"
    return _why_overruled(before, after, dotted_key, value)


def _why_overruled(before: Config, after: Config, dotted_key: str, value: Any) -> str | None:
    """A key may count only while another is true, or only until the list that follows from it is written out."""
    place = _place_of(after, dotted_key)
    earlier = _place_of(before, dotted_key)
    assert place.schema is not None
    key = _spellings(place)[0]
    old_value = earlier.section.get(place.key, place.schema.defaults.get(key))
    if key not in place.schema.defaults or is_same(old_value, value):
        return None
    # It may take effect only together with another key that was set, or be repeated by one.
    for without, with_it in (
        (before, with_setting(before, dotted_key, value)),
        (with_setting(after, dotted_key, old_value), after),
    ):
        if not is_same(dict(ModelSettings(without)), dict(ModelSettings(with_it))):
            return None
    if is_same(ModelSettings(after).get(place.path + key), value) and key not in place.schema.inputs:
        return None  # It is what the model has anyway.
    switch = place.schema.switches.get(key)
    if switch and not place.section.get(switch):
        return f"it counts only with {switch}"
    return "layer_types overrules it" if "layer_types" in place.section else "other keys of the config overrule it"
