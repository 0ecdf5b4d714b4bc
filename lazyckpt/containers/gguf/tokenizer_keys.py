"""The `tokenizer.*` keys of a GGUF, from the tokenizer's files."""

import re
import struct
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lazyckpt.containers.gguf.chat_templates import template_keys
from lazyckpt.containers.gguf.header import Strings
from lazyckpt.containers.gguf.vocabulary import (
    CONTINUATION,
    LOWEST_SCORE,
    SPACE,
    TokenType,
    is_character_map,
    merges_give_every_token,
)
from lazyckpt.containers.gguf.vocabulary_files import read_vocabulary, vocabulary_path
from lazyckpt.errors import RefusedError, some
from lazyckpt.hazards import Hazard, Risk
from lazyckpt.model.text import TOKENIZER_JSON, TextInterface, as_ids
from lazyckpt.namings.gguf import pre_tokenizers

PREFIX = "tokenizer.ggml."
KIND = f"{PREFIX}model"
PRE_TOKENIZER = f"{PREFIX}pre"
TOKENS = f"{PREFIX}tokens"
TYPES = f"{PREFIX}token_type"
MERGES = f"{PREFIX}merges"
SCORES = f"{PREFIX}scores"
ADDS_SPACE = f"{PREFIX}add_space_prefix"
JOINS_SPACES = f"{PREFIX}remove_extra_whitespaces"
CHARACTER_MAP = f"{PREFIX}precompiled_charsmap"
LOWERCASES = f"{PREFIX}normalizer.lowercase"
STRIPS_ACCENTS = f"{PREFIX}normalizer.strip_accents"
SUPPRESSED = f"{PREFIX}suppress_tokens"
SPECIAL_IDS = {
    "bos": f"{PREFIX}bos_token_id",
    "eos": f"{PREFIX}eos_token_id",
    "unk": f"{PREFIX}unknown_token_id",
    "pad": f"{PREFIX}padding_token_id",
    "sep": f"{PREFIX}seperator_token_id",
    "mask": f"{PREFIX}mask_token_id",
}
FURTHER_STOPS = (f"{PREFIX}eot_token_id", f"{PREFIX}eom_token_id")

_CONTROL_SHAPE = re.compile(r"<\|.*\|>|<\uff5c.*\uff5c>", re.DOTALL)
_MOST_TOKENS = 4_000_000


def set_pre_tokenizer(keys: dict[str, Any], name: object) -> None:
    """Sets the pre-tokenizer that the user named. It is not checked here: llama.cpp refuses an unknown one."""
    if not isinstance(name, str) or not re.fullmatch(r"[\w.-]{1,64}", name, re.ASCII):
        raise RefusedError(f"pre_tokenizer: expected one of llama.cpp's names, such as llama-bpe, found {name!r}.")
    if not isinstance(keys.get(KIND), str) or keys[KIND] != pre_tokenizers.BYTE_LEVEL:
        raise RefusedError("Only a byte-level BPE tokenizer has a pre_tokenizer. Leave it out (--pre-tokenizer).")
    keys[PRE_TOKENIZER] = name


@dataclass(kw_only=True)
class Remarks:
    """The notes, warnings and hazards for the user that are collected while a model is converted to GGUF."""

    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    hazards: list[Hazard] = field(default_factory=list)

    def mismatch(self, cause: str, remedy: str) -> None:
        self.hazards.append(Hazard(Risk.TOKENIZER_MISMATCH, cause, remedy))


def tokenizer_hazards(keys: Mapping[str, Any]) -> Iterator[Hazard]:
    """Yields a hazard if a GGUF's metadata lacks a tokenizer or a pre-tokenizer name, as older files may."""
    if KIND not in keys:
        remedy = "Convert the original model, with its tokenizer files beside its weights."
        yield Hazard(Risk.UNLOADABLE, "The GGUF has no tokenizer, which llama.cpp needs.", remedy)
    if MERGES in keys and PRE_TOKENIZER not in keys:
        cause = "The GGUF names no pre-tokenizer, so llama.cpp gives other ids."
        yield Hazard(Risk.TOKENIZER_MISMATCH, cause, "Save it with pre_tokenizer (--pre-tokenizer).")


