"""Turns the user's texts, chats or token ids into sequences for a model."""

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from lazyckpt.architectures.sizes import is_whole
from lazyckpt.errors import RefusedError
from lazyckpt.inference import Data, private
from lazyckpt.inference.network import Network
from lazyckpt.loaders.transformers.meta import offline_and_quiet, vetted
from lazyckpt.model import Model
from lazyckpt.model.configs import with_quantization_config
from lazyckpt.storage.local import LocalFile
from lazyckpt.storage.sizes import MIB, format_size

BUILTIN = "builtin"
DEFAULT_SAMPLES = 64
DEFAULT_LENGTH = 512
MOST_SAMPLES = 2048
LEAST_TOKENS = 128
_LARGEST_FILE = 64 * MIB
_CHARACTERS_A_TOKEN = 12  # At most, on average. It says how much of a long text to tokenize.
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")
_VOCABULARY_FILE = re.compile(r"tokenizer\.json|tekken\.json|vocab\.\w+|[^/]+\.model")
_TOKENIZER_FILE = re.compile(
    rf"{_VOCABULARY_FILE.pattern}|(tokenizer_config|merges|special_tokens_map|added_tokens|chat_template)\.\w+"
)


@dataclass(frozen=True)
class Tokens:
    sequences: Sequence[Sequence[int]]

    @property
    def count(self) -> int:
        return sum(map(len, self.sequences))

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.sequences).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class _Record:
    place: str
    """Where it came from, for messages."""
    value: Any


