"""Each step on a model with scaled channels gives what it gives on the original, or is refused."""

import numpy as np
import pytest
import torch

from lazyckpt import Checkpoint, HazardError, RefusedError
from tests.inference.support import random_ids, saved
from tests.steps.scaling.support import distance, largest_distance, logits_of, scaled, write_adapter, write_original
from tests.support import assert_same_bits, computed, load_model, read_tensors

IDS = random_ids(8, 48)
Q, K, V = (f"model.layers.0.self_attn.{name}_proj.weight" for name in "qkv")
NORM = "model.layers.0.input_layernorm.weight"
EXACT = 1e-5
FIRST = "dequantize .* first"


def test_the_scaled_model_computes_the_same_from_other_weights(dense, original, tmp_path):
    assert largest_distance(dense, original) > 0.5
    assert distance(logits_of(dense, tmp_path / "a"), logits_of(original, tmp_path / "b")) < EXACT
    assert largest_distance(dense.dequantize(), original) < EXACT


def test_verify_compares_any_two_scalings_and_still_finds_damage(dense, original):
    other = scaled(original, seed=1)
    assert dense.verify(other, max_error=EXACT) and original.verify(dense, max_error=EXACT)
    assert dense.quantize("int4").verify(original)
    damaged = original.apply(lambda name, tensor: tensor.index_fill(0, torch.tensor([3]), 0), include=V)
    assert list(dense.quantize("int4").verify(damaged).failures) == [V]
    assert "has shape" in dense.verify(original.with_tensors({V: torch.ones(3, 5)})).failures[V]


@pytest.mark.parametrize("name", ["out", "out.zarr"])
def test_verify_passes_a_model_whose_scaling_was_undone_and_still_finds_damage(narrow, tmp_path, name):
    decoded = Checkpoint.open(saved(scaled(narrow).quantize("int4").dequantize(), tmp_path / name))
    comparison = decoded.verify(narrow)
    assert comparison and narrow.verify(decoded)
    without_record = Checkpoint.from_tensors(dict(decoded)).verify(narrow)
    assert Q in without_record.failures and without_record.tensors == comparison.tensors
    assert Q in decoded.verify(narrow, min_cosine=0.98).failures
    assert Q in decoded.verify(narrow, max_error=0.1).failures
    values = decoded[Q].torch()
    for place, factor in ((np.s_[3], 0), (np.s_[3], 2), (np.s_[3, 32:64], 4), (np.s_[:], 0.5), (np.s_[::4], -1)):
        damaged = values.clone()
        damaged[place] *= factor
        assert list(decoded.with_tensors({Q: damaged}).verify(narrow).failures) == [Q]


def test_the_record_of_an_undone_scaling_goes_when_the_values_are_made_anew_and_may_be_stale(dense, original):
    decoded = dense.quantize("int4").dequantize()
    for result, has_record in ((decoded, True), (decoded.quantize("int8"), False), (decoded.merge(original), False)):
        assert ("undone_channel_scaling.json" in result.explain().files) == has_record
    ours, theirs = (
        one.with_tensors({Q: torch.full((4, 16), value)}) for one, value in ((decoded, 1.0), (original, 3.0))
    )
    assert list(ours.verify(theirs).failures) == [Q]


@pytest.mark.parametrize(
    "settings",
    [{}, {"use_dora": True}, {"lora_bias": True}, {"whole": (NORM, V, V.replace("weight", "bias"))}],
    ids=["lora", "dora", "bias", "whole weights"],
)
def test_lora_merge_gives_the_model_that_it_gives_on_the_original(dense, original, tmp_path, settings):
    adapter = write_adapter(tmp_path / "adapter", original, **settings)
    merged, expected = dense.lora_merge(adapter), original.lora_merge(adapter)
    assert distance(logits_of(merged, tmp_path / "a"), logits_of(expected, tmp_path / "b")) < EXACT
    assert largest_distance(Checkpoint.open(tmp_path / "a").dequantize(), expected) < EXACT
    coarse = dense.quantize("int8").lora_merge(adapter)
    assert largest_distance(Checkpoint.open(saved(coarse, tmp_path / "c")).dequantize(), expected) < 0.06


