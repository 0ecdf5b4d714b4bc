"""The pull request that holds a long job's uploads until the output is whole.

The Hub deletes uploads that no commit names about once a day, and advises against large commits. A pull
request takes any number of commits, and is the only thing that the Hub can merge into a branch in one step.
"""

import json
import threading
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from lazyckpt.errors import LazyCkptError, RefusedError
from lazyckpt.storage import log
from lazyckpt.storage.hub import commits, library
from lazyckpt.storage.hub.branch import Branch
from lazyckpt.storage.hub.commits import Changes, Committer, pull_request_ref
from lazyckpt.storage.journal import FileLog
from lazyckpt.storage.remote import retry
from lazyckpt.storage.sink import Receipt

UNCOMMITTED_SECONDS = 3600.0
POLL_SECONDS = 60.0
_VERSION = 1
_TITLE = "Unfinished upload by lazyckpt: do not merge"


@dataclass
class HubNotes:
    """The starting commit and draft pull request of a Hub upload, saved on disk so that the upload can resume."""

    job: str | None
    began_at: str | None
    """The head of the branch when the job first ran."""
    pull_request: int | None = None
    base: str | None = None
    """The commit from which the pull request starts."""
    version: int = _VERSION

    @classmethod
    def read(cls, folder: Path) -> "HubNotes | None":
        try:
            notes = cls(**json.loads(FileLog(folder, "notes").read()))
        except (ValueError, TypeError):
            return None
        return notes if notes.version == _VERSION else None

    def write(self, folder: Path) -> None:
        FileLog(folder, "notes").replace(json.dumps(asdict(self)).encode())


class DraftPullRequest:
    """Commits a long job's uploads to a draft Hub pull request, since the Hub deletes files that stay uncommitted."""

    def __init__(self, committer: Committer, branch: Branch, folder: Path, job: str | None) -> None:
        self._committer = committer
        self._branch = branch
        self._folder = folder
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        self._uncommitted: list[Receipt] = []
        self._oldest = 0.0
        self.is_usable = True
        """False once the Hub has rejected a pull request for this repo."""

        earlier = HubNotes.read(folder)
        is_same_job = earlier is not None and job is not None and earlier.job == job
        self.notes = earlier if earlier and is_same_job else HubNotes(job, branch.commit)
        if earlier and earlier.pull_request and not is_same_job:
            committer.close(earlier.pull_request)
        if self.notes.pull_request and not self._is_open(self.notes.pull_request):
            self.notes.pull_request = None
        self.notes.write(folder)
        threading.Thread(target=self._watch, name="lazyckpt-holding", daemon=True).start()

    def add(self, receipts: Sequence[Receipt]) -> None:
        """Queues uploaded large files to be committed to the draft pull request, and commits them if that is due."""
        with self._lock:
            if not self._uncommitted:
                self._oldest = retry.clock.now()
            self._uncommitted += [receipt for receipt in receipts if "sha256" in receipt.details]
            self._commit_if_due()

    def stop(self) -> None:
        """Stops the background thread that periodically commits uploaded files to the draft pull request."""
        self._stopped.set()

    def complete(self, receipts: Sequence[Receipt], branch: Branch) -> int | None:
        """Commits the whole output to the pull request, and returns its number. None if the Hub rejects that."""
        output = {receipt.path for receipt in receipts}
        with self._lock:
            self._branch = branch
            outdated = self.notes.pull_request if self._would_conflict(output) else None
            if outdated:
                self.notes.pull_request = None
            self._try_to_commit(Changes(receipts, branch.stale(output)))
            if outdated:
                self._committer.close(outdated)
            return self.notes.pull_request if self.is_usable else None

    def close(self) -> None:
        """Closes the pull request, once the output is published by other means."""
        with self._lock:
            if self.notes.pull_request:
                self._committer.close(self.notes.pull_request)

    def _watch(self) -> None:
        """Commits queued uploads on a timer, since they could expire while the next file is still uploading."""
        retry.stop_waiting_when(self._stopped)
        while not self._stopped.wait(POLL_SECONDS):
            try:
                self.add([])
            except LazyCkptError:  # The job meets the same fault with its next file, and reports it.
                continue

    def _commit_if_due(self) -> None:
        if not self._uncommitted or self._stopped.is_set():
            return
        is_old = retry.clock.now() - self._oldest >= UNCOMMITTED_SECONDS
        if is_old or len(self._uncommitted) >= commits.MOST_FILES:
            self._try_to_commit(Changes(self._uncommitted))
            self._uncommitted = []

    def _try_to_commit(self, changes: Changes) -> None:
        if not self.is_usable:
            return
        try:
            self._commit(changes)
        except (RefusedError, library.RejectedError) as error:
            self.is_usable = False
            log.warn(
                f"{error} So no pull request holds the uploads, and one commit at the end has to name them all. "
                "If the Hub deletes some before that, running the job again resends those."
            )

    def _commit(self, changes: Changes) -> None:
        committer = self._committer
        number = self.notes.pull_request
        held = committer.fetch_branch(pull_request_ref(number)) if number else self._target()
        needed = Changes(held.lacking(changes.added), [path for path in changes.deleted if path in held.files])
        head = held.commit
        for batch in needed.in_batches():
            if number:
                head = committer.commit(batch, pull_request_ref(number), head, _TITLE)
                continue
            number = committer.open_pull_request(batch, held.name, held.commit, _TITLE)
            self.notes.pull_request = number
            self.notes.base = held.commit
            self.notes.write(self._folder)
            log.inform(f"Until the output is whole, its files are held in {committer.address_of(number)}.")
            head = committer.fetch_branch(pull_request_ref(number)).commit

    def _target(self) -> Branch:
        """The branch against which the pull request is opened."""
        if self._branch.exists and not self._branch.name.startswith("refs/"):
            return self._branch
        return self._committer.fetch_branch("main")

    def _would_conflict(self, output: Collection[str]) -> bool:
        """Whether the target branch has changed a file of this model since the pull request was opened."""
        if not self.notes.pull_request or not self.notes.base or self.notes.base == self._branch.commit:
            return False
        base = self._committer.tree_at(self.notes.base)
        held = self._committer.fetch_branch(pull_request_ref(self.notes.pull_request))
        mattering = {*output, *held.changes_since(base), *base.model_files(output), *self._branch.model_files(output)}
        return not mattering.isdisjoint(self._branch.changes_since(base))

    def _is_open(self, number: int) -> bool:
        try:
            return self._committer.status_of(number) in ("draft", "open")
        except RefusedError:  # Someone has deleted it.
            return False
