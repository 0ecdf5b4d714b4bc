"""Outputs on a RAM disk, whose pages are allocated apart from the writes."""

import itertools
import os
import random
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from benchmarks.measure import LAZYCKPT, measure
from benchmarks.models import write_model
from lazyckpt import Checkpoint
from lazyckpt.storage import system
from lazyckpt.storage.local.sink import FileSink
from lazyckpt.storage.sizes import MIB
from tests.support import read_files


@pytest.fixture
def ram_disk():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        yield Path(name)


@pytest.mark.parametrize("seed", range(3))
def test_pieces_from_many_threads_and_two_runs_give_the_file(ram_disk, seed):
    generator = random.Random(seed)
    data = memoryview(generator.randbytes(20 * MIB + generator.randrange(2 * MIB)))
    cuts = sorted({0, len(data), *(generator.randrange(len(data)) for _ in range(10 + 30 * seed))})
    pieces = [(start, data[start:stop]) for start, stop in itertools.pairwise(cuts)]
    generator.shuffle(pieces)
    for share in (pieces[::2], pieces[1::2]):
        sink = FileSink("a", len(data), ram_disk / "a.part", ram_disk / "a", keeps_ranges=True)
        assert sink._huge_pages
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(sink.write, *zip(*share, strict=True)))
    sink.finish(0)
    assert (ram_disk / "a").read_bytes() == data


def test_a_file_that_is_small_or_not_in_memory_is_left_alone(ram_disk):
    with (ram_disk / "a").open("w+b") as small, open(os.devnull, "r+b") as other:
        assert system.huge_pages_for(small.fileno(), MIB) is None
        assert system.huge_pages_for(other.fileno(), 100 * MIB) is None
    assert (ram_disk / "a").stat().st_size == 0


def test_huge_pages_are_given_up_where_they_are_slow(ram_disk, monkeypatch):
    monkeypatch.setattr("time.thread_time", itertools.count().__next__)
    with (ram_disk / "a").open("w+b") as file:
        pages = system.huge_pages_for(file.fileno(), 32 * MIB)
        pages.allocate(0, 2 * MIB)
        pages.allocate(2 * MIB, 30 * MIB)
    assert 0 < system.allocated_bytes((ram_disk / "a").stat()) <= 2 * MIB


def test_a_job_gives_the_same_bytes_there_and_its_output_does_not_count_as_its_memory(ram_disk, tmp_path):
    source = write_model(tmp_path / "in", {"a.weight": (4096, 3072)}, {})
    Checkpoint.open(source).cast("float32").save(tmp_path / "out")
    command = [*LAZYCKPT, "convert", "--overwrite", source]
    peaks = [measure([*command, folder / "out", "--cast", "float32"]).peak_mib for folder in (tmp_path, ram_disk)]
    assert peaks[1] < peaks[0] + 24
    assert read_files(ram_disk / "out") == read_files(tmp_path / "out")


def test_a_finished_or_abandoned_file_is_no_longer_mapped(ram_disk):
    for name, end in {"a": lambda sink: sink.finish(0), "b": FileSink.abort}.items():
        sink = FileSink(name, 16 * MIB, ram_disk / f"{name}.part", ram_disk / name, keeps_ranges=False)
        sink.write(0, memoryview(bytes(16 * MIB)))
        assert str(ram_disk) in Path("/proc/self/maps").read_text()
        end(sink)
        assert str(ram_disk) not in Path("/proc/self/maps").read_text()
