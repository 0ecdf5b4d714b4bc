"""A transformers tokenizer's files, from the keys of a GGUF. They give the ids that llama.cpp gives."""

import base64
import hashlib
import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from lazyckpt.containers.gguf import tokenizer_keys as names
from lazyckpt.containers.gguf.chat_templates import CHAT_TEMPLATE
from lazyckpt.containers.gguf.header import Keys, Strings, plain
from lazyckpt.containers.gguf.usage import sampling_settings
from lazyckpt.containers.gguf.vocabulary import (
    CONTINUATION,
    LOWEST_SCORE,
    SPACE,
    TO_SPACE,
    TokenType,
    is_character_map,
    merges_spelling,
)
from lazyckpt.errors import RefusedError
from lazyckpt.model.text import GENERATION_CONFIG, NAMED_TEMPLATES, TEMPLATE, TOKENIZER_CONFIG, TOKENIZER_JSON
from lazyckpt.namings.gguf import pre_tokenizers
from lazyckpt.storage.jsonfile import json_source
from lazyckpt.storage.source import ByteSource, MemorySource

_ADDED = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
_PADDING = re.compile(r"\[PAD\d+\]")
_WORDPIECE_IDS = {"bos": 101, "unk": 100, "sep": 102, "pad": 0, "mask": 103}
"""What llama.cpp takes if no key says."""
_BRACKETED = re.compile(r"\[\w+\]")
_ENTRIES_AT_ONCE = 4096


def _token_id(keys: Keys, key: str) -> int | None:
    tokens = keys.get(names.TOKENS)
    value = keys.get(key)
    is_known = isinstance(value, np.integer) and isinstance(tokens, Strings) and 0 <= int(value) < tokens.count
    return int(keys[key]) if is_known else None


def _role_ids(keys: Keys) -> dict[str, int]:
    """The id of each special token that a GGUF has, by roles such as `eos`."""
    is_wordpiece = plain(keys.get(names.KIND)) == pre_tokenizers.WORDPIECE
    defaults = {names.SPECIAL_IDS[role]: np.uint32(number) for role, number in _WORDPIECE_IDS.items() if is_wordpiece}
    ids = {role: _token_id({**defaults, **keys}, key) for role, key in names.SPECIAL_IDS.items()}
    return {role: number for role, number in ids.items() if number is not None}


def _stop_ids(keys: Keys, texts: Mapping[int, str]) -> list[int]:
    """The ids at which llama.cpp stops: those that keys name, then those of `texts` that it knows by their text."""
    stops = [_token_id(keys, key) for key in (names.SPECIAL_IDS["eos"], *names.FURTHER_STOPS)]
    by_text = pre_tokenizers.stops_among(texts.values())
    for role, known in pre_tokenizers.TABLE["infill_stops"].items():
        stops.append(_token_id(keys, f"{names.PREFIX}{role}_token_id"))
        by_text.update(known if stops[-1] is None else ())
    start = _token_id(keys, names.SPECIAL_IDS["bos"])
    stops += [number for number, text in texts.items() if text in by_text and number != start]
    return [stop for stop in dict.fromkeys(stops) if stop is not None]


def special_ids(keys: Keys) -> dict[str, Any]:
    """The config's BOS, EOS and padding ids, from a GGUF's keys. A missing one is None, to override defaults."""
    return {f"{role}_token_id": _token_id(keys, names.SPECIAL_IDS[role]) for role in ("bos", "eos", "pad")}


