"""Chooses the weights that `quantize` and `fake_quantize` encode, and says why the others are left alone."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from lazyckpt.errors import RefusedError, some
from lazyckpt.formats import experts, find_quantized, stored_names
from lazyckpt.formats.architectures import Architecture, Role, tied_heads
from lazyckpt.formats.base import Quantized, Scheme, Weight
from lazyckpt.formats.mixing import written_config
from lazyckpt.graph.dtypes import BYTE_FLOATS, DENSE_FLOATS, KERNEL_FLOATS
from lazyckpt.graph.views import transpose
from lazyckpt.model import ROOT, Component, Model, key_of
from lazyckpt.transforms.patterns import match

_PROJECTIONS = (Role.HEAD, Role.TOWER, Role.OUTSIDE, Role.DRAFT, Role.DELICATE)


@dataclass
class Choice:
    """What was decided in one component."""

    scheme: Scheme
    earlier: Mapping[str, Quantized]
    """The weights that were already quantized."""
    weights: list[Weight] = field(default_factory=list)
    stacks: list[experts.Stack] = field(default_factory=list)
    """Fused experts that are encoded one matrix at a time."""
    unfit: list[Weight] = field(default_factory=list)
    left_alone: dict[str, str] = field(default_factory=dict)


def choose(
    model: Model, scheme: Scheme, include: list[str] | None, exclude: list[str] | None, fake: bool
) -> dict[str, Choice]:
    """By folder. Refuses to choose nothing."""
    found = {folder: find_quantized(part) for folder, part in model.components.items() if include or folder == ROOT}
    names = {
        folder: [*part.tensors, *found.get(folder, ()), *tied_heads(part)] for folder, part in model.components.items()
    }
    included = None if include is None else match(include, names, "include")
    excluded = match(exclude or (), names, "exclude")
    choices = {}
    for folder, earlier in found.items():
        component, wanted = model.components[folder], None if included is None else included[folder]
        if wanted is None or wanted:
            _refuse_quantized(component, earlier, wanted, excluded[folder])
            choices[folder] = Choice(scheme.for_component(component), earlier)
            _choose_in(component, choices[folder], wanted, excluded[folder], fake)
    if any(choice.weights or choice.stacks for choice in choices.values()):
        return choices
    for folder, choice in choices.items():
        for first in choice.unfit[:1]:
            raise RefusedError(
                f"{scheme.name} can hold none of the chosen weights. For {key_of(folder, first.name)}, of shape "
                f"{list(first.node.shape)}: {choice.left_alone[first.name]}. {_advice(choice)}"
            )
    folders = [folder for folder in model.components if folder]
    hint = f"Name a component, as in include='{folders[0]}/*'." if folders and not model.root.tensors else ""
    raise RefusedError(f"There is no linear weight to quantize. {hint or 'Check include and exclude.'}")


def _advice(choice: Choice) -> str:
    if choice.unfit[0].role is Role.CONV1D and choice.scheme.loader_obstacle(choice.unfit[0]):
        return "Use nf4, whose loader reads Conv1D layers, or fake_quantize."
    matrices = [weight for weight in choice.unfit if len(weight.node.shape) == 2 and choice.scheme.obstacle(weight)]
    return choice.scheme.advice(matrices) if matrices else Scheme.advice(choice.scheme, choice.unfit)


def _choose_in(
    component: Component, choice: Choice, included: Collection[str] | None, excluded: Collection[str], fake: bool
) -> None:
    architecture, scheme = Architecture(component), choice.scheme
    tied, parts = component.setting("tie_word_embeddings") is True, stored_names(choice.earlier.values())
    for name, node in component.tensors.items():
        if len(node.shape) < 2 or node.dtype not in DENSE_FLOATS or name in parts:
            continue
        role = architecture.role(name, node)
        if name in excluded:
            choice.left_alone[name] = "it is excluded"
        elif included is not None and name not in included:
            choice.left_alone[name] = "it is not included"
        elif included is None and role not in scheme.default_roles:
            usual = role in Scheme.default_roles
            choice.left_alone[name] = (
                f"on this model, {scheme.name} is not for {role.value}" if usual else f"it is {role.value}"
            )
        elif role is Role.OTHER and name.endswith("bias"):
            choice.left_alone[name] = "it is a bias"
        else:
            # Whoever includes a head or a tower by name knows it to be a linear layer.
            is_linear = (
                role in _PROJECTIONS
                and len(node.shape) == 2
                and not (tied and role is Role.HEAD)
                and "embed" not in name
            )
            weight = Weight(name, node, Role.LINEAR if is_linear else role)
            if reason := _take(component, choice, weight, fake):
                choice.left_alone[name] = reason
                choice.unfit.append(weight)


def _take(component: Component, choice: Choice, weight: Weight, fake: bool) -> str | None:
    """Adds the weight to the choice, whole or by experts, or says why not."""
    reason = _obstacle(choice.scheme, weight, fake)
    if reason is None:
        choice.weights.append(weight)
    if reason is None or weight.role is not Role.FUSED_EXPERTS or choice.scheme.default_roles == (weight.role,):
        return reason
    stack = experts.split(component, weight.name, weight.node)
    if stack is None:
        return "it is a stack of fused experts, in a layout that cannot be told from its name and shape"
    methods = None if fake else stack.layout.methods
    if methods is not None and written_config(choice.scheme).get("quant_method") not in methods:
        return f"it is a stack of fused experts, and this model's loader cannot read those in {choice.scheme.name}"
    if reason := _obstacle(choice.scheme, stack.matrices[0], fake):
        return f"for each of its experts, {reason}"
    choice.stacks.append(stack)
    return None


def _obstacle(scheme: Scheme, weight: Weight, fake: bool) -> str | None:
    if weight.node.dtype not in KERNEL_FLOATS:
        return f"it is {weight.node.dtype} (cast it to float32 first)"
    if not weight.node.nbytes:
        return "it is empty"
    if fake:
        return scheme.obstacle(upright(scheme, weight))
    return scheme.obstacle(weight) or scheme.loader_obstacle(weight)


def upright(scheme: Scheme, weight: Weight) -> Weight:
    """For `fake_quantize`: a Conv1D weight as `[out, in]`, unless the format sees to that itself."""
    if weight.role is Role.CONV1D and scheme.loader_obstacle(weight):
        return Weight(weight.name, transpose(weight.node))
    return weight


def _refuse_quantized(
    component: Component, earlier: Mapping[str, Quantized], included: set[str] | None, excluded: set[str]
) -> None:
    again = {
        name: weight.format
        for name, weight in earlier.items()
        if excluded.isdisjoint(aliases := (name, *weight.parts))
        and (included is None or not included.isdisjoint(aliases))
    }
    if again:
        raise RefusedError(
            f"The checkpoint is already quantized ({some(dict.fromkeys(again.values()))}: {some(again, 2)}). "
            "Call dequantize (--dequantize) first, or include only weights that are still dense."
        )
    if not earlier and (bare := [name for name, node in component.tensors.items() if node.dtype in BYTE_FLOATS]):
        raise RefusedError(f"{some(bare)} is already FP8, without a scale. Call cast (--cast bfloat16) first.")
