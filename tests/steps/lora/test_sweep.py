"""A sample of the sweep, and other adapters for weights that transformers renames, splits or joins as it loads."""

import pytest
import torch

from lazyckpt import Checkpoint, RefusedError
from tests.steps.lora.by_hand import PREFIX, pair, plus, write_adapter
from tests.steps.lora.peft_models import train
from tests.steps.lora.sweep import EXACT, NO_TARGETS, judge, results_for
from tests.support import assert_same_bits, computed, read_tensors, weights, write_checkpoint
from tools.transformers_loading import load, save_tiny
from tools.transformers_models import outputs_of

# The outcome for the adapter on fused experts.
SAMPLE = {
    "mllama": NO_TARGETS,  # Its vision layers are named as its language model's are.
    "vit": NO_TARGETS,  # Every layer is renamed.
    "nomic_bert": NO_TARGETS,  # Query, key and value are split.
    "kimi_k25": EXACT,  # They are also permuted.
    "granitemoe": EXACT,  # The stacks are renamed.
}


@pytest.mark.parametrize("model_type", SAMPLE)
def test_pefts_own_adapter_merges_exactly(tmp_path, model_type):
    results = results_for(model_type, tmp_path)
    assert results == {"linear": (EXACT, ""), "experts": (SAMPLE[model_type], "")}


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("nomic_bert", {"target_modules": ["v_proj"], "use_dora": True}),
        ("nomic_bert", {"target_modules": ["q_proj"], "modules_to_save": ["k_proj"]}),
        ("kimi_k25", {"target_modules": ["k_proj"], "bias": "all"}),
        ("kimi_k25", {"target_modules": ["q_proj"], "lora_bias": True}),
    ],
    ids=str,
)
def test_variants_on_part_of_a_stored_tensor(tmp_path, model_type, options):
    base = save_tiny(model_type, tmp_path / "base")
    model, _ = load(base, dtype=torch.float32)
    wrapped = train(model, tmp_path / "adapter", spread=0.02, **options)
    expected = outputs_of(model)
    assert judge(base, tmp_path / "adapter", wrapped.merge_and_unload(), expected) == (EXACT, "")


FUSED = "model.layers.0.attention.query_key_value.weight"
ROWS = {"q_proj": slice(0, 64), "k_proj": slice(64, 80), "v_proj": slice(80, 96)}


def grouped_query_base(tmp_path):
    return Checkpoint.open(write_checkpoint(tmp_path / "base", {FUSED: weights(96, 32)}, {"model_type": "sarvam_moe"}))


def factors_for(leaf, rows):
    return pair(f"{PREFIX}model.layers.0.self_attn.{leaf}", rows, 32, seed=ord(leaf[0]))


@pytest.mark.parametrize("leaves", ["q", "k", "v", "qk", "qv", "kv", "qkv"])
def test_parts_of_unequal_size_are_found_from_the_adapters_shapes(tmp_path, leaves):
    expected = weights(96, 32)
    tensors = {}
    for leaf, rows in ROWS.items():
        if leaf[0] in leaves:
            factors = factors_for(leaf, rows.stop - rows.start)
            expected[rows] = plus(expected[rows], factors, 2)
            tensors |= factors
    merged = grouped_query_base(tmp_path).lora_merge(write_adapter(tmp_path / "adapter", tensors), rounding="nearest")
    assert_same_bits(computed(merged), {FUSED: expected})
    assert set(merged.explain().to_dict()["steps"][0]["other_inputs"].values()) == {f"merged into {FUSED}"}


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (factors_for("q_proj", 64) | factors_for("k_proj", 20), "has 96 rows, but"),
        (factors_for("k_proj", 48), "has 96 rows, but"),
        (factors_for("q_proj", 64) | pair(PREFIX + FUSED.removesuffix(".weight"), 96, 32), "both under that name"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_parts_that_do_not_add_up_are_refused(tmp_path, tensors, message):
    with pytest.raises(RefusedError, match=message):
        grouped_query_base(tmp_path).lora_merge(write_adapter(tmp_path / "adapter", tensors))


def test_part_of_a_quantized_tensor(tmp_path):
    grouped_query_base(tmp_path).quantize("fp8", include="*").save(tmp_path / "fp8")
    base = Checkpoint.open(tmp_path / "fp8")
    adapter = write_adapter(tmp_path / "adapter", factors_for("v_proj", 16))
    base.lora_merge(adapter, rounding="nearest").save(tmp_path / "out")
    expected = base.dequantize().lora_merge(adapter, rounding="nearest").quantize("fp8", include="*")
    assert_same_bits(read_tensors(tmp_path / "out"), computed(expected))


def test_an_update_for_two_joined_tensors_is_shared_out(tmp_path):
    layer = "language_model.model.layers.0.mlp"
    gate, up = weights(8, 4), weights(8, 4, seed=1)
    tensors = {f"{layer}.up_proj.weight": up, f"{layer}.gate_proj.weight": gate}
    base = Checkpoint.open(write_checkpoint(tmp_path / "base", tensors, {"model_type": "minimax_m3_vl"}))
    factors = pair(f"{PREFIX}model.language_model.layers.0.mlp.gate_up_proj", 16, 4)
    gate, up = plus(torch.cat([gate, up]), factors, 2).chunk(2)
    found = computed(base.lora_merge(write_adapter(tmp_path / "adapter", factors), rounding="nearest"))
    assert_same_bits(found, {f"{layer}.gate_proj.weight": gate, f"{layer}.up_proj.weight": up})


def test_a_conversion_that_the_table_does_not_describe_is_refused(tmp_path):
    tensors = {"model.layers.0.feed_forward.shared_up_proj": weights(8, 8)}
    base = Checkpoint.open(write_checkpoint(tmp_path / "base", tensors, {"model_type": "ergo"}))
    adapter = write_adapter(tmp_path / "adapter", pair(f"{PREFIX}model.layers.0.mlp.shared_experts.up_proj", 8, 8))
    with pytest.raises(RefusedError, match=r"makes it of \S+shared_up_proj, in a way that lazyckpt cannot undo"):
        base.lora_merge(adapter)
