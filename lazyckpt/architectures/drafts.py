"""Heads for speculative decoding, and how to recognise the decoder-only language model that one needs."""

import re
from collections.abc import Collection, Iterable

from lazyckpt.architectures.configs import Config, language_setting, sections

LAYER_MODEL_TYPE = "llama"
"""What an EAGLE-3 head's decoder layers are."""
HEAD_CLASS = "LlamaForCausalLMEagle3"
ROPE_SCALINGS = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "yarn": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "longrope": ("short_factor", "long_factor"),
}
"""Each kind of RoPE scaling that such a layer has, and the keys that it requires."""

EMBEDDED_PREFIX = "eagle_module."
"""Where ModelOpt keeps a head among its base's tensors."""
EMBEDDED_OUTPUT_HEAD = f"{EMBEDDED_PREFIX}lm_head."
EMBEDDED_STATE_FILE = "modelopt_state.pth"

_WRAPPERS = r"(?:(?:module|model|transformer|gpt_neox|backbone|decoder|language_model|text_model|llm|thinker)\.)*"
_EMBEDDING_NAMES = r"embed_tokens|tok_embeddings|wte|embed_in|embed|embeddings?|(?:embedding\.)?word_embeddings"
DECODER_EMBEDDING = re.compile(rf"{_WRAPPERS}(?:{_EMBEDDING_NAMES})\.weight")
DECODER_HEAD = re.compile(rf"{_WRAPPERS}(?:lm_head|output|output_layer|embed_out|head)\.weight")
DECODER_LAYER = re.compile(rf"{_WRAPPERS}(?:layers|h|blocks)\.(\d{{1,6}})\.")
DECODER_MLP_INPUT = re.compile(rf"{DECODER_LAYER.pattern}(?:mlp\.up_proj|feed_forward\.w3)\.weight")
TIED_KEYS = ("tie_word_embeddings", "tied_embeddings", "share_embeddings_and_output_weights")

_CAUSAL_CLASS = re.compile(r".*(?:ForCausalLM|LMHeadModel|ForConditionalGeneration|ForImageTextToText)")
_NEMO_ENCODER = re.compile(r"bert|t5|bart|\.asr\.|\.tts\.", re.IGNORECASE)
_ENCODER_TENSOR = re.compile(
    r"(?:^|\.)(?:encoder_attn|EncDecAttention|inter_attention|token_type_embeddings|tokentype_embeddings|mask_emb)\b"
)


def other_than_decoder(config: Config, names: Iterable[str]) -> str | None:
    """What the model is, if it is not a decoder-only language model."""
    if language_setting(config, "is_encoder_decoder"):
        return "an encoder-decoder model"
    classes = [str(name) for section in sections(config) for name in _listed(section.get("architectures"))]
    is_causal = any(map(_CAUSAL_CLASS.fullmatch, classes)) or "AutoModelForCausalLM" in _listed(config.get("auto_map"))
    if classes and not is_causal:
        return f"a {classes[0]}"
    nemo_class = str(config.get("target") or config.get("_target_") or "")
    if _NEMO_ENCODER.search(nemo_class):
        return f"a {nemo_class.rpartition('.')[2]}"
    if name := next(filter(_ENCODER_TENSOR.search, names), None):
        return f"a model with an encoder ({name})"
    return None


def _listed(value: object) -> list[object]:
    return list(value) if isinstance(value, list | dict) else []


def has_embedded_head(names: Iterable[str]) -> bool:
    return any(name.startswith(EMBEDDED_PREFIX) for name in names)


def needed_by_draft_head(config: Config | None, names: Iterable[str], files: Collection[str]) -> str | None:
    """What a draft head among these tensors cannot be loaded without, besides its tensors."""
    if EMBEDDED_STATE_FILE in files and has_embedded_head(names):
        return "the state file that its draft head needs"
    if "Eagle3" in str((config or {}).get("architectures")):
        return "the config that a draft head needs"
    return None
