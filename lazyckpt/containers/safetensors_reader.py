"""Indexes safetensors files: one file, or the shards of a folder."""

from collections.abc import Sequence
from functools import partial

from lazyckpt.containers.folder_model import Found, assemble, read_folder
from lazyckpt.containers.safetensors_header import read_header
from lazyckpt.containers.safetensors_seal import SEAL_KEY
from lazyckpt.containers.weight_sets import WeightSet, find_weight_set, merge_shards
from lazyckpt.graph.model import ROOT, Component, Model, key_of
from lazyckpt.storage.folder import Folder
from lazyckpt.storage.locate import is_index

EXTENSION = ".safetensors"
PROVENANCE_KEY = "lazyckpt"


def read(folder: Folder, entry: str | None) -> Model | None:
    if entry is None or is_index(entry):
        return read_folder(folder, partial(read_component, root_index=entry))
    return assemble(folder, {ROOT: _read_set(folder, ROOT, WeightSet("model", [entry]))})


def read_component(folder: Folder, subfolder: str, names: Sequence[str], root_index: str | None = None) -> Found | None:
    weights = find_weight_set(folder, subfolder, names, EXTENSION, None if subfolder else root_index)
    return _read_set(folder, subfolder, weights) if weights else None


def _read_set(folder: Folder, subfolder: str, weights: WeightSet) -> Found:
    headers = folder.read_each(weights.files, read_header)
    notes: list[str] = []
    tensors = merge_shards(weights, [header.tensors for header in headers], folder.label, notes.append)
    metadata = {
        key: value
        for header in headers
        for key, value in header.metadata.items()
        if key not in (PROVENANCE_KEY, SEAL_KEY)
    }
    paths = [*weights.files, *([weights.index] if weights.index else [])]
    files = {path.removeprefix(key_of(subfolder, "")): folder.file(path) for path in paths}
    return Found(Component(tensors, stem=weights.stem, metadata=metadata, weight_files=files), paths, notes)
