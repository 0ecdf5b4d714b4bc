"""mergekit's recipes give mergekit's results."""

import json
import random
from pathlib import Path

import pytest
import torch
import transformers
from mergekit import sparsify
from peft import LoraConfig, get_peft_model

from lazyckpt import Checkpoint, LazyCkptWarning
from lazyckpt.cli import main
from tests.steps.merge.recipe_judge import (
    METHODS,
    RandomRecipe,
    assert_equals_mergekit,
    by_mergekit,
    write_family,
    write_tuned,
    written,
)
from tests.storage.hub.conftest import hub  # noqa: F401
from tests.support import (
    assert_same_bits,
    computed,
    llama_tensors,
    load_model,
    read_config,
    read_tensors,
    weights,
)

pytestmark = pytest.mark.filterwarnings("ignore:The recipe's filter")


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("family"))


@pytest.fixture(scope="module")
def tied_family(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("tied"), tied=True)


def sliced(*sources, **parameters):
    return {"sources": [{"model": model, "layer_range": layers} for model, *layers in sources], **parameters}


@pytest.mark.parametrize("seed", [0, 1, 2, *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(3, 20))])
@pytest.mark.parametrize("method", METHODS)
def test_a_random_recipe_equals_mergekit(family, tied_family, tmp_path, method, seed):
    models = tied_family if seed % 3 == 2 else family
    assert_equals_mergekit(RandomRecipe(method, models, random.Random(f"{method} {seed}")).document, tmp_path)
    ours, theirs = read_config(tmp_path / "ours"), read_config(tmp_path / "theirs")
    assert ours == {key: theirs[key] for key in ours}


@pytest.mark.parametrize("types", [{}, {"dtype": "float16"}, {"dtype": "float32", "out_dtype": "bfloat16"}])
def test_the_usual_slerp_recipe_equals_mergekit_in_16_bits(tmp_path, types):
    base, other, *_ = write_family(tmp_path, torch.bfloat16)
    by_module = [{"filter": "self_attn", "value": [0.1, 0.6, 0.2, 1]}, {"filter": "mlp", "value": [0.9, 0.4, 0]}]
    recipe = {"merge_method": "slerp", "base_model": base, "slices": [sliced((other, 0, 4), (base, 0, 4))], **types}
    assert_equals_mergekit(recipe | {"parameters": {"t": [*by_module, {"value": 0.4}]}}, tmp_path)
    assert read_config(tmp_path / "ours")["dtype"] == read_config(tmp_path / "theirs")["dtype"]


def test_an_empty_slice_chooses_the_embedding_or_the_head(family, tmp_path):
    slices = [sliced((family[1], 0, 0)), sliced((family[4], 1, 6)), sliced((family[2], 4, 4))]
    assert_equals_mergekit({"merge_method": "passthrough", "slices": slices}, tmp_path)
    assert len(load_model(tmp_path / "ours").model.layers) == 5


@pytest.mark.parametrize("method", ["ties", "dare_linear", "della_linear"])
def test_a_density_may_run_from_nothing_to_all(family, tmp_path, method):
    models = [{"model": family[1], "parameters": {"density": [0, 1]}}, {"model": family[2]}]
    recipe = {"merge_method": method, "base_model": family[0], "models": models}
    assert_equals_mergekit(recipe | {"parameters": {"weight": 0.7, "normalize": True}}, tmp_path)


def test_buffers_that_only_an_older_model_has_are_left_out(family, tmp_path):
    buffers = {f"model.layers.{layer}.self_attn.rotary_emb.inv_freq": torch.ones(2) for layer in range(4)}
    old = write_tuned(tmp_path / "old", read_tensors(family[1]) | buffers, read_config(family[1]), 0)
    slices = [sliced((old, 0, 3)), sliced((family[2], 1, 4))]
    assert_equals_mergekit({"merge_method": "passthrough", "slices": slices}, tmp_path)


def test_quantized_models_are_decoded(family, tmp_path):
    quantized = Checkpoint.open(family[0]).quantize("fp8")
    quantized.save(tmp_path / "fp8")
    recipe = {
        "merge_method": "passthrough",
        "slices": [sliced((str(tmp_path / "fp8"), *span)) for span in ((0, 3), (1, 4))],
    }
    merged = Checkpoint.from_recipe(written(tmp_path / "recipe.yml", recipe))
    expected = quantized.dequantize().keep_layers([0, 1, 2, 1, 2, 3])
    assert_same_bits(computed(merged), computed(expected))
    assert merged.config == expected.config


