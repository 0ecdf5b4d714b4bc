"""Reads off a model's source which weights it has under every config, and which settings give their shapes.

A built model shows only what one config gives. So this follows the constructors, and leaves out whatever depends on a
condition.
"""

import ast
import inspect
import math
import re
import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import transformers
from torch import nn

from lazyckpt.architectures.names import kind_of

_SHAPE_ARGUMENTS = {nn.Linear: (1, 0), nn.Embedding: (None, 1)}
"""Which of a constructor's arguments gives each axis of its weight. `rows` in the facts has an embedding's first."""


def required_weights(model: Any, base: str) -> dict[str, list[str]]:
    """For each kind of module of the base model that always has a `weight`, the factors of each of its axes."""
    sections = {id(model.config): ""}
    sections |= {id(value): f"{key}." for key, value in vars(model.config).items() if hasattr(value, "model_type")}
    found = dict(_weights_within(model, "", sections, model.config))
    optional = list(model._keys_to_ignore_on_load_missing or ())
    copies = model.get_expanded_tied_weights_keys(all_submodels=True)
    is_inside = model.base_model is model
    kinds: dict[str, list[str]] = {}
    unsure = set()
    for name, _ in model.named_modules(remove_duplicate=False):
        kind = kind_of(name.removeprefix(base))
        weight = f"{name}.weight"
        is_needed = name in found and weight not in copies and not any(re.search(part, weight) for part in optional)
        is_in_base = name != "lm_head" and (is_inside or name.startswith(base))
        if not (is_needed and is_in_base) or kind.count("*") > 1 or kinds.setdefault(kind, found[name]) != found[name]:
            unsure.add(kind)
    return {kind: axes for kind, axes in sorted(kinds.items()) if kind not in unsure}


def _weights_within(
    module: nn.Module, prefix: str, sections: Mapping[int, str], config: Any
) -> Iterator[tuple[str, list[str]]]:
    """The weights that a module always has. `config` is the one it was built from, or None if that is unknown."""
    assigned = _assignments(type(module))
    for attribute, child in module.named_children():
        value = assigned.get(attribute)
        members = {attribute: child}
        if isinstance(child, nn.ModuleList) and isinstance(value, ast.Call) and value.args:
            value = getattr(value.args[0], "elt", None)  # That of a comprehension.
            members = {f"{attribute}.{number}": member for number, member in enumerate(child)}
        for name, member in members.items():
            if not isinstance(value, ast.Call) or not _builds(value, member):
                continue
            if _always_has_weight(member, value):
                yield prefix + name, _axes(member, value, assigned, config, sections.get(id(config)))
            is_passed_on = any(ast.unparse(argument).removeprefix("config=") == "config" for argument in _all(value))
            own = getattr(member, "config", config if is_passed_on else None)
            yield from _weights_within(member, f"{prefix}{name}.", sections, own)


def _all(call: ast.Call) -> list[ast.AST]:
    return [*call.args, *call.keywords]


@cache
def _assignments(module_class: type) -> dict[str, ast.expr]:
    """What the constructor gives each attribute that it sets exactly once, outside any condition."""
    # By the class's source, since a decorator may have wrapped the constructor.
    owner = next(ancestor for ancestor in module_class.__mro__ if "__init__" in vars(ancestor))
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(owner))).body
    function = next((node for node in definition.body if getattr(node, "name", None) == "__init__"), None)
    if function is None:
        return {}
    nodes = list(ast.walk(function))
    if any(isinstance(node, ast.Return) for node in nodes):
        return {}
    targets = [node for node in nodes if not isinstance(getattr(node, "ctx", ast.Load()), ast.Load)]
    counts = Counter(map(ast.unparse, targets))
    if any(target.partition(".")[0] == "config" for target in counts):  # It works on a changed config.
        return {}
    statements = [statement for statement in function.body if isinstance(statement, ast.Assign)]
    values = {ast.unparse(statement.targets[0]): statement.value for statement in statements}
    once = {name: value for name, value in values.items() if counts[name] == 1 and name.startswith("self.")}
    return {name.removeprefix("self."): value for name, value in once.items()}


def _builds(call: ast.Call, module: nn.Module) -> bool:
    """Whether the call names the module's class, or builds a part whose type the config states."""
    parts = ast.unparse(call.func).split(".")
    is_part = isinstance(module, transformers.PreTrainedModel) and parts[0].startswith("AutoModel")
    return is_part or type(module).__name__ in parts


def _always_has_weight(module: nn.Module, call: ast.Call) -> bool:
    if "weight" not in dict(module.named_parameters(recurse=False)):
        return False
    if isinstance(module, nn.Linear | nn.Embedding) or "weight" in _assignments(type(module)):
        return True
    return type(module) is nn.LayerNorm and "affine" not in ast.unparse(call)


def _axes(
    module: nn.Module, call: ast.Call, assigned: Mapping[str, ast.expr], config: Any, path: str | None
) -> list[str]:
    """A weight's axes, each as config keys and numbers to multiply, with spaces between. Empty where unknown."""
    is_norm = module.weight.ndim == 1 and "Norm" in type(module).__name__
    axes = []
    for place, size in zip(_SHAPE_ARGUMENTS.get(type(module), (0,) * is_norm), module.weight.shape, strict=False):
        is_given = path is not None and place is not None and place < len(call.args)
        factors = _factors(call.args[place], assigned) if is_given else None
        values = [int(factor) if factor.isdigit() else getattr(config, factor, None) for factor in factors or ()]
        if not factors or not all(type(value) is int for value in values) or math.prod(values) != size:
            axes.append("")
        else:
            keys = (
                factor if factor.isdigit() else path + config.attribute_map.get(factor, factor) for factor in factors
            )
            axes.append(" ".join(keys))
    return axes if any(axes) else []


def _factors(value: ast.expr, assigned: Mapping[str, ast.expr]) -> list[str] | None:
    match value:
        case ast.Constant(int(number)):
            return [str(number)]
        case ast.Attribute(ast.Name("config"), key) | ast.Attribute(ast.Attribute(ast.Name("self"), "config"), key):
            return [key]
        case ast.Call(ast.Name("getattr"), [ast.Name("config"), ast.Constant(str(key)), _]):
            return [key]
        case ast.Attribute(ast.Name("self"), attribute) if attribute in assigned:
            return _factors(assigned[attribute], assigned)
        case ast.BinOp(left, ast.Mult(), right):
            first, second = _factors(left, assigned), _factors(right, assigned)
            return first + second if first and second else None
    return None
