"""GGUF as a container: splits, checksums, resuming, memory, damaged files, and the steps that work on one."""

import json
import os
import pickle
import struct

import numpy as np
import pytest
import torch

from benchmarks.measure import LAZYCKPT, measure
from lazyckpt import Checkpoint, HazardError, JobError, RefusedError, verify_checksums
from lazyckpt.cli import main
from lazyckpt.containers.gguf import header
from lazyckpt.engine import ranges
from lazyckpt.storage.local.reading import LocalFile
from lazyckpt.storage.staging import Staging
from tests import llama_cpp
from tests.containers.gguf.models import IDS, distance, transformers_logits, write_llama
from tests.steps.lora.by_hand import on_every_linear, write_adapter
from tests.support import read_files, read_tensors, write_checkpoint

SPLITS = {"max_shard_size": "300kB"}


@pytest.fixture
def source(tmp_path):
    return write_llama(tmp_path / "source")


@pytest.fixture
def job(source):
    return Checkpoint.open(source).quantize("q4_k_m")


def tensor_bytes(path):
    return {name: (kind, data.tobytes()) for name, (kind, _, data) in llama_cpp.read(path)[1].items()}


def test_a_file_records_its_making_and_its_checksum(job, tmp_path):
    path = tmp_path / "m.gguf"
    report = job.save(path)
    assert report.plan.tensors["lm_head.weight"] == "quantized to q6_k; written to output.weight"
    keys, _ = llama_cpp.read(path)
    assert [step["step"] for step in json.loads(keys["lazyckpt.provenance"])["recipe"]] == ["quantize", "gguf"]
    assert str(tmp_path).encode() not in path.read_bytes()
    assert verify_checksums(path)
    path.write_bytes(path.read_bytes()[:-1] + b"\x55")
    assert "has CRC32" in verify_checksums(path).failures["m.gguf"]


def test_the_bytes_do_not_depend_on_threads_memory_or_the_process(job, tmp_path):
    job.save(tmp_path / "a.gguf", threads=1, max_memory=job.explain(tmp_path / "a.gguf").min_memory)
    job.save(tmp_path / "b.gguf", threads=4)
    assert (tmp_path / "a.gguf").read_bytes() == (tmp_path / "b.gguf").read_bytes()
    weight = job["model.layers.0.self_attn.q_proj.weight"]
    assert np.array_equal(pickle.loads(pickle.dumps(weight)).numpy(), weight.numpy())


def test_only_a_stated_size_splits(job, tmp_path, monkeypatch):
    from lazyckpt.engine import output as module

    monkeypatch.setattr(module, "parse_size", lambda size, what: 300_000)
    assert list(job.explain(tmp_path / "m.gguf").files) == ["m.gguf"]
    assert len(job.explain(tmp_path / "m.gguf", max_shard_size="5GB").files) > 1


def test_splits_load_in_llama_cpp_and_theirs_open_here(job, tmp_path):
    job.save(tmp_path / "whole.gguf")
    report = job.save(tmp_path / "ours" / "m.gguf", **SPLITS)
    names = sorted(os.listdir(tmp_path / "ours"))
    assert names == [f"m-{number:05d}-of-00004.gguf" for number in (1, 2, 3, 4)]
    assert report.destination == str(tmp_path / "ours" / names[0])
    assert max(report.plan.files.values()) <= 300_000
    assert np.array_equal(llama_cpp.logits(report.destination, IDS), llama_cpp.logits(tmp_path / "whole.gguf", IDS))
    assert verify_checksums(tmp_path / "ours" / names[2]).checked == names

    (tmp_path / "theirs").mkdir()
    options = ["--split-max-tensors", 9, "--no-tensor-first-split"]
    llama_cpp.run("gguf-split", *options, tmp_path / "whole.gguf", tmp_path / "theirs" / "m")
    for location in (tmp_path / "theirs", tmp_path / "ours" / names[1]):
        Checkpoint.open(location).save(tmp_path / "joined.gguf", overwrite=True)
        assert tensor_bytes(tmp_path / "joined.gguf") == tensor_bytes(tmp_path / "whole.gguf")


