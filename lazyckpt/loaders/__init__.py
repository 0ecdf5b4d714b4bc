"""What the programs that run models will do with a checkpoint, told from its headers."""

from lazyckpt.errors import RefusedError
from lazyckpt.loaders.diffusers import Diffusers
from lazyckpt.loaders.loader import Loader, Outcome, Problem, Verdict
from lazyckpt.loaders.mlx_lm import MlxLm
from lazyckpt.loaders.transformers import Transformers
from lazyckpt.loaders.vllm import Vllm
from lazyckpt.model import ROOT, Component

__all__ = ["LOADERS", "Loader", "Outcome", "Problem", "Verdict", "loaders_for", "sole_reader"]

LOADERS: dict[str, Loader] = {loader.target: loader for loader in (Transformers(), Vllm(), Diffusers(), MlxLm())}


def loaders_for(target: object) -> list[Loader]:
    """The one that `target` names, or all if it is None."""
    if target is None:
        return list(LOADERS.values())
    loader = LOADERS.get(target.lower()) if isinstance(target, str) else None
    if loader is None:
        raise RefusedError(f"Unknown target {target!r}. Choose from: {', '.join(LOADERS)}.")
    return [loader]


def sole_reader(component: Component) -> Loader | None:
    """The one loader that takes this kind of model and reads its formats, as transformers alone reads nf4."""
    format = next((weight.format for weight in component.quantized.values()), None)
    given = [loader for loader in LOADERS.values() if loader.reads(component, ROOT)]
    readers = [loader for loader in given if format and loader.reads_format(format)]
    specialists = [loader for loader in readers if loader.is_specialist]
    if specialists or (format and format.convention.method is None):  # No config tells the others of such a format.
        readers = specialists
    return readers[0] if len(readers) == 1 else None
