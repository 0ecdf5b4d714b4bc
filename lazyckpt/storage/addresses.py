"""Tells local paths, URLs and Hub addresses apart, and parses them."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote

from lazyckpt.errors import RefusedError
from lazyckpt.storage import system
from lazyckpt.storage.credentials import without_credentials

HUB_SCHEME = "hf://"

_URL = re.compile(r"(?!hf://|file://)[a-z][a-z0-9+]+://")
_ADDRESS = re.compile(
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?"
    r"(?:/(?P<path>.*))?"
)


def is_on_hub(location: object) -> bool:
    return isinstance(location, str) and location.startswith(HUB_SCHEME)


def local_path(location: str | os.PathLike[str], what: str) -> Path:
    if not isinstance(location, str | os.PathLike) or not os.fspath(location) or "\0" in os.fspath(location):
        raise RefusedError(f"{what}: expected a path or a Hub address, found {location!r}.")
    return system.usable_path(Path(os.path.expanduser(location)))


def is_url(location: object) -> bool:
    return isinstance(location, str) and bool(_URL.match(location))


def is_on_s3(location: object) -> bool:
    return isinstance(location, str) and location.startswith(("s3://", "s3a://"))


def is_on_web(location: object) -> bool:
    return isinstance(location, str) and location.startswith(("http://", "https://"))


def without_file_scheme(location: str | os.PathLike[str]) -> str | os.PathLike[str]:
    is_file_url = isinstance(location, str) and location.startswith("file://")
    return system.path_of_file_url(str(location)) if is_file_url else location


@dataclass(frozen=True)
class HubAddress:
    """A parsed `org/name`, or `hf://org/name@revision/subfolder`."""

    repo: str
    revision: str | None
    path: str

    def __str__(self) -> str:
        revision = f"@{quote(self.revision, safe='')}" if self.revision else ""
        return f"{self.repo}{revision}/{self.path}".rstrip("/")

    @classmethod
    def parse(cls, text: str, revision: str | None = None, subfolder: str | None = None) -> "HubAddress":
        match = _ADDRESS.fullmatch(text.removeprefix(HUB_SCHEME))
        if not match:
            found = without_credentials(text)
            raise RefusedError(f"Expected a Hub address such as hf://org/name@revision/subfolder, found {found}.")
        written = unquote(match["revision"]) if match["revision"] else None
        if written and revision and written != revision:
            raise RefusedError(f"{text} names revision {written}, but revision={revision} was given too.")
        parts = [part for part in f"{match['path'] or ''}/{subfolder or ''}".split("/") if part not in ("", ".")]
        if ".." in parts:
            raise RefusedError(f"{text}: a subfolder cannot leave its repo.")
        return cls(match["repo"], written or revision, "/".join(parts))
