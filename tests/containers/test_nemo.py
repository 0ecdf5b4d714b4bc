import gzip
import io
import json
import pickle
import runpy
import shutil
import sys
import tarfile
import zipfile

import pytest
import torch

from benchmarks.measure import ROOT
from lazyckpt import Checkpoint, RefusedError
from lazyckpt.cli import main
from tests.containers.support import (
    CONFIG,
    LAYOUTS,
    LINEAR,
    SAMPLES,
    megatron_state,
    nemo_folder,
    pack,
    read_raw_zarr,
    save_distributed,
    saved,
    tar_of,
    unpack,
    write_nemo,
)
from tests.formats.nemo_oracle import round_trip
from tests.support import assert_same_bits, computed, read_files, read_tensors, weights

TARGETS = [f"{module}.weight" for module in LINEAR]


@pytest.fixture
def load_weights(megatron_load):
    """What is inside an unpacked .nemo, by the loader that NeMo would use."""

    def load(folder):
        if (folder / "model_weights" / ".metadata").exists():
            return megatron_load(folder / "model_weights")
        if (folder / "model_weights").exists():
            return read_raw_zarr(folder / "model_weights")
        files = sorted(folder.rglob("model_weights.ckpt"))
        return {
            f"{file.parent.name}.{name}" if len(files) > 1 else name: value
            for file in files
            for name, value in torch.load(file, weights_only=False).items()
            if torch.is_tensor(value)
        }

    return load


def rounded_by_modelopt(weight):
    """What NeMo's QLoRA does to each layer's weight."""
    return torch.stack([round_trip(layer) for layer in weight]) if weight.ndim == 3 else round_trip(weight.contiguous())


def assert_zips_are_sound(folder):
    zips = [file.read_bytes() for file in folder.rglob("*.ckpt")]
    for index in folder.rglob(".metadata"):
        for place in pickle.loads(index.read_bytes()).storage_data.values():
            zips.append((index.parent / place.relative_path).read_bytes()[place.offset :][: place.length])
    for data in zips:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            assert archive.testzip() is None
            # Once in the directory, and once beside the member.
            assert all(data.count(item.CRC.to_bytes(4, "little")) >= 2 for item in archive.infolist())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_nf4_example_changes_only_the_target_modules(tmp_path, monkeypatch, load_weights, layout):
    source, target = write_nemo(tmp_path, layout), tmp_path / "out.nemo"
    monkeypatch.setattr(sys, "argv", ["", "--input_name_or_path", str(source), "--output_path", str(target)])
    runpy.run_path(str(ROOT / "docs/examples/quantize_nf4.py"), run_name="__main__")

    before, after = unpack(source), unpack(target)
    original = load_weights(before)
    expected = {name: rounded_by_modelopt(w) if name.endswith(tuple(TARGETS)) else w for name, w in original.items()}
    assert sum(not torch.equal(expected[name], original[name]) for name in original) >= 4
    assert_same_bits(load_weights(after), expected)
    assert_same_bits(computed(Checkpoint.open(target)), expected)
    assert_zips_are_sound(after)

    old, new = read_files(before), read_files(after)
    assert json.loads(new.pop("lazyckpt.json"))["recipe"][0]["format"] == "nf4-nemo"
    assert new.keys() == old.keys()
    holds_targets = (".ckpt", ".distcp", *TARGETS)
    assert all(old[path] == new[path] for path in old if not path.rstrip("/.0123456789").endswith(holds_targets))
    for file in after.rglob("*.ckpt"):
        state = torch.load(file, weights_only=False)
        assert state["model.decoder.layers.0.mlp.linear_fc1._extra_state"].getvalue() == b"state of mlp.linear_fc1"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_bytes_do_not_depend_on_parts_or_threads_and_a_rewrite_restores_the_source(tmp_path, layout):
    source = write_nemo(tmp_path, layout)
    negated = Checkpoint.open(source).map(torch.neg)
    negated.save(tmp_path / "a.nemo")
    assert len(negated.save(tmp_path / "b.nemo", max_shard_size=1, threads=3).plan.files) > 2
    assert (tmp_path / "a.nemo").read_bytes() == (tmp_path / "b.nemo").read_bytes()
    Checkpoint.open(tmp_path / "a.nemo").map(torch.neg).save(tmp_path / "c.nemo")
    with tarfile.open(tmp_path / "c.nemo") as archive:
        (manifest,) = (member for member in archive if member.name == "./lazyckpt.json")
    assert (tmp_path / "c.nemo").read_bytes()[: manifest.offset] == source.read_bytes()[: manifest.offset]


