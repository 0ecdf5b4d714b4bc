"""Checks before any work, and what an output records of itself."""

import json
import os
import shutil
import zlib

import pytest

from lazyckpt import Checkpoint, RefusedError, __version__
from lazyckpt.cli import main
from tests.steps.lora.by_hand import PAIR, write_adapter
from tests.support import read_files


@pytest.mark.parametrize(
    "target", ["llama", "link", "llama/inside", "link/deep/inside", ".", "llama/model.safetensors"]
)
def test_a_destination_that_overlaps_the_source_is_refused(llama, tmp_path, target):
    (tmp_path / "link").symlink_to(llama)
    before = read_files(llama)
    with pytest.raises(RefusedError, match=r"the (source|input)"):
        Checkpoint.open(llama).cast("float16").save(tmp_path / target, overwrite=True)
    assert read_files(llama) == before


def test_the_folder_that_a_sources_links_lead_to_is_refused(llama, tmp_path):
    (tmp_path / "links").mkdir()
    (tmp_path / "links" / "model.safetensors").symlink_to(llama / "model.safetensors")
    with pytest.raises(RefusedError, match="holds the input"):
        Checkpoint.open(tmp_path / "links").save(llama, overwrite=True)


def test_an_older_model_is_refused_or_replaced_with_nothing_stale(llama, tmp_path):
    Checkpoint.open(llama).save(tmp_path / "out")
    with pytest.raises(RefusedError, match=r"already exists.*overwrite"):
        Checkpoint.open(llama).save(tmp_path / "out", max_shard_size="100kB")
    Checkpoint.open(llama).save(tmp_path / "out", max_shard_size="100kB", overwrite=True)
    assert "model.safetensors" not in read_files(tmp_path / "out")
    assert sorted(os.listdir(tmp_path)) == ["llama", "out"]


@pytest.mark.parametrize(
    "names",
    [
        ["thesis.tex"],
        ["config.json", "app.py"],
        ["notes.txt", "lora.safetensors"],
        ["config.json", "model.safetensors", ".git"],
    ],
)
def test_overwrite_spares_what_is_not_just_a_checkpoint(llama, tmp_path, names):
    (tmp_path / "out").mkdir()
    for name in names:
        (tmp_path / "out" / name).write_text("precious")
    with pytest.raises(RefusedError, match=r"does not look like a checkpoint|Git repository"):
        Checkpoint.open(llama).save(tmp_path / "out", overwrite=True)
    assert read_files(tmp_path / "out") == dict.fromkeys(names, b"precious")


@pytest.mark.parametrize("name", [".cache", ".other.lazyckpt-partial", "checkpoint-500"])
def test_hidden_folders_and_nested_work_are_not_swept_away(llama, tmp_path, name):
    (tmp_path / "out" / name).mkdir(parents=True)
    with pytest.raises(RefusedError, match="already exists"):
        Checkpoint.open(llama).save(tmp_path / "out")
    if name != ".cache":
        shutil.copytree(llama, tmp_path / "out", dirs_exist_ok=True)
        with pytest.raises(RefusedError, match=f"also holds {name}"):
            Checkpoint.open(llama).save(tmp_path / "out", overwrite=True)
    assert (tmp_path / "out" / name).is_dir()


def test_the_working_folder_and_a_link_can_be_written_to(llama, tmp_path, monkeypatch):
    for name in ("here", "real"):
        (tmp_path / name).mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "real")
    monkeypatch.chdir(tmp_path / "here")
    Checkpoint.open(llama).save(".")
    Checkpoint.open(llama).save(tmp_path / "link")
    assert sorted(os.listdir()) == ["config.json", "lazyckpt.json", "model.safetensors"]
    assert (tmp_path / "link").is_symlink()
    assert read_files(tmp_path / "real") == read_files(".")


def test_too_little_disk_and_no_permission_are_refused_before_any_work(llama, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=1000))
    with pytest.raises(RefusedError, match=r"needs \d+ kB more, but its disk has 1 kB free"):
        Checkpoint.open(llama).save(tmp_path / "out")
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # Root may write anywhere.
    with pytest.raises(RefusedError, match="permission is denied"):
        Checkpoint.open(llama).save(tmp_path / "out")
    assert os.listdir(tmp_path) == ["llama"]


def test_the_manifest_has_the_recipe_and_true_checksums_and_no_local_path(llama, tmp_path):
    Checkpoint.open(llama).quantize("fp8", exclude="mlp").save(tmp_path / "out", max_shard_size="100kB")
    files = read_files(tmp_path / "out")
    text = files.pop("lazyckpt.json").decode()
    manifest = json.loads(text)
    assert (manifest["format_version"], manifest["lazyckpt_version"]) == (1, __version__)
    assert manifest["recipe"] == [{"step": "quantize", "format": "fp8", "include": None, "exclude": ["mlp"]}]
    assert manifest["files"] == {
        name: {"size": len(data), "crc32": f"{zlib.crc32(data):08x}"} for name, data in files.items()
    }
    assert tmp_path.name not in text


def flip_last_bit(file):
    data = file.read_bytes()
    file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("out", lambda copy: flip_last_bit(copy / "model.safetensors"), "model.safetensors: has CRC32"),
        ("out", lambda copy: os.truncate(copy / "model.safetensors", 500), "has 500 bytes"),
        ("out", lambda copy: (copy / "config.json").unlink(), "config.json: is missing"),
        ("out", lambda copy: (copy / "stale.safetensors").touch(), "not part of the output"),
        ("out.safetensors", flip_last_bit, "has CRC32"),
    ],
)
def test_verify_checks_a_copy_against_its_checksums(llama, tmp_path, capsys, name, damage, message):
    Checkpoint.open(llama).save(tmp_path / "first" / name)
    copy = shutil.copytree(tmp_path / "first", tmp_path / "copy") / name
    assert main(["verify", str(copy)]) == 0
    damage(copy)
    assert main(["verify", str(copy)]) == 1
    assert message in capsys.readouterr().out


@pytest.mark.parametrize("target", ["adapter", "link", "adapter/merged"])
def test_the_adapters_folder_is_refused_as_a_destination(llama, tmp_path, target):
    adapter = write_adapter(tmp_path / "adapter", PAIR)
    (tmp_path / "link").symlink_to(adapter)
    before = read_files(adapter)
    with pytest.raises(RefusedError, match=r"the (source|input)"):
        Checkpoint.open(llama).lora_merge(adapter).save(tmp_path / target, overwrite=True)
    assert read_files(adapter) == before
