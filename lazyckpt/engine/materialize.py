"""Computes one node into memory.

Callers tend to go on to the node's neighbours: the other parts of a quantized weight, and the
weights that share its scale. What those need is kept, so that reading a whole checkpoint one
tensor at a time takes no more from the source than saving it.

A small node is computed as one chunk on the calling thread, since a plan and a thread would cost far more than it does.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import Context, ContextVar

import numpy as np

from lazyckpt.engine.budget import Limits
from lazyckpt.engine.cache import Result, ResultCache
from lazyckpt.engine.census import producer_of
from lazyckpt.engine.column_bands import ColumnBands
from lazyckpt.engine.compute import Computation
from lazyckpt.engine.schedule import Task
from lazyckpt.engine.work import DEFAULT_LIMITS
from lazyckpt.graph.cpu import CpuDevice
from lazyckpt.graph.device import Array, HostArray
from lazyckpt.graph.evaluate import chain, cost_of, structure
from lazyckpt.graph.node import Joint, Node, Precomputed, Producer
from lazyckpt.graph.passes import collect_into
from lazyckpt.graph.regions import Region, whole, within
from lazyckpt.graph.stored import Stored
from lazyckpt.graph.views import Reshape
from lazyckpt.hazards import Hazard, Risk, give_warnings, refuse_hazards
from lazyckpt.storage.sizes import MIB

_ONE_READ = 4 * MIB
_ONE_CHUNK = 8 * MIB
_ELEMENTS_FOR_ONE_THREAD = 1 << 21
_MOST_PLANS = 256

_statistics = ResultCache(16 * MIB)
_unread_parts = ResultCache(64 * MIB)
_plans: ContextVar[dict[Hashable, Computation] | None] = ContextVar("plans", default=None)
_bands = ColumnBands()


class _SmallReadDevice(CpuDevice):
    """A CPU device for one small chunk, which takes single columns from the band that earlier reads have left."""

    def read(self, node: Stored, region: Region) -> Array:
        columns = _bands.read(node, region)
        return super().read(node, region) if columns is None else self.contiguous(columns)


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
    stored = node.source if isinstance(node, Reshape) else node
    if isinstance(stored, Stored) and stored.nbytes <= _ONE_READ:
        return _read(stored).reshape(node.shape)

    producer, index = producer_of(node)
    if isinstance(producer, Joint):
        values, hazards = _take_part(node, producer, index or 0)
    else:
        values = np.empty(producer.shape, node.dtype.carrier)
        hazards = _run(node, Task(producer, collect_into(values)))
    if hazards:
        give_warnings(refuse_hazards(sorted(hazards), allowed), stacklevel=3)
    return values.reshape(node.shape)


def _read(stored: Stored) -> HostArray:
    region = whole(stored.shape)
    if stored.strides and (columns := _bands.read(stored, region)) is not None:
        return columns.copy()
    values = np.empty(stored.shape, stored.dtype.carrier)
    stored.read_into(region, values)
    return values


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
    producer, region = task.producer, whole(task.producer.shape)
    statistics = _cached_statistics(producer) if math.prod(producer.shape) <= _ELEMENTS_FOR_ONE_THREAD else None
    if statistics is not None and _is_one_chunk(producer):
        values = {statistic: result.arrays[0] for statistic, result in statistics.items()}
        task.findings.hazards.update(*(result.hazards for result in statistics.values()))
        # An empty context, as a new thread has, keeps out the caller's settings, such as `np.seterr`.
        Context().run(_SmallReadDevice(0).compute, producer, region, values, task.findings, task.deliver)
    else:
        # With no pass to come first, starting several threads would cost a small tensor more than it saves.
        limits = Limits() if statistics is None else Limits(threads=1)
        _planned(node, task, limits).run([task], statistics=_statistics)
    return frozenset(task.findings.hazards)


def _cached_statistics(producer: Producer) -> dict[Precomputed, Result] | None:
    """The results of all the earlier passes that a tensor needs, such as a global scale. None if one is not cached."""
    results = {}
    for link in chain(producer):
        if isinstance(link, Precomputed):
            if not (result := _statistics.get(link)):
                return None
            results[link] = result
    return results


def _is_one_chunk(producer: Producer) -> bool:
    """Whether all of a tensor can be computed at once, in little memory, with no calibration to run first."""
    if any(link.uses_torch for link in chain(producer)):  # The user's function must not see this thread's autocast.
        return False
    cost = cost_of(producer, whole(producer.shape))
    return cost.memory <= _ONE_CHUNK and all(stored.source.is_available for stored, _ in cost.reads)


def _planned(node: Node, task: Task, limits: Limits) -> Computation:
    plans = _plans.get()
    precomputed: list[Precomputed] = []
    kind = structure(task.producer, precomputed, {})
    if plans is None or precomputed:  # The structure leaves out the passes that come first.
        plans = {}
    if (plan := plans.get(kind)) is None:  # Threads share the plans, and another may clear them at any moment.
        if len(plans) >= _MOST_PLANS:
            plans.clear()
        plan = plans[kind] = Computation([node], limits, count_compiler=False, work_limits=DEFAULT_LIMITS)
    return plan
