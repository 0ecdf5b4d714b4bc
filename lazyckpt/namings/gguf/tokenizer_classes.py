"""The tokenizer classes of transformers that take only the vocabulary from their files, and bring their own rules."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from lazyckpt.namings.gguf import pre_tokenizers
from lazyckpt.namings.gguf.pre_tokenizers import BYTE_LEVEL, SENTENCEPIECE, UNIGRAM, WORDPIECE

_GENERIC = ("TokenizersBackend", "PythonBackend", "PreTrainedTokenizer", "MistralCommonBackend")


class TokenizerClass(NamedTuple):
    """What one of transformers' tokenizer classes does, whatever `tokenizer.json` says."""

    kind: str
    special: Mapping[str, str]
    """The default special tokens, by roles such as `eos`."""
    pre_tokenizer: str | None = None
    """llama.cpp's name for its way of splitting text."""
    ends: tuple[str | None, str | None] | None = None
    """The roles of the tokens that it puts before and after every text. None if it leaves that to the files."""
    first_tokens: tuple[str, ...] = ()
    """What it puts in place of the first three tokens of a SentencePiece model, which shifts the other ids."""
    sentinels: int = 0
    """How many `<extra_id_N>` tokens it appends to a SentencePiece model by default."""


_END_OF_TEXT = dict.fromkeys(("unk", "bos", "eos"), "<|endoftext|>")
_QWEN = dict.fromkeys(("unk", "eos", "pad"), "<|endoftext|>")
_FAIRSEQ = {"bos": "<s>", "cls": "<s>", "eos": "</s>", "sep": "</s>", "unk": "<unk>", "pad": "<pad>", "mask": "<mask>"}
BERT = TokenizerClass(
    WORDPIECE, {role: f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")}, ends=("cls", "sep")
)
_CLASSES = {
    "GPT2Tokenizer": TokenizerClass(BYTE_LEVEL, _END_OF_TEXT, "gpt-2"),
    "GPTNeoXTokenizer": TokenizerClass(BYTE_LEVEL, _END_OF_TEXT | {"pad": "<|padding|>"}, "olmo"),
    "RobertaTokenizer": TokenizerClass(BYTE_LEVEL, _FAIRSEQ, "gpt-2", ("cls", "sep")),
    "CohereTokenizer": TokenizerClass(BYTE_LEVEL, {"bos": "<BOS_TOKEN>", "eos": "<|END_OF_TURN_TOKEN|>"}, "command-r"),
    "Qwen2Tokenizer": TokenizerClass(BYTE_LEVEL, _QWEN, "qwen2"),
    "Qwen3_5Tokenizer": TokenizerClass(BYTE_LEVEL, _QWEN, "qwen35"),
    "LlamaTokenizer": TokenizerClass(SENTENCEPIECE, {"unk": "<unk>", "bos": "<s>", "eos": "</s>"}),
    "BertTokenizer": BERT,
    "DistilBertTokenizer": BERT,
    "XLMRobertaTokenizer": TokenizerClass(
        UNIGRAM, _FAIRSEQ, ends=("bos", "eos"), first_tokens=("<s>", "<pad>", "</s>", "<unk>")
    ),
    "T5Tokenizer": TokenizerClass(
        UNIGRAM, {"eos": "</s>", "unk": "<unk>", "pad": "<pad>"}, ends=(None, "eos"), sentinels=100
    ),
}
TIKTOKEN_SPECIALS = {
    "QWenTokenizer": ("<|endoftext|>", "<|im_start|>", "<|im_end|>", *(f"<|extra_{index}|>" for index in range(205))),
}
"""The special tokens that follow a tiktoken vocabulary, for the classes that list them only in their code."""


def auto_class(config: Mapping[str, Any], tokenizer_config: Mapping[str, Any]) -> TokenizerClass | None:
    """The class that `AutoTokenizer` picks for a model's two configs. None if it follows the files' own rules."""
    table = pre_tokenizers.TABLE["transformers"]
    model_type = config.get("model_type")
    usual = next((name for name, types in table["model_types"].items() if model_type in types.split()), None)
    stated = str(tokenizer_config.get("tokenizer_class") or config.get("tokenizer_class") or "").removesuffix("Fast")
    if model_type in table["overruled"] or not stated:
        return _CLASSES.get(usual or "")
    has_own_code = "auto_map" in tokenizer_config
    return None if usual in _GENERIC and not has_own_code else _CLASSES.get(stated)
