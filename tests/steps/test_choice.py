"""Which weights `quantize` takes, and in what scheme."""

import pytest

from lazyckpt import Checkpoint, LazyCkptWarning, RefusedError
from tests.support import weights, write_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::lazyckpt.LazyCkptWarning")

LANGUAGE = "language_model.model.layers.0.mlp.up_proj"
TOWER = "vision_tower.encoder.layers.0.mlp.fc1"
HEAD = "mtp.layers.0.mlp.up_proj"
NEXT_TOKEN = "language_model.model.layers.1.mlp.up_proj"


def opened(folder, shapes, config=None):
    tensors = {f"{module}.weight": weights(*shape) for module, shape in shapes.items()}
    return Checkpoint.open(write_checkpoint(folder, tensors, config))


def quantized_modules(checkpoint):
    return {name.partition(".weight_scale")[0] for name in checkpoint if ".weight_scale" in name}


@pytest.mark.parametrize(
    ("include", "expected"),
    [
        ("mlp", {LANGUAGE}),
        ("*", {LANGUAGE}),
        (r"re:layers\.\d+\.mlp", {LANGUAGE}),
        (["mlp", "vision_tower"], {LANGUAGE, TOWER}),
        ("re:(up_proj|vision_tower)", {LANGUAGE, TOWER}),
        ("re:(language_model|mtp)", {LANGUAGE, HEAD}),
        (r"re:model\.layers\.[01]", {LANGUAGE, NEXT_TOKEN}),
        ("fc1", {TOWER}),
    ],
)
def test_a_pattern_that_matches_the_language_model_reaches_only_what_else_it_names(tmp_path, include, expected):
    config = {"num_hidden_layers": 1, "num_nextn_predict_layers": 1}
    source = opened(tmp_path, dict.fromkeys((LANGUAGE, TOWER, HEAD, NEXT_TOKEN), (8, 32)), config)
    assert quantized_modules(source.quantize("fp8", include=include)) == expected


@pytest.mark.parametrize(("columns", "size"), [(256, 128), (576, 64), (96, 32)])
@pytest.mark.parametrize("format", ["int4", "int8"])
def test_the_default_group_is_the_largest_that_fits(tmp_path, format, columns, size):
    plan = opened(tmp_path, {"a": (8, 1536), "b": (8, columns)}).quantize(format).explain()
    assert plan.warnings == [] and plan.left_alone == {}
    assert plan.to_dict()["steps"][0]["options"]["group_size"] == size


def test_a_weight_that_no_usual_group_fits_does_not_shrink_the_others_groups(tmp_path):
    with pytest.warns(LazyCkptWarning, match=r"b\.weight, left dense"):
        quantized = opened(tmp_path, {"a": (8, 1536), "b": (8, 100)}).quantize("int4")
    assert quantized["a.weight_scale"].shape == (8, 12)


def test_the_demo_model_takes_int4_whole(smollm):
    plan = Checkpoint.open(smollm).quantize("int4").explain()
    assert plan.warnings == [] and list(plan.left_alone) == ["model.embed_tokens.weight"]


@pytest.mark.parametrize("alias", ["W4A16", "W4A16_ASYM", "W8A16", "FP8_DYNAMIC", "MXFP4A16", "NVFP4A16"])
def test_llmcompressors_names_mean_what_they_mean_there(llama, alias):
    from compressed_tensors.quantization import QuantizationScheme, preset_name_to_scheme

    (group,) = Checkpoint.open(llama).quantize(alias).config["quantization_config"]["config_groups"].values()
    ours = QuantizationScheme.model_validate(group)
    theirs = preset_name_to_scheme(alias, ["Linear"])
    for field in ("num_bits", "type", "strategy", "group_size", "symmetric"):
        assert getattr(ours.weights, field) == getattr(theirs.weights, field)
    assert (ours.input_activations is None) == (theirs.input_activations is None)


@pytest.mark.parametrize(("target", "expected"), [(None, {"o_proj"}), ("transformers", {"o_proj", "q_a_proj"})])
def test_a_joined_set_stays_whole_when_one_of_it_does_not_fit(tmp_path, target, expected):
    attention = "model.layers.0.self_attn"
    shapes = {"q_a_proj": (128, 128), "kv_a_proj_with_mqa": (576, 128), "o_proj": (128, 128)}
    source = opened(tmp_path, {f"{attention}.{leaf}": shapes[leaf] for leaf in shapes}, {"model_type": "deepseek_v3"})
    quantized = source.quantize("fp8-block", target=target)
    assert quantized_modules(quantized) == {f"{attention}.{leaf}" for leaf in expected}


def test_an_adapter_is_refused(tmp_path):
    factors = {"base_model.model.layers.0.q_proj.lora_A": (8, 32), "base_model.model.layers.0.q_proj.lora_B": (32, 8)}
    with pytest.raises(RefusedError, match=r"is an adapter.*lora_merge"):
        opened(tmp_path, factors).quantize("fp8")
