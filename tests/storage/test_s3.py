"""What S3 has beyond the contract of every store: buckets, parts, pages, retries, and resuming within a file."""

import pickle
import threading
import zlib

import fsspec
import pytest

from benchmarks.models import write_sparse_llama
from lazyckpt import Checkpoint, JobError, RefusedError
from lazyckpt.engine import budget
from lazyckpt.storage.remote import retry, s3_store, s3_upload
from lazyckpt.storage.remote.opening import open_client
from lazyckpt.storage.remote.s3 import S3Client
from lazyckpt.storage.remote.s3_upload import MultipartSink, PartBuffers, part_size
from lazyckpt.storage.remote.url_sinks import Upload
from lazyckpt.storage.sizes import format_memory
from tests.containers.gguf.models import write_llama
from tests.storage.hub.conftest import FastClock, hub  # noqa: F401
from tests.storage.s3_server import s3, s3_server  # noqa: F401
from tests.storage.s3_stops import MIB, check_real_sizes, check_stops, small_job, small_parts, stop_at
from tests.support import read_files

GIB = 1024 * MIB


@pytest.fixture
def in_small_parts():
    with small_parts():
        yield


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(retry, "clock", FastClock())
    return retry.clock


def interrupted(s3, job, url, parts=6):
    stop_at(s3, parts, lambda request: request.is_part)
    with pytest.raises(JobError, match="AccessDenied"):
        job.save(url, threads=1)
    for thread in threading.enumerate():  # A part that is still on its way must meet the fault too.
        if thread.name.startswith("lazyckpt-part"):
            thread.join(20)
    s3.reset()


def sent_part_numbers(s3):
    return [int(request.query["partNumber"]) for request in s3.requests if request.is_part]


@pytest.mark.parametrize("name", ["out", "out.zarr", "out.safetensors"])
def test_a_misspelled_bucket_is_refused_and_not_created(s3, llama, name):
    for attempt in (Checkpoint.open(llama).save, Checkpoint.open(llama).explain, Checkpoint.open):
        with pytest.raises(RefusedError, match="there is no bucket buckte"):
            attempt(f"s3://buckte/{name}")
    assert not any(request.changes_something for request in s3.requests)


@pytest.mark.parametrize("size", [1, 8 * MIB + 1, 80_000 * MIB, 80_000 * MIB + 1, 5 * 10**12, 50_000 * GIB])
def test_parts_keep_to_the_documented_limits(size):
    assert 5 * MIB <= part_size(size) <= 5 * GIB
    assert 10_000 * part_size(size) >= size


def test_a_stop_at_any_request_leaves_no_model_and_resumes(s3, in_small_parts, tmp_path):
    assert check_stops(s3, tmp_path, "out", step=11) >= 2


@pytest.mark.parametrize("name", [pytest.param("out", marks=pytest.mark.sweep), "out.safetensors"])
def test_a_file_resumes_from_its_parts_though_every_list_has_pages(s3, in_small_parts, tmp_path, caplog, name):
    job = small_job(tmp_path / "source", rows=2200)
    bucket = s3.new_bucket()
    interrupted(s3, job, f"{bucket}/{name}")
    s3.page_size = 2
    report = job.save(f"{bucket}/{name}")
    assert s3.sent_in_parts() < report.plan.total_bytes - 2 * MIB and "damaged" not in caplog.text
    assert any("part-number-marker" in request.query for request in s3.requests)
    assert any("continuation-token" in request.query for request in s3.requests)
    job.save(tmp_path / "local" / name)
    assert s3.files(bucket) == read_files(tmp_path / "local")


