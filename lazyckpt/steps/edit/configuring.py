"""`with_config`: changes settings, in each place where a loader looks for them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lazyckpt.architectures.settings_edits import setting_named, why_ignored, with_setting
from lazyckpt.errors import RefusedError
from lazyckpt.hazards import Hazard, Risk
from lazyckpt.model import Component, Model, Step, key_of
from lazyckpt.model.text import GENERATION_CONFIG
from lazyckpt.steps.edit.building import as_json_object, located, recognised_again
from lazyckpt.storage.jsonfile import json_source, read_object
from lazyckpt.storage.source import ByteSource

# `generate` takes these from the generation config alone, if there is one.
_TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")


def with_config(model: Model, settings: Any) -> Model:
    settings = as_json_object(settings, "with_config")
    components = dict(model.components)
    files = dict(model.files)
    notes = []
    for key, value in settings.items():
        folder, dotted = located(model, key)
        if "" in dotted.split("."):
            raise RefusedError(f"with_config: expected a key such as text_config.rope_theta, found {key!r}.")
        if components[folder].config and components[folder].modules.stated(dotted) is None:
            notes.append(f"The config had no {key}.")
        components[folder] = _with_setting(components[folder], dotted, value)
        files |= _generation_config_following(files, folder, dotted.rpartition(".")[2], value)

    hazards = []
    settled = set()
    for key, value in settings.items():
        folder, dotted = located(model, key)
        before, after = (each[folder].config or {} for each in (model.components, components))
        settled.add(key_of(folder, setting_named(after, dotted)))
        if components[folder].config_name == "config.json" and (why := why_ignored(before, after, dotted, value)):
            hazards.append(Hazard(Risk.IGNORED_SETTING, f"with_config: transformers will ignore {key}, since {why}."))
    step = Step("with_config", {"settings": settings}, notes=tuple(notes), hazards=tuple(hazards))
    unsettled = [hazard for hazard in model.hazards if hazard.setting not in settled]
    # No weight changes, so the side files that describe them stay as they are.
    return replace(
        model, components=components, files=files, steps=(*model.steps, step), hazards=(*unsettled, *hazards)
    )


def _with_setting(before: Component, dotted_key: str, value: Any) -> Component:
    after = before.with_config(with_setting(before.config or {}, dotted_key, value))
    if _quantization_entries(after) != _quantization_entries(before):
        raise RefusedError("with_config: the quantization_config follows the weights. Use quantize or dequantize.")
    return recognised_again(after, after.tensors) if dotted_key.endswith("model_type") else after


def _quantization_entries(component: Component) -> tuple[object, object]:
    """The `quantization_config` entries of a model's config, to compare before and after a user's edit of it."""
    entry = component.quantization_config
    return entry, entry and component.setting("quantization_config")


def _generation_config_following(
    files: Mapping[str, ByteSource], folder: str, key: str, value: Any
) -> dict[str, ByteSource]:
    """Repeats a config edit of `eos_token_id` or the like in generation_config.json. Empty for any other key."""
    path = key_of(folder, GENERATION_CONFIG)
    if key not in _TOKEN_KEYS or path not in files:
        return {}
    return {path: json_source(read_object(files[path]) | {key: value}, GENERATION_CONFIG)}
