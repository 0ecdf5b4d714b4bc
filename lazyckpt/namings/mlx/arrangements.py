"""The reversible changes that mlx-lm and mlx-vlm make to single weights, and builders of their naming rules."""

from collections.abc import Sequence

from lazyckpt.graph.cast import cast
from lazyckpt.graph.node import Node
from lazyckpt.graph.views import concatenate, cut, permute, reshape
from lazyckpt.namings.arrangements import Arrangement, PlusOne
from lazyckpt.namings.naming import WeightRule


class ChannelsLast(Arrangement):
    """Moves a convolution's input channels from its second axis to its last."""

    def forward(self, weight: Node) -> Sequence[Node]:
        return (permute(weight, [0, *range(2, _convolution_rank(weight)), 1]),)

    def backward(self, tensors: Sequence[Node]) -> Node:
        last = _convolution_rank(tensors[0]) - 1
        return permute(tensors[0], [0, last, *range(1, last)])


def _convolution_rank(weight: Node) -> int:
    if len(weight.shape) < 3:
        raise ValueError(f"{list(weight.shape)} is not the shape of a convolution")
    return len(weight.shape)


class GateAndUp(Arrangement):
    """Splits a matrix, or a stack of them, into its first half of rows (the gate) and its second (up)."""

    def forward(self, weight: Node) -> Sequence[Node]:
        axis = len(weight.shape) - 2
        if axis < 0 or weight.shape[axis] % 2:
            raise ValueError(f"{list(weight.shape)} has no two halves")
        half = weight.shape[axis] // 2
        return cut(weight, axis, range(half)), cut(weight, axis, range(half, 2 * half))

    def backward(self, tensors: Sequence[Node]) -> Node:
        return concatenate(tensors, max(len(tensors[0].shape) - 2, 0))


class ShiftedNorm(PlusOne):
    """Adds one to the weight of a norm, and keeps its dtype: in MLX a wider one would widen all activations."""

    def forward(self, weight: Node) -> Sequence[Node]:
        return (cast(super().forward(weight)[0], weight.dtype, "a norm"),)

    def backward(self, tensors: Sequence[Node]) -> Node:
        return cast(super().backward(tensors), tensors[0].dtype, "a norm")


class Scalar(Arrangement):
    """Drops the one axis of a parameter that holds a single number."""

    def forward(self, weight: Node) -> Sequence[Node]:
        return (reshape(weight, ()),)

    def backward(self, tensors: Sequence[Node]) -> Node:
        return reshape(tensors[0], (1,))


def rule(name: str, stored: str = "", arrangement: Arrangement | None = None) -> WeightRule:
    """Builds the rule for weights whose names end in `name` in transformers, and in `stored`, if given, in MLX."""
    found = WeightRule(name, stored or name, arrangement=lambda settings: arrangement or Arrangement())
    return found.under("{parent}", "{parent}")


def convolutions(*modules: str) -> list[WeightRule]:
    """Builds the rules for convolutions of these names, which MLX stores with their input channels last."""
    return [rule(f"{module}.weight", arrangement=ChannelsLast()) for module in modules]
