"""llama.cpp's mixes: which type each tensor gets under a name such as `q4_k_m`.

The choices are those of https://github.com/ggml-org/llama.cpp/blob/master/src/llama-quant.cpp.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from lazyckpt.formats.codecs import ggml_types as types
from lazyckpt.formats.codecs.ggml_types import Q3_K, Q4_K, Q5_K, Q6_K, Q8_0, GgmlType
from lazyckpt.graph.regions import Shape
from lazyckpt.namings.gguf.blueprint import Blueprint
from lazyckpt.namings.gguf.rules import GGUF_EMBEDDING, GGUF_HEAD


class Mix(NamedTuple):
    """One of llama.cpp's quantization presets, such as q4_k_m, and the type that most of its tensors get."""

    name: str
    file_type: int
    """The value of `general.file_type` in the GGUF."""
    usual: GgmlType


MIXES = {
    mix.name: mix
    for mix in (
        Mix("f32", 0, types.F32),
        Mix("f16", 1, types.F16),
        Mix("bf16", 32, types.BF16),
        Mix("q8_0", 7, Q8_0),
        Mix("q6_k", 18, Q6_K),
        Mix("q5_k_m", 17, Q5_K),
        Mix("q5_k_s", 16, Q5_K),
        Mix("q5_1", 9, types.Q5_1),
        Mix("q5_0", 8, types.Q5_0),
        Mix("q4_k_m", 15, Q4_K),
        Mix("q4_k_s", 14, Q4_K),
        Mix("q4_1", 3, types.Q4_1),
        Mix("q4_0", 2, types.Q4_0),
        Mix("iq4_nl", 25, types.IQ4_NL),
        Mix("iq4_xs", 30, types.IQ4_XS),
        Mix("mxfp4_moe", 38, types.MXFP4),
        Mix("q3_k_m", 12, Q3_K),
        Mix("q3_k_l", 13, Q3_K),
        Mix("q3_k_s", 11, Q3_K),
        Mix("q2_k", 10, types.Q2_K),
        Mix("q2_k_s", 21, types.Q2_K),
    )
}
NEEDS_IMPORTANCE = MIXES["q2_k_s"]

_SHORT_NAMES = ("q3_k", "q4_k", "q5_k")
_SMALLER_BLOCKS = {
    types.Q2_K: types.Q4_0,
    Q3_K: types.Q4_0,
    Q4_K: types.Q5_0,
    Q5_K: types.Q5_1,
    Q6_K: Q8_0,
    types.IQ4_XS: types.IQ4_NL,
}
_VALUES = ("attn_v.weight", "attn_qkv.weight")
_IQ4 = ("iq4_nl", "iq4_xs")
_LAYER = re.compile(r"blk\.(\d{1,9})\.")


def mix_named(name: object) -> Mix | None:
    """Looks up a llama.cpp quantization preset by name, in any case. `q4_k` means `q4_k_m`, as in llama.cpp."""
    spelled = name.lower().replace("-", "_") if isinstance(name, str) else ""
    return MIXES.get(f"{spelled}_m" if spelled in _SHORT_NAMES else spelled)


def layer_of(name: str) -> int:
    """The layer number in a GGUF tensor's name, or -1 for a tensor outside the layers."""
    match = _LAYER.match(name)
    return int(match[1]) if match else -1


def choose_types(
    mix: Mix, blueprint: Blueprint, shapes: Mapping[str, Shape], *, has_importance: bool
) -> dict[str, tuple[GgmlType, GgmlType]]:
    """Picks each matrix's ggml type under a preset: the preferred type, and the one that fits its row length."""
    chooser = _Chooser(mix, blueprint, shapes, has_importance=has_importance)
    chosen = {}
    for name, shape in shapes.items():
        kind = wanted = mix.usual if mix.usual.dtype else chooser.wanted(name, shape)
        if shape[-1] % kind.block:
            kind = _SMALLER_BLOCKS.get(kind, kind)
        chosen[name] = wanted, types.F16 if shape[-1] % kind.block else kind
    return chosen


def _is_favoured(index: int, count: int) -> bool:
    """Whether llama.cpp gives a layer more bits: those of the first and last eighth, and every third between."""
    return index < count // 8 or index >= 7 * count // 8 or (index - count // 8) % 3 == 2


class _Chooser:
    def __init__(self, mix: Mix, blueprint: Blueprint, shapes: Mapping[str, Shape], *, has_importance: bool) -> None:
        self._mix = mix
        self._has_importance = has_importance
        self._layers = blueprint.layer_count
        self._is_70b = blueprint.is_70b
        self._has_eight_experts = blueprint.expert_count == 8
        self._shares_values = blueprint.keys["attention.head_count"] >= 4 * blueprint.keys["attention.head_count_kv"]
        self._head = GGUF_HEAD if GGUF_HEAD in shapes else GGUF_EMBEDDING
        self._values = sorted((name for name in shapes if name.endswith(_VALUES)), key=layer_of)

    def wanted(self, name: str, shape: Shape) -> GgmlType:
        usual = self._mix.usual
        if usual is types.MXFP4:
            return usual if len(shape) == 3 and shape[0] > 1 else Q8_0
        if name == self._head:
            return Q8_0 if usual is Q8_0 or shape[-1] % usual.block else Q6_K
        if name.endswith((*_VALUES, "attn_k.weight")) and self._has_eight_experts:
            return Q8_0
        if name.endswith(_VALUES):
            kind = self._for_values(self._values.index(name)) or usual
            return Q5_K if self._is_70b and kind in (Q3_K, Q4_K) else kind
        if "ffn_down" in name:
            return self._for_down(layer_of(name)) or usual
        if name.endswith("attn_output.weight"):
            return self._for_output() or usual
        return usual

    def _for_values(self, index: int) -> GgmlType | None:
        match self._mix.name:
            case "q2_k" | "q2_k_s" if self._shares_values:
                return Q4_K
            case "q2_k":
                return Q3_K
            case "q3_k_m":
                return Q5_K if index < 2 else Q4_K
            case "q3_k_l":
                return Q5_K
            case "iq4_nl" | "iq4_xs" if self._shares_values:
                return Q5_K
            case "q4_k_m" | "q5_k_m" if _is_favoured(index, len(self._values)):
                return Q6_K
            case "q4_k_s" if index < 4:
                return Q5_K
        return None

    def _for_down(self, layer: int) -> GgmlType | None:
        is_early = layer < self._layers // 8
        match self._mix.name:
            case "q2_k":
                return Q3_K
            case "q2_k_s" if is_early:
                return Q4_K
            case "q3_k_m":
                return Q5_K if layer < self._layers // 16 else Q4_K
            case "q3_k_l":
                return Q5_K
            case "q4_k_m" | "q5_k_m" if _is_favoured(layer, self._layers):
                return Q6_K
            case "q4_k_s" if is_early:
                return Q5_K
            case "iq4_nl" | "iq4_xs" if is_early and not self._has_importance:
                return Q5_K
            case "q4_0" if is_early and self._has_importance:
                return types.Q4_1
            case "q5_0" if is_early and self._has_importance:
                return types.Q5_1
        return None

    def _for_output(self) -> GgmlType | None:
        if self._has_eight_experts:
            return Q5_K if self._mix.name in ("q2_k", "q3_k_s", "q3_k_m", "q4_k_s", "q4_k_m", *_IQ4) else None
        return {"q2_k": Q3_K, "q3_k_m": Q4_K, "q3_k_l": Q5_K}.get(self._mix.name)
