"""HTTP to the Hub, with timeouts and retries, and with the token sent to the Hub's own origin only.

Messages name the repo and file, never a URL: a signed URL is a credential.
"""

import functools
import json
import random
import re
import ssl
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from http.client import HTTPException, HTTPResponse
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, urljoin

from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from lazyckpt.errors import JobError, RefusedError
from lazyckpt.storage.folder import MAX_FILES
from lazyckpt.storage.hub.connections import exchange, origin
from lazyckpt.version import __version__

Result = TypeVar("Result")

CONNECTIONS = 16
ATTEMPTS = 8
STALL_SECONDS = 30.0
FIRST_BACKOFF_SECONDS = 0.25
MOST_REDIRECTS = 5
_LONGEST_WAIT_SECONDS = 600.0
_SECRETS = re.compile(r"(?<=\?)[^\s'\"]*=[^\s'\"]*|(?<=Bearer )[^\s'\"]+|\bhf_[A-Za-z0-9]{20,}")


class TransientError(Exception):
    """A failure that another attempt may not meet."""

    def __init__(self, cause: str, wait: float | None = None) -> None:
        super().__init__(cause)
        self.wait = wait


class MissingRepoError(RefusedError):
    """The repo does not exist, or this token may not know that it does."""


class MissingRevisionError(RefusedError):
    pass


class Entry(NamedTuple):
    """A file in a repo's listing."""

    size: int
    git_hash: str | None = None
    sha256: str | None = None
    """Known for files in large-file storage."""
    xet_hash: str | None = None


class HubClient:
    def __init__(self, repo: str, token: str | bool | None, endpoint: str | None = None) -> None:
        self.repo = repo
        self.endpoint = endpoint or constants.ENDPOINT.rstrip("/")
        self.token = token
        self.api = f"{self.endpoint}/api/models/{repo}"

    def __reduce__(self) -> tuple[Any, ...]:
        """Leaves the headers behind: a stored login stays on its own machine."""
        return HubClient, (self.repo, self.token, self.endpoint)

    @functools.cached_property
    def headers(self) -> dict[str, str]:
        try:
            headers = build_hf_headers(token=self.token, library_name="lazyckpt", library_version=__version__)
        except OSError as error:
            raise RefusedError("token=True, but no token is stored. Log in with `hf auth login`.") from error
        if not re.fullmatch(r"Bearer [!-~]+", headers.get("authorization", "Bearer none")):
            raise RefusedError("The Hub token is empty, or holds spaces or other stray characters. Copy it again.")
        return headers

    def owns(self, url: str) -> bool:
        return origin(url) == origin(self.endpoint)

    @contextmanager
    def stream(
        self, method: str, url: str, headers: Mapping[str, str] | None = None, body: bytes | None = None
    ) -> Iterator[HTTPResponse]:
        """The response at the end of any redirects. A HEAD stops where they leave the Hub."""
        for _ in range(MOST_REDIRECTS):
            sent = self.headers if self.owns(url) else {"user-agent": self.headers["user-agent"]}
            with exchange(method, url, {**sent, **(headers or {})}, body, STALL_SECONDS) as response:
                moved = response.status in (301, 302, 303, 307, 308) and response.headers["location"]
                if moved:
                    url = urljoin(url, moved)
                response.url = url
                if not moved or (method == "HEAD" and not self.owns(url)):
                    yield response
                    return
            if not self.owns(url):
                headers = {name: value for name, value in (headers or {}).items() if name != "authorization"}
        raise TransientError("too many redirects")

    def call(self, url: str, label: str, send: Any = None, headers: Mapping[str, str] | None = None) -> Any:
        """GETs JSON, or POSTs `send` where repeating that does no harm."""
        return self._page(url, label, send, headers)[0]

    def head_of(self, revision: str) -> str:
        label = self.repo if revision == "main" else f"{self.repo}@{revision}"
        with understood(label):
            commit: str = self.call(f"{self.api}/revision/{quote(revision, safe='')}", label)["sha"]
            if not re.fullmatch(r"[0-9a-f]{40,64}", commit):
                raise ValueError("it names no commit")
        return commit

    def list_files(self, commit: str) -> dict[str, Entry]:
        files: dict[str, Entry] = {}
        page = f"{self.api}/tree/{commit}?recursive=true"
        seen = set[str]()
        with understood(self.repo):
            while page:
                if page in seen or len(seen) + len(files) > MAX_FILES:
                    raise ValueError("its listing does not end")
                seen.add(page)
                items, page = self._page(page, self.repo)
                for item in items:
                    if item["type"] != "file":
                        continue
                    if {"", ".", ".."} & set(item["path"].split("/")):
                        raise RefusedError(f"{self.repo} lists the file {item['path']!r}, whose path leaves the repo.")
                    sha256 = (item.get("lfs") or {}).get("oid")
                    files[item["path"]] = Entry(int(item["size"]), item.get("oid"), sha256, item.get("xetHash"))
        return files

    def raise_for_status(self, status: int, headers: Any, label: str) -> None:
        if status < 400:
            return
        code = headers.get("x-error-code")
        said = self.scrub(headers.get("x-error-message") or "")
        detail = f"HTTP {status}: {said.rstrip('.')}" if said else f"HTTP {status}"
        if status in (408, 429) or status >= 500:
            raise TransientError(detail, _requested_wait(status, headers))
        if code == "GatedRepo":
            raise RefusedError(
                f"{self.repo} is gated. Accept its terms on its Hub page, then log in with `hf auth login`."
            )
        if code == "RevisionNotFound":
            raise MissingRevisionError(f"{label}: the repo has no such branch, tag or commit.")
        if code == "EntryNotFound":
            raise RefusedError(f"{label}: the repo has no such file or folder.")
        if status == 401 and "authorization" not in self.headers:
            raise MissingRepoError(
                f"{self.repo} is private or does not exist, and no token was found. "
                "Check the name, or log in with `hf auth login`."
            )
        if status == 401:
            raise RefusedError(f"The Hub rejected the token for {label} ({detail}). Log in again with `hf auth login`.")
        if status == 403:
            raise RefusedError(f"The Hub denied access to {label} ({detail}). Check your token's permissions.")
        if status == 404:
            raise MissingRepoError(f"{label} is neither a local path nor a Hub repo that your token can see.")
        raise JobError(f"{label}: the Hub answered {detail}.")

    def scrub(self, text: str) -> str:
        """Text from elsewhere, made fit for a message."""
        token = self.headers.get("authorization", "").removeprefix("Bearer ")
        return without_secrets(text.replace(token, "***") if token else text)

    def _page(
        self, url: str, label: str, send: Any = None, headers: Mapping[str, str] | None = None
    ) -> tuple[Any, str]:
        """The body, and the address of the next page if there is one."""
        method = "GET"
        body = None
        sent = dict(headers or {})
        if send is not None:
            method = "POST"
            body = json.dumps(send).encode()
            sent.setdefault("content-type", "application/json")

        def attempt() -> tuple[Any, str]:
            with self.stream(method, url, sent, body) as response:
                self.raise_for_status(response.status, response.headers, label)
                following = re.search(r'<([^>]+)>;\s*rel="?next', response.headers.get("link", ""))
                try:
                    return json.loads(response.read()), urljoin(url, following[1]) if following else ""
                except ValueError:
                    raise TransientError("the answer was not JSON") from None

        return retrying(attempt, label)


