"""Sorts a folder's files into components, side files and other copies of the weights."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeAlias

from lazyckpt.containers.checks import MAX_TENSORS
from lazyckpt.containers.weight_sets import is_shard, stem_of
from lazyckpt.errors import RefusedError
from lazyckpt.formats.reading import as_stored
from lazyckpt.graph.node import Node
from lazyckpt.model import ROOT, Component, Config, Model, key_of
from lazyckpt.storage.folder import Folder
from lazyckpt.storage.jsonfile import read_object
from lazyckpt.storage.local import LocalFile
from lazyckpt.storage.source import ByteSource

MANIFEST = "lazyckpt.json"
NEMO_CONFIG = "model_config.yaml"

_CONFIGS = ("config.json", "params.json")
_YAML_CONFIGS = (NEMO_CONFIG, "context/model.yaml")
_HEAD = "lm_head.weight"
# Folders that by convention repeat the model in another form.
_COPY_FOLDER = re.compile(r"(original|onnx|openvino|metal|coreml|checkpoint-\d+|global_step\d+|last-checkpoint)(/|$)")
_ANY_WEIGHTS = re.compile(
    r".*\.(safetensors|bin|pt|pth|ckpt|h5|msgpack|ot|onnx|onnx_data|onnx\.data|gguf|tflite|nemo|distcp|mlmodel)"
    r"(\.index(\.\w+)?\.json)?"
)
# Beside a component, only these are copies of it: `mm_projector.bin` is a side file.
_WHOLE_MODEL = re.compile(
    r".*\.(safetensors|gguf|tflite|nemo|onnx|onnx_data)(\.index(\.\w+)?\.json)?"
    r"|((pytorch|tf|flax|rust|openvino|adapter|diffusion_pytorch|diffusion_flax)_model|model|consolidated|optimizer)\b.*"
)
# What a trainer saves in order to resume. These are pickles, and their arguments may hold a token or private paths.
_TRAINER_STATE = re.compile(
    r"(training_args|optimizer|scheduler|scaler|sampler|rng_state|random_states)(_\d+)?\.(bin|pt|pth|pkl)"
)


@dataclass(frozen=True)
class Found:
    """The tensors of one folder as they are stored, and the files that they were read from."""

    tensors: Mapping[str, Node]
    paths: Sequence[str]
    notes: Sequence[str] = ()
    stem: str = "model"
    metadata: Mapping[str, str] = field(default_factory=dict)
    weight_files: Mapping[str, ByteSource] = field(default_factory=dict)


ComponentReader: TypeAlias = Callable[[Folder, str, Sequence[str]], Found | None]
"""Given a subfolder and the names of the files directly in it, reads its weights if it has any."""


def read_folder(folder: Folder, read_component: ComponentReader) -> Model | None:
    listing: defaultdict[str, list[str]] = defaultdict(list)
    for path in folder.names:
        subfolder, _, name = path.rpartition("/")
        listing[subfolder].append(name)

    found = {}
    if root := read_component(folder, ROOT, listing[ROOT]):
        found[ROOT] = root
    elif "model_index.json" not in listing[ROOT]:
        return None
    for subfolder, names in sorted(listing.items()):
        eligible = subfolder and "config.json" in names and not _COPY_FOLDER.match(subfolder)
        if eligible and (part := read_component(folder, subfolder, names)):
            found[subfolder] = part
    return assemble(folder, found) if found else None


def assemble(folder: Folder, found: Mapping[str, Found]) -> Model:
    """Gives each component its config, and accounts for every other file in the folder."""
    present = set(folder.names)
    components = {ROOT: Component()}
    used = [path for part in found.values() for path in part.paths]
    notes = [note for part in found.values() for note in part.notes]
    for subfolder, part in found.items():
        config_name = _config_name(subfolder, part.stem, present)
        config_file = None
        if config_name:
            used.append(key_of(subfolder, config_name))
            config_file = folder.file(used[-1])
        components[subfolder] = _component(part, config_name or _CONFIGS[0], config_file, notes.append)
    if (count := sum(len(component.tensors) for component in components.values())) > MAX_TENSORS:
        raise RefusedError(f"{folder.label} holds {count} tensors; the limit is {MAX_TENSORS}.")

    others = sorted(present - {*used, MANIFEST})
    left_behind = {path: reason for path in others if (reason := _reason_to_leave(path, found))}
    files = {path: folder.file(path) for path in others if path not in left_behind}
    sources = (*map(folder.file, used), *files.values())
    model = Model(
        components,
        files,
        left_behind,
        folder.origin,
        sources,
        local_inputs(folder, sources),
        source_bytes=sum(node.nbytes for part in components.values() for node in part.tensors.values()),
        notes=tuple(notes),
    )
    return replace(model, source_keys=tuple(key for key, _ in model.items()))


def local_file_paths(sources: Iterable[ByteSource]) -> set[Path]:
    return {source.path.resolve() for source in sources if isinstance(source, LocalFile)}


def local_inputs(folder: Folder, sources: Iterable[ByteSource]) -> tuple[Path, ...]:
    inputs = local_file_paths(sources)
    if root := folder.local_path:  # Links may lead out of the folder, as a Hub cache's do.
        inputs = {root, *(path for path in inputs if not path.is_relative_to(root))}
    return tuple(sorted(inputs))


def is_in_copy_folder(path: str) -> bool:
    """Whether a file lies in a folder that by convention repeats the model, such as `checkpoint-500`."""
    return _COPY_FOLDER.match(path) is not None


def _read_config(name: str, file: ByteSource) -> Config:
    if name not in _YAML_CONFIGS:
        return read_object(file)
    from lazyckpt.containers.yamlfile import read_yaml

    return read_yaml(file)


def _config_name(subfolder: str, stem: str, present: Collection[str]) -> str | None:
    """Mistral's `params.json` goes with its own weight files, where a folder holds both kinds."""
    json_names = reversed(_CONFIGS) if stem == "consolidated" else _CONFIGS
    return next((name for name in (*json_names, *_YAML_CONFIGS) if key_of(subfolder, name) in present), None)


