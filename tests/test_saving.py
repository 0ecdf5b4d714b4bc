"""What is written, and that the cap and the thread count change nothing but memory and time."""

import json
import os
import re
import sys
import zlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.measure import LAZYCKPT, measure
from benchmarks.models import write_model
from lazyckpt import Checkpoint, RefusedError
from lazyckpt.storage.checksum import Checksum
from tests.support import assert_same_bits, computed, read_files, read_tensors, write_checkpoint

EVERY_DTYPE = "bfloat16 float16 float32 float64 float8_e4m3fn float8_e5m2 float8_e8m0fnu"
EVERY_DTYPE += " uint8 int8 int16 uint16 int32 uint32 int64 uint64 complex64"


def test_every_dtype_and_odd_shape_is_copied_exactly_and_stays_aligned(tmp_path):
    noise = torch.randint(256, (120,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    tensors = {"bool": torch.tensor([True, False, True])}
    for name in EVERY_DTYPE.split():
        values = noise.view(getattr(torch, name))
        tensors |= {f"{name}.odd": values[:15].reshape(3, 5).clone(), f"{name}.scalar": values[0].clone()}
        tensors[f"{name}.empty"] = values[:0].reshape(2, 0).clone()
    source = Checkpoint.open(write_checkpoint(tmp_path / "in", tensors))
    source.save(tmp_path / "out")
    assert_same_bits(computed(source), tensors)
    assert_same_bits(read_tensors(tmp_path / "out"), tensors)

    data = (tmp_path / "out" / "model.safetensors").read_bytes()
    length = int.from_bytes(data[:8], "little")
    header = json.loads(data[8 : 8 + length])
    assert all((length + header[name]["data_offsets"][0]) % tensor.itemsize == 0 for name, tensor in tensors.items())


def test_shards_respect_the_limit_and_keep_scales_with_their_weights(llama, tmp_path):
    report = Checkpoint.open(llama).quantize("fp8").save(tmp_path / "out", max_shard_size="60kB")
    index = json.loads((tmp_path / "out" / "model.safetensors.index.json").read_text())
    shard_of, sizes = index["weight_map"], {name: len(data) for name, data in read_files(tmp_path / "out").items()}
    assert all(sizes[shard] <= 60_000 for shard in shard_of.values())
    assert all(shard_of[name] == shard_of[name.removesuffix("_scale")] for name in shard_of)
    assert all(name in read_tensors(tmp_path / "out" / shard) for name, shard in shard_of.items())
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in read_tensors(tmp_path / "out").values())
    assert sizes == report.plan.files | {"lazyckpt.json": sizes["lazyckpt.json"]}


def test_files_respect_the_umask(llama, tmp_path):
    previous = os.umask(0o027)
    try:
        Checkpoint.open(llama).save(tmp_path / "out")
    finally:
        os.umask(previous)
    assert (tmp_path / "out").stat().st_mode & 0o777 == 0o750
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "out").iterdir()} == {0o640}


def test_the_cap_holds_on_a_first_run_for_a_tensor_larger_than_it(tmp_path):
    source = write_model(tmp_path / "in", {"a.weight": (16384, 12288)}, {})
    command = [*LAZYCKPT, "convert", source, "--quantize", "fp8"]
    first = measure(
        [*command, tmp_path / "first", "--max-memory", "256MiB"], {"LAZYCKPT_KERNEL_CACHE": str(tmp_path / "cold")}
    )
    assert first.peak_mib < 256

    warm, empty = ({"LAZYCKPT_KERNEL_CACHE": str(tmp_path / name)} for name in ("cold", "empty"))
    for cache in (empty, warm):
        refusal = measure([*command, tmp_path / "least", "--overwrite", "--max-memory", "20MiB"], cache, check=False)
        least = int(re.search(r"at least (\d+)MiB", refusal.stderr)[1])
        assert refusal.status == 2 and least < 256
        flags = ["--overwrite", "--max-memory", f"{least}MiB", "--threads", "64"]
        assert measure([*command, tmp_path / "least", *flags], cache).peak_mib < least
    assert measure([*command, tmp_path / "many", "--max-memory", "256MiB", "--threads", "64"], warm).peak_mib < 256
    assert read_files(tmp_path / "first") == read_files(tmp_path / "least") == read_files(tmp_path / "many")


def test_a_cap_that_is_too_small_is_refused_before_any_work(llama, tmp_path):
    with pytest.raises(RefusedError, match=r"needs at least \d+MiB"):
        Checkpoint.open(llama).save(tmp_path / "out", max_memory="1MiB")
    assert [path.name for path in tmp_path.iterdir()] == ["llama"]


def test_progress_counts_every_byte(llama, tmp_path):
    calls = []
    report = Checkpoint.open(llama).quantize("fp8").save(tmp_path / "out", progress=lambda *call: calls.append(call))
    assert calls == sorted(calls)
    assert calls[-1] == (report.plan.total_bytes,) * 2


@given(st.lists(st.binary(max_size=300), max_size=6), st.randoms())
def test_checksums_of_pieces_in_any_order_equal_zlibs(pieces, generator):
    whole = b"".join(pieces)
    placed = [(len(b"".join(pieces[:index])), piece) for index, piece in enumerate(pieces)]
    generator.shuffle(placed)
    checksum = Checksum(len(whole))
    for offset, piece in placed:
        checksum.add(offset, piece)
    assert checksum.value == zlib.crc32(whole)


@pytest.mark.parametrize(("cap", "most_compilers"), [("256MiB", 1), ("1GiB", 2)])
def test_kernels_are_compiled_once_each_and_together_only_within_the_cap(llama, tmp_path, cap, most_compilers):
    counting = """
import contextlib, sys
from lazyckpt import Checkpoint
from lazyckpt_kernels.cpu import loader

start, running, counts = loader._compiler, set(), []

@contextlib.contextmanager
def counted(name, symbol, signature):
    running.add(symbol)
    counts.append(len(running))
    with start(name, symbol, signature) as object_code:
        yield object_code
    running.remove(symbol)

loader._compiler = counted
Checkpoint.open(sys.argv[1]).cast("float32").quantize("fp8").save(sys.argv[2], max_memory=sys.argv[3])
print(len(counts), max(counts))
"""
    cache = {"LAZYCKPT_KERNEL_CACHE": str(tmp_path / "kernels")}
    said = measure([sys.executable, "-c", counting, llama, tmp_path / "out", cap], cache).stdout
    assert said.split() == ["2", str(most_compilers)]


def test_a_damaged_kernel_cache_is_compiled_again(llama, tmp_path):
    cache = {"LAZYCKPT_KERNEL_CACHE": str(tmp_path / "kernels")}
    measure([*LAZYCKPT, "convert", llama, tmp_path / "first", "--cast", "float32"], cache)
    (compiled,) = (tmp_path / "kernels").iterdir()
    compiled.write_bytes(compiled.read_bytes()[:-100])
    measure([*LAZYCKPT, "convert", llama, tmp_path / "second", "--cast", "float32"], cache)
    assert read_files(tmp_path / "first") == read_files(tmp_path / "second")
