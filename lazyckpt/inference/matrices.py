"""The large parameters of a model, each of which is loaded only when a product needs it."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from torch import Tensor

from lazyckpt.architectures import ExpertLayout, experts
from lazyckpt.engine.materialize import materialize
from lazyckpt.graph.node import Node
from lazyckpt.graph.regions import Shape
from lazyckpt.graph.torch_bridge import as_torch
from lazyckpt.graph.views import member, reshape, sliced
from lazyckpt.hazards import Risk
from lazyckpt.inference.private import Route
from lazyckpt.model import Component
from lazyckpt.namings import expert_stacks

BLOCK_ELEMENTS = 1 << 22
"""The size of the blocks of rows in which a matrix is held, so that no embedding or head is ever whole."""

Replaced: TypeAlias = Mapping[str, Node]
"""Values to use in place of the checkpoint's own, by the names in `Matrix.names`."""

ALLOWED: ContextVar[frozenset[Risk]] = ContextVar("allowed", default=frozenset())
"""The hazards that the current run allows. The model's own code asks for the weights, so it is no argument."""


@dataclass(frozen=True, eq=False)
class Matrix:
    """A lazily loaded weight matrix of the running model: a 2-D parameter, or one expert of a fused stack."""

    shape: Shape
    names: tuple[str, ...]
    """The names of the checkpoint's matrices that this one is made of."""
    stored_shapes: tuple[Shape, ...]
    load: Callable[[Replaced], Node | Tensor]
    """Gives the matrix as a lazy node, or as a tensor if transformers has to convert it."""
    is_plain: bool = False
    """Whether the matrix is exactly one stored tensor, with no conversion."""

    @property
    def block_rows(self) -> int:
        return max(1, BLOCK_ELEMENTS // self.shape[1])

    def blocks(self) -> Iterator[Tensor]:
        value = self.load({})
        rows, columns = self.shape
        for start in range(0, rows, self.block_rows):
            stop = min(start + self.block_rows, rows)
            if isinstance(value, Tensor):
                yield value[start:stop]
            else:
                yield tensor_of(sliced(value, [range(start, stop), range(columns)]))


def tensor_of(node: Node) -> Tensor:
    tensor: Tensor = as_torch(materialize(node, ALLOWED.get()), node.dtype)
    return tensor


class Sources:
    """Finds the checkpoint's tensors for each parameter of a model."""

    def __init__(self, model: Any, component: Component, routes: Mapping[str, Route]) -> None:
        self._model = model
        self._component = component
        self._routes = routes

    def tensor(self, parameter: str, names: Sequence[str] = (), replaced: Replaced | None = None) -> Tensor:
        """Loads a parameter, from all of its stored tensors or only those in `names`."""
        route = self._routes[parameter]
        stored = {name: tensor_of(self._node(name, replaced or {})) for name in names or route.patterns}
        return route.convert(self._model, stored)[parameter]

    def matrix(self, parameter: str, shape: Shape) -> Matrix:
        route = self._routes[parameter]
        names = tuple(route.patterns)
        if route.converter is None:
            return Matrix(shape, names, (shape,), functools.partial(self._node, names[0]), is_plain=True)
        return Matrix(shape, names, self._shapes(names), functools.partial(self.tensor, parameter, names))

    def stack(self, parameter: str, shape: Shape) -> list[Matrix] | None:
        """Splits a fused experts parameter into a lazy matrix for each expert. None if they cannot load apart."""
        route = self._routes[parameter]
        name = next(iter(route.patterns))
        if experts.is_expert(name):
            return self._from_singles(parameter, shape)
        node = self._component.tensors[name]
        stack = self._component.expert_stack(name, node)
        if stack and len(route.patterns) == 1:
            layout = stack.layout
            if route.converter is not None:  # It transposes the stack, if that is stored the other way.
                layout = replace(layout, transposed=self._component.architecture.stacks_inputs_first)
            return _from_stack(stack, layout, shape)
        if route.converter is None:
            return [_slice_of(node, expert) for expert in range(shape[0])]
        return None

    def _shapes(self, names: Sequence[str]) -> tuple[Shape, ...]:
        return tuple(self._component.tensors[name].shape for name in names)

    def _node(self, name: str, replaced: Replaced) -> Node:
        return replaced.get(name, self._component.tensors[name])

    def _from_singles(self, parameter: str, shape: Shape) -> list[Matrix] | None:
        by_pattern: dict[str | None, list[str]] = {}
        for name, pattern in self._routes[parameter].patterns.items():
            by_pattern.setdefault(pattern, []).append(name)
        if any(len(names) != shape[0] for names in by_pattern.values()):
            return None

        def load(names: Sequence[str], replaced: Replaced) -> Tensor:
            return self.tensor(parameter, names, replaced)[0]

        each_expert = zip(*by_pattern.values(), strict=True)
        return [Matrix(shape[1:], names, self._shapes(names), functools.partial(load, names)) for names in each_expert]


def _from_stack(stack: expert_stacks.Stack, layout: ExpertLayout, shape: Shape) -> list[Matrix]:
    def load(names: Sequence[str], replaced: Replaced) -> Node:
        joined = expert_stacks.join([replaced.get(name, stack.matrices[name]) for name in names], 1, layout)
        return reshape(joined, joined.shape[1:])

    names = tuple(stack.matrices)
    each = len(names) // stack.experts
    each_expert = (names[start : start + each] for start in range(0, len(names), each))
    shapes = tuple(stack.matrices[name].shape for name in names[:each])
    return [Matrix(shape[1:], own, shapes, functools.partial(load, own)) for own in each_expert]


def _slice_of(stack: Node, expert: int) -> Matrix:
    node = member(stack, expert)
    return Matrix(node.shape, (), (), lambda replaced: node)
