"""Computes again what a journal lists, without writing it, to see whether the inputs still give the same bytes."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeAlias

from lazyckpt.containers.layout import OutputFile
from lazyckpt.engine.compute import Computation
from lazyckpt.engine.progress import Progress, tracking
from lazyckpt.engine.writing import Listener, write_ranges
from lazyckpt.errors import JobError
from lazyckpt.storage.null_store import NullStore
from lazyckpt.storage.sink import Receipt, Spans
from lazyckpt.storage.store import Store

WriteFiles: TypeAlias = Callable[[Sequence[OutputFile], Store, Listener], None]


class _MismatchError(JobError):
    """Raised at the first checksum that differs, to end the comparison."""


def computes_same_bytes(
    receipts: Sequence[Receipt],
    files: Sequence[OutputFile],
    computation: Computation,
    write_whole: WriteFiles,
    progress: Progress,
) -> bool:
    """Recomputes the files and byte ranges that an earlier run wrote, and says whether their CRC32s still match."""
    # A file without a checksum was copied on the Hub, from a commit that cannot have changed.
    receipts = [receipt for receipt in receipts if receipt.crc32 is not None]
    expected = {(receipt.path, receipt.spans): receipt.crc32 for receipt in receipts}
    spans_by_path: defaultdict[str, set[Spans]] = defaultdict(set)
    for receipt in receipts:
        if receipt.spans:
            spans_by_path[receipt.path].add(receipt.spans)

    def compare(receipt: Receipt) -> None:
        if receipt.crc32 != expected[receipt.path, receipt.spans]:
            raise _MismatchError(receipt.path)

    whole = [file for file in files if (file.path, ()) in expected]
    partial = {file: spans_by_path[file.path] for file in files if file.path in spans_by_path}
    # A function that follows the job's progress would see it run to the end twice.
    shown = False if callable(progress) else progress
    computation.run_works(progress)
    with tracking(shown, "Comparing", sum(receipt.size for receipt in receipts)) as advance:
        listener = Listener(compare, advance)
        try:
            write_ranges(partial, NullStore(), computation, listener)
            write_whole(whole, NullStore(), listener)
        except _MismatchError:
            return False
    return True
