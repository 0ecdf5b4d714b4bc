"""transformers: what `from_pretrained` makes of a checkpoint, and whether the model then runs."""

from collections.abc import Iterator

from lazyckpt.architectures import ExpertLayout, drafts
from lazyckpt.errors import some
from lazyckpt.formats.conventions import bitsandbytes, grok
from lazyckpt.formats.scheme import Candidate
from lazyckpt.loaders.loader import Loader, Outcome, Problem, Verdict
from lazyckpt.loaders.transformers import decoding, experts, layers, swapping
from lazyckpt.loaders.transformers.families import Family, family_of
from lazyckpt.loaders.usage import Example, Usage
from lazyckpt.model import ROOT, Component, Format, Model

# The values of `quant_method` that need a package or a device of their own.
_OTHER_METHODS = (
    "aqlm auto-round awq bitnet eetq fbgemm_fp8 fouroversix fp_quant gemma gguf gptq higgs hqq metal mxfp8 nvfp4 "
    "quanto quark sinq spqr torchao vptq"
)
_JUDGED_METHODS = ("bitsandbytes", "compressed-tensors", "fp8", "mxfp4")
KNOWN_METHODS = (*_JUDGED_METHODS, *_OTHER_METHODS.split())


class Transformers(Loader):
    """transformers, which loads a folder with `from_pretrained`."""

    name = "transformers"
    library = "transformers"

    def reads(self, component: Component, folder: str) -> bool:
        return component.setting("model_type") is not None and not drafts.is_head(component.config)

    def example(self, usage: Usage) -> Example | None:
        if not (name := usage.kind.class_name):
            return None
        code = f"from transformers import {name}\n\nmodel = {name}.from_pretrained({usage.folder!r})"
        return Example("python", usage.install_comment + code)

    def reads_single_experts(self, component: Component, layout: ExpertLayout, format: Format) -> bool:
        return layout.methods is None or format.convention.method in layout.methods

    def obstacle(self, component: Component, weight: Candidate, format: Format) -> str | None:
        if family_of(format) is Family.BITSANDBYTES and experts.is_out_of_reach_of_bitsandbytes(component, weight.name):
            return experts.BITSANDBYTES_OBSTACLE
        modules = component.modules
        fault = layers.fault_of(modules, weight.name, format, is_decoded=False)
        if fault is None and modules.rules and decoding.is_best_decoded_early(modules):
            fault = layers.fault_of(modules, weight.name, format, is_decoded=True)
        return fault and fault.reason

    def judge(self, model: Model) -> Verdict:
        problems = list(super().judge(model).problems)
        if decoding.SENTENCE_MODULES in model.files and self.reads(model.root, ROOT):
            problems += decoding.late_decoding_problems(model.root, "sentence-transformers' encode")
        return Verdict(problems)

    def problems(self, component: Component) -> Iterator[Problem]:
        yield from _doubts(component)
        entry = component.quantization_config
        if not entry:
            yield from _unscaled_codes(component)
            yield from experts.problems_when_dense(component)
            return
        method = swapping.method_of(entry)
        if method in _JUDGED_METHODS:
            yield from _quantization_problems(component)
        elif method in KNOWN_METHODS:
            yield Problem(Outcome.UNKNOWN, f"transformers leaves {method} to another package or to a GPU.")
        elif method is None:
            yield Problem(Outcome.FAILS, "transformers refuses a quantization_config without a quant_method.")
        else:
            yield Problem(
                Outcome.WRONG,
                f"transformers does not know the quant_method {method}, and takes the stored codes for weights, or "
                "fails on their shapes. Dequantize before loading.",
            )


def _doubts(component: Component) -> Iterator[Problem]:
    if unknown := component.modules.unknown_types:
        yield Problem(Outcome.UNKNOWN, f"It is not known what transformers builds for the model type {some(unknown)}.")
    if component.modules.has_remote_code:
        yield Problem(
            Outcome.UNKNOWN,
            "With trust_remote_code, transformers runs the checkpoint's own code, of which nothing is known.",
        )


def _unscaled_codes(component: Component) -> Iterator[Problem]:
    """Reports quantized tensors in a checkpoint with no `quantization_config`, which transformers would misread."""
    tensors = component.tensors
    if grok.has_scales(tensors):
        yield Problem(Outcome.WRONG, grok.IGNORED_SCALES)
    elif parts := [name for name in tensors if name.endswith(("_packed", "_scale_inv", ".weight_scale", ".absmax"))]:
        yield Problem(
            Outcome.WRONG,
            f"The config has no quantization_config, so transformers ignores {some(parts)} and gets wrong weights. "
            "Restore that entry, or dequantize before loading.",
        )


def _quantization_problems(component: Component) -> Iterator[Problem]:
    modules = component.modules
    if modules.facts.irregular:
        yield Problem(
            Outcome.UNKNOWN,
            f"transformers rearranges the tensors of a {modules.model_type} model in ways that are not followed here.",
        )
    kinds = layers.kinds_of(component)
    yield from experts.problems(component, kinds)
    yield from layers.problems(component, kinds)
    yield from decoding.problems(component)
    yield from swapping.problems(component, kinds)
    four_bit = (
        component.quantized[name] for kind in kinds if kind.family is Family.BITSANDBYTES for name in kind.names
    )
    if crossing := bitsandbytes.crossing_blocks(four_bit):
        yield Problem(Outcome.WRONG, f"{crossing} That holds for transformers too.")
