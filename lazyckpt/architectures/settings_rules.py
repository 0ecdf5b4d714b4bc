"""The ways in which transformers' config classes work out a setting that is null from the others.

`tools.settings_table` finds which rule, if any, gives each class's results.
"""

from collections.abc import Callable, Sequence
from typing import Any

from lazyckpt.architectures.configs import Config

FULL_ATTENTION = "full_attention"
SLIDING_ATTENTION = "sliding_attention"
_MOST_LAYERS = 10_000


class _Unknown:
    def __repr__(self) -> str:
        return "unknown"


UNKNOWN: Any = _Unknown()
"""The value of a setting that the config omits, and that transformers works out in a way of its own."""


def _constant(settings: Config, value: Any) -> Any:
    return value


def _multiple(settings: Config, key: str, factor: int) -> Any:
    return settings[key] if factor == 1 else int(settings[key]) * factor


def _quotient(settings: Config, dividend: str, divisor: str) -> Any:
    return settings[dividend] // settings[divisor]


def _layers(settings: Config) -> range:
    return range(min(settings["num_hidden_layers"], _MOST_LAYERS))


def _repeated(settings: Config, pattern: Sequence[Any]) -> list[Any]:
    """Builds a per-layer list by repeating `pattern` over the model's layers."""
    return [pattern[number % len(pattern)] for number in _layers(settings)]


def _every_nth(settings: Config, period: str, offset: int, usual: Any, rare: Any) -> list[Any]:
    """Builds a per-layer list with `rare` at every nth layer and `usual` elsewhere. The key `period` gives n."""
    return [usual if (number + offset) % settings[period] else rare for number in _layers(settings)]


def _sliding_from(settings: Config, first: str) -> list[str]:
    """Builds `layer_types`: full attention, then sliding attention from the layer that the key `first` gives."""
    slides = settings["sliding_window"] is not None
    return [
        SLIDING_ATTENTION if slides and number >= settings[first] else FULL_ATTENTION for number in _layers(settings)
    ]


def _unknown(settings: Config) -> Any:
    return UNKNOWN


_RULES: dict[str, Callable[..., Any]] = {
    "constant": _constant,
    "multiple": _multiple,
    "quotient": _quotient,
    "repeated": _repeated,
    "every nth": _every_nth,
    "sliding from": _sliding_from,
    "unknown": _unknown,
}


def apply_rule(rule: Sequence[Any], settings: Config) -> Any:
    """Derives an omitted config setting from the others by a named rule. `UNKNOWN` if they are invalid."""
    name, *arguments = rule
    try:
        return _RULES[name](settings, *arguments)
    except (LookupError, TypeError, ValueError, ArithmeticError):
        return UNKNOWN
