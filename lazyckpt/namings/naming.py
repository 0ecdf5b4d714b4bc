"""`Naming`: converts between a model's weights, as transformers stores them, and the tensors of another layout."""

import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from lazyckpt.errors import RefusedError
from lazyckpt.graph.node import Node
from lazyckpt.graph.views import member, stacked
from lazyckpt.namings.arrangements import Arrangement
from lazyckpt.namings.checked import Settings

LAYER = "{layer}"
EXPERT = "{expert}"
_PLACEHOLDERS = {"layer": r"\d{1,9}", "expert": r"\d{1,9}", "parent": r"(?:.+\.)?"}
_PLACEHOLDER = re.compile(r"\{(\w+)\}")

Condition: TypeAlias = Callable[[Settings, int], bool]
"""Tells whether a model has a weight in the layer of this number."""


class WeightRule(NamedTuple):
    """Maps one weight's name in transformers to its name in another checkpoint format, with any permutation.

    In names, `{layer}` and `{expert}` stand for a number, and `{parent}` for any modules. If `stored` lacks a number
    that `name` has, the other format stacks those weights along the first axis of one tensor.
    """

    name: str
    """As transformers stores it."""
    stored: str
    """As the other layout does. Two names with a space between, if the weight becomes two tensors."""
    shape: str = ""
    """For each axis, the name of its size. Only a layout that lists all of a model's weights needs it."""
    arrangement: Callable[[Settings], Arrangement] = lambda settings: Arrangement()
    when: Condition = lambda settings, layer: True

    def under(self, prefix: str, stored_prefix: str) -> "WeightRule":
        """Copies this name mapping with a prefix on each side, such as `model.layers.{layer}.` and `blk.{layer}.`."""
        stored = " ".join(stored_prefix + name for name in self.stored.split())
        return self._replace(name=prefix + self.name, stored=stored)


@dataclass(slots=True, unsafe_hash=True)  # Not frozen, which is slow to build for each of many experts.
class Location:
    """The tensors that hold one transformers weight in another checkpoint format, and how it is arranged in them."""

    tensors: tuple[str, ...]
    arrangement: Arrangement
    position: int | None
    """Its index along the tensors' first axis, if they are stacks of experts or of layers."""


class Naming(ABC):
    """Converts weights from transformers' names and shapes to another format's (`forward`), and back (`backward`)."""

    def __init__(self, label: str) -> None:
        self.label = label
        """Whose layout it is, for messages."""

    @abstractmethod
    def locations(self, name: str) -> Sequence[Location]:
        """The tensors in which the other format may store the transformers weight `name`. Writing uses the first."""

    def sources(self, names: Iterable[str]) -> dict[str, list[str]]:
        """Maps each tensor name of the other format to the transformers weights, among `names`, that make it up."""
        sources: dict[str, list[str]] = {}
        for name in names:
            for location in self.locations(name)[:1]:
                for tensor in location.tensors:
                    sources.setdefault(tensor, []).append(name)
        return sources

    def readable(self, name: str) -> Sequence[Location]:
        """The tensors of the other checkpoint format from which the transformers weight `name` can be rebuilt."""
        return self.locations(name)

    def find(self, name: str, tensors: Mapping[str, object]) -> Location | None:
        """Finds which of another format's `tensors` hold the transformers weight `name`. None if they are absent."""
        return next((found for found in self.readable(name) if all(one in tensors for one in found.tensors)), None)

    def forward(self, tensor: str, weights: Mapping[str, Node]) -> Node:
        """Builds one tensor of the other checkpoint format from transformers weights, permuting or stacking them."""
        parts = {}
        for name, weight in weights.items():
            location = self.locations(name)[0]
            parts[location.position] = location.arrangement.forward(weight)[location.tensors.index(tensor)]
        if None in parts:
            return parts[None]
        positions = range(len(weights))
        if parts.keys() != set(positions) or len({(part.shape, part.dtype) for part in parts.values()}) > 1:
            raise RefusedError(f"The experts that make {tensor} differ in shape or dtype, or one is missing.")
        return stacked(parts[position] for position in positions)

    def backward(self, name: str, tensors: Mapping[str, Node]) -> Node:
        """Rebuilds the transformers weight `name` from another format's `tensors`. Raises ValueError if it cannot."""
        location = self.find(name, tensors)
        if location is None:
            raise ValueError(f"no tensor holds {name}")
        parts = [tensors[tensor] for tensor in location.tensors]
        if location.position is not None:
            if any(len(part.shape) < 2 or part.shape[0] <= location.position for part in parts):
                raise ValueError(f"{location.tensors[0]} has no position {location.position}")
            parts = [member(part, location.position) for part in parts]
        return location.arrangement.backward(parts)


