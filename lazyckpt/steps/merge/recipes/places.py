"""Maps the layers and tensors of a recipe's result to its slices, and to the layers of their models."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from lazyckpt.architectures.experts import EXPERT
from lazyckpt.architectures.mergekit import BEFORE_LAYERS, SINGLE_EXPERTS
from lazyckpt.architectures.names import LAYER
from lazyckpt.errors import RefusedError
from lazyckpt.model import Component, Model
from lazyckpt.steps.edit.language_model import editable_language_model
from lazyckpt.steps.edit.layers import find_layers, keep_layers
from lazyckpt.steps.merge.models import is_any_untied
from lazyckpt.steps.merge.recipes.schema import Recipe, RecipeSlice, Source


def with_result_layers(recipe: Recipe, label: str, model: Model) -> Model:
    """Rearranges a model's layers so that those which the slices take from it stand where the result has them.

    In a slice that does not read the model, it gets layers of the same numbers as the slice's first source. Their
    weights are never read, but the config thus describes the right kinds of layer.
    """
    if recipe.slices[0].sources[0].layers is None:
        return model
    count = find_layers(editable_language_model(model, "slices")).count
    picked = []
    for each in recipe.slices:
        own = next((source for source in each.sources if source.model == label), None)
        layers = (own or each.sources[0]).layers
        assert layers is not None
        if own and layers.stop > count:
            raise RefusedError(f"{each.place}: a layer_range ends at {layers.stop}, but its model has {count} layers.")
        picked += [number % count for number in layers]
    return model if picked == list(range(count)) else keep_layers(model, picked)


def outer_slice(recipe: Recipe, models: Mapping[str, Model], name: str) -> RecipeSlice:
    """The slice that gives a tensor outside the layers: the first for embeddings, the last for the norm and head."""
    return recipe.slices[0 if BEFORE_LAYERS.search(tied_name(recipe, models, name)) else -1]


def tied_name(recipe: Recipe, models: Mapping[str, Model], name: str) -> str:
    """The embedding's name for a stored head that is tied to it in every model, and otherwise the tensor's own."""
    merged = [models[label] for label in recipe.merged_models]
    tables = (model.root.ties.embeddings.get(name) for model in merged)
    return name if is_any_untied(merged) else next(filter(None, tables), name)


class TensorPlace(NamedTuple):
    """Where a tensor of the result lies: its slice, and its depth there, from 0 in the first layer to 1 in the last."""

    slice: RecipeSlice
    depth: float = 0
    offset: int | None = None
    """How many of the slice's layers lie before its own, if the slice has a `layer_range`."""

    def name_in(self, source: Source, name: str) -> str:
        """What a tensor of the result is called in one of its sources, where its layer may have another number."""
        found = LAYER.match(name)
        if found is None or self.offset is None or source.layers is None:
            return name
        return f"{found['stack']}.{source.layers[self.offset]}.{name[found.end() :]}"


class Places:
    """Finds the `TensorPlace` of each tensor in one folder of a recipe's result."""

    def __init__(self, recipe: Recipe, models: Mapping[str, Model], component: Component) -> None:
        self._recipe = recipe
        self._models = models
        self._counts: dict[str, int] = defaultdict(int)
        for found in filter(None, map(_layer_of, component.weights)):
            self._counts[found["stack"]] = max(self._counts[found["stack"]], int(found["number"]) + 1)
        self._language_stacks: Iterable[str] = ()
        with suppress(RefusedError):  # Then the recipe has no slices, and the names tell the layers well enough.
            layers = find_layers(component)
            self._language_stacks = layers.stacks
            self._counts |= dict.fromkeys(layers.stacks, layers.count)
        self._sliced = [
            TensorPlace(each, _depth(offset, len(span)), offset)
            for each in recipe.slices
            if (span := each.sources[0].layers)
            for offset in range(len(span))
        ]

    def of(self, name: str) -> TensorPlace:
        slices = self._recipe.slices
        found = _layer_of(name)
        if found is None:
            return TensorPlace(outer_slice(self._recipe, self._models, name) if len(slices) > 1 else slices[0])
        number, count = int(found["number"]), self._counts[found["stack"]]
        if number >= count:  # A multi-token layer, which follows the last.
            return TensorPlace(slices[-1], 1)
        if self._sliced and found["stack"] in self._language_stacks:
            return self._sliced[number]
        return TensorPlace(slices[0], _depth(number, count))


def _layer_of(name: str) -> re.Match[str] | None:
    """Matches the list and number of a tensor's layer. A bare numbered module, as in a projector, is no layer."""
    found = LAYER.match(name)
    return found if found and name[found.end() :] not in ("weight", "bias") else None


def _depth(number: int, count: int) -> float:
    return number / (count - 1) if count > 1 else 1


def fused_experts(component: Component) -> dict[str, Sequence[Sequence[str]]]:
    """The stacks into which mergekit fuses single experts before it merges them: by name, each expert's matrices."""
    if component.modules.language_type in SINGLE_EXPERTS:
        return {}
    stacks: dict[str, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in sorted(component.weights):  # The gate's name sorts before the up projection's in either spelling.
        found = EXPERT.fullmatch(name)
        if found and found["expert"]:
            stacks[component.modules.loaded(name).names[0]][int(found["expert"])].append(name)
    return {
        stack: [names for _, names in sorted(experts.items())]
        for stack, experts in stacks.items()
        if len(experts) > 1
        and len({(len(names), component.weights[name].shape) for names in experts.values() for name in names}) == 1
    }
