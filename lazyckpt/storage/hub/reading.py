"""Reads a Hub repo at one commit: its listing, and byte ranges of its files."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from huggingface_hub import constants, try_to_load_from_cache

from lazyckpt.errors import JobError, RefusedError
from lazyckpt.storage.folder import Folder, Result, is_clutter
from lazyckpt.storage.hub.address import HubAddress
from lazyckpt.storage.hub.client import CONNECTIONS, HubClient, TransientError, retrying
from lazyckpt.storage.local import LocalFile
from lazyckpt.storage.locate import is_index, locate
from lazyckpt.storage.source import ByteSource


class HubFile(ByteSource):
    remote = True

    def __init__(self, client: HubClient, commit: str, path: str, size: int) -> None:
        self.client, self.commit, self.path, self.size = client, commit, path, size
        self.label = f"hf://{client.repo}/{path}"
        self._location: str | None = None
        self._resolving = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return HubFile, (self.client, self.commit, self.path, self.size)

    @property
    def identity(self) -> str:
        return f"{self.client.repo}@{self.commit}/{self.path}"

    def read_into(self, offset: int, buffer: memoryview) -> None:
        retrying(lambda: self._fetch(offset, buffer), self.label)

    def _fetch(self, offset: int, buffer: memoryview) -> None:
        location, wanted = self._resolve(), f"{offset}-{offset + len(buffer) - 1}"
        headers = {"range": f"bytes={wanted}", "accept-encoding": "identity"}
        with self.client.stream("GET", location, headers) as response:
            if response.status_code in (401, 403, 410) or response.has_redirect_location:
                if self._location == location:
                    self._location = None
                raise TransientError(f"HTTP {response.status_code}: the download address was refused")
            self.client.raise_for_status(response, self.label)
            whole = response.status_code == 200 and len(buffer) == self.size
            if not whole and response.headers.get("content-range") != f"bytes {wanted}/{self.size}":
                raise JobError(
                    f"{self.label}: asked for bytes {wanted}, but the server ignored the range. "
                    "Bypass the proxy or mirror, or download the repo first."
                )
            done = 0
            for piece in response.iter_raw():
                if done + len(piece) > len(buffer):
                    raise TransientError("the body was too long")
                buffer[done : done + len(piece)] = piece
                done += len(piece)
            if done < len(buffer):
                raise TransientError("the body was too short")

    def _resolve(self) -> str:
        """Asks once, without a range: an address obtained with a range is signed for that range alone."""
        with self._resolving:
            if location := self._location:
                return location
            location = f"{self.client.endpoint}/{self.client.repo}/resolve/{self.commit}/{quote(self.path)}"
            for _ in range(5):
                with self.client.stream("HEAD", location) as response:
                    response.read()
                    if not response.has_redirect_location:
                        self.client.raise_for_status(response, self.label)
                        break
                    location = str(response.url.join(response.headers["location"]))
                if urlsplit(location)[:2] != urlsplit(self.client.endpoint)[:2]:
                    break
            self._location = location
            return location


class HubFolder(Folder):
    def __init__(self, client: HubClient, commit: str, path: str, sizes: dict[str, int]) -> None:
        self._client, self._commit, self._sizes = client, commit, sizes
        self._prefix = f"{path}/" if path else ""
        self._opened: dict[str, ByteSource] = {}
        self.label = f"hf://{client.repo}/{path}".rstrip("/")
        self.origin = {"repo": client.repo, "revision": commit} | ({"subfolder": path} if path else {})
        self.names = sorted(name.removeprefix(self._prefix) for name in sizes if name.startswith(self._prefix))

    def file(self, name: str) -> ByteSource:
        if name not in self._opened:
            path = self._prefix + name
            cached = try_to_load_from_cache(self._client.repo, path, revision=self._commit)
            local = LocalFile(Path(cached)) if isinstance(cached, str) else None
            usable = local is not None and local.size == self._sizes[path]
            self._opened[name] = (
                local if local and usable else HubFile(self._client, self._commit, path, self._sizes[path])
            )
        return self._opened[name]

    def read_each(self, names: Sequence[str], read: Callable[[ByteSource], Result]) -> list[Result]:
        with ThreadPoolExecutor(2 * CONNECTIONS) as pool:
            return list(pool.map(read, [self.file(name) for name in names]))


def locate_on_hub(
    source: str, revision: str | None, subfolder: str | None, token: str | bool | None
) -> tuple[Folder, str | None]:
    address = HubAddress.parse(source, revision, subfolder)
    if constants.is_offline_mode():
        return locate(_cached_snapshot(address) / address.path)

    client = HubClient(address.repo, token)
    commit, sizes = _list_files(client, address)
    if address.path in sizes:
        parent, _, name = address.path.rpartition("/")
        return HubFolder(client, commit, parent, sizes if is_index(name) else {address.path: sizes[address.path]}), name
    folder = HubFolder(client, commit, address.path, sizes)
    if not folder.names:
        raise RefusedError(f"{folder.label}: the repo has no files there.")
    return folder, None


def _list_files(client: HubClient, address: HubAddress) -> tuple[str, dict[str, int]]:
    api = f"{client.endpoint}/api/models/{address.repo}"
    label = address.repo + (f"@{address.revision}" if address.revision else "")
    sizes: dict[str, int] = {}
    try:
        commit = client.get_json(f"{api}/revision/{quote(address.revision or 'main', safe='')}", label)[0]["sha"]
        page: str | None = f"{api}/tree/{commit}?recursive=true"
        while page:
            entries, page = client.get_json(page, label)
            sizes |= {entry["path"]: int(entry["size"]) for entry in entries if entry["type"] == "file"}
    except (LookupError, TypeError, ValueError) as error:
        raise JobError(f"{label}: the Hub's listing was not understood ({error!r}).") from error
    for path in sizes:
        if {"", ".", ".."} & set(path.split("/")):
            raise RefusedError(f"{label} lists the file {path!r}, whose path leaves the repo.")
    return commit, {path: size for path, size in sizes.items() if not any(map(is_clutter, path.split("/")))}


def _cached_snapshot(address: HubAddress) -> Path:
    repo = Path(constants.HF_HUB_CACHE, f"models--{address.repo.replace('/', '--')}")
    revision = address.revision or "main"
    reference = repo / "refs" / revision
    snapshot = repo / "snapshots" / (reference.read_text().strip() if reference.is_file() else revision)
    if not snapshot.is_dir():
        raise RefusedError(
            f"Offline mode is on, and {address.repo}@{revision} is not in the local cache. "
            f"Unset HF_HUB_OFFLINE, or fetch it first with `hf download {address.repo}`."
        )
    return snapshot
