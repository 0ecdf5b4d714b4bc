"""Real scheduler and worker processes, started as the manual says."""

import subprocess
import sys
import threading

import numpy as np
import pytest
from distributed import Client

from benchmarks.measure import checkout_environment
from lazyckpt import Checkpoint, JobError, RefusedError
from lazyckpt.cli import main
from lazyckpt.engine import cluster as engine
from lazyckpt.storage.local.store import LocalStore
from tests.storage.hub.checks import SHARD, assert_as_local, convert
from tests.storage.hub.conftest import hub, source, transfer  # noqa: F401
from tests.storage.hub.loopback import TOKEN, LoopbackHub
from tests.storage.s3_server import s3, s3_server  # noqa: F401
from tests.support import llama_tensors, read_files, weights, write_checkpoint

LOOPBACK_ONLY = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class Cluster:
    def __init__(self, folder):
        self.folder, self.processes = folder, []
        self.meeting = ["--scheduler-file", str(folder / "scheduler.json")]
        self.start("scheduler", "--port", "0")
        self.client = Client(scheduler_file=self.meeting[1], timeout=120, set_as_default=False)

    def start(self, *arguments):
        # Each job brings its Hub's address along; any other request must go nowhere.
        hub = LoopbackHub()
        environment = checkout_environment(hub.environment(self.folder / "home", xet=True))
        hub._server.server_close()
        with (self.folder / "log").open("ab") as log:
            command = [sys.executable, "-m", "dask", *arguments, *self.meeting, *LOOPBACK_ONLY]
            self.processes.append(subprocess.Popen(command, env=environment, cwd=self.folder, stderr=log))

    def grow_to(self, count):
        for _ in range(count + 1 - sum(process.poll() is None for process in self.processes)):
            self.start("worker", "--no-nanny", "--nthreads", "2")
        self.client.wait_for_workers(count, timeout=120)


@pytest.fixture(scope="module")
def running(tmp_path_factory, s3_server):
    cluster = Cluster.__new__(Cluster)
    try:
        cluster.__init__(tmp_path_factory.mktemp("cluster"))
        yield cluster
        cluster.client.close()
    finally:
        for process in cluster.processes:
            process.kill()
            process.wait()


@pytest.fixture
def cluster(running):
    running.grow_to(2)
    return running


def test_a_shared_folder_gets_the_bytes_of_a_local_run(cluster, llama, tmp_path):
    flags = ["--quantize", "fp8", "--max-shard-size", "100kB"]
    assert (
        main(["convert", str(llama), str(tmp_path / "out"), *flags, "--scheduler", cluster.client.scheduler.address])
        == 0
    )
    assert main(["convert", str(llama), str(tmp_path / "local"), *flags]) == 0
    assert read_files(tmp_path / "out") == read_files(tmp_path / "local")


def test_a_zarr_url_gets_the_bytes_of_a_local_run(cluster, llama, tmp_path):
    job = Checkpoint.open(llama).quantize("fp8")
    job.save(f"local://{tmp_path}/out.zarr", max_shard_size="100kB", scheduler=cluster.client)
    job.save(tmp_path / "here.zarr")
    assert read_files(tmp_path / "out.zarr") == read_files(tmp_path / "here.zarr")


def test_workers_read_and_write_a_bucket(cluster, s3, tmp_path):
    source = write_checkpoint(tmp_path / "source", *llama_tensors(vocabulary=40_000))  # Some shards go in parts.
    bucket = s3.new_bucket()
    s3.add(f"{bucket}/source", read_files(source))
    options = {"max_shard_size": "1MB"}
    Checkpoint.open(f"{bucket}/source").quantize("fp8").save(f"{bucket}/out", scheduler=cluster.client, **options)
    Checkpoint.open(source).quantize("fp8").save(tmp_path / "local", **options)
    assert s3.sent_in_parts() and s3.files(f"{bucket}/out") == read_files(tmp_path / "local")


def test_a_url_that_each_process_has_to_itself_is_refused(cluster, llama, tmp_path):
    with pytest.raises(RefusedError, match=r"worker tcp.*cannot write to memory://"):
        Checkpoint.open(llama).save(f"memory://{tmp_path.name}/out.zarr", scheduler=cluster.client)


