"""Predicts from a checkpoint's headers what the programs that run models, such as transformers and vLLM, do with it."""

from lazyckpt.errors import RefusedError
from lazyckpt.loaders.diffusers import Diffusers
from lazyckpt.loaders.llama_cpp import LlamaCpp
from lazyckpt.loaders.loader import Loader, Outcome, Problem, Verdict
from lazyckpt.loaders.mlx_lm import MlxLm
from lazyckpt.loaders.transformers import Transformers
from lazyckpt.loaders.vllm import Vllm
from lazyckpt.model import ROOT, Component

__all__ = ["FOLDER_LOADERS", "LOADERS", "Loader", "Outcome", "Problem", "Verdict", "loaders_for", "sole_reader"]

LOADERS: dict[str, Loader] = {
    loader.target: loader for loader in (LlamaCpp(), Transformers(), Vllm(), Diffusers(), MlxLm())
}
FOLDER_LOADERS = [loader for loader in LOADERS.values() if loader.reads_folders]


def loaders_for(target: object) -> list[Loader]:
    """Looks up the loader that `target` names, such as vLLM. With None, returns all that load a model folder."""
    named = [loader for loader in FOLDER_LOADERS if target is None or loader.target == str(target).lower()]
    if not named:
        choices = ", ".join(loader.target for loader in FOLDER_LOADERS)
        raise RefusedError(f"Unknown target {target!r}. Choose from: {choices}.")
    return named


def sole_reader(component: Component) -> Loader | None:
    """The only loader that can read this model's quantized format, as transformers for nf4, or else None."""
    format = next((weight.format for weight in component.quantized.values()), None)
    given = [loader for loader in FOLDER_LOADERS if loader.reads(component, ROOT)]
    readers = [loader for loader in given if format and loader.reads_format(format)]
    specialists = [loader for loader in readers if loader.is_specialist]
    if specialists or (format and format.convention.method is None):  # No config tells the others of such a format.
        readers = specialists
    return readers[0] if len(readers) == 1 else None
