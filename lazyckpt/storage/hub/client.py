"""HTTP to the Hub, with timeouts and retries, and with the token sent to the Hub's own origin only.

Messages name the repo and file, never a URL: a signed URL is a credential.
"""

import functools
import json
import re
import ssl
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC
from email.utils import parsedate_to_datetime
from http.client import HTTPException, HTTPResponse
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, urljoin

from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from lazyckpt.errors import JobError, RefusedError
from lazyckpt.storage.folder import MAX_FILES
from lazyckpt.storage.hub.connections import exchange, origin
from lazyckpt.storage.remote.retry import RetryPolicy
from lazyckpt.version import __version__

Result = TypeVar("Result")

STALL_SECONDS = 30.0
MOST_REDIRECTS = 5
_LONGEST_WAIT_SECONDS = 3600.0  # The Hub counts commits by the hour.
_QUOTA = re.compile(r"storage (limit|quota|space|patterns)|(limit|quota) of .*storage", re.IGNORECASE)
_SECRETS = re.compile(r"(?<=\?)[^\s'\"]*=[^\s'\"]*|(?<=Bearer )[^\s'\"]+|\bhf_[A-Za-z0-9]{20,}")


class TransientError(Exception):
    """A failure that is worth retrying."""

    def __init__(self, cause: str, wait: float | None = None, *, is_outage: bool = False) -> None:
        super().__init__(cause)
        self.wait = wait
        self.is_outage = is_outage
        """Whether the server is down, overloaded or out of reach, and did not just give a wrong answer."""


class MissingRepoError(RefusedError):
    """The repo does not exist, or this token may not know that it does."""


class MissingRevisionError(RefusedError):
    pass


class Entry(NamedTuple):
    """The size and hashes of one file in a Hub repo's listing."""

    size: int
    git_hash: str | None = None
    sha256: str | None = None
    """Known for files in large-file storage."""
    xet_hash: str | None = None


class HubClient:
    """Makes HTTP requests about one Hub repo, with retries, and turns failures into clear errors."""

    def __init__(self, repo: str, *, token: str | bool | None, endpoint: str | None = None) -> None:
        self.repo = repo
        self.endpoint = endpoint or constants.ENDPOINT.rstrip("/")
        self.token = token
        self.api = f"{self.endpoint}/api/models/{repo}"
        self.answered: set[tuple[str, str]] = set()
        """The servers that have answered at least once. Only for those is an outage waited out."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the client without its headers, so that a stored login stays on its own machine."""
        return functools.partial(_on_worker, token=self.token, endpoint=self.endpoint), (self.repo,)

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
        """Makes an HTTP request, follows redirects, and yields the response. A HEAD is not followed off the Hub."""
        for _ in range(MOST_REDIRECTS):
            sent = self.headers if self.owns(url) else {"user-agent": self.headers["user-agent"]}
            with exchange(method, url, {**sent, **(headers or {})}, body, STALL_SECONDS) as response:
                if not means_outage(response.status):
                    self.answered.add(origin(url))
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
        """Makes a JSON request with retries: a GET, or a POST of `send`, which must be safe to repeat."""
        return self._page(url, label, send, headers)[0]

    def head_of(self, revision: str) -> str:
        label = self.repo if revision == "main" else f"{self.repo}@{revision}"
        with parsing_answer(label):
            commit: str = self.call(f"{self.api}/revision/{quote(revision, safe='')}", label)["sha"]
            if not re.fullmatch(r"[0-9a-f]{40,64}", commit):
                raise ValueError("it names no commit")
        return commit

    def list_files(self, commit: str) -> dict[str, Entry]:
        files: dict[str, Entry] = {}
        page = f"{self.api}/tree/{commit}?recursive=true"
        seen = set[str]()
        with parsing_answer(self.repo):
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
        if means_outage(status):
            raise TransientError(detail, _requested_wait(status, headers), is_outage=True)
        refuse_over_quota(said, label)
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

    def retrying(
        self, attempt: Callable[[], Result], label: str, has_worked: Callable[[], bool] | None = None
    ) -> Result:
        """Calls `attempt`, retries it after transient failures, and in the end raises a JobError.

        A long outage is waited out only if `has_worked()` says that the server answered before. By default, that server
        is the Hub.
        """
        retries = RetryPolicy(label)
        while True:
            try:
                return attempt()
            except TransientError as error:
                failure = error
            except ssl.SSLCertVerificationError as error:
                raise JobError(
                    f"Cannot reach {label}: the server's certificate is not trusted ({error.verify_message}). "
                    "Behind a proxy of your own, name its authority in SSL_CERT_FILE."
                ) from None
            except (OSError, HTTPException, ValueError) as error:
                cause = getattr(error, "strerror", None) or type(error).__name__  # Its text may hold the URL.
                failure = TransientError(cause, is_outage=not isinstance(error, ValueError))
            is_known = has_worked() if has_worked else origin(self.endpoint) in self.answered
            if not retries.wait(str(failure), is_outage=failure.is_outage and is_known, asked=failure.wait):
                raise JobError(
                    f"Cannot reach {label} on the Hub after {retries.spent} ({failure}). Check the connection and "
                    "run again. To read from the local cache instead, set HF_HUB_OFFLINE=1."
                )

    def scrub(self, text: str) -> str:
        """Removes the token and signed queries from a server's or library's text, for a message."""
        token = self.headers.get("authorization", "").removeprefix("Bearer ")
        return without_secrets(text.replace(token, "***") if token else text)

    def _page(
        self, url: str, label: str, send: Any = None, headers: Mapping[str, str] | None = None
    ) -> tuple[Any, str]:
        """Fetches one page of JSON. Returns it, with the URL of the next page if there is one."""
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

        return self.retrying(attempt, label, lambda: origin(url) in self.answered)