def add_tokenizer(
    keys: dict[str, Any], text: TextInterface, size: int, pre_tokenizer: str | None, remarks: Remarks
) -> None:
    """Adds the `tokenizer.*` metadata to a GGUF's `keys`, for an embedding matrix of `size` rows."""
    file = text.files[vocabulary_path(text)]
    if size > _MOST_TOKENS:
        raise RefusedError(f"The vocabulary has {size} tokens; the limit is {_MOST_TOKENS}.")
    try:
        tokenizer = _Tokenizer(text, size, str(keys.get("general.architecture")), remarks)
        keys |= tokenizer.keys(pre_tokenizer)
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, struct.error) as error:
        raise RefusedError(
            f"{file.label} and the files beside it are not a tokenizer that lazyckpt reads: {error!r:.200}."
        ) from error
    name = keys.get("general.name", "")
    if tokenizer.needed_name.lower() not in str(name).lower():
        keys["general.name"] = f"{name} ({tokenizer.needed_name} tokenizer)".strip()


def _refuse_repeated(texts: Collection[str]) -> None:
    if len(set(texts)) < len(texts):
        ((twice, _),) = Counter(texts).most_common(1)
        raise RefusedError(f"The tokenizer has two ids for {twice!r:.60}, and llama.cpp takes only one.")


