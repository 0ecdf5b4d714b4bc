"""Hub to hub at any size, inside a memory cgroup: python -m benchmarks.scale 5 50 500

A loopback Hub generates a Llama-shaped model as it is read, and discards the upload.
"""

import argparse
import contextlib
import json
import math
import os
import resource
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.cgroup import memory_cgroup
from benchmarks.generated_repo import generated_repo, value_pool
from benchmarks.measure import LAZYCKPT, measure
from benchmarks.models import standard_config, standard_shapes
from lazyckpt.storage.sizes import GIB, MIB
from tests.storage.hub.loopback import LoopbackHub


def layers_for(gigabytes: float) -> int:
    bare, one = (2 * sum(map(math.prod, standard_shapes(layers).values())) for layers in (0, 1))
    return max(1, math.ceil((gigabytes * 1e9 - bare) / (one - bare)))


def disk_in_use(home: Path) -> int:
    """The files beneath `home`, with those that have no name and are only held open by our descendants."""
    blocks = {}
    paths = [Path(folder, name) for folder, _, names in os.walk(home) for name in names]
    processes = [os.getpid()]
    for process in processes:
        with contextlib.suppress(OSError):
            processes += map(int, Path(f"/proc/{process}/task/{process}/children").read_text().split())
            if process != os.getpid():
                paths += [link for link in Path(f"/proc/{process}/fd").iterdir() if str(home) in os.readlink(link)]
    for path in paths:
        with contextlib.suppress(OSError):
            status = path.stat()
            blocks[status.st_ino] = status.st_blocks
    return 512 * sum(blocks.values())


@contextlib.contextmanager
def watching(home: Path, hub: LoopbackHub) -> Iterator[list[int]]:
    """Yields samples of the disk in use, and says every half minute how far the job is."""
    samples, done = [0], threading.Event()

    def watch() -> None:
        start = time.monotonic()
        while not done.wait(0.25):
            samples.append(disk_in_use(home))
            if len(samples) % 120 == 0:
                print(f"  {hub.bytes_sent / 1e9:.0f} GB after {time.monotonic() - start:.0f} s", file=sys.stderr)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield samples
    finally:
        done.set()


def cpu_seconds(who: int) -> float:
    return sum(resource.getrusage(who)[:2])


def run(
    gigabytes: float,
    pool: int,
    flags: Sequence[str],
    prefix: Sequence[str],
    *,
    xet: bool = True,
    upload_delay: float = 0.0,
) -> dict[str, float]:
    layers = layers_for(gigabytes)
    with LoopbackHub(discard=True) as hub, tempfile.TemporaryDirectory() as home:
        hub.part_size = 64 * MIB
        if upload_delay:
            hub.fail("put_xorb" if xet else "put_part", lambda: time.sleep(upload_delay), times=sys.maxsize)
        hub.add("org/model", generated_repo(standard_shapes(layers), standard_config(layers), 5 * 10**9, pool))
        before = cpu_seconds(resource.RUSAGE_CHILDREN), cpu_seconds(resource.RUSAGE_SELF)
        with watching(Path(home), hub) as disk:
            command = [*prefix, *LAZYCKPT, "convert", "org/model", "hf://me/out", "--json", *flags]
            result = measure(command, hub.environment(home, xet=xet) | {"TMPDIR": home})
        report, source, output = json.loads(result.stdout), hub.repos["org/model"], hub.repos["me/out"]
        committed = {path: blob.size for path, blob in output.commits[output.branches["main"]].items()}
        if not committed.items() >= report["files"].items():
            raise RuntimeError("the commit does not hold the planned files")
        size = sum(blob.size for blob in source.commits[source.branches["main"]].values()) / 1e9
        return {
            "source_gb": size,
            "output_gb": report["total_bytes"] / 1e9,
            "downloaded_gb": hub.bytes_sent / 1e9,
            "uploaded_gb": hub.bytes_received / 1e9,
            "seconds": result.seconds,
            "gb_per_second": size / result.seconds,
            "peak_rss_mib": result.peak_mib,
            "cap_mib": report["max_memory"] / MIB,
            "planned_mib": report["expected_memory"] / MIB,
            "peak_disk_mib": max(disk) / MIB,
            "converter_cpu_per_gb": (cpu_seconds(resource.RUSAGE_CHILDREN) - before[0]) / size,
            "server_cpu_per_gb": (cpu_seconds(resource.RUSAGE_SELF) - before[1]) / size,
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gigabytes", type=float, nargs="+")
    parser.add_argument("--format", default="fp8")
    parser.add_argument("--max-memory", help="default: what lazyckpt chooses inside the group")
    parser.add_argument("--max-shard-size", default="5GB")
    parser.add_argument("--upload-delay", type=float, default=0.0, help="seconds added to each 64 MiB sent")
    parser.add_argument("--no-xet", action="store_true", help="upload through the spool")
    parser.add_argument("--no-cgroup", action="store_true", help="for a machine where no group can be made")
    arguments = parser.parse_args()
    flags = ["--quantize", arguments.format, "--max-shard-size", arguments.max_shard_size]
    flags += ["--max-memory", arguments.max_memory] if arguments.max_memory else []
    with value_pool() as pool, contextlib.nullcontext([]) if arguments.no_cgroup else memory_cgroup(GIB) as prefix:
        for gigabytes in arguments.gigabytes:
            figures = run(gigabytes, pool, flags, prefix, xet=not arguments.no_xet, upload_delay=arguments.upload_delay)
            print(json.dumps({name: round(value, 3) for name, value in figures.items()}), flush=True)


if __name__ == "__main__":
    main()
