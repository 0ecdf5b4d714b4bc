"""Judges the folder that a job is about to write, and names the hazards of loading it."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from lazyckpt.architectures.served import quantization_methods
from lazyckpt.errors import RefusedError
from lazyckpt.formats.conventions import grok
from lazyckpt.hazards import Hazard, Risk
from lazyckpt.loaders import sole_reader, vllm_head
from lazyckpt.loaders.check import fatal_loaders, outcomes_of, verdicts_of
from lazyckpt.loaders.consistency import contradictions
from lazyckpt.loaders.loader import Loader, Outcome, Verdict
from lazyckpt.loaders.transformers import KNOWN_METHODS
from lazyckpt.model import ROOT, Component, Model

_RISKS = {Outcome.FAILS: Risk.UNLOADABLE, Outcome.WRONG: Risk.MISREAD}


class Judgement(NamedTuple):
    """Whether transformers, vLLM and others will load a saved checkpoint, and the resulting errors and warnings."""

    loaders: Mapping[str, str]
    """Each loader's outcome, as in `Check.loaders`."""
    hazards: list[Hazard]
    warnings: list[str]


def judge_output(model: Model) -> Judgement:
    """Predicts, reading no weight, whether a checkpoint about to be saved will load. Returns hazards and warnings."""
    hazards = []
    warnings = []
    found = contradictions(model)
    for contradiction in found:
        if contradiction.is_absence and model.is_excerpt:
            warnings.append(contradiction.cause)
        else:
            hazards.append(Hazard(Risk.CONFIG_MISMATCH, contradiction.cause, contradiction.remedy))

    verdicts = _of_intended_loaders(model)
    faulted = set() if hazards else set(_intolerable(model, verdicts))
    for loader, verdict in verdicts.items():
        if loader in faulted:
            hazards.append(Hazard(_RISKS[verdict.outcome], " ".join(verdict.faults), _remedy(model, verdicts)))
        warnings += [cause for cause in verdict.warnings if loader not in faulted or cause not in verdict.faults]
    return Judgement(outcomes_of(verdicts_of(model, None), contradicts_config=bool(found)), hazards, warnings)


def refuse_misfit_for_target(model: Model, target: str | None) -> None:
    """Refuses a step whose result the named loader cannot read, so that the error points at that step."""
    if target is None:
        return
    for loader, verdict in verdicts_of(model, target).items():
        if verdict.is_bad and loader.target == target.lower():
            raise RefusedError(f"The target is {loader.name}, and it {verdict.outcome}. {' '.join(verdict.faults)}")


def with_ignored_head_compared(model: Model) -> Model:
    """Adds a check that a stored tied `lm_head`, which vLLM would ignore, equals the embedding."""
    root = vllm_head.with_head_compared(model.root)
    if root is model.root or not any(loader.target == "vllm" for loader in _of_intended_loaders(model)):
        return model
    return model.with_components({ROOT: root})


def is_newly_misread(before: Model, after: Model) -> bool:
    """Whether a transform makes some library, such as transformers, load wrong weights where it did not before."""
    wrong = [loader for loader, verdict in _of_intended_loaders(after).items() if verdict.outcome is Outcome.WRONG]
    return any(loader.judge(before).outcome is not Outcome.WRONG for loader in wrong)


def _of_intended_loaders(model: Model) -> dict[Loader, Verdict]:
    """Predicts loading by the libraries a model is meant for: the user's target, its format's only reader, or all."""
    reader = None if model.target or not model.chose_format else sole_reader(model.root)
    return verdicts_of(model, reader.target if reader else model.target)


def _intolerable(model: Model, verdicts: Mapping[Loader, Verdict]) -> Iterator[Loader]:
    """Yields the loaders whose failure or misreading is serious enough to refuse the save."""
    outcomes = [verdict.outcome for verdict in verdicts.values()]
    fatal = fatal_loaders(verdicts)
    if len(fatal) == len(verdicts) and model.target is None and _is_for_another_engine(model.root):
        return
    # A mere copy, or a job that keeps its source's quantized format, inherits the loaders that its source had.
    is_inherited = not model.chose_format and (not model.steps or bool(model.root.quantization_config))
    for loader, verdict in verdicts.items():
        if verdict.outcome is Outcome.WRONG and (loader in fatal or not is_inherited):
            yield loader
        # Nobody can miss a failure, so it is tolerable as long as another loader is known to take the model.
        is_alone = loader in fatal or (model.chose_format and Outcome.LOADS not in outcomes)
        if verdict.outcome is Outcome.FAILS and is_alone and not model.is_excerpt:
            yield loader


def _is_for_another_engine(component: Component) -> bool:
    """Whether the quantized format is one that neither transformers nor vLLM knows, such as fp8-grok or EXL3."""
    method = component.quantization_config.get("quant_method")
    is_foreign = method is not None and method not in (*KNOWN_METHODS, *quantization_methods())
    return is_foreign or grok.has_scales(component.tensors)


def _remedy(model: Model, verdicts: Mapping[Loader, Verdict]) -> str:
    """Builds the advice to pass `target=` with a library, such as vLLM, that loads the checkpoint correctly."""
    others = [loader for loader, verdict in verdicts.items() if not verdict.is_bad]
    if not others or not model.chose_format or any(loader.is_specialist for loader in verdicts):
        return ""
    return f"If this is for {others[0].name} alone, pass target='{others[0].target}' (--target {others[0].target})."
