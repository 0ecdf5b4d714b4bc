"""Arranges a model as mlx-lm holds it, before it is quantized, and as transformers does, once it is decoded."""

import re
from dataclasses import replace

from lazyckpt.architectures import Role, experts
from lazyckpt.architectures.configs import without_multi_token_layers
from lazyckpt.architectures.names import is_matrix_stack
from lazyckpt.engine.materialize import same_values
from lazyckpt.errors import RefusedError
from lazyckpt.formats.tied_head import standing_for
from lazyckpt.graph.dtypes import FLOAT32
from lazyckpt.graph.node import Node
from lazyckpt.graph.views import sliced, stacked
from lazyckpt.model import ROOT, Component, Dense, Model, Step, Weight
from lazyckpt.model.configs import is_mlx_entry
from lazyckpt.namings import mlx
from lazyckpt.namings.mlx_models import MODELS, keys_for_mlx_lm

_HEAD = "lm_head.weight"
_EMBEDDING = "model.embed_tokens.weight"
_ROWS_COMPARED = 8
_FORMAT = "format"
_LAYER = re.compile(r".*?\.layers\.\d+\.")


def for_mlx_lm(model: Model) -> Model:
    """Its experts are stacked, what mlx-lm has no place for is dropped, and its config says what mlx-lm needs."""
    component = model.root
    if is_mlx_entry(component.quantization_config):
        return model
    _refuse_unknown(component, "write it for mlx-lm")
    actions = dict.fromkeys(_multi_token_weights(component), "dropped, as mlx-lm has no multi-token layers")
    weights = {name: weight for name, weight in component.weights.items() if name not in actions}
    is_tied, notes = _settle_head(component, weights, actions)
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
    config = {**config, **keys_for_mlx_lm(component.settings), "tie_word_embeddings": is_tied}
    arranged = component.with_weights(weight for name, weight in weights.items() if name not in renamed)
    arranged = replace(arranged.with_config(config), metadata={**component.metadata, _FORMAT: "mlx"}, stem="model")
    return model.after(Step("arrange_for_mlx", {}, actions, renamed, notes=notes), {ROOT: arranged})


def from_mlx_lm(component: Component, weights: dict[str, Weight]) -> dict[str, str]:
    """Rearranges the decoded `weights` of an MLX component in place, and says what happened to which."""
    _refuse_unknown(component, "tell which of its weights mlx-lm has changed")
    tensors = {name: weight.node for name, weight in weights.items() if isinstance(weight, Dense)}
    changes = mlx.as_in_transformers(tensors, component.architecture.experts)
    for name, replacements in changes.items():
        del weights[name]
        weights |= {new_name: Dense(new_name, node) for new_name, node in replacements.items()}
    return dict.fromkeys(changes, "decoded, and arranged as transformers holds it")


def has_dense_stacks(component: Component) -> bool:
    """Whether mlx-lm saved it unquantized, with weights that it holds otherwise than transformers does."""
    is_dense_mlx = component.metadata.get(_FORMAT) == "mlx" and not component.quantized
    return is_dense_mlx and any(map(is_matrix_stack, component.tensors))


def without_mlx_mark(component: Component) -> Component:
    """For a component that is decoded. A reader takes the mark to mean that the weights are in mlx-lm's layout."""
    if component.metadata.get(_FORMAT) != "mlx":
        return component
    return replace(component, metadata={**component.metadata, _FORMAT: "pt"})


def _refuse_unknown(component: Component, purpose: str) -> None:
    config = component.config or {}
    if str(config.get("model_type")) in MODELS:
        return
    advice = f"It knows {', '.join(MODELS)}."
    if any(component.role(weight) is Role.TOWER for weight in component.weights.values()):
        advice += " text_only (--text-only) takes the language model out of a multimodal one."
    raise RefusedError(f"This model's type is {config.get('model_type')}, so lazyckpt cannot {purpose}. {advice}")


def _multi_token_weights(component: Component) -> list[str]:
    """The matrices of those layers, and whatever else lies in them."""
    matrices = [weight.name for weight in component.draft_weights()]
    layers = tuple({found[0] for found in map(_LAYER.match, matrices) if found})
    return [*matrices, *(name for name in component.weights if name.startswith(layers))]


def _settle_head(
    component: Component, weights: dict[str, Weight], actions: dict[str, str]
) -> tuple[bool, tuple[str, ...]]:
    """Gives mlx-lm the head that transformers would use, in `weights`. Returns whether it is tied, and notes."""
    model_type = component.setting("model_type")
    needs_tie = MODELS[model_type].is_tied
    embedding, head = weights.get(_EMBEDDING), weights.get(_HEAD)
    if not component.modules.is_tied:
        if needs_tie:
            raise RefusedError(
                f"mlx-lm ties the head of every {model_type} to its embedding, and this one has its own."
            )
        return False, ()
    if embedding is None:
        if head is not None:  # A file may hold a tied pair under either name.
            weights[_EMBEDDING] = replace(weights.pop(_HEAD), name=_EMBEDDING)
            actions[_HEAD] = f"renamed to {_EMBEDDING}, to which it is tied"
            return _settle_head(component, weights, actions)
        return True, ()
    if needs_tie is False:
        weights.setdefault(_HEAD, replace(embedding, name=_HEAD))
        return False, (f"mlx-lm never ties the head of a {model_type}, so it is stored apart.",)
    if head is None:
        return True, ()
    if needs_tie is None and _plainly_differ(embedding, head):
        return False, (f"{_HEAD} differs from the embedding, so it is kept, as in transformers, and no longer tied.",)
    remedy = "" if needs_tie else "Untie it with with_config (--set tie_word_embeddings=false) before quantize."
    weights[_EMBEDDING] = standing_for(embedding, weights.pop(_HEAD), "mlx-lm", remedy)
    actions[_HEAD] = "dropped, as it is tied to the embedding"
    return True, ()


def _plainly_differ(embedding: Weight, head: Weight) -> bool:
    """By the first rows, so that planning stays quick. A head that was trained apart differs in all of them."""
    if embedding.shape != head.shape or len(head.shape) != 2:
        return False
    rows, columns = head.shape
    first_rows = [range(min(rows, _ROWS_COMPARED)), range(columns)]
    return not same_values(*(sliced(weight.decode(FLOAT32), first_rows) for weight in (embedding, head)))


def _experts_by_stack(component: Component, weights: dict[str, Weight]) -> dict[str, list[tuple[str, Node]]]:
    """For each of mlx-lm's stacks, its matrices in order, each with the name that it is stored under."""
    stacks: dict[str, dict[int, tuple[str, Node]]] = {}
    for stored, weight in weights.items():
        if not experts.EXPERT.fullmatch(stored) or not isinstance(weight, Dense):
            continue
        fused = component.expert_stack(stored, weight.node)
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
