"""diffusers, which loads a pipeline's denoiser and autoencoder. Of the formats written here, it reads only nf4."""

from collections.abc import Iterator, Sequence

from lazyckpt.architectures.names import module_of
from lazyckpt.errors import some
from lazyckpt.formats.conventions import bitsandbytes, grok
from lazyckpt.formats.conventions.skip_lists import names_in
from lazyckpt.formats.scheme import Candidate
from lazyckpt.loaders.loader import Loader, Outcome, Problem
from lazyckpt.loaders.usage import Example, Usage
from lazyckpt.model import Component, Format

_BITSANDBYTES = "bitsandbytes"
# The values of `quant_method` that it leaves to other packages.
_OTHER_METHODS = ("auto-round", "bfl", "gguf", "modelopt", "nunchaku_lite", "quanto", "sdnq", "torchao")
_REMEDY = "For diffusers, use nf4 or fake_quantize."


class Diffusers(Loader):
    """diffusers, which loads the components of an image or video pipeline."""

    name = "diffusers"
    library = "diffusers"
    is_specialist = True

    def reads(self, component: Component, folder: str) -> bool:
        config = component.config or {}
        return "_class_name" in config and "model_type" not in config

    def example(self, usage: Usage) -> Example | None:
        name = "DiffusionPipeline" if usage.kind.is_pipeline else "AutoModel"
        code = f"from diffusers import {name}\n\nmodel = {name}.from_pretrained({usage.folder!r})"
        return Example("python", usage.install_comment + code)

    def obstacle(self, component: Component, weight: Candidate, format: Format) -> str | None:
        parent, _, leaf = module_of(weight.name).rpartition(".")
        if parent and format.convention.method == _BITSANDBYTES and f"{leaf}.weight" in component.weights:
            return f"diffusers cannot tell it from the model's own {leaf} in the list of dense layers"
        return None

    def problems(self, component: Component) -> Iterator[Problem]:
        entry = component.quantization_config
        method = entry.get("quant_method")
        if not entry:
            if grok.has_scales(component.tensors):
                yield Problem(Outcome.WRONG, f"diffusers ignores fp8-grok's scales, and gets wrong weights. {_REMEDY}")
        elif method == _BITSANDBYTES:
            yield from _bitsandbytes_problems(component)
        elif method in _OTHER_METHODS:
            yield Problem(Outcome.UNKNOWN, f"diffusers leaves {method} to another package.")
        else:
            yield Problem(Outcome.FAILS, f'diffusers refuses {method} with "Unknown quantization type". {_REMEDY}')


def _bitsandbytes_problems(component: Component) -> Iterator[Problem]:
    entries = names_in(component.quantization_config, "llm_int8_skip_modules")
    if skipped := [name for name in component.quantized if _is_skipped(module_of(name), entries)]:
        yield Problem(
            Outcome.FAILS,
            f"By the list of dense layers, diffusers takes {some(skipped)} for dense, though it is quantized. "
            "Exclude it.",
        )
    if crossing := bitsandbytes.crossing_blocks(component.quantized.values()):
        yield Problem(Outcome.WRONG, f"{crossing} That holds for diffusers too.")


def _is_skipped(module: str, entries: Sequence[str]) -> bool:
    """Whether diffusers' skip list leaves a module dense, by its full name, its last part or a parent's name."""
    leaf = module.rpartition(".")[2]
    return any(entry in (module, leaf) or f"{entry}." in module for entry in entries)
