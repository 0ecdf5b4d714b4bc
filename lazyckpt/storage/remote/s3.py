"""A folder on S3, or on a server that speaks its protocol. The client, and so the credentials, are those of s3fs.

The requests are described in https://docs.aws.amazon.com/AmazonS3/latest/API/API_Operations_Amazon_Simple_Storage_Service.html
"""

import importlib
import io
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from lazyckpt.storage.folder import Result
from lazyckpt.storage.remote.retry import RetryPolicy
from lazyckpt.storage.remote.url import FileInfo, UrlClient
from lazyckpt.storage.sizes import MIB

_MOST_KEYS_TO_DELETE = 1000
_POOLED_CONNECTIONS = 72  # For all parts and reads at once. Beyond botocore's 10, requests would queue.
_LARGEST_COPY = 2**30  # In one request. S3 takes 5 GiB, but the answer must come before the client gives up.
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_TRANSIENT_CODES = ("InternalError", "RequestTimeout", "SlowDown")  # Completing an upload may send these with a 200.


class _Body(io.RawIOBase):
    """A buffer as a file for a request to send. aiohttp would copy all of an `io.BytesIO`."""

    def __init__(self, view: memoryview) -> None:
        self._view = view
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self._position = offset + (0, self._position, len(self._view))[whence]
        return self._position

    def read(self, size: int | None = -1, /) -> bytes:
        piece = self._view[self._position :][: None if size is None or size < 0 else size]
        self._position += len(piece)
        return piece.tobytes()


