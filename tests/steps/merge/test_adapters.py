"""Adapters merge into one whose delta is the combination of theirs. PEFT is the judge."""

import json
import warnings

import pytest
import torch
from peft import PeftModel
from safetensors.torch import save_file

from lazyckpt import Checkpoint, RefusedError
from lazyckpt.cli import main
from tests.steps.lora.by_hand import PAIR, PREFIX, pair, product, write_adapter
from tests.steps.lora.conftest import tiny  # noqa: F401
from tests.steps.lora.peft_models import train
from tests.support import computed, load_model, read_tensors, weights, write_checkpoint

EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
SAVED = {"modules_to_save": ["input_layernorm"], "trainable_token_indices": [3, 9]}
FAMILIES = {
    "ranks, scales and targets": (
        "llama",
        {"r": 3, "target_modules": ["q_proj", "down_proj"], "rank_pattern": {"layers.1.mlp.down_proj": 5}},
        {"r": 4, "use_rslora": True, "target_modules": r".*\.(q|v)_proj", "alpha_pattern": {"v_proj": 1}},
        {"target_modules": ["o_proj", "q_proj"], "layers_to_transform": [1]},
    ),
    "embeddings": (
        "llama",
        {"target_modules": ["embed_tokens"]},
        {"r": 5, "target_modules": ["embed_tokens", "k_proj"]},
    ),
    "conv1d": ("gpt2", {"target_modules": ["c_attn", "c_proj"]}, {"r": 5, "target_modules": ["c_proj"]}),
    "biases": ("llama", {"lora_bias": True}, {"r": 3, "lora_bias": True, "target_modules": ["q_proj", "k_proj"]}),
    "saved tensors": ("llama", SAVED, SAVED | {"r": 3}),
    "fused experts": ("qwen3-moe", EXPERTS, EXPERTS | {"r": 5, "target_modules": ["k_proj"]}),
}


def trained(base, folder, *settings):
    for number, options in enumerate(settings):
        train(
            load_model(base),
            folder / str(number),
            0.1 + number / 20,
            save_options={"save_embedding_layers": False},
            **options,
        )
    return [folder / str(number) for number in range(len(settings))]


def delta_by_peft(base, adapter):
    before = load_model(base).state_dict()
    with warnings.catch_warnings(record=True, action="always") as caught:
        after = PeftModel.from_pretrained(load_model(base), adapter).merge_and_unload().state_dict()
    assert not [warning for warning in caught if "missing" in str(warning.message)]
    return {name: after[name] - weight for name, weight in before.items()}


