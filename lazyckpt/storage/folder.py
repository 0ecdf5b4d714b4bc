"""The files of a checkpoint, wherever they live."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from lazyckpt.errors import RefusedError
from lazyckpt.storage.local import LocalFile, cached_origin
from lazyckpt.storage.source import ByteSource

Result = TypeVar("Result")

STAGING_SUFFIX = ".lazyckpt-partial"
MAX_FILES = 1_000_000
_MAX_DEPTH = 32
_CLUTTER = {".git", ".cache", ".DS_Store", "__pycache__", "__MACOSX", ".ipynb_checkpoints", "lost+found"}


def is_clutter(name: str) -> bool:
    """Whether a file or folder belongs to a tool or the operating system, and not to the checkpoint."""
    return name in _CLUTTER or name.startswith("._") or name.endswith(STAGING_SUFFIX)


class Folder(ABC):
    label: str
    """Names the folder in messages."""
    origin: Mapping[str, str]
    """Where the files came from, fit to publish: no secret and no local path."""
    names: Sequence[str]
    """Every file beneath the folder, sorted, as relative paths with `/`."""
    local_path: Path | None = None

    @abstractmethod
    def file(self, name: str) -> ByteSource: ...

    def neighbour(self, name: str) -> ByteSource | None:
        """A file of the same folder if it exists, even where one file was opened alone."""
        return self.file(name) if name in self.names else None

    def read_each(self, names: Sequence[str], read: Callable[[ByteSource], Result]) -> list[Result]:
        """Applies `read` to each file, in parallel where latency makes that worthwhile."""
        return [read(self.file(name)) for name in names]


class LocalFolder(Folder):
    def __init__(self, path: Path, names: Sequence[str] | None = None) -> None:
        self._root = path
        self.label = str(path)
        self.origin = cached_origin(path.absolute().parts)
        self.local_path = path.resolve() if names is None else None
        self.names = sorted(_walk(path, "", ()) if names is None else names)

    def file(self, name: str) -> ByteSource:
        return LocalFile(self._root / name, self._root)

    def neighbour(self, name: str) -> ByteSource | None:
        return self.file(name) if (self._root / name).is_file() else None


def _walk(folder: Path, prefix: str, ancestors: tuple[str, ...]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if any(Path(ancestor).is_relative_to(real) for ancestor in ancestors):
        return  # A link back up the tree.
    if len(ancestors) > _MAX_DEPTH:
        raise RefusedError(f"{folder} is nested more than {_MAX_DEPTH} folders deep. Is this a checkpoint?")
    try:
        entries = [(entry.name, entry.is_dir()) for entry in os.scandir(folder) if not is_clutter(entry.name)]
    except OSError as error:
        raise RefusedError(f"Cannot list {folder}: {error.strerror}.") from error
    if len(entries) > MAX_FILES:
        raise RefusedError(f"{folder} holds more than {MAX_FILES} files. Is this a checkpoint?")
    for name, is_folder in entries:
        if is_folder:
            yield from _walk(folder / name, f"{prefix}{name}/", (*ancestors, real))
        else:
            yield prefix + name
