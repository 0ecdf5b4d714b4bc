"""`dequantize`: decoding each weight in whatever format it has."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from lazyckpt.errors import RefusedError, some
from lazyckpt.formats.companions import quantization_leftovers, unscaled_fp8
from lazyckpt.formats.mlx_folder import from_mlx, is_dense_mlx, missing_tower
from lazyckpt.graph.collector import collector_paused
from lazyckpt.graph.dtypes import FLOAT32, DType, parse_float_dtype
from lazyckpt.hazards import Hazard, Risk
from lazyckpt.loaders.output import is_newly_misread, refuse_misfit_for_target
from lazyckpt.model import ROOT, Component, Dense, Model, Quantized, Step, Weight, key_of
from lazyckpt.model.configs import is_mlx_entry
from lazyckpt.namings import expert_stacks
from lazyckpt.steps.channel_scaling import without_scaling
from lazyckpt.steps.patterns import Patterns, as_list, names_of, select

_UNSCALED = "scaled back to the original's channels"


@collector_paused()
def dequantize(model: Model, dtype: object, include: Patterns, exclude: Patterns, *, unscales: bool = True) -> Model:
    """The model with the selected quantized weights decoded to `dtype`, or else to the model's own.

    With `unscales`, it also undoes the scaling of channels between weights that are then all dense.
    """
    wanted = None if dtype is None else parse_float_dtype(dtype)
    include = as_list(include, "include")
    exclude = as_list(exclude, "exclude")
    names = {folder: names_of(component) for folder, component in model.components.items()}

    components = {}
    decoded_count = 0
    hazards: list[Hazard] = []
    actions: dict[str, str] = {}
    left_alone: dict[str, str] = {}
    for folder, selection in select(names, include, exclude).items():
        component = model.components[folder]
        _refuse_unscaled(component)
        chosen = []
        for name, weight in component.quantized.items():
            if reason := selection.reason_to_skip([name, *weight.stored_names()]):
                left_alone[key_of(folder, name)] = reason
            else:
                chosen.append(weight)
        decoded_count += len(chosen)
        decoding = _Decoding(component)
        if wanted:
            decoding.cast(_dtype_to_follow(model, folder), wanted)
        if chosen:
            decoding.decode(chosen, wanted or component.own_dtype())
        result = component.with_weights(decoding.weights.values())
        if is_dense_mlx(component) or (is_mlx_entry(component.quantization_config) and not result.quantized):
            result, arranged = from_mlx(component, result)
            decoding.actions |= arranged
            hazards += missing_tower(component)
        if wanted and decoding.actions:
            result = result.with_declared_dtype(wanted)
        if unscales:
            result, restored = without_scaling(result)
            for name in restored:
                for stored in component.weights[name].tensors() if name in component.weights else [name]:
                    decoding.actions[stored] = ", and ".join(filter(None, [decoding.actions.get(stored), _UNSCALED]))
        components[folder] = result
        # The record outlives the step, so it takes the strings that the source has anyway, and not their copies.
        own = {name: name for name in component.tensors}
        actions |= {key_of(folder, own.get(name, name)): action for name, action in decoding.actions.items()}

    if include is not None and not decoded_count:
        raise RefusedError(f"include: {some(include)} matches no quantized weight that is not also excluded.")
    notes = () if decoded_count or left_alone else ("dequantize found no quantized weight.",)
    options = {"dtype": wanted and wanted.name, "include": include, "exclude": exclude}
    if decoded_count and left_alone:
        mixed = model.with_components(components)
        refuse_misfit_for_target(mixed, model.target)
        model = replace(model, chose_format=model.chose_format or is_newly_misread(model, mixed))
    elif decoded_count:
        model = without_mostly_dense(model)
    step = Step("dequantize", options, actions, left_alone=left_alone, notes=notes, hazards=tuple(hazards))
    return model.after(step, components)


def in_transformers_layout(model: Model) -> Model:
    """Gives an unquantized MLX folder transformers' names, shapes and norms. Any other model is returned as it is."""
    return dequantize(model, None, None, None) if is_dense_mlx(model.root) else model


