"""`rename`. The tensors of a quantized weight are named after it, so they move together."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from lazyckpt.architectures import Role
from lazyckpt.containers.checks import METADATA, refuse_broken_text
from lazyckpt.errors import RefusedError, some
from lazyckpt.formats.codecs.transposed import Transposed
from lazyckpt.formats.reading import as_stored
from lazyckpt.model import Component, Dense, Model, Quantized, Step, Weight, key_of
from lazyckpt.steps.channel_scaling import with_renamed_folds
from lazyckpt.steps.patterns import match, names_of

Renamer: TypeAlias = Callable[[str], str]


def rename(model: Model, renaming: Mapping[str, str] | Renamer) -> Model:
    new_key = renaming if callable(renaming) else _lookup(renaming, model)
    components = {}
    moves: dict[str, str] = {}
    for folder, component in model.components.items():
        components[folder], names = _renamed(component, partial(_new_name, new_key, folder))
        moves |= {key_of(folder, old): key_of(folder, new) for old, new in names.items() if old != new}
    actions = {old: f"renamed to {new}" for old, new in moves.items()}
    return model.after(Step("rename", {"renamed": len(moves)}, actions, moves), components)


def _renamed(component: Component, new_name: Renamer) -> tuple[Component, dict[str, str]]:
    """Renames a component's weights. Returns the new component, and the new name of each stored tensor."""
    weights: dict[str, Weight] = {}
    names: dict[str, str] = {}
    for name, weight in component.weights.items():
        weights[name] = Dense(new_name(name), weight.node) if isinstance(weight, Dense) else _moved(weight, new_name)
        names.update(zip(weight.tensors(), weights[name].tensors(), strict=True))
    _refuse_clashes(names)
    renamed = {old: weight.name for old, weight in weights.items() if old != weight.name}
    if not renamed:
        return component, names
    result = with_renamed_folds(component, component.with_weights(weights.values(), renamed), renamed)
    if not component.quantized:
        # New names may be all that kept a weight and its scales from being recognised.
        stored = as_stored(result.tensors, result.config, result.config_name, result.metadata)
        return replace(result, holdings=stored.holdings), names
    for name, weight in component.quantized.items():
        if name in renamed:
            _refuse_other_orientation(weight, component.role(weight), renamed[name], result)
    return result, names


def _moved(weight: Quantized, new_name: Renamer) -> Quantized:
    """Renames a quantized weight with its scales. The user may rename the weight itself or its packed tensor."""
    asked = {name: new_name(name) for name in weight.tensors()}
    target = new_name(weight.name)
    if target == weight.name:
        target = _name_from_codes(weight, asked[weight.stored_names()[0]])
    _refuse_unrecognisable(weight, target)
    moved = replace(weight, name=target)
    for name, derived in zip(asked, moved.tensors(), strict=True):
        if asked[name] not in (name, derived):
            raise RefusedError(
                f"rename: {name} belongs to {weight.name}, so it must be called {derived}, not {asked[name]}."
            )
    return moved


def _name_from_codes(weight: Quantized, codes_name: str) -> str:
    stem, _, ending = weight.format.names[0].partition("}")
    if not codes_name.endswith(ending):
        raise _wrong_ending(weight, ending, codes_name)
    return codes_name.removesuffix(ending) + (".weight" if stem == "{module" else "")


def _refuse_unrecognisable(weight: Quantized, target: str) -> None:
    endings = weight.format.endings
    templates = [*weight.format.names, *(template for template, _ in weight.companions)]
    if weight.name.endswith(".weight") and any(template.startswith("{module}") for template in templates):
        endings = (".weight",)
    if target != weight.name and not target.endswith(endings):
        raise _wrong_ending(weight, " or ".join(endings), target)


def _wrong_ending(weight: Quantized, ending: str, given: str) -> RefusedError:
    return RefusedError(f"rename: {weight.name} is quantized, so its new name must end in {ending}, unlike {given}.")


def _refuse_other_orientation(weight: Quantized, old_role: Role, target: str, result: Component) -> None:
    """Refuses a rename after which a quantized Conv1D weight would be read transposed, as only its name tells that."""
    is_conv1d = result.roles.of(target, weight.shape) is Role.CONV1D
    if isinstance(weight.format.codec, Transposed):
        is_misread = not is_conv1d
    else:
        is_misread = is_conv1d and old_role is not Role.CONV1D
    if is_misread:
        raise RefusedError(
            f"rename: as {target}, the quantized {weight.name} would be read transposed. Dequantize first."
        )


def _refuse_clashes(names: Mapping[str, str]) -> None:
    owners: dict[str, str] = {}
    for old, new in names.items():
        if owners.setdefault(new, old) != old:
            raise RefusedError(f"rename gives both {owners[new]} and {old} the name {new}.")


def _lookup(mapping: Mapping[str, str], model: Model) -> Renamer:
    """Turns a mapping from tensor or module names to new ones into a function of a tensor's name."""
    if not isinstance(mapping, Mapping) or not all(isinstance(name, str) for name in mapping.values()):
        raise RefusedError(f"rename: expected a function or a mapping from names to names, found {mapping!r:.200}.")
    names = {folder: names_of(component) for folder, component in model.components.items()}
    known = {prefix for folder in names for name in names[folder] for prefix in _prefixes(key_of(folder, name))}
    if unknown := [str(key) for key in mapping if key not in known]:
        match(unknown, names, "rename")
        raise RefusedError(f"rename: {some(unknown)} is not the whole name of a tensor or module. Pass a function.")

    def new_key(key: str) -> str:
        for prefix in _prefixes(key):
            if prefix in mapping:
                return (mapping[prefix] + key.removeprefix(prefix)).removeprefix(".")
        return key

    return new_key


def _prefixes(key: str) -> list[str]:
    """A dotted tensor name and the name of each module that contains the tensor, longest first."""
    dots = [position for position in range(1, len(key)) if key[position] == "."]
    return [key, *(key[:position] for position in reversed(dots))]


def _new_name(new_key: Renamer, folder: str, name: str) -> str:
    key = key_of(folder, name)
    prefix = key_of(folder, "")
    given: object = new_key(key)
    if not isinstance(given, str) or given.removeprefix(prefix) in ("", METADATA):
        raise RefusedError(f"rename: expected a new name for {key}, found {given!r}.")
    if not given.startswith(prefix):
        raise RefusedError(f"rename: {key} cannot leave its subfolder to become {given}.")
    refuse_broken_text(given, "rename")
    return given.removeprefix(prefix)
