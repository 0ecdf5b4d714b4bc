"""The rearrangements of weights that only vision towers need."""

from collections.abc import Sequence
from dataclasses import dataclass

from lazyckpt.graph.node import Node
from lazyckpt.graph.regions import Shape
from lazyckpt.graph.views import concatenate, cut, permute, reshape
from lazyckpt.namings.arrangements import Arrangement


class Thirds(Arrangement):
    """Splits a joined query, key and value projection, or its bias, into three equal parts."""

    def forward(self, weight: Node) -> Sequence[Node]:
        rows = weight.shape[0] // 3
        return [cut(weight, 0, range(part * rows, (part + 1) * rows)) for part in range(3)]

    def backward(self, tensors: Sequence[Node]) -> Node:
        return concatenate(tensors, 0)

    def shapes(self, shape: Shape) -> Sequence[Shape]:
        return [(shape[0] // 3, *shape[1:])] * 3


class Frames(Arrangement):
    """Splits a 3D convolution, `[out, in, frames, height, width]`, into a 2D one for each video frame."""

    def forward(self, weight: Node) -> Sequence[Node]:
        shapes = enumerate(self.shapes(weight.shape))
        return [reshape(cut(weight, 2, range(frame, frame + 1)), shape) for frame, shape in shapes]

    def backward(self, tensors: Sequence[Node]) -> Node:
        return concatenate([reshape(tensor, (*tensor.shape[:2], 1, *tensor.shape[2:])) for tensor in tensors], 2)

    def shapes(self, shape: Shape) -> Sequence[Shape]:
        return [(*shape[:2], *shape[3:])] * shape[2]


@dataclass(frozen=True)
class PatchConvolution(Arrangement):
    """Turns a linear layer over the RGB pixels of a flattened square patch into a convolution, channels first."""

    side: int

    def forward(self, weight: Node) -> Sequence[Node]:
        return (permute(reshape(weight, (weight.shape[0], self.side, self.side, 3)), (0, 3, 1, 2)),)

    def backward(self, tensors: Sequence[Node]) -> Node:
        return reshape(permute(tensors[0], (0, 2, 3, 1)), (tensors[0].shape[0], 3 * self.side**2))

    def shapes(self, shape: Shape) -> Sequence[Shape]:
        return ((shape[0], 3, self.side, self.side),)
