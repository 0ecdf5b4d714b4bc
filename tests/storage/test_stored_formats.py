"""What version 1 of each format wrote opens for ever. The samples are never written again."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from lazyckpt import Checkpoint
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


@pytest.mark.parametrize("same_job", [True, False])
@pytest.mark.parametrize(
    ("name", "resumes"),
    [("out", True), ("out.safetensors", True), ("out.zarr", True), ("out.nemo", False), ("url.zarr", False)],
)
def test_a_job_left_under_journal_version_1_resumes_or_starts_cleanly(tmp_path, monkeypatch, name, resumes, same_job):
    folder = shutil.copytree(SAMPLES / "unfinished-1", tmp_path / "work")
    monkeypatch.setattr("lazyckpt.engine.provenance.__version__", "0.1.0")  # As the finished files have it.
    at_url = name == "url.zarr"
    staging = folder / name / ".lazyckpt-partial" if at_url else folder / f".{name}.lazyckpt-partial"
    if same_job:  # A job's key holds the times of its source, which a copy does not keep.
        head = (staging / ("job" if at_url else "journal")).read_text().splitlines()[0]
        monkeypatch.setattr("lazyckpt.engine.job.job_key", lambda *_: json.loads(head)["job"])
    job = Checkpoint.open(folder / "source.nemo").fake_quantize("fp8", include="a.weight")
    report = job.save(f"local://{folder}/{name}" if at_url else folder / name)
    assert report.resumed_files == (tuple(report.plan.files) if resumes and same_job else ())
    assert not staging.exists()

    job.save(tmp_path / "clean" / name)
    (tmp_path / "found").mkdir()
    shutil.move(folder / name, tmp_path / "found")
    assert read_files(tmp_path / "found") == read_files(tmp_path / "clean")
