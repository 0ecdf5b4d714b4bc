"""Gives a model the tokenizer, chat template and stop tokens of an adapter, a run or another model."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from lazyckpt.architectures.configs import language_setting, sections, with_stated_setting
from lazyckpt.errors import RefusedError, some
from lazyckpt.hazards import Hazard, Risk
from lazyckpt.model import ROOT, Config, Model
from lazyckpt.model.text import (
    ADDED_TOKENS,
    GENERATION_CONFIG,
    NAMED_TEMPLATES,
    SPECIAL_TOKENS_MAP,
    STOP_KEY,
    TEMPLATE,
    TEMPLATES,
    TOKENIZER_CONFIG,
    TOKENIZER_JSON,
    VOCABULARIES,
    TextInterface,
    as_ids,
    same_content,
)
from lazyckpt.storage.jsonfile import json_source, read_object
from lazyckpt.storage.source import ByteSource, MemorySource


@dataclass
class Adoption:
    """A model's config and tokenizer files, while those of an adapter or another checkpoint are copied over them."""

    base: Model
    files: dict[str, ByteSource]
    config: Config | None
    giver: str
    """What messages call it, such as `the adapter`."""
    left_behind: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    hazards: list[Hazard] = field(default_factory=list)

    @property
    def model(self) -> Model:
        model = self.base.with_components({ROOT: self.base.root.with_config(self.config)})
        return replace(model, files=self.files, left_behind={**model.left_behind, **self.left_behind})

    @property
    def has_transformers_config(self) -> bool:
        return self.config is not None and self.base.root.config_name == "config.json"

    def mismatch(self, cause: str) -> None:
        self.hazards.append(Hazard(Risk.TOKENIZER_MISMATCH, cause))

    def leave_behind(self, names: list[str], reason: str) -> None:
        for name in names:
            if self.files.pop(name, None):
                self.left_behind[name] = reason


def adopt(
    model: Model,
    files: Mapping[str, ByteSource],
    giver: str,
    *,
    resized: bool = False,
    needs_padding: bool = False,
) -> Adoption:
    """Gives a model the tokenizer files of an adapter or a training run, and fixes its own files that conflict.

    `needs_padding` says that the model has a new task head, which finds a text's last token by the padding's id.
    """
    old = TextInterface(model.files)
    given = TextInterface(files)
    adoption = Adoption(model, {**model.files, **files}, model.root.config, giver)
    if resized and files.keys().isdisjoint(VOCABULARIES):
        adoption.mismatch(f"The vocabulary was resized, but no tokenizer lies beside {giver}. Copy in the right one.")
    if not files:
        return adoption
    adoption.leave_behind(_outdated_lists(old, given, resized=resized), "it lists the tokens of the base's tokenizer")
    if old.files.keys() & {*TEMPLATES, TOKENIZER_CONFIG}:
        _settle_template(adoption, old, given)
    new = TextInterface(dict(adoption.files))
    end = given.special("eos_token")
    if end and end != old.special("eos_token"):
        _set_end_token(adoption, end, new.ids.get(end))
    padding = given.special("pad_token")
    if needs_padding and adoption.config and padding and padding in new.ids:
        adoption.config = with_stated_setting(adoption.config, "pad_token_id", new.ids[padding])
    size = language_setting(adoption.config, "vocab_size")
    beyond = [text for text, number in given.ids.items() if isinstance(size, int) and number >= size]
    if untrained := [text for text in beyond if text not in old.ids]:
        adoption.mismatch(
            f"The tokenizer of {giver} adds {some(untrained)}, beyond the model's {size} tokens, so a text with them "
            "will fail. Save it with its embeddings, which PEFT does with save_embedding_layers=True."
        )
    return adoption


def _outdated_lists(old: TextInterface, given: TextInterface, *, resized: bool) -> list[str]:
    """Names the old tokenizer's files, such as added_tokens.json, that would override a new tokenizer's on loading."""
    vocabularies = [name for name in VOCABULARIES if name in given.files]
    outdated = []
    if vocabularies:
        outdated += [ADDED_TOKENS, SPECIAL_TOKENS_MAP]
        if resized or not all(same_content(old.files.get(name), given.files[name]) for name in vocabularies):
            outdated.append(TOKENIZER_JSON)
    elif TOKENIZER_CONFIG in given.files:
        outdated.append(SPECIAL_TOKENS_MAP)
    return [name for name in outdated if name not in given.files]


