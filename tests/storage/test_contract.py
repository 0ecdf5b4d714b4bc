"""What every store owes a job, whatever the container. A new store gets an entry in `site`."""

import itertools
import uuid
from collections.abc import Callable
from dataclasses import dataclass

import fsspec
import pytest
import torch

from lazyckpt import Checkpoint, JobError, LazyCkptWarning, RefusedError, verify_checksums
from lazyckpt.hazards import Hazard, Risk
from lazyckpt.model import Step
from lazyckpt.storage.remote import url_store
from lazyckpt.storage.staging import Staging
from tests.containers.gguf.models import write_llama
from tests.containers.support import saved, tar_of
from tests.storage.hub.conftest import hub  # noqa: F401
from tests.storage.s3_server import s3, s3_server  # noqa: F401
from tests.support import assert_same_bits, computed, read_files, read_tensors, write_checkpoint

SHARD = {"max_shard_size": "600kB"}
TAKES = {
    "disk": {"out", "out.safetensors", "out.gguf", "out.zarr", "out.nemo"},
    "hub": {"out", "out.gguf"},
    "s3": {"out", "out.safetensors", "out.gguf", "out.zarr"},
    "memory": {"out", "out.gguf", "out.zarr"},
    "file system": {"out", "out.gguf", "out.zarr"},
}


@dataclass
class Site:
    kind: str
    root: str
    files: Callable
    """All that lies beneath the root, hidden files included."""
    add: Callable


@pytest.fixture(params=TAKES)
def site(request, tmp_path, monkeypatch):
    kind = request.param
    if kind == "hub":
        server = request.getfixturevalue("hub")
        server.add("me/repo", {})

        def on_hub():
            return {path: data for path, data in server.files("me/repo").items() if path != ".gitattributes"}

        return Site(kind, "hf://me/repo", on_hub, lambda files: server.add("me/repo", files))
    if kind == "s3":
        server = request.getfixturevalue("s3")
        root = f"{server.new_bucket()}/models"
        return Site(kind, root, lambda: server.files(root), lambda files: server.add(root, files))

    monkeypatch.setattr(url_store, "PART_BYTES", 100_000)  # So that shards stream.
    folder = tmp_path / "site"
    root = {"disk": str(folder), "memory": f"memory://{uuid.uuid4().hex}", "file system": f"local://{folder}"}[kind]
    mapper = fsspec.get_mapper(root)
    request.addfinalizer(mapper.clear)
    return Site(kind, root, lambda: dict(mapper), mapper.update)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("contract") / "source", layers=1)


@pytest.fixture
def job(source):
    return Checkpoint.open(source).cast("float16")


def local_run(job, folder, name):
    job.save(folder / "local" / name, **SHARD)
    return read_files(folder / "local")


def stopped(job, destination, monkeypatch, after):
    """Fails the job once it has finished so many files."""
    record = Staging.record
    files = itertools.count()

    def failing(staging, receipt):
        if next(files) >= after:
            raise JobError("stopped")
        record(staging, receipt)

    with monkeypatch.context() as patch, pytest.raises(JobError, match="stopped"):
        patch.setattr(Staging, "record", failing)
        job.save(destination, threads=1, **SHARD)


@pytest.mark.parametrize("name", ["out", "out.safetensors", "out.gguf", "out.zarr"])
def test_a_container_is_written_as_on_a_disk_and_read_back_or_is_refused(site, job, tmp_path, name):
    destination = f"{site.root}/{name}"
    if (site.kind, name) == ("hub", "out.safetensors"):  # Any place on the Hub but a GGUF is a folder.
        assert "config.json" in job.explain(destination).files
        return
    if name not in TAKES[site.kind]:
        with pytest.raises(RefusedError, match=r"Write (a folder|safetensors)"):
            job.save(destination)
        assert site.files() == {}
        return

    job.save(destination, **SHARD)
    expected = local_run(job, tmp_path, name)
    first = min(expected).partition("/")[0]
    if name == "out.gguf" and "out.safetensors" not in TAKES[site.kind]:  # It goes without its checksum.
        assert site.files().keys() == expected.keys() | ({"README.md"} if site.kind == "hub" else set())
        assert site.kind != "hub" or verify_checksums(f"{site.root}/{first}").checked == sorted(expected)
    else:
        assert site.files() == expected
        assert verify_checksums(f"{site.root}/{first}").ok
    found = Checkpoint.open(f"{site.root}/{first}")
    assert_same_bits(computed(found), computed(Checkpoint.open(tmp_path / "local" / first)))


def test_a_nemo_archive_is_read_anywhere_and_written_only_in_place(site):
    tensors = {"w": torch.arange(6.0)}
    site.add({"in.nemo": tar_of({"model_config.yaml": b"a: 1\n", "model_weights.ckpt": saved(tensors)})})
    checkpoint = Checkpoint.open(f"{site.root}/in.nemo")
    assert_same_bits(computed(checkpoint), tensors)
    if "out.nemo" in TAKES[site.kind]:
        assert verify_checksums(checkpoint.save(f"{site.root}/out.nemo").destination).ok
    else:
        with pytest.raises(RefusedError, match="not written in order"):
            checkpoint.save(f"{site.root}/out.nemo")


