"""Predicts how vLLM loads a checkpoint, from the table in `architectures/served.py`."""

import shlex
from collections.abc import Iterable, Iterator

from lazyckpt.architectures import ExpertLayout, Role, Roles, architecture_of
from lazyckpt.architectures.experts import is_expert
from lazyckpt.architectures.names import joined_sets, kind_of, module_of
from lazyckpt.architectures.record import USUAL_STACKS
from lazyckpt.architectures.served import quantization_methods
from lazyckpt.errors import some
from lazyckpt.formats.codecs.fp8 import Fp8
from lazyckpt.formats.conventions.vllm_layers import FOLLOWED_METHODS, layers_of, source_module
from lazyckpt.formats.scheme import Candidate
from lazyckpt.graph.dtypes import BYTE_FLOATS
from lazyckpt.loaders import vllm_gpus, vllm_head, vllm_quantized
from lazyckpt.loaders.loader import Loader, Outcome, Problem
from lazyckpt.loaders.usage import Example, Usage
from lazyckpt.model import ROOT, Component, Format
from lazyckpt.model.configs import is_mlx_entry


class Vllm(Loader):
    """vLLM, the serving engine."""

    name = "vLLM"
    library = "vllm"
    reads_partial_blocks = True

    def reads(self, component: Component, folder: str) -> bool:
        return folder == ROOT and component.setting("model_type") is not None

    def example(self, usage: Usage) -> Example | None:
        return Example("sh", shlex.join(["vllm", "serve", usage.folder])) if usage.kind.class_name else None

    def reads_format(self, format: Format) -> bool:
        return format.convention.method in quantization_methods()

    def notes(self, component: Component, format: Format) -> list[str]:
        remark = self.reads_format(format) and component.served.name and vllm_gpus.remark_on_gpus(component)
        return [remark] if remark else []

    def reads_single_experts(self, component: Component, layout: ExpertLayout, format: Format) -> bool:
        if component.architecture.interleaves_gate_and_up or format.convention.method not in FOLLOWED_METHODS:
            return False
        experts = component.served.experts
        if experts is None:  # vLLM follows published checkpoints, as transformers does.
            return layout.methods != ()
        return [layout.gate, layout.up, layout.down] in experts.singles

    def refusal_of_dense_experts(self, component: Component, format: Format) -> str | None:
        remedy = "Use mxfp4, or leave" if component.architecture.packs_whole_stacks else "Leave"
        return (
            f"The target is vLLM, which is not known to load this model's experts as lazyckpt would store them in "
            f"{format.name}. {remedy} them dense with exclude='experts' (--exclude experts)."
        )

    def obstacle(self, component: Component, weight: Candidate, format: Format) -> str | None:
        if format.convention.method not in FOLLOWED_METHODS:
            return None
        if is_expert(weight.name):
            return vllm_quantized.partial_block(weight.shape[0], format)
        # Whoever includes a head or a tower by name gets it, and is warned.
        if component.role(weight) is not Role.LINEAR:
            return None
        served = component.served
        source = kind_of(served.renamed(module_of(weight.name)))
        kind = served.layers_by_source.get(source)
        if kind is None:
            return None
        if not kind.quantizable:
            return None if vllm_quantized.is_decoded(kind, format) else "vLLM does not quantize this layer"
        if vllm_quantized.is_mishandled(component, weight.name, format):
            return f"in this model vLLM cannot read this layer in {format.name}"
        if kind.only_fp8 and not isinstance(format.codec, Fp8):
            return "vLLM reads this layer only dense or in FP8"
        is_last = source == kind.sources[-1]
        return vllm_quantized.split_block(component, kind, weight.shape[0], format, is_last=is_last)

    def joined_sets(self, component: Component, names: Iterable[str]) -> list[list[str]]:
        known, unknown = layers_of(component, [component.weights[name] for name in names])
        guessed = joined_sets([weight.name for weight in unknown], component.served.joined_leaves)
        return [[weight.name for weight in layer.weights] for layer in known if layer.kind.quantizable] + guessed

    def problems(self, component: Component) -> Iterator[Problem]:
        served = component.served
        if served.name is None:
            yield Problem(Outcome.UNKNOWN, "vLLM registers none of the config's architectures, so it may not serve it.")
        elif not served.layers:
            yield Problem(Outcome.UNKNOWN, f"vLLM serves {served.name}, but it is not known how it loads the weights.")
        yield from vllm_head.problems(component)
        entry = component.quantization_config
        method = entry.get("quant_method")
        if not entry:
            yield from _dense_problems(component)
        elif is_mlx_entry(entry):
            yield Problem(Outcome.FAILS, "vLLM does not read MLX's formats. Dequantize before loading.")
        elif method is not None and method not in quantization_methods():
            yield Problem(
                Outcome.FAILS,
                f"vLLM does not read the {method} format. For vLLM, use fp8, fp8-block, int8, int4, mxfp4 or nvfp4.",
            )
        else:
            yield from vllm_quantized.problems(component)
            yield from vllm_gpus.problems(component)
            yield from _expert_problems(component)


