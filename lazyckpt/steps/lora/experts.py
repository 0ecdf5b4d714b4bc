"""Merges an adapter's updates into one layer's experts, whether the base stores them singly or stacked.

Each expert may have tensors of its own, or all may be stacked. Gate and up may be apart or fused.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from lazyckpt.architectures import Architecture
from lazyckpt.architectures.experts import DOWN, EXPERT, GATE, GATE_UP, PROJECTIONS, UP
from lazyckpt.architectures.renaming import Operation
from lazyckpt.errors import RefusedError
from lazyckpt.graph.cast import cast
from lazyckpt.graph.node import Node
from lazyckpt.graph.regions import Shape
from lazyckpt.graph.views import concatenate, cut, member, reshape, stacked
from lazyckpt.steps.lora.nodes import Delta, merged
from lazyckpt.steps.lora.working_copy import WorkingCopy


@dataclass
class Experts:
    """One layer's experts. It collects LoRA updates for their projections, and merges them where they are stored."""

    working: WorkingCopy
    layer: str
    """The name of the module that holds the experts."""
    stored: dict[tuple[str, int | None], str] = field(default_factory=dict)
    """The name of each tensor, by projection and expert. The expert is None for a stack."""
    projections: dict[str, str] = field(default_factory=dict)
    """The projection that each of those tensors holds."""
    _updates: dict[str, dict[tuple[int, str], Delta]] = field(default_factory=dict)
    """For each tensor, its updates by expert and projection."""

    @property
    def architecture(self) -> Architecture:
        return self.working.component.architecture

    @property
    def count(self) -> int:
        """The number of experts."""
        (_, expert), name = next(iter(self.stored.items()))
        if expert is None:
            return self.working.shape(name)[0]
        return 1 + max(number or 0 for _, number in self.stored)

    def shape(self, projection: str, expert: int = 0) -> Shape | None:
        """`(outputs, inputs)` of one expert's gate, up, down or gate-and-up projection, fused or not. Or None."""
        if name := self._tensor_name(projection, expert):
            *stack, rows, columns = self.working.shape(name)
            if stack and self._inputs_first:
                return columns, rows
            return rows, columns
        if projection in (GATE, UP) and self._tensor_name(GATE_UP, expert):
            fused = self.shape(GATE_UP, expert)
            if fused and fused[0] % 2 == 0:
                return fused[0] // 2, fused[1]
        if projection == GATE_UP:
            gate = self.shape(GATE, expert)
            if gate and gate == self.shape(UP, expert):
                return 2 * gate[0], gate[1]
        return None

    def add(self, projection: str, expert: int, delta: Delta) -> None:
        """Records a LoRA update for one expert's projection. It must have the shape that `shape` gives."""
        name = self._tensor_name(projection, expert)
        if name is None and projection == GATE_UP:
            for half, rows in zip((GATE, UP), self._halves(delta.shape[0]), strict=True):
                self.add(half, expert, delta._replace(left=cut(delta.left, 0, rows)))
            return
        name = name or self._tensor_name(GATE_UP, expert)
        assert name is not None
        updates = self._updates.setdefault(name, {})
        overlapping = (GATE, UP, GATE_UP) if projection == GATE_UP else (projection, GATE_UP)
        if any((expert, other) in updates for other in overlapping):
            raise RefusedError(f"The adapter has two updates for {projection} of expert {expert} in {self.layer}.")
        updates[expert, projection] = delta

    def deltas(self) -> Iterable[tuple[str, Delta]]:
        """The LoRA update of each single matrix, under a name such as `mlp.experts.3.up_proj.weight`."""
        for (expert, projection), delta in (item for updates in self._updates.values() for item in updates.items()):
            halves = zip((GATE, UP), self._halves(delta.shape[0]), strict=True)
            for leaf, rows in halves if projection == GATE_UP else [(projection, range(delta.shape[0]))]:
                yield f"{self.layer}.{expert}.{leaf}.weight", delta._replace(left=cut(delta.left, 0, rows))

    def results(self) -> Iterable[tuple[str, Node]]:
        """The name and merged value of each expert tensor that has a LoRA update."""
        for name, updates in self._updates.items():
            weight = self.working.value(name)
            if len(weight.shape) == 2:
                expert, _ = next(iter(updates))
                yield name, self._merged_matrix(name, weight, expert, transposed=False)
            else:
                yield name, self._merged_stack(name, weight)

    def _merged_stack(self, name: str, stack: Node) -> Node:
        return stacked(
            self._merged_matrix(name, member(stack, expert), expert, transposed=self._inputs_first)
            for expert in range(stack.shape[0])
        )

    def _merged_matrix(self, name: str, matrix: Node, expert: int, *, transposed: bool) -> Node:
        """One expert's matrix of the tensor `name`, with its LoRA updates merged in."""
        updates = self._updates[name]
        rounding = self.working.rounding(name)

        def updated(node: Node, projection: str) -> Node:
            delta = updates.get((expert, projection))
            if delta is None:
                return cast(node, rounding.dtype, name)
            if transposed:
                delta = delta.transposed()
            return merged(node, delta, rounding.of_part(f"{expert} {projection}"))

        projection = self.projections[name]
        updates_a_half = (expert, GATE) in updates or (expert, UP) in updates
        if projection != GATE_UP or not updates_a_half:
            return updated(matrix, projection)
        axis = int(transposed)
        gate, up = (cut(matrix, axis, picked) for picked in self._halves(matrix.shape[axis]))
        halves = [updated(gate, GATE), updated(up, UP)]
        if not self.architecture.interleaves_gate_and_up:
            return concatenate(halves, axis)
        # Joined along a new axis after that of the outputs, the two halves alternate.
        paired_shape = (*gate.shape[: axis + 1], 1, *gate.shape[axis + 1 :])
        pairs = concatenate([reshape(half, paired_shape) for half in halves], axis + 1)
        return reshape(pairs, matrix.shape)

    def _halves(self, outputs: int) -> tuple[range, range]:
        """The output rows of a fused `gate_up_proj` that belong to the gate, and those of the up projection."""
        if self.architecture.interleaves_gate_and_up:
            return range(0, outputs, 2), range(1, outputs, 2)
        return range(outputs // 2), range(outputs // 2, outputs)

    def _tensor_name(self, projection: str, expert: int) -> str | None:
        """The name of the checkpoint tensor that holds one expert's projection, alone or with all experts'."""
        stack = self.stored.get((projection, None))
        if stack and expert < self.working.shape(stack)[0]:
            return stack
        return self.stored.get((projection, expert))

    @property
    def _inputs_first(self) -> bool:
        """Whether the fused expert tensors are `[experts, in, out]`, and not `[experts, out, in]`.

        Some models are published either way, so the shapes count for more than the model's type.
        """
        shapes = {}
        for (projection, expert), name in self.stored.items():
            if expert is None:
                shapes[projection] = self.working.shape(name)[1:]
        if down := shapes.get(DOWN):
            if shapes.get(GATE_UP) == (down[1], 2 * down[0]):
                return True
            if shapes.get(GATE_UP) == (2 * down[1], down[0]):
                return False
        # The hidden size is the down projection's number of outputs, and the others' of inputs.
        hidden = self.working.component.setting("hidden_size")
        for projection, (rows, columns) in shapes.items():
            if rows != columns and hidden in (rows, columns):
                return bool(rows == hidden) != (projection == DOWN)
        if self.architecture.model_type is None:
            raise RefusedError(
                f"Which axis of {self.layer} holds the inputs is unknown. Open the base's folder, with its config."
            )
        return self.architecture.stacks_inputs_first


def find_experts(working: WorkingCopy) -> dict[str, Experts]:
    """The experts of each layer, by the name of the module that holds them."""
    layers: dict[str, Experts] = {}
    for name in working.names:
        match = EXPERT.fullmatch(name) or _match_of_loaded_stack(working, name)
        if match is None:
            continue
        expert = expert_number(match)
        axes = 3 if expert is None else 2
        if len(working.shape(name)) != axes:
            continue
        layer = match["layer"]
        if layer not in layers:
            layers[layer] = Experts(working, layer)
        projection = PROJECTIONS[match["projection"]]
        layers[layer].stored[projection, expert] = name
        layers[layer].projections[name] = projection
    return layers


def _match_of_loaded_stack(working: WorkingCopy, name: str) -> re.Match[str] | None:
    """Parses the name that transformers gives a 3-D tensor on loading as that of fused experts. None if it is not."""
    if len(working.shape(name)) != 3:
        return None
    loaded = working.component.modules.loaded(name)
    return EXPERT.fullmatch(loaded.names[0]) if loaded.operation is Operation.RENAME else None


def expert_number(match: re.Match[str]) -> int | None:
    """The expert's index from a regex match of a name such as `experts.3.up_proj`. None for fused experts."""
    return int(match["expert"]) if match["expert"] else None
