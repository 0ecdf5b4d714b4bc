"""What version 1 of each format wrote opens for ever. The samples are never written again."""

from pathlib import Path

import pytest
import torch

from lazyckpt import Checkpoint
from lazyckpt.cli import main
from lazyckpt.storage.journal import Journal
from tests.support import assert_same_bits, computed

SAMPLES = Path(__file__).with_name("samples")


@pytest.mark.parametrize("name", ["version-1", "version-1.safetensors"])
def test_an_output_opens_and_matches_its_checksums(name):
    assert_same_bits(computed(Checkpoint.open(SAMPLES / name)), {"a.weight": torch.arange(6).half().reshape(2, 3)})
    assert main(["verify", str(SAMPLES / name)]) == 0


def test_a_journal_gives_its_finished_files():
    receipts = Journal(SAMPLES / "version-1.journal").receipts
    assert {path: receipt.size for path, receipt in receipts.items()} == {
        "model.safetensors": 116,
        "lazyckpt.json": 247,
    }
    assert receipts["model.safetensors"].crc32 == 0x20BAD3EC
