"""Tells whether two models' tokenizers give each id the same token."""

import json
import operator
import re
from collections.abc import Iterator

from lazyckpt.errors import RefusedError, some
from lazyckpt.model import Model
from lazyckpt.storage.jsonfile import MAX_JSON_BYTES
from lazyckpt.storage.sizes import MIB
from lazyckpt.storage.source import ByteSource

_FAST = "tokenizer.json"
_LISTS = (_FAST, "vocab.json", "vocab.txt")
_BINARIES = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "spm.model", "tiktoken.model")

# Parsing all of a large tokenizer.json would take more memory than a small cap has, so its entries are picked out.
_STRING = rb'"(?:[^"\\]|\\.)*+"'
_ADDED_TOKENS = re.compile(rb'"added_tokens"\s*:\s*(\[(?:%b|[^"\]])*+\])' % _STRING)
_END = re.compile(rb"\s*[}\]]")
_VOCABULARY = re.compile(rb'"vocab"\s*:\s*[{\[]')
_ENTRY = re.compile(rb"\s*(?:(%b)\s*:\s*(\d{1,9})|\[\s*(%b)\s*,[^\]]*\])\s*,?" % (_STRING, _STRING))


def refuse_other_tokens(model: Model, other: Model, label: str) -> None:
    """Goes by the first kind of file that both have. Where there is none, nothing can be told."""
    name = next((name for name in (*_LISTS, *_BINARIES) if name in model.files and name in other.files), None)
    if name is None or _same_bytes(model.files[name], other.files[name]):
        return
    found = f"its {name} differs"
    if name in _LISTS:
        found = some(_differences(_tokens(name, model.files[name]), _tokens(name, other.files[name])))
    if found:
        raise RefusedError(
            f"merge: {label} has another vocabulary than this checkpoint: {found}. Rows of different tokens would be "
            "mixed. To merge regardless, give both models the same tokenizer files."
        )


def _same_bytes(first: ByteSource, second: ByteSource) -> bool:
    if first.size != second.size:
        return False
    pieces = ((start, min(MIB, first.size - start)) for start in range(0, first.size, MIB))
    return all(first.read(*piece) == second.read(*piece) for piece in pieces)


def _differences(ours: dict[int, str], theirs: dict[int, str]) -> Iterator[str]:
    def spelled(token: str | None) -> str:
        return "unused" if token is None else repr(token)

    if ours == theirs:
        return
    for number in sorted(ours.keys() | theirs.keys()):
        if ours.get(number) != theirs.get(number):
            yield f"id {number} is {spelled(theirs.get(number))} there and {spelled(ours.get(number))} here"


def _tokens(name: str, file: ByteSource) -> dict[int, str]:
    data = file.read(0, file.size) if file.size <= MAX_JSON_BYTES else b""
    try:
        if name == _FAST:
            tokens = _fast_tokens(data)
        elif name.endswith(".json"):
            tokens = _entries(data, data.find(b"{") + 1)
        else:
            tokens = {number: line.decode("utf-8-sig") for number, line in enumerate(data.splitlines())}
    except (ValueError, TypeError, KeyError, RecursionError):
        tokens = {}
    if not tokens:
        raise RefusedError(f"{file.label} is not a vocabulary in UTF-8. Download or copy it again, or remove it.")
    return tokens


def _fast_tokens(data: bytes) -> dict[int, str]:
    start = _VOCABULARY.search(data)
    if start is None:
        return {}
    tokens = _entries(data, start.end())
    added = _ADDED_TOKENS.search(data)
    for token in json.loads(added[1]) if added else ():
        tokens[operator.index(token["id"])] = token["content"]
    return tokens


def _entries(data: bytes, position: int) -> dict[int, str]:
    """Those of an object from tokens to ids, or of a list of tokens with their scores."""
    tokens: dict[int, str] = {}
    while entry := _ENTRY.match(data, position):
        token, number, scored = entry.groups()
        tokens[len(tokens) if number is None else int(number)] = json.loads(token or scored)
        position = entry.end()
    if not _END.match(data, position):
        raise ValueError("an entry is not a token with its id")
    return tokens
