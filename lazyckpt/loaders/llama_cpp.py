"""Predicts whether llama.cpp loads a model once it is saved as GGUF."""

from collections.abc import Iterable, Mapping, Sequence

from lazyckpt.architectures import ExpertLayout
from lazyckpt.architectures.names import LAYER, unsplit, weight_name_of
from lazyckpt.architectures.record import Shaped
from lazyckpt.architectures.transformers_table import PARTLY_TABLED
from lazyckpt.containers.gguf.source import unchanged_source
from lazyckpt.errors import RefusedError
from lazyckpt.hazards import Risk
from lazyckpt.loaders.loader import Loader, Outcome, Problem, Verdict
from lazyckpt.model import ROOT, Component, Format, Model

_LAYERS = "model.layers"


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


def missing_by_records(component: Component, weights: Mapping[str, Shaped], names: Sequence[str]) -> list[str]:
    """Finds biases and other layer weights that a checkpoint lacks, going by those llama.cpp needs for its type."""
    if not component.modules.model_type.startswith(PARTLY_TABLED):
        return []
    from lazyckpt.namings.gguf.blueprint import Blueprint

    try:
        blueprint = Blueprint(component.config)
        plain = [blueprint.plain_name(unsplit(name)) for name in names]
        layers = {int(found["number"]) for found in map(LAYER.match, plain) if found and found["stack"] == _LAYERS}
        expected = [name for n in sorted(layers) if n < blueprint.layer_count for name in blueprint.layer_parameters(n)]
    except RefusedError:
        return []
    # A quantized weight's tensors have other endings, such as `qweight` or `_blocks`.
    stored = {*plain, *(weight_name_of(name) for name in plain if not name.endswith("bias"))}
    spellings = ((name, f"{name}_blocks", name.removeprefix("model.")) for name in expected if name not in stored)
    return [alike[0] for alike in spellings if not any(name in weights for name in alike)]
