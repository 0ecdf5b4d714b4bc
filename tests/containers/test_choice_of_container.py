"""Which container a destination's name and the `container` option choose."""

import os

import pytest

from lazyckpt import Checkpoint, RefusedError
from tests.storage.hub.conftest import hub  # noqa: F401
from tests.support import assert_same_bits, read_tensors


@pytest.mark.parametrize("ending", [".ggml", ".GGML", ".bin", ".pt", ".pth", ".ckpt", ".onnx", ".h5", ".npz"])
def test_an_ending_that_cannot_be_written_is_refused(llama, tmp_path, ending):
    with pytest.raises(RefusedError, match=f"cannot write a {ending.lower()} file"):
        Checkpoint.open(llama).save(tmp_path / f"out{ending}")
    assert os.listdir(tmp_path) == ["llama"]


@pytest.mark.parametrize(
    ("name", "container"), [("out.bin", "safetensors"), ("Qwen2.5-0.5B", None), ("out-gguf", None)]
)
def test_a_folder_may_have_any_other_name_or_ask_for_its_container(llama, tmp_path, name, container):
    Checkpoint.open(llama).save(tmp_path / name, container=container)
    assert (tmp_path / name).is_dir()
    assert_same_bits(read_tensors(tmp_path / name), read_tensors(llama))


@pytest.mark.parametrize(
    ("name", "message"),
    [("m.onnx", "cannot write a .onnx file"), ("m.zarr", "too many files for the Hub"), ("m.nemo", "cannot stream")],
)
def test_a_place_on_the_hub_does_not_pass_for_another_container(hub, llama, name, message):  # noqa: F811
    with pytest.raises(RefusedError, match=message):
        Checkpoint.open(llama).save(f"hf://me/out/{name}")
    assert not hub.requests


def test_a_file_url_is_a_local_path_for_any_container(llama, tmp_path):
    Checkpoint.open(llama).save(f"file://{tmp_path}/one.safetensors")
    assert_same_bits(read_tensors(tmp_path / "one.safetensors"), read_tensors(llama))
