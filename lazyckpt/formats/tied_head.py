"""Guards the dropping of a stored output head that the config ties to the embedding.

transformers keeps such a head if it differs from the embedding, and only the values can tell.
"""

from collections.abc import Sequence

import numpy as np

from lazyckpt.graph.device import Array, Device
from lazyckpt.graph.node import Node, Producer
from lazyckpt.graph.regions import Region
from lazyckpt.graph.views import Unary
from lazyckpt.hazards import Hazard, Risk
from lazyckpt.model import Dense, Weight


class _ComparedWithHead(Unary):
    """Passes the embedding through, and records a hazard wherever the output head has other values."""

    __slots__ = ("hazard", "head")
    host_only = True

    def __init__(self, embedding: Node, head: Node, hazard: Hazard) -> None:
        super().__init__(embedding)
        self.head = head
        self.hazard = hazard

    @property
    def inputs(self) -> Sequence[Producer]:
        return self.source, self.head

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        embedding, head = arrays
        device.flag(self.hazard)[0] = not np.array_equal(embedding, head)
        return embedding


def standing_for(embedding: Weight, head: Weight, engine: str, remedy: str) -> Weight:
    """Wraps the embedding so that computing it raises a hazard if the dropped tied `lm_head` differs from it."""
    if not isinstance(embedding, Dense) or head.shape != embedding.shape:
        return embedding  # One that is quantized was compared as it was encoded.
    if isinstance(head, Dense) and head.node is embedding.node:
        return embedding
    cause = (
        f"The config ties {head.name} to the embedding, but the stored one differs. transformers uses the stored one, "
        f"and {engine} would use the embedding."
    )
    remedy = f"{remedy} If the stored one is stale, leave it out with drop (--drop {head.name}).".lstrip()
    hazard = Hazard(Risk.UNTIED_HEAD, cause, remedy)
    return Dense(embedding.name, _ComparedWithHead(embedding.node, head.decode(embedding.dtype), hazard))