def tokens_of(data: Data, model: Model, network: Network, samples: int | None, length: int | None) -> Tokens:
    """Token ids are all taken as they are, unless `samples` or `length` says otherwise."""
    label, records = _records_of(data)
    _require_count("samples", samples, 1, MOST_SAMPLES)
    _require_count("length", length, 2, network.positions)
    if not all(isinstance(record.value, list) and not _is_chat(record.value) for record in records):
        samples = samples or DEFAULT_SAMPLES
        length = length or min(DEFAULT_LENGTH, network.positions)
    chosen = _spread(records, samples)
    encoder = _Encoder(model, length)
    share = -(-(samples or 1) // max(1, len(chosen)))
    sequences = _spread([each for record in chosen for each in encoder.sequences(record, share)], samples)
    tokens = Tokens([sequence for sequence in sequences if len(sequence) > 1])
    _refuse_unusable(tokens, label, network)
    return tokens


def has_tokenizer(model: Model) -> bool:
    return any(map(_VOCABULARY_FILE.fullmatch, model.files))


def _require_count(option: str, value: Any, least: int, most: int) -> None:
    if value is not None and not (is_whole(value) and least <= value <= most):
        raise RefusedError(f"{option}: expected a whole number from {least} to {most}, found {value!r}.")


def _spread(items: Sequence[Any], count: int | None) -> Sequence[Any]:
    """At most `count`, evenly spaced, since files are often sorted by topic."""
    if count is None or len(items) <= count:
        return items
    return [items[number * len(items) // count] for number in range(count)]


def _refuse_unusable(tokens: Tokens, label: str, network: Network) -> None:
    if tokens.count < LEAST_TOKENS:
        found = f"only {tokens.count} tokens" if tokens.count else "no text"
        raise RefusedError(f"{label} gives {found}. At least {LEAST_TOKENS} tokens are needed, and thousands are best.")
    if len(tokens.sequences) > MOST_SAMPLES:
        raise RefusedError(f"{label} has {len(tokens.sequences)} sequences; the limit is {MOST_SAMPLES}. Set samples.")
    if (longest := max(map(len, tokens.sequences))) > network.positions:
        raise RefusedError(
            f"{label} has a sequence of {longest} tokens; the model takes {network.positions}. Set length."
        )
    for extreme in (min(map(min, tokens.sequences)), max(map(max, tokens.sequences))):
        if not 0 <= extreme < network.vocabulary:
            raise RefusedError(
                f"{label} has the token id {extreme}, but the model's vocabulary has {network.vocabulary} tokens. "
                "Was it made with another tokenizer?"
            )


def _records_of(data: Data) -> tuple[str, list[_Record]]:
    if isinstance(data, str) and data == BUILTIN:
        return "The builtin text", _json_lines(Path(__file__).with_name("builtin.jsonl").read_text("utf-8"), BUILTIN)
    if isinstance(data, str | os.PathLike):
        return str(data), _read(Path(data))
    if hasattr(data, "tolist"):
        data = data.tolist()
    if not isinstance(data, Sequence) or isinstance(data, bytes):
        raise RefusedError(f"Expected a file, a list or 'builtin' as data, found {type(data).__name__}.")
    return "The data", _items(data, "The data")


def _read(path: Path) -> list[_Record]:
    size = LocalFile(path).size
    if size > _LARGEST_FILE:
        raise RefusedError(f"{path} has {format_size(size)}; the limit is {format_size(_LARGEST_FILE)}. Use a part.")
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise RefusedError(f"{path} is not UTF-8 text (at byte {error.start}). Save it as UTF-8.") from error
    except OSError as error:
        raise RefusedError(f"Cannot read {path}: {error.strerror}.") from error
    if "\0" in text:
        raise RefusedError(f"{path} is not UTF-8 text: it holds zero bytes. Save it as UTF-8.")
    suffix = path.suffix.lower()
    if suffix in (".jsonl", ".ndjson"):
        return _json_lines(text, str(path))
    if suffix != ".json":
        return [_Record(str(path), text.strip())]
    items = _parsed(text, str(path))
    if not isinstance(items, list):
        raise RefusedError(f"{path}: expected a JSON list, such as one of lists of token ids.")
    return _items(items, str(path))


def _json_lines(text: str, label: str) -> list[_Record]:
    places = {f"{label}, line {number}": line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    return [_Record(place, _parsed(line, place)) for place, line in places.items()]


def _items(items: Sequence[Any], label: str) -> list[_Record]:
    values = [item.tolist() if hasattr(item, "tolist") else item for item in items]
    values = [list(value) if isinstance(value, tuple | range) else value for value in values]
    return [_Record(f"{label}, item {number}", value) for number, value in enumerate(values, 1)]


def _parsed(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        advice = " If it has one object a line, name it .jsonl." if "Extra data: line 2" in str(error) else ""
        raise RefusedError(f"{place} is not valid JSON ({error}).{advice}") from error


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(message, Mapping) for message in value)


class _Encoder:
    def __init__(self, model: Model, length: int | None) -> None:
        self._model = model
        self._length = length

    def sequences(self, record: _Record, most: int) -> Iterator[list[int]]:
        value = record.value
        if isinstance(value, Mapping):
            value = next((value[key] for key in ("messages", "text") if value.get(key) is not None), None)
        if isinstance(value, str):
            if _HALF_CHARACTER.search(value):
                raise RefusedError(f"{record.place} holds half of a character (a lone surrogate). Repair or remove it.")
            yield from self._windows(value, most)
        elif _is_chat(value):
            yield self._chat(value, record.place)[: self._length]
        elif isinstance(value, list) and all(map(is_whole, value)):
            yield [int(number) for number in value[: self._length]]
        else:
            raise RefusedError(
                f"{record.place}: expected a text, a list of token ids, or an object with `text` or `messages`."
            )

    def _windows(self, text: str, most: int) -> Iterator[list[int]]:
        """Runs of tokens from all over the text. Each starts as the model expects a text to."""
        assert self._length
        if not text.strip():
            return
        start = self._start
        step = self._length - len(start)
        if len(text) > most * step * _CHARACTERS_A_TOKEN:
            places = [number * len(text) // most for number in range(most)]
            windows = [self._ids(text[place : place + step * _CHARACTERS_A_TOKEN])[:step] for place in places]
        else:
            ids = self._ids(text)
            windows = [ids[place : place + step] for place in range(0, len(ids), step)]
        for window in _spread(windows, most):
            yield [*start, *window]

    def _ids(self, text: str) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids)

    @cached_property
    def _start(self) -> list[int]:
        first: int = self._tokenizer("a").input_ids[0]
        return [first] if first in self._tokenizer.all_special_ids and self._ids("a")[:1] != [first] else []

    def _chat(self, messages: Sequence[Mapping[str, Any]], place: str) -> list[int]:
        """transformers renders the template in Jinja's sandbox."""
        if not self._tokenizer.chat_template:
            if place.startswith(BUILTIN):
                return [*self._start, *self._ids("\n\n".join(message["content"] for message in messages))]
            raise RefusedError(f"{place} has messages, but the model has no chat template. Give it as text.")
        if not all("role" in message for message in messages):
            raise RefusedError(f"{place}: each message needs a `role` and its `content`.")
        try:
            return self._ids(self._tokenizer.apply_chat_template(messages, tokenize=False))
        except Exception as error:  # A template may raise anything.
            raise RefusedError(f"{place}: the model's chat template refuses these messages ({error}).") from error

    @cached_property
    def _tokenizer(self) -> Any:
        model = self._model
        if not has_tokenizer(model):
            raise RefusedError("The checkpoint has no tokenizer to read text with. Give lists of token ids instead.")
        with tempfile.TemporaryDirectory() as folder, offline_and_quiet():
            for name, file in model.files.items():
                if _TOKENIZER_FILE.fullmatch(name):
                    Path(folder, name).write_bytes(file.read(0, file.size))
            config = vetted(with_quantization_config(model.root.config or {}, {}))
            Path(folder, "config.json").write_text(json.dumps(config))
            try:
                return private.transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            except Exception as error:  # Each kind of tokenizer fails in its own way.
                cause = str(error).strip().partition("\n")[0]
                raise RefusedError(f"The checkpoint's tokenizer does not load ({cause}). Give token ids.") from error
