"""Finds experts that transformers cannot load.

It holds a layer's experts as stacks, and fuses single ones on loading.
"""

from collections.abc import Iterator, Sequence

from lazyckpt.architectures.experts import experts_module, is_expert, is_stack
from lazyckpt.architectures.modules import ModuleClass, Modules
from lazyckpt.architectures.names import module_of
from lazyckpt.architectures.renaming import Operation
from lazyckpt.errors import some
from lazyckpt.formats.codecs.fp8 import Fp8
from lazyckpt.formats.conventions.compressed_tensors.groups import METHOD, Groups
from lazyckpt.formats.conventions.skip_lists import PATTERN_MARK, names_in
from lazyckpt.loaders.loader import Outcome, Problem
from lazyckpt.loaders.transformers.families import Family
from lazyckpt.loaders.transformers.layers import WeightKind
from lazyckpt.loaders.transformers.swapping import method_of
from lazyckpt.model import Component, Config, Format

BITSANDBYTES_OBSTACLE = "transformers fuses experts as it loads them, and cannot do that with bitsandbytes' weights"


def is_out_of_reach_of_bitsandbytes(component: Component, name: str) -> bool:
    """Whether a weight belongs to an expert that transformers fuses on loading, so cannot be bitsandbytes."""
    return is_expert(name) and not _unfuses(component, "bitsandbytes")


def _unfuses(component: Component, method: str | None) -> bool:
    """Whether transformers' quantizer for this method replaces fused experts by one module for each expert."""
    layout = component.architecture.experts
    return layout is not None and method in (layout.methods or ())


def problems_when_dense(component: Component) -> Iterator[Problem]:
    """Reports unquantized per-expert matrices in a model for which transformers only loads fused 3-D experts."""
    modules = component.modules
    if ModuleClass.FUSED in modules.facts.modules:
        first_experts = [name for name in component.tensors if "experts.0." in name]
        yield from _homeless(modules, [names[0] for names in modules.by_kind(first_experts)])


def _homeless(modules: Modules, names: Sequence[str]) -> Iterator[Problem]:
    def is_homeless(name: str) -> bool:
        loaded = modules.loaded(name)
        return loaded.operation is Operation.RENAME and modules.is_within_fused_experts(loaded.names[0])

    if homeless := [name for name in names if name.endswith(".weight") and is_expert(name) and is_homeless(name)]:
        yield Problem(
            Outcome.WRONG,
            f"transformers reads the experts of a {modules.model_type} model only as stacks. It ignores "
            f"{some(homeless)}, and makes up random experts. For transformers, leave the experts fused.",
        )


def problems(component: Component, kinds: Sequence[WeightKind]) -> Iterator[Problem]:
    """Finds experts of a quantized model that transformers cannot load, or loads wrongly."""
    modules = component.modules
    entry = component.quantization_config
    method = method_of(entry)
    if not _unfuses(component, method):
        yield from _homeless(modules, [kind.names[0] for kind in kinds])
    elif stacks := [name for kind in kinds if is_stack(kind.names[0]) for name in kind.names]:
        yield Problem(
            Outcome.WRONG,
            f"In a quantized {modules.model_type} model, transformers expects single experts, and "
            f"cannot load {some(stacks)}. Quantize all experts.",
        )
    # Nearly every mixture is stacked, so one that is not known is taken to be.
    stacked = [kind for kind in kinds if kind.is_stacked or (modules.unknown_types and is_expert(kind.names[0]))]
    yield from _format_problems(stacked)
    if partly := _partly_quantized_layers(kinds, stacked):
        yield Problem(
            Outcome.WRONG,
            f"Only some of the experts' weights in {some(partly)} are quantized, which transformers cannot load "
            "correctly. Give all of a layer's experts the same format.",
        )
    if method == METHOD:
        yield from _group_problems(modules, Groups(entry), kinds, stacked)


