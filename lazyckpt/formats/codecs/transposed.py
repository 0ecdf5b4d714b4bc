"""Wraps any codec for a weight that is stored as `[in, out]` when dense, as in a Conv1D layer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from lazyckpt.graph.dtypes import DType
from lazyckpt.graph.node import Node
from lazyckpt.graph.regions import Shape
from lazyckpt.graph.views import transpose
from lazyckpt.model.grids import WeightGrid
from lazyckpt.model.weights import Capability, Codec, Dense, Importance, Parts, Quantized


@dataclass(frozen=True)
class Transposed(Codec):
    """A codec that encodes a weight's transpose, since quantizers put a linear layer in place of a Conv1D one."""

    inner: Codec

    def decode(self, weight: Quantized, dtype: DType) -> Node:
        linear = replace(weight, shape=weight.shape[::-1])
        return transpose(self.inner.decode(linear, dtype))

    def encode(self, weights: Sequence[Dense]) -> Iterator[Parts]:
        return self.inner.encode(_as_linear(weights))

    @property
    def capabilities(self) -> Capability:
        return self.inner.capabilities

    def search(self, weights: Sequence[Dense], importances: Sequence[Importance]) -> Iterator[Parts]:
        return self.inner.search(_as_linear(weights), importances)

    def grids(self, weight: Dense) -> Sequence[WeightGrid]:
        return self.inner.grids(*_as_linear([weight]))

    def obstacle(self, shape: Shape) -> str | None:
        return self.inner.obstacle(shape[::-1])

    def encoder_view(self, node: Node) -> Node:
        return self.inner.encoder_view(transpose(node))


def _as_linear(weights: Sequence[Dense]) -> list[Dense]:
    return [Dense(weight.name, transpose(weight.node)) for weight in weights]
