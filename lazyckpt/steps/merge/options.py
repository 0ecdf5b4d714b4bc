"""The options of a merge, checked, and what they come to for each tensor."""

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple

from lazyckpt.architectures.sizes import is_whole
from lazyckpt.errors import RefusedError
from lazyckpt.steps.patterns import ByPattern, Names, as_list, match

_ALL_OTHERS = "*"
LARGEST_NUMBER = 1e30  # Well within float32.
DEFAULT_EPSILON = 0.15


class Sparsifier(Enum):
    """How a merge method chooses the elements of a delta that it keeps."""

    LARGEST = "TIES"
    RANDOM = "DARE"
    RANDOM_BY_RANK = "DELLA"


class MergeMethod(NamedTuple):
    """A merge method, such as TIES: the options that it takes and how it combines deltas, as in mergekit."""

    options: tuple[str, ...]
    sparsifier: Sparsifier | None = None
    elects: bool = False
    normalizes: bool = False
    """The default of `normalize`."""

    @property
    def has_base(self) -> bool:
        return "base" in self.options

    @property
    def is_random(self) -> bool:
        """Whether it drops elements at random. Such methods rescale the others by default."""
        return self.sparsifier in (Sparsifier.RANDOM, Sparsifier.RANDOM_BY_RANK)


LINEAR = MergeMethod(("weights", "normalize"), normalizes=True)
SLERP = MergeMethod(("t",))
TASK_ARITHMETIC = MergeMethod(("weights", "base", "normalize", "lambda_"))
MODEL_STOCK = MergeMethod(("base", "filter_wise"))
_SPARSE = ("weights", "base", "density", "normalize", "rescale", "lambda_")
METHODS = {
    "linear": LINEAR,
    "slerp": SLERP,
    "task_arithmetic": TASK_ARITHMETIC,
    "ties": MergeMethod(_SPARSE, Sparsifier.LARGEST, elects=True, normalizes=True),
    "dare_linear": MergeMethod(_SPARSE, Sparsifier.RANDOM),
    "dare_ties": MergeMethod(_SPARSE, Sparsifier.RANDOM, elects=True),
    "della": MergeMethod((*_SPARSE, "epsilon"), Sparsifier.RANDOM_BY_RANK, elects=True, normalizes=True),
    "della_linear": MergeMethod((*_SPARSE, "epsilon"), Sparsifier.RANDOM_BY_RANK),
    "model_stock": MODEL_STOCK,
}


class TensorOptions(NamedTuple):
    """What a merge's options come to for one tensor. Each sequence has a number for each model but the base."""

    weights: Sequence[float]
    density: Sequence[float]
    epsilon: Sequence[float]
    t: float
    lambda_: float
    normalize: bool
    rescale: bool
    filter_wise: bool
    seed: int

    def shares(self) -> list[float]:
        """The weights, divided by their sum if the merge normalizes and that sum is not zero."""
        total = math.fsum(self.weights)
        return [weight / total for weight in self.weights] if self.normalize and total else list(self.weights)


def refuse_zero_sum(weights: Sequence[float], option: str) -> None:
    """Refuses the weights of a normalized linear merge if they add up to zero."""
    if abs(math.fsum(weights)) <= 1e-9 * max(map(abs, weights)):
        raise RefusedError(
            f"{option}: linear divides by their sum, and that of {list(weights)} is 0. "
            "To add differences, use task_arithmetic."
        )


def checked_seed(seed: object) -> int:
    if not is_whole(seed):
        raise RefusedError(f"seed: expected a whole number, found {seed!r}.")
    return int(seed)  # type: ignore[call-overload,no-any-return]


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
        if not isinstance(value, numbers.Real) or isinstance(value, bool) or not abs(value) < LARGEST_NUMBER:  # type: ignore[operator]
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
        raise RefusedError(f"merge: {name} takes no {' or '.join(unused)}. It takes {', '.join(method.options)}.")
    if needs_base and method.has_base and given["base"] is None:
        raise RefusedError(f"merge: {name} needs base (--base), the model from which the others were tuned.")
    if method is SLERP and count != 2:
        raise RefusedError(f"merge: slerp takes two models, this checkpoint and one other. Found {count}.")
    if method in (LINEAR, MODEL_STOCK) and count < 2:
        raise RefusedError("merge needs at least one other model.")
    return method


class MergeOptions:
    """The method and the options of `merge`, checked. `given` has None for each option that was left out."""

    def __init__(self, method: MergeMethod, given: Mapping[str, Any], seed: int, count: int, names: Names) -> None:
        self.method = method
        self._seed = checked_seed(seed)
        self._given = given
        for_each_model = {"weights": 1.0, "density": 1.0, "epsilon": DEFAULT_EPSILON}
        self._numbers = {
            name: Setting(name, given[name], usual, count, names) for name, usual in for_each_model.items()
        }
        for name, usual in (("t", 0.5), ("lambda_", 1.0)):
            self._numbers[name] = Setting(name, given[name], usual, 1, names)
        self._switches = {"normalize": method.normalizes, "rescale": method.is_random, "filter_wise": False}
        for name in self._switches:
            if isinstance(given[name], bool):
                self._switches[name] = given[name]
            elif given[name] is not None:
                raise RefusedError(f"{name}: expected True or False, found {given[name]!r:.200}.")

        for densities in self._numbers["density"].choices:
            if not all(0 < density <= 1 for density in densities):
                raise RefusedError(f"density: expected a share above 0 and up to 1, found {list(densities)}.")
        if method is LINEAR and self._switches["normalize"]:
            for weights in self._numbers["weights"].choices:
                refuse_zero_sum(weights, "weights")

    def of(self, folder: str, name: str) -> TensorOptions:
        weights, density, epsilon, (t,), (lambda_,) = (setting.of(folder, name) for setting in self._numbers.values())
        return TensorOptions(weights, density, epsilon, t, lambda_, **self._switches, seed=self._seed)

    @property
    def recorded(self) -> dict[str, Any]:
        """The options that the method uses, as JSON data for the metadata. The rarer ones appear only if given."""
        values = {name: setting.recorded for name, setting in self._numbers.items()} | self._switches
        usual = ("weights", "density", "epsilon", "t")
        options = {
            name: value
            for name, value in values.items()
            if name in self.method.options and (name in usual or self._given[name] is not None)
        }
        if self.method.is_random:
            options["seed"] = self._seed
        return options
