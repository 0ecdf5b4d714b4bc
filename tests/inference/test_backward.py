"""The backward pass by layers, against autograd on transformers' whole model."""

import pytest
import torch
from safetensors import safe_open

from lazyckpt import Checkpoint
from lazyckpt.inference.backward import logit_gradients
from lazyckpt.model.origins import Origin
from tests.inference.support import random_ids, saved
from tests.support import read_tensors

IDS = random_ids(6, 24)
# Gemma 3n and Gemma 4 pass keys on to later layers, and give each layer an embedding of its own.
USUAL = ["llama", "gpt2", "gemma2", "gemma4_text", "qwen3_moe", "deepseek_v3", "qwen3_next", "phi3", "gpt_neox", "opt"]
OTHERS = [
    "gemma3n_text",
    "mamba2",
    "jamba",
    "falcon",
    "bloom",
    "olmo2",
    "cohere2",
    "lfm2",
    "granitemoehybrid",
    "gemma3",
]


def whole_models_sensitivities(folder):
    """By each linear layer's weight: the two vectors of a calibration, from hooks on the whole model."""
    from transformers import AutoModelForCausalLM
    from transformers.pytorch_utils import Conv1D

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    sums = {}

    def watch(name, weight, inputs, outputs):
        def add(gradients):
            squares, row_squares = gradients.flatten(0, -2).square(), weight.detach().square().mean(1)
            own = sums.setdefault(name, [0, 0])
            own[0] = own[0] + squares.sum(0) * row_squares
            own[1] = own[1] + (squares @ row_squares) @ inputs.detach().flatten(0, -2).square()

        outputs.register_hook(add)

    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear | Conv1D):
            weight = module.weight.T if isinstance(module, Conv1D) else module.weight
            module.register_forward_hook(lambda _, given, made, known=(name, weight): watch(*known, given[0], made))
    logits = model(torch.tensor(IDS), use_cache=False).logits.flatten(0, 1)
    logits.backward(logit_gradients(logits.detach(), 0))
    return {name: (outputs / len(logits), inputs / outputs.sum()) for name, (outputs, inputs) in sums.items()}


@pytest.mark.parametrize("architecture", [*USUAL, *(pytest.param(name, marks=pytest.mark.sweep) for name in OTHERS)])
def test_the_gradients_by_layer_are_those_of_the_whole_model(tiny, tmp_path, architecture, monkeypatch):
    monkeypatch.setattr("lazyckpt.inference.weights._is_quick_in_bfloat16", lambda device: False)
    monkeypatch.setattr("lazyckpt.inference.stream._WORTH_STASHING", 1024)
    source = Checkpoint.open(tiny(architecture))
    found = read_tensors(saved(source.calibrate(IDS), tmp_path / "c.safetensors"))
    by_ending = {
        name.rsplit(".", 2)[0].partition("layers.")[2] or name: name
        for name in found
        if "sensitivity" in name and "vision" not in name
    }
    compared = 0
    for module, vectors in whole_models_sensitivities(tiny(architecture)).items():
        name = by_ending.get(module.partition("layers.")[2] or f"{module}.weight.sensitivity")
        if name and vectors[1].any() and vectors[0].any():
            ours = torch.split(found[name], [len(vector) for vector in vectors])
            for one, expected in zip(ours, vectors, strict=True):
                assert (one - expected).norm() < 1e-3 * expected.norm(), module
            compared += 1
    assert compared >= 6


def test_the_random_gradients_have_the_curvature_of_the_kl_divergence():
    logits = torch.tensor([2.0, 0.5, 0.0, -1.0, -torch.inf])
    gradients = logit_gradients(logits.expand(50_000, -1), 7)
    p = logits.softmax(0)
    assert torch.allclose(gradients.T @ gradients / len(gradients), p.diag() - p.outer(p), atol=4e-3)


@pytest.mark.parametrize(
    ("architecture", "pattern"),
    [
        ("llama", "embed_tokens"),
        ("llama", "lm_head"),
        ("llama", "up_proj"),
        ("gemma2", "embed_tokens"),  # It is the head too.
        ("gpt2", "mlp.c_proj.weight"),
        ("qwen3_moe", r"re:layers\.3\..*up_proj"),  # Noise before a router would change its choices.
        ("llama4", r"re:layers\.3\..*experts\.gate_up_proj"),
    ],
)
def test_a_sensitivity_predicts_the_kl_of_noise_in_that_matrix(tiny, tmp_path, architecture, pattern):
    source = Checkpoint.open(tiny(architecture)).cast("float32")
    ids = random_ids(16, 32)
    found = read_tensors(saved(source.calibrate(ids), tmp_path / "c.safetensors"))
    component = source._model.root
    noisy, predicted = {}, 0.0
    for seed, name in enumerate(source.select(pattern)):
        weight = source[name].torch()
        noise = torch.randn(weight.shape, generator=torch.Generator().manual_seed(seed))
        noisy[name] = weight + 0.1 * weight.std() * noise
        for matrix, (rows, _) in Origin.of(component, component.dense[name]).shapes.items():
            shares, inputs = torch.tensor_split(found[f"{matrix}.sensitivity"], [rows])
            predicted += 0.5 * 0.1**2 * float(shares.sum() * inputs.sum())
    # The prediction leaves out that one error acts on several tokens at once.
    assert 0.7 < source.with_tensors(noisy).evaluate(source, ids).kl / predicted < 2


def test_a_model_without_a_head_is_calibrated_without_sensitivities(tiny, tmp_path):
    source = Checkpoint.open(tiny("llama")).drop("lm_head").with_config({"architectures": ["LlamaModel"]})
    with safe_open(saved(source.calibrate(IDS), tmp_path / "c.safetensors"), "pt") as file:
        assert file.metadata()["lazyckpt.calibration"] == "1"
    assert source.fake_quantize("int4", method="gptq", calibration=IDS).verify(source, max_error=0.3)
