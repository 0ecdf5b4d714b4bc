"""On an emulated machine: the cap, the same bytes, whole or absent, and refusals."""

import json
import os
import shutil
import signal

import numpy as np
import pytest

from benchmarks.models import header
from lazyckpt import Checkpoint, JobError, RefusedError, process_limits, verify_checksums
from lazyckpt.engine import ranges
from lazyckpt.storage import system
from lazyckpt.storage.sizes import MIB
from tests.platforms import jobs, stopping
from tests.platforms.jobs import files_in, reference_folder

INPUTS = reference_folder() / "inputs"
BASE = INPUTS / "base"


def expected(job, name=""):
    return files_in(reference_folder() / "outputs" / job / name)


def assert_same_files(found, wanted):
    assert wanted and sorted(found) == sorted(wanted)
    assert [name for name in wanted if found[name] != wanted[name]] == []


def save_fp8(target, source=BASE, **options):
    return Checkpoint.open(source).quantize("fp8").save(target, **options)


def matrix_folder(folder):
    """Starts a checkpoint of no known architecture, and returns the path for its weights."""
    folder.mkdir()
    (folder / "config.json").write_bytes(b"{}")
    return folder / "model.safetensors"


@pytest.fixture
def small_ranges(monkeypatch):
    monkeypatch.setattr(ranges, "RANGE_BYTES", stopping.RANGE_BYTES)


# Same bytes


@pytest.mark.parametrize("job", jobs.JOBS)
def test_a_job_writes_the_bytes_of_x86_linux(job, tmp_path):
    assert_same_files(jobs.run(job, INPUTS, tmp_path / "out"), expected(job))


@pytest.mark.parametrize("threads", [1, 7])
def test_threads_and_ranges_change_no_byte(threads, tmp_path, small_ranges):
    assert_same_files(jobs.run("lora", INPUTS, tmp_path / "out", threads=threads), expected("lora"))


# The cap


def test_memory_is_measured():
    before = system.resident_bytes()
    buffer = system.untouched_buffer(64 * MIB)
    assert system.resident_bytes() - before < 8 * MIB
    buffer[::4096] = 1
    assert 60 * MIB < system.resident_bytes() - before < 72 * MIB
    del buffer
    assert system.resident_bytes() + 50 * MIB < system.peak_resident_bytes()
    assert system.available_bytes() > 0


def test_a_tensor_larger_than_the_cap_converts_under_it(tmp_path):
    shape, cap = (20_000, 8192), 256 * MIB
    source = matrix_folder(tmp_path / "in")
    with source.open("wb") as file:
        file.truncate(file.write(header({"mlp.up_proj.weight": shape})) + 2 * shape[0] * shape[1])
    status, output, errors = stopping.command(
        "convert", source.parent, tmp_path / "out", "--quantize", "fp8", "--max-memory", cap, "--json"
    )
    assert status == 0, errors
    assert 50 * MIB < json.loads(output)["peak_memory"] <= cap < source.stat().st_size


def test_too_small_a_cap_is_refused(tmp_path):
    with pytest.raises(RefusedError, match="needs at least"):
        save_fp8(tmp_path / "out", max_memory="1MiB")
    assert os.listdir(tmp_path) == []


def test_the_watchdog_stops_small_objects_before_they_pass_the_cap():
    cap = system.resident_bytes() * 7 // 6 + 32 * MIB
    held = []
    with pytest.raises(RefusedError, match="opening and planning"), process_limits(cap):
        for number in range(5_000_000):
            held.append({"number": number})
    assert len(held) > 10_000 and system.resident_bytes() <= cap


# Whole or absent


def test_a_second_job_is_refused_and_a_killed_one_resumes(tmp_path, small_ranges):
    target = tmp_path / "model"
    with stopping.start("wait", "write", 16, "convert", BASE, target, "--quantize", "fp8", "--threads", 1) as first:
        try:
            assert first.stdout.readline().strip() == b"waiting", first.stderr.read()
            with pytest.raises(RefusedError, match="Another job is writing"):
                save_fp8(target)
        finally:
            first.kill()
    assert not target.exists()
    assert_resumes(target)


