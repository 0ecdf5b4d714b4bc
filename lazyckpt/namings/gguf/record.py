"""What must be known of a model type to write it as GGUF, and to read it back."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from lazyckpt.namings.arrangements import Arrangement
from lazyckpt.namings.checked import Settings
from lazyckpt.namings.naming import WeightRule


def is_alike(left: Any, right: Any) -> bool:
    """Equal, as far as a float32 can tell."""
    if isinstance(left, float) and type(right) in (int, float):
        return math.isclose(left, right, rel_tol=1e-6)
    return bool(left == right)


Derived: TypeAlias = Callable[[Settings], Any]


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
