"""mergekit's recipes, from the YAML text to the plan of the merge."""

import json

import yaml

from lazyckpt import Checkpoint, RefusedError
from lazyckpt.api.recipe import model_from_recipe
from tests.fuzz import Target, mutate_value
from tests.support import llama_tensors, write_checkpoint

_LETTERS = {"a": "abcdef", "b": "abcdeg", "c": "abcdef"}
_GRADIENT = [{"filter": "mlp", "value": [0.3, 0.6, 0.4]}, {"value": 0.5}]
_RECIPES = [
    {
        "merge_method": "della",
        "base_model": "a",
        "models": [{"model": "b", "parameters": {"density": _GRADIENT}}, {"model": {"model": {"path": "c"}}}],
        "parameters": {"weight": 1, "epsilon": 0.1, "lambda": [1, 2], "normalize": True},
        "tokenizer": {
            "tokens": {"<x>": {"source": {"kind": "model_token", "model": "b", "token_id": 2}, "force": True}},
            "pad_to_multiple_of": 4,
        },
        "chat_template": "chatml",
    },
    {
        "merge_method": "slerp",
        "slices": [
            {
                "sources": [{"model": "a", "layer_range": [0, 1]}, {"model": "c", "layer_range": [1, 2]}],
                "base_model": "c",
                "parameters": {"t": _GRADIENT},
            }
        ],
        "dtype": "float16",
        "out_dtype": "float32",
    },
    {
        "merge_method": "passthrough",
        "slices": [{"sources": [{"model": name, "layer_range": [0, 2], "parameters": {"scale": 2}}]} for name in "ab"],
        "tokenizer_source": "base",
        "chat_template": "auto",
    },
]


def seeds(folder):
    for name, letters in _LETTERS.items():
        write_checkpoint(folder / name, *llama_tensors(hidden=8, mlp=8, vocabulary=len(letters)))
        vocabulary = {"added_tokens": [], "model": {"vocab": {letter: place for place, letter in enumerate(letters)}}}
        (folder / name / "tokenizer.json").write_text(json.dumps(vocabulary))
    return [yaml.safe_dump(recipe).encode() for recipe in _RECIPES]


def run(folder, data):
    def open_model(source, adapter):
        """Opens only the seeds' models, so that a damaged name leads nowhere else."""
        if source not in _LETTERS or adapter:
            raise RefusedError("There is no such model.")
        return Checkpoint.open(folder / source)._model

    (folder / "recipe.yml").write_bytes(data)
    model_from_recipe(folder / "recipe.yml", open_model, token=False, seed=0, rounding="nearest")


def mutate(data, generator):
    try:
        return yaml.safe_dump(mutate_value(yaml.safe_load(data), generator)).encode()
    except (yaml.YAMLError, TypeError, AttributeError) as error:
        raise ValueError from error


TARGETS = {"recipe": Target(seeds, run, mutate)}
