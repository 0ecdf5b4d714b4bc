"""The records of the multimodal models, whose towers are kept under the names that mlx-vlm reads."""

import math
from dataclasses import replace
from typing import Any

from lazyckpt.architectures.configs import Config, sections
from lazyckpt.architectures.settings import ModelSettings
from lazyckpt.architectures.settings_rope import PARAMETERS, THETA
from lazyckpt.architectures.sizes import is_size
from lazyckpt.namings.mlx.arrangements import convolutions
from lazyckpt.namings.mlx.record import MlxMultimodal, Prefix
from lazyckpt.namings.mlx.translation import GELU

LANGUAGE_MODEL = "language_model."
_HEAD = r"(?:language_model\.)?lm_head\."
_BODY = r"(?:model\.)?(?:language_model|text_model)\.(?:model\.)?|model\.(?=layers\.|embed_tokens|norm\.|per_layer_)"


def language(body: str = "model.language_model.", head: str = "lm_head.") -> list[Prefix]:
    """The prefixes of a language model that transformers stores under `body` and `head`."""
    return [Prefix(_HEAD, f"{LANGUAGE_MODEL}lm_head.", head), Prefix(_BODY, f"{LANGUAGE_MODEL}model.", body)]


def _in_tower(config: Config, **keys: Any) -> Config:
    tower = config.get("vision_config")
    return {**config, "vision_config": {**tower, **keys}} if isinstance(tower, dict) else config


def _qwen_tower_type(config: Config) -> Config:
    """Gives the tower the whole model's type, as Qwen's own configs do. mlx-vlm knows it by no other."""
    return _in_tower(config, model_type=config["model_type"])


def _text_at_top(config: Config) -> Config:
    """Repeats the language model's settings at the top of the config, where mlx-vlm reads Qwen2-VL's."""
    text = sections(config)[-1]
    return {**{key: value for key, value in text.items() if key != PARAMETERS}, **_qwen_tower_type(config)}


def _vocabulary_at_top(config: Config) -> Config:
    """Repeats `vocab_size` at the top of the config, from where mlx-lm takes Gemma's."""
    return {**config, "vocab_size": sections(config)[-1].get("vocab_size")}


def _gemma3(config: Config) -> Config:
    text = sections(config)[-1]
    keys = {"rope_global_base_freq": text.get(THETA), "mm_tokens_per_image": config.get("mm_tokens_per_image")}
    config = {**config, "text_config": {**text, **keys}}
    return {**_vocabulary_at_top(config), "hidden_size": text.get("hidden_size")}


def _pixtral_rope(config: Config) -> Config:
    rope = ModelSettings(config).get(f"vision_config.{PARAMETERS}")
    return _in_tower(config, rope_theta=rope.get(THETA)) if rope else config


def _gemma4_unified(config: Config) -> Config:
    sizes: list[Any] = [
        ModelSettings(config).get(f"vision_config.{key}") for key in ("patch_size", "pooling_kernel_size")
    ]
    if all(map(is_size, sizes)):
        config = _in_tower(config, model_patch_size=math.prod(sizes))
    return _vocabulary_at_top(config)


_NESTED = language("language_model.model.", "language_model.lm_head.")
_UNDER_MODEL = Prefix(r"model\.|", "", "model.")
_AT_TOP = Prefix(r"model\.|", "", "")
_VISUAL = r"(?:model\.)?visual\."
_TOWER = Prefix(r"(?:model\.)?vision_tower\.(?:vision_model\.)?", *["vision_tower.vision_model."] * 2)
_KIMI_LAYERS = Prefix(r"language_model\.model\.blocks\.", *["language_model.model.layers."] * 2)
_ACTIVATION = "vision_config.hidden_act"

_QWEN2 = MlxMultimodal(
    {"qwen2_vl_text": "qwen2_vl_text", "qwen2_vl": "qwen2_vl_text"},
    [*language("model."), Prefix(_VISUAL, "vision_tower.", "visual.")],
    convolutions("patch_embed.proj"),
    {_ACTIVATION: ("quick_gelu",)},
    complete=_text_at_top,
)
_GEMMA4 = MlxMultimodal(
    {"gemma4_text": "gemma4_text"},
    [*language(), _UNDER_MODEL],
    convolutions("layer0.conv", "layer1.conv", "depthwise_conv1d"),
    {"vision_config.hidden_activation": GELU},
    complete=_vocabulary_at_top,
)
_SMOLVLM = MlxMultimodal(
    {"llama": "idefics3_text"},
    [language()[0], Prefix(_BODY, LANGUAGE_MODEL, "model.text_model."), _UNDER_MODEL],
    convolutions("patch_embedding"),
    {_ACTIVATION: GELU},
)


def _qwen3(model_type: str, *, stores_head: bool = False) -> MlxMultimodal:
    prefixes = [*language(), Prefix(_VISUAL, "vision_tower.", "model.visual.")]
    languages = dict.fromkeys((f"{model_type}_text", model_type), f"{model_type}_text")
    return MlxMultimodal(languages, prefixes, _QWEN2.rules, {_ACTIVATION: GELU}, stores_head, _qwen_tower_type)


MULTIMODAL = {
    "qwen2_vl": _QWEN2,
    "qwen2_5_vl": replace(
        _QWEN2,
        languages=dict.fromkeys(("qwen2_5_vl_text", "qwen2_5_vl"), "qwen2_5_vl_text"),
        fixed={_ACTIVATION: ("silu",)},
    ),
    "qwen3_vl": _qwen3("qwen3_vl"),
    "qwen3_vl_moe": _qwen3("qwen3_vl_moe", stores_head=True),
    "qwen3_5": _qwen3("qwen3_5"),
    "qwen3_5_moe": _qwen3("qwen3_5_moe"),
    "gemma3": MlxMultimodal(
        {"gemma3_text": "gemma3_text"},
        [*_NESTED, _TOWER, _AT_TOP],
        convolutions("patch_embedding"),
        {_ACTIVATION: GELU},
        stores_head=True,
        complete=_gemma3,
    ),
    "gemma4": _GEMMA4,
    "gemma4_unified": replace(
        _GEMMA4, languages={"gemma4_unified_text": "gemma4_unified_text"}, complete=_gemma4_unified
    ),
    "mistral3": MlxMultimodal(
        {"mistral": "mistral3_text", "ministral3": "ministral3", "mistral4": "mistral4"},
        [*_NESTED, _TOWER._replace(in_transformers="vision_tower."), _AT_TOP],
        convolutions("patch_conv"),
        {_ACTIVATION: ("silu",), "projector_hidden_act": GELU},
        complete=_pixtral_rope,
    ),
    "idefics3": _SMOLVLM,
    "smolvlm": _SMOLVLM,
    # These keep their towers as they are. mlx-lm passes over them.
    "kimi_k25": MlxMultimodal(
        dict.fromkeys(("deepseek_v3", "kimi_k2"), "deepseek_v3"), [_KIMI_LAYERS, *_NESTED, _AT_TOP]
    ),
    "minimax_m3_vl": MlxMultimodal(
        dict.fromkeys(("minimax_m3_vl_text", "minimax_m2"), "minimax_m3_vl_text"),
        [*_NESTED, _AT_TOP],
        has_text_class=False,
    ),
    "muse_glimmer": MlxMultimodal({"muse_glimmer_text": "muse_glimmer_text"}, [*language(), _UNDER_MODEL]),
}
