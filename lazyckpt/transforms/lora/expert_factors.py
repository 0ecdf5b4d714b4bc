"""Cuts an adapter's factors into one update for each expert."""

from collections.abc import Sequence

from lazyckpt.architectures.experts import DOWN, GATE, GATE_UP, UP
from lazyckpt.errors import RefusedError, some
from lazyckpt.graph.node import Node
from lazyckpt.graph.views import permute, reshape
from lazyckpt.transforms.lora.adapter import Factors
from lazyckpt.transforms.lora.experts import Experts
from lazyckpt.transforms.lora.linear import cut
from lazyckpt.transforms.lora.nodes import Delta, held
from lazyckpt.transforms.lora.peft_config import PeftConfig
from lazyckpt.transforms.lora.settings import Settings


def add_projection(experts: Experts, factors: Factors, projection: str, expert: int | None, settings: Settings) -> None:
    """Factors that name their projection: one expert's matrices, or stacks, of which one may serve all experts."""
    _refuse_extras(factors)
    shape, (down, up) = experts.shape(projection, expert or 0), (factors.down.node, factors.up.node)
    if shape is None:
        raise RefusedError(f"{factors.down.key}: {experts.layer} has no such expert or projection.")
    rank = down.shape[-2]
    stacks = [()] if expert is not None else [(1,), (experts.count,)]
    if any(node.shape[:-2] not in stacks for node in (down, up)) or (*up.shape[-2:], down.shape[-1]) != (
        shape[0],
        rank,
        shape[1],
    ):
        raise factors.misfit(f"{projection} in {experts.layer}", (*stacks[-1], *shape))
    scale = settings.scale(factors, rank)
    if expert is None:
        _add_stacks(experts, factors, projection, (up, down), scale, swapped=False)
    else:
        experts.add(projection, expert, Delta(up, down, scale))


def add_parameters(experts: Experts, wrappers: Sequence[Factors], settings: Settings) -> None:
    """PEFT's `target_parameters`: A is `[experts * rank, inputs]`, and B `[outputs, rank * experts]`."""
    wrappers = sorted(wrappers, key=lambda factors: -factors.depth)
    config, count = settings.config(wrappers[0].module.scope), experts.count
    pairs = list(zip(wrappers, _targeted(experts, wrappers, config), strict=True))
    orders = [_possible_orders(experts, factors, projection) for factors, projection in pairs]
    # One module's wrappers all take its axes in one order, so a square projection follows its sibling.
    agreed = {False, True}.intersection(*orders)
    if not agreed:
        raise RefusedError(f"The factors for {experts.layer} disagree on which axis holds the inputs.")
    swapped = agreed.pop() if len(agreed) == 1 else _swapped_by_peft(experts, wrappers[0], config)
    for factors, projection in pairs:
        down, up = factors.down.node, factors.up.node
        rank = down.shape[0] // count
        lefts = permute(reshape(up, (up.shape[0], rank, count)), (2, 0, 1))
        rights = reshape(down, (count, rank, down.shape[1]))
        _add_stacks(experts, factors, projection, (lefts, rights), settings.scale(factors, rank, projection), swapped)


def _add_stacks(
    experts: Experts, factors: Factors, projection: str, stacks: tuple[Node, Node], scale: float, swapped: bool
) -> None:
    lefts, rights = map(held, stacks)
    for expert in range(experts.count):
        delta = Delta(_one(lefts, expert), _one(rights, expert), scale)
        delta = delta.transposed() if swapped else delta
        if delta.shape != (shape := experts.shape(projection, expert)):
            raise factors.misfit(f"{projection} of expert {expert} in {experts.layer}", shape or ())
        experts.add(projection, expert, delta)


def _one(stack: Node, expert: int) -> Node:
    index = expert if stack.shape[0] > 1 else 0
    return reshape(cut(stack, 0, range(index, index + 1)), stack.shape[1:])


def _targeted(experts: Experts, wrappers: Sequence[Factors], config: PeftConfig | None) -> list[str]:
    """The keys do not name the parameters. PEFT wraps them in the model's order, the first innermost."""
    present = [name for name in (GATE_UP, GATE, UP, DOWN) if experts.shape(name)]
    if config and config.target_parameters:
        module = wrappers[0].module.path
        # The adapter's model may have fused what the base keeps apart, and then knew nothing of the halves.
        chosen = [name for name in present if config.targets_parameter(f"{module}.{name}")]
        chosen = [name for name in chosen if GATE_UP not in chosen or name not in (GATE, UP)]
    else:
        chosen = [name for name in present if GATE_UP not in present or name not in (GATE, UP)]
        if len(wrappers) == 1:
            chosen = [name for name in chosen if _fitting_orders(experts, wrappers[0], name)]
    if len(chosen) != len(wrappers):
        raise RefusedError(
            f"{some(factors.down.key for factors in wrappers)}: expected target_parameters in the adapter's config "
            f"to name {len(wrappers)} of the projections of {experts.layer}, found {some(chosen) or 'none'}."
        )
    return chosen


def _fitting_orders(experts: Experts, factors: Factors, projection: str) -> set[bool]:
    """Whether the product is the projection's transpose: one answer, both for a square, or none."""
    shape, down, up = experts.shape(projection), factors.down.node.shape, factors.up.node.shape
    if len(down) != 2 or up[1:] != down[:1] or down[0] % experts.count:
        return set()
    return {swapped for swapped, product in enumerate([(up[0], down[1]), (down[1], up[0])]) if product == shape}  # type: ignore[misc]


def _possible_orders(experts: Experts, factors: Factors, projection: str) -> set[bool]:
    _refuse_extras(factors)
    if orders := _fitting_orders(experts, factors, projection):
        return orders
    raise factors.misfit(f"{projection} in {experts.layer}", (experts.count, *(experts.shape(projection) or ())))


def _swapped_by_peft(experts: Experts, factors: Factors, config: PeftConfig | None) -> bool:
    """Whether PEFT took the outputs for the inputs, which has changed from release to release."""
    if config is None:
        raise RefusedError(
            f"{factors.down.key}: the experts are square, so their axes cannot be told apart without the "
            "adapter's config. Put adapter_config.json beside the adapter."
        )
    declared = experts.architecture.tells_peft_inputs_first
    assumed_inputs_first = config.version < (0, 19, 0) or declared != (config.version == (0, 19, 0))
    return assumed_inputs_first != experts.architecture.stacks_inputs_first


def _refuse_extras(factors: Factors) -> None:
    if extra := factors.magnitudes or factors.bias:
        raise RefusedError(f"{extra.key}: DoRA and lora_bias need a base that stores each expert under that same name.")
