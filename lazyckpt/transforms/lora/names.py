"""Finds the base's tensor for a name in an adapter, across the prefixes that libraries add and drop."""

import difflib
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property
from itertools import islice

from lazyckpt.architectures.names import (
    CLIP_TEXT_WRAPPER,
    DIFFUSION_PREFIXES,
    MEANINGFUL_PREFIX,
    is_numbered,
    unwrapped,
)
from lazyckpt.errors import RefusedError, some
from lazyckpt.transforms.lora.adapter import Address

_MOST_NAMES_COMPARED = 5000  # difflib is slow, and only a hint depends on it.


def _flattened(name: str) -> str:
    """A name as kohya spells it, with underscores for the dots in the module's path."""
    module, _, parameter = name.rpartition(".")
    return f"{module.replace('.', '_')}.{parameter}"


def _index(names: Iterable[str], spell: Callable[[str], str]) -> dict[str, tuple[str, ...]]:
    """The names that `spell` turns into each spelling."""
    index: dict[str, tuple[str, ...]] = {}
    for name in names:
        spelling = spell(name)
        index[spelling] = (*index.get(spelling, ()), name)
    return index


def _prefix_of_scope(scope: str, known: Collection[str]) -> str:
    """Where a single-file pipeline keeps the component `scope`. Empty for any other base."""
    for prefix in DIFFUSION_PREFIXES.get(scope, ()):
        if any(name.startswith(prefix) for name in known):
            return prefix
    return ""


class NameResolver:
    """Looks up the addresses of one scope of an adapter among the names of one component.

    `landmarks` are addresses that the component should have. They show whether all of the
    adapter's layers differ from the base's by one prefix.
    """

    def __init__(self, known: Collection[str], scope: str, landmarks: Sequence[Address]) -> None:
        self._known = known
        self._prefix = _prefix_of_scope(scope, known)
        self._in_scope = known
        if self._prefix:
            self._in_scope = [name for name in known if name.startswith(self._prefix)]
        self._dropped = ""
        self._added = ""
        self._find_shift([item.path for item in landmarks if not item.flat and is_numbered(item.path)])

    @property
    def shift(self) -> str | None:
        """In words, an unusual prefix by which all of the adapter's layers differ from the base's."""
        if self._dropped:
            return f"without their prefix {self._dropped[:-1]}"
        if self._added:
            return f"under the base's prefix {self._added[:-1]}"
        return None

    def find(self, address: Address) -> str | None:
        """The base's name for an address, or None. Refuses an address that could mean several."""
        found = self._readings(address)
        if len(found) > 1:
            raise _ambiguous(address.path, found)
        return found[0] if found else None

    def hint(self, address: Address) -> str:
        """A sentence, led by a space, with the names most like an address. Empty if none is close."""
        candidates = islice(self._by_plain, _MOST_NAMES_COMPARED)
        close = difflib.get_close_matches(unwrapped(address.path), candidates, n=2, cutoff=0.6)
        if not close:
            return ""
        return f" The nearest names are: {', '.join(self._by_plain[name][0] for name in close)}."

    def _readings(self, address: Address) -> Sequence[str]:
        """Every name that an address could mean. An exact match rules out the others."""
        path = address.path
        if address.flat:
            bare = path.removeprefix(f"{CLIP_TEXT_WRAPPER}_")
            return self._by_flat.get(path) or self._by_flat.get(bare, ())
        for exact in (self._prefix + path, f"{address.scope}.{path}"):
            if exact in self._known:
                return (exact,)
        plain = unwrapped(path)
        if found := self._by_plain.get(self._added + plain):
            return found
        return self._by_plain.get(unwrapped(plain.removeprefix(self._dropped)), ())

    def _plain(self, name: str) -> str:
        return unwrapped(name.removeprefix(self._prefix))

    @cached_property
    def _by_plain(self) -> dict[str, tuple[str, ...]]:
        """The base's names, by their spelling without wrappers."""
        return _index(self._in_scope, self._plain)

    @cached_property
    def _by_flat(self) -> dict[str, tuple[str, ...]]:
        """The base's names, by kohya's spelling of them with or without wrappers."""
        plain = _index(self._in_scope, lambda name: _flattened(self._plain(name)))
        whole = _index(self._in_scope, lambda name: _flattened(name.removeprefix(self._prefix)))
        return plain | whole

    def _find_shift(self, paths: Sequence[str]) -> None:
        """When no layer is found as it is named, looks for the one leading part that is in the way."""
        if not paths or any(self._readings(Address("", path)) for path in paths):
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
