"""Reads the records of a file of calibration or evaluation data, without holding the file.

A dataset may have gigabytes, of which a few records are wanted. So one pass counts them, and another picks some.
"""

import io
import json
import lzma
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

from lazyckpt.errors import RefusedError, import_extra
from lazyckpt.inference.data_forms import KEYS
from lazyckpt.storage.local.reading import LocalFile
from lazyckpt.storage.sizes import MIB

_LONGEST_RECORD = 16 * MIB
_DEEPEST = 100
_DEPTH_CHANGES = {"start_array": 1, "start_map": 1, "end_array": -1, "end_map": -1}
_PARQUET_ROWS_AT_ONCE = 32


@dataclass(frozen=True)
class Record:
    """One text, chat or list of token ids, in whatever form the data has it."""

    place: str
    """The record's file and line, for messages."""
    value: Any


class Records(ABC):
    """The samples of a calibration or evaluation dataset, in a file or a list, to be counted and picked by index."""

    label: str
    count: int

    @abstractmethod
    def picked(self, numbers: Collection[int]) -> Iterator[Record]:
        """Yields the dataset's samples at these indices, in order, reading no further than the last."""


class ListedRecords(Records):
    """The records of a Python list, an array, or a dataset that can be indexed."""

    def __init__(self, items: Sequence[Any], label: str) -> None:
        self.label = label
        self._items = items
        self.count = len(items)

    def picked(self, numbers: Collection[int]) -> Iterator[Record]:
        return (Record(f"{self.label}, item {number + 1}", self._items[number]) for number in sorted(numbers))


class _FileRecords(Records):
    def __init__(self, path: Path, compression: str | None) -> None:
        self.label = str(path)
        self._path = path
        self._compression = compression

    @cached_property
    def count(self) -> int:  # type: ignore[override]  # A cached property can be written too.
        return sum(1 for _ in self._unparsed())

    def picked(self, numbers: Collection[int]) -> Iterator[Record]:
        wanted = set(numbers)
        for number, record in zip(range(max(wanted, default=-1) + 1), self._unparsed(), strict=False):
            if number in wanted:
                yield self._parsed(record)

    @abstractmethod
    def _unparsed(self) -> Iterator[Record]: ...

    def _parsed(self, record: Record) -> Record:
        return record

    @contextmanager
    def _bytes(self) -> Iterator[IO[bytes]]:
        from fsspec.compression import compr

        try:
            with ExitStack() as stack:
                file = stack.enter_context(self._path.open("rb"))
                yield stack.enter_context(compr[self._compression](file, mode="rb")) if self._compression else file
        except UnicodeDecodeError as error:
            raise self._not_text() from error
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            kind = f" as {self._compression}" if self._compression else ""
            raise RefusedError(
                f"Cannot read {self.label}{kind}: {getattr(error, 'strerror', None) or error}."
            ) from error

    @contextmanager
    def _text(self) -> Iterator[IO[str]]:
        with self._bytes() as file:
            yield io.TextIOWrapper(file, "utf-8-sig")

    def _not_text(self) -> RefusedError:
        return RefusedError(
            f"{self.label} is not UTF-8 text. Save text as UTF-8, or give a Parquet or a compressed file its usual "
            "ending, such as .parquet or .jsonl.gz."
        )


class _JsonLines(_FileRecords):
    def _unparsed(self) -> Iterator[Record]:
        with self._text() as file:
            for number, line in enumerate(iter(partial(file.readline, _LONGEST_RECORD), ""), 1):
                if "\0" in line:
                    raise self._not_text()
                if len(line) == _LONGEST_RECORD:
                    raise RefusedError(
                        f"{self.label}, line {number} has over {_LONGEST_RECORD:,} characters. Split it."
                    )
                if not line.isspace():
                    yield Record(f"{self.label}, line {number}", line)

    def _parsed(self, record: Record) -> Record:
        try:
            return Record(record.place, json.loads(record.value))
        except (ValueError, RecursionError) as error:
            raise RefusedError(f"{record.place} is not valid JSON ({error}).") from error


