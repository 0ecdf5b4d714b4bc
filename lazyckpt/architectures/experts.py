"""Mixtures of experts, which are stored either as one matrix for each expert or fused into 3-D stacks."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lazyckpt.architectures.record import ExpertLayout, Shaped
from lazyckpt.graph.node import Node
from lazyckpt.graph.views import concatenate, reshape, sliced, transpose

GATE = "gate_proj"
UP = "up_proj"
GATE_UP = "gate_up_proj"
DOWN = "down_proj"
PROJECTIONS = {"w1": GATE, "w3": UP, "w2": DOWN, GATE: GATE, UP: UP, GATE_UP: GATE_UP, DOWN: DOWN}
"""The usual name for each spelling of an expert's matrices."""
EXPERT = re.compile(
    rf"(?P<layer>(?:.+\.)?experts)(?:\.(?P<expert>\d{{1,9}}))?\.(?P<projection>{'|'.join(PROJECTIONS)})(?:\.weight)?"
)
"""Matches one expert's matrix, or a stack of them."""

_STACK = re.compile(rf"(?P<layer>(?:.*\.)?experts)\.(?P<projection>{GATE_UP}|{DOWN})")
_ONE_EXPERT = re.compile(r"(?:^|\.)experts\.\d+\.")


def is_expert(name: str) -> bool:
    """Whether a weight or module belongs to one numbered expert."""
    return "experts." in name and _ONE_EXPERT.search(name) is not None


def is_stack(name: str) -> bool:
    return name.endswith("_proj") and _STACK.fullmatch(name) is not None


def experts_module(name: str) -> str | None:
    """The module that holds all of a layer's routed experts, if the name lies beneath one."""
    parent, found, _ = f".{name}".rpartition(".experts.")
    if not found:
        return None
    return f"{parent}.experts".removeprefix(".")


@dataclass(frozen=True)
class Stack:
    """A fused tensor, and its experts' matrices as `[out, in]`."""

    name: str
    layout: ExpertLayout
    experts: int
    matrices: Mapping[str, Node]

    def join(self, matrices: Sequence[Node]) -> Node:
        """The stack again, from a new value for each of its matrices."""
        return join(matrices, self.experts, self.layout)


def split(name: str, node: Node, known: ExpertLayout | None, siblings: Mapping[str, Shaped]) -> Stack | None:
    """None unless the tensor is a stack whose orientation follows from the `known` layout or its `siblings`."""
    found = _STACK.fullmatch(name)
    if found is None or len(node.shape) != 3 or not node.nbytes:
        return None
    layer = found["layer"]
    layout = _layout_of(layer, known, siblings)
    if layout is None:
        return None
    leaves = leaves_of(found["projection"], layout)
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


def join(matrices: Sequence[Node], experts: int, layout: ExpertLayout) -> Node:
    """One stack from its `[out, in]` matrices, in the order in which `split` gives them."""
    if layout.transposed:
        matrices = [transpose(matrix) for matrix in matrices]
    pieces = [reshape(matrix, (1, *matrix.shape)) for matrix in matrices]
    output_axis = 1 + layout.transposed
    each = len(pieces) // experts
    fused = [concatenate(pieces[start : start + each], output_axis) for start in range(0, len(pieces), each)]
    return concatenate(fused, 0)


def leaves_of(projection: str, layout: ExpertLayout) -> tuple[str, ...]:
    """The matrices of one expert that a stack holds."""
    if projection == DOWN:
        return (layout.down,)
    return layout.gate, layout.up


def _layout_of(layer: str, known: ExpertLayout | None, siblings: Mapping[str, Shaped]) -> ExpertLayout | None:
    """A layer's two stacks fit each other in only one orientation, which must not contradict the model's."""
    gate_up = siblings.get(f"{layer}.{GATE_UP}")
    down = siblings.get(f"{layer}.{DOWN}")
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
    """The tensors, with each complete set of single experts made into a stack."""
    result = dict(tensors)
    layers: dict[str, list[str]] = {}
    for name in tensors:
        if layer := experts_module(name):
            layers.setdefault(layer, []).append(name)
    for layer, members in layers.items():
        for projection in (GATE_UP, DOWN):
            leaves = leaves_of(projection, layout)
            count = sum(name.endswith(f".{leaves[0]}.weight") for name in members)
            names = [f"{layer}.{expert}.{leaf}.weight" for expert in range(count) for leaf in leaves]
            if f"{layer}.{projection}" in tensors or not all(name in tensors for name in names):
                continue
            if len({(tensors[name].shape, tensors[name].dtype) for name in names}) == 1:
                result[f"{layer}.{projection}"] = join([result.pop(name) for name in names], count, layout)
    return result
