"""Converts a model from the layout of an MLX folder back to that of transformers."""

from dataclasses import replace

from lazyckpt.architectures.record import ExpertLayout
from lazyckpt.errors import RefusedError
from lazyckpt.hazards import Hazard, Risk
from lazyckpt.model import Component, Dense
from lazyckpt.model.configs import is_mlx_entry, with_quantization_config
from lazyckpt.namings import expert_stacks

FORMAT = "format"
"""The key of a safetensors header under which mlx-lm and transformers mark their files."""


def is_dense_mlx(component: Component) -> bool:
    """Whether a model is an unquantized MLX save, in which some weights are not as transformers holds them."""
    return component.is_dense_and_rearranged


def refuse_unknown(component: Component, purpose: str) -> None:
    """Refuses a model type whose layout in MLX is not known. `purpose` says what therefore cannot be done."""
    from lazyckpt.namings.mlx.table import MODEL_TYPES, records_of  # Here, so that other jobs start sooner.

    if records_of(component.config):
        return
    modules = component.modules
    named = modules.model_type or None
    advice = f"It knows {', '.join(MODEL_TYPES)}."
    if modules.language_type != modules.model_type:
        named = f"{named} with {modules.language_type}"
        advice += " text_only (--text-only) takes the language model out of a multimodal one."
    raise RefusedError(f"This model's type is {named}, so lazyckpt cannot {purpose}. {advice}")


def from_mlx(source: Component, decoded: Component) -> tuple[Component, dict[str, str]]:
    """Gives the `decoded` weights of the MLX model `source` transformers' layout. Also returns a note on each."""
    refuse_unknown(source, "tell which of its weights mlx-lm has changed")
    if decoded.metadata.get(FORMAT) == "mlx":
        decoded = replace(decoded, metadata={**decoded.metadata, FORMAT: "pt"})
    naming = source.naming
    if naming is None or naming.records is None:
        return decoded, {}
    tensors = {name: weight.node for name, weight in decoded.dense.items()}
    changes = naming.all_backward(tensors)
    tensors = {name: node for name, node in tensors.items() if name not in changes}
    tensors |= {name: node for weights in changes.values() for name, node in weights.items()}
    if naming.records.language.fuses_experts:
        tensors = expert_stacks.fused(tensors, ExpertLayout())
    config = with_quantization_config(naming.config_in_transformers or {}, {})
    result = decoded.with_weights(Dense(name, node) for name, node in tensors.items()).with_config(config)
    return result, dict.fromkeys(changes, "decoded, and arranged as transformers holds it")


def missing_tower(source: Component) -> list[Hazard]:
    """The hazard that an MLX folder holds only a language model, which transformers runs only beside its tower."""
    if source.naming is None or not source.naming.lacks_tower:
        return []
    cause = (
        f"This MLX folder has no vision tower, and transformers runs a {source.modules.model_type} only with one. "
        "It would fill in random weights, which spoil pictures and leave text right."
    )
    return [Hazard(Risk.CONFIG_MISMATCH, cause, "Convert the original model instead.")]


def with_transformers_names(component: Component) -> Component:
    """An MLX model with transformers' names and shapes, to be compared with its config. Experts stay stacked.

    Any other model, and one that cannot be decoded, is returned as it is.
    """
    try:
        if not is_mlx_entry(component.quantization_config) and not is_dense_mlx(component):
            return component
        naming = component.naming
        if naming is None or naming.records is None:
            return component
        dtype = component.own_dtype()
        tensors = {name: weight.decode(weight.dtype or dtype) for name, weight in component.weights.items()}
        changes = naming.all_backward(tensors, keeps_stacks=True)
    except RefusedError:
        return component
    weights = (item for name, node in tensors.items() for item in changes.get(name, {name: node}).items())
    config = with_quantization_config(naming.config_in_transformers or {}, {})
    return Component.of((Dense(name, node) for name, node in dict(weights).items()), config)
