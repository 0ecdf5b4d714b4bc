"""The layout of a loaded transformers model, whose loader renames, stacks, joins or splits the stored weights."""

import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from lazyckpt.architectures import architecture_of
from lazyckpt.architectures.experts import is_stack
from lazyckpt.architectures.modules import Modules
from lazyckpt.architectures.record import Shaped
from lazyckpt.architectures.renaming import Loaded, Operation, Rule
from lazyckpt.architectures.sizes import is_size
from lazyckpt.errors import RefusedError, some
from lazyckpt.graph.node import Node
from lazyckpt.graph.regions import Shape
from lazyckpt.graph.views import concatenate, cut, stacked, transpose
from lazyckpt.namings import expert_stacks
from lazyckpt.namings.arrangements import Arrangement, RotaryPairs
from lazyckpt.namings.naming import Location, Naming

_AS_IT_IS = Arrangement()
_EXPERT_NUMBER = re.compile(r"experts?\.(?:\w+\.)?(\d+)\.")


class Regrouping(NamedTuple):
    """Converts stored tensors to the parameters that transformers makes by splitting or joining rows, and back."""

    stored_heights: Sequence[int]
    loaded_heights: Sequence[int]
    arrangements: Sequence[Arrangement]
    """For each parameter, the order in which its rows are stored."""

    def forward(self, stored: Sequence[Node]) -> list[Node]:
        pieces = _cut_anew(stored, self.loaded_heights)
        return [order.backward([piece]) for order, piece in zip(self.arrangements, pieces, strict=True)]

    def backward(self, loaded: Sequence[Node]) -> list[Node]:
        pieces = [order.forward(piece)[0] for order, piece in zip(self.arrangements, loaded, strict=True)]
        return _cut_anew(pieces, self.stored_heights)


def _cut_anew(pieces: Sequence[Node], heights: Sequence[int]) -> list[Node]:
    whole = concatenate(pieces, 0)
    if whole.shape[:1] != (sum(heights),):
        raise ValueError(f"the model has {sum(heights)} rows for it, and its shape is {list(whole.shape)}")
    return [cut(whole, 0, range(*edges)) for edges in itertools.pairwise([0, *itertools.accumulate(heights)])]


