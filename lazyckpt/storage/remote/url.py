"""Files at an fsspec URL, such as `s3://bucket/model`. Credentials come from fsspec's own settings."""

import contextlib
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from datetime import datetime
from functools import partial
from posixpath import dirname
from typing import Any, NamedTuple

from lazyckpt.errors import JobError, LazyCkptError, RefusedError, import_extra, install_command
from lazyckpt.storage.credentials import hide_credentials, without_credentials
from lazyckpt.storage.folder import Folder, Result, is_clutter
from lazyckpt.storage.remote.downloads import CONNECTIONS, download_pool
from lazyckpt.storage.source import ByteSource

UNFINISHED = "unfinished"
"""The marker file in a staging folder that makes readers refuse the unfinished output around it."""

_TAG_FIELDS = ("ETag", "etag", "generation")
_VERSION_FIELDS = (*_TAG_FIELDS, "LastModified", "last_modified", "updated", "mtime", "created")
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
# Asking one of these to make a folder may make a bucket.
_WITH_BUCKETS = (*_EXTRAS, "abfs", "abfss", "az", "oci", "oss")


class FileInfo(NamedTuple):
    """A file's entry in the listing of a URL."""

    size: int
    version: str
    """A string that changes whenever the content may have."""
    tag: str | None
    """The file's ETag or generation, if the server gives one."""
    is_link: bool = False


class UrlClient:
    """Lists, reads and writes the files in a folder at an fsspec URL. The folder need not exist yet."""

    def __init__(self, url: str, *, around_file: bool = False) -> None:
        self.label = without_credentials(url).rstrip("/")
        self._url = url
        scheme = url.partition(":")[0]
        self._has_buckets = scheme in _WITH_BUCKETS
        extra = _EXTRAS.get(scheme, "zarr")
        fsspec = import_extra("fsspec", extra, "A URL")
        try:
            self._system, root = fsspec.core.url_to_fs(url, **self._options(fsspec))
        except Exception as error:  # Each file system has errors of its own.
            is_extra = isinstance(error, ImportError) and scheme in _EXTRAS
            advice = f". Install it with: {install_command(extra)}" if is_extra else ""
            raise RefusedError(f"Cannot open {self.label}: {self._without_secrets(error)}{advice}") from None
        self._root: str = root.rstrip("/")
        self.file_name = ""
        """The file that the URL named, with `around_file`. Otherwise empty."""
        if around_file:
            self._root, _, self.file_name = self._root.rpartition("/")
            self.label = self.label.rpartition("/")[0]
        if self._has_buckets and not self._root:
            raise RefusedError(f"{without_credentials(url)} names no bucket. Write it as in {scheme}://bucket/path.")

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles only the URL, so that a worker finds its own credentials."""
        return partial(type(self), around_file=bool(self.file_name)), (self._url,)

    def refuse_wildcards(self) -> None:
        """Refuses a URL with wildcards, which fsspec would expand to other folders when it deletes."""
        if re.search(r"[*?\[]", self._path(self.file_name)):
            raise RefusedError(f"{self.label}: a URL that is written cannot hold *, ? or [. Choose another name.")

    def refuse_missing_bucket(self) -> None:
        if self._has_buckets and not self._attempt("list", "", self._bucket_exists):
            raise RefusedError(
                f"{self.label}: there is no bucket {self._root.partition('/')[0]}. Check its spelling, or create it."
            )

    def listing(self, subfolder: str = "", *, deep: bool = True) -> dict[str, FileInfo]:
        """Lists the files under the URL or its `subfolder`, recursively if `deep`. A lone file gets the name ""."""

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
        """Reads a whole file. Empty if there is none."""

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
        """Opens an fsspec file object for writing. Errors of later writes to it are the caller's to handle."""
        with self.trying("write", name):
            return self._in_folder(name, lambda path: self._system.open(path, "wb", block_size=block_size))

    def copy(self, name: str, new_name: str) -> None:
        source = self._path(name)
        self._attempt("write", new_name, lambda: self._in_folder(new_name, lambda to: self._system.cp_file(source, to)))

    def move(self, name: str, new_name: str) -> None:
        """Renames a file. An object store copies it on the server, and deletes the original."""
        source = self._path(name)
        self._attempt("write", new_name, lambda: self._in_folder(new_name, lambda to: self._system.mv(source, to)))

    def remove(self, names: Collection[str]) -> None:
        """Deletes files or whole folders."""

        def delete() -> None:
            with contextlib.suppress(FileNotFoundError):
                self._system.rm([self._path(name) for name in names], recursive=True)

        if names:
            self._attempt("delete from", "", delete)

    @contextlib.contextmanager
    def trying(self, action: str, name: str = "") -> Iterator[None]:
        """Turns a file system's error into a JobError that names the file and hides credentials."""
        try:
            yield
        except LazyCkptError:
            raise
        except Exception as error:  # Each file system has errors of its own.
            where = f"{self.label}/{name}".rstrip("/")
            raise JobError(f"Cannot {action} {where}: {self._without_secrets(error)}") from None

    def _options(self, fsspec: Any) -> dict[str, Any]:
        """The settings that the file system gets beyond the user's own."""
        return {}

    def _attempt(self, action: str, name: str, request: Callable[[], Result]) -> Result:
        """Makes one file system request with a fresh listing cache, and turns its failure into a JobError."""
        with self.trying(action, name):
            self._system.invalidate_cache()  # It remembers listings, and others may have written since.
            return request()

    def _is_unchanged(self, name: str, listed: FileInfo) -> bool:
        """Whether a file is still the version that was listed. fsspec has no conditional read."""
        now = _listed(self._attempt("read", name, lambda: self._system.info(self._path(name))))
        if (now.size, now.version) == (listed.size, listed.version):
            return True
        # Some file systems describe a file otherwise in a listing.
        return self.listing(dirname(name), deep=False).get(name) == listed

    def _bucket_exists(self) -> bool:
        return bool(self._system.exists(self._root.partition("/")[0]))

    def _in_folder(self, name: str, write: Callable[[str], Result]) -> Result:
        """Calls `write` with a file's path, and creates its folder first if the file system needs that."""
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
        return f"{type(error).__name__}: {hide_credentials(str(error), self._url)}"


