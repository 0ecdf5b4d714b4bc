"""Opening and streaming from a loopback Hub that delays each request: python -m benchmarks.hub_latency

Streaming is a save of the unchanged model, and the plain download takes the same repo's whole files over 16
connections, and checks nothing. Both write files of the same sizes to one disk, and neither counts Python's start.
"""

import argparse
import shutil
import statistics
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.generated_repo import generated_repo, value_pool
from benchmarks.measure import measure, touch_memory, verdict
from tests.storage.hub.loopback import LoopbackHub

_COLUMNS, _TENSORS_PER_SHARD = 4096, 4
_TARGET = 0.9
TIMED = "import sys, time\n{}\nstart = time.perf_counter()\n{}\nprint(time.perf_counter() - start)"
_LAZYCKPT = "from lazyckpt import Checkpoint; import lazyckpt.storage.hub.reading"
OPEN = TIMED.format(_LAZYCKPT, "Checkpoint.open('org/model')")
STREAM = TIMED.format(_LAZYCKPT, "Checkpoint.open('org/model').save(sys.argv[1], max_shard_size=sys.argv[2])")
_PLAIN = """
import json, os, shutil
from concurrent.futures import ThreadPoolExecutor
from urllib.request import urlopen

def get(name):
    return urlopen(f"{os.environ['HF_ENDPOINT']}/org/model/resolve/main/{name}")

def download(name):
    with get(name) as response, open(f"{sys.argv[1]}/{name}", "wb") as file:
        shutil.copyfileobj(response, file, 1 << 20)

os.mkdir(sys.argv[1])
"""
DOWNLOAD = TIMED.format(
    _PLAIN,
    "names = set(json.load(get('model.safetensors.index.json'))['weight_map'].values())\n"
    "list(ThreadPoolExecutor(16).map(download, names))",
)


def seconds(script: str, output: Path, shard_size: int, environment: Mapping[str, str], memory: int) -> float:
    touch_memory(memory)
    try:
        return float(measure([sys.executable, "-c", script, output, shard_size], environment).stdout)
    finally:
        shutil.rmtree(output, ignore_errors=True)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, default=160)
    parser.add_argument("--megabytes", type=int, default=4000)
    parser.add_argument("--latency", type=float, default=0.05)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", default="/dev/shm" if Path("/dev/shm").is_dir() else None)
    arguments = parser.parse_args(argv)

    count = arguments.shards * _TENSORS_PER_SHARD
    rows = arguments.megabytes * 10**6 // (2 * _COLUMNS * count)
    shapes = {f"layers.{number}.weight": (rows, _COLUMNS) for number in range(count)}
    size = 2 * rows * _COLUMNS * count
    with (
        value_pool(2**25) as pool,
        LoopbackHub(arguments.latency, discard=True) as hub,
        tempfile.TemporaryDirectory(dir=arguments.folder) as home,
    ):
        hub.add("org/model", generated_repo(shapes, {"dtype": "bfloat16"}, size // arguments.shards, pool))
        scripts, output, environment = (OPEN, DOWNLOAD, STREAM), Path(home, "output"), hub.environment(home)
        limit = size // arguments.shards + 4096  # With room for the header.
        rounds = [
            [seconds(script, output, limit, environment, size * 5 // 4) for script in scripts]
            for _ in range(arguments.rounds)
        ]
    print("each round, open/plain/stream:", *("{:.2f}/{:.2f}/{:.2f}".format(*item) for item in rounds), file=sys.stderr)
    opening, download, stream = map(statistics.median, zip(*rounds, strict=True))
    print(f"{arguments.shards} shards open in {opening:.2f} s, with {1000 * arguments.latency:.0f} ms on each request.")
    print(
        f"{size / 1e9:.2f} GB stream at {size / stream / 1e6:.0f} MB/s, opening included: "
        f"{download / stream:.0%} of the plain download's {size / download / 1e6:.0f} MB/s. "
        f"The target is {_TARGET:.0%}: {verdict(is_met=download / stream >= _TARGET)}."
    )


if __name__ == "__main__":
    main()