def test_a_broken_set_of_splits_is_refused(job, source, tmp_path):
    job.save(tmp_path / "m.gguf", **SPLITS)
    first, second, third, _ = sorted(tmp_path.glob("m-*"))
    second.write_bytes(third.read_bytes())
    with pytest.raises(RefusedError, match=r"m-00002-of-00004\.gguf is not split 2 of 4"):
        Checkpoint.open(first)
    second.unlink()
    with pytest.raises(RefusedError, match=r"m-00002-of-00004\.gguf is missing"):
        Checkpoint.open(first)
    with pytest.raises(RefusedError, match="one of 4 splits, but its name does not say so"):
        Checkpoint.open(first.rename(tmp_path / "renamed.gguf"))
    with pytest.raises(RefusedError, match="Open one GGUF by its own path"):
        Checkpoint.open(tmp_path)
    with pytest.raises(RefusedError, match=r"m-00003-of-00004\.gguf already exists"):
        Checkpoint.open(source).quantize("q4_k_s").save(tmp_path / "m.gguf", **SPLITS)
    with pytest.raises(RefusedError, match=r"Name the output m\.gguf"):
        job.save(first)


@pytest.mark.parametrize("renames", [0, 2, 3])
def test_splits_are_whole_or_absent_and_resume(job, source, renames, tmp_path, monkeypatch):
    target = tmp_path / "out" / "m.gguf"
    Checkpoint.open(source).quantize("q4_k_s").save(target, **SPLITS)
    published = []
    real = os.replace

    def stopping(old, new):
        if new.parent == target.parent:
            if len(published) == renames:
                raise KeyboardInterrupt
            published.append(new)
        real(old, new)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", stopping)
        job.save(target, overwrite=True, **SPLITS)
    assert not list(target.parent.glob("m-00001-*"))
    assert len(job.save(target, overwrite=True, **SPLITS).resumed_files) == 4
    job.save(tmp_path / "clean" / "m.gguf", **SPLITS)
    assert read_files(target.parent) == read_files(tmp_path / "clean")
    assert len(job.save(target, **SPLITS).resumed_files) == 4  # A finished job writes nothing.


