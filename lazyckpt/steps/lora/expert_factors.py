"""Cuts an adapter's factors into one update for each expert.

Factors for fused experts are laid out by PEFT's `ParamWrapper.get_delta_weight`:
https://github.com/huggingface/peft/blob/main/src/peft/tuners/lora/layer.py
"""

from collections.abc import Sequence

from lazyckpt.architectures.experts import DOWN, GATE, GATE_UP, UP
from lazyckpt.errors import RefusedError, some
from lazyckpt.graph.node import Node
from lazyckpt.graph.views import member, permute, reshape
from lazyckpt.steps.lora.adapter import Factors
from lazyckpt.steps.lora.experts import Experts
from lazyckpt.steps.lora.nodes import Delta, cached_if_remote
from lazyckpt.steps.lora.peft_config import GROUPED_BY_EXPERT, PeftConfig
from lazyckpt.steps.lora.settings import AdapterSettings


def add_projection(
    experts: Experts, factors: Factors, projection: str, expert: int | None, settings: AdapterSettings
) -> None:
    """Adds a LoRA update to the gate, up or down projection of one MoE `expert`, or of all if that is None.

    For all experts the factors are 3-D, with a matrix for each expert or one matrix that they share.
    """
    _refuse_extras(factors)
    shape = experts.shape(projection, expert or 0)
    if shape is None:
        raise RefusedError(f"{factors.down.key}: {experts.layer} has no such expert or projection.")
    down = factors.down.node
    up = factors.up.node
    outputs, inputs = shape
    rank = down.shape[-2]
    leading_axes = [()] if expert is not None else [(1,), (experts.count,)]
    stacks_fit = down.shape[:-2] in leading_axes and up.shape[:-2] in leading_axes
    matrices_fit = up.shape[-2:] == (outputs, rank) and down.shape[-1] == inputs
    if not (stacks_fit and matrices_fit):
        raise factors.misfit(f"{projection} in {experts.layer}", (*leading_axes[-1], *shape))
    scale = settings.scale(factors, rank)
    if expert is None:
        _add_stacks(experts, factors, projection, (up, down), scale, swapped=False)
    else:
        experts.add(projection, expert, Delta(up, down, scale))


def add_parameters(experts: Experts, wrappers: Sequence[Factors], settings: AdapterSettings) -> None:
    """Adds LoRA updates to a layer's fused MoE experts, from an adapter that used PEFT's `target_parameters`.

    There A has shape `[experts * rank, inputs]`, and B `[outputs, rank * experts]`, or in the other order
    `[outputs, experts * rank]`.
    """
    wrappers = sorted(wrappers, key=lambda factors: -factors.depth)
    config = settings.config(wrappers[0].module.scope)
    count = experts.count
    pairs = list(zip(wrappers, _targeted_projections(experts, wrappers, config), strict=True))
    orders = [_possible_orders(experts, factors, projection) for factors, projection in pairs]
    # One module's wrappers all take its axes in one order, so a square projection follows its sibling.
    agreed = {False, True}.intersection(*orders)
    if not agreed:
        raise RefusedError(f"The factors for {experts.layer} disagree on which axis holds the inputs.")
    swapped = agreed.pop() if len(agreed) == 1 else _swapped_by_peft(experts, wrappers[0], config)
    for factors, projection in pairs:
        down = factors.down.node
        up = factors.up.node
        rank = down.shape[0] // count
        if settings.expert_order(factors, projection, count) == GROUPED_BY_EXPERT:
            lefts = permute(reshape(up, (up.shape[0], count, rank)), (1, 0, 2))
        else:
            lefts = permute(reshape(up, (up.shape[0], rank, count)), (2, 0, 1))
        rights = reshape(down, (count, rank, down.shape[1]))
        scale = settings.scale(factors, rank, projection)
        _add_stacks(experts, factors, projection, (lefts, rights), scale, swapped=swapped)


