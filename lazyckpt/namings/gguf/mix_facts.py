"""What llama.cpp's choice of types under a mix depends on, read from a GGUF's architecture name and keys alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from lazyckpt.errors import RefusedError

_LAYERS_AT_70B = {"llama": 80, "llama-embed": 80, "qwen2": 80, "deci": 80, "olmo": 80, "jais2": 68}
_KEPT_AT_EIGHT_BITS = {"glm5-next": ("attn_q_a", "attn_q_b", "nextn.eh_proj")}


@dataclass(frozen=True)
class MixFacts:
    """The sizes and exceptions of a model that decide which of its tensors a llama.cpp mix gives more bits."""

    layers: int
    experts: int
    queries_per_key: int
    """Query heads for each key head in the first layer, and 0 if that has no attention."""
    is_70b: bool
    is_falcon: bool
    kept_at_eight_bits: tuple[str, ...]
    """A tensor with one of these in its name is Q8_0 under every mix."""
    has_mxfp4_only_for_experts: bool
    """Whether the other stacks of matrices, those of latent attention, are Q8_0 under mxfp4_moe."""


def mix_facts(architecture: str, keys: Mapping[str, Any]) -> MixFacts:
    """Reads the facts as llama.cpp's loader does. `keys` are without the architecture's name before them."""
    layers = _count(keys, "block_count")
    main_layers = layers - _count(keys, "nextn_predict_layers")
    experts = _count(keys, "expert_count")
    heads = _count(keys, "attention.head_count")
    key_heads = _count(keys, "attention.head_count_kv", heads)
    is_70b = main_layers == _LAYERS_AT_70B.get(architecture)
    if architecture in ("llama", "llama-embed") and (experts == 8 or heads == key_heads):
        is_70b = False
    if architecture == "nanbeige" and (loops := _count(keys, "num_loops", 1)) > 1:
        layers = main_layers * loops
    if architecture == "graniteswitch":
        layers = main_layers + 1  # Its router counts as a layer.
    return MixFacts(
        layers=layers,
        experts=experts,
        queries_per_key=heads // key_heads if key_heads else 0,
        is_70b=is_70b,
        is_falcon=architecture == "falcon",
        kept_at_eight_bits=_KEPT_AT_EIGHT_BITS.get(architecture, ()),
        has_mxfp4_only_for_experts=architecture == "bailingmoe3",
    )


def _count(keys: Mapping[str, Any], key: str, absent: int = 0) -> int:
    """A key's whole number, or the first layer's if the key has one for each layer."""
    value = keys.get(key, absent)
    first = value[0] if isinstance(value, Sequence | np.ndarray) and len(value) else value
    if not isinstance(first, Integral):
        raise RefusedError(f"The GGUF key {key}: expected a whole number, found {type(first).__name__}.")
    return int(first)
