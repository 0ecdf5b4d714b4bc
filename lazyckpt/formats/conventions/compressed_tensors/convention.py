"""What compressed-tensors stores for each codec, and the config that says so. One config can hold several formats."""

import functools
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from lazyckpt.architectures.experts import is_expert
from lazyckpt.architectures.names import module_of
from lazyckpt.errors import RefusedError, some
from lazyckpt.formats.codecs import mxfp4, nvfp4
from lazyckpt.formats.codecs.fp8 import Fp8
from lazyckpt.formats.codecs.integer import Integers
from lazyckpt.formats.conventions import skip_lists
from lazyckpt.formats.conventions.base import BaseConvention, earlier_weights
from lazyckpt.formats.conventions.compressed_tensors.groups import METHOD, Groups, targets_for
from lazyckpt.formats.conventions.vllm_layers import VllmConfigReader, layers_of
from lazyckpt.graph.dtypes import INT64
from lazyckpt.graph.node import Node
from lazyckpt.graph.regions import Shape
from lazyckpt.graph.stored import constant
from lazyckpt.model import Change, Codec, Component, Config, Dense, Format, Quantized
from lazyckpt.model.weights import Parts

INPUT_GLOBAL_SCALE = "{module}.input_global_scale"
_MIXED = "mixed-precision"


class _Group(NamedTuple):
    settings: Config
    modules: list[str]


class CompressedTensors(BaseConvention):
    """Stores quantized weights and writes `quantization_config` in the compressed-tensors format, as vLLM reads it."""

    method = METHOD

    def store(self, codec: Codec, weight: Dense, parts: Parts) -> Parts:
        if not isinstance(codec, Integers):
            return parts
        codes, scales, *zeros = parts
        return codes, scales, _shape_tensor(weight.shape), *zeros

    def can_share_config(self, change: Change) -> bool:
        return change.before.quantization_config.get("quant_method") == METHOD

    def entry(self, change: Change) -> Config:
        """Writes the quantization config. Modules that were quantized before keep their settings."""
        _refuse_experts_with_zeros(change)
        old = change.before.quantization_config
        groups = _groups_after(change, Groups(old))
        targets = targets_for([group.modules for group in groups])
        described = [{"targets": names, **group.settings} for names, group in zip(targets, groups, strict=True)]
        described += [group for group in Groups(old).by_name.values() if not group.get("weights")]
        entry = {
            **old,
            "quant_method": METHOD,
            "format": _overall_format({group.settings["format"] for group in groups}),
            "quantization_status": "compressed",
            "config_groups": {f"group_{number}": group for number, group in enumerate(described)},
            "ignore": skip_lists.skip_list(change.after, marks_patterns=True),
        }
        if len(groups) > 1:
            _add_targets_for_vllm(entry, change.after)
        return entry

    def mended(self, change: Change) -> Config:
        return with_mended_groups(super().mended(change), change)


COMPRESSED_TENSORS = CompressedTensors()

FP8_ROWS = Format("fp8", Fp8(narrow=True), COMPRESSED_TENSORS, ("{weight}", "{weight}_scale"))
MXFP4 = Format("mxfp4", mxfp4.Mxfp4(), COMPRESSED_TENSORS, ("{weight}_packed", "{weight}_scale"), endings=(".weight",))
NVFP4 = Format(
    "nvfp4",
    nvfp4.Nvfp4(),
    COMPRESSED_TENSORS,
    ("{weight}_packed", "{weight}_scale", "{weight}_global_scale"),
    endings=(".weight",),
)


def packed_integers(bits: int, group: int | None, *, has_zeros: bool) -> Format:
    """Describes compressed-tensors' `pack-quantized` integer format, for this bit width and group size."""
    names = ["{weight}_packed", "{weight}_scale", "{weight}_shape"]
    if has_zeros:
        names.append("{weight}_zero_point")
    codec = Integers.packed(bits, group, has_zeros=has_zeros)
    return Format(f"int{bits}", codec, COMPRESSED_TENSORS, tuple(names), endings=(".weight",))


@functools.lru_cache(maxsize=256)
def _shape_tensor(shape: Shape) -> Node:
    return constant(np.array(shape, np.int64), INT64)


def _kind_of(weight: Quantized) -> tuple[Codec, bool]:
    """A weight's codec and whether it has an input scale, which together decide its config group."""
    return weight.format.codec, any(template == INPUT_GLOBAL_SCALE for template, _ in weight.companions)