def _dense_problems(component: Component) -> Iterator[Problem]:
    """Finds vLLM's problems with a checkpoint that has no quantization config, from its stored tensors alone."""
    if codes := [name for name, node in component.tensors.items() if node.dtype in BYTE_FLOATS]:
        yield Problem(
            Outcome.FAILS,
            f"{some(codes, 2)} is FP8 that no quantization_config describes, which vLLM cannot load. For vLLM, "
            "dequantize it, or use fp8 or fp8-block.",
        )
    elif component.served.layers:
        yield from _expert_problems(component)
        if unknown := _unknown_modules(component):
            yield vllm_quantized.unknown_modules(unknown)


def _unknown_modules(component: Component) -> list[str]:
    """Lists checkpoint modules that vLLM is not known to load or to ignore, with one example for all layers."""
    served = component.served
    tensors = component.tensors
    samples: dict[str, str] = {}
    for name in tensors:
        if ".experts." not in name or ".experts.0." in name:
            samples.setdefault(kind_of(name), name)
    roles = Roles(architecture_of(component.setting("model_type"), tensors), component.config, samples.values())
    unknown = []
    for name in samples.values():
        shape = tensors[name].shape
        module = source_module(name, len(shape), served.expert_stacks)
        if module is None or roles.of(name, shape) in (Role.DRAFT, Role.HEAD):
            continue
        source = kind_of(served.renamed(module))
        if source not in served.layers_by_source and source not in served.dropped:
            unknown.append(module)
    return sorted(unknown)


def _expert_problems(component: Component) -> Iterator[Problem]:
    """Finds experts that are stored otherwise than vLLM expects for this model class, judging by one layer."""
    experts = component.served.experts
    if experts is None:
        return
    tensors = component.tensors
    if single := next((name for name in tensors if ".experts.0." in name), None):
        leaf = single.partition(".experts.0.")[2].partition(".")[0]
        if not any(leaf in names for names in (experts.looked_up_as, *experts.singles)):
            yield vllm_quantized.unknown_modules([single])
    gate_up_ending, down_ending = experts.stacks or USUAL_STACKS
    down = next((name for name in tensors if name.endswith(down_ending) and len(tensors[name].shape) == 3), None)
    gate_up = down and tensors.get(down.removesuffix(down_ending) + gate_up_ending)
    if not down or not gate_up:
        return
    if single and not experts.mixes:
        yield Problem(
            Outcome.FAILS,
            f"Once vLLM has read a stack such as {down}, it fails on this model's single experts. Quantize the "
            "experts of every layer.",
        )
    count, rows, columns = tensors[down].shape
    is_transposed = gate_up.shape == (count, columns, 2 * rows)
    if experts.stacks and is_transposed not in experts.transposed:
        need = "with their last two axes swapped"
    elif experts.singles and not experts.stacks:
        need = "as one matrix for each expert"
    else:
        return
    yield Problem(
        Outcome.FAILS,
        f"In this model vLLM expects stacks such as {down} {need}. "
        "Quantizing them with target='vllm' (--target vllm) stores them as it reads them.",
    )
