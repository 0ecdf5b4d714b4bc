"""The list of modules that a loader must leave dense, which every quantization config has in some form."""

import re
from collections.abc import Iterable

from lazyckpt.architectures.names import SUBTREES, ending_of, module_of
from lazyckpt.errors import RefusedError
from lazyckpt.model import Change, Component, Config

PATTERN_MARK = "re:"
"""What starts a regular expression in compressed-tensors' lists."""

_KEYS_BY_METHOD = {"compressed-tensors": "ignore", "modelopt": "ignore", "bitsandbytes": "llm_int8_skip_modules"}


def list_key(entry: Config) -> str:
    """The key under which a quantization config lists its unquantized modules, such as `ignore`."""
    usual = "ignored_layers" if "ignored_layers" in entry else "modules_to_not_convert"
    return _KEYS_BY_METHOD.get(str(entry.get("quant_method")), usual)


def without_skip_list(entry: Config) -> Config:
    """A quantization config without its list of dense modules."""
    return {key: value for key, value in entry.items() if key != list_key(entry)}


def names_in(section: Config, key: str) -> list[str]:
    """The list of names under a key of a quantization config. Refuses anything else there."""
    names = section.get(key) or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise RefusedError(f"quantization_config: expected {key} to be a list of names, found {names!r}.")
    return names


def matches(module: str, target: str) -> bool:
    """Whether a module's name equals a compressed-tensors target, or matches it as a `re:` pattern."""
    if not target.startswith(PATTERN_MARK):
        return target == module
    return compiled(target).match(module) is not None


def compiled(entry: str) -> re.Pattern[str]:
    """Compiles a `re:` pattern from a quantization config's `ignore` or `targets`. Refuses an invalid one."""
    try:
        return re.compile(entry.removeprefix(PATTERN_MARK))
    except re.error as error:
        raise RefusedError(f"quantization_config: {entry} is not a valid pattern ({error}).") from error


def all_endings(module: str) -> list[str]:
    """Every dotted suffix of a module's name, from the whole name to its last part."""
    parts = module.split(".")
    return [".".join(parts[start:]) for start in range(len(parts))]


def skip_list(component: Component, *, marks_patterns: bool = False) -> list[str]:
    """Builds a skip list: the dense modules by their stored names, and by suffix where a loader may rename them.

    Without `marks_patterns`, the loader matches entries as plain endings.
    """
    dense = component.dense_modules()
    quantized = [module_of(name) for name in component.quantized]
    mark = PATTERN_MARK if marks_patterns else ""
    entries = list(dense)
    has_subtree = False
    for subtree in SUBTREES:
        if any(map(subtree.match, dense)) and not any(map(subtree.match, quantized)):
            entries.append(mark + subtree.pattern)
            dense = [name for name in dense if not subtree.match(name)]
            has_subtree = True
    if not has_subtree and all(map(_loads_as_stored, quantized)):
        dense = [name for name in dense if not name.startswith("model.") and name != "lm_head"]
    if not dense:
        return entries
    taken = {ending for name in quantized for ending in all_endings(name)}
    endings = [ending for ending in map(ending_of, dense) if ending not in taken]
    if marks_patterns:
        endings = [rf"{mark}(.*\.)?{re.escape(ending)}$" for ending in endings]
    return list(dict.fromkeys([*entries, *endings]))


def _loads_as_stored(module: str) -> bool:
    return module == f"model.{ending_of(module)}"


def renamed_modules(change: Change) -> dict[str, str]:
    """Maps old module names to new ones, for the weights that a transform renamed."""
    return {module_of(old): module_of(new) for old, new in change.renamed.items() if old.endswith(".weight")}


def mended(change: Change) -> Config:
    """Updates a config's skip list for new dense modules. Old entries stay, as they may name modules in no file."""
    entry = change.before.quantization_config
    renamed = renamed_modules(change)
    if not entry or not (renamed or _has_new_dense_weight(change)):
        return entry
    key = list_key(entry)
    listed = [renamed.get(name, name) for name in names_in(entry, key)]
    listed = _sparing(listed, set(map(module_of, change.after.quantized)).intersection(renamed.values()))
    marks_patterns = entry.get("quant_method") == "compressed-tensors"
    derived = skip_list(change.after, marks_patterns=marks_patterns)
    return {**entry, key: list(dict.fromkeys([*listed, *derived]))}


def _has_new_dense_weight(change: Change) -> bool:
    return not change.after.dense.keys() <= change.before.dense.keys()


def _sparing(entries: Iterable[str], modules: set[str]) -> list[str]:
    """Removes from a skip list the entries that match any of these modules."""
    endings = {ending for module in modules for ending in all_endings(module)}

    def hits(entry: str) -> bool:
        if entry.startswith(PATTERN_MARK):
            return any(matches(module, entry) for module in modules)
        return entry in endings

    return [entry for entry in entries if not hits(entry)]
