"""Which of a job's chains go to a GPU."""

import math
from dataclasses import dataclass

from lazyckpt.engine.chunking import Survey
from lazyckpt.graph.evaluate import chain
from lazyckpt.graph.node import Producer
from lazyckpt_kernels.gpu import TWINS


def _obstacles(producer: Producer) -> set[str]:
    links = list(chain(producer))
    found = {name for link in links for name in link.kernels if name not in TWINS}
    return found | {"map" if link.uses_torch else "a rare cast or layout" for link in links if link.host_only}


def suits_gpu(producer: Producer) -> bool:
    """A chain that only moves bytes gains nothing from the trip."""
    return any(link.kernels for link in chain(producer)) and not _obstacles(producer)


@dataclass(frozen=True)
class Workload:
    elements: int
    """How many a GPU would compute."""
    obstacles: list[str]
    """What keeps other chains on the CPU."""

    @classmethod
    def of(cls, survey: Survey) -> "Workload":
        kinds = survey.kinds.items()
        elements = sum(survey.counts[kind] * math.prod(item.shape) for kind, item in kinds if suits_gpu(item))
        return cls(elements, sorted({name for _, item in kinds for name in _obstacles(item)}))
