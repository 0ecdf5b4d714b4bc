"""Any codec, for a weight that is stored as `[in, out]` when dense."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from lazyckpt.graph.dtypes import DType
from lazyckpt.graph.node import Node
from lazyckpt.graph.regions import Shape
from lazyckpt.graph.views import transpose
from lazyckpt.model.weights import Codec, Dense, Parts, Quantized


@dataclass(frozen=True)
class Transposed(Codec):
    """Quantizers put a linear layer in place of a Conv1D one, so its parts hold the transpose."""

    inner: Codec

    def decode(self, weight: Quantized, dtype: DType) -> Node:
        linear = replace(weight, shape=weight.shape[::-1])
        return transpose(self.inner.decode(linear, dtype))

    def encode(self, weights: Sequence[Dense]) -> Iterator[Parts]:
        return self.inner.encode([Dense(weight.name, transpose(weight.node)) for weight in weights])

    def obstacle(self, shape: Shape) -> str | None:
        return self.inner.obstacle(shape[::-1])

    def encoder_view(self, node: Node) -> Node:
        return self.inner.encoder_view(transpose(node))
