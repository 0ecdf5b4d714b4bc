"""At a URL a job touches only what is its own, keeps other jobs out, and notices a source that is replaced."""

import shutil
import threading
import uuid

import fsspec
import pytest

from lazyckpt import Checkpoint, JobError, RefusedError, verify_checksums
from lazyckpt.storage.remote import claim
from lazyckpt.storage.remote.claim import Claim
from lazyckpt.storage.remote.opening import open_client
from lazyckpt.storage.remote.url import UrlClient
from lazyckpt.storage.staging import Staging
from tests.storage.s3_server import s3, s3_server  # noqa: F401
from tests.storage.s3_stops import small_job, small_parts, stop_at
from tests.support import read_files

SHARD = {"max_shard_size": "200kB", "threads": 1}


class Url(str):
    def files(self):
        mapper = fsspec.get_mapper(self)
        mapper.fs.invalidate_cache()
        return dict(mapper)

    def add(self, files):
        fsspec.get_mapper(self).update(files)


@pytest.fixture(params=["s3", "memory", "local"])
def url(request, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    if request.param == "s3":
        return Url(f"{request.getfixturevalue('s3').new_bucket()}/out")
    return Url(f"memory://{uuid.uuid4().hex}/out" if request.param == "memory" else f"local://{tmp_path}/site/out")


@pytest.fixture
def job(llama):
    return Checkpoint.open(llama).cast("float16")


def meanwhile(monkeypatch, action):
    """Calls `action` once, when a job has finished its first file. The event says that the call has ended."""
    record = Staging.record
    pending = [action]
    lock = threading.Lock()
    ended = threading.Event()

    def interposed(staging, receipt):
        record(staging, receipt)
        with lock:
            actions, pending[:] = pending[:], []
        for action in actions:
            try:
                action()
            finally:
                ended.set()

    monkeypatch.setattr(Staging, "record", interposed)
    return ended


def stop():
    raise JobError("stopped")


def on_a_disk(job, tmp_path, container=None):
    job.save(tmp_path / "expected", container=container, **SHARD)
    return read_files(tmp_path / "expected")


@pytest.mark.parametrize(("container", "dtype"), [(None, "float16"), (None, "float32"), ("zarr", "float32")])
def test_others_objects_outlast_a_resumed_job_and_a_new_one(url, job, tmp_path, monkeypatch, container, dtype):
    meanwhile(monkeypatch, stop)
    with pytest.raises(JobError, match="stopped"):
        job.save(url, container=container, **SHARD)
    others = {"NOTES.md": b"theirs", "gguf/m.gguf": b"theirs", "fp8/model.safetensors": b"theirs"}
    url.add(others)
    job = job if dtype == "float16" else job.cast(dtype)
    assert bool(job.save(url, container=container, **SHARD).resumed_files) == (dtype == "float16")
    assert url.files() == on_a_disk(job, tmp_path, container) | others


def test_a_refused_job_deletes_only_its_own(url, job, monkeypatch):
    def refuse():
        url.add({"NOTES.md": b"theirs"})
        raise RefusedError("bad data")

    meanwhile(monkeypatch, refuse)
    with pytest.raises(RefusedError, match="bad data"):
        job.save(url, **SHARD)
    assert url.files() == {"NOTES.md": b"theirs"}


def test_others_weights_are_neither_deleted_nor_mixed_in(url, job, monkeypatch):
    meanwhile(monkeypatch, stop)
    with pytest.raises(JobError):
        job.save(url, **SHARD)
    url.add({"model.safetensors": b"theirs"})
    before = url.files()
    with pytest.raises(RefusedError, match=r"holds model\.safetensors, which no unfinished job wrote"):
        job.save(url, **SHARD)
    assert url.files() == before


def test_others_uploads_are_not_aborted(s3, tmp_path):  # noqa: F811
    bucket = s3.new_bucket()
    s3.client.create_multipart_upload(Bucket=bucket[5:], Key="out/gguf/theirs.gguf")
    job = small_job(tmp_path / "source")
    with small_parts():
        stop_at(s3, 1, lambda request: request.is_part)
        with pytest.raises(JobError):
            job.save(f"{bucket}/out", max_shard_size="3MB")
        s3.reset()
        job.save(f"{bucket}/out")
    assert [upload["Key"] for upload in s3.unfinished_uploads(bucket)] == ["out/gguf/theirs.gguf"]


@pytest.mark.parametrize("same_machine", [True, False])
def test_a_second_job_is_refused_while_the_first_writes(url, job, tmp_path, monkeypatch, same_machine):
    def second():
        if not same_machine:
            monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other"))
        with pytest.raises(RefusedError, match="Another job is writing"):
            job.cast("float32").save(url, overwrite=same_machine, **SHARD)

    meanwhile(monkeypatch, second)
    job.save(url, **SHARD)
    assert url.files() == on_a_disk(job, tmp_path)


@pytest.mark.parametrize("same_job", [True, False])
def test_a_job_that_another_machine_takes_over_stops_writing(url, job, tmp_path, monkeypatch, same_job):
    monkeypatch.setattr(claim, "_RECENT_SECONDS", 0.2)
    successor = job if same_job else job.cast("float32")

    def second():
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other"))
        successor.save(url, overwrite=not same_job, **SHARD)

    ended = meanwhile(monkeypatch, second)
    with pytest.raises(JobError, match="has taken over"):
        job.save(url, **SHARD)
    ended.wait()  # The job may have failed in another of its threads.
    assert url.files() == on_a_disk(successor, tmp_path) and verify_checksums(url).ok


def test_of_two_that_find_a_url_free_only_one_gets_it(url, monkeypatch):
    first, second = (Claim(open_client(url), "staging", url) for _ in range(2))
    place = type(open_client(url))
    create = place.create

    def overtaken(*arguments):
        monkeypatch.setattr(place, "create", create)
        first.take("job", overwrite=False)
        create(*arguments)

    monkeypatch.setattr(place, "create", overtaken)
    with pytest.raises(RefusedError, match="Another job"):
        second.take("job", overwrite=False)
    second.give_up()
    assert first.is_held() and not second.is_held()


def test_a_source_replaced_by_one_of_the_same_size_fails_the_job(url, llama, tmp_path):
    files = read_files(llama)
    url.add(files)
    job = Checkpoint.open(url)
    url.add({"model.safetensors": files["model.safetensors"][:-1] + b"x"})
    with pytest.raises(JobError, match="changed after it was opened"):
        job.save(tmp_path / "out", **SHARD)
    assert not (tmp_path / "out").exists()


def test_a_file_that_a_listing_describes_otherwise_is_not_taken_for_replaced(llama, tmp_path):
    shutil.move(llama / "model.safetensors", tmp_path / "weights")
    (llama / "model.safetensors").symlink_to(tmp_path / "weights")
    place = UrlClient(f"local://{llama}")
    buffer = memoryview(bytearray(8))
    place.read_into("model.safetensors", place.listing()["model.safetensors"], 0, buffer)
    assert buffer == (tmp_path / "weights").read_bytes()[:8]
