"""A pool of kept-alive HTTP connections, which receive a body straight into the caller's buffer.

urllib3 copies each body once more, which takes about half as much CPU time again, and it logs signed URLs.
"""

import base64
import functools
import ssl
import urllib.request
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http.client import HTTPConnection, HTTPResponse, HTTPSConnection
from urllib.parse import SplitResult, unquote, urlsplit

from lazyckpt.errors import JobError, RefusedError
from lazyckpt.storage import system

_MOST_IDLE = 64
_SMALL_BODY = 1 << 16

_idle: defaultdict[tuple[str, str], list[HTTPConnection]] = defaultdict(list)
_lock = system.fork_safe_lock()
system.call_after_fork(_idle.clear)


def origin(url: str) -> tuple[str, str]:
    parts = urlsplit(url)
    return parts.scheme, parts.netloc.lower()


@contextmanager
def exchange(
    method: str, url: str, headers: Mapping[str, str], body: bytes | None, timeout: float
) -> Iterator[HTTPResponse]:
    """Makes one idempotent HTTP request on a pooled connection. `timeout` bounds each silence, not the whole."""
    parts = urlsplit(url)
    key = origin(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise JobError("Expected an http or https address for the Hub or its download. Check HF_ENDPOINT.")
    proxy = _proxy_for(*key)
    target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
    if proxy and parts.scheme == "http":
        target = f"http://{parts.netloc}{target}"
        headers = {**headers, **_proxy_login(proxy)}

    with _lock:
        kept = _idle[key].pop() if _idle[key] else None
    connection = kept or _connect(parts, proxy, timeout)
    reusable = False
    try:
        try:
            response = _send(connection, method, target, headers, body, timeout)
        except (ConnectionError, ssl.SSLEOFError):
            if kept is None:
                raise
            connection.close()  # The server closed it while it was idle, which is no failure.
            response = _send(connection, method, target, headers, body, timeout)
        with response:
            yield response
            if not response.isclosed() and response.length is not None and response.length <= _SMALL_BODY:
                response.read()
            reusable = response.isclosed() and not response.will_close
    finally:
        with _lock:
            if reusable and len(_idle[key]) < _MOST_IDLE:
                _idle[key].append(connection)
            else:
                connection.close()


def _send(
    connection: HTTPConnection, method: str, target: str, headers: Mapping[str, str], body: bytes | None, timeout: float
) -> HTTPResponse:
    connection.timeout = timeout
    if connection.sock:
        connection.sock.settimeout(timeout)
    connection.request(method, target, body, headers)
    return connection.getresponse()


def _connect(parts: SplitResult, proxy: SplitResult | None, timeout: float) -> HTTPConnection:
    host = parts.hostname or ""
    port = parts.port or (443 if parts.scheme == "https" else 80)
    first_hop = (proxy.hostname or "", proxy.port or 80) if proxy else (host, port)
    if parts.scheme == "http":
        return HTTPConnection(*first_hop, timeout=timeout)
    with _lock:  # Each context holds all trusted certificates, so only one thread may build it.
        context = _tls_context()
    connection = HTTPSConnection(*first_hop, timeout=timeout, context=context)
    if proxy:
        connection.set_tunnel(host, port, _proxy_login(proxy))
    return connection


@functools.cache
def _tls_context() -> ssl.SSLContext:
    """The TLS context, with the certificate authorities that huggingface_hub trusts."""
    from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

    context: ssl.SSLContext = httpx.create_ssl_context()
    return context


@functools.cache
def _proxy_for(scheme: str, host: str) -> SplitResult | None:
    proxies = urllib.request.getproxies()
    address = proxies.get(scheme) or proxies.get("all")
    if not address or urllib.request.proxy_bypass(host):
        return None
    proxy = urlsplit(address if "://" in address else f"http://{address}")
    if proxy.scheme != "http":
        raise RefusedError(
            f"The environment names a {proxy.scheme} proxy, and lazyckpt speaks only to http:// proxies. "
            f"Set {scheme.upper()}_PROXY to one, or download the repo first."
        )
    return proxy


def _proxy_login(proxy: SplitResult) -> dict[str, str]:
    if proxy.username is None:
        return {}
    login = f"{unquote(proxy.username)}:{unquote(proxy.password or '')}"
    return {"proxy-authorization": f"Basic {base64.b64encode(login.encode()).decode()}"}
