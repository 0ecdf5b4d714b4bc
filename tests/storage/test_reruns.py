"""A job that is run again tells a touched input from a changed one, says why it starts again, and knows its output."""

import json
import os
import shutil
import time

import pytest
import torch

from lazyckpt import Checkpoint, RefusedError
from lazyckpt.cli import main
from lazyckpt.engine import ranges
from lazyckpt.storage import finished, identity
from lazyckpt.storage.local.sink import FileSink
from tests.containers.support import saved, tar_of
from tests.engine.stopping import stop_at
from tests.storage.stopping import SHARDS, finish, stop_before_publishing
from tests.support import read_files, read_tensors

TOUCHES = {
    "chmod": lambda file: file.chmod(0o600),
    "link": lambda file: os.link(file, file.parent.with_name(f"link to {file.name}")),
    "touch": lambda file: file.touch(),
    "copy": lambda file: os.replace(shutil.copy(file, file.parent.with_name("copy")), file),
}


@pytest.fixture(params=["small", "large"])
def input_size(request, monkeypatch):
    """A small input has a checksum in the journal. Of a large one, only the output can tell."""
    if request.param == "large":
        monkeypatch.setattr(identity, "CHECKSUMMED_BYTES", 0)
    return request.param


@pytest.fixture
def written(monkeypatch):
    sizes = []
    write = FileSink.write
    monkeypatch.setattr(FileSink, "write", lambda sink, at, data: (sizes.append(len(data)), write(sink, at, data)))
    return sizes


def job_on(source):
    return Checkpoint.open(source).fake_quantize("fp8", include="*_proj.weight")


def as_nemo(folder):
    file = folder.with_suffix(".nemo")
    file.write_bytes(tar_of({"./model_weights.ckpt": saved(read_tensors(folder))}))
    return file


def touch_all(source, how="chmod"):
    time.sleep(0.02)  # File times advance in ticks.
    for file in list(source.iterdir()) if source.is_dir() else [source]:
        TOUCHES[how](file)


def edit_unseen(file, offset):
    """Changes a byte, and leaves no sign of it that a chmod would not leave too."""
    before = file.stat()
    data = bytearray(file.read_bytes())
    data[offset] ^= 0x20
    time.sleep(0.02)
    file.write_bytes(data)
    file.chmod(0o600)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def states(path):
    files = [path, *path.rglob("*")]
    return {file: (file.stat().st_ino, file.stat().st_ctime_ns) for file in files}


@pytest.mark.parametrize("how", TOUCHES)
def test_a_touched_input_keeps_all_progress(llama, tmp_path, input_size, how, caplog):
    caplog.set_level("INFO")
    stop_before_publishing(job_on(llama), tmp_path / "out")
    touch_all(llama, how)
    resumed, files = finish(job_on(llama), tmp_path / "out")
    assert resumed == files
    assert ("is compared" in caplog.text) == (input_size == "large")


def test_an_edit_that_hides_behind_a_chmod_starts_again(llama, tmp_path, input_size, caplog):
    stop_before_publishing(job_on(llama), tmp_path / "out")
    edit_unseen(llama / "model.safetensors", -100_001)
    assert finish(job_on(llama), tmp_path / "out")[0] == set()
    assert "Starting again" in caplog.text and "model.safetensors changed" in caplog.text


@pytest.mark.parametrize("edited", [False, True])
@pytest.mark.parametrize("name", ["out", "out.safetensors", "out.zarr", "out.nemo"])
def test_ranges_outlast_a_chmod_twice_but_no_edit(llama, tmp_path, monkeypatch, written, name, edited):
    monkeypatch.setattr(identity, "CHECKSUMMED_BYTES", 0)
    monkeypatch.setattr(ranges, "RANGE_BYTES", 16_384)
    source = as_nemo(llama) if name == "out.nemo" else llama
    job_on(source).save(tmp_path / "clean" / name)
    whole = sum(written)
    for share in (0.4, 0.8):
        stop_at(share, job_on(source), tmp_path / "found" / name)
        touch_all(source)
    if edited:
        file = source if source.is_file() else source / "model.safetensors"
        row = read_tensors(llama)["model.layers.0.mlp.up_proj.weight"][0].view(torch.uint8).numpy().tobytes()
        edit_unseen(file, file.read_bytes().index(row) + 1)
        job_on(source).save(tmp_path / "clean" / name, overwrite=True)
    written.clear()
    job_on(source).save(tmp_path / "found" / name)
    assert read_files(tmp_path / "found") == read_files(tmp_path / "clean")
    assert sum(written) == whole if edited else sum(written) < whole / 2


