"""Which of a job's chains go to a GPU."""

import math
from dataclasses import dataclass

from lazyckpt.engine.census import ProducerCensus
from lazyckpt.graph.evaluate import chain
from lazyckpt.graph.node import Producer
from lazyckpt_kernels.gpu import TWINS

# The seconds that one core takes for a weight, by the family of kernels. An imatrix may double that of the K types.
_PLAIN_SECONDS = 1e-9
_SECONDS = {"search": 3e-9, "ggml_k": 8e-9}
# Neither of these was measured, so both are on the high side. With them, a plain conversion never repays a GPU.
_GPU_SECONDS = 1e-9  # For a weight, from file to file.
_START_SECONDS = 30  # For torch, a context, and Triton's compiler.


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


def _core_seconds(producer: Producer) -> float:
    families = (name.partition(".")[0] for link in chain(producer) for name in link.kernels)
    return max(_SECONDS.get(family, _PLAIN_SECONDS) for family in families)


@dataclass(frozen=True)
class Workload:
    """How much of a job a GPU could compute, and what keeps the rest on the CPU."""

    elements: int
    """How many elements a GPU would compute."""
    core_seconds: float
    """About how long one core would take for those."""
    obstacles: list[str]
    """The kernels and steps that keep other chains on the CPU."""

    @classmethod
    def of(cls, census: ProducerCensus) -> "Workload":
        suitable = [kind for kind in census.kinds if suits_gpu(kind.example)]
        sizes = [(kind.count * math.prod(kind.example.shape), kind.example) for kind in suitable]
        seconds = sum(size * _core_seconds(example) for size, example in sizes)
        obstacles = {name for example in census.examples for name in _obstacles(example)}
        return cls(sum(size for size, _ in sizes), seconds, sorted(obstacles))

    def repays_a_gpu(self, cores: int) -> bool:
        """Whether starting a GPU and computing there is sure to take less time than so many cores would."""
        return _START_SECONDS + self.elements * _GPU_SECONDS < self.core_seconds / cores
