"""Reads a Hub repo at one commit: its listing, and byte ranges of its files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

from huggingface_hub import constants

from lazyckpt.errors import JobError, RefusedError
from lazyckpt.storage import system
from lazyckpt.storage.addresses import HubAddress
from lazyckpt.storage.folder import Folder, is_clutter, is_index
from lazyckpt.storage.hub.blocks import SMALL_READ, BlockCache
from lazyckpt.storage.hub.client import Entry, HubClient, TransientError
from lazyckpt.storage.hub.connections import origin
from lazyckpt.storage.hub.rereading import RereadCache, has_room
from lazyckpt.storage.local.reading import LocalFile, locate_on_disk
from lazyckpt.storage.remote.url import RemoteFolder
from lazyckpt.storage.source import ByteSource, reads_are_scattered


class Snapshot:
    """A Hub repo pinned at one commit, with the download caches that all of its files share."""

    def __init__(self, client: HubClient, commit: str) -> None:
        self.client = client
        self.commit = commit
        self.blocks = BlockCache()
        self.reread_cache = RereadCache()

    def __reduce__(self) -> tuple[Any, ...]:
        return Snapshot, (self.client, self.commit)


class HubFile(ByteSource):
    """A file in a Hub repo at one commit, read by range."""

    remote = True
    has_exact_identity = True

    def __init__(self, snapshot: Snapshot, path: str, entry: Entry) -> None:
        self.snapshot = snapshot
        self.client = snapshot.client
        self.path = path
        self.entry = entry
        self.label = f"hf://{self.client.repo}/{path}"
        self.size = entry.size
        self._location: str | None = None
        self._was_readable = False
        self._resolving = system.fork_safe_lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return open_file, (self.snapshot, self.path, self.entry)

    @property
    def repo(self) -> str:
        return self.client.repo

    @property
    def sha256(self) -> str | None:
        return self.entry.sha256

    @property
    def identity(self) -> str:
        return f"{self.client.repo}@{self.snapshot.commit}/{self.path}"

    def can_keep(self, length: int) -> bool:
        return has_room(length)

    def keep(self, offset: int, length: int) -> None:
        if length > SMALL_READ:
            self.snapshot.reread_cache.expect(self.path, offset, length)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.snapshot.reread_cache.read_into(self.path, offset, buffer, self._read)

    def _read(self, offset: int, buffer: memoryview) -> None:
        if len(buffer) <= SMALL_READ and not reads_are_scattered.get():
            self.snapshot.blocks.read_into(self.path, self.size, offset, buffer, self._download)
        else:
            self._download(offset, buffer)

    def _download(self, offset: int, buffer: memoryview) -> None:
        try:
            self.client.retrying(lambda: self._request(offset, buffer), self.label, self._has_worked)
        except RefusedError as error:
            if self._was_readable:  # Access ended on the way, so the job should keep what it has written.
                raise JobError(f"{error} Then run the job again to resume it.") from None
            raise
        self._was_readable = True

    def _has_worked(self) -> bool:
        """Whether this file's download server has ever answered, so that a failure is an outage to wait out."""
        return self._was_readable or origin(self._location or self.client.endpoint) in self.client.answered

    def _request(self, offset: int, buffer: memoryview) -> None:
        """Downloads one range into `buffer`. The Hub refuses the largest files without a range."""
        # A file in git is served by the Hub itself, so asking where it is would only add a request.
        is_in_git = not (self.entry.sha256 or self.entry.xet_hash)
        location = self._url if is_in_git else self._resolve()
        wanted = f"{offset}-{offset + len(buffer) - 1}"
        with self.client.stream("GET", location, {"range": f"bytes={wanted}"}) as response:
            status = response.status
            headers = response.headers
            if status in (400, 401, 403, 404, 410) and not (is_in_git and self.client.owns(response.url)):
                # Most likely the signature has expired. If access has ended, resolving again says so.
                if self._location == location:
                    self._location = None
                raise TransientError(f"HTTP {status}: the download address was refused")
            self.client.raise_for_status(status, headers, self.label)
            whole = status == 200 and len(buffer) == self.size
            ranged = status == 206 and headers["content-range"] == f"bytes {wanted}/{self.size}"
            if not (whole or ranged) or headers.get("content-encoding", "identity") != "identity":
                raise JobError(
                    f"{self.label}: asked for bytes {wanted}, but the server ignored the range or recoded it. "
                    "Bypass the proxy or mirror, or download the repo first."
                )
            done = 0
            while done < len(buffer) and (count := response.readinto(buffer[done:])):
                done += count
            if done < len(buffer):
                raise TransientError("the body was too short")
            if response.read(1):
                raise TransientError("the body was too long")

    @property
    def _url(self) -> str:
        return f"{self.client.endpoint}/{self.client.repo}/resolve/{self.snapshot.commit}/{quote(self.path)}"

    def _resolve(self) -> str:
        """The file's signed download URL. It is requested once and without a range, so that it serves any range."""
        with self._resolving:
            if location := self._location:
                return location
            with self.client.stream("HEAD", self._url) as response:
                self.client.raise_for_status(response.status, response.headers, self.label)
                self._location = response.url
                return response.url


