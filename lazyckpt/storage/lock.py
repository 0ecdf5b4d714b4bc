"""Keeps a second job out of a local folder."""

import contextlib
import os
import threading
import weakref
from pathlib import Path

from lazyckpt.errors import RefusedError
from lazyckpt.storage import system

LOCK = "lock"

_locks: "weakref.WeakSet[FolderLock]" = weakref.WeakSet()
_opening = threading.RLock()


class FolderLock:
    """An exclusive lock on a folder, which it creates. It lasts until `release` or the end of this process."""

    def __init__(self, folder: Path, label: str) -> None:
        self._folder = folder
        while True:
            folder.mkdir(parents=True, exist_ok=True)
            try:
                with _opening:
                    self._file = (folder / LOCK).open("ab", buffering=0)
                    _locks.add(self)
            except FileNotFoundError:
                if folder.exists():
                    raise
                continue  # The previous holder has just deleted it.
            if not system.try_lock(self._file.fileno()):
                self.release()
                raise RefusedError(f"Another job is writing to {label}. Wait for it, or stop it.")
            # The previous holder may have deleted the folder between our open and our lock.
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(self._file.fileno()), (folder / LOCK).stat()):
                    return
            self.release()

    @property
    def is_held(self) -> bool:
        """Whether this process holds the lock. False in a forked child, which must leave its parent's work alone."""
        return not self._file.closed

    def release(self) -> None:
        self._file.close()

    def delete_folder(self) -> None:
        """Deletes the folder, and releases the lock."""
        system.remove_tree(self._folder)
        self.release()
        if system.WINDOWS:  # It deletes no open file, so this also fails if the next job has come meanwhile.
            with contextlib.suppress(OSError):
                (self._folder / LOCK).unlink()
                self._folder.rmdir()


def _close_inherited() -> None:
    """Closes the lock files in a forked child, which would otherwise keep them locked against the next job."""
    for lock in _locks:
        lock.release()


system.hold_during_fork(_opening)
system.call_after_fork(_close_inherited)
