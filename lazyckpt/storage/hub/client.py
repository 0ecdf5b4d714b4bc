"""HTTP to the Hub, with timeouts and retries, and with the token sent to the Hub's own origin only.

Messages name the repo and file, never a URL: a signed URL is a credential.
"""

import functools
import random
import re
import time
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import urlsplit

from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers, httpx  # type: ignore[attr-defined]

from lazyckpt.errors import JobError, RefusedError
from lazyckpt.version import __version__

Result = TypeVar("Result")

CONNECTIONS = 16
ATTEMPTS = 8
STALL_SECONDS = 30.0
FIRST_BACKOFF_SECONDS = 0.25
_LONGEST_WAIT_SECONDS = 600.0


class TransientError(Exception):
    """A failure that another attempt may not meet."""

    def __init__(self, cause: str, wait: float | None = None) -> None:
        super().__init__(cause)
        self.wait = wait


@functools.cache
def _pool() -> Any:
    # huggingface_hub's shared client has no timeout, and one thread's error can close it for all.
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=4 * CONNECTIONS)
    return httpx.Client(limits=limits, follow_redirects=False)


class HubClient:
    def __init__(self, repo: str, token: str | bool | None) -> None:
        self.repo, self.endpoint, self._token = repo, constants.ENDPOINT.rstrip("/"), token

    def stream(self, method: str, url: str, headers: dict[str, str] | None = None) -> Any:
        """A context manager for the response."""
        own = urlsplit(url)[:2] == urlsplit(self.endpoint)[:2]
        sent = self._hub_headers if own else {"user-agent": self._hub_headers["user-agent"]}
        return _pool().stream(method, url, headers=sent | (headers or {}), timeout=STALL_SECONDS)

    def get_json(self, url: str, label: str) -> tuple[Any, str | None]:
        """The body, and the address of the next page if there is one."""

        def attempt() -> tuple[Any, str | None]:
            address = url
            for _ in range(5):  # A renamed repo redirects.
                with self.stream("GET", address) as response:
                    if response.has_redirect_location:
                        address = str(response.url.join(response.headers["location"]))
                        continue
                    self.raise_for_status(response, label)
                    response.read()
                    try:
                        return response.json(), response.links.get("next", {}).get("url")
                    except ValueError:
                        raise TransientError("the answer was not JSON") from None
            raise TransientError("too many redirects")

        return retrying(attempt, label)

    def raise_for_status(self, response: Any, label: str) -> None:
        status, code = response.status_code, response.headers.get("x-error-code")
        if status < 300:
            return
        if status in (408, 429) or status >= 500:
            raise TransientError(f"HTTP {status}", _requested_wait(response.headers) if status == 429 else None)
        if code == "GatedRepo":
            raise RefusedError(
                f"{self.repo} is gated. Accept its terms on its Hub page, then log in with `hf auth login`."
            )
        if code == "RevisionNotFound":
            raise RefusedError(f"{label}: the repo has no such branch, tag or commit.")
        if code == "EntryNotFound":
            raise RefusedError(f"{label}: the repo has no such file or folder.")
        if status == 401 and "authorization" not in self._hub_headers:
            raise RefusedError(
                f"{self.repo} is private or does not exist, and no token was found. "
                "Check the name, or log in with `hf auth login`."
            )
        if status in (401, 403):
            raise RefusedError(f"The Hub denied access to {label} (HTTP {status}). Check the name and your token.")
        if status == 404:
            raise RefusedError(f"{label} is neither a local path nor a Hub repo that your token can see.")
        raise JobError(f"Cannot read {label}: the Hub answered HTTP {status}.")

    @functools.cached_property
    def _hub_headers(self) -> dict[str, str]:
        try:
            return build_hf_headers(token=self._token, library_name="lazyckpt", library_version=__version__)
        except OSError as error:
            raise RefusedError("token=True, but no token is stored. Log in with `hf auth login`.") from error


def retrying(attempt: Callable[[], Result], label: str) -> Result:
    for number in range(ATTEMPTS):
        wait = None
        try:
            return attempt()
        except TransientError as error:
            cause, wait = str(error), error.wait
        except httpx.RequestError as error:
            cause = type(error).__name__  # Its text may hold the URL.
        if number + 1 < ATTEMPTS:
            time.sleep(FIRST_BACKOFF_SECONDS * 2**number * random.uniform(0.5, 1) if wait is None else wait)
    raise JobError(
        f"Cannot reach {label} on the Hub after {ATTEMPTS} attempts ({cause}). Check the connection and run "
        "again, or set HF_HUB_OFFLINE=1 to use the local cache."
    )


def _requested_wait(headers: Any) -> float | None:
    match = re.search(r"\bt=(\d+)", headers.get("ratelimit", "")) or re.fullmatch(
        r"(\d+)", headers.get("retry-after", "")
    )
    return min(float(match[1]), _LONGEST_WAIT_SECONDS) if match else None
