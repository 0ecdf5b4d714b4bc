"""The ways in which a training run may name a model's tensors, and the search for the one that it did."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lazyckpt.architectures.renaming import Operation
from lazyckpt.architectures.sizes import read_sizes
from lazyckpt.errors import RefusedError, some
from lazyckpt.graph.node import Node
from lazyckpt.model import Component
from lazyckpt.namings import expert_stacks, megatron, meta

# What torch.compile, FSDP, activation checkpointing and Lightning put into a name, at any depth.
_WRAPPER = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_forward_module)\.")
_USUAL_PREFIX = re.compile(r"((model|module|state|app|state_dict)\.)*")


class Naming(ABC):
    label: str

    def __init__(self, base: Component) -> None:
        self.base = base
        self.sizes: Mapping[str, Any] = read_sizes(base.config or {})

    @abstractmethod
    def spellings(self, name: str) -> Sequence[str]:
        """What the run may call the tensor that holds the base's `name`."""

    @abstractmethod
    def part(self, name: str, spelling: str, tensors: Mapping[str, Node]) -> Node | None:
        """The base's tensor `name`, out of the run's tensor `spelling`. None if their shapes do not fit."""


class LoadedNaming(Naming):
    """The names in the base's files, or in the loaded model, where modules are renamed and experts stacked."""

    label = "transformers' names"

    def __init__(self, base: Component) -> None:
        super().__init__(base)
        self._stacks: dict[str, Mapping[str, Node]] = {}

    def spellings(self, name: str) -> Sequence[str]:
        loaded = self.base.modules.loaded(name)
        if loaded.operation in (Operation.RENAME, Operation.STACK):
            return [loaded.names[0], name]
        return [name]

    def part(self, name: str, spelling: str, tensors: Mapping[str, Node]) -> Node | None:
        if spelling == name or self.base.modules.loaded(name).operation is not Operation.STACK:
            return tensors[spelling]
        if spelling not in self._stacks:
            stack = expert_stacks.split(spelling, tensors[spelling], self.base.architecture.experts, tensors)
            fits = stack is not None and stack.experts == self._expert_count(name)
            self._stacks[spelling] = _by_ending(stack.matrices) if stack and fits else {}
        return self._stacks[spelling].get(name.rpartition("experts.")[2])

    def _expert_count(self, name: str) -> int:
        layer, _, ending = name.rpartition("experts.")
        leaf = ending.partition(".")[2]
        count = 0
        while f"{layer}experts.{count}.{leaf}" in self.base.tensors:
            count += 1
        return count


def _by_ending(matrices: Mapping[str, Node]) -> dict[str, Node]:
    return {name.rpartition("experts.")[2]: node for name, node in matrices.items()}


class MetaNaming(Naming):
    label = "Meta's names"

    def spellings(self, name: str) -> Sequence[str]:
        spelling = meta.name_for(name)
        return [spelling] if spelling else []

    def part(self, name: str, spelling: str, tensors: Mapping[str, Node]) -> Node | None:
        node = tensors[spelling]
        if not meta.is_rotated(spelling):
            return node
        size = meta.head_size(self.sizes)
        if len(node.shape) != 2 or not size or size % 2 or node.shape[0] % size:
            return None
        return meta.pairs_to_halves(node, size)


class MegatronNaming(Naming):
    label = "Megatron's names"

    def spellings(self, name: str) -> Sequence[str]:
        return megatron.names_for(name)

    def part(self, name: str, spelling: str, tensors: Mapping[str, Node]) -> Node | None:
        return megatron.part_for(name, spelling, tensors[spelling], self.sizes)


@dataclass(frozen=True)
class BestFit:
    """A naming, and the run's tensors under the prefix at which it fits best."""

    naming: Naming
    prefix: str
    stored_names: Mapping[str, str]
    """By each name without its wrappers and that prefix."""


def without_wrappers(name: str) -> str:
    return _WRAPPER.sub("", name)


def find_best_fit(names: Mapping[str, str], base: Component) -> BestFit:
    """Takes the naming and the prefix under which most of the base's tensors are found.

    `names` has the name by which to look for each of the run's tensors.
    """
    unwrapped: dict[str, str] = {}
    for name, plain in names.items():
        if (other := unwrapped.setdefault(without_wrappers(plain), name)) != name:
            raise RefusedError(f"like: without their wrappers, {other} and {name} are the same tensor.")

    counts = {naming: _counts_by_prefix(unwrapped, naming) for naming in _namings(base)}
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
    yield LoadedNaming(base)
    model_type = base.setting("model_type")
    if model_type in meta.MODEL_TYPES:
        yield MetaNaming(base)
    if model_type in megatron.MODEL_TYPES:
        yield MegatronNaming(base)


def _counts_by_prefix(names: Collection[str], naming: Naming) -> Counter[str]:
    """How many of the base's tensors have a spelling under each prefix."""
    served = Counter(spelling for name in naming.base.tensors for spelling in dict.fromkeys(naming.spellings(name)))
    counts: Counter[str] = Counter()
    for name in names:
        # The longest ending counts, or `transformer.h.0.weight` would also speak for a prefix `transformer.`.
        rest = name
        while rest and rest not in served:
            rest = rest.partition(".")[2]
        if rest:
            counts[name.removesuffix(rest)] += served[rest]
    return counts
