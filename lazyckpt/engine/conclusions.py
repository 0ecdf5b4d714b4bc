"""Turns the findings of a finished computation into measurements, warnings and refusals."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from lazyckpt.graph.device import Findings
from lazyckpt.hazards import Hazard, Risk, refuse_hazards
from lazyckpt.model import Model


class Conclusions(NamedTuple):
    """What the steps measured and warn of, once their values are known."""

    measurements: list[Mapping[str, Any]]
    """What each step measured, in the order of the steps."""
    warnings: list[str]


def conclude(model: Model, findings: Findings, allowed: frozenset[Risk]) -> Conclusions:
    """Has each step judge the findings. Refuses the hazards that only values can tell, unless they are allowed."""
    measurements = []
    remarks: list[str | Hazard] = [*sorted(findings.hazards), *sorted(findings.warnings)]
    for step in model.steps:
        figures, of_step = step.conclude(findings) if step.conclude else ({}, ())
        measurements.append(figures)
        remarks += of_step
    warnings = refuse_hazards((remark for remark in remarks if isinstance(remark, Hazard)), allowed)
    return Conclusions(measurements, warnings + [remark for remark in remarks if isinstance(remark, str)])
