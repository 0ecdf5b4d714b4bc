"""`merge`, by mergekit's methods. The first model gives the result its names, dtypes, config and side files."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from lazyckpt.errors import RefusedError
from lazyckpt.graph.cast import cast
from lazyckpt.graph.collector import collector_paused
from lazyckpt.graph.dtypes import DENSE_FLOATS, FLOAT32, KERNEL_FLOATS, DType
from lazyckpt.graph.node import Node
from lazyckpt.graph.rounding import SHORT_FLOATS, Dither, updated
from lazyckpt.graph.views import sliced
from lazyckpt.model import ROOT, Component, Dense, Model, Step, key_of
from lazyckpt.steps.adapters import is_adapter
from lazyckpt.steps.merge.adapters import BY_WAY_OF_MODELS, Adapters
from lazyckpt.steps.merge.nodes import Blend, Unmerged, WeightedDelta, WithDeltas, weighted_sum
from lazyckpt.steps.merge.recipe import LINEAR, METHODS, SLERP, TASK_ARITHMETIC, Recipe, Setting, method_named
from lazyckpt.steps.merge.statistics import DareMask, DrawnScales, SphericalFactors, cut_of_largest
from lazyckpt.steps.patterns import ByPattern, Names
from lazyckpt.steps.peer_texts import BASE
from lazyckpt.steps.peers import MergePeers
from lazyckpt.steps.rounding import STOCHASTIC, Draws, is_stochastic
from lazyckpt.steps.survival.verdict import hazards_in
from lazyckpt.steps.token_rows import with_tokens_followed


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
    rounding: str,
) -> Model:
    count = 1 + len(others)
    stochastic = is_stochastic(rounding)
    are_adapters = is_adapter(model.root)
    given = {"weights": weights, "base": base, "density": density, "t": t}
    chosen = method_named(method, given, count, needs_base=not are_adapters)
    labelled = {f"model {number}": other for number, other in enumerate(others, start=2)}
    if unlike := [label for label, other in labelled.items() if is_adapter(other.root) != are_adapters]:
        raise RefusedError(f"merge: of this checkpoint and {unlike[0]}, only one is an adapter. {BY_WAY_OF_MODELS}")

    def recipe_for(names: Names) -> Recipe:
        settings = Setting("weights", weights, 1.0, count, names), Setting("density", density, 1.0, count, names)
        return Recipe(chosen, *settings, Setting("t", t, 0.5, 1, names), seed)

    # The deltas of adapters are differences from their model already.
    if base is not None and (is_adapter(base.root) or not are_adapters):
        labelled[BASE] = base
    if are_adapters:
        return _merge_adapters(model, labelled, method, recipe_for)
    return _merge_models(model, labelled, method, recipe_for, stochastic=stochastic)


def _merge_adapters(
    model: Model, labelled: Mapping[str, Model], method: str, recipe_for: Callable[[Names], Recipe]
) -> Model:
    if METHODS[method] not in (LINEAR, TASK_ARITHMETIC):
        raise RefusedError(
            f"merge: {method} of adapters gives a delta that no factors of low rank hold. {BY_WAY_OF_MODELS} "
            "Or choose linear or task_arithmetic."
        )
    adapters = Adapters({"this checkpoint": model, **labelled})
    recipe = recipe_for({ROOT: adapters.weight_names})

    def coefficients(name: str) -> Sequence[float]:
        weights = recipe.weights.of(ROOT, name)
        if recipe.method is LINEAR:
            return _shares(weights)
        return *weights, *([1 - math.fsum(weights)] if BASE in labelled else [])

    merged, config_files = adapters.merged(coefficients)
    result = replace(model, components={ROOT: merged}, sources=(*model.sources, *adapters.sources))
    # With the tensors settled, what is left to compare is the tokenizers and templates.
    peers = MergePeers(
        result, {label: replace(other, components=result.components) for label, other in labelled.items()}
    )
    step = Step(
        "merge",
        {"method": method, **recipe.recorded},
        {key: f"merged by {method}" for key, _ in model.items()},
        notes=("The adapters' factors are joined, so each module's rank is the sum of theirs, and its scale is 1.",),
        hazards=adapters.hazards,
    )
    result = peers.after(step, result)
    files = {**result.files, **config_files}
    return replace(result, files=files, neighbour=files.get, listing=list(files))


def _merge_models(
    model: Model, labelled: Mapping[str, Model], method: str, recipe_for: Callable[[Names], Recipe], *, stochastic: bool
) -> Model:
    peers = MergePeers(model, labelled)
    recipe = recipe_for({folder: list(component.weights) for folder, component in peers.dense.components.items()})
    components = {}
    actions = {key: f"merged by {method}" for key, _ in model.items()}
    left_alone = {}
    for folder, component in peers.dense.components.items():
        merged = []
        inputs = [component, *(other.components[folder] for other in labelled.values() if folder in other.components)]
        draws = Draws("merge", inputs, stochastic=stochastic)
        ties = component.ties.embeddings if stochastic else {}
        for name, weight in component.dense.items():
            key = key_of(folder, name)
            tensors = peers.tensors(folder, name)
            if not weight.node.nbytes:
                continue
            if weight.dtype in DENSE_FLOATS:
                dither = draws.dither(ties.get(name, name), weight.shape)
                merged.append(Dense(name, _merged(recipe, folder, name, tensors, weight.dtype, dither)))
            else:
                merged.append(Dense(name, Unmerged(key, tensors)))
                left_alone[key] = "it holds no floats"
                actions.pop(key, None)
        components[folder] = component.replacing(merged)
        if any(weight.dtype in SHORT_FLOATS for weight in merged):
            components[folder] = draws.recorded_in(components[folder])

    components[ROOT], notes = _untied_if_any_is(components[ROOT], labelled.values())
    if peers.dense is not model:
        notes.append("The merged weights are dense. To quantize them again, add quantize (--quantize).")
    options = {"method": method, **recipe.recorded}
    if stochastic:
        options["rounding"] = STOCHASTIC
    step = Step(
        "merge",
        options,
        actions,
        left_alone=left_alone,
        notes=tuple(notes),
        conclude=lambda findings: ({}, hazards_in(labelled.values(), findings)),
    )
    return peers.after(step, replace(peers.dense.with_components(components), steps=model.steps))


def _untied_if_any_is(merged: Component, others: Iterable[Model]) -> tuple[Component, list[str]]:
    """Unties the merged model's head if any input's is untied, since it then differs from the merged embedding."""
    heads = merged.ties.embeddings
    if heads and any(other.root.config and not other.root.ties.embeddings for other in others):
        return with_tokens_followed(merged, merged, heads)
    return merged, []


def _merged(recipe: Recipe, folder: str, name: str, tensors: Sequence[Node], dtype: DType, dither: Dither) -> Node:
    key = key_of(folder, name)
    if len({node.dtype for node in tensors}) > 1 or tensors[0].dtype not in KERNEL_FLOATS:
        tensors = [cast(node, FLOAT32, key) for node in tensors]
    rounded = dtype if dtype in KERNEL_FLOATS else FLOAT32
    if recipe.method is LINEAR:
        node = weighted_sum(key, tensors, _shares(recipe.weights.of(folder, name)), rounded, dither)
    elif recipe.method is SLERP:
        first, second = tensors
        (t,) = recipe.t.of(folder, name)
        node = Blend(key, first, second, SphericalFactors(first, second, t), rounded, dither)
    else:
        *models, base = tensors
        deltas = _deltas(recipe, folder, name, models, base)
        node = WithDeltas(
            key,
            base,
            deltas,
            elects=recipe.method.elects,
            averages=recipe.method.averages,
            dtype=rounded,
            dither=dither,
        )
    return updated(cast(node, dtype, key), before=tensors[-1 if recipe.method.has_base else 0])


def _shares(weights: Sequence[float]) -> list[float]:
    return [weight / math.fsum(weights) for weight in weights]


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
        masks = [DareMask.of(int(recipe.seed), number, key, density) for number, density in thinned.items()]
        scales = DrawnScales(base, [models[number] for number in thinned], masks)
        for place, (number, mask) in enumerate(zip(thinned, masks, strict=True)):
            scale = sliced(scales, [range(place, place + 1)])
            deltas[number] = deltas[number]._replace(statistic=scale, mask=mask)
    return deltas
