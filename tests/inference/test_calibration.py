import subprocess
import sys
import warnings

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from benchmarks.measure import checkout_environment
from lazyckpt import Checkpoint, LazyCkptWarning, RefusedError
from lazyckpt.cli import main
from tests.inference.support import random_ids, saved
from tests.support import assert_same_bits, computed, llama_tensors, read_tensors, write_checkpoint
from tools.transformers_loading import load

IDS = random_ids()
UP = "model.layers.1.mlp.up_proj.weight"


def statistics_in(file):
    """By matrix: its importance, amax and token count, as the manual describes the file."""
    tensors = read_tensors(file)
    names = sorted(name.removesuffix(".importance") for name in tensors if name.endswith(".importance"))
    rows = zip(names, tensors["amax"].tolist(), tensors["tokens"].tolist(), strict=True)
    return {name: (tensors[f"{name}.importance"], amax, tokens) for name, amax, tokens in rows}


def inputs_by_module(folder, is_watched):
    model, _ = load(folder, dtype=torch.float32, experts_implementation="eager")
    seen = {}
    for name, module in model.named_modules():
        if is_watched(name, module):
            module.register_forward_pre_hook(lambda _, arguments, name=name: seen.update({name: arguments}))
    with torch.no_grad():
        model(torch.tensor(IDS))
    return seen


def test_the_statistics_are_those_that_hooks_see(tmp_path):
    folder = write_checkpoint(tmp_path / "model", *llama_tensors(dtype=torch.float32))
    file = saved(Checkpoint.open(folder).calibrate(IDS), tmp_path / "importance.safetensors")
    found = statistics_in(file)
    seen = inputs_by_module(folder, lambda _, module: isinstance(module, torch.nn.Linear))
    assert found.keys() == {f"{name}.weight" for name in seen}
    for name, (inputs,) in seen.items():
        importance, amax, tokens = found[f"{name}.weight"]
        torch.testing.assert_close(importance, inputs.square().mean((0, 1)), rtol=1e-4, atol=0)
        assert (amax, tokens) == (pytest.approx(float(inputs.abs().max()), rel=1e-4), 240)
    assert safe_open(file, "pt").metadata()["lazyckpt.calibration"] == "2"


def test_an_expert_counts_the_tokens_that_are_routed_to_it(tiny, tmp_path):
    folder = saved(Checkpoint.open(tiny("qwen3_moe")).cast("float32"), tmp_path / "model")
    found = statistics_in(saved(Checkpoint.open(folder).calibrate(IDS), tmp_path / "importance.safetensors"))
    seen = inputs_by_module(folder, lambda name, _: name.endswith(".experts"))
    assert seen
    for name, (inputs, chosen, _) in seen.items():
        for expert in chosen.unique().tolist():
            routed = inputs[(chosen == expert).any(1)]
            importance, _, tokens = found[f"{name}.{expert}.up_proj.weight"]
            assert tokens == len(routed) == found[f"{name}.{expert}.down_proj.weight"][2]
            layer_mean = inputs.square().mean(0)
            blended = (routed.square().sum(0) + 32 * layer_mean) / (tokens + 32)
            torch.testing.assert_close(importance, blended, rtol=1e-4, atol=0)


@pytest.mark.parametrize("method", ["nearest", "search", "gptq"])
def test_an_expert_that_saw_no_token_is_reported_and_gets_a_finite_input_scale(tiny, tmp_path, method):
    source = Checkpoint.open(tiny("qwen3_moe"))
    one_token = [[7] * 40] * 4
    with pytest.warns(LazyCkptWarning, match=r"experts saw fewer than 32 tokens, and [1-9]\d* saw none"):
        quantized = source.quantize("nvfp4", method=method, calibration=one_token, activations=True, target="vllm")
        report = quantized.save(tmp_path / "out")
    assert 0 in report.measurements[0]["tokens_of_scarce_experts"].values()
    tensors = read_tensors(tmp_path / "out")
    modules = [name.removesuffix(".weight_packed") for name in tensors if name.endswith(".weight_packed")]
    assert all(1 < tensors[f"{module}.input_global_scale"].item() < 1e7 for module in modules)
    assert Checkpoint.open(tmp_path / "out").verify(source)


def test_input_scales_are_the_range_over_the_largest_input_and_are_shared(tmp_path):
    folder = write_checkpoint(tmp_path / "model", *llama_tensors(dtype=torch.float32))
    tensors = computed(Checkpoint.open(folder).quantize("nvfp4", calibration=IDS, activations=True))
    seen = inputs_by_module(folder, lambda name, _: name.endswith("_proj"))
    for name, (inputs,) in seen.items():
        assert tensors[f"{name}.input_global_scale"].item() == pytest.approx(448 * 6 / float(inputs.abs().max()), 1e-4)
    assert len({tensors[f"model.layers.1.self_attn.{leaf}_proj.input_global_scale"].item() for leaf in "qkv"}) == 1


def test_a_saved_calibration_gives_the_bytes_of_the_data_without_torch(reader, tmp_path):
    file = tmp_path / "importance.safetensors"
    assert main(["calibrate", str(reader), str(file), "--data", "builtin", "--samples", "4"]) == 0
    program = "import sys, lazyckpt.cli; assert not lazyckpt.cli.main(sys.argv[1:]); assert 'torch' not in sys.modules"
    arguments = ["convert", reader, tmp_path / "out", "--quantize", "int4", "--calibration", file]
    subprocess.run([sys.executable, "-c", program, *arguments], env=checkout_environment(), check=True)
    source = Checkpoint.open(reader)
    expected = computed(source.quantize("int4", calibration="builtin", samples=4))
    assert_same_bits(read_tensors(tmp_path / "out"), expected)
    assert_same_bits(computed(source.quantize("int4", calibration=source.calibrate("builtin", samples=4))), expected)