def _listed(details: Mapping[str, Any]) -> FileInfo:
    stamps = [details.get(key) for key in _VERSION_FIELDS]
    version = str([stamp.timestamp() if isinstance(stamp, datetime) else stamp for stamp in stamps])
    is_link = bool(details.get("islink")) or details.get("type") == "link"
    return FileInfo(int(details["size"]), version, _tag_in(details), is_link)


def _tag_in(details: Mapping[str, Any]) -> str | None:
    return next((str(details[key]) for key in _TAG_FIELDS if details.get(key)), None)


class UrlFile(ByteSource):
    remote = True

    def __init__(self, client: UrlClient, name: str, listed: FileInfo) -> None:
        self.client = client
        self._name = name
        self._listed = listed
        self.size = listed.size
        self.label = f"{client.label}/{name}"

    @property
    def links_outside(self) -> bool:
        """Whether the file is a symlink. Any link counts as leading outside, since a listing omits its target."""
        return self._listed.is_link

    @property
    def identity(self) -> str:
        return f"{self.label}:{self.size}:{self._listed.version}"

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if buffer:
            self.client.read_into(self._name, self._listed, offset, buffer)


class RemoteFolder(Folder):
    """A folder behind a network, whose files are indexed in parallel to hide the latency."""

    connections = CONNECTIONS

    def read_each(self, names: Sequence[str], read: Callable[[ByteSource], Result]) -> list[Result]:
        with download_pool(self.connections) as pool:
            return list(pool.map(lambda name: read(self.file(name)), names))


class UrlFolder(RemoteFolder):
    def __init__(self, client: UrlClient, listing: Mapping[str, FileInfo], names: Sequence[str] | None = None) -> None:
        """Presents a URL's listing as a folder. With `names`, other files are reachable only through `neighbour`."""
        self._client = client
        self._listing = listing
        self.label = client.label
        self.origin = {}
        self.names = names or sorted(name for name in listing if not any(map(is_clutter, name.split("/"))))

    def file(self, name: str) -> ByteSource:
        if name not in self._listing:
            raise RefusedError(f"{self.label} has no file {name}.")
        return UrlFile(self._client, name, self._listing[name])

    def neighbour(self, name: str) -> ByteSource | None:
        return self.file(name) if name in self._listing else None
