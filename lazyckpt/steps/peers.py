"""Lines up several models of one architecture, weight by weight, for merging and for extracting an adapter."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

from lazyckpt.errors import RefusedError, some
from lazyckpt.graph.dtypes import BYTE_FLOATS, DENSE_FLOATS, FLOAT32
from lazyckpt.graph.node import Node
from lazyckpt.graph.peek import same_values
from lazyckpt.hazards import Hazard, Risk
from lazyckpt.model import Component, Model, Step, key_of
from lazyckpt.namings import expert_stacks
from lazyckpt.steps.adapters import is_adapter
from lazyckpt.steps.dequantize import dequantize
from lazyckpt.steps.peer_texts import MergeWording, refuse_other_tokens, settle_text
from lazyckpt.steps.token_rows import TokenRows
from lazyckpt.storage.identity import digest_of


class Peers:
    """The input models of a merge or a LoRA extraction, dequantized and checked to have matching tensors.

    The keys of `others` name them in messages. With `may_resize`, their vocabularies may differ in size.
    """

    _wording = MergeWording()

    def __init__(self, step: str, model: Model, others: Mapping[str, Model], *, may_resize: bool = False) -> None:
        self._step = step
        self._others = others
        self.dense = _decoded(model, None)
        """The first model, with any quantized weight in its own float type."""
        self._values = [_values(self._step, model, self.dense)]
        self._resizable = set(TokenRows(self.dense.root).axes) if may_resize else set()
        for label, other in others.items():
            self._values.append(_values(self._step, other, self.dense))
            if differences := list(self._differences(self._values[-1])):
                namings = [side.root.naming for side in (self.dense, other) if not side.root.quantized]
                differences += [naming.remedy for naming in namings if naming][:1]
                raise RefusedError(f"{step}: {label} does not match {self._wording.first}. {' '.join(differences)}")
        found = (self._setting_hazards(model, label, other) for label, other in others.items())
        self._hazards = () if is_adapter(model.root) else tuple(chain.from_iterable(found))

    def tensors(self, folder: str, name: str) -> list[Node]:
        """One weight's value in each model, the first model's first. A quantized one is decoded to float32."""
        key = key_of(folder, name)
        return [values[key] for values in self._values]

    def after(self, step: Step, result: Model) -> Model:
        """Appends a merge or extraction to the result's history, with the other input models' files and problems."""
        others = self._others.values()
        inputs = {label: _provenance(other) for label, other in self._others.items()}
        repeatable = all(earlier.repeatable for other in others for earlier in other.steps)
        step = replace(step, options={**step.options, "inputs": inputs}, repeatable=repeatable)
        hazards = [*result.hazards, *step.hazards, *self._hazards]
        hazards += (hazard for other in others for hazard in other.hazards)
        return replace(
            result,
            steps=(*result.steps, step),
            hazards=tuple(hazards),
            sources=result.sources + tuple(source for other in others for source in other.sources),
            local_inputs=result.local_inputs + tuple(path for other in others for path in other.local_inputs),
        )

    def _setting_hazards(self, model: Model, label: str, other: Model) -> Iterator[Hazard]:
        """A hazard for each config setting, such as RoPE's base, in which another model differs from the first."""
        for folder, component in model.components.items():
            theirs = other.components.get(folder)
            if theirs is None or not component.config or component.config_name != theirs.config_name:
                continue
            for name, ours, their_value in component.settings.differences(theirs.settings):
                key = key_of(folder, name)
                cause = f"{self._step}: {key} is {their_value!r:.200} in {label} and {ours!r:.200} here."
                yield self._setting_hazard(key, cause)

    def _setting_hazard(self, key: str, cause: str) -> Hazard:
        return Hazard(Risk.DIFFERENT_SETTINGS, cause, "An adapter cannot carry that, so set it in the base.")

    def _differences(self, theirs: Mapping[str, Node]) -> Iterator[str]:
        ours = self._values[0]
        if missing := some(key for key in ours if key not in theirs):
            yield f"It lacks {missing}."
        if extra := some(key for key in theirs if key not in ours):
            yield f"Only it has {extra}."
        shared = [key for key in ours if key in theirs]
        misshapen = [key for key in shared if ours[key].shape != theirs[key].shape and key not in self._resizable]
        if misshapen:
            shapes = (f"{key} is {list(theirs[key].shape)} there and {list(ours[key].shape)} here" for key in misshapen)
            yield f"The shapes differ: {some(shapes)}."
            if set(misshapen) <= TokenRows(self.dense.root).axes.keys():
                yield self._wording.sizes
        if mixed := some(key for key in shared if _is_float(ours[key]) != _is_float(theirs[key])):
            yield f"Only one of the two holds floats in {mixed}."