def test_a_spacious_cap_sends_more_parts_and_files_at_once_and_resumes(s3, in_small_parts, tmp_path, monkeypatch):
    monkeypatch.setattr(s3_upload, "MOST_CONNECTIONS", 6)
    monkeypatch.setattr(s3_store, "_JOURNAL_SECONDS", 3600)
    job, url = small_job(tmp_path / "source", rows=2200), f"{s3.new_bucket()}/out"
    # A shard has three parts, so these six are of two files.
    together, names, send = threading.Barrier(6, timeout=20), [], S3Client.send_part

    def send_together(self, name, *arguments):
        if len(names) < together.parties:
            names.append(name)
            together.wait()
        return send(self, name, *arguments)

    monkeypatch.setattr(S3Client, "send_part", send_together)
    stop_at(s3, 0, lambda request: request.path.endswith("/lazyckpt.json"))
    with pytest.raises(JobError, match="AccessDenied"):
        job.save(url, max_shard_size="3MB")
    assert len(set(names)) == 2
    assert sum("/line-" in request.path for request in s3.requests) <= 1 + 6  # The first range, and each file.
    s3.reset()
    job.save(url, max_shard_size="3MB")
    assert not s3.sent_in_parts()
    job.save(tmp_path / "local", max_shard_size="3MB")
    assert s3.files(url) == read_files(tmp_path / "local")


@pytest.mark.parametrize("name", ["out", "out.safetensors"])
@pytest.mark.parametrize("journal_seconds", [0, 3600])
def test_no_part_that_arrived_is_sent_again(s3, in_small_parts, tmp_path, monkeypatch, name, journal_seconds):
    monkeypatch.setattr(s3_store, "_JOURNAL_SECONDS", journal_seconds)
    job, bucket = small_job(tmp_path / "source", rows=2200), s3.new_bucket()
    interrupted(s3, job, f"{bucket}/{name}")
    job.save(f"{bucket}/{name}")
    resent = [1] if name == "out.safetensors" else []  # The header, once the checksum is known.
    assert sent_part_numbers(s3) == [7, 8, 9, *resent]
    job.save(tmp_path / "local" / name)
    assert s3.files(bucket) == read_files(tmp_path / "local") and not s3.unfinished_uploads(bucket)


def test_a_part_with_other_bytes_is_sent_again(s3, in_small_parts, tmp_path, monkeypatch):
    monkeypatch.setattr(s3_store, "_JOURNAL_SECONDS", 3600)
    job, bucket = small_job(tmp_path / "source", rows=2200), s3.new_bucket()
    interrupted(s3, job, f"{bucket}/out")
    (upload,) = s3.unfinished_uploads(bucket)
    s3.client.upload_part(
        Bucket=bucket[5:], Key=upload["Key"], UploadId=upload["UploadId"], PartNumber=4, Body=bytes(MIB)
    )
    s3.reset()
    job.save(f"{bucket}/out")
    assert sent_part_numbers(s3) == [4, 7, 8, 9]
    job.save(tmp_path / "local")
    assert s3.files(f"{bucket}/out") == read_files(tmp_path / "local")


def test_a_job_that_may_not_list_uploads_still_resumes(s3, in_small_parts, tmp_path):
    job, url = small_job(tmp_path / "source", rows=2200), f"{s3.new_bucket()}/out"
    interrupted(s3, job, url)
    s3.fault = lambda request: "AccessDenied" if request.method == "GET" and "uploads" in request.query else None
    job.save(url)
    assert sent_part_numbers(s3) == [7, 8, 9]
    job.save(tmp_path / "local")
    assert s3.files(url) == read_files(tmp_path / "local")


def test_a_job_that_may_not_list_parts_starts_the_file_again(s3, in_small_parts, tmp_path, monkeypatch):
    monkeypatch.setattr(s3_store, "_JOURNAL_SECONDS", 0)
    job, bucket = small_job(tmp_path / "source", rows=2200), s3.new_bucket()
    interrupted(s3, job, f"{bucket}/out")
    s3.fault = lambda request: "AccessDenied" if request.method == "GET" and "uploadId" in request.query else None
    job.save(f"{bucket}/out")
    assert sent_part_numbers(s3) == list(range(1, 10))
    job.save(tmp_path / "local")
    assert s3.files(f"{bucket}/out") == read_files(tmp_path / "local") and not s3.unfinished_uploads(bucket)


