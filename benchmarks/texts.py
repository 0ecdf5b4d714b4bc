"""Token ids to calibrate on and to evaluate on, from texts that Python and Debian ship. The two share no source."""

import importlib
import inspect
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from benchmarks.measure import LLAMA_CPP

LENGTH = 256
_READ_CHARACTERS = 60_000
_FORTUNES = Path("/usr/share/games/fortunes")
_LICENCES = Path("/usr/share/common-licenses")
_OTHER_CODE = ("src/llama-batch.cpp", "ggml/src/ggml-alloc.c", "src/llama-grammar.cpp", "ci/run.sh")
_REQUESTS = ("Tell me something from your {} file.", "Another one, please.", "Do you know a better one?", "Go on.")


def evaluation_ids(tokenizer: Any) -> list[list[int]]:
    """16 sequences of Python's reference manual, licences and prose."""
    texts = [
        *_manual("assignment calls execmodel import try comparisons"),
        *((_LICENCES / name).read_text() for name in ("GPL-3", "Apache-2.0", "MPL-2.0", "Artistic")),
        *_prose("literature science law education food medicine"),
    ]
    return _sequences(tokenizer, texts, each=1)


def calibration_ids(tokenizer: Any, count: int = 32) -> list[list[int]]:
    """Sequences of English prose, the manual and Python code. `count` is a multiple of 16."""
    texts = [
        *_prose("people work politics art wisdom computers cookie songs-poems definitions humorists"),
        *_manual("string-methods formatstrings debugger"),
        *(inspect.getsource(importlib.import_module(name)) for name in ("argparse", "difflib", "statistics")),
    ]
    return _sequences(tokenizer, texts, each=count // len(texts))


def unseen_ids(tokenizer: Any) -> dict[str, list[list[int]]]:
    """Four sequences each of kinds of text that the calibration has none of."""
    questions = (_question_and_answer(name) for name in ("riddles", "pets", "sports", "linux"))
    chats = [tokenizer.apply_chat_template(turns, tokenize=False) for turns in questions]
    code = [(LLAMA_CPP / "source" / name).read_text() for name in _OTHER_CODE]
    german = _prose("de/anekdoten de/zitate de/witze de/wusstensie")
    kinds = {"C++ and shell": code, "German": german}
    # A chat begins at its start. After a first token that ends a turn, granite itself predicts only noise.
    openings = [tokenizer.encode(chat, add_special_tokens=False)[:LENGTH] for chat in chats]
    return {"chat": openings} | {kind: _sequences(tokenizer, texts, each=1) for kind, texts in kinds.items()}


def _question_and_answer(topic: str) -> list[dict[str, str]]:
    """A long chat, in which the assistant answers each request with a saying."""
    turns = []
    for number, saying in enumerate(_prose(topic)[0].split("\n\n")[:40]):
        turns.append({"role": "user", "content": _REQUESTS[number % len(_REQUESTS)].format(topic)})
        turns.append({"role": "assistant", "content": saying})
    return turns


def _manual(names: str) -> list[str]:
    return [topics[name] for name in names.split()]


def _prose(names: str) -> list[str]:
    if not _FORTUNES.is_dir():
        raise SystemExit("This benchmark reads Debian's fortunes: apt-get install fortunes fortunes-de")
    files = (_FORTUNES / name for name in names.split())
    return ["\n\n".join(file.read_text(errors="replace").split("\n%\n")) for file in files]


def _sequences(tokenizer: Any, texts: list[str], each: int) -> list[list[int]]:
    """From the middle of each of a text's equal parts."""
    sequences = []
    for text in texts:
        ids = tokenizer.encode(text[:_READ_CHARACTERS], add_special_tokens=False, verbose=False)
        part = len(ids) // each
        for start in range((part - LENGTH) // 2, each * part, part):
            sequences.append(ids[start : start + LENGTH])
    return sequences
