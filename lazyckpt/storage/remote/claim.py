"""Keeps two jobs from writing to one URL.

A claim is a small object, `claim-N` in the staging folder, which a conditional write creates. A store cannot tell
whether its holder still lives. So the holder also locks a file on its own machine, which a later job there can test.
Elsewhere, only the same job or one with `overwrite` takes a claim over. The old holder finds out before its next write.
"""

import contextlib
import json
import os
import re
import shutil
import time
from pathlib import Path
from typing import Any

from lazyckpt.errors import JobError, RefusedError
from lazyckpt.storage.finished import cache_folder
from lazyckpt.storage.identity import digest_of
from lazyckpt.storage.lock import FolderLock
from lazyckpt.storage.remote.url import UrlClient

_NAME = re.compile(r"claim-(\d{1,9})")
_RECENT_SECONDS = 1.0


class Claim:
    """A lock on a destination URL, held by one run. A pickled copy can confirm that it is still held."""

    def __init__(self, client: UrlClient, staging: str, label: str) -> None:
        self._client = client
        self._staging = staging
        self._label = label
        self._token = os.urandom(16).hex()
        self._name = ""
        self._lock: FolderLock | None = None
        self._confirmed_at = -_RECENT_SECONDS

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_lock": None, "_confirmed_at": -_RECENT_SECONDS}

    def take(self, job: str | None, *, overwrite: bool) -> None:
        """Acquires the lock on the destination URL. Refuses if another job may still be writing there."""
        earlier = self._claims()
        holders = [self._read(name) for name in earlier]
        may_be_alive = [holder for holder in holders if holder and not self._has_ended(holder)]
        if not overwrite and any(job is None or holder.get("job") != job for holder in may_be_alive):
            raise RefusedError(
                f"Another job is writing to {self._label} from another machine, or was killed there. Wait for it, or "
                "run that job again. If it has ended, pass overwrite=True (--overwrite) to discard its work."
            )
        with contextlib.suppress(OSError):  # With a read-only home, this run passes for one on another machine.
            self._lock = FolderLock(_lock_folder(self._token), self._label)
        self._name = f"{self._staging}/claim-{max(earlier.values(), default=0) + 1}"
        self._client.create(self._name, json.dumps({"token": self._token, "job": job}).encode())
        # Reading back also settles the race on a store that has no conditional write.
        if not self.is_held() or self._claims().keys() - {*earlier, self._name}:
            raise RefusedError(f"Another job is writing to {self._label}. Wait for it, or stop it.")
        self._client.remove(list(earlier))
        if may_be_alive:  # Until its last confirmation is too old to use, and the write that followed has arrived.
            time.sleep(2 * _RECENT_SECONDS)
        for holder in holders:
            shutil.rmtree(_lock_folder(holder.get("token")), ignore_errors=True)

    def is_claim(self, name: str) -> bool:
        """Whether an object's name is that of a lock file (`claim-N`), of this job or another."""
        return _NAME.fullmatch(name.removeprefix(f"{self._staging}/")) is not None

    def is_held(self) -> bool:
        return bool(self._name) and self._read(self._name).get("token") == self._token

    def confirm(self) -> None:
        """Raises a JobError if another job has taken over the lock on the destination URL."""
        asked_at = time.monotonic()
        if not self.is_held():
            raise JobError(f"Another job has taken over {self._label}, so this one stops. It has published nothing.")
        self._confirmed_at = asked_at

    def confirm_recently(self) -> None:
        """Checks that this job still holds the destination's lock, but asks the server at most once a second."""
        if time.monotonic() - self._confirmed_at >= _RECENT_SECONDS:
            self.confirm()

    def give_up(self) -> None:
        """Releases the lock on the destination URL. The local lock file is released even if the server fails."""
        try:
            if self.is_held():
                self._client.remove([self._name])
            self._name = ""
            if self._lock:
                self._lock.delete_folder()
        finally:
            if self._lock:
                self._lock.release()

    def _has_ended(self, holder: dict[str, Any]) -> bool:
        """Whether the job that holds a lock ran on this machine and has exited. Refuses if it is still running."""
        folder = _lock_folder(holder.get("token"))
        if not os.path.isdir(folder):
            return False
        FolderLock(folder, self._label).release()
        return True

    def _claims(self) -> dict[str, int]:
        """Lists the lock files (`claim-N`) at the destination, as a map from each name to its number."""
        names = filter(self.is_claim, self._client.listing(self._staging, deep=False))
        return {name: int(name.rpartition("-")[2]) for name in names}

    def _read(self, name: str) -> dict[str, Any]:
        """Reads a lock file's JSON record. Empty if the file is gone or only partly written."""
        with contextlib.suppress(ValueError):
            if isinstance(record := json.loads(self._client.read_small(name)), dict):
                return record
        return {}


def _lock_folder(token: object) -> Path:
    """The local folder that a job locks while it holds the URL lock with this `token`, to show that it is alive."""
    return cache_folder() / "claims" / digest_of([str(token)])[:32]