def assert_combines(base, merged, adapters, coefficients):
    """`coefficients` gives those of a parameter."""
    deltas = [delta_by_peft(base, adapter) for adapter in adapters]
    expected = {
        name: sum(factor * delta[name] for factor, delta in zip(coefficients(name), deltas, strict=True))
        for name in deltas[0]
    }
    assert max(delta.abs().max() for delta in expected.values()) > 0.01
    torch.testing.assert_close(delta_by_peft(base, merged), expected, atol=2e-6, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_delta_is_the_weighted_mean(tiny, tmp_path, family):  # noqa: F811
    kind, *settings = FAMILIES[family]
    first, *others = adapters = trained(tiny(kind), tmp_path, *settings)
    shares = [1, 3, -2][: len(adapters)]
    merged = Checkpoint.open(first).merge(*others, weights=shares)
    merged.save(tmp_path / "out")
    assert_combines(tiny(kind), tmp_path / "out", adapters, lambda name: [share / sum(shares) for share in shares])
    base = Checkpoint.open(tiny(kind))
    torch.testing.assert_close(computed(base.lora_merge(merged)), computed(base.lora_merge(tmp_path / "out")))


@pytest.mark.parametrize("base", [None, "the model", "an adapter"])
def test_task_arithmetic_adds_the_deltas_by_pattern(tiny, tmp_path, base):  # noqa: F811
    kind, *settings = FAMILIES["ranks, scales and targets"]
    adapters = trained(tiny(kind), tmp_path, *settings)
    flags = {None: [], "the model": ["--base", tiny(kind)], "an adapter": ["--base", adapters[2]]}[base]
    step = ["--merge", adapters[1], "--method", "task_arithmetic", "--weights", "mlp=2,0", "--weights", "0.5,1"]
    assert main(["convert", *map(str, [adapters[0], tmp_path / "out", *step, *flags])]) == 0

    def coefficients(name):
        own = [2, 0] if ".mlp." in name else [0.5, 1]
        return [*own, 1 - sum(own) if base == "an adapter" else 0]

    assert_combines(tiny(kind), tmp_path / "out", adapters, coefficients)


def test_kohyas_alphas_go_into_the_factors(tmp_path):
    expected = 0
    for rank, alpha in ((2, 1.0), (5, 20.0)):
        factors = pair("lora_unet_mid_proj", 8, 6, rank=rank, names=("lora_down", "lora_up"))
        expected += product(factors) * alpha / rank / 2
        save_file(factors | {"lora_unet_mid_proj.alpha": torch.tensor(alpha)}, tmp_path / f"{rank}.safetensors")
    Checkpoint.open(tmp_path / "2.safetensors").merge(tmp_path / "5.safetensors").save(tmp_path / "out.safetensors")
    merged = read_tensors(tmp_path / "out.safetensors")
    assert len(merged) == 2  # Without an alpha, the scale is 1.
    torch.testing.assert_close(product(dict(sorted(merged.items()))), expected)


Q = f"{PREFIX}model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("tensors", "config", "options", "message"),
    [
        (PAIR, {}, {"method": "slerp"}, "no factors of low rank.*--lora"),
        (PAIR, {}, {"method": "ties", "density": 0.5}, "no factors of low rank.*--lora"),
        (PAIR | {f"{Q}.lora_magnitude_vector": weights(128)}, {"use_dora": True}, {}, "DoRA.*--lora"),
        (PAIR | {f"{PREFIX}model.norm.weight": weights(128)}, {}, {}, "all must hold it.*--lora"),
        (PAIR, {"task_type": "SEQ_CLS"}, {}, "differ in task_type"),
        (PAIR, {"base_model_name_or_path": "org/other"}, {}, "different names.*--allow wrong-base"),
        (pair(Q, 128, 64), {}, {}, "weights of different shapes"),
        (pair("lora_unet_a", 8, 8, names=("lora_down", "lora_up")), {}, {}, "different layouts"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_no_adapter_can_hold_is_refused(tmp_path, tensors, config, options, message):
    first = Checkpoint.open(write_adapter(tmp_path / "first", PAIR, base_model_name_or_path="org/base"))
    with pytest.raises(RefusedError, match=message):
        first.merge(write_adapter(tmp_path / "second", tensors, **config), **options).explain()


def test_an_adapter_is_not_merged_with_a_model(tmp_path):
    model = write_checkpoint(tmp_path / "model", {"a.weight": weights(4, 4)})
    with pytest.raises(RefusedError, match="only one is an adapter"):
        Checkpoint.open(model).merge(write_adapter(tmp_path / "adapter", PAIR))


def test_trained_weights_in_a_second_file_are_not_dropped(tmp_path):
    second = write_adapter(tmp_path / "second", PAIR)
    torch.save({"model.norm.weight": weights(128)}, second / "non_lora_trainables.bin")
    with pytest.raises(RefusedError, match=r"non_lora_trainables\.bin.*--allow unused-weights"):
        Checkpoint.open(write_adapter(tmp_path / "first", PAIR)).merge(second).explain()


def test_an_adapter_that_is_named_by_its_file_brings_its_config(tmp_path):
    file = write_adapter(tmp_path / "adapter", PAIR) / "adapter_model.safetensors"
    Checkpoint.open(file).merge(file).save(tmp_path / "out")
    config = json.loads((tmp_path / "out" / "adapter_config.json").read_text())
    assert config["r"] == config["lora_alpha"] == 4
    torch.testing.assert_close(product(dict(sorted(read_tensors(tmp_path / "out").items()))), 2 * product(PAIR))
