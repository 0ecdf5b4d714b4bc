"""Reads files and folders on a local or mounted disk."""

import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from lazyckpt.errors import JobError, RefusedError
from lazyckpt.storage import system
from lazyckpt.storage.folder import MAX_FILES, STAGING_SUFFIX, Folder, is_clutter, is_index
from lazyckpt.storage.sizes import KIB
from lazyckpt.storage.source import ByteSource

_SMALLEST_WINDOW = 256 * KIB  # Below this, copying is cheaper than mapping.
_MOST_LINKS = 40
_MAX_DEPTH = 32
_SHARED_BLOBS = ".huggingface-shared-blobs"  # It marks the folder of files that a cache's repos share.


class LocalFile(ByteSource):
    """A file on disk. It is opened for each read, so that thousands of shards need only one descriptor."""

    is_local_file = True

    def __init__(self, path: Path, folder: Path | None = None) -> None:
        """Records the size and times of the file at `path`. `folder` is the checkpoint folder that lists it."""
        self._folder = (folder or path.parent).absolute()
        self.path = system.usable_path(path.absolute())
        self.label = str(path)
        try:
            status = self.path.stat()
            self._stamp = _stamp(self.path, status)
        except OSError as error:
            cause = "it is a link to a missing file" if os.path.islink(path) else error.strerror
            raise RefusedError(f"Cannot read {path}: {cause}.") from error
        if not stat.S_ISREG(status.st_mode):
            raise RefusedError(f"{path}: expected a regular file, found a folder, pipe or device.")
        self.size = status.st_size

    @property
    def repo(self) -> str | None:
        """The Hub repo in whose cache the file lies, following links. None for any other file."""
        path = self.path
        for _ in range(_MOST_LINKS):
            path = Path(os.path.realpath(path.parent), path.name)
            if repo := _cached_repo(path.parts):
                return repo
            if not path.is_symlink():
                break
            path = path.parent / path.readlink()
        return _cached_repo(self.path.parts)

    @property
    def links_outside(self) -> bool:
        return leads_outside(self.path, self._folder)

    @property
    def identity(self) -> str:
        return f"{self.path.name}:{self._stamp}"

    def read_into(self, offset: int, buffer: memoryview) -> None:
        with self._opened() as descriptor:
            if not system.read_at(descriptor, offset, buffer):
                raise self._changed()

    def read_runs_into(self, offsets: Iterable[int], length: int, buffer: memoryview) -> None:
        with self._opened() as descriptor:
            for number, offset in enumerate(offsets):
                if not system.read_at(descriptor, offset, buffer[number * length : (number + 1) * length]):
                    raise self._changed()

    @contextmanager
    def window(self, offset: int, length: int) -> Iterator[memoryview | None]:
        with ExitStack() as held:
            view = None
            if length >= _SMALLEST_WINDOW:
                descriptor = held.enter_context(self._opened())
                view = held.enter_context(system.mapped(descriptor, offset, length))
                # Before the caller delivers anything: a later run may reuse that.
                self._refuse_changed(descriptor)
            try:
                yield view
            except BaseException:
                held.close()  # Without the error: it is the caller's, not a failure to read.
                raise

    @contextmanager
    def _opened(self) -> Iterator[int]:
        try:
            with open(self.path, "rb", buffering=0) as file:
                yield file.fileno()
                self._refuse_changed(file.fileno())
        except OSError as error:
            raise JobError(f"Cannot read {self.label}: {error.strerror}.") from error

    def _refuse_changed(self, descriptor: int) -> None:
        if _stamp(descriptor, os.fstat(descriptor)) != self._stamp:
            raise self._changed()

    def _changed(self) -> JobError:
        return JobError(
            f"{self.label} changed after it was opened, in its content, its permissions or its links. "
            "Run again once nothing is writing to it: the job resumes if the content is the same."
        )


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
        is_there = not system.name_fault(name) and system.usable_path(self._root / name).is_file()
        return self.file(name) if is_there else None

    def repo_file(self, name: str) -> ByteSource | None:
        depth = len(Path(self.origin.get("subfolder", "")).parts)
        return LocalFolder(self._root.absolute().parents[depth - 1], ()).neighbour(name) if depth else None


def _walk(folder: Path, prefix: str, ancestors: tuple[str, ...]) -> Iterator[str]:
    real = str(system.real_path(folder))
    if any(Path(ancestor).is_relative_to(real) for ancestor in ancestors):
        return  # A link back up the tree.
    if len(ancestors) > _MAX_DEPTH:
        raise RefusedError(f"{folder} is nested more than {_MAX_DEPTH} folders deep. Is this a checkpoint?")
    try:
        listing = os.scandir(system.extended_path(folder))
        entries = [(entry.name, entry.is_dir()) for entry in listing if not is_clutter(entry.name)]
    except OSError as error:
        raise RefusedError(f"Cannot list {folder}: {error.strerror}.") from error
    if len(entries) > MAX_FILES:
        raise RefusedError(f"{folder} holds more than {MAX_FILES} files. Is this a checkpoint?")
    for name, is_folder in entries:
        if is_folder:
            yield from _walk(folder / name, f"{prefix}{name}/", (*ancestors, real))
        else:
            yield prefix + name


def locate_on_disk(path: Path) -> tuple[Folder, str | None]:
    """Opens a local checkpoint path. Returns its folder, and the file's name if the path names a file."""
    try:
        if not path.is_dir():
            return LocalFolder(path.parent, None if is_index(path.name) else [path.name]), path.name
        if os.path.lexists(path / STAGING_SUFFIX / "old"):
            raise RefusedError(f"{path} was being replaced when its job stopped. Run that job again to finish.")
        if (path / "snapshots").is_dir() and (path / "refs").is_dir():
            raise RefusedError(f"{path} is a Hub cache entry. Open one folder under snapshots/, or the repo id.")
        return LocalFolder(path), None
    except OSError as error:
        raise RefusedError(f"Cannot read {error.filename or path}: {error.strerror}.") from error


def cached_origin(parts: Sequence[str]) -> dict[str, str]:
    """The repo and commit of a path within a Hub cache's snapshot, given its parts. Empty for any other path."""
    for position, part in enumerate(parts[:-2]):
        if part.startswith("models--") and parts[position + 1] == "snapshots":
            origin = {
                "repo": part.removeprefix("models--").replace("--", "/"),
                "revision": parts[position + 2],
            }
            if subfolder := "/".join(parts[position + 3 :]):
                origin["subfolder"] = subfolder
            return origin
    return {}


def _cached_repo(parts: Sequence[str]) -> str | None:
    """The repo id, as `org/name`, of a path under `snapshots/` or `blobs/` in the Hugging Face cache, or None."""
    return cached_origin(["snapshots" if part == "blobs" else part for part in parts]).get("repo")


def leads_outside(path: Path, folder: Path) -> bool:
    """Whether `path` is a symlink, or lies under one, that points outside both `folder` and any Hub cache."""
    target = system.real_path(path)
    if target.is_relative_to(system.real_path(folder)) or cached_origin(target.parts):
        return False
    blobs = (parent for parent in target.parents if parent.name == "blobs")
    return not any(each.parent.name.startswith("models--") or (each / _SHARED_BLOBS).exists() for each in blobs)


def _stamp(file: Path | int, status: os.stat_result) -> tuple[int, int, int]:
    # The change time catches a replacement that keeps the size and restores the modification time.
    return status.st_size, status.st_mtime_ns, system.change_time_ns(file, status)
