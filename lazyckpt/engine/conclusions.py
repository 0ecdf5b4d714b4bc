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
