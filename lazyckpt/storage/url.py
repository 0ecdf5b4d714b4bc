"""Files at an fsspec URL, such as `s3://bucket/model.zarr`. Credentials come from fsspec's own settings."""

import contextlib
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from posixpath import dirname

from lazyckpt.errors import JobError, RefusedError, import_extra
from lazyckpt.storage.folder import Folder, Result, is_clutter
from lazyckpt.storage.source import ByteSource

_URL = re.compile(r"(?!hf://|file://)[a-z][a-z0-9+]+://")
_SECRETS = re.compile(r"(?<=://)[^/]*@|\?.*")
_VERSION_FIELDS = ("ETag", "etag", "generation", "LastModified", "last_modified", "updated", "mtime", "created")
_CONNECTIONS = 16


def is_url(location: object) -> bool:
    return isinstance(location, str) and bool(_URL.match(location))


def without_file_scheme(location: str | os.PathLike[str]) -> str | os.PathLike[str]:
    return location.removeprefix("file://") if isinstance(location, str) else location


class UrlPlace:
    """A folder, or the place for one."""

    def __init__(self, url: str) -> None:
        self.label = _SECRETS.sub("", url).rstrip("/")
        self._secrets = _SECRETS.findall(url)
        fsspec = import_extra("fsspec", "zarr", "A URL")
        try:
            self._system, root = fsspec.core.url_to_fs(url)
        except (ImportError, ValueError, OSError) as error:
            raise RefusedError(f"Cannot open {self.label}: {self._without_secrets(error)}") from None
        self._root: str = root.rstrip("/")

    def refuse_wildcards(self) -> None:
        """fsspec expands them when it deletes, which would reach other folders."""
        if re.search(r"[*?\[]", self._root):
            raise RefusedError(f"{self.label}: a URL that is written cannot hold *, ? or [. Choose another name.")

    def listing(self, subfolder: str = "") -> dict[str, tuple[int, str]]:
        """The size and version of every file beneath the folder, or only of those in a `subfolder`.

        If the URL names one file, its name is empty.
        """
        with self._trying("list"), contextlib.suppress(FileNotFoundError):
            found = self._system.find(self._path(subfolder), detail=True)
            files = {}
            for path, details in found.items():
                name = path.removeprefix(self._root).lstrip("/")
                if not name.endswith("/"):  # An object store's stand-in for a folder.
                    version = str([details.get(key) for key in _VERSION_FIELDS])
                    files[name] = int(details["size"]), version
            return files
        return {}

    def read(self, name: str, start: int, stop: int) -> bytes:
        with self._trying("read", name):
            return bytes(self._system.cat_file(self._path(name), start=start, end=stop))

    def write(self, name: str, data: bytes) -> None:
        with self._trying("write", name):
            try:
                self._system.pipe_file(self._path(name), data)
            except FileNotFoundError:  # Unlike an object store, a file system needs its folders made.
                self._system.makedirs(dirname(self._path(name)), exist_ok=True)
                self._system.pipe_file(self._path(name), data)

    def remove(self, names: Collection[str]) -> None:
        if names:
            with self._trying("delete from"):
                self._system.rm([self._path(name) for name in names], recursive=True)

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}" if name else self._root

    @contextlib.contextmanager
    def _trying(self, action: str, name: str = "") -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each file system has errors of its own.
            where = f"{self.label}/{name}".rstrip("/")
            raise JobError(f"Cannot {action} {where}: {self._without_secrets(error)}") from None

    def _without_secrets(self, error: Exception) -> str:
        text = f"{type(error).__name__}: {error}"
        for secret in self._secrets:
            text = text.replace(secret, "")
        return text


class UrlFile(ByteSource):
    remote = True

    def __init__(self, place: UrlPlace, name: str, size: int, version: str) -> None:
        self._place = place
        self._name = name
        self.size = size
        self._version = version
        self.label = f"{place.label}/{name}".rstrip("/")

    @property
    def identity(self) -> str:
        return f"{self.label}:{self.size}:{self._version}"

    def read_into(self, offset: int, buffer: memoryview) -> None:
        data = self._place.read(self._name, offset, offset + len(buffer))
        if len(data) != len(buffer):
            raise JobError(f"{self.label} changed after it was opened, or its server ignores ranges.")
        buffer[:] = data


class UrlFolder(Folder):
    def __init__(self, place: UrlPlace, listing: Mapping[str, tuple[int, str]]) -> None:
        self._place = place
        self._listing = listing
        self.label = place.label
        self.origin = {}
        self.names = sorted(name for name in listing if not any(map(is_clutter, name.split("/"))))

    def file(self, name: str) -> ByteSource:
        if name not in self._listing:
            raise RefusedError(f"{self.label} has no file {name}.")
        return UrlFile(self._place, name, *self._listing[name])

    def read_each(self, names: Sequence[str], read: Callable[[ByteSource], Result]) -> list[Result]:
        with ThreadPoolExecutor(_CONNECTIONS) as pool:
            return list(pool.map(read, map(self.file, names)))


def locate_at_url(url: str, revision: str | None, subfolder: str | None) -> tuple[Folder, None]:
    place = UrlPlace(f"{url.rstrip('/')}/{subfolder}" if subfolder else url)
    if revision is not None:
        raise RefusedError(f"{place.label} is not on the Hub, so it has no revision {revision!r}.")
    listing = place.listing()
    if not listing or "" in listing:
        raise RefusedError(f"{place.label} {'is a file' if listing else 'holds nothing'}. A URL must name a folder.")
    if outside := [name for name in listing if {"", ".", ".."} & set(name.split("/"))]:
        raise RefusedError(f"{place.label} lists the file {outside[0]!r}, whose path leaves the folder.")
    return UrlFolder(place, listing), None