def _format_problems(stacked: Sequence[WeightKind]) -> Iterator[Problem]:
    for kind in {id(kind.format): kind for kind in stacked}.values():
        if kind.format is None or kind.family in (None, Family.FP8_BLOCKS):
            continue
        if kind.family is Family.BITSANDBYTES:
            yield Problem(Outcome.FAILS, f"{some(kind.names)} should be dense: {BITSANDBYTES_OBSTACLE}.")
        elif kind.format.name == "nvfp4":
            yield Problem(
                Outcome.WRONG,
                "transformers ignores the global scale of nvfp4 experts that it fuses on loading, and gets wrong "
                "weights without an error. The file is correct. For transformers, dequantize it first, or use mxfp4 "
                "or int4.",
            )
        elif not _is_decoded_when_stacked(kind.format, kind.family):
            yield Problem(
                Outcome.FAILS,
                f"transformers cannot fuse experts in this kind of {kind.format.name}, such as {kind.names[0]}. "
                "Dequantize before loading.",
            )


def _is_decoded_when_stacked(format: Format, family: Family | None) -> bool:
    """Whether transformers decodes experts in this format correctly as it fuses them."""
    if family is Family.PACKED:
        return "{weight}_zero_point" not in format.names and "{weight}_g_idx" not in format.names
    return isinstance(format.codec, Fp8) and format.codec.block is None


def _partly_quantized_layers(kinds: Sequence[WeightKind], stacked: Sequence[WeightKind]) -> list[str]:
    dense = [kind for kind in stacked if kind.format is None and kind.names[0].endswith(".weight")]
    dense += [kind for kind in kinds if kind.format is None and is_stack(kind.names[0])]
    if not dense:
        return []
    with_dense = {experts_module(name) for kind in dense for name in kind.names}
    quantized = [kind for kind in kinds if kind.format and (kind in stacked or is_stack(kind.names[0]))]
    with_quantized = dict.fromkeys(experts_module(name) for kind in quantized for name in kind.names)
    return [layer for layer in with_quantized if layer and layer in with_dense]


def _group_problems(
    modules: Modules, groups: Groups, kinds: Sequence[WeightKind], stacked: Sequence[WeightKind]
) -> Iterator[Problem]:
    """Finds failures that arise because transformers dequantizes all MoE experts with one config group.

    It applies that group to every `.weight` that it converts on loading, so dense ones fail unless the group is FP8.
    """
    settings = _experts_settings(groups)
    if len(groups.by_name) > 1:
        names = (name for kind in stacked if kind.format for name in kind.names)
        if any(groups.weight_settings(module_of(name)) != settings for name in names):
            yield Problem(
                Outcome.WRONG,
                "The experts are in several formats, but transformers decodes them all by the first, and so cannot "
                "load this checkpoint correctly. For transformers, give all experts one format.",
            )
    if (settings.get("type"), settings.get("num_bits")) == ("float", 8):
        return
    if any(kind.format is None and len(kind.weight.shape) == 2 for kind in stacked):
        yield Problem(
            Outcome.FAILS,
            "transformers cannot load single experts that stay dense when the experts' group, or the only group, is "
            "a packed format. For transformers, quantize all experts.",
        )
    converted = (kind for kind in kinds if kind.loaded.takes_weight_alone and not kind.is_stacked)
    if dropped := [name for kind in converted if kind.format is None for name in kind.names]:
        yield Problem(
            Outcome.FAILS,
            f"transformers converts {some(dropped)} while loading, and fails on that beside a packed format. "
            f"For a {modules.model_type} model, use fp8 or nf4.",
        )


def _experts_settings(groups: Groups) -> Config:
    """The `weights` settings of the one config group that transformers uses to dequantize all experts."""

    def rank(group: Config) -> int:
        targets = names_in(group, "targets")
        patterns = [target for target in targets if target.startswith(PATTERN_MARK)]
        if any("experts" in pattern for pattern in patterns):
            return 0
        return 1 if len(patterns) < len(targets) else 2

    chosen = min(groups.by_name.values(), key=rank, default={})
    settings = chosen.get("weights")
    return settings if isinstance(settings, dict) else {}