@pytest.mark.parametrize("container", ["ckpt", "legacy", "distributed"])
def test_large_transposed_and_flat_tensors_are_patched(tmp_path, load_weights, container):
    flat = weights(300_000)
    tensors = {"t": weights(1700, 1500).T, "first": flat[:100_000], "second": flat[100_000:], "s": torch.tensor(2.0)}
    (folder := tmp_path / "model").mkdir()
    if container == "distributed":
        save_distributed(tensors, folder / "model_weights")
        for name in ("metadata.json", "common.pt"):
            shutil.copy(SAMPLES / "megatron-torch-dist" / name, folder / "model_weights")
    else:
        torch.save(tensors, folder / "model_weights.ckpt", _use_new_zipfile_serialization=container == "ckpt")
    changed = Checkpoint.open(pack(folder, tmp_path / "in.nemo")).map(torch.neg, include=["t", "second", "s"])
    changed.save(tmp_path / "out.nemo", max_shard_size="100kB")
    after = unpack(tmp_path / "out.nemo")
    assert_same_bits(load_weights(after), {name: w if name == "first" else -w for name, w in tensors.items()})
    if container != "legacy":
        assert_zips_are_sound(after)


@pytest.mark.parametrize("layout", ["ckpt", "torch_dist", "zarr"])
def test_a_nemo_converts_with_its_config_and_artifacts(tmp_path, load_weights, layout):
    checkpoint = Checkpoint.open(write_nemo(tmp_path, layout))
    assert (checkpoint.config["layernorm_epsilon"], checkpoint.config["num_query_groups"]) == (1e-5, None)
    checkpoint.save(tmp_path / "out")
    unpacked = tmp_path / f"{layout}-unpacked"
    assert_same_bits(read_tensors(tmp_path / "out"), load_weights(unpacked))
    assert_same_bits(computed(Checkpoint.open(unpacked)), load_weights(unpacked))
    for name in ("model_config.yaml", "0123abcd_tokenizer.model"):
        assert (tmp_path / "out" / name).read_bytes() == (unpacked / name).read_bytes()
    assert Checkpoint.open(tmp_path / "out").config == checkpoint.config


def test_a_nemo_2_folder(tmp_path):
    shutil.copytree(SAMPLES / "megatron-torch-dist", tmp_path / "model" / "weights")
    (context := tmp_path / "model" / "context").mkdir()
    (context / "io.json").write_text("{}")
    (context / "model.yaml").write_text("_target_: nemo.collections.llm.GPTModel\nconfig:\n  hidden_size: 32\n")
    checkpoint = Checkpoint.open(tmp_path / "model")
    assert checkpoint.config["config"] == {"hidden_size": 32}
    checkpoint.save(tmp_path / "out")
    assert_same_bits(read_tensors(tmp_path / "out"), read_raw_zarr(SAMPLES / "megatron-zarr"))
    assert read_files(tmp_path / "out" / "context") == read_files(context)


@pytest.mark.parametrize("kind", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize("root", [".", "my modèle"])
def test_tars_as_people_pack_them(tmp_path, kind, root):
    folder = nemo_folder(tmp_path / "model", "zarr")
    long = folder / ("d" * 90) / ("é" * 40)
    long.parent.mkdir()
    long.write_text("far")
    (folder / "._model_config.yaml").write_bytes(b"\0\5\x16\7")
    (folder / "link").symlink_to("model_config.yaml")
    report = Checkpoint.open(pack(folder, tmp_path / "in.nemo", name=root, format=kind)).save(tmp_path / "out")
    assert_same_bits(read_tensors(tmp_path / "out"), read_raw_zarr(SAMPLES / "megatron-zarr"))
    assert (tmp_path / "out" / long.relative_to(folder)).read_text() == "far"
    assert any(path.endswith("link") for path in report.plan.left_behind)


def test_a_file_that_was_appended_again_wins(tmp_path):
    files = [
        ("./model_config.yaml", b"a: 1"),
        ("model_weights.ckpt", saved(torch.ones(1))),
        ("model_config.yaml", b"a: 2"),
    ]
    (tmp_path / "in.nemo").write_bytes(tar_of(files))
    assert Checkpoint.open(tmp_path / "in.nemo").config == {"a": 2}


def test_verify_finds_a_changed_bit(tmp_path, capsys):
    source, target = write_nemo(tmp_path, "ckpt"), tmp_path / "out.nemo"
    Checkpoint.open(source).fake_quantize("fp8", include=TARGETS).save(target, max_shard_size="20kB")
    assert main(["verify", str(target)]) == 0
    assert main(["verify", str(target), str(source)]) == 0
    assert str(tmp_path).encode() not in target.read_bytes()
    data = bytearray(target.read_bytes())
    data[30_000] ^= 1
    target.write_bytes(data)
    assert main(["verify", str(target)]) == 1
    assert main(["verify", str(source)]) == 2
    assert "records no checksum" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda checkpoint: checkpoint.cast("float32"), "from bfloat16.* to float32"),
        (lambda checkpoint: checkpoint.drop("embedding"), "removes model.embedding"),
        (lambda checkpoint: checkpoint.rename({"model": "net"}), "adds net"),
        (lambda checkpoint: checkpoint.quantize("fp8"), "adds .*weight_scale"),
    ],
)
def test_other_chains_are_sent_to_safetensors_or_zarr(tmp_path, step, message):
    changed = step(Checkpoint.open(write_nemo(tmp_path, "ckpt")))
    with pytest.raises(RefusedError, match=f"{message}.*safetensors or zarr"):
        changed.save(tmp_path / "out.nemo")
    for name in ("out", "out.zarr"):
        changed.save(tmp_path / name)
        again = Checkpoint.open(tmp_path / name)
        assert again.config == changed.config
        assert_same_bits(computed(again), computed(changed))


