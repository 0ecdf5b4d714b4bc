"""Outputs in vLLM's own loaders. They are in one file so that they share its process, which is slow to start."""

import json
import shutil
import warnings

import pytest
import torch

from lazyckpt import Checkpoint, LazyCkptWarning, RefusedError
from lazyckpt.architectures.served import quantization_methods, served_as, served_from
from lazyckpt.cli import main
from tests.support import assert_same_bits, computed, read_config, read_tensors, weights, write_checkpoint
from tools.transformers_loading import save_despite_hazards, save_tiny
from tools.vllm_table import learn

DELTA_NET = "model.language_model.layers.0.linear_attn"
LATENT = "model.layers.0.self_attn"


def run(sweep, model, job, target=None):
    result = sweep.run(model, job, target)
    assert result.fault is None, result
    return result


def has_quantized_experts(result):
    return any(name.endswith("w13_weight") for name in result.quantized)


def saved(checkpoint, folder):
    with warnings.catch_warnings(action="ignore"):
        save_despite_hazards(checkpoint, folder)
    return folder


def assert_agreed(sweep, folder, model, outcome, cause=""):
    """vLLM does that with the folder, and `check` says so."""
    assert sweep.load(folder, model)["outcome"] == outcome
    check = Checkpoint.open(folder).check(target="vllm")
    assert check.loaders["vllm"] == outcome
    assert cause in " ".join(check.causes["vllm"])


def edit_quantization_config(folder, **changes):
    config = read_config(folder)
    config["quantization_config"] |= changes
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("model", "job"),
    [("llama", "int4 asymmetric"), ("llama", "fp8 and nvfp4"), ("mixtral", "int8"), ("gpt_neox", "fp8-block")],
)
def test_an_ordinary_job_loads_and_is_not_warned_of(sweep, model, job):
    result = run(sweep, model, job, "vllm")
    assert (result.outcome, result.warnings) == ("loads", [])
    assert result.quantized


@pytest.mark.parametrize(
    ("model", "job"),
    [("llama", "int4 gptq"), ("llama", "mxfp4 gptq"), ("llama", "int8 search"), ("qwen3_moe", "W4A4 gptq")],
)
def test_a_calibrated_job_loads(sweep, model, job):
    result = run(sweep, model, job, "vllm")
    assert result.outcome == "loads"
    assert result.quantized


@pytest.mark.parametrize(
    ("model", "job"), [("qwen3_vl_moe", "fp8"), ("gemma4_moe", "int4"), ("granitemoe", "fp8-block"), ("gpt_oss", "fp8")]
)
def test_stacks_that_transformers_needs_dense_are_skipped_by_vllm_too(sweep, model, job):
    result = run(sweep, model, job)
    assert result.outcome == "loads"
    assert not has_quantized_experts(result)


@pytest.mark.parametrize(
    ("model", "job"),
    [("qwen3_vl_moe", "int4"), ("gemma4_moe", "nvfp4"), ("granitemoe", "fp8"), ("llama4", "fp8-block")],
)
def test_for_vllm_stacks_are_quantized_and_come_back_whole(sweep, tmp_path, model, job):
    assert has_quantized_experts(run(sweep, model, job, "vllm"))
    source = Checkpoint.open(sweep.source(model))
    output = saved(source.quantize(job, target="vllm"), tmp_path / "out")
    assert main(["verify", str(output), str(sweep.source(model))]) == 0
    group = read_config(output)["quantization_config"].get("config_groups", {}).get("group_0")
    rounded = source.fake_quantize(job, **({"group_size": group["weights"]["group_size"]} if job == "int4" else {}))
    assert_same_bits(computed(Checkpoint.open(output).dequantize()), computed(rounded))


def test_stacks_as_transformers_now_saves_them_fail_in_vllm_until_they_are_quantized_for_it(sweep, tmp_path):
    hub = sweep.source("qwen3_vl_moe")
    tensors = {
        name: tensor.mT.contiguous() if ".experts." in name else tensor for name, tensor in read_tensors(hub).items()
    }
    source = write_checkpoint(tmp_path / "in", tensors, read_config(hub))
    assert_agreed(sweep, source, "qwen3_vl_moe", "fails", "axes swapped")
    quantized = Checkpoint.open(source).quantize("fp8", target="vllm")
    assert_agreed(sweep, saved(quantized, tmp_path / "out"), "qwen3_vl_moe", "loads")
    assert main(["verify", str(saved(quantized.dequantize(), tmp_path / "dense")), str(source)]) == 0


