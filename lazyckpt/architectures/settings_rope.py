"""Reads and changes a config's rotary position embedding (RoPE), whichever way it is spelled.

transformers 4 writes `rope_theta` and `rope_scaling`. transformers 5 writes one `rope_parameters`, but still reads the
older keys: `rope_scaling` then replaces all of `rope_parameters`, while `rope_theta` gives way to it.
"""

from collections.abc import Mapping
from typing import Any, TypeAlias

from lazyckpt.architectures.configs import Config, with_dotted
from lazyckpt.architectures.settings_table import ALL_LAYERS, RopeSchema

PARAMETERS = "rope_parameters"
SCALING = "rope_scaling"
THETA = "rope_theta"
PARTIAL = "partial_rotary_factor"
_TYPE = "rope_type"
_ORIGINAL_LENGTH = "original_max_position_embeddings"
_LENGTH = "max_position_embeddings"
_STRETCHING = ("llama3", "yarn", "longrope")
_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
# What transformers' own RoPE functions read, and what some models add.
_READ_PARAMETERS = frozenset(
    {
        *(_TYPE, THETA, PARTIAL, _LENGTH, _ORIGINAL_LENGTH, *_YARN_DEFAULTS, "factor", "attention_factor"),
        *("mscale", "mscale_all_dim", "short_factor", "long_factor", "low_freq_factor", "high_freq_factor"),
        *("mrope_section", "mrope_interleaved", "interleaved", "llama_4_scaling_beta", "alpha"),
        *("short_mscale", "long_mscale"),
    }
)

RopeSchemas: TypeAlias = Mapping[str, RopeSchema]
USUAL_ROPE: RopeSchemas = {ALL_LAYERS: RopeSchema(older_keys={THETA: THETA, PARTIAL: PARTIAL})}
"""For a model type that the table lacks. Its defaults are not known."""


def rope_keys(schemas: RopeSchemas) -> set[str]:
    """The config keys that affect RoPE."""
    older = (key for schema in schemas.values() for key in schema.older_keys.values())
    return {PARAMETERS, SCALING, *older} if schemas else set()


def rope_of(section: Config, schemas: RopeSchemas, length: Any) -> dict[str, Any]:
    """A config's effective RoPE parameters, with defaults filled in and no-ops dropped, for context `length`."""
    by_label = {
        label: _canonical(_completed(section, label, schema), section, length) for label, schema in schemas.items()
    }
    return by_label.get(ALL_LAYERS, by_label)


def _as_dict(value: object) -> dict[str, Any]:
    return dict(value) if isinstance(value, dict) else {}


def _completed(section: Config, label: str, schema: RopeSchema) -> dict[str, Any]:
    scaling = _as_dict(section.get(SCALING)) if schema.scaled else {}
    stated = _as_dict(section.get(PARAMETERS))
    stated = (scaling or stated) if label == ALL_LAYERS else _as_dict(stated.get(label))
    older = {name: section[key] for name, key in schema.older_keys.items() if section.get(key) is not None}
    given = stated | scaling
    if "type" in given:
        given.setdefault(_TYPE, given.pop("type"))
    if given.get(_TYPE) == "default" and schema.filled.get(_TYPE) == "axial":  # A vision tower's older spelling.
        given[_TYPE] = "axial"
    if stated or (scaling and schema.scaling_states):
        return {**schema.filled, **older, **given}
    return {**schema.unstated, **({} if schema.unstated_wins else older), **given}


def _canonical(rope: dict[str, Any], section: Config, length: Any) -> dict[str, Any]:
    """Normalizes RoPE parameters (type aliases, derived factor, defaults), so equivalent configs compare equal."""
    rope = {_TYPE: "default"} | {name: value for name, value in rope.items() if value is not None and name != "type"}
    if rope[_TYPE] == "mrope":
        rope[_TYPE] = "default"
    if rope[_TYPE] == "su" or (rope[_TYPE] == "yarn" and "long_factor" in rope):  # Its earlier names.
        rope[_TYPE] = "longrope"
    if rope[_TYPE] in _STRETCHING:
        original = rope[_ORIGINAL_LENGTH] = section.get(_ORIGINAL_LENGTH) or rope.get(_ORIGINAL_LENGTH) or length
        if isinstance(length, int) and isinstance(original, int) and original > 0 and abs(length) < 2**63:
            rope.setdefault("factor", length / original)
    if rope[_TYPE] == "dynamic":
        rope[_LENGTH] = length
    neutral = {PARTIAL: 1, **(_YARN_DEFAULTS if rope[_TYPE] == "yarn" else {})}
    return {name: value for name, value in rope.items() if name not in neutral or value != neutral[name]}


