"""Reading tensors one by one takes from the source about what saving them does."""

import contextlib
import gc
import weakref

import numpy as np
import pytest
import torch

from lazyckpt import Checkpoint, LazyCkptWarning, RefusedError
from lazyckpt.engine import column_bands, materialize
from lazyckpt.engine.cache import Result, ResultCache
from lazyckpt.graph.node import Statistic
from lazyckpt.storage.local.reading import LocalFile
from tests.support import assert_same_bits, computed, read_tensors, weights, write_checkpoint


@pytest.fixture
def reads(monkeypatch):
    """The length of each read from a local file. Nothing is mapped, so that every byte counts."""
    lengths = []
    read_into = LocalFile.read_into

    def counted(self, offset, buffer):
        lengths.append(len(buffer))
        read_into(self, offset, buffer)

    monkeypatch.setattr(LocalFile, "read_into", counted)
    monkeypatch.setattr(LocalFile, "window", lambda *_: contextlib.nullcontext())
    return lengths


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("format", ["nvfp4", "nf4", "fp8", "int4"])
def test_reading_every_tensor_reads_no_more_than_saving(format, backwards, llama, tmp_path, reads):
    checkpoint = Checkpoint.open(llama).quantize(format)
    reads.clear()
    checkpoint.save(tmp_path / "out")
    read_by_save = sum(reads)
    reads.clear()

    found = {name: checkpoint[name].torch() for name in sorted(checkpoint, reverse=backwards)}

    assert 0 < sum(reads) <= read_by_save
    assert_same_bits(found, read_tensors(tmp_path / "out"))


def test_verifying_takes_each_statistic_once(llama, reads):
    source = Checkpoint.open(llama).select("*_proj*")
    checkpoint = source.quantize("nvfp4")
    reads.clear()
    assert checkpoint.verify(source)
    # The scale, the codes, and the reference.
    assert sum(reads) == 3 * sum(tensor.nbytes for tensor in source.values())


def test_changing_an_array_does_not_change_later_reads(llama, tmp_path):
    checkpoint = Checkpoint.open(llama).quantize("nvfp4")
    checkpoint.save(tmp_path / "out")
    for tensor in checkpoint.values():
        for _ in range(2):
            tensor.numpy().fill(1)
    assert_same_bits(computed(checkpoint), read_tensors(tmp_path / "out"))


def test_parts_too_large_to_keep_are_computed_again(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(materialize, "_unread_parts", ResultCache(100))
    checkpoint = Checkpoint.open(llama).quantize("nvfp4")
    checkpoint.save(tmp_path / "out")
    assert_same_bits(computed(checkpoint), read_tensors(tmp_path / "out"))


def test_a_kept_result_repeats_its_hazards(tmp_path):
    large = weights(32, 32, dtype=torch.float32, scale=1e6)
    source = Checkpoint.open(write_checkpoint(tmp_path, {"up_proj.weight": large}, {}))
    checkpoint = source.cast("float16").map(torch.nan_to_num).quantize("nvfp4")
    for tensor in checkpoint.values():
        with pytest.warns(LazyCkptWarning, match="too large for float16"):
            tensor.numpy(allow="overflow")


def test_the_cache_drops_the_oldest_and_what_lost_its_producer():
    cache = ResultCache(250_000)
    producers = [Statistic() for _ in range(3)]
    for producer in producers:
        cache.put(producer, Result({0: np.zeros(100_000, np.uint8)}, frozenset()))
    assert [cache.get(producer) is not None for producer in producers] == [False, True, True]

    array = weakref.ref(cache.get(producers[1]).arrays[0])
    del producers[1]
    gc.collect()
    assert array() is None


@pytest.fixture
def matrix(tmp_path):
    """A stored matrix between two neighbours, so that a band of columns may reach into either."""
    tensors = {"a": weights(3), "matrix": weights(300, 200), "z": weights(5)}
    return Checkpoint.open(write_checkpoint(tmp_path / "matrix", tensors)), tensors["matrix"]


def test_a_small_read_needs_no_plan(matrix, monkeypatch):
    checkpoint, values = matrix
    monkeypatch.setattr(materialize, "Computation", None)
    assert torch.equal(checkpoint.cast("float32")["matrix"][7].torch(), values[7].float())


def test_a_small_read_is_refused_its_hazards_whatever_the_callers_settings(tmp_path):
    large = torch.tensor([1e300, 1e-300], dtype=torch.float64)
    narrow = Checkpoint.open(write_checkpoint(tmp_path, {"w": large})).cast("float16")["w"]
    with np.errstate(all="raise"), pytest.raises(RefusedError, match="too large"):
        narrow.numpy()


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_columns_in_turn_share_their_reads(matrix, reads, monkeypatch, dtype, backwards):
    checkpoint, values = matrix
    monkeypatch.setattr(column_bands, "_BAND_BYTES", 300 * 64 * 2)
    tensor = checkpoint.cast(dtype)["matrix"]
    reads.clear()
    for column in sorted(range(200), reverse=backwards):
        found = tensor[:, column].torch()
        assert torch.equal(found, values[:, column].to(dtype))
        found.zero_()
    assert len(reads) <= 2 * 5
    for index in (np.s_[10:, 3:6], np.s_[:, 196:], np.s_[:, 5:11:2], np.s_[:, 63:66]) * 3:
        assert torch.equal(tensor[index].torch(), values[index].to(dtype))


def test_a_band_serves_only_its_own_file(tmp_path):
    values = [weights(300, 200) + number for number in range(2)]
    opened = [Checkpoint.open(write_checkpoint(tmp_path / str(n), {"w": each}))["w"] for n, each in enumerate(values)]
    for tensor, expected in zip(opened, values, strict=True):
        for column in range(3):
            assert torch.equal(tensor[:, column].torch(), expected[:, column])


def test_a_slice_of_a_dask_array_reads_only_itself(matrix, reads):
    checkpoint, values = matrix
    array, expected = checkpoint.cast("float32")["matrix"].to_dask(), values.float().numpy()
    reads.clear()
    np.testing.assert_array_equal(array[7].compute(), expected[7], strict=True)
    assert reads == [200 * 2]
    for index in (np.s_[[9, 2, 2]], np.s_[5:9, [7, 3]], np.s_[::-3, None, 4], np.s_[3, 4], np.s_[2, [1, 0]], np.s_[:0]):
        np.testing.assert_array_equal(array[index].compute(), expected[index], strict=True)
