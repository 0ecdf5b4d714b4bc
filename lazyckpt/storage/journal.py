"""The record of finished work that lets a job resume.

A journal is JSON lines. The first is `{"version", "job", "description"}`. Each of the others is one of:

    {"range": receipt, "check": its CRC32}      a range of an unfinished file is written
    {"file": receipt, "check": its CRC32}       a file is written and durable
    {"closing": receipt, "check": its CRC32}    so is a file that sums up the others
    {"publishing": true}                        the output may have become visible

A torn or damaged line ends it. `identity.py` makes and reads the description. Without one, no work is reused.
"""

import json
import os
import threading
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from lazyckpt.errors import RefusedError
from lazyckpt.storage import system
from lazyckpt.storage.sink import Receipt, writing_to

VERSION = 2


class Log(ABC):
    """The storage behind a job's resume journal: a list of lines that can be read, replaced and appended to."""

    folder: str
    """The folder to delete in order to abandon the job, for messages."""

    @abstractmethod
    def read(self) -> bytes:
        """All lines of the journal. Empty if there is none."""

    @abstractmethod
    def replace(self, lines: bytes) -> None:
        """Replaces all lines. An interruption may lose lines, but never leaves old ones after the new."""

    @abstractmethod
    def append(self, line: bytes, *, durable: bool) -> None:
        """Adds a line. With `durable`, it survives a power cut too, and not only the end of this process."""


class FileLog(Log):
    """A job's resume journal, or another small record, stored as a file in a local folder."""

    def __init__(self, folder: Path, name: str = "journal") -> None:
        self.folder = str(folder)
        self._path = folder / name

    def read(self) -> bytes:
        return self._path.read_bytes() if self._path.is_file() else b""

    def replace(self, lines: bytes) -> None:
        fresh = self._path.with_suffix(".new")
        with writing_to(self.folder):
            _write(fresh, "wb", lines, durable=True)
            system.replace(fresh, self._path)
            system.sync_folder(self._path.parent)

    def append(self, line: bytes, *, durable: bool) -> None:
        with writing_to(self.folder):
            _write(self._path, "ab", line, durable=durable)


class Journal:
    """The record of which output files and byte ranges a job has written, from which it resumes. It is thread-safe."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._lock = threading.Lock()
        self._reset(None)
        self._replay(log.read().splitlines())

    @property
    def has_progress(self) -> bool:
        """Whether the journal records any finished file or range from which a later run could resume."""
        return bool(self.job and (self.files or self.ranges))

    def receipts(self) -> list[Receipt]:
        """The records (path, size, CRC32) of the finished output files, then of the written ranges of the others."""
        ranges = [receipt for receipts in self.ranges.values() for receipt in receipts]
        return [*self.files.values(), *ranges]

    def output(self) -> list[Receipt]:
        """The records (path, size, CRC32) of all finished output files, including the manifest written at the end."""
        return list({**self.files, **self.closing}.values())

    def text(self) -> bytes:
        """The whole journal as JSON lines."""
        lines = [_line({"version": VERSION, "job": self.job, "description": self.description})]
        lines += [_receipt_line(_kind_of(receipt), receipt) for receipt in self.receipts()]
        lines += [_receipt_line("closing", receipt) for receipt in self.closing.values()]
        if self.publishing:
            lines.append(_line({"publishing": True}))
        return b"".join(lines)

    def start(self, job: str | None, receipts: Iterable[Receipt], description: Any = None) -> None:
        """Rewrites the resume journal for `job`, keeping only the finished work in `receipts`."""
        self._reset(job, description)
        for receipt in receipts:
            self._remember(receipt)
        self._log.replace(self.text())

    def add(self, receipt: Receipt) -> None:
        with self._lock:
            # A range does not wait for the disk: its own bytes have not been flushed either.
            self._log.append(_receipt_line(_kind_of(receipt), receipt), durable=not receipt.spans)
            self._remember(receipt)

    def add_closing(self, receipt: Receipt) -> None:
        self._log.append(_receipt_line("closing", receipt), durable=False)
        self.closing[receipt.path] = receipt

    def mark_publishing(self) -> None:
        self._log.append(_line({"publishing": True}), durable=True)
        self.publishing = True

    def _reset(self, job: str | None, description: Any = None) -> None:
        self.job = job
        self.description = description
        self.files: dict[str, Receipt] = {}
        self.ranges: dict[str, list[Receipt]] = {}
        """The receipts of the written ranges of each unfinished file, by path."""
        self.closing: dict[str, Receipt] = {}
        self.publishing = False

    def _remember(self, receipt: Receipt) -> None:
        if receipt.spans:
            self.ranges.setdefault(receipt.path, []).append(receipt)
        else:
            self.files[receipt.path] = receipt
            self.ranges.pop(receipt.path, None)

    def _replay(self, lines: list[bytes]) -> None:
        try:
            head = json.loads(lines[0])
            if head["version"] > VERSION:
                raise RefusedError(
                    f"{self._log.folder} has a version {head['version']} journal, and this lazyckpt reads up to "
                    f"{VERSION}. Upgrade lazyckpt to resume that job, or delete that folder."
                )
            self.job = head["job"]
            self.description = head.get("description")
            for line in lines[1:]:
                self._apply(json.loads(line))
        except (ValueError, LookupError, TypeError, RecursionError):
            return  # Whatever follows is done again.

    def _apply(self, entry: Any) -> None:
        if "publishing" in entry:
            self.publishing = entry["publishing"] is True
            return
        (kind,) = {"range", "file", "closing"}.intersection(entry)
        if entry["check"] != _check(entry[kind]):
            raise ValueError("a damaged line")
        receipt = Receipt(**entry[kind])
        receipt = replace(receipt, spans=tuple((start, stop) for start, stop in receipt.spans))
        if kind == "closing":
            self.closing[receipt.path] = receipt
        else:
            self._remember(receipt)


def _kind_of(receipt: Receipt) -> str:
    return "range" if receipt.spans else "file"


def _receipt_line(kind: str, receipt: Receipt) -> bytes:
    fields = asdict(receipt)
    return _line({kind: fields, "check": _check(fields)})


def _line(entry: dict[str, Any]) -> bytes:
    return json.dumps(entry).encode() + b"\n"


def _check(fields: Any) -> int:
    return zlib.crc32(json.dumps(fields).encode())


def _write(path: Path, mode: str, data: bytes, *, durable: bool) -> None:
    with path.open(mode) as file:
        file.write(data)
        if durable:
            file.flush()
            os.fsync(file.fileno())
