"""A rough estimate of the time that a release takes, for its dry run."""

import math
from collections.abc import Iterable

from lazyckpt.engine.report import CPU_OPERATIONS_PER_CORE
from lazyckpt.model import Model, Quantized, Weight
from lazyckpt.model.weights import Capability

# The nanoseconds that one core takes for a weight, from the manual's figures of speed.
_ROUNDED, _SEARCHED, _BY_CODEBOOK = 3, 15, 60
_CODEBOOK_BITS = 3.5  # Below this, llama.cpp's mixes are mostly of the IQ types, or of Q2_K and Q3_K.


def estimated_seconds(models: Iterable[Model], operations: float, cores: int) -> float:
    """The time to encode some models' weights, and to do the `operations` of running a model."""
    nanoseconds = 0
    for model in models:
        has_search = any(step.options.get("method") == "search" for step in model.steps)
        for component in model.components.values():
            for weight in component.weights.values():
                nanoseconds += math.prod(weight.shape) * _nanoseconds(weight, has_search=has_search)
    return (nanoseconds / 1e9 + operations / CPU_OPERATIONS_PER_CORE) / cores


def _nanoseconds(weight: Weight, *, has_search: bool) -> int:
    if not isinstance(weight, Quantized):
        return _ROUNDED
    bits = 8 * sum(part.nbytes for part in weight.parts) / max(1, math.prod(weight.shape))
    if Capability.ALWAYS_SEARCHES not in weight.format.codec.capabilities:
        return _SEARCHED if has_search else _ROUNDED
    if bits >= 8:
        return _ROUNDED
    return _BY_CODEBOOK if bits < _CODEBOOK_BITS else _SEARCHED
