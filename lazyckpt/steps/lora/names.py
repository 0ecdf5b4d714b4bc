"""Finds the base's tensor for a name in an adapter.

PEFT saves an adapter under the names of the loaded model, so this goes by transformers' own renames. Only a name that
neither the loader nor the file has is guessed at, across the prefixes that libraries add and drop.
"""

import difflib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import islice

from lazyckpt.architectures.experts import experts_module
from lazyckpt.architectures.names import (
    CLIP_TEXT_WRAPPER,
    DIFFUSION_PREFIXES,
    MEANINGFUL_PREFIX,
    is_in_tower,
    is_numbered,
    unwrapped,
)
from lazyckpt.architectures.renaming import Operation
from lazyckpt.errors import RefusedError, some
from lazyckpt.namings.loaded import LoadedNaming
from lazyckpt.steps.lora.adapter import Address
from lazyckpt.steps.lora.experts import Experts
from lazyckpt.steps.lora.working_copy import WorkingCopy

_MOST_NAMES_COMPARED = 5000  # difflib is slow, and only a hint depends on it.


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


def _flattened(name: str) -> str:
    """A name as kohya spells it, with underscores for the dots in the module's path."""
    module, _, parameter = name.rpartition(".")
    return f"{module.replace('.', '_')}.{parameter}"


def _index(names: Iterable[str], spell: Callable[[str], str]) -> dict[str, tuple[str, ...]]:
    """Groups names by the spelling that the function `spell` gives each."""
    index: dict[str, tuple[str, ...]] = {}
    for name in names:
        spelling = spell(name)
        index[spelling] = (*index.get(spelling, ()), name)
    return index


def _prefix_of_scope(scope: str, known: Collection[str]) -> str:
    """The name prefix of a component, such as `unet`, in a single-file diffusion pipeline. Else empty."""
    for prefix in DIFFUSION_PREFIXES.get(scope, ()):
        if any(name.startswith(prefix) for name in known):
            return prefix
    return ""


