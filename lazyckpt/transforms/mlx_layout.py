"""Arranges a model as mlx-lm holds it, before it is quantized, and as transformers does, once it is decoded."""

import re
from dataclasses import replace

from lazyckpt.architectures import Role, experts, mlx
from lazyckpt.architectures.configs import without_multi_token_layers
from lazyckpt.errors import RefusedError
from lazyckpt.graph.node import Node
from lazyckpt.graph.views import stacked
from lazyckpt.model import ROOT, Component, Dense, Model, Step, Weight
from lazyckpt.model.configs import is_mlx_entry

_HEAD = "lm_head.weight"
_FORMAT = "format"
_LAYER = re.compile(r".*?\.layers\.\d+\.")


def for_mlx_lm(model: Model) -> Model:
    """Its experts are stacked, what mlx-lm has no place for is dropped, and its config says what mlx-lm needs."""
    component = model.root
    if is_mlx_entry(component.quantization_config):
        return model
    _refuse_unknown(component, "write it for mlx-lm")
    actions = dict.fromkeys(_multi_token_weights(component), "dropped, as mlx-lm has no multi-token layers")
    is_tied = _is_tied(component)
    if is_tied and _HEAD in component.weights:
        actions[_HEAD] = "dropped, as it is tied to the embedding"

    weights = {name: weight for name, weight in component.weights.items() if name not in actions}
    renamed: dict[str, str] = {}
    for stack, members in _experts_by_stack(component, weights).items():
        renamed |= {stored: stack for stored, _ in members}
        weights[stack] = Dense(stack, stacked(matrix for _, matrix in members))
    actions |= {name: f"stacked into {stack}" for name, stack in renamed.items()}
    for name, weight in list(weights.items()):
        if isinstance(weight, Dense) and (stacks := mlx.latent_stacks(name, weight.node, component.config or {})):
            weights |= {stack: Dense(stack, node) for stack, node in stacks.items()}
            renamed[name] = next(iter(stacks))
            actions[name] = "split by head"

    config = without_multi_token_layers(component.config or {})
    config = {**mlx.older_keys(config), **config, "tie_word_embeddings": is_tied}
    arranged = component.with_weights(weight for name, weight in weights.items() if name not in renamed)
    arranged = replace(arranged.with_config(config), metadata={**component.metadata, _FORMAT: "mlx"}, stem="model")
    return model.after(Step("arrange_for_mlx", {}, actions, renamed), {ROOT: arranged})


def from_mlx_lm(component: Component, weights: dict[str, Weight]) -> dict[str, str]:
    """Rearranges the decoded `weights` of an MLX component in place, and says what happened to which."""
    _refuse_unknown(component, "tell which of its weights mlx-lm has changed")
    tensors = {name: weight.node for name, weight in weights.items() if isinstance(weight, Dense)}
    changes = mlx.as_in_transformers(tensors, component.architecture.experts)
    for name, replacements in changes.items():
        del weights[name]
        weights |= {new_name: Dense(new_name, node) for new_name, node in replacements.items()}
    return dict.fromkeys(changes, "decoded, and arranged as transformers holds it")


def without_mlx_mark(component: Component) -> Component:
    """For a component that is decoded. A reader takes the mark to mean that the weights are in mlx-lm's layout."""
    if component.metadata.get(_FORMAT) != "mlx":
        return component
    return replace(component, metadata={**component.metadata, _FORMAT: "pt"})


def _refuse_unknown(component: Component, purpose: str) -> None:
    config = component.config or {}
    if config.get("model_type") in mlx.MODEL_TYPES:
        return
    advice = f"It knows {', '.join(mlx.MODEL_TYPES)}."
    if any(component.role(weight) is Role.TOWER for weight in component.weights.values()):
        advice += " text_only (--text-only) takes the language model out of a multimodal one."
    raise RefusedError(f"This model's type is {config.get('model_type')}, so lazyckpt cannot {purpose}. {advice}")


def _multi_token_weights(component: Component) -> list[str]:
    """The matrices of those layers, and whatever else lies in them."""
    matrices = [weight.name for weight in component.draft_weights()]
    layers = tuple({found[0] for found in map(_LAYER.match, matrices) if found})
    return [*matrices, *(name for name in component.weights if name.startswith(layers))]


def _is_tied(component: Component) -> bool:
    model_type = component.setting("model_type")
    is_tied = _HEAD not in component.weights or bool(component.modules.is_tied)
    if model_type in mlx.ALWAYS_TIED and not is_tied:
        raise RefusedError(f"mlx-lm ties the head of every {model_type} to its embedding, and this one has its own.")
    return is_tied


def _experts_by_stack(component: Component, weights: dict[str, Weight]) -> dict[str, list[tuple[str, Node]]]:
    """For each of mlx-lm's stacks, its matrices in order, each with the name that it is stored under."""
    stacks: dict[str, dict[int, tuple[str, Node]]] = {}
    for stored, weight in weights.items():
        if not experts.EXPERT.fullmatch(stored) or not isinstance(weight, Dense):
            continue
        fused = experts.split(stored, weight.node, component.expert_layout, component.weights)
        for name, matrix in (fused.matrices if fused else {stored: weight.node}).items():
            found = experts.EXPERT.fullmatch(name)
            if not found or found["expert"] is None or found["projection"] == experts.GATE_UP:
                raise RefusedError(f"The experts in {stored} are in a layout that lazyckpt cannot arrange for mlx-lm.")
            stack = mlx.switch_name(found["layer"], found["projection"])
            stacks.setdefault(stack, {})[int(found["expert"])] = stored, matrix
    for stack, members in stacks.items():
        kinds = {(matrix.shape, matrix.dtype) for _, matrix in members.values()}
        if len(kinds) > 1 or max(members) >= len(members):
            raise RefusedError(f"The experts that make {stack} differ in shape or dtype, or one is missing.")
    return {stack: [members[expert] for expert in sorted(members)] for stack, members in stacks.items()}
