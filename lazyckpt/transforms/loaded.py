"""A component's weights as transformers holds them once they are loaded: renamed, stacked, joined or split."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

from lazyckpt.architectures.experts import is_stack
from lazyckpt.architectures.modules import Modules
from lazyckpt.architectures.renaming import Loaded, Operation, Rule
from lazyckpt.architectures.sizes import is_size
from lazyckpt.errors import RefusedError, some
from lazyckpt.graph.node import Node
from lazyckpt.graph.regions import Shape
from lazyckpt.graph.views import concatenate, cut, stacked, transpose
from lazyckpt.transforms.lora.views import with_pairs

ValueOf: TypeAlias = Callable[[str], Node]
"""Gives the dense value of a stored weight."""

_EXPERT_NUMBER = re.compile(r"experts?\.(?:\w+\.)?(\d+)\.")


class Parameters:
    """The loaded model's parameters, by their full names."""

    def __init__(self, modules: Modules, stored: Iterable[str]) -> None:
        self._modules = modules
        self._loaded = {name: modules.loaded(name) for name in stored}
        self.sources: dict[str, list[str]] = {}
        """The stored weights that each is made of."""
        for name, loaded in self._loaded.items():
            for parameter in loaded.names:
                self.sources.setdefault(parameter, []).append(name)

    def value(self, name: str, value_of: ValueOf, shapes: Mapping[str, Shape]) -> Node:
        """`shapes` are those of the model's parameters, where known. The table does not say where to split."""
        sources = self.sources[name]
        found = [self._loaded[source] for source in sources]
        operations = {loaded.operation for loaded in found}
        try:
            if self._modules.facts.irregular:
                node = None
            elif operations == {Operation.STACK}:
                node = self._stacked(sources, value_of)
            elif operations == {Operation.JOIN} and len({loaded.rule for loaded in found}) == len(found):
                node = concatenate([value_of(group[0]) for group in self._by_rule(sources)], 0)
            elif len(sources) > 1:
                node = None
            else:
                node = self._converted(name, found[0], value_of(sources[0]), shapes)
        except ValueError as error:
            raise RefusedError(f"{some(sources)} do not fit together as {name}: {error}.") from error
        if node is None:
            raise RefusedError(f"transformers makes {name} of {some(sources)} in a way that lazyckpt cannot follow.")
        return node

    def _by_rule(self, sources: Sequence[str]) -> list[list[str]]:
        """The loader joins tensors in the order of their rules."""
        groups: dict[Rule | None, list[str]] = defaultdict(list)
        for source in sources:
            groups[self._loaded[source].rule].append(source)
        return [groups[rule] for rule in dict.fromkeys(self._modules.rules) if rule in groups]

    def _stacked(self, sources: Sequence[str], value_of: ValueOf) -> Node | None:
        stacks = []
        for group in self._by_rule(sources):
            numbered = {int(found[1]): name for name in group if (found := _EXPERT_NUMBER.search(name))}
            if len(numbered) != len(group):
                return None
            if missing := some(str(number) for number in range(len(group)) if number not in numbered):
                raise ValueError(f"expert {missing} is missing")
            stacks.append(stacked(value_of(numbered[number]) for number in range(len(group))))
        return concatenate(stacks, 1)

    def _converted(self, name: str, loaded: Loaded, node: Node, shapes: Mapping[str, Shape]) -> Node | None:
        if loaded.rule is None:
            return node
        rotary = self._modules.facts.rotary
        target = loaded.rule.targets[loaded.names.index(name)]
        if is_stack(name) and re.search(loaded.rule.pattern, name) and len(node.shape) == 3:
            return self._turned(name, node, shapes)
        if loaded.operation is not Operation.SPLIT and target not in rotary:
            return None
        if len(loaded.names) > 1:
            if not all(part in shapes for part in loaded.names):
                return None
            heights = [shapes[part][0] for part in loaded.names]
            if node.shape[:1] != (sum(heights),):
                raise ValueError(f"the model has {sum(heights)} rows for it, and its shape is {list(node.shape)}")
            start = sum(heights[: loaded.names.index(name)])
            node = cut(node, 0, range(start, start + shapes[name][0]))
        if not rotary.get(target):
            return node
        key, default = rotary[target]
        heads = self._modules.stated(key) or default
        return with_pairs(node, heads, apart=True) if is_size(heads) else None

    def _turned(self, name: str, stack: Node, shapes: Mapping[str, Shape]) -> Node | None:
        """A stack of experts that keeps its name is transposed, if its shape shows the need."""
        if name not in shapes:
            return None
        return stack if stack.shape == shapes[name] else transpose(stack)
