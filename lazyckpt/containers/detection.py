"""Chooses the reader for a file or a folder, or says why there is none."""

import pkgutil
import re
from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum
from functools import partial

from lazyckpt.containers import safetensors_reader
from lazyckpt.containers.checks import lone_rank_error
from lazyckpt.containers.folder_model import Found, read_folder
from lazyckpt.containers.ranks.names import CONSOLIDATED_FILE, FSDP_FILE, ZERO_FILE
from lazyckpt.containers.readers import FILE_READERS, FOLDER_READERS
from lazyckpt.containers.safetensors_reader import EXTENSION
from lazyckpt.containers.signatures import DISTRIBUTED_INDEX, ZARR_METADATA, Kind, first_bytes, kind_of
from lazyckpt.containers.weight_sets import (
    ADAPTER_STEM,
    TORCH_EXTENSIONS,
    find_torch_set,
    find_weight_set,
    is_shard,
    stem_of,
)
from lazyckpt.errors import RefusedError, some
from lazyckpt.model import Model
from lazyckpt.storage import splits
from lazyckpt.storage.folder import Folder, is_index
from lazyckpt.storage.jsonfile import refuse_placeholder

# For a folder in which nothing was found: a file in it, and what that suggests.
_HINTS = {
    r"(?P<folder>.*)/(\w*zero_pp_rank_|model_world_size_|consolidated\.)\d[^/]*": "Try its subfolder {folder}.",
    r"(.*/)?mp_rank_\d+[^/]*/model_optim_rng\.pt": (
        "Open a lone rank's file by its own path. For several, have Megatron save with --ckpt-format torch_dist."
    ),
    r"[^/]*\.nemo": "Open one .nemo file by its own path.",
    r"(?P<file>.*\.gguf)": "Open one GGUF by its own path, such as {file}.",
    r"(?P<folder>.*)/(\.metadata|[^/]*\.(safetensors|distcp)|pytorch_model\.bin)": "Try its subfolder {folder}.",
}


class _NameMatch(IntEnum):
    """How strongly a file's name says that it holds the folder's model."""

    NONE = 0
    ADAPTER_OR_EXTRA = 1
    MODEL = 2


def read_model(folder: Folder, entry: str | None) -> Model:
    """Opens a checkpoint folder, or its file `entry`, as a lazy model. A shard index opens its whole folder."""
    if entry is not None and not is_index(entry):
        return _read_file(folder, entry)
    if entry is None and (model := _read_other_container(folder)):
        return model
    if model := read_folder(folder, partial(_read_component, root_index=entry)):
        return model
    raise _no_weights(folder)


def _read_file(folder: Folder, entry: str) -> Model:
    source = folder.file(entry)
    if entry.endswith(".distcp") or entry in (DISTRIBUTED_INDEX, ZARR_METADATA):
        raise RefusedError(f"{source.label} is one file of a checkpoint. Open its folder.")
    _refuse_lone_rank(folder, entry)
    if entry.endswith(EXTENSION):  # Trusting the name at first saves a request.
        try:
            return safetensors_reader.read_lone_file(folder, entry)
        except RefusedError:
            if not _is_another_kind(first_bytes(source)):
                raise
    start = first_bytes(source)
    for reader in FILE_READERS:
        if reader.recognises(start):
            model = reader.read(folder, entry)
            if entry.endswith(splits.ENDING):
                return replace(model, companion=partial(folder.neighbour, splits.projector_name(entry)))
            return model
    refuse_placeholder(source.label, start)
    raise _unreadable_file(source.label, entry, start)


def _is_another_kind(start: bytes) -> bool:
    """Whether a file is recognisably something other than safetensors."""
    if kind := kind_of(start):
        return kind is not Kind.SAFETENSORS
    return any(reader.recognises(start) for reader in FILE_READERS)


