"""A tokenizer's vocabulary and rules in llama.cpp's terms, and how they follow from the steps of a `tokenizer.json`."""

import base64
import itertools
import json
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from lazyckpt.errors import RefusedError
from lazyckpt.namings.gguf import pre_tokenizers

SPACE = "\u2581"
"""How SentencePiece writes a space."""
BYTE_TOKENS = tuple(f"<0x{byte:02X}>" for byte in range(256))
LOWEST_SCORE = -1e9
TO_SPACE = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
CONTINUATION = "##"
"""How WordPiece starts a token that continues a word."""

_LONGEST_MERGED = 256

Merges = Callable[[], Iterable[list[str]]]
"""Gives a BPE's merges in order, one at a time: half a million take over 100 MB as lists."""


class TokenType(IntEnum):
    """The kinds of token in a GGUF, with SentencePiece's numbers."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


@dataclass
class TokenTable:
    """A tokenizer's vocabulary and rules, as a GGUF needs them."""

    kind: str
    """One of `pre_tokenizers.KINDS`."""
    texts: dict[int, str]
    types: dict[int, TokenType] = field(default_factory=dict)
    """Of the tokens that are not normal."""
    added: list[Mapping[str, Any]] = field(default_factory=list)
    """As `tokenizer.json` lists them."""
    template: tuple[list[int], list[int]] | None = None
    """The tokens that come before and after every text, if the file says."""

    merges: Merges | None = None
    pre_tokenizer: pre_tokenizers.PreTokenizer | None = None
    normalizes_nfc: bool = False
    ignores_merges: bool | None = False
    """Whether a piece that is in the vocabulary is taken whole. None if either way will do."""

    scores: dict[int, float] = field(default_factory=dict)
    adds_space: bool = False
    joins_spaces: bool = False
    """Whether a run of spaces counts as one, and those at the ends of a text as none."""
    character_map: bytes = b""
    """SentencePiece's precompiled normalization."""

    lowercases: bool = False
    strips_accents: bool = False


def from_document(document: dict[str, Any], merges: Merges, label: str) -> TokenTable:
    """Interprets a parsed `tokenizer.json`. Refuses one whose steps llama.cpp lacks."""
    model = document["model"]
    normalizers = _steps(document.get("normalizer"), "normalizers")
    splitters = _steps(document.get("pre_tokenizer"), "pretokenizers")
    vocab = model.pop("vocab")
    # Older files do not state the type.
    kind = model.get("type", "Unigram" if isinstance(vocab, list) else "BPE" if "merges" in model else "WordPiece")
    if kind == "Unigram" and not model.get("byte_fallback"):
        table = _unigram(vocab, model["unk_id"], [*normalizers, *splitters], label)
    elif kind == "WordPiece" and model.get("continuing_subword_prefix") == CONTINUATION:
        table = _wordpiece(_by_id(vocab), model["unk_token"], [*normalizers, *splitters], label)
    elif kind != "BPE" or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise RefusedError(f"{label} is a {kind!s:.40} tokenizer of a kind that llama.cpp lacks.")
    elif any(step["type"] == "ByteLevel" for step in splitters):
        table = TokenTable(pre_tokenizers.BYTE_LEVEL, _by_id(vocab), merges=merges)
        table.normalizes_nfc = normalizers == [{"type": "NFC"}]
        table.ignores_merges = bool(model.get("ignore_merges"))
        if table.normalizes_nfc or not normalizers:
            expressions = [expression for step in splitters for expression in _expressions(step)]
            table.pre_tokenizer = pre_tokenizers.matching(
                expressions, ignores_merges=table.ignores_merges, normalizes_nfc=table.normalizes_nfc
            )
    else:
        table = TokenTable(pre_tokenizers.SENTENCEPIECE, _by_id(vocab), merges=merges)
        table.adds_space = _adds_space([*normalizers, *splitters], label)
        for left, right in merges():  # The earlier a merge, the higher its token's score.
            table.scores.setdefault(vocab[left + right], -float(len(table.scores)))
        marks = dict.fromkeys(BYTE_TOKENS if model.get("byte_fallback") else (), TokenType.BYTE)
        marks[model.get("unk_token", "")] = TokenType.UNKNOWN
        table.types = {vocab[text]: mark for text, mark in marks.items() if text in vocab}
        require_bytes(table, label)
    table.added = list(document.get("added_tokens") or ())
    table.template = _template(document.get("post_processor"))
    return table


