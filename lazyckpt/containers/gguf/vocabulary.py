"""A tokenizer's vocabulary and rules, from `tokenizer.json` or from SentencePiece's `tokenizer.model`."""

import json
import re
import struct
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from lazyckpt.containers.gguf.header import Strings
from lazyckpt.errors import RefusedError
from lazyckpt.model.protobuf import protobuf_fields
from lazyckpt.namings.gguf import pre_tokenizers
from lazyckpt.storage.jsonfile import MAX_JSON_BYTES, read_object
from lazyckpt.storage.sizes import MIB, format_size
from lazyckpt.storage.source import ByteSource, MemorySource

SPACE = "\u2581"
"""How SentencePiece writes a space."""
BYTE_TOKENS = tuple(f"<0x{byte:02X}>" for byte in range(256))
LOWEST_SCORE = -1e9

_MAX_MODEL_BYTES = 64 * MIB
_STRING = rb'"(?:[^"\\]++|\\.)*+"'
_MERGES = re.compile(rb'"merges"\s*:\s*\[')
_SOME_MERGES = re.compile(rb"(?:\s*(?:%b|\[\s*%b\s*,\s*%b\s*\])\s*,?){1,4096}+" % ((_STRING,) * 3))
_TO_SPACE = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}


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
    """`pre_tokenizers.BYTE_LEVEL` or `pre_tokenizers.SENTENCEPIECE`."""
    texts: dict[int, str]
    types: dict[int, TokenType] = field(default_factory=dict)
    """Of the tokens that are not normal."""
    added: list[Mapping[str, Any]] = field(default_factory=list)
    """As `tokenizer.json` lists them."""
    template: tuple[list[int], list[int]] | None = None
    """The tokens that come before and after every text, if the file says."""

    merges: Strings | None = None
    pre_tokenizer: pre_tokenizers.PreTokenizer | None = None
    normalizes_nfc: bool = False

    scores: dict[int, float] = field(default_factory=dict)
    adds_space: bool = False


def from_json(file: ByteSource) -> TokenTable:
    document, merges = _read_with_merges_apart(file)
    model = document["model"]
    kind = model.get("type", "BPE")
    if kind != "BPE" or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise RefusedError(f"{file.label} is a {kind} tokenizer of a kind that lazyckpt cannot write as GGUF.")
    texts = {number: text for text, number in model.pop("vocab").items()}
    normalizers = _steps(document.get("normalizer"), "normalizers")
    splitters = _steps(document.get("pre_tokenizer"), "pretokenizers")
    if any(step["type"] == "ByteLevel" for step in splitters):
        vocabulary = TokenTable(pre_tokenizers.BYTE_LEVEL, texts, merges=Strings.of(map(" ".join, merges)))
        vocabulary.normalizes_nfc = normalizers == [{"type": "NFC"}]
        if vocabulary.normalizes_nfc or not normalizers:
            expressions = [expression for step in splitters for expression in _expressions(step)]
            ignores_merges = bool(model.get("ignore_merges"))
            vocabulary.pre_tokenizer = pre_tokenizers.matching(
                expressions, ignores_merges=ignores_merges, normalizes_nfc=vocabulary.normalizes_nfc
            )
    else:
        vocabulary = TokenTable(pre_tokenizers.SENTENCEPIECE, texts, scores=_scores(texts, merges))
        vocabulary.adds_space = _adds_space([*normalizers, *splitters], file.label)
        _mark_bytes_and_unknown(vocabulary, model, file.label)
    vocabulary.added = list(document.get("added_tokens") or ())
    vocabulary.template = _template(document.get("post_processor"))
    return vocabulary


def _read_with_merges_apart(file: ByteSource) -> tuple[dict[str, Any], Iterator[list[str]]]:
    """Parses tokenizer.json, and its merges lazily: half a million take over 100 MB as lists."""
    data = file.read(0, file.size) if file.size <= MAX_JSON_BYTES else b""
    opening = _MERGES.search(data)
    if opening is None:
        document = read_object(file)
        return document, _pairs(document["model"].get("merges", ()))
    batches = []
    position = opening.end()
    while batch := _SOME_MERGES.match(data, position):
        batches.append(re.sub(rb",$", b"", batch[0]))
        position = batch.end()
    rest = MemorySource(data[: opening.end()] + data[position:], file.label)
    del data, opening, batch
    document = read_object(rest)
    if document["model"]["merges"]:
        raise ValueError("a merge is not a pair of strings")
    return document, _pairs(merge for batch in batches for merge in json.loads(b"[%b]" % batch))


def _pairs(merges: Iterable[Any]) -> Iterator[list[str]]:
    for merge in merges:
        left, right = merge.split(" ") if isinstance(merge, str) else merge
        yield [left, right]


