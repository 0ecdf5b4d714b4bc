"""Reads whichever vocabulary file a checkpoint has. Rules that it does not state come from the tokenizer's class."""

import ast
import json
import re
import struct
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from lazyckpt.containers.gguf.vocabulary import (
    Merges,
    TokenTable,
    TokenType,
    from_document,
    merges_spelling,
    require_bytes,
)
from lazyckpt.errors import RefusedError
from lazyckpt.model.protobuf import protobuf_fields
from lazyckpt.model.text import TOKENIZER_JSON, TextInterface
from lazyckpt.model.vocabulary import TEKKEN, is_tiktoken, tiktoken_tokens, vocabulary_files
from lazyckpt.namings.gguf import pre_tokenizers
from lazyckpt.namings.gguf.tokenizer_classes import BERT, TIKTOKEN_SPECIALS, TokenizerClass, auto_class
from lazyckpt.storage.jsonfile import MAX_JSON_BYTES, read_object, refuse_placeholder
from lazyckpt.storage.sizes import MIB, format_size
from lazyckpt.storage.source import ByteSource, MemorySource

_MAX_FILE_BYTES = 64 * MIB
_MAX_CODE_BYTES = MIB // 4
_MOST_SENTINELS = 10_000
_STRING = rb'"(?:[^"\\]++|\\.)*+"'
_MERGES = re.compile(rb'"merges"\s*:\s*\[')
_SOME_MERGES = re.compile(rb"(?:\s*(?:%b|\[\s*%b\s*,\s*%b\s*\])\s*,?){1,4096}+" % ((_STRING,) * 3))
_UNIGRAM, _BPE = 1, 2
"""SentencePiece's numbers for its kinds of model."""


def vocabulary_path(text: TextInterface) -> str:
    """The name of the file that a GGUF's vocabulary is taken from. Refuses a checkpoint that has none."""
    for path in vocabulary_files(text):
        if path != TEKKEN and (path != "vocab.json" or "merges.txt" in text.files):
            return path
    raise RefusedError(
        "A GGUF holds its tokenizer, and this checkpoint has neither tokenizer.json nor tokenizer.model, nor another "
        "vocabulary that lazyckpt reads. Put the model's tokenizer files beside its weights."
    )


def read_vocabulary(text: TextInterface, note: Callable[[str], None]) -> tuple[TokenTable, TokenizerClass | None]:
    """Reads a checkpoint's vocabulary. Also returns its tokenizer class in transformers, if that has own rules."""
    path = vocabulary_path(text)
    file = text.files[path]
    chosen = auto_class(text.config or {}, text.tokenizer_config)
    if path == TOKENIZER_JSON:
        table = from_document(*_read_with_merges_apart(file), file.label)
    elif path == "vocab.json":
        table = _from_vocab_and_merges(file, text.files["merges.txt"])
    elif path == "vocab.txt":
        table, chosen = _from_lines(file), chosen or BERT
    elif is_tiktoken(data := _content(file)):
        return _from_tiktoken(data, text), None
    else:
        table = _from_sentencepiece(data, file.label)
        if chosen and chosen.kind == table.kind == pre_tokenizers.UNIGRAM:
            _renumber(table, chosen, text.tokenizer_config)
    if chosen is None or chosen.kind != table.kind:
        if path == "vocab.txt":
            raise RefusedError(f"{file.label} is not for BERT's tokenizer. Save it with its tokenizer.json.")
        return table, None
    settings = text.tokenizer_config
    if table.kind == pre_tokenizers.SENTENCEPIECE:
        _settle_first_space(table, settings, note)
    elif table.kind == pre_tokenizers.BYTE_LEVEL and path == TOKENIZER_JSON and not settings.get("add_prefix_space"):
        # The model was trained with the file's rules, as SmolLM2 was. Its class is only the nearest that there is.
        stated, of_class = table.pre_tokenizer, pre_tokenizers.named(chosen.pre_tokenizer)
        if stated and of_class and stated.expressions != of_class.expressions:
            note(
                f"The GGUF uses llama.cpp's pre-tokenizer {stated.names[0]!r}, since that matches tokenizer.json. "
                "Normally you need do nothing. Only if the model was trained with the rules of its tokenizer class, "
                f"which transformers 5 follows, pass pre_tokenizer (--pre-tokenizer {of_class.names[0]})."
            )
    else:
        _impose(table, chosen, settings)
    return table, chosen


