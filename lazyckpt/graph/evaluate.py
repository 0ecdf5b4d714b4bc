"""Walks a chain of producers: to compute a region, to work out its cost, or to describe it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from lazyckpt.graph.device import Array, Device
from lazyckpt.graph.node import Joint, Node, Precomputed, Producer
from lazyckpt.graph.regions import Region, extents, volume, widen, within
from lazyckpt.graph.stages import Stage
from lazyckpt.graph.stored import Stored

_ALIGNMENT_SLACK = 512  # Covers a node's flags, and the padding of its arrays.

Computed: TypeAlias = dict[tuple[Producer, Region], Array]
"""The results within one chunk, so that a producer with several readers is computed once."""


Structure: TypeAlias = tuple[Any, ...]


def evaluate(producer: Producer, region: Region, device: Device, computed: Computed | None = None) -> Array:
    """Computes one region of a lazy tensor on a device, after recursively computing the inputs that it needs."""
    if computed is None:
        computed = {}
    aligned = widen(region, producer.grain, producer.shape)
    key = (producer, aligned)
    if isinstance(producer, Node) and producer.is_zero(aligned, device):
        return device.zeros(extents(region), producer.dtype)
    if key not in computed and device.lender and (lent := device.lender(producer, aligned, device)) is not None:
        computed[key] = lent
    if key not in computed:
        arrays = [evaluate(node, needed, device, computed) for node, needed in producer.needs(aligned)]
        computed[key] = producer.compute(aligned, arrays, device)
    if aligned == region:
        return computed[key]
    return device.contiguous(computed[key][within(region, aligned)])


def as_arrays(producer: Producer, result: Any) -> Sequence[Array]:
    """Wraps the result of `evaluate` as a tuple of arrays, whether the operation has one output or several."""
    if isinstance(producer, Joint):
        return tuple(result)
    return (result,)


@dataclass
class Cost:
    """The memory and the reads that computing one region takes."""

    memory: int = 0
    """Bytes held while the region is computed, all reads included."""
    reads: list[tuple[Stored, Region]] = field(default_factory=list)
    """The stored regions that `evaluate` will read, in order."""


def cost_of(producer: Producer, region: Region) -> Cost:
    """Estimates the memory needed to compute one region of a lazy tensor, and lists the file reads that it takes."""
    cost = Cost()
    _add_cost(producer, region, cost, set())
    return cost


def _add_cost(producer: Producer, region: Region, cost: Cost, seen: set[tuple[Producer, Region]]) -> None:
    aligned = widen(region, producer.grain, producer.shape)
    if aligned != region and isinstance(producer, Node):
        cost.memory += volume(region) * producer.dtype.itemsize
    if (producer, aligned) in seen:
        return
    seen.add((producer, aligned))
    for node, needed in producer.needs(aligned):
        _add_cost(node, needed, cost, seen)
    cost.memory += producer.scratch(aligned) + _ALIGNMENT_SLACK
    if isinstance(producer, Stored):
        cost.reads.append((producer, aligned))
    elif isinstance(producer, Stage):
        cost.reads.append((producer.stand_in, aligned))


def structure(producer: Producer, precomputed: list[Precomputed], known: dict[Producer, Structure]) -> Structure:
    """A cache key that is equal for lazy tensors with the same shapes and operations, as a model's layers have.

    Inputs that need an earlier pass, such as a global scale, are appended to `precomputed`. `known` memoizes the keys
    of shared inputs: pass an empty dict.
    """
    if type(producer) is Stored:  # Half of all producers, so they get the shortest way.
        source = producer.source  # One that is yet to be computed makes its own kind, so that planning finds it.
        return producer.shape, producer.dtype, producer.strides, source.remote, source.is_available or source
    if isinstance(producer, Precomputed):
        precomputed.append(producer)
        return type(producer), producer.shape, producer.dtype
    if producer in known:
        return known[producer]
    key = [type(producer), producer.shape, getattr(producer, "dtype", None), producer.grain, producer.variant]
    for node in producer.inputs:
        key.append(structure(node, precomputed, known))
    described = tuple(key)
    known[producer] = described
    return described


def chain(producer: Producer) -> Iterator[Producer]:
    """Yields `producer` and the operations that feed it, stopping at values that an earlier pass computes."""
    pending = [producer]
    seen = {producer}
    while pending:
        current = pending.pop()
        yield current
        if isinstance(current, Precomputed):
            continue
        for node in current.inputs:
            if node not in seen:
                seen.add(node)
                pending.append(node)


def upstream(producers: Iterable[Producer]) -> set[Producer]:
    """The given graph operations and all that they depend on, including the inputs of earlier passes."""
    pending = list(producers)
    seen = set(pending)
    while pending:
        unseen = set(pending.pop().inputs) - seen
        seen |= unseen
        pending.extend(unseen)
    return seen


def stages_behind(producer: Producer) -> set[Stage]:
    return {node for node in upstream([producer]) if isinstance(node, Stage)}