def assert_resumes(target):
    written = []
    write_at = system.write_at
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(system, "write_at", lambda *given: (written.append(len(given[2])), write_at(*given)))
        save_fp8(target)
    wanted = expected("fp8", "model")
    assert_same_files(files_in(target), wanted)
    assert 0 < sum(written) < len(wanted["model.safetensors"]) - stopping.RANGE_BYTES
    assert os.listdir(target.parent) == [target.name]


@pytest.mark.parametrize("name", [name for name in ("SIGINT", "SIGBREAK") if hasattr(signal, name)])
def test_ctrl_c_ends_with_one_line_and_the_job_resumes(name, tmp_path, small_ranges):
    arguments = "convert", BASE, tmp_path / "model", "--quantize", "fp8", "--threads", 1
    status, _, errors = stopping.command(name, "write", 16, *arguments, module=stopping.__name__)
    assert (status, errors) == (130, b"lazyckpt: interrupted. Run the same command again to resume.\n")
    assert not (tmp_path / "model").exists()
    assert_resumes(tmp_path / "model")


# Linux swaps the folders in one step. Windows finds that it cannot, renames twice, and moves the old output aside.
@pytest.mark.parametrize("step", range(1, 5) if system.WINDOWS else [1])
def test_a_kill_while_replacing_a_folder_leaves_one_output_or_none(step, tmp_path):
    target = tmp_path / "model"
    Checkpoint.open(BASE).save(target)
    old, new = files_in(target), expected("fp8", "model")
    with stopping.start("wait", "rename", step, "convert", BASE, target, "--quantize", "fp8", "--overwrite") as job:
        try:
            assert job.stdout.readline().strip() == b"waiting", job.stderr.read()
        finally:
            job.kill()
    assert files_in(target) == [old, old, {}, new][step - 1]
    assert "model.safetensors" in save_fp8(target, overwrite=True).resumed_files
    assert_same_files(files_in(target), new)
    assert os.listdir(tmp_path) == ["model"]


def test_a_finished_job_knows_its_output_and_a_damaged_copy_is_found(tmp_path):
    save_fp8(tmp_path / "model")
    assert "model.safetensors" in save_fp8(tmp_path / "model").resumed_files
    assert verify_checksums(tmp_path / "model").ok
    with (tmp_path / "model" / "model.safetensors").open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"oops")
    assert not verify_checksums(tmp_path / "model").ok


# Refusals


def test_a_destination_that_is_taken_or_holds_the_source_is_refused(tmp_path):
    source = shutil.copytree(BASE, tmp_path / "source")
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "thesis.txt").touch()
    for target, overwrite, complaint in (
        (tmp_path / "notes", False, "already exists"),
        (tmp_path / "notes", True, "does not look like a checkpoint"),
        (source, True, "is the source"),
        (tmp_path, True, "holds the input"),
    ):
        with pytest.raises(RefusedError, match=complaint):
            save_fp8(target, source, overwrite=overwrite)
    assert files_in(source) == files_in(BASE) and sorted(os.listdir(tmp_path)) == ["notes", "source"]


def test_a_cut_file_is_refused(tmp_path):
    (tmp_path / "cut.safetensors").write_bytes((BASE / "model.safetensors").read_bytes()[:-1])
    with pytest.raises(RefusedError):
        Checkpoint.open(tmp_path / "cut.safetensors")


def test_a_nan_is_refused_and_leaves_nothing(tmp_path):
    values = np.zeros((64, 128), np.uint16)
    values[-1, -1] = 0x7FC0
    matrix_folder(tmp_path / "in").write_bytes(header({"mlp.up_proj.weight": values.shape}) + values.tobytes())
    with pytest.raises(RefusedError, match="NaN"):
        save_fp8(tmp_path / "out", tmp_path / "in")
    assert os.listdir(tmp_path) == ["in"]


def test_an_edit_that_restores_the_modification_time_stops_the_job(tmp_path):
    weights = shutil.copytree(BASE, tmp_path / "source") / "model.safetensors"
    opened, before = Checkpoint.open(weights.parent), weights.stat()
    with weights.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"edit")
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(JobError, match="changed after it was opened"):
        opened.save(tmp_path / "out")
    assert not (tmp_path / "out").exists()
