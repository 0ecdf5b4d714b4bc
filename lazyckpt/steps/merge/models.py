"""Collects merged tensors into a model, and records the merge in its history."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from lazyckpt.graph.dtypes import DENSE_FLOATS, DType
from lazyckpt.graph.node import Node
from lazyckpt.graph.rounding import SHORT_FLOATS, Dither
from lazyckpt.model import ROOT, Component, Dense, Model, Step, key_of
from lazyckpt.steps.merge.nodes import Unmerged
from lazyckpt.steps.peers import MergePeers
from lazyckpt.steps.rounding import STOCHASTIC, Draws
from lazyckpt.steps.survival.verdict import hazards_in
from lazyckpt.steps.token_rows import with_tokens_followed


class MergedModel:
    """The result of a merge while its tensors are being defined. It has the names and config of the `first` model."""

    def __init__(self, first: Model, others: Mapping[str, Model], peers: MergePeers, *, stochastic: bool) -> None:
        self._first = first
        self._others = others.values()
        self._peers = peers
        self._stochastic = stochastic
        self._components = peers.dense.components
        self._weights: dict[str, list[Dense]] = defaultdict(list)
        self._left_alone: dict[str, str] = {}
        self._draws = {}
        for folder, component in self._components.items():
            theirs = [other.components[folder] for other in self._others if folder in other.components]
            self._draws[folder] = Draws("merge", [component, *theirs], stochastic=stochastic)

    def float_weights(self, inputs: Callable[[str, str], Sequence[Node]]) -> Iterator[tuple[str, str, DType]]:
        """Yields the folder, name and dtype of each weight to merge. Of integers it keeps the first of `inputs`."""
        for folder, component in self._components.items():
            for name, weight in component.dense.items():
                if not weight.node.nbytes:
                    continue
                if weight.dtype in DENSE_FLOATS:
                    yield folder, name, weight.dtype
                else:
                    key = key_of(folder, name)
                    self.put(folder, name, Unmerged(key, inputs(folder, name)))
                    self._left_alone[key] = "it holds no floats"

    def dither(self, folder: str, name: str) -> Dither:
        """How one merged weight is rounded to 16 bits. A tied head is rounded as its embedding is."""
        component = self._components[folder]
        ties = component.ties.embeddings if self._stochastic else {}
        return self._draws[folder].dither(ties.get(name, name), component.dense[name].shape)

    def put(self, folder: str, name: str, node: Node) -> None:
        self._weights[folder].append(Dense(name, node))

    def finished(self, method: str, options: Mapping[str, Any], warnings: Sequence[str] = ()) -> Model:
        """The merged model, with a step that records the `method` and its `options`."""
        components = {}
        for folder, component in self._components.items():
            merged = self._weights[folder]
            components[folder] = component.replacing(merged)
            if any(weight.dtype in SHORT_FLOATS for weight in merged):
                components[folder] = self._draws[folder].recorded_in(components[folder])
        others = list(self._others)
        components[ROOT], notes = _untied_if_any_is(components[ROOT], others)
        if any(component.quantized for component in self._first.components.values()):
            notes.append("The merged weights are dense. To quantize them again, add quantize (--quantize).")
        step = Step(
            "merge",
            {"method": method, **options, **({"rounding": STOCHASTIC} if self._stochastic else {})},
            {key: f"merged by {method}" for key, _ in self._first.items() if key not in self._left_alone},
            left_alone=self._left_alone,
            notes=tuple(notes),
            warnings=tuple(warnings),
            conclude=lambda findings: ({}, hazards_in(others, findings)),
            findings_keys=tuple(key for other in others for key in other.findings_keys),
        )
        return self._peers.after(step, replace(self._peers.dense.with_components(components), steps=self._first.steps))


def is_any_untied(models: Iterable[Model]) -> bool:
    """Whether any of the models has an output head of its own, which is not its embedding."""
    return any(model.root.config and not model.root.ties.embeddings for model in models)


def _untied_if_any_is(merged: Component, others: Iterable[Model]) -> tuple[Component, list[str]]:
    """Unties the merged model's head if any input's is untied, since it then differs from the merged embedding."""
    heads = merged.ties.embeddings
    if heads and is_any_untied(others):
        return with_tokens_followed(merged, merged, heads)
    return merged, []
