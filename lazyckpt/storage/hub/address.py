"""Hub addresses: `org/name`, or `hf://org/name@revision/subfolder`."""

import re
from dataclasses import dataclass
from urllib.parse import unquote

from lazyckpt.errors import RefusedError
from lazyckpt.storage.credentials import without_credentials
from lazyckpt.storage.locate import HUB_SCHEME

_ADDRESS = re.compile(
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?"
    r"(?:/(?P<path>.*))?"
)


@dataclass(frozen=True)
class HubAddress:
    repo: str
    revision: str | None
    path: str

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
