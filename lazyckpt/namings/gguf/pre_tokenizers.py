"""The pre-tokenizers (rules for splitting text) that llama.cpp has built in. A GGUF holds only their name.

tools/llama_cpp_tokenizers.py reads them off llama.cpp's source. Where that only approximates a model's regular
expression, the model's own is stated here.
"""

import json
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

TABLE: dict[str, Any] = json.loads(Path(__file__).with_name("tokenizers.json").read_bytes())

BYTE_LEVEL = "gpt2"
SENTENCEPIECE = "llama"
CHARACTER_BPE = "gemma4"
WORDPIECE = "bert"
UNIGRAM = "t5"
KINDS = (BYTE_LEVEL, SENTENCEPIECE, CHARACTER_BPE, WORDPIECE, UNIGRAM)
"""The values of `tokenizer.ggml.model` that lazyckpt knows."""

WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
"""What the `ByteLevel` step splits by, unless it is told not to."""
DIGIT = r"\p{N}"
PUNCTUATION = r"[\p{P}\$\+<=>\^~\|`]"

_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_RESPELLED = {
    "\r": r"\r",
    "\n": r"\n",
    "(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])": _ENDINGS,
    "'(?:[sSdDmMtT]|[lL][lL]|[vV][eE]|[rR][eE])": _ENDINGS,
    "'(?i:[sdmt]|ll|ve|re)": _ENDINGS,
    "'(?:[sdmt]|ll|ve|re)": "'s|'t|'re|'ve|'m|'ll|'d",
    _LEAD + r"+\p{L}": _LEAD + r"\p{L}",
    _SIGNS + r"+[\r\n]": _SIGNS + r"[\r\n]",
    r"\p{N}{1}": DIGIT,
    r"|\s*[\r\n]|": r"|\s*[\r\n]+|",
    "[.,!?…。\uff0c、।\u06d4،]": ".,!?…。\uff0c、।\u06d4،",
}
"""Parts of regular expressions, and another spelling of each that matches the same text."""


def _cased(ending: str, number: str, breaks: str = r"[\r\n/]*", but: str = "") -> str:
    """The expression that splits words where lower case turns to upper case."""
    upper, lower = (rf"[{letters}\p{{Lm}}\p{{Lo}}\p{{M}}{but}]" for letters in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
    return f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}|{number}|{_SIGNS}{breaks}|{_SPACES}"


_O200K = _cased(f"{_ENDINGS}?", r"\p{N}{1,3}")
_ORIGINALS = {
    "TEKKEN": _cased("", DIGIT),
    **dict.fromkeys(("GPT4O", "MINIMAX_M2", "GRANITE_EMB_MULTI"), _O200K),
    "KIMI_K2": r"[\p{Han}]+|" + _cased(f"{_ENDINGS}?", r"\p{N}{1,3}", r"[\r\n]*", r"&&[^\p{Han}]"),
}
_THOUSANDS = {r"\p{AFMoE_digits}": r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))"}
_MARKS = "combining marks, as in Hindi and Thai, and capitals beyond ASCII within a word"
_CAPITALS = "capitals within a word"
_BEFORE_NUMBERS = "several spaces before a number"
_DIFFERENCES = {
    **dict.fromkeys(("TEKKEN", "GPT4O", "MINIMAX_M2"), _MARKS),
    "GRANITE_EMB_MULTI": "capitals beyond ASCII within a word",
    "YOUTU": _CAPITALS,
    "KIMI_K2": f"combining marks, as in Hindi and Thai, and {_CAPITALS}",
    "TINY_AYA": f"{_CAPITALS}, long numbers that touch a letter, and {_BEFORE_NUMBERS}",
    "AFMOE": _BEFORE_NUMBERS,
    **dict.fromkeys(("DEEPSEEK_LLM", "DEEPSEEK_CODER"), "spaces beyond ASCII"),
    "SUPERBPE": "digits beyond ASCII",
    "LAGUNA": "carriage returns",
}
_NORMALIZING = ("olmo", "mpt", "qwen2", "qwen35", "command-r")
_WRITTEN_FIRST = ("gpt-2", "olmo", "smollm", "llama-bpe", "dbrx", "qwen2", "deepseek-v3", "gpt-4o", "bloom")
"""Of names that split alike, these are known to the most releases of llama.cpp."""


class PreTokenizer(NamedTuple):
    """One of llama.cpp's pre-tokenizers for byte-level BPE."""

    names: tuple[str, ...]
    """The one that is written, then others that mean the same."""
    expressions: tuple[str, ...]
    """Applied in turn."""
    ignores_merges: bool | None
    """Whether a piece that is in the vocabulary is taken whole. None for a vocabulary in which that changes nothing."""
    normalizes_nfc: bool
    """Whether the model's own tokenizer first normalizes to NFC. llama.cpp never does."""
    adds_bos: bool
    """Whether llama.cpp starts each text with the start token, if no key says."""
    difference: str | None
    """The kinds of text that llama.cpp splits otherwise than the expressions do."""


