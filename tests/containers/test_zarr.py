import json
import shutil
import sys
import uuid

import dask.array
import fsspec
import ml_dtypes
import pytest
import torch
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

from lazyckpt import Checkpoint, JobError, RefusedError
from lazyckpt.cli import main
from lazyckpt.containers.zarr_store import arrays
from lazyckpt.storage.staging import Staging
from lazyckpt.storage.store import Store
from tests.containers.support import DTYPES, SAMPLES, random_bits, raw_bytes
from tests.support import assert_same_bits, computed, read_files, read_tensors, weights, write_checkpoint


@pytest.fixture
def url():
    address = f"memory://{uuid.uuid4().hex}"
    yield f"{address}/out.zarr"
    if fsspec.filesystem("memory").exists(address):
        fsspec.filesystem("memory").rm(address, recursive=True)


def objects_at(url):
    return dict(fsspec.get_mapper(url).items())


@pytest.mark.parametrize("compression", [None, "zstd", "blosc"])
def test_there_and_back_is_byte_exact_for_every_dtype(tmp_path, compression):
    shapes = {"matrix": (3, 4), "empty": (0, 2), "scalar": ()}
    tensors = {f"{dtype}.{kind}": random_bits(shape, dtype) for dtype in DTYPES for kind, shape in shapes.items()}
    del tensors["torch.float4_e2m1fn_x2.scalar"]  # safetensors has no form for it.
    tensors |= {
        "zeros": torch.zeros(4, 4),
        "negative zeros": -torch.zeros(4),
        "large": random_bits((1101, 999), torch.half),
    }
    source = write_checkpoint(tmp_path / "source", tensors, {"model_type": "test"})
    write_checkpoint(source / "draft", {"w": weights(2, 2)}, {"model_type": "head"})
    (source / "extras").mkdir()
    (source / "extras" / "empty.txt").touch()
    (source / "tokenizer.json").write_bytes(b"\xef\xbb\xbf{}\r\n")

    Checkpoint.open(source).save(tmp_path / "store.zarr", compression=compression)
    Checkpoint.open(tmp_path / "store.zarr").save(tmp_path / "back")
    Checkpoint.open(source).save(tmp_path / "direct")
    assert raw_bytes(read_tensors(tmp_path / "back")) == raw_bytes(tensors)
    assert_same_bits(read_tensors(tmp_path / "back" / "draft"), read_tensors(source / "draft"))
    back, direct = read_files(tmp_path / "back"), read_files(tmp_path / "direct")
    assert back.keys() == direct.keys()
    assert {path for path in back if back[path] != direct[path]} <= {"draft/model.safetensors", "lazyckpt.json"}


@settings(max_examples=15)
@given(st.lists(st.integers(1, 9), max_size=4), st.sampled_from([16, 50, 256]))
def test_any_shape_in_any_size_of_chunk(tmp_path_factory, shape, chunk_bytes):
    folder, tensor = tmp_path_factory.mktemp("chunks"), random_bits(shape[:3], torch.int32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arrays, "CHUNK_BYTES", chunk_bytes)
        Checkpoint.open(write_checkpoint(folder / "source", {"w": tensor})).save(folder / "store.zarr")
    assert torch.equal(torch.tensor(zarr.open_group(folder / "store.zarr", mode="r")["w"][...]), tensor)
    assert torch.equal(Checkpoint.open(folder / "store.zarr")["w"].torch(), tensor)


@pytest.mark.filterwarnings("error")
def test_plain_zarr_and_dask_open_it(llama, tmp_path):
    Checkpoint.open(llama).save(tmp_path / "store", container="zarr", compression="blosc")
    group, tensors = zarr.open_group(tmp_path / "store", mode="r"), read_tensors(llama)
    assert set(group.array_keys()) == set(tensors)
    assert group["lm_head.weight"].attrs["dtype"] == "bfloat16"
    assert group["_files/config.json"][:].tobytes() == (llama / "config.json").read_bytes()
    values = dask.array.from_zarr(tmp_path / "store", "lm_head.weight").view(ml_dtypes.bfloat16).astype("float32")
    assert torch.equal(torch.tensor(values.compute()), tensors["lm_head.weight"].float())
    stored = sum(len(data) for path, data in read_files(tmp_path / "store").items() if "/c/" in path)
    assert stored < 0.8 * sum(tensor.nbytes for tensor in tensors.values())


