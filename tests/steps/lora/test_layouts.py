"""Adapters of mistral-finetune, kohya and diffusers, and experts in layouts that today's PEFT does not write."""

import json
import sys

import pytest
import torch
from safetensors.torch import save_file

from benchmarks.measure import ROOT, measure
from lazyckpt import Checkpoint, RefusedError
from tests.steps.lora.by_hand import PREFIX, pair, plus, product, write_adapter
from tests.support import assert_same_bits, computed, read_tensors, weights, write_checkpoint

WQ, NORM = "layers.0.attention.wq", "layers.0.attention_norm.weight"
MISTRAL = {f"{WQ}.weight": weights(16, 8), NORM: weights(8), "output.weight": weights(9, 8)}
KOHYA = ("lora_down", "lora_up")


@pytest.fixture
def mistral(tmp_path):
    factors = pair(WQ, 16, 8, dtype=torch.float16) | {NORM: weights(8, seed=5, dtype=torch.float16)}
    save_file(MISTRAL, tmp_path / "consolidated.safetensors")
    (tmp_path / "run").mkdir()
    save_file(factors, tmp_path / "run" / "lora.safetensors")
    return tmp_path / "consolidated.safetensors", tmp_path / "run" / "lora.safetensors", factors


def mistral_merged(factors, scale, dtype):
    changed = {f"{WQ}.weight": plus(MISTRAL[f"{WQ}.weight"], factors, scale, dtype), NORM: factors[NORM]}
    return {name: tensor.to(dtype) for name, tensor in (MISTRAL | changed).items()}


def test_mistral_scaling_comes_from_the_argument_or_params_and_is_never_guessed(mistral):
    base, adapter, factors = mistral
    with pytest.raises(RefusedError, match=r"scale is unknown.*--lora-scaling.*default is 2\.0"):
        Checkpoint.open(base).lora_merge(adapter)
    adapter.with_name("params.json").write_text(json.dumps({"dim": 8, "lora": {"rank": 2, "scaling": 0.75}}))
    for source, scaling in ((adapter, None), (adapter.parent, None), (adapter, 3)):
        found = computed(Checkpoint.open(base).lora_merge(source, scaling=scaling, rounding="nearest"))
        assert_same_bits(found, mistral_merged(factors, scaling or 0.75, torch.bfloat16))


@pytest.mark.parametrize("container", ["safetensors", "pt"])
def test_the_example_writes_one_file_in_the_adapters_dtype(mistral, tmp_path, container):
    base, adapter, factors = mistral
    if container == "pt":
        torch.save(MISTRAL, base := tmp_path / "consolidated.00.pth")
        torch.save(factors, adapter := tmp_path / "lora.pt")
    out = tmp_path / "merged.safetensors"
    flags = ["--initial_model_ckpt", base, "--lora_ckpt", adapter, "--dump_ckpt", out, "--scaling", 1.5]
    measure([sys.executable, ROOT / "docs" / "examples" / "merge_lora.py", *flags])
    assert_same_bits(
        read_tensors(out), computed(Checkpoint.open(base).lora_merge(adapter, scaling=1.5, dtype="float16"))
    )
    torch.testing.assert_close(read_tensors(out), mistral_merged(factors, 1.5, torch.float16), rtol=2**-10, atol=2**-24)


ATTENTION, CLIP = "down_blocks.0.attentions.0.transformer_blocks.0.attn1", "encoder.layers.0.self_attn.q_proj"
PIPELINE = {
    "unet": {
        f"{ATTENTION}.to_q.weight": weights(8, 8),
        f"{ATTENTION}.to_out.0.weight": weights(8, 8, seed=1),
        "mid_block.proj_in.weight": weights(8, 4, 1, 1),
        "mid_block.proj_out.weight": weights(8, 4),
        "mid_block.resnets.0.conv1.weight": weights(8, 4, 3, 3),
    },
    "text_encoder": {f"text_model.{CLIP}.weight": weights(8, 8, seed=2)},
    "text_encoder_2": {f"{CLIP}.weight": weights(8, 8, seed=3)},
}


@pytest.fixture
def pipeline(tmp_path):
    for folder, tensors in PIPELINE.items():
        write_checkpoint(tmp_path / "pipeline" / folder, tensors, {})
    (tmp_path / "pipeline" / "model_index.json").write_text("{}")
    return Checkpoint.open(tmp_path / "pipeline")


def assert_lands(base, tmp_path, updates, metadata=None):
    """`updates` gives each weight that is to change its factors and scale."""
    file = tmp_path / "pytorch_lora_weights.safetensors"
    save_file({key: value for factors, _ in updates.values() for key, value in factors.items()}, file, metadata)
    before = computed(base)
    expected = {name: plus(before[name], factors, scale) for name, (factors, scale) in updates.items()}
    assert_same_bits(computed(base.lora_merge(file, rounding="nearest")), before | expected)


