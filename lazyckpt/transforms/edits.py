"""Plain edits: `cast`, `select`, `drop` and `rename`. A quantized weight moves with its scales."""

from collections.abc import Callable, Mapping, Sequence

from lazyckpt.containers.checks import METADATA, refuse_broken_text
from lazyckpt.errors import RefusedError, some
from lazyckpt.formats import find_quantized, stored_names
from lazyckpt.formats.architectures import draft_matrices, module_of
from lazyckpt.formats.base import Quantized
from lazyckpt.formats.config import after_edit, with_dtype
from lazyckpt.graph.cast import cast as cast_node
from lazyckpt.graph.dtypes import BYTE_FLOATS, DENSE_FLOATS, parse_float_dtype
from lazyckpt.model import ROOT, Config, Model, Step, key_of
from lazyckpt.transforms.dequantize import mend_config_copies
from lazyckpt.transforms.patterns import as_list, match

_MULTI_TOKEN_COUNTS = ("num_nextn_predict_layers", "mtp_num_hidden_layers")


def cast(model: Model, dtype: object) -> Model:
    target = parse_float_dtype(dtype)
    action = f"cast to {target}"
    components, actions = {}, {}
    left_alone: dict[str, str] = {}
    for folder, component in model.components.items():
        quantized = find_quantized(component)
        parts, tensors = stored_names(quantized.values()), dict(component.tensors)
        left_alone |= {key_of(folder, name): "it is quantized" for name in quantized}
        for name, node in component.tensors.items():
            if name not in parts and node.dtype in (*DENSE_FLOATS, *BYTE_FLOATS) and node.dtype is not target:
                tensors[name] = cast_node(node, target, key_of(folder, name))
                actions[key_of(folder, name)] = action
        components[folder] = with_dtype(component.with_tensors(tensors), target)
    return model.after(Step("cast", {"dtype": target.name}, actions, left_alone=left_alone), components)


def keep(model: Model, patterns: Sequence[str], matching: bool) -> Model:
    """`select` keeps what matches, and `drop` what does not."""
    step = "select" if matching else "drop"
    listed = [pattern for item in patterns for pattern in as_list(item, step) or ()]
    if not listed:
        raise RefusedError(f"{step} needs at least one pattern.")
    found = {folder: find_quantized(component) for folder, component in model.components.items()}
    matched = match(
        listed, {folder: {**part.tensors, **found[folder]} for folder, part in model.components.items()}, step
    )

    components = {}
    actions: dict[str, str] = {}
    for folder, component in model.components.items():
        hits = matched[folder]
        for weight in found[folder].values():
            codes, *scales = weight.parts
            if weight.name in hits or codes in hits or (matching and hits.intersection(scales)):
                hits |= stored_names([weight])
            elif lone := hits.intersection(scales):
                raise RefusedError(
                    f"Dropping {some(lone)} would spoil {weight.name}. Drop the whole weight, or dequantize."
                )
        tensors = {name: node for name, node in component.tensors.items() if (name in hits) == matching}
        actions |= {key_of(folder, name): "dropped" for name in component.tensors if name not in tensors}
        components[folder] = component.with_tensors(tensors)
        if not any(next(iter(weight.parts)) in tensors for weight in found[folder].values()):
            components[folder] = after_edit(components[folder], ())
    notes: tuple[str, ...] = ()
    if model.root.setting(*_MULTI_TOKEN_COUNTS) and draft_matrices(model.root) and not draft_matrices(components[ROOT]):
        components[ROOT] = components[ROOT].with_config(_without_multi_token_layers(components[ROOT].config or {}))
        notes = ("No multi-token layer is left, so the config now counts none.",)
    result = model.after(Step(step, {"patterns": listed}, actions, notes=notes), components)
    if not any(component.tensors for component in result.components.values()):
        raise RefusedError(f"{step}: {some(listed)} leaves no tensor.")
    if model.root.tensors and not result.root.tensors:
        raise RefusedError(f"{step}: {some(listed)} leaves only a subfolder. Open that with subfolder= (--subfolder).")
    if _has_embedded_head(model) and not _has_embedded_head(result):
        from lazyckpt.transforms.draft import modelopt

        result = modelopt.remove(result)
    return mend_config_copies(result, {folder for folder in found if found[folder]})


def _without_multi_token_layers(section: Config) -> Config:
    nested = {key: _without_multi_token_layers(value) for key, value in section.items() if isinstance(value, dict)}
    return {**section, **nested, **{key: 0 for key in _MULTI_TOKEN_COUNTS if key in section}}


