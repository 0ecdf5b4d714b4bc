"""A local destination: files are staged and journalled, then published in one step.

.NAME.lazyckpt-partial/
    lock  journal
    scratch/    files being written, under names that no loader reads
    new/        finished files
    old/        the previous output, only while a swap that is not atomic is under way
"""

import contextlib
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from lazyckpt.errors import LazyCkptError, RefusedError
from lazyckpt.storage import placement, system
from lazyckpt.storage.checksum import crc32_of
from lazyckpt.storage.destination import Demand, Destination, Receipt, Sink
from lazyckpt.storage.file_sink import FileSink, writing_to
from lazyckpt.storage.journal import Journal
from lazyckpt.storage.local import LocalFile
from lazyckpt.storage.sizes import format_size


def claim(staging: Path, label: str) -> BinaryIO:
    """Locks a staging folder until the result is closed or the process ends."""
    while True:
        staging.mkdir(parents=True, exist_ok=True)
        lock = (staging / "lock").open("ab")
        if not system.try_lock(lock.fileno()):
            lock.close()
            raise RefusedError(f"Another job is writing to {label}. Wait for it, or stop it.")
        # The previous holder may have deleted the folder between our open and our lock.
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(lock.fileno()), (staging / "lock").stat()):
                return lock
        lock.close()


