"""The `tokenizer.*` keys of a GGUF, from the tokenizer's files."""

import re
import struct
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lazyckpt.containers.gguf import vocabulary as vocabularies
from lazyckpt.containers.gguf.header import Strings
from lazyckpt.containers.gguf.vocabulary import LOWEST_SCORE, SPACE, TokenTable, TokenType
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
CHAT_TEMPLATE = "tokenizer.chat_template"
SPECIAL_IDS = {
    "bos": f"{PREFIX}bos_token_id",
    "eos": f"{PREFIX}eos_token_id",
    "unk": f"{PREFIX}unknown_token_id",
    "pad": f"{PREFIX}padding_token_id",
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


def hazards_of(keys: Mapping[str, Any]) -> Iterator[Hazard]:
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
    file = text.files.get(TOKENIZER_JSON) or text.files.get("tokenizer.model")
    if file is None:
        raise RefusedError(
            "A GGUF holds its tokenizer, and this checkpoint has neither tokenizer.json nor tokenizer.model. "
            "Put the model's tokenizer files beside its weights."
        )
    if size > _MOST_TOKENS:
        raise RefusedError(f"The vocabulary has {size} tokens; the limit is {_MOST_TOKENS}.")
    try:
        read = vocabularies.from_json if TOKENIZER_JSON in text.files else vocabularies.from_sentencepiece
        tokenizer = _Tokenizer(read(file), text, size, remarks)
        keys |= tokenizer.keys(pre_tokenizer)
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, struct.error) as error:
        raise RefusedError(
            f"{file.label} and the files beside it are not a tokenizer that lazyckpt reads: {error!r:.200}."
        ) from error
    if tokenizer.vocabulary.normalizes_nfc:
        note = "llama.cpp does not normalize text to NFC, as this tokenizer does. Other forms get other ids."
        remarks.notes.append(note)
    if tokenizer.strips_as_llama_cpp_can:
        name = keys.get("general.name", "")
        if pre_tokenizers.STRIPPING_NAME.lower() not in str(name).lower():
            keys["general.name"] = f"{name} ({pre_tokenizers.STRIPPING_NAME} tokenizer)".strip()


class _Tokenizer:
    def __init__(self, vocabulary: TokenTable, text: TextInterface, size: int, remarks: Remarks) -> None:
        self.vocabulary = vocabulary
        self.remarks = remarks
        self.strips_as_llama_cpp_can = False
        self._text = text
        self._size = size
        self._settings = text.tokenizer_config
        self._add_tokens()

    def _add_tokens(self) -> None:
        vocabulary = self.vocabulary
        added = self._text.added_tokens
        added |= {token["id"]: token for token in vocabulary.added}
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
        if len(set(texts.values())) < len(texts):
            ((twice, _),) = Counter(texts.values()).most_common(1)
            raise RefusedError(f"The tokenizer has two ids for {twice!r:.60}, and llama.cpp takes only one.")
        if beyond:
            names = some(texts.pop(number) for number in beyond)
            warning = f"The embedding has no row for the added token {names}, so the GGUF leaves it out."
            self.remarks.warnings.append(warning)

    def _judge_matching(self, added: Mapping[int, Mapping[str, Any]]) -> None:
        left = [token["content"] for token in added.values() if token.get("lstrip")]
        right = [token["content"] for token in added.values() if token.get("rstrip")]
        if right and not left and set(pre_tokenizers.STRIPPING_TOKENS) <= set(self.vocabulary.texts.values()):
            self.strips_as_llama_cpp_can = True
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

    def keys(self, pre_tokenizer: str | None) -> dict[str, Any]:
        vocabulary = self.vocabulary
        numbers = range(self._size)
        keys: dict[str, Any] = {KIND: vocabulary.kind}
        keys[TOKENS] = Strings.of(vocabulary.texts.get(number, f"[PAD{number}]") for number in numbers)
        keys[TYPES] = np.array([self._type(number) for number in numbers], np.int32)
        if vocabulary.kind == pre_tokenizers.SENTENCEPIECE:
            keys[PRE_TOKENIZER] = "default"
            keys[SCORES] = np.array([vocabulary.scores.get(number, LOWEST_SCORE) for number in numbers], np.float32)
            keys[ADDS_SPACE] = np.bool_(vocabulary.adds_space and self._settings.get("add_prefix_space") is not False)
        elif vocabulary.pre_tokenizer or pre_tokenizer:
            keys[PRE_TOKENIZER] = vocabulary.pre_tokenizer.names[0] if vocabulary.pre_tokenizer else pre_tokenizer
            keys[MERGES] = vocabulary.merges
        else:
            raise RefusedError(
                "tokenizer.json splits text by rules for which lazyckpt knows no name in llama.cpp. With a wrong name "
                "the file would load, and give other ids. If you know the name, pass pre_tokenizer (--pre-tokenizer)."
            )
        return keys | self._special_keys() | self._chat_keys()

    def _type(self, number: int) -> TokenType:
        if number not in self.vocabulary.texts:
            return TokenType.UNUSED
        return self.vocabulary.types.get(number, TokenType.NORMAL)

    def _known(self, numbers: object) -> list[int]:
        return [number for number in as_ids(numbers) if number in self.vocabulary.texts]

    def _special_id(self, role: str) -> int | None:
        key = f"{role}_token"
        # Beside `added_tokens_decoder`, transformers does not read special_tokens_map.json, so a null stands.
        is_null = "added_tokens_decoder" in self._settings and key in self._settings and not self._settings[key]
        text = None if is_null else self._text.special(key)
        named = [number for number, other in self.vocabulary.texts.items() if other == text] if text else []
        return next(iter(named or self._known(self._text.configured_ids(key))), None)

    def _special_keys(self) -> dict[str, Any]:
        ids = {role: self._special_id(role) for role in SPECIAL_IDS}
        stops = self._known(ids["eos"])
        keys: dict[str, Any] = {}
        template = self.vocabulary.template
        for side, role in enumerate(("bos", "eos")):
            if template is None:
                # SentencePiece itself does not say, and the models that use it alone start with one.
                is_usual = role == "bos" and TOKENIZER_JSON not in self._text.files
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
        keys |= {SPECIAL_IDS[role]: np.uint32(number) for role, number in ids.items() if number is not None}

        stops += self._known(self._text.all_stop_ids)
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

    def _chat_keys(self) -> dict[str, Any]:
        templates = self._text.templates
        if not all(isinstance(template, str) for template in templates.values()):
            raise TypeError("a chat template is not text")
        keys: dict[str, Any] = {CHAT_TEMPLATE: templates.pop("default")} if "default" in templates else {}
        named = {re.sub(r"[^A-Za-z0-9]", "_", name): template for name, template in templates.items()}
        if named:
            keys[f"{CHAT_TEMPLATE}s"] = Strings.of(named)
        return keys | {f"{CHAT_TEMPLATE}.{name}": template for name, template in named.items()}