class LoadedNaming(Naming):
    """Maps stored weights to the parameters that transformers renames, stacks, joins or splits them into."""

    def __init__(self, modules: Modules, stored: Mapping[str, Shaped]) -> None:
        super().__init__("transformers")
        self._modules = modules
        self._stored = stored
        self._loaded = cache(modules.loaded)
        self._experts: dict[str, Mapping[str, Node]] = {}

    def locations(self, name: str) -> Sequence[Location]:
        """The names that a checkpoint weight may have in a loaded model's state dict: renamed, or else unchanged."""
        loaded = self._loaded(name)
        return Location(loaded.names, _AS_IT_IS, None), Location((name,), _AS_IT_IS, None)

    def readable(self, name: str) -> Sequence[Location]:
        is_reversible = self._loaded(name).operation in (Operation.RENAME, Operation.STACK)
        return self.locations(name)[0 if is_reversible else 1 :]

    def forward(self, tensor: str, weights: Mapping[str, Node], shapes: Mapping[str, Shape] | None = None) -> Node:
        """Builds a loaded parameter from its stored weights. Splitting one needs the parameters' `shapes`."""
        found = [self._loaded(name) for name in weights]
        operations = {loaded.operation for loaded in found}
        try:
            if self._modules.facts.irregular:
                node = None
            elif operations == {Operation.STACK}:
                node = self._stacked(weights)
            elif operations == {Operation.JOIN} and len({loaded.rule for loaded in found}) == len(found):
                node = concatenate([weights[name] for (name,) in self.by_rule(weights)], 0)
            elif len(weights) > 1:
                node = None
            else:
                node = self._converted(tensor, found[0], next(iter(weights.values())), shapes or {})
        except ValueError as error:
            raise RefusedError(f"{some(weights)} do not fit together as {tensor}: {error}.") from error
        if node is None:
            raise RefusedError(f"transformers makes {tensor} of {some(weights)} in a way that lazyckpt cannot follow.")
        return node

    def backward(self, name: str, tensors: Mapping[str, Node]) -> Node:
        tensor = self._loaded(name).names[0]
        if tensor == name or tensor not in tensors or self._loaded(name).operation is not Operation.STACK:
            return super().backward(name, tensors)
        if tensor not in self._experts:
            self._experts[tensor] = self._unstacked(tensor, tensors, name)
        if (matrix := self._experts[tensor].get(name.rpartition("experts.")[2])) is None:
            raise ValueError(f"{tensor} is no stack of these experts")
        return matrix

    def by_rule(self, names: Collection[str]) -> list[list[str]]:
        """Groups weight names by the transformers conversion rule that matches them, in the order of the rules."""
        groups: dict[Rule | None, list[str]] = defaultdict(list)
        for name in names:
            groups[self._loaded(name).rule].append(name)
        return [groups[rule] for rule in dict.fromkeys(self._modules.rules) if rule in groups]

    def regrouping(self, loaded: Loaded, stored_heights: Sequence[int], loaded_heights: Sequence[int]) -> Regrouping:
        """Builds the two-way converter for weights whose rows transformers joins, splits or permutes on loading."""
        assert loaded.rule is not None
        parameters = zip(loaded.names, loaded.rule.targets, loaded_heights, strict=True)
        return Regrouping(stored_heights, loaded_heights, [self._row_order(*parameter) for parameter in parameters])

    def _row_order(self, name: str, target: str, rows: int) -> Arrangement:
        """The RoPE row permutation that transformers applies to this parameter on loading, or else the identity."""
        if not self._modules.facts.rotary.get(target):
            return _AS_IT_IS
        key, default = self._modules.facts.rotary[target]
        heads = self._modules.stated(key) or default
        if not is_size(heads) or rows % (2 * heads):
            raise RefusedError(f"The config's {key} is {heads!r}, which does not fit {rows} rows of {name}.")
        return RotaryPairs(rows // heads)

    def _stacked(self, weights: Mapping[str, Node]) -> Node | None:
        stacks = []
        for group in self.by_rule(weights):
            numbered = {int(found[1]): name for name in group if (found := _EXPERT_NUMBER.search(name))}
            if len(numbered) != len(group):
                return None
            if missing := some(str(number) for number in range(len(group)) if number not in numbered):
                raise ValueError(f"expert {missing} is missing")
            stacks.append(stacked(weights[numbered[number]] for number in range(len(group))))
        return concatenate(stacks, 1)

    def _unstacked(self, tensor: str, tensors: Mapping[str, Node], sample: str) -> dict[str, Node]:
        """Splits fused experts into matrices, by name. Empty if the checkpoint has another count of experts."""
        layout = architecture_of(self._modules.model_type, self._stored).experts
        stack = expert_stacks.split(tensor, tensors[tensor], layout, tensors)
        layer, _, ending = sample.rpartition("experts.")
        leaf = ending.partition(".")[2]
        count = next(number for number in itertools.count() if f"{layer}experts.{number}.{leaf}" not in self._stored)
        if stack is None or stack.experts != count:
            return {}
        return {name.rpartition("experts.")[2]: node for name, node in stack.matrices.items()}

    def _converted(self, name: str, loaded: Loaded, node: Node, shapes: Mapping[str, Shape]) -> Node | None:
        if loaded.rule is None:
            return node
        if is_stack(name) and re.search(loaded.rule.pattern, name) and len(node.shape) == 3:
            if name not in shapes:
                return None
            return node if node.shape == shapes[name] else transpose(node)  # The loader goes by the shape too.
        index = loaded.names.index(name)
        if loaded.operation is not Operation.SPLIT and loaded.rule.targets[index] not in self._modules.facts.rotary:
            return None
        if len(loaded.names) > 1 and not all(part in shapes for part in loaded.names):
            return None
        heights = [shapes[part][0] for part in loaded.names] if len(loaded.names) > 1 else node.shape[:1]
        return self.regrouping(loaded, node.shape[:1], heights).forward([node])[index]