def kohya(module, columns, alpha=None, kernel=None):
    name = module.replace(".", "_")
    factors = pair(name, 8, columns, names=KOHYA, seed=len(name))
    if kernel:
        down, up = factors
        factors = {down: factors[down].reshape(2, -1, kernel, kernel), up: factors[up].reshape(8, 2, 1, 1)}
    return factors | ({} if alpha is None else {f"{name}.alpha": alpha}), 1 if alpha is None else float(alpha) / 2


def test_kohya_reaches_each_component(pipeline, tmp_path):
    updates = {
        f"unet/{ATTENTION}.to_out.0.weight": kohya(f"lora_unet.{ATTENTION}.to_out.0", 8, torch.tensor(1)),
        "unet/mid_block.proj_in.weight": kohya("lora_unet.mid_block.proj_in", 4),
        "unet/mid_block.proj_out.weight": kohya("lora_unet.mid_block.proj_out", 4, kernel=1),
        "unet/mid_block.resnets.0.conv1.weight": kohya("lora_unet.mid_block.resnets.0.conv1", 36, kernel=3),
        f"text_encoder/text_model.{CLIP}.weight": kohya(f"lora_te1.text_model.{CLIP}", 8, torch.tensor(8.0).half()),
        f"text_encoder_2/{CLIP}.weight": kohya(f"lora_te2.text_model.{CLIP}", 8, torch.tensor(0.5).bfloat16()),
    }
    assert_lands(pipeline, tmp_path, updates)
    unet = Checkpoint.open(tmp_path / "pipeline", subfolder="unet")
    with pytest.raises(RefusedError, match="needs a component text_encoder"):
        unet.lora_merge(tmp_path / "pytorch_lora_weights.safetensors")
    unet.lora_merge(Checkpoint.open(tmp_path / "pytorch_lora_weights.safetensors").select("lora_unet_*"))


def test_kohya_onto_a_single_file(tmp_path):
    unet, text = "model.diffusion_model.input_blocks.1.1.proj_in", f"cond_stage_model.transformer.text_model.{CLIP}"
    base = write_checkpoint(tmp_path / "base", {f"{unet}.weight": weights(8, 4), f"{text}.weight": weights(8, 8)})
    updates = {
        f"{unet}.weight": kohya("lora_unet.input_blocks.1.1.proj_in", 4),
        f"{text}.weight": kohya(f"lora_te.text_model.{CLIP}", 8),
    }
    assert_lands(Checkpoint.open(base), tmp_path, updates)


@pytest.mark.parametrize(
    ("module", "names", "weight"),
    [
        (f"unet.{ATTENTION}.to_q", ("lora_A", "lora_B"), f"unet/{ATTENTION}.to_q"),
        (f"unet.{ATTENTION}.to_q", ("lora.down", "lora.up"), f"unet/{ATTENTION}.to_q"),
        (f"{ATTENTION}.processor.to_out_lora", ("down", "up"), f"unet/{ATTENTION}.to_out.0"),
        (f"diffusion_model.{ATTENTION}.to_q", KOHYA, f"unet/{ATTENTION}.to_q"),
        (
            f"text_encoder_2.text_model.{CLIP}",
            ("lora_linear_layer.down", "lora_linear_layer.up"),
            f"text_encoder_2/{CLIP}",
        ),
    ],
)
def test_the_spellings_of_diffusers(pipeline, tmp_path, module, names, weight):
    assert_lands(pipeline, tmp_path, {f"{weight}.weight": (pair(module, 8, 8, names=names), 1)})


def test_a_config_in_the_header_holds_for_its_component(pipeline, tmp_path):
    config = {"unet.r": 2, "unet.lora_alpha": 8, "unet.alpha_pattern": {"to_out.0": 1}}
    config |= {"text_encoder.r": 2, "text_encoder.lora_alpha": 6}
    updates = {
        f"unet/{ATTENTION}.to_q.weight": (pair(f"unet.{ATTENTION}.to_q", 8, 8), 4),
        f"unet/{ATTENTION}.to_out.0.weight": (pair(f"unet.{ATTENTION}.to_out.0", 8, 8), 0.5),
        f"text_encoder/text_model.{CLIP}.weight": (pair(f"text_encoder.text_model.{CLIP}", 8, 8), 3),
    }
    assert_lands(pipeline, tmp_path, updates, {"lora_adapter_metadata": json.dumps(config)})


def test_keys_without_a_component_must_fit_just_one(pipeline, tmp_path):
    plan = pipeline.lora_merge(write_adapter(tmp_path / "a", pair(f"{PREFIX}{ATTENTION}.to_q", 8, 8))).explain()
    assert [key for key, fate in plan.tensors.items() if fate != "copied"] == [f"unet/{ATTENTION}.to_q.weight"]
    with pytest.raises(RefusedError, match="fits each of text_encoder, text_encoder_2"):
        pipeline.lora_merge(write_adapter(tmp_path / "b", pair(PREFIX + CLIP, 8, 8)))


