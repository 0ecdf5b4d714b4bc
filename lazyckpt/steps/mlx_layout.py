"""Arranges a model as mlx-lm holds it, before it is quantized."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from lazyckpt.architectures import experts
from lazyckpt.architectures.configs import without_multi_token_layers
from lazyckpt.architectures.names import LEGACY_BUFFER
from lazyckpt.errors import RefusedError, some
from lazyckpt.formats.codecs.mlx_floats import MODES
from lazyckpt.formats.conventions import mlx, openai
from lazyckpt.formats.mlx_folder import FORMAT, is_dense_mlx, refuse_unknown
from lazyckpt.formats.tied_head import standing_for
from lazyckpt.graph.dtypes import FLOAT32, UINT8, UINT32
from lazyckpt.graph.node import Node
from lazyckpt.graph.peek import same_values
from lazyckpt.graph.views import cut, reinterpret
from lazyckpt.hazards import Hazard, Risk
from lazyckpt.model import ROOT, Component, Dense, Model, Quantized, Step, Weight
from lazyckpt.model.configs import is_mlx_entry
from lazyckpt.model.origins import Origin, Origins
from lazyckpt.namings.mlx.naming import MlxNaming
from lazyckpt.namings.mlx.table import not_followed, wrapped

_ROWS_COMPARED = 8


def for_mlx_lm(model: Model) -> tuple[Model, Origins]:
    """Converts a model to mlx-lm's layout: stacks its experts, drops multi-token layers, and completes its config.

    It also returns what each weight was made of.
    """
    component = model.root
    if is_mlx_entry(component.quantization_config):
        return model, Origins(component, {})
    is_arranged = is_dense_mlx(component)
    config = wrapped(without_multi_token_layers(component.config or {}))
    refuse_unknown(component.with_config(config), "write it for mlx-lm")
    layout = _Layout(component, MlxNaming(config, component.expert_layout))
    is_tied = layout.settle_head()
    if is_arranged:
        config = layout.records.language.restore(config)
    else:
        layout.arrange()
    written, notes = layout.records.config_for_mlx(config, is_tied=is_tied)
    hazards = layout.hazards()
    if hidden := layout.records.hidden(config, written):  # The others are judged when the model is saved.
        hazards += (Hazard(Risk.MISREAD, not_followed(config, hidden), "Write it for another engine."),)

    arranged = component.with_config(written).with_weights(layout.weights.values())
    arranged = replace(arranged, metadata={**component.metadata, FORMAT: "mlx"}, stem="model")
    notes = (*layout.notes, *notes)
    step = Step("arrange_for_mlx", {}, layout.actions, layout.renamed, notes=notes, hazards=hazards)
    return model.after(step, {ROOT: arranged}), Origins(component, layout.origins)


class _Layout:
    """A model's weights on their way into mlx-lm's layout, with a record of what happens to each."""

    def __init__(self, component: Component, naming: MlxNaming) -> None:
        assert naming.records is not None
        self.records = naming.records
        self._component = component
        self._naming = naming
        self.weights: dict[str, Weight] = {}
        self.actions: dict[str, str] = {}
        self.renamed: dict[str, str] = {}
        self.notes: list[str] = []
        self.origins: dict[str, Callable[[], Origin]] = {}
        for name, weight in component.weights.items():
            if component.roles.is_draft(name):
                self.actions[name] = "dropped, as mlx-lm has no multi-token layers"
            elif LEGACY_BUFFER.search(name):
                self.actions[name] = "dropped, as it follows from the config"
            else:
                self.weights[name] = weight

    def settle_head(self) -> bool:
        """Ties or unties the output head as mlx-lm needs. Returns whether it is tied."""
        record = self.records.language
        embedding_name, head_name = map(self._stored_name, (record.embedding_name, record.head_name))
        model_type = self._component.setting("model_type")
        must_tie = record.head == "tied"
        if not self._component.ties.is_tied:
            if must_tie:
                raise RefusedError(
                    f"mlx-lm ties the head of every {model_type} to its embedding, and this one has its own "
                    "(tie_word_embeddings is false)."
                )
            return False
        if embedding_name not in self.weights and head_name in self.weights:  # A tied pair may have either name.
            self._copy(self.weights.pop(head_name), embedding_name)
            self.actions[head_name] = f"renamed to {embedding_name}, to which it is tied"
        embedding, head = self.weights.get(embedding_name), self.weights.get(head_name)
        if embedding is None:
            return True
        if not self.records.may_tie_head:
            if head is None:
                self._copy(embedding, head_name)
            self.notes.append(f"mlx-lm needs the head of a {model_type} stored apart from the embedding, so it is.")
            return False
        if head is None:
            return True
        if not must_tie and _plainly_differ(embedding, head):
            self.notes.append(
                f"{head_name} differs from the embedding, so it is kept, as in transformers, and no longer tied."
            )
            return False
        remedy = "" if must_tie else "Untie it with with_config (--set tie_word_embeddings=false) before quantize."
        self.weights[embedding_name] = standing_for(embedding, self.weights.pop(head_name), "mlx-lm", remedy)
        self.actions[head_name] = "dropped, as it is tied to the embedding"
        return True

    def _copy(self, weight: Weight, name: str) -> None:
        self.weights[name] = replace(weight, name=name)
        if isinstance(weight, Dense):
            self.origins[name] = self.origins.get(weight.name) or partial(Origin.of, self._component, weight)

    def _origin_of_made(self, tensor: str, sources: Mapping[str, Node], earlier: Origins) -> Origin:
        parts = {name: earlier.of(Dense(name, node)) for name, node in sources.items()}
        return Origin.joining(parts, partial(self._naming.forward, tensor))

    def _stored_name(self, usual: str) -> str:
        """The name that this checkpoint has for the embedding or the head, or else one that it could have."""
        in_mlx, ending = self._naming.with_mlx_prefix(usual), ".".join(usual.split(".")[-2:])
        found = (
            name for name in self.weights if name.endswith(ending) and self._naming.with_mlx_prefix(name) == in_mlx
        )
        return next(found, in_mlx)

    def arrange(self) -> None:
        """Renames, stacks, splits and permutes the weights as mlx-lm does."""
        naming = self._naming
        self._repack_experts()
        # A stack that a rule takes whole needs no splitting.
        matrices = self._component.matrices(
            lambda stack: stack.name in self.weights and not naming.has_rule(stack.name)
        )
        stored_in = {single: stack.name for stack in matrices.stacks for single in stack.matrices}
        singles = {name: matrices.weights[name] for name in stored_in}
        split = set(stored_in.values())
        dense = {
            name: weight.node
            for name, weight in (self.weights | singles).items()
            if isinstance(weight, Dense) and name not in split
        }
        made = {}
        earlier = Origins(self._component, dict(self.origins))
        for tensor, sources in sorted(
            naming.sources(dense).items(), key=lambda item: not experts.is_expert(item[1][0])
        ):
            nodes = {name: dense[name] for name in sources}
            self.origins[tensor] = partial(self._origin_of_made, tensor, nodes, earlier)
            try:
                made[tensor] = Dense(tensor, naming.forward(tensor, nodes))
            except ValueError as error:
                raise RefusedError(f"{some(sources)} does not have the shape that the config gives it.") from error
            location = naming.locations(sources[0])[0]
            replaced = {stored_in.get(name, name): location.tensors[0] for name in sources}
            self.renamed |= replaced
            verb = "stacked into" if location.position is not None else "arranged as"
            self.actions |= dict.fromkeys(replaced, f"{verb} {' and '.join(location.tensors)}")
        self.weights = {name: weight for name, weight in self.weights.items() if name not in self.renamed} | made
        self.renamed = {old: new for old, new in self.renamed.items() if old != new}
        left = (name for name in (*dense, *split) if stored_in.get(name, name) not in self.actions)
        if odd := some(filter(experts.EXPERT.fullmatch, left)):
            raise RefusedError(f"The experts in {odd} are in a layout that lazyckpt cannot arrange for mlx-lm.")

    def _repack_experts(self) -> None:
        """Moves gpt-oss's MXFP4 experts into MLX's mxfp4 mode, which holds the same codes and scales."""
        format = mlx.format_of("mxfp4", *MODES["mxfp4"])
        for name, weight in self._component.quantized.items():
            if weight.format != openai.TRANSFORMERS or not self._naming.has_rule(name):
                continue
            tensors = self._naming.locations(name)[0].tensors
            codes, scales = reinterpret(weight.parts[0], UINT32), reinterpret(weight.parts[1], UINT8)
            count, inputs, outputs = weight.shape
            for first, tensor in enumerate(tensors):  # The rows of gate and up alternate.
                rows = range(first, outputs, len(tensors))
                parts = cut(codes, 1, rows), cut(scales, 1, rows)
                self.weights[tensor] = Quantized(tensor, (count, len(rows), inputs), format, parts, parts)
            del self.weights[name]
            self.actions |= dict.fromkeys(weight.tensors(), f"repacked without loss as {' and '.join(tensors)}")

    def hazards(self) -> tuple[Hazard, ...]:
        """The hazard that mlx-lm fails to load a weight for which it has no module, if there is one."""
        if not (strangers := self._naming.strangers(self.weights)):
            return ()
        remedy = "If the model does not need that, leave it out with drop (--drop) before quantize."
        return (Hazard(Risk.UNLOADABLE, f"mlx-lm has no place for {some(strangers)}, and would fail.", remedy),)


def _plainly_differ(embedding: Weight, head: Weight) -> bool:
    """Whether the output head differs from the embedding in its first rows, as it does if trained untied."""
    if embedding.shape != head.shape or len(head.shape) != 2:
        return False
    first_rows = range(min(head.shape[0], _ROWS_COMPARED))
    return not same_values(*(cut(weight.decode(FLOAT32), 0, first_rows) for weight in (embedding, head)))
