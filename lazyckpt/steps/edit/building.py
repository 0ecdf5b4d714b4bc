"""`from_tensors`, `with_tensors` and `with_config`: puts the caller's own tensors and settings into a model."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from lazyckpt.architectures.settings_edits import setting_named, why_ignored, with_setting
from lazyckpt.containers.checks import MAX_TENSORS, checked_name, refuse_broken_text
from lazyckpt.errors import RefusedError, some
from lazyckpt.formats.reading import as_stored
from lazyckpt.graph.dtypes import DENSE_FLOATS
from lazyckpt.graph.evaluate import upstream
from lazyckpt.graph.node import Node
from lazyckpt.graph.stored import Stored
from lazyckpt.hazards import Hazard, Risk
from lazyckpt.model import ROOT, Component, Dense, Model, Step, key_of
from lazyckpt.model.text import GENERATION_CONFIG
from lazyckpt.steps.channel_scaling import refuse_scaled, refuse_settings_that_spoil_folds
from lazyckpt.steps.token_rows import with_tokens_followed
from lazyckpt.storage.jsonfile import json_source, read_object
from lazyckpt.storage.local.reading import LocalFile
from lazyckpt.storage.source import ByteSource, MemorySource

# `generate` takes these from the generation config alone, if there is one.
_TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")


def from_tensors(tensors: Mapping[str, Node], config: Any) -> Model:
    _check_names(tensors, "from_tensors")
    if config is not None:
        config = _as_json_object(config.to_dict() if hasattr(config, "to_dict") else config, "from_tensors: the config")
    component = as_stored(tensors, config)
    notes = []
    # A module's state has a tied weight under both names. As in `save_pretrained`, only the embedding's is kept.
    if config and len(set(tensors.values())) < len(tensors):
        for head, table in component.ties.embeddings.items():
            if head in tensors and tensors[head] is tensors.get(table):
                tensors = {name: node for name, node in tensors.items() if name != head}
                notes.append(f"{head} is the same tensor as {table}, and the config ties them, so it is stored once.")
        component = as_stored(tensors, config)
    model = Model(
        {ROOT: component},
        source_keys=tuple(tensors),
        source_bytes=sum(node.nbytes for node in tensors.values()),
        steps=(Step("from_tensors", notes=tuple(notes), repeatable=False),),
    )
    return _reading(model, tensors.values())


def with_tensors(model: Model, tensors: Mapping[str, Node]) -> Model:
    _check_names(tensors, "with_tensors")
    by_folder: dict[str, dict[str, Node]] = {}
    for key, node in tensors.items():
        folder, name = _located(model, key)
        by_folder.setdefault(folder, {})[name] = node

    components = {}
    actions: dict[str, str] = {}
    added: dict[str, str] = {}
    notes = []
    for folder, given in by_folder.items():
        before = model.components[folder]
        after, remarks = with_tokens_followed(before, _with_tensors(before, given), given)
        components[folder] = after
        notes += remarks
        gone = before.tensors.keys() - after.tensors.keys()
        actions |= {key_of(folder, name): "dropped, as its weight is now dense" for name in gone}
        actions |= {key_of(folder, name): "replaced" for name in given if name in before.tensors}
        added |= {key_of(folder, name): "added" for name in given if name not in before.tensors}
    step = Step("with_tensors", {"tensors": len(tensors)}, actions, other_inputs=added, repeatable=False)
    return _reading(model.after(replace(step, notes=tuple(notes)), components), tensors.values())


def _with_tensors(component: Component, given: Mapping[str, Node]) -> Component:
    """Adds the user's tensors to a model's weights, or replaces those of the same names.

    A float tensor replaces a whole quantized weight. One shaped like its codes or scales replaces only those.
    """
    owners = {part: weight for weight in component.quantized.values() for part in weight.tensors()}
    whole = (owners[name].name if name in owners else name for name in given)
    refuse_scaled(component, whole, "with_tensors would replace")
    dense = []
    parts = {}
    for name, node in given.items():
        old = component.tensors.get(name)
        if name in component.quantized and node.dtype in DENSE_FLOATS:
            dense.append(Dense(name, node))
        elif name in owners and old is not None and (old.shape, old.dtype) == (node.shape, node.dtype):
            parts[name] = node
        elif name in owners or name in component.quantized:
            weight = owners.get(name) or component.quantized[name]
            raise RefusedError(
                f"with_tensors: {name} belongs to the quantized {weight.name}, and {node.dtype}{list(node.shape)} does "
                "not fit there. Give a part its old shape and dtype, or give the whole weight as floats."
            )
        else:
            dense.append(Dense(name, node))
    result = component.replacing(dense)
    if both := some(name for name in parts if name not in result.tensors):
        raise RefusedError(f"with_tensors: {both} is part of a weight that is also given whole. Give one of them.")
    if not parts and result.quantized:
        return result
    return _recognised_again(result, {**result.tensors, **parts})


def _recognised_again(component: Component, tensors: Mapping[str, Node]) -> Component:
    """Detects anew which of a model's tensors form quantized weights, as saving and reopening it would."""
    files = component.weight_files if tensors is component.tensors else {}
    holdings = as_stored(tensors, component.config, component.config_name).holdings
    return replace(component, holdings=holdings, weight_files=files)


