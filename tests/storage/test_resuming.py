"""A stopped job carries on only with work that is still right."""

import errno
import json
import os
import threading
import time

import pytest
import torch
from safetensors.torch import save_file

from lazyckpt import Checkpoint, JobError, LazyCkptWarning, RefusedError
from tests.steps.lora.by_hand import PAIR, on_every_linear, write_adapter
from tests.storage.stopping import SHARDS, finish, stop_before_publishing
from tests.support import llama_tensors, read_files, read_tensors, weights, write_checkpoint


def test_a_damaged_or_lost_shard_alone_is_done_again(llama, tmp_path):
    job = Checkpoint.open(llama).quantize("fp8")
    first, second, *_ = sorted(stop_before_publishing(job, tmp_path / "out").glob("new/*.safetensors"))
    first.write_bytes(first.read_bytes()[:-1] + b"\x55")
    second.unlink()
    resumed, files = finish(job, tmp_path / "out")
    assert files - resumed == {first.name, second.name}


def test_a_source_changed_in_place_with_its_size_and_time_kept_starts_again(llama, tmp_path):
    stop_before_publishing(Checkpoint.open(llama).quantize("fp8"), tmp_path / "out")
    file = llama / "model.safetensors"
    before = file.stat()
    time.sleep(0.02)  # File times advance in ticks.
    with file.open("r+b") as handle:
        handle.seek(-2, os.SEEK_END)
        handle.write(b"\x01\x01")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert finish(Checkpoint.open(llama).quantize("fp8"), tmp_path / "out")[0] == set()


def swap(first, second):
    return lambda name: name.replace(first, "@").replace(second, first).replace("@", second)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (lambda c: c.fake_quantize("fp8"), lambda c: c.fake_quantize("fp8-block")),
        (lambda c: c.fake_quantize("fp8", exclude="q_proj"), lambda c: c.fake_quantize("fp8", exclude="k_proj")),
        (lambda c: c.rename(swap("q_proj", "k_proj")), lambda c: c.rename(swap("q_proj", "v_proj"))),
        (lambda c: c.map(lambda rows: rows * 2), lambda c: c.map(lambda rows: rows * 3)),
    ],
)
def test_another_recipe_with_the_same_layout_starts_again(llama, tmp_path, before, after):
    stop_before_publishing(before(Checkpoint.open(llama)), tmp_path / "out")
    assert finish(after(Checkpoint.open(llama)), tmp_path / "out")[0] == set()


def test_a_torn_journal_keeps_what_came_before_and_a_newer_one_is_left_alone(llama, tmp_path):
    job = Checkpoint.open(llama)
    journal = stop_before_publishing(job, tmp_path / "out") / "journal"
    head, *lines = journal.read_text().splitlines()
    journal.write_text(json.dumps(json.loads(head) | {"version": 99}))
    with pytest.raises(RefusedError, match="version 99 journal"):
        job.save(tmp_path / "out", **SHARDS)
    journal.write_text("\n".join([head, lines[0], lines[1], lines[2][:20]]))
    assert len(finish(job, tmp_path / "out")[0]) == 2


def test_a_resumed_job_still_reports_what_the_first_run_found(tmp_path):
    job = Checkpoint.open(write_checkpoint(tmp_path / "in", {"big": torch.tensor([1e9])})).cast("float16")
    stop_before_publishing(job, tmp_path / "out", allow="overflow")
    with pytest.raises(RefusedError, match="big has values too large"):
        job.save(tmp_path / "out", **SHARDS)
    with pytest.warns(LazyCkptWarning, match="big has values too large"):
        assert job.save(tmp_path / "out", allow="overflow", **SHARDS).resumed_files


