"""moto's S3 on a loopback port, behind a gate that records requests, shortens pages and injects faults."""

import contextlib
import io
import logging
import os
import threading
import uuid
from dataclasses import dataclass
from urllib.parse import parse_qsl

import fsspec
import pytest

_PAGE_SIZES = {"list-type": "max-keys", "uploadId": "max-parts"}
STATUSES = {"AccessDenied": "403 Forbidden", "SlowDown": "503 Slow Down", "InternalError": "500 Internal Server Error"}


@dataclass(frozen=True)
class S3Request:
    method: str
    path: str
    query: dict
    size: int

    @property
    def is_part(self):
        return self.method == "PUT" and "partNumber" in self.query

    @property
    def changes_something(self):
        return self.method not in ("GET", "HEAD")


class S3Server:
    def __init__(self):
        from moto.moto_server.werkzeug_app import create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._moto = create_backend_app("s3")
        self._server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self._lock = threading.Lock()
        self.reset()

    def reset(self):
        self.requests = []
        self.page_size = None
        self.fault = lambda request: None
        """Gives an error code of `STATUSES`, "lost" to carry a request out and fail, or "cut" to send half."""

    @property
    def environment(self):
        """Keeps every client on this server, and away from the user's credentials and any metadata service."""
        return {
            "AWS_ACCESS_KEY_ID": "dummy-key",
            "AWS_SECRET_ACCESS_KEY": "dummy-secret",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ENDPOINT_URL": self.url,
            "FSSPEC_S3_ENDPOINT_URL": self.url,
            "AWS_MAX_ATTEMPTS": "1",  # Or the client's own pauses would slow the tests of faults.
            "NO_PROXY": "127.0.0.1,localhost",
        }

    @contextlib.contextmanager
    def running(self):
        import boto3

        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        with pytest.MonkeyPatch.context() as patch:
            for name, value in self.environment.items():
                patch.setenv(name, value)
            for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN"):
                patch.delenv(name, raising=False)
            patch.setitem(fsspec.config.conf, "s3", {"endpoint_url": self.url})
            self.client = boto3.Session().client("s3", endpoint_url=self.url)
            try:
                yield self
            finally:
                self._server.shutdown()

    def new_bucket(self):
        name = f"bucket-{uuid.uuid4().hex[:12]}"
        self.client.create_bucket(Bucket=name)
        return f"s3://{name}"

    def files(self, url):
        """The objects beneath a URL, by their paths within it."""
        bucket, prefix = _split(url)
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        keys = [entry["Key"] for page in pages for entry in page.get("Contents", ())]
        return {key.removeprefix(prefix): self.client.get_object(Bucket=bucket, Key=key)["Body"].read() for key in keys}

    def add(self, url, files):
        bucket, prefix = _split(url)
        for path, data in files.items():
            self.client.put_object(Bucket=bucket, Key=prefix + path, Body=data)

    def unfinished_uploads(self, url):
        return self.client.list_multipart_uploads(Bucket=_split(url)[0]).get("Uploads", [])

    def sent_in_parts(self):
        return sum(request.size for request in self.requests if request.is_part)

    def _answer(self, environ, start_response):
        query = dict(parse_qsl(environ["QUERY_STRING"], keep_blank_values=True))
        size = int(environ.get("HTTP_X_AMZ_DECODED_CONTENT_LENGTH") or environ.get("CONTENT_LENGTH") or 0)
        request = S3Request(environ["REQUEST_METHOD"], environ["PATH_INFO"], query, size)
        body = environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        environ["wsgi.input"] = io.BytesIO(body)
        for kind, limit in _PAGE_SIZES.items():
            if self.page_size and request.method == "GET" and kind in query and limit not in query:
                environ["QUERY_STRING"] += f"&{limit}={self.page_size}"
                environ["RAW_URI"] = environ["REQUEST_URI"] = f"{environ['RAW_URI']}&{limit}={self.page_size}"

        with self._lock:  # moto's objects share one file position among their readers.
            fault = self.fault(request)
            if fault not in STATUSES:
                self.requests.append(request)
                head = []
                data = b"".join(self._moto(environ, lambda *arguments: head.extend(arguments[:2])))
        if fault in (None, "cut"):
            start_response(*head)
            return [data[: len(data) // 2] if fault else data]
        code = "InternalError" if fault == "lost" else fault
        start_response(STATUSES[code], [("Content-Type", "application/xml")])
        return [f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()]


def _split(url):
    bucket, _, folder = url.removeprefix("s3://").partition("/")
    return bucket, f"{folder}/" if folder else ""


@pytest.fixture(scope="module")
def s3_server():
    with S3Server().running() as server:
        yield server


@pytest.fixture
def s3(s3_server):
    s3_server.reset()
    return s3_server
