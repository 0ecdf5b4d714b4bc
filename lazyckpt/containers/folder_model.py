"""Sorts a folder's files into components, side files and other copies of the weights."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TypeAlias

from lazyckpt.architectures.modules import Modules
from lazyckpt.containers.checks import MAX_TENSORS
from lazyckpt.containers.opened_paths import opened_settings
from lazyckpt.containers.own_files import declared_folders, is_run_folder, own_files
from lazyckpt.containers.weight_sets import ADAPTER_STEM, is_shard, stem_of
from lazyckpt.errors import RefusedError, some
from lazyckpt.formats.reading import as_stored
from lazyckpt.graph.node import Node
from lazyckpt.hazards import Hazard, Risk
from lazyckpt.model import ROOT, Component, Config, Model, key_of
from lazyckpt.model.redaction import Redactor
from lazyckpt.model.ties import Ties
from lazyckpt.storage import filenames
from lazyckpt.storage.folder import Folder
from lazyckpt.storage.jsonfile import read_object
from lazyckpt.storage.local.reading import LocalFile
from lazyckpt.storage.source import ByteSource, MemorySource

MANIFEST = filenames.MANIFEST
NEMO_CONFIG = "model_config.yaml"
NOT_OF_THE_MODEL = "it is no part of the model, and copy (--copy) does not name it"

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
# What a trainer saves in order to resume. Most are pickles, and their arguments may hold a token or private paths.
_TRAINER_STATE = re.compile(
    r"(training_args|optimizer|scheduler|scaler|sampler|rng_state|random_states)(_\d+)?\.(bin|pt|pth|pkl|safetensors)"
)


@dataclass(frozen=True)
class Found:
    """The result of indexing one folder's weight files: the lazy tensors by name, the files' paths and metadata."""

    tensors: Mapping[str, Node]
    paths: Sequence[str]
    notes: Sequence[str] = ()
    stem: str = "model"
    metadata: Mapping[str, str] = field(default_factory=dict)
    weight_files: Mapping[str, ByteSource] = field(default_factory=dict)


ComponentReader: TypeAlias = Callable[[Folder, str, Sequence[str]], Found | None]
"""A function that indexes the weights in a subfolder, given its path and the names of its files."""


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
        if (
            "config.json" in names
            and _may_be_component(folder, subfolder)
            and (part := read_component(folder, subfolder, names))
        ):
            found[subfolder] = part
    return assemble(folder, found) if found else None


def _may_be_component(folder: Folder, subfolder: str) -> bool:
    """Whether a subfolder may hold part of the model. A symlinked one must be listed in the model's configs."""
    if not subfolder or _COPY_FOLDER.match(subfolder) or is_run_folder(subfolder):
        return False
    return not folder.file(key_of(subfolder, "config.json")).links_outside or subfolder in declared_folders(folder)


def assemble(folder: Folder, found: Mapping[str, Found], *, is_archive: bool = False) -> Model:
    """Builds a `Model` from indexed tensors: reads the configs, and decides which other files go to the output.

    With `is_archive`, the folder is the inside of a .nemo, so no file in it is dropped as unrelated to the model.
    """
    present = set(folder.names)
    components = {ROOT: Component()}
    used = [path for part in found.values() for path in part.paths]
    notes = [note for part in found.values() for note in part.notes]
    linked_configs = []
    for subfolder, part in found.items():
        config_name = _config_name(subfolder, part.stem, present)
        config_file = None
        if config_name:
            used.append(key_of(subfolder, config_name))
            config_file = folder.file(used[-1])
            if config_file.links_outside:
                linked_configs.append(used[-1])
        components[subfolder] = _component(part, config_name or _CONFIGS[0], config_file, notes.append)
        for name in (filenames.CHANNEL_SCALING, filenames.UNDONE_SCALING):
            if (path := key_of(subfolder, name)) in present and part.stem != ADAPTER_STEM:
                used.append(path)
                is_undone = name == filenames.UNDONE_SCALING
                components[subfolder] = with_saved_scaling(
                    components[subfolder], folder.file(path), is_undone=is_undone
                )
    if (count := sum(len(component.tensors) for component in components.values())) > MAX_TENSORS:
        raise RefusedError(f"{folder.label} holds {count} tensors; the limit is {MAX_TENSORS}.")

    others = sorted(present - {*used, MANIFEST})
    left_behind = {path: reason for path in others if (reason := _reason_to_leave(path, found))}
    if not is_archive:
        left_behind |= stray_files(folder, [path for path in others if path not in left_behind], found)
    files = {path: folder.file(path) for path in others if path not in left_behind}
    hazards: list[Hazard] = []
    code = [file for path, file in files.items() if path.endswith(".py")]
    for subfolder in found:
        components[subfolder] = _without_paths(components[subfolder], subfolder, code, notes, hazards)
    sources = (*map(folder.file, used), *files.values())
    model = Model(
        components,
        files,
        left_behind,
        spare_files=spare_files(folder, left_behind),
        origin=folder.origin,
        sources=sources,
        local_inputs=local_inputs(folder, sources),
        hazards=tuple(hazards),
        linked_configs=tuple(linked_configs),
        source_bytes=sum(node.nbytes for part in components.values() for node in part.tensors.values()),
        notes=tuple(notes),
    )
    return replace(model, source_keys=tuple(key for key, _ in model.items()))