def _by_id(vocab: Mapping[str, int]) -> dict[int, str]:
    return {number: text for text, number in vocab.items()}


def _steps(step: Any, members: str) -> list[Mapping[str, Any]]:
    if step is None:
        return []
    if step["type"] == "Sequence":
        return [inner for member in step[members] for inner in _steps(member, members)]
    return [step]


def _unknown_step(step: Mapping[str, Any], label: str) -> RefusedError:
    return RefusedError(f"{label}: llama.cpp has nothing like the step {json.dumps(step):.200}.")


def _expressions(step: Mapping[str, Any]) -> list[str]:
    """The regexes by which a pre-tokenizer step splits text. An unknown step gives text that matches no rule."""
    if step["type"] == "ByteLevel" and not step.get("add_prefix_space"):
        return [pre_tokenizers.WORDS] if step.get("use_regex", True) else []
    if step["type"] == "Digits":
        return [pre_tokenizers.DIGIT + ("" if step.get("individual_digits") else "+")]
    if step["type"] == "Punctuation" and step.get("behavior") == "Contiguous":
        return [f"{pre_tokenizers.PUNCTUATION}+"]
    if step["type"] == "Split" and "Regex" in step["pattern"]:
        # Keeping only the matches is the same as isolating them, for an expression that matches all text.
        if step["behavior"] == "Isolated" or (step["behavior"], step["invert"]) == ("Removed", True):
            return [step["pattern"]["Regex"]]
        if not step["invert"]:
            return [f"{step['behavior']} {step['pattern']['Regex']}"]
    return [str(step)]


def _prepends(metaspace: Mapping[str, Any]) -> bool:
    return metaspace.get("prepend_scheme") != "never" and metaspace.get("add_prefix_space") is not False


def _adds_space(steps: Iterable[Mapping[str, Any]], label: str) -> bool:
    """Whether a tokenizer's normalizer and pre-tokenizer prepend a space. Refuses steps that llama.cpp lacks."""
    adds = marks = False
    for step in steps:
        if step == {"type": "Prepend", "prepend": SPACE}:
            adds = True
        elif step == TO_SPACE:
            marks = True
        elif step["type"] == "Metaspace" and step["replacement"] == SPACE and step.get("split") is False:
            adds = adds or _prepends(step)
            marks = True
        elif not (marks and step["type"] == "Split" and step["pattern"] == {"String": " "}):  # No space is left.
            raise _unknown_step(step, label)
    if not marks:
        raise RefusedError(f"{label} is neither byte-level BPE nor like SentencePiece, so GGUF cannot hold it.")
    return adds


def _wordpiece(texts: dict[int, str], unknown: str, steps: list[Mapping[str, Any]], label: str) -> TokenTable:
    if [step["type"] for step in steps] != ["BertNormalizer", "BertPreTokenizer"]:
        raise RefusedError(f"{label}: llama.cpp has WordPiece only with BERT's normalizer and pre-tokenizer.")
    normalizer = steps[0]
    if not (normalizer["clean_text"] and normalizer["handle_chinese_chars"]):
        raise _unknown_step(normalizer, label)
    table = TokenTable(pre_tokenizers.WORDPIECE, texts, joins_spaces=True, lowercases=bool(normalizer["lowercase"]))
    accents = normalizer.get("strip_accents")
    table.strips_accents = table.lowercases if accents is None else bool(accents)
    table.types = {number: TokenType.UNKNOWN for number, text in texts.items() if text == unknown}
    return table


