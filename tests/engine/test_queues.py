"""Threads spread over the files of a local output, since only one at a time can write to a file."""

import threading

import pytest

from lazyckpt import Checkpoint
from lazyckpt.engine import budget, writing
from lazyckpt.storage.local.sink import FileSink
from tests.support import read_files

SHARDS = {"max_shard_size": "100KB"}


@pytest.fixture
def paths(monkeypatch):
    """The file of each write, in order. Every tensor takes several."""
    written = []
    write = FileSink.write

    def recorded(sink, offset, data):
        written.append(sink._path)
        write(sink, offset, data)

    monkeypatch.setattr(FileSink, "write", recorded)
    monkeypatch.setattr(budget, "_USUAL_CHUNK", 1)
    return written


def test_a_thread_leaves_a_file_to_the_one_that_is_writing_it(llama, tmp_path, paths, monkeypatch):
    write = FileSink.write
    first_write = threading.Lock()
    another_has_written = threading.Event()
    held = []

    def with_the_first_held_back(sink, offset, data):
        if first_write.acquire(blocking=False):
            held.append(sink._path)
            assert another_has_written.wait(60)
        write(sink, offset, data)
        another_has_written.set()

    monkeypatch.setattr(FileSink, "write", with_the_first_held_back)
    Checkpoint.open(llama).quantize("fp8").save(tmp_path / "out", threads=2, **SHARDS)
    assert sorted(path[:11] for path in (*held, paths[0])) == ["model-00001", "model-00002"]


def test_one_thread_writes_one_file_after_another(llama, tmp_path, paths):
    Checkpoint.open(llama).quantize("fp8").save(tmp_path / "out", threads=1, **SHARDS)
    shards = [path for path in paths if path.endswith(".safetensors")]
    assert len(set(shards)) > 4 and shards == sorted(shards)


def test_the_config_waits_for_every_shard_and_the_bytes_are_the_same(llama, tmp_path, paths):
    job = Checkpoint.open(llama).quantize("nvfp4")
    job.save(tmp_path / "spread", threads=4, **SHARDS)
    later = [path for path in paths[paths.index("config.json") :] if path.endswith(".safetensors")]
    assert len(later) <= 3 * 2  # The chunks that the other threads hold, each with codes and scales.
    job.save(tmp_path / "in turn", threads=1, **SHARDS)
    assert read_files(tmp_path / "spread") == read_files(tmp_path / "in turn")


def test_no_queue_waits_for_a_file_that_another_has_open(llama, tmp_path, paths, monkeypatch):
    job = Checkpoint.open(llama).quantize("fp8")
    job.save(tmp_path / "in turn", threads=1, **SHARDS)
    monkeypatch.setattr(writing, "MOST_OPEN_FILES", 1)
    job.save(tmp_path / "spread", threads=4, **SHARDS)
    assert read_files(tmp_path / "spread") == read_files(tmp_path / "in turn")