def test_each_object_is_written_once_and_the_bytes_do_not_depend_on_the_run(tmp_path, monkeypatch):
    source = write_checkpoint(
        tmp_path / "source", {f"layers.{n}.up.weight": weights(2560, 1024, seed=n) for n in (0, 1)}, {}
    )
    quantized, written, put = Checkpoint.open(source).quantize("fp8-block"), [], Store.put
    quantized.save(tmp_path / "a.zarr", threads=1)
    monkeypatch.setattr(Store, "put", lambda to, path, data: (written.append(path), put(to, path, data))[1])
    least = quantized.explain(tmp_path / "b.zarr").min_memory
    quantized.save(tmp_path / "b.zarr", threads=4, max_shard_size="1MB", max_memory=least)
    assert len(written) == len(set(written)) > 8
    assert read_files(tmp_path / "a.zarr") == read_files(tmp_path / "b.zarr")
    assert_same_bits(computed(Checkpoint.open(tmp_path / "b.zarr").dequantize()), computed(quantized.dequantize()))


def test_awkward_names_stay_inside_the_store(tmp_path):
    names = [
        "..",
        ".",
        "../up",
        "a/b",
        "a",
        "A",
        "zarr.json",
        "_files",
        "__x",
        "._x",
        ".git",
        "c",
        "模型 1",
        "x" * 300,
        "",
    ]
    tensors = {name: torch.tensor(number) for number, name in enumerate(names)}
    Checkpoint.open(write_checkpoint(tmp_path / "source", tensors, {})).save(tmp_path / "store.zarr")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["source", "store.zarr"]
    assert_same_bits(computed(Checkpoint.open(tmp_path / "store.zarr")), tensors)
    assert sorted(int(array[()]) for array in zarr.open_group(tmp_path / "store.zarr").array_values()) == [*range(15)]


def test_a_version_1_store_opens_for_ever():
    checkpoint = Checkpoint.open(SAMPLES / "version-1.zarr")
    expected = {
        "layer.weight": torch.arange(6.0).reshape(2, 3).bfloat16(),
        "step": torch.tensor(7),
        "empty": torch.empty(0, 2),
        "draft/scale": torch.tensor([0.5, 2.0]).to(torch.float8_e4m3fn),
    }
    assert_same_bits(computed(checkpoint), expected)
    assert checkpoint.config == {"model_type": "tiny"}
    assert main(["verify", str(SAMPLES / "version-1.zarr")]) == 0


def replacing(old, new):
    return lambda data: data.replace(old, new, 1)


@pytest.mark.parametrize(
    ("path", "change", "message", "verify_status"),
    [
        ("zarr.json", None, "unfinished zarr store", 2),
        ("zarr.json", replacing(b'"complete": true', b'"complete": false'), "unfinished zarr store", 2),
        ("zarr.json", replacing(b'"format_version": 1', b'"format_version": 2'), "version 2 store", 2),
        ("zarr.json", replacing(b'"lazyckpt"', b'"other"'), "not one that lazyckpt wrote", 2),
        ("zarr.json", replacing(b'"notes.txt"', b'"../notes.txt"'), "outside its folder", 2),
        ("layer.weight/c/0/0", None, r"lacks layer\.weight/c/0/0", 1),
        ("layer.weight/c/0/0", lambda data: data[:12] + bytes([data[12] ^ 1]) + data[13:], "c/0/0 is damaged", 1),
        ("layer.weight/c/0/0", lambda data: b"", "c/0/0 is damaged", 1),
        ("layer.weight/zarr.json", replacing(b"[2, 3]", b"[1, 3]"), "another shape", 1),
    ],
)
def test_an_unfinished_or_damaged_store_is_refused(tmp_path, path, change, message, verify_status):
    file = (store := shutil.copytree(SAMPLES / "version-1.zarr", tmp_path / "store")) / path
    file.write_bytes(change(file.read_bytes())) if change else file.unlink()
    with pytest.raises(RefusedError, match=message):
        Checkpoint.open(store).save(tmp_path / "out")
    assert main(["verify", str(store)]) == verify_status


