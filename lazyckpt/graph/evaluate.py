"""Pulls one region through a chain of producers, or works out what doing so would cost."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from lazyckpt.graph.device import Array, Device
from lazyckpt.graph.node import Node, Producer, Statistic
from lazyckpt.graph.regions import Region, volume, widen, within
from lazyckpt.graph.stored import Stored

_ALIGNMENT_SLACK = 512  # Covers a node's flags, and the padding of its arrays.


def evaluate(producer: Producer, region: Region, device: Device, seen: dict[Any, Array] | None = None) -> Array:
    """Any region of a node; for a joint, a region aligned to its grain."""
    seen = {} if seen is None else seen
    aligned = widen(region, producer.grain, producer.shape)
    key = (id(producer), aligned)
    if key not in seen:
        arrays = [evaluate(node, needed, device, seen) for node, needed in producer.needs(aligned)]
        seen[key] = producer.compute(aligned, arrays, device)
    return seen[key] if aligned == region else device.contiguous(seen[key][within(region, aligned)])


@dataclass
class Cost:
    memory: int = 0
    """Bytes held while the region is computed, all reads included."""
    reads: list[tuple[Stored, Region]] = field(default_factory=list)
    """What `evaluate` will pass to `Device.read`, in order."""


def cost_of(producer: Producer, region: Region) -> Cost:
    cost = Cost()
    _add_cost(producer, region, cost, set())
    return cost


def _add_cost(producer: Producer, region: Region, cost: Cost, seen: set[Any]) -> None:
    aligned = widen(region, producer.grain, producer.shape)
    if aligned != region and isinstance(producer, Node):
        cost.memory += volume(region) * producer.dtype.itemsize
    if (id(producer), aligned) in seen:
        return
    seen.add((id(producer), aligned))
    for node, needed in producer.needs(aligned):
        _add_cost(node, needed, cost, seen)
    cost.memory += producer.scratch(aligned) + _ALIGNMENT_SLACK
    if isinstance(producer, Stored):
        cost.reads.append((producer, aligned))


def structure(producer: Producer, known: dict[int, tuple[Any, ...]] | None = None) -> tuple[Any, ...]:
    """Equal for producers that cost the same, as the layers of a model do."""
    known = {} if known is None else known
    if (kind := known.get(id(producer))) is None:
        inputs = () if isinstance(producer, Statistic) else tuple([structure(node, known) for node in producer.inputs])
        dtype = producer.dtype if isinstance(producer, Node) else None
        kind = known[id(producer)] = type(producer), producer.shape, dtype, producer.grain, producer.variant, inputs
    return kind


def chain(producer: Producer) -> Iterator[Producer]:
    """Each producer that takes part in computing a chunk. Statistics are included, but not their inputs."""
    pending, seen = [producer], {id(producer)}
    while pending:
        current = pending.pop()
        yield current
        if not isinstance(current, Statistic):
            for node in current.inputs:
                if id(node) not in seen:
                    seen.add(id(node))
                    pending.append(node)
