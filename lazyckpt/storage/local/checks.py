"""Decides whether a local path may receive an output, and where the output is staged."""

import os
import re
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from lazyckpt.errors import RefusedError, some
from lazyckpt.storage import system
from lazyckpt.storage.folder import DISK_FOLDERS, STAGING_SUFFIX, is_clutter, is_file_manager_note
from lazyckpt.storage.sizes import format_size
from lazyckpt.storage.store import OccupiedError

_WEIGHTS = re.compile(r".*\.(safetensors|bin|pt|pth|ckpt|nemo|distcp)")
_DESCRIBES_WEIGHTS = {"config.json", "params.json", "adapter_config.json", ".metadata", "metadata.json"}
_OTHER_WORK = re.compile(rf"checkpoint-\d+|global_step\d+|.+{re.escape(STAGING_SUFFIX)}")
_STANDS_FOR_WEIGHTS = {"lazyckpt.json", "model_index.json"}


def staging_folder(target: Path, *, is_file: bool) -> Path:
    """The temporary folder to write an output in: beside `target`, or inside it if `target` cannot be renamed."""
    inside = target / STAGING_SUFFIX
    if not target.name:
        return inside
    beside = target.with_name(f".{target.name[:200]}{STAGING_SUFFIX}")
    if is_file or not target.is_dir() or beside.exists():
        return beside
    pinned = system.is_mount_point(target) or _holds_working_folder(target) or not os.access(target.parent, os.W_OK)
    return inside if pinned or inside.exists() else beside


def contents(folder: Path) -> list[str]:
    """Lists an existing output folder, without the disk's own folders and lazyckpt's temporary one."""
    return [name for name in os.listdir(folder) if name != STAGING_SUFFIX and name not in DISK_FOLDERS]


def refuse_impossible_names(paths: Iterable[str], label: str) -> None:
    """Refuses relative paths, with `/` between their parts, that no file can have on this system."""
    for path in paths:
        if fault := system.name_fault(path):
            raise RefusedError(f"Cannot write {path} for {label}: {fault}. Rename it, or write to the Hub or a bucket.")


def refuse_confusable_names(paths: Iterable[str], staging: Path, label: str) -> None:
    """Refuses two files or folders of an output that its disk takes for one, such as `A.txt` and `a.txt`."""
    spellings: dict[str, str] = {}
    for path in paths:
        while path:
            other = spellings.setdefault(system.folded(path), path)
            if other != path and _are_one_name(other, path, _nearest_existing(staging)):
                raise RefusedError(
                    f"{label} would hold both {other} and {path}, which its disk takes for one name. "
                    "Rename one in the source, or write to the Hub or to a disk that tells them apart."
                )
            path = path.rpartition("/")[0]


def _are_one_name(first: str, second: str, folder: Path) -> bool:
    """Tries two spellings of a path on the disk of `folder`, since any system can mount either kind of disk."""
    import tempfile  # Hardly any job gets here.

    with tempfile.TemporaryDirectory(STAGING_SUFFIX, dir=system.extended_path(folder)) as trial:
        Path(trial, first).mkdir(parents=True)
        return Path(trial, second).exists()


def refuse_overlap(target: Path, inputs: Sequence[Path]) -> None:
    for source in inputs:
        if _is_within(target, source):
            relation = "is" if _is_within(source, target) else "lies inside"
            raise RefusedError(f"The destination {target} {relation} the source {source}. Write somewhere else.")
        if _is_within(source, target):
            raise RefusedError(f"The destination {target} holds the input {source}. Write somewhere else.")


def refuse_unwritable(staging: Path) -> None:
    existing = _nearest_existing(staging)
    if not existing.is_dir():
        raise RefusedError(f"Cannot write beneath {existing}: it is a file, not a folder.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise RefusedError(f"Cannot write to {existing}: it is read-only, or permission is denied.")


def refuse_occupied(target: Path, *, is_file: bool, overwrite: bool) -> None:
    """Refuses an existing, non-empty output path, unless `overwrite` is set and it holds only a checkpoint."""
    if not target.exists():
        return
    if target.is_dir() == is_file:
        expected, found = ("file", "folder") if is_file else ("folder", "file")
        raise RefusedError(f"The output is a {expected}, but {target} is a {found}. Choose another destination.")
    names = [target.name] if is_file else sorted(contents(target))
    if not is_file and all(map(is_file_manager_note, names)):
        return
    if not overwrite:
        holding = "" if is_file else f" and holds {some(names)}"
        raise OccupiedError(
            f"{target} already exists{holding}. "
            "Choose another destination, or pass overwrite=True (--overwrite) to replace it."
        )
    if ".git" in names:
        raise RefusedError(f"{target} is a Git repository, and replacing it would lose its history.")
    if nested := [name for name in names if _OTHER_WORK.fullmatch(name)]:
        raise RefusedError(f"{target} also holds {some(nested)}, which overwrite will not delete. Move that first.")
    if not is_file and not _looks_like_checkpoint(target, names):
        raise RefusedError(
            f"{target} does not look like a checkpoint (it holds {some(names)}), so overwrite will not "
            "delete it. Empty it yourself, or choose another destination."
        )


def refuse_too_large(staging: Path, needed: int, label: str) -> None:
    usage = shutil.disk_usage(_nearest_existing(staging))
    if usage.total and needed > usage.free:  # Some mounts report no size at all.
        raise RefusedError(
            f"{label} needs {format_size(needed)} more, but its disk has {format_size(usage.free)} free. "
            "Free some space, or write to another disk or to the Hub."
        )


def share_a_disk(first: Path, second: Path) -> bool:
    """Whether two folders, which need not exist yet, draw on the same free space."""
    return _nearest_existing(first).stat().st_dev == _nearest_existing(second.absolute()).stat().st_dev


def _nearest_existing(path: Path) -> Path:
    for candidate in (path, *path.parents):
        if os.path.lexists(candidate):
            return candidate
    raise RefusedError(f"Cannot write to {path.anchor}: there is no such drive or network share.")


def _looks_like_checkpoint(folder: Path, names: list[str]) -> bool:
    if _STANDS_FOR_WEIGHTS.intersection(names):
        return True
    if "zarr.json" in names:  # Our own stores only: any other could hold anything.
        with (folder / "zarr.json").open("rb") as root:
            return b'"lazyckpt"' in root.read(200)
    if not any(_WEIGHTS.fullmatch(name) for name in names):
        return False
    if _DESCRIBES_WEIGHTS.intersection(names):
        return True
    # Without a config, a stray weight file among someone's other files proves nothing.
    return all(_WEIGHTS.fullmatch(name) or name.endswith(".json") or is_clutter(name) for name in names)


def _is_within(path: Path, folder: Path) -> bool:
    """Whether `path` is `folder` or lies in it, also by way of links, bind mounts or another case."""
    try:
        wanted = system.usable_path(folder).stat()
    except OSError:
        return False
    if not wanted.st_ino:  # Some network and cloud drives of Windows do not number their files.
        outer = system.comparable_parts(folder)
        return system.comparable_parts(path)[: len(outer)] == outer
    for candidate in (path, *path.parents):
        try:
            if os.path.samestat(system.usable_path(candidate).stat(), wanted):
                return True
        except OSError:
            continue
    return False


def _holds_working_folder(target: Path) -> bool:
    try:
        return _is_within(Path.cwd(), target)
    except OSError:
        return False