def without_secrets(text: str) -> str:
    return _SECRETS.sub("***", text)


@contextmanager
def understood(label: str) -> Iterator[None]:
    """For a block that picks an answer apart: one of another shape becomes a JobError."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise JobError(f"{label}: the Hub's answer was not understood ({error!r}). Check HF_ENDPOINT.") from error


def retrying(attempt: Callable[[], Result], label: str) -> Result:
    """Repeats `attempt` after passing failures, with growing pauses, and ends in a JobError."""
    for number in range(ATTEMPTS):
        wait = None
        try:
            return attempt()
        except TransientError as error:
            cause = str(error)
            wait = error.wait
        except ssl.SSLCertVerificationError as error:
            raise JobError(
                f"Cannot reach {label}: the server's certificate is not trusted ({error.verify_message}). "
                "Behind a proxy of your own, name its authority in SSL_CERT_FILE."
            ) from None
        except (OSError, HTTPException, ValueError) as error:
            cause = getattr(error, "strerror", None) or type(error).__name__  # Its text may hold the URL.
        if wait is None:
            wait = FIRST_BACKOFF_SECONDS * 2**number * random.uniform(0.5, 1)
        if number + 1 < ATTEMPTS:
            time.sleep(wait)
    raise JobError(
        f"Cannot reach {label} on the Hub after {ATTEMPTS} attempts ({cause}). Check the connection and run "
        "again. To read from the local cache instead, set HF_HUB_OFFLINE=1."
    )


def _requested_wait(status: int, headers: Any) -> float | None:
    """The seconds for which the server asks to be left alone, if it says."""
    # Every answer states when the quota renews, but only a 429 means that it is used up.
    match = None
    if status == 429:
        match = re.search(r"\br=0;\s*t=(\d+)", headers.get("ratelimit", ""))
    match = match or re.fullmatch(r"(\d+)", headers.get("retry-after", ""))
    if not match:
        return None
    return min(float(match[1]), _LONGEST_WAIT_SECONDS) + FIRST_BACKOFF_SECONDS
