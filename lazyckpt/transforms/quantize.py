"""`quantize` and `fake_quantize`: encoding the chosen weights."""

from collections.abc import Mapping
from typing import Any

from lazyckpt.errors import RefusedError, some
from lazyckpt.formats import make_scheme, mixing
from lazyckpt.graph.views import transpose
from lazyckpt.model import Component, Model, Step, key_of
from lazyckpt.transforms.choice import Choice, choose, upright
from lazyckpt.transforms.patterns import Patterns, as_list


def quantize(
    model: Model, format: str, include: Patterns, exclude: Patterns, options: Mapping[str, Any], fake: bool
) -> Model:
    scheme = make_scheme(format, options)
    include, exclude = as_list(include, "include"), as_list(exclude, "exclude")
    choices = choose(model, scheme, include, exclude, fake)

    components, converted = {}, 0
    actions: dict[str, str] = {}
    left_alone: dict[str, str] = {}
    warnings: list[str] = []
    action = f"rounded through {scheme.name}" if fake else f"quantized to {scheme.name}"
    for folder, choice in choices.items():
        component = model.components[folder]
        done = {weight.name: action for weight in choice.weights}
        done |= {stack.name: f"{action}, expert by expert" for stack in choice.stacks}
        actions |= {key_of(folder, name): what for name, what in done.items()}
        left_alone |= {key_of(folder, name): why for name, why in choice.left_alone.items()}
        converted += sum(component.tensors[name].nbytes for name in done)
        if done:
            components[folder] = _round(component, choice) if fake else _encode(component, choice, warnings)

    if unfit := [key_of(folder, weight.name) for folder, choice in choices.items() for weight in choice.unfit]:
        warnings.append(f"{scheme.name} cannot hold {some(unfit)}, left dense. The plan gives each reason.")
    record = Step(
        "fake_quantize" if fake else "quantize",
        {"format": scheme.name, **scheme.options, "include": include, "exclude": exclude},
        actions,
        left_alone=left_alone,
        share=converted / sum(node.nbytes for _, node in model.items()),
        warnings=tuple(warnings),
    )
    return model.after(record, components)


def _encode(component: Component, choice: Choice, warnings: list[str]) -> Component:
    scheme, tensors = choice.scheme, dict(component.tensors)
    weights = [*choice.weights, *(matrix for stack in choice.stacks for matrix in stack.matrices)]
    for name in [*(weight.name for weight in choice.weights), *(stack.name for stack in choice.stacks)]:
        del tensors[name]
    if twice := [
        matrix.name for stack in choice.stacks for matrix in stack.matrices if matrix.name in component.tensors
    ]:
        raise RefusedError(f"{some(twice)} is stored both alone and in a stack of experts. Drop the stale one.")
    for encoded in scheme.encode(weights):
        if taken := [name for name in encoded.parts if name in tensors]:
            raise RefusedError(f"Quantizing {encoded.name} would overwrite {some(taken)}. Rename or drop that first.")
        tensors.update(encoded.parts)
    added = [weight.name for weight in weights]
    component = mixing.configure(component.with_tensors(tensors), scheme, choice.earlier, added)
    warnings += [*scheme.warnings(component, weights), *mixing.loader_warnings(component, [*choice.earlier, *added])]
    return component


def _round(component: Component, choice: Choice) -> Component:
    scheme, tensors = choice.scheme, dict(component.tensors)
    turned = [upright(scheme, weight) for weight in choice.weights]
    for weight, given, encoded in zip(choice.weights, turned, scheme.encode(turned), strict=True):
        rounded = encoded.decode(weight.node.dtype)
        tensors[weight.name] = rounded if given is weight else transpose(rounded)
    for stack in choice.stacks:
        dtype = tensors[stack.name].dtype
        tensors[stack.name] = stack.join([encoded.decode(dtype) for encoded in scheme.encode(stack.matrices)])
    return component.with_tensors(tensors)
