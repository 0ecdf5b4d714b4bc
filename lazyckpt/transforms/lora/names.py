"""Finds the base's tensor for a name in an adapter, across the prefixes that libraries add and drop."""

import difflib
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property
from itertools import islice

from lazyckpt.architectures.names import DIFFUSION_PREFIXES, MEANINGFUL_PREFIX, is_numbered, unwrapped
from lazyckpt.errors import RefusedError, some
from lazyckpt.transforms.lora.adapter import Address


def _flattened(name: str) -> str:
    module, _, parameter = name.rpartition(".")
    return f"{module.replace('.', '_')}.{parameter}"


def _index(names: Iterable[str], spell: Callable[[str], str]) -> dict[str, tuple[str, ...]]:
    index: dict[str, tuple[str, ...]] = {}
    for name in names:
        spelling = spell(name)
        index[spelling] = (*index.get(spelling, ()), name)
    return index


class Names:
    """The names of one component, as the keys of one scope of an adapter may spell them."""

    def __init__(self, known: Collection[str], scope: str, wanted: Sequence[Address]) -> None:
        prefixes = DIFFUSION_PREFIXES.get(scope, ())
        self._prefix = next((prefix for prefix in prefixes if any(name.startswith(prefix) for name in known)), "")
        self._known = [name for name in known if name.startswith(self._prefix)] if self._prefix else known
        self._exact = known
        self._dropped = self._added = ""
        self._find_shift([item.path for item in wanted if not item.flat and is_numbered(item.path)])

    @property
    def shift(self) -> str | None:
        """In words, an unusual prefix by which all of the adapter's layers differ from the base's."""
        if self._dropped:
            return f"without their prefix {self._dropped[:-1]}"
        return f"under the base's prefix {self._added[:-1]}" if self._added else None

    def find(self, address: Address) -> str | None:
        found = self._readings(address)
        if len(found) > 1:
            raise _ambiguous(address.path, found)
        return found[0] if found else None

    def nearest(self, address: Address) -> str:
        close = difflib.get_close_matches(unwrapped(address.path), islice(self._by_plain, 5000), n=2, cutoff=0.6)
        return f" The nearest names are: {', '.join(self._by_plain[name][0] for name in close)}." if close else ""

    def _readings(self, address: Address) -> Sequence[str]:
        path = address.path
        if address.flat:
            return self._by_flat.get(path) or self._by_flat.get(path.removeprefix("text_model_"), ())
        for exact in (self._prefix + path, f"{address.scope}.{path}"):
            if exact in self._exact:
                return (exact,)
        path = unwrapped(path)
        return self._by_plain.get(self._added + path) or self._by_plain.get(
            unwrapped(path.removeprefix(self._dropped)), ()
        )

    @cached_property
    def _by_plain(self) -> dict[str, tuple[str, ...]]:
        return _index(self._known, lambda name: unwrapped(name.removeprefix(self._prefix)))

    @cached_property
    def _by_flat(self) -> dict[str, tuple[str, ...]]:
        whole = _index(self._known, lambda name: _flattened(name.removeprefix(self._prefix)))
        return _index(self._known, lambda name: _flattened(unwrapped(name.removeprefix(self._prefix)))) | whole

    def _find_shift(self, paths: Sequence[str]) -> None:
        """When no layer is found as it is named, looks for the one leading part that is in the way."""
        if not paths or any(self._readings(Address("", path)) for path in paths):
            return
        plain = [unwrapped(path) for path in paths]
        extra = plain[0].partition(".")[0]
        shifts = [
            ("", added)
            for added in dict.fromkeys(f"{name.partition('.')[0]}." for name in self._by_plain)
            if any(added + path in self._by_plain for path in plain)
        ]
        if not MEANINGFUL_PREFIX.fullmatch(extra) and any(
            unwrapped(path.removeprefix(f"{extra}.")) in self._by_plain for path in plain
        ):
            shifts.append((f"{extra}.", ""))
        if len(shifts) > 1:
            raise _ambiguous(paths[0], [added + plain[0].removeprefix(dropped) for dropped, added in shifts])
        if shifts:
            self._dropped, self._added = shifts[0]


def _ambiguous(path: str, readings: Iterable[str]) -> RefusedError:
    return RefusedError(
        f"The adapter's {path} could mean any of {some(readings)}. "
        "Give its keys the base's prefix, as in lora_merge(Checkpoint.open(adapter).rename(...))."
    )
