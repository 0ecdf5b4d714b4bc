"""Whatever runs a chain refuses its hazards, and `allow` lets through only the one that it names."""

import re
import warnings

import numpy as np
import pytest
import torch

from benchmarks.measure import ROOT
from lazyckpt import Checkpoint, HazardError, LazyCkptWarning, RefusedError
from lazyckpt.cli import main
from lazyckpt.hazards import Risk
from tests.support import llama_tensors, load_model, read_tensors, write_checkpoint

HEAD = "lm_head.weight"


@pytest.fixture
def large(tmp_path):
    """A model with one weight that float16 cannot hold."""
    tensors, config = llama_tensors()
    tensors[HEAD][0, 0] = 1e5
    return write_checkpoint(tmp_path / "large", tensors, config)


@pytest.fixture
def guessed(tmp_path, llama):
    """A chain with a hazard that headers reveal, and that concerns the values."""
    tensors, _ = llama_tensors()
    tensors["output.weight"] = tensors.pop(HEAD)
    return Checkpoint.open(write_checkpoint(tmp_path / "run", tensors), like=llama)


def test_a_hazard_of_the_values_leaves_nothing_behind_until_it_is_allowed(large, tmp_path, capsys):
    command = ["convert", str(large), str(tmp_path / "out"), "--cast", "float16"]
    for flags in ([], ["--allow", "misread"]):
        assert main([*command, *flags]) == 2
        assert "too large for float16" in (said := capsys.readouterr().err) and "(--allow overflow)" in said
        assert [path.name for path in tmp_path.iterdir()] == ["large"]
    assert main([*command, "--allow", "misread", "--allow", "overflow"]) == 0
    assert "warning: lm_head.weight has values too large" in capsys.readouterr().err
    assert read_tensors(tmp_path / "out")[HEAD][0, 0] == torch.inf
    assert main(command) == 2, "a finished job does not vouch for one that allows less"


def test_there_is_no_name_for_all_hazards(llama):
    for name in ("all", "*", True):
        with pytest.raises(RefusedError, match=r"no hazard named .* Choose from: config-mismatch"):
            Checkpoint.open(llama).explain(allow=name)


def test_each_way_to_run_a_chain_refuses_its_hazard(guessed, llama, tmp_path):
    ids = [list(range(90))] * 2
    ways = [
        lambda **allow: guessed.explain(**allow).warnings,
        lambda **allow: guessed.save(tmp_path / "out", **allow),
        lambda **allow: guessed.verify(llama, **allow).warnings,
        lambda **allow: Checkpoint.open(llama).verify(guessed, **allow).warnings,
        lambda **allow: guessed.evaluate(llama, ids, **allow),
        lambda **allow: guessed.calibrate(ids).explain(**allow).warnings,
        lambda **allow: guessed.load_into(load_model(llama), **allow),
        lambda **allow: guessed[HEAD][:2].numpy(**allow),
        lambda **allow: guessed[HEAD].torch(**allow),
        lambda **allow: guessed[HEAD].to_dask(**allow),
        lambda **allow: Checkpoint.open(llama).merge(guessed).explain(**allow).warnings,
        lambda **allow: Checkpoint.open(llama, like=guessed).explain(**allow).warnings,
        lambda **allow: Checkpoint.from_tensors({"a": guessed[HEAD]}).explain(**allow).warnings,
        lambda **allow: Checkpoint.open(llama).with_tensors({HEAD: guessed[HEAD]}).explain(**allow).warnings,
    ]
    for way in ways:
        with pytest.raises(HazardError) as refusal:
            way()
        assert refusal.value.hazards == ["unused-weights"]
        with warnings.catch_warnings(record=True, action="always") as caught:
            result = way(allow=refusal.value.hazards)
        said = result if isinstance(result, list) else [str(warning.message) for warning in caught]
        assert any("Allowed: unused-weights" in message for message in said)
    with pytest.raises(HazardError):
        np.asarray(guessed[HEAD])


def test_load_into_and_a_tensor_refuse_what_only_the_values_tell(large):
    narrow = Checkpoint.open(large).cast("float16")
    with pytest.raises(HazardError, match="overflow"):
        narrow.load_into(load_model(large))
    with pytest.raises(HazardError, match="overflow"):
        narrow[HEAD].numpy()
    with pytest.warns(LazyCkptWarning, match="overflow"):
        assert narrow[HEAD].numpy(allow="overflow")[0, 0] == np.inf


def test_verify_refuses_what_only_the_values_tell(large, tmp_path):
    narrow = Checkpoint.open(large).cast("float16")
    with pytest.warns(LazyCkptWarning, match="overflow"):
        narrow.save(tmp_path / "out", allow="overflow")
    with pytest.raises(HazardError, match="overflow"):
        narrow.verify(tmp_path / "out")
    assert "Allowed: overflow" in narrow.verify(tmp_path / "out", allow="overflow").warnings[0]


@pytest.mark.filterwarnings("ignore::lazyckpt.LazyCkptWarning")
def test_running_the_model_allows_what_only_the_values_tell(llama, tmp_path):
    """The embedding is read in another thread than the layers."""
    ids = [list(range(90))] * 2
    centred = Checkpoint.open(llama).map(lambda rows: rows - rows.mean(), include=["embed_tokens", "up_proj"])
    scaled = centred.apply(lambda name, tensor: tensor * tensor.max().item(), include="embed_tokens")
    for way in (
        lambda **allow: centred.evaluate(llama, ids, **allow),
        lambda **allow: centred.calibrate(ids).save(tmp_path / "calibration.safetensors", **allow),
        lambda **allow: centred.quantize("int4", method="gptq", calibration=ids).save(tmp_path / "gptq", **allow),
        lambda **allow: scaled.save(tmp_path / "applied", **allow),
    ):
        with pytest.raises(HazardError, match="map-pieces"):
            way()
        assert way(allow="map-pieces") is not None


def test_a_result_of_map_that_its_tensor_cannot_hold_is_an_overflow(llama):
    grown = Checkpoint.open(llama).cast("float16").map(lambda rows: rows.float() * 1e9)
    with pytest.raises(HazardError, match=r"too large for float16.*overflow"):
        grown[HEAD].numpy()


def test_a_hazard_of_the_config_does_not_stop_reading_a_tensor(llama):
    checkpoint = Checkpoint.open(llama).with_config({"rope_thta": 1})
    assert checkpoint[HEAD].numpy().shape == (96, 128)
    assert checkpoint.verify(llama)


def test_the_manual_lists_every_name_and_the_code_uses_each():
    listed = re.findall(r"^\| `([a-z-]+)` \|", (ROOT / "docs" / "hazards.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(Risk)
    source = "".join(path.read_text() for path in (ROOT / "lazyckpt").rglob("*.py") if path.name != "hazards.py")
    assert [risk for risk in Risk if f"Risk.{risk.name}" not in source] == []
