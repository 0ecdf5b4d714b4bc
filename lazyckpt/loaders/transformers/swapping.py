"""Whether the layers that a config has transformers prepare for quantized weights are those that have them."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from lazyckpt.architectures import Role
from lazyckpt.architectures.modules import ModuleClass, Modules
from lazyckpt.architectures.names import ancestors_of, kind_of, module_of
from lazyckpt.errors import some
from lazyckpt.formats.conventions.compressed_tensors.groups import METHOD, Groups
from lazyckpt.formats.conventions.skip_lists import PATTERN_MARK, all_endings, matches, names_in
from lazyckpt.loaders.loader import Outcome, Problem
from lazyckpt.loaders.transformers.families import Family
from lazyckpt.loaders.transformers.layers import Kind, fault_of
from lazyckpt.loaders.transformers.patterns import is_listed
from lazyckpt.model import Component, Config

_PLAIN_NAME = re.compile(r"[\w.]+")
_NUMBER = re.compile(r"(?<![A-Za-z_\d])\d")


def method_of(entry: Config) -> str | None:
    if entry.get("load_in_4bit") or entry.get("load_in_8bit"):
        return "bitsandbytes"
    method = entry.get("quant_method")
    return None if method is None else str(method)


class _Quantizer(ABC):
    """One quantizer's choice of layers, by their loaded names."""

    def __init__(self, modules: Modules, entries: Sequence[str]) -> None:
        self._modules = modules
        numbered = [entry for entry in entries if _NUMBER.search(entry)]
        self._has_numbered_pattern = not all(map(_PLAIN_NAME.fullmatch, numbered))
        self._numbered_kinds = {kind_of(entry).strip(".") for entry in numbered}

    @abstractmethod
    def swaps(self, module: str) -> bool: ...

    def tells_apart(self, module: str) -> bool:
        """Whether the config may treat this module otherwise than those that differ from it only in number."""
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
    """A list of compressed-tensors' names, classes and patterns."""

    def __init__(self, entries: Sequence[str]) -> None:
        self._names = set(entries)
        self._patterns = [entry for entry in entries if entry.startswith(PATTERN_MARK)]

    def cover(self, module: str, class_name: str) -> bool:
        if module in self._names or class_name in self._names:
            return True
        return any(matches(module, pattern) for pattern in self._patterns)


class _SkipListed(_Quantizer):
    """It takes every module of some classes, but for those in a list."""

    def __init__(self, modules: Modules, listed: Sequence[str] | None, classes: Sequence[ModuleClass]) -> None:
        facts = modules.facts
        if listed is None:  # transformers then spares the output head and whatever is tied.
            listed = ["lm_head", *map(modules.full_name, (*facts.ties, *facts.outside))]
        entries = [*listed, *facts.float32]
        super().__init__(modules, entries)
        self._classes = classes
        self._names = {entry for entry in entries if _PLAIN_NAME.fullmatch(entry) and _NUMBER.search(entry)}
        self._others = [entry for entry in entries if entry not in self._names]

    def swaps(self, module: str) -> bool:
        is_named = not self._names.isdisjoint([*all_endings(module), *ancestors_of(module)])
        return self._modules.class_of(module) in self._classes and not is_named and not is_listed(module, self._others)


def _quantizer_for(modules: Modules, entry: Config) -> _Quantizer | None:
    method = method_of(entry)
    if method == METHOD:
        return _CompressedTensors(modules, entry)
    if method == "bitsandbytes":
        listed = _skip_list(entry, "llm_int8_skip_modules")
        return _SkipListed(modules, listed, (ModuleClass.LINEAR, ModuleClass.CONV1D))
    if method == "fp8":
        listed = _skip_list(entry, "modules_to_not_convert", "ignored_layers")
        if listed is not None and modules.rules:  # This quantizer alone renames its list as it does the weights.
            listed += [module for name in listed for module in modules.loaded_modules(f"{name}.weight")]
        return _SkipListed(modules, listed, (ModuleClass.LINEAR, ModuleClass.GROUPED))
    return None


def _skip_list(entry: Config, *keys: str) -> list[str] | None:
    return next((list(names_in(entry, key)) for key in keys if entry.get(key) is not None), None)


def problems(component: Component, kinds: Sequence[Kind]) -> Iterator[Problem]:
    modules = component.modules
    entry = component.quantization_config
    quantizer = _quantizer_for(modules, entry)
    if quantizer is None:
        return
    layers = [kind for kind in kinds if _is_layer(modules, kind)]
    unswapped = [name for kind in layers if kind.format for name in _mismatched(modules, quantizer, kind)]
    unfilled = []
    if modules.is_known and not modules.unknown_types:  # Else it is not known which matrices are linear layers.
        unfilled = [name for kind in layers if not kind.format for name in _mismatched(modules, quantizer, kind)]
        # transformers builds no draft head.
        unfilled = [name for name in unfilled if component.role(component.weights[name]) is not Role.DRAFT]
        unfilled += filter(quantizer.swaps, _tied_heads(modules, kinds))
    if unswapped:
        yield _mismatch(layers, f"takes {some(unswapped)} for dense, though it is quantized", is_silent=True)
    if unfilled:
        yield _mismatch(layers, f"takes {some(unfilled)} for quantized, though it is dense", is_silent=False)
    if method_of(entry) == METHOD:
        yield from _group_problems(modules, Groups(entry), quantizer, layers)


def _is_layer(modules: Modules, kind: Kind) -> bool:
    """Experts have rules of their own, and a layer with a fault has been told of."""
    if len(kind.weight.shape) != 2 or not kind.weight.name.endswith(".weight") or kind.is_stacked:
        return False
    return kind.format is None or fault_of(modules, kind.weight.name, kind.format) is None


def _loaded_modules(modules: Modules, quantizer: _Quantizer, kind: Kind) -> Iterator[tuple[str, str]]:
    """Stored names with their loaded modules: of all of the kind, or of one if that stands for all."""
    for name in kind.names if quantizer.tells_apart(kind.module) else kind.names[:1]:
        yield from ((name, module) for module in modules.loaded_modules(name))


def _mismatched(modules: Modules, quantizer: _Quantizer, kind: Kind) -> list[str]:
    is_quantized = kind.format is not None
    pairs = _loaded_modules(modules, quantizer, kind)
    names = dict.fromkeys(name for name, module in pairs if quantizer.swaps(module) != is_quantized)
    if names and not quantizer.tells_apart(kind.module):
        return list(kind.names)
    return list(names)


def _tied_heads(modules: Modules, kinds: Sequence[Kind]) -> list[str]:
    """The modules that the model has though no tensor is stored for them."""
    if not modules.is_tied or modules.model_class != modules.facts.model_class:
        return []
    stored = {kind.module for kind in kinds}
    return [head for head in map(modules.full_name, modules.facts.ties) if head not in stored]


def _mismatch(layers: Sequence[Kind], deed: str, is_silent: bool) -> Problem:
    cause = f"By the quantization_config, transformers {deed}."
    families = {kind.family for kind in layers}
    if Family.FP8_BLOCKS in families:
        return Problem(Outcome.LOADS, f"{cause} That matters on a GPU with FP8. There, load it with dequantize=True.")
    # Codes that have the weight's own shape pass for it, and a weight that is missing is made up.
    is_wrong = Family.BITSANDBYTES not in families and (is_silent or Family.PACKED not in families)
    return Problem(Outcome.WRONG if is_wrong else Outcome.FAILS, f"{cause} Dequantize, and quantize again.")


def _group_problems(
    modules: Modules, groups: Groups, quantizer: _Quantizer, layers: Sequence[Kind]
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