def from_keys(keys: Keys, note: Callable[[str], None]) -> dict[str, ByteSource]:
    """Builds the tokenizer's files, templates and generation config from a GGUF's keys."""
    if obstacle := _obstacle(keys):
        note(f"No tokenizer files can be made of this GGUF, since {obstacle}. Take them from the original model.")
        return {}
    imposed = pre_tokenizers.named(pre_tokenizers.OVERRULED.get(str(keys.get("general.architecture"))))
    rules = pre_tokenizers.named(keys.get(names.PRE_TOKENIZER))
    if imposed and rules and imposed.expressions != rules.expressions:
        note(
            f"AutoTokenizer splits text as {imposed.names[0]} for this architecture, and the GGUF as {rules.names[0]}. "
            "Load the folder's tokenizer with PreTrainedTokenizerFast."
        )
    ids = _role_ids(keys)
    wanted = {*ids.values(), *np.flatnonzero(np.isin(keys[names.TYPES], _ADDED)).tolist()}
    texts = {number: text for number, text in enumerate(keys[names.TOKENS]) if number in wanted}
    is_wordpiece = keys[names.KIND] == pre_tokenizers.WORDPIECE
    # llama.cpp prints generated tokens as they are, so only WordPiece, which loses the spaces, has them cleaned.
    settings: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast"}
    settings["clean_up_tokenization_spaces"] = is_wordpiece
    settings |= {f"{role}_token": texts[number] for role, number in ids.items()}
    if is_wordpiece and "bos_token" in settings:
        settings["cls_token"] = settings.pop("bos_token")
    generation = special_ids(keys) | sampling_settings(keys)
    generation["eos_token_id"] = _stop_ids(keys, texts) or None
    suppressed = keys.get(names.SUPPRESSED)
    if isinstance(suppressed, np.ndarray) and suppressed.dtype == np.int32:
        generation["suppress_tokens"] = suppressed[(suppressed >= 0) & (suppressed < len(keys[names.TYPES]))].tolist()
    files: dict[str, ByteSource] = {
        TOKENIZER_JSON: _TokenizerJson(keys),
        TOKENIZER_CONFIG: json_source(settings, TOKENIZER_CONFIG),
        GENERATION_CONFIG: json_source(generation, GENERATION_CONFIG),
    }
    for key, template in keys.items():
        if isinstance(template, str) and (named := re.fullmatch(rf"{CHAT_TEMPLATE}(?:\.(\w{{1,64}}))?", key)):
            path = f"{NAMED_TEMPLATES}{named[1]}.jinja" if named[1] else TEMPLATE
            files[path] = MemorySource(template.encode(errors="surrogateescape"), path)
    return files


def _merges_characters(keys: Keys) -> bool:
    """Whether a GGUF's tokenizer is BPE over characters with stored merges, as Gemma 4's is."""
    name = keys.get(names.PRE_TOKENIZER)
    is_named = keys[names.KIND] == pre_tokenizers.BYTE_LEVEL and str(name) in pre_tokenizers.OVER_CHARACTERS
    return is_named or keys[names.KIND] == pre_tokenizers.CHARACTER_BPE


def _obstacle(keys: Keys) -> str | None:
    kind = plain(keys.get(names.KIND))
    tokens = keys.get(names.TOKENS)
    if kind not in pre_tokenizers.KINDS or not isinstance(tokens, Strings):
        return f"its tokenizer is {kind!r:.40}"
    name = keys.get(names.PRE_TOKENIZER)
    if kind == pre_tokenizers.BYTE_LEVEL and not (pre_tokenizers.named(name) or _merges_characters(keys)):
        return f"lazyckpt does not know how the pre-tokenizer {plain(name)!r:.40} splits text"
    has_merges = kind in (pre_tokenizers.BYTE_LEVEL, pre_tokenizers.CHARACTER_BPE)
    if has_merges and not isinstance(keys.get(names.MERGES), Strings):
        return f"it lacks {names.MERGES}"
    if kind in (pre_tokenizers.WORDPIECE, pre_tokenizers.UNIGRAM) and "unk" not in _role_ids(keys):
        return f"it lacks {names.SPECIAL_IDS['unk']}"
    characters = keys.get(names.CHARACTER_MAP)
    if characters is not None and not (isinstance(characters, np.ndarray) and is_character_map(characters.tobytes())):
        return f"{names.CHARACTER_MAP} is damaged"
    for key in (names.TYPES, names.SCORES)[: 1 + (kind in (pre_tokenizers.SENTENCEPIECE, pre_tokenizers.UNIGRAM))]:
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
    """Serializes tokenizer.json in pieces, as its merges, or its tokens with scores, would take over 100 MB at once."""
    dumps = partial(json.dumps, ensure_ascii=False)
    model = document.pop("model")
    if model["type"] == "WordPiece":
        yield dumps(document | {"model": model})
        return
    longest = "merges" if "merges" in model else "vocab"
    entries = iter(model.pop(longest))
    yield dumps(document | {"model": model | {longest: []}}).removesuffix("]}}")
    separator = ""
    while batch := list(itertools.islice(entries, _ENTRIES_AT_ONCE)):
        yield separator + dumps(batch)[1:-1]
        separator = ", "
    yield "]}}"


