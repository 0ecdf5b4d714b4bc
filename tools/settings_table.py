"""Writes `lazyckpt/architectures/settings.json` from the installed transformers. It takes about two minutes.

Which keys matter is read off each model's source. What an omitted key comes to is learned by building its config class
with each key changed in turn, and keeping the rule that predicts every result.
"""

import argparse
import dataclasses
import inspect
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from lazyckpt.architectures.settings import INERT_KEY, section_settings
from lazyckpt.architectures.settings_rope import PARAMETERS, PARTIAL, SCALING, THETA
from lazyckpt.architectures.settings_table import ALL_LAYERS, SETTINGS_TABLE, schema_from

Line = dict[str, Any]
Trial = tuple[dict[str, Any], Any]
"""Some keys, and the config object that transformers makes of them."""

_OPTIONAL_READ = re.compile(r"""(?:get|has)attr\(\s*(?:self\.)?\w*config,\s*["'](\w+)["'](?:,\s*([^(),]+)\))?""")
_OLDER_KEY = re.compile(r"""kwargs\.(?:get|pop)\(\s*["'](\w+)["'](?:,\s*([^(),]+)\))?""")
_SWITCHES = {"sliding_window": "use_sliding_window"}
_UNUSUAL_BASE = 123_456.0
_UNUSUAL_SHARE = 0.375


def plain(value: Any) -> Any:
    """A value as it comes back from JSON."""
    return json.loads(json.dumps(value, default=str))


def built(config_class: type, keys: Mapping[str, Any]) -> Any:
    """Builds a config from these keys. None if its class refuses them."""
    try:
        return config_class(**plain(keys))
    except Exception:
        return None


def value_in(config: Any, key: str) -> Any:
    """The value that the model's layers would read. None where they would fail to."""
    try:
        return plain(getattr(config, key, None))
    except Exception:
        return None


@cache
def _source_in(folder: Path) -> str:
    return "\n".join(path.read_text() for path in sorted(folder.glob("modeling_*.py")))


def _model_source(config_class: type) -> str:
    """The code that runs a config. A type without code of its own, such as exaone, runs on another's."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_MAPPING

    own = _source_in(Path(inspect.getfile(config_class)).parent)
    mappings = () if own else (MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_MAPPING)
    borrowed = next((mapping[config_class] for mapping in mappings if config_class in mapping), None)
    return _source_in(Path(inspect.getfile(borrowed)).parent) if borrowed else own


def _literals(pattern: re.Pattern[str], source: str) -> dict[str, Any]:
    """The keys that a pattern finds, each with the default that the code gives it where that is a plain value."""
    found: dict[str, Any] = {}
    for key, default in pattern.findall(source):
        try:
            found.setdefault(key, json.loads(default.lower() if default in ("True", "False") else default))
        except ValueError:
            found.setdefault(key, None)
    return found


def _declared(config_class: type) -> dict[str, Any]:
    """Each field of the class's own, with its default."""
    from transformers import PreTrainedConfig

    common = {field.name for field in dataclasses.fields(PreTrainedConfig)}
    defaults = {}
    for field in dataclasses.fields(config_class):
        if field.name not in common:
            default = field.default_factory() if callable(field.default_factory) else field.default
            defaults[field.name] = None if default is dataclasses.MISSING else plain(default)
    return defaults


def _variations(value: Any) -> list[Any]:
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [value * 2, value + 1, 3]
    return [value * 2] if isinstance(value, float) else []


def _trials(config_class: type, defaults: Mapping[str, Any], common: Mapping[str, Any]) -> list[Trial]:
    """The configs to try: `common` with each other key changed in turn, and again with the window switched on."""
    starts = [dict(common)]
    starts += [{**common, switch: True, key: 64} for key, switch in _SWITCHES.items() if switch in defaults]
    changes: list[dict[str, Any]] = [{}]
    changes += [{key: other} for key, value in defaults.items() if key not in common for other in _variations(value)]
    changes += [{THETA: _UNUSUAL_BASE}]
    tried = ((start | change, built(config_class, start | change)) for start in starts for change in changes)
    return [(keys, config) for keys, config in tried if config is not None]


def _candidate_rules(key: str, value: Any, defaults: Mapping[str, Any]) -> Iterator[list[Any]]:
    numbers = [name for name, default in defaults.items() if type(default) in (int, float) and name != key]
    yield ["constant", value]
    yield from (["multiple", name, factor] for factor in (1, 2, 4) for name in numbers)
    yield from (["quotient", first, second] for first in numbers for second in numbers if "head" in second)
    if isinstance(value, list) and value:
        yield from (["repeated", value[:period]] for period in range(1, 9))
        yield from (["sliding from", name] for name in numbers)
        kinds = [kind for number, kind in enumerate(value) if kind not in value[:number]]
        for pair in (kinds, kinds[::-1]) if len(kinds) == 2 else ():
            yield from (["every nth", name, offset, *pair] for name in numbers for offset in (0, 1))


