"""Finds the weights in a .nemo archive, a NeMo folder or a distributed checkpoint."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from posixpath import basename, dirname
from typing import Any

from lazyckpt.containers.folder_model import (
    MANIFEST,
    NEMO_CONFIG,
    Found,
    assemble,
    local_inputs,
    spare_files,
    stray_files,
)
from lazyckpt.containers.members import MemberFolder
from lazyckpt.containers.nemo.megatron_zarr import read_arrays
from lazyckpt.containers.nemo.tar_index import TarIndex, read_tar
from lazyckpt.containers.pytorch.distributed import read_distributed
from lazyckpt.containers.pytorch.files import read_file
from lazyckpt.containers.signatures import DISTRIBUTED_INDEX
from lazyckpt.errors import RefusedError, some
from lazyckpt.graph.node import Node
from lazyckpt.model import ROOT, Component, Model, key_of
from lazyckpt.storage.folder import MAX_FILES, Folder
from lazyckpt.storage.jsonfile import read_object
from lazyckpt.storage.source import ByteSource

_BACKENDS = "metadata.json"
_WEIGHT_FOLDERS = (ROOT, "model_weights", "weights")
_WEIGHT_FILE = re.compile(r"((mp_rank_\d+|tp_rank_\d+_pp_rank_\d+)/)?model_weights\.ckpt")
_MERGE_RANKS = "Have NeMo merge the ranks, by saving the model as a distributed checkpoint or with one rank."


@dataclass(frozen=True)
class Archive:
    """The source .nemo and its index, which writing a modified copy of it needs."""

    source: ByteSource
    size: int
    """The bytes that are carried over: all but an earlier manifest and the closing blocks."""
    original: Component
    """The tensors and config as they were opened."""
    files: Mapping[str, ByteSource]
    """The side files inside the archive."""
    ranks: int


def read_nemo_folder(folder: Folder) -> Model | None:
    """Indexes an unpacked .nemo or a distributed checkpoint. None if the folder is neither."""
    files = _weight_files(folder)
    if len(files) > 1:
        raise RefusedError(f"{folder.label} is split over {len(files)} ranks ({some(files)}). {_MERGE_RANKS}")
    found = _find_weights(folder)
    return _assemble(folder, found) if found else None


def read_archive(folder: Folder, entry: str) -> Model:
    """Indexes the .nemo file `entry`. A card or a licence beside it is a side file too."""
    source = folder.file(entry)
    index = read_tar(source)
    files = _without_enclosing_folder(index.files)
    members = MemberFolder(source.label, folder.origin, files)
    found = _find_weights(members)
    if found is None:
        raise RefusedError(
            f"{source.label} is a tar, but holds no NeMo weights: found {some(members.names) or 'nothing'}. "
            "Unpack it, and open what is inside."
        )
    model = _assemble(members, found, is_archive=True)
    others = [name for name in folder.names if name not in (entry, MANIFEST)]
    strays = stray_files(folder, others)
    beside = {name: folder.file(name) for name in others if name not in strays}
    shadowed = {name: f"{entry} holds a file of the same name" for name in beside if name in files}
    notes = list(model.notes)
    if index.replaced:
        notes.append(f"{source.label} holds {some(index.replaced)} more than once; the last counts.")
    return replace(
        model,
        files={**model.files, **{name: file for name, file in beside.items() if name not in shadowed}},
        left_behind={
            **model.left_behind,
            **strays,
            **shadowed,
            **dict.fromkeys(index.links, "it is a link, not a file"),
        },
        spare_files={**spare_files(folder, strays), **model.spare_files},
        sources=(source, *beside.values()),
        local_inputs=local_inputs(folder, [source, *beside.values()]),
        notes=tuple(notes),
        container=Archive(source, _carried_bytes(index), model.root, model.files, len(_weight_files(members))),
    )


def refuse_unmerged_ranks(model: Model) -> None:
    """Refuses to convert a .nemo with several model-parallel ranks, whose slices would pass for whole tensors."""
    archive = model.container
    if isinstance(archive, Archive) and archive.ranks > 1:
        raise RefusedError(
            f"{archive.source.label} is split over {archive.ranks} ranks, so it can only be written as a .nemo. "
            f"{_MERGE_RANKS}"
        )


def _without_enclosing_folder(files: Mapping[str, ByteSource]) -> Mapping[str, ByteSource]:
    """An archive's files without the one top folder that some archives put around everything."""
    homes = [dirname(path) for path in files if basename(path) == NEMO_CONFIG]
    if len(homes) != 1:
        return files
    prefix = f"{homes[0]}/"
    if not all(path.startswith(prefix) or path == MANIFEST for path in files):
        return files
    return {path.removeprefix(prefix): file for path, file in files.items()}


