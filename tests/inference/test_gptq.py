import gc
import json
import logging
import os
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

from benchmarks.measure import LAZYCKPT, checkout_environment, measure
from lazyckpt import Checkpoint, RefusedError
from lazyckpt.loaders import Outcome
from tests.inference.support import random_ids, saved
from tests.support import (
    assert_same_bits,
    computed,
    llama_tensors,
    read_files,
    read_tensors,
    weights,
    write_checkpoint,
)
from tools.transformers_loading import observe

IDS = random_ids(8, 48)
GPTQ = {"method": "gptq", "calibration": IDS}
# Random tokens have little in common, so it takes more of them to do well on others.
LONG_GPTQ = {"method": "gptq", "calibration": random_ids(42, 48)}
HELD_OUT = random_ids(8, 48, seed=1)


@pytest.mark.parametrize(
    ("architecture", "format", "options"),
    [
        ("llama", "int4", {"asymmetric": True, "group_size": 32}),
        ("llama", "mlx", {}),
        ("gpt2", "int4", {}),
        ("gemma3", "nvfp4", {}),
        ("mixtral", "int4", {}),
        ("qwen3_vl_moe", "nvfp4", {}),
        ("deepseek_v3", "int4", {}),
        ("llama4", "int4", {}),
    ],
)
def test_on_held_out_tokens_it_comes_far_closer_to_the_original_than_rounding(tiny, architecture, format, options):
    source = Checkpoint.open(tiny(architecture))
    nearest = source.fake_quantize(format, **options).evaluate(source, HELD_OUT).kl
    result = source.fake_quantize(format, **options, **LONG_GPTQ)
    assert result.evaluate(source, HELD_OUT).kl < 0.6 * nearest  # Searched scales alone stay above 0.75.


@pytest.mark.parametrize(
    ("architecture", "format", "options"),
    [
        ("llama", "int4", GPTQ | {"asymmetric": True}),
        ("llama", "int8", {"calibration": IDS}),
        ("llama", "mxfp4", GPTQ),
        ("llama", "nvfp4", {"method": "search"}),
        ("llama", "nvfp4", GPTQ | {"activations": True}),
        ("llama", "int4", GPTQ | {"include": ["*_proj", "lm_head"]}),
        ("qwen3_moe", "int4", GPTQ),
    ],
)
def test_the_output_loads_in_transformers(tiny, tmp_path, architecture, format, options):
    folder = saved(Checkpoint.open(tiny(architecture)).quantize(format, **options), tmp_path / "out")
    assert observe(folder).outcome is Outcome.LOADS
    assert not [name for name in read_tensors(folder) if "g_idx" in name]


def test_transformers_rounds_activations_by_the_input_scales(llama, tmp_path):
    from transformers import AutoModelForCausalLM

    def logits(folder):
        with torch.no_grad():
            return AutoModelForCausalLM.from_pretrained(folder)(torch.tensor(IDS)).logits.float()

    source = Checkpoint.open(llama)
    weights_only = logits(saved(source.quantize("nvfp4", calibration=IDS), tmp_path / "w4a16"))
    both = logits(saved(source.quantize("nvfp4", calibration=IDS, activations=True), tmp_path / "w4a4"))
    assert 0.02 < (both - weights_only).norm() / weights_only.norm() < 0.3


