"""`merge`, by mergekit's methods. The first model gives the result its names, dtypes, config and side files."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from lazyckpt.errors import RefusedError
from lazyckpt.graph.collector import collector_paused
from lazyckpt.model import ROOT, Model, Step, key_of
from lazyckpt.steps.adapters import is_adapter
from lazyckpt.steps.merge.adapters import BY_WAY_OF_MODELS, Adapters
from lazyckpt.steps.merge.models import MergedModel
from lazyckpt.steps.merge.options import LINEAR, METHODS, TASK_ARITHMETIC, MergeOptions, method_named
from lazyckpt.steps.merge.tensors import merged_tensor
from lazyckpt.steps.patterns import Names
from lazyckpt.steps.peer_texts import BASE
from lazyckpt.steps.peers import MergePeers
from lazyckpt.steps.rounding import is_stochastic


@collector_paused()
def merge(
    model: Model, others: Sequence[Model], base: Model | None, *, method: str, seed: int, rounding: str, **given: Any
) -> Model:
    """Merges models or adapters. `given` holds the other options of `Checkpoint.merge`, with None for a default."""
    count = 1 + len(others)
    stochastic = is_stochastic(rounding)
    are_adapters = is_adapter(model.root)
    chosen = method_named(method, {**given, "base": base}, count, needs_base=not are_adapters)
    labelled = {f"model {number}": other for number, other in enumerate(others, start=2)}
    if unlike := [label for label, other in labelled.items() if is_adapter(other.root) != are_adapters]:
        raise RefusedError(f"merge: of this checkpoint and {unlike[0]}, only one is an adapter. {BY_WAY_OF_MODELS}")

    options_for = partial(MergeOptions, chosen, given, seed, count)
    # The deltas of adapters are differences from their model already.
    if base is not None and (is_adapter(base.root) or not are_adapters):
        labelled[BASE] = base
    if are_adapters:
        return _merge_adapters(model, labelled, method, options_for)
    return _merge_models(model, labelled, method, options_for, stochastic=stochastic)


def _merge_adapters(
    model: Model, labelled: Mapping[str, Model], method: str, options_for: Callable[[Names], MergeOptions]
) -> Model:
    if METHODS[method] not in (LINEAR, TASK_ARITHMETIC):
        raise RefusedError(
            f"merge: {method} of adapters gives a delta that no factors of low rank hold. {BY_WAY_OF_MODELS} "
            "Or choose linear or task_arithmetic."
        )
    adapters = Adapters({"this checkpoint": model, **labelled})
    options = options_for({ROOT: adapters.weight_names})

    def coefficients(name: str) -> Sequence[float]:
        of_tensor = options.of(ROOT, name)
        shares = [share * of_tensor.lambda_ for share in of_tensor.shares()]
        return *shares, *([1 - math.fsum(shares)] if BASE in labelled else [])

    merged, config_files = adapters.merged(coefficients)
    result = replace(model, components={ROOT: merged}, sources=(*model.sources, *adapters.sources))
    # With the tensors settled, what is left to compare is the tokenizers and templates.
    peers = MergePeers(
        result, {label: replace(other, components=result.components) for label, other in labelled.items()}
    )
    step = Step(
        "merge",
        {"method": method, **options.recorded},
        {key: f"merged by {method}" for key, _ in model.items()},
        notes=("The adapters' factors are joined, so each module's rank is the sum of theirs, and its scale is 1.",),
        hazards=adapters.hazards,
    )
    result = peers.after(step, result)
    files = {**result.files, **config_files}
    return replace(result, files=files, neighbour=files.get, listing=list(files))


def _merge_models(
    model: Model,
    labelled: Mapping[str, Model],
    method: str,
    options_for: Callable[[Names], MergeOptions],
    *,
    stochastic: bool,
) -> Model:
    peers = MergePeers(model, labelled)
    options = options_for({folder: list(component.weights) for folder, component in peers.dense.components.items()})
    result = MergedModel(model, labelled, peers, stochastic=stochastic)
    for folder, name, dtype in result.float_weights(peers.tensors):
        key, tensors, dither = key_of(folder, name), peers.tensors(folder, name), result.dither(folder, name)
        result.put(folder, name, merged_tensor(options.method, options.of(folder, name), key, tensors, dtype, dither))
    return result.finished(method, options.recorded)