def _settings_of(codec: Codec, *, has_input_scale: bool) -> Config:
    """Builds the compressed-tensors config group for a codec, as llmcompressor would write it."""
    if isinstance(codec, Integers):
        weights = {"num_bits": codec.bits, "type": "int", "symmetric": not codec.has_zeros, "dynamic": False}
        if codec.group is None:
            weights["strategy"] = "channel"
        else:
            weights |= {"strategy": "group", "group_size": codec.group}
        return {"format": "pack-quantized", "weights": weights}
    if isinstance(codec, mxfp4.Mxfp4):
        return _four_bit_floats("mxfp4-pack-quantized", "group", mxfp4.GROUP, "torch.uint8")
    if isinstance(codec, nvfp4.Nvfp4):
        settings = _four_bit_floats("nvfp4-pack-quantized", "tensor_group", nvfp4.GROUP, "torch.float8_e4m3fn")
        if has_input_scale:
            return {**settings, "input_activations": {**settings["weights"], "dynamic": "local"}}
        return settings
    if codec == FP8_ROWS.codec:
        numbers = {"num_bits": 8, "type": "float", "symmetric": True}
        return {
            "format": "float-quantized",
            "weights": numbers | {"strategy": "channel", "dynamic": False},
            "input_activations": numbers | {"strategy": "token", "dynamic": True},
        }
    raise ValueError(f"no compressed-tensors settings are known for {codec}")


def _four_bit_floats(format: str, strategy: str, group_size: int, scale_dtype: str) -> Config:
    numbers = {"num_bits": 4, "type": "float", "symmetric": True, "dynamic": False}
    grouping = {"strategy": strategy, "group_size": group_size, "scale_dtype": scale_dtype}
    return {"format": format, "weights": numbers | grouping}


def _add_targets_for_vllm(entry: dict[str, Any], component: Component) -> None:
    """Adds vLLM's own name for each quantized layer that it would find in no group, as after one of its renames."""
    reading, groups = VllmConfigReader(component.served, entry), Groups(entry)
    for layer in layers_of(component, component.quantized.values())[0]:
        is_missed = layer.kind.quantizable and not layer.is_experts and reading.groups_of(layer) == {None}
        if is_missed and (name := groups.covering(module_of(layer.weights[0].name))):
            groups.by_name[name]["targets"].append(layer.name)


def _overall_format(formats: set[str]) -> str:
    return next(iter(formats)) if len(formats) == 1 else _MIXED


def _refuse_experts_with_zeros(change: Change) -> None:
    experts = [
        module_of(weight.name)
        for weight in change.added
        if "{weight}_zero_point" in weight.format.names and is_expert(weight.name)
    ]
    if experts:
        raise RefusedError(
            f"transformers cannot load experts with zero points, as {some(experts, 2)} would have. "
            "Leave out asymmetric."
        )


def _groups_after(change: Change, old: Groups) -> list[_Group]:
    kept: dict[str, list[str]] = {}
    for weight in earlier_weights(change):
        module = module_of(weight.name)
        name = old.covering(module)
        if name is None:
            raise RefusedError(f"{module} is quantized, but no group of the config covers it. Dequantize first.")
        kept.setdefault(name, []).append(module)
    groups = [_Group(old.settings(name), modules) for name, modules in kept.items()]

    for (codec, has_input_scale), weights in itertools.groupby(change.added, key=_kind_of):
        modules = [module_of(weight.name) for weight in weights]
        settings = _settings_of(codec, has_input_scale=has_input_scale)
        if same := next((group for group in groups if group.settings == settings), None):
            same.modules.extend(modules)
        else:
            groups.append(_Group(settings, modules))
    # transformers gives all experts the first group that mentions any.
    return sorted(groups, key=lambda group: not any(map(is_expert, group.modules)))


def with_mended_groups(entry: Config, change: Change) -> Config:
    """Updates `config_groups`: targets follow renamed modules, and a group without weights is removed."""
    groups = Groups(entry)
    renamed = skip_lists.renamed_modules(change)
    emptied = _emptied(groups, change)
    if not groups.by_name or not (renamed or emptied):
        return entry
    kept = {name: _retargeted(group, renamed) for name, group in groups.by_name.items() if name not in emptied}
    mended = {**entry, "config_groups": kept}
    formats = {groups.settings(name)["format"] for name, group in kept.items() if group.get("weights")}
    if entry.get("format") == _MIXED:
        mended["format"] = _overall_format(formats)
    return mended


def _emptied(groups: Groups, change: Change) -> set[str | None]:
    before = change.before.quantized
    after = change.after.quantized
    if len(groups.by_name) < 2 or len(after) == len(before):
        return set()
    remaining = [name for name in before if change.renamed.get(name, name) in after]
    in_use = {groups.covering(module_of(name)) for name in remaining}
    return {groups.covering(module_of(name)) for name in before} - in_use


def _retargeted(group: dict[str, Any], renamed: Mapping[str, str]) -> Config:
    if not renamed:
        return group
    targets = skip_lists.names_in(group, "targets")
    followers = [new for old, new in renamed.items() if any(skip_lists.matches(old, target) for target in targets)]
    unmoved = [target for target in targets if target not in renamed]
    return group | {"targets": list(dict.fromkeys([*unmoved, *followers]))}
