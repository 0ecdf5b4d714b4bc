"""Indexes safetensors files: one file, or the shards of a folder."""

from dataclasses import replace

from lazyckpt.containers.folder_model import Found, assemble, with_saved_scaling
from lazyckpt.containers.safetensors_header import read_header
from lazyckpt.containers.safetensors_seal import SEAL_KEY
from lazyckpt.containers.weight_sets import WeightSet, merge_shards
from lazyckpt.model import ROOT, Model, key_of
from lazyckpt.storage.filenames import CHANNEL_SCALING
from lazyckpt.storage.folder import Folder

EXTENSION = ".safetensors"
PROVENANCE_KEY = "lazyckpt"


def read_lone_file(folder: Folder, path: str) -> Model:
    """Opens a single safetensors file as a whole model, reading only its header."""
    model = assemble(folder, {ROOT: read_set(folder, ROOT, WeightSet("model", [path]))})
    # Looking may cost a request, and only a model with the scales of quantized weights can have a record.
    has_scales = any(name.endswith((".weight_scale", ".scales")) for name in model.root.tensors)
    if has_scales and path.startswith("model") and (record := folder.neighbour(CHANNEL_SCALING)):
        root = with_saved_scaling(model.root, record)
        return replace(model, components={ROOT: root}, sources=(*model.sources, record))
    return model


def read_set(folder: Folder, subfolder: str, weights: WeightSet) -> Found:
    """Indexes the safetensors shards of one model or sub-model. lazyckpt's own metadata keys are dropped."""
    headers = folder.read_each(weights.files, read_header)
    notes: list[str] = []
    tensors = merge_shards(weights, [header.tensors for header in headers], folder.label, notes.append)
    metadata = {
        key: value
        for header in headers
        for key, value in header.metadata.items()
        if key not in (PROVENANCE_KEY, SEAL_KEY)
    }
    files = {path.removeprefix(key_of(subfolder, "")): folder.file(path) for path in weights.paths}
    return Found(tensors, weights.paths, notes, weights.stem, metadata, files)
