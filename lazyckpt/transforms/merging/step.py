"""Merges models weight by weight. The first gives the result its names, dtypes, config and side files."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from lazyckpt.graph.cast import cast
from lazyckpt.graph.collector import collector_paused
from lazyckpt.graph.dtypes import DENSE_FLOATS, FLOAT32, KERNEL_FLOATS, DType
from lazyckpt.graph.node import Node
from lazyckpt.graph.stored import constant
from lazyckpt.graph.views import sliced
from lazyckpt.model import ROOT, Component, Dense, Model, Step, key_of
from lazyckpt.transforms.adapters import is_adapter
from lazyckpt.transforms.merging.nodes import Blend, Unmerged, WeightedDelta, WithDeltas
from lazyckpt.transforms.merging.recipe import LINEAR, SLERP, Recipe, Setting, method_named
from lazyckpt.transforms.merging.statistics import DrawnScales, Lottery, SphericalFactors, cut_of_largest
from lazyckpt.transforms.patterns import ByPattern
from lazyckpt.transforms.peers import Peers
from lazyckpt.transforms.token_rows import TokenRows, with_tokens_followed

_OF_FACTORS = (
    "These are adapters, and merging their factors does not merge their deltas, unless they are of one training run. "
    "Merge each into the base with lora_merge (--lora), with a strength."
)


@collector_paused()
def merge(
    model: Model,
    others: Sequence[Model],
    base: Model | None,
    *,
    method: str,
    weights: ByPattern,
    density: ByPattern,
    t: ByPattern,
    seed: int,
) -> Model:
    count = 1 + len(others)
    chosen = method_named(method, {"weights": weights, "base": base, "density": density, "t": t}, count)
    labelled = {f"model {number}": other for number, other in enumerate(others, start=2)}
    if base is not None:
        labelled["the base"] = base
    peers = Peers("merge", model, labelled)
    names = {folder: list(component.weights) for folder, component in peers.dense.components.items()}
    recipe = Recipe(
        chosen,
        Setting("weights", weights, 1.0, count, names),
        Setting("density", density, 1.0, count, names),
        Setting("t", t, 0.5, 1, names),
        seed,
    )

    components = {}
    actions = {key: f"merged by {method}" for key, _ in model.items()}
    left_alone = {}
    for folder, component in peers.dense.components.items():
        merged = []
        for name, weight in component.dense.items():
            key = key_of(folder, name)
            tensors = peers.tensors(folder, name)
            if not weight.node.nbytes:
                continue
            if weight.dtype in DENSE_FLOATS:
                merged.append(Dense(name, _merged(recipe, folder, name, tensors, weight.dtype)))
            else:
                merged.append(Dense(name, Unmerged(key, tensors)))
                left_alone[key] = "it holds no floats"
                actions.pop(key, None)
        components[folder] = component.replacing(merged)

    components[ROOT], notes = _untied_if_any_is(components[ROOT], labelled.values())
    if peers.dense is not model:
        notes.append("The merged weights are dense. To quantize them again, add quantize (--quantize).")
    warnings = []
    if is_adapter(model.root):
        warnings.append(_OF_FACTORS)
    options = {"method": method, **recipe.recorded}
    step = Step("merge", options, actions, left_alone=left_alone, notes=tuple(notes), warnings=tuple(warnings))
    return peers.after(step, replace(peers.dense.with_components(components), steps=model.steps))


def _untied_if_any_is(merged: Component, others: Iterable[Model]) -> tuple[Component, list[str]]:
    """The merged head then differs from the merged embedding, and a loader that ties them would ignore it."""
    heads = TokenRows(merged).ties
    if heads and any(other.root.config and not TokenRows(other.root).ties for other in others):
        return with_tokens_followed(merged, merged, heads)
    return merged, []


def _merged(recipe: Recipe, folder: str, name: str, tensors: Sequence[Node], dtype: DType) -> Node:
    key = key_of(folder, name)
    if len({node.dtype for node in tensors}) > 1 or tensors[0].dtype not in KERNEL_FLOATS:
        tensors = [cast(node, FLOAT32, key) for node in tensors]
    rounded = dtype if dtype in KERNEL_FLOATS else FLOAT32
    if recipe.method is LINEAR:
        node = _average(key, tensors, recipe.weights.of(folder, name), rounded)
    elif recipe.method is SLERP:
        first, second = tensors
        (t,) = recipe.t.of(folder, name)
        node = Blend(key, first, second, SphericalFactors(first, second, t), rounded)
    else:
        *models, base = tensors
        deltas = _deltas(recipe, folder, name, models, base)
        node = WithDeltas(key, base, deltas, recipe.method.elects, recipe.method.averages, rounded)
    return cast(node, dtype, key)


def _average(key: str, tensors: Sequence[Node], weights: Sequence[float], dtype: DType) -> Node:
    """Each further tensor is added to a float32 total, and only the last sum is rounded."""
    shares = [weight / math.fsum(weights) for weight in weights]
    total = tensors[0]
    for number in range(1, len(tensors)):
        factors = np.array([shares[0] if number == 1 else 1, shares[number]], np.float32)
        is_last = number == len(tensors) - 1
        total = Blend(key, total, tensors[number], constant(factors, FLOAT32), dtype if is_last else FLOAT32)
    return total


def _deltas(recipe: Recipe, folder: str, name: str, models: Sequence[Node], base: Node) -> list[WeightedDelta]:
    weights = recipe.weights.of(folder, name)
    deltas = [WeightedDelta(values, weight) for values, weight in zip(models, weights, strict=True)]
    thinned = {number: density for number, density in enumerate(recipe.density.of(folder, name)) if density < 1}
    if not recipe.method.is_random:
        for number, density in thinned.items():
            count = max(1, int(density * math.prod(base.shape)))
            deltas[number] = deltas[number]._replace(statistic=cut_of_largest(models[number], base, count))
    elif thinned:
        key = key_of(folder, name)
        lotteries = [Lottery.of(int(recipe.seed), number, key, density) for number, density in thinned.items()]
        scales = DrawnScales(base, [models[number] for number in thinned], lotteries)
        for place, (number, lottery) in enumerate(zip(thinned, lotteries, strict=True)):
            scale = sliced(scales, [range(place, place + 1)])
            deltas[number] = deltas[number]._replace(statistic=scale, lottery=lottery)
    return deltas
