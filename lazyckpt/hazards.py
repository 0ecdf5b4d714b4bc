"""Hazards: the named ways in which a job could succeed and still give a wrong model.

A step, a loader or a node records a `Hazard`. Whatever runs the chain refuses it, unless the caller allows its name.
docs/hazards.md describes each name.
"""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, TypeAlias

from lazyckpt.errors import LazyCkptWarning, RefusedError

_MOST_SHOWN = 6


class Risk(StrEnum):
    """The kinds of problem that could make a converted model wrong. Each stops a job unless named in `allow`."""

    # Of the output as a loader sees it.
    CONFIG_MISMATCH = "config-mismatch"
    UNLOADABLE = "unloadable"
    MISREAD = "misread"
    MOSTLY_DENSE = "mostly-dense"
    # Of settings and tokenizers.
    DIFFERENT_SETTINGS = "different-settings"
    IGNORED_SETTING = "ignored-setting"
    DIFFERENT_TEMPLATES = "different-templates"
    TOKENIZER_MISMATCH = "tokenizer-mismatch"
    DRAFT_MISMATCH = "draft-mismatch"
    # Of the weights' values.
    UNKNOWN_LAYOUT = "unknown-layout"
    UNUSED_WEIGHTS = "unused-weights"
    UNTIED_HEAD = "untied-head"
    LOST_DELTA = "lost-delta"
    WRONG_BASE = "wrong-base"
    PARTIAL_STRENGTH = "partial-strength"
    UNMERGEABLE = "unmergeable"
    ZERO_POINTS = "zero-points"
    STALE_CALIBRATION = "stale-calibration"
    MAP_PIECES = "map-pieces"
    OVERFLOW = "overflow"


_LEAVING_VALUES_RIGHT = frozenset(
    {
        Risk.CONFIG_MISMATCH,
        Risk.UNLOADABLE,
        Risk.MISREAD,
        Risk.MOSTLY_DENSE,
        Risk.DIFFERENT_SETTINGS,
        Risk.IGNORED_SETTING,
        Risk.DIFFERENT_TEMPLATES,
        Risk.TOKENIZER_MISMATCH,
        Risk.DRAFT_MISMATCH,
    }
)

Allow: TypeAlias = str | Iterable[str] | None
"""One name of a hazard, or several, as a caller gives them."""


@dataclass(frozen=True, order=True)
class Hazard:
    """One reason why a job's result may be wrong. The cause and the remedy are whole sentences."""

    name: Risk
    cause: str
    remedy: str = ""
    setting: str = ""
    """The dotted key of the config that settles it, if the user sets that afterwards."""

    @property
    def spoils_values(self) -> bool:
        """Whether this hazard may make tensor values wrong, and not only the config, tokenizer or loading."""
        return self.name not in _LEAVING_VALUES_RIGHT

    def to_dict(self) -> dict[str, str]:
        return {"name": self.name.value, "cause": self.cause, "remedy": self.remedy}

    @classmethod
    def from_dict(cls, recorded: Mapping[str, str]) -> "Hazard":
        return cls(Risk(recorded["name"]), recorded["cause"], recorded["remedy"])

    def __str__(self) -> str:
        return f"{self.cause} {self.remedy}".strip()


class HazardError(RefusedError):
    """The job would give a result that may be wrong. Follow the remedy, or pass the hazard's name to `allow`."""

    def __init__(self, hazards: Iterable[Hazard]) -> None:
        self._found = tuple(hazards)
        self.hazards = list(dict.fromkeys(hazard.name.value for hazard in self._found))
        """The names that `allow` would need."""
        causes = [str(hazard) for hazard in self._found[:_MOST_SHOWN]]
        if hidden := len(self._found) - len(causes):
            causes.append(f"There are {hidden} more.")
        flags = " ".join(f"--allow {name}" for name in self.hazards)
        super().__init__(f"{' '.join(causes)} To go ahead all the same, pass allow={self.hazards} ({flags}).")

    def __reduce__(self) -> tuple[Any, ...]:
        """Lets the error be pickled, so that a cluster's worker can send it to the job."""
        return type(self), (self._found,)


def allowed_risks(allow: Allow) -> frozenset[Risk]:
    """Reads the option `allow` as a set of hazard names. Refuses an unknown one."""
    if allow is None:
        return frozenset()
    risks = set()
    for name in allow if isinstance(allow, Iterable) and not isinstance(allow, str) else [allow]:
        if name not in list(Risk):
            raise RefusedError(f"allow: there is no hazard named {name!r}. Choose from: {', '.join(sorted(Risk))}.")
        risks.add(Risk(name))
    return frozenset(risks)


def refuse_hazards(hazards: Iterable[Hazard], allowed: frozenset[Risk]) -> list[str]:
    """Raises for each reason that a result may be wrong, unless the user allowed it. Returns warnings for those."""
    distinct = list(dict.fromkeys(hazards))
    if refused := [hazard for hazard in distinct if hazard.name not in allowed]:
        raise HazardError(refused)
    return [f"{hazard} (Allowed: {hazard.name}.)" for hazard in distinct]


def give_warnings(messages: Iterable[str], stacklevel: int = 2) -> None:
    """Issues each message as a `LazyCkptWarning`. `stacklevel` counts from the caller, as for `warnings.warn`."""
    for message in messages:
        warnings.warn(message, LazyCkptWarning, stacklevel=stacklevel + 1)
