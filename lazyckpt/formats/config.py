"""Keeps a config's account of quantization and dtype true as tensors change."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from lazyckpt.errors import RefusedError
from lazyckpt.formats.architectures import SUBTREES, experts_module, loaded_names, module_of, tied_heads
from lazyckpt.graph.dtypes import DENSE_FLOATS, DType
from lazyckpt.model import Component, Config

_KEYS = ("quantization_config", "compression_config")
_SKIP_LISTS = {"compressed-tensors": "ignore", "modelopt": "ignore", "bitsandbytes": "llm_int8_skip_modules"}
# Leading parts that transformers adds, drops or reorders between a file and its model.
_WRAPPERS = re.compile(r"(?:(?:model|transformer|language_model|text_model|thinker)\.)*")


def quantization_config(component: Component) -> Config:
    """Empty if there is none."""
    config = component.setting(*_KEYS)
    if config is not None and not isinstance(config, dict):
        raise RefusedError(f"{component.config_name}: expected quantization_config to be an object, found {config!r}.")
    return config or {}


def variant_of(component: Component) -> str:
    """What the config calls the format, in brackets after a space; empty if it does not say."""
    config = quantization_config(component)
    keys = ("quant_method", "format", "quant_algo", "checkpoint_format", "version")
    named = ", ".join(f"{key} {config[key]!r}" for key in keys if isinstance(config.get(key), str))
    return f" ({named})" if named else ""


def without_skip_list(config: Config) -> Config:
    return {key: value for key, value in config.items() if key != _skip_key(config)}


def _skip_key(config: Config) -> str:
    usual = "ignored_layers" if "ignored_layers" in config else "modules_to_not_convert"
    return _SKIP_LISTS.get(str(config.get("quant_method")), usual)


def with_quantization_config(component: Component, entry: Config | None) -> Component:
    """Sets the entry at the top of the config, or removes it."""

    def stripped(section: Config) -> dict[str, Any]:
        return {
            key: stripped(value) if isinstance(value, dict) else value
            for key, value in section.items()
            if key not in _KEYS
        }

    if entry is None:
        return component.with_config(None if component.config is None else stripped(component.config))
    return component.with_config(stripped(component.config or {}) | {"quantization_config": dict(entry)})


def with_dtype(component: Component, dtype: DType) -> Component:
    def retyped(section: Config) -> dict[str, Any]:
        return {
            key: retyped(value)
            if isinstance(value, dict) and key.endswith("_config") and key not in _KEYS
            else dtype.name
            if key in ("dtype", "torch_dtype") and isinstance(value, str)
            else value
            for key, value in section.items()
        }

    return component if component.config is None else component.with_config(retyped(component.config))


def dense_modules(component: Component) -> list[str]:
    """Every module that a loader might take for a quantized linear layer, but that is dense."""
    tensors = component.tensors
    stored = [
        module_of(name)
        for name, node in tensors.items()
        if name.endswith(".weight") and len(node.shape) == 2 and node.dtype in DENSE_FLOATS
        if f"{name}.absmax" not in tensors  # bitsandbytes may store its codes as floats.
    ]
    owners = {name.rpartition(".")[0] for name in tensors if ".weight" in name or name.endswith(".qweight")}
    heads = [head for head in tied_heads(component) if head not in owners]
    # transformers replaces a layer's experts as one module, whichever way they are stored.
    experts: dict[str, bool] = {}
    for name, node in tensors.items():
        if "experts." in name and (module := experts_module(name)):
            experts[module] = experts.get(module, True) and node.dtype in DENSE_FLOATS
    return [*stored, *heads, *loaded_names(component, stored), *(module for module in experts if experts[module])]


def skip_list(dense: Sequence[str], quantized: Sequence[str], regex_prefix: str | None) -> list[str]:
    """The dense modules by their stored names, and by their endings where a loader may rename them.

    `regex_prefix` marks a regular expression in this list; None means that entries match as plain endings.
    """
    entries = list(dense)
    is_composite = False
    for subtree in map(re.compile, SUBTREES):
        if any(map(subtree.match, dense)) and not any(map(subtree.match, quantized)):
            entries.append((regex_prefix or "") + subtree.pattern)
            dense, is_composite = [name for name in dense if not subtree.match(name)], True
    if not is_composite and all(name.startswith("model.") and ending_of(name) == name[6:] for name in quantized):
        dense = [name for name in dense if not name.startswith("model.") and name != "lm_head"]
    if not dense:
        return entries
    taken = {
        ".".join(parts[start:]) for parts in (name.split(".") for name in quantized) for start in range(len(parts))
    }
    for ending in dict.fromkeys(map(ending_of, dense)):
        if ending not in taken:
            entries.append(ending if regex_prefix is None else rf"{regex_prefix}(.*\.)?{re.escape(ending)}$")
    return list(dict.fromkeys(entries))


def ending_of(module: str) -> str:
    """The part of a module's name that survives loading."""
    return _WRAPPERS.sub("", module, count=1)


def after_edit(component: Component, quantized: Iterable[str], renamed: Mapping[str, str] | None = None) -> Component:
    """Mends the config once only the weights `quantized` are left so, and modules have been `renamed`."""
    config, modules = dict(quantization_config(component)), [module_of(name) for name in quantized]
    if not config:
        return component
    if not modules:
        return with_quantization_config(component, None)
    method = str(config.get("quant_method"))
    key = _skip_key(config)
    listed = [(renamed or {}).get(entry, entry) for entry in names_in(config, key)]
    skipped = skip_list(dense_modules(component), modules, "re:" if method == "compressed-tensors" else None)
    config[key] = list(dict.fromkeys([*listed, *skipped]))
    if renamed and isinstance(groups := config.get("config_groups"), dict):
        config["config_groups"] = {name: _retargeted(group, renamed) for name, group in groups.items()}
    return with_quantization_config(component, config)


def names_in(section: Config, key: str) -> list[str]:
    names = section.get(key) or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise RefusedError(f"quantization_config: expected {key} to be a list of names, found {names!r}.")
    return names


def _retargeted(group: Any, renamed: Mapping[str, str]) -> Any:
    if not isinstance(group, dict):
        return group
    targets = names_in(group, "targets")
    followers = [new for old, new in renamed.items() if any(is_target(old, target) for target in targets)]
    return group | {"targets": list(dict.fromkeys([*(name for name in targets if name not in renamed), *followers]))}


def is_target(module: str, target: str) -> bool:
    """compressed-tensors' rule for a name. A target may also be a class, which this cannot see."""
    try:
        return bool(re.match(target[3:], module)) if target.startswith("re:") else target == module
    except re.error as error:
        raise RefusedError(f"quantization_config: {target} is not a valid pattern ({error}).") from error
