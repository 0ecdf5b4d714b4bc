"""What transformers calls a component's weights once it has loaded them. PEFT saves an adapter under those names."""

from collections.abc import Mapping
from functools import cached_property

from lazyckpt.architectures.experts import experts_module
from lazyckpt.architectures.renaming import Operation
from lazyckpt.namings.loaded import LoadedNaming
from lazyckpt.steps.lora.experts import Experts
from lazyckpt.steps.lora.working_copy import WorkingCopy


class LoadedNames:
    """Maps parameter names in a loaded transformers model, which PEFT uses, to the checkpoint's tensor names."""

    def __init__(self, working: WorkingCopy, experts: Mapping[str, Experts]) -> None:
        self._modules = working.component.modules
        self._naming = LoadedNaming(self._modules, working.component.weights)
        self._stored = list(working.names)
        self._experts = experts

    @property
    def is_known(self) -> bool:
        return self._modules.is_known

    @property
    def renames(self) -> bool:
        """Whether transformers, on loading, changes weight names by more than the base model's prefix."""
        return bool(self._modules.rules)

    def find(self, name: str) -> tuple[str, ...]:
        """The checkpoint's tensors for a parameter of the loaded transformers model, with or without `model.`."""
        return self.index.get(self._modules.short_name(name), ())

    def find_as_stored(self, name: str) -> tuple[str, ...]:
        """The checkpoint's tensors for a parameter name from an older transformers, which today's renames."""
        loaded = self._modules.loaded(name)
        if loaded.operation is not Operation.RENAME:
            return ()
        return self.find(loaded.names[0])

    def rearranged_from(self, name: str) -> str | None:
        """The checkpoint tensor that transformers converts into parameter `name`, if we cannot undo that."""
        short = self._modules.short_name(name)
        sources = self._conversions.get(short)
        return sources[0] if sources and short not in self.index else None

    @cached_property
    def views(self) -> dict[str, list[str]]:
        """Maps each parameter that transformers splits, joins or permutes on loading to its stored tensors."""
        stored = set(self._stored)
        views = {}
        for name, sources in self._conversions.items():
            if name not in stored and self._is_described(sources):
                views[name] = sources
        return views

    @cached_property
    def index(self) -> dict[str, tuple[str, ...]]:
        """Maps each parameter name of the loaded transformers model, less `model.`, to the weights behind it."""
        pairs = [(name, name) for name in self.views]
        for name, sources in self._sources.items():
            if name not in self._conversions:
                pairs += [(name, source) for source in sources]
        for layer, experts in self._experts.items():
            first, *others = self._modules.loaded(next(iter(experts.stored.values()))).names
            if not others and (module := experts_module(first)):
                pairs.append((self._modules.short_name(module), layer))
        index: dict[str, tuple[str, ...]] = {}
        for loaded, name in pairs:
            index[loaded] = (*index.get(loaded, ()), name)
        return index

    @cached_property
    def _sources(self) -> dict[str, list[str]]:
        """Maps each parameter that transformers loads, except fused experts, to its tensors in the checkpoint."""
        modules = self._modules
        if not modules.is_known:
            return {}
        groups = modules.by_kind(self._stored)
        unstacked = [names for names in groups if modules.loaded(names[0]).operation is not Operation.STACK]
        sources: dict[str, list[str]] = {}
        for name, stored in self._naming.sources(name for names in unstacked for name in names).items():
            sources.setdefault(modules.short_name(name), []).extend(stored)
        return sources

    @cached_property
    def _conversions(self) -> dict[str, list[str]]:
        """The parameters that transformers splits, joins or permutes on loading, each with its source tensors."""
        if all(rule.only_renames for rule in self._modules.rules):
            return {}
        return {
            name: sources
            for name, sources in self._sources.items()
            if any(self._modules.loaded(source).operation is not Operation.RENAME for source in sources)
        }

    def _is_described(self, sources: list[str]) -> bool:
        """Whether lazyckpt knows how transformers splits, joins or permutes these tensors' rows."""
        found = [self._modules.loaded(source) for source in sources]
        if all(loaded.operation is Operation.JOIN for loaded in found):
            return len({loaded.rule for loaded in found}) == len(found)
        first, *others = found
        if others or first.rule is None:
            return False
        return first.operation is Operation.SPLIT or set(first.rule.targets) <= self._modules.facts.rotary.keys()
