"""`strength` and `expert_order`."""

import json

import pytest
import torch

from lazyckpt import Checkpoint, LazyCkptWarning, RefusedError
from lazyckpt.cli import main
from tests.steps.lora.by_hand import PAIR, PREFIX, pair, plus, write_adapter
from tests.steps.lora.peft_models import train
from tests.support import assert_same_bits, computed, load_model, logits, read_tensors, weights, write_checkpoint

pytestmark = pytest.mark.filterwarnings("error::lazyckpt.LazyCkptWarning")

Q = "model.layers.0.self_attn.q_proj.weight"
EXPERTS = "model.layers.0.mlp.experts"
RANK_MAJOR = "rank_major"
GROUPED = "grouped_by_expert"


def recipe_of(folder):
    return json.loads((folder / "lazyckpt.json").read_text())["recipe"][0]


@pytest.mark.parametrize(
    ("flags", "scale"),
    [
        (["--lora-strength", "0.25"], 0.5),
        (["--lora-strength", "-1"], -2),
        (["--lora-strength=2", "--lora-scaling=3"], 6),
    ],
    ids=str,
)
def test_strength_multiplies_the_scale(llama, tmp_path, flags, scale):
    adapter = write_adapter(tmp_path / "adapter", PAIR)
    assert (
        main(["convert", str(llama), str(tmp_path / "out"), "--lora", str(adapter), "--rounding=nearest", *flags]) == 0
    )
    assert_same_bits(read_tensors(tmp_path / "out")[Q], plus(read_tensors(llama)[Q], PAIR, scale))
    assert recipe_of(tmp_path / "out")["strength"] in (0.25, -1, 2)


def test_strength_is_pefts_rescaling_of_modules_with_scales_of_their_own(tiny, tmp_path):
    from peft.helpers import rescale_adapter_scale

    options = {"target_modules": ["q_proj", "o_proj"], "use_rslora": True, "rank_pattern": {"o_proj": 5}}
    model = train(load_model(tiny("llama")), tmp_path / "adapter", **options)
    with rescale_adapter_scale(model, 0.3):
        expected = logits(model)
    Checkpoint.open(tiny("llama")).lora_merge(tmp_path / "adapter", strength=0.3).save(tmp_path / "out")
    torch.testing.assert_close(logits(load_model(tmp_path / "out")), expected, atol=1e-4, rtol=0)


