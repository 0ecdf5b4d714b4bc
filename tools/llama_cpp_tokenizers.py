"""Rewrites namings/gguf/tokenizers.json from llama.cpp's `llama-vocab.cpp` and transformers' `AutoTokenizer`.

python -m tools.llama_cpp_tokenizers .venv-llamacpp/source
"""

import json
import re
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

TABLE = Path(__file__).parents[1] / "lazyckpt/namings/gguf/tokenizers.json"
_STRING = r'"(?:[^"\\]|\\.)*"'


def _between(source: str, start: str, end: str) -> str:
    return source[source.index(start) :].partition(end)[0]


def _compared(code: str, variable: str) -> list[str]:
    """The string literals that a piece of C++ compares a variable with."""
    return [json.loads(text) for text in re.findall(rf"{re.escape(variable)} == ({_STRING})", code)]


def _expressions(source: str) -> dict[str, list[str]]:
    """The regular expressions of each `LLAMA_VOCAB_PRE_TYPE_*`."""
    found = {}
    switch = _between(source, "switch (vocab.get_pre_type())", "std::vector<std::string> regex_exprs")
    for case in switch.replace("default:", "case LLAMA_VOCAB_PRE_TYPE_DEFAULT:").split("break;"):
        expressions = [json.loads(text) for text in re.findall(_STRING, case)]
        found |= dict.fromkeys(re.findall(r"case LLAMA_VOCAB_PRE_TYPE_(\w+):", case), expressions)
    return found


def _pre_tokenizers(source: str) -> list[dict[str, Any]]:
    expressions = _expressions(source)
    chain = _between(source, 'tokenizer_pre == "default"', "unknown pre-tokenizer type")
    rows = []
    for branch in chain.split("else if"):
        (kind,) = re.findall(r"pre_type = LLAMA_VOCAB_PRE_TYPE_(\w+)", branch)
        row = {"names": _compared(branch, "tokenizer_pre"), "type": kind, "expressions": expressions[kind]}
        flags = ("ignore_merges", "add_bos", "escape_whitespaces")
        rows.append(row | {flag: f"{flag} = true" in branch for flag in flags})
    return rows


def _transformers_classes() -> dict[str, Any]:
    from transformers.models.auto import tokenization_auto as auto

    types = defaultdict(list)
    for model_type, name in sorted(auto.TOKENIZER_MAPPING_NAMES.items()):
        if name:
            types[name.removesuffix("Fast")].append(model_type)
    return {
        "model_types": {name: " ".join(listed) for name, listed in sorted(types.items())},
        "overruled": sorted(auto.MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS),
    }


def table(llama_cpp: Path) -> dict[str, Any]:
    """The table's content, from the folder of llama.cpp's source."""
    source = (llama_cpp / "src/llama-vocab.cpp").read_text(encoding="utf-8")
    source = re.sub(rf"({_STRING}|'(?:[^'\\\n]|\\.)')|//.*", lambda found: found[1] or "", source)
    infill = {
        role: _compared(_between(source, f"if (special_{role}_id == LLAMA_TOKEN_NULL)", "= t.second"), "t.first")
        for role in ("fim_pad", "fim_rep", "fim_sep")
    }
    stops = _compared(_between(source, "special_eog_ids.clear()", "special_eog_ids.insert(t.second)"), "t.first")
    return {
        "pre_tokenizers": _pre_tokenizers(source),
        "stops": stops,
        "infill_stops": infill,
        "transformers": _transformers_classes(),
    }


if __name__ == "__main__":
    TABLE.write_text(json.dumps(table(Path(sys.argv[1])), indent=1) + "\n", encoding="utf-8")