def _has_embedded_head(model: Model) -> bool:
    return any(name.startswith("eagle_module.") for name in model.root.tensors)


def rename(model: Model, renaming: Mapping[str, str] | Callable[[str], str]) -> Model:
    found = {folder: find_quantized(component) for folder, component in model.components.items()}
    new_key = renaming if callable(renaming) else _lookup(renaming, model, found)

    components = {}
    renamed: dict[str, str] = {}
    for folder, component in model.components.items():

        def new_name(name: str, folder: str = folder) -> str:
            return _checked_name(key_of(folder, name), new_key(key_of(folder, name)), folder)

        names = {name: new_name(name) for name in component.tensors}
        weights = {weight.name: _move_parts(weight, new_name(weight.name), names) for weight in found[folder].values()}
        owners: dict[str, str] = {}
        for old, new in names.items():
            if owners.setdefault(new, old) != old:
                raise RefusedError(f"rename gives both {owners[new]} and {old} the name {new}.")
        renamed |= {key_of(folder, old): key_of(folder, new) for old, new in names.items() if old != new}
        component = component.with_tensors({new: component.tensors[old] for old, new in names.items()})
        modules = {
            module_of(old): module_of(new)
            for old, new in (names | weights).items()
            if old != new and old.endswith(".weight")
        }
        components[folder] = after_edit(component, weights.values(), modules) if modules else component
        if lost := set(weights.values()) - find_quantized(components[folder]).keys():
            raise RefusedError(f"Under the name {some(lost)}, a quantized weight would no longer be recognised.")
    actions = {old: f"renamed to {new}" for old, new in renamed.items()}
    result = model.after(Step("rename", {"renamed": len(renamed)}, actions, renamed), components)
    return mend_config_copies(result, {folder for folder in found if found[folder]})


def _lookup(
    mapping: Mapping[str, str], model: Model, found: Mapping[str, Mapping[str, Quantized]]
) -> Callable[[str], str]:
    """A key of the mapping is a tensor's whole name, or a module's."""
    if not isinstance(mapping, Mapping) or not all(isinstance(name, str) for name in mapping.values()):
        raise RefusedError(f"rename: expected a function or a mapping from names to names, found {mapping!r:.200}.")

    def prefixes(key: str) -> list[str]:
        return [key, *(key[:position] for position in range(len(key) - 1, 0, -1) if key[position] == ".")]

    def new_key(key: str) -> str:
        prefix = next((prefix for prefix in prefixes(key) if prefix in mapping), None)
        return key if prefix is None else (mapping[prefix] + key[len(prefix) :]).removeprefix(".")

    names = {folder: {**component.tensors, **found[folder]} for folder, component in model.components.items()}
    known = {prefix for folder in names for name in names[folder] for prefix in prefixes(key_of(folder, name))}
    if unknown := [str(key) for key in mapping if key not in known]:
        match(unknown, names, "rename")
        raise RefusedError(f"rename: {some(unknown)} is not the whole name of a tensor or module. Pass a function.")
    return new_key


def _checked_name(key: str, new_key: object, folder: str) -> str:
    prefix = key_of(folder, "")
    if not isinstance(new_key, str) or new_key.removeprefix(prefix) in ("", METADATA):
        raise RefusedError(f"rename: expected a new name for {key}, found {new_key!r}.")
    if not new_key.startswith(prefix):
        raise RefusedError(f"rename: {key} cannot leave its subfolder to become {new_key}.")
    refuse_broken_text(new_key, "rename")
    return new_key.removeprefix(prefix)


def _move_parts(weight: Quantized, target: str, names: dict[str, str]) -> str:
    """Makes `names` move all of a weight's tensors together, and returns the weight's new name."""
    members = [*weight.parts, *weight.companions]
    stem = weight.name if all(name.startswith(weight.name) for name in members) else weight.name.rpartition(".")[0]
    own_suffix, codes_suffix = weight.name[len(stem) :], members[0][len(stem) :]
    given, suffix = (target, own_suffix) if target != weight.name else (names[members[0]], codes_suffix)
    if not given.endswith(suffix):
        raise RefusedError(f"rename: {weight.name} is quantized, so its new name must end in {suffix}, unlike {given}.")
    new_stem = given.removesuffix(suffix)
    for name in members:
        moved = new_stem + name[len(stem) :]
        if names[name] not in (name, moved):
            raise RefusedError(
                f"rename: {name} belongs to {weight.name}, so it must be called {moved}, not {names[name]}."
            )
        names[name] = moved
    return new_stem + own_suffix
