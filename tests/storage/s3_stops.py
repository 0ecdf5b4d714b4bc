"""Stops a job at each of its writes to S3 in turn, and checks what that leaves. The tests take a sample.

    python -m tests.storage.s3_stops

To the server, a killed client is one that says nothing more. So from one request on, it carries out none.
"""

import contextlib
import itertools
import subprocess
import tempfile
from pathlib import Path

import pytest

from benchmarks.measure import LAZYCKPT, checkout_environment, measure
from benchmarks.models import write_model
from lazyckpt import Checkpoint, JobError, RefusedError
from lazyckpt.engine import ranges
from lazyckpt.storage.folder import STAGING_SUFFIX
from lazyckpt.storage.remote import ordering, s3_store, s3_upload, url_store
from tests.storage.hub.loopback import LoopbackHub
from tests.storage.s3_server import S3Server
from tests.support import read_files

MIB = 2**20
OUTPUTS = {"out": "3MB", "out.safetensors": "5GB", "out.zarr": "3MB"}


@contextlib.contextmanager
def small_parts():
    """So that a few megabytes make many parts and ranges."""
    with pytest.MonkeyPatch.context() as patch:
        for module in (s3_upload, url_store):
            patch.setattr(module, "PART_BYTES", MIB)
        patch.setattr(s3_upload, "CONNECTIONS", 1)
        patch.setattr(s3_upload, "MOST_CONNECTIONS", 1)
        patch.setattr(s3_store, "_JOURNAL_SECONDS", 0)
        patch.setattr(ranges, "RANGE_BYTES", MIB // 2)
        patch.setattr(ordering, "RING", MIB // 4)
        patch.setattr(ordering, "PIECE", MIB // 16)
        patch.setattr("moto.s3.models.S3_UPLOAD_PART_MIN_SIZE", MIB)
        yield


def small_job(folder, rows=1100):
    shapes = {f"{name}.weight": (rows, 512) for name in "abcd"}
    return Checkpoint.open(write_model(folder, shapes, {"model_type": "test"})).fake_quantize("fp8")


def stop_at(server, number, counts=lambda request: request.changes_something):
    counter = itertools.count()
    stopped = []

    def fault(request):
        if counts(request) and next(counter) == number:
            stopped.append(request)
        return "AccessDenied" if stopped else None

    server.fault = fault


def visible(files):
    return {path: data for path, data in files.items() if STAGING_SUFFIX not in path}


def check_stops(server, folder, name, step=1):
    """Returns how many stops were tried."""
    job = small_job(folder / "source")
    options = {"max_shard_size": OUTPUTS[name], "threads": 1}
    job.save(folder / "local" / name, **options)
    expected = read_files(folder / "local")
    tried = 0
    for number in itertools.count(step // 2, step):
        bucket = server.new_bucket()
        url = f"{bucket}/{name}"
        stop_at(server, number)
        with contextlib.suppress(JobError):
            job.save(url, **options)
            server.reset()
            break
        server.reset()

        left = visible(server.files(bucket))
        if left != expected:
            assert f"{name}/config.json" not in left and name not in left, number
            with pytest.raises(RefusedError):
                Checkpoint.open(url)
        job.save(url, **options)
        assert server.files(bucket) == expected, number
        assert not server.unfinished_uploads(bucket), number
        tried += 1
    return tried


def check_real_sizes(server, hub, folder, layers, cap_mib=512):
    """Hub to bucket through a kill, then bucket to bucket. Returns both peaks in MiB, and the share that was resent."""
    shapes = {f"model.layers.{layer}.mlp.up_proj.weight": (4096, 4096) for layer in range(layers)}
    # In small shards, since moto copies a whole object for each range that is read.
    source = write_model(folder / "source", shapes, {"model_type": "test"}, shard_bytes=32 * MIB)
    hub.add("org/model", source)
    environment = hub.environment(folder / "home")
    bucket = server.new_bucket()
    cap = ["--max-memory", f"{cap_mib}MiB"]

    from_hub = [*LAZYCKPT, "convert", "org/model", f"{bucket}/half", "--cast", "float16", *cap]
    parts = itertools.count(1)
    with subprocess.Popen(from_hub, env=checkout_environment(environment), stderr=subprocess.DEVNULL) as process:
        # A layer has four parts.
        server.fault = lambda request: process.kill() if request.is_part and next(parts) == 3 * layers else None
    assert process.returncode == -9
    server.reset()
    peaks = [measure(from_hub, environment).peak_mib]
    resent = server.sent_in_parts() / (layers * 32 * MIB)
    server.add(f"{bucket}/in", read_files(source))
    peaks.append(measure([*LAZYCKPT, "convert", f"{bucket}/in", f"{bucket}/fp8", "--quantize", "fp8", *cap]).peak_mib)
    assert max(peaks) < cap_mib

    Checkpoint.open(source).cast("float16").save(folder / "half")
    Checkpoint.open(source).quantize("fp8").save(folder / "fp8")
    assert server.files(f"{bucket}/fp8") == read_files(folder / "fp8")
    assert server.files(f"{bucket}/half")["model.safetensors"] == (folder / "half" / "model.safetensors").read_bytes()
    return *peaks, resent


def main():
    with tempfile.TemporaryDirectory() as scratch, S3Server().running() as server, LoopbackHub() as hub:
        for cap_mib in (512, 1024):  # The fewest connections, and the most.
            from_hub, from_bucket, resent = check_real_sizes(server, hub, Path(scratch, str(cap_mib)), 18, cap_mib)
            assert resent < 0.35
            print(f"604 MB under a cap of {cap_mib} MiB:")
            print(f"  From the Hub in {from_hub:.0f} MiB, and from a bucket in {from_bucket:.0f} MiB.")
            print(f"  After a kill at 75%, {resent:.0%} was sent.")
        with small_parts():
            for name in OUTPUTS:
                print(f"{name}: resumed after each of {check_stops(server, Path(scratch, name), name)} stops.")


if __name__ == "__main__":
    main()
