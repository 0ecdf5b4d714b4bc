"""Gives a merged model the tokenizer, chat template and end token that its adapter was trained with."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from lazyckpt.architectures.configs import language_setting, sections, with_stated_setting
from lazyckpt.errors import RefusedError, some
from lazyckpt.hazards import Hazard, Risk
from lazyckpt.model import ROOT, Config, Model
from lazyckpt.storage.jsonfile import json_source, read_object
from lazyckpt.storage.sizes import MIB
from lazyckpt.storage.source import ByteSource, MemorySource

_FAST = "tokenizer.json"
_SETTINGS = "tokenizer_config.json"
_SPECIAL = "special_tokens_map.json"
_ADDED = "added_tokens.json"
_TEMPLATE = "chat_template.jinja"
_GENERATION = "generation_config.json"
_TEMPLATES = (_TEMPLATE, "chat_template.json")
_NAMED_TEMPLATES = "additional_chat_templates/"
_VOCABULARIES = (
    *(_FAST, "vocab.json", "vocab.txt", "tekken.json"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "spm.model", "tiktoken.model"),
)
USUAL_FILES = (*_VOCABULARIES, *_TEMPLATES, _SETTINGS, _SPECIAL, _ADDED, _GENERATION, "merges.txt")
OTHER_FILES = re.compile(rf"{_NAMED_TEMPLATES}[^/]+\.jinja|tokenizer\.model\.v\w+|tokenization_\w+\.py|[^/]+\.tiktoken")

_ADDED_TOKENS = re.compile(r'"added_tokens"\s*:\s*(?=\[)')
_MOST_READ = 4 * MIB  # Of a tokenizer.json, whose added tokens come first, or of a template.


class _Tokenizer:
    """The tokenizer that some files make up. Each is read only when it is asked about."""

    def __init__(self, files: Mapping[str, ByteSource]) -> None:
        self.files = files

    def _object(self, name: str) -> dict[str, Any]:
        return read_object(self.files[name]) if name in self.files else {}

    @cached_property
    def _settings(self) -> dict[str, Any]:
        return self._object(_SETTINGS)

    def special(self, role: str) -> str | None:
        """The text of a token such as `eos_token`."""
        token = self._settings.get(role) or self._object(_SPECIAL).get(role)
        text = token.get("content") if isinstance(token, dict) else token
        return text if isinstance(text, str) else None

    @property
    def has_template_file(self) -> bool:
        return any(name in self.files for name in _TEMPLATES)

    @cached_property
    def template(self) -> object:
        """The chat template: that of the file, which wins, or else whatever the settings hold."""
        if file := self.files.get(_TEMPLATE):
            return _start_of(file)
        return self._settings.get("chat_template")

    @cached_property
    def ids(self) -> dict[str, int]:
        """The id of each added token. Special tokens are among them."""
        ids = self._object(_ADDED)
        decoder = self._settings.get("added_tokens_decoder")
        for number, token in decoder.items() if isinstance(decoder, dict) else ():
            if isinstance(token, dict) and re.fullmatch(r"[0-9]{1,9}", number):
                ids[str(token.get("content"))] = int(number)
        for token in self._listed_tokens():
            if isinstance(token, dict):
                ids[str(token.get("content"))] = token.get("id")
        return {text: number for text, number in ids.items() if type(number) is int}

    def _listed_tokens(self) -> list[Any]:
        """Parsing the whole of a large tokenizer.json would take more memory than the least cap has."""
        text = _start_of(self.files[_FAST]) if _FAST in self.files else ""
        found = _ADDED_TOKENS.search(text)
        try:
            return json.JSONDecoder().raw_decode(text, found.end())[0] if found else []
        except (ValueError, RecursionError):  # An id that is needed and not found is warned of.
            return []


def _start_of(file: ByteSource) -> str:
    return file.read(0, min(file.size, _MOST_READ)).decode("utf-8-sig", errors="replace")


@dataclass
class Adoption:
    """The side files and the config of a model, on their way to those of its adapter."""

    base: Model
    files: dict[str, ByteSource]
    config: Config | None
    left_behind: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    hazards: list[Hazard] = field(default_factory=list)

    @property
    def model(self) -> Model:
        model = self.base.with_components({ROOT: self.base.root.with_config(self.config)})
        return replace(model, files=self.files, left_behind={**model.left_behind, **self.left_behind})

    def mismatch(self, cause: str) -> None:
        self.hazards.append(Hazard(Risk.TOKENIZER_MISMATCH, cause))

    def leave_behind(self, names: list[str], reason: str) -> None:
        for name in names:
            if self.files.pop(name, None):
                self.left_behind[name] = reason


def adopt(model: Model, files: Mapping[str, ByteSource], resized: bool, needs_padding: bool) -> Adoption:
    """Lays the adapter's `files` over the model's, and removes or mends whatever would overrule them.

    `needs_padding` says that the model has a new task head, which finds a text's last token by the padding's id.
    """
    old = _Tokenizer(model.files)
    given = _Tokenizer(files)
    adoption = Adoption(model, {**model.files, **files}, model.root.config)
    if resized and files.keys().isdisjoint(_VOCABULARIES):
        adoption.mismatch(
            "The vocabulary was resized, but no tokenizer lies beside the adapter. Copy in the right one."
        )
    if not files:
        return adoption
    adoption.leave_behind(_outdated_lists(old, given, resized), "it lists the tokens of the base's tokenizer")
    if old.files.keys() & {*_TEMPLATES, _SETTINGS}:
        _settle_template(adoption, old, given)
    new = _Tokenizer(dict(adoption.files))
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
            f"The adapter's tokenizer adds {some(untrained)}, beyond the model's {size} tokens, so a text with them "
            "will fail. Save the adapter with save_embedding_layers=True."
        )
    return adoption


def _outdated_lists(old: _Tokenizer, given: _Tokenizer, resized: bool) -> list[str]:
    """The base's lists of tokens that the adapter has no counterpart of, and that a loader would prefer."""
    vocabularies = [name for name in _VOCABULARIES if name in given.files]
    outdated = []
    if vocabularies:
        outdated += [_ADDED, _SPECIAL]
        if resized or not all(_same_content(old.files.get(name), given.files[name]) for name in vocabularies):
            outdated.append(_FAST)
    elif _SETTINGS in given.files:
        outdated.append(_SPECIAL)
    return [name for name in outdated if name not in given.files]


