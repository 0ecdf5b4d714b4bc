"""A file resumes from the ranges that were written, and its bytes do not depend on where those end."""

import json
import os
import signal
import subprocess
import sys

import pytest
import torch

from benchmarks.measure import checkout_environment
from lazyckpt import Checkpoint
from lazyckpt.cli import main
from lazyckpt.engine import ranges
from lazyckpt.storage.journal import Journal
from lazyckpt.storage.local.sink import FileSink
from lazyckpt.storage.sizes import KIB, MIB
from tests.containers.support import saved, tar_of, write_nemo
from tests.engine.stopping import stop_at
from tests.steps.lora.by_hand import on_every_linear, write_adapter
from tests.support import STORED_FORMATS, read_files, read_tensors, weights, write_checkpoint

RANGE = 16 * KIB


@pytest.fixture
def small_ranges(monkeypatch):
    monkeypatch.setattr(ranges, "RANGE_BYTES", RANGE)


@pytest.fixture
def written(monkeypatch):
    """The size of each write to a local file."""
    sizes = []
    write = FileSink.write

    def counted(sink, offset, data):
        sizes.append(len(data))
        write(sink, offset, data)

    monkeypatch.setattr(FileSink, "write", counted)
    return sizes


def save_in_one_range(job, target):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ranges, "RANGE_BYTES", 1 << 40)
        return job.save(target)


def one_large_weight(folder):
    return Checkpoint.open(write_checkpoint(folder / "in", {"up.weight": weights(2048, 512)}, {}))


def many_weights(folder):
    tensors = {f"layers.{number}.up.weight": weights(32, 128, seed=number) for number in range(100)}
    return Checkpoint.open(write_checkpoint(folder / "in", tensors, {}))


def large_weights_in_a_nemo(folder):
    tensors = {"plain": weights(512, 256), "transposed": weights(256, 1024).T, "kept": weights(64, 256)}
    (folder / "in.nemo").write_bytes(tar_of({"./model_weights.ckpt": saved(tensors)}))
    return Checkpoint.open(folder / "in.nemo").fake_quantize("fp8", include=["plain", "transposed"])


JOBS = {
    "cast.safetensors": lambda folder: one_large_weight(folder).cast("float32"),
    "copied.safetensors": many_weights,
    "fp8-shard": lambda folder: one_large_weight(folder).quantize("fp8"),
    "nvfp4-shard": lambda folder: one_large_weight(folder).quantize("nvfp4"),
    "rounded.nemo": large_weights_in_a_nemo,
    "copied.zarr": many_weights,
    "nvfp4.zarr": lambda folder: many_weights(folder).quantize("nvfp4"),
}


@pytest.mark.parametrize("name", JOBS)
def test_a_job_stopped_within_a_file_writes_only_the_rest(tmp_path, small_ranges, written, name):
    job = JOBS[name](tmp_path)
    save_in_one_range(job, tmp_path / "clean" / name)
    whole = sum(written)
    stop_at(0.7, job, tmp_path / "resumed" / name)
    written.clear()
    job.save(tmp_path / "resumed" / name, threads=3)
    assert sum(written) < 0.45 * whole  # A zarr store's root, which lists all arrays, is always written.
    assert read_files(tmp_path / "resumed") == read_files(tmp_path / "clean")


def test_a_plan_tells_of_unfinished_work(llama, tmp_path, small_ranges):
    job = Checkpoint.open(llama).cast("float32")
    assert "Unfinished work" not in str(job.explain(tmp_path / "out"))
    stop_at(0.7, job, tmp_path / "out")
    assert "Unfinished work was found" in str(job.explain(tmp_path / "out"))
    assert "Unfinished work" not in str(job.save(tmp_path / "out"))


def test_a_zarr_store_at_a_url_resumes_within_a_batch(tmp_path, small_ranges):
    job = many_weights(tmp_path)
    url = f"local://{tmp_path}/out.zarr"
    stop_at(0.7, job, url)
    chunks = sorted(tmp_path.glob("out.zarr/layers.*/c/0/0"))
    for chunk in chunks:
        os.utime(chunk, (0, 0))
    job.save(url)
    assert sum(chunk.stat().st_mtime == 0 for chunk in chunks) >= 66
    save_in_one_range(job, tmp_path / "clean.zarr")
    assert read_files(tmp_path / "out.zarr") == read_files(tmp_path / "clean.zarr")


KILLED_COMMAND = """
import os, signal, sys
from lazyckpt import Checkpoint
from lazyckpt.engine import ranges

def kill(done, total):
    if done > 0.7 * total:
        os.kill(os.getpid(), signal.SIGKILL)

ranges.RANGE_BYTES = 2**20
Checkpoint.open(sys.argv[1]).cast("float32").save(sys.argv[2], progress=kill, threads=2)
"""


def test_a_single_file_killed_at_70_percent_redoes_at_most_four_ranges(tmp_path, monkeypatch, written, capsys):
    assert 4 * ranges.RANGE_BYTES <= 256 * MIB
    monkeypatch.setattr(ranges, "RANGE_BYTES", MIB)
    source = write_checkpoint(tmp_path / "in", {"w": weights(1024, 1024).repeat(10, 1)})
    target = tmp_path / "out.safetensors"
    child = subprocess.run([sys.executable, "-c", KILLED_COMMAND, source, target], env=checkout_environment())
    assert child.returncode == -signal.SIGKILL and not target.exists()

    assert main(["convert", str(source), str(target), "--cast", "float32"]) == 0
    assert "Resuming" in capsys.readouterr().err
    assert sum(written) <= 0.3 * target.stat().st_size + 4 * MIB
    save_in_one_range(Checkpoint.open(source).cast("float32"), tmp_path / "clean.safetensors")
    assert target.read_bytes() == (tmp_path / "clean.safetensors").read_bytes()


