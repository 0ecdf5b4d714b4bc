"""Changes one setting of a config so that loaders follow it, or tells why they would not."""

import difflib
from typing import Any, NamedTuple

from lazyckpt.architectures.configs import DTYPE_KEYS, Config, language_path, with_dotted
from lazyckpt.architectures.settings import INERT_KEY, ModelSettings, is_same, rope_schemas, schema_for
from lazyckpt.architectures.settings_rope import PARAMETERS, rope_keys, unread_parameters, with_rope_key
from lazyckpt.architectures.settings_table import ALL_LAYERS, ConfigSchema

_TEXT = "text_config."
# Every config has these, or engines read them from any.
_COMMON_KEYS = ("model_type", "is_encoder_decoder", "is_causal", "num_labels", "tie_word_embeddings")


class _Place(NamedTuple):
    """The sub-config that a dotted key such as `text_config.rope_theta` points into, and the rest of that key."""

    path: str
    """How the keys of that section begin, such as `text_config.`."""
    section: Config
    schema: ConfigSchema | None
    rest: str
    is_flat: bool = False
    """Whether the key is of a `text_config` that transformers 4 wrote into the section around it."""

    @property
    def settings_path(self) -> str:
        """The prefix, such as `text_config.`, that this sub-config's keys have in the flattened model settings."""
        return self.path + (_TEXT if self.is_flat else "")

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
    if place.schema and "text_config" in place.schema.parts and place.section.get("text_config") is None:
        inner_schema = schema_for({}, place.schema.parts["text_config"])
        is_inner = place.rest.startswith(_TEXT) or place.key not in _keys_of(place.schema)
        if inner_schema and "hidden_size" in place.section and is_inner:
            return place._replace(schema=inner_schema, rest=place.rest.removeprefix(_TEXT), is_flat=True)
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
    if place.key in DTYPE_KEYS:
        return list(DTYPE_KEYS)
    aliases = place.schema.aliases if place.schema else {}
    usual = aliases.get(place.key, place.key)
    return [usual, *(alias for alias, key in aliases.items() if key == usual)]


def setting_named(config: Config, dotted_key: str) -> str:
    """Translates a dotted config key, which may be an alias, to its canonical key in `ModelSettings`."""
    place = _place_of(config, dotted_key)
    is_rope = place.key in rope_keys(rope_schemas(place.schema))
    if place.key in ("model_type", "id2label"):  # These are of the whole model.
        return place.path + place.key
    return place.settings_path + (PARAMETERS if is_rope else _spellings(place)[0])


def why_ignored(before: Config, after: Config, dotted_key: str, value: Any) -> str | None:
    """The reason why loaders will ignore a config key that the user has set, or None if it takes effect."""
    place = _place_of(after, dotted_key)
    if INERT_KEY.fullmatch(place.key) or place.key in _COMMON_KEYS:
        return None
    known = _keys_of(place.schema) if place.schema else set()
    is_new_at_top = not place.path and place.key not in known and place.key not in before
    if is_new_at_top and (own := _language_models_key(after, dotted_key)):
        return f"the language model's own is {own}"
    if place.schema is None or "auto_map" in after:  # A model's own code may read anything.
        return None
    if place.key not in known:
        alike = difflib.get_close_matches(place.key, sorted(known), n=1)
        return "this model type has no such setting" + (f", though it has {alike[0]}" if alike else "")
    if place.key in place.schema.inert:
        return "no layer of this model type reads it"
    if place.key in rope_keys(place.schema.rope):
        layer_types = place.schema.rope.keys()
        given = with_dotted({}, place.rest, value).get(PARAMETERS)
        if ALL_LAYERS not in layer_types and isinstance(given, dict) and given.keys() - layer_types:
            return f"this model has a RoPE for each type of layer, under {' and '.join(layer_types)}"
        return _why_rope_is_unread(before, after, place.settings_path + PARAMETERS)
    return _why_overruled(before, after, dotted_key, value)


def _language_models_key(config: Config, dotted_key: str) -> str | None:
    """Turns a key such as `rope_theta` into `text_config.rope_theta`, if the language model has it. Else None."""
    path = language_path(config)
    inner = _place_of(config, path + dotted_key)
    has_key = inner.key in inner.section or (inner.schema and inner.key in _keys_of(inner.schema))
    return path + dotted_key if path and has_key else None


def _why_rope_is_unread(before: Config, after: Config, key: str) -> str | None:
    earlier, later = (unread_parameters(ModelSettings(config).get(key, {})) for config in (before, after))
    unread = sorted(later - earlier)
    return f"RoPE of this rope_type does not read {', '.join(unread)}" if unread else None


def _why_overruled(before: Config, after: Config, dotted_key: str, value: Any) -> str | None:
    """Why a key that was set has no effect: another key switches it off, or a stated list overrides it."""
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
    if is_same(ModelSettings(after).get(place.settings_path + key), value) and key not in place.schema.inputs:
        return None  # It is what the model has anyway.
    switch = place.schema.switches.get(key)
    if switch and not place.section.get(switch):
        return f"it counts only with {switch}"
    return "layer_types overrules it" if "layer_types" in place.section else "other keys of the config overrule it"
