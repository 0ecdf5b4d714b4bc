"""How a job resumes and publishes, whatever its container and its store."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lazyckpt.errors import JobError, some
from lazyckpt.storage import finished, log
from lazyckpt.storage.identity import JobDifference, JobIdentity
from lazyckpt.storage.journal import Journal
from lazyckpt.storage.sink import Receipt
from lazyckpt.storage.store import Contents, OccupiedError, Store, SupersededError


class IncomparableError(JobError):
    """Raised when an earlier run's output cannot be computed again for comparison. The message says why."""


class Staging:
    """Manages a job's unfinished output: locks the destination, resumes, records progress, and publishes at the end.

    `computes_same_bytes` recomputes some already written files, and says whether their checksums still match. It may
    raise an `IncomparableError`.
    """

    def __init__(
        self,
        store: Store,
        contents: Contents,
        identity: JobIdentity,
        computes_same_bytes: Callable[[Sequence[Receipt]], bool],
    ) -> None:
        self._store = store
        self._contents = contents
        self._identity = identity
        self._computes_same_bytes = computes_same_bytes
        self._location: str | None = None
        """The output's path or URL, once it is published."""
        self._closed = False

    @property
    def files(self) -> Mapping[str, Receipt]:
        """The records (size, CRC32) of the output files that are completely written, by path, resumed ones included."""
        return self._journal.files

    @property
    def ranges(self) -> Mapping[str, Sequence[Receipt]]:
        """The records of the byte ranges already written in each unfinished output file, by path."""
        return self._journal.ranges

    @property
    def is_published(self) -> bool:
        return self._location is not None

    def receipts(self) -> list[Receipt]:
        """The records of the finished output files, and then of the written ranges of the others."""
        return self._journal.receipts()

    def begin(self, *, with_ranges: bool = True, nondeterministic_inputs: Sequence[str] = ()) -> None:
        """Locks the destination, and keeps whatever an interrupted run of the same job wrote there that is intact.

        `with_ranges` also keeps the finished parts of partly written files. `nondeterministic_inputs` names inputs that
        may differ between runs, such as a calibration: all that is kept must then be computed again to the same CRC32.
        """
        store = self._store
        contents = self._contents
        identity = self._identity
        self._journal = journal = store.claim(identity.key, contents)
        difference = identity.difference_from(journal)
        if journal.publishing:
            location = store.recover([] if difference.reason else self._fixed_files(journal), contents)
            if location:
                difference = self._check_touched_inputs(difference, list(journal.files.values()))
            if location and not difference.reason:
                self._published(location)
                return

        earlier = [] if difference.reason else journal.receipts()
        earlier = [receipt for receipt in earlier if receipt.path in contents.sizes]
        if not with_ranges:
            earlier = [receipt for receipt in earlier if not receipt.spans]
        kept = store.surviving(earlier, contents)
        difference = self._check_touched_inputs(difference, kept)
        if nondeterministic_inputs and kept and not difference.reason:
            difference = self._compare(kept, f"{some(nondeterministic_inputs)} gave other values this time")
        if difference.reason:
            kept = []
            if journal.receipts():
                log.warn(f"Starting again, since {difference.reason}.")
        else:
            _warn_of_lost_work(earlier, kept)
        # Unfinished files are named after the job, so work that is kept keeps its key.
        key = journal.job if kept else identity.key
        # The journal forgets first, so that it never vouches for what has been discarded.
        journal.start(key, kept, identity.description)
        store.prepare(kept, contents)

    def accept_existing(self, refusal: OccupiedError) -> None:
        """Accepts the destination's content as this job's finished output, or else raises `refusal`."""
        journal = finished.recall(self._store.address)
        if journal is None:
            raise refusal
        difference = self._identity.difference_from(journal)
        location = None if difference.reason else self._store.holds(self._fixed_files(journal), self._contents)
        if location:
            difference = self._check_touched_inputs(difference, list(journal.files.values()))
        if difference.reason:
            raise OccupiedError(f"{refusal} It is not this job's output, since {difference.reason}.")
        if not location:
            raise OccupiedError(f"{refusal} It has changed since this job wrote it.")
        self._journal = journal
        self._published(location)

    def record(self, receipt: Receipt) -> None:
        """Notes in the resume journal that an output file, or a byte range of one, is written. Thread-safe."""
        if self._closed:  # A thread that was stalled when the run failed. The journal may be another's by now.
            raise JobError(f"Writing {receipt.path} was stopped.")
        self._journal.add(receipt)
        self._store.preserve(receipt)

    def publish(self, conclude: Callable[[Store, Sequence[Receipt]], Sequence[Receipt]]) -> str:
        """Calls `conclude` to write the last files, such as the manifest, then publishes. Returns the path or URL."""
        if self._location:
            return self._location
        receipts = [self.files[path] for path in self._contents.sizes]
        while True:
            closing = conclude(self._store, receipts)
            for receipt in closing:
                self._journal.add_closing(receipt)
            try:
                location = self._store.publish([*receipts, *closing])
            except SupersededError as superseded:
                if superseded.is_news:
                    log.warn(f"Someone changed {some(superseded.paths)} while this job ran. Their version is kept.")
                receipts = [receipt for receipt in receipts if receipt.path not in superseded.paths]
            else:
                self._published(location)
                return location

    def close(self, *, keep_progress: bool) -> None:
        """Unlocks the destination. An unfinished output is deleted, unless `keep_progress` keeps it for resuming."""
        self._closed = True
        self._store.release(published=self.is_published, keep_progress=keep_progress)

    def _fixed_files(self, journal: Journal) -> list[Receipt]:
        """The records of the files that a finished output must still have as they were written."""
        return [receipt for receipt in journal.output() if receipt.path not in self._contents.editable]

    def _published(self, location: str) -> None:
        self._location = location
        self._journal.description = self._identity.description
        finished.remember(self._store.address, self._journal)

    def _check_touched_inputs(self, difference: JobDifference, receipts: Sequence[Receipt]) -> JobDifference:
        """Recomputes earlier output, to learn whether input files with new timestamps also have new content.

        Timestamps alone cannot tell a chmod from an edit, and checksumming every input would slow every job.
        """
        if not difference.touched or not receipts:
            return JobDifference(difference.reason)
        touched = some(difference.touched)
        log.inform(f"The times of {touched} changed, so what is written is compared with what the inputs give now.")
        return self._compare(receipts, f"the content of {touched} changed")

    def _compare(self, receipts: Sequence[Receipt], cause_of_mismatch: str) -> JobDifference:
        try:
            return JobDifference() if self._computes_same_bytes(receipts) else JobDifference(cause_of_mismatch)
        except IncomparableError as error:
            return JobDifference(str(error))


def was_finished(store: Store, identity: JobIdentity) -> bool:
    """Whether the cached journal says that this same job already wrote the destination. No output is read."""
    journal = finished.recall(store.address)
    return journal is not None and not identity.difference_from(journal).reason


def earlier_decision(store: Store, identity: JobIdentity) -> Any:
    """What a job with these same steps chose by running the model, if it wrote the destination. Else None."""
    journal = finished.recall(store.address)
    description = journal.description if journal and identity.repeatable else None
    return description.get("decision") if description and description.get("recipe") == identity.recipe else None


def _warn_of_lost_work(earlier: Sequence[Receipt], kept: Sequence[Receipt]) -> None:
    surviving = {(receipt.path, receipt.spans) for receipt in kept}
    lost = dict.fromkeys(receipt.path for receipt in earlier if (receipt.path, receipt.spans) not in surviving)
    if lost:
        log.warn(f"What an earlier run wrote of {some(lost)} is gone or damaged, and is written again.")
