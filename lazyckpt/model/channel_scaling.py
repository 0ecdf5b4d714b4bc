"""The record of how a model's channels were scaled, and the JSON text in which it is saved.

docs/channel-scaling.md describes the text and its limits.
"""

import json
import string
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from lazyckpt.architectures.names import ending_of
from lazyckpt.errors import RefusedError
from lazyckpt.graph.device import Array, Device
from lazyckpt.graph.dtypes import INT8, UINT8
from lazyckpt.graph.node import Node
from lazyckpt.graph.regions import Region, extents
from lazyckpt.graph.stored import constant, whole_file
from lazyckpt.graph.views import Unary, concatenate
from lazyckpt.model.folds import LARGEST_EXPONENT, Fold
from lazyckpt.storage.jsonfile import read_object
from lazyckpt.storage.sizes import MIB, format_size
from lazyckpt.storage.source import ByteSource, MemorySource

VERSION = 1
MAX_BYTES = 32 * MIB
MAX_FOLDS = 65536
MAX_READERS = 16
MAX_CHANNELS = 1 << 22
"""The most rows of a writer, and the most columns of a reader."""
MAX_NAME_LENGTH = 1024

_DIGITS = np.frombuffer((string.digits + string.ascii_uppercase + string.ascii_lowercase + "+-=").encode(), np.uint8)
"""The character that stands for each exponent, from the least to the largest."""
_INVALID = -128
_EXPONENTS = np.full(256, _INVALID, np.int8)
_EXPONENTS[_DIGITS] = range(-LARGEST_EXPONENT, LARGEST_EXPONENT + 1)


@dataclass(frozen=True, eq=False)
class ChannelScaling:
    """The folds by which a model's weights differ from the original's, each with its lazy int8 exponents.

    Names lack leading parts such as `model.` and `language_model.`, in which the file formats differ.
    """

    exponents: Mapping[Fold, Node]

    @classmethod
    def of(cls, exponents: Iterable[tuple[Fold, Node]]) -> "ChannelScaling | None":
        """The record of these folds, under any of their names. None if there are none."""
        short = {fold.renamed(ending_of): node for fold, node in exponents}
        return cls(short) if short else None

    @cached_property
    def names(self) -> frozenset[str]:
        return frozenset(name for fold in self.exponents for name in fold.names)

    def covers(self, name: str) -> bool:
        """Whether the weight of this name was scaled."""
        return ending_of(name) in self.names

    def renamed(self, new_name: Callable[[str], str]) -> "ChannelScaling":
        """The same record with other names. `new_name` is given the record's own, short ones."""
        return ChannelScaling({fold.renamed(new_name).renamed(ending_of): own for fold, own in self.exponents.items()})

    def as_json(self) -> Node:
        """The record as the lazy bytes of an ASCII text, whose length does not depend on the exponents."""
        pieces: list[Node] = []
        text = f'{{"version":{VERSION},"folds":[\n'
        for fold, exponents in self.exponents.items():
            pieces += _bytes_of(f'{text}{_fields(fold)[:-1]},"exponents":"'), _AsDigits(exponents, dtype=UINT8)
            text = '"},\n'
        return concatenate([*pieces, _bytes_of('"}\n]}\n')], 0)


def joined(earlier: ChannelScaling | None, later: ChannelScaling | None) -> ChannelScaling | None:
    """The folds of two records. Where both scale the same rows or columns, the later one holds."""
    if not earlier or not later:
        return earlier or later
    rows = {name for fold in later.exponents for name in (fold.writer, fold.bias) if name}
    columns = {name for fold in later.exponents for name in fold.readers}
    apart = {
        fold: exponents
        for fold, exponents in earlier.exponents.items()
        if rows.isdisjoint((fold.writer, fold.bias)) and columns.isdisjoint(fold.readers)
    }
    return ChannelScaling({**apart, **later.exponents})


class _AsDigits(Unary):
    """Exponents as the characters that stand for them."""

    __slots__ = ()
    host_only = True

    def scratch(self, region: Region) -> int:
        return 10 * super().scratch(region)  # NumPy indexes by 64-bit numbers.

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        out = device.empty(extents(region), UINT8)
        out[...] = _DIGITS[arrays[0] + LARGEST_EXPONENT]
        return out


def _bytes_of(text: str) -> Node:
    return whole_file(MemorySource(text.encode()))