def _rule(key: str, line: Line, trials: list[Trial]) -> list[Any] | None:
    """The rule that gives a null key its value in every trial. None if it stays null."""
    results = [(keys, value_in(config, key)) for keys, config in trials if keys.get(key) is None]
    if all(value is None for _, value in results):
        return None
    for rule in _candidate_rules(key, results[0][1], line["defaults"]):
        schema = schema_from(line | {"rules": {key: rule}, "rope": {}})
        if all(section_settings({**keys, key: None}, schema)[key] == value for keys, value in results):
            return rule
    return ["unknown"]


def _rope(config_class: type, keys: Iterable[str]) -> dict[str, Line]:
    layers: dict[str, Any] = {}

    def parameters(**stated: Any) -> dict[str, Any]:
        found = value_in(built(config_class, layers | stated), PARAMETERS) or {}
        is_nested = found and all(isinstance(value, dict | None) for value in found.values())
        return {label: value or {} for label, value in found.items()} if is_nested else {ALL_LAYERS: found}

    kinds = ["full_attention", "sliding_attention"]
    both = {"num_hidden_layers": 2, "layer_types": kinds}
    if list(parameters()) == kinds[:1] and sorted(parameters(**both)) == kinds:  # Its default has no sliding layer.
        layers |= both
    unstated = parameters()
    if layers:  # They come in the order of a set.
        unstated = dict(sorted(unstated.items()))
    bare = {"rope_type": "default"}
    stating = {PARAMETERS: bare if ALL_LAYERS in unstated else dict.fromkeys(unstated, bare)}
    filled = parameters(**stating)
    scaling = {SCALING: {"rope_type": "linear", "factor": 3.0}}
    scaled = parameters(**scaling)
    schemas = {}
    for label, usual in unstated.items():
        older_keys: dict[str, str] = {}
        for key in (key for key in dict.fromkeys([THETA, PARTIAL, *keys]) if re.search("rope|rotary|theta", key)):
            for name, unusual in ((THETA, _UNUSUAL_BASE), (PARTIAL, _UNUSUAL_SHARE)):
                trials = (parameters(**beside | {key: unusual}) for beside in ({}, stating))
                if any(found.get(label, {}).get(name) == unusual for found in trials):
                    older_keys.setdefault(name, key)
        schemas[label] = {"unstated": usual, "filled": filled.get(label, {}), "older_keys": older_keys}
        alone = parameters(**{older_keys.get(THETA, THETA): _UNUSUAL_BASE}).get(label, {})
        if THETA in older_keys and alone.get(THETA) != _UNUSUAL_BASE:
            schemas[label]["unstated_wins"] = True
            beside_scaling = parameters(**scaling, **{older_keys[THETA]: _UNUSUAL_BASE}).get(label, {})
            if label != ALL_LAYERS and beside_scaling.get(THETA) == _UNUSUAL_BASE and "factor" in beside_scaling:
                schemas[label]["scaling_states"] = True
        if label != ALL_LAYERS and scaled.get(label, {}).get("factor") != 3.0:
            schemas[label]["scaled"] = False
    return schemas if any(unstated.values()) else {}