def edit_head(journal, change):
    head, *lines = journal.read_text().splitlines()
    head = json.loads(head)
    change(head)
    journal.write_text("\n".join([json.dumps(head), *lines, ""]))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("recipe", "the steps, their options"),
        ("shards", "sharded differently"),
        ("side file", "gained or lost files"),
        ("config", "config.json changed"),
        ("version", "of lazyckpt 0.0.1"),
        ("map", "given to map"),
        ("damage", "is gone or damaged"),
    ],
)
def test_a_job_says_why_it_starts_again(llama, tmp_path, caplog, change, reason):
    staging = stop_before_publishing(job_on(llama), tmp_path / "out")
    if change == "side file":
        (llama / "merges.txt").touch()
    if change == "config":
        (llama / "config.json").write_text((llama / "config.json").read_text() + "\n")
    if change == "version":
        edit_head(staging / "journal", lambda head: head["description"].update(version="0.0.1"))
    if change == "damage":
        min(staging.glob("new/*.safetensors")).unlink()
    job = job_on(llama)
    job = {"recipe": job.cast("float16"), "map": job.map(lambda rows: rows)}.get(change, job)
    job.save(tmp_path / "out", **({} if change == "shards" else SHARDS))
    (record,) = [record for record in caplog.records if record.levelname == "WARNING"]
    assert reason in record.message


@pytest.mark.parametrize("version", [1, 2])
def test_a_journal_without_a_description_starts_again(llama, tmp_path, version):
    staging = stop_before_publishing(job_on(llama), tmp_path / "out")
    edit_head(staging / "journal", lambda head: (head.pop("description"), head.update(version=version)))
    resumed, files = finish(job_on(llama), tmp_path / "out")
    assert files and not resumed


@pytest.mark.parametrize("name", ["out", "out.safetensors", "out.zarr", "out.nemo", "url.zarr"])
def test_a_finished_job_succeeds_again_and_writes_nothing(llama, tmp_path, input_size, name):
    source = as_nemo(llama) if name == "out.nemo" else llama
    folder = tmp_path / "outputs"
    target = f"local://{folder}/{name}" if name == "url.zarr" else folder / name
    first = job_on(source).save(target)
    before = states(folder)
    for _ in range(2):
        again = job_on(source).save(target)
        assert (again.destination, again.resumed_files) == (first.destination, tuple(first.plan.files))
        touch_all(source)
    assert "has already written" in job_on(source).explain(target).warnings[-1]
    assert states(folder) == before


def test_a_finished_job_repeats_its_warnings_and_overwrite_still_writes(llama, tmp_path, written):
    data = (llama / "model.safetensors").read_bytes()
    (llama / "model.safetensors").write_bytes(data[:-1] + b"\x7e")  # A value beyond float16.
    job = Checkpoint.open(llama).cast("float16")
    warnings = job.save(tmp_path / "out", allow="overflow").warnings
    written.clear()
    assert warnings and job.save(tmp_path / "out", allow="overflow").warnings == warnings and not written
    with pytest.raises(RefusedError, match="--allow overflow"):
        job.save(tmp_path / "out")
    assert not job.save(tmp_path / "out", overwrite=True, allow="overflow").resumed_files and written


@pytest.mark.parametrize(
    ("victim", "cause"),
    [("llama", r"since .*model\.safetensors changed"), ("out", "has changed since this job wrote it")],
)
def test_a_finished_job_whose_input_or_output_changed_is_refused(llama, tmp_path, input_size, victim, cause):
    job_on(llama).save(tmp_path / "out")
    edit_unseen(tmp_path / victim / "model.safetensors", -1)
    before = read_files(tmp_path / "out")
    with pytest.raises(RefusedError, match=f"already exists.*{cause}"):
        job_on(llama).save(tmp_path / "out")
    assert read_files(tmp_path / "out") == before


def test_only_the_latest_finished_jobs_are_remembered_and_none_need_be(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(finished, "MOST_JOURNALS", 2)
    for name in "abc":
        time.sleep(0.02)
        Checkpoint.open(llama).save(tmp_path / name)
    assert [main(["convert", str(llama), str(tmp_path / name)]) for name in "abc"] == [2, 0, 0]
    monkeypatch.setenv("XDG_CACHE_HOME", str(llama / "config.json"))
    assert main(["convert", str(llama), str(tmp_path / "d")]) == 0


def test_a_dry_run_checks_the_disk_and_counts_what_is_staged(llama, tmp_path, monkeypatch):
    job = Checkpoint.open(llama)
    usage = shutil.disk_usage(tmp_path)
    stop_before_publishing(job, tmp_path / "begun")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=1000))
    with pytest.raises(RefusedError, match=r"needs \d+ kB more, but its disk has 1 kB free"):
        job.explain(tmp_path / "new" / "out", **SHARDS)
    assert job.explain(tmp_path / "begun", **SHARDS).files
    assert not (tmp_path / "new").exists()


@pytest.mark.skipif(os.name != "posix", reason="only POSIX reports a file's holes")
def test_the_holes_of_an_unfinished_file_still_need_their_disk(llama, tmp_path, monkeypatch):
    job = Checkpoint.open(llama)
    usage = shutil.disk_usage(tmp_path)
    stop_before_publishing(job, tmp_path / "begun")
    for shard in tmp_path.rglob("model-*.safetensors"):
        if llama not in shard.parents:
            size = shard.stat().st_size
            os.truncate(shard, 0)
            os.truncate(shard, size)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=1000))
    with pytest.raises(RefusedError, match=r"needs \d+ kB more"):
        job.explain(tmp_path / "begun", **SHARDS)