def _settle_first_space(table: TokenTable, settings: Mapping[str, Any], note: Callable[[str], None]) -> None:
    """Decides whether `LlamaTokenizer` puts a space before a text: by `add_prefix_space`, or else by its file."""
    if settings.get("add_prefix_space") is not None:
        table.adds_space = bool(settings["add_prefix_space"])
    elif not table.adds_space:
        note(
            "The GGUF puts no space before a text, as the vocabulary's file says, while transformers 5 does. "
            "To follow that, set add_prefix_space in tokenizer_config.json."
        )


def _impose(table: TokenTable, chosen: TokenizerClass, settings: Mapping[str, Any]) -> None:
    """Replaces the rules of a vocabulary's file by those of a tokenizer class with these settings."""
    if table.kind == pre_tokenizers.BYTE_LEVEL:
        rules = None if settings.get("add_prefix_space") else pre_tokenizers.named(chosen.pre_tokenizer)
        table.pre_tokenizer = rules
        table.normalizes_nfc = rules is not None and rules.normalizes_nfc
    elif table.kind == pre_tokenizers.WORDPIECE:
        if settings.get("tokenize_chinese_chars") is False:
            raise RefusedError("llama.cpp always splits Chinese characters, and tokenize_chinese_chars is false.")
        table.lowercases = bool(settings.get("do_lower_case", True))
        accents = settings.get("strip_accents")
        table.strips_accents = table.lowercases if accents is None else bool(accents)
    else:
        table.adds_space = settings.get("add_prefix_space") is not False
        table.joins_spaces = True


def _content(file: ByteSource) -> bytes:
    if file.size > _MAX_FILE_BYTES:
        raise RefusedError(f"{file.label} has {format_size(file.size)}; the limit is {format_size(_MAX_FILE_BYTES)}.")
    data = file.read(0, file.size)
    refuse_placeholder(file.label, data[:64])
    return data


def _lines(data: bytes) -> Iterator[str]:
    return (line[1].decode().removesuffix("\r") for line in re.finditer(rb"(?!\Z)(.*)\n?", data))


def _read_with_merges_apart(file: ByteSource) -> tuple[dict[str, Any], Merges]:
    """Parses tokenizer.json, and its merges lazily."""
    data = file.read(0, file.size) if file.size <= MAX_JSON_BYTES else b""
    opening = _MERGES.search(data)
    if opening is None:
        del data
        whole = read_object(file)
        listed = whole["model"].get("merges", ())
        return whole, lambda: _pairs(listed)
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
    return document, lambda: _pairs(merge for batch in batches for merge in json.loads(b"[%b]" % batch))


def _pairs(merges: Iterable[Any]) -> Iterator[list[str]]:
    for merge in merges:
        left, right = merge.split(" ") if isinstance(merge, str) else merge
        yield [left, right]


def _from_vocab_and_merges(vocab: ByteSource, merges: ByteSource) -> TokenTable:
    """Reads `vocab.json` with `merges.txt`. They do not say how text is split."""
    numbers, data = read_object(vocab), _content(merges)
    if "\u0120" not in numbers:  # The byte of a space.
        raise RefusedError(f"{vocab.label} is not byte-level BPE. Save the tokenizer with its tokenizer.json.")
    table = TokenTable(pre_tokenizers.BYTE_LEVEL, {number: text for text, number in numbers.items()})
    table.merges = lambda: _pairs(line for line in _lines(data) if line and not line.startswith("#version"))
    return table


def _from_lines(file: ByteSource) -> TokenTable:
    """Reads WordPiece's `vocab.txt`, which has one token a line."""
    return TokenTable(
        pre_tokenizers.WORDPIECE, dict(enumerate(map(str.rstrip, _lines(_content(file))))), joins_spaces=True
    )


