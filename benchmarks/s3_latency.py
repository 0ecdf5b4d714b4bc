"""Saving to a loopback S3 server that is as slow as a distant one: python -m benchmarks.s3_latency

The server is the tests' moto. It delays each request, limits each connection's speed, and throws the parts' bytes away.
The bare upload is boto3's transfer manager on the same files, over 32 connections. Neither counts its imports.
The second figure leaves out the requests before the first part and after the last, which do not grow with the size.
"""

import argparse
import io
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.hub_latency import TIMED
from benchmarks.measure import measure, verdict
from benchmarks.models import write_model
from tests.storage.s3_server import S3Server

_TARGET = 0.9
_TENSOR = (2048, 4096)
_TENSOR_BYTES = 2 * _TENSOR[0] * _TENSOR[1]
SAVE = TIMED.format(
    "import s3fs; from lazyckpt import Checkpoint",
    "Checkpoint.open(sys.argv[1]).save(sys.argv[2] + '/model', max_shard_size=sys.argv[3])",
)
UPLOAD = TIMED.format(
    "import os, boto3, botocore.config; from boto3.s3.transfer import TransferConfig, create_transfer_manager",
    "client = boto3.client('s3', config=botocore.config.Config(max_pool_connections=32))\n"
    "with create_transfer_manager(client, TransferConfig(max_concurrency=32)) as manager:\n"
    "    uploads = [manager.upload(file.path, sys.argv[2][5:], file.name) for file in os.scandir(sys.argv[1])]\n"
    "    [upload.result() for upload in uploads]",
)


class DistantS3(S3Server):  # type: ignore[misc]
    def __init__(self, latency: float, bytes_per_second: float) -> None:
        super().__init__()
        self._latency = latency
        self._bytes_per_second = bytes_per_second
        self.part_times: list[float] = []
        """When each part began to arrive, and when it was answered."""

    def _answer(self, environ: dict[str, Any], start_response: Callable[..., object]) -> Iterable[bytes]:
        size = int(environ.get("CONTENT_LENGTH") or 0)
        start = time.monotonic()
        due = start + self._latency + size / self._bytes_per_second
        if "partNumber" in environ["QUERY_STRING"]:
            self.part_times += [start, due]
            buffer = memoryview(bytearray(2**20))
            while size and (count := environ["wsgi.input"].readinto(buffer[:size])):
                size -= count
            environ |= {"wsgi.input": io.BytesIO(b"part"), "CONTENT_LENGTH": "4"}
        answer: Iterable[bytes] = super()._answer(environ, start_response)
        time.sleep(max(0, due - time.monotonic()))
        return answer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, default=8)
    parser.add_argument("--megabytes", type=int, default=3000)
    parser.add_argument("--latency", type=float, default=0.05)
    parser.add_argument("--connection-speed", type=float, default=25, help="in MB/s")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--folder", default="/dev/shm" if Path("/dev/shm").is_dir() else None)
    arguments = parser.parse_args()

    in_shard = max(1, arguments.megabytes * 10**6 // (arguments.shards * _TENSOR_BYTES))
    shapes = {f"layers.{number}.weight": _TENSOR for number in range(in_shard * arguments.shards)}
    size, limit = len(shapes) * _TENSOR_BYTES, in_shard * (_TENSOR_BYTES + 256)
    with (
        tempfile.TemporaryDirectory(dir=arguments.folder) as home,
        mock.patch("moto.s3.models.S3_UPLOAD_PART_MIN_SIZE", 0),
        DistantS3(arguments.latency, 1e6 * arguments.connection_speed).running() as server,
    ):
        source = write_model(Path(home, "source"), shapes, {"dtype": "bfloat16"}, limit)
        environment = server.environment | {"XDG_CACHE_HOME": home}

        def seconds(script: str) -> tuple[float, float]:
            server.part_times.clear()
            run = measure([sys.executable, "-c", script, source, server.new_bucket(), limit], environment)
            return float(run.stdout), max(server.part_times) - min(server.part_times)

        rounds = [(*seconds(UPLOAD), *seconds(SAVE)) for _ in range(arguments.rounds)]
    bare, bare_parts, ours, our_parts = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"{size / 1e9:.2f} GB in {arguments.shards} shards to S3, with {1000 * arguments.latency:.0f} ms on each "
        f"request and {arguments.connection_speed:g} MB/s a connection."
    )
    for label, own, peer in (("The whole job", ours, bare), ("From the first part to the last", our_parts, bare_parts)):
        print(
            f"{label}: {size / own / 1e6:.0f} MB/s, {peer / own:.0%} of the bare upload's {size / peer / 1e6:.0f} "
            f"MB/s. The target is {_TARGET:.0%}: {verdict(is_met=peer / own >= _TARGET)}."
        )


if __name__ == "__main__":
    main()
