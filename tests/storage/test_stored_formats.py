"""What version 1 of each format wrote opens for ever. The samples are never written again."""

import shutil
from pathlib import Path

import pytest
import torch

from lazyckpt import Checkpoint, RefusedError
from lazyckpt.cli import main
from lazyckpt.storage.journal import FileLog, Journal
from tests.support import assert_same_bits, computed, read_files

SAMPLES = Path(__file__).with_name("samples")


@pytest.mark.parametrize("name", ["version-1", "version-1.safetensors"])
def test_an_output_opens_and_matches_its_checksums(name):
    assert_same_bits(computed(Checkpoint.open(SAMPLES / name)), {"a.weight": torch.arange(6).half().reshape(2, 3)})
    assert main(["verify", str(SAMPLES / name)]) == 0


def test_a_journal_gives_its_finished_files():
    receipts = Journal(FileLog(SAMPLES, "version-1.journal")).files
    assert {path: receipt.size for path, receipt in receipts.items()} == {
        "model.safetensors": 116,
        "lazyckpt.json": 247,
    }
    assert receipts["model.safetensors"].crc32 == 0x20BAD3EC


@pytest.mark.parametrize("name", ["out", "out.safetensors", "out.zarr", "out.nemo", "url.zarr"])
def test_an_unfinished_job_of_an_older_release_starts_again(tmp_path, name):
    folder = shutil.copytree(SAMPLES / "unfinished-1", tmp_path / "work")
    at_url = name == "url.zarr"
    staging = folder / name / ".lazyckpt-partial" if at_url else folder / f".{name}.lazyckpt-partial"
    assert staging.exists()
    own = (name, staging.name)
    others = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    others = {path: data for path, data in others.items() if path.relative_to(folder).parts[0] not in own}
    job = Checkpoint.open(folder / "source.nemo").fake_quantize("fp8", include="a.weight")
    report = job.save(f"local://{folder}/{name}" if at_url else folder / name)
    assert report.resumed_files == ()
    assert {path: path.read_bytes() for path in others} == others
    assert not staging.exists()

    job.save(tmp_path / "clean" / name)
    (tmp_path / "found").mkdir()
    shutil.move(folder / name, tmp_path / "found")
    assert read_files(tmp_path / "found") == read_files(tmp_path / "clean")


def test_an_output_that_an_older_release_was_replacing_comes_back(tmp_path):
    folder = shutil.copytree(SAMPLES / "unfinished-1", tmp_path / "work")
    staging = folder / ".out.lazyckpt-partial"
    shutil.copytree(SAMPLES / "version-1", staging / "old")
    with (staging / "journal").open("a") as journal:
        journal.write('{"publishing": true}\n')
    with pytest.raises(RefusedError, match="already exists"):
        Checkpoint.open(folder / "source.nemo").save(folder / "out")
    assert read_files(folder / "out") == read_files(SAMPLES / "version-1")