def _carried_bytes(index: TarIndex) -> int:
    last_path, last_start = index.last
    return last_start if last_path == MANIFEST else index.end


def _assemble(folder: Folder, found: Found, *, is_archive: bool = False) -> Model:
    """Builds a NeMo model from its tensors and files. Refuses it if rank files that the config implies are missing."""
    model = assemble(folder, {ROOT: found}, is_archive=is_archive)
    sizes = [model.root.setting(f"{kind}_model_parallel_size") for kind in ("tensor", "pipeline")]
    expected = math.prod(size for size in sizes if type(size) is int and 0 < size < MAX_FILES)
    ranks = [path for path in _weight_files(folder) if dirname(path)]
    if 0 < len(ranks) < expected:
        raise RefusedError(f"{folder.label} is configured for {expected} ranks, but holds only {some(ranks)}.")
    return model


def _weight_files(folder: Folder) -> list[str]:
    return [path for path in folder.names if _WEIGHT_FILE.fullmatch(path)]


def _find_weights(folder: Folder) -> Found | None:
    """Indexes a NeMo folder's weights: its distributed checkpoint, or else its `model_weights.ckpt` files."""
    candidates = (_read_sharded(folder, subfolder) for subfolder in _WEIGHT_FOLDERS)
    distributed = next(filter(None, candidates), None)
    paths = _weight_files(folder)
    whole_beside_ranks = len(paths) > 1 and not all(map(dirname, paths))
    if (distributed and paths) or whole_beside_ranks:
        raise RefusedError(
            f"{folder.label} holds {some(paths)} beside other weights, so one is stale. Remove that one."
        )
    if distributed or not paths:
        return distributed
    return _read_ranks(folder, paths)


def _read_ranks(folder: Folder, paths: list[str]) -> Found:
    """Reads `model_weights.ckpt` files. If there are several, tensor names get their rank's folder as a prefix."""
    tensors: dict[str, Node] = {}
    notes = []
    for path, rank in zip(paths, folder.read_each(paths, read_file), strict=True):
        prefix = f"{dirname(path)}." if len(paths) > 1 else ""
        tensors |= {prefix + name: node for name, node in rank.tensors.items()}
        notes += rank.notes
    if not tensors:
        raise RefusedError(f"{folder.label}: {paths[0]} holds no tensors.")
    if len(paths) > 1:
        notes.append(f"The weights are split over {len(paths)} ranks, and each rank's part is a tensor of its own.")
    return Found(tensors, paths, notes)


def _read_backends(folder: Folder, path: str) -> Mapping[str, Any]:
    """Reads the backend from Megatron's `metadata.json`. Other tools' files of this name are ignored."""
    try:
        return read_object(folder.file(path))
    except RefusedError:
        if key_of(dirname(path), "common.pt") in folder.names:
            raise
        return {}


def _read_sharded(folder: Folder, subfolder: str) -> Found | None:
    """The distributed checkpoint in `subfolder`, in the backend that Megatron's `metadata.json` names."""
    path = key_of(subfolder, _BACKENDS)
    present = set(folder.names)
    backends = _read_backends(folder, path) if path in present else {}
    backend = backends.get("sharded_backend")
    version = backends.get("sharded_backend_version")
    if backend is not None and (backend not in ("torch_dist", "zarr") or version not in (None, 1)):
        raise RefusedError(
            f"{folder.file(path).label} names the backend {backend!r}, version {version!r}. "
            "lazyckpt reads version 1 of torch_dist and zarr: save it again as one of those."
        )
    if backend == "zarr":
        found = read_arrays(folder, subfolder)
    elif key_of(subfolder, DISTRIBUTED_INDEX) in present:
        found = read_distributed(folder, subfolder)
    elif backend or any(name.endswith(".distcp") and dirname(name) == subfolder for name in folder.names):
        raise RefusedError(
            f"{folder.label} lacks {key_of(subfolder, DISTRIBUTED_INDEX)}, which a distributed checkpoint gets last. "
            "Its save did not finish or used no collectives, or it was copied without its hidden files."
        )
    else:
        return None
    return replace(found, paths=[*found.paths, path]) if backend else found