def _component(part: Found, config_name: str, config_file: ByteSource | None, note: Callable[[str], None]) -> Component:
    config = None if config_file is None else _read_config(config_name, config_file)
    tensors = part.tensors
    weight_files = part.weight_files
    if config_name not in _YAML_CONFIGS and (twin := _tied_twin(tensors, config or {})):
        note(f"{_HEAD} shares its storage with {twin}, and the config ties them, so it is stored once.")
        tensors = {name: node for name, node in tensors.items() if name != _HEAD}
        weight_files = {}
    component = as_stored(tensors, config, config_name, part.metadata)
    return replace(component, stem=part.stem, config_file=config_file, weight_files=weight_files)


def _tied_twin(tensors: Mapping[str, Node], config: Config) -> str | None:
    """A torch file lists a tied weight under both names. As in `save_pretrained`, only the embedding's is kept.

    Unless the config itself says that they are tied, a loader may not tie them, so both stay.
    """
    if _HEAD not in tensors or config.get("tie_word_embeddings") is not True:
        return None
    return next((name for name, node in tensors.items() if node is tensors[_HEAD] and name != _HEAD), None)


def _reason_to_leave(path: str, found: Mapping[str, Found]) -> str | None:
    subfolder, _, name = path.rpartition("/")
    beside_weights = subfolder in found or subfolder == ROOT
    if _TRAINER_STATE.fullmatch(name):
        return "it is a trainer's state, and no part of the model"
    if name == "adapter_config.json" and subfolder in found and found[subfolder].stem != "adapter_model":
        return "it belongs to an adapter that was not merged"
    if subfolder in found and name.endswith(".safetensors") and not stem_of(name) and not is_shard(name):
        return None  # An addition to the model, such as value_head.safetensors, and no copy of it.
    if _ANY_WEIGHTS.fullmatch(name) and (_COPY_FOLDER.match(path) or (beside_weights and _WHOLE_MODEL.fullmatch(name))):
        return "it is not part of the weights that were opened"
    return None
