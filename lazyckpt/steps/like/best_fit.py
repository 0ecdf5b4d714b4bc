"""Finds the naming under which a training run saved a model's tensors."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain

from lazyckpt.architectures.names import without_wrappers
from lazyckpt.architectures.sizes import read_sizes
from lazyckpt.errors import RefusedError, some
from lazyckpt.model import Component
from lazyckpt.namings import megatron, meta
from lazyckpt.namings.loaded import LoadedNaming
from lazyckpt.namings.naming import Naming

_USUAL_PREFIX = re.compile(r"((model|module|state|app|state_dict)\.)*")


@dataclass(frozen=True)
class BestFit:
    """The naming scheme and name prefix under which a training checkpoint best matches the base model."""

    naming: Naming
    prefix: str
    stored_names: Mapping[str, str]
    """By each name without its wrappers and that prefix."""


def find_best_fit(names: Mapping[str, str], base: Component) -> BestFit:
    """Finds the naming scheme and prefix under which a training checkpoint has most of the base's tensors.

    `names` has the name by which to look for each of the run's tensors.
    """
    unwrapped: dict[str, str] = {}
    for name, plain in names.items():
        if (other := unwrapped.setdefault(without_wrappers(plain), name)) != name:
            raise RefusedError(f"like: without their wrappers, {other} and {name} are the same tensor.")

    counts = {naming: _counts_by_prefix(unwrapped, naming, base) for naming in _namings(base)}
    naming = max(counts, key=lambda naming: max(counts[naming].values(), default=0))
    most = max(counts[naming].values(), default=0)
    prefixes = sorted(prefix for prefix, count in counts[naming].items() if count == most) or [""]
    if len(prefixes) > 1:  # The weights beside their moving average, say.
        usual = list(filter(_USUAL_PREFIX.fullmatch, prefixes))
        if len(usual) != 1:
            raise RefusedError(
                f"like: the run holds the model's tensors several times, under {some(prefixes)}. "
                "Open it without like, select one of them, and save that first."
            )
        prefixes = usual
    prefix = prefixes[0]
    within = {name.removeprefix(prefix): stored for name, stored in unwrapped.items() if name.startswith(prefix)}
    return BestFit(naming, prefix, within)


def _namings(base: Component) -> Iterator[Naming]:
    yield LoadedNaming(base.modules, base.tensors)
    model_type = base.setting("model_type")
    if model_type in meta.MODEL_TYPES:
        yield meta.MetaNaming(read_sizes(base.config or {}))
    if model_type in megatron.MODEL_TYPES:
        yield megatron.MegatronNaming(read_sizes(base.config or {}))


def _counts_by_prefix(names: Collection[str], naming: Naming, base: Component) -> Counter[str]:
    """How many of the base model's tensors a training checkpoint has under each name prefix."""
    spellings = ({location.tensors[0] for location in naming.readable(name)} for name in base.tensors)
    served = Counter(chain.from_iterable(spellings))
    counts: Counter[str] = Counter()
    for name in names:
        # The longest ending counts, or `transformer.h.0.weight` would also speak for a prefix `transformer.`.
        rest = name
        while rest and rest not in served:
            rest = rest.partition(".")[2]
        if rest:
            counts[name.removesuffix(rest)] += served[rest]
    return counts
