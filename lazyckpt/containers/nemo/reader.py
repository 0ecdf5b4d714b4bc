"""Finds the weights in a .nemo archive, a NeMo folder or a distributed checkpoint."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from posixpath import dirname
from typing import Any

from lazyckpt.containers.folder_model import MANIFEST, NEMO_CONFIG, Found, assemble, local_inputs
from lazyckpt.containers.members import MemberFolder
from lazyckpt.containers.nemo.megatron_zarr import read_arrays
from lazyckpt.containers.nemo.tar_index import read_tar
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
    """What it takes to write a .nemo again."""

    source: ByteSource
    size: int
    """The bytes that are carried over: all but an earlier manifest and the closing blocks."""
    original: Component
    files: Mapping[str, ByteSource]
    ranks: int


def read_nemo_folder(folder: Folder) -> Model | None:
    if len(files := _weight_files(folder)) > 1:
        raise RefusedError(f"{folder.label} is split over {len(files)} ranks ({some(files)}). {_MERGE_RANKS}")
    found = _find_weights(folder)
    return _assemble(folder, found) if found else None


def read_archive(folder: Folder, entry: str) -> Model:
    """The folder's other files are side files too, as a Hub repo's model card is."""
    source = folder.file(entry)
    index = read_tar(source)
    homes = [dirname(path) for path in index.files if path.rpartition("/")[2] == NEMO_CONFIG]
    inside_one_folder = len(homes) == 1 and all(
        path.startswith(f"{homes[0]}/") for path in index.files.keys() - {MANIFEST}
    )
    files = {path.removeprefix(f"{homes[0]}/" if inside_one_folder else ""): file for path, file in index.files.items()}
    members = MemberFolder(source.label, folder.origin, files)
    if (found := _find_weights(members)) is None:
        raise RefusedError(
            f"{source.label} is a tar, but holds no NeMo weights: found {some(members.names) or 'nothing'}. "
            "Unpack it, and open what is inside."
        )
    model = _assemble(members, found)
    beside = {name: folder.file(name) for name in folder.names if name not in (entry, MANIFEST)}
    shadowed = {name: f"{entry} holds a file of the same name" for name in beside if name in files}
    replaced = (
        [f"{source.label} holds {some(index.replaced)} more than once; the last counts."] if index.replaced else []
    )
    size = index.last[1] if index.last[0] == MANIFEST else index.end
    return replace(
        model,
        files={**model.files, **{name: file for name, file in beside.items() if name not in shadowed}},
        left_behind={**model.left_behind, **shadowed, **dict.fromkeys(index.links, "it is a link, not a file")},
        sources=(source, *beside.values()),
        local_inputs=local_inputs(folder, [source, *beside.values()]),
        notes=(*model.notes, *replaced),
        container=Archive(source, size, model.root, model.files, len(_weight_files(members))),
    )


def refuse_unmerged_ranks(model: Model) -> None:
    if isinstance(archive := model.container, Archive) and archive.ranks > 1:
        raise RefusedError(
            f"{archive.source.label} is split over {archive.ranks} ranks, so it can only be written as a .nemo. "
            f"{_MERGE_RANKS}"
        )


def _assemble(folder: Folder, found: Found) -> Model:
    model = assemble(folder, {ROOT: found})
    sizes = [model.root.setting(f"{kind}_model_parallel_size") for kind in ("tensor", "pipeline")]
    expected = math.prod(size for size in sizes if type(size) is int and 0 < size < MAX_FILES)
    ranks = [path for path in _weight_files(folder) if dirname(path)]
    if 0 < len(ranks) < expected:
        raise RefusedError(f"{folder.label} is configured for {expected} ranks, but holds only {some(ranks)}.")
    return model


def _weight_files(folder: Folder) -> list[str]:
    return [path for path in folder.names if _WEIGHT_FILE.fullmatch(path)]


def _find_weights(folder: Folder) -> Found | None:
    distributed = next(filter(None, (_read_sharded(folder, subfolder) for subfolder in _WEIGHT_FOLDERS)), None)
    paths = _weight_files(folder)
    if (distributed and paths) or (len(paths) > 1 and not all(map(dirname, paths))):
        raise RefusedError(
            f"{folder.label} holds {some(paths)} beside other weights, so one is stale. Remove that one."
        )
    if distributed or not paths:
        return distributed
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
    """Other tools write files of this name too, so it has to be valid only beside one of Megatron's."""
    try:
        return read_object(folder.file(path))
    except RefusedError:
        if key_of(dirname(path), "common.pt") in folder.names:
            raise
        return {}


def _read_sharded(folder: Folder, subfolder: str) -> Found | None:
    path, present = key_of(subfolder, _BACKENDS), set(folder.names)
    backends = _read_backends(folder, path) if path in present else {}
    backend, version = backends.get("sharded_backend"), backends.get("sharded_backend_version")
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
