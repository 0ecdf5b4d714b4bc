"""A folder or a file on a local disk. The output is staged beside it, and published with a rename.

.NAME.lazyckpt-partial/
    lock  journal
    new/          finished files
    unfinished/   files that a later run can carry on with, under names that no loader reads
    scratch/      other files being written, and whatever is about to be deleted
    old/          the previous output, only during a swap that takes several steps
"""

import contextlib
import functools
import hashlib
import os
import shutil
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from lazyckpt.errors import RefusedError
from lazyckpt.storage import splits, system
from lazyckpt.storage.addresses import local_path, without_file_scheme
from lazyckpt.storage.destination import Destination
from lazyckpt.storage.folder import STAGING_SUFFIX, Folder
from lazyckpt.storage.journal import FileLog, Journal
from lazyckpt.storage.local import checks
from lazyckpt.storage.local.reading import LocalFile, LocalFolder
from lazyckpt.storage.local.sink import FileSink
from lazyckpt.storage.local.swap import FolderSwap
from lazyckpt.storage.lock import LOCK, FolderLock
from lazyckpt.storage.sink import Receipt, Sink, write_whole, writing_to
from lazyckpt.storage.source import ByteSource
from lazyckpt.storage.store import Amendment, Contents, Leftovers, Store, StoreNeeds, covers


