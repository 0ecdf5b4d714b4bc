"""Tells the files of ranks by their names, and refuses a set that has a gap."""

import re
from collections.abc import Collection

from lazyckpt.containers.weight_sets import TORCH_EXTENSIONS, is_trainer_state
from lazyckpt.errors import RefusedError, some
from lazyckpt.storage.folder import Folder

MAX_RANKS = 65_536
LATEST = "latest"

ZERO_FILE = re.compile(
    r"((?P<precision>bf16_|fp16_)?zero_pp_rank_(?P<rank>\d{1,9})_)?"
    r"mp_rank_(?P<slice>\d{1,9})_(?P<kind>model|optim)_states\.pt"
)
FSDP_FILE = re.compile(r"(?P<kind>model|optim|extra_state)_world_size_(?P<count>\d{1,9})_rank_(?P<rank>\d{1,9})\.pt")
CONSOLIDATED_FILE = re.compile(r"consolidated\.(?P<rank>\d{1,9})\.(pth|pt)")


def is_zero(folder: Folder) -> bool:
    """Whether the folder is a DeepSpeed ZeRO checkpoint, or holds some, with no gathered weights beside them."""
    matches = (ZERO_FILE.fullmatch(path.split("/", 1)[-1]) for path in folder.names)
    return any(match and match["rank"] for match in matches) and not any(map(_is_gathered, folder.names))


def _is_gathered(path: str) -> bool:
    """Whether a file in a DeepSpeed ZeRO folder holds full, unpartitioned weights of a model or an adapter."""
    is_weights = "/" not in path and path.endswith((".safetensors", ".nemo", ".gguf", *TORCH_EXTENSIONS))
    return is_weights and not is_trainer_state(path) and not ZERO_FILE.fullmatch(path)


def is_fsdp(folder: Folder) -> bool:
    return any(map(FSDP_FILE.fullmatch, folder.names)) and not _has_whole_model(folder)


def is_consolidated(folder: Folder) -> bool:
    return any(map(CONSOLIDATED_FILE.fullmatch, folder.names)) and not _has_whole_model(folder)


def _has_whole_model(folder: Folder) -> bool:
    """Whether the trainer also saved gathered weights, which transformers would load in place of the ranks."""
    return any(re.fullmatch(r"pytorch_model[^/]*\.bin", path) for path in folder.names)


def in_rank_order(present: Collection[str], template: str, count: int, where: str) -> list[str]:
    """Lists the file names of `count` ranks, in order, from `template`. Refuses missing or extra rank files."""
    if not 0 < count <= MAX_RANKS:
        raise RefusedError(f"{where} claims {count} ranks; the limit is {MAX_RANKS}.")
    paths = [template.format(rank) for rank in range(count)]
    if missing := sorted(set(paths) - set(present)):
        raise RefusedError(f"{where} was saved by {count} ranks, but lacks {some(missing)}. Copy every rank's file.")
    if stale := sorted(set(present) - set(paths)):
        raise RefusedError(f"{where} was saved by {count} ranks, so {some(stale)} is of another save. Remove it.")
    return paths
