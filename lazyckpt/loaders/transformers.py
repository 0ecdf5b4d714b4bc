"""transformers."""

from collections.abc import Iterator

from lazyckpt.architectures import ExpertLayout, Role, drafts
from lazyckpt.architectures.experts import experts_module, is_expert, is_stack
from lazyckpt.architectures.names import module_of
from lazyckpt.errors import some
from lazyckpt.formats.conventions.compressed_tensors.groups import METHOD, Groups
from lazyckpt.graph.dtypes import DENSE_FLOATS
from lazyckpt.loaders.loader import Loader, Outcome, Problem
from lazyckpt.model import Component, Format, Quantized


class Transformers(Loader):
    name = "transformers"

    def reads(self, component: Component, folder: str) -> bool:
        return component.setting("model_type") is not None and not drafts.is_head(component.config)

    def reads_single_experts(self, component: Component, layout: ExpertLayout, format: Format) -> bool:
        return layout.methods is None or format.convention.method in layout.methods

    def problems(self, component: Component) -> Iterator[Problem]:
        if not component.quantization_config:
            return
        yield from _expert_problems(component)
        architecture = component.architecture
        if architecture.breaks_when_packed and any(map(_is_packed, component.quantized.values())):
            yield Problem(
                Outcome.FAILS,
                f"transformers fails to load packed weights into a {architecture.model_type} model. It does load fp8.",
            )
        yield from _mixing_problems(component)


def _is_packed(weight: Quantized) -> bool:
    return weight.format.names[0] == "{weight}_packed"


def _expert_problems(component: Component) -> Iterator[Problem]:
    """transformers treats a layer's experts as one thing, so they must be alike."""
    method = component.quantization_config.get("quant_method")
    if any(weight.format.name == "nvfp4" and is_expert(name) for name, weight in component.quantized.items()):
        yield Problem(
            Outcome.WRONG,
            "transformers ignores the global scale of nvfp4 experts that it fuses on loading, and gets wrong weights "
            "without an error. The file is correct. For transformers, dequantize it first, or use mxfp4 or int4.",
        )
    if partly := _partly_quantized_layers(component):
        yield Problem(
            Outcome.WRONG,
            f"Only some of the experts' weights in {some(partly)} are quantized, which transformers cannot load "
            "correctly. Give all of a layer's experts the same format.",
        )
    if method == METHOD and _has_dense_experts_beside_packed(component):
        yield Problem(
            Outcome.FAILS,
            "transformers cannot load single experts that stay dense when the experts' group, or the only group, is "
            "a packed format. For transformers, quantize all experts.",
        )
    layout = component.architecture.experts
    if layout and method in (layout.methods or ()) and (stacks := list(filter(is_stack, component.dense))):
        yield Problem(
            Outcome.WRONG,
            f"In a quantized {component.architecture.model_type} model, transformers expects single experts, and "
            f"cannot load {some(stacks)}. Quantize all experts.",
        )


def _partly_quantized_layers(component: Component) -> list[str]:
    with_dense = {
        experts_module(name)
        for name, weight in component.dense.items()
        if weight.dtype in DENSE_FLOATS and (name.endswith(".weight") or is_stack(name))
    }
    with_dense.discard(None)
    if not with_dense:
        return []
    with_quantized = dict.fromkeys(map(experts_module, component.quantized))
    return [layer for layer in with_quantized if layer and layer in with_dense]


def _has_dense_experts_beside_packed(component: Component) -> bool:
    quantized = component.quantized
    deciding = next(filter(is_expert, quantized), None) or next(iter(quantized))
    return _is_packed(quantized[deciding]) and any(
        name.endswith(".weight") and is_expert(name) and component.role(weight) is Role.LINEAR
        for name, weight in component.dense.items()
    )


def _mixing_problems(component: Component) -> Iterator[Problem]:
    entry = component.quantization_config
    groups = Groups(entry)
    if entry.get("quant_method") != METHOD or len(groups.by_name) < 2:
        return
    kinds = {name: repr(groups.weight_settings(module_of(name))) for name in component.quantized}
    if len({kind for name, kind in kinds.items() if is_expert(name)}) > 1:
        yield Problem(
            Outcome.WRONG,
            "The experts are in several formats, but transformers decodes them all by the first, and so cannot load "
            "this checkpoint correctly. For transformers, give all experts one format.",
        )
    if len({kind for name, kind in kinds.items() if not is_expert(name)}) > 1:
        yield Problem(
            Outcome.LOADS,
            "With CompressedTensorsConfig(dequantize=True), transformers decodes every layer by the first group of a "
            "mixed checkpoint. Load it without that option.",
        )
