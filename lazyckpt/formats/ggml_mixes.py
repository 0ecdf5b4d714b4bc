"""llama.cpp's mixes: which type each tensor gets under a name such as `q4_k_m`.

The choices are those of https://github.com/ggml-org/llama.cpp/blob/master/src/llama-quant.cpp.
"""

from collections import Counter
from collections.abc import Mapping
from enum import Enum
from typing import Any, NamedTuple

from lazyckpt.formats.codecs import ggml_types as types
from lazyckpt.formats.codecs.ggml import NEED_IMPORTANCE
from lazyckpt.formats.codecs.ggml_types import IQ3_S, IQ3_XXS, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, Q8_0, GgmlType
from lazyckpt.graph.regions import Shape
from lazyckpt.namings.gguf.mix_facts import MixFacts, mix_facts
from lazyckpt.namings.gguf.rules import GGUF_EMBEDDING, GGUF_HEAD
from lazyckpt.namings.gguf.tensors import layer_of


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
        Mix("iq3_m", 27, IQ3_S),
        Mix("iq3_s", 26, IQ3_S),
        Mix("iq3_xs", 22, IQ3_S),
        Mix("iq3_xxs", 23, IQ3_XXS),
        Mix("q2_k", 10, Q2_K),
        Mix("q2_k_s", 21, Q2_K),
        Mix("iq2_m", 29, types.IQ2_S),
        Mix("iq2_s", 28, types.IQ2_XS),
        Mix("iq2_xs", 20, types.IQ2_XS),
        Mix("iq2_xxs", 19, types.IQ2_XXS),
        Mix("iq1_m", 31, types.IQ1_M),
        Mix("iq1_s", 24, types.IQ1_S),
    )
}

_SHORT_NAMES = ("q3_k", "q4_k", "q5_k")
_SMALLER_BLOCKS = {
    Q2_K: types.Q4_0,
    Q3_K: types.Q4_0,
    Q4_K: types.Q5_0,
    Q5_K: types.Q5_1,
    Q6_K: Q8_0,
    **dict.fromkeys((*NEED_IMPORTANCE, IQ3_S, types.IQ4_XS), types.IQ4_NL),
}
_SMALLEST = {"iq1_s": Q2_K, "iq1_m": Q2_K, "iq2_xxs": Q2_K, "iq2_xs": Q2_K, "iq2_s": IQ3_S, "iq2_m": IQ3_S}
"""The mixes that have rules of their own, each with the type of its embedding and of what else matters most."""
_EMBEDDINGS = (GGUF_EMBEDDING, "per_layer_token_embd.weight")


class _Part(Enum):
    """The kinds of matrix that llama.cpp's mixes tell apart. A tensor is of the first whose text is in its name."""

    VALUES = ("attn_qkv.weight", "attn_kv_b.weight", "attn_v.weight")
    KEYS = ("attn_k.weight",)
    QUERIES = ("attn_q.weight",)
    OUTPUT = ("attn_output.weight",)
    UP = ("ffn_up",)
    GATE = ("ffn_gate",)
    DOWN = ("ffn_down",)


_FEED_FORWARD = (_Part.UP, _Part.GATE, _Part.DOWN)


def mix_named(name: object) -> Mix | None:
    """Looks up a llama.cpp quantization preset by name, in any case. `q4_k` means `q4_k_m`, as in llama.cpp."""
    spelled = name.lower().replace("-", "_") if isinstance(name, str) else ""
    return MIXES.get(f"{spelled}_m" if spelled in _SHORT_NAMES else spelled)


def choose_types(
    mix: Mix, architecture: str, keys: Mapping[str, Any], shapes: Mapping[str, Shape], *, has_importance: bool
) -> dict[str, tuple[GgmlType, GgmlType]]:
    """Picks each matrix's ggml type under a preset: the preferred type, and the one that fits its row length.

    `keys` are a GGUF's, without the architecture's name before them. `shapes` has, by name and with rows last, every
    tensor that llama.cpp would quantize: a tensor's type may depend on how many of its kind come before it.
    """
    chooser = _Chooser(mix, mix_facts(architecture, keys), shapes, has_importance=has_importance)
    chosen = {}
    for name, shape in shapes.items():
        kind = wanted = mix.usual if mix.usual.dtype else chooser.wanted(name, shape)
        if shape[-1] % kind.block:
            kind = _SMALLER_BLOCKS.get(kind, kind)
        chosen[name] = wanted, types.F16 if shape[-1] % kind.block else kind
    return chosen


def needs_importance(mix: Mix, name: str, kind: GgmlType) -> bool:
    """Whether llama.cpp refuses to give a tensor this type, under this preset, without an imatrix entry for it."""
    if name in (*_EMBEDDINGS, GGUF_HEAD):
        return False
    return kind in NEED_IMPORTANCE or (kind is Q2_K and mix.name == "q2_k_s")


def _part_of(name: str) -> _Part | None:
    return next((part for part in _Part if any(text in name for text in part.value)), None)


def _is_favoured(index: int, count: int) -> bool:
    """Whether llama.cpp gives a layer more bits: those of the first and last eighth, and every third between."""
    return index < count // 8 or index >= 7 * count // 8 or (index - count // 8) % 3 == 2