class NameResolver:
    """Finds the base model's tensor for each name in a LoRA adapter, even if their prefixes differ.

    `landmarks` are the adapted weights' names. They show whether the adapter's all have a prefix more or less.
    """

    def __init__(self, known: Collection[str], loaded: LoadedNames, scope: str, landmarks: Sequence[Address]) -> None:
        self._known = known
        self._loaded = loaded
        # A name may be one tensor's in the file and another's in the model. The adapter's other names decide.
        self._prefers_stored = not loaded.renames or any(
            item.path in known and not loaded.find(item.path) for item in landmarks
        )
        self._guesses: dict[str, str] = {}
        self._prefix = _prefix_of_scope(scope, known)
        self._in_scope = known
        if self._prefix:
            self._in_scope = [name for name in known if name.startswith(self._prefix)]
        self._dropped = ""
        self._added = ""
        self._find_shift([item.path for item in landmarks if not item.flat and is_numbered(item.path)])

    @property
    def note(self) -> str | None:
        """A note for the user if the adapter's tensor names matched the base model's only after changing a prefix."""
        if self._dropped:
            return f"The adapter's names were read without their prefix {self._dropped[:-1]}."
        if self._added:
            return f"The adapter's names were read under the base's prefix {self._added[:-1]}."
        if self._guesses and self._loaded.is_known:
            path, name = next(iter(self._guesses.items()))
            return (
                f"The adapter's names are not the base's, so they were matched by their endings, as {path} to {name}."
            )
        return None

    def find(self, address: Address) -> str | None:
        """The base's weight for a name in the adapter, or None. Refuses a name that could mean several."""
        found = self._exact_matches(address)
        if not found and not address.flat and (found := self._matches_without_wrappers(address.path)):
            self._guesses[address.path] = found[0]
        if len(found) > 1:
            raise _ambiguous(address.path, found)
        return found[0] if found else None

    def hint(self, address: Address) -> str:
        """A suggestion of the base's most similar names, to append to a refusal. Empty if none is close."""
        candidates = islice(self._by_plain, _MOST_NAMES_COMPARED)
        close = difflib.get_close_matches(unwrapped(address.path), candidates, n=2, cutoff=0.6)
        if not close:
            return ""
        return f" The nearest names are: {', '.join(self._by_plain[name][0] for name in close)}."

    def _exact_matches(self, address: Address) -> Sequence[str]:
        """The base's tensors that have exactly the adapter's name, in the loaded model or in the file."""
        path = address.path
        if address.flat:
            bare = path.removeprefix(f"{CLIP_TEXT_WRAPPER}_")
            return self._by_flat.get(path) or self._by_flat.get(bare, ())
        stored = [name for name in (self._prefix + path, f"{address.scope}.{path}") if name in self._known][:1]
        if stored and self._prefers_stored:
            return stored
        loaded = self._loaded.find(path)
        if stored and (not loaded or stored[0] in loaded):
            return stored
        return loaded or self._loaded.find_as_stored(path)

    def _matches_without_wrappers(self, path: str) -> Sequence[str]:
        """The base's tensors that match a name once prefixes such as `model.` are ignored."""
        plain = unwrapped(path)
        found = (
            self._by_plain.get(self._added + plain)
            or self._by_plain.get(unwrapped(plain.removeprefix(self._dropped)))
            or self._by_plain_loaded.get(plain, ())
        )
        return [name for name in found if is_in_tower(name) or not is_in_tower(path)]

    def _plain(self, name: str) -> str:
        return unwrapped(name.removeprefix(self._prefix))

    @cached_property
    def _by_plain(self) -> dict[str, tuple[str, ...]]:
        """The base model's tensor names, indexed by their spelling without prefixes such as `model.`."""
        return _index(self._in_scope, self._plain)

    @cached_property
    def _by_plain_loaded(self) -> dict[str, tuple[str, ...]]:
        """The base model's tensor names, indexed by transformers' parameter name without prefixes like `model.`."""
        index = self._loaded.index
        spellings = _index(index, unwrapped)
        return {plain: tuple(name for item in loaded for name in index[item]) for plain, loaded in spellings.items()}

    @cached_property
    def _by_flat(self) -> dict[str, tuple[str, ...]]:
        """The base model's tensor names, indexed by kohya's spelling, which has underscores for dots."""
        plain = _index(self._in_scope, lambda name: _flattened(self._plain(name)))
        whole = _index(self._in_scope, lambda name: _flattened(name.removeprefix(self._prefix)))
        return plain | whole

    def _find_shift(self, paths: Sequence[str]) -> None:
        """Finds a prefix to add to or drop from the adapter's names, if none of them matches the base model's."""
        if not paths or any(
            self._exact_matches(Address("", path)) or self._matches_without_wrappers(path) for path in paths
        ):
            return
        plain = [unwrapped(path) for path in paths]
        # Each is a prefix to drop from the adapter's names, and one to add to them.
        shifts = []
        for added in dict.fromkeys(f"{name.partition('.')[0]}." for name in self._by_plain):
            if any(added + path in self._by_plain for path in plain):
                shifts.append(("", added))
        leading = plain[0].partition(".")[0]
        if not MEANINGFUL_PREFIX.fullmatch(leading):
            shortened = (unwrapped(path.removeprefix(f"{leading}.")) for path in plain)
            if any(path in self._by_plain for path in shortened):
                shifts.append((f"{leading}.", ""))
        if len(shifts) > 1:
            readings = [added + plain[0].removeprefix(dropped) for dropped, added in shifts]
            raise _ambiguous(paths[0], readings)
        if shifts:
            self._dropped, self._added = shifts[0]


def _ambiguous(path: str, readings: Iterable[str]) -> RefusedError:
    return RefusedError(
        f"The adapter's {path} could mean any of {some(readings)}. "
        "Give its keys the base's prefix, as in lora_merge(Checkpoint.open(adapter).rename(...))."
    )
