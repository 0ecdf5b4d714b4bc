"""The differences between two models that are not in their weights: settings, special tokens, templates, vocabulary."""

import re
from collections.abc import Iterator
from typing import Any

from lazyckpt.architectures.configs import language_setting
from lazyckpt.architectures.settings import SettingDifference, differing_values
from lazyckpt.architectures.sizes import is_size
from lazyckpt.engine.budget import Limits, refuse_planning_beyond
from lazyckpt.model import Component, Model, key_of
from lazyckpt.model.text import GENERATION_CONFIG, TextInterface
from lazyckpt.model.vocabulary import TokenDifference, token_differences, vocabulary_files

_SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")
_NOT_SAMPLING = re.compile(r"_.*|.*_token_id|transformers_version|use_cache|output_.*")
_TIED = "tie_word_embeddings"
_BYTES_PER_TOKEN = 200  # In a dict from ids to texts.


def differing_settings(a: Model, b: Model) -> list[SettingDifference]:
    """The settings that differ in any folder for which both models have a config."""
    return [
        difference._replace(key=key_of(folder, difference.key))
        for folder, ours in a.components.items()
        if ours.config and (theirs := b.components.get(folder)) and theirs.config
        for difference in _differing_in(ours, theirs)
    ]


def _differing_in(ours: Component, theirs: Component) -> list[SettingDifference]:
    # A config may have this flag at several levels, and only `ties` knows which counts.
    found = [each for each in ours.settings.all_differences(theirs.settings) if not each.key.endswith(_TIED)]
    return found + differing_values({_TIED: ours.ties.is_tied}, {_TIED: theirs.ties.is_tied}, [_TIED])


def differing_text(a: Model, b: Model) -> list[SettingDifference]:
    """The stop tokens, special tokens, chat templates and sampling settings that differ."""
    if not all(model.text.files or model.root.config for model in (a, b)):
        return []
    ours, theirs = _text_settings(a.text), _text_settings(b.text)
    return differing_values(ours, theirs, ours | theirs)


def _text_settings(text: TextInterface) -> dict[str, Any]:
    try:
        templates = text.templates
    except (LookupError, TypeError):  # A list of something other than names and texts is compared as it is.
        templates = {"default": text.template}
    sampling = {
        f"{GENERATION_CONFIG.removesuffix('.json')}.{key}": value
        for key, value in text.generation_config.items()
        if not _NOT_SAMPLING.fullmatch(key)
    }
    return {
        "stop_ids": sorted(set(text.stop_ids)),
        **{role: text.special(role) for role in _SPECIAL_TOKENS},
        **{"chat_template" + f".{name}" * (name != "default"): template for name, template in templates.items()},
        **sampling,
    }


def differing_tokens(a: Model, b: Model, limits: Limits) -> list[TokenDifference]:
    """The ids that stand for different tokens. Refuses a cap that has no room for the two vocabularies."""
    if not all(vocabulary_files(model.text) for model in (a, b)):
        return []
    sizes = (language_setting(model.root.config, "vocab_size") for model in (a, b))
    refuse_planning_beyond(limits, _BYTES_PER_TOKEN * sum(filter(is_size, sizes)))
    return list(token_differences(a.text, b.text))


def not_compared(a: Model, b: Model) -> list[str]:
    """Notes on what only one model has, so that no difference could be listed."""
    return [*_lacking("A", a, b), *_lacking("B", b, a)]


def _lacking(label: str, model: Model, other: Model) -> Iterator[str]:
    if other.root.config and not model.root.config:
        yield f"{label} has no config, so the settings were not compared."
    if vocabulary_files(other.text) and not vocabulary_files(model.text):
        yield f"{label} has no vocabulary, so the tokens were not compared."