def test_the_files_of_ranks_are_joined_and_one_alone_is_refused(site):
    halves = [{"output.weight": torch.full((2, 4), float(rank))} for rank in range(2)]
    files = {f"run/consolidated.0{rank}.pth": saved(half) for rank, half in enumerate(halves)}
    site.add(files | {"run/params.json": b'{"dim": 4}'})
    whole = torch.cat([half["output.weight"] for half in halves])
    assert_same_bits(computed(Checkpoint.open(f"{site.root}/run")), {"output.weight": whole})
    with pytest.raises(RefusedError, match="the file of one rank"):
        Checkpoint.open(f"{site.root}/run/consolidated.00.pth")


def test_a_stopped_job_leaves_no_model_and_resumes(site, job, tmp_path, monkeypatch):
    destination = f"{site.root}/out"
    expected = local_run(job, tmp_path, "out")
    stopped(job, destination, monkeypatch, after=len(expected) - 2)
    assert not {"out/config.json", "out/model.safetensors.index.json"} & site.files().keys()
    with pytest.raises(RefusedError):
        Checkpoint.open(destination)
    assert len(job.save(destination, **SHARD).resumed_files) >= len(expected) - 2
    assert site.files() == expected


def test_nothing_of_another_unfinished_job_survives(site, job, tmp_path, monkeypatch):
    stopped(job, f"{site.root}/out", monkeypatch, after=2)
    other = job.select("lm_head")
    assert not other.save(f"{site.root}/out", **SHARD).resumed_files
    assert site.files() == local_run(other, tmp_path, "out")


def test_a_finished_job_is_recognised_and_another_is_refused(site, job):
    destination = f"{site.root}/out"
    job.explain(destination)
    assert site.files() == {}
    job.save(destination)
    before = site.files()
    report = job.save(destination)
    assert set(report.resumed_files) == set(report.plan.files)
    with pytest.raises(RefusedError, match="not this job's output"):
        job.cast("bfloat16").save(destination)
    assert site.files() == before


def test_a_model_of_the_users_is_never_replaced_unasked_or_by_itself(site, job, source):
    files = {f"out/{path}": data for path, data in read_files(source).items()}
    site.add(files)
    with pytest.raises(RefusedError, match="already"):
        job.save(f"{site.root}/out")
    with pytest.raises(RefusedError, match=r"an input|is the source"):
        Checkpoint.open(f"{site.root}/out").cast("float16").save(f"{site.root}/out", overwrite=True)
    assert site.files() == files


def test_bad_data_leaves_nothing(site, source, tmp_path):
    tensors = read_tensors(source)
    tensors["model.layers.0.self_attn.v_proj.weight"][0, 0] = torch.nan
    job = Checkpoint.open(write_checkpoint(tmp_path / "bad", tensors, {"model_type": "test"})).quantize("fp8")
    with pytest.raises(RefusedError, match="v_proj"):
        job.save(f"{site.root}/out", max_shard_size="200kB")
    assert site.files() == {}


def test_odd_and_empty_side_files_keep_their_names(site, llama, tmp_path):
    (llama / "notes and more").mkdir()
    (llama / "notes and more" / "é #1+2%20.txt").write_text("x")
    (llama / "empty").touch()
    job = Checkpoint.open(llama)
    options = {"copy": ["notes and more", "empty"], **SHARD}
    job.save(f"{site.root}/out", **options)
    job.save(tmp_path / "local" / "out", **options)
    expected = read_files(tmp_path / "local")
    assert site.files() == expected and {"out/empty", "out/notes and more/é #1+2%20.txt"} <= expected.keys()
    Checkpoint.open(f"{site.root}/out").save(tmp_path / "back" / "out", **options)
    assert read_files(tmp_path / "back").keys() == expected.keys()


def test_work_that_a_late_hazard_stops_is_kept_and_then_only_published(site, job, tmp_path, monkeypatch):
    step = Step("judged", conclude=lambda findings: ({}, [Hazard(Risk.LOST_DELTA, "Too little is left.")]))
    judged = Checkpoint(job._model.after(step, {}))
    destination = f"{site.root}/out"
    with pytest.raises(RefusedError, match=r"--allow lost-delta.* is kept in .*(out|assets)"):
        judged.save(destination, **SHARD)
    assert "out/config.json" not in site.files()
    monkeypatch.setattr("lazyckpt.engine.job.write_files", lambda *_: pytest.fail("a file is written again"))
    with pytest.warns(LazyCkptWarning, match="Too little"):
        report = judged.save(destination, allow="lost-delta", **SHARD)
    assert set(report.resumed_files) == set(report.plan.files) and verify_checksums(destination).ok
