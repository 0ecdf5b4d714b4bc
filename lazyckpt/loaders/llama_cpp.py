"""Predicts whether llama.cpp loads a model once it is saved as GGUF."""

from collections.abc import Iterable

from lazyckpt.architectures import ExpertLayout
from lazyckpt.containers.gguf.source import unchanged_source
from lazyckpt.errors import RefusedError
from lazyckpt.hazards import Risk
from lazyckpt.loaders.loader import Loader, Outcome, Problem, Verdict
from lazyckpt.model import ROOT, Component, Format, Model


class LlamaCpp(Loader):
    """llama.cpp, which loads a GGUF file."""

    name = "llama.cpp"
    excludes_others = True
    reads_folders = False

    def reads(self, component: Component, folder: str) -> bool:
        """Whether the component has weights in ggml's types, which no other loader reads."""
        try:
            return folder == ROOT and not component.fits_in_folder
        except RefusedError:
            return True

    def owns_source(self, model: Model) -> bool:
        return unchanged_source(model) is not None

    def reads_single_experts(self, component: Component, layout: ExpertLayout, format: Format) -> bool:
        return True

    def problems(self, component: Component) -> Iterable[Problem]:
        return ()  # They depend on the tokenizer too, so `judge` finds them.

    def judge(self, model: Model) -> Verdict:
        from lazyckpt.containers.gguf.contents import contents_of

        source = unchanged_source(model)
        if source and source.problem:
            return Verdict([Problem(Outcome.FAILS if source.is_damaged else Outcome.UNKNOWN, source.problem)])
        try:
            contents = contents_of(model)
        except RefusedError as error:
            return Verdict([Problem(Outcome.FAILS, str(error))])
        problems = [Problem(Outcome.LOADS, warning) for warning in contents.warnings]
        for hazard in contents.hazards:
            problems.append(Problem(Outcome.FAILS if hazard.name is Risk.UNLOADABLE else Outcome.WRONG, str(hazard)))
        return Verdict(problems)
