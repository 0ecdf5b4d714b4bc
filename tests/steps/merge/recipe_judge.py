"""Writes random mergekit recipes, and runs a recipe with mergekit itself, which draws our random numbers."""

import itertools
from unittest import mock

import numpy as np
import torch
import yaml
from mergekit.config import MergeConfiguration
from mergekit.merge import MergeOptions, run_merge
from mergekit.merge_methods import generalized_task_arithmetic as arithmetic

from lazyckpt import Checkpoint
from lazyckpt.steps.merge.statistics import DareMask
from tests.support import llama_tensors, read_tensors, weights, write_checkpoint

LAYERS = 4
SPARSE = ("ties", "dare_linear", "dare_ties", "della", "della_linear")
METHODS = ("linear", "slerp", "task_arithmetic", *SPARSE, "model_stock", "passthrough")
_FILTERS = ("self_attn", "mlp", "norm", "layers.1.", "embed_tokens", "lm_head", "up_proj", "*")


def write_tuned(folder, tensors, config, number):
    """A model whose difference from `tensors` is partly its own, and partly that of every other `number` but 0."""

    def delta(tensor, seed):
        own, common = (weights(*tensor.shape, seed=first + seed, dtype=torch.float32) for first in (1000 * number, 500))
        return (own + common) * bool(number)

    tuned = {name: (each + delta(each, seed)).to(each.dtype) for seed, (name, each) in enumerate(tensors.items())}
    return str(write_checkpoint(folder, tuned, config))


def write_family(folder, dtype=torch.float32, *, tied=False):
    """A base, three models that were tuned from it, and one with two more layers."""
    models = []
    for number in range(5):
        tensors, config = llama_tensors(hidden=16, mlp=24, layers=LAYERS + 2 * (number == 4), dtype=dtype)
        if tied:
            del tensors["lm_head.weight"]
        models.append(write_tuned(folder / f"model-{number}", tensors, config | {"tie_word_embeddings": tied}, number))
    return models


class RandomRecipe:
    """A recipe for one method, in which each parameter has a random form and stands in random sections."""

    def __init__(self, method, family, generator):
        self._method, self._family, self._random = method, family, generator
        self.document = {"merge_method": method, "parameters": self._parameters(complete=True)}
        self.document |= generator.choice([{}, {"dtype": "float32"}, {"out_dtype": "float32"}])
        if method not in ("linear", "passthrough"):
            self.document["base_model"] = family[0]
        if generator.random() < (0.9 if method == "passthrough" else 0.6):
            slices = [self._slice() for _ in range(generator.randint(1, 3))]
            # For the norm and the head, mergekit reads no more of the last slice's sources than the first slice has.
            more = len(slices[-1]["sources"]) > len(slices[0]["sources"])
            self.document["slices"] = slices[::-1] if more else slices
        else:
            models = self._models(family[:4], family[0])
            if method != "passthrough" and "base_model" in self.document and generator.random() < 0.5:
                models.remove(family[0])
            self.document["models"] = [self._source(model) for model in models]

    def _models(self, candidates, base):
        if self._method == "passthrough":
            return [self._random.choice(candidates)]
        least, most = {"slerp": (1, 1), "model_stock": (2, 3)}.get(self._method, (1, 3))
        models = [
            base,
            *self._random.sample([each for each in candidates if each != base], self._random.randint(least, most)),
        ]
        self._random.shuffle(models)
        return models

    def _slice(self):
        section = {"parameters": self._parameters()}
        if "base_model" in self.document and self._random.random() < 0.3:
            section["base_model"] = self._random.choice(self._family)
        count = self._random.randint(1, LAYERS)
        sources = []
        for model in self._models(self._family, section.get("base_model", self._family[0])):
            first = self._random.randint(0, LAYERS + 2 * (model == self._family[4]) - count)
            sources.append(self._source(model) | {"layer_range": [first, first + count]})
        return section | {"sources": sources}

    def _source(self, model):
        return {"model": model, "parameters": self._parameters(of_model=True)}

    def _parameters(self, *, complete=False, of_model=False):
        method = self._method
        of_each = {"weight": (0.1, 1.2)} if method not in ("slerp", "model_stock", "passthrough") else {}
        of_each |= {"density": (0.25, 0.75)} if method in SPARSE else {}
        of_each |= {"epsilon": (0.01, 0.2)} if "della" in method else {}
        of_each |= {"scale": (0, 1.5)} if method == "passthrough" else {}
        shared = {"slerp": {"t": (0, 1)}, "linear": {"normalize": None}, "model_stock": {"filter_wise": None}}.get(
            method, {}
        )
        if method in (*SPARSE, "task_arithmetic"):
            shared = {"normalize": None, "rescale": None, "int8_mask": None, "lambda": (0.5, 1.5)}
        parameters = {}
        for name, span in (of_each if of_model else of_each | shared).items():
            is_needed = complete and name in ("weight", "t")
            if is_needed or self._random.random() < 0.5:
                parameters[name] = self._setting(span, is_needed=is_needed)
        return parameters

    def _setting(self, span, *, is_needed):
        if self._random.random() < 0.5:
            return self._gradient(span)
        rules = [{"filter": part, "value": self._gradient(span)} for part in self._random.sample(_FILTERS, 2)]
        return rules + [{"value": self._gradient(span)}] * (is_needed or self._random.random() < 0.5)

    def _gradient(self, span):
        count = self._random.choice([0, 0, 1, 2, 3, 5])
        values = [
            round(self._random.uniform(*span), 3) if span else self._random.random() < 0.5 for _ in range(count or 1)
        ]
        return values if count else values[0]


