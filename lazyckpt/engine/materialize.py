"""Computes one node into memory.

Callers tend to go on to the node's neighbours: the other parts of a quantized weight, and the
weights that share its scale. What those need is kept, so that reading a whole checkpoint one
tensor at a time takes no more from the source than saving it.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from lazyckpt.engine.budget import Limits
from lazyckpt.engine.cache import Result, ResultCache
from lazyckpt.engine.census import producer_of
from lazyckpt.engine.compute import Computation
from lazyckpt.engine.schedule import Task
from lazyckpt.engine.work import DEFAULT_LIMITS
from lazyckpt.graph.device import HostArray
from lazyckpt.graph.evaluate import chain, structure
from lazyckpt.graph.node import Joint, Node, Precomputed
from lazyckpt.graph.passes import collect_into
from lazyckpt.graph.regions import Region, whole, within
from lazyckpt.graph.stored import Stored
from lazyckpt.hazards import Hazard, Risk, give_warnings, refuse_hazards
from lazyckpt.storage.sizes import MIB

_ONE_READ = 4 * MIB
_ELEMENTS_FOR_ONE_THREAD = 1 << 21
_MOST_PLANS = 256

_statistics = ResultCache(16 * MIB)
_unread_parts = ResultCache(64 * MIB)
_plans: ContextVar[dict[Hashable, Computation] | None] = ContextVar("plans", default=None)


@contextmanager
def reusing_plans() -> Iterator[None]:
    """Within the block, tensors of one structure share a plan, which costs more to make than a matrix to decode."""
    earlier = _plans.set({})
    try:
        yield
    finally:
        _plans.reset(earlier)


def materialize(node: Node, allowed: frozenset[Risk] = frozenset()) -> HostArray:
    """Computes a lazy tensor into a new NumPy array (raw bits for types that NumPy lacks). Refuses hazards."""
    if not node.nbytes:
        return np.empty(node.shape, node.dtype.carrier)
    if isinstance(node, Stored) and node.nbytes <= _ONE_READ:
        values = np.empty(node.shape, node.dtype.carrier)
        node.read_into(whole(node.shape), values)
        return values

    producer, index = producer_of(node)
    if isinstance(producer, Joint):
        values, hazards = _take_part(node, producer, index or 0)
    else:
        values = np.empty(producer.shape, node.dtype.carrier)
        hazards = _run(node, Task(producer, collect_into(values)))
    give_warnings(refuse_hazards(sorted(hazards), allowed), stacklevel=3)
    return values.reshape(node.shape)


def _take_part(node: Node, joint: Joint, index: int) -> tuple[HostArray, frozenset[Hazard]]:
    """Returns one output of a multi-output operation, such as an encoder's scales, and caches the others."""
    result = _unread_parts.pop(joint)
    if result is None or index not in result.arrays:
        result = _compute_parts(node, joint, index)
    others = dict(result.arrays)
    values = others.pop(index)
    _unread_parts.put(joint, Result(others, result.hazards))
    return values, result.hazards


def _compute_parts(node: Node, joint: Joint, index: int) -> Result:
    """Computes output `index` of a multi-output operation, and as many other outputs as fit in the cache."""
    arrays = {}
    room = _unread_parts.capacity
    for part in joint.parts():
        if part.index != index:
            if part.nbytes >= room:
                continue
            room -= part.nbytes
        arrays[part.index] = np.empty(part.shape, part.dtype.carrier)

    def deliver(region: Region, results: Sequence[HostArray]) -> None:
        for position, array in arrays.items():
            own_region = joint.outputs[position].region(region)
            array[within(own_region, whole(array.shape))] = results[position]

    return Result(arrays, _run(node, Task(joint, deliver)))


def _run(node: Node, task: Task) -> frozenset[Hazard]:
    """Computes one lazy tensor on the CPU, and returns the hazards (signs of a wrong model) found in its values."""
    _planned(node, task).run([task], statistics=_statistics)
    return frozenset(task.findings.hazards)


def _planned(node: Node, task: Task) -> Computation:
    plans = _plans.get()
    precomputed: list[Precomputed] = []
    kind = structure(task.producer, precomputed, {})
    if plans is None or precomputed:  # The structure leaves out the passes that come first.
        plans = {}
    if kind not in plans:
        if len(plans) == _MOST_PLANS:
            plans.clear()
        limits = Limits(threads=1) if _is_quick(task) else Limits()
        plans[kind] = Computation([node], limits, count_compiler=False, work_limits=DEFAULT_LIMITS)
    return plans[kind]


def _is_quick(task: Task) -> bool:
    """Whether a tensor is so cheap to compute that starting several threads would cost more than it saves."""
    if math.prod(task.producer.shape) > _ELEMENTS_FOR_ONE_THREAD:
        return False
    precomputed = [link for link in chain(task.producer) if isinstance(link, Precomputed)]
    return all(_statistics.get(node) for node in precomputed)
