"""Sinks that put one file's content on the Hub, ready for a later commit to name it.

A receipt's details hold `sha256` for content that the Hub now has, or `content` for a small file that travels
in the commit itself, and `flags`: the state in which huggingface_hub leaves an operation after uploading it.
"""

import base64
import contextlib
import dataclasses
import io
import re
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any
from urllib.parse import quote

from huggingface_hub import CommitOperationAdd, HfApi, constants
from huggingface_hub.lfs import UploadInfo

from lazyckpt.errors import JobError, LazyCkptError, RefusedError
from lazyckpt.storage import scratch, system
from lazyckpt.storage.hub import library
from lazyckpt.storage.hub.client import HubClient, means_outage, parsing_answer
from lazyckpt.storage.remote.ordering import Reorderer
from lazyckpt.storage.remote.retry import BrokenStreamError
from lazyckpt.storage.sink import Receipt, Sink, writing_to
from lazyckpt.storage.sizes import KIB, MIB

UPLOADED = {"_upload_mode": "lfs", "_is_uploaded": True}
_XET_BLOCK = 64 * MIB
_SMALL_WRITE = 64 * KIB
_TRIM_STEP = 48 * MIB
_LFS_BATCH = 256
_LFS_TYPE = "application/vnd.git-lfs+json"
_FLAG_VALUES = (True, "lfs", "regular")
_XET = ("xet", "")  # Stands for its servers, whose addresses only its own client sees.
# Xet's errors are only text.
_STATUS = re.compile(r"\b([45]\d\d) [A-Z][A-Za-z]+")
_UNREACHABLE = re.compile(r"error sending request|connect|timed? ?out|network|request middleware", re.IGNORECASE)
_NO_IGNORE_RULES = "# Every file of the output is wanted.\n"


@dataclasses.dataclass(frozen=True)
class UploadTarget:
    """The repo, revision and subfolder that uploads go to."""

    client: HubClient
    revision: str
    create_pr: bool
    prefix: str

    @property
    def token_url(self) -> str:
        url = f"{self.client.api}/xet-write-token/{quote(self.revision, safe='')}"
        return f"{url}?create_pr=1" if self.create_pr else url

    def label(self, path: str) -> str:
        return f"hf://{self.client.repo}/{self.prefix}{path}"

    def unknown_to_lfs(self, receipts: Iterable[Receipt], label: str) -> list[Receipt]:
        """Asks the Hub's Git LFS storage about earlier uploads, and returns those that it does not have.

        See https://github.com/git-lfs/git-lfs/blob/main/docs/api/batch.md.
        """
        uploaded = [receipt for receipt in receipts if "sha256" in receipt.details]
        url = f"{self.client.endpoint}/{self.client.repo}.git/info/lfs/objects/batch"
        headers = {"accept": _LFS_TYPE, "content-type": _LFS_TYPE}
        request: dict[str, Any] = {"operation": "upload", "transfers": ["basic", "multipart"], "hash_algo": "sha256"}
        if not self.create_pr:
            request["ref"] = {"name": self.revision}
        known = set()
        for start in range(0, len(uploaded), _LFS_BATCH):
            batch = uploaded[start : start + _LFS_BATCH]
            request["objects"] = [{"oid": receipt.details["sha256"], "size": receipt.size} for receipt in batch]
            with parsing_answer(label):
                for answer in self.client.call(url, label, request, headers)["objects"]:
                    if not answer.get("actions") and "error" not in answer:
                        known.add(answer["oid"])
        return [receipt for receipt in uploaded if receipt.details["sha256"] not in known]

    def is_in_xet(self, receipt: Receipt, label: str) -> bool:
        """Whether the Hub's Xet storage still has an uploaded file, which may be unlisted until it is committed."""
        if "xet" not in receipt.details:
            return False
        with contextlib.suppress(LazyCkptError), parsing_answer(label):
            grant = self.client.call(self.token_url, label)
            url = f"{grant['casUrl'].rstrip('/')}/v1/reconstructions/{receipt.details['xet']}"
            self.client.call(url, label, headers={"authorization": f"Bearer {grant['accessToken']}"})
            return True
        return False


def can_commit_by_hash() -> bool:
    """Whether huggingface_hub still has the private fields that mark an operation as uploaded."""
    return UPLOADED.keys() <= _private_fields()


def _private_fields() -> set[str]:
    return {field.name for field in dataclasses.fields(CommitOperationAdd) if field.name.startswith("_")}


