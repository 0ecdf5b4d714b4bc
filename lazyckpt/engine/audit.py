"""Checks a copy of an output against the sizes and checksums that were recorded with it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lazyckpt.cards.seal import unedited_text
from lazyckpt.containers import own_checksums
from lazyckpt.containers.folder_model import MANIFEST
from lazyckpt.engine.budget import Limits, default_cap
from lazyckpt.engine.compute import Computation
from lazyckpt.engine.progress import Progress, tracking
from lazyckpt.engine.provenance import MANIFEST_VERSION
from lazyckpt.engine.schedule import Task
from lazyckpt.errors import RefusedError, printable, some
from lazyckpt.graph.device import HostArray
from lazyckpt.graph.node import Node
from lazyckpt.graph.regions import Region
from lazyckpt.graph.stored import whole_file
from lazyckpt.results import Row, Verification
from lazyckpt.storage import watchdog
from lazyckpt.storage.checksum import Checksum
from lazyckpt.storage.filenames import CARD
from lazyckpt.storage.folder import Folder
from lazyckpt.storage.jsonfile import read_object
from lazyckpt.storage.source import ByteSource


@dataclass(frozen=True)
class Audit(Verification):
    """The result of checking a saved checkpoint's files against their recorded checksums. True if none differs."""

    checked: Sequence[str]
    failures: Mapping[str, str]
    size_only: Sequence[str]
    """Files that were copied on the Hub without being read, and so have no checksum."""
    unlisted: Sequence[str]
    """Files in the folder that the manifest does not list."""

    def _rows(self) -> Iterator[Row]:
        checks = dict.fromkeys(self.checked, "checksum") | dict.fromkeys(self.size_only, "size")
        for path in dict.fromkeys([*self.failures, *checks, *self.unlisted]):
            yield {"file": path, "checked": checks.get(path), "failure": self.failures.get(path)}

    def __str__(self) -> str:
        lines = []
        if self.size_only:
            lines.append(f"Checked by size alone: {some(self.size_only, 8)}")
        if self.unlisted:
            lines.append(f"Added since, and not checked: {some(self.unlisted, 8)}")
        lines += [f"{path}: {reason}" for path, reason in self.failures.items()]
        if self.ok:
            lines.append(f"OK: {len(self.checked)} files match their checksums.")
        else:
            lines.append(f"FAILED: {len(self.failures)} files differ.")
        return "\n".join(map(printable, lines))


def audit(folder: Folder, entry: str | None, limits: Limits, progress: Progress) -> Audit:
    """Checks a saved checkpoint's files against the checksums that were recorded in them or in its manifest."""
    expected = own_checksums(folder, entry)
    if expected is None:
        return _audit_by_manifest(folder, limits, progress)
    hashed = {path: file for path, file in expected.items() if isinstance(file, ByteSource)}
    sealed = {path: seal for path, seal in expected.items() if isinstance(seal, tuple)}
    failures = _find_mismatches(sealed, limits, progress) if sealed else {}
    return Audit(list(expected), failures | _find_wrong_hashes(hashed, limits, progress), [], [])


def _audit_by_manifest(folder: Folder, limits: Limits, progress: Progress) -> Audit:
    records = _read_manifest(folder)
    present = set(folder.names)
    unlisted = sorted(present - {*records, MANIFEST})
    has_own_card = CARD in unlisted and unedited_text(folder.file(CARD)) is not None
    if has_own_card:  # It holds its own checksum, so that it can be replaced.
        unlisted.remove(CARD)
    failures = {}
    for path in unlisted:
        if ".safetensors" in path:  # A loader may pick it up in place of the recorded ones.
            failures[path] = "is a weight file that was not part of the output"

    expected = {}
    size_only = []
    for path, record in records.items():
        if path not in present:
            failures[path] = "is missing"
            continue
        file = folder.file(path)
        if file.size != record["size"]:
            failures[path] = f"has {file.size} bytes, and had {record['size']}"
        elif "crc32" in record:
            expected[path] = whole_file(file), record["crc32"]
        else:
            size_only.append(path)
    failures |= _find_mismatches(expected, limits, progress)
    return Audit([*expected, *[CARD] * has_own_card], failures, size_only, unlisted)


def _find_mismatches(expected: Mapping[str, tuple[Node, str]], limits: Limits, progress: Progress) -> dict[str, str]:
    """A message for each file whose CRC32 differs from the recorded one, by path."""
    files = {path: node for path, (node, _) in expected.items()}
    sums = {path: Checksum(node.nbytes) for path, node in files.items()}
    computation = Computation(files.values(), limits)
    with tracking(progress, "Checking", sum(node.nbytes for node in files.values())) as advance:

        def task(node: Node, checksum: Checksum) -> Task:
            def deliver(region: Region, arrays: Sequence[HostArray]) -> None:
                offset, _ = region[0]
                checksum.add(offset, arrays[0].data)
                advance(arrays[0].nbytes)

            return Task(node, deliver)

        computation.run(task(node, sums[path]) for path, node in files.items())
    mismatches = {}
    for path, (_, recorded) in expected.items():
        if (found := f"{sums[path].value:08x}") != recorded:
            mismatches[path] = f"has CRC32 {found}, and had {recorded}"
    return mismatches


def _find_wrong_hashes(files: Mapping[str, ByteSource], limits: Limits, progress: Progress) -> dict[str, str]:
    """A message for each file whose SHA-256 differs from the one that its store recorded, by path."""
    if not files:
        return {}
    from lazyckpt.storage.remote.hashing import sha256_of

    watchdog.stop()
    memory = (limits.max_memory or default_cap()) // 4
    with tracking(progress, "Checking", sum(file.size for file in files.values())) as advance:
        found = {path: sha256_of(file, memory, advance) for path, file in files.items()}
    return {
        path: f"has SHA-256 {found[path]}, and was uploaded with {file.sha256}"
        for path, file in files.items()
        if found[path] != file.sha256
    }


def _read_manifest(folder: Folder) -> dict[str, Any]:
    if MANIFEST not in folder.names:
        raise RefusedError(
            f"{folder.label} has no {MANIFEST}, so it has no checksums. Name a reference to compare it with."
        )
    file = folder.file(MANIFEST)
    manifest = read_object(file)
    version = manifest.get("format_version")
    records = manifest.get("files")
    if isinstance(version, int) and version > MANIFEST_VERSION:
        raise RefusedError(f"{file.label} has format version {version}. Upgrade lazyckpt to check it.")
    if not isinstance(records, dict) or not all(map(_has_size, records.values())):
        raise RefusedError(f"{file.label}: expected `files` to give the size of each file as a whole number.")
    return records


def _has_size(record: object) -> bool:
    return isinstance(record, dict) and type(record.get("size")) is int
