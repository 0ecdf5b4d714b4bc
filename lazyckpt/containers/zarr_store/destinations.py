"""Where a store goes: a staged local folder, or an fsspec URL, where only the completion mark publishes it."""

import contextlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from lazyckpt.containers.signatures import ZARR_METADATA
from lazyckpt.containers.zarr_store.batch import joined_checksum
from lazyckpt.containers.zarr_store.catalogue import ATTRIBUTE, FORMAT_VERSION, Catalogue, group
from lazyckpt.containers.zarr_store.reader import stored_objects
from lazyckpt.errors import LazyCkptError, RefusedError, some
from lazyckpt.storage.checksum import crc32_of
from lazyckpt.storage.destination import Demand, Destination, Receipt, Sink
from lazyckpt.storage.folder import STAGING_SUFFIX, Folder, LocalFolder
from lazyckpt.storage.jsonfile import read_object
from lazyckpt.storage.staging import LocalDestination
from lazyckpt.storage.url import UrlFolder, UrlPlace

_JOB = f"{STAGING_SUFFIX}/job"


@dataclass(frozen=True)
class Contents:
    catalogue: Catalogue
    provenance: Mapping[str, Any]

    def write_groups(self, destination: Destination, receipts: Sequence[Receipt]) -> Receipt:
        """The root comes last, since it marks the store complete."""
        for path in sorted({array.path.rpartition("/")[0] for array in self.catalogue.arrays()} - {""}):
            destination.put(f"{path}/{ZARR_METADATA}", json.dumps(group({})).encode())
        checksums = {path: checksum for receipt in receipts for path, checksum in receipt.details.items()}
        return destination.put(
            ZARR_METADATA, json.dumps(self.catalogue.root_group(self.provenance, checksums)).encode()
        )


def _holds(folder: Folder, receipt: Receipt) -> bool:
    """Whether a batch's arrays are as they were written."""
    try:
        return bool(receipt.details) and all(
            joined_checksum((file.size, crc32_of(file)) for file in stored_objects(folder, path)) == checksum
            for path, checksum in receipt.details.items()
        )
    except LazyCkptError:
        return False


class LocalStore(LocalDestination):
    contents: Contents

    def __init__(self, path: Path, overwrite: bool) -> None:
        super().__init__(path, overwrite)
        self._listings: dict[Path, Folder] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in super().__getstate__().items() if key not in ("contents", "_listings")}

    def is_intact(self, path: Path, receipt: Receipt) -> bool:
        if receipt.path == ZARR_METADATA:
            return path.parent == self.target and super().is_intact(path, receipt)
        if path.parent not in self._listings and path.parent.is_dir():
            self._listings[path.parent] = LocalFolder(path.parent)
        return path.parent in self._listings and _holds(self._listings[path.parent], receipt)

    def publish(self, receipts: Sequence[Receipt]) -> str:
        if not self._already_published:
            self.record(self.contents.write_groups(self, receipts))
        return super().publish(receipts)

    def _keep_only(self, kept: Mapping[str, Receipt]) -> None:
        super()._keep_only({path: receipt for receipt in kept.values() for path in receipt.details})


class _ObjectSink(Sink):
    """For `put`, which writes an object in one piece."""

    def __init__(self, place: UrlPlace, path: str, size: int) -> None:
        self._place, self._path, self._size = place, path, size

    def write(self, offset: int, data: memoryview) -> None:
        assert (offset, len(data)) == (0, self._size)
        self._place.write(self._path, bytes(data))

    def finish(self, checksum: int, /) -> Receipt:
        return Receipt(self._path, self._size, checksum)

    def abort(self) -> None:
        """An object without a receipt is written again."""


class UrlStore(Destination):
    """Until the store is complete, a folder within it holds the job's key and a receipt for each finished batch."""

    contents: Contents

    def __init__(self, url: str) -> None:
        self._place = UrlPlace(url)
        self._place.refuse_wildcards()
        self.label = self._place.label
        self._begun = False

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "contents"}

    def demand(self, sizes: Mapping[str, int]) -> Demand:
        return Demand()

    def check(self, inputs: Sequence[Path]) -> None:
        if (names := self._place.listing()) and _JOB not in names:
            raise self._occupied(names)

    def check_access(self) -> None:
        if _JOB not in self._place.listing():
            raise RefusedError(f"it cannot write to {self.label}. Use a URL that names one place for all machines.")

    def begin(self, job: str | None, sizes: Mapping[str, int]) -> dict[str, Receipt]:
        folder = UrlFolder(self._place, names := self._place.listing())
        mark = json.dumps({"version": FORMAT_VERSION, "job": job}).encode()
        if job is not None and _JOB in names and folder.file(_JOB).read(0, names[_JOB][0]) == mark:
            receipts = (self._receipt(folder, path) for path in sizes if f"{STAGING_SUFFIX}/{path}" in names)
            kept = {receipt.path: receipt for receipt in receipts if receipt and _holds(folder, receipt)}
        elif names and (_JOB not in names or self._is_complete(folder)):
            raise self._occupied(names)
        else:
            self._place.remove(names.keys() - {_JOB})
            kept = {}
        self._place.write(_JOB, mark)
        self._begun = True
        if not kept or len(kept) < len(sizes):
            record = {"format_version": FORMAT_VERSION, "complete": False}
            self._place.write(ZARR_METADATA, json.dumps(group({ATTRIBUTE: record})).encode())
        return kept

    def create(self, path: str, size: int) -> Sink:
        return _ObjectSink(self._place, path, size)

    def record(self, receipt: Receipt) -> None:
        self._place.write(f"{STAGING_SUFFIX}/{receipt.path}", json.dumps(asdict(receipt)).encode())

    def publish(self, receipts: Sequence[Receipt]) -> str:
        self.contents.write_groups(self, receipts)
        self._begun = False
        self._place.remove([f"{STAGING_SUFFIX}/{receipt.path}" for receipt in receipts])
        self._place.remove([STAGING_SUFFIX])
        return self.label

    def close(self, keep_progress: bool) -> None:
        if self._begun and not keep_progress:
            with contextlib.suppress(LazyCkptError):
                self._place.remove(self._place.listing().keys() - {_JOB})
                self._place.remove([STAGING_SUFFIX])

    @staticmethod
    def _receipt(folder: Folder, path: str) -> Receipt | None:
        try:
            receipt = Receipt(**read_object(folder.file(f"{STAGING_SUFFIX}/{path}")))
        except (RefusedError, TypeError):
            return None
        usable = receipt.path == path and isinstance(receipt.details, dict) and isinstance(receipt.findings, dict)
        return receipt if usable else None

    @staticmethod
    def _is_complete(folder: Folder) -> bool:
        with contextlib.suppress(RefusedError, LookupError, TypeError):
            return read_object(folder.file(ZARR_METADATA))["attributes"][ATTRIBUTE]["complete"] is True
        return False

    def _occupied(self, names: Iterable[str]) -> RefusedError:
        return RefusedError(
            f"{self.label} already holds {some(sorted(names))}. A URL cannot be replaced in one step, so overwrite "
            "does not apply: choose another destination, or delete this one yourself."
        )