def _steps(step: Any, members: str) -> list[Mapping[str, Any]]:
    if step is None:
        return []
    if step["type"] == "Sequence":
        return [inner for member in step[members] for inner in _steps(member, members)]
    return [step]


def _expressions(step: Mapping[str, Any]) -> list[str]:
    """The regexes by which a pre-tokenizer step splits text. An unknown step gives text that matches no rule."""
    if step["type"] == "ByteLevel" and not step.get("add_prefix_space"):
        return [pre_tokenizers.WORDS] if step.get("use_regex", True) else []
    if step["type"] == "Digits" and step.get("individual_digits"):
        return [pre_tokenizers.DIGIT]
    # Keeping only the matches is the same as isolating them, for an expression that matches all text.
    if step["type"] == "Split" and (step["behavior"], step["invert"]) in (("Isolated", False), ("Removed", True)):
        return [step["pattern"].get("Regex", str(step))]
    return [str(step)]


def _adds_space(steps: Iterable[Mapping[str, Any]], label: str) -> bool:
    """Whether a tokenizer's normalizer and pre-tokenizer prepend a space. Refuses steps that llama.cpp lacks."""
    adds = marks = False
    for step in steps:
        if step == {"type": "Prepend", "prepend": SPACE}:
            adds = True
        elif step == _TO_SPACE:
            marks = True
        elif step["type"] == "Metaspace" and step["replacement"] == SPACE and step.get("split") is False:
            adds = adds or step.get("prepend_scheme", "always") != "never"
            marks = True
        elif not (marks and step["type"] == "Split" and step["pattern"] == {"String": " "}):  # No space is left.
            raise RefusedError(f"{label}: llama.cpp has nothing like the step {json.dumps(step):.200}.")
    if not marks:
        raise RefusedError(f"{label} is neither byte-level BPE nor like SentencePiece, so GGUF cannot hold it.")
    return adds


def _scores(texts: Mapping[int, str], merges: Iterable[list[str]]) -> dict[int, float]:
    """Turns BPE merges into SentencePiece scores: the earlier a merge, the higher its token's score."""
    numbers = {text: number for number, text in texts.items()}
    scores: dict[int, float] = {}
    for left, right in merges:
        scores.setdefault(numbers[left + right], -float(len(scores)))
    return scores


def _mark_bytes_and_unknown(vocabulary: TokenTable, model: Mapping[str, Any], label: str) -> None:
    marks = dict.fromkeys(BYTE_TOKENS if model.get("byte_fallback") else (), TokenType.BYTE)
    marks[model.get("unk_token", "")] = TokenType.UNKNOWN
    vocabulary.types = {number: marks[text] for number, text in vocabulary.texts.items() if text in marks}
    _require_bytes(vocabulary, label)


def _require_bytes(vocabulary: TokenTable, label: str) -> None:
    """Refuses a SentencePiece vocabulary that cannot encode all 256 byte values, since llama.cpp would abort."""
    known = {text for number, text in vocabulary.texts.items() if len(text) == 1 or number in vocabulary.types}
    if any(token not in known and (byte > 127 or chr(byte) not in known) for byte, token in enumerate(BYTE_TOKENS)):
        raise RefusedError(f"{label} does not fall back to bytes, which llama.cpp needs of such a tokenizer.")


def _template(processor: Any) -> tuple[list[int], list[int]] | None:
    for step in _steps(processor, "processors"):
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


def from_sentencepiece(file: ByteSource) -> TokenTable:
    """Reads SentencePiece's `tokenizer.model`. The field numbers are those of its `sentencepiece_model.proto`."""
    if file.size > _MAX_MODEL_BYTES:
        raise RefusedError(f"{file.label} has {format_size(file.size)}; the limit is {format_size(_MAX_MODEL_BYTES)}.")
    vocabulary = TokenTable(pre_tokenizers.SENTENCEPIECE, {})
    sections: dict[int, dict[int, Any]] = {2: {}, 3: {}}
    for number, message in protobuf_fields(file.read(0, file.size)):
        if number == 1:
            piece = dict(protobuf_fields(message))
            token = len(vocabulary.texts)
            vocabulary.texts[token] = piece[1].decode()
            (vocabulary.scores[token],) = struct.unpack("<f", piece.get(2, bytes(4)))
            if piece.get(3, TokenType.NORMAL) != TokenType.NORMAL:
                vocabulary.types[token] = TokenType(piece[3])
        elif number in sections:
            sections[number].update(protobuf_fields(message))
    trainer, normalizer = sections.values()
    is_bpe = trainer.get(3) == 2
    changes_text = normalizer.get(2) or normalizer.get(4, True)
    if not is_bpe or changes_text:
        raise RefusedError(f"{file.label}: llama.cpp follows SentencePiece only as BPE, without normalization.")
    _require_bytes(vocabulary, file.label)
    vocabulary.adds_space = bool(normalizer.get(3, True))
    return vocabulary
