"""Judges the folder that a job is about to write, and names the hazards of loading it."""

from collections.abc import Mapping
from typing import NamedTuple

from lazyckpt.hazards import Hazard, Risk
from lazyckpt.loaders.check import Check, cautions
from lazyckpt.loaders.loader import Outcome
from lazyckpt.model import Model


class Judgement(NamedTuple):
    loaders: Mapping[str, str]
    """What each loader will do, as in `Check`."""
    hazards: list[Hazard]
    warnings: list[str]


def judge_output(model: Model) -> Judgement:
    """A loader that fails is only warned of while another loads the model, since nobody can miss a failure."""
    check = Check(model, None)
    warnings = cautions(model, model.target)
    if check.contradictions and model.is_excerpt:
        return Judgement(check.loaders, [], [*check.contradictions, *warnings])
    hazards = [Hazard(Risk.CONFIG_MISMATCH, text) for text in check.contradictions]
    if model.target is None and not hazards:
        for target, outcome in check.loaders.items():
            cause = " ".join(check.causes[target])
            if outcome == Outcome.WRONG:
                hazards.append(Hazard(Risk.MISREAD, cause, "Name the loader that this is for with target (--target)."))
            elif outcome == Outcome.FAILS and not check.ok:
                hazards.append(Hazard(Risk.UNLOADABLE, cause))
    said = " ".join(hazard.cause for hazard in hazards)
    return Judgement(check.loaders, hazards, [warning for warning in warnings if warning not in said])
