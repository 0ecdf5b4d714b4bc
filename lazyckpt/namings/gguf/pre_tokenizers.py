"""The pre-tokenizers (rules for splitting text) that llama.cpp has built in. A GGUF holds only their name.

The expressions are those of the models' own `tokenizer.json`.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

BYTE_LEVEL = "gpt2"
SENTENCEPIECE = "llama"
"""The two values of `tokenizer.ggml.model` that lazyckpt knows."""

_STOP_TEXTS = {
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>"),
    *("<|return|>", "<|call|>", "<end_of_turn>", "<end_of_utterance>", "<EOT>", "[EOT]", "[EOS]", "<eos>"),
}

WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
"""What the `ByteLevel` step splits by, unless it is told not to."""
DIGIT = r"\p{N}"

_SHORT_NUMBER = r"\p{N}{1,3}"
_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_MARKS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_MARKS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")


def _either(*alternatives: str) -> tuple[str]:
    return ("|".join(alternatives),)


class PreTokenizer(NamedTuple):
    """One of llama.cpp's pre-tokenizers."""

    names: tuple[str, ...]
    """The one that is written, then others that mean the same."""
    expressions: tuple[str, ...]
    """Applied in turn."""
    ignores_merges: bool | None = False
    """Whether a piece that is in the vocabulary is taken whole. None for a vocabulary in which that changes nothing."""
    normalizes_nfc: bool = False
    """Whether the model's own tokenizer first normalizes to NFC. llama.cpp never does."""


_LLAMA3 = _either(_ENDINGS, _LEAD + r"\p{L}+", _SHORT_NUMBER, _MARKS, _SPACES)
_DEEPSEEK_WORDS = _either(
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+""",
    r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
    r" ?[\p{P}\p{S}]+[\r\n]*",
    _SPACES,
)
PRE_TOKENIZERS = (
    PreTokenizer(("gpt-2", "phi-2"), (WORDS,)),
    PreTokenizer(("olmo", "mpt"), (WORDS,), normalizes_nfc=True),
    PreTokenizer(("smollm", "refact", "starcoder"), (DIGIT, WORDS)),
    PreTokenizer(("llama-bpe", "llama3", "llama-v3", "glm4"), _LLAMA3, ignores_merges=True),
    PreTokenizer(("dbrx", "smaug-bpe", "chatglm-bpe"), _LLAMA3),
    PreTokenizer(
        ("qwen2", "deepseek-r1-qwen"), _either(_ENDINGS, _LEAD + r"\p{L}+", DIGIT, _MARKS, _SPACES), normalizes_nfc=True
    ),
    PreTokenizer(
        ("qwen35",),
        _either(_ENDINGS, _LEAD + r"[\p{L}\p{M}]+", DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACES),
        normalizes_nfc=True,
    ),
    PreTokenizer(("deepseek-v3",), (_SHORT_NUMBER, "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+", *_DEEPSEEK_WORDS)),
    PreTokenizer(("tekken",), _either(*_CASED_WORDS, DIGIT, _MARKS_AND_SLASHES, _SPACES), ignores_merges=True),
    PreTokenizer(
        ("gpt-4o",),
        _either(*(f"{word}{_ENDINGS}?" for word in _CASED_WORDS), _SHORT_NUMBER, _MARKS_AND_SLASHES, _SPACES),
        ignores_merges=None,
    ),
)

ADDING_BOS = ("llama-bpe", "llama3", "llama-v3", "tekken")
"""The names under which llama.cpp starts each text with the start token, if no key says."""

STRIPPING_NAME = "Phi-3"
STRIPPING_TOKENS = ("</s>", "<unk>", "<s>", "<|endoftext|>")
"""If `general.name` holds that name, llama.cpp drops the spaces after special tokens. It then needs these tokens."""


def stops_among(texts: Iterable[str]) -> set[str]:
    """The tokens of a vocabulary at which llama.cpp always stops generating, recognising them by their text."""
    stops = _STOP_TEXTS.intersection(texts)
    if {"<|return|>", "<|call|>"} <= stops:  # In gpt-oss's format, this ends a message and not the answer.
        stops.discard("<|end|>")
    return stops


def matching(expressions: Sequence[str], *, ignores_merges: bool, normalizes_nfc: bool) -> PreTokenizer | None:
    """The pre-tokenizer that splits by these regular expressions, if llama.cpp has one."""
    spelled = tuple(expression.replace("\r", r"\r").replace("\n", r"\n") for expression in expressions)
    alike = [
        one for one in PRE_TOKENIZERS if one.expressions == spelled and one.ignores_merges in (ignores_merges, None)
    ]
    return max(alike, key=lambda one: one.normalizes_nfc == normalizes_nfc, default=None)


def named(name: object) -> PreTokenizer | None:
    return next((one for one in PRE_TOKENIZERS if isinstance(name, str) and name in one.names), None)
