"""What the steps do about channel scaling: apply it to norms and biases, undo it, and keep its record true."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from lazyckpt.architectures.names import LAYER, ending_of
from lazyckpt.errors import RefusedError, some
from lazyckpt.graph.cast import cast
from lazyckpt.graph.node import Node
from lazyckpt.model import ROOT, Component, Dense, Model
from lazyckpt.model.channel_scaling import ChannelScaling, joined
from lazyckpt.model.folds import Fold, divided, folds_of
from lazyckpt.model.rescaling import Rescaling

DEQUANTIZE_FIRST = "Call dequantize (--dequantize) first, which undoes the scaling."


def with_scaled_vectors(model: Model, exponents: Mapping[Fold, Node]) -> Model:
    """Divides these folds' norms and biases by their factors, and records that. The caller replaces the matrices."""
    root = model.root
    scaled = (
        Dense(name, divided(root.dense[name].node, name, fold, own))
        for fold, own in exponents.items()
        for name in (fold.writer, fold.bias)
        if name and len(root.dense[name].shape) == 1
    )
    scaling = joined(root.scaling, ChannelScaling.of(exponents.items()))
    return model.with_components({ROOT: replace(root.replacing(scaled), scaling=scaling)})


def describe_scaling(before: Component, after: Component) -> tuple[dict[str, str], list[str]]:
    """For the plan of a step that may have scaled channels: its action on each norm and bias, and its notes."""
    change = Rescaling(before.scaling, after.scaling)
    if not change:
        return {}, []
    vectors = [name for name, weight in after.dense.items() if len(weight.shape) == 1 and change.changes(name)]
    note = (
        "Channels are rescaled between neighbouring weights, and the output records how. An adapter of the original "
        "model will be wrong if an engine applies it at run time, and right if lora_merge (--lora) merges it. "
        "To serve adapters, pass scale_channels=False (--no-scale-channels)."
    )
    return dict.fromkeys(vectors, "rescaled to make up for the scaling of neighbouring weights"), [note]


def without_scaling(component: Component) -> tuple[Component, list[str]]:
    """Undoes each fold that has no quantized matrix. Also returns the names of the weights that change."""
    if not component.scaling or component.naming:
        return component, []
    dense, quantized = _short_names(component.dense), _short_names(component.quantized)
    kept = _only(component.scaling, lambda fold: dense.isdisjoint(fold.names) or not quantized.isdisjoint(fold.names))
    change = Rescaling(component.scaling, kept, component.weights)
    restored = [
        Dense(name, cast(change.weight(name, weight.node), weight.dtype, name))
        for name, weight in component.dense.items()
        if change.changes(name)
    ]
    if restored and not quantized:  # What is left of the record is about weights that were dropped.
        kept = None
    undone = _only(component.scaling, lambda fold: not kept or fold not in kept.exponents)
    result = replace(
        component.replacing(restored), scaling=kept, undone_scaling=joined(component.undone_scaling, undone)
    )
    return result, [weight.name for weight in restored]


def refuse_scaled(component: Component, names: Iterable[str], action: str) -> None:
    """Refuses an `action`, such as "map would alter", on weights whose channels were scaled."""
    if not component.scaling:
        return
    if has_rearranged_folds(component):  # Then the names do not tell which weights were scaled.
        scaled = [name for name in names if LAYER.match(name)]
    else:
        scaled = list(filter(component.scaling.covers, names))
    if scaled:
        raise RefusedError(f"{action} {some(sorted(scaled))}, whose channels GPTQ has scaled. {DEQUANTIZE_FIRST}")


def refuse_parted_folds(component: Component, left_out: Iterable[str], action: str) -> None:
    """Refuses to use a scaled weight without the others of its fold, some of which are `left_out` or were dropped."""
    used = _short_names(component.weights) - _short_names(left_out)
    for fold in component.scaling.exponents if component.scaling else ():
        if not used.isdisjoint(fold.names) and not used.issuperset(fold.names):
            refuse_scaled(component, set(fold.names) - used, action)


def has_rearranged_folds(component: Component) -> bool:
    """Whether an engine's layout holds some scaled weights under other names than the record has, or split."""
    return bool(component.scaling and component.naming and component.scaling.names - _short_names(component.weights))


def without_dropped_folds(before: Component, after: Component) -> Component:
    """Takes the folds out of the record whose last weights were dropped."""
    if not before.scaling or has_rearranged_folds(before):
        return after
    had, has = _short_names(before.weights), _short_names(after.weights)
    return replace(after, scaling=_only(before.scaling, lambda fold: had.isdisjoint(fold.names) or has & {*fold.names}))


def with_renamed_folds(before: Component, after: Component, renamed: Mapping[str, str]) -> Component:
    """Has the record follow renamed weights. Refuses names under which a weight would meet other factors."""
    if not before.scaling:
        return after
    short = {ending_of(old): ending_of(new) for old, new in renamed.items()}
    scaling = before.scaling.renamed(lambda name: short.get(name, name))
    places = {_place_in_layer(name) for name in before.weights}
    strays = {
        old
        for old, new in renamed.items()
        if (_place_in_layer(new) in places - {_place_in_layer(old)} and before.scaling.covers(old))
        or (short[ending_of(old)] != ending_of(old) and has_rearranged_folds(before))
    }
    torn = {name for fold in scaling.exponents if len(set(map(_layer_number, fold.names))) > 1 for name in fold.names}
    strays |= {old for old, new in renamed.items() if ending_of(new) in torn}
    refuse_scaled(before, strays, "rename would part from its neighbours")
    if sum(map(scaling.covers, after.weights)) != sum(map(before.scaling.covers, before.weights)):
        raise RefusedError(f"rename would give a weight the name of one that GPTQ has scaled. {DEQUANTIZE_FIRST}")
    return replace(after, scaling=scaling)


def with_moved_folds(component: Component, new_names: Callable[[str], list[str]]) -> Component:
    """Has the record follow layers that were moved, repeated or dropped. `new_names` takes the record's own names."""
    if not component.scaling:
        return component
    moved = [
        (fold.renamed(dict(zip(fold.names, names, strict=True)).__getitem__), exponents)
        for fold, exponents in component.scaling.exponents.items()
        for names in zip(*map(new_names, fold.names), strict=False)
    ]
    return replace(component, scaling=ChannelScaling.of(moved))


def refuse_settings_that_spoil_folds(before: Component, after: Component) -> None:
    """Refuses a change of the config under which scaled weights would compute something else than the original's."""
    if before.scaling and after.config != before.config:
        spoiled = set(folds_of(before)).difference(folds_of(after))
        writers = [fold.writer for fold in spoiled if fold.renamed(ending_of) in before.scaling.exponents]
        refuse_scaled(before, writers, "with_config would change how the model uses")


def _short_names(names: Iterable[str]) -> set[str]:
    return set(map(ending_of, names))


def _only(scaling: ChannelScaling, keeps: Callable[[Fold], object]) -> ChannelScaling | None:
    return ChannelScaling.of((fold, exponents) for fold, exponents in scaling.exponents.items() if keeps(fold))


def _layer_number(name: str) -> str:
    return found["number"] if (found := LAYER.match(name)) else ""


def _place_in_layer(name: str) -> str:
    return name[found.end() :] if (found := LAYER.match(name)) else name
