"""`verify` passes what each format honestly makes of a real model, and fails damage to it."""

import random

import pytest
import torch

from lazyckpt import Checkpoint
from tests.support import (
    STORED_FORMATS,
    computed,
    llama_tensors,
    read_config,
    read_tensors,
    weights,
    write_checkpoint,
)

pytestmark = pytest.mark.filterwarnings("ignore::lazyckpt.LazyCkptWarning")

# SmolLM2 is 576 wide, which blocks of 128 do not divide.
JOBS = [(name, {"block_size": 64} if name == "fp8-block" else {}) for name in STORED_FORMATS]
JOBS += [("int4", {"group_size": -1}), ("int4", {"asymmetric": True}), ("nf4", {"double_quant": True})]
SCALES = ("weight_scale", "weight_scale_inv", "weight.scale", "weight.absmax")


def double_a_scale(tensors, module, rng):
    scales = next(tensors[key] for ending in SCALES if (key := f"{module}.{ending}") in tensors).view(-1)
    if scales.dtype == torch.uint8:  # An exponent.
        scales[rng.randrange(len(scales))] += 1
        return
    index = rng.choice((scales.float() <= torch.finfo(scales.dtype).max / 2).nonzero().flatten().tolist())
    scales[index] = 2 * scales[index].float()


def zero_a_row(tensors, module, format, shape, rng):
    codes = tensors.get(f"{module}.weight_packed", tensors.get(f"{module}.weight"))
    zero = {"nf4": 0x77, "int4": 0x88, "int8": 0x80}.get(format, 0)
    codes.view(torch.uint8).view(shape[0], -1)[rng.randrange(shape[0])] = zero


@pytest.mark.parametrize(("format", "options"), JOBS)
def test_honest_output_of_a_real_model_passes(smollm, format, options):
    comparison = Checkpoint.open(smollm).quantize(format, **options).verify(smollm)
    assert (comparison.failures, comparison.warnings, comparison.identical) == ({}, [], 62)


@pytest.mark.parametrize(("format", "options"), JOBS[: len(STORED_FORMATS)])
def test_seeded_damage_to_a_real_model_fails_also_once_decoded(smollm, tmp_path, format, options):
    source = Checkpoint.open(smollm).select("layers.0", "layers.11")
    quantized = source.quantize(format, **options)
    tensors = {name: tensor.clone() for name, tensor in computed(quantized).items()}
    rng = random.Random(0)
    modules = rng.sample(sorted(name.removesuffix(".weight") for name in source if "_proj" in name), 6)
    for module in modules[:3]:
        double_a_scale(tensors, module, rng)
    for module in modules[3:]:
        zero_a_row(tensors, module, format, source[f"{module}.weight"].shape, rng)

    damaged = Checkpoint.open(write_checkpoint(tmp_path, tensors, quantized.config))
    expected = {f"{module}.weight" for module in modules}
    assert damaged.verify(source).failures.keys() == expected
    assert damaged.dequantize().verify(source).failures.keys() == expected


@pytest.mark.parametrize("format", STORED_FORMATS)
def test_two_swapped_experts_fail(tmp_path, format):
    tensors, config = llama_tensors(layers=1)
    tensors = {name: tensor for name, tensor in tensors.items() if ".mlp." not in name}
    # Under their usual name, nf4 leaves experts dense for transformers' sake.
    experts = "model.layers.0.block_sparse_moe." + ("plain_experts" if format == "nf4" else "experts")
    for seed in range(12):
        tensors[f"{experts}.{seed // 3}.w{seed % 3 + 1}.weight"] = weights(128, 128, seed=100 + seed)
    config |= {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"], "intermediate_size": 128}
    config["num_local_experts"] = 4
    source = write_checkpoint(tmp_path / "source", tensors, config)
    Checkpoint.open(source).quantize(format).save(tmp_path / "out", allow=["config-mismatch", "misread", "unloadable"])
    assert Checkpoint.open(tmp_path / "out").verify(source).identical == 5

    def swapped(name):
        return name.replace("experts.1.", "experts.2.") if "experts.1." in name else name.replace("ts.2.", "ts.1.")

    stored = {swapped(name): tensor for name, tensor in read_tensors(tmp_path / "out").items()}
    damaged = Checkpoint.open(write_checkpoint(tmp_path / "damaged", stored, read_config(tmp_path / "out")))
    assert damaged.verify(source).failures.keys() == {name for name in tensors if swapped(name) != name}


@pytest.mark.parametrize(("format", "options"), [("nf4", {}), ("nf4-nemo", {}), ("int4", {"group_size": -1})])
def test_rounding_along_either_axis_of_a_conv1d_weight_passes(gpt2, format, options):
    source = Checkpoint.open(gpt2).select("h.0", "h.11")
    assert source.fake_quantize(format, **options).verify(source).failures == {}


def gptq(weight, inputs):
    """Four bits in clipped groups of 64, where each column's error is handed on to the later ones."""
    hessian = inputs.T @ inputs
    hessian += 0.01 * hessian.diag().mean() * torch.eye(len(hessian))
    scales = (0.8 / 7.5 * weight.view(len(weight), -1, 64).abs().amax(-1)).repeat_interleave(64, dim=1)
    order = hessian.diag().argsort(descending=True)
    factor = torch.linalg.cholesky(torch.linalg.inv(hessian[order][:, order].double()), upper=True).float()
    columns = weight.T[order]
    for index, scale in enumerate(scales.T[order]):
        rounded = (columns[index] / scale).round().clamp(-8, 7) * scale
        error = (columns[index] - rounded) / factor[index, index]
        columns[index:] -= factor[index, index:, None] * error
    return columns[order.argsort()].T.contiguous()


def test_gptq_passes_with_more_error_than_the_usual_cosine_allows(smollm, tmp_path):
    source = Checkpoint.open(smollm).select("layers.0.self_attn")
    inputs = Checkpoint.open(smollm)["model.embed_tokens.weight"][300:600].torch().float()
    tensors = {name: gptq(tensor.float(), inputs).bfloat16() for name, tensor in computed(source).items()}
    comparison = Checkpoint.open(write_checkpoint(tmp_path, tensors)).verify(source)
    assert comparison.failures == {}
    assert min(metrics.cosine for metrics in comparison.tensors.values()) < 0.98
