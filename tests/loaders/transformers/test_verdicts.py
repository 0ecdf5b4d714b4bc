"""Jobs and foreign checkpoints whose verdicts are compared with what transformers really does."""

import warnings

import pytest
import torch
import transformers

from lazyckpt import Checkpoint, LazyCkptWarning, RefusedError
from lazyckpt.loaders import Outcome
from tests.support import llama_tensors, read_config, read_tensors, write_checkpoint
from tools.transformers_loading import JOBS, load, observe

pytestmark = pytest.mark.filterwarnings("ignore::lazyckpt.LazyCkptWarning")


def verdict(folder):
    check = Checkpoint.open(folder).check(target="transformers")
    return check.loaders["transformers"], " ".join(check.causes["transformers"])


def assert_loads(checkpoint, folder):
    checkpoint.save(folder)
    assert observe(folder) == (Outcome.LOADS, "")
    assert verdict(folder)[0] == "loads"


def test_the_mixed_recipe_leaves_gemma_3s_tower_dense(tiny, tmp_path):
    mixed = Checkpoint.open(tiny("gemma3")).quantize("fp8", include="self_attn").quantize("nvfp4", include="mlp")
    assert "language_model.model.layers.0.mlp.up_proj.weight_packed" in mixed
    assert not [name for name in mixed if "vision" in name and "scale" in name]
    assert_loads(mixed, tmp_path / "out")


def test_a_tower_that_is_named_is_quantized_only_as_transformers_can_load_it(tiny, tmp_path):
    source = Checkpoint.open(tiny("gemma3"))
    with pytest.raises(RefusedError, match="transformers touches its weight"):
        source.quantize("int4", include="vision_tower.*.mlp")
    assert_loads(source.quantize("fp8", include="vision_tower.*.mlp"), tmp_path / "out")


@pytest.mark.parametrize(
    ("model_type", "format", "module"),
    [("deepseek_v4", "nf4", "attn.wo_a"), ("nomic_bert", "int4", "attn.Wqkv"), ("gpt_bigcode", "int4", "c_proj")],
)
def test_a_layer_that_transformers_cannot_hold_stays_dense(tiny, tmp_path, model_type, format, module):
    quantized = Checkpoint.open(tiny(model_type)).quantize(format, **JOBS[format])
    reasons = [why for name, why in quantized.explain().left_alone.items() if name.endswith(f"{module}.weight")]
    assert reasons and all(why.startswith("transformers") for why in reasons)
    assert_loads(quantized, tmp_path / "out")


def test_nf4_is_refused_where_every_layer_is_a_subclass(tiny):
    with pytest.raises(RefusedError, match="only plain linear layers"):
        Checkpoint.open(tiny("falcon")).quantize("nf4")


@pytest.mark.parametrize("model_type", ["deepseek_v4", "gpt_neox", "vit"])
@pytest.mark.parametrize("format", ["int4", "nf4"])
def test_dense_layers_are_listed_by_their_loaded_names_too(tiny, tmp_path, model_type, format):
    excluded = {"deepseek_v4": "layers.1.attn.wq_a", "gpt_neox": "layers.1.mlp", "vit": "layer.1.intermediate"}
    quantized = Checkpoint.open(tiny(model_type)).quantize(format, exclude=excluded[model_type], **JOBS[format])
    assert_loads(quantized, tmp_path / "out")


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_four_bit_floats_outside_bfloat16_are_warned_of_with_remedies_that_work(tiny, tmp_path, format, dtype):
    source = Checkpoint.open(tiny("llama", dtype))
    with pytest.warns(LazyCkptWarning, match=r"transformers decodes.*--cast bfloat16.*dtype=torch.bfloat16"):
        source.quantize(format).save(tmp_path / "out", allow="unloadable")
    assert observe(tmp_path / "out").outcome == verdict(tmp_path / "out")[0] == "fails"
    with pytest.raises(RefusedError, match="mixed dtypes"):
        source.quantize(format, target="transformers")
    assert observe(tmp_path / "out", dtype=torch.bfloat16).outcome is Outcome.LOADS
    assert_loads(source.cast("bfloat16").quantize(format, target="transformers"), tmp_path / "cast")


