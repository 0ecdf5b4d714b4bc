"""Turns the user's texts, chats or token ids into sequences for a model."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

from lazyckpt.architectures.sizes import is_whole
from lazyckpt.errors import RefusedError
from lazyckpt.inference import Data
from lazyckpt.inference.data_files import ListedRecords, PlainText, Record, Records, records_in
from lazyckpt.inference.data_forms import Chat, sample_of
from lazyckpt.inference.network import Network
from lazyckpt.inference.tokenizing import Rendered, Tokenizing
from lazyckpt.model import Model
from lazyckpt.model.text import shared_length
from lazyckpt.storage.credentials import without_credentials

BUILTIN = "builtin"
DEFAULT_SAMPLES = 64
DEFAULT_LENGTH = 512
MOST_SAMPLES = 2048
LEAST_TOKENS = 128
_BUILTIN_FILE = Path(__file__).with_name("builtin.jsonl")
_CHARACTERS_A_TOKEN = 12  # At most, on average. It says how much of a long text to tokenize.
_PREAMBLE_SHARE = 4  # A system prompt gets at least a quarter of a sequence.


@dataclass(frozen=True)
class Tokens:
    """The sequences of token ids that a model is run on."""

    sequences: Sequence[Sequence[int]]

    @property
    def count(self) -> int:
        return sum(map(len, self.sequences))

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.sequences).encode()).hexdigest()[:16]


def tokens_of(
    data: Data, model: Model, network: Network, samples: int | None, length: int | None, *, option_prefix: str = ""
) -> Tokens:
    """Samples and tokenizes calibration or evaluation data. Given token ids, it applies no default count or length.

    `option_prefix` is what the user's names for `samples` and `length` start with, for messages.
    """
    samples_option, length_option = f"{option_prefix}samples", f"{option_prefix}length"
    records = _records_of(data)
    _require_count(samples_option, samples, 1, MOST_SAMPLES)
    _require_count(length_option, length, 2, network.positions)
    text_length = length or min(DEFAULT_LENGTH, network.positions)
    if not all(map(_is_ids, records.picked(range(min(records.count, 1))))):
        samples = samples or DEFAULT_SAMPLES
        length = text_length
    numbers = _spread(range(records.count), samples)
    if len(numbers) > MOST_SAMPLES:
        raise RefusedError(
            f"{records.label} has {len(numbers)} sequences; the limit is {MOST_SAMPLES}. Set {samples_option}."
        )

    tokenizing = Tokenizing(model)
    cutter = _Cutter(tokenizing, text_length, most=-(-(samples or 1) // max(1, len(numbers))))
    is_builtin = isinstance(data, str) and data == BUILTIN
    sequences: list[list[int]] = []
    for item in _with_shared_starts(
        _item(record, tokenizing, is_builtin=is_builtin) for record in records.picked(numbers)
    ):
        sequences += [item[:length]] if isinstance(item, list) else cutter.sequences(item)
    tokens = Tokens([sequence for sequence in _spread(sequences, samples) if len(sequence) > 1])
    _refuse_unusable(tokens, records.label, network, length_option)
    return tokens


def _require_count(option: str, value: Any, least: int, most: int) -> None:
    if value is not None and not (is_whole(value) and least <= value <= most):
        raise RefusedError(f"{option}: expected a whole number from {least} to {most}, found {value!r}.")


def _spread(items: Sequence[Any], count: int | None) -> Sequence[Any]:
    """Picks at most `count` evenly spaced items, since files are often sorted by topic."""
    if count is None or len(items) <= count:
        return items
    return [items[number * len(items) // count] for number in range(count)]


def _refuse_unusable(tokens: Tokens, label: str, network: Network, length_option: str) -> None:
    if tokens.count < LEAST_TOKENS:
        found = f"only {tokens.count} tokens" if tokens.count else "no text"
        raise RefusedError(f"{label} gives {found}. At least {LEAST_TOKENS} tokens are needed, and thousands are best.")
    if (longest := max(map(len, tokens.sequences))) > network.positions:
        raise RefusedError(
            f"{label} has a sequence of {longest} tokens; the model takes {network.positions}. Set {length_option}."
        )
    for extreme in (min(map(min, tokens.sequences)), max(map(max, tokens.sequences))):
        if not 0 <= extreme < network.vocabulary:
            raise RefusedError(
                f"{label} has the token id {extreme}, but the model's vocabulary has {network.vocabulary} tokens. "
                "Was it made with another tokenizer?"
            )


def _records_of(data: Any) -> Records:
    if isinstance(data, str) and "://" in data:
        raise RefusedError(f"{without_credentials(data)} is a URL, and data must be a local file. Download it first.")
    if isinstance(data, str | os.PathLike):
        return records_in(_BUILTIN_FILE if data == BUILTIN else Path(data))
    if hasattr(data, "keys") and hasattr(data, "tolist"):  # A column of pandas is indexed by labels.
        data = data.tolist()
    is_indexed = hasattr(data, "__len__") and hasattr(data, "__getitem__") and not hasattr(data, "keys")
    if not is_indexed or isinstance(data, bytes) or getattr(data, "ndim", 1) == 0:
        raise RefusedError(f"Expected a file, a list or 'builtin' as data, found {type(data).__name__}.")
    return ListedRecords(data, "The data")


def _is_ids(record: Record) -> bool:
    return not isinstance(record.value, PlainText) and isinstance(sample_of(record.value, record.place), list)


_Item = Rendered | PlainText | list[int]


def _item(record: Record, tokenizing: Tokenizing, *, is_builtin: bool) -> _Item:
    if isinstance(record.value, PlainText):
        return record.value
    sample = sample_of(record.value, record.place)
    if isinstance(sample, list):
        return sample
    if is_builtin and isinstance(sample, Chat):
        sample = replace(sample, needs_template=False)
    return tokenizing.rendered(sample, record.place)


def _with_shared_starts(items: Iterable[_Item]) -> Iterator[_Item]:
    """Marks the prefix that a calibration text shares with its neighbour, such as a system prompt, as boilerplate."""
    with_earlier = 0
    for item, following in pairwise(chain(items, [None])):
        assert item is not None
        with_later = 0
        if isinstance(item, Rendered):
            if isinstance(following, Rendered) and following.text != item.text:
                with_later = shared_length(item.text, following.text)
            item = item._replace(preamble=max(item.preamble, with_earlier, with_later))
        with_earlier = with_later
        yield item


class _Cutter:
    """Cuts sequences of up to `length` tokens out of texts: one from a chat, and up to `most` from any other."""

    def __init__(self, tokenizing: Tokenizing, length: int, most: int) -> None:
        self._tokenizing = tokenizing
        self._length = length
        self._most = most

    def sequences(self, text: Rendered | PlainText) -> list[list[int]]:
        """Cuts a text into token sequences, each of which starts with the token that the model expects."""
        if isinstance(text, Rendered) and text.is_templated:
            return [self._beginning(text, self._tokenizing.ids, self._length)]
        if isinstance(text, Rendered) and not text.text.strip():
            return []
        start = self._tokenizing.start
        room = self._length - len(start)
        if isinstance(text, Rendered) and (text.is_chat or self._most == 1):
            return [[*start, *self._beginning(text, self._tokenizing.ids_after_start, room)]]
        windows = self._windows(text.text if isinstance(text, Rendered) else text, room)
        return [[*start, *window] for window in _spread(windows, self._most)]

    def _beginning(self, text: Rendered, ids_of: Callable[[str], list[int]], room: int) -> list[int]:
        """Tokenizes a sample and truncates it to `room` tokens, cutting the middle of a long system prompt first."""
        ids = ids_of(text.text[: text.preamble + room * _CHARACTERS_A_TOKEN])
        if len(ids) <= room:
            return ids
        preamble = len(ids_of(text.text[: text.preamble]))
        kept = max(room // _PREAMBLE_SHARE, room - (len(ids) - preamble))
        if kept < preamble:
            ids = ids[: kept - kept // 2] + ids[preamble - kept // 2 :]
        return ids[:room]

    def _windows(self, text: str | PlainText, room: int) -> list[list[int]]:
        """Tokenizes passages from across a long text, and returns windows of at most `room` tokens."""
        size = room * _CHARACTERS_A_TOKEN
        if len(text) > self._most * size:
            places = [number * len(text) // self._most for number in range(self._most)]
            return [self._tokenizing.ids_after_start(passage)[:room] for passage in _passages(text, places, size)]
        (whole,) = _passages(text, [0], len(text))
        ids = self._tokenizing.ids_after_start(whole)
        return [ids[place : place + room] for place in range(0, len(ids), room)]


def _passages(text: str | PlainText, places: Sequence[int], size: int) -> Iterable[str]:
    return (text[place : place + size] for place in places) if isinstance(text, str) else text.passages(places, size)
