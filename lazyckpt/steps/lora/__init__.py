"""`lora_merge`: chooses a component for each part of the adapter, and puts the results together."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from lazyckpt.architectures.drafts import EMBEDDED_OUTPUT_HEAD
from lazyckpt.architectures.names import DIFFUSION_FOLDERS, TASK_HEADS
from lazyckpt.errors import RefusedError, some
from lazyckpt.graph.dtypes import DType, parse_float_dtype
from lazyckpt.graph.rounding import SHORT_FLOATS, updated
from lazyckpt.hazards import Hazard, Risk
from lazyckpt.model import ROOT, Component, Dense, Model, Step, key_of
from lazyckpt.steps.adoption import adopt
from lazyckpt.steps.lora.adapter import Adapter, read_adapter
from lazyckpt.steps.lora.folder import AdapterFolder
from lazyckpt.steps.lora.overlay import MergeTarget, Overlay
from lazyckpt.steps.lora.scaled_base import SCALED, scaling_in_training, scaling_notes
from lazyckpt.steps.lora.settings import AdapterSettings
from lazyckpt.steps.lora.task_head import TaskHead, find_task_head
from lazyckpt.steps.lora.training_base import wrong_base
from lazyckpt.steps.lora.working_copy import WorkingCopy
from lazyckpt.steps.rounding import STOCHASTIC, is_stochastic
from lazyckpt.steps.survival import verdict
from lazyckpt.storage.identity import digest_of


@dataclass
class _MergeResult:
    """Merges a LoRA adapter into a model's weights when it is made, and holds the new weights and what to report."""

    model: Model
    settings: AdapterSettings
    wanted: DType | None
    working_copy: Callable[[Component], WorkingCopy]
    adapter: Adapter
    components: dict[str, Component] = field(default_factory=dict)
    actions: dict[str, str] = field(default_factory=dict)
    """What was done to each tensor of the base."""
    fates: dict[str, str] = field(default_factory=dict)
    """What became of each tensor of the adapter."""
    notes: list[str] = field(default_factory=list)
    hazards: list[Hazard] = field(default_factory=list)
    resized: bool = False
    """Whether the vocabulary of the root component has a new size."""
    task_head: TaskHead | None = None
    """What is yet to be added to the root component."""
    dtypes: set[DType] = field(default_factory=set)
    """What the merged weights that stay dense are rounded to."""

    def __post_init__(self) -> None:
        """Merges a LoRA adapter, except for any classifier head, into copies of the model's weights."""
        adapter = self.adapter
        self.fates |= adapter.unused
        self.task_head = find_task_head(self.model.root, adapter, self.settings.config(""))
        if self.task_head:
            adapter = self.task_head.taken_from(adapter)
        targets = self._apply(adapter)
        adapted = (target.working.original(name) for target in targets.values() for name in target.merged)
        self.hazards += wrong_base(self.settings.trained_on, self.model.origin.get("repo", ""), adapted)
        for folder, component in self.model.components.items():
            if folder in targets:
                self._finish(targets[folder])
            elif self.wanted and component.tensors:
                self._finish(MergeTarget(folder, self.working_copy(component)))
        if self.resized:
            self._report_stale_drafts()
        if ROOT in targets and targets[ROOT].vocabulary.changed and _has_draft_head(self.model):
            cause = "The draft head keeps the earlier embedding and output head."
            self.hazards.append(Hazard(Risk.DRAFT_MISMATCH, cause, "Add it after lora_merge, or drop it before."))

    def _apply(self, adapter: Adapter) -> dict[str, MergeTarget]:
        """Merges a LoRA adapter into the model, or each model of a diffusion pipeline. Returns those, by folder."""
        targets: dict[str, MergeTarget] = {}
        for scope, part in adapter.by_scope().items():
            folders = _candidate_folders(self.model, scope)
            for folder in folders:
                if folder not in targets:
                    targets[folder] = MergeTarget(folder, self.working_copy(self.model.components[folder]))
            overlays = [Overlay(targets[folder], scope, part, self.settings) for folder in folders]
            overlay = _only_fit(overlays, part)
            overlay.apply()
            self.fates |= overlay.fates
            if note := overlay.names.note:
                self.notes.append(note)
        return targets

    def _finish(self, target: MergeTarget) -> None:
        """Rounds or requantizes one model's weights after the LoRA merge, and records the result."""
        folder = target.folder
        working = target.working
        component, notes, resized = target.vocabulary.settle()
        actions = {name: ", then ".join(steps) for name, steps in working.actions.items()}
        changed = {name: working.result(name) for name in working.changed}
        dense = []
        for name, node in working.dense.items():
            rounded = updated(changed[name], node) if name in changed else working.result(name)
            dense.append(Dense(name, rounded))
            if name not in changed and rounded is not node:
                actions[name] = f"cast to {self.wanted}"

        decoded = {name: node for name, node in changed.items() if name in working.quantized}
        encoded = list(working.requantizer.encode(decoded, working.findings_key, working.draws))
        for weight in encoded:
            action = actions.pop(weight.name, "decoded, since it shares a scale with a merged weight")
            actions |= dict.fromkeys(weight.stored_names(), f"{action}, and encoded as {weight.format.name} again")

        component = component.replacing([*dense, *encoded])
        if self.wanted:
            component = component.with_declared_dtype(self.wanted)
        if encoded or any(node.dtype in SHORT_FLOATS for node in changed.values()):
            component = working.draws.recorded_in(component)
        self.components[folder] = component
        self.actions |= {key_of(folder, name): action for name, action in actions.items()}
        self.dtypes |= {node.dtype for name, node in changed.items() if name not in decoded}
        self.notes += notes
        self.resized |= resized and folder == ROOT

    def _report_stale_drafts(self) -> None:
        """Records a hazard for draft-head weights that kept their size when the adapter resized the vocabulary."""
        old_size = self.model.root.setting("vocab_size")
        draft_weights = self.components[ROOT].draft_weights()
        if stale := [weight.name for weight in draft_weights if weight.shape[0] == old_size]:
            cause = f"The vocabulary was resized, but not in {some(stale)}."
            self.hazards.append(
                Hazard(Risk.DRAFT_MISMATCH, cause, "Drop that head before lora_merge, or train it again.")
            )

    def add_task_head(self, head: TaskHead, folder: AdapterFolder) -> None:
        before = self.components[ROOT]
        after = head.added_to(before, self.wanted or before.main_dtype() or before.own_dtype(), folder.model_config())
        self.components[ROOT] = after
        for name in head.displaced(before):
            action = (
                "replaced by the adapter's" if name in after.weights else f"dropped, as {head.model_class} lacks it"
            )
            self.actions |= dict.fromkeys(before.weights[name].tensors(), action)
        self.fates |= {tensor.key: f"added as {address.path}" for address, tensor in head.tensors.items()}
        self.notes.append(f"The adapter brings a task head, which makes the model a {head.model_class}.")
        if head.is_guessed:
            cause = f"The adapter names no task_type, and its head fits other classes than {head.model_class} too."
            self.hazards.append(Hazard(Risk.CONFIG_MISMATCH, cause, "Set task_type in its config."))
        if missing := head.missing_from(after):
            cause = (
                f"{head.model_class} also has {some(missing)}, which neither the base nor the adapter holds. Loaders "
                "fill in random weights, and training saw others."
            )
            self.hazards.append(Hazard(Risk.WRONG_BASE, cause, "Add it to modules_to_save, and train again."))

    def report_unscaled(self) -> None:
        """Objects to a LoRA `strength` if the adapter also replaces whole weights, which it cannot scale."""
        magnitudes = [factors.magnitudes for factors in self.adapter.factors if factors.magnitudes]
        if whole := [*self.adapter.replacements.values(), *self.adapter.token_rows.values(), *magnitudes]:
            keys = some(tensor.key for tensor in whole)
            cause = f"strength scales only the factors' product. These would apply in full: {keys}."
            remedy = (
                "To weaken all of the adapter, merge it in full, and then call merge (--merge) with the base and "
                "weights."
            )
            self.hazards.append(Hazard(Risk.PARTIAL_STRENGTH, cause, remedy))