class _Tokenizer:
    def __init__(self, text: TextInterface, size: int, architecture: str, remarks: Remarks) -> None:
        self.vocabulary, self._class = read_vocabulary(text, remarks.notes.append)
        self.remarks = remarks
        self.needed_name = ""
        """What `general.name` must hold for llama.cpp to drop the spaces that this tokenizer drops."""
        self._needed_rules: str | None = None
        self._text = text
        self._size = size
        self._architecture = architecture
        self._settings = text.tokenizer_config
        self._add_tokens()

    def _add_tokens(self) -> None:
        vocabulary = self.vocabulary
        added = self._text.added_tokens
        added |= {token["id"]: token for token in vocabulary.added}
        named = {*map(self._special_text, (*SPECIAL_IDS, "cls")), *self._text.extra_specials}
        for number, text in vocabulary.texts.items():
            if text in named and number not in added:
                added[number] = {"content": text, "special": True}
        for number, token in added.items():
            text = token["content"]
            if vocabulary.types.get(number) is TokenType.UNKNOWN:
                continue
            if token.get("special") or _CONTROL_SHAPE.fullmatch(text):
                vocabulary.types[number] = TokenType.CONTROL
            elif not (SPACE in text and number in vocabulary.scores and vocabulary.added):  # Merges give that one.
                vocabulary.types[number] = TokenType.USER_DEFINED
            vocabulary.texts[number] = text
        if vocabulary.kind == pre_tokenizers.SENTENCEPIECE:
            for number, kind in vocabulary.types.items():
                if kind is TokenType.USER_DEFINED:  # llama.cpp looks for these before it marks the spaces.
                    vocabulary.texts[number] = vocabulary.texts[number].replace(SPACE, " ")
        if self._class and self._class.ends:
            before, after = (self._known(self._special_id(role) if role else None) for role in self._class.ends)
            vocabulary.template = before, after
        self._refuse_misnumbered(added)
        self._judge_matching(added)

    def _refuse_misnumbered(self, added: Mapping[int, Any]) -> None:
        texts = self.vocabulary.texts
        if odd := [f"{text!r:.40}" for number, text in texts.items() if type(number) is not int or number < 0]:
            raise RefusedError(f"The tokenizer's id for {some(odd)} is not a whole number from 0 up.")
        beyond = [number for number in texts if number >= self._size]
        if any(number not in added for number in beyond):
            raise RefusedError(
                f"The tokenizer has ids up to {max(texts)}, but the embedding has {self._size} rows. "
                "Is it this model's tokenizer?"
            )
        _refuse_repeated(texts.values())
        if beyond:
            names = some(texts.pop(number) for number in beyond)
            warning = f"The embedding has no row for the added token {names}, so the GGUF leaves it out."
            self.remarks.warnings.append(warning)

    def _judge_matching(self, added: Mapping[int, Mapping[str, Any]]) -> None:
        left = [token["content"] for token in added.values() if token.get("lstrip")]
        right = [token["content"] for token in added.values() if token.get("rstrip")]
        vocabulary = self.vocabulary
        is_encoder = vocabulary.template is not None and all(vocabulary.template)
        rules = vocabulary.pre_tokenizer
        if vocabulary.joins_spaces:  # Spaces beside a token count for nothing anyway.
            left = right = []
        if right and not left and set(pre_tokenizers.STRIPPING_TOKENS) <= set(vocabulary.texts.values()):
            self.needed_name = pre_tokenizers.STRIPPING_NAME
        elif (left, right) == (["[MASK]"], []):
            self.needed_name = pre_tokenizers.MASK_STRIPPING_NAME
        elif (
            (left, right) == (["<mask>"], []) and is_encoder and rules and rules.expressions == (pre_tokenizers.WORDS,)
        ):
            self._needed_rules = pre_tokenizers.MASK_STRIPPING_RULES[0]
        elif left or right:
            self.remarks.mismatch(
                f"llama.cpp keeps the spaces beside {some(dict.fromkeys(left + right))}, which this tokenizer drops. "
                "Text with spaces there gets other ids.",
                "If your prompts have none there, that is harmless.",
            )
        if words := some(token["content"] for token in added.values() if token.get("single_word")):
            self.remarks.mismatch(
                f"llama.cpp finds {words} within words too, where this tokenizer takes it only as a whole word.",
                "If no word of your prompts holds it, that is harmless.",
            )

        plain = (token for token in added.values() if token.get("normalized", not token.get("special")))
        if vocabulary.lowercases and (words := some(token["content"] for token in plain if not token.get("special"))):
            self.remarks.mismatch(
                f"llama.cpp finds the added token {words} only as it is spelled, and this tokenizer in capitals too.",
                "If you turn your texts to lower case first, that is harmless.",
            )

    def keys(self, pre_tokenizer: str | None) -> dict[str, Any]:
        vocabulary = self.vocabulary
        special = self._special_keys()
        if self._suits_character_bpe(special):
            vocabulary.kind = pre_tokenizers.CHARACTER_BPE
        for number in (number for number, kind in vocabulary.types.items() if kind is TokenType.CONTROL):
            if vocabulary.texts.get(number) in pre_tokenizers.SHOWN_TOKENS:
                vocabulary.types[number] = TokenType.USER_DEFINED
        numbers = range(self._size)
        keys: dict[str, Any] = {KIND: vocabulary.kind}
        keys[TOKENS] = Strings.of(map(self._spelled, numbers))
        keys[TYPES] = np.array([self._type(number) for number in numbers], np.int32)
        if vocabulary.kind == pre_tokenizers.BYTE_LEVEL:
            keys[PRE_TOKENIZER] = pre_tokenizer or self._pre_tokenizer()
        elif vocabulary.kind == pre_tokenizers.WORDPIECE:
            keys |= self._wordpiece_keys(keys[TOKENS], special)
        else:
            keys[PRE_TOKENIZER] = vocabulary.kind if vocabulary.kind == pre_tokenizers.CHARACTER_BPE else "default"
            keys[SCORES] = np.array([vocabulary.scores.get(number, LOWEST_SCORE) for number in numbers], np.float32)
            keys[ADDS_SPACE] = np.bool_(vocabulary.adds_space and self._settings.get("add_prefix_space") is not False)
        if vocabulary.kind == pre_tokenizers.UNIGRAM:
            keys |= self._unigram_keys()
        if vocabulary.merges and vocabulary.kind != pre_tokenizers.SENTENCEPIECE:
            keys[MERGES] = Strings.of(map(" ".join, vocabulary.merges()))
        self._note_differences()
        if suppressed := self._known(self._text.generation_config.get("suppress_tokens")):
            keys[SUPPRESSED] = np.array(suppressed, np.int32)
        return keys | special | template_keys(self._text)

    def _note_differences(self) -> None:
        vocabulary = self.vocabulary
        if vocabulary.normalizes_nfc:
            note = "llama.cpp does not normalize text to NFC, as this tokenizer does. Other forms get other ids."
            self.remarks.notes.append(note)
        stops = pre_tokenizers.stops_among(vocabulary.texts.values())
        normal = (text for number, text in vocabulary.texts.items() if text in stops and number not in vocabulary.types)
        if vocabulary.kind != pre_tokenizers.WORDPIECE and (listed := some(normal)):
            self.remarks.notes.append(
                f"llama.cpp takes {listed} as a special token that stops, and this model as text."
            )

    def _suits_character_bpe(self, special: Mapping[str, Any]) -> bool:
        """Whether to write Gemma 4's kind, with which llama.cpp splits at newlines and always adds the start token."""
        vocabulary = self.vocabulary
        return (
            self._architecture.startswith(pre_tokenizers.CHARACTER_BPE)
            and vocabulary.kind == pre_tokenizers.SENTENCEPIECE
            and vocabulary.merges is not None
            and not vocabulary.adds_space
            and bool(special[f"{PREFIX}add_bos_token"])
            and not any("\n" in text and text.strip("\n") for text in vocabulary.texts.values())
        )

    def _pre_tokenizer(self) -> str:
        vocabulary = self.vocabulary
        rules = vocabulary.pre_tokenizer
        differs = rules is not None and {rules.ignores_merges, vocabulary.ignores_merges} == {True, False}
        if rules is None or (differs and not merges_give_every_token(vocabulary)):
            raise RefusedError(
                "The tokenizer splits text by rules that its files do not state, or for which lazyckpt knows no name "
                "in llama.cpp. With a wrong name the file would load, and give other ids. If you know the name, pass "
                "pre_tokenizer (--pre-tokenizer)."
            )
        if rules.difference:
            self.remarks.notes.append(f"In llama.cpp, this tokenizer can give other ids for {rules.difference}.")
        return self._needed_rules or rules.names[0]

    def _wordpiece_keys(self, tokens: Strings, special: Mapping[str, Any]) -> dict[str, Any]:
        vocabulary = self.vocabulary
        if not (special[f"{PREFIX}add_bos_token"] and special[f"{PREFIX}add_eos_token"]):
            raise RefusedError("llama.cpp puts a token at each end of a WordPiece text, and this tokenizer does not.")
        if SPECIAL_IDS["unk"] not in special:
            raise RefusedError("This WordPiece vocabulary lacks its unknown token, which llama.cpp needs.")
        _refuse_repeated(list(tokens))
        if vocabulary.strips_accents:
            note = "llama.cpp strips accents otherwise than this tokenizer, so Korean and Indic text gets other ids."
            self.remarks.notes.append(note)
        if not (vocabulary.lowercases and vocabulary.strips_accents):
            note = f"Older releases of llama.cpp ignore {LOWERCASES}: they drop this tokenizer's capitals and accents."
            self.remarks.notes.append(note)
        flags = {LOWERCASES: vocabulary.lowercases, STRIPS_ACCENTS: vocabulary.strips_accents}
        return {PRE_TOKENIZER: "default", **{key: np.bool_(flag) for key, flag in flags.items()}}

    def _unigram_keys(self) -> dict[str, Any]:
        vocabulary = self.vocabulary
        if vocabulary.joins_spaces and not vocabulary.adds_space:
            self.remarks.mismatch(
                "llama.cpp puts a space before the first word wherever it joins spaces, and this tokenizer does not.",
                "Set add_prefix_space in tokenizer_config.json, if the model was trained so.",
            )
        keys: dict[str, Any] = {JOINS_SPACES: np.bool_(vocabulary.joins_spaces)}
        if vocabulary.character_map:
            if not is_character_map(vocabulary.character_map):
                raise ValueError("the precompiled character map is damaged")
            keys[CHARACTER_MAP] = np.frombuffer(vocabulary.character_map, np.uint8)
        return keys

    def _spelled(self, number: int) -> str:
        """A token as a GGUF has it. For WordPiece, it marks the tokens that start a word and not those that go on."""
        text = self.vocabulary.texts.get(number)
        if text is None:
            return f"[PAD{number}]"
        if self.vocabulary.kind != pre_tokenizers.WORDPIECE or number in self.vocabulary.types:
            return text
        return (
            text.removeprefix(CONTINUATION) if text.startswith(CONTINUATION) and text != CONTINUATION else SPACE + text
        )

    def _type(self, number: int) -> TokenType:
        if number not in self.vocabulary.texts:
            return TokenType.UNUSED
        return self.vocabulary.types.get(number, TokenType.NORMAL)

    def _known(self, numbers: object) -> list[int]:
        return [number for number in as_ids(numbers) if number in self.vocabulary.texts]

    def _special_text(self, role: str) -> str | None:
        key = f"{role}_token"
        # Beside `added_tokens_decoder`, transformers does not read special_tokens_map.json, so a null stands.
        if "added_tokens_decoder" in self._settings and key in self._settings and not self._settings[key]:
            return None
        has_default = self._class is not None and key not in self._settings
        return self._text.special(key) or (self._class.special.get(role) if self._class and has_default else None)

    def _special_id(self, role: str) -> int | None:
        vocabulary = self.vocabulary
        text = self._special_text(role)
        named = [number for number, other in vocabulary.texts.items() if other == text] if text else []
        if role == "unk" and vocabulary.kind in (pre_tokenizers.WORDPIECE, pre_tokenizers.UNIGRAM):
            named = self._known([n for n, kind in vocabulary.types.items() if kind is TokenType.UNKNOWN]) or named
        return next(iter(named or self._known(self._text.configured_ids(f"{role}_token"))), None)

    def _special_keys(self) -> dict[str, Any]:
        ids = {role: self._special_id(role) for role in SPECIAL_IDS}
        stops = self._known(ids["eos"]) + self._known(self._text.all_stop_ids)
        ids["eos"] = next(iter(stops), None)  # Without one, llama.cpp would stop at a token of its own choice.
        keys: dict[str, Any] = {}
        template = self.vocabulary.template
        for side, role in enumerate(("bos", "eos")):
            if template is None:
                # SentencePiece itself does not say, and the models that use it alone start with one.
                is_alone = TOKENIZER_JSON not in self._text.files
                is_usual = role == "bos" and is_alone and self.vocabulary.kind == pre_tokenizers.SENTENCEPIECE
                adds = self._settings.get(f"add_{role}_token", is_usual) is True and ids[role] is not None
            elif adds := bool(self._known(template[side])):
                ids[role] = self._known(template[side])[0]
                if len(template[side]) > 1:
                    self.remarks.mismatch(
                        "llama.cpp adds at most one token at each end of a text, and this model more.",
                        "You would have to write the others into each prompt.",
                    )
            elif role == "eos" and self._settings.get("add_eos_token") is True:
                self.remarks.mismatch(
                    "tokenizer_config.json has add_eos_token, but tokenizer.json adds no end token. Releases of "
                    "transformers differ in which they follow, and the GGUF follows tokenizer.json.",
                    "Make the two files agree.",
                )
            keys[f"{PREFIX}add_{role}_token"] = np.bool_(adds)
        if not keys[f"{PREFIX}add_eos_token"]:  # llama.cpp uses these two only with encoders.
            ids["sep"] = ids["mask"] = None
        elif self.vocabulary.kind == pre_tokenizers.WORDPIECE:
            ids["sep"] = ids["eos"]
        keys |= {SPECIAL_IDS[role]: np.uint32(number) for role, number in ids.items() if number is not None}

        for number in stops:  # llama.cpp would print it at the end of each answer.
            if self.vocabulary.types.get(number) is TokenType.USER_DEFINED:
                self.vocabulary.types[number] = TokenType.CONTROL
        further = [number for number in dict.fromkeys(stops) if number != ids["eos"]]
        return keys | dict(zip(FURTHER_STOPS, map(np.uint32, self._stops_to_state(further)), strict=False))

    def _stops_to_state(self, further: list[int]) -> list[int]:
        """Orders extra stop tokens for GGUF's EOT and EOM keys: first those that llama.cpp would otherwise miss."""
        if len(further) <= len(FURTHER_STOPS):
            return further
        texts = self.vocabulary.texts
        by_text = pre_tokenizers.stops_among(texts.values())
        ordered = sorted(further, key=lambda number: texts[number] in by_text)
        spare = (texts[number] for number in ordered[len(FURTHER_STOPS) :])
        if lost := some(repr(text) for text in spare if text not in by_text):
            self.remarks.mismatch(
                f"A GGUF names at most three stop tokens, so llama.cpp would generate past {lost}.",
                "List fewer as eos_token_id in generation_config.json and config.json.",
            )
        return ordered
