"""NVFP4: an E4M3 scale for each 16 values under one float32 scale, as compressed-tensors and ModelOpt store it."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from lazyckpt.errors import RefusedError
from lazyckpt.formats import compressed_tensors, fp4
from lazyckpt.formats.architectures import fused_groups, is_expert, module_of
from lazyckpt.formats.base import Quantized, Scheme, Weight, not_finite
from lazyckpt.formats.config import variant_of
from lazyckpt.graph.cast import cast
from lazyckpt.graph.device import Array, Device, HostArray
from lazyckpt.graph.dtypes import E4M3, FLOAT32, KERNEL_FLOATS, UINT8, DType
from lazyckpt.graph.node import Need, Node, Producer, Statistic
from lazyckpt.graph.regions import Region, extents
from lazyckpt.graph.views import Unary, reshape
from lazyckpt.model import Component

_GROUP = 16
_RANGE = np.float32(448 * 6)  # The largest scale times the largest code.
_ONE_VALUE = ((0, 1),)


class _RowAmax(Unary):
    __slots__ = ("name",)
    kernels = ("fp4.row_amax",)

    def __init__(self, weight: Weight) -> None:
        super().__init__(weight.node, weight.node.shape[:1], FLOAT32)
        self.name = weight.name

    def needs(self, region: Region) -> Sequence[Need]:
        return [(self.source, (*region, (0, self.source.shape[1])))]

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        out = device.empty(extents(region), FLOAT32)
        device.run("fp4.row_amax", arrays[0], out, device.flag(not_finite(self.name)))
        return out


class _GlobalScale(Statistic):
    """2688 times the reciprocal of the weights' largest magnitude, both rounded to their type."""

    __slots__ = ("rows",)

    def __init__(self, weights: Sequence[Weight]) -> None:
        self.rows, self.shape, self.dtype = tuple(map(_RowAmax, weights)), (1,), FLOAT32

    @property
    def inputs(self) -> Sequence[Producer]:
        return self.rows

    def reduce(self, values: Sequence[HostArray]) -> HostArray:
        amax = np.array([max(rows.max() for rows in values)], np.float32)
        dtypes = {rows.source.dtype for rows in self.rows}
        # In float16 this overflows for any amax below 0.04. compressed-tensors then takes 1, and loses small blocks.
        for dtype in (dtypes.pop() if len(dtypes) == 1 else FLOAT32, FLOAT32):
            with np.errstate(all="ignore"):
                scale = dtype.round(dtype.round(1 / amax) * _RANGE)
            if np.isfinite(scale[0]):
                return scale
        return np.ones(1, np.float32)


class _Encode(fp4.Encode):
    __slots__ = ("global_scale",)
    kernels = ("fp4.encode_nv",)
    group, scale_dtype = _GROUP, E4M3

    def __init__(self, weight: Weight, global_scale: Node) -> None:
        super().__init__(weight.name, weight.node)
        self.global_scale = global_scale

    @property
    def inputs(self) -> Sequence[Producer]:
        return self.source, self.global_scale

    def needs(self, region: Region) -> Sequence[Need]:
        return (self.source, region), (self.global_scale, _ONE_VALUE)

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        codes, scales = self.allocate(region, device)
        device.run("fp4.encode_nv", *(array.reshape(-1) for array in (*arrays, codes, scales)))
        return codes, scales


class _Decode(fp4.Decode):
    __slots__ = ("divide", "global_scale")
    kernels = ("fp4.decode_nv",)
    group = _GROUP

    def __init__(self, codes: Node, scales: Node, global_scale: Node, divide: bool, dtype: DType) -> None:
        super().__init__(codes, scales, dtype)
        self.global_scale, self.divide = global_scale, divide

    @property
    def inputs(self) -> Sequence[Producer]:
        return self.codes, self.scales, self.global_scale

    def needs(self, region: Region) -> Sequence[Need]:
        return *super().needs(region), (self.global_scale, _ONE_VALUE)

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        out = device.empty(extents(region), self.dtype)
        device.run("fp4.decode_nv", *(array.reshape(-1) for array in arrays), self.divide, out.reshape(-1))
        return out


