"""`add_draft_head`: a speculative-decoding head, made from the base's config and two of its tensors."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from lazyckpt.architectures.drafts import EAGLE3
from lazyckpt.errors import RefusedError, some
from lazyckpt.model import ROOT, Component, Dense, Model, key_of
from lazyckpt.steps.draft import eagle3, modelopt
from lazyckpt.steps.draft.account import Attachment, unchanged
from lazyckpt.steps.draft.base_model import BaseModel, read_base
from lazyckpt.steps.draft.eagle3 import DraftHead
from lazyckpt.steps.draft.existing import ExistingHead, find_heads
from lazyckpt.steps.draft.options import ALONE, FOLDER, MODELOPT, SUBFOLDER, parse_options
from lazyckpt.steps.draft.trained import trained_head

ALGORITHMS = (EAGLE3,)


def add_draft_head(model: Model, algorithm: str, given: Mapping[str, Any], open_other: Callable[[Any], Model]) -> Model:
    """Adds a speculative-decoding draft head to a model: a new or a trained one. Or moves the one that it has.

    `given` holds the options of docs/draft-heads.md. `open_other` opens what is given as `weights`.
    """
    if not isinstance(algorithm, str) or algorithm.lower().replace("-", "") not in ALGORITHMS:
        raise RefusedError(f"Unknown draft-head algorithm {algorithm!r}. Choose from: {', '.join(ALGORITHMS)}.")
    options = parse_options(given)
    existing = _only_head(model, "The checkpoint")
    if existing and options.weights is None and options.layout in (None, existing.layout):
        return model.after(unchanged(existing, given), {})
    if existing and existing.layout == ALONE:
        raise RefusedError("This checkpoint is a draft head. Open its base model, and pass the head as weights.")

    layout = options.layout or (existing.layout if existing else SUBFOLDER)
    bare = model
    if existing and layout != ALONE:
        bare = existing.removed_from(model)
    base = read_base(bare.root)

    trained = None
    source = existing
    if options.weights is not None:
        trained = open_other(options.weights)
        source = _head_to_attach(trained)
    if source:
        component = source.component(trained or model)
        head = trained_head(component, base, options)
    else:
        head = eagle3.new_head(base, options)
    head = replace(head, verifier=options.verifier or _hub_name(model) or head.verifier)

    result, keys = _lay_out(bare, base, head, layout)
    attachment = Attachment(model, base, head, layout, keys, existing, trained, source)
    return result.after(attachment.step(options), {}, reading=trained)


def _lay_out(model: Model, base: BaseModel, head: DraftHead, layout: str) -> tuple[Model, dict[str, str]]:
    """Stores a draft head in a subfolder, among the model's tensors or alone. Also returns its tensors' new names."""
    if layout == MODELOPT:
        return modelopt.embed(model, base, head), modelopt.embedded_names(head, base)
    weights = [Dense(name, node) for name, node in head.tensors.items()]
    component = Component.of(weights, eagle3.config_of(head, base))
    if layout == ALONE:
        return _without_base(model, component), {name: name for name in head.tensors}
    return _with_subfolder(model, component), {name: key_of(FOLDER, name) for name in head.tensors}


def _only_head(model: Model, subject: str) -> ExistingHead | None:
    """The model's EAGLE-3 draft head, or None. Refuses several draft heads, or one of another algorithm."""
    heads = find_heads(model)
    if other := next((head for head in heads if head.algorithm != EAGLE3), None):
        raise RefusedError(
            f"{subject} has another kind of draft head ({other.algorithm}) {other.place}, and not {EAGLE3}. "
            "Start from a checkpoint without it, or remove it with drop (--drop)."
        )
    if len(heads) > 1:
        raise RefusedError(f"{subject} has several draft heads ({some(head.place for head in heads)}). Keep one.")
    return heads[0] if heads else None


def _head_to_attach(trained: Model) -> ExistingHead:
    if found := _only_head(trained, "The checkpoint given as weights"):
        return found
    raise RefusedError(
        "weights: expected an EAGLE-3 head, with fc.weight and layers.0.hidden_norm.weight, "
        f"found {some(key for key, _ in trained.items())}."
    )


def _hub_name(model: Model) -> str | None:
    """The base model's Hub repo, for a draft head's config to name. None if a step has changed the model."""
    if model.steps or "subfolder" in model.origin:
        return None
    return model.origin.get("repo")


def _without_base(model: Model, head: Component) -> Model:
    left_behind = {**model.left_behind, **dict.fromkeys(model.files, "only the draft head is saved")}
    return replace(model, components={ROOT: head}, files={}, left_behind=left_behind, container=None)


def _with_subfolder(model: Model, head: Component) -> Model:
    """Adds a draft head to the model as the subfolder `draft/`. Refuses to overwrite anything there."""
    prefix = key_of(FOLDER, "")
    written_files = (prefix + "config.", prefix + "model")
    taken = [key for key, _ in model.items() if key.startswith(prefix)]
    taken += [path for path in model.files if path == FOLDER or path.startswith(written_files)]
    if taken:
        raise RefusedError(
            f"The draft head belongs in {prefix}, but the checkpoint has something else there: {some(taken)}. "
            'Move that away, or use layout="alone".'
        )
    return replace(model, components={**model.components, FOLDER: head})
