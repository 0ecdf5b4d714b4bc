"""Files at an fsspec URL, such as `s3://bucket/model`. Credentials come from fsspec's own settings."""

import contextlib
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from posixpath import dirname
from typing import Any, NamedTuple

from lazyckpt.errors import JobError, LazyCkptError, RefusedError, import_extra, install_command
from lazyckpt.storage.credentials import hide_credentials, without_credentials
from lazyckpt.storage.folder import Folder, Result, is_clutter
from lazyckpt.storage.source import ByteSource

UNFINISHED = "unfinished"
"""The file in a staging folder that keeps readers away from the files around it."""

_TAG_FIELDS = ("ETag", "etag", "generation")
_VERSION_FIELDS = (*_TAG_FIELDS, "LastModified", "last_modified", "updated", "mtime", "created")
_CONNECTIONS = 16
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
# Asking one of these to make a folder may make a bucket.
_WITH_BUCKETS = (*_EXTRAS, "abfs", "abfss", "az", "oci", "oss")


class FileInfo(NamedTuple):
    size: int
    version: str
    """Changes whenever the content may have."""
    tag: str | None
    """What the server calls this very content, if it has such names."""
    is_link: bool = False


class UrlClient:
    """A folder, or the place for one."""

    def __init__(self, url: str, around_file: bool = False) -> None:
        self.label = without_credentials(url).rstrip("/")
        self._arguments = url, around_file
        scheme = url.partition(":")[0]
        self._has_buckets = scheme in _WITH_BUCKETS
        extra = _EXTRAS.get(scheme, "zarr")
        fsspec = import_extra("fsspec", extra, "A URL")
        try:
            self._system, root = fsspec.core.url_to_fs(url)
        except Exception as error:  # Each file system has errors of its own.
            is_extra = isinstance(error, ImportError) and scheme in _EXTRAS
            advice = f". Install it with: {install_command(extra)}" if is_extra else ""
            raise RefusedError(f"Cannot open {self.label}: {self._without_secrets(error)}{advice}") from None
        self._root: str = root.rstrip("/")
        self.file_name = ""
        """The file that this folder is around."""
        if around_file:
            self._root, _, self.file_name = self._root.rpartition("/")
            self.label = self.label.rpartition("/")[0]
        if self._has_buckets and not self._root:
            raise RefusedError(f"{without_credentials(url)} names no bucket. Write it as in {scheme}://bucket/path.")

    def __reduce__(self) -> tuple[Any, ...]:
        """Only the URL travels, so a worker finds its own credentials."""
        return type(self), self._arguments

    def refuse_wildcards(self) -> None:
        """fsspec expands them when it deletes, which would reach other folders."""
        if re.search(r"[*?\[]", self._path(self.file_name)):
            raise RefusedError(f"{self.label}: a URL that is written cannot hold *, ? or [. Choose another name.")

    def refuse_missing_bucket(self) -> None:
        if self._has_buckets and not self._attempt("list", "", self._bucket_exists):
            raise RefusedError(
                f"{self.label}: there is no bucket {self._root.partition('/')[0]}. Check its spelling, or create it."
            )

    def listing(self, subfolder: str = "", deep: bool = True) -> dict[str, FileInfo]:
        """Every file beneath the folder or a `subfolder`, or only those directly in it.

        If the URL names one file, its name is empty.
        """

        def find() -> Mapping[str, Any]:
            with contextlib.suppress(FileNotFoundError):
                return dict(self._system.find(self._path(subfolder), maxdepth=None if deep else 1, detail=True))
            return {}

        files = {}
        for path, details in self._attempt("list", "", find).items():
            name = path.removeprefix(self._root).lstrip("/")
            if not path.endswith("/"):  # An object store's stand-in for a folder.
                files[name] = _listed(details)
        return files

    def tag_of(self, name: str) -> str | None:
        return _tag_in(self._attempt("list", name, lambda: self._system.info(self._path(name))))

    def read_into(self, name: str, listed: FileInfo, offset: int, buffer: memoryview) -> None:
        stop = offset + len(buffer)
        data = self._attempt("read", name, lambda: self._system.cat_file(self._path(name), start=offset, end=stop))
        if len(data) != len(buffer) or not self._is_unchanged(name, listed):
            raise self._changed(name)
        buffer[:] = data

    def read_small(self, name: str) -> bytes:
        """All of a file as it is now. Empty if there is none."""

        def fetch() -> bytes:
            with contextlib.suppress(FileNotFoundError):
                return bytes(self._system.cat_file(self._path(name)))
            return b""

        return self._attempt("read", name, fetch)

    def create(self, name: str, data: bytes) -> None:
        """Writes a file unless it exists: in one conditional request, where the store has those."""

        def put(path: str) -> None:
            with contextlib.suppress(FileExistsError):
                self._system.pipe_file(path, data, mode="create")

        self._attempt("write", name, lambda: self._in_folder(name, put))

    def write(self, name: str, data: bytes) -> None:
        self._attempt("write", name, lambda: self._in_folder(name, lambda path: self._system.pipe_file(path, data)))

    def open_to_write(self, name: str, block_size: int) -> Any:
        """A file object. Use it within `trying`."""
        with self.trying("write", name):
            return self._in_folder(name, lambda path: self._system.open(path, "wb", block_size=block_size))

    def copy(self, name: str, new_name: str) -> None:
        source = self._path(name)
        self._attempt("write", new_name, lambda: self._in_folder(new_name, lambda to: self._system.cp_file(source, to)))

    def move(self, name: str, new_name: str) -> None:
        """A file system renames, and an object store copies within itself."""
        source = self._path(name)
        self._attempt("write", new_name, lambda: self._in_folder(new_name, lambda to: self._system.mv(source, to)))

    def remove(self, names: Collection[str]) -> None:
        """Files, or whole folders."""

        def delete() -> None:
            with contextlib.suppress(FileNotFoundError):
                self._system.rm([self._path(name) for name in names], recursive=True)

        if names:
            self._attempt("delete from", "", delete)

    @contextlib.contextmanager
    def trying(self, action: str, name: str = "") -> Iterator[None]:
        try:
            yield
        except LazyCkptError:
            raise
        except Exception as error:  # Each file system has errors of its own.
            where = f"{self.label}/{name}".rstrip("/")
            raise JobError(f"Cannot {action} {where}: {self._without_secrets(error)}") from None

    def _attempt(self, action: str, name: str, request: Callable[[], Result]) -> Result:
        """Makes a request that can be repeated. Retrying is left to the file system."""
        with self.trying(action, name):
            self._system.invalidate_cache()  # It remembers listings, and others may have written since.
            return request()

    def _is_unchanged(self, name: str, listed: FileInfo) -> bool:
        """fsspec has no conditional read, so this asks after each read whether the file is the one that was listed."""
        now = _listed(self._attempt("read", name, lambda: self._system.info(self._path(name))))
        if (now.size, now.version) == (listed.size, listed.version):
            return True
        # Some file systems describe a file otherwise in a listing.
        return self.listing(dirname(name), deep=False).get(name) == listed

    def _bucket_exists(self) -> bool:
        return bool(self._system.exists(self._root.partition("/")[0]))

    def _in_folder(self, name: str, write: Callable[[str], Result]) -> Result:
        """Unlike an object store, a file system needs its folders made."""
        try:
            return write(self._path(name))
        except FileNotFoundError:
            if self._has_buckets:
                raise
        self._system.makedirs(dirname(self._path(name)), exist_ok=True)
        return write(self._path(name))

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}" if name else self._root

    def _changed(self, name: str) -> JobError:
        return JobError(f"{self.label}/{name} changed after it was opened, or its server ignores ranges.")

    def _without_secrets(self, error: BaseException) -> str:
        return f"{type(error).__name__}: {hide_credentials(str(error), self._arguments[0])}"


