"""A Hub repo of any size, whose weights are made as they are asked for."""

import hashlib
import json
import math
import os
import socket
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import ml_dtypes
import numpy as np

from benchmarks.models import Shapes, header
from tests.storage.hub.repos import Blob

_POOL_BYTES = 256 * 2**20
_STRETCH = 2 * 1_000_003  # A prime count of values, so that rows do not repeat and Xet has little to skip.


@contextmanager
def value_pool(size: int = _POOL_BYTES) -> Iterator[int]:
    """The descriptor of a file of bfloat16 values from N(0, 0.02)."""
    generator = np.random.default_rng(0)
    table = (generator.standard_normal(2**16, np.float32) * 0.02).astype(ml_dtypes.bfloat16).view(np.uint16)
    with tempfile.TemporaryFile() as file:
        for _ in range(0, size, 2**22):
            file.write(table[generator.integers(2**16, size=2**21, dtype=np.uint16)].data)
        file.flush()
        yield file.fileno()


class GeneratedShard(Blob):  # type: ignore[misc]
    """A header, then stretches of the pool from places that depend on the shard's name."""

    def __init__(self, name: str, shapes: Shapes, pool: int) -> None:
        self._header, self._pool, self._name = header(shapes), pool, name
        self._places = (os.fstat(pool).st_size - _STRETCH) // 2
        size = len(self._header) + 2 * sum(map(math.prod, shapes.values()))
        super().__init__(None, large=True, size=size, sha256=hashlib.sha256(name.encode()).hexdigest())

    def send(self, connection: socket.socket, start: int, stop: int) -> None:
        connection.sendall(self._header[start:stop])
        position, stop = max(0, start - len(self._header)), stop - len(self._header)
        while position < stop:
            number, skip = divmod(position, _STRETCH)
            place = int.from_bytes(hashlib.sha256(f"{self._name}{number}".encode()).digest()[:8]) % self._places
            length = min(_STRETCH - skip, stop - position)
            position += os.sendfile(connection.fileno(), self._pool, 2 * place + skip, length)


def generated_repo(shapes: Shapes, config: Mapping[str, object], shard_bytes: int, pool: int) -> dict[str, object]:
    shards = split(shapes, shard_bytes)
    names = [f"model-{number:05d}-of-{len(shards):05d}.safetensors" for number in range(1, len(shards) + 1)]
    weight_map = {tensor: name for name, shard in zip(names, shards, strict=True) for tensor in shard}
    return {
        **{name: GeneratedShard(name, shard, pool) for name, shard in zip(names, shards, strict=True)},
        "model.safetensors.index.json": json.dumps({"metadata": {}, "weight_map": weight_map}).encode(),
        "config.json": json.dumps(config).encode(),
    }


def split(shapes: Shapes, shard_bytes: int) -> list[dict[str, tuple[int, ...]]]:
    """By where each tensor starts, so that a shard may be somewhat larger."""
    shards: dict[int, dict[str, tuple[int, ...]]] = {}
    position = 0
    for name, shape in shapes.items():
        shards.setdefault(position // shard_bytes, {})[name] = shape
        position += 2 * math.prod(shape)
    return list(shards.values())
