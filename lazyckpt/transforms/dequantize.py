"""`dequantize`: decoding each weight in whatever format it has."""

import re
from collections.abc import Mapping
from dataclasses import replace

from lazyckpt.errors import RefusedError, some
from lazyckpt.formats import experts, find_quantized, stored_names
from lazyckpt.formats.base import Quantized
from lazyckpt.formats.config import after_edit, dense_modules, quantization_config, with_dtype
from lazyckpt.graph.cast import cast
from lazyckpt.graph.dtypes import BFLOAT16, BYTE_FLOATS, FLOAT32, DType, parse_float_dtype
from lazyckpt.graph.node import Node
from lazyckpt.model import ROOT, Component, Model, Step, key_of
from lazyckpt.storage.jsonfile import json_source, read_object
from lazyckpt.transforms.patterns import Patterns, as_list, match

# Side files that repeat the quantization config, and would mislead a loader once it is gone.
_CONFIG_COPIES = (
    "hf_quant_config.json",
    "quantize_config.json",
    "quant_config.json",
    "quantization_config.json",
)
_CACHE_SCALE = re.compile(r".*\.[qkv]_(scale|zero_point)")


def own_dtype(component: Component, quantized: Mapping[str, Quantized]) -> DType:
    """The dtype that the config declares, else that of the dense matrices, else bfloat16."""
    parts, tensors = stored_names(quantized.values()), component.tensors
    by_matrices = component.main_dtype(lambda name: name in parts or len(tensors[name].shape) < 2)
    return component.declared_dtype or by_matrices or BFLOAT16


def decoded(component: Component, name: str, dtype: DType | None = None) -> Node | None:
    """One weight by its dense name, decoded if it is quantized."""
    quantized = find_quantized(component)
    if name in quantized:
        return quantized[name].decode(dtype or own_dtype(component, quantized))
    return component.tensors.get(name)


def dequantize(model: Model, dtype: object, include: Patterns, exclude: Patterns) -> Model:
    wanted = None if dtype is None else parse_float_dtype(dtype)
    include, exclude = as_list(include, "include"), as_list(exclude, "exclude")
    found = {folder: find_quantized(component) for folder, component in model.components.items()}
    names = {folder: {**component.tensors, **found[folder]} for folder, component in model.components.items()}
    included = None if include is None else match(include, names, "include")
    excluded = match(exclude or (), names, "exclude")

    actions: dict[str, str] = {}
    warnings: list[str] = []
    components, left_alone, decoded_count = {}, {}, 0
    for folder, component in model.components.items():
        quantized, chosen = found[folder], []
        if not quantized and (bare := [name for name, node in component.tensors.items() if node.dtype in BYTE_FLOATS]):
            raise RefusedError(
                f"No scale was found for the FP8 tensor {some(bare)}. Is a shard missing? "
                "If these are plain FP8 values, use cast (--cast) instead."
            )
        for name, weight in quantized.items():
            aliases = {name, *weight.parts}
            if aliases & excluded[folder] or (included is not None and not aliases & included[folder]):
                left_alone[key_of(folder, name)] = (
                    "it is excluded" if aliases & excluded[folder] else "it is not included"
                )
            else:
                chosen.append(weight)
        decoded_count += len(chosen)
        # A dense component beside a quantized root, such as a draft head, follows the root.
        own = own_dtype(component, quantized) if quantized else own_dtype(model.root, found[ROOT])
        components[folder] = _decode_component(folder, component, quantized, chosen, own, wanted, actions)
        if 0 < len(chosen) < len(quantized):
            remaining = [name for name in quantized if key_of(folder, name) in left_alone]
            warnings += experts.loader_warnings(components[folder], remaining)

    if include is not None and not decoded_count:
        raise RefusedError(f"include: {some(include)} matches no quantized weight that is not also excluded.")
    notes = () if any(found.values()) else ("dequantize found no quantized weight.",)
    options = {"dtype": wanted and wanted.name, "include": include, "exclude": exclude}
    step = Step("dequantize", options, actions, left_alone=left_alone, notes=notes, warnings=tuple(warnings))
    result = model.after(step, components)
    return mend_config_copies(result, {folder for folder in found if found[folder]})


def _decode_component(
    folder: str,
    component: Component,
    quantized: Mapping[str, Quantized],
    chosen: list[Quantized],
    own: DType,
    wanted: DType | None,
    actions: dict[str, str],
) -> Component:
    tensors, target = dict(component.tensors), wanted or own
    followed = False
    if wanted:
        parts = stored_names(quantized.values())
        present = {node.dtype for name, node in tensors.items() if name not in parts}
        main = own
        # A config may declare a dtype that no tensor has, or float32, which a few have on purpose.
        if folder == ROOT and (own not in present or own is FLOAT32):
            main = component.main_dtype(lambda name: name in parts or len(tensors[name].shape) < 2) or own
        for name, node in component.tensors.items():
            if name not in parts and node.dtype is main is not wanted:
                tensors[name], followed = cast(node, wanted, name), True
                actions[key_of(folder, name)] = f"cast to {wanted}"
    for weight in chosen:
        action = f"decoded from {weight.format} to {target}"
        for name in (*weight.parts, *weight.companions):
            del tensors[name]
            actions[key_of(folder, name)] = action if name in weight.parts else "dropped, as its weight is now dense"
        if weight.name in tensors:
            raise RefusedError(f"{weight.name} is stored both dense and as {some(weight.parts)}. Remove the stale one.")
        tensors[weight.name] = weight.decode(target)

    remaining = quantized.keys() - {weight.name for weight in chosen}
    if chosen and not remaining and quantization_config(component):
        for name in list(filter(_CACHE_SCALE.fullmatch, tensors)):
            del tensors[name]
            actions[key_of(folder, name)] = "dropped with the quantization config"
    component = component.with_tensors(tensors)
    if chosen and not remaining:
        component = component.with_tensors(experts.fused_again(component))
    if chosen:
        component = after_edit(component, sorted(remaining))
    return with_dtype(component, wanted) if wanted and (chosen or followed) else component


def mend_config_copies(model: Model, folders: set[str]) -> Model:
    """For `folders` that were quantized, drops or updates the side files that repeat their config."""
    files, left_behind = dict(model.files), dict(model.left_behind)
    for folder in folders:
        component = model.components[folder]
        for path in (key_of(folder, name) for name in _CONFIG_COPIES):
            if path not in files:
                continue
            if not find_quantized(component):
                del files[path]
                left_behind[path] = "it describes quantized weights that are gone"
            elif isinstance(section := (copy := read_object(files[path])).get("quantization"), dict):
                skipped = dict.fromkeys([*(section.get("exclude_modules") or ()), *dense_modules(component)])
                files[path] = json_source(copy | {"quantization": section | {"exclude_modules": list(skipped)}}, path)
    return replace(model, files=files, left_behind=left_behind)