def _document(keys: Keys) -> dict[str, Any]:
    texts = list(keys[names.TOKENS])
    types = keys[names.TYPES].tolist()
    while texts and types[len(texts) - 1] not in _ADDED[:2] and _PADDING.fullmatch(texts[-1]):
        texts.pop()
    kind = keys[names.KIND]
    if kind == pre_tokenizers.WORDPIECE:
        document = _wordpiece(keys, texts, types)
    elif kind == pre_tokenizers.UNIGRAM:
        document = _unigram(keys, texts, types)
    else:
        # Added tokens are listed here too. The library would number them afresh otherwise.
        numbers = {text: number for number, text in enumerate(texts)}
        is_byte_level = kind == pre_tokenizers.BYTE_LEVEL and not _merges_characters(keys)
        document = _byte_level(keys) if is_byte_level else _sentencepiece(keys, numbers, types)
        document["model"] |= {"type": "BPE", "vocab": numbers}
    added = [_added(keys, number, text, types[number]) for number, text in enumerate(texts) if types[number] in _ADDED]
    return {"version": "1.0", "added_tokens": added, **document, "post_processor": _template(keys, texts)}


def _added(keys: Keys, number: int, text: str, kind: int) -> dict[str, Any]:
    """An entry of `added_tokens`. It drops the spaces beside it where llama.cpp does, which goes by names."""
    name = str(keys.get("general.name")).lower()
    flags = dict.fromkeys(("single_word", "lstrip", "normalized", "rstrip"), False)
    if (
        str(keys.get(names.PRE_TOKENIZER)) in pre_tokenizers.MASK_STRIPPING_RULES
        or str(keys.get("general.architecture")) in pre_tokenizers.MASK_STRIPPING_ARCHITECTURES
    ):
        flags["lstrip"] = text == "<mask>"
    elif re.search(r"phi-?3", name):
        flags["rstrip"] = text not in pre_tokenizers.STRIPPING_TOKENS[1:]
    elif pre_tokenizers.MASK_STRIPPING_NAME in name:
        flags["lstrip"] = text == "[MASK]"
    is_special = kind != TokenType.USER_DEFINED or text in pre_tokenizers.SHOWN_TOKENS
    return {"id": number, "content": text, **flags, "special": is_special}


def _wordpiece(keys: Keys, texts: Sequence[str], types: Sequence[int]) -> dict[str, Any]:
    numbers = {}
    for number, text in enumerate(texts):
        # Older files leave the likes of `[unused0]` unmarked.
        is_whole = types[number] in _ADDED or text.startswith(SPACE) or _BRACKETED.fullmatch(text)
        spelled = text if types[number] in _ADDED else text.removeprefix(SPACE)
        numbers[spelled if is_whole else CONTINUATION + text] = number
    lowercases = bool(plain(keys.get(names.LOWERCASES, True)))
    strips_accents = bool(plain(keys.get(names.STRIPS_ACCENTS, lowercases)))
    normalizer = {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True}
    model = {"type": "WordPiece", "continuing_subword_prefix": CONTINUATION, "max_input_chars_per_word": 100}
    unknown = _role_ids(keys)["unk"]
    return {
        "normalizer": normalizer | {"lowercase": lowercases, "strip_accents": strips_accents},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": CONTINUATION, "cleanup": True},
        "model": model
        | {"unk_token": next((text for text in numbers if numbers[text] == unknown), ""), "vocab": numbers},
    }