def _same_content(first: ByteSource | None, second: ByteSource) -> bool:
    if first is None or first.size != second.size:
        return False
    spans = ((start, min(MIB, first.size - start)) for start in range(0, first.size, MIB))
    return all(first.read(*span) == second.read(*span) for span in spans)


def _settle_template(adoption: Adoption, old: _Tokenizer, given: _Tokenizer) -> None:
    """A template may lie in the settings or in a file, and a file wins, whichever side it comes from."""
    if not given.template and not given.has_template_file:
        if _SETTINGS in given.files and old.template and _TEMPLATE not in old.files:
            _write_template(adoption, old.template, "The adapter has no chat template, so the base's is kept")
        return
    if given.template == old.template:
        return
    templates = [name for name in old.files if name in _TEMPLATES or name.startswith(_NAMED_TEMPLATES)]
    outdated = [name for name in templates if name not in given.files]
    adoption.leave_behind(outdated, "the adapter has its own chat template")
    # A processor reads only the files.
    if outdated and not given.has_template_file:
        _write_template(adoption, given.template, "The adapter's chat template replaces the base's")


def _write_template(adoption: Adoption, template: object, note: str) -> None:
    """Stores what was a tokenizer's setting as files. It is one template, or a list of named ones."""
    entries = template if isinstance(template, list) else [{"name": "default", "template": template}]
    for entry in entries:
        name, text = (entry.get("name"), entry.get("template")) if isinstance(entry, dict) else (None, None)
        if not isinstance(text, str) or not isinstance(name, str) or not re.fullmatch(r"[\w -]+", name):
            raise RefusedError(f"{_SETTINGS}: expected chat_template to be a text, or a list of names and texts.")
        path = _TEMPLATE if name == "default" else f"{_NAMED_TEMPLATES}{name}.jinja"
        adoption.files[path] = MemorySource(text.encode(errors="replace"), path)
        adoption.left_behind.pop(path, None)
    adoption.notes.append(f"{note}, as {_TEMPLATE}.")


def _set_end_token(adoption: Adoption, text: str, number: int | None) -> None:
    """Generation stops by the configs, and not by the tokenizer. They change as transformers' Trainer changes them."""
    if adoption.config is None or adoption.base.root.config_name != "config.json":
        return
    if number is None:
        adoption.mismatch(
            f"The adapter's end token is {text}, but its tokenizer lists no id for it. Unless eos_token_id in "
            f"config.json and {_GENERATION} has that id, generation will not stop there."
        )
        return
    changed = []
    stated = [section["eos_token_id"] for section in sections(adoption.config) if "eos_token_id" in section]
    if not stated or not all(number in _as_list(value) for value in stated):
        lists = [value for value in stated if isinstance(value, list)]
        ends = _leading(number, lists[0]) if lists else number
        adoption.config = with_stated_setting(adoption.config, "eos_token_id", ends)
        changed.append("config.json")
    if file := adoption.files.get(_GENERATION):
        generation = read_object(file)
        earlier = _as_list(generation.get("eos_token_id"))
        if number not in earlier:
            generation["eos_token_id"] = _leading(number, earlier)
            adoption.files[_GENERATION] = json_source(generation, _GENERATION)
            changed.append(_GENERATION)
    if changed:
        adoption.notes.append(
            f"The adapter's end token {text} is now eos_token_id {number} in {' and '.join(changed)}."
        )


def _as_list(ids: Any) -> list[Any]:
    if ids is None:
        return []
    return ids if isinstance(ids, list) else [ids]


def _leading(number: int, others: list[Any]) -> list[Any]:
    return [number, *(other for other in others if other != number)]