def test_an_adapter_that_was_trained_on_the_scaled_model_is_merged_as_it_is(dense, original, folders, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", original, base_model_name_or_path=str(folders / "scaled"))
    as_stored = Checkpoint.from_tensors(dict(dense), config=dense.config)
    expected = logits_of(as_stored.lora_merge(adapter), tmp_path / "expected")
    unnamed = write_adapter(tmp_path / "unnamed", original, base_model_name_or_path="someone/original")
    jobs = (dense.lora_merge(adapter, trained_on="scaled"), dense.dequantize().lora_merge(adapter, trained_on="scaled"))
    for number, job in enumerate(jobs):
        assert distance(logits_of(job, tmp_path / str(number)), expected) < EXACT
    assert "trained on the original model" in str(dense.lora_merge(unnamed).explain())

    unsure = write_adapter(tmp_path / "unsure", original, base_model_name_or_path="someone/scaled")
    for base, named_alike in ((dense, unsure), (dense, adapter), (dense.dequantize(), adapter)):
        with pytest.raises(RefusedError, match="Say which with trained_on"):
            base.lora_merge(named_alike)
    assert dense.lora_merge(unsure, trained_on="original").verify(original.lora_merge(unsure), max_error=EXACT)
    with pytest.raises(RefusedError, match="records no scaling"):
        original.lora_merge(unsure, trained_on="scaled")
    with pytest.raises(RefusedError, match="expected 'original' or 'scaled'"):
        dense.lora_merge(unsure, trained_on="base")


def test_a_gguf_lora_for_a_scaled_base_is_scaled_and_says_so(dense, original, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", original)
    expected = original.lora_merge(adapter)
    for name, base in (("plain.gguf", original), ("scaled.gguf", dense)):
        Checkpoint.open(adapter, like=base).save(tmp_path / name)
        for target in (original, dense):
            assert target.lora_merge(tmp_path / name).verify(expected, max_error=EXACT)
    down = "blk.0.attn_v.weight.lora_a"
    assert distance(*(Checkpoint.open(tmp_path / name)[down].torch() for name in ("plain.gguf", "scaled.gguf"))) > 0.5


def test_gptq_after_a_merge_measures_the_delta_in_the_scaled_weights(narrow, tmp_path):
    merged = narrow.lora_merge(write_adapter(tmp_path / "adapter", narrow, scale=0.03))
    merged.quantize("int8", method="gptq", calibration=IDS).save(tmp_path / "out")
    assert Checkpoint.open(tmp_path / "out").verify(merged)


def test_a_partial_dequantize_undoes_the_folds_that_have_no_quantized_matrix(dense, original, tmp_path):
    partial = dense.quantize("int8").dequantize(include=["mlp", "q_proj"])
    result = Checkpoint.open(saved(partial, tmp_path / "out", allow=["unloadable", "mostly-dense"]))
    assert largest_distance(result.select("mlp", "post_*"), original.select("mlp", "post_*")) < 0.05
    assert distance(result[Q].torch(), original[Q].torch()) > 0.5
    assert largest_distance(result.quantize("int8", include="q_proj").dequantize(), original) < 0.05
    with pytest.raises(RefusedError, match=f"A calibration misjudges .*q_proj.*{FIRST}"):
        result.quantize("int8", include="q_proj", calibration=IDS)
    again = result.quantize("int8", include="mlp", method="gptq", calibration=IDS)
    assert len(again._model.root.scaling.exponents) == 8
    assert largest_distance(again.dequantize(), original) < 0.05


def test_a_calibration_is_that_of_the_original(dense, original, tmp_path):
    for name, model in (("a", dense), ("b", original)):
        model.calibrate(IDS).save(tmp_path / f"{name}.safetensors")
    found, expected = (read_tensors(tmp_path / f"{name}.safetensors") for name in "ab")
    assert all(torch.allclose(found[name], expected[name], rtol=0.01, atol=1e-9) for name in expected)


def test_merge_and_extract_lora_see_the_original(dense, original, tmp_path):
    other = Checkpoint.open(write_original(tmp_path / "other", seed=1))
    assert largest_distance(dense.merge(scaled(other, seed=1)), original.merge(other)) < EXACT
    assert dense.merge(other)._model.root.scaling is None
    tuned = original.lora_merge(write_adapter(tmp_path / "adapter", original))
    job = scaled(tuned, seed=2).extract_lora(dense, rank=4)
    assert "fits the base with that scaling undone" in str(job.explain())
    extracted = saved(job, tmp_path / "extracted")
    assert largest_distance(original.lora_merge(extracted), tuned) < 1e-3


def _in_another_style(name):
    return name.replace("self_attn", "attention").replace("model.layers", "blocks")


def _layers_swapped(name):
    return name.replace(".0.", ".x.").replace(".1.", ".0.").replace(".x.", ".1.")


EDITS = {
    "keep_layers": lambda model: model.keep_layers([1, 0, 1]),
    "fewer layers": lambda model: model.keep_layers([0]),
    "rename": lambda model: model.rename(_in_another_style),
    "swap layers": lambda model: model.rename(_layers_swapped),
    "drop": lambda model: model.drop(K, NORM),
    "select": lambda model: model.select("v_proj"),
    "new layer": lambda model: model.drop("layers.0").with_tensors({V: torch.ones(64, 128)}),
    "resize_vocab": lambda model: model.resize_vocab(104),
    "cast": lambda model: model.cast("float64").cast("float32"),
    "map": lambda model: model.map(torch.neg, include="lm_head"),
    "with_config": lambda model: model.with_config({"rms_norm_eps": 1e-4}),
    "add_draft_head": lambda model: model.add_draft_head(),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_the_record_follows_an_edit(dense, original, tmp_path, edit):
    result = Checkpoint.open(saved(edit(dense), tmp_path / "out", allow=["config-mismatch", "unloadable"])).dequantize()
    assert largest_distance(result, edit(original)) < EXACT
    assert result._model.root.scaling is None


REFUSED = {
    "with_tensors": lambda model: model.with_tensors({V: torch.ones(64, 128)}),
    "with_tensors for a dropped weight": lambda model: model.drop(K).with_tensors({K: torch.ones(64, 128)}),
    "with_tensors for scales": lambda model: (q := model.quantize("int8")).with_tensors(
        {f"{V}_scale": q[f"{V}_scale"]}
    ),
    "map": lambda model: model.map(torch.neg, include="*layernorm*"),
    "apply": lambda model: model.apply(lambda name, tensor: tensor + 1, include=NORM),
    "rename across layers": lambda model: model.rename(lambda name: _layers_swapped(name) if "mlp" in name else name),
    "rename within a layer": lambda model: model.rename({K: V, V: K}),
    "rename to a dropped weight": lambda model: model.drop(NORM).rename({"model.norm.weight": NORM}),
    "with_config": lambda model: model.with_config({"model_type": "cohere"}),
    "like": lambda model: Checkpoint.open(model._model.local_inputs[0].parent / "original", like=model),
}


@pytest.mark.parametrize("edit", REFUSED.values(), ids=REFUSED)
def test_an_edit_that_would_part_a_weight_from_its_factors_is_refused(dense, edit):
    with pytest.raises(RefusedError, match="dequantize") as refusal:
        edit(dense)
    assert not isinstance(refusal.value, HazardError)


def test_load_into_gives_a_dense_module_the_originals_weights(dense, original, folders):
    module = load_model(folders / "scaled")
    dense.quantize("int8").drop(K).load_into(module, strict=False)
    loaded = Checkpoint.from_tensors(module.state_dict())
    assert largest_distance(loaded.drop(K), original.drop(K)) < 0.05


def test_load_into_gives_a_quantized_module_whole_folds_as_they_are(dense):
    quantized = dense.quantize("int8")
    module = torch.nn.Module()
    for name, tensor in computed(quantized).items():
        owner = module
        for part in name.split(".")[:-1]:
            if not hasattr(owner, part):
                owner.add_module(part, torch.nn.Module())
            owner = getattr(owner, part)
        owner.register_buffer(name.rpartition(".")[2], torch.zeros_like(tensor))
    quantized.load_into(module)
    assert_same_bits(dict(module.state_dict()), computed(quantized))
    with pytest.raises(RefusedError, match=f"load_into would leave out .*input_layernorm.*{FIRST}"):
        quantized.drop(NORM).load_into(module, strict=False)
