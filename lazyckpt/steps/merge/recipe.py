"""The options of a merge, checked, and what they come to for each tensor."""

import math
import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from lazyckpt.architectures.sizes import is_whole
from lazyckpt.errors import RefusedError, some
from lazyckpt.steps.patterns import ByPattern, Names, as_list, match

_ALL_OTHERS = "*"
_LARGEST = 1e30  # Well within float32.


class MergeMethod(NamedTuple):
    """A merge method, such as TIES: the options that it takes and how it combines deltas, as in mergekit."""

    options: tuple[str, ...]
    is_random: bool = False
    elects: bool = False
    averages: bool = False

    @property
    def has_base(self) -> bool:
        return "base" in self.options


LINEAR = MergeMethod(("weights",))
SLERP = MergeMethod(("t",))
TASK_ARITHMETIC = MergeMethod(("weights", "base"))
METHODS = {
    "linear": LINEAR,
    "slerp": SLERP,
    "task_arithmetic": TASK_ARITHMETIC,
    "ties": MergeMethod(("weights", "base", "density"), elects=True, averages=True),
    "dare_linear": MergeMethod(("weights", "base", "density"), is_random=True),
    "dare_ties": MergeMethod(("weights", "base", "density"), is_random=True, elects=True),
}


class Setting:
    """The value of a merge option such as `weights` for each tensor, by the first pattern that matches its name."""

    def __init__(self, option: str, given: ByPattern, default: float, count: int, names: Names) -> None:
        self._default = (default,) * count
        self._matches: list[tuple[dict[str, set[str]], tuple[float, ...]]] = []
        self.patterns: dict[str, tuple[float, ...]] = {}
        if isinstance(given, Mapping):
            for pattern in as_list(given, option) or ():
                values = _numbers(option, given[pattern], count)
                if pattern == _ALL_OTHERS:
                    self._default = values
                else:
                    self._matches.append((self._newly_matched(option, pattern, names), values))
                    self.patterns[pattern] = values
        elif given is not None:
            self._default = _numbers(option, given, count)

    def _newly_matched(self, option: str, pattern: str, names: Names) -> dict[str, set[str]]:
        matched = match([pattern], names, option)
        for earlier, _ in self._matches:
            matched = {folder: hits - earlier[folder] for folder, hits in matched.items()}
        if not any(matched.values()):
            raise RefusedError(f"{option}: earlier patterns take all that {pattern} matches. Put it before them.")
        return matched

    @property
    def choices(self) -> list[tuple[float, ...]]:
        return [self._default, *self.patterns.values()]

    @property
    def recorded(self) -> Any:
        """A merge option's values as JSON data for the output's metadata, with its name patterns in order."""
        if not self.patterns:
            return self._default
        return [*self.patterns.items(), (_ALL_OTHERS, self._default)]

    def of(self, folder: str, name: str) -> tuple[float, ...]:
        for matched, values in self._matches:
            if name in matched[folder]:
                return values
        return self._default


def _numbers(option: str, given: object, count: int) -> tuple[float, ...]:
    is_list = isinstance(given, Iterable) and not isinstance(given, str | Mapping)
    values: list[Any] = list(given) if is_list else [given] * count  # type: ignore[call-overload]
    for value in values:
        if not isinstance(value, numbers.Real) or isinstance(value, bool) or not abs(value) < _LARGEST:  # type: ignore[operator]
            raise RefusedError(f"{option}: expected finite numbers, found {given!r:.200}.")
    if len(values) != count:
        expected = "one number" if count == 1 else f"one number for each of the {count} models, this checkpoint first"
        raise RefusedError(f"{option}: expected {expected}, found {len(values)}.")
    return tuple(map(float, values))


def method_named(name: object, given: Mapping[str, object], count: int, *, needs_base: bool) -> MergeMethod:
    """Looks a merge method up. Refuses one that does not go with the `given` options, or with `count` models."""
    method = METHODS.get(name) if isinstance(name, str) else None
    if method is None:
        raise RefusedError(f"merge: there is no method {name!r}. Choose from {', '.join(METHODS)}.")
    if unused := [option for option, value in given.items() if value is not None and option not in method.options]:
        raise RefusedError(f"merge: {name} takes {some(method.options)}, but no {' or '.join(unused)}.")
    if needs_base and method.has_base and given["base"] is None:
        raise RefusedError(f"merge: {name} needs base (--base), the model from which the others were tuned.")
    if method is SLERP and count != 2:
        raise RefusedError(f"merge: slerp takes two models, this checkpoint and one other. Found {count}.")
    if method is LINEAR and count < 2:
        raise RefusedError("merge needs at least one other model.")
    return method


@dataclass(frozen=True)
class Recipe:
    """A merge's method and all of its options, checked."""

    method: MergeMethod
    weights: Setting
    density: Setting
    t: Setting
    seed: int

    def __post_init__(self) -> None:
        if not is_whole(self.seed):
            raise RefusedError(f"seed: expected a whole number, found {self.seed!r}.")
        for densities in self.density.choices:
            if not all(0 < density <= 1 for density in densities):
                raise RefusedError(f"density: expected a share above 0 and up to 1, found {list(densities)}.")
        for weights in self.weights.choices:
            if self.method is LINEAR and abs(math.fsum(weights)) <= 1e-9 * max(map(abs, weights)):
                raise RefusedError(
                    f"weights: linear divides by their sum, and that of {list(weights)} is 0. "
                    "To add differences, use task_arithmetic."
                )

    @property
    def recorded(self) -> dict[str, Any]:
        """The merge's weights, density, `t` and seed, where its method uses them, as JSON data for the metadata."""
        settings = {"weights": self.weights, "density": self.density, "t": self.t}
        options = {name: setting.recorded for name, setting in settings.items() if name in self.method.options}
        if self.method.is_random:
            options["seed"] = int(self.seed)
        return options