def _respelled(expression: str) -> str:
    for old, new in _RESPELLED.items():
        expression = expression.replace(old, new)
    return WORDS if expression == WORDS.removesuffix(r"|\s+") else _THOUSANDS.get(expression, expression)


def _from_row(row: dict[str, Any]) -> PreTokenizer:
    names = tuple(sorted(row["names"], key=lambda name: name not in _WRITTEN_FIRST))
    kind = row["type"]
    expressions = (_ORIGINALS[kind],) if kind in _ORIGINALS else tuple(map(_respelled, row["expressions"]))
    ignores_merges = None if kind == "GPT4O" else row["ignore_merges"]
    is_nfc = names[0] in _NORMALIZING
    return PreTokenizer(names, expressions, ignores_merges, is_nfc, row["add_bos"], _DIFFERENCES.get(kind))


PRE_TOKENIZERS = tuple(
    _from_row(row) for row in TABLE["pre_tokenizers"] if not row["escape_whitespaces"] and row["type"] != "WHITESPACE"
)
OVER_CHARACTERS = {name: row for row in TABLE["pre_tokenizers"] if row["escape_whitespaces"] for name in row["names"]}
"""The names under which BPE merges characters, with SentencePiece's mark for a space, and not bytes."""

_OTHER_STEPS = {
    (r"MergedWithNext (?:\r?\n)+(?!\r?\n)",): (r"[^\n]+|[\n]+",),
    (f"{PUNCTUATION}+", WORDS, r"\p{N}+", "[0-9][0-9][0-9]"): (f"{PUNCTUATION}+", WORDS, "[0-9][0-9][0-9]"),
    (
        r"\p{Nd}{1,510}(?=(?>\p{Nd}{510})*(?:\P{Nd}|$))|\G\p{Nd}{510}",
        r"\A\p{Nd}{1,2}(?=\p{Nd}{3}+\z)",
        r"\A\p{Nd}{3}|\G\p{Nd}{3}",
    ): tuple(_THOUSANDS.values()),
}
"""The first steps of published tokenizers (Laguna, Falcon and Trinity), and what llama.cpp runs in their place."""
OVERRULED = {"qwen2": "qwen2", "qwen35": "qwen35", "qwen35moe": "qwen35"}
"""The architectures for which `AutoTokenizer` ignores the rules in a folder, and the pre-tokenizer that it takes."""

STRIPPING_NAME = "Phi-3"
STRIPPING_TOKENS = ("</s>", "<unk>", "<s>", "<|endoftext|>")
"""If `general.name` holds that name, llama.cpp drops the spaces after special tokens. It then needs these tokens."""
MASK_STRIPPING_NAME = "modern-bert"
"""If `general.name` holds this, llama.cpp drops the spaces before `[MASK]`."""
MASK_STRIPPING_RULES = ("jina-v2-code", "jina-v2-de", "jina-v2-es")
MASK_STRIPPING_ARCHITECTURES = ("nomic-bert-moe", "jina-bert-v3")
"""Under these pre-tokenizers and architectures, llama.cpp drops the spaces before `<mask>`."""
SHOWN_TOKENS = (
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"),
    *("<|tool_response>", "<tool_response|>", '<|"|>'),
)
"""Gemma 4's special tokens that llama.cpp must print, since its server finds thoughts and tool calls by them."""


def stops_among(texts: Iterable[str]) -> set[str]:
    """The tokens of a vocabulary at which llama.cpp always stops generating, recognising them by their text."""
    stops = set(TABLE["stops"]).intersection(texts)
    if stops & {"<|call|>", "<|calls|>"} and stops & {"<|return|>", "<|flush|>"}:
        stops.discard("<|end|>")  # In gpt-oss's format, this ends a message and not the answer.
    if "<|tool_response>" in stops:  # In Gemma 4, this is an HTML tag.
        stops.discard("</s>")
    return stops


def _composed(expressions: Iterable[str]) -> list[str]:
    """The expressions in NFC, since editors have normalized some letters in copies of them."""
    return [unicodedata.normalize("NFC", expression) for expression in expressions]


def matching(expressions: Sequence[str], *, ignores_merges: bool, normalizes_nfc: bool) -> PreTokenizer | None:
    """The pre-tokenizer that splits by these regular expressions: if there is a choice, one that merges alike."""
    spelled = tuple(map(_respelled, expressions))
    for first, instead in _OTHER_STEPS.items():
        if spelled[: len(first)] == first:
            spelled = (*instead, *spelled[len(first) :])
    return max(
        (one for one in PRE_TOKENIZERS if _composed(one.expressions) == _composed(spelled)),
        key=lambda one: (
            one.ignores_merges in (ignores_merges, None),
            one.names[0] in _WRITTEN_FIRST or one.normalizes_nfc,
            one.normalizes_nfc == normalizes_nfc,
        ),
        default=None,
    )


def named(name: object) -> PreTokenizer | None:
    """The pre-tokenizer for byte-level BPE that llama.cpp knows by this name."""
    return next((one for one in PRE_TOKENIZERS if isinstance(name, str) and name in one.names), None)
