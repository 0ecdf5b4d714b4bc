"""Where a config keeps its language model, and how to read and change the settings there."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from lazyckpt.errors import RefusedError

Config: TypeAlias = Mapping[str, Any]

DTYPE_KEYS = ("dtype", "torch_dtype")

# NeMo 2 uses `config`.
_LANGUAGE_SECTIONS = ("thinker_config", "text_config", "llm_config", "language_config", "config")
_MULTI_TOKEN_COUNTS = ("num_nextn_predict_layers", "mtp_num_hidden_layers")


def _inner_key(section: Config) -> str | None:
    return next((key for key in _LANGUAGE_SECTIONS if isinstance(section.get(key), dict)), None)


def sections(config: Config | None) -> list[Config]:
    """Lists the config and each sub-config, such as `text_config`, down to that of the language model."""
    found = [config or {}]
    while key := _inner_key(found[-1]):
        found.append(found[-1][key])
    return found


def language_path(config: Config | None) -> str:
    """The prefix of the dotted keys of the language model's settings, such as `text_config.`."""
    return "".join(f"{_inner_key(section)}." for section in sections(config)[:-1])


def setting(config: Config | None, *keys: str) -> Any:
    """Looks up any of `keys` in the config, then in its nested language-model sections. None if absent."""
    return _first_value(sections(config), keys)


def language_setting(config: Config | None, *keys: str) -> Any:
    """Looks up any of `keys` in the language model's section first, then in the configs around it."""
    return _first_value(reversed(sections(config)), keys)


def _first_value(searched: Iterable[Config], keys: tuple[str, ...]) -> Any:
    values = (section.get(key) for section in searched for key in keys)
    return next((value for value in values if value is not None), None)


def with_language_settings(config: Config, settings: Config) -> Config:
    """Sets keys in a config and in its `text_config` or the like. Outer levels never gain a new `vocab_size`."""
    key = _inner_key(config)
    if key is None:
        return {**config, **settings}
    outer = {name: value for name, value in settings.items() if name != "vocab_size" or name in config}
    return {**config, **outer, key: with_language_settings(config[key], settings)}


def with_stated_setting(config: Config, name: str, value: Any) -> Config:
    """Sets a key in the language model's config section, and in each outer section that already has it."""
    key = _inner_key(config)
    if key is None:
        return {**config, name: value}
    outer = {name: value} if name in config else {}
    return {**config, **outer, key: with_stated_setting(config[key], name, value)}


def with_dotted(config: Config, key: str, value: Any) -> Config:
    """Sets a key such as `text_config.rope_theta`, and adds any section on the way that is missing."""
    first, _, rest = key.partition(".")
    if not rest:
        return {**config, first: value}
    section = config.get(first)
    if section is not None and not isinstance(section, dict):
        raise RefusedError(f"The config's {first} is {section!r:.80}, so it has no key {rest}. Set all of {first}.")
    return {**config, first: with_dotted(section or {}, rest, value)}


def multi_token_layer_count(config: Config | None) -> int:
    count = setting(config, *_MULTI_TOKEN_COUNTS)
    return count if isinstance(count, int) else 0


def without_multi_token_layers(config: Config) -> Config:
    changed = dict(config)
    for key, value in config.items():
        if key in _MULTI_TOKEN_COUNTS:
            changed[key] = 0
        elif isinstance(value, dict):
            changed[key] = without_multi_token_layers(value)
    return changed
