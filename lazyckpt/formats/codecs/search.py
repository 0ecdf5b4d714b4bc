"""The base of the encoders that search for the scales with the least importance-weighted error."""

import copy
import functools
from abc import abstractmethod
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from lazyckpt.errors import RefusedError
from lazyckpt.formats.codecs.nodes import Encoder
from lazyckpt.graph.device import Array, Device, Findings, HostArray
from lazyckpt.graph.dtypes import FLOAT32
from lazyckpt.graph.node import JointPart, Need, Node, PartSpec, Producer
from lazyckpt.graph.regions import Region, Shape, whole
from lazyckpt.graph.stored import constant
from lazyckpt.model.weights import Importance, Parts

# By twice a magnitude of E2M1.
_E2M1_CODES = np.array([0, 1, 2, 3, 4, 0, 5, 0, 6, 0, 0, 0, 7], np.uint8)


class Lattice(NamedTuple):
    """The quantization grid of a matrix: each group's scale, and the range of levels that it multiplies."""

    steps: HostArray
    """Each group's scale, as float32 of shape `[rows, groups]`."""
    lowest: HostArray
    """Each group's least level, in the same shape."""
    span: int
    """The levels are the integers up to `lowest + span`. With 0, they are the values of E2M1."""


class Search(Encoder):
    """An encoder that tries several scales for each group, and keeps those with the least weighted error."""

    __slots__ = ("importance", "nearest", "shared")

    def __init__(self, nearest: Parts, importance: Importance) -> None:
        """Sets up a scale search that replaces `nearest`, a weight's round-to-nearest codes and scales."""
        encoder = encoder_of(nearest)
        super().__init__(encoder.name, encoder.source)
        self.nearest = encoder
        self.importance = importance[0] or _all_ones(self.shape[1])
        self.shared = nearest[len(encoder.outputs) :]
        """The parts that serve a whole weight, or several, such as a global scale."""

    def all_parts(self) -> Parts:
        """The quantized weight's tensors: the searched codes and scales, then any global scale."""
        return *self.parts(), *self.shared

    def of(self, rows: Node, importance: Node) -> "Search":
        """Copies this scale search to run on other weight rows and importance, of the same width and dtype."""
        other = copy.copy(self)
        other.source = rows
        other.shape = rows.shape
        other.importance = importance
        return other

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
        return [(self.source, region), (self.importance, region[1:]), *shared]

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        device.watch(arrays[1], self._refuse_damage)
        return super().compute(region, arrays, device)

    def _refuse_damage(self, importance: HostArray, findings: Findings) -> None:
        if not 0 <= importance.min() <= importance.max() < np.inf:
            raise RefusedError(f"The calibration of {self.name} is damaged: it holds NaN, infinity or a negative.")

    @abstractmethod
    def lattice(self, parts: Sequence[HostArray]) -> Lattice:
        """Builds the quantization grid (scales and level range) from a weight's computed codes and scales."""

    def codes(self, levels: HostArray, lattice: Lattice) -> HostArray:
        """Packs each weight's chosen quantization level into the format's tensor of codes."""
        magnitudes = _E2M1_CODES[(2 * np.abs(levels)).astype(np.uint8)]
        return two_to_a_byte(magnitudes | (levels < 0).view(np.uint8) << 3)


def encoder_of(parts: Parts) -> Encoder:
    """The encoder node that produces a quantized weight's codes, which are the first of `parts`."""
    codes = parts[0]
    assert isinstance(codes, JointPart) and isinstance(codes.joint, Encoder)
    return codes.joint


@functools.lru_cache(maxsize=64)
def _all_ones(inputs: int) -> Node:
    return constant(np.ones(inputs, np.float32), FLOAT32)


def two_to_a_byte(fields: HostArray) -> HostArray:
    """Packs each pair of 4-bit fields into a byte, the first in the low bits."""
    return np.asarray(fields[:, 0::2] | fields[:, 1::2] << 4)
