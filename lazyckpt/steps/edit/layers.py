"""`keep_layers`: selects, reorders or repeats the layers of a language model."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from lazyckpt.architectures import architecture_of, drafts
from lazyckpt.architectures.configs import language_path, sections, with_dotted, with_stated_setting
from lazyckpt.architectures.layers import LayerSettings
from lazyckpt.architectures.names import LAYER, ending_of
from lazyckpt.architectures.sizes import is_size, is_whole, key_stating
from lazyckpt.errors import RefusedError, some
from lazyckpt.formats.conventions.renumbering import renumbered, without_numbered
from lazyckpt.graph.collector import collector_paused
from lazyckpt.model import ROOT, Component, Config, Model, Step, Weight, marks
from lazyckpt.steps.channel_scaling import with_moved_folds
from lazyckpt.steps.edit.language_model import editable_language_model
from lazyckpt.storage.jsonfile import json_source, read_object
from lazyckpt.storage.source import ByteSource

MOST_LAYERS = 10_000
_MODELOPT_COPY = "hf_quant_config.json"


@dataclass(frozen=True)
class Layers:
    """The module lists that hold a language model's layers, and the config key that counts the layers."""

    stacks: Mapping[str, set[int]]
    """By the stored name of each list, the numbers that have tensors."""
    key: str | None
    """The dotted key of the config that counts them. None if only the length of a list does."""
    count: int


@collector_paused()
def keep_layers(model: Model, indices: Iterable[int]) -> Model:
    root = editable_language_model(model, "keep_layers")
    layers = find_layers(root)
    picked = _checked(indices, layers)
    places: dict[int, list[int]] = defaultdict(list)
    for new, old in enumerate(picked):
        places[old].append(new)

    weights = []
    origins: dict[str, str] = {}
    actions: dict[str, str] = {}
    renamed: dict[str, str] = {}
    for name, weight in root.weights.items():
        copies = [_called(weight, new_name) for new_name in _new_names(name, layers, places, len(picked))]
        weights += copies
        origins |= {copy.name: name for copy in copies}
        if not copies:
            actions |= dict.fromkeys(weight.tensors(), "dropped")
        elif len(copies) > 1 or copies[0].name != name:
            for part, moved in zip(weight.tensors(), copies[0].tensors(), strict=True):
                renamed[part] = moved
                actions[part] = f"renamed to {moved}" if len(copies) == 1 else f"kept {len(copies)} times"

    config, followers = _config_after(root, layers, picked)
    if all(origins[name] == name for name in origins):
        result = root.with_config(config).with_weights(weights)
    else:
        if marks.header_layers(root.metadata):
            raise RefusedError("keep_layers: the file's header describes each quantized layer. Dequantize first.")
        result = root.with_config(config).rearranged(weights)
        result = result.with_quantization_config(renumbered(root, result, origins))
        model = replace(model, files={**model.files, **_renumbered_copy(model.files, result)})

    short = replace(layers, stacks={ending_of(stack): numbers for stack, numbers in layers.stacks.items()})
    result = with_moved_folds(result, lambda name: _new_names(name, short, places, len(picked)))

    notes = [f"The config was updated to match the layers: {some(followers, 8)}."] if followers else []
    if not root.modules.is_known:
        notes.append(f"The model type is unknown, so {some(layers.stacks)} was taken for the layers by its name.")
    if picked != list(range(len(picked))):
        model = replace(model, layer_moves=f"{model.layer_moves} {picked}".lstrip())
    step = Step("keep_layers", {"indices": picked}, actions, renamed, notes=tuple(notes))
    return model.after(step, {ROOT: result})


def _called(weight: Weight, name: str) -> Weight:
    return weight if name == weight.name else replace(weight, name=name)


def _new_names(name: str, layers: Layers, places: Mapping[int, list[int]], new_count: int) -> list[str]:
    found = LAYER.match(name)
    if found is None or found["stack"] not in layers.stacks:
        return [name]
    number = int(found["number"])
    numbers = places.get(number, [])
    if number >= layers.count:  # A multi-token layer, which carries on the numbering.
        numbers = [number - layers.count + new_count]
    return [f"{found['stack']}.{new}.{name[found.end() :]}" for new in numbers]