_answered_on_worker: set[tuple[str, str]] = set()


def _on_worker(repo: str, *, token: str | bool | None, endpoint: str) -> HubClient:
    """Rebuilds a pickled client on a Dask worker, sharing the set of servers that have answered there."""
    client = HubClient(repo, token=token, endpoint=endpoint)
    client.answered = _answered_on_worker
    return client


def means_outage(status: int) -> bool:
    return status in (408, 429) or status >= 500


def without_secrets(text: str) -> str:
    return _SECRETS.sub("***", text)


@contextmanager
def parsing_answer(label: str) -> Iterator[None]:
    """Turns an error in parsing an unexpected answer of the Hub into a JobError."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise JobError(f"{label}: the Hub's answer was not understood ({error!r}). Check HF_ENDPOINT.") from error


def refuse_over_quota(said: str, label: str) -> None:
    """Raises a JobError if the Hub's error message `said` is about the storage quota."""
    if _QUOTA.search(said):
        raise JobError(
            f"The account's storage quota on the Hub has no room for {label} ({said.rstrip('.')}). A free account has "
            "100 GB for all of its private repos. Make the repo public, free some storage or upgrade the plan, "
            "then run the job again to resume it."
        )


def _requested_wait(status: int, headers: Any) -> float | None:
    """The seconds that the server asks to wait before a retry, from Retry-After or its rate limit."""
    # Every answer states when the quota renews, but only a 429 means that it is used up.
    match = None
    if status == 429:
        match = re.search(r"\br=0;\s*t=(\d+)", headers.get("ratelimit", ""))
    retry_after = headers.get("retry-after", "").strip()
    match = match or re.fullmatch(r"(\d+)", retry_after)
    if match:
        return min(float(match[1]), _LONGEST_WAIT_SECONDS)
    # Its other form is a date: https://www.rfc-editor.org/rfc/rfc9110#name-retry-after.
    until = _timestamp(retry_after)
    if until is None:
        return None
    now = _timestamp(headers.get("date", "")) or time.time()  # This machine's clock may be wrong.
    return min(max(0.0, until - now), _LONGEST_WAIT_SECONDS)


def _timestamp(date: str) -> float | None:
    try:
        moment = parsedate_to_datetime(date)
    except (ValueError, OverflowError):
        return None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
