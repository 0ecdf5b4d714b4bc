"""Arranges a model as mlx-lm holds it, before it is quantized, and as transformers does, once it is decoded."""

import re
from dataclasses import replace

from lazyckpt.architectures import Role, experts
from lazyckpt.architectures.configs import without_multi_token_layers
from lazyckpt.errors import RefusedError, some
from lazyckpt.formats.tied_head import standing_for
from lazyckpt.graph.dtypes import FLOAT32
from lazyckpt.graph.peek import same_values
from lazyckpt.graph.views import cut
from lazyckpt.model import ROOT, Component, Dense, Model, Step, Weight
from lazyckpt.model.configs import is_mlx_entry
from lazyckpt.namings import mlx
from lazyckpt.namings.mlx_models import MODELS, keys_for_mlx_lm

_ROWS_COMPARED = 8
_FORMAT = "format"
_LAYER = re.compile(r".*?\.layers\.\d+\.")


def for_mlx_lm(model: Model) -> Model:
    """Converts a model to mlx-lm's layout: stacks its experts, drops multi-token layers, and completes its config."""
    component = model.root
    if is_mlx_entry(component.quantization_config):
        return model
    _refuse_unknown(component, "write it for mlx-lm")
    actions = dict.fromkeys(_multi_token_weights(component), "dropped, as mlx-lm has no multi-token layers")
    weights = {name: weight for name, weight in component.weights.items() if name not in actions}
    is_tied, notes = _settle_head(component, weights, actions)
    renamed = _arrange(component, weights, actions)

    config = without_multi_token_layers(component.config or {})
    config = {**config, **keys_for_mlx_lm(component.settings), "tie_word_embeddings": is_tied}
    arranged = component.with_weights(weight for name, weight in weights.items() if name not in renamed)
    arranged = replace(arranged.with_config(config), metadata={**component.metadata, _FORMAT: "mlx"}, stem="model")
    return model.after(Step("arrange_for_mlx", {}, actions, renamed, notes=notes), {ROOT: arranged})


def from_mlx_lm(component: Component, weights: dict[str, Weight]) -> dict[str, str]:
    """Converts dequantized `weights` from mlx-lm's layout to transformers', in place. Returns a note on each."""
    _refuse_unknown(component, "tell which of its weights mlx-lm has changed")
    stacks = {name: one.node for name, one in weights.items() if isinstance(one, Dense) and len(one.shape) == 3}
    changes = component.naming.all_backward(stacks) if component.naming else {}
    for name, replacements in changes.items():
        del weights[name]
        weights |= {new_name: Dense(new_name, node) for new_name, node in replacements.items()}
    return dict.fromkeys(changes, "decoded, and arranged as transformers holds it")


def has_dense_stacks(component: Component) -> bool:
    """Whether a component is an unquantized mlx-lm save with weights in mlx-lm's own stacked layout."""
    is_dense_mlx = component.metadata.get(_FORMAT) == "mlx" and not component.quantized
    return is_dense_mlx and component.naming is not None


def without_mlx_mark(component: Component) -> Component:
    """Removes `format: mlx` from the header of a decoded component, which is no longer in mlx-lm's layout."""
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
    """The names of all weights in the multi-token prediction layers."""
    matrices = [weight.name for weight in component.draft_weights()]
    layers = tuple({found[0] for found in map(_LAYER.match, matrices) if found})
    return [*matrices, *(name for name in component.weights if name.startswith(layers))]


def _settle_head(
    component: Component, weights: dict[str, Weight], actions: dict[str, str]
) -> tuple[bool, tuple[str, ...]]:
    """Ties or unties the output head in `weights` as mlx-lm needs. Returns whether it is tied, and notes."""
    model_type = component.setting("model_type")
    record = MODELS[model_type]
    needs_tie = record.is_tied
    embedding, head = weights.get(record.embedding), weights.get(record.head)
    if not component.ties.is_tied:
        if needs_tie:
            raise RefusedError(
                f"mlx-lm ties the head of every {model_type} to its embedding, and this one has its own."
            )
        return False, ()
    if embedding is None:
        if head is not None:  # A file may hold a tied pair under either name.
            weights[record.embedding] = replace(weights.pop(record.head), name=record.embedding)
            actions[record.head] = f"renamed to {record.embedding}, to which it is tied"
            return _settle_head(component, weights, actions)
        return True, ()
    if needs_tie is False:
        weights.setdefault(record.head, replace(embedding, name=record.head))
        return False, (f"mlx-lm never ties the head of a {model_type}, so it is stored apart.",)
    if head is None:
        return True, ()
    if needs_tie is None and _plainly_differ(embedding, head):
        note = f"{record.head} differs from the embedding, so it is kept, as in transformers, and no longer tied."
        return False, (note,)
    remedy = "" if needs_tie else "Untie it with with_config (--set tie_word_embeddings=false) before quantize."
    weights[record.embedding] = standing_for(embedding, weights.pop(record.head), "mlx-lm", remedy)
    actions[record.head] = "dropped, as it is tied to the embedding"
    return True, ()


def _plainly_differ(embedding: Weight, head: Weight) -> bool:
    """Whether the output head differs from the embedding in its first rows, as it does if trained untied."""
    if embedding.shape != head.shape or len(head.shape) != 2:
        return False
    first_rows = range(min(head.shape[0], _ROWS_COMPARED))
    return not same_values(*(cut(weight.decode(FLOAT32), 0, first_rows) for weight in (embedding, head)))


def _arrange(component: Component, weights: dict[str, Weight], actions: dict[str, str]) -> dict[str, str]:
    """Stacks experts and splits latent attention as mlx-lm does, in `weights`. Returns the renames."""
    naming = mlx.MlxNaming(component.settings, component.expert_layout)
    matrices = component.matrices(lambda stack: stack.name in weights)
    stored_in = {single: stack.name for stack in matrices.stacks for single in stack.matrices}
    dense = {name: one.node for name, one in matrices.weights.items() if isinstance(one, Dense) and name not in actions}
    renamed: dict[str, str] = {}
    for tensor, sources in sorted(naming.sources(dense).items(), key=lambda item: not experts.is_expert(item[1][0])):
        try:
            weights[tensor] = Dense(tensor, naming.forward(tensor, {name: dense[name] for name in sources}))
        except ValueError as error:
            raise RefusedError(f"{some(sources)} does not have the shape that the config gives it.") from error
        location = naming.locations(sources[0])[0]
        replaced = {stored_in.get(name, name): location.tensors[0] for name in sources}
        renamed |= replaced
        actions |= dict.fromkeys(replaced, "split by head" if location.position is None else f"stacked into {tensor}")
    left = (name for name in dense if stored_in.get(name, name) not in renamed)
    if odd := some(filter(experts.EXPERT.fullmatch, left)):
        raise RefusedError(f"The experts in {odd} are in a layout that lazyckpt cannot arrange for mlx-lm.")
    return renamed
