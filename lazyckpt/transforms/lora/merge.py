"""`lora_merge`: chooses a component for each part of the adapter, and puts the results together."""

from dataclasses import dataclass, field, replace
from functools import partial

from lazyckpt.architectures.drafts import EMBEDDED_PREFIX
from lazyckpt.architectures.names import DIFFUSION_FOLDERS
from lazyckpt.errors import RefusedError, some
from lazyckpt.graph.cast import cast
from lazyckpt.graph.dtypes import DType, parse_float_dtype
from lazyckpt.model import ROOT, Component, Dense, Model, Step, key_of
from lazyckpt.storage.source import ByteSource
from lazyckpt.transforms.lora import survival
from lazyckpt.transforms.lora.adapter import Adapter, read_adapter
from lazyckpt.transforms.lora.placement import Placement, Target
from lazyckpt.transforms.lora.settings import Settings
from lazyckpt.transforms.lora.weights import Weights

_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
_TOKEN_LISTS = ("tokenizer.json", "added_tokens.json", "special_tokens_map.json")
_TOKENIZER_FILES = {*_TOKENIZERS, *_TOKEN_LISTS, "merges.txt", "tokenizer_config.json", "chat_template.jinja"}


@dataclass
class _Outcome:
    components: dict[str, Component] = field(default_factory=dict)
    actions: dict[str, str] = field(default_factory=dict)
    fates: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    resized: bool = False


def lora_merge(model: Model, source: Model, scaling: float | None, dtype: object) -> Model:
    wanted = None if dtype is None else parse_float_dtype(dtype)
    if folders := [folder for folder, component in source.components.items() if folder and component.tensors]:
        raise RefusedError(f"The adapter has weights in subfolders ({some(folders)}). Name one of those, or a file.")
    adapter = read_adapter(source.root.tensors, scoped=model.root.setting("model_type") is None)
    settings = Settings(source, adapter, scaling)

    outcome = _Outcome(fates=dict(adapter.unused), notes=list(settings.notes))
    targets: dict[str, Target] = {}
    for scope, part in adapter.by_scope().items():
        folders = _candidates(model, scope)
        for folder in folders:
            if folder not in targets:
                targets[folder] = Target(folder, Weights(model.components[folder], wanted))
        placement = _only_fit([Placement(targets[folder], scope, part, settings) for folder in folders], part)
        placement.apply()
        outcome.fates |= placement.fates
        if shift := placement.names.shift:
            outcome.notes.append(f"The adapter's names were read {shift}.")

    findings_key = f"lora_merge {len(model.steps)}"
    for folder, component in model.components.items():
        if folder in targets or (wanted and component.tensors):
            target = targets.get(folder) or Target(folder, Weights(component, wanted))
            _finish(target, wanted, findings_key, outcome)

    warnings = list(settings.warnings)
    tokenizer = _tokenizer_of(source) if outcome.resized else {}
    if tokenizer:
        outcome.notes.append(f"The adapter's tokenizer replaces the base's: {', '.join(tokenizer)}.")
    elif outcome.resized:
        warnings.append("The vocabulary was resized, but no tokenizer lies beside the adapter. Copy in the right one.")
    if outcome.resized and (stale := _with_old_vocabulary(model.root, outcome.components[ROOT])):
        warnings.append(f"The vocabulary was resized, but not in {some(stale)}. Drop that head, or train it again.")
    if ROOT in targets and targets[ROOT].vocabulary.changed and _has_draft_head(model):
        warnings.append("The draft head keeps the earlier embedding and output head. Add it after lora_merge.")
    step = Step(
        "lora_merge",
        {"adapter": dict(source.origin), "scaling": settings.scaling, "dtype": wanted and wanted.name}
        | ({"adapter_steps": [{"step": step.name, **step.options} for step in source.steps]} if source.steps else {}),
        outcome.actions,
        other_inputs={key: outcome.fates[key] for key in source.root.tensors},
        notes=tuple(outcome.notes),
        warnings=tuple(warnings),
        conclude=partial(survival.conclude, findings_key),
    )
    reading = replace(source, sources=(*source.sources, *settings.sources, *tokenizer.values()))
    return _with_tokenizer(model.after(step, outcome.components, reading=reading), tokenizer)