def test_further_parts_take_half_of_a_spacious_cap(s3, tmp_path):
    job = Checkpoint.open(write_sparse_llama(tmp_path / "source", 4096, 14336, 32000, layers=1))
    url = f"{s3.new_bucket()}/out"
    least = job.explain(url).min_memory
    plans = [job.explain(url, max_memory=cap, threads=1) for cap in (least, 512 * MIB, 712 * MIB, 2 * GIB)]
    assert all(plan.expected_memory <= plan.max_memory for plan in plans)
    assert [plan.expected_memory - plans[1].expected_memory for plan in plans[2:]] == [100 * MIB, 28 * 8 * MIB]


@pytest.mark.parametrize("scheme", ["s3", "hf"])
def test_further_connections_give_way_to_a_job_that_needs_its_whole_cap(s3, hub, tmp_path, monkeypatch, scheme):
    monkeypatch.setattr(budget, "_BOOKKEEPING", GIB)
    job = Checkpoint.open(write_sparse_llama(tmp_path / "source", 4096, 14336, 32000, layers=1))
    url = f"{s3.new_bucket()}/out" if scheme == "s3" else "hf://me/out"
    least = job.explain(url, max_memory=4 * GIB).min_memory
    assert GIB < job.explain(url, max_memory=least).expected_memory <= least
    with pytest.raises(RefusedError, match=f"at least {format_memory(least)}"):
        job.explain(url, max_memory=GIB)


