"""MXFP4: a power-of-two scale for each 32 values, in the layouts of gpt-oss, compressed-tensors and DeepSeek-V4."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from lazyckpt.errors import RefusedError, some
from lazyckpt.formats import compressed_tensors, fp4
from lazyckpt.formats.architectures import Role, experts_module, is_gpt_oss, module_of
from lazyckpt.formats.base import Quantized, Scheme, Weight, not_finite
from lazyckpt.formats.config import variant_of, with_quantization_config
from lazyckpt.graph.cast import cast
from lazyckpt.graph.device import Array, Device
from lazyckpt.graph.dtypes import BFLOAT16, E8M0, FLOAT4_PAIR, FLOAT32, INT8, KERNEL_FLOATS, UINT8, DType
from lazyckpt.graph.node import Need, Node
from lazyckpt.graph.regions import Region, Shape, extents
from lazyckpt.graph.views import reinterpret, reshape, transpose
from lazyckpt.model import Component

_GROUP = 32
_TILE = 8  # The kernels that also transpose take this many outputs at a time.
# transformers' experts are `[experts, in, out]` when dense; under OpenAI's own names they are `[experts, out, in]`.
_TRANSFORMERS_EXPERTS = re.compile(r"(?:.*\.)?(?:gate_up|down)_proj")
_ORIGINAL_EXPERTS = re.compile(r"(?:.*\.)?mlp[12]_weight")
_NEVER_CONVERTED = ("model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head")


class _Encode(fp4.Encode):
    __slots__ = ("round_up",)
    kernels = ("fp4.encode_mx",)
    group, scale_dtype = _GROUP, UINT8

    def __init__(self, name: str, source: Node, round_up: bool) -> None:
        super().__init__(name, source)
        self.round_up = round_up

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        codes, scales = self.allocate(region, device)
        weight, invalid = arrays[0].reshape(-1), device.flag(not_finite(self.name))
        device.run("fp4.encode_mx", weight, self.round_up, codes.reshape(-1), scales.reshape(-1), invalid)
        return codes, scales


class _EncodeTransposed(fp4.Encode):
    __slots__ = ()
    kernels = ("fp4.encode_mx_transposed",)
    group, scale_dtype = _GROUP, UINT8

    def __init__(self, name: str, source: Node) -> None:
        super().__init__(name, source)
        self.shape = transpose(source).shape

    @property
    def grain(self) -> Shape:
        return 1, _TILE, _GROUP

    def needs(self, region: Region) -> Sequence[Need]:
        return [(self.source, (region[0], region[2], region[1]))]

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        codes, scales = self.allocate(region, device)
        device.run("fp4.encode_mx_transposed", arrays[0], codes, scales, device.flag(not_finite(self.name)))
        return codes, scales


class _Decode(fp4.Decode):
    __slots__ = ()
    kernels = ("fp4.decode_mx",)
    group = _GROUP

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        out = device.empty(extents(region), self.dtype)
        device.run("fp4.decode_mx", *(array.reshape(-1) for array in (*arrays, out)))
        return out


class _DecodeTransposed(fp4.Decode):
    __slots__ = ()
    kernels = ("fp4.decode_mx_transposed",)
    group = _GROUP

    def __init__(self, codes: Node, scales: Node, dtype: DType) -> None:
        super().__init__(codes, scales, dtype)
        self.shape = self.shape[0], self.shape[2], self.shape[1]

    @property
    def grain(self) -> Shape:
        return 1, _GROUP, _TILE

    def needs(self, region: Region) -> Sequence[Need]:
        return super().needs((region[0], region[2], region[1]))

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        out = device.empty(extents(region), self.dtype)
        device.run("fp4.decode_mx_transposed", *arrays, out)
        return out


def _decode(name: str, codes: Node, scales: Node, transposed: bool, dtype: DType) -> Node:
    parts = reinterpret(codes, UINT8), reinterpret(scales, UINT8), dtype if dtype in KERNEL_FLOATS else FLOAT32
    if transposed and codes.shape[1] % _TILE == 0:
        return cast(_DecodeTransposed(*parts), dtype, name)
    return cast(transpose(_Decode(*parts)) if transposed else _Decode(*parts), dtype, name)


@dataclass(frozen=True)
class Mxfp4(Scheme):
    """compressed-tensors' `mxfp4-pack-quantized`, as llmcompressor's MXFP4A16 writes it."""

    name = "mxfp4"

    def for_component(self, component: Component) -> Scheme:
        return GptOssMxfp4() if is_gpt_oss(component) else self

    def obstacle(self, weight: Weight) -> str | None:
        return super().obstacle(weight) or fp4.ragged(weight, _GROUP)

    def advice(self, refused: Sequence[Weight]) -> str:
        return "Use fp8, which holds a matrix of any shape."

    def encode(self, weights: Sequence[Weight]) -> Iterator[Quantized]:
        for name, node, _ in weights:
            codes, scales = _Encode(name, node, round_up=False).parts()
            parts = {f"{name}_packed": codes, f"{name}_scale": scales}
            yield Quantized(name, node.shape, self.name, parts, partial(_decode, name, codes, scales, False), self)

    def configure(self, component: Component, quantized: Sequence[str], dense: Sequence[str]) -> Component:
        group = compressed_tensors.four_bit_floats("mxfp4-pack-quantized", "group", _GROUP, "torch.uint8")
        return compressed_tensors.configure(component, group, quantized, dense)


@dataclass(frozen=True)
class GptOssMxfp4(Scheme):
    """Only the experts, as `_blocks` and `_scales`. Like transformers, it rounds them to bfloat16 first."""

    name = "mxfp4"
    default_roles = (Role.FUSED_EXPERTS,)

    def obstacle(self, weight: Weight) -> str | None:
        original = _ORIGINAL_EXPERTS.fullmatch(weight.name)
        if len(weight.node.shape) != 3 or not (original or _TRANSFORMERS_EXPERTS.fullmatch(weight.name)):
            return "on gpt-oss, mxfp4 holds only the experts"
        return fp4.ragged(weight, _GROUP, 2 if original else 1)

    def loader_obstacle(self, weight: Weight) -> str | None:
        return None

    def encode(self, weights: Sequence[Weight]) -> Iterator[Quantized]:
        for name, node, _ in weights:
            source, original = cast(node, BFLOAT16, name), bool(_ORIGINAL_EXPERTS.fullmatch(name))
            joint: fp4.Encode
            if original or node.shape[2] % _TILE:
                joint = _Encode(name, source if original else transpose(source), round_up=True)
            else:
                joint = _EncodeTransposed(name, source)
            codes, scales = joint.parts()
            stem = name + ("." if original else "_")
            parts = {f"{stem}blocks": reshape(codes, (*scales.shape, _GROUP // 2)), f"{stem}scales": scales}
            decode = partial(_decode, name, codes, scales, not original)
            yield Quantized(name, node.shape, self.name, parts, decode, self)

    def configure(self, component: Component, quantized: Sequence[str], dense: Sequence[str]) -> Component:
        if all(map(_ORIGINAL_EXPERTS.fullmatch, quantized)):
            return component
        left = [name for name in component.tensors if _TRANSFORMERS_EXPERTS.fullmatch(name)]
        packed = set(map(experts_module, quantized))
        if halves := [name for name in left if experts_module(name) in packed]:
            raise RefusedError(
                f"{some(halves)} would stay dense beside packed experts of the same layer, which gpt-oss's config "
                "cannot express. Quantize a layer's gate_up_proj and down_proj together."
            )
        skipped = dict.fromkeys([*_NEVER_CONVERTED, *filter(None, map(experts_module, left))])
        return with_quantization_config(component, {"quant_method": "mxfp4", "modules_to_not_convert": list(skipped)})


SCHEMES = (Mxfp4,)


def detect(component: Component) -> Iterator[Quantized]:
    tensors = component.tensors
    for name, codes in tensors.items():
        if codes.dtype is UINT8 and name.endswith(("_blocks", ".blocks")):
            if (scale_name := f"{name.removesuffix('blocks')}scales") in tensors:
                yield from _experts(component, name, scale_name)
        elif codes.dtype is UINT8 and name.endswith(".weight_packed"):
            dense = name.removesuffix("_packed")
            if _is_exponents(tensors.get(f"{dense}_scale")):
                compressed_tensors.require_symmetric_floats(component, dense)
                yield _plain(component, dense, name, f"{dense}_scale", Mxfp4())
        elif codes.dtype in (INT8, FLOAT4_PAIR):
            spellings = (f"{module_of(name)}.scale", f"{name}_scale_inv")
            if found := next((spelling for spelling in spellings if _is_exponents(tensors.get(spelling))), None):
                yield _plain(component, name, name, found, None)


def _is_exponents(scales: Node | None) -> bool:
    return scales is not None and scales.dtype in (UINT8, E8M0)


def _plain(component: Component, name: str, codes_name: str, scale_name: str, scheme: Scheme | None) -> Quantized:
    codes, scales = component.tensors[codes_name], component.tensors[scale_name]
    fp4.check_scales(codes_name, codes, scale_name, scales, _GROUP, variant_of(component))
    parts, decode = {codes_name: codes, scale_name: scales}, partial(_decode, name, codes, scales, False)
    return Quantized(name, fp4.dense_shape(codes), Mxfp4.name, parts, decode, scheme if len(codes.shape) == 2 else None)


def _experts(component: Component, blocks_name: str, scale_name: str) -> Iterator[Quantized]:
    blocks, scales = component.tensors[blocks_name], component.tensors[scale_name]
    name, transposed = blocks_name[: -len("_blocks")], blocks_name.endswith("_blocks")
    if not (_TRANSFORMERS_EXPERTS if transposed else _ORIGINAL_EXPERTS).fullmatch(name):
        return
    if not _is_exponents(scales) or len(scales.shape) != 3 or blocks.shape != (*scales.shape, _GROUP // 2):
        raise RefusedError(
            f"{name}: expected blocks [experts, out, groups, 16] and byte scales [experts, out, groups], found "
            f"{list(blocks.shape)} and {scales.dtype} {list(scales.shape)}. The file is damaged, or is not gpt-oss."
        )
    experts, outputs, groups = scales.shape
    codes = reshape(blocks, (experts, outputs, groups * _GROUP // 2))
    shape = (experts, groups * _GROUP, outputs) if transposed else fp4.dense_shape(codes)
    parts, decode = {blocks_name: blocks, scale_name: scales}, partial(_decode, name, codes, scales, transposed)
    yield Quantized(name, shape, Mxfp4.name, parts, decode, GptOssMxfp4())
