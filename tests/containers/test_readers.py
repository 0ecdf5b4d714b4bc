"""A container's reader is one function and one entry in a table."""

import pytest

from lazyckpt import Checkpoint, RefusedError
from lazyckpt.containers import detection
from lazyckpt.containers.folder_model import Found, assemble
from lazyckpt.containers.readers import FILE_READERS, FileReader
from lazyckpt.graph.dtypes import UINT8
from lazyckpt.graph.stored import Stored
from lazyckpt.model import ROOT

SIGNATURE = b"TOY!"


def read_toy(folder, path):
    """All that follows the signature is one tensor."""
    file = folder.file(path)
    tensor = Stored(file, len(SIGNATURE), (file.size - len(SIGNATURE),), UINT8)
    return assemble(folder, {ROOT: Found({"values": tensor}, [path])})


@pytest.fixture(autouse=True)
def toy_reader(monkeypatch):
    reader = FileReader("toy", lambda start: start.startswith(SIGNATURE), f"{__name__}:read_toy", ".toy")
    monkeypatch.setattr(detection, "FILE_READERS", (*FILE_READERS, reader))


@pytest.mark.parametrize("name", ["model.toy", "unnamed", "misnamed.safetensors"])
def test_a_file_is_recognised_by_its_content(tmp_path, name):
    (tmp_path / name).write_bytes(SIGNATURE + bytes([1, 2, 3]))
    assert Checkpoint.open(tmp_path / name)["values"].numpy().tolist() == [1, 2, 3]


def test_a_folder_opens_as_its_lone_file_with_its_config(tmp_path):
    (tmp_path / "model.toy").write_bytes(SIGNATURE + bytes([1, 2, 3]))
    (tmp_path / "config.json").write_text('{"width": 3}')
    checkpoint = Checkpoint.open(tmp_path)
    assert list(checkpoint) == ["values"]
    assert checkpoint.config == {"width": 3}


def test_a_models_safetensors_win_over_a_lone_file(llama):
    (llama / "model.toy").write_bytes(SIGNATURE + bytes([1, 2, 3]))
    assert "lm_head.weight" in Checkpoint.open(llama)


def test_a_refusal_names_every_reader(tmp_path):
    (tmp_path / "notes").write_text("Not a model.")
    with pytest.raises(RefusedError, match=r"not a safetensors, torch, \.nemo, GGUF or toy file"):
        Checkpoint.open(tmp_path / "notes")
