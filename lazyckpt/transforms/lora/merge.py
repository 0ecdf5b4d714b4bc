"""`lora_merge`: chooses a component for each part of the adapter, and puts the results together."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from lazyckpt.architectures.drafts import EMBEDDED_OUTPUT_HEAD
from lazyckpt.architectures.names import DIFFUSION_FOLDERS, TASK_HEADS
from lazyckpt.errors import RefusedError, some
from lazyckpt.graph.cast import cast
from lazyckpt.graph.dtypes import DType, parse_float_dtype
from lazyckpt.model import ROOT, Component, Dense, Model, Step, key_of
from lazyckpt.storage.source import ByteSource
from lazyckpt.transforms.lora import survival
from lazyckpt.transforms.lora.adapter import Adapter, read_adapter
from lazyckpt.transforms.lora.overlay import MergeTarget, Overlay
from lazyckpt.transforms.lora.settings import AdapterSettings
from lazyckpt.transforms.lora.working_copy import WorkingCopy

_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
_TOKEN_LISTS = ("tokenizer.json", "added_tokens.json", "special_tokens_map.json")
_TOKENIZER_FILES = {*_TOKENIZERS, *_TOKEN_LISTS, "merges.txt", "tokenizer_config.json", "chat_template.jinja"}


@dataclass
class _MergeResult:
    """The changed components, and what the plan and the report say of them."""

    components: dict[str, Component] = field(default_factory=dict)
    actions: dict[str, str] = field(default_factory=dict)
    """What was done to each tensor of the base."""
    fates: dict[str, str] = field(default_factory=dict)
    """What became of each tensor of the adapter."""
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    resized: bool = False
    """Whether the vocabulary of the root component has a new size."""


def lora_merge(model: Model, source: Model, scaling: float | None, dtype: object) -> Model:
    """The model with the adapter `source` merged into it. docs/lora.md describes the options."""
    wanted = None if dtype is None else parse_float_dtype(dtype)
    if folders := [folder for folder in _folders_with_tensors(source) if folder != ROOT]:
        raise RefusedError(f"The adapter has weights in subfolders ({some(folders)}). Name one of those, or a file.")
    adapter = read_adapter(source.root.tensors, scoped=model.root.setting("model_type") is None)
    settings = AdapterSettings(source, adapter, scaling)

    result = _MergeResult(fates=dict(adapter.unused), notes=list(settings.notes), warnings=list(settings.warnings))
    targets = _apply_adapter(model, adapter, settings, wanted, result)
    findings_key = f"lora_merge {len(model.steps)}"
    for folder, component in model.components.items():
        if folder in targets:
            _finish(targets[folder], wanted, findings_key, result)
        elif wanted and component.tensors:
            _finish(MergeTarget(folder, WorkingCopy(component, wanted)), wanted, findings_key, result)

    tokenizer: dict[str, ByteSource] = {}
    if result.resized:
        tokenizer = _tokenizer_of(source)
        _report_resizing(model, tokenizer, result)
    if ROOT in targets and targets[ROOT].vocabulary.changed and _has_draft_head(model):
        result.warnings.append("The draft head keeps the earlier embedding and output head. Add it after lora_merge.")
    step = Step(
        "lora_merge",
        _recipe(source, settings.scaling, wanted),
        result.actions,
        other_inputs={key: result.fates[key] for key in source.root.tensors},
        notes=tuple(result.notes),
        warnings=tuple(result.warnings),
        conclude=partial(survival.conclude, findings_key),
    )
    reading = replace(source, sources=(*source.sources, *settings.sources, *tokenizer.values()))
    return _with_tokenizer(model.after(step, result.components, reading=reading), tokenizer)


def _apply_adapter(
    model: Model, adapter: Adapter, settings: AdapterSettings, wanted: DType | None, result: _MergeResult
) -> dict[str, MergeTarget]:
    """Merges each scope into the component that it fits. Returns all that were tried, by folder."""
    targets: dict[str, MergeTarget] = {}
    for scope, part in adapter.by_scope().items():
        folders = _candidate_folders(model, scope)
        for folder in folders:
            if folder not in targets:
                targets[folder] = MergeTarget(folder, WorkingCopy(model.components[folder], wanted))
        overlays = [Overlay(targets[folder], scope, part, settings) for folder in folders]
        overlay = _only_fit(overlays, part)
        overlay.apply()
        result.fates |= overlay.fates
        if shift := overlay.names.shift:
            result.notes.append(f"The adapter's names were read {shift}.")
    return targets


def _folders_with_tensors(model: Model) -> list[str]:
    return [folder for folder, component in model.components.items() if component.tensors]


def _candidate_folders(model: Model, scope: str) -> list[str]:
    """The folders that the keys of a scope may be meant for."""
    for folder in DIFFUSION_FOLDERS.get(scope, (scope,)):
        if folder in model.components and model.components[folder].tensors:
            return [folder]
    if model.root.tensors or scope:
        return [ROOT]
    return _folders_with_tensors(model) or [ROOT]


def _only_fit(overlays: list[Overlay], adapter: Adapter) -> Overlay:
    """The one overlay in which every tensor of the adapter has a place. Refuses none, or several."""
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
    elif first.path.startswith(TASK_HEADS):
        advice = "That is a new task head. Save the base with such a head first, and merge into that."
    else:
        advice = "Is the adapter for another base?"
    raise RefusedError(f"The base has no place for the adapter's {some(keys)}.{best.names.hint(first)} {advice}")


def _finish(target: MergeTarget, wanted: DType | None, findings_key: str, result: _MergeResult) -> None:
    """Rounds or encodes the values of a working copy, and adds the new component to `result`."""
    folder = target.folder
    working = target.working
    component, notes, resized = target.vocabulary.settle()
    actions = {name: ", then ".join(steps) for name, steps in working.actions.items()}
    changed = {name: cast(node, working.dtype(name), name) for name, node in working.changed.items()}
    dense = []
    for name, node in working.dense.items():
        rounded = changed.get(name) or cast(node, working.dtype(name), name)
        dense.append(Dense(name, rounded))
        if name not in changed and rounded is not node:
            actions[name] = f"cast to {wanted}"

    decoded = {name: node for name, node in changed.items() if name in working.quantized}
    encoded = list(working.requantizer.encode(decoded, findings_key))
    for weight in encoded:
        action = actions.pop(weight.name, "decoded, since it shares a scale with a merged weight")
        actions |= dict.fromkeys(weight.stored_names(), f"{action}, and encoded as {weight.format.name} again")

    component = component.replacing([*dense, *encoded])
    if wanted:
        component = component.with_declared_dtype(wanted)
    result.components[folder] = component
    result.actions |= {key_of(folder, name): action for name, action in actions.items()}
    result.notes += notes
    result.resized |= resized and folder == ROOT


def _recipe(source: Model, scaling: float | None, wanted: DType | None) -> dict[str, Any]:
    """The step's options, as the provenance records them."""
    recipe: dict[str, Any] = {"adapter": dict(source.origin), "scaling": scaling, "dtype": wanted and wanted.name}
    if source.steps:
        recipe["adapter_steps"] = [{"step": step.name, **step.options} for step in source.steps]
    return recipe


