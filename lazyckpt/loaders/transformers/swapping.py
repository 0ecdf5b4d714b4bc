"""Checks that the layers which transformers swaps for quantized ones, by the config, are those that are quantized."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from lazyckpt.architectures import Role
from lazyckpt.architectures.modules import ModuleClass, Modules
from lazyckpt.architectures.names import ancestors_of, is_numbered, kind_of, module_of
from lazyckpt.errors import some
from lazyckpt.formats.conventions.compressed_tensors.groups import METHOD, Groups
from lazyckpt.formats.conventions.skip_lists import PATTERN_MARK, all_endings, matches, names_in
from lazyckpt.loaders.loader import Outcome, Problem
from lazyckpt.loaders.transformers.decoding import decodes_while_loading
from lazyckpt.loaders.transformers.families import Family
from lazyckpt.loaders.transformers.layers import WeightKind, fault_of, is_listed
from lazyckpt.model import Component, Config

_SKIP_LIST_KEYS = {"bitsandbytes": ("llm_int8_skip_modules",), "fp8": ("modules_to_not_convert", "ignored_layers")}
_PLAIN_NAME = re.compile(r"[\w.]+")
_NUMBER = re.compile(r"(?<![A-Za-z_\d])\d")


def method_of(entry: Config) -> str | None:
    if entry.get("load_in_4bit") or entry.get("load_in_8bit"):
        return "bitsandbytes"
    method = entry.get("quant_method")
    return None if method is None else str(method)


class _Quantizer(ABC):
    """Predicts which modules one of transformers' quantizers replaces with quantized layers."""

    def __init__(self, modules: Modules, entries: Sequence[str]) -> None:
        self._modules = modules
        numbered = [entry for entry in entries if _NUMBER.search(entry)]
        self._has_numbered_pattern = not all(map(_PLAIN_NAME.fullmatch, numbered))
        self._numbered_kinds = {kind_of(entry).strip(".") for entry in numbered}

    @abstractmethod
    def swaps(self, module: str) -> bool: ...

    def tells_apart(self, module: str) -> bool:
        """Whether this quantization config may give a kind of module, such as `q_proj`, other settings by layer."""
        kind = kind_of(module)
        return self._has_numbered_pattern or not self._numbered_kinds.isdisjoint(
            [*all_endings(kind), *ancestors_of(kind)]
        )


class _CompressedTensors(_Quantizer):
    def __init__(self, modules: Modules, entry: Config) -> None:
        groups = Groups(entry).by_name.values()
        targets = [target for group in groups if group.get("weights") for target in names_in(group, "targets")]
        ignored = names_in(entry, "ignore")
        super().__init__(modules, [*targets, *ignored])
        self._targets = _Targets(targets)
        self._ignored = _Targets(ignored)

    def swaps(self, module: str) -> bool:
        module_class = self._modules.class_of(module)
        if not module_class.is_linear and module_class is not ModuleClass.EMBEDDING:
            return False
        class_name = "Linear" if module_class.is_linear else "Embedding"
        return self._targets.cover(module, class_name) and not self._ignored.cover(module, class_name)


class _Targets:
    """The `targets` or `ignore` list of a compressed-tensors config: module names, class names and `re:` patterns."""

    def __init__(self, entries: Sequence[str]) -> None:
        self._names = set(entries)
        self._patterns = [entry for entry in entries if entry.startswith(PATTERN_MARK)]

    def cover(self, module: str, class_name: str) -> bool:
        if module in self._names or class_name in self._names:
            return True
        return any(matches(module, pattern) for pattern in self._patterns)


class _SkipListed(_Quantizer):
    """Predicts which layers transformers' bitsandbytes or FP8 quantizer replaces: linear ones not listed to skip."""

    def __init__(self, modules: Modules, listed: Sequence[str], classes: Sequence[ModuleClass]) -> None:
        entries = [*listed, *modules.facts.float32]
        super().__init__(modules, entries)
        self._classes = classes
        self._names = {entry for entry in entries if _PLAIN_NAME.fullmatch(entry) and _NUMBER.search(entry)}
        self._others = [entry for entry in entries if entry not in self._names]

    def swaps(self, module: str) -> bool:
        is_named = not self._names.isdisjoint([*all_endings(module), *ancestors_of(module)])
        return self._modules.class_of(module) in self._classes and not is_named and not is_listed(module, self._others)


def _quantizer_for(modules: Modules, entry: Config, kinds: Sequence[WeightKind]) -> _Quantizer | None:
    method = method_of(entry)
    if method == METHOD:
        return _CompressedTensors(modules, entry)
    if method not in _SKIP_LIST_KEYS:
        return None
    key = next((key for key in _SKIP_LIST_KEYS[method] if entry.get(key) is not None), None)
    listed = names_in(entry, key) if key else _usual_skip_list(modules, kinds)
    if method == "bitsandbytes":
        return _SkipListed(modules, listed, (ModuleClass.LINEAR, ModuleClass.CONV1D))
    # This quantizer alone renames its list as it does the weights.
    renamed = (
        [module for name in listed for module in modules.loaded_modules(f"{name}.weight")] if modules.rules else []
    )
    return _SkipListed(modules, [*listed, *renamed], (ModuleClass.LINEAR, ModuleClass.GROUPED))