def test_experts_that_vllm_reads_in_one_format_are_refused_in_others(sweep):
    assert "Use mxfp4" in run(sweep, "gpt_oss", "nvfp4", "vllm").cause
    assert has_quantized_experts(run(sweep, "gpt_oss", "mxfp4", "vllm"))


def test_nvfp4_shares_a_scale_across_all_that_vllm_joins_also_after_a_merge(sweep, tmp_path):
    assert run(sweep, "qwen3_5", "nvfp4").outcome == "loads"
    quantized = Checkpoint.open(saved(Checkpoint.open(sweep.source("qwen3_5")).quantize("nvfp4"), tmp_path / "out"))
    factors = {
        f"base_model.model.{DELTA_NET}.in_proj_z.lora_A.weight": weights(2, 256, scale=0.3),
        f"base_model.model.{DELTA_NET}.in_proj_z.lora_B.weight": weights(4096, 2, scale=0.3),
    }
    adapter = tmp_path / "adapter"
    write_checkpoint(adapter, factors)
    (adapter / "model.safetensors").rename(adapter / "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 2}))
    merged = quantized.lora_merge(adapter)
    scales = [merged[f"{DELTA_NET}.{leaf}.weight_global_scale"].torch() for leaf in ("in_proj_qkv", "in_proj_z")]
    assert scales[0] == scales[1] != quantized[f"{DELTA_NET}.in_proj_z.weight_global_scale"].torch()


def test_check_finds_global_scales_that_differ(sweep, tmp_path):
    output = saved(Checkpoint.open(sweep.source("llama")).quantize("nvfp4"), tmp_path / "out")
    tensors = read_tensors(output)
    tensors[f"{LATENT}.k_proj.weight_global_scale"] = tensors[f"{LATENT}.k_proj.weight_global_scale"] * 2
    unshared = write_checkpoint(tmp_path / "unshared", tensors, read_config(output))
    assert_agreed(sweep, unshared, "llama", "loads wrongly", "one global scale")


def test_partial_blocks_are_written_for_vllm_and_otherwise_stay_dense_with_their_partner(sweep):
    joined = f"{LATENT}.fused_qkv_a_proj.weight"
    for_both = run(sweep, "deepseek_v3", "fp8-block")
    assert for_both.outcome == "loads"
    assert joined not in for_both.quantized
    assert joined in run(sweep, "deepseek_v3", "fp8-block", "vllm").quantized


def test_a_partial_block_is_encoded_as_if_zeros_filled_it(sweep, tmp_path):
    source = sweep.source("deepseek_v3")
    name = f"{LATENT}.kv_a_proj_with_mqa.weight"
    padded = torch.nn.functional.pad(read_tensors(source)[name], (0, 0, 0, 64))
    whole = computed(Checkpoint.open(write_checkpoint(tmp_path / "padded", {name: padded})).quantize("fp8-block"))
    partial = Checkpoint.open(source).quantize("fp8-block", target="vllm")
    assert_same_bits(partial[name].torch(), whole[name][:576])
    assert_same_bits(partial[f"{name}_scale_inv"].torch(), whole[f"{name}_scale_inv"])


@pytest.mark.parametrize(
    ("model", "job", "outcome"),
    [
        ("llama", "fp8 but v_proj", "fails"),
        ("llama", "fp8-block with lm_head", "fails"),
        ("llama", "nf4", "fails"),
        ("llama", "fp8-grok", "fails"),
        ("qwen3_moe", "fp8 but one expert", "loads wrongly"),
        ("qwen3_moe", "nvfp4 but down_proj", "fails"),
        ("llama4", "fp8 but layer 0", "fails"),
        ("Mistral3ForConditionalGeneration", "fp8-block of 32", "fails"),
    ],
)
def test_what_vllm_cannot_read_is_warned_of_and_refused_for_it(sweep, model, job, outcome):
    assert run(sweep, model, job).outcome == outcome
    assert run(sweep, model, job, "vllm").outcome == "refused"


@pytest.mark.parametrize(
    ("model", "job"),
    [
        pytest.param("BeamForCausalLM", "nvfp4", id="a joined weight that vLLM renames"),
        pytest.param(
            "Glm4vForConditionalGeneration", "fp8-block of 32", id="a tower that is sought under its own name"
        ),
        pytest.param("DeepseekV32ForCausalLM", "nvfp4", id="a layer that takes only FP8"),
    ],
)
def test_what_only_loading_shows_is_followed(sweep, model, job):
    assert run(sweep, model, job, "vllm").outcome == "loads"


@pytest.mark.parametrize("model", ["BloomForCausalLM", "Gemma3nForCausalLM"])
def test_a_layer_that_vllm_handles_itself_stays_dense(sweep, tmp_path, model):
    assert run(sweep, model, "nvfp4").outcome == "loads"
    unaware = Checkpoint.open(sweep.source(model)).quantize("nvfp4", target="transformers")
    assert_agreed(sweep, saved(unaware, tmp_path / "out"), model, "fails")


def test_vllm_ignores_the_key_that_has_transformers_decode_while_loading(sweep, tmp_path):
    folder = saved(Checkpoint.open(sweep.source("llama")).quantize("int4"), tmp_path / "out")
    edit_quantization_config(folder, dequantize=True)
    assert_agreed(sweep, folder, "llama", "loads")


def test_the_warning_is_given_once_by_the_save(sweep, tmp_path):
    source = Checkpoint.open(sweep.source("llama"))
    with pytest.warns(LazyCkptWarning, match=r"vLLM joins .*q_proj, .*k_proj, .*v_proj") as caught:
        source.quantize("fp8", exclude="v_proj").save(tmp_path / "out")
    assert len(caught) == 1
    with pytest.raises(RefusedError, match="The target is vLLM, and it fails"):
        source.quantize("fp8", exclude="v_proj", target="vllm")


@pytest.mark.parametrize(
    ("format", "changes", "outcome"),
    [
        (
            "fp8",
            {"ignore": ["re:.*lm_head", r"re:^model\.visual\..*", r"re:model\.language_model\.layers\.0\."]},
            "loads",
        ),
        ("fp8", {"ignore": ["lm_head", "re:.*visual.*"]}, "loads wrongly"),
        ("int4", {"ignore": ["lm_head", "re:.*visual.*"]}, "fails"),
        ("fp8", {"ignore": ["re:.*"]}, "fails"),
        ("fp8-block", {"modules_to_not_convert": ["model.visual", "model.language_model.layers.0"]}, "loads wrongly"),
    ],
)
def test_check_reads_the_skip_lists_of_others_as_vllm_does(sweep, tmp_path, format, changes, outcome):
    quantized = Checkpoint.open(sweep.source("qwen3_vl")).quantize(format, exclude="*.layers.0.*")
    output = saved(quantized, tmp_path / "out")
    edit_quantization_config(output, **changes)
    assert_agreed(sweep, output, "qwen3_vl", outcome)


def test_a_model_that_vllm_does_not_register_is_unknown(sweep, tmp_path):
    folder = shutil.copytree(sweep.source("llama"), tmp_path / "new")
    (folder / "config.json").write_text(json.dumps(read_config(folder) | {"architectures": ["NewForCausalLM"]}))
    assert Checkpoint.open(folder).check().loaders["vllm"] == "unknown"


@pytest.mark.parametrize("model", ["llama", "granitemoe", "qwen3_vl_moe"])
def test_the_table_is_what_vllm_shows(vllm, sweep, model):
    ((name, record),) = learn(vllm, [sweep.source(model)]).items()
    assert served_as({"architectures": [name]}) == served_from(name, record)


def test_the_table_has_what_vllm_registers(vllm):
    assert quantization_methods() == vllm.call("tools.vllm_study", "facts")["quantization methods"]
    names = vllm.call("tools.vllm_study", "class_names")
    assert [served_as({"architectures": [name]}).name for name in names] == names


@pytest.mark.parametrize(
    ("model_type", "is_tied", "outcome"),
    [("llama", True, "loads"), ("gemma2", True, "fails"), ("cohere2", False, "loads wrongly")],
)
def test_check_tells_what_vllm_does_with_a_stored_head(vllm, tmp_path, model_type, is_tied, outcome):
    source = save_tiny(model_type, tmp_path / "source")
    tensors = read_tensors(source)
    tensors["lm_head.weight"] = torch.full_like(tensors["model.embed_tokens.weight"], 3)
    write_checkpoint(source, tensors, read_config(source) | {"tie_word_embeddings": is_tied})
    used = vllm.call("tests.loaders.vllm.oracle", "head_in_use", source)
    assert ("fails" if isinstance(used, str) else "loads" if used == 3 else "loads wrongly") == outcome
    assert Checkpoint.open(source).check(target="vllm").loaders["vllm"] == outcome
