"""Adds newly quantized weights to a config that may already describe others."""

from collections.abc import Mapping, Sequence

from lazyckpt.errors import RefusedError, some
from lazyckpt.formats import compressed_tensors, experts
from lazyckpt.formats.architectures import PACKING_BREAKS, fused_groups, is_expert, module_of
from lazyckpt.formats.base import Quantized, Scheme
from lazyckpt.formats.config import dense_modules, quantization_config, without_skip_list
from lazyckpt.model import Component, Config


def written_config(scheme: Scheme) -> Config:
    """What the scheme puts in any config, apart from its list of dense modules."""
    return without_skip_list(quantization_config(scheme.configure(Component({}), ["model.layer"], [])))


def configure(
    component: Component, scheme: Scheme, earlier: Mapping[str, Quantized], added: Sequence[str]
) -> Component:
    """`component` holds the parts of the weights `added`, and the config as it was before them."""
    modules, dense = [module_of(name) for name in added], dense_modules(component)
    if not earlier:
        return scheme.configure(component, modules, dense)
    _refuse_split_scales(scheme, earlier, added)
    before, ours = without_skip_list(quantization_config(component)), written_config(scheme)
    if before.get("quant_method") == ours.get("quant_method") == compressed_tensors.METHOD:
        return scheme.configure(component, modules, dense)
    formats = dict.fromkeys(weight.format for weight in earlier.values())
    if before == ours and list(formats) == [scheme.name]:
        return scheme.configure(component, [*map(module_of, earlier), *modules], dense)
    settings = " with other settings" if scheme.name in formats else ""
    raise RefusedError(
        f"The checkpoint is already quantized in part ({some(formats)}), and one config cannot describe that beside "
        f"{scheme.name}{settings}. Only compressed-tensors' formats mix: fp8, int8, int4, nvfp4, and mxfp4 outside "
        "gpt-oss. Choose from those, or call dequantize (--dequantize) first."
    )


def _refuse_split_scales(scheme: Scheme, earlier: Mapping[str, Quantized], added: Sequence[str]) -> None:
    alike = [name for name, weight in earlier.items() if weight.format == scheme.name]
    for group in scheme.scale_groups([*alike, *added]):
        if 0 < sum(name in earlier for name in group) < len(group):
            raise RefusedError(f"{some(group, 6)} share one {scheme.name} scale. Quantize them in the same call.")


def loader_warnings(component: Component, quantized: Sequence[str]) -> list[str]:
    """`quantized` has the dense name of every quantized weight."""
    config = quantization_config(component)
    warnings = experts.loader_warnings(component, quantized) if config else []
    if (model_type := component.setting("model_type")) in PACKING_BREAKS and any(
        f"{name}_packed" in component.tensors for name in quantized
    ):
        warnings.append(f"transformers fails to load packed weights into a {model_type} model. It does load fp8.")
    if config.get("quant_method") != compressed_tensors.METHOD or len(config.get("config_groups") or ()) < 2:
        return warnings
    kinds = {name: repr(compressed_tensors.weight_settings(component, module_of(name))) for name in quantized}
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
    if split := [group for group in fused_groups(kinds) if len({kinds[name] for name in group}) > 1]:
        warnings.append(f"{some(split[0], 6)} differ in format, though serving engines join them into one matrix.")
    return warnings