class _JsonList(_FileRecords):
    """The records of a `.json` file: one list, or one object after another, as the datasets library writes."""

    def __init__(self, path: Path, compression: str | None) -> None:
        super().__init__(path, compression)
        self._ijson = import_extra("ijson", "calibrate", "Reading a .json file of data")
        with self._text() as text:
            self._is_list = text.read(MIB).lstrip().startswith("[")
        self._characters_read = 0
        self.count = self._counted()

    def _counted(self) -> int:
        """Counts the records without building them, and refuses one that would take too much memory to build."""
        count = depth = start = 0
        items_depth = 1 if self._is_list else 0
        try:
            for event, _ in self._parsed_by(self._ijson.basic_parse):
                depth += _DEPTH_CHANGES.get(event, 0)
                if depth == items_depth and event != "start_array":
                    count += 1
                    start = self._characters_read
                elif depth > _DEEPEST or self._characters_read - start > _LONGEST_RECORD:
                    raise RefusedError(
                        f"{self.label}, item {count + 1} has over {_LONGEST_RECORD:,} characters or {_DEEPEST} levels. "
                        "Save the records as one list, with no object around it."
                    )
        except self._ijson.JSONError as error:
            cause = str(error).partition("\n")[0]
            raise RefusedError(
                f"{self.label} is not valid JSON after {count} items ({cause}). "
                "If it has one list a line, name it .jsonl."
            ) from error
        return count

    def _unparsed(self) -> Iterator[Record]:
        items = self._parsed_by(partial(self._ijson.items, prefix="item" if self._is_list else ""))
        return (Record(f"{self.label}, item {number}", item) for number, item in enumerate(items, 1))

    def _parsed_by(self, parser: Callable[..., Iterator[Any]]) -> Iterator[Any]:
        with self._text() as text:

            def read(size: int) -> bytes:  # The parser takes only bytes.
                piece = text.read(size)
                self._characters_read += len(piece)
                return piece.encode()

            yield from parser(SimpleNamespace(read=read), multiple_values=not self._is_list, use_float=True)


class _Parquet(Records):
    def __init__(self, path: Path) -> None:
        self.label = str(path)
        self._path = path
        with self._opened() as file:
            self.count = file.metadata.num_rows

    def picked(self, numbers: Collection[int]) -> Iterator[Record]:
        with self._opened() as file:
            # Other columns may hold pictures. If there is none that we know, the refusal shows a row's keys.
            columns = [name for name in file.schema_arrow.names if name in KEYS] or None
            start = 0
            for group in range(file.num_row_groups):
                stop = start + file.metadata.row_group(group).num_rows
                wanted = sorted(number for number in numbers if start <= number < stop)
                batches = file.iter_batches(_PARQUET_ROWS_AT_ONCE, [group], columns, use_threads=False)
                while wanted:
                    batch = next(batches)
                    while wanted and wanted[0] < start + len(batch):
                        number = wanted.pop(0)
                        yield Record(f"{self.label}, row {number + 1}", batch.slice(number - start, 1).to_pylist()[0])
                    start += len(batch)
                start = stop

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        parquet = import_extra("pyarrow.parquet", "calibrate", "Reading Parquet")
        try:
            with self._path.open("rb") as file:
                yield parquet.ParquetFile(file, buffer_size=MIB, pre_buffer=False)
        except (ValueError, OSError, NotImplementedError) as error:
            raise RefusedError(f"Cannot read {self.label} as Parquet: {error}") from error


class PlainText(_FileRecords):
    """A file that is one long text, from which passages are sampled."""

    def _unparsed(self) -> Iterator[Record]:
        yield Record(self.label, self)

    def __len__(self) -> int:
        start, stop = self._span
        return stop - start

    def passages(self, places: Sequence[int], size: int) -> Iterator[str]:
        """Reads `size` characters of the text file from each offset. Offsets must ascend, at least `size` apart."""
        start, stop = self._span
        position = 0
        with self._text() as file:
            for place in places:
                while skipped := min(start + place - position, MIB):
                    file.read(skipped)
                    position += skipped
                passage = file.read(min(size, stop - position))
                position += len(passage)
                yield passage

    @cached_property
    def _span(self) -> tuple[int, int]:
        start = stop = position = 0
        with self._text() as file:
            for piece in iter(partial(file.read, MIB), ""):
                if "\0" in piece:
                    raise self._not_text()
                if not stop:
                    self._refuse_records(piece)
                    start = position + len(piece) - len(piece.lstrip())
                if not piece.isspace():
                    stop = position + len(piece.rstrip())
                position += len(piece)
        return min(start, stop), stop

    def _refuse_records(self, beginning: str) -> None:
        """Refuses JSON records in a text file, which would calibrate on JSON's punctuation."""
        with suppress(ValueError, RecursionError):
            first, _ = json.JSONDecoder().raw_decode(beginning.lstrip().removeprefix("[").lstrip())
            if isinstance(first, dict) and not KEYS.isdisjoint(first):
                raise RefusedError(f"{self.label} holds JSON records, and not one text. Name it .jsonl or .json.")


def records_in(path: Path) -> Records:
    """Opens a data file by its endings, such as `.jsonl.gz`, or `.jsonl.txt` as Notepad saves it."""
    from fsspec.utils import infer_compression

    LocalFile(path)  # Refuses what is missing, or no file.
    compression = infer_compression(path.name)
    if compression == "zip":
        raise RefusedError(f"{path} is an archive, and data is one file. Unpack it, and name that file.")
    name = (path.stem if compression else path.name).lower().removesuffix(".txt")
    if name.endswith((".parquet", ".pq")):
        return _Parquet(path)
    if name.endswith((".jsonl", ".ndjson")):
        return _JsonLines(path, compression)
    return _JsonList(path, compression) if name.endswith(".json") else PlainText(path, compression)
