"""The base of the encoders that search for the scales with the least importance-weighted error."""

import functools
from collections.abc import Hashable, Sequence

import numpy as np

from lazyckpt.errors import RefusedError
from lazyckpt.formats.codecs.nodes import Encoder
from lazyckpt.graph.device import Array, Device, Findings, HostArray
from lazyckpt.graph.dtypes import FLOAT32
from lazyckpt.graph.node import JointPart, Need, Node, PartSpec, Producer
from lazyckpt.graph.regions import Region, Shape, whole
from lazyckpt.graph.stored import constant
from lazyckpt.model.weights import Importance, Parts


class Search(Encoder):
    """An encoder that tries several scales for each group, and keeps those with the least weighted error."""

    __slots__ = ("importance", "nearest", "shared")

    def __init__(self, nearest: Parts, importance: Importance) -> None:
        """Sets up a scale search that replaces `nearest`, a weight's round-to-nearest codes and scales."""
        encoder = _encoder_of(nearest)
        super().__init__(encoder.name, encoder.source)
        self.nearest = encoder
        self.importance = importance[0] or all_ones(self.shape[-1])
        """One number for each column, or a row of them for each matrix of a stack."""
        self.shared = nearest[len(encoder.outputs) :]
        """The parts that serve a whole weight, or several, such as a global scale."""

    def all_parts(self) -> Parts:
        """The quantized weight's tensors: the searched codes and scales, then any global scale."""
        return *self.parts(), *self.shared

    @property
    def inputs(self) -> Sequence[Producer]:
        return self.source, self.importance, *self.shared

    @property
    def grain(self) -> Shape:
        return self.nearest.grain

    @property
    def variant(self) -> Hashable:
        return self.nearest.variant

    @property
    def outputs(self) -> Sequence[PartSpec]:
        return self.nearest.outputs

    def needs(self, region: Region) -> Sequence[Need]:
        shared = [(part, whole(part.shape)) for part in self.shared]
        own = region[: len(self.importance.shape) - 1] + region[-1:]
        return [(self.source, region), (self.importance, own), *shared]

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        device.watch(arrays[1], self._refuse_damage)
        return super().compute(region, arrays, device)

    def _refuse_damage(self, importance: HostArray, findings: Findings) -> None:
        if not 0 <= importance.min() <= importance.max() < np.inf:
            raise RefusedError(f"The calibration of {self.name} is damaged: it holds NaN, infinity or a negative.")


def _encoder_of(parts: Parts) -> Encoder:
    """The encoder node that produces a quantized weight's codes, which are the first of `parts`."""
    codes = parts[0]
    assert isinstance(codes, JointPart) and isinstance(codes.joint, Encoder)
    return codes.joint


@functools.lru_cache(maxsize=64)
def all_ones(inputs: int) -> Node:
    """The importance that weighs all of a matrix's inputs alike."""
    return constant(np.ones(inputs, np.float32), FLOAT32)
