"""Compares the text interfaces of the models in a merge, and settles the one that the result has."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from lazyckpt.errors import RefusedError, some
from lazyckpt.hazards import Hazard, Risk
from lazyckpt.model import Model
from lazyckpt.model.vocabulary import TokenDifference, token_differences
from lazyckpt.steps.adoption import Adoption, add_stop_ids, adopt

BASE = "the base"
"""The label of the model that the others were tuned from."""
# What marks a turn in a chat template, such as <|im_start|>, <start_of_turn>, [INST] or ### Response.
_MARKER = re.compile(r"<[^<>\s{}'\"]+>|\[/?[A-Z_]{3,}\]|### \w+")
_OPTIONAL_MARKER = re.compile(r"tool|func|param|arg|python|eom|think|reason|vision|image|video|audio", re.IGNORECASE)


class MergeWording(NamedTuple):
    """What a merge's messages call its first model, and their remedies for unlike vocabularies and chat templates."""

    first: str = "this checkpoint"
    vocabulary: str = "To merge regardless, give both models the same tokenizer files."
    sizes: str = "The vocabularies have different sizes, which resize_vocab (--resize-vocab) can even out."
    template: str = "The result has that of the first model that has one, so put first the one that it should follow."


def refuse_other_tokens(model: Model, other: Model, label: str, wording: MergeWording) -> None:
    """Refuses to merge two models whose tokenizers give one id to different tokens."""
    if found := some(map(_described, token_differences(model.text, other.text))):
        raise RefusedError(
            f"merge: {label} has another vocabulary than {wording.first}: {found}. Rows of different tokens would be "
            f"mixed. {wording.vocabulary}"
        )


def _described(difference: TokenDifference) -> str:
    ours, theirs = ("unused" if token is None else repr(token) for token in (difference.ours, difference.theirs))
    return f"id {difference.number} is {theirs} there and {ours} here"


def settle_text(result: Model, others: Mapping[str, Model], wording: MergeWording) -> Adoption:
    """Chooses a merged model's chat template and stop tokens.

    The result keeps the first model's chat template, unless only another model was tuned with one.

    Generation stops wherever any of the models would stop.
    """
    texts = {label: other.text for label, other in others.items()}
    own = result.text
    untuned = texts.pop(BASE).template if BASE in texts else own.template if wording.first == BASE else None
    tuned = {label: text for label, text in texts.items() if text.template and text.template != untuned}
    adoption = adopt(result, {}, wording.first)
    kept = own.template
    if not kept:
        givers = [*tuned, *(label for label, text in texts.items() if text.template)]
    else:
        givers = [label for label, text in tuned.items() if kept == untuned and not _is_rival(kept, text.template)]
    if givers:
        adoption = adopt(result, texts[givers[0]].files, givers[0])
        adoption.notes.append(f"The result has the chat template and tokenizer of {givers[0]}.")
        kept = texts[givers[0]].template
    for label, text in texts.items():
        if text.template == kept or not (label in tuned or _is_rival(text.template, kept)):
            continue
        if _is_same_format(kept, text.template):
            adoption.notes.append(f"The chat template of {label} is worded otherwise than the result's, in one format.")
        else:
            cause = f"merge: {label} was tuned with another chat template than the result would have."
            adoption.hazards.append(Hazard(Risk.DIFFERENT_TEMPLATES, cause, wording.template))
    add_stop_ids(adoption, [number for text in (own, *texts.values()) for number in text.stop_ids])
    return adoption


def _is_rival(of_base: object, other: object) -> bool:
    """Whether one chat template has turn markers, such as `<|im_start|>`, and they differ from another's."""
    return _MARKER.search(str(of_base)) is not None and not _is_same_format(of_base, other)


def _is_same_format(first: object, second: object) -> bool:
    """Whether two chat templates use the same turn markers, ignoring those for tools, thinking and media."""
    found = (_MARKER.findall(str(template)) for template in (first, second))
    ours, theirs = ({marker for marker in markers if not _OPTIONAL_MARKER.search(marker)} for markers in found)
    return bool(ours) and ours == theirs