def test_overwrite_replaces_our_stores_and_no_others(llama, tmp_path):
    Checkpoint.open(llama).save(tmp_path / "ours.zarr")
    Checkpoint.open(llama).select("lm_head").save(tmp_path / "ours.zarr", overwrite=True)
    assert list(zarr.open_group(tmp_path / "ours.zarr").array_keys()) == ["lm_head.weight"]
    zarr.open_group(tmp_path / "theirs.zarr", mode="w")
    with pytest.raises(RefusedError, match="does not look like a checkpoint"):
        Checkpoint.open(llama).save(tmp_path / "theirs.zarr", overwrite=True)


def test_a_url_is_written_resumed_verified_and_read(llama, tmp_path, url, monkeypatch):
    checkpoint, system = Checkpoint.open(llama).cast("float16"), type(fsspec.filesystem("memory"))
    write = system.pipe_file

    def failing(self, path, *arguments, **options):
        if "layers.1.mlp.up_proj" in path:
            raise ConnectionError("the network is down")
        return write(self, path, *arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(JobError, match="the network is down"):
        patch.setattr(system, "pipe_file", failing)
        checkpoint.save(url, max_shard_size="40kB", threads=1)
    with pytest.raises(RefusedError, match="unfinished zarr store"):
        Checkpoint.open(url)
    assert checkpoint.save(url, max_shard_size="40kB").resumed_files

    checkpoint.save(f"file://{tmp_path}/local.zarr")
    assert objects_at(url) == read_files(tmp_path / "local.zarr")
    assert_same_bits(computed(Checkpoint.open(url)), computed(checkpoint))
    assert main(["verify", url]) == 0
    with pytest.raises(RefusedError, match="cannot be replaced in one step"):
        checkpoint.save(url, overwrite=True)
    assert objects_at(url) == read_files(tmp_path / "local.zarr")


def test_another_jobs_unfinished_store_at_a_url_is_not_reused(llama, tmp_path, url, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Staging, "publish", lambda *_: 1 / 0)
        Checkpoint.open(llama).cast("float16").save(url)
    assert not Checkpoint.open(llama).select("lm_head").save(url).resumed_files
    Checkpoint.open(llama).select("lm_head").save(tmp_path / "local.zarr")
    assert objects_at(url) == read_files(tmp_path / "local.zarr")


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("out", {"compression": "zstd"}, "Only a zarr store can be compressed"),
        ("out.zarr", {"compression": "rar"}, "Choose from: zstd, blosc"),
        ("memory://out[1].zarr", {}, r"cannot hold \*, \? or \["),
        ("simplecache::memory://out.zarr", {}, "one protocol"),
        ("memory://a/out.safetensors", {}, "only s3:// allows"),
        ("hf://org/name", {"container": "zarr"}, "Write safetensors there"),
        ("nosuchscheme://name:hunter2@bucket/out.zarr", {}, "Cannot open nosuchscheme://bucket/out.zarr"),
    ],
)
def test_destinations_that_are_refused(llama, tmp_path, monkeypatch, target, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RefusedError, match=message) as refusal:
        Checkpoint.open(llama).save(target, **options)
    assert "hunter2" not in str(refusal.value)


def test_a_missing_extra_gets_its_install_command(llama, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "zarr", None)
    with pytest.raises(RefusedError, match=r"pip install 'zarr>="):
        Checkpoint.open(llama).save(tmp_path / "out.zarr")


def test_provenance_holds_the_recipe_and_no_local_path(llama, tmp_path):
    Checkpoint.open(llama).cast("fp16").save(tmp_path / "out.zarr")
    text = (tmp_path / "out.zarr" / "zarr.json").read_text()
    assert json.loads(text)["attributes"]["lazyckpt"]["provenance"]["recipe"] == [{"step": "cast", "dtype": "float16"}]
    assert str(tmp_path) not in text
