"""The files of a checkpoint, wherever they live."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from lazyckpt.storage.source import ByteSource

Result = TypeVar("Result")

STAGING_SUFFIX = ".lazyckpt-partial"
MAX_FILES = 1_000_000
DISK_FOLDERS = {
    *("lost+found", "System Volume Information", "$RECYCLE.BIN"),
    *(".fseventsd", ".Spotlight-V100", ".Trashes", ".TemporaryItems"),
}
"""What Linux, Windows and macOS keep at the top of a disk."""

_FOLDER_SETTINGS = {".DS_Store", "desktop.ini", "Thumbs.db"}
_CLUTTER = {".git", ".cache", "__pycache__", "__MACOSX", ".ipynb_checkpoints", *DISK_FOLDERS}


def is_file_manager_note(name: str) -> bool:
    """Whether a file is one that macOS's Finder or Windows' Explorer leaves in a folder."""
    return name in _FOLDER_SETTINGS or name.startswith("._")


def is_clutter(name: str) -> bool:
    """Whether a file or folder belongs to a tool or the operating system, and not to the checkpoint."""
    return name in _CLUTTER or is_file_manager_note(name) or name.endswith(STAGING_SUFFIX)


def is_index(name: str) -> bool:
    """Whether a file is a shard index, such as `model.safetensors.index.json`."""
    return ".index." in name and name.endswith(".json")


class Folder(ABC):
    """A checkpoint's files, on a disk, at a URL or on the Hub."""

    label: str
    """Names the folder in messages."""
    origin: Mapping[str, str]
    """The repo, commit and subfolder that the files came from. It holds no secret and no local path."""
    names: Sequence[str]
    """Every file beneath the folder, sorted, as relative paths with `/`."""
    local_path: Path | None = None

    @abstractmethod
    def file(self, name: str) -> ByteSource: ...

    def neighbour(self, name: str) -> ByteSource | None:
        """Opens the file `name` in this folder, even if the user named only another file. None if it is absent."""
        return self.file(name) if name in self.names else None

    def repo_file(self, name: str) -> ByteSource | None:
        """Opens a file at the top of the Hub repo that this is a subfolder of. None if there is none."""
        return None

    def read_each(self, names: Sequence[str], read: Callable[[ByteSource], Result]) -> list[Result]:
        """Applies `read` to each file, in parallel where latency makes that worthwhile."""
        return [read(self.file(name)) for name in names]