def _report_resizing(model: Model, tokenizer: dict[str, ByteSource], result: _MergeResult) -> None:
    """Says whether the tokenizer follows a resized vocabulary, and which draft weights do not."""
    if tokenizer:
        result.notes.append(f"The adapter's tokenizer replaces the base's: {', '.join(tokenizer)}.")
    else:
        result.warnings.append(
            "The vocabulary was resized, but no tokenizer lies beside the adapter. Copy in the right one."
        )
    old_size = model.root.setting("vocab_size")
    draft_weights = result.components[ROOT].draft_weights()
    if stale := [weight.name for weight in draft_weights if weight.shape[0] == old_size]:
        result.warnings.append(
            f"The vocabulary was resized, but not in {some(stale)}. Drop that head, or train it again."
        )


def _has_draft_head(model: Model) -> bool:
    """Whether the model has a draft head with its own copy of the embedding or the output head."""
    return any(key.startswith(("draft/", EMBEDDED_OUTPUT_HEAD)) for key, _ in model.items())


def _tokenizer_of(source: Model) -> dict[str, ByteSource]:
    """The tokenizer's files beside the adapter, or nothing if none of them holds a vocabulary."""
    files = {}
    for name in sorted(_TOKENIZER_FILES):
        if file := source.neighbour(name):
            files[name] = file
    if files.keys().isdisjoint(_TOKENIZERS):
        return {}
    return files


def _with_tokenizer(model: Model, tokenizer: dict[str, ByteSource]) -> Model:
    """The model with these files, and without the lists of tokens that they do not replace."""
    if not tokenizer:
        return model
    stale = [name for name in _TOKEN_LISTS if name in model.files and name not in tokenizer]
    files = {path: file for path, file in model.files.items() if path not in stale} | tokenizer
    left_behind = {**model.left_behind, **dict.fromkeys(stale, "it lists the tokens of the old vocabulary")}
    return replace(model, files=files, left_behind=left_behind)
