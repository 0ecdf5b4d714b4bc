"""A transformers tokenizer's files, from the keys of a GGUF. They give the ids that llama.cpp gives."""

import hashlib
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from lazyckpt.containers.gguf import tokenizer_keys as names
from lazyckpt.containers.gguf.header import Keys, Strings, plain
from lazyckpt.containers.gguf.usage import sampling_settings
from lazyckpt.containers.gguf.vocabulary import LOWEST_SCORE, SPACE, TokenType
from lazyckpt.errors import RefusedError
from lazyckpt.model.text import GENERATION_CONFIG, NAMED_TEMPLATES, TEMPLATE, TOKENIZER_CONFIG, TOKENIZER_JSON
from lazyckpt.namings.gguf import pre_tokenizers
from lazyckpt.storage.jsonfile import json_source
from lazyckpt.storage.source import ByteSource, MemorySource

_ADDED = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
_PADDING = re.compile(r"\[PAD\d+\]")
_LONGEST_MERGED = 256
_MERGES_AT_ONCE = 4096


def _token_id(keys: Keys, key: str) -> int | None:
    tokens = keys.get(names.TOKENS)
    value = keys.get(key)
    is_known = isinstance(value, np.integer) and isinstance(tokens, Strings) and 0 <= int(value) < tokens.count
    return int(keys[key]) if is_known else None


def special_ids(keys: Keys) -> dict[str, Any]:
    """The config's BOS, EOS and padding ids, from a GGUF's keys. A missing one is None, to override defaults."""
    return {f"{role}_token_id": _token_id(keys, names.SPECIAL_IDS[role]) for role in ("bos", "eos", "pad")}


def from_keys(keys: Keys, note: Callable[[str], None]) -> dict[str, ByteSource]:
    """Builds the tokenizer's files, templates and generation config from a GGUF's keys."""
    if obstacle := _obstacle(keys):
        note(f"No tokenizer files can be made of this GGUF, since {obstacle}. Take them from the original model.")
        return {}
    ids = {role: _token_id(keys, key) for role, key in names.SPECIAL_IDS.items()}
    wanted = set(ids.values())
    wanted.update(np.flatnonzero(keys[names.TYPES] == TokenType.CONTROL).tolist())
    texts = {number: text for number, text in enumerate(keys[names.TOKENS]) if number in wanted}
    settings: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    settings |= {f"{role}_token": texts[number] for role, number in ids.items() if number is not None}
    stops = [_token_id(keys, key) for key in (names.SPECIAL_IDS["eos"], *names.FURTHER_STOPS)]
    by_text = pre_tokenizers.stops_among(texts.values())
    stops += [number for number, text in texts.items() if text in by_text and number != ids["bos"]]
    generation = special_ids(keys) | sampling_settings(keys)
    generation["eos_token_id"] = [stop for stop in dict.fromkeys(stops) if stop is not None] or None
    files: dict[str, ByteSource] = {
        TOKENIZER_JSON: _TokenizerJson(keys),
        TOKENIZER_CONFIG: json_source(settings, TOKENIZER_CONFIG),
        GENERATION_CONFIG: json_source(generation, GENERATION_CONFIG),
    }
    for key, template in keys.items():
        if isinstance(template, str) and (named := re.fullmatch(rf"{names.CHAT_TEMPLATE}(?:\.(\w{{1,64}}))?", key)):
            path = f"{NAMED_TEMPLATES}{named[1]}.jinja" if named[1] else TEMPLATE
            files[path] = MemorySource(template.encode(errors="surrogateescape"), path)
    return files


def _obstacle(keys: Keys) -> str | None:
    kind = plain(keys.get(names.KIND))
    tokens = keys.get(names.TOKENS)
    if kind not in (pre_tokenizers.BYTE_LEVEL, pre_tokenizers.SENTENCEPIECE) or not isinstance(tokens, Strings):
        return f"its tokenizer is {kind!r:.40}"
    if kind == pre_tokenizers.BYTE_LEVEL and not pre_tokenizers.named(keys.get(names.PRE_TOKENIZER)):
        return f"lazyckpt does not know how the pre-tokenizer {plain(keys.get(names.PRE_TOKENIZER))!r:.40} splits text"
    if kind == pre_tokenizers.BYTE_LEVEL and not isinstance(keys.get(names.MERGES), Strings):
        return f"it lacks {names.MERGES}"
    for key in (names.TYPES, names.SCORES)[: 1 + (kind == pre_tokenizers.SENTENCEPIECE)]:
        if not isinstance(keys.get(key), np.ndarray) or len(keys[key]) != tokens.count:
            return f"{key} does not have one number for each token"
    return None


class _TokenizerJson(ByteSource):
    """A tokenizer.json that is built from a GGUF's keys on first use, since most jobs never read it."""

    label = TOKENIZER_JSON
    has_exact_identity = True

    def __init__(self, keys: Keys) -> None:
        self._keys = keys

    @cached_property
    def _data(self) -> bytes:
        try:
            return b"".join(piece.encode() for piece in _json_pieces(_document(self._keys)))
        except UnicodeEncodeError:
            raise RefusedError("The GGUF has a token that is not UTF-8, which tokenizer.json cannot hold.") from None

    @cached_property
    def size(self) -> int:  # type: ignore[override]
        return len(self._data)

    @property
    def identity(self) -> str:
        return hashlib.sha256(self._data).hexdigest()

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = memoryview(self._data)[offset : offset + len(buffer)]


