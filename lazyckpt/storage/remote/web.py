"""Sources at http:// and https:// URLs, read by range."""

import base64
import os
import re
import urllib.error
import urllib.request
from collections.abc import Callable, Collection, Iterable, Iterator
from html.parser import HTMLParser
from http.client import HTTPException, HTTPResponse
from typing import NamedTuple
from urllib.parse import quote, unquote, urljoin, urlsplit

from lazyckpt.errors import JobError, RefusedError
from lazyckpt.storage import filenames
from lazyckpt.storage.credentials import split_credentials
from lazyckpt.storage.folder import Folder, Result, is_clutter, is_index
from lazyckpt.storage.jsonfile import read_object
from lazyckpt.storage.remote.downloads import download_pool
from lazyckpt.storage.remote.retry import RetryPolicy
from lazyckpt.storage.remote.url import RemoteFolder
from lazyckpt.storage.sizes import MIB, format_size
from lazyckpt.storage.source import ByteSource

_STALL_SECONDS = 30.0
_MOST_PAGES = 256
_LARGEST_PAGE = 8 * MIB
_LARGEST_WITHOUT_RANGES = 64 * MIB  # Each read of such a file downloads all that comes before it.
_ABSENT = (401, 403, 404, 410)  # A server that may not list says "forbidden" of a file that it lacks.
_WEIGHTS = [
    f"{stem}{ending}{index}"
    for stem in ("model", "pytorch_model", "diffusion_pytorch_model", "consolidated", "adapter_model")
    for ending in (".safetensors", ".bin")
    for index in ("", ".index.json")
]
_USUAL_NAMES = (
    *filenames.CONFIGS,
    *filenames.OTHER_SIDE_FILES,
    filenames.CHANNEL_SCALING,
    filenames.CARD,
    "LICENSE",
    *_WEIGHTS,
)


class _Version(NamedTuple):
    """A file's size, ETag and modification time, from the headers of a response."""

    size: int
    tag: str | None
    modified: str | None


class _Server:
    """An HTTP client for the files under one base URL. It sends the URL's login, but never after a redirect."""

    def __init__(self, scheme: str, login: str, location: str, query: str) -> None:
        self.label = scheme + location
        self._login = login
        self._query = f"?{query}" if query else ""
        self._has_answered = False

    def ask(self, name: str, span: range | None, read: Callable[[HTTPResponse], Result]) -> Result:
        """GETs a file or a range of it, and retries. Raises FileNotFoundError if the server does not give it."""
        label = f"{self.label}/{name}"
        retries = RetryPolicy(label, "the server")
        while True:
            try:
                with urllib.request.urlopen(self._request(name, span), timeout=_STALL_SECONDS) as response:
                    self._has_answered = True
                    return read(response)
            except urllib.error.HTTPError as error:
                with error:
                    cause = f"HTTP {error.code}"
                    if error.code in _ABSENT:
                        raise FileNotFoundError(cause) from None
                    if error.code == 416 and span:  # No range fits an empty file.
                        return self.ask(name, None, read)
                    is_transient = error.code in (408, 429) or error.code >= 500
            except (OSError, HTTPException, ValueError) as error:
                reason = getattr(error, "reason", error)
                cause = getattr(reason, "strerror", None) or type(reason).__name__  # Its text may hold the URL.
                is_transient = self._has_answered and not isinstance(error, ValueError)
            if not (is_transient and retries.wait(cause, is_outage=self._has_answered)):
                raise JobError(f"Cannot read {label}: {cause}.")

    def find(self, name: str) -> "WebFile | None":
        """Opens a file on the web server, or returns None if it is absent. It uses a GET, as signed URLs need."""
        try:
            version = self.ask(name, range(1), lambda response: _version_of(response, f"{self.label}/{name}"))
        except FileNotFoundError:
            return None
        return WebFile(self, name, version)

    def page(self, name: str) -> str | None:
        """The HTML at an address, or None if that is a file of another kind."""

        def read(response: HTTPResponse) -> str | None:
            is_page = response.headers["content-type"] and response.headers.get_content_type() == "text/html"
            return response.read(_LARGEST_PAGE).decode(errors="replace") if is_page else None

        return self.ask(name, None, read)

    def _request(self, name: str, span: range | None) -> urllib.request.Request:
        request = urllib.request.Request(f"{quote(self.label, safe='%/:[]@+=,')}/{quote(name)}{self._query}")
        if span:
            request.add_header("Range", f"bytes={span.start}-{span.stop - 1}")
        if self._login:
            request.add_unredirected_header("Authorization", f"Basic {_encoded(self._login)}")
        return request


class WebFile(ByteSource):
    """A file on a web server, read by range. Each response's headers show whether it was replaced."""

    remote = True

    def __init__(self, server: _Server, name: str, version: _Version) -> None:
        self._server = server
        self._name = name
        self._version = version
        self.size = version.size
        self.label = f"{server.label}/{name}"

    @property
    def identity(self) -> str:
        return f"{self.label}:{list(self._version)}"

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if not buffer:
            return
        try:
            self._server.ask(self._name, range(offset, offset + len(buffer)), lambda it: self._fill(it, offset, buffer))
        except FileNotFoundError as error:
            raise JobError(f"{self.label} is no longer served ({error}). If its URL has expired, renew it.") from None

    def _fill(self, response: HTTPResponse, offset: int, buffer: memoryview) -> None:
        if _version_of(response, self.label) != self._version:
            raise JobError(f"{self.label} changed after it was opened. Run again once nothing is writing to it.")
        start = _range_of(response)[0]
        if start > offset or (start < offset and self.size > _LARGEST_WITHOUT_RANGES):
            raise RefusedError(
                f"{self.label} has {format_size(self.size)}, and its server does not send ranges. Download it first."
            )
        while start < offset and (skipped := response.read(min(offset - start, MIB))):
            start += len(skipped)
        while buffer and (count := response.readinto(buffer)):
            buffer = buffer[count:]
        if buffer:
            raise ConnectionError(0, "the answer ended early")


