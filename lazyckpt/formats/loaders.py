"""Where loaders fail on a quantized checkpoint, or misread it, although its files are correct."""

from lazyckpt.architectures import Role
from lazyckpt.architectures.experts import experts_module, is_expert, is_stack
from lazyckpt.architectures.names import joined_sets, module_of
from lazyckpt.errors import some
from lazyckpt.formats.conventions.compressed_tensors.groups import METHOD, Groups
from lazyckpt.graph.dtypes import DENSE_FLOATS
from lazyckpt.model import Component, Quantized


def loader_warnings(component: Component) -> list[str]:
    warnings = expert_warnings(component) if component.quantization_config else []
    architecture = component.architecture
    if architecture.breaks_when_packed and any(map(_is_packed, component.quantized.values())):
        warnings.append(
            f"transformers fails to load packed weights into a {architecture.model_type} model. It does load fp8."
        )
    return warnings + _mixing_warnings(component)


def _is_packed(weight: Quantized) -> bool:
    return weight.format.names[0] == "{weight}_packed"


def expert_warnings(component: Component) -> list[str]:
    """transformers treats a layer's experts as one thing, so they must be alike."""
    warnings = []
    method = component.quantization_config.get("quant_method")
    if partly := _partly_quantized_layers(component):
        warnings.append(
            f"Only some of the experts' weights in {some(partly)} are quantized, which transformers cannot load "
            "correctly. Give all of a layer's experts the same format."
        )
    if method == METHOD and _has_dense_experts_beside_packed(component):
        warnings.append(
            "transformers cannot load single experts that stay dense when the experts' group, or the only group, is "
            "a packed format. For transformers, quantize all experts."
        )
    layout = component.architecture.experts
    if layout and method in (layout.methods or ()) and (stacks := list(filter(is_stack, component.dense))):
        warnings.append(
            f"In a quantized {component.architecture.model_type} model, transformers expects single experts, and "
            f"cannot load {some(stacks)}. Quantize all experts."
        )
    return warnings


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


def _mixing_warnings(component: Component) -> list[str]:
    entry = component.quantization_config
    groups = Groups(entry)
    if entry.get("quant_method") != METHOD or len(groups.by_name) < 2:
        return []
    kinds = {name: repr(groups.weight_settings(module_of(name))) for name in component.quantized}
    warnings = []
    if len({kind for name, kind in kinds.items() if is_expert(name)}) > 1:
        warnings.append(
            "The experts are in several formats, but transformers decodes them all by the first, and so cannot load "
            "this checkpoint correctly. For transformers, give all experts one format."
        )
    if len({kind for name, kind in kinds.items() if not is_expert(name)}) > 1:
        warnings.append(
            "With CompressedTensorsConfig(dequantize=True), transformers decodes every layer by the first group of a "
            "mixed checkpoint. Load it without that option."
        )
    if split := [names for names in joined_sets(kinds) if len({kinds[name] for name in names}) > 1]:
        warnings.append(f"{some(split[0], 6)} differ in format, though serving engines join them into one matrix.")
    return warnings
