"""How a job resumes and publishes, whatever its container and its store."""

from collections.abc import Callable, Mapping, Sequence

from lazyckpt.errors import JobError
from lazyckpt.storage.sink import Receipt
from lazyckpt.storage.store import Contents, Store


class Staging:
    """One run's hold on a store: `begin`, `record` for each receipt, `publish`, and always `close`."""

    def __init__(self, store: Store, contents: Contents) -> None:
        self._store = store
        self._contents = contents
        self._published = False
        self._closed = False

    @property
    def files(self) -> Mapping[str, Receipt]:
        """The files that are finished, by this run or an earlier one."""
        return self._journal.files

    @property
    def ranges(self) -> Mapping[str, Sequence[Receipt]]:
        """The ranges that are written of the other files, by path."""
        return self._journal.ranges

    def begin(self, job: str | None, with_ranges: bool = True) -> None:
        """Claims the store, and keeps what an earlier run of the same `job` left intact.

        `job` is None for a job that cannot be identified, and therefore not resumed. Without
        `with_ranges`, only finished files are kept.
        """
        store = self._store
        contents = self._contents
        self._journal = journal = store.claim(job, contents)
        same_job = job is not None and journal.job == job
        if journal.publishing:
            output = [*journal.files.values(), *journal.closing] if same_job else []
            if store.recover(output, contents):
                self._published = True
                return
        earlier = journal.receipts() if same_job else []
        earlier = [receipt for receipt in earlier if receipt.path in contents.sizes]
        if not with_ranges:
            earlier = [receipt for receipt in earlier if not receipt.spans]
        kept = store.surviving(earlier, contents)
        # The journal forgets first, so that it never vouches for what has been discarded.
        journal.start(job, kept)
        store.prepare(kept, contents)

    def record(self, receipt: Receipt) -> None:
        """Remembers a file or a range for a later run. Many threads call this."""
        if self._closed:  # A thread that was stalled when the run failed. The journal may be another's by now.
            raise JobError(f"Writing {receipt.path} was stopped.")
        self._journal.add(receipt)

    def publish(self, conclude: Callable[[Store, Sequence[Receipt]], Sequence[Receipt]]) -> str:
        """Has `conclude` write the closing files, then makes the output visible. Returns where it is."""
        if self._published:
            return self._store.label
        receipts = [self.files[path] for path in self._contents.sizes]
        closing = conclude(self._store, receipts)
        for receipt in closing:
            self._journal.add_closing(receipt)
        location = self._store.publish([*receipts, *closing])
        self._published = True
        return location

    def close(self, keep_progress: bool) -> None:
        """Gives up the claim. Unpublished work stays for a later run only if `keep_progress`."""
        self._closed = True
        self._store.release(self._published, keep_progress)