class _Chooser:
    def __init__(self, mix: Mix, facts: MixFacts, shapes: Mapping[str, Shape], *, has_importance: bool) -> None:
        self._mix = mix
        self._facts = facts
        self._has_importance = has_importance
        self._has_eight_experts = facts.experts == 8
        self._shares_values = facts.queries_per_key >= 4
        self._heads = (GGUF_HEAD,) if GGUF_HEAD in shapes else _EMBEDDINGS
        self._counts: Counter[_Part | None] = Counter()
        self._turns = {}
        for name in sorted(shapes, key=lambda name: (layer_of(name), name)):
            part = _part_of(name)
            self._turns[name] = self._counts[part]
            self._counts[part] += 1

    def wanted(self, name: str, shape: Shape) -> GgmlType:
        usual, part = self._mix.usual, _part_of(name)
        if any(text in name for text in self._facts.kept_at_eight_bits):
            return Q8_0
        if usual is types.MXFP4:
            may_be_mxfp4 = part in _FEED_FORWARD or not self._facts.has_mxfp4_only_for_experts
            return usual if may_be_mxfp4 and len(shape) > 2 and shape[-3] > 1 else Q8_0
        if name in self._heads:
            if usual is Q8_0 or self._facts.is_falcon or shape[-1] % usual.block:
                return Q8_0
            return Q5_K if self._mix.name in (*_SMALLEST, "iq3_xxs") else Q6_K
        if name in _EMBEDDINGS:
            return IQ3_S if self._mix.name == "iq3_xxs" else _SMALLEST.get(self._mix.name, usual)
        if self._mix.name in _SMALLEST:
            return self._under_smallest(part, self._turns[name]) or usual
        # Without experts, llama.cpp takes the count of such tensors so far for the layer.
        layer = layer_of(name) if self._facts.experts > 1 else self._turns[name]
        match part:
            case _Part.VALUES | _Part.KEYS if self._has_eight_experts:
                return Q8_0
            case _Part.VALUES:
                kind = self._for_values(self._turns[name]) or usual
                return Q5_K if self._facts.is_70b and kind in (Q3_K, Q4_K) else kind
            case _Part.KEYS | _Part.QUERIES:
                return {"iq3_xs": IQ3_XXS, "iq3_xxs": types.IQ2_S}.get(self._mix.name, usual)
            case _Part.OUTPUT:
                return self._for_output() or usual
            case _Part.DOWN:
                return self._for_down(layer) or usual
            case _Part.UP | _Part.GATE if self._mix.name == "iq3_xs":
                return IQ3_XXS if self._facts.layers // 8 <= layer < 7 * self._facts.layers // 8 else usual
        return usual

    def _under_smallest(self, part: _Part | None, turn: int) -> GgmlType | None:
        wider = _SMALLEST[self._mix.name]
        match part:
            case _Part.VALUES:
                return Q4_K if self._shares_values or self._facts.experts >= 4 else wider
            case _Part.KEYS if self._has_eight_experts:
                return Q4_K
            case _Part.DOWN if turn < self._facts.layers // 8:
                return wider
            case _Part.OUTPUT if self._has_eight_experts:
                return Q5_K
            case _Part.OUTPUT:
                return IQ3_S if wider is IQ3_S else types.IQ2_XXS if self._mix.name in ("iq1_s", "iq1_m") else None
        return None

    def _for_values(self, turn: int) -> GgmlType | None:
        match self._mix.name:
            case "q2_k" | "q2_k_s" | "iq3_xxs" | "iq3_xs" | "iq3_s" if self._shares_values:
                return Q4_K
            case "q2_k":
                return Q3_K
            case "iq3_xxs" if not self._has_importance:
                return IQ3_S
            case "iq3_m":
                return Q4_K
            case "q3_k_m":
                return Q5_K if turn < 2 else Q4_K
            case "q3_k_l":
                return Q5_K
            case "iq4_nl" | "iq4_xs" if self._shares_values:
                return Q5_K
            case "q4_k_m" | "q5_k_m" if _is_favoured(turn, self._counts[_Part.VALUES]):
                return Q6_K
            case "q4_k_s" if turn < 4:
                return Q5_K
        return None

    def _for_down(self, layer: int) -> GgmlType | None:
        layers, is_falcon = self._facts.layers, self._facts.is_falcon
        is_earliest, is_early, is_favoured = layer < layers // 16, layer < layers // 8, _is_favoured(layer, layers)
        match self._mix.name:
            case "q2_k":
                return Q3_K
            case "q2_k_s" if is_early:
                return Q4_K
            case "iq3_xxs" if not self._has_importance:
                return Q4_K if is_early else Q3_K
            case "iq3_m" if is_early or (self._has_eight_experts and is_favoured):
                return Q4_K
            case "q3_k_m" if is_favoured or not is_falcon:
                return Q5_K if is_earliest else Q4_K
            case "q3_k_l":
                return Q4_K if is_falcon else Q5_K
            case "q4_k_m" if is_favoured and is_falcon and not is_earliest:
                return Q5_K
            case "q4_k_m" | "q5_k_m" if is_favoured:
                return Q6_K
            case "q4_k_s" if is_early and not is_falcon:
                return Q5_K
            case "iq4_nl" | "iq4_xs" if is_early and not self._has_importance:
                return Q5_K
            case "q4_0" if is_early and self._has_importance:
                return types.Q4_1
            case "q5_0" if is_early and self._has_importance:
                return types.Q5_1
        return None

    def _for_output(self) -> GgmlType | None:
        mix = self._mix.name
        if self._facts.is_falcon:
            return Q4_K if mix == "q3_k_l" else None
        if self._has_eight_experts:
            is_raised = mix in ("q2_k", "q3_k_s", "q3_k_m", "q4_k_s", "q4_k_m") or mix.startswith(("iq3", "iq4"))
            return Q5_K if is_raised else None
        return {"q2_k": Q3_K, "iq3_xxs": IQ3_S, "iq3_m": Q4_K, "q3_k_m": Q4_K, "q3_k_l": Q5_K}.get(mix)