def _decode(name: str, codes: Node, scales: Node, global_scale: Node, divide: bool, dtype: DType) -> Node:
    global_scale = cast(reshape(global_scale, (1,)), FLOAT32, name)
    return cast(_Decode(codes, scales, global_scale, divide, dtype if dtype in KERNEL_FLOATS else FLOAT32), dtype, name)


@dataclass(frozen=True)
class Nvfp4(Scheme):
    """compressed-tensors' `nvfp4-pack-quantized`, as llmcompressor's NVFP4A16 writes it."""

    name = "nvfp4"

    def obstacle(self, weight: Weight) -> str | None:
        return super().obstacle(weight) or fp4.ragged(weight, _GROUP)

    def advice(self, refused: Sequence[Weight]) -> str:
        return "Use fp8, which holds a matrix of any shape."

    def scale_groups(self, names: Iterable[str]) -> list[list[str]]:
        """Serving engines join these weights into one matrix, and keep one global scale for it."""
        return fused_groups(names)

    def encode(self, weights: Sequence[Weight]) -> Iterator[Quantized]:
        by_name = {weight.name: weight for weight in weights}
        shared: dict[str, Node] = {}
        for group in self.scale_groups(by_name):
            shared |= dict.fromkeys(group, _GlobalScale([by_name[name] for name in group]))
        for name, weight in by_name.items():
            codes, scales = _Encode(weight, shared[name]).parts()
            parts = {f"{name}_packed": codes, f"{name}_scale": scales, f"{name}_global_scale": shared[name]}
            decode = partial(_decode, name, codes, scales, shared[name], True)
            yield Quantized(name, weight.node.shape, self.name, parts, decode, self)

    def configure(self, component: Component, quantized: Sequence[str], dense: Sequence[str]) -> Component:
        group = compressed_tensors.four_bit_floats(
            "nvfp4-pack-quantized", "tensor_group", _GROUP, "torch.float8_e4m3fn"
        )
        return compressed_tensors.configure(component, group, quantized, dense)

    def warnings(self, component: Component, weights: Sequence[Weight]) -> tuple[str, ...]:
        if not any(is_expert(weight.name) for weight in weights):
            return ()
        return (
            "transformers ignores the global scale of nvfp4 experts that it fuses on loading, and gets wrong weights "
            "without an error. The file is correct. For transformers, dequantize it first, or use mxfp4 or int4.",
        )


SCHEMES = (Nvfp4,)


def detect(component: Component) -> Iterator[Quantized]:
    tensors = component.tensors
    for codes_name, codes in tensors.items():
        if codes.dtype is not UINT8 or not codes_name.endswith((".weight", ".weight_packed")):
            continue
        name = codes_name.removesuffix("_packed")
        from_modelopt = name == codes_name
        scale_name, global_name = f"{name}_scale", f"{name}_scale_2" if from_modelopt else f"{name}_global_scale"
        scales, global_scale = tensors.get(scale_name), tensors.get(global_name)
        if scales is None or global_scale is None or scales.dtype is not E4M3:
            continue
        compressed_tensors.require_symmetric_floats(component, name)
        fp4.check_scales(codes_name, codes, scale_name, scales, _GROUP, variant_of(component))
        if math.prod(global_scale.shape) != 1 or global_scale.dtype not in KERNEL_FLOATS:
            raise RefusedError(
                f"{global_name}: expected one float, found {global_scale.dtype} {list(global_scale.shape)}. "
                f"lazyckpt does not read this kind of NVFP4{variant_of(component)}."
            )
        extras = (f"{module_of(name)}.{suffix}" for suffix in ("input_global_scale", "input_scale"))
        yield Quantized(
            name,
            fp4.dense_shape(codes),
            Nvfp4.name,
            {codes_name: codes, scale_name: scales, global_name: global_scale},
            partial(_decode, name, codes, scales, global_scale, not from_modelopt),
            None if from_modelopt or len(codes.shape) != 2 else Nvfp4(),
            tuple(extra for extra in extras if extra in tensors),
        )
