"""Builds transformers' models: at their default size on the meta device, or tiny and random so that they can run."""

import logging
import warnings
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from tools.transformers_sizes import DEPTH, DEPTH_KEYS, OVERRIDES, SIZES

# A model type is stood for by its class for the first of these tasks that it has one for.
_TASKS = (
    "SPEECH_SEQ_2_SEQ",
    "IMAGE_TEXT_TO_TEXT",
    "MULTIMODAL_LM",
    "SEQ_TO_SEQ_CAUSAL_LM",
    "MASKED_LM",
    "CAUSAL_LM",
    "CTC",
    "ZERO_SHOT_IMAGE_CLASSIFICATION",
    "IMAGE_CLASSIFICATION",
)
_FIRST_SPECIAL_TOKEN = 300


def silence() -> None:
    """Turns off the warnings, logs and progress bars of transformers and its quantizers."""
    from loguru import logger

    logger.remove()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    transformers.utils.logging.disable_progress_bar()


def classes_of(model_type: str) -> list[type]:
    """The classes that the Auto classes choose for a model type, the most usual first."""
    tables = [f"MODEL_FOR_{task}_MAPPING_NAMES" for task in _TASKS]
    tables.append("MODEL_MAPPING_NAMES")
    tables += sorted(name for name in vars(modeling_auto) if name.startswith("MODEL_FOR_") and name.endswith("_NAMES"))
    names: list[str] = []
    for table in tables:
        entry = getattr(modeling_auto, table).get(model_type, ())
        names += [entry] if isinstance(entry, str) else entry
    return [getattr(transformers, name) for name in dict.fromkeys(names) if hasattr(transformers, name)]


def on_meta(model_class: type, config: Any) -> Any:
    with torch.device("meta"):
        return model_class(config)


def default_config(model_type: str) -> Any:
    return transformers.CONFIG_MAPPING[model_type]()


def tiny_config(model_type: str) -> Any:
    default = default_config(model_type)
    settings = _shrunk(default.to_dict())
    return default.from_dict(overridden(settings, OVERRIDES.get(model_type, {})))


def completed_config(model_type: str) -> Any:
    """A tiny config in which the sizes that have no default are set too."""
    tiny = tiny_config(model_type)
    return tiny.from_dict(_completed(tiny.to_dict()))


def _completed(section: Mapping[str, Any]) -> dict[str, Any]:
    nested = {key: _completed(value) for key, value in section.items() if key.endswith("config") and value}
    unset = {key: SIZES[key] for key, value in section.items() if value is None and key in SIZES}
    return {**section, **nested, **unset}


def _shrunk(section: Mapping[str, Any]) -> dict[str, Any]:
    depths = [section[key] for key in DEPTH_KEYS if isinstance(section.get(key), int)]
    depth = depths[0] if depths else None
    return {key: _shrunk_value(key, value, depth) for key, value in section.items() if key != "per_layer_config"}


def _shrunk_value(key: str, value: Any, depth: int | None) -> Any:
    if isinstance(value, dict):
        return _shrunk(value) if key.endswith(("config", "encoder", "decoder")) else value
    if isinstance(value, list):
        return _shrunk_list(key, value, depth)
    if type(value) is not int:
        return value
    if key.endswith(("token_id", "token_index")) and value >= _FIRST_SPECIAL_TOKEN:
        return _FIRST_SPECIAL_TOKEN + sum(key.encode()) % 20
    return SIZES.get(key, value)


def _shrunk_list(key: str, values: list[Any], depth: int | None) -> list[Any] | None:
    if key.endswith(("token_id", "suppress_tokens")):
        return None
    if key == "moe_layers":
        return list(range(1, DEPTH, 2))
    if len(values) != depth or len(values) <= DEPTH:
        return values
    if key in SIZES:
        return [SIZES[key]] * DEPTH
    # There is a value for each layer. Every kind of layer keeps a share.
    distinct = [value for index, value in enumerate(values) if values.index(value) == index]
    return [distinct[layer * len(distinct) // DEPTH] for layer in range(DEPTH)]


def overridden(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(settings)
    for key, value in overrides.items():
        is_section = key.endswith("config") and settings.get(key)
        merged[key] = overridden(settings[key], value) if is_section else value
    return merged


def tiny_model(model_type: str, dtype: torch.dtype = torch.bfloat16) -> Any:
    """Builds a tiny random model, with weights large enough that a wrong one shows in the outputs."""
    torch.manual_seed(0)
    model = classes_of(model_type)[0](tiny_config(model_type))
    for name, parameter in model.named_parameters():
        if "A_log" in name or ("dt_" in name and parameter.ndim == 1):  # These set a recurrence's time scale.
            continue
        if parameter.ndim in (2, 3):
            parameter.data.normal_(std=0.08)
        elif parameter.ndim > 3 or name.endswith("bias"):
            parameter.data.normal_(std=0.02)
    return model.to(dtype).eval()


def outputs_of(model: Any) -> torch.Tensor:
    """The logits, or whatever else the model gives, for a fixed input."""
    with torch.no_grad():
        result = model(**_inputs_for(model))
    if "text_embeds" in result:
        return torch.cat([result.text_embeds, result.image_embeds]).float()
    return result.get("logits", result[0]).float()


def call_as_users_do(model: Any) -> None:
    """Generates a token, or embeds a text. Either may run parts of the model before its `forward`."""
    inputs = _inputs_for(model)
    inputs.pop("decoder_input_ids", None)
    with torch.no_grad():
        if model.can_generate():
            if model.config.is_encoder_decoder and model.generation_config.decoder_start_token_id is None:
                model.generation_config.decoder_start_token_id = 0
            model.generate(**inputs, max_new_tokens=2, do_sample=False, pad_token_id=0)
        elif hasattr(model, "get_text_features"):
            model.get_text_features(input_ids=inputs["input_ids"])


def _inputs_for(model: Any) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(1)
    tokens = torch.randint(5, _FIRST_SPECIAL_TOKEN - 10, (2, 12), generator=generator)
    config = model.config

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator).to(config.dtype or model.dtype)

    if config.model_type == "blip-2":
        tokens[:, : config.num_query_tokens] = config.image_token_id
    if config.model_type in ("clip", "siglip", "blip-2"):
        return {"input_ids": tokens, "pixel_values": noise(2, 3, 224, 224)}
    if model.main_input_name == "pixel_values" and hasattr(config, "image_size"):
        return {"pixel_values": noise(1, 3, config.image_size, config.image_size)}
    if model.main_input_name == "input_values":
        return {"input_values": noise(1, 4000)}
    if model.main_input_name == "input_features":
        return {"input_features": noise(1, 80, 3000), "decoder_input_ids": tokens[:1]}
    if config.is_encoder_decoder:
        return {"input_ids": tokens, "decoder_input_ids": tokens}
    return {"input_ids": tokens}
