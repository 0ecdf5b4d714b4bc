"""How a weight that gets quantized is made of the matrices that the model runs, and that a calibration names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from lazyckpt.architectures import Role
from lazyckpt.graph.node import Node
from lazyckpt.graph.regions import Shape
from lazyckpt.graph.tracing import Trace, trace
from lazyckpt.graph.views import transpose
from lazyckpt.model.component import Component
from lazyckpt.model.weights import Codec, Dense

_Arrange = Callable[[Mapping[str, Node]], Node]


@dataclass(frozen=True)
class Origin:
    """The matrices that a weight is made of, as a stack is of its experts, and the function that makes it of them."""

    shapes: Mapping[str, Shape]
    """Each matrix's outputs and inputs, by its name in a calibration."""
    arrange: _Arrange

    @classmethod
    def of(cls, component: Component, weight: Dense) -> "Origin":
        """The origin of one of a component's weights, or of a single expert that was cut from one."""
        name = weight.name
        is_stored = name in component.weights
        if is_stored and (stack := component.expert_stack(name)):
            singles = {single: node.shape for single, node in stack.matrices.items()}
            return cls(singles, lambda matrices: stack.join([matrices[single] for single in singles]))
        if is_stored and len(weight.shape) == 2 and component.role(weight) is Role.CONV1D:
            return cls({name: weight.shape[::-1]}, lambda matrices: transpose(matrices[name]))
        return cls({name: weight.shape}, lambda matrices: matrices[name])

    @classmethod
    def joining(cls, weights: Mapping[str, "Origin"], arrange: _Arrange) -> "Origin":
        """The origin of what `arrange` makes of some weights, by their names."""
        shapes = {name: shape for origin in weights.values() for name, shape in origin.shapes.items()}
        return cls(shapes, lambda matrices: arrange({name: one.arrange(matrices) for name, one in weights.items()}))

    def trace(self, codec: Codec, view: int) -> Trace | None:
        """Where the rows and columns of one of `codec.views` come from. None if its columns are not the inputs."""
        return trace(self.shapes, lambda matrices: codec.views(self.arrange(matrices))[view])


@dataclass(frozen=True)
class Origins:
    """Finds the origin of each weight of a model that may have been rearranged for another program."""

    component: Component
    """In transformers' layout."""
    rearranged: Mapping[str, Callable[[], Origin]]
    """By the new name of each weight that was renamed, stacked or permuted."""

    def of(self, weight: Dense) -> Origin:
        find = self.rearranged.get(weight.name)
        return find() if find else Origin.of(self.component, weight)