def test_one_file_resumes_from_its_ranges(job, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(ranges, "RANGE_BYTES", 50_000)
    real = Staging.record

    def stopping(staging, receipt):
        if len(staging.ranges.get("m.gguf", ())) == 8:
            raise JobError("stopped")
        real(staging, receipt)

    with monkeypatch.context() as patch, pytest.raises(JobError, match="stopped"):
        patch.setattr(Staging, "record", stopping)
        job.save(tmp_path / "m.gguf", threads=1)
    assert not (tmp_path / "m.gguf").exists()
    with caplog.at_level("INFO", "lazyckpt"):
        job.save(tmp_path / "m.gguf")
    assert "were written by an earlier run" in caplog.text
    job.save(tmp_path / "clean.gguf")
    assert (tmp_path / "m.gguf").read_bytes() == (tmp_path / "clean.gguf").read_bytes()


@pytest.mark.sweep
def test_the_cap_holds_with_the_largest_tokenizers(tmp_path):
    """200,000 tokens and 450,000 merges, indented as the library saves them, are what gpt-oss has."""
    source = write_llama(tmp_path / "source", 32, 32, 1, vocab_size=200_000, tie_word_embeddings=True)
    tensors = {name: tensor for name, tensor in read_tensors(source).items() if name != "lm_head.weight"}
    write_checkpoint(source, tensors | {"model.embed_tokens.weight": torch.ones(200_000, 32)})
    document = json.loads((source / "tokenizer.json").read_text())
    vocabulary = document["model"]["vocab"]
    vocabulary |= {f"Ġtoken{number}": number for number in range(len(vocabulary), 200_000)}
    merges = ",\n".join(f'      [\n        "Ġtok",\n        "en{number}"\n      ]' for number in range(450_000))
    document["model"]["merges"] = ["here"]
    (source / "tokenizer.json").write_text(json.dumps(document, ensure_ascii=False).replace('["here"]', f"[{merges}]"))
    for arguments in (
        [source, tmp_path / "m.gguf", "--quantize", "q8_0"],
        [tmp_path / "m.gguf", tmp_path / "back", "--dequantize"],
    ):
        assert measure([*LAZYCKPT, "convert", *arguments, "--max-memory", "256MiB"]).peak_mib < 256
    assert len(json.loads((tmp_path / "back" / "tokenizer.json").read_text())["model"]["merges"]) == 450_000


def test_nan_leaves_no_file(source, tmp_path):
    tensors = read_tensors(source)
    tensors["model.layers.1.mlp.up_proj.weight"][5, 9] = torch.nan
    write_checkpoint(source, tensors)
    with pytest.raises(RefusedError, match=r"layers\.1\.mlp\.up_proj\.weight holds NaN"):
        Checkpoint.open(source).quantize("q4_k_m").save(tmp_path / "m.gguf")
    assert os.listdir(tmp_path) == ["source"]


def test_ggmls_types_go_nowhere_else(job, tmp_path):
    for name in ("folder", "m.safetensors", "m.zarr"):
        with pytest.raises(RefusedError, match="Only a GGUF can hold"):
            job.save(tmp_path / name)
    with pytest.raises(RefusedError, match=r"ends in \.gguf"):
        job.save(tmp_path / "folder", container="gguf")
    assert list(job.explain().files) == ["output.gguf"]
    assert job.check().loaders == {"llama.cpp": "loads"}
    assert job.check(target="vllm").loaders == {"vllm": "fails"}


def test_the_commands_work_on_a_gguf(job, source, tmp_path, capsys):
    path = str(tmp_path / "m.gguf")
    job.save(path)
    assert main(["inspect", path, "--json"]) == 0
    described = json.loads(capsys.readouterr().out)
    assert described["components"][""]["formats"] == {"q4_k": 13, "q6_k": 3}
    assert described["parameters"] == sum(tensor.numel() for tensor in read_tensors(source).values())
    assert main(["check", path]) == main(["verify", path]) == main(["verify", path, str(source)]) == 0
    assert main(["verify", str(source), path]) == 0
    assert main(["verify", path, str(write_llama(tmp_path / "other", layers=3))]) == 1
    assert main(["convert", path, str(tmp_path / "back"), "--dequantize"]) == 0
    evaluation = Checkpoint.open(path).evaluate(source, [IDS] * 4)
    ours, theirs = (torch.tensor(transformers_logits(each)[:-1]).log_softmax(1) for each in (tmp_path / "back", source))
    assert evaluation.kl == pytest.approx(float((theirs.exp() * (theirs - ours)).sum(1).mean()), rel=0.05)


def test_an_adapter_merges_into_a_gguf(source, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", on_every_linear(read_tensors(source), scale=0.1))
    Checkpoint.open(source).lora_merge(adapter).save(tmp_path / "merged")
    expected = transformers_logits(tmp_path / "merged")
    assert distance(transformers_logits(source), expected) > 0.5

    Checkpoint.open(source).save(tmp_path / "dense.gguf")
    Checkpoint.open(tmp_path / "dense.gguf").lora_merge(adapter).cast("float32").save(tmp_path / "a.gguf")
    assert distance(llama_cpp.logits(tmp_path / "a.gguf", IDS), expected) < 1e-4

    Checkpoint.open(source).quantize("q8_0").save(tmp_path / "q8.gguf")
    report = Checkpoint.open(tmp_path / "q8.gguf").lora_merge(adapter).save(tmp_path / "b.gguf")
    assert report.measurements[0]["delta_survived"] == pytest.approx(1, abs=0.01)
    assert distance(llama_cpp.logits(tmp_path / "b.gguf", IDS), expected) < 0.1
    before, after = llama_cpp.read(tmp_path / "q8.gguf")[0], llama_cpp.read(tmp_path / "b.gguf")[0]
    assert {key for key in before if before[key] != after[key]} == {"lazyckpt.provenance", "lazyckpt.crc32"}
    with pytest.raises(HazardError, match="Quantizing the merged weights again kept"):
        Checkpoint.open(tmp_path / "q8.gguf").lora_merge(adapter, strength=1e-3).save(tmp_path / "c.gguf")


def rewritten(path, keys=None, tensors=None):
    """The file with some keys or tensors changed. None removes one."""
    found = header.read_header(LocalFile(path))
    keys = {key: value for key, value in (found.keys | (keys or {})).items() if value is not None}
    tensors = found.tensors | (tensors(found.tensors) if tensors else {})
    tensors = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    pieces = [header.keys_as_bytes(keys, len(tensors)) + header.table_as_bytes(tensors)]
    pieces += [node.source.read(node.offset, node.nbytes) for tensor in tensors.values() for node in tensor.pieces]
    path.write_bytes(b"".join(piece.ljust(header.padded(len(piece)), b"\0") for piece in pieces))
    return path


def as_type(number):
    from lazyckpt.formats.codecs.ggml_types import BY_NUMBER

    return lambda tensors: {"output_norm.weight": tensors["output_norm.weight"]._replace(kind=BY_NUMBER[number])}


@pytest.mark.parametrize(
    ("keys", "tensors", "message", "outcome"),
    [
        ({"general.architecture": "rwkv7"}, None, "does not know the GGUF architecture 'rwkv7'", "unknown"),
        ({"general.type": "adapter"}, None, "holds no model", "unknown"),
        ({"llama.attention.clamp_kqv": np.float32(8)}, None, "cannot express .*clamp_kqv = 8.0", "unknown"),
        ({"llama.rope.dimension_count": np.uint32(32)}, None, "cannot express .*dimension_count = 32", "unknown"),
        ({"llama.block_count": "two"}, None, "block_count in the GGUF's keys: expected a whole number", "unknown"),
        ({"llama.block_count": np.uint32(3)}, None, r"lacks blk\.2", "fails"),
        ({"llama.feed_forward_length": np.uint32(256)}, None, r"has shape \[512, 256\], but the GGUF's keys", "fails"),
        (None, lambda tensors: {"extra": tensors["output_norm.weight"]}, "does not know the tensor extra", "unknown"),
        (None, as_type(26), "is i32, which lazyckpt does not decode", "unknown"),
        (None, lambda tensors: {"blk.0.attn_q.scale": tensors["output_norm.weight"]}, r"attn_q\.scale", "unknown"),
    ],
)
def test_a_gguf_that_is_not_understood_is_only_listed_and_copied(keys, tensors, message, outcome, source, tmp_path):
    Checkpoint.open(source).quantize("q3_k_s").save(tmp_path / "m.gguf")
    opened = Checkpoint.open(rewritten(tmp_path / "m.gguf", keys, tensors))
    assert "blk.*.attn_q.weight" in str(opened.describe())
    assert opened.check().loaders == {"llama.cpp": outcome}
    for step in (opened.dequantize, lambda: opened.save(tmp_path / "folder"), lambda: opened.verify(source)):
        with pytest.raises(RefusedError, match=message):
            step()
    opened.save(tmp_path / "copy.gguf")
    assert tensor_bytes(tmp_path / "copy.gguf") == tensor_bytes(tmp_path / "m.gguf")


def test_an_old_file_without_a_pre_tokenizer_is_found_and_mended(job, tmp_path):
    job.save(tmp_path / "m.gguf")
    opened = Checkpoint.open(rewritten(tmp_path / "m.gguf", {"tokenizer.ggml.pre": None}))
    assert opened.check().loaders == {"llama.cpp": "loads wrongly"}
    opened.save(tmp_path / "mended.gguf", pre_tokenizer="gpt-2")
    assert Checkpoint.open(tmp_path / "mended.gguf").check()


def text(value):
    return struct.pack("<Q", len(value)) + value


def start(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def entry(name=b"w", extents=(32,), kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(extents)}QIQ", len(extents), *extents, kind, offset)


ONE = text(b"k") + struct.pack("<IB", 0, 1)
DATA = bytes(400)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"GGUF\3", "header runs past its end"),
        (start(version=1), "has version 1"),
        (start(version=3 << 24), "is big-endian"),
        (start(tensors=2**40), "1099511627776 tensors, and the limit is 131072"),
        (start(keys=2**17), "keys, and the limit is 65536"),
        (start(keys=1) + struct.pack("<Q", 2**63), "bytes in a name"),
        (start(keys=1) + text(b"\xff") + DATA, "is not UTF-8"),
        (start(keys=2) + ONE + ONE, "the key k appears twice"),
        (start(keys=1) + text(b"k") + struct.pack("<I", 13), "values of type 13"),
        (start(keys=1) + text(b"k") + struct.pack("<IIQ", 9, 9, 1), "values of type 9"),
        (start(keys=1) + text(b"k") + struct.pack("<IIQ", 9, 8, 2**60), "strings in k"),
        (start(keys=1) + text(b"k") + struct.pack("<IIQ", 9, 4, 2**60), "header runs past its end"),
        (start(keys=1) + text(b"general.alignment") + struct.pack("<II", 4, 0), "power of two"),
        (start(1) + entry(extents=(1,) * 5), "5 axes of w"),
        (start(1) + entry(extents=(2**40, 2**40)), "too large for any file"),
        (start(1) + entry(kind=99), "unknown type 99"),
        (start(1) + entry(kind=12), "not whole q4_k blocks"),
        (start(2) + entry() + entry(offset=128) + DATA, "the tensor w appears twice"),
        (start(2) + entry() + entry(b"v", offset=64) + DATA, "v is at offset 64"),
        (start(1) + entry() + bytes(100), "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_gets_a_clear_error(data, message, tmp_path):
    (tmp_path / "m.gguf").write_bytes(data)
    with pytest.raises(RefusedError, match=message):
        Checkpoint.open(tmp_path / "m.gguf")


def test_a_huge_header_is_refused_unread(tmp_path):
    with (tmp_path / "m.gguf").open("wb") as file:
        file.write(start(keys=1) + text(b"k") + struct.pack("<IQ", 8, 2**32))
        file.truncate(2**33)
    with pytest.raises(RefusedError, match="the limit for a header"):
        Checkpoint.open(tmp_path / "m.gguf")
