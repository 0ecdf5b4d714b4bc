"""Builds the vocabulary that a recipe's `tokenizer` asks for, and finds each of its tokens in each model."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from lazyckpt.architectures.configs import Config
from lazyckpt.errors import RefusedError, some
from lazyckpt.graph.device import HostArray
from lazyckpt.model import ROOT, Model
from lazyckpt.model.text import (
    ADDED_TOKENS,
    GENERATION_CONFIG,
    TOKENIZER_CONFIG,
    TOKENIZER_JSON,
    TextInterface,
    as_ids,
    is_text_file,
)
from lazyckpt.model.vocabulary import ADDED_TOKENS_LIST, tokens_by_id, vocabulary_files
from lazyckpt.steps.adoption import Adoption, add_stop_ids, adopt
from lazyckpt.steps.merge.recipes.schema import UNION, Recipe
from lazyckpt.steps.merge.recipes.templates import with_templates
from lazyckpt.steps.token_rows import TokenRows
from lazyckpt.storage.jsonfile import json_source, read_object
from lazyckpt.storage.source import ByteSource, MemorySource

ABSENT = -1
_PLAIN_TOKEN = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": True, "special": False}


class MergedVocabulary:
    """The tokens of a merge's result: those of one model's tokenizer, and after them any that the recipe adds."""

    def __init__(self, recipe: Recipe, models: Mapping[str, Model]) -> None:
        assert recipe.tokenizer
        self._is_union = recipe.tokenizer.source == UNION
        self._models = models
        self._giver = next(iter(models)) if self._is_union else recipe.tokenizer.source
        self.tokens = _tokens_of(models[self._giver], self._giver)
        """The text of each id."""
        self.ids = {token: number for number, token in self.tokens.items()}
        self._added: dict[int, dict[str, Any]] = {}
        self._given_count = 1 + max(self.tokens)
        if self._given_count > 2 * len(self.tokens) or min(self.tokens) < 0:
            raise RefusedError(f"tokenizer: the token ids of {self._giver} do not count up from 0.")

        pairs = {label: self._matched(label) for label in recipe.merged_models}
        for token in recipe.tokenizer.tokens:
            self._add(token, {})
        # Some tokenizers end in tokens for which their model never had rows.
        used = [int(ours.max(initial=0)) for ours, _ in pairs.values()]
        known = min(self._given_count, TokenRows(models[self._giver].root).size or self._given_count)
        self.size = max(known, 1 + max([*used, *(self.ids[token] for token in recipe.tokenizer.tokens)]))
        self.rows: dict[str, HostArray] = {}
        """For each model, the row that it has for each of the result's ids, or `ABSENT`."""
        for label, (ours, theirs) in pairs.items():
            self.rows[label] = np.full(self.size, ABSENT)
            self.rows[label][ours] = theirs
        self._files = self._tokenizer_files()

    def _matched(self, label: str) -> tuple[HostArray, HostArray]:
        """The ids of the tokens that a model shares with the result: there, and in the model. A union adds the rest."""
        model = self._models[label]
        text = TextInterface(model.files)
        count = TokenRows(model.root).size
        if not count:
            raise RefusedError(f"tokenizer: found no embedding of tokens in {label}.")
        is_given = label == self._giver or not vocabulary_files(text)
        if is_given and label != self._giver and count != TokenRows(self._models[self._giver].root).size:
            raise RefusedError(f"tokenizer: {label} has no tokenizer that would tell what its {count} rows stand for.")
        tokens = self.tokens if is_given else _tokens_of(model, label)
        settings = _added_token_settings(text) if self._is_union and not is_given else {}
        ours, theirs = [], []
        for number in sorted(number for number in tokens if 0 <= number < count):
            token = tokens[number]
            if self._is_union:
                self._add(token, settings.get(token, {}))
            if token in self.ids:
                ours.append(number if self.tokens.get(number) == token else self.ids[token])
                theirs.append(number)
        return np.array(ours, np.int64), np.array(theirs, np.int64)

    def _add(self, token: str, settings: Mapping[str, Any]) -> None:
        if token not in self.ids:
            number = self.ids[token] = self._given_count + len(self._added)
            self.tokens[number] = token
            self._added[number] = {
                "content": token,
                **{key: settings.get(key, usual) for key, usual in _PLAIN_TOKEN.items()},
            }

    def id_in(self, label: str, token: str) -> int:
        """A token's id in one model's own tokenizer, or `ABSENT`."""
        if token in self.ids and self.ids[token] < self.size:
            return int(self.rows[label][self.ids[token]])
        theirs = _tokens_of(self._models[label], label)
        return next((number for number, text in theirs.items() if text == token), ABSENT)

    def _tokenizer_files(self) -> dict[str, ByteSource]:
        """The giver's tokenizer files, with the added tokens appended to each of its lists."""
        files = TextInterface(self._models[self._giver].files).files
        files.pop(GENERATION_CONFIG, None)
        if not self._added:
            return files
        file = files.get(TOKENIZER_JSON)
        data = file.read(0, file.size) if file else b""
        listed = ADDED_TOKENS_LIST.search(data)
        if listed is None:
            raise RefusedError(
                f"tokenizer: to add {some(repr(self.tokens[number]) for number in self._added)}, {self._giver} needs a "
                f"{TOKENIZER_JSON}. Name a model that has all the tokens as the source."
            )
        tokens = [*json.loads(listed[1]), *({"id": number, **token} for number, token in self._added.items())]
        pieces = data[: listed.start(1)], json.dumps(tokens).encode(), data[listed.end(1) :]
        files[TOKENIZER_JSON] = MemorySource(b"".join(pieces), TOKENIZER_JSON)
        settings = TextInterface(files).tokenizer_config
        if isinstance(settings.get("added_tokens_decoder"), dict):
            settings["added_tokens_decoder"] |= {str(number): token for number, token in self._added.items()}
            files[TOKENIZER_CONFIG] = json_source(settings, TOKENIZER_CONFIG)
        if ADDED_TOKENS in files:
            added = {token["content"]: number for number, token in self._added.items()}
            files[ADDED_TOKENS] = json_source(read_object(files[ADDED_TOKENS]) | added, ADDED_TOKENS)
        return files

    def given_to(self, label: str, model: Model) -> Model:
        """Gives one of the models this tokenizer, and renumbers the tokens that its configs name.

        In a union it keeps its chat template, so that the merge compares them. Otherwise it takes the giver's.
        """
        rows = self.rows[label]
        giver = self._models[self._giver]
        files = {path: file for path, file in model.files.items() if not is_text_file(path)}
        if GENERATION_CONFIG in model.files:
            own = read_object(model.files[GENERATION_CONFIG])
            changed = _renumbered(own, rows, TextInterface(giver.files).generation_config)
            files[GENERATION_CONFIG] = model.files[GENERATION_CONFIG]
            if changed != own:
                files[GENERATION_CONFIG] = json_source(changed, GENERATION_CONFIG)
        root = model.root.with_config(_renumbered(model.root.config or {}, rows, giver.root.config or {}))
        gone = [path for path in model.files if path not in files and path not in self._files]
        left_behind = {**model.left_behind, **dict.fromkeys(gone, f"the tokenizer is that of {self._giver}")}
        result = replace(model, components={**model.components, ROOT: root}, files=files, left_behind=left_behind)
        own_text, given = TextInterface(model.files), TextInterface(self._files)
        if own_text.special("eos_token") == given.special("eos_token"):
            adoption = Adoption(result, files | self._files, root.config, self._giver)
        else:
            adoption = adopt(result, self._files, self._giver)
        texts = TextInterface(files, root.config), TextInterface(giver.files, giver.root.config)
        add_stop_ids(adoption, [number for text in texts for number in text.stop_ids])
        result = replace(adoption.model, hazards=(*model.hazards, *adoption.hazards))
        if self._is_union and own_text.templates and own_text.templates != given.templates:
            return with_templates(result, own_text.templates)
        return result


