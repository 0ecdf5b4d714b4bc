"""Keeps the journals of the latest finished jobs, so that a job that is run again recognises its own output.

They lie in the user's cache, since an output holds no time or local path. Losing one costs no data: the
job is then refused as any other whose destination exists.
"""

import contextlib
import os
from pathlib import Path

from lazyckpt.errors import RefusedError
from lazyckpt.storage.identity import digest_of
from lazyckpt.storage.journal import FileLog, Journal
from lazyckpt.storage.sizes import MIB

MOST_JOURNALS = 256
_MOST_BYTES = 128 * MIB


def remember(address: str, journal: Journal) -> None:
    """Saves a finished job's journal in the user's cache, so that a rerun recognises the output at `address`."""
    with contextlib.suppress(OSError):  # A read-only home must not fail a job that has succeeded.
        folder = _folder()
        folder.mkdir(parents=True, exist_ok=True)
        fresh = folder / f"{os.urandom(8).hex()}.new"
        fresh.write_bytes(journal.text())
        fresh.replace(folder / digest_of([address]))
        _forget_oldest(folder)


def recall(address: str) -> Journal | None:
    """Loads from the user's cache the resume journal of the last job that wrote its output to `address`, or None."""
    try:
        journal = Journal(FileLog(_folder(), digest_of([address])))
    except (OSError, RefusedError):
        return None
    return journal if journal.publishing else None


def cache_folder() -> Path:
    """lazyckpt's own folder in the user's cache."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "lazyckpt")


def _folder() -> Path:
    return cache_folder() / "finished"


def _forget_oldest(folder: Path) -> None:
    newest_first = sorted(os.scandir(folder), key=lambda entry: entry.stat().st_mtime_ns, reverse=True)
    held_bytes = 0
    for count, entry in enumerate(newest_first):
        if count >= MOST_JOURNALS or held_bytes > _MOST_BYTES:
            os.unlink(entry.path)
        held_bytes += entry.stat().st_size
