"""One layer's experts as the base stores them: a tensor for each, or stacked, with gate and up apart or fused."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from lazyckpt.architectures import Architecture
from lazyckpt.architectures.experts import DOWN, EXPERT, GATE, GATE_UP, PROJECTIONS, UP
from lazyckpt.errors import RefusedError
from lazyckpt.graph.cast import cast
from lazyckpt.graph.node import Node
from lazyckpt.graph.regions import Shape
from lazyckpt.graph.views import concatenate, reshape
from lazyckpt.transforms.lora.linear import cut
from lazyckpt.transforms.lora.nodes import Delta, merged
from lazyckpt.transforms.lora.weights import Weights


@dataclass
class Experts:
    """Takes updates as `[outputs, inputs]` for one projection of one expert, and finds where they belong."""

    weights: Weights
    layer: str
    stored: dict[tuple[str, int | None], str] = field(default_factory=dict)
    """Names by projection and expert, which is None for a stack."""
    _updates: dict[str, dict[tuple[int, str], Delta]] = field(default_factory=dict)

    @property
    def architecture(self) -> Architecture:
        return self.weights.component.architecture

    @property
    def count(self) -> int:
        (_, expert), name = next(iter(self.stored.items()))
        return self.weights.shape(name)[0] if expert is None else 1 + max(number or 0 for _, number in self.stored)

    def shape(self, projection: str, expert: int = 0) -> Shape | None:
        """One expert's outputs and inputs; None if there is no such projection."""
        if name := self._name(projection, expert):
            *stack, rows, columns = self.weights.shape(name)
            return (columns, rows) if stack and self._inputs_first else (rows, columns)
        if projection in (GATE, UP) and self._name(GATE_UP, expert) and (both := self.shape(GATE_UP, expert)):
            return None if both[0] % 2 else (both[0] // 2, both[1])
        if projection == GATE_UP and (gate := self.shape(GATE, expert)) and gate == self.shape(UP, expert):
            return 2 * gate[0], gate[1]
        return None

    def add(self, projection: str, expert: int, delta: Delta) -> None:
        """`delta` has `shape(projection, expert)`."""
        name = self._name(projection, expert)
        if name is None and projection == GATE_UP:
            for half, rows in zip((GATE, UP), self._halves(delta.shape[0]), strict=True):
                self.add(half, expert, delta._replace(left=cut(delta.left, 0, rows)))
            return
        name = name or self._name(GATE_UP, expert)
        assert name is not None
        updates = self._updates.setdefault(name, {})
        overlapping = (GATE, UP, GATE_UP) if projection == GATE_UP else (projection, GATE_UP)
        if any((expert, other) in updates for other in overlapping):
            raise RefusedError(f"The adapter has two updates for {projection} of expert {expert} in {self.layer}.")
        updates[expert, projection] = delta

    def results(self) -> Iterable[tuple[str, Node]]:
        for name, updates in self._updates.items():
            weight = self.weights.value(name)
            if len(weight.shape) == 2:
                yield name, self._merged(name, weight, next(iter(updates))[0], transposed=False)
                continue
            count, *matrix = weight.shape
            experts = (reshape(cut(weight, 0, range(expert, expert + 1)), matrix) for expert in range(count))
            transposed = self._inputs_first
            pieces = (self._merged(name, node, expert, transposed) for expert, node in enumerate(experts))
            yield name, concatenate([reshape(piece, (1, *matrix)) for piece in pieces], 0)

    def _merged(self, name: str, matrix: Node, expert: int, transposed: bool) -> Node:
        updates, dtype = self._updates[name], self.weights.dtype(name)

        def updated(node: Node, projection: str) -> Node:
            if (delta := updates.get((expert, projection))) is None:
                return cast(node, dtype, name)
            return merged(node, delta.transposed() if transposed else delta, dtype, name)

        projection = PROJECTIONS[name.removesuffix(".weight").rpartition(".")[2]]
        if projection != GATE_UP or not ((expert, GATE) in updates or (expert, UP) in updates):
            return updated(matrix, projection)
        axis = int(transposed)
        gate, up = (cut(matrix, axis, picked) for picked in self._halves(matrix.shape[axis]))
        halves = [updated(gate, GATE), updated(up, UP)]
        if not self.architecture.interleaves_gate_and_up:
            return concatenate(halves, axis)
        paired = (*gate.shape[: axis + 1], 1, *gate.shape[axis + 1 :])
        return reshape(concatenate([reshape(half, paired) for half in halves], axis + 1), matrix.shape)

    def _halves(self, outputs: int) -> tuple[range, range]:
        if self.architecture.interleaves_gate_and_up:
            return range(0, outputs, 2), range(1, outputs, 2)
        return range(outputs // 2), range(outputs // 2, outputs)

    def _name(self, projection: str, expert: int) -> str | None:
        stack = self.stored.get((projection, None))
        return stack if stack and expert < self.weights.shape(stack)[0] else self.stored.get((projection, expert))

    @property
    def _inputs_first(self) -> bool:
        """Some models are published either way, so the shapes count for more than the model's type."""
        shapes = {key[0]: self.weights.shape(name)[1:] for key, name in self.stored.items() if key[1] is None}
        hidden, down = self.weights.component.setting("hidden_size"), shapes.get(DOWN)
        if down and shapes.get(GATE_UP) in ((down[1], 2 * down[0]), (2 * down[1], down[0])):
            return shapes[GATE_UP] == (down[1], 2 * down[0])
        for projection, (rows, columns) in shapes.items():
            if rows != columns and hidden in (rows, columns):
                return bool(rows == hidden) != (projection == DOWN)
        if self.architecture.model_type is None:
            raise RefusedError(
                f"Which axis of {self.layer} holds the inputs is unknown. Open the base's folder, with its config."
            )
        return self.architecture.stacks_inputs_first


def find_experts(weights: Weights) -> dict[str, Experts]:
    """By the name of the module that holds them."""
    layers: dict[str, Experts] = {}
    for name in weights.names:
        if (match := EXPERT.fullmatch(name)) and len(weights.shape(name)) == (2 if match["expert"] else 3):
            if match["layer"] not in layers:
                layers[match["layer"]] = Experts(weights, match["layer"])
            expert = int(match["expert"]) if match["expert"] else None
            layers[match["layer"]].stored[PROJECTIONS[match["projection"]], expert] = name
    return layers
