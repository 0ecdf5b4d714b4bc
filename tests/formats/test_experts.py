"""Mixtures of experts, stored one by one or fused, in each format."""

import pytest
import torch

from lazyckpt import Checkpoint, HazardError, LazyCkptWarning, RefusedError
from lazyckpt.architectures import architecture_of
from tests.formats.fp4_cases import SMALL, assert_loads_as_decoded, tiny_model
from tests.support import assert_same_bits, computed, load_model, logits, read_tensors, weights, write_checkpoint

QWEN = {**SMALL, "moe_intermediate_size": 32, "num_experts": 3, "num_experts_per_tok": 2}
OPTIONS = {"fp8-block": {"block_size": 32}, "int4": {"group_size": 32}, "int8": {"group_size": 32}}
STACK = "model.layers.0.mlp.experts"


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """One model, by whether its experts are fused. Its gate_up_proj is square, so shapes hide a wrong transpose."""
    return {
        fused: tiny_model(tmp_path_factory.mktemp("qwen"), "qwen3_moe", fused=fused, **QWEN) for fused in (False, True)
    }


@pytest.mark.filterwarnings("error::lazyckpt.LazyCkptWarning")
@pytest.mark.parametrize("format", ["fp8", "fp8-block", "mxfp4", "int4", "int8"])
def test_both_layouts_give_the_same_file_which_loads_as_decoded(tmp_path, qwen, format):
    assert f"{STACK}.gate_up_proj" in read_tensors(qwen[True])
    single, fused = (Checkpoint.open(qwen[fused]).quantize(format, **OPTIONS.get(format, {})) for fused in qwen)
    assert_same_bits(computed(fused), computed(single))
    found = assert_loads_as_decoded(fused, tmp_path)
    assert fused.verify(qwen[True]) and Checkpoint.open(qwen[True]).verify(fused)

    faked = Checkpoint.open(qwen[True]).fake_quantize(format, **OPTIONS.get(format, {}))
    assert faked.keys() == Checkpoint.open(qwen[True]).keys()
    faked.save(tmp_path / "faked")
    assert torch.equal(logits(load_model(tmp_path / "faked")), found)


def test_nvfp4_experts_are_right_and_transformers_does_misread_them(tmp_path, qwen, llmcompressor):
    quantized = Checkpoint.open(qwen[True]).quantize("nvfp4", target="vllm")
    assert "ignores the global scale" in str(quantized.check())
    theirs = llmcompressor(qwen[False], "NVFP4A16", ["lm_head", "model.embed_tokens", "re:.*mlp.gate$"])
    assert_same_bits(computed(quantized), read_tensors(theirs))
    quantized.save(tmp_path / "out")
    assert load_model(tmp_path / "out").get_parameter(f"{STACK}.down_proj").abs().max() > 100


def test_experts_and_attention_in_different_formats_load_as_decoded(tmp_path, qwen):
    mixed = Checkpoint.open(qwen[True]).quantize("fp8", include="*_attn.?_proj").quantize("mxfp4", include="experts")
    assert_loads_as_decoded(mixed, tmp_path)


@pytest.mark.filterwarnings("error::lazyckpt.LazyCkptWarning")
@pytest.mark.parametrize(("fused", "format"), [(False, "fp8"), (True, "mxfp4")])
def test_a_layer_of_dense_experts_loads_as_decoded(tmp_path, qwen, fused, format):
    assert_loads_as_decoded(Checkpoint.open(qwen[fused]).quantize(format, exclude="layers.0.mlp"), tmp_path)
    block = Checkpoint.open(qwen[fused]).quantize("fp8-block", block_size=32, exclude="layers.0.mlp")
    assert [
        name for name in block.config["quantization_config"]["modules_to_not_convert"] if name.endswith("experts")
    ] == [STACK]


@pytest.mark.parametrize("exclude", ["layers.0.mlp", "mlp"])
def test_the_warning_about_dense_experts_beside_packed_weights_is_true(tmp_path, qwen, exclude):
    with pytest.warns(LazyCkptWarning, match="single experts that stay dense"):
        Checkpoint.open(qwen[False]).quantize("mxfp4", exclude=exclude).save(tmp_path / "out")
    with pytest.raises(RuntimeError, match="conversion"):
        load_model(tmp_path / "out")


def test_unlike_experts_are_refused(qwen):
    source = Checkpoint.open(qwen[False])
    with pytest.raises(HazardError, match="Only some of the experts"):
        source.quantize("mxfp4", exclude="experts.1").explain()
    with pytest.raises(HazardError, match="Only some of the experts"):
        source.quantize("mxfp4").dequantize(include="experts.1").explain()
    first_layer = source.quantize("mxfp4", include="layers.0.mlp.experts")
    with pytest.raises(HazardError, match="experts are in several formats"):
        first_layer.quantize("fp8", include="layers.1.mlp.experts").explain()


def test_fused_mixtral_takes_the_names_that_its_loader_joins(tmp_path):
    source = tiny_model(tmp_path / "in", "mixtral", fused=True, **SMALL, num_local_experts=3)
    quantized = Checkpoint.open(source).quantize("mxfp4")
    assert f"{STACK}.2.w3.weight_packed" in quantized
    assert_loads_as_decoded(quantized, tmp_path)


def test_llama4_is_split_while_quantized_and_fused_again_when_dense(tmp_path):
    sizes = {"intermediate_size": 32, "intermediate_size_mlp": 64, "num_local_experts": 3}
    source = Checkpoint.open(tiny_model(tmp_path / "in", "llama4_text", **SMALL | sizes))
    quantized = source.quantize("mxfp4")
    assert_same_bits(computed(quantized.dequantize()), computed(source.fake_quantize("mxfp4")))
    assert_loads_as_decoded(quantized, tmp_path, tolerance=0.02)  # It sums split experts in another order.
    with pytest.warns(LazyCkptWarning, match="left dense"):
        plan = source.quantize("fp8-block", block_size=32, target="transformers").explain()
    assert "cannot read those in fp8-block" in plan.left_alone["model.layers.0.feed_forward.experts.down_proj"]