def test_strength_does_not_pass_over_a_replacement_in_silence(llama, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", PAIR | {f"{PREFIX}model.norm.weight": weights(128)})
    merged = Checkpoint.open(llama).lora_merge(adapter, strength=0.5)
    with pytest.raises(RefusedError, match=r"apply in full: \S+model.norm.weight.*--allow partial-strength"):
        merged.save(tmp_path / "out")
    with pytest.warns(LazyCkptWarning, match="apply in full"):
        merged.save(tmp_path / "out", allow="partial-strength")
    assert_same_bits(read_tensors(tmp_path / "out")["model.norm.weight"], weights(128))


@pytest.mark.parametrize("strength", [float("nan"), float("inf"), "2", True, None, 2e38])
def test_strength_must_give_a_finite_scale(llama, tmp_path, strength):
    with pytest.raises(RefusedError, match="strength"):
        Checkpoint.open(llama).lora_merge(write_adapter(tmp_path / "adapter", PAIR), strength=strength)


class FusedExperts:
    """Three experts, and factors of rank two for each, whose products are exact."""

    def __init__(self, tmp_path):
        self.folder = tmp_path / "adapter"
        stacks = {"gate_up_proj": weights(3, 12, 8), "down_proj": weights(3, 8, 6)}
        self.factors = {}
        self.expected = {}
        for name, stack in stacks.items():
            _, rows, columns = stack.shape
            down = weights(3, 2, columns, seed=1, scale=2).round()
            up = weights(3, rows, 2, seed=2, scale=2).round()
            self.factors[name] = down, up
            self.expected[f"{EXPERTS}.{name}"] = (stack.float() + 2 * up.float() @ down.float()).bfloat16()
        tensors = {f"{EXPERTS}.{name}": stack for name, stack in stacks.items()}
        self.base = write_checkpoint(tmp_path / "base", tensors, {"model_type": "qwen3_moe"})

    def adapter(self, orders, **config):
        tensors = {}
        for (down, up), order, wrapper in zip(self.factors.values(), orders, (".base_layer", ""), strict=True):
            tensors[f"{PREFIX}{EXPERTS}{wrapper}.lora_A.weight"] = down.flatten(0, 1)
            axes = (1, 0, 2) if order == GROUPED else (1, 2, 0)
            tensors[f"{PREFIX}{EXPERTS}{wrapper}.lora_B.weight"] = up.permute(axes).flatten(1)
        return write_adapter(self.folder, tensors, target_parameters=list(self.factors), **config)

    def merged(self, orders, config, **options):
        return Checkpoint.open(self.base).lora_merge(self.adapter(orders, **config), **options, rounding="nearest")


@pytest.fixture
def experts(tmp_path):
    return FusedExperts(tmp_path)


BY_PARAMETER = {"lora_B_layout": RANK_MAJOR, "parameters": {"down_proj": {"lora_B_layout": GROUPED, "num_experts": 3}}}


@pytest.mark.parametrize(
    ("orders", "config", "options"),
    [
        ([RANK_MAJOR] * 2, {}, {}),
        ([RANK_MAJOR] * 2, {"lora_B_layout": RANK_MAJOR}, {}),
        ([GROUPED] * 2, {"lora_B_layout": GROUPED}, {}),
        ([GROUPED] * 2, {"lora_B_layout": GROUPED}, {"expert_order": GROUPED}),
        ([GROUPED] * 2, {"auto_mapping": {"unsloth_fixed": True}}, {"expert_order": GROUPED}),
        ([RANK_MAJOR, GROUPED], {"unsloth_fused_expert_lora": BY_PARAMETER}, {}),
        ([RANK_MAJOR, GROUPED], {"auto_mapping": {"unsloth_fused_expert_lora": BY_PARAMETER}}, {}),
    ],
    ids=str,
)
def test_each_expert_gets_its_own_delta(experts, orders, config, options):
    assert_same_bits(computed(experts.merged(orders, config, **options)), experts.expected)


def test_the_order_is_a_flag_and_is_recorded(experts, tmp_path):
    steps = ["--lora", str(experts.adapter([GROUPED] * 2)), "--lora-expert-order", GROUPED, "--rounding", "nearest"]
    assert main(["convert", str(experts.base), str(tmp_path / "out"), *steps]) == 0
    assert_same_bits(read_tensors(tmp_path / "out"), experts.expected)
    assert recipe_of(tmp_path / "out")["expert_order"] == GROUPED


def test_an_unsloth_adapter_without_the_record_is_refused(experts):
    with pytest.raises(RefusedError, match=r"Unsloth.*expert_order"):
        experts.merged([GROUPED] * 2, {"auto_mapping": {"unsloth_fixed": True}})


def test_without_a_config_the_order_must_be_given(experts):
    adapter = experts.adapter([GROUPED] * 2)
    (adapter / "adapter_config.json").unlink()
    with pytest.raises(RefusedError, match=r"has no adapter_config\.json.*expert_order"):
        Checkpoint.open(experts.base).lora_merge(adapter, scaling=2)
    merged = Checkpoint.open(experts.base).lora_merge(adapter, scaling=2, expert_order=GROUPED, rounding="nearest")
    assert_same_bits(computed(merged), experts.expected)


def test_an_unsloth_adapter_without_fused_experts_is_not(llama, tmp_path):
    factors = pair(PREFIX + Q.removesuffix(".weight"), 128, 128)
    adapter = write_adapter(tmp_path / "adapter", factors, auto_mapping={"unsloth_fixed": True})
    assert Checkpoint.open(llama).lora_merge(adapter).explain().warnings == []


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({"lora_B_layout": "spiral"}, {}, "expected lora_B_layout to be rank_major or grouped_by_expert"),
        ({"unsloth_fused_expert_lora": {"lora_A_layout": RANK_MAJOR}}, {}, "expected lora_A_layout"),
        ({}, {"expert_order": "grouped"}, "expert_order: expected rank_major or grouped_by_expert"),
        ({"lora_B_layout": GROUPED}, {"expert_order": RANK_MAJOR}, "records lora_B_layout grouped_by_expert"),
    ],
    ids=str,
)
def test_an_unknown_or_contradicted_order_is_refused(experts, config, options, message):
    with pytest.raises(RefusedError, match=message):
        experts.merged([GROUPED] * 2, config, **options)
