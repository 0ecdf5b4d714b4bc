"""A Hub on this machine: the real routes, a second hostname as its CDN and Xet store, and faults on demand.

with LoopbackHub() as hub:
    hub.add("org/model", folder)
    hub.fail("download", "reset", times=2)
    ...  # With hub.environment(home) in a child process, or the `hub` fixture in this one.
"""

import contextlib
import json
import re
import socket
import struct
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

from tests.storage.hub import routes
from tests.storage.hub.repos import Blob, Repo, is_large
from tests.storage.hub.routes import READ_TOKEN, SIGNATURE, TOKEN, XET_TOKEN, Answer

__all__ = ["READ_TOKEN", "SIGNATURE", "TOKEN", "XET_TOKEN", "LoopbackHub"]


@dataclass
class Request:
    route: str
    method: str
    host: str
    path: str
    query: dict
    headers: dict
    time: float
    body: bytes = b""
    size: int = 0
    sent: int = 0

    @property
    def token(self):
        return self.headers.get("authorization", "").removeprefix("Bearer ")

    def json(self):
        return json.loads(self.body)


@dataclass
class _Fault:
    route: str
    kind: object
    times: int
    after: int


class LoopbackHub:
    def __init__(self, latency=0.0, *, discard=False, tls=None):
        """With `discard`, large uploads are counted and thrown away, and requests are not logged."""
        self.latency, self.discard = latency, discard
        self.repos, self.renamed, self.requests, self.errors = {}, {}, [], []
        self.grants, self.parts, self.xorbs, self.xet_files = {}, {}, {}, {}
        self.page_size, self.part_size, self.copies_between_repos = 1000, 2**20, True
        self.account, self.private_quota, self.most_files_in_commit = {}, None, None
        self.bytes_received = self.bytes_sent = 0
        self.lock, self.stopping = threading.RLock(), threading.Event()
        self._faults = []
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True, do_handshake_on_connect=False)
        scheme, port = "https" if tls else "http", self._server.server_port
        self.url, self.cdn = f"{scheme}://127.0.0.1:{port}", f"{scheme}://localhost:{port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.stopping.set()
        self._server.shutdown()
        self._server.server_close()
        assert not self.errors, self.errors

    def environment(self, home, *, xet=False):
        """For a child process that is to know no other Hub, login or cache."""
        return {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(home),
            "HF_HUB_CACHE": f"{home}/hub",
            "HF_ASSETS_CACHE": f"{home}/assets",
            "HF_XET_CACHE": f"{home}/xet",
            "HF_TOKEN": TOKEN,
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "0" if xet else "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1,localhost",
        } | ({} if self.discard else {"HF_XET_XORB_COMPRESSION_POLICY": "none"})

    def add(self, name, files, branch="main", **settings):
        """Commits a folder, or a dict of bytes or blobs, as the whole content of a branch."""
        if not isinstance(files, dict):
            paths = (path for path in Path(files).rglob("*") if path.is_file())
            files = {path.relative_to(files).as_posix(): path.read_bytes() for path in paths}
        blobs = {
            path: data if isinstance(data, Blob) else Blob(data, is_large(path, len(data)))
            for path, data in files.items()
        }
        return self.repos.setdefault(name, Repo(**settings)).commit(branch, blobs, "Add files")

    def files(self, name, revision="main"):
        repo = self.repos[name]
        return {path: blob.data for path, blob in repo.commits[repo.resolve(revision)].items()}

    def fail(self, route, kind, times=1, after=0):
        """After `after` requests to a function of `routes`, the next `times` meet a fault.

        `kind` is a status, an `Answer`, a function to call first, or: reset, stall, lost (acts, then resets),
        short, cut or stall-body (half of the body, then an honest end, a reset or silence), ignore-range.
        """
        self._faults.append(_Fault(route, kind, times, after))

    def mend(self):
        self._faults.clear()

    def seen(self, *names):
        return [request for request in self.requests if request.route in names]

    def next_fault(self, route):
        with self.lock:
            for fault in self._faults:
                if fault.route == route and fault.times:
                    if not fault.after:
                        fault.times -= 1
                        return fault.kind
                    fault.after -= 1
        return None


class _Server(ThreadingHTTPServer):
    request_queue_size = 256
    block_on_close = False

    def handle_error(self, request, address):
        """Clients that are killed or give up are part of the tests. Faults of the routes go to `errors`."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def respond(self):
        hub, url = self.server.hub, urlsplit(self.path)
        headers = {name.lower(): value for name, value in self.headers.items()}
        host = headers["host"].partition(":")[0]
        route, arguments = _find_route(self.command, host, url.path)
        request = Request(
            route.__name__, self.command, host, url.path, dict(parse_qsl(url.query)), headers, time.time()
        )
        self._receive(request, keep=not (hub.discard and route in (routes.put_xorb, routes.put_part)))
        if not hub.discard:
            hub.requests.append(request)
        if hub.latency:
            time.sleep(hub.latency)
        fault = hub.next_fault(request.route)
        if callable(fault):
            fault = fault()
        if fault in ("reset", "stall"):
            return self._break_off(stall=fault == "stall")
        if fault == "ignore-range":
            del request.headers["range"]
        answer = Answer(fault) if isinstance(fault, int) else fault if isinstance(fault, Answer) else None
        try:
            with hub.lock:
                hub.bytes_received += request.size
                answer = answer or route(hub, request, *arguments)
        except routes.Refusal as refusal:
            answer = refusal.answer
        except Exception as error:
            hub.errors.append(f"{request.route}: {error!r}")
            answer = Answer(400)
        return self._break_off() if fault == "lost" else self._send(request, answer, fault)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = respond

    def _receive(self, request, keep):
        pieces, sink = [], None if keep else memoryview(bytearray(2**20))
        for length in self._body_lengths(request.headers):
            request.size += length
            while length:
                if keep:
                    pieces.append(self.rfile.read(length))
                count = len(pieces[-1]) if keep else self.rfile.readinto(sink[:length])
                if not count:
                    raise ConnectionResetError
                length -= count
        request.body = b"".join(pieces)

    def _body_lengths(self, headers):
        if headers.get("transfer-encoding") != "chunked":
            yield int(headers.get("content-length", 0))
            return
        while length := int(self.rfile.readline(), 16):
            yield length
            self.rfile.readline()
        self.rfile.readline()

    def _send(self, request, answer, fault):
        body = answer.body
        if not isinstance(body, Blob):
            body = Blob(body if isinstance(body, bytes) else json.dumps(body).encode(), large=True, sha256="0")
        start, stop = answer.span or (0, body.size)
        half = (start + stop) // 2
        self.send_response(answer.status)
        for name, value in answer.headers.items():
            self.send_header(name, value)
        self.send_header("content-length", (half if fault == "short" else stop) - start)
        self.end_headers()
        if self.command != "HEAD":
            request.sent = (half if fault in ("short", "cut", "stall-body") else stop) - start
            self.server.hub.bytes_sent += request.sent
            body.send(self.connection, start, start + request.sent)
        if fault in ("cut", "stall-body"):
            self._break_off(stall=fault == "stall-body")

    def _break_off(self, *, stall=False):
        if stall:
            self.server.hub.stopping.wait(60)
        self.close_connection = True
        with contextlib.suppress(OSError):
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()


def _find_route(method, host, path):
    for methods, pattern, route in routes.CDN if host == "localhost" else routes.HUB:
        if method in methods and (match := re.fullmatch(pattern, path)):
            return route, [unquote(group or "") for group in match.groups()]
    return routes.unknown, []
