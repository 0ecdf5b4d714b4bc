"""What must be known of a model type to write it as GGUF, and to read it back."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from lazyckpt.errors import RefusedError
from lazyckpt.namings.arrangements import Arrangement

_LARGEST_COUNT = 2**31 - 1
_LARGEST_FLOAT = 1e38


class Settings(dict[str, Any]):
    """A language model's config with its defaults, or a GGUF's keys. Either may hold anything, so reads are checked."""

    label = "the config"

    def count(self, name: str, least: int = 1, most: int = _LARGEST_COUNT) -> int:
        value = self.get(name)
        if type(value) is not int or not least <= value <= most:
            raise self.unexpected(name, f"a whole number from {least} to {most}")
        return value

    def number(self, name: str) -> float:
        value: Any = self.get(name)
        if type(value) not in (int, float) or not 1 / _LARGEST_FLOAT < value < _LARGEST_FLOAT:
            raise self.unexpected(name, "a positive number")
        return float(value)

    def checked(self, name: str, kind: type) -> Any:
        if kind is int:
            return self.count(name, least=0)
        if kind is float:
            return self.number(name)
        if type(self.get(name)) is not bool:
            raise self.unexpected(name, "true or false")
        return self[name]

    def unexpected(self, name: str, expected: str) -> RefusedError:
        found = f"{self[name]!r:.60}" if name in self else "nothing"
        return RefusedError(f"{name} in {self.label}: expected {expected}, found {found}.")

    @classmethod
    def of(cls, values: Mapping[str, Any], label: str) -> "Settings":
        settings = cls(values)
        settings.label = label
        return settings


def is_alike(left: Any, right: Any) -> bool:
    """Equal, as far as a float32 can tell."""
    if isinstance(left, float) and type(right) in (int, float):
        return math.isclose(left, right, rel_tol=1e-6)
    return bool(left == right)


Derived: TypeAlias = Callable[[Settings], Any]
Condition: TypeAlias = Callable[[Settings, int], bool]
"""Whether a model has a weight in the layer of this number."""


class WeightRule(NamedTuple):
    """One weight of a layer, or of the whole model."""

    name: str
    """As transformers stores it. `{}` stands for an expert's number, and the experts are stacked."""
    gguf: str
    """Two names, if it becomes two tensors."""
    shape: str
    """For each axis, a name in `SIZES` or a key of the config."""
    arrangement: Callable[[Settings], Arrangement] = lambda settings: Arrangement()
    when: Condition = lambda settings, layer: True


class Key(NamedTuple):
    """One setting that both sides have."""

    gguf: str
    """Without the architecture's name before it."""
    setting: str
    kind: type = int
    absent: Any = None
    """What llama.cpp assumes without it."""
    is_nullable: bool = False
    """Whether the key is left out, or zero, for a setting of None."""


@dataclass(frozen=True)
class GgufArchitecture:
    name: str
    """`general.architecture`."""
    model_class: str
    rules: Sequence[WeightRule]
    """For each layer."""
    defaults: Mapping[str, Any]
    """What transformers assumes of a setting that a config leaves out."""
    keys: Sequence[Key] = ()
    """Besides those of every model."""
    derived: Mapping[str, Derived] = field(default_factory=dict)
    """Keys that follow from the settings."""
    recovered: Mapping[str, Derived] = field(default_factory=dict)
    """Settings that follow from the keys."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """Settings that llama.cpp has built in: a value, or a function of the others. A model that differs is refused."""
    flags: Mapping[str, str] = field(default_factory=dict)
    """Settings that are true if some layer has this tensor."""
    ropes: Sequence[str] = ("default", "linear", "yarn")
    final_norm: Arrangement = field(default_factory=Arrangement)
    is_tied: bool | None = None
    """Whether llama.cpp needs the head to be the embedding, or to be a tensor of its own. None if it takes either."""
    ignores_window: bool = False
    """Whether llama.cpp attends to all earlier tokens, whatever `sliding_window` says."""
    obstacle: Callable[[Settings], tuple[str, str] | None] = lambda settings: None
    """Why llama.cpp would fail on a model of these settings, and the remedy."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Other spellings of a part of a weight's name."""
