"""The scratch folder for all temporary data. It lies in the Hub's cache, since /tmp may be memory."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import IO

from lazyckpt.storage import system


def scratch_root() -> Path:
    from huggingface_hub import constants  # Few jobs get here, and the others should not pay for the import.

    return Path(constants.HF_ASSETS_CACHE, "lazyckpt")


def free_bytes() -> int:
    return shutil.disk_usage(_nearest_folder()).free


def hole_bytes() -> int:
    """The size of the blocks that the scratch disk can free from the middle of a file, or 0 if it cannot."""
    try:
        with tempfile.TemporaryFile(dir=_nearest_folder()) as file:
            block = os.fstat(file.fileno()).st_blksize if system.POSIX else 0
            system.punch_hole(file.fileno(), 0, block)
    except OSError:
        return 0
    return block


def _nearest_folder() -> Path:
    root = scratch_root().absolute()
    return next((folder for folder in (root, *root.parents) if os.path.exists(folder)), root)


def scratch_file() -> IO[bytes]:
    """Opens a nameless temporary file in the scratch folder, which not even a kill leaves behind."""
    scratch_root().mkdir(parents=True, exist_ok=True)
    # On Windows the first is a wrapper, which huggingface_hub does not take for a file.
    with tempfile.TemporaryFile(dir=scratch_root()) as file:
        return open(os.dup(file.fileno()), "r+b")


def write_at(file: IO[bytes], offset: int, data: memoryview) -> None:
    system.write_at(file.fileno(), offset, data)


def read_at(file: IO[bytes], offset: int, buffer: memoryview) -> None:
    if not system.read_at(file.fileno(), offset, buffer):
        raise OSError(0, "a scratch file is shorter than what was written to it")
