"""How Ollama's own GGUFs name what llama.cpp's converter names otherwise.

The facts are those of https://github.com/ollama/ollama/blob/main/llama/compat/llama-ollama-compat.cpp.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from lazyckpt.namings.checked import Settings
from lazyckpt.namings.gguf.rope import ROTATED, SECTIONS

TOWER_TENSORS = ("v.", "mm.", "a.")
"""How the tensors start of the towers that Ollama keeps in the language model's file."""
UNREAD_KEYS = (
    *("vision.", "vision_", "mm.", "audio.", "image_token_", "spatial_merge_size"),
    *("max_position_embeddings", "attention.head_dim"),
)
"""How the keys start that only Ollama writes: those of its towers, and some that repeat others."""


@dataclass(frozen=True)
class Dialect:
    """What must change in one of Ollama's GGUFs for it to be as llama.cpp's converter writes the model."""

    architecture: str
    """llama.cpp's name for it."""
    keys: Mapping[str, str] = field(default_factory=dict)
    """llama.cpp's name for each key that Ollama names otherwise."""
    tensors: Mapping[str, str] = field(default_factory=dict)
    """Likewise for the parts of tensors' names."""
    implied: Callable[[Settings], Mapping[str, Any]] = lambda keys: {}
    """The keys that Ollama has built in, and so may omit."""
    mended: Callable[[Settings], Mapping[str, Any]] = lambda keys: {}
    """The keys to which Ollama gives another meaning."""
    dropped: tuple[str, ...] = ()
    """Keys that only repeat others."""
    pre_tokenizer: str | None = None
    marks: tuple[str, ...] = ()
    """If both programs use one name for the architecture, the keys of which any marks a file as Ollama's."""


def _gemma3(keys: Settings) -> dict[str, Any]:
    implied: dict[str, Any] = {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6}
    if keys.count("context_length") >= 131072:  # All but the smallest model stretch their positions.
        implied |= {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
    return implied


def _padded_sections(keys: Settings) -> dict[str, Any]:
    sections = keys.get(SECTIONS)
    return {SECTIONS: [*sections, 0][:4]} if isinstance(sections, list) else {}


def _qwen3_vl(keys: Settings) -> dict[str, Any]:
    layers = keys.get("vision.deepstack_visual_indexes")
    return {SECTIONS: [24, 20, 20, 0], "n_deepstack_layers": len(layers) if isinstance(layers, list) else 0}


def _qwen3_5(keys: Settings) -> dict[str, Any]:
    heads = keys.get("attention.head_count_kv")
    is_by_layer = isinstance(heads, list) and heads and all(type(count) is int for count in heads)
    return _padded_sections(keys) | ({"attention.head_count_kv": max(heads or ())} if is_by_layer else {})


def _latent_attention(keys: Settings) -> dict[str, Any]:
    rank = keys.count("attention.kv_lora_rank")
    return {
        "attention.key_length_mla": keys.get("attention.key_length"),
        "attention.value_length_mla": keys.get("attention.value_length"),
        "attention.head_count_kv": 1,
        "attention.key_length": rank + keys.count(ROTATED),
        "attention.value_length": rank,
    }


EXPANDED_ATTENTION = Dialect("deepseek2", mended=_latent_attention)
"""DeepSeek as llama.cpp wrote it before it attended to the latent itself."""

_MROPE = {"rope.mrope_section": SECTIONS, "mrope_sections": SECTIONS}
_MISTRAL_KEYS = {
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
_LOCAL_AND_GLOBAL = {"rope.global.freq_base": "rope.freq_base", "rope.local.freq_base": "rope.freq_base_swa"}

DIALECTS = {
    "gemma3": Dialect("gemma3", _LOCAL_AND_GLOBAL, implied=_gemma3, marks=(*_LOCAL_AND_GLOBAL, "mm.tokens_per_image")),
    "gptoss": Dialect(
        "gpt-oss",
        tensors={"attn_out": "attn_output", "attn_sinks": "attn_sinks.weight", "ffn_norm": "post_attention_norm"},
        implied=lambda keys: {"rope.scaling.type": "yarn"},
        pre_tokenizer="gpt-4o",
    ),
    "olmo3": Dialect("olmo2", implied=lambda keys: {"rope.freq_base_swa": keys.get("rope.freq_base")}),
    "mistral3": Dialect(
        "mistral3",
        _MISTRAL_KEYS,
        dropped=("rope.scaling.mscale",),
        pre_tokenizer="tekken",
        marks=(*_MISTRAL_KEYS, "vision.block_count"),
    ),
    "glm4moelite": Dialect("deepseek2", mended=_latent_attention, pre_tokenizer="glm4"),
    "qwen25vl": Dialect("qwen2vl", _MROPE, mended=_padded_sections),
    **{
        name: Dialect(name, _MROPE, implied=_qwen3_vl, mended=_padded_sections, marks=("vision.block_count",))
        for name in ("qwen3vl", "qwen3vlmoe")
    },
    **{
        name: Dialect(
            name,
            _MROPE,
            {"ssm_dt": "ssm_dt.bias"},
            mended=_qwen3_5,
            dropped=("rope.mrope_interleaved", "ssm.v_head_reordered"),
            marks=("ssm.v_head_reordered",),
        )
        for name in ("qwen35", "qwen35moe")
    },
}
"""By Ollama's name for the architecture."""
