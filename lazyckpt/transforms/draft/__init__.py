"""`add_draft_head`: a speculative-decoding head, made from the base's config and two of its tensors."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from lazyckpt.errors import RefusedError, some
from lazyckpt.model import ROOT, Component, Dense, Model, key_of
from lazyckpt.transforms.draft import eagle3, modelopt
from lazyckpt.transforms.draft.account import Outcome, unchanged
from lazyckpt.transforms.draft.base_model import read_base
from lazyckpt.transforms.draft.existing import Existing, find_heads
from lazyckpt.transforms.draft.options import ALONE, FOLDER, MODELOPT, SUBFOLDER, parse_options
from lazyckpt.transforms.draft.trained import trained_head

ALGORITHMS = (eagle3.NAME,)


def add_draft_head(model: Model, algorithm: str, given: Mapping[str, Any], open_other: Callable[[Any], Model]) -> Model:
    if not isinstance(algorithm, str) or algorithm.lower().replace("-", "") not in ALGORITHMS:
        raise RefusedError(f"Unknown draft-head algorithm {algorithm!r}. Choose from: {', '.join(ALGORITHMS)}.")
    options = parse_options(given)
    existing = _only_head(model, "The checkpoint")
    if existing and options.weights is None and options.layout in (None, existing.layout):
        return model.after(unchanged(existing, given), {})
    if existing and existing.layout == ALONE:
        raise RefusedError("This checkpoint is a draft head. Open its base model, and pass the head as weights.")

    layout = options.layout or (existing.layout if existing else SUBFOLDER)
    bare = existing.removed_from(model) if existing and layout != ALONE else model
    base = read_base(bare.root)
    trained = None if options.weights is None else open_other(options.weights)
    source = _head_to_attach(trained) if trained else existing
    head = trained_head(source.component(trained or model), base, options) if source else eagle3.new_head(base, options)
    head = replace(head, verifier=options.verifier or _hub_name(model) or head.verifier)

    if layout == MODELOPT:
        result, keys = modelopt.embed(bare, base, head), modelopt.embedded_names(head, base)
    else:
        folder = FOLDER if layout == SUBFOLDER else ROOT
        weights = [Dense(name, node) for name, node in head.tensors.items()]
        result = _place(bare, Component.of(weights, eagle3.config_of(head, base)), folder)
        keys = {name: key_of(folder, name) for name in head.tensors}
    outcome = Outcome(model, base, head, layout, keys, existing, trained, source)
    return result.after(outcome.step(options), {}, reading=trained)


def _only_head(model: Model, subject: str) -> Existing | None:
    heads = find_heads(model)
    if other := next((head for head in heads if head.algorithm != eagle3.NAME), None):
        raise RefusedError(
            f"{subject} has another kind of draft head ({other.algorithm}) {other.place}, and not {eagle3.NAME}. "
            "Start from a checkpoint without it, or remove it with drop (--drop)."
        )
    if len(heads) > 1:
        raise RefusedError(f"{subject} has several draft heads ({some(head.place for head in heads)}). Keep one.")
    return heads[0] if heads else None


def _head_to_attach(trained: Model) -> Existing:
    if found := _only_head(trained, "The checkpoint given as weights"):
        return found
    raise RefusedError(
        "weights: expected an EAGLE-3 head, with fc.weight and layers.0.hidden_norm.weight, "
        f"found {some(key for key, _ in trained.items())}."
    )


def _hub_name(model: Model) -> str | None:
    """A loader fetches the verifier by this name, so it is given only while the base is still that repo's model."""
    return None if model.steps or "subfolder" in model.origin else model.origin.get("repo")


def _place(model: Model, head: Component, folder: str) -> Model:
    if folder == ROOT:
        left_behind = {**model.left_behind, **dict.fromkeys(model.files, "only the draft head is saved")}
        return replace(model, components={ROOT: head}, files={}, left_behind=left_behind, container=None)
    prefix = key_of(folder, "")
    taken = [key for key, _ in model.items() if key.startswith(prefix)]
    taken += [path for path in model.files if path == folder or path.startswith((prefix + "config.", prefix + "model"))]
    if taken:
        raise RefusedError(
            f"The draft head belongs in {prefix}, but the checkpoint has something else there: {some(taken)}. "
            'Move that away, or use layout="alone".'
        )
    return replace(model, components={**model.components, folder: head})
