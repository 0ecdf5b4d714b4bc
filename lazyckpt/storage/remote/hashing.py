"""The SHA-256 of a remote file, whose pieces are downloaded side by side and hashed in order."""

import hashlib
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

from lazyckpt.storage.remote.downloads import CONNECTIONS, download_pool
from lazyckpt.storage.sizes import MIB
from lazyckpt.storage.source import ByteSource

_PIECE = 8 * MIB


def sha256_of(source: ByteSource, memory: int, advance: Callable[[int], None]) -> str:
    """Hashes a file with about `memory` bytes of buffers. It calls `advance` with the size of each hashed piece."""
    connections = max(1, min(CONNECTIONS, memory // _PIECE - 1))
    digest = hashlib.sha256()
    offsets = deque(range(0, source.size, _PIECE))
    under_way: deque[Future[bytearray]] = deque()

    def download(offset: int) -> bytearray:
        piece = bytearray(min(_PIECE, source.size - offset))
        source.read_into(offset, memoryview(piece))
        return piece

    with download_pool(connections) as pool:
        while offsets or under_way:
            while offsets and len(under_way) < connections:
                under_way.append(pool.submit(download, offsets.popleft()))
            piece = under_way.popleft().result()
            digest.update(piece)
            advance(len(piece))
    return digest.hexdigest()
