"""A reduced draft vocabulary: which of the base's tokens the head can propose.

Two tensors record it. Draft token `i` is the base's `i + d2t[i]`, and `t2d` marks the base's tokens
that the head has. speculators builds them in `build_vocab_mappings_from_distribution`:
https://github.com/vllm-project/speculators
"""

import json
import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lazyckpt.architectures.sizes import is_whole
from lazyckpt.errors import RefusedError, some
from lazyckpt.graph.device import HostArray
from lazyckpt.graph.dtypes import BOOL, INT32, INT64
from lazyckpt.graph.node import Node
from lazyckpt.graph.peek import peek
from lazyckpt.graph.stored import constant
from lazyckpt.steps.draft.options import whole_numbers
from lazyckpt.storage.sizes import MIB

_LARGEST_FILE = 16 * MIB
_MAP_DTYPES = {"d2t": (INT64, INT32), "t2d": (BOOL,)}


def choose_tokens(choice: Any, vocabulary: int) -> HostArray:
    """The token ids of a reduced draft vocabulary, in order, from a count, the ids themselves, or a JSON file."""
    if isinstance(choice, str) and _spells_count(choice):
        choice = int(choice)
    if is_whole(choice):
        if not 0 < choice <= vocabulary:
            raise RefusedError(
                f"draft_vocab: expected from 1 to {vocabulary} tokens, the base's count, found {choice}."
            )
        return np.arange(choice, dtype=np.int64)
    if isinstance(choice, str | os.PathLike):
        ids = _read_ids(Path(choice))
    else:
        ids = whole_numbers(choice, "draft_vocab")
    _check_ids(ids, vocabulary, "draft_vocab")
    return np.array(sorted(ids), np.int64)


def token_maps(ids: HostArray, vocabulary: int) -> dict[str, Node]:
    """The tensors `d2t` and `t2d` that map a draft vocabulary to the base's. Empty if the two are the same."""
    if len(ids) == vocabulary and is_increasing(ids):
        return {}
    present = np.zeros(vocabulary, np.bool_)
    present[ids] = True
    return {"d2t": constant(ids - np.arange(len(ids)), INT64), "t2d": constant(present, BOOL)}


def read_tokens(tensors: Mapping[str, Node], count: int, vocabulary: int) -> HostArray:
    """The base model's token id for each of the `count` output rows of a trained draft head."""
    offsets = tensors.get("d2t")
    marks = tensors.get("t2d")
    _check_map("d2t", offsets, count, vocabulary)
    _check_map("t2d", marks, count, vocabulary)
    marked = None if marks is None else np.flatnonzero(peek(marks))
    if offsets is not None:
        ids = peek(offsets) + np.arange(count, dtype=np.int64)
    elif marked is not None:
        ids = marked
    elif count == vocabulary:
        return np.arange(count, dtype=np.int64)
    else:
        raise RefusedError(f"The head has {count} tokens and the base {vocabulary}, but there is no d2t to map them.")
    _check_ids(ids.tolist(), vocabulary, "The head's d2t")
    if len(ids) != count or (marked is not None and not np.array_equal(marked, np.sort(ids))):
        raise RefusedError(f"The head's t2d does not mark the {count} tokens that its d2t and lm_head.weight have.")
    return ids


def _spells_count(text: str) -> bool:
    """Whether text from the command line is a number, and not the name of a file."""
    return text.isascii() and text.removeprefix("-").isdigit() and len(text) < 20


def _check_map(name: str, node: Node | None, count: int, vocabulary: int) -> None:
    """Refuses a draft head's token map (`d2t` or `t2d`) of the wrong length or dtype."""
    length = count if name == "d2t" else vocabulary
    dtypes = _MAP_DTYPES[name]
    if node is not None and (node.shape != (length,) or node.dtype not in dtypes):
        raise RefusedError(
            f"The head's {name} is {node.dtype}{list(node.shape)}; expected {dtypes[0]}[{length}] for "
            f"{count} draft tokens out of the base's {vocabulary}. Was it trained for another model?"
        )


def is_increasing(ids: HostArray) -> bool:
    return bool((np.diff(ids) > 0).all())


def _check_ids(ids: list[int], vocabulary: int, what: str) -> None:
    if outside := [str(token) for token in ids if not 0 <= token < vocabulary]:
        raise RefusedError(f"{what}: expected the base's token ids, 0 to {vocabulary - 1}, found {some(outside)}.")
    if repeated := [str(token) for token, count in Counter(ids).items() if count > 1]:
        raise RefusedError(f"{what}: expected each token once, found {some(repeated)} repeated.")


def _read_ids(path: Path) -> list[int]:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
    except (OSError, ValueError, RuntimeError) as error:
        raise RefusedError(f"draft_vocab: expected a count or a JSON file of token ids: {error}.") from error
    if len(data) > _LARGEST_FILE:
        raise RefusedError(f"draft_vocab: {path} is too large to be a JSON list of token ids.")
    try:
        return whole_numbers(json.loads(data), str(path))
    except (ValueError, RecursionError) as error:
        raise RefusedError(f"draft_vocab: {path} is not a JSON list of token ids: {error}.") from error