def _located(model: Model, key: str) -> tuple[str, str]:
    """Splits a tensor's full name into its subfolder and the rest: `unet/conv.weight` gives `unet`, `conv.weight`."""
    folder = max((folder for folder in model.components if key.startswith(key_of(folder, ""))), key=len)
    return folder, key.removeprefix(key_of(folder, ""))


def _as_json_object(settings: object, what: str) -> dict[str, Any]:
    """A copy of a mapping as it would be read back from JSON. Refuses what JSON cannot hold."""
    if not isinstance(settings, Mapping):
        raise RefusedError(f"{what}: expected a mapping from keys to values, found {settings!r:.200}.")
    try:
        text = json.dumps(dict(settings), ensure_ascii=False, default=_python_value)
    except (TypeError, ValueError, RecursionError) as error:
        raise RefusedError(f"{what}: JSON cannot hold it ({error}).") from error
    refuse_broken_text(text, what)
    return read_object(MemorySource(text.encode(), what))


def _python_value(value: object) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"it has a {type(value).__name__}")


def _check_names(tensors: Mapping[str, Node], step: str) -> None:
    if not 0 < len(tensors) <= MAX_TENSORS:
        raise RefusedError(f"{step}: expected from 1 to {MAX_TENSORS} tensors, found {len(tensors)}.")
    for name in tensors:
        if not isinstance(name, str) or not name or name.endswith("/"):
            raise RefusedError(f"{step}: expected a tensor's name, found {name!r:.200}.")
        checked_name(name, step)


def _reading(model: Model, nodes: Iterable[Node]) -> Model:
    """Adds the files that lazy tensors are read from to the model's inputs, so that no output overwrites them."""
    read = dict.fromkeys(link.source for link in upstream(nodes) if isinstance(link, Stored))
    found = dict.fromkeys(each for source in read for each in (*source.inputs, source))
    files = [source for source in found if not isinstance(source, MemorySource) and source not in model.sources]
    paths = [source.path.resolve() for source in files if isinstance(source, LocalFile)]
    return replace(model, sources=(*model.sources, *files), local_inputs=(*model.local_inputs, *paths))


def with_config(model: Model, settings: Any) -> Model:
    """Changes settings of a model's config, in each place where a loader looks for them."""
    settings = _as_json_object(settings, "with_config")
    components = dict(model.components)
    files = dict(model.files)
    notes = []
    for key, value in settings.items():
        folder, dotted = _located(model, key)
        if "" in dotted.split("."):
            raise RefusedError(f"with_config: expected a key such as text_config.rope_theta, found {key!r}.")
        if components[folder].config and components[folder].modules.stated(dotted) is None:
            notes.append(f"The config had no {key}.")
        components[folder] = _with_setting(components[folder], dotted, value)
        files |= _generation_config_following(files, folder, dotted.rpartition(".")[2], value)

    refuse_settings_that_spoil_folds(model.root, components[ROOT])
    hazards = []
    settled = set()
    for key, value in settings.items():
        folder, dotted = _located(model, key)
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
    return _recognised_again(after, after.tensors) if dotted_key.endswith("model_type") else after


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
