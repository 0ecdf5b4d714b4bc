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
    root = scratch_root().absolute()
    return shutil.disk_usage(next(folder for folder in (root, *root.parents) if os.path.exists(folder))).free


def scratch_file() -> IO[bytes]:
    """Opens a nameless temporary file in the scratch folder, which not even a kill leaves behind."""
    scratch_root().mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryFile(dir=scratch_root())


def write_at(file: IO[bytes], offset: int, data: memoryview) -> None:
    system.write_at(file.fileno(), offset, data)


def read_at(file: IO[bytes], offset: int, buffer: memoryview) -> None:
    if not system.read_at(file.fileno(), offset, buffer):
        raise OSError(0, "a scratch file is shorter than what was written to it")