def without_mostly_dense(model: Model) -> Model:
    """Withdraws an earlier `quantize`'s objection that it left most of the model's weights unquantized."""
    return replace(model, hazards=tuple(hazard for hazard in model.hazards if hazard.name is not Risk.MOSTLY_DENSE))


def _refuse_unscaled(component: Component) -> None:
    # Beside quantized weights, only a layout that has plain FP8 too gets this far.
    if (unscaled := unscaled_fp8(component)) and not component.quantized:
        raise RefusedError(
            f"No scale was found for the FP8 tensor {some(unscaled)}. Is a shard missing? "
            "If these are plain FP8 values, use cast (--cast) instead."
        )


def _dtype_to_follow(model: Model, folder: str) -> DType:
    """The model's main float dtype. `dequantize(dtype)` also casts the unquantized tensors that have this one."""
    component = model.components[folder]
    # A dense component beside a quantized root, such as a draft head, follows the root.
    own = component.own_dtype() if component.quantized else model.root.own_dtype()
    if folder != ROOT:
        return own
    # A config may declare a dtype that no tensor has, or float32, which a few have on purpose.
    if own is FLOAT32 or all(weight.dtype is not own for weight in component.dense.values()):
        return component.main_dtype() or own
    return own


class _Decoding:
    """Decodes and casts one component's weights, and records what happened to each stored tensor."""

    def __init__(self, component: Component) -> None:
        self._component = component
        self.weights: dict[str, Weight] = dict(component.weights)
        self.actions: dict[str, str] = {}

    def cast(self, source: DType, target: DType) -> None:
        for name, weight in self._component.dense.items():
            if weight.dtype is source and (own := self._component.dtype_after_cast(name, source, target)) is not source:
                self.weights[name] = Dense(name, weight.decode(own))
                self.actions[name] = f"cast to {own}"

    def decode(self, chosen: Sequence[Quantized], dtype: DType) -> None:
        @cache  # So that weights share the text.
        def decoded_from(format: str) -> str:
            return f"decoded from {format} to {dtype}"

        for weight in chosen:
            del self.weights[weight.name]
            self.weights[weight.name] = Dense(weight.name, weight.decode(dtype))
            if weight.companions:
                self.actions |= dict.fromkeys(weight.tensors(), "dropped, as its weight is now dense")
            self.actions |= dict.fromkeys(weight.stored_names(), decoded_from(weight.format.name))
        if len(chosen) == len(self._component.quantized):
            self._finish(dtype)
            self._fuse_experts()

    def _finish(self, dtype: DType) -> None:
        """Removes what is left of the old format: FP8 tensors without a scale, markers and KV-cache scales."""
        for name in unscaled_fp8(self._component):
            self.weights[name] = Dense(name, self._component.dense[name].decode(dtype))
            self.actions[name] = f"cast to {dtype}, as it has no scale"
        for name in quantization_leftovers(self._component):
            del self.weights[name]
            self.actions[name] = "dropped with the quantization config"

    def _fuse_experts(self) -> None:
        layout = self._component.expert_layout
        architecture = self._component.architecture
        if not layout or not layout.single_only_if_quantized or architecture.interleaves_gate_and_up:
            return
        tensors = {name: weight.node for name, weight in self.weights.items() if isinstance(weight, Dense)}
        fused = expert_stacks.fused(tensors, layout)
        # transformers turns such a stack only if its shape shows the need, so it would misread a square one.
        is_turned_on_loading = layout.transposed and not architecture.stacks_inputs_first
        stacks = (node for name, node in fused.items() if name not in tensors)
        if is_turned_on_loading and any(node.shape[1] == node.shape[2] for node in stacks):
            return
        self.weights = {name: Dense(name, node) for name, node in fused.items()}
