"""The record of finished files that lets a job resume.

A journal is JSON lines: `{"version", "job"}`, then one `{"file": receipt, "check": its CRC32}` for each
file, written after that file was flushed, then `{"publishing": true}`. A torn or damaged line ends it.
"""

import json
import os
import threading
import zlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lazyckpt.errors import RefusedError
from lazyckpt.storage import system
from lazyckpt.storage.destination import Receipt

VERSION = 1


class Journal:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self.job: str | None = None
        self.receipts: dict[str, Receipt] = {}
        self.publishing = False
        if path.is_file():
            self._replay(path.read_bytes().splitlines())

    def start(self, job: str | None, receipts: dict[str, Receipt]) -> None:
        """Replaces the journal with one that holds only these receipts."""
        self.job, self.receipts, self.publishing = job, dict(receipts), False
        lines = [{"version": VERSION, "job": job}, *map(_entry, receipts.values())]
        fresh = self._path.with_suffix(".new")
        _write(fresh, "w", lines)
        os.replace(fresh, self._path)
        system.sync_folder(self._path.parent)

    def add(self, receipt: Receipt) -> None:
        with self._lock:
            _write(self._path, "a", [_entry(receipt)])
            self.receipts[receipt.path] = receipt

    def mark_publishing(self) -> None:
        _write(self._path, "a", [{"publishing": True}])
        self.publishing = True

    def _replay(self, lines: list[bytes]) -> None:
        try:
            head = json.loads(lines[0])
            if head["version"] > VERSION:
                raise RefusedError(
                    f"{self._path} is a version {head['version']} journal, and this lazyckpt reads up to "
                    f"{VERSION}. Upgrade lazyckpt to resume that job, or delete {self._path.parent}."
                )
            self.job = head["job"]
            for line in lines[1:]:
                entry = json.loads(line)
                if "file" in entry:
                    if entry["check"] != _check(entry["file"]):
                        return
                    self.receipts[entry["file"]["path"]] = Receipt(**entry["file"])
                else:
                    self.publishing = entry["publishing"] is True
        except (ValueError, LookupError, TypeError, RecursionError):
            return  # Whatever follows is done again.


def _entry(receipt: Receipt) -> dict[str, Any]:
    fields = asdict(receipt)
    return {"file": fields, "check": _check(fields)}


def _check(fields: Any) -> int:
    return zlib.crc32(json.dumps(fields).encode())


def _write(path: Path, mode: str, lines: list[Any]) -> None:
    with path.open(mode, encoding="ascii") as file:
        file.writelines(json.dumps(line) + "\n" for line in lines)
        file.flush()
        os.fsync(file.fileno())
