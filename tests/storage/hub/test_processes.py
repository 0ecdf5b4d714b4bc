"""The command as a process of its own: killed, and held to its cap."""

import re
import subprocess

import pytest

from benchmarks import hub_latency, scale
from benchmarks.generated_repo import value_pool
from benchmarks.measure import LAZYCKPT, checkout_environment
from tests.storage.hub.checks import SHARD, assert_as_local, convert, uploaded_bytes


def run_until(hub, route, after, destination="hf://me/out", then="reset"):
    """Kills the command at a request, which the Hub then drops (reset) or carries out (lost)."""
    command = [*LAZYCKPT, "convert", "org/model", destination, "--quantize", "fp8", "--max-shard-size", SHARD]
    with subprocess.Popen(command, env=checkout_environment()) as process:
        hub.fail(route, lambda: process.kill() or then, after=after)
    assert process.returncode == -9


@pytest.mark.parametrize("dropped", [0, 1])
def test_a_kill_in_mid_upload_resumes_without_sending_finished_shards(hub, source, transfer, tmp_path, dropped):
    run_until(hub, "put_xorb" if transfer == "xet" else "put_part", after=3)
    assert list(hub.files("me/out")) == [".gitattributes"]
    hub.repos["me/out"].drop_uncommitted(99 * dropped)
    hub.requests.clear()
    report = convert("hf://me/out")
    shards = {path: size for path, size in report.plan.files.items() if path.endswith(".safetensors")}
    resumed = sum(shards.get(path, 0) for path in report.resumed_files)
    assert bool(resumed) != bool(dropped) and uploaded_bytes(hub) < sum(shards.values()) - resumed + 10_000
    assert_as_local(hub.files("me/out"), source, tmp_path / "local")


@pytest.mark.parametrize("then", ["reset", "lost"])
def test_a_kill_at_the_commit_needs_no_overwrite_afterwards(hub, source, tmp_path, then):
    hub.add("me/out", {"model.safetensors": b"old"})
    run_until(hub, "commit", after=0, destination="hf://me/out@fp8", then=then)
    sent = uploaded_bytes(hub)
    convert("hf://me/out@fp8")
    assert uploaded_bytes(hub) == sent and len(hub.repos["me/out"].commits) == 2
    assert_as_local(hub.files("me/out", "fp8"), source, tmp_path / "local")


@pytest.mark.parametrize("xet", [True, False])
def test_a_slow_upload_of_a_shard_larger_than_the_cap_stays_under_it(xet):
    flags = ["--quantize", "fp8", "--max-memory", "512MiB"]
    with value_pool(2**26) as pool:  # So small that much of the data repeats, which is Xet's worst case.
        figures = scale.run(0.9, pool, flags, [], xet=xet, upload_delay=0.5 if xet else 0.2)
    assert figures["output_gb"] > 0.7 and figures["peak_rss_mib"] < 512
    assert figures["downloaded_gb"] < 1.01 * figures["source_gb"]
    assert figures["peak_disk_mib"] < 8 if xet else figures["peak_disk_mib"] < 750


def test_memory_does_not_grow_with_the_number_of_shards():
    with value_pool() as pool:
        flags = ["--quantize", "fp8", "--max-memory", "512MiB", "--max-shard-size", "200MB"]
        assert scale.run(10, pool, flags, [])["peak_rss_mib"] < 384  # Heaps that kept their memory would pass 400.


def test_the_latency_benchmark_runs(capsys):
    hub_latency.main(["--shards", "4", "--megabytes", "40", "--rounds", "1", "--latency", "0"])
    assert re.search(r"4 shards.*\n.*of the plain", capsys.readouterr().out)
