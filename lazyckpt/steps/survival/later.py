"""Follows a merge's delta through a later `quantize`, `fake_quantize` or `cast`.

Such a step keeps the delta on average if the weights lay anywhere between its levels before the merge. It erases the
delta if they lay on those levels, as after `dequantize`. No header tells which, so a few weights are measured.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from lazyckpt.graph.device import Findings
from lazyckpt.graph.dtypes import KERNEL_FLOATS
from lazyckpt.graph.regions import ceil_div
from lazyckpt.graph.rounding import Updated, updated
from lazyckpt.hazards import Hazard, Risk
from lazyckpt.model import Component, Conclusion, Dense, Model, Weight
from lazyckpt.model.rescaling import Rescaling
from lazyckpt.steps.survival.nodes import ALIGNMENT, SURVIVAL, Compared, Gauge, measured
from lazyckpt.steps.survival.verdict import LEAST_SHARE, survival
from lazyckpt.storage.identity import digest_of

_SAMPLE = 8  # Weights of each component.
_STANDARD_ERRORS = 4


def follow_deltas(before: Model, after: Model) -> Model:
    """Makes a cast or quantization after a merge measure how much of the merge's change it keeps, and refuse a loss."""
    # Chains that are merged with each other share one set of findings, so the key tells them apart.
    key = f"rounding {digest_of(after.chain_facts)}"
    gauges = (Gauge(SURVIVAL, key), Gauge(ALIGNMENT, _alignment_key(key)))
    components = {}
    for folder, old in before.components.items():
        new = after.components[folder]
        if new is not old and (weights := _followed(old, new, gauges)):
            components[folder] = new.rearranged({**new.weights, **weights}.values())
    if not components:
        return after
    *earlier, step = after.steps
    conclude = partial(_conclude, step.name, step.conclude, key)
    step = replace(step, conclude=conclude, findings_keys=(*step.findings_keys, key))
    return replace(after, components={**after.components, **components}, steps=(*earlier, step))


def _alignment_key(key: str) -> str:
    return f"{key} alignment"


def _followed(old: Component, new: Component, gauges: tuple[Gauge, ...]) -> dict[str, Weight]:
    """Wraps a sample of newly cast or quantized weights, to measure how much of an earlier merge's change is left."""
    changed = {name: node for name, node in _merged_weights(old, new) if _is_rounded(new.weights.get(name), node)}
    sizes = sorted(math.prod(node.shape) for node in changed.values())
    smaller = [name for name, node in changed.items() if math.prod(node.shape) <= sizes[len(sizes) // 2]]
    sample = smaller[:: max(1, ceil_div(len(smaller), _SAMPLE))]
    weights: dict[str, Weight] = {}
    rescaling = Rescaling(old.scaling, new.scaling, old.weights)
    for name, node in changed.items():
        weight = new.weights[name]
        if rescaling.changes(name):
            node = Updated(rescaling.weight(name, node), rescaling.weight(name, node.before))
        if isinstance(weight, Dense):
            result = Compared(node.before, node, weight.node, gauges) if name in sample else weight.node
            weights[name] = Dense(name, updated(result, node.before))
        elif name in sample:
            weights[name] = measured(weight, node.before, Dense(name, node), gauges)
    return weights


def _merged_weights(old: Component, new: Component) -> Iterator[tuple[str, Updated]]:
    """Yields each weight that an earlier merge changed. For fused experts that were split since, the first expert."""
    for name, weight in old.dense.items():
        node = weight.node
        if not isinstance(node, Updated):
            continue
        if name in new.weights:
            yield name, node
            continue
        now, then = (old.expert_stack(name, stack) for stack in (node, node.before))
        if now and then:
            first = next(iter(now.matrices))
            yield first, Updated(now.matrices[first], then.matrices[first])


def _is_rounded(weight: Weight | None, node: Updated) -> bool:
    if weight is None or weight.shape != node.shape:
        return False
    return not isinstance(weight, Dense) or (weight.node is not node and weight.dtype in KERNEL_FLOATS)


def _conclude(step: str, own: Callable[[Findings], Conclusion] | None, key: str, findings: Findings) -> Conclusion:
    figures, remarks = own(findings) if own else ({}, ())
    if sampled := survival(findings, key):
        figures = {**figures, **sampled._asdict(), "is_sample": True}
    share, standard_error = _share_kept(findings, key)
    if share + _STANDARD_ERRORS * standard_error >= LEAST_SHARE:
        return figures, remarks
    cause = (
        f"{step} kept only {max(share, 0):.0%} of the delta that was merged before it, since the weights lay on its "
        "levels already, and the delta is smaller than a step between them."
    )
    remedy = "Leave that step out, choose a finer type, or merge into weights that were never rounded to this one."
    return figures, (*remarks, Hazard(Risk.LOST_DELTA, cause, remedy))


def _share_kept(findings: Findings, key: str) -> tuple[float, float]:
    """The share of a merge's weight change that survived later quantizing, and that estimate's standard error.

    Only the change orthogonal to the weights counts, since clipping shrinks any weights a little along themselves.
    """
    delta, kept, _ = findings.sums.get(key, (0.0, 0.0, 0.0))
    weight, along_delta, along_error, spread = findings.sums.get(_alignment_key(key), (0.0, 0.0, 0.0, 0.0))
    slope = along_delta / weight if weight else 0.0
    across = delta - slope * along_delta
    if not across > delta / 100:
        return 1.0, 0.0
    return 1 + (kept - delta - slope * along_error) / across, math.sqrt(spread) / across