def can_stream() -> bool:
    """Whether uploads can stream through Xet, which is not built for every processor."""
    if constants.HF_HUB_DISABLE_XET or not can_commit_by_hash():
        return False
    try:
        import hf_xet  # noqa: F401  Now, so that the budget counts its memory.
    except ImportError:
        return False
    return True


def operation_for(receipt: Receipt, prefix: str) -> CommitOperationAdd:
    details = receipt.details
    operation = CommitOperationAdd(prefix + receipt.path, base64.b64decode(details.get("content", "")))
    if "sha256" in details:
        operation.upload_info = UploadInfo(size=receipt.size, sample=b"", sha256=bytes.fromhex(details["sha256"]))
    # Without its flags, the library would take an operation's empty content at face value.
    if not details["flags"] or not details["flags"].keys() <= _private_fields():
        raise ValueError(f"this huggingface_hub cannot commit {receipt.path} as it was uploaded")
    for name, value in details["flags"].items():
        setattr(operation, name, value)
    return operation


class _Upload(Sink):
    """The base class of writers that upload one file to the Hub. It calls `release` when the upload ends or aborts."""

    def __init__(self, target: UploadTarget, path: str, size: int, release: Callable[[], None]) -> None:
        self._target = target
        self._path = path
        self._size = size
        self._label = target.label(path)
        self._cleanup = contextlib.ExitStack()
        self._cleanup.callback(release)
        self._ending = threading.Lock()
        system.keep_heaps_small()

    def _end(self) -> None:
        with self._ending, contextlib.suppress(Exception):
            self._cleanup.close()

    def abort(self) -> None:
        self._end()


class SpoolSink(_Upload):
    """Buffers a whole file in memory or on disk, then uploads it with huggingface_hub, which hashes it first."""

    def __init__(
        self, target: UploadTarget, path: str, size: int, release: Callable[[], None], *, in_memory: bool
    ) -> None:
        super().__init__(target, path, size, release)
        self._writing = threading.Lock()
        with writing_to(scratch.scratch_root()):
            self._file: IO[bytes] = io.BytesIO() if in_memory else scratch.scratch_file()
        self._cleanup.callback(self._file.close)

    def write(self, offset: int, data: memoryview) -> None:
        with self._writing, writing_to(f"the spool for {self._label} in {scratch.scratch_root()}"):
            self._file.seek(offset)
            self._file.write(data)

    def finish(self, crc32: int, /) -> Receipt:
        try:
            with writing_to(f"the spool for {self._label} in {scratch.scratch_root()}"):
                self._file.flush()
            return Receipt(self._path, self._size, crc32, library.call(self._target.client, self._label, self._send))
        finally:
            self._end()

    def _send(self, api: HfApi) -> dict[str, Any]:
        target = self._target
        self._file.seek(0)
        content: Any = self._file.getvalue() if isinstance(self._file, io.BytesIO) else self._file
        operation = CommitOperationAdd(target.prefix + self._path, content)
        api.preupload_lfs_files(
            target.client.repo,
            [operation],
            revision=target.revision,
            create_pr=target.create_pr,
            gitignore_content=_NO_IGNORE_RULES,
        )
        if getattr(operation, "_should_ignore", False):
            raise RefusedError(f"The repo's .gitignore would leave {self._label} out. Remove that rule.")
        # Taken by value and not by name, so that this works even if the library renames its private fields.
        flags = {name: value for name in _private_fields() if (value := getattr(operation, name)) in _FLAG_VALUES}
        if self._size and operation.path_or_fileobj == b"":  # The library lets go of what it has uploaded.
            return {"sha256": operation.upload_info.sha256.hex(), "flags": flags}
        self._file.seek(0)
        return {"content": base64.b64encode(self._file.read()).decode(), "flags": flags}


