"""Under Wine: reading from and writing to the tests' loopback Hub."""

import os

from lazyckpt import Checkpoint
from lazyckpt.storage import scratch
from tests.platforms.jobs import files_in, reference_folder


def test_a_model_from_the_hub_gives_the_bytes_of_x86_linux(hub, tmp_path):
    hub.add("org/model", reference_folder() / "inputs" / "base")
    Checkpoint.open("org/model").quantize("fp8").save(tmp_path / "out")
    wanted = files_in(reference_folder() / "outputs" / "fp8" / "model")
    assert files_in(tmp_path / "out")["model.safetensors"] == wanted["model.safetensors"]


def test_an_upload_arrives_whole_and_leaves_nothing(hub, tmp_path):
    """Through LFS. Xet's library needs bcryptprimitives.dll, which Wine 8 lacks."""
    base = Checkpoint.open(reference_folder() / "inputs" / "base")
    base.save(tmp_path / "local")
    base.save("hf://me/out")
    assert hub.files("me/out")["model.safetensors"] == (tmp_path / "local" / "model.safetensors").read_bytes()
    assert os.listdir(scratch.scratch_root()) == []
