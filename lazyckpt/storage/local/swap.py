"""Puts a staged folder in the place of the old output, in a way that a later run can undo."""

import os
import shutil
from pathlib import Path

from lazyckpt.storage import system
from lazyckpt.storage.local import checks


class FolderSwap:
    """Replaces the output folder `target` with the finished `staging/new`, in a way that a rerun can undo.

    Where that takes more than one step, the old output waits in `staging/old`, and the target does
    not load in the meantime.
    """

    def __init__(self, staging: Path, target: Path) -> None:
        self._staging = staging = system.extended_path(staging)
        self._target = target = system.extended_path(target)
        self._new = staging / "new"
        self._old = staging / "old"
        self._emptied = staging / "emptied"
        """A marker file that exists once all of the old output has left the target."""
        # A folder that cannot be renamed holds its own staging folder.
        self._by_entry = staging.parent == target

    @property
    def holds_old_output(self) -> bool:
        return self._old.exists()

    def run(self) -> None:
        if self._by_entry:
            self._old.mkdir()
            _move_entries(self._target, self._old, weights_first=True)
            self._emptied.touch()
            system.sync_folder(self._staging)
            _move_entries(self._new, self._target, weights_first=False)
        elif not self._target.exists():
            system.rename(self._new, self._target)
        else:
            shutil.copymode(self._target, self._new)
            if not system.exchange(self._new, self._target):
                system.rename(self._target, self._old)
                system.rename(self._new, self._target)

    def discard_old(self, scratch: Path) -> None:
        """Moves the replaced output into the `scratch` folder for deletion, after which the swap cannot be undone."""
        if self._old.exists():
            scratch.mkdir(exist_ok=True)
            system.rename(self._old, scratch / f"replaced-{os.urandom(4).hex()}")

    def undo(self, scratch: Path) -> None:
        """Restores the old output folder after an interrupted swap. If the swap had finished, discards it instead."""
        if not self._old.exists():
            return
        if self._has_ended():
            self.discard_old(scratch)
        elif self._by_entry:
            if self._emptied.exists():
                _move_entries(self._target, self._new, weights_first=True)
                self._emptied.unlink()
            _move_entries(self._old, self._target, weights_first=False)
            self._old.rmdir()
        else:
            system.rename(self._old, self._target)

    def _has_ended(self) -> bool:
        if self._by_entry:
            return self._emptied.exists() and not os.listdir(self._new)
        return self._target.exists()


def _move_entries(source: Path, target: Path, *, weights_first: bool) -> None:
    """Moves a folder's entries. The index and weights, from which loaders start, leave first and arrive last."""

    def importance(name: str) -> tuple[bool, bool, str]:
        is_index = "index" in name or name == "zarr.json"
        return is_index, name.endswith((".safetensors", ".bin")), name

    for name in sorted(checks.contents(source), key=importance, reverse=weights_first):
        # On an exFAT disk, macOS moves `._NAME` along with its file.
        if not name.startswith("._") or os.path.lexists(source / name):
            system.rename(source / name, target / name)