def _unigram(keys: Keys, texts: Sequence[str], types: Sequence[int]) -> dict[str, Any]:
    joins_spaces = bool(plain(keys.get(names.JOINS_SPACES)))
    scheme = "always" if joins_spaces or plain(keys.get(names.ADDS_SPACE)) else "never"
    metaspace = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": joins_spaces}
    splitters = [{"type": "WhitespaceSplit"}, metaspace] if joins_spaces else [metaspace]
    normalizer = None
    if names.CHARACTER_MAP in keys:
        encoded = base64.b64encode(keys[names.CHARACTER_MAP].tobytes()).decode()
        normalizer = {"type": "Precompiled", "precompiled_charsmap": encoded}
    scores = np.nan_to_num(keys[names.SCORES].astype(np.float32)).tolist()
    # The lowest score sets that of an unknown letter, and llama.cpp takes it among the normal tokens.
    vocab = ((text, 0.0 if types[number] in _ADDED else scores[number]) for number, text in enumerate(texts))
    return {
        "normalizer": normalizer,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters},
        "decoder": metaspace,
        "model": {"type": "Unigram", "unk_id": _role_ids(keys)["unk"], "byte_fallback": False, "vocab": vocab},
    }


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
    normalizers: list[dict[str, Any]] = [TO_SPACE]
    decoders: list[dict[str, Any]] = [
        {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    has_merges = _merges_characters(keys)
    if not has_merges and plain(keys.get(names.ADDS_SPACE, True)):
        normalizers.insert(0, {"type": "Prepend", "prepend": SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    unknown = next((text for text, number in numbers.items() if types[number] == TokenType.UNKNOWN), None)
    merges = keys[names.MERGES] if has_merges else _merges(numbers, types, keys[names.SCORES].tolist())
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"unk_token": unknown, "fuse_unk": True, "byte_fallback": True, "merges": merges},
    }


def _merges(numbers: dict[str, int], types: Sequence[int], scores: Sequence[float]) -> Iterator[str]:
    """Derives BPE merges from SentencePiece scores: each pair of tokens that spells a third, best score first."""
    normal = [text for text, number in numbers.items() if types[number] == TokenType.NORMAL and " " not in text]
    ranked = sorted(normal, key=lambda text: -max(scores[numbers[text]], LOWEST_SCORE))
    return map(" ".join, merges_spelling(ranked, numbers))


def _ends(keys: Keys) -> tuple[int | None, int | None]:
    """The ids that llama.cpp puts before and after every text."""
    kind, ids = keys[names.KIND], _role_ids(keys)
    if kind == pre_tokenizers.WORDPIECE:
        return ids.get("bos"), ids.get("sep")
    name = pre_tokenizers.CHARACTER_BPE if kind == pre_tokenizers.CHARACTER_BPE else keys.get(names.PRE_TOKENIZER)
    rules = pre_tokenizers.named(name) if kind == pre_tokenizers.BYTE_LEVEL else None
    usually = rules.adds_bos if rules else kind == pre_tokenizers.SENTENCEPIECE
    is_forced = _merges_characters(keys) and pre_tokenizers.OVER_CHARACTERS[str(name)]["type"] == "GEMMA4"
    starts = is_forced or plain(keys.get(f"{names.PREFIX}add_bos_token", usually))
    ends = plain(keys.get(f"{names.PREFIX}add_eos_token", kind == pre_tokenizers.UNIGRAM))
    return ids.get("bos") if starts else None, ids.get("eos") if ends else None


def _template(keys: Keys, texts: Sequence[str]) -> dict[str, Any]:
    sides: dict[str, list[dict[str, Any]]] = {"bos": [], "eos": []}
    special_tokens = {}
    for number, side in zip(_ends(keys), sides.values(), strict=True):
        if number is not None and number < len(texts):
            side.append({"SpecialToken": {"id": texts[number], "type_id": 0}})
            special_tokens[texts[number]] = {"id": texts[number], "ids": [number], "tokens": [texts[number]]}
    first, second = ([*sides["bos"], {"Sequence": {"id": name, "type_id": 0}}, *sides["eos"]] for name in "AB")
    if keys[names.KIND] == pre_tokenizers.WORDPIECE:  # The second text of a pair has no start token, and type 1.
        rest = second[len(sides["bos"]) :]
        second = [{kind: item | {"type_id": 1} for kind, item in entry.items()} for entry in rest]
    return {"type": "TemplateProcessing", "single": first, "pair": first + second, "special_tokens": special_tokens}