def _settle_template(adoption: Adoption, old: TextInterface, given: TextInterface) -> None:
    """Removes or writes .jinja files, so that loaders use a new tokenizer's chat template, or else the old one."""
    if not given.template and not given.has_template_file:
        if TOKENIZER_CONFIG in given.files and old.template and TEMPLATE not in old.files:
            write_template(
                adoption, old.template, f"There is no chat template with {adoption.giver}, so the base's is kept"
            )
        return
    if given.template == old.template:
        return
    templates = [name for name in old.files if name in TEMPLATES or name.startswith(NAMED_TEMPLATES)]
    outdated = [name for name in templates if name not in given.files]
    adoption.leave_behind(outdated, f"{adoption.giver} has its own chat template")
    # A processor reads only the files.
    if outdated and not given.has_template_file:
        write_template(adoption, given.template, f"The chat template of {adoption.giver} replaces the base's")


def write_template(adoption: Adoption, template: object, note: str) -> None:
    """Writes a tokenizer config's `chat_template`, one template or a list of named ones, as .jinja files."""
    entries = template if isinstance(template, list) else [{"name": "default", "template": template}]
    for entry in entries:
        name, text = (entry.get("name"), entry.get("template")) if isinstance(entry, dict) else (None, None)
        if not isinstance(text, str) or not isinstance(name, str) or not re.fullmatch(r"[\w -]+", name):
            raise RefusedError(
                f"{TOKENIZER_CONFIG}: expected chat_template to be a text, or a list of names and texts."
            )
        path = TEMPLATE if name == "default" else f"{NAMED_TEMPLATES}{name}.jinja"
        adoption.files[path] = MemorySource(text.encode(errors="replace"), path)
        adoption.left_behind.pop(path, None)
    adoption.notes.append(f"{note}, as {TEMPLATE}.")


def _set_end_token(adoption: Adoption, text: str, number: int | None) -> None:
    """Writes a new tokenizer's EOS token id into config.json and generation_config.json, so generation stops at it."""
    if not adoption.has_transformers_config:
        return
    if number is None:
        adoption.mismatch(
            f"The end token of {adoption.giver} is {text}, but its tokenizer lists no id for it. Unless eos_token_id "
            f"in config.json and {GENERATION_CONFIG} has that id, generation will not stop there."
        )
        return
    changed = []
    stated = [section[STOP_KEY] for section in sections(adoption.config) if STOP_KEY in section]
    if not stated or not all(number in as_ids(value) for value in stated):
        lists = [value for value in stated if isinstance(value, list)]
        ends = _leading(number, lists[0]) if lists else number
        adoption.config = with_stated_setting(adoption.config or {}, STOP_KEY, ends)
        changed.append("config.json")
    if file := adoption.files.get(GENERATION_CONFIG):
        generation = read_object(file)
        earlier = as_ids(generation.get(STOP_KEY))
        if number not in earlier:
            generation[STOP_KEY] = _leading(number, earlier)
            adoption.files[GENERATION_CONFIG] = json_source(generation, GENERATION_CONFIG)
            changed.append(GENERATION_CONFIG)
    if changed:
        adoption.notes.append(
            f"The end token {text} of {adoption.giver} is now eos_token_id {number} in {' and '.join(changed)}."
        )


def _leading(number: int, others: list[int]) -> list[int]:
    return [number, *(other for other in others if other != number)]


def add_stop_ids(adoption: Adoption, ids: Sequence[int]) -> None:
    """Adds token ids to the model's `eos_token_id`, so that generation stops at them too."""
    present = TextInterface(adoption.files, adoption.config).stop_ids
    added = [number for number in dict.fromkeys(ids) if number not in present]
    if not added or not adoption.has_transformers_config:
        return
    if file := adoption.files.get(GENERATION_CONFIG):
        adoption.files[GENERATION_CONFIG] = json_source(
            read_object(file) | {STOP_KEY: present + added}, GENERATION_CONFIG
        )
    else:
        adoption.config = with_stated_setting(adoption.config or {}, STOP_KEY, present + added)
    adoption.notes.append(f"Generation also stops at the ids {added} now.")