def test_hub_to_hub_on_workers_sends_no_weight_through_the_client(cluster, hub, source, tmp_path, monkeypatch):
    checkpoint = Checkpoint.open("org/model", token=TOKEN).quantize("fp8")
    with monkeypatch.context() as patch:
        patch.setattr("lazyckpt.graph.stored.Stored.read_into", lambda node, *_: pytest.fail(node.source.label))
        checkpoint.save("hf://me/out", max_shard_size=SHARD, scheduler=cluster.client)
    assert len(hub.seen("commit")) == 1 and hub.seen("put_xorb")
    assert_as_local(hub.files("me/out"), source, tmp_path / "local")
    assert TOKEN not in (cluster.folder / "log").read_text()


@pytest.mark.parametrize("to_hub", [False, True])
def test_a_worker_killed_in_mid_shard(cluster, hub, source, tmp_path, to_hub):
    checkpoint, both_busy = Checkpoint.open("org/model").quantize("fp8"), threading.Event()
    victim = next(process for process in cluster.processes[1:] if process.poll() is None)
    calls = []

    def hold_until_both_workers_are_in_a_shard():
        if not both_busy.is_set() and len(cluster.client.call_stack()) == 2 and len(calls) > 6:
            victim.kill()
            both_busy.set()
        calls.append(None)

    hub.fail("download", hold_until_both_workers_are_in_a_shard, times=10_000)
    hub.latency = 0.05
    checkpoint.save("hf://me/out" if to_hub else tmp_path / "out", max_shard_size=SHARD, scheduler=cluster.client)
    assert victim.wait(10) == -9
    assert_as_local(hub.files("me/out") if to_hub else read_files(tmp_path / "out"), source, tmp_path / "local")


def test_bad_data_on_a_worker_is_refused_as_it_is_here(cluster, tmp_path):
    tensors, config = llama_tensors()
    tensors["model.layers.1.mlp.up_proj.weight"][3, 3] = float("nan")
    with pytest.raises(RefusedError, match=r"layers\.1\.mlp\.up_proj"):
        convert(tmp_path / "out", write_checkpoint(tmp_path / "bad", tensors, config), scheduler=cluster.client)
    assert [path.name for path in tmp_path.iterdir()] == ["bad"]


def test_a_worker_that_cannot_see_the_destination_or_source_is_an_error_up_front(cluster, llama, tmp_path, monkeypatch):
    checkpoint = Checkpoint.open(llama)
    with monkeypatch.context() as patch:
        patch.setattr(LocalStore, "leave_mark", lambda store, mark: None)  # As if on a disk of its own.
        with pytest.raises(RefusedError, match=r"worker tcp.*cannot write to.*out"):
            checkpoint.save(tmp_path / "out", scheduler=cluster.client)
    (llama / "model.safetensors").unlink()
    monkeypatch.setattr("lazyckpt.storage.identity.CHECKSUMMED_BYTES", 0)  # Or the client would miss the file first.
    with pytest.raises(RefusedError, match=r"worker tcp.*Cannot read.*model\.safetensors"):
        checkpoint.save(tmp_path / "out", scheduler=cluster.client)
    assert not (tmp_path / "out").exists()


def test_a_bad_scheduler_is_a_clear_error(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(engine, "CONNECT_SECONDS", 0.3)
    with LoopbackHub() as closed:
        pass
    with pytest.raises(JobError, match="Cannot reach the Dask scheduler"):
        convert(tmp_path / "out", llama, scheduler=closed.url.replace("http", "tcp"))
    for scheduler in (3, "nonsense://127.0.0.1"):
        with pytest.raises(RefusedError, match="scheduler: "):
            convert(tmp_path / "out", llama, scheduler=scheduler)


def test_to_dask_is_lazy_and_computes_anywhere(cluster, hub, tmp_path, monkeypatch):
    monkeypatch.setattr("lazyckpt.engine.dask_array._BLOCK_BYTES", 200_000)
    tensors = {"matrix": weights(1000, 300), "scalar": weights(), "empty": weights(0, 3)}
    hub.add("org/model", write_checkpoint(tmp_path / "model", tensors))
    checkpoint = Checkpoint.open("org/model").cast("float32")
    hub.requests.clear()
    arrays = {name: tensor.to_dask() for name, tensor in checkpoint.items()}
    assert not hub.requests and arrays["matrix"].npartitions > 3
    for name, array in arrays.items():
        np.testing.assert_array_equal(
            cluster.client.compute(array).result(), tensors[name].float().numpy(), strict=True
        )
    narrow = Checkpoint.open("org/model")["matrix"][5:900:2].to_dask()
    assert narrow.dtype.name == "bfloat16"
    found = narrow[7:].astype("float32").compute(scheduler="threads")
    np.testing.assert_array_equal(found, tensors["matrix"][5:900:2][7:].float().numpy())