def _fields(fold: Fold) -> str:
    """A fold as a JSON object. Fields that have their default are left out."""
    fields: dict[str, Any] = {"writer": fold.writer, "readers": fold.readers}
    optional = {"first_row": fold.rows.start, "bias": fold.bias, "plus_one": fold.plus_one}
    fields |= {key: value for key, value in optional.items() if value}
    if fold.repeats > 1:
        fields |= {"head_size": fold.head_size, "repeats": fold.repeats}
    return json.dumps(fields, separators=(",", ":"))


def read_scaling(source: ByteSource) -> ChannelScaling | None:
    """Parses and checks a saved record. Whether it fits the weights is checked when it is applied to them."""
    if source.size > MAX_BYTES:
        raise RefusedError(f"{source.label} has {format_size(source.size)}; the limit is {format_size(MAX_BYTES)}.")
    record = read_object(source)
    version, entries = record.get("version"), record.get("folds")
    if type(version) is int and version > VERSION:
        raise RefusedError(f"{source.label} has version {version}, and this lazyckpt reads {VERSION}. Upgrade it.")
    try:
        if type(version) is not int or version != VERSION:
            raise ValueError(f"expected the version {VERSION}, found {version!r:.40}")
        if not isinstance(entries, list) or len(entries) > MAX_FOLDS:
            raise ValueError(f"folds: expected a list of at most {MAX_FOLDS}")
        folds = [_read_fold(entry) for entry in entries]
        _check_distinct([fold for fold, _ in folds])
    except ValueError as error:
        raise RefusedError(f"{source.label} is damaged: {error}. Download or copy it again.") from None
    return ChannelScaling.of(folds)


def _read_fold(entry: object) -> tuple[Fold, Node]:
    if not isinstance(entry, dict):
        raise ValueError(f"expected an object for each fold, found {entry!r:.40}")
    rest = dict(entry)
    writer = _name(rest.pop("writer", None))
    readers, digits, plus_one = rest.pop("readers", None), rest.pop("exponents", None), rest.pop("plus_one", False)
    if not isinstance(readers, list) or not 0 < len(readers) <= MAX_READERS:
        raise ValueError(f"{writer}: expected from 1 to {MAX_READERS} readers")
    if not isinstance(digits, str) or not digits or not digits.isascii() or not isinstance(plus_one, bool):
        raise ValueError(f"{writer}: expected exponents as text, and plus_one as true or false")
    exponents = _EXPONENTS[np.frombuffer(digits.encode(), np.uint8)]
    if (exponents == _INVALID).any():
        raise ValueError(f"{writer} has a character that stands for no exponent")
    first, head_size, repeats = _count(rest, "first_row", 0), _count(rest, "head_size", 1), _count(rest, "repeats", 1)
    if len(digits) % head_size or max(first + len(digits), repeats * len(digits)) > MAX_CHANNELS:
        raise ValueError(f"{writer}: expected exponents for whole heads, and at most {MAX_CHANNELS} channels")
    fold = Fold(
        writer, range(first, first + len(digits)), tuple(map(_name, readers)), None, plus_one, head_size, repeats
    )
    if "bias" in rest:
        fold = replace(fold, bias=_name(rest.pop("bias")))
    if rest:
        raise ValueError(f"{writer} has the unknown field {next(iter(rest))!r:.40}")
    return fold, constant(exponents, INT8)


def _name(value: object) -> str:
    if not isinstance(value, str) or not 0 < len(ending_of(value)) <= MAX_NAME_LENGTH:
        raise ValueError(f"expected a weight's name of at most {MAX_NAME_LENGTH} characters, found {value!r:.40}")
    return ending_of(value)


def _count(fields: dict[str, Any], key: str, least: int) -> int:
    """Takes a whole number out of a fold's fields. The least that it may be is also its default."""
    value = fields.pop(key, least)
    if type(value) is not int or not least <= value <= MAX_CHANNELS:
        raise ValueError(f"{key}: expected a whole number from {least} to {MAX_CHANNELS}, found {value!r:.40}")
    return value


def _check_distinct(folds: Sequence[Fold]) -> None:
    """Checks that no weight has its rows scaled twice, or its columns, or both by one fold."""
    by_rows = [name for fold in folds for name in (fold.writer, fold.bias) if name]
    by_columns = [name for fold in folds for name in fold.readers]
    if any(len(set(names)) < len(names) for names in (by_rows, by_columns, *(fold.names for fold in folds))):
        raise ValueError("it names a weight twice")
