"""A statistic or an intermediate that the cap has no room for goes to disk, with the same values."""

import errno
import subprocess
import sys

import numpy as np
import pytest
import torch

from benchmarks.measure import checkout_environment
from lazyckpt import JobError
from lazyckpt.engine import budget
from lazyckpt.graph.dtypes import FLOAT32
from lazyckpt.graph.scratch_array import ScratchArray
from lazyckpt.graph.stored import constant
from lazyckpt.storage import scratch, system
from lazyckpt.storage.sizes import MIB
from tests.engine.staged_jobs import EXPECTED, JOBS, Sum, staged, tripled
from tests.support import read_tensors, weights, write_checkpoint

SMALL = {name: weights(300, 700, seed=seed, dtype=torch.float16) for seed, name in enumerate("abc")}
WIDE_BYTES = 300 * 700 * 4


@pytest.fixture
def small(tmp_path):
    return write_checkpoint(tmp_path / "small", SMALL)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """One tensor, of 64 MiB as float32."""
    return write_checkpoint(tmp_path_factory.mktemp("large"), {"w": weights(4096, 4096, dtype=torch.float16)})


@pytest.fixture
def scratch_files(tmp_path, monkeypatch):
    """Sends every stage to disk. Lists each scratch file, with the count of those open beside it."""
    monkeypatch.setattr(budget, "stage_memory", lambda census, spare: 0)
    monkeypatch.setattr(scratch, "scratch_root", lambda: tmp_path / "scratch")
    files = {}
    scratch_file = scratch.scratch_file

    def recorded():
        file = scratch_file()
        files[file] = sum(not earlier.closed for earlier in files)
        return file

    monkeypatch.setattr(scratch, "scratch_file", recorded)
    return files


def assert_values(job, source, found):
    inputs = read_tensors(source)
    assert found.keys() == inputs.keys()
    for name, tensor in inputs.items():
        np.testing.assert_array_equal(found[name].numpy(), EXPECTED[job](tensor.float().numpy()), strict=True)


@pytest.mark.parametrize("job", JOBS)
def test_stages_larger_than_the_cap_stay_within_it(job, large, tmp_path):
    environment = checkout_environment() | {"HF_ASSETS_CACHE": str(tmp_path / "assets")}
    command = [sys.executable, "-m", "tests.engine.staged_jobs", job, large, tmp_path / "out", "40MiB"]
    added = int(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)

    assert added <= 40 * MIB
    assert_values(job, large, read_tensors(tmp_path / "out"))
    assert list((tmp_path / "assets" / "lazyckpt").iterdir()) == []


def test_the_plan_shows_what_goes_to_disk(large):
    checkpoint = staged(large, tripled)
    tight = checkpoint.explain(max_memory="256MiB")
    roomy = checkpoint.explain(max_memory="1GiB")

    assert tight.disk_stages == {"sum of w": 256 * MIB, "wide w": 64 * MIB}
    assert "Computed to disk first, for lack of memory: sum of w (" in str(tight)
    assert tight.disk_bytes == roomy.disk_bytes + 320 * MIB
    assert roomy.disk_stages == {}
    assert roomy.expected_memory > 320 * MIB
    assert tight.min_memory == roomy.min_memory


@pytest.mark.parametrize("job", JOBS)
def test_stages_in_memory_give_the_same_values(job, small, tmp_path):
    checkpoint = staged(small, JOBS[job])
    assert not checkpoint.save(tmp_path / "out", threads=4).plan.disk_stages
    assert_values(job, small, read_tensors(tmp_path / "out"))
    assert_values(job, small, checkpoint)


def test_only_the_stages_of_one_tensor_are_on_disk_at_a_time(small, tmp_path, scratch_files):
    staged(small, tripled).save(tmp_path / "out", threads=4)

    assert_values("tripled", small, read_tensors(tmp_path / "out"))
    # For each tensor: the sum, its three partial results, and the intermediate that two of them read.
    assert list(scratch_files.values()) == [0, 1, 2, 3, 4] * 3
    assert all(file.closed for file in scratch_files)


def test_a_failure_leaves_no_stage_behind(small, tmp_path, scratch_files, monkeypatch):
    def fail(*arguments):
        raise ZeroDivisionError

    monkeypatch.setattr(Sum, "reduce_into", fail)
    with pytest.raises(ZeroDivisionError):
        staged(small, tripled).save(tmp_path / "out", threads=4)
    assert scratch_files
    assert all(file.closed for file in scratch_files)
    assert not (tmp_path / "out").exists()


def test_too_little_disk_is_reported_before_a_stage_is_computed(small, tmp_path, scratch_files, monkeypatch):
    monkeypatch.setattr(scratch, "free_bytes", lambda: WIDE_BYTES - 1)
    with pytest.raises(JobError, match=r"Cannot keep sum of a .* is free.*HF_ASSETS_CACHE"):
        staged(small, tripled).save(tmp_path / "out")
    assert not scratch_files


def test_a_disk_that_fills_up_is_reported(small, scratch_files, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(system, "write_at", full)
    with pytest.raises(JobError, match=r"Cannot keep wide a .*No space left on device"):
        staged(small, tripled)["a"].numpy()
    assert all(file.closed for file in scratch_files)


def test_a_scratch_array_refuses_values_that_do_not_fit_the_region():
    array = ScratchArray(constant(np.zeros((4, 4), np.float32), FLOAT32), "squares", on_disk=False)
    with pytest.raises(TypeError, match="squares promised float32"):
        array.write(((0, 2), (0, 2)), np.zeros((2, 2), np.float64))
    with pytest.raises(IndexError, match="outside squares"):
        array.write(((0, 2), (3, 5)), np.zeros((2, 2), np.float32))