@pytest.mark.parametrize(
    ("call", "code", "message"),
    [
        ("pwrite", errno.ENOSPC, "No space left on device. Free some space"),
        ("preadv", errno.EIO, "Cannot read .*model.safetensors: Input/output"),
    ],
)
def test_a_failing_disk_is_a_clear_error_and_the_old_output_stays(llama, tmp_path, call, code, message):
    Checkpoint.open(llama).save(tmp_path / "out")
    old, job, real, calls = read_files(tmp_path / "out"), Checkpoint.open(llama).quantize("fp8"), getattr(os, call), []

    def failing(*arguments):
        calls.append(None)
        if len(calls) > 15:
            raise OSError(code, os.strerror(code))
        return real(*arguments)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(JobError, match=message):
        patch.setattr(os, call, failing)
        job.save(tmp_path / "out", overwrite=True, **SHARDS)
    assert read_files(tmp_path / "out") == old
    job.save(tmp_path / "out", overwrite=True, **SHARDS)
    assert Checkpoint.open(tmp_path / "out").verify(job).overall.max_absolute_error == 0


@pytest.mark.parametrize("change", ["truncate", "replace", "delete"])
def test_a_source_that_changes_mid_run_is_a_clear_error(tmp_path, change):
    import threading

    source = write_checkpoint(tmp_path / "in", {"a.weight": weights(1024, 1024).repeat(32, 1)})
    file = source / "model.safetensors"
    action = {
        "truncate": lambda: os.truncate(file, 1000),
        "replace": lambda: os.replace(write_checkpoint(tmp_path / "other", llama_tensors()[0]) / file.name, file),
        "delete": file.unlink,
    }[change]
    changer = threading.Thread(target=action)

    def progress(done, total):
        if done > 1000:
            if changer.ident is None:
                changer.start()
            changer.join()

    with pytest.raises(JobError, match=r"model\.safetensors( changed after it was opened|: No such file)"):
        Checkpoint.open(source).quantize("fp8").save(tmp_path / "out", progress=progress, threads=1)
    changer.join()
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("changed", [None, "adapter_config.json", "adapter_model.safetensors"])
def test_work_is_reused_only_while_the_adapter_is_unchanged(llama, tmp_path, changed):
    factors = on_every_linear(read_tensors(llama))
    adapter = write_adapter(tmp_path / "adapter", factors)
    stop_before_publishing(Checkpoint.open(llama).lora_merge(adapter), tmp_path / "out")
    time.sleep(0.02)  # File times advance in ticks.
    if changed == "adapter_config.json":
        (adapter / changed).write_text((adapter / changed).read_text().replace("4", "8"))
    elif changed:
        save_file({key: value.flip(0) for key, value in factors.items()}, adapter / changed)
    resumed, files = finish(Checkpoint.open(llama).lora_merge(adapter), tmp_path / "out")
    assert resumed == (set() if changed else files)


def test_a_stop_near_the_end_redoes_only_the_shards_in_flight(llama, tmp_path):
    def interrupt(done, total):
        if done > total * 0.9:
            while sum(thread.name == "lazyckpt" for thread in set(threading.enumerate()) - earlier) > 1:
                time.sleep(0.01)  # Finished shards are flushed by threads of their own.
            raise KeyboardInterrupt

    job, earlier = Checkpoint.open(llama).quantize("fp8"), set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt):
        job.save(tmp_path / "out", progress=interrupt, threads=1, **SHARDS)
    resumed, files = finish(job, tmp_path / "out")
    shards = {name for name in files if name.endswith(".safetensors")}
    assert len(shards) > 6 and len(shards - resumed) <= 2


@pytest.mark.parametrize("victim", ["copied source", "adapter", "side file"])
def test_an_input_rewritten_in_place_after_opening_is_a_clear_error(llama, tmp_path, victim):
    adapter = write_adapter(tmp_path / "adapter", PAIR)
    (llama / "tokenizer.json").write_text("{}  ")
    job = Checkpoint.open(llama) if victim == "copied source" else Checkpoint.open(llama).lora_merge(adapter)
    file = {
        "copied source": llama / "model.safetensors",
        "adapter": adapter / "adapter_model.safetensors",
        "side file": llama / "tokenizer.json",
    }[victim]
    time.sleep(0.02)
    with file.open("r+b") as handle:
        handle.seek(-2, os.SEEK_END)
        handle.write(b"\x01\x01")
    with pytest.raises((JobError, RefusedError), match=f"{file.name} changed after it was opened"):
        job.save(tmp_path / "out")
    assert not (tmp_path / "out").exists()
