"""A recipe's file: any spelling of it gives one result, and a wrong one is refused by the name of its key."""

import re

import pytest
import yaml

from lazyckpt import Checkpoint, RefusedError
from lazyckpt.cli import main
from tests.steps.merge.recipe_judge import write_family, written
from tests.support import read_files

RECIPE = """\
# Zwei Modelle, überlagert.
merge_method: ties
base_model: model-0
slices:
  - sources:
      - model: model-0
        layer_range: [1, 4]
      - model: model-1
        layer_range: [0, 3]
        parameters:
          weight: [0.2, 1]
          density:
            - filter: mlp
              value: 0.05
            - value: 0.5
parameters:
  normalize: false
chat_template: |
  {% for message in messages %}
  {{ message.content }}
  {% endfor %}
"""
DOCUMENT = yaml.safe_load(RECIPE)
SPELLINGS = {
    "crlf": RECIPE.replace("\n", "\r\n").encode(),
    "cr": RECIPE.replace("\n", "\r").encode(),
    "byte-order mark": RECIPE.encode("utf-8-sig"),
    "utf-16": RECIPE.replace("\n", "\r\n").encode("utf-16"),
    "all in quotes": yaml.safe_dump(yaml.load(RECIPE, yaml.BaseLoader), default_style='"').encode(),
    "one line": yaml.safe_dump(DOCUMENT, default_flow_style=True).encode(),
    "other numbers": RECIPE.replace("0.05", "5e-2").replace("false", "0.0").replace("[0.2, 1]", "[.2, 1.0]").encode(),
    "anchors": RECIPE.replace("base_model: m", "base_model: &b m").replace("- model: model-0", "- model: *b").encode(),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_family(folder)
    (folder / "recipe.yml").write_text(RECIPE, "utf-8")
    return folder


@pytest.fixture(autouse=True)
def beside_models(models, monkeypatch):
    monkeypatch.chdir(models)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_any_spelling_gives_the_same_files(tmp_path, spelling):
    (tmp_path / "other.YAML").write_bytes(SPELLINGS[spelling])
    assert main(["convert", "recipe.yml", str(tmp_path / "plain")]) == 0
    assert main(["convert", str(tmp_path / "other.YAML"), str(tmp_path / "other")]) == 0
    assert read_files(tmp_path / "other") == read_files(tmp_path / "plain")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("merge_method: ties", "merge_method: sce", "merge_method: lazyckpt has no method 'sce'"),
        ("merge_method: ties", "", "merge_method: expected text, found nothing"),
        ("slices:", "modules: {text: 1}\nslices:", "modules: lazyckpt does not follow this key"),
        ("slices:", "models: [{model: model-1}]\nslices:", "either models or slices"),
        ("  - sources:", "  - residual_weight: 1\n    sources:", "slices[0].residual_weight: lazyckpt does not follow"),
        ("model: model-1", "model: {model: model-1, override_architecture: X}", "model.override_architecture: lazy"),
        ("filter: mlp", "filters: mlp", "sources[1].parameters.density[0].filters: lazyckpt does not follow"),
        ("normalize: false", "gamma: 0.1", "parameters.gamma: ties does not use this key"),
        ("normalize: false", "normalize: 0.5", "parameters.normalize: expected true or false"),
        ("weight: [0.2, 1]", "lambda: 2", "parameters.lambda: this key holds for all models at once"),
        ("weight: [0.2, 1]", "weight: {filter: mlp, value: 1}", "ties needs the parameter weight, which is not set"),
        ("[0.2, 1]", "0,2", "weight: expected a finite number, found '0,2'"),
        ("[0.2, 1]", "[.nan, 1]", "weight[0]: expected a finite number"),
        ("0.05", "5", "density[0].value: expected a share from 0 to 1"),
        ("[1, 4]", "[2, 5]", "ends at 5, but its model has 4 layers"),
        ("[1, 4]", "[1, 3]", "equally many layers"),
        ("[1, 4]", "[4, 1]", "layer_range: expected [first, end]"),
        ("base_model: model-0", "base_model: model-2", "ties needs a base_model, which is one of its sources"),
        ("model: model-1", "model: model-0", "names one model twice"),
        ("model: model-1", "model: missing", "slices[0].sources[1]: missing does not exist"),
        ("slices:", "dtype: int8\nslices:", "dtype: expected bfloat16"),
        ("slices:", "tokenizer_source: base\nslices:", "the base has no tokenizer"),
        ("  normalize: false", "  normalize: false\n  normalize: true", "'normalize' appears twice, again on line 18"),
        ("slices:", "---\nslices:", "expected a single document"),
        ("ties", "!!python/object/apply:os.getcwd []", "is not valid YAML"),
        ("# Zwei", "#" * 300_000, "the limit for a recipe is 250 kB"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_is_refused_by_name(tmp_path, old, new, message):
    (tmp_path / "wrong.yml").write_text(RECIPE.replace(old, new), "utf-8")
    with pytest.raises(RefusedError, match=f"wrong.yml.*{re.escape(message)}"):
        Checkpoint.from_recipe(tmp_path / "wrong.yml")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"chat_template": "alpaca"}, "chat_template: lazyckpt has no template 'alpaca'"),
        ({"merge_method": "della"}, "that is 0.05 ± 0.15"),
    ],
)
def test_a_value_that_cannot_be_followed_is_refused(tmp_path, changes, message):
    with pytest.raises(RefusedError, match=message):
        Checkpoint.from_recipe(written(tmp_path / "wrong.yml", DOCUMENT | changes))


def test_aliases_that_multiply_are_refused(tmp_path):
    levels = ["a0: &a0 [1, 1]", *(f"a{level + 1}: &a{level + 1} [{f'*a{level}, ' * 9}]" for level in range(9))]
    (tmp_path / "bomb.yml").write_text("\n".join(levels))
    with pytest.raises(RefusedError, match="more than 100000 values, counting its aliases"):
        Checkpoint.from_recipe(tmp_path / "bomb.yml")


def test_an_output_does_not_replace_its_recipe(tmp_path):
    with pytest.raises(RefusedError):
        Checkpoint.from_recipe(written(tmp_path / "recipe.yml", DOCUMENT)).save(tmp_path, overwrite=True)
    assert (tmp_path / "recipe.yml").exists()


def test_flags_for_opening_a_model_are_refused(capsys):
    assert main(["inspect", "recipe.yml", "--revision", "main"]) == 2
    assert "--revision does not go with a recipe" in capsys.readouterr().err