def test_the_users_client_settings_stay(s3, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": s3.url, "config_kwargs": {"read_timeout": 7}})
    settings = open_client("s3://bucket/out")._system.config_kwargs
    assert settings["read_timeout"] == 7 and settings["max_pool_connections"] > s3_upload.MOST_CONNECTIONS


def test_an_upload_that_the_bucket_discarded_starts_again(s3, in_small_parts, tmp_path):
    job = small_job(tmp_path / "source", rows=2200)
    bucket = s3.new_bucket()
    interrupted(s3, job, f"{bucket}/out")
    (upload,) = s3.unfinished_uploads(bucket)
    s3.client.abort_multipart_upload(Bucket=bucket[5:], Key=upload["Key"], UploadId=upload["UploadId"])
    job.save(f"{bucket}/out")
    job.save(tmp_path / "local")
    assert s3.files(f"{bucket}/out") == read_files(tmp_path / "local")


@pytest.mark.sweep
def test_another_job_discards_the_upload_but_not_its_neighbours(s3, in_small_parts, tmp_path):
    job = small_job(tmp_path / "source", rows=2200)
    bucket = s3.new_bucket()
    for name in ("m.safetensors", "m.safetensors-2.safetensors"):
        interrupted(s3, job, f"{bucket}/{name}")
    job.cast("float16").save(f"{bucket}/m.safetensors")
    assert [upload["Key"] for upload in s3.unfinished_uploads(bucket)] == ["m.safetensors-2.safetensors"]
    job.cast("float16").save(tmp_path / "m.safetensors")
    assert s3.files(bucket)["m.safetensors"] == (tmp_path / "m.safetensors").read_bytes()


def test_an_upload_whose_bytes_are_not_those_computed_is_never_completed(s3):
    bucket = s3.new_bucket()
    sink = MultipartSink(
        Upload(open_client(bucket), "file", "file", 4, lambda: None, lambda: None), "copies", None, PartBuffers()
    )
    sink.write(0, memoryview(b"sent"))
    with pytest.raises(JobError, match="other bytes"):
        sink.finish(zlib.crc32(b"made"))
    assert not s3.files(bucket) and not s3.unfinished_uploads(bucket)


def test_finished_shards_are_neither_read_back_nor_sent_again(s3, in_small_parts, tmp_path):
    job = small_job(tmp_path / "source")
    url = f"{s3.new_bucket()}/out"
    stop_at(s3, 0, lambda request: request.path.endswith("/lazyckpt.json"))
    with pytest.raises(JobError):
        job.save(url, max_shard_size="3MB")
    s3.reset()
    job.save(url, max_shard_size="3MB")
    assert not any(request.path.endswith(".safetensors") for request in s3.requests)


@pytest.mark.parametrize("fault", [pytest.param("InternalError", marks=pytest.mark.sweep), "lost", "cut"])
def test_faults_that_pass_are_outlasted(s3, in_small_parts, clock, tmp_path, fault):
    bucket = s3.new_bucket()
    small_job(tmp_path / "source").save(tmp_path / "local")
    s3.add(f"{bucket}/source", read_files(tmp_path / "source"))
    job = Checkpoint.open(f"{bucket}/source").fake_quantize("fp8")
    failed = set()

    def once_each(request):
        is_listing = "list-type" in request.query or request.method == "HEAD"
        if is_listing or (fault == "cut") != (request.method == "GET") or repr(request) in failed:
            return None
        failed.add(repr(request))
        return fault

    s3.fault = once_each
    job.save(f"{bucket}/out")
    s3.reset()
    assert failed and clock.pauses
    assert s3.files(f"{bucket}/out") == read_files(tmp_path / "local")
    assert not s3.unfinished_uploads(bucket)


def test_an_outage_is_waited_out_for_35_minutes_and_a_refusal_not_at_all(s3, clock, llama):
    url = f"{s3.new_bucket()}/out"
    for fault, least, most in (("AccessDenied", 0, 0), ("InternalError", 35 * 60, 40 * 60)):
        s3.fault = lambda request, fault=fault: fault if request.method == "PUT" else None
        with pytest.raises(JobError, match=fault):
            Checkpoint.open(llama).save(url)
        assert least <= clock.seconds <= most


def test_a_source_that_is_replaced_after_opening_is_not_mixed_in(s3, llama, tmp_path):
    url = f"{s3.new_bucket()}/source"
    files = read_files(llama)
    s3.add(url, files)
    checkpoint = Checkpoint.open(url)
    s3.add(url, {"model.safetensors": files["model.safetensors"][:-1] + b"x"})
    with pytest.raises(JobError, match="changed after it was opened"):
        checkpoint.save(tmp_path / "out")


def test_an_output_within_its_source_is_refused(s3, llama):
    url = f"{s3.new_bucket()}/source"
    s3.add(url, read_files(llama))
    with pytest.raises(RefusedError, match="an input of this job"):
        Checkpoint.open(url).save(f"{url}/fp8")
    Checkpoint.open(url).save(f"{url}-copy")


def test_a_split_gguf_has_its_checksums_and_leaves_its_neighbours(s3, tmp_path):
    job = Checkpoint.open(write_llama(tmp_path / "source")).quantize("q8_0")
    bucket = s3.new_bucket()
    s3.add(bucket, {"other.gguf": b"GGUF", "deep/m.gguf": b"GGUF"})
    job.save(f"{bucket}/m.gguf", max_shard_size="600kB")
    job.save(tmp_path / "local" / "m.gguf", max_shard_size="600kB")
    expected = read_files(tmp_path / "local")
    assert len(expected) > 1 and s3.files(bucket) == expected | {"other.gguf": b"GGUF", "deep/m.gguf": b"GGUF"}
    assert Checkpoint.open(f"{bucket}/{min(expected)}").verify(tmp_path / "source")


def test_credentials_do_not_travel_to_workers(s3, monkeypatch):
    settings = {"endpoint_url": s3.url, "key": "dummy-key", "secret": "only-on-the-client"}
    monkeypatch.setitem(fsspec.config.conf, "s3", settings)
    assert b"only-on-the-client" not in pickle.dumps(open_client("s3://bucket/out"))


def test_from_the_hub_and_from_a_bucket_under_the_cap_and_through_a_kill(s3, hub, tmp_path):
    check_real_sizes(s3, hub, tmp_path, layers=1)