def flip_a_bit(file):
    with file.open("r+b") as handle:
        handle.seek(100_000)
        (byte,) = handle.read(1)
        handle.seek(100_000)
        handle.write(bytes([byte ^ 1]))


MISHAPS = {
    "damaged": flip_a_bit,
    "truncated": lambda file: os.truncate(file, 100_000),
    "extended": lambda file: os.truncate(file, 10 * MIB),
    "deleted": os.unlink,
}


@pytest.mark.parametrize("name", ["cast.safetensors", "nvfp4-shard", "rounded.nemo"])
@pytest.mark.parametrize("mishap", MISHAPS)
def test_a_range_that_is_no_longer_as_written_is_done_again(tmp_path, small_ranges, name, mishap):
    job = JOBS[name](tmp_path)
    stop_at(0.7, job, tmp_path / "resumed" / name)
    (unfinished,) = tmp_path.glob("resumed/.*partial/unfinished/*")
    MISHAPS[mishap](unfinished)
    job.save(tmp_path / "resumed" / name)
    save_in_one_range(job, tmp_path / "clean" / name)
    assert read_files(tmp_path / "resumed") == read_files(tmp_path / "clean")


@pytest.mark.parametrize("name", ["cast.safetensors", "rounded.nemo", "copied.zarr"])
def test_ranges_that_were_cut_elsewhere_are_not_mixed_in(tmp_path, small_ranges, monkeypatch, name):
    job = JOBS[name](tmp_path)
    stop_at(0.5, job, tmp_path / "resumed" / name)
    monkeypatch.setattr(ranges, "RANGE_BYTES", 3 * RANGE)
    stop_at(0.8, job, tmp_path / "resumed" / name)
    job.save(tmp_path / "resumed" / name)
    save_in_one_range(job, tmp_path / "clean" / name)
    assert read_files(tmp_path / "resumed") == read_files(tmp_path / "clean")


def test_a_stop_between_finishing_a_file_and_recording_it_loses_no_range(tmp_path, small_ranges, written):
    job = JOBS["fp8-shard"](tmp_path)
    add = Journal.add

    def stop_at_the_shard(journal, receipt):
        if receipt.path == "model.safetensors" and not receipt.spans:
            raise KeyboardInterrupt
        add(journal, receipt)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Journal, "add", stop_at_the_shard)
        job.save(tmp_path / "resumed")
    written.clear()
    job.save(tmp_path / "resumed")
    assert sum(written) < RANGE
    save_in_one_range(job, tmp_path / "clean")
    assert read_files(tmp_path / "resumed") == read_files(tmp_path / "clean")


@pytest.mark.filterwarnings("ignore::lazyckpt.LazyCkptWarning")
def test_what_each_range_measured_counts_once(llama, tmp_path, small_ranges):
    adapter = write_adapter(tmp_path / "adapter", on_every_linear(read_tensors(llama)))
    job = Checkpoint.open(llama).quantize("fp8").lora_merge(adapter)
    stop_at(0.6, job, tmp_path / "resumed")
    found = job.save(tmp_path / "resumed").measurements[-1]
    expected = save_in_one_range(job, tmp_path / "clean").measurements[-1]
    assert expected and found == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("format", STORED_FORMATS)
def test_every_format_gives_the_same_bytes_in_small_ranges(tmp_path, monkeypatch, format):
    monkeypatch.setattr(ranges, "RANGE_BYTES", 5000)
    tensors = {"a.weight": weights(640, 384), "b.weight": weights(128, 1280), "odd": torch.ones(3, dtype=torch.int8)}
    job = Checkpoint.open(write_checkpoint(tmp_path / "in", tensors, {})).quantize(format)
    for name, checkpoint in {"encoded": job, "decoded": job.dequantize()}.items():
        checkpoint.save(tmp_path / "cut" / name, threads=3)
        save_in_one_range(checkpoint, tmp_path / "whole" / name)
    assert read_files(tmp_path / "cut") == read_files(tmp_path / "whole")


@pytest.mark.parametrize("layout", ["torch_dist", "zarr"])
def test_a_nemo_whose_tensors_lie_in_boxes_resumes(tmp_path, monkeypatch, layout):
    monkeypatch.setattr(ranges, "RANGE_BYTES", 1000)
    job = Checkpoint.open(write_nemo(tmp_path, layout)).fake_quantize("nf4-nemo", include="linear_fc*.weight")
    stop_at(0.5, job, tmp_path / "out.nemo")
    journal = (tmp_path / ".out.nemo.lazyckpt-partial" / "journal").read_text()
    recorded = {json.dumps(json.loads(line)["range"]["spans"]) for line in journal.splitlines()[1:]}
    added = []
    add = Journal.add
    monkeypatch.setattr(Journal, "add", lambda journal, receipt: (added.append(receipt), add(journal, receipt)))
    job.save(tmp_path / "out.nemo")
    assert len(recorded) > 5 and recorded.isdisjoint(json.dumps(receipt.spans) for receipt in added)
    save_in_one_range(job, tmp_path / "clean.nemo")
    assert (tmp_path / "out.nemo").read_bytes() == (tmp_path / "clean.nemo").read_bytes()