def _from_tiktoken(data: bytes, text: TextInterface) -> TokenTable:
    """Reads tiktoken's ranked tokens. Its splitting pattern and special tokens are in the files beside it."""
    table = TokenTable(pre_tokenizers.BYTE_LEVEL, tiktoken_tokens(data), ignores_merges=None)
    ranked = dict.fromkeys(table.texts[rank] for rank in sorted(table.texts))
    table.merges = lambda: merges_spelling(ranked, ranked)
    specials = TIKTOKEN_SPECIALS.get(str(text.tokenizer_config.get("tokenizer_class")), ())
    numbered = enumerate(specials, len(table.texts))
    table.added = [{"id": number, "content": content, "special": True} for number, content in numbered]
    if not table.added and not text.added_tokens:
        raise RefusedError(
            "A tiktoken file holds no special tokens. List them under added_tokens_decoder in tokenizer_config.json, "
            "or put the model's tokenizer.json beside it."
        )
    patterns = {pattern for path, file in text.files.items() if path.endswith(".py") for pattern in _patterns(file)}
    if len(patterns) == 1:
        table.pre_tokenizer = pre_tokenizers.matching(list(patterns), ignores_merges=True, normalizes_nfc=False)
    return table


def _patterns(code: ByteSource) -> Iterator[str]:
    """Finds what a Python file assigns to `pat_str`: a string, or strings joined. The file is parsed, and never run."""
    if code.size > _MAX_CODE_BYTES:
        return
    try:
        with warnings.catch_warnings(action="ignore"):  # Of its invalid escapes.
            tree = ast.parse(code.read(0, code.size))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return
    for node in ast.walk(tree):
        match node:
            case ast.Assign([ast.Name(name) | ast.Attribute(attr=name)], value) if name.lower() == "pat_str":
                match value:
                    case ast.Constant(str(pattern)):
                        yield pattern
                    case ast.Call(ast.Attribute(ast.Constant("|"), "join"), [ast.List(parts) | ast.Tuple(parts)]):
                        yield "|".join(str(part.value) if isinstance(part, ast.Constant) else "?" for part in parts)
                    case _:
                        yield "?"  # It is computed, so it matches no known pattern.


def _from_sentencepiece(data: bytes, label: str) -> TokenTable:
    """Reads a SentencePiece model. The field numbers are those of its `sentencepiece_model.proto`."""
    table = TokenTable(pre_tokenizers.SENTENCEPIECE, {})
    sections: dict[int, dict[int, Any]] = {2: {}, 3: {}}
    for number, message in protobuf_fields(data):
        if number == 1:
            piece = dict(protobuf_fields(message))
            token = len(table.texts)
            table.texts[token] = piece[1].decode()
            (table.scores[token],) = struct.unpack("<f", piece.get(2, bytes(4)))
            if piece.get(3, TokenType.NORMAL) != TokenType.NORMAL:
                table.types[token] = TokenType(piece[3])
        elif number in sections:
            sections[number].update(protobuf_fields(message))
    trainer, normalizer = sections.values()
    table.adds_space = bool(normalizer.get(3, True))
    table.joins_spaces = bool(normalizer.get(4, True))
    table.character_map = bytes(memoryview(normalizer.get(2, b"")))
    if trainer.get(24) or not normalizer.get(5, True):
        raise RefusedError(f"{label}: llama.cpp follows SentencePiece only if it marks a space before each word.")
    if trainer.get(3, _UNIGRAM) == _UNIGRAM and TokenType.BYTE not in table.types.values():
        table.kind = pre_tokenizers.UNIGRAM
    elif trainer.get(3) != _BPE or table.character_map or table.joins_spaces:
        raise RefusedError(
            f"{label}: llama.cpp follows SentencePiece only as BPE, without normalization, "
            "or as Unigram, without byte fallback."
        )
    else:
        require_bytes(table, label)
    return table


def _renumber(table: TokenTable, chosen: TokenizerClass, settings: Mapping[str, Any]) -> None:
    """Adds the tokens that a tokenizer class puts before and after those of a SentencePiece model."""
    last = []
    if chosen.first_tokens:
        shift = len(chosen.first_tokens) - 3
        table.texts = {number + shift: text for number, text in table.texts.items()}
        table.texts |= dict(enumerate(chosen.first_tokens))
        table.scores = {number + shift: score for number, score in table.scores.items() if number >= 3}
        table.types = {number + shift: kind for number, kind in table.types.items() if number >= 3}
        table.types[chosen.first_tokens.index(chosen.special["unk"])] = TokenType.UNKNOWN
        last = [chosen.special["mask"]]
    elif chosen.sentinels:
        count = min(settings.get("extra_ids", chosen.sentinels), _MOST_SENTINELS)
        last = [f"<extra_id_{index}>" for index in reversed(range(count))]
    known = set(table.texts.values())
    numbered = enumerate((text for text in last if text not in known), len(table.texts))
    table.added = [{"id": number, "content": text, "special": True} for number, text in numbered]
