"""The token that each id stands for, from any of the files in which tokenizers are stored."""

import base64
import json
import operator
import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

from lazyckpt.errors import RefusedError
from lazyckpt.model.protobuf import protobuf_fields
from lazyckpt.model.text import (
    ADDED_TOKENS,
    TOKENIZER_CONFIG,
    TOKENIZER_JSON,
    VOCABULARIES,
    TextInterface,
    same_content,
)
from lazyckpt.storage.jsonfile import MAX_JSON_BYTES

TEKKEN = "tekken.json"
_TIKTOKEN_LINE = re.compile(rb"[A-Za-z0-9+/]+=* \d+\s")
_TEKKEN_TOKEN = re.compile(rb'"token_bytes"\s*:\s*"([^"]*)"')
_TEKKEN_COUNT = rb'"default_%b"\s*:\s*(\d{1,9})'

# Parsing all of a large tokenizer.json would take more memory than a small cap has, so its entries are picked out.
_STRING = rb'"(?:[^"\\]|\\.)*+"'
ADDED_TOKENS_LIST = re.compile(rb'"added_tokens"\s*:\s*(\[(?:%b|[^"\]])*+\])' % _STRING)
_END = re.compile(rb"\s*[}\]]")
_VOCABULARY = re.compile(rb'"vocab"\s*:\s*[{\[]')
_ENTRY = re.compile(rb"\s*(?:(%b)\s*:\s*(\d{1,9})|\[\s*(%b)\s*,[^\]]*\])\s*,?" % (_STRING, _STRING))


def vocabulary_files(text: TextInterface) -> list[str]:
    """Lists a checkpoint's vocabulary files, such as `tokenizer.json`, in the order in which loaders prefer them."""
    return [*(name for name in VOCABULARIES if name in text.files), *(n for n in text.files if n.endswith(".tiktoken"))]


def tokens_by_id(text: TextInterface, name: str) -> dict[int, str]:
    """Reads a vocabulary file into a map from id to token, added tokens included, spelled as in tokenizer.json."""
    file = text.files[name]
    data = file.read(0, file.size) if file.size <= MAX_JSON_BYTES else b""
    try:
        tokens = _listed(name, data)
    except (ValueError, TypeError, LookupError, RecursionError, AttributeError):
        tokens = {}
    if not tokens:
        raise RefusedError(f"{file.label} is not a vocabulary in UTF-8. Download or copy it again, or remove it.")
    return tokens if name == TOKENIZER_JSON else tokens | {number: token for token, number in text.ids.items()}


class TokenDifference(NamedTuple):
    """An id that two tokenizers give to different tokens. None where it is unused."""

    number: int
    ours: str | None
    theirs: str | None


def token_differences(ours: TextInterface, theirs: TextInterface) -> Iterator[TokenDifference]:
    """Compares two models' vocabularies, in order of id. It yields nothing if either has none."""
    our_files, their_files = vocabulary_files(ours), vocabulary_files(theirs)
    if not our_files or not their_files:
        return
    shared = [name for name in our_files if name in their_files]
    our_name, their_name = (shared[0], shared[0]) if shared else (our_files[0], their_files[0])
    is_one_file = same_content(ours.files[our_name], theirs.files[their_name])
    if is_one_file and (our_name == TOKENIZER_JSON or _added_alike(ours, theirs)):
        return
    our_tokens, their_tokens = tokens_by_id(ours, our_name), tokens_by_id(theirs, their_name)
    # Only one kind of file may list the special tokens.
    ids = our_tokens.keys() | their_tokens.keys() if shared else our_tokens.keys() & their_tokens.keys()
    for number in sorted(ids):
        if our_tokens.get(number) != their_tokens.get(number):
            yield TokenDifference(number, our_tokens.get(number), their_tokens.get(number))


def _added_alike(ours: TextInterface, theirs: TextInterface) -> bool:
    has_lists = any(name in text.files for text in (ours, theirs) for name in (ADDED_TOKENS, TOKENIZER_CONFIG))
    return not has_lists or ours.ids == theirs.ids


def _listed(name: str, data: bytes) -> dict[int, str]:
    if name == TOKENIZER_JSON:
        return _fast_tokens(data)
    if name == TEKKEN:
        return _tekken_tokens(data)
    if name.endswith(".json"):
        return _entries(data, data.find(b"{") + 1)
    if name.endswith(".txt"):
        return {number: line.decode("utf-8-sig") for number, line in enumerate(data.splitlines())}
    if is_tiktoken(data):
        return tiktoken_tokens(data)
    pieces = (dict(protobuf_fields(message)) for number, message in protobuf_fields(data) if number == 1)
    return {number: piece[1].decode() for number, piece in enumerate(pieces)}


def is_tiktoken(data: bytes) -> bool:
    """Whether a vocabulary file is tiktoken's. Llama 3 has this kind under the name of SentencePiece's file."""
    return _TIKTOKEN_LINE.match(data) is not None


def tiktoken_tokens(data: bytes) -> dict[int, str]:
    """Parses a tiktoken file into a map from rank to token, spelled as in tokenizer.json."""
    pairs = (line[0].split() for line in re.finditer(rb"[^\r\n]+", data))
    return {int(rank): _spelled(base64.b64decode(token, validate=True)) for token, rank in pairs}


def _tekken_tokens(data: bytes) -> dict[int, str]:
    """The tokens of Mistral's tekken.json, whose ids start after the special tokens and end at its `vocab_size`."""
    first, size = (int(re.findall(_TEKKEN_COUNT % key, data)[0]) for key in (b"num_special_tokens", b"vocab_size"))
    listed = zip(range(first, size), _TEKKEN_TOKEN.finditer(data), strict=False)
    return {number: _spelled(base64.b64decode(token[1])) for number, token in listed}


@cache
def _byte_letters() -> list[str]:
    """The letter that byte-level BPE writes for each byte: itself if that prints, and otherwise one from 256 on."""
    spare = iter(range(256, 512))
    return [chr(byte if 33 <= byte <= 126 or (byte >= 161 and byte != 173) else next(spare)) for byte in range(256)]


def _spelled(token: Iterable[int]) -> str:
    return "".join(map(_byte_letters().__getitem__, token))


def _fast_tokens(data: bytes) -> dict[int, str]:
    start = _VOCABULARY.search(data)
    if start is None:
        return {}
    tokens = _entries(data, start.end())
    added = ADDED_TOKENS_LIST.search(data)
    for token in json.loads(added[1]) if added else ():
        tokens[operator.index(token["id"])] = token["content"]
    return tokens


def _entries(data: bytes, position: int) -> dict[int, str]:
    """Parses a JSON object from tokens to ids, or a list of tokens with their scores, from `position` on."""
    tokens: dict[int, str] = {}
    while entry := _ENTRY.match(data, position):
        token, number, scored = entry.groups()
        tokens[len(tokens) if number is None else int(number)] = json.loads(token or scored)
        position = entry.end()
    if not _END.match(data, position):
        raise ValueError("an entry is not a token with its id")
    return tokens