class S3Client(UrlClient):
    """Reads and writes a folder on S3, with conditional requests, multipart uploads and retries."""

    def __init__(self, url: str, *, around_file: bool = False) -> None:
        super().__init__(url, around_file=around_file)
        self._bucket, _, folder = self._root.partition("/")
        self._prefix = f"{folder}/" if folder else ""
        self._has_answered = False

    def read_into(self, name: str, listed: FileInfo, offset: int, buffer: memoryview) -> None:
        run = importlib.import_module("fsspec.asyn").sync
        self._attempt("read", name, lambda: run(self._system.loop, self._fetch, name, listed, offset, buffer))

    def write(self, name: str, data: bytes | memoryview) -> None:
        self._upload(name, "put_object", data)

    def read_small(self, name: str) -> bytes:
        run = importlib.import_module("fsspec.asyn").sync
        return bytes(self._attempt("read", name, lambda: run(self._system.loop, self._fetch_small, name)))

    def create(self, name: str, data: bytes) -> None:
        def put() -> None:
            options = {"Bucket": self._bucket, "Key": self._prefix + name, "Body": data, **self._system.req_kw}
            try:
                self._system.call_s3("put_object", IfNoneMatch="*", **options)
            except OSError as error:
                status = _answer_of(error)[0]
                if status == 501:  # A server that speaks the protocol as it was before conditional writes.
                    self._system.call_s3("put_object", **options)
                elif status not in (409, 412) and not isinstance(error, FileExistsError):
                    raise

        self._attempt("write", name, put)

    def copy(self, name: str, new_name: str) -> None:
        source = {"Bucket": self._bucket, "Key": self._prefix + name}
        options: dict[str, Any] = {"Key": self._prefix + new_name, "CopySource": source}
        size = self._call("read", name, "head_object", Key=source["Key"])["ContentLength"]
        if size <= _LARGEST_COPY:
            self._call("write", new_name, "copy_object", **options)
            return
        upload = self.begin_upload(new_name)
        tags = []
        for number, start in enumerate(range(0, size, _LARGEST_COPY), start=1):
            span = f"bytes={start}-{min(start + _LARGEST_COPY, size) - 1}"
            part: dict[str, Any] = {"UploadId": upload, "PartNumber": number, "CopySourceRange": span}
            tags.append(self._call("write", new_name, "upload_part_copy", **options, **part)["CopyPartResult"]["ETag"])
        self.complete_upload(new_name, upload, tags, size)

    def remove(self, names: Collection[str]) -> None:
        """Deletes the objects of exactly these names, in batches."""
        keys = ({"Key": self._prefix + name} for name in names)
        while batch := list(itertools.islice(keys, _MOST_KEYS_TO_DELETE)):
            answer = self._call("delete from", "", "delete_objects", Delete={"Objects": batch, "Quiet": True})
            if failures := answer.get("Errors"):
                with self.trying("delete from"):
                    raise PermissionError(f"{failures[0].get('Key')}: {failures[0].get('Message')}")

    def begin_upload(self, name: str) -> str:
        """Starts a multipart upload, and returns its id. The object appears only once that is completed."""
        return str(self._call("write", name, "create_multipart_upload", Key=self._prefix + name)["UploadId"])

    def send_part(self, name: str, upload: str, number: int, data: memoryview) -> str:
        """Uploads one part, and returns its ETag. Numbers start at 1, and sending one again replaces that part."""
        return str(self._upload(name, "upload_part", data, UploadId=upload, PartNumber=number)["ETag"])

    def part_tags(self, name: str, upload: str) -> dict[int, str]:
        """The ETag of each uploaded part, by its number. Empty if the upload has ended, or may not be listed."""
        markers = {"PartNumberMarker": "NextPartNumberMarker"}
        unless = ["NoSuchUpload", "AccessDenied"]  # A job that may not list parts must still be able to finish.
        pages = self._pages("list_parts", markers, unless, Key=self._prefix + name, UploadId=upload)
        return {part["PartNumber"]: part["ETag"] for page in pages for part in page.get("Parts", ())}

    def complete_upload(self, name: str, upload: str, tags: Sequence[str], size: int) -> None:
        parts = {"Parts": [{"PartNumber": number, "ETag": tag} for number, tag in enumerate(tags, start=1)]}
        options = {"Key": self._prefix + name, "UploadId": upload, "MultipartUpload": parts}
        if self._call("write", name, "complete_multipart_upload", unless=["NoSuchUpload"], **options):
            return
        # An attempt whose answer was lost may have completed it.
        found = self.listing(name).get(name)
        if found is None or found.size != size:
            with self.trying("write", name):
                raise FileNotFoundError("the server has discarded the upload. Run the job again")

    def uploads(self, start: str) -> list[tuple[str, str]]:
        """The name and id of each unfinished upload whose name begins with `start`."""
        markers = {"KeyMarker": "NextKeyMarker", "UploadIdMarker": "NextUploadIdMarker"}
        pages = self._pages("list_multipart_uploads", markers, unless=["NoSuchUpload"], Prefix=self._prefix + start)
        found = [upload for page in pages for upload in page.get("Uploads", ())]
        return [(upload["Key"].removeprefix(self._prefix), upload["UploadId"]) for upload in found]

    def abort_upload(self, name: str, upload: str) -> None:
        key = self._prefix + name
        self._call("delete from", name, "abort_multipart_upload", unless=["NoSuchUpload"], Key=key, UploadId=upload)

    def _options(self, fsspec: Any) -> dict[str, Any]:
        settings = fsspec.config.conf.get("s3", {}) | fsspec.config.conf.get("s3a", {})
        return {"config_kwargs": {"max_pool_connections": _POOLED_CONNECTIONS} | (settings.get("config_kwargs") or {})}

    def _bucket_exists(self) -> bool:
        """Whether the bucket exists. It needs only the permission to list this folder."""
        options = {"Prefix": self._prefix, "MaxKeys": 1}
        return bool(self._call("list", "", "list_objects_v2", unless=["NoSuchBucket"], **options))

    def _pages(
        self, method: str, markers: dict[str, str], unless: Collection[str], **options: Any
    ) -> Iterator[dict[str, Any]]:
        """Yields every page of an S3 listing. `markers` maps each paging option to the answer's field for it."""
        while True:
            page = self._call("list", "", method, unless, **options)
            yield page
            if not page.get("IsTruncated"):
                return
            options |= {asked: page[given] for asked, given in markers.items()}

    def _call(
        self, action: str, name: str, method: str, unless: Collection[str] = (), **options: Any
    ) -> dict[str, Any]:
        """Calls an S3 method with retries. Returns its answer, or an empty one for an error code in `unless`."""

        def request() -> dict[str, Any]:
            try:
                return dict(self._system.call_s3(method, Bucket=self._bucket, **options, **self._system.req_kw))
            except OSError as error:
                if _answer_of(error)[1] in unless:
                    return {}
                raise

        return self._attempt(action, name, request)

    def _upload(self, name: str, method: str, data: bytes | memoryview, **options: Any) -> Any:
        run = importlib.import_module("fsspec.asyn").sync
        options |= {"Bucket": self._bucket, "Key": self._prefix + name, **self._system.req_kw}
        return self._attempt("write", name, lambda: run(self._system.loop, self._send, method, data, options))

    async def _send(self, method: str, data: bytes | memoryview, options: dict[str, Any]) -> Any:
        """Makes one request with a body. It goes around s3fs's retries, which would not rewind that."""
        await self._system.set_session()
        request = getattr(await self._system.get_s3(self._bucket), method)
        with memoryview(data) as view:  # Released, since the request lives on in cycles until they are collected.
            return await request(Body=_Body(view), **self._system._get_s3_method_kwargs(request, **options))

    async def _fetch(self, name: str, listed: FileInfo, offset: int, buffer: memoryview) -> None:
        """Reads a range straight into `buffer`, and fails if the object has changed since it was listed."""
        options = {"Range": f"bytes={offset}-{offset + len(buffer) - 1}", **self._system.req_kw}
        if listed.tag:
            options["IfMatch"] = listed.tag
        try:
            answer = await self._system._call_s3("get_object", Bucket=self._bucket, Key=self._prefix + name, **options)
        except OSError as error:
            if _answer_of(error)[0] in (404, 412, 416):
                raise self._changed(name) from None
            raise
        body = answer["Body"]
        try:
            if answer["ContentLength"] != len(buffer):
                raise self._changed(name)
            while buffer:
                piece = await body.read(min(len(buffer), MIB))
                if not piece:
                    raise ConnectionError("the answer ended early")
                buffer[: len(piece)] = piece
                buffer = buffer[len(piece) :]
        finally:
            body.close()

    async def _fetch_small(self, name: str) -> bytes:
        """Reads a whole object in one request, where s3fs would first ask for its size."""
        options = {"Bucket": self._bucket, "Key": self._prefix + name, **self._system.req_kw}
        try:
            body = (await self._system._call_s3("get_object", **options))["Body"]
        except FileNotFoundError:
            return b""
        try:
            return bytes(await body.read())
        finally:
            body.close()

    def _attempt(self, action: str, name: str, request: Callable[[], Result]) -> Result:
        """Makes a request, and retries it through an outage if the server has ever answered."""
        retries = RetryPolicy(f"{self.label}/{name}".rstrip("/"), "the object store")
        with self.trying(action, name):
            while True:
                self._system.invalidate_cache()
                try:
                    result = request()
                except Exception as error:
                    if not (
                        self._has_answered
                        and _is_transient(error)
                        and retries.wait(type(error).__name__, is_outage=True)
                    ):
                        raise
                else:
                    self._has_answered = True
                    return result


def _answer_of(error: BaseException) -> tuple[int | None, str | None]:
    """The HTTP status and S3 error code behind an s3fs error."""
    answer = getattr(error.__cause__, "response", None) or getattr(error, "response", None)
    if not isinstance(answer, dict):
        return None, None
    return answer.get("ResponseMetadata", {}).get("HTTPStatusCode"), answer.get("Error", {}).get("Code")


def _is_transient(error: BaseException) -> bool:
    status, code = _answer_of(error)
    if status is not None:
        return status in _TRANSIENT_STATUSES or code in _TRANSIENT_CODES
    botocore = importlib.import_module("botocore.exceptions")
    of_client = (botocore.ConnectionError, botocore.HTTPClientError, botocore.IncompleteReadError)
    return isinstance(
        error, (ConnectionError, TimeoutError, importlib.import_module("aiohttp").ClientError, *of_client)
    )
