"""The `parameters` of a mergekit recipe: numbers and switches, which filters and gradients vary by tensor and layer."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias

from lazyckpt.steps.merge.options import METHODS, TASK_ARITHMETIC
from lazyckpt.steps.merge.recipes.entries import RecipeEntry

PASSTHROUGH = "passthrough"
_FOR_EACH_MODEL = ("weight", "density", "epsilon", "scale")
_SWITCHES = ("normalize", "rescale", "filter_wise", "int8_mask")
_SPELLINGS = {"weights": "weight", "lambda_": "lambda"}


class FilteredValue(NamedTuple):
    """A parameter's value for the tensors whose names contain `filter`. Several values are a gradient over layers."""

    filter: str
    values: tuple[float, ...]


Parameters: TypeAlias = Mapping[str, tuple[FilteredValue, ...]]


def _taken_by(method: str) -> list[str]:
    """The names of a merge method's parameters, as a recipe spells them."""
    if method == PASSTHROUGH:
        return ["scale"]
    return [_SPELLINGS.get(option, option) for option in METHODS[method].options if option != "base"]


def parse_parameters(entry: RecipeEntry, method: str, *, of_model: bool = False) -> Parameters:
    """Checks a `parameters` section. `of_model` says that it belongs to one model, and not to a slice or the recipe."""
    if not entry.is_given:
        return {}
    taken = _taken_by(method)
    # The first only saves memory in mergekit, and task arithmetic drops nothing that the second could make up for.
    without_effect = ["int8_mask", *(["rescale"] if METHODS.get(method) is TASK_ARITHMETIC else [])]
    parameters = {}
    for name, setting in sorted(entry.mapping().items()):
        if name not in (*taken, *without_effect):
            raise setting.refusal(f"{method} does not use this key, so remove it. It takes {', '.join(taken)}.")
        if of_model and name in taken and name not in _FOR_EACH_MODEL:
            raise setting.refusal(
                "this key holds for all models at once, and mergekit ignores it here. Remove it, or move it to the "
                "parameters of the slice or of the recipe."
            )
        rules = _rules(setting, name)
        if name in taken:
            parameters[name] = rules
    return parameters


def _rules(setting: RecipeEntry, name: str) -> tuple[FilteredValue, ...]:
    entries = setting.items() if isinstance(setting.value, list) else [setting]
    if not any(isinstance(entry.value, dict) for entry in entries):
        return (FilteredValue("", _values(setting, name)),)
    rules = []
    for entry in entries:
        entry.mapping(("filter", "value"))
        part = "" if entry["filter"].value in (None, "", "*") else entry["filter"].text()
        rules.append(FilteredValue(part, _values(entry["value"], name)))
    return tuple(rules)


def _values(setting: RecipeEntry, name: str) -> tuple[float, ...]:
    entries = setting.items() if isinstance(setting.value, list) else [setting]
    values = tuple(entry.switch() if name in _SWITCHES else entry.number() for entry in entries)
    if name == "density" and not all(0 <= value <= 1 for value in values):
        raise setting.unexpected("a share from 0 to 1")
    return values


def look_up(name: str, scopes: Iterable[Parameters], tensor: str, depth: float) -> float | None:
    """A parameter's value for a tensor, from the first rule that matches in the first of `scopes` that has one.

    `depth` runs from 0 in a slice's first layer to 1 in its last. Returns None if no rule matches.
    """
    rules = (rule for scope in scopes for rule in scope.get(name, ()))
    values = next((rule.values for rule in rules if rule.filter in tensor), None)
    if values is None:
        return None
    below, fraction = divmod(depth * (len(values) - 1), 1)
    value = values[int(below)]
    if name in _SWITCHES or not fraction:
        return value
    return (1 - fraction) * value + fraction * values[int(below) + 1]