def _add_stacks(
    experts: Experts, factors: Factors, projection: str, stacks: tuple[Node, Node], scale: float, *, swapped: bool
) -> None:
    """Slices 3-D LoRA factors A and B into an update for each MoE expert. `swapped` transposes each update."""
    lefts, rights = map(cached_if_remote, stacks)
    for expert in range(experts.count):
        delta = Delta(_matrix_of(lefts, expert), _matrix_of(rights, expert), scale)
        if swapped:
            delta = delta.transposed()
        shape = experts.shape(projection, expert)
        if delta.shape != shape:
            raise factors.misfit(f"{projection} of expert {expert} in {experts.layer}", shape or ())
        experts.add(projection, expert, delta)


def _matrix_of(stack: Node, expert: int) -> Node:
    return member(stack, expert if stack.shape[0] > 1 else 0)


def _preferring_fused(projections: list[str]) -> list[str]:
    """Drops `gate_proj` and `up_proj` from a list of expert projections that also has the fused `gate_up_proj`."""
    if GATE_UP in projections:
        return [name for name in projections if name not in (GATE, UP)]
    return projections


def _targeted_projections(experts: Experts, wrappers: Sequence[Factors], config: PeftConfig | None) -> list[str]:
    """Infers which fused expert tensor, such as `gate_up_proj`, each pair of LoRA factors in a module adapts.

    PEFT's keys only show how deeply its wrappers nest. It wraps parameters in the model's order, the first innermost.
    """
    present = [name for name in (GATE_UP, GATE, UP, DOWN) if experts.shape(name)]
    if config and config.target_parameters:
        module = wrappers[0].module.path
        named = [name for name in present if config.targets_parameter(f"{module}.{name}")]
        chosen = _preferring_fused(named)
    else:
        chosen = _preferring_fused(present)
        if len(wrappers) == 1:
            chosen = [name for name in chosen if _fitting_orders(experts, wrappers[0], name)]
    if len(chosen) != len(wrappers):
        raise RefusedError(
            f"{some(factors.down.key for factors in wrappers)}: expected target_parameters in the adapter's config "
            f"to name {len(wrappers)} of the projections of {experts.layer}, found {some(chosen) or 'none'}."
        )
    return chosen


def _fitting_orders(experts: Experts, factors: Factors, projection: str) -> set[bool]:
    """The orientations in which the product of LoRA's factors fits a projection: False as it is, True transposed."""
    shape = experts.shape(projection)
    down = factors.down.node.shape
    up = factors.up.node.shape
    if len(down) != 2 or up[1:] != down[:1] or down[0] % experts.count:
        return set()
    products = {False: (up[0], down[1]), True: (down[1], up[0])}
    return {is_transposed for is_transposed, product in products.items() if product == shape}


def _possible_orders(experts: Experts, factors: Factors, projection: str) -> set[bool]:
    """The orientations in which LoRA's factors fit a projection. Refuses factors that fit in neither."""
    _refuse_extras(factors)
    if orders := _fitting_orders(experts, factors, projection):
        return orders
    shape = experts.shape(projection) or ()
    raise factors.misfit(f"{projection} in {experts.layer}", (experts.count, *shape))


def _swapped_by_peft(experts: Experts, factors: Factors, config: PeftConfig | None) -> bool:
    """Whether the release of PEFT that saved the adapter transposed the factors of fused experts."""
    if config is None:
        raise RefusedError(
            f"{factors.down.key}: the experts are square, so their axes cannot be told apart without the "
            "adapter's config. Put adapter_config.json beside the adapter."
        )
    declared = experts.architecture.tells_peft_inputs_first
    if config.version < (0, 19, 0):
        assumed_inputs_first = True
    elif config.version == (0, 19, 0):
        assumed_inputs_first = not declared
    else:
        assumed_inputs_first = declared
    return assumed_inputs_first != experts.architecture.stacks_inputs_first


def _refuse_extras(factors: Factors) -> None:
    if extra := factors.magnitudes or factors.bias:
        raise RefusedError(f"{extra.key}: DoRA and lora_bias need a base that stores each expert under that same name.")
