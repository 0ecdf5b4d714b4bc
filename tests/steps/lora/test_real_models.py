"""SmolLM2 and GPT-2, with adapters that PEFT saved."""

import shutil

import pytest
import torch

from lazyckpt import Checkpoint
from tests.steps.lora.peft_models import assert_merges, train
from tests.steps.lora.variants import COMMON, options_for
from tests.support import load_model


def test_plain_merges_equal_merge_and_unload(smollm, tmp_path):
    model = load_model(smollm, dtype=torch.bfloat16)
    before = {name: weight.clone() for name, weight in model.state_dict().items() if "_proj" in name}
    wrapped = train(model, tmp_path / "adapter", spread=0.02, r=16, lora_alpha=24, target_modules="all-linear")
    merged, expected = (
        Checkpoint.open(smollm).lora_merge(tmp_path / "adapter", rounding="nearest"),
        wrapped.merge_and_unload().state_dict(),
    )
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


EVERYTHING = {
    "smollm": {
        "target_modules": ["q_proj", "down_proj", "embed_tokens"],
        "use_dora": True,
        "use_rslora": True,
        "rank_pattern": {"down_proj": 4},
        "modules_to_save": ["input_layernorm"],
    },
    "gpt2": {"target_modules": ["c_proj", "lm_head"], "use_dora": True, "bias": "all"},
}
CASES = list(EVERYTHING.items())
CASES += [(kind, options_for(kind, variant)) for kind in EVERYTHING for variant in COMMON.values()]
CASES += [(kind, options_for(kind, {"vocabulary": 50300})) for kind in EVERYTHING]
CASES += [("gpt2", options_for("gpt2", {"lora_bias": True}))]


@pytest.mark.filterwarnings("ignore:The vocabulary was resized")
@pytest.mark.parametrize(("kind", "options"), CASES, ids=str)
def test_the_merged_model_gives_the_unmerged_logits(request, tmp_path, kind, options):
    assert_merges(request.getfixturevalue(kind), tmp_path, spread=0.02, tolerance=2e-3, **options)
    shutil.rmtree(tmp_path)