def _unigram(vocab: list[Any], unknown: int, steps: list[Mapping[str, Any]], label: str) -> TokenTable:
    table = TokenTable(pre_tokenizers.UNIGRAM, {}, {unknown: TokenType.UNKNOWN})
    for number, (text, score) in enumerate(vocab):
        table.texts[number], table.scores[number] = text, float(score)
    for step in steps:
        if step["type"] == "Precompiled" and not table.character_map:
            table.character_map = base64.b64decode(step["precompiled_charsmap"] or "")
        elif step["type"] == "Metaspace" and step["replacement"] == SPACE:
            table.adds_space = _prepends(step)
        elif step["type"] == "WhitespaceSplit" or (
            step["type"] == "Replace" and step["pattern"] == {"Regex": " {2,}"} and step["content"] in (" ", SPACE)
        ):
            table.joins_spaces = True
        elif step["type"] != "Strip" or all(other["type"] not in ("Replace", "WhitespaceSplit") for other in steps):
            raise _unknown_step(step, label)
    if all(step["type"] != "Metaspace" for step in steps):
        raise RefusedError(f"{label}: llama.cpp has Unigram only with SentencePiece's mark for a space.")
    return table


def is_character_map(data: bytes) -> bool:
    """Whether SentencePiece's precompiled normalization is whole: a size, a trie of that size, and replacements."""
    size = int.from_bytes(data[:4], "little")
    return size % 4 == 0 and 4 < size + 4 < len(data) and data.endswith(b"\0")


def require_bytes(table: TokenTable, label: str) -> None:
    """Refuses a SentencePiece vocabulary that cannot encode all 256 byte values, since llama.cpp would abort."""
    known = {text for number, text in table.texts.items() if len(text) == 1 or number in table.types}
    if any(token not in known and (byte > 127 or chr(byte) not in known) for byte, token in enumerate(BYTE_TOKENS)):
        raise RefusedError(f"{label} does not fall back to bytes, which llama.cpp needs of such a tokenizer.")


def _template(processor: Any) -> tuple[list[int], list[int]] | None:
    for step in _steps(processor, "processors"):
        if step["type"] in ("BertProcessing", "RobertaProcessing"):
            return [step["cls"][1]], [step["sep"][1]]
        if step["type"] == "TemplateProcessing":
            sides: tuple[list[int], list[int]] = [], []
            is_after = False
            for item in step["single"]:
                if "Sequence" in item:
                    is_after = True
                else:
                    sides[is_after].extend(step["special_tokens"][item["SpecialToken"]["id"]]["ids"])
            return sides
    return None


def merges_spelling(tokens: Iterable[str], vocabulary: Container[str]) -> Iterator[list[str]]:
    """Derives BPE merges from a ranking of tokens: for each in turn, every pair in `vocabulary` that spells it."""
    for text in tokens:
        for cut in range(1, min(len(text), _LONGEST_MERGED)):
            if text[:cut] in vocabulary and text[cut:] in vocabulary:
                yield [text[:cut], text[cut:]]


def merges_give_every_token(table: TokenTable) -> bool:
    """Whether BPE merges the letters of each normal token into that token. If so, `ignore_merges` changes nothing."""
    assert table.merges is not None
    ranks = {" ".join(pair): rank for rank, pair in enumerate(table.merges())}
    for number, text in table.texts.items():
        parts = [] if number in table.types else list(text[:_LONGEST_MERGED])
        while len(parts) > 1:
            found = [ranks.get(f"{left} {right}", len(ranks)) for left, right in itertools.pairwise(parts)]
            if min(found) == len(ranks):
                return False
            place = found.index(min(found))
            parts[place : place + 2] = [parts[place] + parts[place + 1]]
    return True
