"""SmolLM2 and GPT-2, with adapters that PEFT saved. `benchmarks.lora_variants` runs every variant on them."""

import torch

from lazyckpt import Checkpoint
from tests.lora.peft_models import assert_merges, train
from tests.support import load_model


def test_plain_merges_equal_merge_and_unload(smollm, tmp_path):
    model = load_model(smollm, dtype=torch.bfloat16)
    before = {name: weight.clone() for name, weight in model.state_dict().items() if "_proj" in name}
    wrapped = train(model, tmp_path / "adapter", spread=0.02, r=16, lora_alpha=24, target_modules="all-linear")
    merged, expected = Checkpoint.open(smollm).lora_merge(tmp_path / "adapter"), wrapped.merge_and_unload().state_dict()
    differing = 0
    for name, weight in before.items():
        found = merged[name].torch()
        places = found != expected[name]
        differing += int(places.sum())
        old, ours, theirs = (tensor[places].float() for tensor in (weight, found, expected[name]))
        largest = torch.stack([old, theirs - old, theirs]).abs().amax(0)
        assert ((ours - theirs).abs() <= 2.0 ** (largest.log2().floor() - 7)).all(), name
    total = sum(weight.numel() for weight in before.values())
    print(f"{differing} of {total} elements differ")
    assert differing <= total / 10_000


def test_smollm_with_dora_patterns_and_an_adapted_embedding(smollm, tmp_path):
    options = {"use_dora": True, "use_rslora": True, "rank_pattern": {"down_proj": 4}, "modules_to_save": ["norm"]}
    targets = ["q_proj", "down_proj", "embed_tokens"]
    assert_merges(smollm, tmp_path, spread=0.01, tolerance=2e-3, target_modules=targets, **options)


def test_gpt2_with_dora_on_square_conv1d_and_the_tied_head(gpt2, tmp_path):
    options = {"use_dora": True, "bias": "all", "target_modules": ["c_proj", "lm_head"]}
    assert_merges(gpt2, tmp_path, spread=0.01, tolerance=2e-3, **options)
