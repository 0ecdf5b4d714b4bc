"""Predicts whether llama.cpp loads a model once it is saved as GGUF."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from posixpath import basename

from lazyckpt.architectures import ExpertLayout
from lazyckpt.architectures.names import LAYER, unsplit, weight_name_of
from lazyckpt.architectures.record import Shaped
from lazyckpt.architectures.transformers_table import PARTLY_TABLED
from lazyckpt.containers.gguf.source import unchanged_source
from lazyckpt.errors import RefusedError
from lazyckpt.hazards import Hazard, Risk
from lazyckpt.loaders.loader import Loader, Outcome, Problem, Verdict
from lazyckpt.loaders.usage import Example, Usage
from lazyckpt.model import ROOT, Component, Format, Model
from lazyckpt.storage import splits

_LAYERS = "model.layers"


class LlamaCpp(Loader):
    """llama.cpp, which loads a GGUF file."""

    name = "llama.cpp"
    library = "gguf"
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

    def reads_file(self, path: str) -> bool:
        return path.endswith(splits.ENDING)

    def outcome_of_own_file(self, model: Model) -> Outcome:
        if (source := unchanged_source(model)) and source.problem:
            return Outcome.FAILS if source.is_damaged else Outcome.UNKNOWN
        if not model.adapts and model.root.holdings.has_own_names:
            return Outcome.UNKNOWN
        return Verdict([_problem_of(hazard) for hazard in model.steps[-1].hazards]).outcome

    def example(self, usage: Usage) -> Example | None:
        first, *others = usage.files
        if usage.kind.is_adapter:
            return Example("sh", shlex.join(["llama-server", "--model", "BASE.gguf", "--lora", first]))
        command = ["llama-server", "--model", first]
        if others and splits.is_projector(basename(others[-1])):
            command += ["--mmproj", others[-1]]
        return Example("sh", shlex.join(command + ["--embeddings"] * usage.kind.embeds))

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
        return Verdict([*problems, *map(_problem_of, contents.hazards)])


def _problem_of(hazard: Hazard) -> Problem:
    return Problem(Outcome.FAILS if hazard.name is Risk.UNLOADABLE else Outcome.WRONG, str(hazard))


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