def lora_merge(
    model: Model,
    source: Model,
    *,
    scaling: float | None,
    dtype: object,
    strength: float,
    expert_order: str | None,
    rounding: str,
    trained_on: str | None = None,
) -> Model:
    """The model with the adapter `source` merged into it. docs/lora.md describes the options."""
    wanted = None if dtype is None else parse_float_dtype(dtype)
    stochastic = is_stochastic(rounding)
    if source.adapts:
        raise RefusedError("Open the adapter without like (--like) to merge it.")
    if source.for_base:
        source = source.for_base(source, model)
    if folders := [folder for folder in _folders_with_tensors(source) if folder != ROOT]:
        raise RefusedError(f"The adapter has weights in subfolders ({some(folders)}). Name one of those, or a file.")
    scoped = model.root.setting("model_type") is None
    adapter = read_adapter(source.root.tensors, scoped=scoped)
    settings = AdapterSettings(source, adapter, scaling, strength, expert_order)
    folder = AdapterFolder(source)
    folder.fates |= dict.fromkeys(settings.files, "read for the adapter's settings")

    recipe = _recipe(source, settings, wanted, stochastic=stochastic)
    in_training = scaling_in_training(model, source, settings.trained_on, trained_on)
    if in_training:
        recipe["trained_on"] = SCALED
    # Chains that are merged with each other share one set of findings, so the key tells bases and adapters apart.
    findings_key = f"lora_merge {digest_of([*model.chain_facts, json.dumps(recipe), *source.chain_facts])}"
    working_copy = partial(
        WorkingCopy, dtype=wanted, findings_key=findings_key, stochastic=stochastic, in_training=in_training
    )
    merge = partial(_MergeResult, model, settings, wanted, working_copy)
    adapter = _with_further_weights(adapter, folder.further_weights(scoped=scoped), folder, merge)
    result = merge(adapter)
    if result.task_head:
        result.add_task_head(result.task_head, folder)
    if settings.strength != 1:
        result.report_unscaled()

    # Beside a file of another layout, a tokenizer may be any model's.
    owns_folder = len(source.listing) > 1 or settings.files or result.resized
    files = folder.tokenizer_files(model.files) if owns_folder and model.root.tensors else {}
    merged = model.with_components(result.components)
    adoption = adopt(merged, files, "the adapter", resized=result.resized, needs_padding=result.task_head is not None)
    step = Step(
        "lora_merge",
        recipe,
        result.actions,
        other_inputs={key: result.fates[key] for key in source.root.tensors} | result.fates,
        other_files=dict(sorted(folder.fates.items())),
        merged_in=(source,),
        notes=(*settings.notes, *scaling_notes(model, in_training), *result.notes, *adoption.notes),
        warnings=tuple(settings.warnings),
        hazards=(*folder.hazards, *result.hazards, *adoption.hazards),
        findings_keys=(findings_key,),
        conclude=partial(
            verdict.conclude,
            findings_key,
            result.dtypes,
            stochastic=stochastic,
            replaces=bool(adapter.replacements or adapter.token_rows),
        ),
    )
    reading = replace(source, sources=(*source.sources, *settings.files.values(), *folder.sources))
    return adoption.model.after(step, {}, reading=reading)