def _line(config_class: Any) -> Line | None:
    """A config class's line of the table, without its sections. None if it cannot be built without arguments."""
    if built(config_class, {}) is None:
        return None
    own_source = inspect.getsource(config_class)
    model_source = _model_source(config_class)
    declared = _declared(config_class)
    pairs = ((alias, key) for alias, key in config_class.attribute_map.items() if alias != key)
    aliases = dict((key, alias) if alias in declared and key not in declared else (alias, key) for alias, key in pairs)
    older = _literals(_OLDER_KEY, own_source)
    optional = {key: value for key, value in _literals(_OPTIONAL_READ, model_source).items() if key not in aliases}
    if config_class.sub_configs and "hidden_size" not in declared:  # It shares its source with its parts.
        optional = {}
    rope = _rope(config_class, [*older, *declared]) if PARAMETERS in declared else {}
    spellings = {PARAMETERS, SCALING, *(key for schema in rope.values() for key in schema["older_keys"].values())}
    known = {key: value for key, value in (optional | older | declared).items() if key not in config_class.sub_configs}

    def is_read(key: str) -> bool:
        """Whether the model reads a key. Shared code for masks and caches reads the window and the layer types."""
        names = "|".join([key, *(alias for alias in aliases if aliases[alias] == key)])
        is_shared = re.search(r"^sliding_window$|layer_types|chunk_size|^is_|^tie_|max_position|^n\w*_layers?$", key)
        return bool(is_shared or re.search(rf"""config\.({names})\b|config,\s*["']({names})["']""", model_source))

    def decides_others(key: str) -> bool:
        return key in older or bool(re.search(rf"self\.{key}\b", own_source))

    inert = [key for key in known if INERT_KEY.fullmatch(key) or not (is_read(key) or decides_others(key))]
    defaults = {key: value for key, value in known.items() if key not in inert and not (rope and key in spellings)}
    switches = {key: switch for key, switch in _SWITCHES.items() if key in defaults and switch in defaults}
    line: Line = {"defaults": defaults, "aliases": aliases, "switches": switches}
    trials = _trials(config_class, defaults, {})
    line["switches"] = {key: switch for key, switch in switches.items() if _is_switched(key, switch, config_class)}

    dictionaries = [(keys, config.to_dict()) for keys, config in trials]
    rules = {}
    for key, default in defaults.items():
        # A flag may change how a value is used, as one halves a window. What it is saved as counts.
        is_kept = (plain(saved.get(key, default)) == default for keys, saved in dictionaries if key not in keys)
        if key in declared and key not in switches and default is not None and not all(is_kept):
            defaults[key] = None  # The class works it out, whatever its field says.
            rules[key] = ["unknown"]
        elif key in declared or key not in older or default is None:
            with_null = trials if defaults[key] is None else _null_trials(config_class, defaults, key)
            if rule := _rule(key, line, with_null):
                rules[key] = rule
    if "head_dim" in defaults and "head_dim" not in declared and "head_dim" not in rules:
        rules["head_dim"] = ["quotient", "hidden_size", "num_attention_heads"]  # The attention layers work it out.
    line |= {"rules": rules, "inputs": _inputs(defaults, rules, line["switches"], is_read), "rope": rope}
    return line | {"inert": [key for key in inert if not INERT_KEY.fullmatch(key)]}


def _null_trials(config_class: type, defaults: Mapping[str, Any], key: str) -> list[Trial]:
    """The configs with which to learn what a class makes of a null key. One is enough if it refuses or keeps it."""
    if value_in(built(config_class, {key: None}), key) is None:
        return []
    return _trials(config_class, defaults, {key: None})


def _is_switched(key: str, switch: str, config_class: type) -> bool:
    return not value_in(built(config_class, {key: 64, switch: False}), key)


def _inputs(defaults: Iterable[str], rules: Line, switches: Mapping[str, str], is_read: Any) -> list[str]:
    """The keys that no layer reads, and whose whole effect the rules and switches carry."""
    used = [*switches.values(), *(argument for rule in rules.values() for argument in rule[1:])]
    return [key for key in defaults if key in used and not is_read(key)]


def generated(model_types: Iterable[str]) -> dict[str, Line]:
    """A line for each model type, and one for each section whose class has no model type of its own."""
    from transformers import CONFIG_MAPPING

    table: dict[str, Line] = {}

    def add(name: str, config_class: Any) -> None:
        if name in table or (line := _line(config_class)) is None:
            return
        table[name] = line
        default = config_class()
        line["parts"] = {}
        for key in config_class.sub_configs:
            inner = type(getattr(default, key, None))
            inner_type = getattr(inner, "model_type", None)
            if inner_type is None:
                line["parts"][key] = ""
                continue
            is_listed = inner_type in CONFIG_MAPPING and CONFIG_MAPPING[inner_type] is inner
            line["parts"][key] = inner_type if is_listed else f"{name}.{key}"
            add(line["parts"][key], inner)

    for model_type in model_types:
        add(model_type, CONFIG_MAPPING[model_type])
    return {name: {key: value for key, value in line.items() if value} for name, line in table.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and exit 1 if the table is stale")
    arguments = parser.parse_args()

    os.environ["HF_HUB_OFFLINE"] = "1"  # Some default configs name a backbone on the Hub.
    from transformers import CONFIG_MAPPING

    from tools.transformers_models import silence

    silence()
    table = generated(CONFIG_MAPPING.keys())
    lines = [f'"{name}":{json.dumps(table[name], separators=(",", ":"))}' for name in sorted(table)]
    text = "{\n" + ",\n".join(lines) + "\n}\n"
    print(f"{len(table)} config classes.")
    if arguments.check:
        # As data, since transformers takes the order of some keys from a set, and so it varies between runs.
        return int(json.loads(text) != json.loads(SETTINGS_TABLE.read_text()))
    SETTINGS_TABLE.write_text(text)
    return 0


if __name__ == "__main__":
    sys.exit(main())
