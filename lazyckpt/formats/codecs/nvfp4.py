"""NVFP4: an E4M3 scale for each 16 four-bit floats, under one float32 scale for the whole weight.

The scales are chosen as `generate_gparam` and `calculate_qparams` of compressed-tensors choose them.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from lazyckpt.architectures.names import joined_sets
from lazyckpt.errors import RefusedError
from lazyckpt.formats.codecs import fp4
from lazyckpt.formats.codecs.fp4_grids import Nvfp4Grid
from lazyckpt.formats.codecs.nodes import flat, kernel_float, not_finite, ragged
from lazyckpt.formats.codecs.search import Search
from lazyckpt.graph.cast import cast
from lazyckpt.graph.device import Array, Device, HostArray
from lazyckpt.graph.dtypes import E4M3, FLOAT32, DType
from lazyckpt.graph.node import Need, Node, Producer, Statistic
from lazyckpt.graph.regions import Region, Shape, extents
from lazyckpt.graph.views import Unary, reshape
from lazyckpt.model.grids import WeightGrid
from lazyckpt.model.weights import Capability, Codec, Dense, Importance, Parts, Quantized

GROUP = 16
_RANGE = np.float32(448 * 6)  # The largest scale times the largest code.
_RANGE_WITH_ROOM = np.float32(256 * 6)  # Lets a search choose larger scales than the usual ones.
_ONE_VALUE = ((0, 1),)


@dataclass(frozen=True)
class Nvfp4(Codec):
    """Quantizes weights to NVFP4 and back: 4-bit float codes, an FP8 scale for each 16, and one global scale."""

    divides: bool = True
    """Whether the scales are divided by the global one. Encoding always makes them so."""
    joined: tuple[tuple[str, ...], ...] = field(default=(), compare=False)
    """The layers that this model's engine fuses, and that so share a global scale, besides the usual ones."""

    def decode(self, weight: Quantized, dtype: DType) -> Node:
        codes, scales, global_scale = weight.parts
        global_scale = cast(reshape(global_scale, (1,)), FLOAT32, weight.name)
        dense = _Decode((codes, scales, global_scale), kernel_float(dtype), divides=self.divides)
        return cast(dense, dtype, weight.name)

    def encode(self, weights: Sequence[Dense]) -> Iterator[Parts]:
        return self._encode(weights, _RANGE)

    @property
    def capabilities(self) -> Capability:
        return Capability.SEARCH | Capability.SEARCH_WITHOUT_DATA | Capability.GPTQ | Capability.INPUT_SCALES

    def search(self, weights: Sequence[Dense], importances: Sequence[Importance]) -> Iterator[Parts]:
        for nearest, importance in zip(self._encode(weights, _RANGE_WITH_ROOM), importances, strict=True):
            yield _Nvfp4Search(nearest, importance).all_parts()

    def grids(self, weight: Dense) -> Sequence[WeightGrid]:
        return [Nvfp4Grid()]

    def _encode(self, weights: Sequence[Dense], span: np.float32) -> Iterator[Parts]:
        by_name = {weight.name: weight for weight in weights}
        global_scales: dict[str, Node] = {}
        for names in self.scale_sets(by_name):
            shared = _GlobalScale([by_name[name] for name in names], span)
            for name in names:
                global_scales[name] = shared
        for weight in weights:
            global_scale = global_scales[weight.name]
            yield *_Encode(weight, global_scale).parts(), global_scale

    def obstacle(self, shape: Shape) -> str | None:
        return super().obstacle(shape) or ragged(shape[1], GROUP)

    def scale_sets(self, names: Iterable[str]) -> list[list[str]]:
        """Groups the weights that serving engines fuse into one matrix, with one global scale."""
        return joined_sets(names, self.joined)

    def joining(self, siblings: tuple[tuple[str, ...], ...]) -> Codec:
        return replace(self, joined=siblings)


@functools.lru_cache(maxsize=256)  # Weights of one shape share the tuple.
def _rows_of(shape: Shape) -> Shape:
    return shape[:1]