def _candidates(model: Model, scope: str) -> list[str]:
    """The folders that the keys of a scope may be meant for."""
    for folder in DIFFUSION_FOLDERS.get(scope, (scope,)):
        if folder in model.components and model.components[folder].tensors:
            return [folder]
    if model.root.tensors or scope:
        return [ROOT]
    return [folder for folder, component in model.components.items() if component.tensors] or [ROOT]


def _only_fit(placements: list[Placement], adapter: Adapter) -> Placement:
    orphans = {placement: placement.orphans() for placement in placements}
    fitting = [placement for placement in placements if not orphans[placement]]
    if len(fitting) > 1:
        raise RefusedError(
            f"The adapter fits each of {some(placement.target.folder for placement in fitting)}. "
            "Open one of them with subfolder (--subfolder), or put that name and a dot before the adapter's keys."
        )
    if fitting:
        return fitting[0]
    best = min(placements, key=lambda placement: len(orphans[placement]))
    keys, first = [key for _, key in orphans[best]], orphans[best][0][0]
    if len(keys) == len(adapter) and first.scope:
        advice = f"The base needs a component {first.scope} that names its weights as the adapter does."
    elif first.path.startswith(("score.", "classifier.", "qa_outputs.")):
        advice = "That is a new task head. Save the base with such a head first, and merge into that."
    else:
        advice = "Is the adapter for another base?"
    raise RefusedError(f"The base has no place for the adapter's {some(keys)}.{best.names.nearest(first)} {advice}")


def _finish(target: Target, wanted: DType | None, findings_key: str, outcome: _Outcome) -> None:
    folder = target.folder
    weights = target.weights
    component, notes, resized = target.vocabulary.settle()
    actions = {name: ", then ".join(steps) for name, steps in weights.actions.items()}
    changed = {name: cast(node, weights.dtype(name), name) for name, node in weights.changed.items()}
    dense = []
    for name, node in weights.dense.items():
        result = changed.get(name) or cast(node, weights.dtype(name), name)
        dense.append(Dense(name, result))
        if name not in changed and result is not node:
            actions[name] = f"cast to {wanted}"

    decoded = {name: node for name, node in changed.items() if name in weights.quantized}
    encoded = list(weights.requantizer.encode(decoded, findings_key))
    for weight in encoded:
        action = actions.pop(weight.name, "decoded, since it shares a scale with a merged weight")
        actions |= dict.fromkeys(weight.stored_names(), f"{action}, and encoded as {weight.format.name} again")

    component = component.replacing([*dense, *encoded])
    outcome.components[folder] = component.with_declared_dtype(wanted) if wanted else component
    outcome.actions |= {key_of(folder, name): action for name, action in actions.items()}
    outcome.notes += notes
    outcome.resized |= resized and folder == ROOT


def _with_old_vocabulary(before: Component, after: Component) -> list[str]:
    old_size = before.setting("vocab_size")
    return [weight.name for weight in after.draft_weights() if weight.shape[0] == old_size]


def _has_draft_head(model: Model) -> bool:
    return any(key.startswith(("draft/", f"{EMBEDDED_PREFIX}lm_head.")) for key, _ in model.items())


def _tokenizer_of(source: Model) -> dict[str, ByteSource]:
    files = {name: file for name in sorted(_TOKENIZER_FILES) if (file := source.neighbour(name))}
    return files if files.keys() & _TOKENIZERS else {}


def _with_tokenizer(model: Model, tokenizer: dict[str, ByteSource]) -> Model:
    if not tokenizer:
        return model
    stale = [name for name in _TOKEN_LISTS if name in model.files and name not in tokenizer]
    files = {path: file for path, file in model.files.items() if path not in stale} | tokenizer
    left_behind = {**model.left_behind, **dict.fromkeys(stale, "it lists the tokens of the old vocabulary")}
    return replace(model, files=files, left_behind=left_behind)
