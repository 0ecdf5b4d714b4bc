"""Works out which container a file or folder is. Each reader but the safetensors one is imported when needed."""

import re
from collections.abc import Sequence
from functools import partial

from lazyckpt.containers import safetensors_reader
from lazyckpt.containers.folder_model import Found, assemble, read_folder
from lazyckpt.containers.safetensors_reader import EXTENSION
from lazyckpt.containers.signatures import DISTRIBUTED_INDEX, SIGNATURE_BYTES, ZARR_METADATA, Kind, kind_of
from lazyckpt.containers.weight_sets import (
    ADAPTER_STEM,
    TORCH_EXTENSIONS,
    WeightSet,
    find_torch_set,
    find_weight_set,
    is_shard,
    stem_of,
)
from lazyckpt.errors import RefusedError, some
from lazyckpt.model import ROOT, Model
from lazyckpt.storage.folder import Folder
from lazyckpt.storage.jsonfile import refuse_placeholder
from lazyckpt.storage.locate import is_index
from lazyckpt.storage.source import ByteSource

_NEMO_OR_DISTRIBUTED = re.compile(
    r"(model_weights/|weights/)?(\.metadata|metadata\.json|[^/]*\.distcp)|([^/]*rank[^/]*/)?model_weights\.ckpt"
)
# For a folder in which nothing was found: a file in it, and what that suggests.
_HINTS = (
    (r"(.*/)?\w*zero_pp_rank_\d+.*", "DeepSpeed ZeRO shards need merging: run the zero_to_fp32.py saved with them."),
    (
        r"(.*/)?mp_rank_\d+[^/]*/model_optim_rng\.pt",
        "Open a lone rank's file by its own path. For several, have Megatron save with --ckpt-format torch_dist.",
    ),
    (r"[^/]*\.nemo", "Open one .nemo file by its own path."),
    (r"(?P<folder>.*)/(\.metadata|[^/]*\.(safetensors|distcp)|pytorch_model\.bin)", "Try its subfolder {folder}."),
)


def read_model(folder: Folder, entry: str | None) -> Model:
    """Indexes a folder, or the one file `entry` in it."""
    if entry is not None and not is_index(entry):
        return _read_file(folder, entry)
    model = _read_special_folder(folder) if entry is None else None
    if model := model or read_folder(folder, partial(_read_component, root_index=entry)):
        return model
    matches = ((re.fullmatch(pattern, name), hint) for pattern, hint in _HINTS for name in folder.names)
    hint = next((f" {hint.format_map(match.groupdict())}" for match, hint in matches if match), "")
    raise RefusedError(
        f"{folder.label} holds no weights that lazyckpt reads: found {some(folder.names) or 'nothing'}.{hint}"
    )


def kind_of_file(source: ByteSource) -> Kind | None:
    return kind_of(source.read(0, min(source.size, SIGNATURE_BYTES)))


def is_zarr_store(folder: Folder) -> bool:
    """Also one that has arrays, but no root yet."""
    if ZARR_METADATA in folder.names:
        return True
    return all("/" in name for name in folder.names) and any(
        name.partition("/")[2] == ZARR_METADATA and not name.partition("/")[0].endswith(".zarr")
        for name in folder.names
    )


def _read_file(folder: Folder, entry: str) -> Model:
    source, alone = folder.file(entry), WeightSet("model", [entry])
    if entry.endswith(EXTENSION):  # Trusting the name at first saves a request.
        try:
            return assemble(folder, {ROOT: safetensors_reader.read_set(folder, ROOT, alone)})
        except RefusedError:
            if kind_of_file(source) in (None, Kind.SAFETENSORS):
                raise
    if entry.endswith(".distcp") or entry in (DISTRIBUTED_INDEX, ZARR_METADATA):
        raise RefusedError(f"{source.label} is one file of a checkpoint. Open its folder.")
    match kind_of(start := source.read(0, min(source.size, SIGNATURE_BYTES))):
        case Kind.SAFETENSORS:
            return assemble(folder, {ROOT: safetensors_reader.read_set(folder, ROOT, alone)})
        case Kind.ZIP | Kind.LEGACY_TORCH:
            return assemble(folder, {ROOT: _read_torch_set(folder, alone)})
        case Kind.TAR:
            from lazyckpt.containers.nemo.reader import read_archive

            return read_archive(folder, entry)
        case Kind.GZIP:
            raise RefusedError(
                f"{source.label} is compressed with gzip, so it cannot be read in place. "
                f"Run `gzip -dc {entry} > plain-{entry.removesuffix('.gz')}`, and open the result."
            )
        case Kind.PICKLE:
            raise RefusedError(f"{source.label} is a plain pickle. If you trust it, load it and use torch.save.")
    refuse_placeholder(source.label, start)
    raise RefusedError(
        f"{source.label} is not a safetensors, torch or .nemo file: "
        f"{f'it starts with {start[:12]!r}' if start else 'it is empty'}."
    )


def _read_special_folder(folder: Folder) -> Model | None:
    """Files that are named as a model's weights win over these containers. A stray or an adapter does not."""
    top = [name for name in folder.names if "/" not in name]
    named = [name for name in top if _standing(name) == 2 or is_shard(name)]
    if any(name.endswith(EXTENSION) for name in named):
        return None
    if is_zarr_store(folder):
        from lazyckpt.containers.zarr_store.reader import read_store

        return read_store(folder)
    if any(map(_NEMO_OR_DISTRIBUTED.fullmatch, folder.names)):
        from lazyckpt.containers.nemo.reader import read_nemo_folder

        if model := read_nemo_folder(folder):
            return model
    archives = [name for name in top if name.endswith(".nemo")]
    if len(archives) == 1 and not any(name.endswith(TORCH_EXTENSIONS) for name in named):
        return _read_file(folder, archives[0])
    return None


def _read_component(folder: Folder, subfolder: str, names: Sequence[str], root_index: str | None) -> Found | None:
    """Safetensors win, unless they are only an adapter or an extra beside a model in torch files."""
    chosen = None if subfolder else root_index
    weights = find_weight_set(folder, subfolder, names, EXTENSION, chosen)
    standing = -1 if weights is None else _standing(weights.paths[-1])
    rivals = [name for name in names if not name.endswith(EXTENSION) and _standing(name) > standing]
    if torch_weights := find_torch_set(folder, subfolder, [] if weights and chosen else rivals, chosen):
        return _read_torch_set(folder, torch_weights)
    return safetensors_reader.read_set(folder, subfolder, weights) if weights else None


def _standing(path: str) -> int:
    stem = stem_of(path)
    return 2 if stem not in (None, ADAPTER_STEM) else 1 if stem or path.endswith((EXTENSION, ".json")) else 0


def _read_torch_set(folder: Folder, weights: WeightSet) -> Found:
    from lazyckpt.containers.pytorch.files import read_set

    return read_set(folder, weights)
