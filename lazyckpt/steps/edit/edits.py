"""Plain edits: `cast`, `select` and `drop`. A quantized weight is kept or dropped whole."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from lazyckpt.architectures.configs import multi_token_layer_count, without_multi_token_layers
from lazyckpt.architectures.drafts import has_embedded_head
from lazyckpt.errors import RefusedError, some
from lazyckpt.formats.companions import unscaled_fp8
from lazyckpt.formats.conventions.comfy import markers
from lazyckpt.graph.cast import cast as cast_node
from lazyckpt.graph.collector import collector_paused
from lazyckpt.graph.dtypes import DENSE_FLOATS, parse_float_dtype
from lazyckpt.loaders.consistency import Contradiction, contradictions
from lazyckpt.model import ROOT, Component, Dense, Model, Quantized, Step, Weight, key_of
from lazyckpt.model.weights import spell
from lazyckpt.steps.channel_scaling import without_dropped_folds
from lazyckpt.steps.patterns import as_list, match, names_of


@collector_paused()
def cast(model: Model, dtype: object) -> Model:
    target = parse_float_dtype(dtype)
    action = f"cast to {target}"
    components = {}
    actions: dict[str, str] = {}
    left_alone: dict[str, str] = {}
    for folder, component in model.components.items():
        plain_fp8 = set(unscaled_fp8(component))
        marker_names = markers(component.tensors)
        changed = []
        for name, weight in component.weights.items():
            key = key_of(folder, name)
            if isinstance(weight, Quantized):
                left_alone[key] = "it is quantized"
            elif name in marker_names:
                left_alone[key] = "its type tells the format of the quantized weights"
            elif (weight.dtype in DENSE_FLOATS or name in plain_fp8) and weight.dtype is not target:
                own = component.dtype_after_cast(name, weight.dtype, target)
                if own is weight.dtype:
                    left_alone[key] = "transformers keeps it in float32"
                else:
                    changed.append(Dense(name, cast_node(weight.node, own, key)))
                    actions[key] = action if own is target else f"cast to {own}"
        components[folder] = component.replacing(changed).with_declared_dtype(target)
    return model.after(Step("cast", {"dtype": target.name}, actions, left_alone=left_alone), components)


@collector_paused()
def keep(model: Model, patterns: Sequence[str], *, matching: bool) -> Model:
    """Keeps the tensors that match the patterns (`select`), or those that do not (`drop`)."""
    step = "select" if matching else "drop"
    listed = [pattern for item in patterns for pattern in as_list(item, step) or ()]
    if not listed:
        raise RefusedError(f"{step} needs at least one pattern.")
    matched = match(listed, {folder: names_of(component) for folder, component in model.components.items()}, step)

    sift = _selected if matching else _not_dropped
    components = {}
    actions: dict[str, str] = {}
    for folder, component in model.components.items():
        kept = without_dropped_folds(component, component.with_weights(sift(component, matched[folder])))
        actions |= {key_of(folder, name): "dropped" for name in component.tensors if name not in kept.tensors}
        components[folder] = kept
    if not any(component.weights for component in components.values()):
        raise RefusedError(f"{step}: {some(listed)} leaves no tensor.")
    root = components[ROOT]
    if model.root.weights and not root.weights:
        raise RefusedError(f"{step}: {some(listed)} leaves only a subfolder. Open that with subfolder= (--subfolder).")

    notes: tuple[str, ...] = ()
    if multi_token_layer_count(root.config) and model.root.draft_weights() and not root.draft_weights():
        components[ROOT] = root.with_config(without_multi_token_layers(root.config or {}))
        notes = ("No multi-token layer is left, so the config now counts none.",)
    result = model.after(Step(step, {"patterns": listed}, actions, notes=notes), components)
    # What the source lacked is not excused by dropping something else.
    if (absences := _absences(result)) and (absences != _absences(model) if matching else not _absences(model)):
        result = replace(result, is_excerpt=True)
    if has_embedded_head(model.root.weights) and not has_embedded_head(root.weights):
        from lazyckpt.steps.draft import modelopt

        return modelopt.remove(result)
    return result


def _absences(model: Model) -> list[Contradiction]:
    return [contradiction for contradiction in contradictions(model) if contradiction.is_absence]


def _selected(component: Component, hits: set[str]) -> Iterator[Weight]:
    for weight in component.weights.values():
        needed = weight.stored_names() if isinstance(weight, Quantized) else []
        if weight.name in hits or hits.intersection(needed):
            yield weight
        elif needed:
            yield from (Dense(name, node) for name, node in weight.tensors().items() if name in hits)


def _not_dropped(component: Component, hits: set[str]) -> Iterator[Weight]:
    for weight in component.weights.values():
        if weight.name in hits:
            continue
        if isinstance(weight, Dense):
            yield weight
            continue
        codes, *scales = weight.stored_names()
        if codes in hits:
            continue
        if lone := hits.intersection(scales):
            raise RefusedError(
                f"Dropping {some(lone)} would spoil {weight.name}. Drop the whole weight, or dequantize."
            )
        companions = tuple(pair for pair in weight.companions if hits.isdisjoint(spell(pair[:1], weight.name)))
        yield weight if companions == weight.companions else replace(weight, companions=companions)