EXPERTS = "model.layers.0.mlp.experts"


def stacks(tmp_path, model_type, inputs_first, width=6):
    shapes = {"gate_up_proj": (3, 2 * width, 8), "down_proj": (3, 8, width)}
    tensors = {f"{EXPERTS}.{name}": weights(*shape) for name, shape in shapes.items()}
    tensors[f"{EXPERTS}.gate_up_proj"][:, 0] = -0.0
    stored = {name: (stack.mT if inputs_first else stack).contiguous() for name, stack in tensors.items()}
    return Checkpoint.open(write_checkpoint(tmp_path / "base", stored, {"model_type": model_type})), tensors


def outputs_first(checkpoint, inputs_first):
    return {name: stack.mT if inputs_first else stack for name, stack in computed(checkpoint).items()}


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize(
    ("model_type", "inputs_first", "up"),
    [("mixtral", False, slice(6, 12)), ("qwen3_vl_moe", True, slice(6, 12)), ("gpt_oss", True, slice(1, 12, 2))],
)
def test_an_up_only_adapter_changes_only_the_up_half(tmp_path, model_type, inputs_first, up, stacked):
    base, expected = stacks(tmp_path, model_type, inputs_first)
    pairs = {expert: pair(f"{PREFIX}{EXPERTS}.{expert}.w3", 6, 8, seed=expert) for expert in (0, 2)}
    factors = pairs[0] | pairs[2]
    if stacked:  # All experts share A.
        down, ups = weights(1, 2, 8, scale=0.2), weights(3, 6, 2, scale=0.2)
        pairs = {expert: {"A": down[0], "B": ups[expert]} for expert in range(3)}
        factors = {f"{EXPERTS}.up_proj.lora_A.weight": down, f"{EXPERTS}.up_proj.lora_B.weight": ups}
    for expert, one in pairs.items():
        half = expected[f"{EXPERTS}.gate_up_proj"][expert, up]
        half.copy_(plus(half, one, 2))
    assert_same_bits(
        outputs_first(base.lora_merge(write_adapter(tmp_path / "a", factors), rounding="nearest"), inputs_first),
        expected,
    )


@pytest.mark.parametrize(
    ("model_type", "version", "width", "swapped"),
    [
        ("mixtral", "0.18.1", 6, True),
        ("mixtral", "0.18.1", 8, True),
        ("mixtral", "0.19.0", 8, True),
        ("mixtral", "0.19.1", 8, False),
        ("gpt_oss", None, 8, False),
        ("gpt_oss", "0.19.0", 8, True),
    ],
)
def test_older_peft_took_the_axes_of_a_stack_in_another_order(tmp_path, model_type, version, width, swapped):
    base, expected = stacks(tmp_path, model_type, model_type == "gpt_oss", width)
    factors = pair(PREFIX + EXPERTS, *((width, 8) if swapped else (8, width)), rank=6)
    adapter = write_adapter(tmp_path / "a", factors, target_parameters=["experts.down_proj"], peft_version=version)
    down, up = factors.values()
    for expert, matrix in enumerate(expected[f"{EXPERTS}.down_proj"]):
        delta = product({"A": down[2 * expert : 2 * expert + 2], "B": up[:, expert::3]})
        matrix.copy_(matrix.float() + 2 * (delta.T if swapped else delta))
    assert_same_bits(outputs_first(base.lora_merge(adapter, rounding="nearest"), model_type == "gpt_oss"), expected)


@pytest.mark.parametrize("kind", ["mixtral", "fused-mixtral"])
def test_an_adapter_for_each_expert_gives_the_logits_that_peft_converts_it_to(tiny, tmp_path, kind):
    from peft import PeftModel

    from tests.support import load_model, logits

    single = {name: weight for name, weight in read_tensors(tiny("mixtral")).items() if ".experts." in name}
    factors = {}
    for seed, (name, weight) in enumerate(single.items()):
        factors |= pair(PREFIX + name.removesuffix(".weight"), *weight.shape, seed=seed, dtype=torch.float32)
    adapter = write_adapter(tmp_path / "adapter", factors, target_modules=["w1", "w2", "w3"])
    expected = logits(PeftModel.from_pretrained(load_model(tiny(kind)), adapter))
    assert (expected - logits(load_model(tiny(kind)))).abs().max() > 0.01
    Checkpoint.open(tiny(kind)).lora_merge(adapter).save(tmp_path / "merged")
    torch.testing.assert_close(logits(load_model(tmp_path / "merged")), expected, atol=1e-4, rtol=0)