def test_a_file_of_version_1_serves_every_search_as_one_of_version_2_does(llama, tmp_path):
    source = Checkpoint.open(llama)
    newer, older = saved(source.calibrate(IDS), tmp_path / "2.safetensors"), tmp_path / "1.safetensors"
    tensors = {name: tensor for name, tensor in read_tensors(newer).items() if "sensitivity" not in name}
    save_file(tensors, older, {"lazyckpt.calibration": "1"})
    for format, options in (("int4", {}), ("nvfp4", {"activations": True}), ("mlx", {})):
        assert_same_bits(*(computed(source.quantize(format, calibration=file, **options)) for file in (older, newer)))


def test_the_cap_does_not_change_the_statistics(llama, tmp_path):
    source = Checkpoint.open(llama)
    ids = random_ids(8, 512)
    least = source.calibrate(ids).explain().min_memory
    tight = saved(source.calibrate(ids), tmp_path / "tight.safetensors", max_memory=least - (4 << 20))
    assert tight.read_bytes() == saved(source.calibrate(ids), tmp_path / "roomy.safetensors").read_bytes()
    with pytest.raises(RefusedError, match="needs at least"):
        source.calibrate(ids).save(tmp_path / "none.safetensors", max_memory=least // 2)


@pytest.mark.parametrize(
    ("changes", "metadata", "message"),
    [
        ({}, {"lazyckpt.calibration": "3"}, "of version 3. Upgrade"),
        ({}, {"lazyckpt.calibration": "1"}, "is damaged"),
        ({f"{UP}.sensitivity": torch.ones(2, 2)}, {}, "is damaged"),
        ({"amax": torch.ones(2)}, {}, "is damaged"),
        ({f"{UP}.importance": torch.ones(64)}, {}, f"has 64 inputs, not 128, for {UP}"),
        ({f"{UP}.importance": torch.full((128,), torch.nan)}, {}, f"calibration of {UP} is damaged"),
        ({f"{UP}.importance": -torch.ones(128)}, {}, f"calibration of {UP} is damaged"),
    ],
)
def test_a_calibration_that_does_not_fit_is_refused(llama, tmp_path, changes, metadata, message):
    source = Checkpoint.open(llama)
    file = saved(source.calibrate(IDS), tmp_path / "good.safetensors")
    save_file(read_tensors(file) | changes, tmp_path / "bad.safetensors", {"lazyckpt.calibration": "2"} | metadata)
    with pytest.raises(RefusedError, match=message):
        source.quantize("int4", calibration=tmp_path / "bad.safetensors").save(tmp_path / "out")


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        ("int4", {"method": "awq"}, "Unknown method 'awq'"),
        ("int4", {"method": "search"}, "gains nothing in int4"),
        ("int4", {"method": "gptq"}, "GPTQ runs the model on data"),
        ("int4", {"method": "nearest", "calibration": IDS}, "no use for a calibration"),
        ("int4", {"samples": 4}, "there is no data"),
        ("fp8", {"calibration": IDS}, "fp8 has no method search"),
        ("mxfp4", {"calibration": IDS, "activations": True}, "Only quantize with nvfp4"),
        ("nvfp4", {"activations": True}, "Input scales are measured on data"),
    ],
)
def test_options_that_make_no_sense_together_are_refused(llama, format, options, message):
    with pytest.raises(RefusedError, match=message):
        Checkpoint.open(llama).quantize(format, **options)


def test_other_files_are_not_taken_for_a_calibration(llama, tmp_path):
    source = Checkpoint.open(llama)
    with pytest.raises(RefusedError, match="is not a calibration"):
        source.quantize("int4", calibration=llama / "model.safetensors")
    with pytest.raises(RefusedError, match=r"ends in \.safetensors"):
        source.calibrate(IDS).save(tmp_path / "folder")
    file = saved(source.calibrate(IDS), tmp_path / "importance.safetensors")
    with pytest.raises(RefusedError, match="GPTQ needs the data itself"):
        source.quantize("int4", method="gptq", calibration=file)


@pytest.mark.parametrize("format", ["int4", "q4_0"])
def test_a_calibration_from_before_the_layers_moved_is_refused(llama, tmp_path, format):
    source = Checkpoint.open(llama)
    swapped = source.keep_layers([1, 0])
    before = saved(source.calibrate(IDS), tmp_path / "before.safetensors")
    after = saved(swapped.calibrate(IDS), tmp_path / "after.safetensors")
    pruned = Checkpoint.open(saved(source.keep_layers([1]), tmp_path / "pruned"))

    def first_weight(model, calibration):
        return next(iter(model.quantize(format, calibration=calibration).select("0.mlp.up_proj").values())).numpy()

    for model, calibration in ((swapped, before), (source, after), (pruned, before)):
        with pytest.raises(RefusedError, match=r"Each layer may get another's statistics.*stale-calibration"):
            first_weight(model, calibration)
    with warnings.catch_warnings(action="error"):
        first_weight(swapped, after)
        first_weight(source.keep_layers([0]), before)