def _with_further_weights(
    adapter: Adapter, further: dict[str, Adapter], folder: AdapterFolder, merge: Callable[[Adapter], object]
) -> Adapter:
    """Adds to a LoRA adapter the extra weight files in its folder, such as embeddings, that fit the base model.

    They are first tried together, since a resized embedding and its head may lie in two files.
    """
    groups = [[path] for path in further]
    if len(further) > 1:
        groups.insert(0, list(further))
    for paths in groups:
        larger = adapter
        try:
            for path in paths:
                larger = larger.with_replacements(further[path])
            merge(larger)
        except RefusedError as error:
            if len(paths) == 1:
                folder.leave_out_weights(paths[0], str(error))
            continue
        adapter = larger
        folder.fates |= dict.fromkeys(paths, "merged")
        if len(paths) == len(further):
            break
    return adapter


def _folders_with_tensors(model: Model) -> list[str]:
    return [folder for folder, component in model.components.items() if component.tensors]


def _candidate_folders(model: Model, scope: str) -> list[str]:
    """The subfolders of a diffusion pipeline that adapter keys with a prefix such as `unet` may be meant for."""
    for folder in DIFFUSION_FOLDERS.get(scope, (scope,)):
        if folder in model.components and model.components[folder].tensors:
            return [folder]
    if model.root.tensors or scope:
        return [ROOT]
    return _folders_with_tensors(model) or [ROOT]


def _only_fit(overlays: list[Overlay], adapter: Adapter) -> Overlay:
    """Picks the one model of a pipeline that has a weight for every LoRA tensor. Refuses if none or several do."""
    unmatched = {overlay: overlay.unmatched() for overlay in overlays}
    fitting = [overlay for overlay in overlays if not unmatched[overlay]]
    if len(fitting) > 1:
        raise RefusedError(
            f"The adapter fits each of {some(overlay.target.folder for overlay in fitting)}. "
            "Open one of them with subfolder (--subfolder), or put that name and a dot before the adapter's keys."
        )
    if fitting:
        return fitting[0]
    best = min(overlays, key=lambda overlay: len(unmatched[overlay]))
    keys = [key for _, key in unmatched[best]]
    first, _ = unmatched[best][0]
    if len(keys) == len(adapter) and first.scope:
        advice = f"The base needs a component {first.scope} that names its weights as the adapter does."
    elif stored := best.target.loaded.rearranged_from(first.path):
        advice = f"transformers makes it of {stored}, in a way that lazyckpt cannot undo. Merge it with PEFT."
    elif first.path.startswith(TASK_HEADS):
        advice = (
            "That is a task head that the adapter holds only in part, or that no known class of "
            "this model has for its task. Save the base with such a head first, and merge into that."
        )
    elif naming := best.target.working.component.naming:
        advice = naming.remedy
    else:
        advice = "Is the adapter for another base?"
    raise RefusedError(f"The base has no place for the adapter's {some(keys)}.{best.names.hint(first)} {advice}")


def _recipe(source: Model, settings: AdapterSettings, wanted: DType | None, *, stochastic: bool) -> dict[str, Any]:
    """The options of `lora_merge` to record in the output's metadata. Those at their defaults may be left out."""
    recipe: dict[str, Any] = {"adapter": dict(source.origin), "scaling": settings.scaling}
    recipe["dtype"] = wanted and wanted.name
    if stochastic:
        recipe["rounding"] = STOCHASTIC
    if settings.strength != 1:
        recipe["strength"] = settings.strength
    if settings.given_expert_order:
        recipe["expert_order"] = settings.given_expert_order
    if source.steps:
        recipe["adapter_steps"] = [{"step": step.name, **step.options} for step in source.steps]
    return recipe


def _has_draft_head(model: Model) -> bool:
    """Whether the model has a draft head with its own copy of the embedding or the output head."""
    return any(key.startswith(("draft/", EMBEDDED_OUTPUT_HEAD)) for key, _ in model.items())