class LocalStore(Store):
    """Writes to a local disk, through a staging folder that is renamed into place."""

    files_at_once = 4  # Linux lets one thread at a time write to a file.

    def __init__(self, destination: Destination, *, single_file: bool) -> None:
        location = without_file_scheme(destination.location)
        if isinstance(location, str) and "://" in location:
            raise RefusedError("Expected a local path, or a URL with one protocol in lower case, as in s3://bucket/a.")
        path = local_path(location, "destination")
        self.label = str(path)
        self._name = path.name
        self._overwrite = destination.overwrite
        self._single_file = single_file
        checks.refuse_impossible_names(path.parts[bool(path.anchor) :], self.label)
        self._target = system.usable_path(Path(os.path.realpath(path)))
        self.address = str(self._target)
        self._files = {self._name: self._target}
        """The final path of each file. A single file may come as splits, or with a companion, all side by side."""
        with writing_to(self.label):
            staging = checks.staging_folder(self._target, is_file=single_file)
        self.kept_at = str(staging)
        self._staging = system.extended_path(staging)
        self._new = self._staging / "new"
        self._unfinished = self._staging / "unfinished"
        self._scratch = self._staging / "scratch"
        self._swap = FolderSwap(self._staging, self._target)
        self._lock: FolderLock | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_lock", "_journal")}

    def has_unfinished_work(self) -> bool:
        return os.path.isdir(self._staging)

    def needs(self, sizes: Mapping[str, int]) -> StoreNeeds:
        return StoreNeeds(disk=sum(sizes.values()))

    def pending_disk(self, contents: Contents) -> tuple[Path, int]:
        if Journal(FileLog(self._staging)).publishing:  # It is all written, and may have moved into place.
            return self._staging, 0
        # What earlier runs have staged is either reused or deleted.
        return self._staging, sum(contents.sizes.values()) - _bytes_beneath(self._staging)

    def check(self, inputs: Sequence[Path], contents: Contents) -> None:
        if self._single_file and len(contents.sizes) > 1 and self._name.endswith(splits.ENDING):
            self._files = {name: self._target.with_name(name) for name in contents.sizes}
            if splits.projector_name(self._name) in self._files and os.path.islink(self.label):
                raise RefusedError(f"{self.label} is a link, so its mmproj file would not lie beside it. Name a file.")
            self.label = str(Path(self.label).with_name(next(iter(self._files))))
        with writing_to(self.label):
            for target in self._files.values():
                checks.refuse_overlap(target, inputs)
            checks.refuse_unwritable(Path(self.kept_at))
            footprint = contents.footprint
            checks.refuse_impossible_names(footprint, self.label)
            checks.refuse_confusable_names(footprint, self._staging, self.label)
            # During a swap the target may hold our own files. It is looked at again after `recover`.
            if Journal(FileLog(self._staging)).publishing:
                return
            self._refuse_occupied()
            _, needed = self.pending_disk(contents)
            checks.refuse_too_large(self._staging, needed - self.reclaimable_disk, self.label)

    def holds(self, receipts: Sequence[Receipt], contents: Contents) -> str | None:
        if not receipts or not all(target.exists() for target in self._files.values()):
            return None
        names = () if self._single_file else _listed(self._target).names
        leftovers = Leftovers(self._read_published, self._read_published, names)
        return self.label if all(contents.is_intact(receipt, leftovers) for receipt in receipts) else None

    def claim(self, job: str | None, contents: Contents) -> Journal:
        with writing_to(self.label):
            self._lock = FolderLock(self._staging, self.label)
            self._journal = Journal(FileLog(self._staging))
        self._owner = self._journal.job
        return self._journal

    def recover(self, receipts: Sequence[Receipt], contents: Contents) -> str | None:
        with writing_to(self.label):
            self._swap.undo(self._scratch)
            self._take_splits_back()
        return self.holds(receipts, contents)

    def surviving(self, receipts: Sequence[Receipt], contents: Contents) -> list[Receipt]:
        if not receipts:
            return []
        staged = _listed(self._new)
        leftovers = Leftovers(staged.file, functools.cache(self._read_unfinished), staged.names)
        return [receipt for receipt in receipts if contents.is_intact(receipt, leftovers)]

    def prepare(self, kept: Sequence[Receipt], contents: Contents) -> None:
        self._owner = self._journal.job or os.urandom(8).hex()
        with writing_to(self.label):
            self._refuse_occupied()
            self._keep_only({path for receipt in kept for path in contents.stored_paths(receipt)})
            needed = sum(contents.sizes.values()) - sum(receipt.size for receipt in kept)
            checks.refuse_too_large(self._staging, needed - self.reclaimable_disk, self.label)

    def publish(self, receipts: Sequence[Receipt]) -> str:
        with writing_to(self.label):
            self._refuse_occupied()  # Hours may have passed since the first look.
            for folder, _, _ in os.walk(self._new):
                system.sync_folder(Path(folder))
            self._journal.mark_publishing()
            if self._single_file:
                self._publish_files()
            else:
                self._swap.run()
            system.sync_folder(self._staging.parent)
            self._swap.discard_old(self._scratch)
        return self.label

    def release(self, *, published: bool, keep_progress: bool) -> None:
        if self._lock is None or not self._lock.is_held:
            return
        if not self._swap.holds_old_output:
            system.remove_tree(self._scratch)
            if published or not self._is_worth_keeping(keep_progress=keep_progress):
                # The journal goes last: until then, a rerun can tell that this output is its own.
                system.remove_tree(self._new)
                self._lock.delete_folder()
        self._lock.release()
        self._lock = None

    def create(self, path: str, size: int) -> Sink:
        private = self._scratch / f"{os.urandom(8).hex()}.part"
        return FileSink(path, size, private, self._new / path, keeps_ranges=False)

    def reopen(self, path: str, size: int, *, in_order: bool = True) -> Sink:
        unfinished = self._unfinished_path(path)
        if not unfinished.exists():
            # An earlier run may have stopped between finishing the file and recording that.
            with writing_to(path), contextlib.suppress(FileNotFoundError):
                system.rename(self._new / path, unfinished)
        return FileSink(path, size, unfinished, self._new / path, keeps_ranges=True, in_order=in_order)

    def published(self) -> Folder:
        return _listed(self._target)

    def amend(self, amendment: Amendment) -> None:
        files = amendment(self.published())
        checks.refuse_impossible_names(files, self.label)
        target = system.extended_path(self._target)
        for path, data in files.items():
            private = target / f".{os.urandom(8).hex()}{STAGING_SUFFIX}"
            with writing_to(self.label):
                target.mkdir(parents=True, exist_ok=True)
            write_whole(FileSink(path, len(data), private, target / path, keeps_ranges=False), data)

    def leave_mark(self, mark: str) -> None:
        with writing_to(self.label):
            (self._scratch / mark).touch()

    def check_access(self, mark: str) -> None:
        if not (os.path.exists(self._scratch / mark) and os.access(self._scratch, os.W_OK)):
            raise RefusedError(
                f"it cannot write to {self.label}. Use the Hub, or a folder that all share under one path."
            )

    def _unfinished_path(self, path: str) -> Path:
        """Where a partly written file lies. It is named after the job, so no other job can write to it."""
        digest = hashlib.sha256(os.fsencode(f"{self._owner}/{path}")).hexdigest()
        return self._unfinished / f"{digest[:24]}.part"

    def _read_published(self, path: str) -> ByteSource:
        """Opens a file of the finished output. If that is one file, any `path` opens it."""
        if len(self._files) > 1:
            return LocalFile(self._target.parent / path)
        (output,) = self._files.values()
        return LocalFile(output if self._single_file else output / path)

    def _read_unfinished(self, path: str) -> ByteSource:
        found = self._unfinished_path(path)
        if not found.exists():
            found = self._new / path
        source = LocalFile(found)
        # After a failed write, the page cache can hold good bytes that the disk does not.
        with found.open("rb") as file:
            system.write_back(file.fileno(), 0, source.size, evict=True)
        return source

    def _publish_files(self) -> None:
        """Renames a finished single-file output, or its shards and companion, into place. The first goes last."""
        first, *others = self._files
        if others:
            self._files[first].unlink(missing_ok=True)
        for name in others:
            system.replace(self._new / name, self._files[name])
        if others:
            system.sync_folder(self._target.parent)
        system.replace(self._new / first, self._files[first])

    def _take_splits_back(self) -> None:
        """Undoes an interrupted move of numbered shards to the destination, returning them to the temporary folder."""
        first, *others = self._files
        if not (self._new / first).exists():
            return
        for name in others:
            if not (self._new / name).exists() and self._files[name].exists():
                system.rename(self._files[name], self._new / name)

    def _refuse_occupied(self) -> None:
        for target in self._files.values():
            checks.refuse_occupied(target, is_file=self._single_file, overwrite=self._overwrite)
        if self._single_file:
            splits.refuse_wrong_pair(self._files, self._names_beside, self.label)

    def _names_beside(self) -> list[str]:
        try:
            return os.listdir(Path(self.label).parent)
        except (FileNotFoundError, PermissionError):
            return []

    def _is_worth_keeping(self, *, keep_progress: bool) -> bool:
        if not hasattr(self, "_journal"):  # It could not be read, and may be a newer release's.
            return True
        return self._journal.publishing or (keep_progress and self._journal.has_progress)

    def _keep_only(self, paths: Collection[str]) -> None:
        for entry in os.scandir(self._staging):
            if entry.is_file() and entry.name not in (LOCK, "journal"):
                Path(entry).unlink(missing_ok=True)
        system.remove_tree(self._scratch)
        if not paths and self._new.exists():
            system.remove_tree(self._new)
            if self._new.exists():
                shutil.rmtree(self._new)  # To raise the error that kept something there.
        for folder in (self._scratch, self._new, self._unfinished):
            folder.mkdir(exist_ok=True)

        # On an exFAT disk, macOS lists a file `._NAME` beside each, which goes when that one does.
        wanted = {self._unfinished_path(path) for path in paths}
        for file in set(self._unfinished.iterdir()) - wanted:
            file.unlink(missing_ok=True)
        for parent, _, names in os.walk(self._new):
            for name in names:
                file = Path(parent, name)
                if not covers(paths, file.relative_to(self._new).as_posix()):
                    file.unlink(missing_ok=True)


def _bytes_beneath(folder: Path) -> int:
    """The disk that a folder's files take. An unfinished one may have its full size, and be mostly a hole."""
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):  # Another job may be at work there.
                status = Path(parent, name).lstat()
                total += min(status.st_size, system.allocated_bytes(status))
    return total


def _listed(folder: Path) -> Folder:
    """Lists a folder. The result is empty if the folder is missing, or cannot be listed."""
    try:
        return LocalFolder(folder)
    except RefusedError:
        return LocalFolder(folder, [])