class _RowAmax(Unary):
    __slots__ = ("name",)
    kernels = ("fp4.row_amax",)

    def __init__(self, weight: Dense) -> None:
        super().__init__(weight.node, _rows_of(weight.node.shape), FLOAT32)
        self.name = weight.name

    def needs(self, region: Region) -> Sequence[Need]:
        all_columns = (0, self.source.shape[1])
        return [(self.source, (*region, all_columns))]

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        out = device.empty(extents(region), FLOAT32)
        device.run("fp4.row_amax", arrays[0], out, device.flag(not_finite(self.name)))
        return out


class _GlobalScale(Statistic):
    """Computes NVFP4's per-tensor scale: the format's range divided by the weights' largest magnitude."""

    __slots__ = ("rows", "span")

    def __init__(self, weights: Sequence[Dense], span: np.float32) -> None:
        self.span = span
        self.rows = tuple(map(_RowAmax, weights))
        self.shape = (1,)
        self.dtype = FLOAT32

    @property
    def inputs(self) -> Sequence[Producer]:
        return self.rows

    def reduce(self, values: Sequence[HostArray]) -> HostArray:
        amax = np.array([max(rows.max() for rows in values)], np.float32)
        dtypes = {rows.source.dtype for rows in self.rows}
        own_dtype = dtypes.pop() if len(dtypes) == 1 else FLOAT32
        # In float16 this overflows for any amax below 0.04. compressed-tensors then takes 1, and loses small blocks.
        for dtype in (own_dtype, FLOAT32):
            with np.errstate(all="ignore"):
                scale = dtype.round(dtype.round(1 / amax) * self.span)
            if np.isfinite(scale[0]):
                return scale
        return np.ones(1, np.float32)


class InputScale(Statistic):
    """NVFP4's global scale for the activations of some fused weights, from the largest input that each saw."""

    __slots__ = ("amaxes", "name")

    def __init__(self, name: str, amaxes: Sequence[Node]) -> None:
        self.name = name
        self.amaxes = tuple(amaxes)
        self.shape = (1,)
        self.dtype = FLOAT32

    @property
    def inputs(self) -> Sequence[Producer]:
        return self.amaxes

    def reduce(self, values: Sequence[HostArray]) -> HostArray:
        amax = np.concatenate(values).max(keepdims=True)
        with np.errstate(all="ignore"):
            scale: HostArray = _RANGE / amax
        if not 0 < scale[0] < np.inf:
            raise RefusedError(
                f"The calibration gives no input scale for {self.name}, whose largest input was {amax[0]:g}. "
                "If text never reaches it, exclude it, or leave out activations."
            )
        return scale


class _Encode(fp4.Encode):
    __slots__ = ("global_scale",)
    kernels = ("fp4.encode_nv",)
    group = GROUP
    scale_dtype = E4M3

    def __init__(self, weight: Dense, global_scale: Node) -> None:
        super().__init__(weight.name, weight.node)
        self.global_scale = global_scale

    @property
    def inputs(self) -> Sequence[Producer]:
        return self.source, self.global_scale

    def needs(self, region: Region) -> Sequence[Need]:
        return (self.source, region), (self.global_scale, _ONE_VALUE)

    def fill(self, device: Device, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        device.run("fp4.encode_nv", *flat(*inputs, *outputs))


class _Nvfp4Search(Search):
    __slots__ = ()
    kernels = ("search.nvfp4",)

    def fill(self, device: Device, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        device.run("search.nvfp4", *inputs, *outputs, self.invalid(device))


class _Decode(fp4.Decode):
    __slots__ = ("divides",)
    kernels = ("fp4.decode_nv",)
    group = GROUP

    def __init__(self, parts: Sequence[Node], dtype: DType, *, divides: bool) -> None:
        super().__init__(parts, dtype)
        self.divides = divides

    @property
    def blocks(self) -> Sequence[Shape | None]:
        return *super().blocks, None

    def fill(self, device: Device, region: Region, parts: Sequence[Array], out: Array) -> None:
        device.run("fp4.decode_nv", *flat(*parts), self.divides, out.reshape(-1))