QUERY = "model.layers.2.self_attn.q_proj"
ONLY_MLP = {"targets": ["re:.*mlp.*"]}
# A format, a change to its quantization_config, and what the cause must name.
EDITS = {
    "fp8, head not ignored": ("fp8", {"ignore": []}, "lm_head"),
    "fp8, one layer ignored": ("fp8", {"ignore": ["lm_head", QUERY]}, QUERY),
    "fp8, narrow targets": ("fp8", ONLY_MLP, "self_attn"),
    "int4, head not ignored": ("int4", {"ignore": []}, "lm_head"),
    "int4, pattern ignored": ("int4", {"ignore": ["lm_head", r"re:.*layers\.3\."]}, "layers.3"),
    "nf4, head not skipped": ("nf4", {"llm_int8_skip_modules": []}, "lm_head"),
    "nf4, ending skipped": ("nf4", {"llm_int8_skip_modules": ["lm_head", "o_proj"]}, "o_proj"),
    "nf4, layer skipped": ("nf4", {"llm_int8_skip_modules": ["lm_head", "model.layers.1"]}, "layers.1"),
    "fp8, unknown method": ("fp8", {"quant_method": "modelopt"}, "modelopt"),
}


@pytest.fixture
def filled_memory():
    """transformers leaves a missing `weight_shape` uninitialised, and what it does then depends on the value."""
    was_on = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(mode=True)  # This also fills new tensors with a fixed value.
    yield
    torch.use_deterministic_algorithms(was_on)


@pytest.mark.parametrize("name", EDITS)
def test_a_config_is_evaluated_against_the_weights(tiny, tmp_path, name, filled_memory):
    format, change, culprit = EDITS[name]
    Checkpoint.open(tiny("llama")).quantize(format, **JOBS[format]).save(tmp_path / "sound")
    config = read_config(tmp_path / "sound")
    entry = config["quantization_config"]
    (entry["config_groups"]["group_0"] if change is ONLY_MLP else entry).update(change)
    folder = write_checkpoint(tmp_path / "edited", read_tensors(tmp_path / "sound"), config)
    outcome, cause = verdict(folder)
    assert outcome == observe(folder).outcome != "loads"
    assert culprit in cause


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "nomic_bert"])
def test_what_transformers_quantizes_itself_is_judged_as_it_loads(tiny, tmp_path, model_type):
    settings = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype="bfloat16")
    model, _ = load(tiny(model_type), quantization_config=settings)
    model.save_pretrained(tmp_path / "theirs", save_original_format=False)
    assert verdict(tmp_path / "theirs")[0] == observe(tmp_path / "theirs").outcome == "loads"


def test_quantized_weights_without_their_config_load_wrongly(tiny, tmp_path):
    Checkpoint.open(tiny("llama")).quantize("fp8").save(tmp_path / "sound")
    folder = write_checkpoint(tmp_path / "bare", read_tensors(tmp_path / "sound"), read_config(tiny("llama")))
    assert verdict(folder)[0] == observe(folder).outcome == "loads wrongly"


@pytest.mark.parametrize(
    "change", [{"model_type": "not_yet_invented"}, {"auto_map": {"AutoModelForCausalLM": "own.Model"}}]
)
def test_unknown_types_and_remote_code_are_unknown_and_quiet(tmp_path, change):
    tensors, config = llama_tensors()
    folder = write_checkpoint(tmp_path / "in", tensors, config | change)
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with warnings.catch_warnings():
        warnings.simplefilter("error", LazyCkptWarning)
        Checkpoint.open(folder).quantize("fp8").save(tmp_path / "out")
    assert verdict(tmp_path / "out")[0] == "unknown"
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("model_type", "format", "options", "said"),
    [
        ("qwen3_vl_moe", "fp8", {}, "only as stacks"),
        ("deepseek_v3", "fp8-block", {"block_size": 32}, "is not whole"),
    ],
)
def test_what_is_written_for_vllm_alone_is_judged_as_transformers_loads_it(
    tiny, tmp_path, model_type, format, options, said
):
    Checkpoint.open(tiny(model_type)).quantize(format, target="vllm", **options).save(tmp_path / "out")
    outcome, cause = verdict(tmp_path / "out")
    assert outcome == observe(tmp_path / "out").outcome != "loads"
    assert said in cause