def _read_other_container(folder: Folder) -> Model | None:
    """Opens a folder as zarr, NeMo, GGUF or per-rank files. None if it holds ordinary weight files, or none.

    Standard names such as `model.safetensors` take priority over those formats. An adapter or an unknown name does not.
    """
    top_level = [name for name in folder.names if "/" not in name]
    model_files = [name for name in top_level if _standing(name) is _NameMatch.MODEL or is_shard(name)]
    if any(name.endswith(EXTENSION) for name in model_files):
        return None
    for recognises, function in FOLDER_READERS:
        model: Model | None = pkgutil.resolve_name(function)(folder) if recognises(folder) else None
        if model:
            return model
    if any(name.endswith(TORCH_EXTENSIONS) for name in model_files):
        return None
    endings = tuple(reader.lone_ending for reader in FILE_READERS if reader.lone_ending)
    candidates = [name for name in top_level if name.endswith(endings)]
    candidates = [name for name in candidates if not splits.is_projector(name)] or candidates
    is_lone = len(set(map(splits.whole_name, candidates))) == 1 and len(set(map(splits.count_in, candidates))) == 1
    return _read_file(folder, candidates[0]) if is_lone else None


def _read_component(folder: Folder, subfolder: str, names: Sequence[str], root_index: str | None) -> Found | None:
    """Indexes one subfolder's weights. It prefers safetensors, unless they are only extras beside a torch model."""
    chosen_index = None if subfolder else root_index
    weights = find_weight_set(folder, subfolder, names, EXTENSION, chosen_index)
    if weights and chosen_index:
        return safetensors_reader.read_set(folder, subfolder, weights)

    rivals = [name for name in names if not name.endswith(EXTENSION)]
    if weights:
        standing = _standing(weights.paths[-1])
        rivals = [name for name in rivals if _standing(name) > standing]
    if torch_weights := find_torch_set(folder, subfolder, rivals, chosen_index):
        from lazyckpt.containers.pytorch.files import read_set

        return read_set(folder, torch_weights)
    return safetensors_reader.read_set(folder, subfolder, weights) if weights else None


def _standing(path: str) -> _NameMatch:
    stem = stem_of(path)
    if stem not in (None, ADAPTER_STEM):
        return _NameMatch.MODEL
    if stem == ADAPTER_STEM or path.endswith((EXTENSION, ".json")):
        return _NameMatch.ADAPTER_OR_EXTRA
    return _NameMatch.NONE


def _unreadable_file(label: str, entry: str, start: bytes) -> RefusedError:
    if kind_of(start) is Kind.GZIP:
        return RefusedError(
            f"{label} is compressed with gzip, so it cannot be read in place. "
            f"Run `gzip -dc {entry} > plain-{entry.removesuffix('.gz')}`, and open the result."
        )
    if kind_of(start) is Kind.PICKLE:
        return RefusedError(f"{label} is a plain pickle. If you trust it, load it and use torch.save.")
    *others, last = (reader.name for reader in FILE_READERS)
    found = f"it starts with {start[:12]!r}" if start else "it is empty"
    return RefusedError(f"{label} is not a {', '.join(others)} or {last} file: {found}.")


def _no_weights(folder: Folder) -> RefusedError:
    message = f"{folder.label} holds no weights that lazyckpt reads: found {some(folder.names) or 'nothing'}."
    for pattern, hint in _HINTS.items():
        for name in folder.names:
            if match := re.fullmatch(pattern, name):
                return RefusedError(f"{message} {hint.format_map(match.groupdict())}")
    return RefusedError(message)


def _refuse_lone_rank(folder: Folder, name: str) -> None:
    """Refuses a file that was opened by its own path, but holds only a part of each tensor."""
    is_part = False
    if zero := ZERO_FILE.fullmatch(name):
        is_part = bool(zero["rank"] or int(zero["slice"]) or folder.neighbour("mp_rank_01_model_states.pt"))
    elif fsdp := FSDP_FILE.fullmatch(name):
        is_part = int(fsdp["count"]) > 1
    elif consolidated := CONSOLIDATED_FILE.fullmatch(name):
        is_part = bool(int(consolidated["rank"]) or folder.neighbour(name.replace("0.", "1.")))
        is_part = is_part or _is_smaller_than_its_params(folder, name)
    if is_part:
        raise lone_rank_error(folder.file(name).label)


def _is_smaller_than_its_params(folder: Folder, name: str) -> bool:
    from lazyckpt.containers.ranks.consolidated import counted_ranks

    return (counted_ranks(folder, name) or 1) > 1