class MergePeers(Peers):
    """The input models of a merge. It checks their vocabularies, and picks the result's template and stop tokens."""

    def __init__(self, model: Model, others: Mapping[str, Model], wording: MergeWording | None = None) -> None:
        self._wording = wording or self._wording
        super().__init__("merge", model, others)
        for label, other in others.items():
            refuse_other_tokens(model, other, label, self._wording)

    def after(self, step: Step, result: Model) -> Model:
        adoption = settle_text(result, self._others, self._wording)
        step = replace(step, notes=(*step.notes, *adoption.notes), hazards=(*step.hazards, *adoption.hazards))
        return super().after(replace(step, merged_in=tuple(self._others.values())), adoption.model)

    def _setting_hazard(self, key: str, cause: str) -> Hazard:
        remedy = f"Say which the result has, with with_config after the merge (--set {key}=VALUE)."
        return Hazard(Risk.DIFFERENT_SETTINGS, cause, remedy, setting=key)


def _is_float(node: Node) -> bool:
    return node.dtype in DENSE_FLOATS


def _decoded(model: Model, dtype: object) -> Model:
    if any(component.quantized or component.scaling for component in model.components.values()):
        model = dequantize(model, dtype, None, None)
    # A merge's values lie on the levels of none of its inputs.
    rounded = {folder: one for folder, one in model.components.items() if one.undone_scaling}
    return model.with_components({folder: replace(one, undone_scaling=None) for folder, one in rounded.items()})


def _values(step: str, model: Model, like: Model) -> dict[str, Node]:
    """A model's dequantized tensors by name, with experts fused or split, and a tied head kept, as in model `like`."""
    values: dict[str, Node] = {}
    for folder, component in _decoded(model, FLOAT32).components.items():
        tensors = dict(component.tensors)
        if narrow := some(name for name, node in tensors.items() if node.dtype in BYTE_FLOATS):
            raise RefusedError(f"{step}: {narrow} is FP8 without a scale. If that is right, cast (--cast) it first.")
        if folder in like.components:
            wanted = like.components[folder]
            tensors = _with_experts_as_in(wanted, tensors, component)
            # A tied head may be stored or not.
            for head, embedding in component.ties.embeddings.items():
                if head in wanted.tensors:
                    tensors.setdefault(head, tensors[embedding])
                elif head in tensors and same_values(tensors[head], tensors[embedding]):
                    del tensors[head]
        values |= {key_of(folder, name): node for name, node in tensors.items()}
    return values


def _with_experts_as_in(wanted: Component, tensors: dict[str, Node], component: Component) -> dict[str, Node]:
    """Splits or fuses the MoE experts among `tensors`, to match how the model `wanted` stores its own."""
    layout = wanted.expert_layout
    if layout is None or layout.methods == () or wanted.tensors.keys() <= tensors.keys():
        return tensors
    for name in tensors.keys() - wanted.tensors.keys():
        if stack := expert_stacks.split(name, tensors[name], layout, component.weights):
            del tensors[name]
            tensors |= stack.matrices
    for name in wanted.tensors.keys() - tensors.keys():
        stack = wanted.expert_stack(name, wanted.tensors[name])
        if stack and all(_is_like(tensors.get(single), node) for single, node in stack.matrices.items()):
            tensors[name] = stack.join([tensors.pop(single) for single in stack.matrices])
    return tensors


def _is_like(found: Node | None, wanted: Node) -> bool:
    return found is not None and found.shape == wanted.shape


def _provenance(model: Model) -> dict[str, Any]:
    recorded: dict[str, Any] = {"source": dict(model.origin)}
    if model.steps:
        recorded["recipe"] = model.recipe
    if renames := [json.dumps(dict(step.renamed)) for step in model.steps if step.renamed]:
        recorded["renames"] = digest_of(renames)
    return recorded
