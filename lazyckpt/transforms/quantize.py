"""`quantize` and `fake_quantize`: choosing the weights, and encoding them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lazyckpt.errors import RefusedError, some
from lazyckpt.formats import find_quantized, make_scheme
from lazyckpt.formats.architectures import Architecture, Role, module_of, tied_heads
from lazyckpt.formats.base import Scheme, Weight
from lazyckpt.formats.config import dense_modules
from lazyckpt.graph.dtypes import BYTE_FLOATS, DENSE_FLOATS, KERNEL_FLOATS
from lazyckpt.graph.model import ROOT, Component, Model, Step, key_of
from lazyckpt.transforms.patterns import Patterns, as_list, match

_DEFAULT_ROLES = (Role.LINEAR, Role.CONV1D, Role.FUSED_EXPERTS)
_PROJECTIONS = (Role.HEAD, Role.TOWER, Role.OUTSIDE, Role.DRAFT)


@dataclass
class _Choice:
    weights: dict[str, list[Weight]] = field(default_factory=dict)
    """By folder."""
    unfit: list[Weight] = field(default_factory=list)
    left_alone: dict[str, str] = field(default_factory=dict)


def quantize(
    model: Model, format: str, include: Patterns, exclude: Patterns, options: Mapping[str, Any], fake: bool
) -> Model:
    scheme, step = make_scheme(format, options), "fake_quantize" if fake else "quantize"
    include, exclude = as_list(include, "include"), as_list(exclude, "exclude")
    choice = _choose(model, scheme, include, exclude, fake)

    components, actions, converted = {}, {}, 0
    warnings: list[str] = []
    action = f"rounded through {scheme.name}" if fake else f"quantized to {scheme.name}"
    for folder, weights in choice.weights.items():
        component = model.components[folder]
        tensors = dict(component.tensors)
        for weight, encoded in zip(weights, scheme.encode(weights), strict=True):
            actions[key_of(folder, weight.name)] = action
            converted += weight.node.nbytes
            if fake:
                tensors[weight.name] = encoded.decode(weight.node.dtype)
                continue
            del tensors[weight.name]
            if taken := [name for name in encoded.parts if name in tensors]:
                raise RefusedError(
                    f"Quantizing {weight.name} would overwrite {some(taken)}. Rename or drop that first."
                )
            tensors.update(encoded.parts)
        component = component.with_tensors(tensors)
        if not fake:
            modules = [module_of(weight.name) for weight in weights]
            component = scheme.configure(component, modules, dense_modules(component))
            warnings += scheme.warnings(component, weights)
        components[folder] = component

    total = sum(node.nbytes for _, node in model.items())
    recorded = {"format": scheme.name, **scheme.options, "include": include, "exclude": exclude}
    if choice.unfit:
        names = some(weight.name for weight in choice.unfit)
        warnings.append(f"{scheme.name} cannot hold {names}, left dense. The plan gives each reason.")
    record = Step(
        step,
        recorded,
        actions,
        left_alone=choice.left_alone,
        share=converted / total,
        warnings=tuple(warnings),
    )
    return model.after(record, components)


def _choose(model: Model, scheme: Scheme, include: list[str] | None, exclude: list[str] | None, fake: bool) -> _Choice:
    names = {folder: [*part.tensors, *tied_heads(part)] for folder, part in model.components.items()}
    included = None if include is None else match(include, names, "include")
    excluded = match(exclude or (), names, "exclude")
    choice = _Choice()
    for folder, component in model.components.items():
        if included[folder] if included is not None else folder == ROOT:
            _refuse_quantized(component)
            _choose_in(
                folder, component, scheme, included[folder] if included else None, excluded[folder], fake, choice
            )
    if choice.weights:
        return choice
    if choice.unfit:
        first = choice.unfit[0]
        reason = next(why for key, why in choice.left_alone.items() if key.endswith(first.name))
        raise RefusedError(
            f"{scheme.name} can hold none of the chosen weights. For {first.name}, of shape "
            f"{list(first.node.shape)}: {reason}. {scheme.advice(choice.unfit)}"
        )
    folders = [folder for folder in model.components if folder]
    hint = f"Name a component, as in include='{folders[0]}/*'." if folders and not model.root.tensors else ""
    raise RefusedError(f"There is no linear weight to quantize. {hint or 'Check include and exclude.'}")


def _choose_in(
    folder: str,
    component: Component,
    scheme: Scheme,
    included: set[str] | None,
    excluded: set[str],
    fake: bool,
    choice: _Choice,
) -> None:
    architecture = Architecture(component)
    tied = component.setting("tie_word_embeddings") is True
    for name, node in component.tensors.items():
        if len(node.shape) < 2 or node.dtype not in DENSE_FLOATS:
            continue
        key, role = key_of(folder, name), architecture.role(name, node)
        if name in excluded:
            choice.left_alone[key] = "it is excluded"
        elif included is not None and name not in included:
            choice.left_alone[key] = "it is not included"
        elif included is None and role not in _DEFAULT_ROLES:
            choice.left_alone[key] = f"it is {role.value}"
        else:
            # Whoever includes a head or a tower by name knows it to be a linear layer.
            is_linear = (
                role in _PROJECTIONS
                and len(node.shape) == 2
                and not (tied and role is Role.HEAD)
                and "embed" not in name
            )
            weight = Weight(name, node, Role.LINEAR if is_linear else role)
            if reason := _obstacle(scheme, weight, fake):
                choice.left_alone[key] = reason
                choice.unfit.append(weight)
            else:
                choice.weights.setdefault(folder, []).append(weight)


def _obstacle(scheme: Scheme, weight: Weight, fake: bool) -> str | None:
    if weight.node.dtype not in KERNEL_FLOATS:
        return f"it is {weight.node.dtype} (cast it to float32 first)"
    if not weight.node.nbytes:
        return "it is empty"
    return scheme.obstacle(weight) or (None if fake else scheme.loader_obstacle(weight))


def _refuse_quantized(component: Component) -> None:
    if existing := find_quantized(component):
        formats = some(dict.fromkeys(weight.format for weight in existing.values()))
        raise RefusedError(
            f"The checkpoint is already quantized ({formats}: {some(existing, 2)}). "
            "Call dequantize (--dequantize) first."
        )
    if bare := [name for name, node in component.tensors.items() if node.dtype in BYTE_FLOATS]:
        raise RefusedError(f"{some(bare)} is already FP8, without a scale. Call cast (--cast bfloat16) first.")
