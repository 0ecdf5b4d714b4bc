"""Adapters that PEFT saved, against PEFT's own unmerged forward pass."""

import pytest
import torch

from lazyckpt import Checkpoint, LazyCkptWarning, RefusedError
from tests.steps.lora.peft_models import assert_merges, train
from tests.steps.lora.variants import ATTENTION, COMMON, options_for
from tests.support import computed, load_model, logits, read_config, read_tensors, write_checkpoint

EXPERTS = ["mlp.experts.down_proj", "mlp.experts.gate_up_proj"]


@pytest.mark.parametrize("variant", COMMON)
@pytest.mark.parametrize("kind", ["llama", "tied", "gpt2", "mixtral", "qwen3-moe", "gpt-oss"])
def test_variant_gives_the_unmerged_logits(tiny, tmp_path, kind, variant):
    report = assert_merges(tiny(kind), tmp_path, **options_for(kind, COMMON[variant]))
    assert report.to_dict()["steps"][0]["other_inputs"].keys() == read_tensors(tmp_path / "adapter").keys()
    if kind in ("tied", "gpt2"):
        stays_tied = variant in ("plain", "rslora", "dora", "patterns", "bias", "tokens")
        assert read_config(tmp_path / "merged")["tie_word_embeddings"] is stays_tied
        assert ("lm_head.weight" in read_tensors(tmp_path / "merged")) is not stays_tied


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"lora_bias": True}),
        ("gpt2", {"lora_bias": True}),
        ("gpt-oss", {"lora_bias": True, "bias": "lora_only"}),
        ("llama", {"target_modules": "all-linear", "layers_to_transform": None}),
        ("llama", {"target_modules": [], "target_parameters": ["q_proj.weight"], "alpha_pattern": {"weight": 1}}),
        ("llama", {"trainable_token_indices": {"embed_tokens": [5, 10], "lm_head": [3]}}),
        ("tied", {"trainable_token_indices": {"embed_tokens": [5, 10], "lm_head": [3]}}),
        ("tied", {"trainable_token_indices": {"embed_tokens": [5, 10], "lm_head": [5, 10]}}),
        ("tied", {"trainable_token_indices": {"lm_head": [3]}}),
        ("tied", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True, "use_dora": True}),
        ("tied", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True, "alpha_pattern": {"lm_head": 1}}),
        ("tied", {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("tied", {"modules_to_save": ["lm_head"], "target_modules": ["embed_tokens"]}),
        ("tied", {"modules_to_save": ["embed_tokens"], "target_modules": ["lm_head"]}),
        *[("llama", {"init_lora_weights": start}) for start in ("gaussian", "orthogonal", "mica", "nora")],
        ("llama", {"velora_config": {"num_groups": 4}}),
        ("llama", {"monteclora_config": {"num_samples": 2}}),
    ],
    ids=str,
)
def test_rarer_options(tiny, tmp_path, kind, options):
    assert not assert_merges(tiny(kind), tmp_path, **options_for(kind, options)).warnings


@pytest.mark.parametrize(
    "options",
    [{"target_modules": ["embed_tokens"]}, {"modules_to_save": ["embed_tokens"]}, {"trainable_token_indices": [5]}],
    ids=str,
)
def test_ensure_weight_tying_keeps_the_model_tied(tiny, tmp_path, options):
    assert_merges(tiny("tied"), tmp_path, ensure_weight_tying=True, **options_for("tied", options))
    assert read_config(tmp_path / "merged")["tie_word_embeddings"]
    assert "lm_head.weight" not in read_tensors(tmp_path / "merged")


@pytest.mark.parametrize("variant", ["embedding", "head", "tokens", "saved-embedding"])
@pytest.mark.parametrize("same", [False, True])
def test_a_base_that_says_it_is_tied_and_stores_a_head(tiny, tmp_path, variant, same):
    tensors = read_tensors(tiny("tied"))
    embedding = tensors["model.embed_tokens.weight"]
    tensors["lm_head.weight"] = embedding.clone() if same else embedding.flip(0)
    base = write_checkpoint(tmp_path / "base", tensors, read_config(tiny("tied")))
    assert_merges(base, tmp_path, **options_for("tied", COMMON[variant]))


