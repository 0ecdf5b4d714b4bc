"""Keeps a second job out of a local folder."""

import contextlib
import os
from pathlib import Path
from typing import BinaryIO

from lazyckpt.errors import RefusedError
from lazyckpt.storage import system

LOCK = "lock"


def lock_folder(folder: Path, label: str) -> BinaryIO:
    """Makes and locks the folder that stages `label`, until the result is closed or the process ends."""
    while True:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / LOCK).open("ab")
        if not system.try_lock(lock.fileno()):
            lock.close()
            raise RefusedError(f"Another job is writing to {label}. Wait for it, or stop it.")
        # The previous holder may have deleted the folder between our open and our lock.
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(lock.fileno()), (folder / LOCK).stat()):
                return lock
        lock.close()