def _listed(details: Mapping[str, Any]) -> FileInfo:
    stamps = [details.get(key) for key in _VERSION_FIELDS]
    version = str([stamp.timestamp() if isinstance(stamp, datetime) else stamp for stamp in stamps])
    is_link = bool(details.get("islink")) or details.get("type") == "link"
    return FileInfo(int(details["size"]), version, _tag_in(details), is_link)


def _tag_in(details: Mapping[str, Any]) -> str | None:
    return next((str(details[key]) for key in _TAG_FIELDS if details.get(key)), None)


class UrlFile(ByteSource):
    remote = True

    def __init__(self, place: UrlClient, name: str, listed: FileInfo) -> None:
        self.place = place
        self._name = name
        self._listed = listed
        self.size = listed.size
        self.label = f"{place.label}/{name}"

    @property
    def links_outside(self) -> bool:
        """A listing does not say where a link leads."""
        return self._listed.is_link

    @property
    def identity(self) -> str:
        return f"{self.label}:{self.size}:{self._listed.version}"

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if buffer:
            self.place.read_into(self._name, self._listed, offset, buffer)


class UrlFolder(Folder):
    def __init__(self, place: UrlClient, listing: Mapping[str, FileInfo], names: Sequence[str] | None = None) -> None:
        """With `names`, the other files of the listing are only neighbours."""
        self._place = place
        self._listing = listing
        self.label = place.label
        self.origin = {}
        self.names = names or sorted(name for name in listing if not any(map(is_clutter, name.split("/"))))

    def file(self, name: str) -> ByteSource:
        if name not in self._listing:
            raise RefusedError(f"{self.label} has no file {name}.")
        return UrlFile(self._place, name, self._listing[name])

    def neighbour(self, name: str) -> ByteSource | None:
        return self.file(name) if name in self._listing else None

    def read_each(self, names: Sequence[str], read: Callable[[ByteSource], Result]) -> list[Result]:
        with ThreadPoolExecutor(_CONNECTIONS) as pool:
            return list(pool.map(read, map(self.file, names)))