class TableNaming(Naming):
    """Converts weights between transformers and another checkpoint format, by a list of name-mapping rules."""

    def __init__(self, label: str, rules: Sequence[WeightRule], settings: Settings) -> None:
        super().__init__(label)
        self.rules = rules
        self.settings = settings
        self._stacks_experts = any(EXPERT in rule.name and EXPERT not in rule.stored for rule in rules)
        self._matching = functools.cache(self._by_rules)

    def locations(self, name: str) -> Sequence[Location]:
        start, experts, rest = name.rpartition("experts.")
        number, _, leaf = rest.partition(".")
        if not (self._stacks_experts and experts and number.isdecimal() and len(number) < 10):
            return self._matching(name)
        # Experts are many, and those of one stack differ only in their position.
        first = self._matching(f"{start}experts.0.{leaf}")
        return [Location(found.tensors, found.arrangement, int(number)) for found in first]

    def _by_rules(self, name: str) -> list[Location]:
        locations = []
        for rule in self.rules:
            found = name.endswith(rule.name.rpartition("}")[2]) and _pattern(rule.name).fullmatch(name)
            if found and rule.when(self.settings, int(found.groupdict().get("layer", 0))):
                fields = found.groupdict()
                tensors = tuple(template.format_map(fields) for template in rule.stored.split())
                position = next((int(fields[key]) for key in fields if f"{{{key}}}" not in rule.stored), None)
                locations.append(Location(tensors, rule.arrangement(self.settings), position))
        return locations

    def all_backward(self, tensors: Mapping[str, Node]) -> dict[str, dict[str, Node]]:
        """Converts another format's tensors to transformers' weights, keyed by the first tensor each one replaces."""
        changes: dict[str, dict[str, Node]] = {}
        for tensor in tensors:
            matches = ((rule, _pattern(rule.stored.split()[0]).fullmatch(tensor)) for rule in self.rules)
            for rule, fields in ((rule, found.groupdict()) for rule, found in matches if found):
                names = [template.format_map(fields) for template in rule.stored.split()]
                if tensor not in changes and all(name in tensors for name in names):
                    changes |= {name: {} for name in names}
                    changes[tensor] = self._weights_in([tensors[name] for name in names], rule, fields)
        return changes

    def _weights_in(self, parts: Sequence[Node], rule: WeightRule, fields: Mapping[str, str]) -> dict[str, Node]:
        backward = rule.arrangement(self.settings).backward
        number = next((key for key in _PLACEHOLDER.findall(rule.name) if key not in fields), None)
        if number is None:
            return {rule.name.format_map(fields): backward(parts)}
        return {
            rule.name.format(**fields, **{number: position}): backward([member(part, position) for part in parts])
            for position in range(parts[0].shape[0])
        }


@functools.cache
def _pattern(template: str) -> re.Pattern[str]:
    """Compiles a name template such as `layers.{layer}.mlp` to a regular expression with a group per placeholder."""
    pieces = enumerate(_PLACEHOLDER.split(template))
    return re.compile("".join(f"(?P<{p}>{_PLACEHOLDERS[p]})" if index % 2 else re.escape(p) for index, p in pieces))