def with_saved_scaling(component: Component, record: ByteSource, *, is_undone: bool = False) -> Component:
    """Gives a component the saved record of how its channels are scaled, or were before it was decoded."""
    from lazyckpt.model.channel_scaling import read_scaling  # Here, so that other jobs start sooner.

    scaling = read_scaling(record)
    return replace(component, undone_scaling=scaling) if is_undone else replace(component, scaling=scaling)


def stray_files(folder: Folder, paths: Collection[str], components: Collection[str] = ()) -> dict[str, str]:
    """The files among `paths` that do not belong to the model, each with the reason to leave it behind."""
    own = own_files(folder, paths, components)
    return {path: NOT_OF_THE_MODEL for path in paths if path not in own}


def spare_files(folder: Folder, paths: Iterable[str]) -> dict[str, Callable[[], ByteSource]]:
    """Maps each file that the output leaves out to a function that opens it, in case the user asks to copy it."""
    return {path: partial(folder.file, path) for path in paths}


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
    """The name of a component's config: `params.json` for Mistral's own weight files, if both kinds are there."""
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


def _without_paths(
    component: Component, subfolder: str, code: Sequence[ByteSource], notes: list[str], hazards: list[Hazard]
) -> Component:
    """Removes local paths from a component's config and metadata. Adds a hazard for any that a loader needs."""
    redactor = Redactor()
    config = redactor.data(component.config)
    file = component.config_file
    if redactor.changed and file and component.config_name in _YAML_CONFIGS:
        # As text, which keeps its comments and interpolations.
        text = redactor.text(file.read(0, file.size).decode(errors="surrogateescape"), redactor.changed.values())
        file = MemorySource(text.encode(errors="surrogateescape"), file.label)
        component = replace(component, config=_read_config(component.config_name, file), config_file=file)
    elif redactor.changed:
        component = component.with_config(config)
    for key in opened_settings(redactor.changed, code):
        setting = key_of(subfolder, key)
        cause = f"{key} in {key_of(subfolder, component.config_name)} was a local path, which no output carries."
        remedy = f"Name that model's repo, or its path again, with with_config (--set {setting}=...)."
        hazards.append(Hazard(Risk.UNLOADABLE, cause, remedy, setting=setting))
    if (metadata := redactor.metadata(component.metadata)) != component.metadata:
        component = replace(component, metadata=metadata, weight_files={})
    if redactor.changed:
        notes.append(f"Local paths and logins are taken out of {some(redactor.changed, 6)}.")
    return component


def _tied_twin(tensors: Mapping[str, Node], config: Config) -> str | None:
    """The name of the embedding whose storage `lm_head.weight` shares, if the config ties the two.

    Unless the config itself says that they are tied, a loader may not tie them, so both stay.
    """
    if _HEAD not in tensors or config.get("tie_word_embeddings") is not True:
        return None
    if not Ties(config, Modules(config), tensors).is_tied:  # Some model types heed only the flag in `text_config`.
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