def test_a_chain_gives_the_bytes_of_its_saved_steps_and_no_false_warning(llama, tmp_path):
    module = "base_model.model.model.layers.1.self_attn.q_proj"
    adapter = tmp_path / "adapter"
    adapter.mkdir()
    factors = {
        f"{module}.lora_A.weight": weights(4, 128, scale=0.1),
        f"{module}.lora_B.weight": weights(128, 4, scale=0.1),
    }
    save_file(factors, adapter / "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 8}))
    chain = Checkpoint.open(llama).lora_merge(adapter).quantize("fp8", include="mlp")
    expected = Checkpoint.open(saved(chain, tmp_path / "half")).quantize("int4", include="self_attn", **GPTQ)
    report = chain.quantize("int4", include="self_attn", **GPTQ).save(tmp_path / "out")
    assert_same_bits(read_tensors(tmp_path / "out"), computed(expected))
    assert not [warning for warning in report.warnings if "delta" in warning]


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_verify_passes_it_on_a_real_model_with_huge_activations(smollm, format):
    """From its third layer on, one channel of SmolLM2's residual stream is thousands of times larger than the rest."""
    source = Checkpoint.open(smollm).drop(r"re:layers\.([5-9]|\d\d)").with_config({"num_hidden_layers": 5})
    quantized = source.quantize(format, method="gptq", calibration="builtin", samples=4, length=128)
    assert quantized.verify(source).failures == {}
    assert quantized.dequantize().verify(source).failures == {}


def test_an_input_that_is_always_zero_is_rounded_and_not_zeroed(tmp_path):
    tensors, config = llama_tensors()
    tensors["model.layers.0.input_layernorm.weight"][:5] = 0
    tensors["model.layers.1.input_layernorm.weight"][:] = 0
    source = Checkpoint.open(write_checkpoint(tmp_path / "model", tensors, config))
    with pytest.warns(match=r"never reached .*layers\.1\.self_attn\.q_proj"):
        source.fake_quantize("int4", **GPTQ, include="q_proj").save(tmp_path / "out")
    for layer in (0, 1):
        name = f"model.layers.{layer}.self_attn.q_proj.weight"
        error = read_tensors(tmp_path / "out")[name][:, :5] - tensors[name][:, :5]
        assert error.norm() < 0.15 * tensors[name][:, :5].norm()


def test_explain_gives_memory_disk_and_arithmetic_without_running(llama, scratch):
    plan = Checkpoint.open(llama).quantize("int4", **GPTQ).explain()
    plain = Checkpoint.open(llama).quantize("int4").explain()
    forward = 2 * 384 * 2 * (4 * 128 * 128 + 3 * 128 * 256)
    rounding = 2500 * 2 * (4 * 128 * 128 + 3 * 128 * 256)  # Trying scales takes as long as so many operations.
    assert 3 * forward < plan.operations - rounding < 8 * forward
    assert plan.min_memory > plain.min_memory
    assert plan.disk_bytes > plain.disk_bytes
    assert "TFLOP" in str(plan)
    assert not list(scratch.rglob("values"))
    with pytest.raises(RefusedError, match="A cluster cannot run GPTQ"):
        Checkpoint.open(llama).quantize("int4", **GPTQ).explain(scheduler="tcp://127.0.0.1:1")


@pytest.mark.parametrize("format", ["int4", "int8", "nvfp4", "mxfp4", "mlx"])
def test_planning_and_checking_never_run_the_model(llama, monkeypatch, format):
    monkeypatch.setattr("lazyckpt.engine.work.Work.run", lambda *_, **__: pytest.fail("the model runs"))
    quantized = Checkpoint.open(llama).quantize(format, **GPTQ)
    assert quantized.explain().operations and quantized.describe() and quantized.check()


def test_explain_refuses_a_scratch_disk_that_is_too_small(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("lazyckpt.storage.scratch.free_bytes", lambda: 1000)
    with pytest.raises(RefusedError, match="set HF_ASSETS_CACHE"):
        Checkpoint.open(llama).quantize("int4", **GPTQ).explain(tmp_path / "out")


_KILLED_AFTER_TWO_LAYERS = """
import os, signal, sys
from lazyckpt import Checkpoint

def die(done, total):
    if done > 0.6 * total:  # The forward pass is a quarter.
        os.kill(os.getpid(), signal.SIGKILL)

Checkpoint.open(sys.argv[1]).quantize("nvfp4", method="gptq", calibration=sys.argv[2]).save(sys.argv[3], progress=die)
"""


def test_a_killed_job_resumes_by_layer_with_the_same_bytes(tmp_path, scratch, caplog):
    folder = write_checkpoint(tmp_path / "model", *llama_tensors(layers=4))
    ids = tmp_path / "ids.json"
    ids.write_text(json.dumps(IDS))
    command = [sys.executable, "-c", _KILLED_AFTER_TWO_LAYERS, folder, ids, tmp_path / "out"]
    assert subprocess.run(command, env=checkout_environment()).returncode == -signal.SIGKILL
    assert not (tmp_path / "out").exists()
    os.chmod(folder / "model.safetensors", 0o400)

    with caplog.at_level(logging.INFO, "lazyckpt"):
        for name in ("out", "again"):
            saved(Checkpoint.open(folder).quantize("nvfp4", method="gptq", calibration=ids), tmp_path / name)
            gc.collect()

    assert logged(caplog) == ["Resuming: an earlier run finished 2 layers of GPTQ."]
    assert read_files(tmp_path / "out") == read_files(tmp_path / "again")
    assert not list(scratch.rglob("values"))


class Stopped(BaseException):
    pass


def logged(caplog):
    """Without what other libraries log when they are first imported."""
    return [record.getMessage() for record in caplog.records if record.name == "lazyckpt"]


def stop_at(call):
    """A progress function."""
    calls = iter(range(1, 1000))

    def progress(done, total):
        if next(calls) == call:
            raise Stopped

    return progress


def test_work_on_weights_that_have_since_changed_is_not_resumed(tmp_path, caplog):
    tensors, config = llama_tensors()
    folder = write_checkpoint(tmp_path / "model", tensors, config)
    with pytest.raises(Stopped):
        Checkpoint.open(folder).quantize("int4", **GPTQ).save(tmp_path / "out", progress=stop_at(3))
    gc.collect()
    tensors["model.layers.0.mlp.up_proj.weight"] *= -1
    write_checkpoint(folder, tensors)
    assert Checkpoint.open(saved(Checkpoint.open(folder).quantize("int4", **GPTQ), tmp_path / "out")).verify(folder)
    assert logged(caplog) == ["Starting GPTQ again, since an input changed."]


def test_files_from_one_run_are_never_mixed_with_another_runs_values(llama, tmp_path, scratch, caplog, monkeypatch):
    options = {"max_shard_size": "30kB", "threads": 1}
    with pytest.raises(Stopped):
        Checkpoint.open(llama).quantize("int4", **GPTQ).save(tmp_path / "out", progress=stop_at(30), **options)
    gc.collect()
    next(scratch.rglob("record.json")).unlink()
    monkeypatch.setattr(
        "lazyckpt.inference.gptq.curvature._DAMPING_OF_FEW_TOKENS", 1.0
    )  # As other hardware would differ.
    quantized = Checkpoint.open(llama).quantize("int4", **GPTQ)
    assert_same_bits(read_tensors(saved(quantized, tmp_path / "out", **options)), computed(quantized))
    assert logged(caplog) == ["Starting again, since GPTQ gave other values this time."]


def test_the_command_stays_under_the_least_cap_that_it_names(tmp_path):
    folder = write_checkpoint(tmp_path / "model", *llama_tensors(hidden=256, mlp=1024))
    ids = tmp_path / "ids.json"
    ids.write_text(json.dumps(random_ids(32, 512)))
    command = [*LAZYCKPT, "convert", folder, tmp_path / "out", "--quantize=int4", "--method=gptq", "--calibration", ids]
    least = json.loads(measure([*command, "--dry-run", "--json"]).stdout)["min_memory"]
    assert measure([*command, "--max-memory", least]).peak_mib <= least / 2**20


def test_a_layer_that_text_passes_by_is_rounded_closer_than_to_the_nearest(tiny):
    source = Checkpoint.open(tiny("mllama"))
    name = "language_model.model.layers.1.cross_attn.q_proj.weight"
    ours, nearest = (source.fake_quantize("int4", **options)[name].torch() for options in (GPTQ, {}))
    assert (ours - source[name].torch()).float().norm() < 0.97 * (nearest - source[name].torch()).float().norm()


def test_a_finished_job_runs_the_model_again_only_to_compare_and_within_its_limits(tmp_path, runs, monkeypatch):
    monkeypatch.setattr("lazyckpt.storage.identity.CHECKSUMMED_BYTES", 0)
    folder = write_checkpoint(tmp_path / "model", *llama_tensors())

    def save():
        Checkpoint.open(folder).quantize("int4", **GPTQ).save(tmp_path / "out", threads=1)
        gc.collect()

    save()
    save()
    assert runs == [("GPTQ", 1)]
    os.utime(folder / "model.safetensors", (1, 1))
    save()
    assert runs == [("GPTQ", 1)] * 2


def test_load_into_runs_every_work_behind_its_tensors_within_its_limits(llama, runs):
    searched = Checkpoint.open(llama).fake_quantize("int4", include="self_attn", calibration=IDS)
    weight = searched.fake_quantize("int4", include="mlp", **GPTQ)["model.layers.1.mlp.up_proj.weight"]
    module = torch.nn.Linear(128, 256, bias=False, dtype=torch.bfloat16)
    Checkpoint.from_tensors({"weight": weight}).load_into(module, threads=1)
    assert runs == [("the calibration", 1), ("GPTQ", 1)]
    assert torch.equal(module.weight, weight.torch())


@pytest.mark.parametrize("call", ["verify", "evaluate"])
def test_verify_and_evaluate_run_the_works_of_either_side_within_their_limits(llama, runs, call):
    source = Checkpoint.open(llama)
    searched = source.fake_quantize("int4", calibration=IDS)
    arguments = [IDS] if call == "evaluate" else []
    getattr(searched, call)(source.fake_quantize("int4", **GPTQ), *arguments, threads=1)
    assert sorted(runs) == [("GPTQ", 1), ("the calibration", 1)]