def written(path, recipe):
    path.write_text(yaml.safe_dump(recipe), "utf-8")
    return path


def _uniform(mask, shape):
    """The random numbers from 0 to 1 by which lazyckpt keeps or drops each element of a delta."""
    bits = np.arange(np.prod(shape), dtype=np.uint32) * np.uint32(0x9E3779B9) + np.uint32(mask.first_key)
    bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B) + np.uint32(mask.second_key)
    bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
    return torch.from_numpy((bits ^ bits >> 16) / 2**32).reshape(shape)


def by_mergekit(recipe, out, **options):
    """mergekit's tensors. It works out each element's chance to stay, and our random number then decides."""
    merge_group, sparsify = arithmetic.GeneralizedTaskArithmeticMerge.merge_group, arithmetic.sparsify

    def with_our_numbers(self, group, /, **parameters):
        numbers = itertools.count()

        def seeded(delta, **settings):
            mask = DareMask.of(0, next(numbers), group.metadata.name, 1)
            with mock.patch("torch.bernoulli", lambda odds: (_uniform(mask, odds.shape) < odds).to(odds.dtype)):
                return sparsify(delta, **settings)

        with mock.patch.object(arithmetic, "sparsify", seeded):
            return merge_group(self, group, **parameters)

    options = MergeOptions(**{"quiet": True, "copy_tokenizer": False, "write_model_card": False, **options})
    with mock.patch.object(arithmetic.GeneralizedTaskArithmeticMerge, "merge_group", with_our_numbers):
        run_merge(MergeConfiguration.model_validate(recipe), str(out), options)
    return read_tensors(out)


def assert_equals_mergekit(recipe, folder, **options):
    """Saves a recipe's result as `ours` and mergekit's as `theirs`. They may differ by a few steps of their dtype."""
    Checkpoint.from_recipe(written(folder / "recipe.yml", recipe)).save(folder / "ours")
    found, expected = read_tensors(folder / "ours"), by_mergekit(recipe, folder / "theirs", **options)
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        steps = 8 if tensor.dtype is torch.float32 else 1
        assert (found[name] - tensor).abs().max() <= steps * torch.finfo(tensor.dtype).eps * tensor.abs().max(), name