class WebFolder(RemoteFolder):
    def __init__(self, server: _Server) -> None:
        self._server = server
        self._found: dict[str, WebFile | None] = {}
        self.label = server.label
        self.origin = {}
        self.names = []

    def file(self, name: str) -> ByteSource:
        if file := self.neighbour(name):
            return file
        raise RefusedError(f"{self.label}/{name} does not exist, or the server denies access to it.")

    def neighbour(self, name: str) -> ByteSource | None:
        if name not in self._found:
            self._found[name] = self._server.find(name)
        return self._found[name]

    def find_names(self, index: str | None = None) -> None:
        """Lists the folder: from the server's index pages, lazyckpt's manifest, or by trying each usual name."""
        names = set(self._linked_names())
        if not any(os.path.splitext(name)[1] not in ("", ".html") for name in names):
            manifest = self.neighbour(filenames.MANIFEST)
            written = read_object(manifest).get("files") if manifest else None
            names = {filenames.MANIFEST, *written} if isinstance(written, dict) else self._usual_names(index)
        self.names = sorted(filter(_is_inside_folder, names))
        if not self.names:
            raise RefusedError(f"{self.label} holds nothing, or the server denies access to it.")

    def _linked_names(self) -> Iterator[str]:
        root = unquote(urlsplit(self.label).path) + "/"
        folders = [""]
        for folder in folders:
            if len(folders) > _MOST_PAGES:
                raise RefusedError(f"{self.label} has more than {_MOST_PAGES} subfolders. Is this a checkpoint?")
            links = _Links()
            try:
                links.feed(self._server.page(folder) or "")
            except FileNotFoundError:
                continue
            for target in links.targets:
                address = urlsplit(urljoin(f"{self.label}/{quote(folder)}", target))
                name = unquote(address.path).removeprefix(root)
                if address.netloc != urlsplit(self.label).netloc or not _is_inside_folder(name.removesuffix("/")):
                    continue
                if not name.endswith("/"):
                    yield name
                elif name not in folders:
                    folders.append(name)

    def _usual_names(self, index: str | None) -> set[str]:
        names = self._existing([*_USUAL_NAMES, *filter(None, [index])])
        configs = [read_object(self.file(name)) for name in names if name.endswith("config.json")]
        if names & {"modules.json", "model_index.json"} or any("auto_map" in config for config in configs):
            raise RefusedError(
                f"{self.label}: the model has subfolders or code, which its server does not list. Download it first."
            )
        for name in [name for name in names if ".index." in name]:
            shards = read_object(self.file(name)).get("weight_map")
            if isinstance(shards, dict):
                names |= self._existing({shard for shard in shards.values() if isinstance(shard, str)})
        return names

    def _existing(self, candidates: Iterable[str]) -> set[str]:
        names: Collection[str] = list(filter(_is_inside_folder, candidates))
        with download_pool(self.connections) as pool:
            return {name for name, file in zip(names, pool.map(self.neighbour, names), strict=True) if file}


class _Links(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.targets: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and (target := dict(attrs).get("href")):
            self.targets.append(target)


def locate_on_web(url: str, subfolder: str | None) -> tuple[Folder, str | None]:
    """Opens a checkpoint at an http(s) URL. Returns its folder, and the file's name if the URL names a file."""
    scheme, login, location, query = split_credentials(url)
    if subfolder:
        location = f"{location.rstrip('/')}/{quote(subfolder)}"
    parent, _, name = location.rpartition("/")
    name = unquote(name)
    server = _Server(scheme, login, parent, query)
    if parent and name and _is_file(server, name):
        folder = WebFolder(server)
        if is_index(name):
            folder.find_names(name)
        else:
            folder.names = [name]
        return folder, name
    folder = WebFolder(_Server(scheme, login, location.rstrip("/"), query))
    folder.find_names()
    return folder, None


def _is_file(server: _Server, name: str) -> bool:
    try:
        return server.page(name) is None
    except FileNotFoundError:
        return False


def _is_inside_folder(name: str) -> bool:
    return not any(part in ("", ".", "..") or is_clutter(part) for part in name.split("/"))


def _encoded(login: str) -> str:
    user, _, password = login.partition(":")
    return base64.b64encode(f"{unquote(user)}:{unquote(password)}".encode()).decode()


def _range_of(response: HTTPResponse) -> tuple[int, int | None]:
    """Where an answer's body starts in the file, and the file's size if the answer gives it."""
    if response.status != 206:
        length = response.headers.get("content-length", "")
        return 0, int(length) if length.isdecimal() else None
    match = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers.get("content-range", ""))
    return (int(match[1]), int(match[2])) if match else (0, None)


def _version_of(response: HTTPResponse, label: str) -> _Version:
    size = _range_of(response)[1]
    if size is None or response.headers.get("content-encoding", "identity") != "identity":
        raise RefusedError(f"{label}: the server compresses it, or does not give its size. Download it first.")
    return _Version(size, response.headers["etag"], response.headers["last-modified"])