def find_layers(root: Component) -> Layers:
    """Finds the list of a language model's layers. Refuses a model that has none, or several."""
    numbers: dict[str, set[int]] = defaultdict(set)
    samples = {}
    for name in root.weights:
        if found := LAYER.match(name):
            numbers[found["stack"]].add(int(found["number"]))
            samples[found["stack"]] = name, found["number"]
    keys: dict[str, str | None] = dict(_counting_keys(root, samples))
    key = key_stating(root.config, "num_hidden_layers")
    if not keys and (key or root.architecture.derived_layer_lists):
        decoders = [stack for stack in numbers if drafts.DECODER_LAYER.fullmatch(f"{stack}.0.")]
        keys = dict.fromkeys(decoders, key) if len(decoders) == 1 else {}
    if not keys:
        raise RefusedError("keep_layers: found no list of layers that the config counts. Use drop and rename instead.")
    if len(set(keys.values())) > 1 or root.setting("is_encoder_decoder"):
        raise RefusedError(
            f"keep_layers: the model has several lists of layers ({some(keys)}). Use drop, rename and with_config."
        )
    key = next(iter(keys.values()))
    stacks = {stack: numbers[stack] for stack in keys}
    stated: Any = key and root.modules.stated(key)
    return Layers(stacks, key, stated if is_size(stated) else 1 + max(map(max, stacks.values())))


def _counting_keys(root: Component, samples: Mapping[str, tuple[str, str]]) -> Iterator[tuple[str, str]]:
    """Pairs each layer list, such as `model.layers`, with the config key that counts it: `num_hidden_layers`."""
    modules = root.modules
    path = language_path(root.config)
    for stack, (name, number) in samples.items():
        loaded = modules.short_name(modules.loaded(name).names[0]).partition(f".{number}.")[0]
        key = modules.config_key(modules.facts.stacks.get(loaded, ""))
        if key and key.startswith(path) and "." not in key.removeprefix(path):
            yield stack, key


def _checked(indices: Any, layers: Layers) -> list[int]:
    is_list = isinstance(indices, Iterable) and not isinstance(indices, str | bytes)
    listed = list(islice(indices, MOST_LAYERS + 1)) if is_list else []
    if not listed or not all(map(is_whole, listed)):
        raise RefusedError(f"keep_layers: expected the numbers of layers, such as range(12), found {indices!r:.200}.")
    count = layers.count
    if outside := some(str(index) for index in listed if not -count <= index < count):
        raise RefusedError(f"keep_layers: the model has layers 0 to {count - 1}, and no layer {outside}.")
    if len(listed) > MOST_LAYERS:
        raise RefusedError(f"keep_layers: the limit is {MOST_LAYERS} layers.")
    picked = [int(index) % count for index in listed]
    present = set().union(*layers.stacks.values())
    if empty := some(str(index) for index in dict.fromkeys(picked) if index not in present):
        raise RefusedError(f"keep_layers: there is no tensor of layer {empty}. Is a shard missing?")
    return picked


def _config_after(root: Component, layers: Layers, picked: Sequence[int]) -> tuple[Config, list[str]]:
    """The config for the new order of layers, and the names of the settings that changed."""
    config = root.config or {}
    section = sections(config)[-1]
    architecture = architecture_of(root.modules.language_type, {})
    changes = LayerSettings(section, architecture, layers.count, picked).changes()
    for name, value in changes.items():
        config = with_stated_setting(config, name, value)
    if layers.key:
        config = with_dotted(config, layers.key, len(picked))
    return config, [name for name, value in sections(config)[-1].items() if value != section.get(name)]


def _renumbered_copy(files: Mapping[str, ByteSource], root: Component) -> dict[str, ByteSource]:
    """ModelOpt's hf_quant_config.json, with `exclude_modules` updated for layers that were renumbered."""
    if _MODELOPT_COPY not in files:
        return {}
    copy = read_object(files[_MODELOPT_COPY])
    section = copy.get("quantization")
    if not isinstance(section, dict):
        return {}
    if section.get("quantized_layers"):
        raise RefusedError(f"keep_layers: {_MODELOPT_COPY} gives each layer its own format. Dequantize first.")
    kept = without_numbered(map(str, section.get("exclude_modules") or ()))
    excluded = list(dict.fromkeys([*kept, *root.dense_modules()]))
    changed = copy | {"quantization": section | {"exclude_modules": excluded}}
    return {_MODELOPT_COPY: json_source(changed, _MODELOPT_COPY)}