class XetSink(_Upload):
    """Streams a file to the Hub through Xet, the Hub's storage backend, without a local copy."""

    def __init__(
        self, target: UploadTarget, path: str, size: int, release: Callable[[], None], connections: int, folder: str
    ) -> None:
        import hf_xet

        super().__init__(target, path, size, release)
        self._packed = 0
        """The bytes that Xet has packed into blocks so far."""
        self._unpacked = 0
        """The bytes that Xet has been fed since its last block."""
        with writing_to(folder):
            # Xet's usual cache would grow with the model, and would vouch for data that the Hub has since dropped.
            cache = tempfile.mkdtemp(dir=folder)
        self._cleanup.callback(system.return_freed_memory)
        self._cleanup.callback(shutil.rmtree, cache, ignore_errors=True)
        self._order = Reorderer(self._label, self._feed)
        headers = target.client.headers
        with self._xet():
            self._commit = hf_xet.XetSession(_xet_config(connections, cache)).new_upload_commit(
                token_refresh_url=target.token_url,
                token_refresh_headers=headers,
                custom_headers={"user-agent": headers["user-agent"]},
            )
            self._stream = self._commit.start_upload_stream(name=path, sha256=hf_xet.COMPUTE_SHA256)

    def wait_for_turn(self, offset: int) -> None:
        self._order.wait_for_turn(offset)

    def write(self, offset: int, data: memoryview) -> None:
        self._order.write(offset, data)

    def finish(self, crc32: int, /) -> Receipt:
        self._order.drain()
        with self._xet():
            info = self._stream.finish().xet_info
            self._commit.wait_to_finish()
        self._target.client.answered.add(_XET)
        fed = self._order.position
        self._order.close()
        del self._stream, self._commit, self._order  # Their buffers must go before the next file's come.
        self._end()
        if not fed == info.file_size == self._size:
            raise AssertionError(f"{self._path}: Xet took {info.file_size} of {self._size} bytes")
        return Receipt(self._path, self._size, crc32, {"sha256": info.sha256, "xet": info.hash, "flags": UPLOADED})

    def abort(self) -> None:
        with contextlib.suppress(AttributeError):
            self._order.close()
        with contextlib.suppress(Exception):
            self._commit.abort()
        self._end()

    def _feed(self, data: bytes) -> None:
        """Passes a file's next bytes to Xet, the Hub's deduplicating uploader, in small writes if the data repeats.

        Xet keeps each write in memory until it has 64 MiB of new data to send. Repeated data adds nothing new, so large
        writes of it would pile up.
        """
        with self._xet():
            progress = self._commit.progress()
            if progress.total_transfer_bytes_completed:
                self._target.client.answered.add(_XET)
            packed = progress.total_transfer_bytes
            if packed != self._packed:
                self._packed = packed
                self._unpacked = 0
            step = _SMALL_WRITE if self._unpacked > _XET_BLOCK else len(data)
            for start in range(0, len(data), step):
                self._stream.write(data[start : start + step])
        if self._unpacked % _TRIM_STEP + len(data) >= _TRIM_STEP:
            system.return_freed_memory()
        self._unpacked += len(data)

    @contextlib.contextmanager
    def _xet(self) -> Iterator[None]:
        try:
            yield
        except LazyCkptError:
            raise
        except Exception as error:  # Xet raises plain built-in errors.
            failure = self._explain(self._target.client.scrub(str(error)).rstrip("."))
            self._order.close(failure)
            self.abort()
            raise failure from None

    def _explain(self, said: str) -> JobError:
        client = self._target.client
        message = (
            f"Cannot upload {self._label}: {said}. "
            "Run the job again to resume it; if Xet is blocked here, set HF_HUB_DISABLE_XET=1."
        )
        status = _STATUS.search(said)
        if status and means_outage(int(status[1])):
            return BrokenStreamError(message, self._label, f"HTTP {status[1]}")
        if not status and _UNREACHABLE.search(said) and _XET in client.answered:
            return BrokenStreamError(message, self._label, "no connection")
        if status and status[1] == "403":
            try:  # Xet passes on no reason, and the Hub gives its own for refusing a token.
                client.call(self._target.token_url, self._label)
            except JobError as error:
                return error
            except RefusedError as error:
                return JobError(f"{error} Then run the job again to resume it.")
            message += " The Hub also answers 403 when the account's storage quota is used up."
        return JobError(message)


def _xet_config(connections: int, cache: str) -> Any:
    import hf_xet

    config = hf_xet.XetConfig()
    settings: dict[str, int | str] = {
        "client.ac_max_upload_concurrency": connections,
        "client.ac_initial_upload_concurrency": min(connections, 2),
        "shard.cache_subdir": f"{cache}/shards",
        "session.dir_name": f"{cache}/session",
    }
    if constants.HF_HUB_DISABLE_TELEMETRY:
        settings["telemetry.enabled"] = False
    for name, value in settings.items():
        config = config.with_config(name, value)
    return config
