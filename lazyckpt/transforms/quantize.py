"""`quantize` and `fake_quantize`: encoding the chosen weights."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

from lazyckpt.errors import RefusedError, some
from lazyckpt.formats.conventions import grok, mlx
from lazyckpt.formats.scheme import Candidate
from lazyckpt.formats.schemes import is_scheme, make_scheme
from lazyckpt.graph.collector import collector_paused
from lazyckpt.loaders import LOADERS, loaders_for, sole_reader, vllm_gpus
from lazyckpt.loaders.output import refuse_misfit_for_target
from lazyckpt.loaders.transformers.decoding import with_decoding_settled
from lazyckpt.loaders.vllm import Vllm
from lazyckpt.model import ROOT, Component, Dense, Model, Quantized, Step, Weight, key_of
from lazyckpt.transforms.adapters import is_adapter
from lazyckpt.transforms.choice import Choice, candidates_of, choose, mostly_dense_hazards, without_mostly_dense
from lazyckpt.transforms.methods import NEAREST, Accuracy, make_method, moved_layers_hazards
from lazyckpt.transforms.mlx_layout import for_mlx_lm
from lazyckpt.transforms.patterns import Patterns, as_list

_Encode: TypeAlias = Callable[[Sequence[Candidate]], list[Quantized]]


@collector_paused()
def quantize(
    model: Model,
    format: str,
    include: Patterns,
    exclude: Patterns,
    options: Mapping[str, Any],
    fake: bool,
    target: str | None = None,
    accuracy: Accuracy = NEAREST,
) -> Model:
    include = as_list(include, "include")
    exclude = as_list(exclude, "exclude")
    if not is_scheme(format):
        from lazyckpt.formats.ggml_mixes import mix_named
        from lazyckpt.transforms.ggml import quantize_to_mix

        if mix := mix_named(format):
            _refuse_adapter(model.root)
            return quantize_to_mix(model, mix, include, exclude, options, fake, target, accuracy)
    scheme = make_scheme(format, options)
    loaders = [] if fake else loaders_for(target)
    if not fake:
        _refuse_adapter(model.root)
    if not fake and scheme.name == mlx.NAME:
        model = for_mlx_lm(model)
        loaders = loaders_for(target or "mlx-lm")
    choices = choose(model, scheme, include, exclude, loaders)
    scheme = next(iter(choices.values())).scheme
    method = make_method(model, scheme, accuracy, fake)

    action = f"rounded through {scheme.name}" if fake else f"quantized to {scheme.name}"
    components = {}
    converted_bytes = 0
    actions: dict[str, str] = {}
    left_alone: dict[str, str] = {}
    warnings: list[str] = []
    for folder, choice in choices.items():
        component = model.components[folder]
        for weight in choice.weights:
            actions[key_of(folder, weight.name)] = action
            converted_bytes += weight.node.nbytes
        for stack in choice.stacks:
            actions[key_of(folder, stack.name)] = f"{action}, expert by expert"
            converted_bytes += component.tensors[stack.name].nbytes
        left_alone |= {key_of(folder, name): why for name, why in choice.left_alone.items()}
        if not choice.weights and not choice.stacks:
            continue
        encode = partial(method.encode, folder, choice.scheme)
        if fake:
            components[folder] = _rounded(component, choice, encode)
        else:
            components[folder] = with_decoding_settled(model, _encoded(component, choice, encode, warnings))

    recipe = {"format": scheme.name, **scheme.options, "include": include, "exclude": exclude, **method.options}
    if target is not None:
        recipe["target"] = loaders[0].target
    notes = _guess_notes(model, choices)
    hazards = moved_layers_hazards(model, accuracy)
    if not fake:
        model = replace(model, target=recipe.get("target"), chose_format=True)
        if ROOT in components and any(isinstance(one, Vllm) and one.reads_format(scheme.format) for one in loaders):
            notes += _gpu_notes(components[ROOT])
        quantized = model.with_components(components)
        refuse_misfit_for_target(quantized, target)
        names_loader = target is not None or sole_reader(quantized.root) or scheme.format is grok.FP8
        if names_loader or 2 * converted_bytes > model.nbytes:
            model = without_mostly_dense(model)
        else:
            hazards += mostly_dense_hazards(scheme.name, choices, converted_bytes)
    step = Step(
        "fake_quantize" if fake else "quantize",
        recipe,
        actions,
        left_alone=left_alone,
        notes=notes,
        share=converted_bytes / model.nbytes,
        warnings=(*warnings, *_unfit_warnings(scheme.name, choices)),
        hazards=tuple(hazards),
        repeatable=method.is_repeatable,
        conclude=method.conclude,
    )
    return model.after(step, components, reading=method.reading)


def _gpu_notes(component: Component) -> tuple[str, ...]:
    remark = component.served.name and vllm_gpus.remark_on_gpus(component)
    return (remark,) if remark else ()


def _guess_notes(model: Model, choices: Mapping[str, Choice]) -> tuple[str, ...]:
    unknown = [name for folder in choices for name in model.components[folder].modules.unknown_types if name]
    if not unknown:
        return ()
    return (f"The model type {some(unknown)} is not known, so each weight's role was guessed from its name.",)


def _refuse_adapter(component: Component) -> None:
    if is_adapter(component):
        raise RefusedError(
            "This checkpoint is an adapter, and PEFT would read quantized factors as plain numbers. "
            "Merge it into its base with lora_merge (--lora), and quantize that."
        )


def _encoded(component: Component, choice: Choice, encode: _Encode, warnings: list[str]) -> Component:
    matrices = [matrix for stack in choice.stacks for matrix in candidates_of(stack)]
    if twice := [matrix.name for matrix in matrices if matrix.name in component.weights]:
        raise RefusedError(f"{some(twice)} is stored both alone and in a stack of experts. Drop the stale one.")
    weights = _untouched(component, choice)
    encoded = encode(choice.take_weights() + matrices)
    if not any(loader.reads(component, ROOT) for loader in LOADERS.values()):
        warnings += choice.scheme.warnings(encoded)
    return component.with_weights(weights + encoded)


def _untouched(component: Component, choice: Choice) -> list[Weight]:
    replaced = {weight.name for weight in choice.weights}
    replaced.update(stack.name for stack in choice.stacks)
    return [weight for name, weight in component.weights.items() if name not in replaced]


def _rounded(component: Component, choice: Choice, encode: _Encode) -> Component:
    rounded = []
    for weight, encoded in zip(choice.weights, encode(choice.weights), strict=True):
        rounded.append(Dense(weight.name, encoded.decode(weight.dtype)))
    for stack in choice.stacks:
        dtype = component.tensors[stack.name].dtype
        matrices = [encoded.decode(dtype) for encoded in encode(candidates_of(stack))]
        rounded.append(Dense(stack.name, stack.join(matrices)))
    return component.replacing(rounded)


def _unfit_warnings(format: str, choices: Mapping[str, Choice]) -> list[str]:
    unfit = [key_of(folder, weight.name) for folder, choice in choices.items() for weight in choice.unfit]
    if not unfit:
        return []
    warning = f"{format} cannot hold {some(unfit)}, left dense. The plan gives each reason."
    advice = next(choice.advice for choice in choices.values() if choice.unfit)
    return [f"{warning} {advice}" if advice else warning]