class LocalDestination(Destination):
    def __init__(self, path: Path, overwrite: bool, is_file: bool = False) -> None:
        self.label, self._overwrite, self._is_file = str(path), overwrite, is_file
        self.target = Path(os.path.realpath(path))
        self.staging = placement.staging_folder(self.target, is_file)
        self.scratch, self.new, self._old = (self.staging / name for name in ("scratch", "new", "old"))
        self._lock: BinaryIO | None = None
        self._already_published = False

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("_lock", "_journal")}

    def demand(self, sizes: Mapping[str, int]) -> Demand:
        return Demand(disk=sum(sizes.values()))

    def check(self, inputs: Sequence[Path]) -> None:
        with writing_to(self.label):
            placement.refuse_overlap(self.target, inputs)
            placement.refuse_unwritable(self.staging)
            # While a swap is unfinished, the target may hold our own files; `begin` sorts that out.
            if not Journal(self.staging / "journal").publishing:
                placement.refuse_occupied(self.target, self._is_file, self._overwrite)

    def begin(self, job: str | None, sizes: Mapping[str, int]) -> dict[str, Receipt]:
        with writing_to(self.label):
            self._lock = claim(self.staging, self.label)
            self._journal = journal = Journal(self.staging / "journal")
            earlier = journal.receipts if job is not None and journal.job == job else {}
            if journal.publishing:
                self._undo_partial_swap()
                if earlier and all(self.is_intact(self._published(path), item) for path, item in earlier.items()):
                    self._already_published = True
                    return dict(earlier)
            kept = {path: item for path, item in earlier.items() if self.is_intact(self.new / path, item)}
            journal.start(job, kept)
            placement.refuse_occupied(self.target, self._is_file, self._overwrite)
            self._keep_only(kept)
            self._refuse_if_too_large(sum(size for path, size in sizes.items() if path not in kept))
            return kept

    def is_intact(self, path: Path, receipt: Receipt) -> bool:
        try:
            file = LocalFile(path)
            return file.size == receipt.size and crc32_of(file) == receipt.crc32
        except LazyCkptError:
            return False

    def create(self, path: str, size: int) -> Sink:
        return FileSink(path, size, self.scratch, self.new / path)

    def record(self, receipt: Receipt) -> None:
        with writing_to(self.staging):
            self._journal.add(receipt)

    def publish(self, receipts: Sequence[Receipt]) -> str:
        with writing_to(self.label):
            if not self._already_published:
                # Hours may have passed since the first look.
                placement.refuse_occupied(self.target, self._is_file, self._overwrite)
                for folder, _, _ in os.walk(self.new):
                    system.sync_folder(Path(folder))
                self._journal.mark_publishing()
                self._swap(receipts)
                system.sync_folder(self.staging.parent)
            if self._old.exists():
                os.rename(self._old, self.scratch / "replaced")
        self._already_published = True
        return self.label

    def close(self, keep_progress: bool) -> None:
        if self._lock is None:
            return
        journal = getattr(self, "_journal", None)
        unfinished = journal is None or journal.publishing or (keep_progress and journal.job and journal.receipts)
        if not self._old.exists():
            shutil.rmtree(self.scratch, ignore_errors=True)
            if self._already_published or not unfinished:
                # The journal goes last: until then, a rerun can tell that this output is its own.
                shutil.rmtree(self.new, ignore_errors=True)
                shutil.rmtree(self.staging, ignore_errors=True)
        self._lock.close()
        self._lock = None

    def _published(self, path: str) -> Path:
        return self.target if self._is_file else self.target / path

    def _swap(self, receipts: Sequence[Receipt]) -> None:
        if self._is_file:
            os.replace(self.new / receipts[0].path, self.target)
        elif self.staging.parent == self.target:
            self._swap_entries()
        elif not self.target.exists():
            os.rename(self.new, self.target)
        else:
            shutil.copymode(self.target, self.new)
            if not system.exchange(self.new, self.target):
                os.rename(self.target, self._old)
                os.rename(self.new, self.target)

    def _swap_entries(self) -> None:
        """For a folder that cannot be renamed. It does not load from the first move to the last."""
        self._old.mkdir()
        _move_entries(self.target, self._old, weights_first=True)
        (self.staging / "emptied").touch()
        system.sync_folder(self.staging)
        _move_entries(self.new, self.target, weights_first=False)

    def _undo_partial_swap(self) -> None:
        """Returns to the state before the swap, unless the swap got to its end."""
        if not self._old.exists():
            return
        self.scratch.mkdir(exist_ok=True)
        emptied = self.staging / "emptied"
        if self.staging.parent != self.target:
            complete = self.target.exists()
        else:
            complete = emptied.exists() and not os.listdir(self.new)
        if complete:
            os.rename(self._old, self.scratch / "replaced")
        elif self.staging.parent != self.target:
            os.rename(self._old, self.target)
        else:
            if emptied.exists():
                _move_entries(self.target, self.new, weights_first=True)
                emptied.unlink()
            _move_entries(self._old, self.target, weights_first=False)
            self._old.rmdir()

    def _keep_only(self, kept: Mapping[str, Receipt]) -> None:
        (self.staging / "emptied").unlink(missing_ok=True)
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.scratch.mkdir(exist_ok=True)
        if not kept and self.new.exists():
            shutil.rmtree(self.new)
        self.new.mkdir(exist_ok=True)
        for folder, subfolders, files in os.walk(self.new):
            relative = Path(folder).relative_to(self.new)
            subfolders[:] = [name for name in subfolders if (relative / name).as_posix() not in kept]
            for name in files:
                if (relative / name).as_posix() not in kept:
                    os.unlink(Path(folder, name))

    def _refuse_if_too_large(self, needed: int) -> None:
        usage = shutil.disk_usage(self.staging)
        if usage.total and needed > usage.free:  # Some mounts report no size at all.
            raise RefusedError(
                f"{self.label} needs {format_size(needed)} more, but its disk has {format_size(usage.free)} free. "
                "Free some space, or write to another disk or to the Hub."
            )


def _move_entries(source: Path, target: Path, weights_first: bool) -> None:
    """Loaders start from an index or a lone weight file, so those leave first and arrive last."""

    def importance(name: str) -> tuple[bool, bool, str]:
        return "index" in name or name == "zarr.json", name.endswith((".safetensors", ".bin")), name

    for name in sorted(placement.contents(source), key=importance, reverse=weights_first):
        os.rename(source / name, target / name)