def _usual_skip_list(modules: Modules, kinds: Sequence[WeightKind]) -> list[str]:
    """The modules that transformers leaves unquantized by default: tied weights, the head, and the last module.

    Which module is last depends on the class, so every dense module outside the base model is assumed to be.
    """
    base = modules.facts.base
    dense = [kind.module for kind in kinds if kind.format is None and not is_numbered(kind.module)]
    outside = [module for module in dense if not (base and module.startswith(base))]
    return ["lm_head", *map(modules.full_name, modules.facts.ties), *outside]


def problems(component: Component, kinds: Sequence[WeightKind]) -> Iterator[Problem]:
    """Finds layers that the config makes transformers take for dense though they are quantized, or the reverse."""
    modules = component.modules
    entry = component.quantization_config
    quantizer = _quantizer_for(modules, entry, kinds)
    if quantizer is None:
        return
    layers = [kind for kind in kinds if _is_layer(component, kind)]
    unswapped = [name for kind in layers if kind.format for name in _mismatched(modules, quantizer, kind)]
    unfilled = []
    if modules.is_known and not modules.unknown_types:  # Else it is not known which matrices are linear layers.
        unfilled = [name for kind in layers if not kind.format for name in _mismatched(modules, quantizer, kind)]
        # transformers builds no draft head.
        unfilled = [name for name in unfilled if component.role(component.weights[name]) is not Role.DRAFT]
        unfilled += filter(quantizer.swaps, _tied_heads(modules, kinds))
    if unswapped:
        yield _mismatch(layers, f"takes {some(unswapped)} for dense, though it is quantized")
    if unfilled:
        yield _mismatch(layers, f"takes {some(unfilled)} for quantized, though it is dense")
    if method_of(entry) == METHOD:
        yield from _group_problems(modules, Groups(entry), quantizer, layers)


def _is_layer(component: Component, kind: WeightKind) -> bool:
    """Whether these weights are plain 2-D layers, which can be checked against the quantization config's lists."""
    if len(kind.weight.shape) != 2 or not kind.weight.name.endswith(".weight") or kind.is_stacked:
        return False
    is_decoded = decodes_while_loading(component)
    return not (kind.format and fault_of(component.modules, kind.weight.name, kind.format, is_decoded=is_decoded))


def _loaded_modules(modules: Modules, quantizer: _Quantizer, kind: WeightKind) -> Iterator[tuple[str, str]]:
    """Yields each stored weight's name with its module in transformers, or one sample if all layers are alike."""
    for name in kind.names if quantizer.tells_apart(kind.module) else kind.names[:1]:
        yield from ((name, module) for module in modules.loaded_modules(name))


def _mismatched(modules: Modules, quantizer: _Quantizer, kind: WeightKind) -> list[str]:
    is_quantized = kind.format is not None
    pairs = _loaded_modules(modules, quantizer, kind)
    names = dict.fromkeys(name for name, module in pairs if quantizer.swaps(module) != is_quantized)
    if names and not quantizer.tells_apart(kind.module):
        return list(kind.names)
    return list(names)


def _tied_heads(modules: Modules, kinds: Sequence[WeightKind]) -> list[str]:
    """The tied output heads, which the model has though no tensor is stored for them."""
    if not modules.is_tied or modules.model_class != modules.facts.model_class:
        return []
    stored = {kind.module for kind in kinds}
    return [head for head in map(modules.full_name, modules.facts.ties) if head not in stored]


def _mismatch(layers: Sequence[WeightKind], deed: str) -> Problem:
    cause = f"By the quantization_config, transformers {deed}."
    families = {kind.family for kind in layers}
    if Family.FP8_BLOCKS in families:
        return Problem(Outcome.LOADS, f"{cause} That matters on a GPU with FP8. There, load it with dequantize=True.")
    # bitsandbytes' codes have a shape of their own. What compressed-tensors misses is made up.
    outcome = Outcome.FAILS if Family.BITSANDBYTES in families else Outcome.WRONG
    return Problem(outcome, f"{cause} Dequantize, and quantize again.")


def _group_problems(
    modules: Modules, groups: Groups, quantizer: _Quantizer, layers: Sequence[WeightKind]
) -> Iterator[Problem]:
    if len(groups.by_name) < 2:
        return
    misplaced = []
    settings = set()
    for kind in layers:
        for name, module in _loaded_modules(modules, quantizer, kind) if kind.format else ():
            own = groups.weight_settings(module_of(name))
            settings.add(repr(own))
            if quantizer.swaps(module) and own and groups.weight_settings(module) != own:
                misplaced.append(name)
    if misplaced:
        yield Problem(
            Outcome.FAILS,
            f"transformers renames {some(misplaced)}, and then takes it for one of another group of the config. "
            "For transformers, use one format.",
        )
    if len(settings) > 1:
        yield Problem(
            Outcome.LOADS,
            "With CompressedTensorsConfig(dequantize=True), transformers decodes every layer by the first group of a "
            "mixed checkpoint. Load it without that option.",
        )