@pytest.mark.parametrize("size", [70, 91])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *[(kind, {}) for kind in ("llama", "tied", "gpt2", "mixtral", "qwen3-moe", "gpt-oss")],
        ("tied", {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("tied", {"modules_to_save": ["embed_tokens"]}),
        ("tied", {"modules_to_save": ["lm_head"]}),
        ("tied", {"target_modules": ["embed_tokens"]}),
        ("tied", {"target_modules": ["lm_head"]}),
        ("tied", {"trainable_token_indices": [5, 69]}),
        ("llama", {"trainable_token_indices": [5, 69]}),
    ],
    ids=str,
)
def test_resized_vocabulary(tiny, tmp_path, kind, options, size):
    with pytest.warns(LazyCkptWarning, match="tokenizer"):
        assert_merges(tiny(kind), tmp_path, vocabulary=size, **options_for(kind, options))
    assert read_config(tmp_path / "merged")["vocab_size"] == size


@pytest.mark.parametrize("targets", [EXPERTS, EXPERTS[:1], EXPERTS[1:]], ids=["both", "down", "gate-up"])
@pytest.mark.parametrize("kind", ["mixtral", "fused-mixtral", "square-mixtral", "qwen3-moe", "gpt-oss", "llama4"])
def test_three_experts_of_rank_two(tiny, tmp_path, kind, targets):
    targets = [name.removeprefix("mlp.") for name in targets]
    assert_merges(tiny(kind), tmp_path, target_modules=[], target_parameters=targets)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("mixtral", {"target_modules": ["w1", "w2", "w3", "gate"]}),
        ("mixtral", {"target_modules": "all-linear"}),
        ("qwen3-moe", {"target_modules": ["gate_proj", "up_proj", "down_proj"], "use_rslora": True}),
        ("gpt-oss", {"target_parameters": [*EXPERTS, "router.weight"], "rank_pattern": {"experts.down_proj": 4}}),
    ],
    ids=str,
)
def test_experts_among_other_targets(tiny, tmp_path, kind, options):
    assert_merges(tiny(kind), tmp_path, **options_for(kind, options))


@pytest.mark.parametrize("start", ["pissa", "pissa_niter_2", "olora"])
def test_an_adapter_that_rewrote_the_base_is_refused_until_converted(tiny, tmp_path, start):
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(
        load_model(tiny("llama")), LoraConfig(r=2, target_modules=ATTENTION, init_lora_weights=start)
    )
    model.save_pretrained(tmp_path / "raw")
    with pytest.raises(RefusedError, match="path_initial_model_for_weight_conversion"):
        Checkpoint.open(tiny("llama")).lora_merge(tmp_path / "raw")

    model.peft_config["default"].init_lora_weights = True
    model.save_pretrained(tmp_path / "initial")
    model.peft_config["default"].init_lora_weights = start
    with torch.no_grad():
        for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
            parameter.mul_(1.5)
    expected = logits(model.eval())
    model.save_pretrained(tmp_path / "plain", path_initial_model_for_weight_conversion=str(tmp_path / "initial"))
    Checkpoint.open(tiny("llama")).lora_merge(tmp_path / "plain").save(tmp_path / "merged")
    torch.testing.assert_close(logits(load_model(tmp_path / "merged")), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("dora", [False, True])
def test_convolutions(tmp_path, dora):
    torch.manual_seed(0)
    layers = {"one": torch.nn.Conv1d(3, 5, 3), "two": torch.nn.Conv2d(4, 6, (3, 2)), "three": torch.nn.Conv3d(2, 3, 2)}
    model = torch.nn.ModuleDict(layers | {"point": torch.nn.Conv2d(4, 4, 1)})
    base = write_checkpoint(tmp_path / "base", model.state_dict())
    wrapped = train(model, tmp_path / "adapter", target_modules=list(model), use_dora=dora)
    found = computed(Checkpoint.open(base).lora_merge(tmp_path / "adapter"))
    torch.testing.assert_close(found, dict(wrapped.merge_and_unload().state_dict()), atol=1e-6, rtol=0)


def test_a_grouped_convolution_is_refused(tmp_path):
    model = torch.nn.ModuleDict({"conv": torch.nn.Conv2d(4, 4, 3, groups=2)})
    base = write_checkpoint(tmp_path / "base", model.state_dict())
    train(model, tmp_path / "adapter", target_modules=["conv"])
    with pytest.raises(RefusedError, match="grouped convolution"):
        Checkpoint.open(base).lora_merge(tmp_path / "adapter")


def test_trainable_tokens_alone(tiny, tmp_path):
    from peft import TrainableTokensConfig, get_peft_model

    config = TrainableTokensConfig(target_modules=["embed_tokens"], token_indices=[15, 5], init_weights=False)
    model = get_peft_model(load_model(tiny("tied")), config)
    model.save_pretrained(tmp_path / "adapter")
    Checkpoint.open(tiny("tied")).lora_merge(tmp_path / "adapter").save(tmp_path / "merged")
    torch.testing.assert_close(logits(load_model(tmp_path / "merged")), logits(model.eval()), atol=1e-4, rtol=0)