class CachedFile(LocalFile):
    """A repo's file in this machine's cache. On a machine that lacks it, it is read from the Hub."""

    has_exact_identity = True

    def __init__(self, path: Path, original: HubFile) -> None:
        super().__init__(path)
        self.original = original

    def __reduce__(self) -> tuple[Any, ...]:
        return self.original.__reduce__()

    @property
    def repo(self) -> str:
        return self.original.repo

    @property
    def sha256(self) -> str | None:
        return self.original.sha256

    @property
    def links_outside(self) -> bool:
        return False

    @property
    def identity(self) -> str:
        return self.original.identity


def open_file(snapshot: Snapshot, path: str, entry: Entry) -> ByteSource:
    file = HubFile(snapshot, path, entry)
    if system.name_fault(path):  # On Windows, a name with a backslash or a drive could lead out of the cache.
        return file
    cached = _cache_folder(snapshot.client.repo) / "snapshots" / snapshot.commit / path
    try:
        return CachedFile(cached, file) if cached.stat().st_size == entry.size else file
    except (OSError, ValueError):
        return file


class HubFolder(RemoteFolder):
    connections = 96  # With the idle ones, they stay within the 256 descriptors that macOS gives a process.

    def __init__(self, snapshot: Snapshot, path: str, entries: Mapping[str, Entry], only: str | None = None) -> None:
        self._snapshot = snapshot
        self._entries = entries
        self._prefix = f"{path}/" if path else ""
        self._opened: dict[str, ByteSource] = {}
        repo = snapshot.client.repo
        self.label = f"hf://{repo}/{path}".rstrip("/")
        self.origin = {"repo": repo, "revision": snapshot.commit}
        if path:
            self.origin = {**self.origin, "subfolder": path}
        beneath = (name.removeprefix(self._prefix) for name in entries if name.startswith(self._prefix))
        self.names = [only] if only else sorted(beneath)

    def file(self, name: str) -> ByteSource:
        if name not in self._opened:
            path = self._prefix + name
            if path not in self._entries:
                raise RefusedError(f"{self.label}/{name}: the repo has no such file.")
            self._opened[name] = open_file(self._snapshot, path, self._entries[path])
        return self._opened[name]

    def neighbour(self, name: str) -> ByteSource | None:
        return self.file(name) if self._prefix + name in self._entries else None

    def repo_file(self, name: str) -> ByteSource | None:
        return open_file(self._snapshot, name, self._entries[name]) if self._prefix and name in self._entries else None


def locate_on_hub(
    source: str, revision: str | None, subfolder: str | None, *, token: str | bool | None
) -> tuple[Folder, str | None]:
    address = HubAddress.parse(source, revision, subfolder)
    if constants.is_offline_mode():
        return locate_on_disk(_cached_path(address))

    client = HubClient(address.repo, token=token)
    snapshot = Snapshot(client, client.head_of(address.revision or "main"))
    listing = client.list_files(snapshot.commit)
    entries = {path: entry for path, entry in listing.items() if not any(map(is_clutter, path.split("/")))}
    if address.path in entries:
        parent, _, name = address.path.rpartition("/")
        return HubFolder(snapshot, parent, entries, None if is_index(name) else name), name
    folder = HubFolder(snapshot, address.path, entries)
    if not folder.names:
        raise RefusedError(f"{folder.label}: the repo has no files there.")
    return folder, None


def _cache_folder(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")


def _cached_path(address: HubAddress) -> Path:
    repo = _cache_folder(address.repo)
    revision = address.revision or "main"
    reference = repo / "refs" / revision
    commit = reference.read_text(encoding="utf-8").strip() if reference.is_file() else revision
    path = repo / "snapshots" / commit / address.path
    if not path.exists():
        wanted = f"{address.repo}@{revision}/{address.path}".rstrip("/")
        raise RefusedError(
            f"Offline mode is on, and {wanted} is not in the local cache. "
            f"Unset HF_HUB_OFFLINE, or fetch it first with `hf download {address.repo}`."
        )
    return path
