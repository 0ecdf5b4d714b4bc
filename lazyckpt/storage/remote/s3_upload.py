"""One large file as a multipart upload, which a later run can carry on with.

The limits are from https://docs.aws.amazon.com/AmazonS3/latest/userguide/qfacts.html
"""

import hashlib
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

from lazyckpt.errors import JobError
from lazyckpt.storage import system
from lazyckpt.storage.checksum import combine, crc32
from lazyckpt.storage.remote import retry
from lazyckpt.storage.remote.ordering import Reorderer
from lazyckpt.storage.remote.s3 import S3Client
from lazyckpt.storage.remote.url import UrlFolder
from lazyckpt.storage.remote.url_sinks import PART_BYTES, TAG, Upload
from lazyckpt.storage.sink import Receipt, Sink, Spans
from lazyckpt.storage.sizes import MIB

MOST_PARTS = 10_000
LARGEST_PART = 5 * 1024 * MIB
CONNECTIONS = 4
"""How many parts may be under way under any cap."""
MOST_CONNECTIONS = 32


def part_size(file_size: int) -> int:
    """The part size for a multipart upload. It depends only on the file's size, so a resumed run gets the same."""
    return max(PART_BYTES, -(-file_size // (MOST_PARTS * MIB)) * MIB)


class Sent(NamedTuple):
    """The progress of an S3 multipart upload: its id, and the count, size and CRC32 of the parts confirmed so far."""

    upload: str
    parts: int = 0
    size: int = 0
    checksum: int = 0
    """The CRC32 of the confirmed parts' bytes."""
    tags_checksum: int = 0


class EarlierUpload(NamedTuple):
    """What an interrupted run left of a file on S3."""

    sent: Sent
    """The parts that its journal vouches for. They are not computed again."""
    tags: Mapping[int, str]
    """The ETag of each part that S3 holds, by its number. More may have arrived than the journal knows of."""

    @property
    def confirmed_tags(self) -> list[str]:
        return [self.tags.get(number, "") for number in range(1, self.sent.parts + 1)]


def checksum_of_tags(tags: Sequence[str], earlier: int = 0) -> int:
    return crc32("".join(tags).encode(), earlier)


class PartBuffers:
    """Lends the buffers of the parts that are under way for all files: `CONNECTIONS`, and `further` bytes more."""

    def __init__(self, further: int = 0) -> None:
        self._further = further
        self._lent: list[int] = []
        self._free: list[memoryview] = []
        self._changed = threading.Condition()

    def borrow(self, size: int) -> memoryview:
        """Waits until another part may be under way, and returns a buffer of its size."""
        with self._changed:
            self._changed.wait_for(lambda: len(self._lent) < CONNECTIONS or self._has_room(size))
            self._free = [buffer for buffer in self._free if len(buffer) == size]
            buffer = self._free.pop() if self._free else _new_buffer(size)
            self._lent.append(size)
            return buffer

    def give_back(self, buffer: memoryview) -> None:
        """Ends a loan, with the same buffer or another of its size."""
        with self._changed:
            self._lent.remove(len(buffer))
            self._free = [*self._free, buffer] if self._lent else []
            self._changed.notify_all()

    def _has_room(self, size: int) -> bool:
        return len(self._lent) < MOST_CONNECTIONS and sum(self._lent) + size <= CONNECTIONS * size + self._further


def _new_buffer(size: int) -> memoryview:
    return system.untouched_buffer(size)[:size].data


class MultipartSink(Sink):
    """Writes a file as a resumable multipart upload. Bytes that an earlier run sent are not sent again."""

    _client: S3Client

    def __init__(self, upload: Upload, copies: str, earlier: EarlierUpload | None, buffers: PartBuffers) -> None:
        """Starts an S3 multipart upload, or resumes `earlier`. Parts to be edited later get backups under `copies`."""
        client, self._path, self._name, self._size, self._release, self._confirm_claim = upload
        assert isinstance(client, S3Client)
        self._client = client
        self._copies = copies
        self._part_size = part_size(self._size)
        earlier = earlier or EarlierUpload(Sent(client.begin_upload(self._name)), {})
        self._sent, self._earlier_tags = earlier
        self._tags = earlier.confirmed_tags
        self._start = self._sent.size
        self._next_number = self._sent.parts + 1
        self._filling = _new_buffer(self._part_size)
        self._filled = 0
        self._amendable: set[int] = set()
        self._amendments: list[tuple[int, bytes]] = []

        self._lock = threading.Lock()
        self._stopped = threading.Event()
        self._buffers = buffers
        self._under_way: deque[Future[tuple[str, int, int]]] = deque()
        self._pool = ThreadPoolExecutor(MOST_CONNECTIONS, "lazyckpt-part", retry.stop_waiting_when, (self._stopped,))
        self._order = Reorderer(self._path, self._feed, self._start)

    def wait_for_turn(self, offset: int) -> None:
        self._order.wait_for_turn(offset)

    def write(self, offset: int, data: memoryview) -> None:
        skipped = max(0, self._start - offset)
        self._order.write(offset + skipped, data[skipped:])

    def finish_range(self, spans: Spans) -> Mapping[str, Any]:
        return self._sent._asdict()

    def expect_amendment(self, offset: int, length: int) -> None:
        self._amendable.update(range(offset // self._part_size + 1, (offset + length - 1) // self._part_size + 2))

    def amend(self, offset: int, data: bytes) -> None:
        self._amendments.append((offset, data))

    def finish(self, checksum: int, /) -> Receipt:
        client = self._client
        try:
            self._order.drain()
            if self._filled:
                self._dispatch()
            self._order.free_ring()
            self._filling = memoryview(b"")
            if not self._amendable:  # The next file can start, since only the parts under way hold memory now.
                self._release()
            self._pool.shutdown()
            self._order.drain()  # Raises what a part failed with.
            self._confirm_claim()
            sent = self._sent
            change = self._send_amended_parts()
            if (sent.size, sent.checksum ^ change) != (self._size, checksum):
                client.abort_upload(self._name, sent.upload)
                raise JobError(f"An earlier run sent other bytes of {self._path}, so it was discarded. Run this again.")
            client.complete_upload(self._name, sent.upload, self._tags, self._size)
            return Receipt(self._path, self._size, checksum, {TAG: client.tag_of(self._name)})
        finally:
            self.abort()

    def abort(self) -> None:
        """Stops uploading. The parts stay on S3, for a later run to resume or discard."""
        self._stopped.set()
        self._order.close()
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._release()

    def _feed(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            piece = rest[: self._part_size - self._filled]
            self._filling[self._filled : self._filled + len(piece)] = piece
            self._filled += len(piece)
            rest = rest[len(piece) :]
            if self._filled == self._part_size:
                self._dispatch()

    def _dispatch(self) -> None:
        full, self._filling = self._filling, self._buffers.borrow(self._part_size)
        try:
            with self._lock:
                future = self._pool.submit(self._send, self._next_number, full[: self._filled])
                self._under_way.append(future)
        except BaseException:  # The upload was aborted meanwhile, and the buffers outlive it.
            self._buffers.give_back(full)
            raise
        self._next_number += 1
        self._filled = 0
        future.add_done_callback(self._confirm)
        future.add_done_callback(partial(self._give_back, [full]))

    def _send(self, number: int, data: memoryview) -> tuple[str, int, int]:
        if number in self._amendable:  # The parts of an unfinished upload cannot be read.
            self._client.write(self._copy_of(number), data)
        tag = self._earlier_tags.get(number)
        if tag is None or not _is_tag_of(tag, data):
            tag = self._client.send_part(self._name, self._sent.upload, number, data)
        return tag, len(data), crc32(data)

    def _give_back(self, held: list[memoryview], _: object) -> None:
        self._buffers.give_back(held.pop())  # A future keeps its callbacks, and must not keep the buffer.

    def _confirm(self, done: "Future[tuple[str, int, int]]") -> None:
        if not done.cancelled() and (failure := done.exception()):
            self._order.close(failure)
        with self._lock:
            while self._under_way and _has_succeeded(self._under_way[0]):
                tag, size, checksum = self._under_way.popleft().result()
                sent = self._sent
                self._tags.append(tag)
                self._sent = Sent(
                    sent.upload,
                    sent.parts + 1,
                    sent.size + size,
                    combine(sent.checksum, checksum, size),
                    checksum_of_tags([tag], sent.tags_checksum),
                )

    def _send_amended_parts(self) -> int:
        """Re-uploads the S3 parts that were edited late, as for a checksum. Returns the change to the file's CRC32."""
        if not self._amendable:
            return 0
        copies = UrlFolder(self._client, self._client.listing(self._copies))
        change = 0
        for number in sorted(self._amendable):
            copy = copies.file(self._copy_of(number))
            part = bytearray(copy.read(0, copy.size))
            before = crc32(part)
            start = (number - 1) * self._part_size
            for offset, data in self._amendments:
                for index, byte in enumerate(data, offset - start):
                    if 0 <= index < len(part):
                        part[index] = byte
            change ^= combine(before ^ crc32(part), 0, self._size - start - len(part))
            self._tags[number - 1] = self._client.send_part(self._name, self._sent.upload, number, memoryview(part))
        return change

    def _copy_of(self, number: int) -> str:
        return f"{self._copies}/{number}"


def _is_tag_of(tag: str, data: memoryview) -> bool:
    """Whether a part's ETag shows that it holds these bytes. It is their MD5, unless the bucket encrypts with KMS."""
    return tag.strip('"') == hashlib.md5(data, usedforsecurity=False).hexdigest()


def _has_succeeded(future: "Future[Any]") -> bool:
    return future.done() and not future.cancelled() and future.exception() is None