def test_a_model_may_come_with_an_adapter(family, tmp_path):
    torch.manual_seed(0)
    tuned = get_peft_model(load_model(family[0]), LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    tuned.save_pretrained(tmp_path / "adapter")
    models = [{"model": f"{family[0]}+{tmp_path / 'adapter'}"}, {"model": {"model": {"path": family[1]}}}]
    recipe = {"merge_method": "task_arithmetic", "base_model": family[0], "models": models}
    assert_equals_mergekit(recipe | {"parameters": {"weight": 0.5}}, tmp_path, lora_merge_cache=str(tmp_path / "cache"))


_TINY = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 3, "vocab_size": 32}
_HEADS = {"num_key_value_heads": 2, "head_dim": 8}
_ARCHITECTURES = {
    "mixtral": _HEADS | {"num_local_experts": 3},
    "qwen3_moe": _HEADS | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    "phi": {},
    "gemma2": _HEADS,
}


@pytest.mark.parametrize("method", ["ties", pytest.param("della", marks=pytest.mark.sweep)])
@pytest.mark.parametrize("model_type", _ARCHITECTURES)
def test_other_architectures_equal_mergekit_once_loaded(tmp_path, model_type, method):
    """Experts are merged fused, and filters see their fused names."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **_TINY, **_ARCHITECTURES[model_type])
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "new")
    tensors, config = read_tensors(tmp_path / "new"), read_config(tmp_path / "new")
    base, first, second = (write_tuned(tmp_path / f"model-{number}", tensors, config, number) for number in range(3))
    slices = [sliced((base, 0, 2), (first, 0, 2), (second, 0, 2)), sliced((second, 2, 3), (base, 0, 1))]
    # A stack's random numbers are drawn in another order than the judge's.
    density = [{"filter": "experts", "value": 1}, {"filter": "mlp.gate.", "value": 1}] if method == "della" else []
    parameters = {"weight": [{"filter": "mlp", "value": [0.2, 0.9]}, {"value": 0.5}], "normalize": False}
    parameters["density"] = [*density, {"value": 0.4}]
    recipe = {"merge_method": method, "base_model": base, "slices": slices, "parameters": parameters}
    Checkpoint.from_recipe(written(tmp_path / "recipe.yml", recipe)).save(tmp_path / "ours")
    expected = by_mergekit(recipe, tmp_path / "theirs")
    found = read_tensors(tmp_path / "ours") | load_model(tmp_path / "ours").state_dict()
    for name, tensor in expected.items():
        torch.testing.assert_close(found[name], tensor, rtol=0, atol=1e-6, msg=name)


@pytest.mark.parametrize("shape", [(1, 200), (1, 64, 3)])
def test_della_keeps_each_element_as_often_as_mergekit_does(shape):
    copies = 2000
    delta = weights(*shape, dtype=torch.float32).expand(copies, *shape[1:]).contiguous()
    torch.manual_seed(0)
    theirs = (sparsify.della_magprune(delta, 0.5, 0.45) != 0).double().mean(0)
    tuned, base = (Checkpoint.from_tensors({"w": tensor}) for tensor in (delta, torch.zeros_like(delta)))
    merged = tuned.merge(method="della_linear", base=base, density=0.5, epsilon=0.45)
    ours = (merged["w"].torch() != 0).double().mean(0)
    scores = (ours - theirs) / (2 * theirs * (1 - theirs) / copies).sqrt()
    assert abs(scores.mean()) < 4 / scores.numel() ** 0.5
    assert 0.8 < scores.std() < 1.2


@pytest.mark.parametrize(
    ("method", "options", "flags"),
    [
        ("linear", {"normalize": False}, "--no-normalize"),
        ("task_arithmetic", {"normalize": True, "lambda_": 0.7}, "--normalize --lambda 0.7"),
        ("ties", {"density": 0.4, "rescale": True}, "--density 0.4 --rescale"),
        ("dare_ties", {"density": 0.4, "rescale": False}, "--density 0.4 --no-rescale"),
        ("della", {"density": 0.4, "epsilon": 0.3}, "--density 0.4 --epsilon 0.3"),
        ("model_stock", {"filter_wise": True}, "--filter-wise"),
    ],
)
def test_merge_and_its_flags_give_what_the_recipe_gives(family, tmp_path, method, options, flags):
    base, first, second = family[:3]
    recipe = {"merge_method": method, "models": [{"model": first}, {"model": second}]}
    recipe["parameters"] = {name.rstrip("_"): value for name, value in options.items()}
    recipe["parameters"] |= {} if method == "model_stock" else {"weight": 1}
    if method != "linear":
        recipe["base_model"], options, flags = base, options | {"base": base}, f"{flags} --base {base}"
    assert main(["convert", str(written(tmp_path / "recipe.yml", recipe)), str(tmp_path / "by-recipe")]) == 0
    assert (
        main(["convert", first, str(tmp_path / "by-flags"), "--merge", second, "--method", method, *flags.split()]) == 0
    )
    expected = read_tensors(tmp_path / "by-recipe")
    assert_same_bits(read_tensors(tmp_path / "by-flags"), expected)
    assert_same_bits(computed(Checkpoint.open(first).merge(second, method=method, **options)), expected)
    (step,) = json.loads((tmp_path / "by-flags" / "lazyckpt.json").read_text())["recipe"]
    assert options.keys() - {"base"} <= step.keys()


def test_the_command_sets_a_recipes_seed_and_rounding(tmp_path, capsys):
    base, first, *_ = write_family(tmp_path, torch.bfloat16)
    recipe = {"merge_method": "dare_linear", "base_model": base, "models": [{"model": first}]}
    path = str(written(tmp_path / "recipe.yml", recipe | {"parameters": {"weight": 0.7, "density": 0.5}}))
    assert main(["convert", path, str(tmp_path / "out"), "--recipe-seed", "3", "--recipe-rounding", "stochastic"]) == 0
    expected = computed(Checkpoint.from_recipe(path, seed=3, rounding="stochastic"))
    assert_same_bits(read_tensors(tmp_path / "out"), expected)
    assert main(["convert", base, str(tmp_path / "copy"), "--recipe-seed", "3"]) == 2
    assert "--recipe-seed needs a mergekit recipe" in capsys.readouterr().err


@pytest.mark.parametrize("key", ["dtype", "out_dtype"])
def test_a_routers_bias_stays_in_float32(tmp_path, key):
    config = transformers.Glm4MoeConfig(**_TINY, moe_intermediate_size=8, n_routed_experts=4, num_experts_per_tok=2)
    model = transformers.AutoModelForCausalLM.from_config(config)
    bias, values = "model.layers.1.mlp.gate.e_score_correction_bias", torch.tensor([20.001, 20.002, 20.003, 20.004])
    model.get_buffer(bias).copy_(values)
    model.save_pretrained(tmp_path / "model")
    recipe = {"merge_method": "passthrough", "slices": [sliced((str(tmp_path / "model"), 0, 2))], key: "bfloat16"}
    found = computed(Checkpoint.from_recipe(written(tmp_path / "recipe.yml", recipe)))
    assert torch.equal(found.pop(bias), values) and found["model.norm.weight"].dtype is torch.bfloat16


def test_the_output_records_the_recipe_with_repos_and_without_local_paths(hub, family, tmp_path):  # noqa: F811
    hub.add("org/tuned", Path(family[1]))
    models = [{"model": "org/tuned@main", "parameters": {"weight": [0.25, 1]}}, {"model": family[2]}]
    recipe = {"merge_method": "della", "base_model": family[0], "models": models, "parameters": {"weight": 0.5}}
    Checkpoint.from_recipe(written(tmp_path / "recipe.yml", recipe), seed=7).save(tmp_path / "out")
    (step,) = json.loads((tmp_path / "out" / "lazyckpt.json").read_text())["recipe"]
    assert (step["method"], step["seed"], step["inputs"]["models[0]"]["source"]["repo"]) == ("della", 7, "org/tuned")
    assert step["slices"][0]["sources"][0] == {"model": "models[0]", "parameters": {"weight": [{"value": [0.25, 1]}]}}
    for file in (tmp_path / "out").iterdir():
        assert not any(word in file.read_bytes() for word in (b"model-0", b"model-2", b"recipe.yml"))


def test_a_filter_that_matches_nothing_is_pointed_out(family, tmp_path):
    recipe = {"merge_method": "passthrough", "models": [{"model": family[0]}]}
    recipe["parameters"] = {"scale": {"filter": "self_atn", "value": 0}}
    with pytest.warns(LazyCkptWarning, match="filter 'self_atn' matches no tensor"):
        assert_same_bits(computed(Checkpoint.from_recipe(written(tmp_path / "r.yml", recipe))), read_tensors(family[0]))


def test_other_settings_are_refused_until_the_user_says_which_the_result_has(family, tmp_path):
    tensors, config = llama_tensors(hidden=16, mlp=24, layers=4, dtype=torch.float32)
    other = write_tuned(tmp_path / "other", tensors, config | {"rope_theta": 1e6}, 1)
    recipe = {"merge_method": "passthrough", "slices": [sliced((family[0], 0, 3)), sliced((other, 1, 4))]}
    command = ["convert", str(written(tmp_path / "recipe.yml", recipe)), str(tmp_path / "out")]
    assert main(command) == 2
    assert main([*command, "--set", "rope_theta=1e6"]) == 0
