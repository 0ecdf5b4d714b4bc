"""Multiplies a small lazy tensor by a number, on the host."""

from collections.abc import Sequence

import numpy as np

from lazyckpt.graph.cast import cast
from lazyckpt.graph.device import Array, Device
from lazyckpt.graph.dtypes import FLOAT32
from lazyckpt.graph.node import Need, Node, Producer
from lazyckpt.graph.regions import Region, extents
from lazyckpt.graph.stored import constant


class Scaled(Node):
    """A float tensor times a one-element tensor, in float32. A factor below `least` counts as `least`."""

    __slots__ = ("factor", "least", "source")
    host_only = True

    def __init__(self, source: Node, factor: Node, least: float = -np.inf) -> None:
        self.source = cast(source, FLOAT32, "a factor")
        self.factor = factor
        self.least = least
        self.shape = source.shape
        self.dtype = FLOAT32

    @property
    def inputs(self) -> Sequence[Producer]:
        return self.source, self.factor

    def needs(self, region: Region) -> Sequence[Need]:
        return [(self.source, region), (self.factor, ((0, 1),))]

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        values, (factor,) = arrays
        out = device.empty(extents(region), FLOAT32)
        np.multiply(values, np.float32(max(factor, self.least)), out=out)
        return out


def scaled(node: Node, factor: float) -> Node:
    """A lazy float tensor times a number. It is the same tensor if that number is one, as a float32."""
    number = np.array([factor], np.float32)
    return node if number[0] == 1 else Scaled(node, constant(number, FLOAT32))