def _tokens_of(model: Model, label: str) -> dict[int, str]:
    text = TextInterface(model.files)
    for name in vocabulary_files(text):
        return tokens_by_id(text, name)
    raise RefusedError(f"tokenizer: {label} has no tokenizer. Add its files, or name another source.")


def _added_token_settings(text: TextInterface) -> dict[str, Mapping[str, Any]]:
    """What a tokenizer states of each added token, such as whether it is special."""
    decoder = text.tokenizer_config.get("added_tokens_decoder")
    entries = [*text.listed_tokens(), *(decoder.values() if isinstance(decoder, dict) else ())]
    return {str(entry.get("content")): entry for entry in entries if isinstance(entry, dict)}


def _renumbered(config: Config, rows: HostArray, fallback: Config) -> dict[str, Any]:
    """A config with its token ids changed to the new vocabulary's. One that is lost gets its value in `fallback`."""
    changed = dict(config)
    for key, value in config.items():
        if key.endswith("_config") and isinstance(value, dict):
            theirs = fallback.get(key)
            changed[key] = _renumbered(value, rows, theirs if isinstance(theirs, dict) else {})
        elif key.endswith(("token_id", "token_index", "suppress_tokens")) and as_ids(value) and min(as_ids(value)) >= 0:
            ids = [int(new) for old in as_ids(value) for new in np.flatnonzero(rows == old)[:1]]
            changed[key] = (ids if isinstance(value, list) else ids[0]) if ids else fallback.get(key)
    return changed