def test_transformers_joins_the_single_experts_of_each_listed_model():
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    for model_type in ("deepseek_v3", "mixtral", "phimoe", "qwen3_5_moe", "qwen3_omni_moe"):
        layout = architecture_of(model_type, {}).experts
        mapping = get_checkpoint_conversion_mapping(model_type) or get_checkpoint_conversion_mapping(
            f"{model_type}_text"
        )
        sources = [[pattern.split(".")[-2] for pattern in step.source_patterns if "*" in pattern] for step in mapping]
        assert [layout.gate, layout.up] in sources and [layout.down] in sources, model_type


@pytest.mark.parametrize("transposed", [False, True])
def test_stacks_of_an_unknown_model_stay_dense_but_can_be_rounded(tmp_path, transposed):
    stacks = {f"{STACK}.gate_up_proj": weights(2, 64, 64), f"{STACK}.down_proj": weights(2, 64, 32)}
    turn = (lambda stack: stack.transpose(1, 2).contiguous()) if transposed else (lambda stack: stack)
    stored = {name: turn(stack) for name, stack in stacks.items()}
    source = Checkpoint.open(write_checkpoint(tmp_path / "in", stored, {"model_type": "new"}))
    with pytest.raises(RefusedError, match="stack of fused experts"):
        source.quantize("fp8")
    rows = {f"{n}.weight": stack.flatten(0, 1) for n, stack in enumerate(stacks.values())}
    rounded = computed(Checkpoint.open(write_checkpoint(tmp_path / "rows", rows)).fake_quantize("mxfp4"))
    expected = {name: turn(rounded[f"{n}.weight"].view(stack.shape)) for n, (name, stack) in enumerate(stacks.items())}
    assert_same_bits(computed(source.fake_quantize("mxfp4")), expected)


@pytest.mark.parametrize("carrier", [torch.int8, torch.float4_e2m1fn_x2])
def test_deepseek_v4_keeps_packed_fp4_beside_real_fp8(tmp_path, carrier):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    codes = torch.arange(8 * 64).reshape(8, 64).to(torch.uint8)
    exponents = torch.arange(110, 142, dtype=torch.uint8).view(torch.float8_e8m0fnu)
    tensors = {
        "layers.0.ffn.experts.0.w1.weight": codes.view(carrier),
        "layers.0.ffn.experts.0.w1.scale": exponents.reshape(8, 4),
        "layers.0.attn.wkv.weight": weights(256, 128, scale=50).to(torch.float8_e4m3fn),
        "layers.0.attn.wkv.scale": exponents[:2].clone().reshape(2, 1),
    }
    config = {"quantization_config": {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}}
    found = computed(Checkpoint.open(write_checkpoint(tmp_path, tensors, config)).dequantize())
    decode = Fp8Dequantize(None)._dequantize_one
    modules = ("layers.0.ffn.experts.0.w1", "layers.0.attn.wkv")
    assert_same_bits(found, {f"{m}.weight": decode(tensors[f"{m}.weight"], tensors[f"{m}.scale"]) for m in modules})


def test_the_warnings_about_partly_quantized_experts_and_llama4_are_true(tmp_path, qwen):
    from transformers import AutoModelForCausalLM

    llama4 = tiny_model(tmp_path / "llama4", "llama4_text", **SMALL, intermediate_size_mlp=64, num_local_experts=3)
    with pytest.warns(LazyCkptWarning, match="expects single experts"):
        Checkpoint.open(llama4).quantize("mxfp4", exclude="experts").save(tmp_path / "dense-experts", allow="misread")
    info = AutoModelForCausalLM.from_pretrained(tmp_path / "dense-experts", output_loading_info=True)[1]
    assert any(".experts.0." in name for name in info["missing_keys"])

    partly = Checkpoint.open(qwen[False]).quantize("fp8", exclude="experts.1")
    with pytest.warns(LazyCkptWarning, match="Only some of the experts"):
        partly.save(tmp_path / "partly", allow=["misread", "unloadable"])
    loaded = load_model(tmp_path / "partly").get_parameter(f"{STACK}.down_proj")
    assert not torch.equal(loaded[1], partly[f"{STACK}.1.down_proj.weight"].torch())


def test_the_plan_gives_the_share_of_bytes_converted_and_why_a_stack_stays_dense(tmp_path):
    stacks = {f"{STACK}.gate_up_proj": weights(3, 64, 64), f"{STACK}.down_proj": weights(3, 64, 32)}
    tensors = stacks | {"model.layers.0.self_attn.q_proj.weight": weights(32, 64)}
    with pytest.warns(LazyCkptWarning, match=r"down_proj.*left dense"):
        plan = (
            Checkpoint.open(write_checkpoint(tmp_path / "new", tensors, {"model_type": "new"}))
            .quantize("fp8")
            .explain(allow="mostly-dense")
        )
    assert all("stack of fused experts" in plan.left_alone[name] for name in stacks)
    assert plan.to_dict()["steps"][0]["share_of_bytes"] == pytest.approx(0.1)
    assert "10.0% of the model's bytes" in str(plan)
    known = Checkpoint.open(write_checkpoint(tmp_path / "known", tensors, {"model_type": "qwen3_moe"}))
    assert known.quantize("fp8").explain().to_dict()["steps"][0]["share_of_bytes"] == 1
