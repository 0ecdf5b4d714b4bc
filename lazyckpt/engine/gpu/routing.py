"""Which of a job's chains go to a GPU."""

import math
from dataclasses import dataclass

from lazyckpt.engine.census import ProducerCensus
from lazyckpt.graph.evaluate import chain
from lazyckpt.graph.node import Producer
from lazyckpt_kernels.gpu import TWINS

# How many times as long as a plain conversion a core takes for a weight, by the family of kernels.
_COSTS = {"search": 4}


def _obstacles(producer: Producer) -> set[str]:
    """Names the kernels and operations in a tensor's computation that have no GPU implementation."""
    obstacles: set[str] = set()
    for link in chain(producer):
        obstacles.update(name for name in link.kernels if name not in TWINS)
        if link.host_only:
            obstacles.add("map" if link.uses_torch else "a rare cast or layout")
    return obstacles


def suits_gpu(producer: Producer) -> bool:
    """Whether a tensor's computation should run on a GPU: it has kernels, and all have GPU versions."""
    return any(link.kernels for link in chain(producer)) and not _obstacles(producer)


def _cost(producer: Producer) -> int:
    families = (name.partition(".")[0] for link in chain(producer) for name in link.kernels)
    return max(_COSTS.get(family, 1) for family in families)


@dataclass(frozen=True)
class Workload:
    """How much of a job a GPU could compute, and what keeps the rest on the CPU."""

    elements: int
    """How many elements a GPU would compute, each weighted by its cost."""
    obstacles: list[str]
    """The kernels and steps that keep other chains on the CPU."""

    @classmethod
    def of(cls, census: ProducerCensus) -> "Workload":
        suitable = [kind for kind in census.kinds if suits_gpu(kind.example)]
        elements = sum(kind.count * math.prod(kind.example.shape) * _cost(kind.example) for kind in suitable)
        obstacles = {name for example in census.examples for name in _obstacles(example)}
        return cls(elements, sorted(obstacles))