def as_stated(rope: Config) -> dict[str, Any]:
    """Converts normalized RoPE parameters back into a value for the config's `rope_parameters`."""
    is_dynamic = rope.get(_TYPE) == "dynamic"
    kept = {name: value for name, value in rope.items() if not (is_dynamic and name == _LENGTH)}
    return {name: as_stated(value) if isinstance(value, dict) else value for name, value in kept.items()}


def unread_parameters(rope: Config) -> set[str]:
    """The names of the RoPE parameters that have no effect, such as a factor without a type of scaling."""
    unread = set()
    for name, value in rope.items():
        if isinstance(value, dict):  # Of one type of layer.
            unread |= unread_parameters(value)
        elif name not in _READ_PARAMETERS or (name == "factor" and rope.get(_TYPE) == "default" and value != 1):
            unread.add(name)
    return unread


def forgotten_parameters(section: Config, schemas: RopeSchemas) -> list[str]:
    """Names the `rope_parameters`, such as `rope_theta`, that loaders lose when `rope_scaling` is also set."""
    schema = schemas.get(ALL_LAYERS)
    if schema is None or not _as_dict(section.get(SCALING)):
        return []
    stated = _as_dict(section.get(PARAMETERS))
    used = {PARTIAL: 1} | _completed(section, ALL_LAYERS, schema)
    return [name for name in (THETA, PARTIAL) if stated.get(name) is not None and stated[name] != used.get(name)]


def with_rope_key(section: Config, schemas: RopeSchemas, dotted_key: str, value: Any) -> Config:
    """Sets a RoPE key of a config, and updates its other spellings (transformers 4 and 5) to agree.

    A new `rope_scaling` keeps the model's `rope_theta` and `partial_rotary_factor`, unless it states its own.
    """
    key = dotted_key.partition(".")[0]
    before = {label: _completed(section, label, schema) for label, schema in schemas.items()}
    if key != dotted_key and not section.get(key):  # The rest of it stands under the other spelling.
        section = {**section, key: before.get(ALL_LAYERS, before) if key == PARAMETERS else _scaling(before, schemas)}
    changed = dict(with_dotted(section, dotted_key, value))
    after = {label: _after(changed, key, label, schema, before[label]) for label, schema in schemas.items()}

    if changed.get(PARAMETERS) is not None or any(schema.unstated_wins for schema in schemas.values()):
        changed[PARAMETERS] = after.get(ALL_LAYERS, after)
    # Whatever reads a config of transformers 4 may know only its spelling.
    is_older = any(older_key in section for older_key in rope_keys(schemas) - {PARAMETERS})
    if key == PARAMETERS and (changed.get(SCALING) or (is_older and _scaling(after, schemas))):
        changed[SCALING] = _scaling(after, schemas)
    # Layers that share an older key may differ in its value. Those that always heed the key come last, and decide.
    for label, schema in sorted(schemas.items(), key=lambda item: not item[1].unstated_wins):
        for name, older_key in schema.older_keys.items():
            wanted = after[label].get(name)
            if wanted is not None and (older_key in changed or _completed(changed, label, schema).get(name) != wanted):
                changed[older_key] = wanted
            if name in _as_dict(changed.get(SCALING)) and schema.scaled:
                changed[SCALING] = {**changed[SCALING], name: wanted}
    return changed


def _after(changed: Config, key: str, label: str, schema: RopeSchema, before: dict[str, Any]) -> dict[str, Any]:
    """The RoPE parameters of one type of layer, after the user has set the config key `key`."""
    if key not in (PARAMETERS, SCALING):
        return before | {name: changed[key] for name, older_key in schema.older_keys.items() if older_key == key}
    if key == SCALING and not schema.scaled:
        return before
    given = _as_dict(changed[key])
    if key == PARAMETERS and label != ALL_LAYERS:
        given = _as_dict(given.get(label, before))
    kept = {name: before[name] for name in (THETA, PARTIAL, "mrope_section", "mrope_interleaved") if name in before}
    return {_TYPE: given.get("type", "default"), **kept, **given}


def _scaling(ropes: Mapping[str, Config], schemas: RopeSchemas) -> dict[str, Any] | None:
    """Turns RoPE parameters into a value for the older key `rope_scaling`."""
    rope = next((ropes[label] for label, schema in schemas.items() if schema.scaled), {})
    scaling = {name: value for name, value in rope.items() if name not in (THETA, PARTIAL)}
    return None if scaling in ({}, {_TYPE: "default"}) else scaling
