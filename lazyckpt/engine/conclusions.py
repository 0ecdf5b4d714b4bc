"""Turns the findings of a finished computation into measurements, warnings and refusals."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from lazyckpt.graph.device import Findings
from lazyckpt.hazards import Hazard, Risk, refuse_hazards
from lazyckpt.model import Model


class Conclusions(NamedTuple):
    """The measurements and warnings that a job's steps report after all tensors have been computed."""

    measurements: list[Mapping[str, Any]]
    """What each step measured, in the order of the steps."""
    warnings: list[str]


class JournalKeys:
    """Renames a job's measurements for its resume journal, and back, so that the journal depends on no input's path.

    In the journal, a step's key is replaced by its number. Otherwise a job that resumes after its inputs have moved
    would miss what the earlier run measured, and so overlook a lost delta.
    """

    def __init__(self, model: Model) -> None:
        self._keys = {f"[{number}]": key for number, key in enumerate(model.findings_keys)}
        self._places = {key: place for place, key in self._keys.items()}

    def to_journal(self, findings: Mapping[str, Any]) -> Mapping[str, Any]:
        return _with_renamed_sums(findings, self._places)

    def from_journal(self, findings: Mapping[str, Any]) -> Mapping[str, Any]:
        return _with_renamed_sums(findings, self._keys)


def _with_renamed_sums(findings: Mapping[str, Any], starts: Mapping[str, str]) -> Mapping[str, Any]:
    def renamed(name: str) -> str:
        return next((new + name.removeprefix(old) for old, new in starts.items() if name.startswith(old)), name)

    if "sums" not in findings:
        return findings
    sums = Findings()
    for name, values in findings["sums"].items():  # A file's receipt may have sums of both this run and the last.
        sums.add(renamed(name), values)
    return {**findings, "sums": sums.sums}


def conclude(model: Model, findings: Findings, allowed: frozenset[Risk]) -> Conclusions:
    """Collects each step's measurements and warnings after a run. Refuses hazards that were not allowed."""
    measurements = []
    remarks: list[str | Hazard] = [*sorted(findings.hazards), *sorted(findings.warnings)]
    for step in model.steps:
        figures, of_step = step.conclude(findings) if step.conclude else ({}, ())
        measurements.append(figures)
        remarks += of_step
    warnings = refuse_hazards((remark for remark in remarks if isinstance(remark, Hazard)), allowed)
    return Conclusions(measurements, warnings + [remark for remark in remarks if isinstance(remark, str)])
