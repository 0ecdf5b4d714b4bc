"""Splits a fused 3-D stack of experts into one matrix for each expert, and joins such matrices into a stack."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lazyckpt.architectures.experts import DOWN, GATE_UP, experts_module, leaves_of
from lazyckpt.architectures.record import USUAL_STACKS, ExpertLayout, Shaped
from lazyckpt.graph.node import Node
from lazyckpt.graph.views import concatenate, reshape, sliced, transpose


@dataclass(frozen=True)
class Stack:
    """A fused tensor of experts, split into their `[out, in]` matrices."""

    name: str
    layout: ExpertLayout
    experts: int
    matrices: Mapping[str, Node]

    def join(self, matrices: Sequence[Node]) -> Node:
        """Fuses per-expert matrices back into one 3-D tensor with this tensor's layout."""
        return join(matrices, self.experts, self.layout)


def split(name: str, node: Node, known: ExpertLayout | None, siblings: Mapping[str, Shaped]) -> Stack | None:
    """Splits a fused 3-D experts tensor into `[out, in]` matrices. None if it is not one, or its axes are unclear.

    The order of its axes comes from the shapes of the layer's tensors in `siblings`, or else from the `known` layout.
    """
    if len(node.shape) != 3 or not node.nbytes:
        return None
    found = _stack_named(name, known)
    if found is None:
        return None
    parent, endings, projection = found
    layer = f"{parent}experts"
    layout = _layout_of([siblings.get(parent + ending) for ending in endings], known)
    if layout is None:
        return None
    leaves = leaves_of(projection, layout)
    count, *matrix = node.shape
    output_axis = int(layout.transposed)
    height, rest = divmod(matrix[output_axis], len(leaves))
    if rest:
        return None
    matrices = {}
    for expert in range(count):
        for half, leaf in enumerate(leaves):
            ranges = [range(extent) for extent in matrix]
            ranges[output_axis] = range(half * height, (half + 1) * height)
            piece = sliced(node, [range(expert, expert + 1), *ranges])
            piece = reshape(piece, piece.shape[1:])
            matrices[f"{layer}.{expert}.{leaf}.weight"] = transpose(piece) if layout.transposed else piece
    return Stack(name, layout, count, matrices)


def _stack_named(name: str, known: ExpertLayout | None) -> tuple[str, tuple[str, str], str] | None:
    """Parses a fused experts tensor's name into its prefix, its layer's two fused suffixes, and its projection."""
    for endings in (USUAL_STACKS, known.stacks if known else USUAL_STACKS):
        for ending, projection in zip(endings, (GATE_UP, DOWN), strict=True):
            if f".{name}".endswith(f".{ending}"):
                return name.removesuffix(ending), endings, projection
    return None


def join(matrices: Sequence[Node], experts: int, layout: ExpertLayout) -> Node:
    """Fuses `[out, in]` matrices, ordered by expert and then gate before up, into one 3-D tensor of experts."""
    if layout.transposed:
        matrices = [transpose(matrix) for matrix in matrices]
    pieces = [reshape(matrix, (1, *matrix.shape)) for matrix in matrices]
    output_axis = 1 + layout.transposed
    each = len(pieces) // experts
    fused = [concatenate(pieces[start : start + each], output_axis) for start in range(0, len(pieces), each)]
    return concatenate(fused, 0)


def _layout_of(stacks: Sequence[Shaped | None], known: ExpertLayout | None) -> ExpertLayout | None:
    """Infers from the shapes of a layer's fused `gate_up_proj` and `down_proj` whether they are stored transposed."""
    gate_up, down = stacks
    if gate_up is None or down is None or len(down.shape) != 3:
        return known
    count, rows, columns = down.shape
    transposed = gate_up.shape == (count, columns, 2 * rows)
    if not transposed and gate_up.shape != (count, 2 * columns, rows):
        return None
    if known and known.transposed == transposed:
        return known
    return ExpertLayout(transposed=transposed, methods=())


def fused(tensors: Mapping[str, Node], layout: ExpertLayout) -> dict[str, Node]:
    """Replaces each layer's per-expert matrices by fused 3-D tensors, where no expert is missing."""
    result = dict(tensors)
    layers: dict[str, list[str]] = {}
    for name in tensors:
        if layer := experts_module(name):
            layers.setdefault(layer, []).append(name)
    for layer, members in layers.items():
        for projection, ending in zip((GATE_UP, DOWN), layout.stacks, strict=True):
            stack = layer.removesuffix("experts") + ending
            leaves = leaves_of(projection, layout)
            count = sum(name.endswith(f".{leaves[0]}.weight") for name in members)
            names = [f"{layer}.{expert}.{leaf}.weight" for expert in range(count) for leaf in leaves]
            if stack in tensors or not names or not all(name in tensors for name in names):
                continue
            if len({(tensors[name].shape, tensors[name].dtype) for name in names}) == 1:
                result[stack] = join([result.pop(name) for name in names], count, layout)
    return result