def _json_pieces(document: dict[str, Any]) -> Iterator[str]:
    """Serializes tokenizer.json in pieces, as its merges would take over 100 MB at once."""
    dumps = partial(json.dumps, ensure_ascii=False)
    model = document.pop("model")
    merges = iter(model.pop("merges"))
    yield dumps(document | {"model": model | {"merges": []}}).removesuffix("]}}")
    separator = ""
    while batch := list(itertools.islice(merges, _MERGES_AT_ONCE)):
        yield separator + dumps(batch)[1:-1]
        separator = ", "
    yield "]}}"


def _document(keys: Keys) -> dict[str, Any]:
    texts = list(keys[names.TOKENS])
    types = keys[names.TYPES].tolist()
    while texts and types[len(texts) - 1] not in _ADDED[:2] and _PADDING.fullmatch(texts[-1]):
        texts.pop()
    # Added tokens are listed here too. The library would number them afresh otherwise.
    numbers = {text: number for number, text in enumerate(texts)}
    if keys[names.KIND] == pre_tokenizers.BYTE_LEVEL:
        document = _byte_level(keys)
    else:
        document = _sentencepiece(keys, numbers, types)
    document["model"] |= {"type": "BPE", "vocab": numbers}
    strips = re.search(r"phi-?3", str(keys.get("general.name")).lower()) is not None
    added = [
        _added(number, text, types[number], strips=strips)
        for number, text in enumerate(texts)
        if types[number] in _ADDED
    ]
    return {"version": "1.0", "added_tokens": added, **document, "post_processor": _template(keys, texts)}


def _added(number: int, text: str, kind: int, *, strips: bool) -> dict[str, Any]:
    flags = dict.fromkeys(("single_word", "lstrip", "normalized"), False)
    flags["rstrip"] = strips and text not in pre_tokenizers.STRIPPING_TOKENS[1:]
    return {"id": number, "content": text, **flags, "special": kind != TokenType.USER_DEFINED}


def _byte_level(keys: Keys) -> dict[str, Any]:
    rules = pre_tokenizers.named(keys[names.PRE_TOKENIZER])
    assert rules is not None
    splits = [
        {"type": "Split", "pattern": {"Regex": expression}, "behavior": "Isolated", "invert": False}
        for expression in rules.expressions
    ]
    return {
        "normalizer": {"type": "NFC"} if rules.normalizes_nfc else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, _BYTE_LEVEL]},
        "decoder": _BYTE_LEVEL,
        "model": {"ignore_merges": bool(rules.ignores_merges), "merges": keys[names.MERGES]},
    }


def _sentencepiece(keys: Keys, numbers: dict[str, int], types: Sequence[int]) -> dict[str, Any]:
    normalizers: list[dict[str, Any]] = [{"type": "Replace", "pattern": {"String": " "}, "content": SPACE}]
    decoders: list[dict[str, Any]] = [
        {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if plain(keys.get(names.ADDS_SPACE, True)):
        normalizers.insert(0, {"type": "Prepend", "prepend": SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    unknown = next((text for text, number in numbers.items() if types[number] == TokenType.UNKNOWN), None)
    merges = _merges(numbers, types, keys[names.SCORES].tolist())
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"unk_token": unknown, "fuse_unk": True, "byte_fallback": True, "merges": merges},
    }


def _merges(numbers: dict[str, int], types: Sequence[int], scores: Sequence[float]) -> Iterator[str]:
    """Derives BPE merges from SentencePiece scores: each pair of tokens that spells a third, best score first."""
    normal = [text for text, number in numbers.items() if types[number] == TokenType.NORMAL and " " not in text]
    for text in sorted(normal, key=lambda text: -max(scores[numbers[text]], LOWEST_SCORE)):
        for cut in range(1, min(len(text), _LONGEST_MERGED)):
            if text[:cut] in numbers and text[cut:] in numbers:
                yield f"{text[:cut]} {text[cut:]}"


def _template(keys: Keys, texts: Sequence[str]) -> dict[str, Any]:
    usually = (
        keys[names.KIND] == pre_tokenizers.SENTENCEPIECE
        or plain(keys.get(names.PRE_TOKENIZER)) in pre_tokenizers.ADDING_BOS
    )
    sides: dict[str, list[dict[str, Any]]] = {"bos": [], "eos": []}
    special_tokens = {}
    for role, side in sides.items():
        number = _token_id(keys, names.SPECIAL_IDS[role])
        adds = plain(keys.get(f"{names.PREFIX}add_{role}_token", usually and role == "bos"))
        if adds and number is not None and number < len(texts):
            side.append({"SpecialToken": {"id": texts[number], "type_id": 0}})
            special_tokens[texts[number]] = {"id": texts[number], "ids": [number], "tokens": [texts[number]]}
    first, second = ([*sides["bos"], {"Sequence": {"id": name, "type_id": 0}}, *sides["eos"]] for name in "AB")
    return {"type": "TemplateProcessing", "single": first, "pair": first + second, "special_tokens": special_tokens}
