"""The record of channel scaling: how GPTQ writes it, how it travels, and how it is checked."""

import json

import numpy as np
import pytest

from lazyckpt import Checkpoint, RefusedError, verify_checksums
from lazyckpt.graph.peek import peek
from tests.containers.gguf.models import write_llama
from tests.inference.support import random_ids, saved
from tests.steps.scaling.support import largest_distance, scaled
from tests.storage.hub.conftest import hub  # noqa: F401
from tests.support import assert_same_bits, computed, read_files

RECORD = "channel_scaling.json"
GPTQ = {"method": "gptq", "calibration": random_ids(8, 48)}


def record_of(checkpoint):
    return json.loads(peek(checkpoint._model.root.scaling.as_json()).tobytes())


@pytest.mark.parametrize("format", ["int4", "mlx"])
def test_gptq_records_what_it_scaled_so_that_verify_and_dequantize_hold(narrow, tmp_path, format):
    job = narrow.quantize(format, **GPTQ)
    plan = job.explain()
    assert "scale_channels=False" in str(plan) and "scaling of neighbouring weights: 6" in str(plan)
    result = Checkpoint.open(saved(job, tmp_path / "out"))
    assert plan.files[RECORD] == (tmp_path / "out" / RECORD).stat().st_size
    assert "scaled by GPTQ in 20 weights" in str(result.describe())
    assert result.verify(narrow) and narrow.verify(result) and result.verify(job, max_error=0)
    restored = Checkpoint.open(saved(result.dequantize(), tmp_path / "dense"))
    assert RECORD not in read_files(tmp_path / "dense")
    assert largest_distance(restored.select("*norm*", "*.bias"), narrow.select("*norm*", "*.bias")) < 0.005
    assert largest_distance(restored, narrow) < 0.3
    assert_same_bits(computed(narrow.fake_quantize(format, **GPTQ)), computed(restored))
    (tmp_path / "out" / RECORD).unlink()
    assert not Checkpoint.open(tmp_path / "out").verify(narrow)


def test_without_scaling_there_is_no_record(narrow):
    plan = narrow.quantize("int4", **GPTQ, scale_channels=False).explain()
    assert RECORD not in plan.files and "adapter" not in str(plan)


def test_a_gguf_holds_it_in_a_key_through_splits_copies_and_quantizing(tmp_path):
    source = Checkpoint.open(write_llama(tmp_path / "source"))
    job = source.quantize("q4_0", include="self_attn", **GPTQ)
    first = Checkpoint.open(saved(job, tmp_path / "a.gguf"))
    assert verify_checksums(tmp_path / "a.gguf")
    expected = record_of(first)
    assert len(expected["folds"]) == 4 and len(set(expected["folds"][0]["exponents"])) > 1
    first.save(tmp_path / "split" / "b.gguf", max_shard_size="300KB")
    assert len(read_files(tmp_path / "split")) > 1
    Checkpoint.open(tmp_path / "split").quantize("q8_0").save(tmp_path / "c.gguf")
    last = Checkpoint.open(tmp_path / "c.gguf")
    assert record_of(last) == expected and last.verify(source)
    assert largest_distance(last.dequantize().select("*norm*"), source.select("*norm*")) < 0.005
    assert b"channel_scaling" not in saved(last.dequantize(), tmp_path / "d.gguf").read_bytes()


def test_it_goes_through_zarr_and_not_into_a_single_file(dense, tmp_path):
    assert record_of(Checkpoint.open(saved(dense, tmp_path / "out.zarr"))) == record_of(dense)
    with pytest.raises(RefusedError, match="cannot hold the record"):
        dense.save(tmp_path / "out.safetensors")


def test_a_lone_file_of_the_model_finds_it(dense, original, tmp_path):
    lone = Checkpoint.open(saved(dense.quantize("int8"), tmp_path / "out") / "model.safetensors")
    assert largest_distance(lone.dequantize("float32"), original) < 0.05


def test_on_the_hub_it_comes_and_goes_with_the_weights(hub, narrow):  # noqa: F811
    saved(narrow.quantize("int4", **GPTQ), "hf://me/out")
    assert RECORD in hub.files("me/out") and Checkpoint.open("me/out").verify(narrow)
    narrow.quantize("int4").save("hf://me/out", overwrite=True)
    assert RECORD not in hub.files("me/out")


def test_every_exponent_is_read_as_it_was_written(original, tmp_path):
    job = scaled(original)
    copy = Checkpoint.open(saved(job, tmp_path / "out"))
    for fold, exponents in job._model.root.scaling.exponents.items():
        assert np.array_equal(peek(copy._model.root.scaling.exponents[fold]), peek(exponents))
    (tmp_path / "out" / RECORD).write_text(
        json.dumps({"version": 1, "folds": [{"writer": "a", "readers": ["b"], "exponents": "0VWX="}]})
    )
    (exponents,) = Checkpoint.open(tmp_path / "out")._model.root.scaling.exponents.values()
    assert peek(exponents).tolist() == [-32, -1, 0, 1, 32]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"exponents": "W!"}, "stands for no exponent"),
        ({"readers": []}, "from 1 to 16 readers"),
        ({"repeats": 0}, "repeats: expected a whole number"),
        ({"repeats": 2**21}, "at most 4194304 channels"),
        ({"head_size": 7}, "whole heads"),
        ({"rotation": 1}, "unknown field 'rotation'"),
        ({"bias": "model.layers.0.input_layernorm.weight"}, "names a weight twice"),
        ({"exponents": "WW"}, r"does not fit model\.layers\.0\.self_attn"),
        ({"first_row": 1}, r"does not fit (model\.)?layers\.0\.input_layernorm"),
        ({"version": 2}, "has version 2.*Upgrade"),
    ],
)
def test_a_damaged_record_is_refused(dense, tmp_path, change, cause):
    record = record_of(dense)
    (record if "version" in change else record["folds"][0]).update(change)
    (saved(dense, tmp_path / "out") / RECORD).write_text(json.dumps(record))
    with pytest.raises(RefusedError, match=cause):
        Checkpoint.open(tmp_path / "out").dequantize()


@pytest.mark.parametrize(
    ("format", "name"),
    [pytest.param(*case, marks=pytest.mark.sweep) for case in (("int4", "out"), ("mlx", "out"), ("q4_k_m", "a.gguf"))],
)
def test_verify_passes_a_real_model_whether_it_is_scaled_or_scaled_back(smollm, tmp_path, format, name):
    source = Checkpoint.open(smollm).keep_layers(range(5))
    job = source.quantize(format, method="gptq", calibration="builtin", samples=4, length=128, include="*_proj")
    result = Checkpoint.open(saved(job, tmp_path / name, allow="mostly-dense"))
    assert result.verify(source).failures == {}
    assert result.dequantize().verify(result).failures == {}
    assert result.dequantize().verify(source).failures == {}
