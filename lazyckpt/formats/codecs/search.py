"""Encoding with scales that are searched for, by the error that they leave in the inputs that matter."""

import copy
from abc import abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lazyckpt.errors import RefusedError
from lazyckpt.formats.codecs import mxfp4, nvfp4
from lazyckpt.formats.codecs.integer import Integers
from lazyckpt.formats.codecs.nodes import EPSILON, Encoder
from lazyckpt.formats.codecs.transposed import Transposed
from lazyckpt.graph.device import Array, Device, Findings, HostArray
from lazyckpt.graph.dtypes import E4M3, UINT8
from lazyckpt.graph.node import JointPart, Need, Node, PartSpec, Producer
from lazyckpt.graph.regions import Region, Shape, volume, whole
from lazyckpt.model.weights import Codec, Dense, Parts

# By twice a magnitude of E2M1.
_E2M1_CODES = np.array([0, 1, 2, 3, 4, 0, 5, 0, 6, 0, 0, 0, 7], np.uint8)


class Lattice(NamedTuple):
    """The values that each group of a matrix can hold: its step times a level."""

    steps: HostArray
    """float32, `[rows, groups]`."""
    lowest: HostArray
    """Likewise, each group's least level."""
    span: int
    """The levels are the integers up to `lowest + span`. With 0, they are the values of E2M1."""


class Search(Encoder):
    """Gives the outputs of the codec's own encoder, `nearest`, with other values."""

    __slots__ = ("importance", "nearest", "shared")

    def __init__(self, nearest: Encoder, importance: Node, shared: Parts) -> None:
        super().__init__(nearest.name, nearest.source)
        self.nearest = nearest
        self.importance = importance
        self.shared = shared
        """The parts that serve a whole weight, or several."""

    def of(self, rows: Node, importance: Node) -> "Search":
        """The same search on other values, of the same width and dtype."""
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
        """From the values of its outputs, and then of the shared parts."""

    def codes(self, levels: HostArray, lattice: Lattice) -> HostArray:
        """Its first output, for a level of the lattice for each weight."""
        magnitudes = _E2M1_CODES[(2 * np.abs(levels)).astype(np.uint8)]
        return _two_to_a_byte(magnitudes | (levels < 0).view(np.uint8) << 3)


def _two_to_a_byte(fields: HostArray) -> HostArray:
    return np.asarray(fields[:, 0::2] | fields[:, 1::2] << 4)


class _IntegerSearch(Search):
    __slots__ = ("codec",)
    kernels = ("search.integers", "integer.pack_rows")

    def __init__(self, nearest: Encoder, importance: Node, codec: Integers) -> None:
        super().__init__(nearest, importance, ())
        self.codec = codec

    def scratch(self, region: Region) -> int:
        return super().scratch(region) + volume(self.outputs[1].region(region))

    def fill(self, device: Device, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        codec = self.codec
        codes = device.reinterpret(outputs[0], UINT8)
        scales = outputs[1]
        zeros = device.empty(tuple(scales.shape), UINT8)
        settings = codec.bits, codec.has_zeros, EPSILON[self.source.dtype]
        device.run("search.integers", *inputs, *settings, codes, scales, zeros, self.nearest.invalid(device))
        if codec.has_zeros:
            device.run("integer.pack_rows", zeros, codec.bits, outputs[2])

    def lattice(self, parts: Sequence[HostArray]) -> Lattice:
        bits = self.codec.bits
        span = 2**bits - 1
        steps = parts[1].view(self.source.dtype.numpy).astype(np.float32)
        if not self.codec.has_zeros:
            return Lattice(steps, np.full_like(steps, -self.codec.offset), span)
        zeros = parts[2][:, None] >> np.arange(0, 32, bits)[:, None] & span
        return Lattice(steps, -zeros.reshape(-1, steps.shape[1])[: len(steps)].astype(np.float32), span)

    def codes(self, levels: HostArray, lattice: Lattice) -> HostArray:
        rows, columns = levels.shape
        bits = self.codec.bits
        fields = np.zeros((rows, self.outputs[0].shape(levels.shape)[1] * 32 // bits), np.uint8)
        grouped = levels.reshape(*lattice.lowest.shape, -1)
        fields[:, :columns] = (grouped - lattice.lowest[..., None]).reshape(rows, columns)
        return (fields if bits == 8 else _two_to_a_byte(fields)).view(np.int32)


class _Nvfp4Search(Search):
    __slots__ = ()
    kernels = ("search.nvfp4",)

    def fill(self, device: Device, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        device.run("search.nvfp4", *inputs, *outputs, self.invalid(device))

    def lattice(self, parts: Sequence[HostArray]) -> Lattice:
        _, scales, global_scale = parts
        steps = scales.view(E4M3.numpy).astype(np.float32) / global_scale
        return Lattice(steps, steps, 0)


class _Mxfp4Search(Search):
    __slots__ = ()
    kernels = ("search.mxfp4",)

    def fill(self, device: Device, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        device.run("search.mxfp4", *inputs, *outputs, self.invalid(device))

    def lattice(self, parts: Sequence[HostArray]) -> Lattice:
        steps = (parts[1].astype(np.uint32) << 23).view(np.float32)
        return Lattice(steps, steps, 0)


def can_search(codec: Codec) -> bool:
    if isinstance(codec, Transposed):
        return can_search(codec.inner)
    return isinstance(codec, Integers | nvfp4.Nvfp4 | mxfp4.Mxfp4)


def searches(codec: Codec, weights: Sequence[Dense], importances: Sequence[Node]) -> Iterator[Search]:
    """One for each weight. An importance has a float32 for each input."""
    if isinstance(codec, Transposed):
        linear = [Dense(weight.name, codec.encoder_view(weight.node)) for weight in weights]
        yield from searches(codec.inner, linear, importances)
        return
    encoded = codec.encode(weights, leaving_room=True) if isinstance(codec, nvfp4.Nvfp4) else codec.encode(weights)
    for (codes, *others), importance in zip(encoded, importances, strict=True):
        assert isinstance(codes, JointPart) and isinstance(codes.joint, Encoder)
        if isinstance(codec, Integers):
            yield _IntegerSearch(codes.joint, importance, codec)
        elif isinstance(codec, nvfp4.Nvfp4):
            yield _Nvfp4Search(codes.joint, importance, (others[-1],))
        else:
            yield _Mxfp4Search(codes.joint, importance, ())
