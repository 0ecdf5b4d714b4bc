"""Wraps calls into huggingface_hub with timeouts, plain errors, and logs that hold no signed URL."""

import logging
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from huggingface_hub import HfApi, get_session
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

from lazyckpt.errors import JobError, LazyCkptError
from lazyckpt.storage.hub.client import HubClient, Result, TransientError, refuse_over_quota, without_secrets
from lazyckpt.version import __version__

SILENCE_SECONDS = 120.0  # The Hub may think about a commit for a minute.
_LOGGERS = ("huggingface_hub.utils._http", httpx.__name__)
# Thousands of these would bury the job's own word of an outage.
_RETRY_CHATTER = re.compile(r"^Retrying in |thrown while requesting")

_this_thread = threading.local()


class RejectedError(JobError):
    """The Hub understood a request and turned it down, so nothing was changed."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


def call_once(client: HubClient, label: str, action: Callable[[HfApi], Result]) -> Result:
    """Calls huggingface_hub once. Raises `TransientError` if a retry may succeed."""
    api = HfApi(client.endpoint, client.token, library_name="lazyckpt", library_version=__version__)
    try:
        with _guarded():
            return action(api)
    except LazyCkptError:
        raise
    except Exception as error:  # The library wraps failures in several kinds, whose text holds signed addresses.
        cause = error.__cause__ if type(error) is RuntimeError and error.__cause__ else error
    # One thread's failure to connect closes the library's session under all the others.
    if isinstance(cause, httpx.RequestError) or "client has been closed" in str(cause):
        raise TransientError(type(cause).__name__, is_outage=True)
    if not isinstance(cause, HfHubHTTPError):
        refuse_over_quota(client.scrub(str(cause)), label)
        raise JobError(f"Cannot write {label}: {client.scrub(str(cause))}")
    status = cause.response.status_code
    said = client.scrub(cause.server_message or "no reason was given").rstrip(".")
    refuse_over_quota(said, label)
    if status in (401, 403) and not client.owns(str(cause.response.url)):
        raise TransientError(f"HTTP {status}: the upload address was refused")
    if status in (401, 403, 408, 429) or status >= 500:
        client.raise_for_status(status, cause.response.headers, label)
    raise RejectedError(f"The Hub did not accept {label} (HTTP {status}: {said}).", status)


def call(client: HubClient, label: str, action: Callable[[HfApi], Result]) -> Result:
    """Calls huggingface_hub with retries, for an action that is safe to repeat."""
    return client.retrying(lambda: call_once(client, label, action), label)


@contextmanager
def _guarded() -> Iterator[None]:
    """Applies the timeout and the log filter to this thread's calls into huggingface_hub."""
    hooks = get_session().event_hooks["request"]
    if _limit_silence not in hooks:
        hooks.append(_limit_silence)
    for name in _LOGGERS:
        logging.getLogger(name).addFilter(_scrub)
    _this_thread.inside = True
    try:
        yield
    finally:
        _this_thread.inside = False


def _limit_silence(request: Any) -> None:
    if getattr(_this_thread, "inside", False):
        request.extensions["timeout"] = httpx.Timeout(SILENCE_SECONDS).as_dict()


def _scrub(record: logging.LogRecord) -> bool:
    if getattr(_this_thread, "inside", False):
        record.msg = without_secrets(record.getMessage())
        record.args = None
        return not _RETRY_CHATTER.search(record.msg)
    return True