def test_what_a_nemo_cannot_be_written_from_or_to(tmp_path, llama):
    with pytest.raises(RefusedError, match=r"only be written from a \.nemo"):
        Checkpoint.open(llama).save(tmp_path / "out.nemo")
    source = write_nemo(tmp_path, "ckpt")
    for target, options, message in [
        (source, {"overwrite": True}, "is the source"),
        ("hf://org/name", {"container": "nemo"}, "cannot stream to the Hub"),
        (tmp_path / "out.nemo", {"compression": "zstd"}, "Only a zarr store"),
    ]:
        with pytest.raises(RefusedError, match=message):
            Checkpoint.open(source).save(target, **options)


def test_tensors_that_cannot_take_new_values_in_place(tmp_path):
    shared, wide = weights(4, 4), weights(4, 8)
    tensors = {"embedding": shared, "head": shared, "left": wide[:, :4], "free": weights(2)}
    (tmp_path / "in.nemo").write_bytes(tar_of({"model_weights.ckpt": saved(tensors)}))
    checkpoint = Checkpoint.open(tmp_path / "in.nemo")
    for name, message in (("head", "share their storage"), ("left", "stored with gaps")):
        with pytest.raises(RefusedError, match=message):
            checkpoint.map(torch.neg, include=name).save(tmp_path / "out.nemo")
    checkpoint.map(torch.neg, include="free").save(tmp_path / "out.nemo")
    loaded = torch.load(unpack(tmp_path / "out.nemo") / "model_weights.ckpt")
    assert_same_bits(loaded, tensors | {"free": -tensors["free"]})


def test_ranks_are_never_passed_off_as_a_whole_model(tmp_path):
    checkpoint = Checkpoint.open(write_nemo(tmp_path, "two_ranks"))
    for name in ("out", "out.zarr"):
        with pytest.raises(RefusedError, match="split over 2 ranks"):
            checkpoint.save(tmp_path / name)
    with pytest.raises(RefusedError, match="split over 2 ranks"):
        Checkpoint.open(tmp_path / "two_ranks-unpacked")


def test_a_missing_rank_is_noticed(tmp_path):
    config = b"tensor_model_parallel_size: 2\n"
    (tmp_path / "in.nemo").write_bytes(
        tar_of({"model_config.yaml": config, "mp_rank_00/model_weights.ckpt": saved(torch.ones(1))})
    )
    with pytest.raises(RefusedError, match="2 ranks, but"):
        Checkpoint.open(tmp_path / "in.nemo")


def test_a_gzipped_nemo_is_refused_with_a_way_out_that_works(tmp_path):
    path = pack(nemo_folder(tmp_path / "model", "ckpt"), tmp_path / "old.nemo", "w:gz")
    with pytest.raises(RefusedError, match=r"gzip -dc old\.nemo"):
        Checkpoint.open(path)
    path.write_bytes(gzip.decompress(path.read_bytes()))
    assert len(Checkpoint.open(path)) == sum(map(torch.is_tensor, megatron_state().values()))


@pytest.mark.parametrize("name", ["../escaped", "/escaped", "a/../../escaped", "..\\escaped", "C:\\escaped"])
def test_archive_names_cannot_escape(tmp_path, name):
    (tmp_path / "in.nemo").write_bytes(tar_of({"model_weights.ckpt": saved(torch.ones(1)), name: b"x"}))
    with pytest.raises(RefusedError, match="outside its folder"):
        Checkpoint.open(tmp_path / "in.nemo")


def test_a_tar_cut_short_anywhere_is_refused(tmp_path):
    data = tar_of({"model_weights.ckpt": saved(torch.ones(1)), "model_config.yaml": CONFIG.encode()})
    for length in range(512, len(data.rstrip(b"\0")), 256):
        (tmp_path / "in.nemo").write_bytes(data[:length])
        with pytest.raises(RefusedError, match="truncated"):
            Checkpoint.open(tmp_path / "in.nemo")
