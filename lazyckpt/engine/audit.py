"""Checks a copy of an output against the sizes and checksums that were recorded with it."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from lazyckpt.containers import own_checksums
from lazyckpt.containers.folder_model import MANIFEST
from lazyckpt.engine.budget import Limits
from lazyckpt.engine.compute import Computation
from lazyckpt.engine.progress import Progress, tracking
from lazyckpt.engine.provenance import MANIFEST_VERSION
from lazyckpt.engine.schedule import Task
from lazyckpt.errors import RefusedError, printable, some
from lazyckpt.graph.device import HostArray
from lazyckpt.graph.node import Node
from lazyckpt.graph.regions import Region
from lazyckpt.graph.stored import whole_file
from lazyckpt.storage.checksum import Checksum
from lazyckpt.storage.folder import Folder
from lazyckpt.storage.jsonfile import read_object


@dataclass(frozen=True)
class Audit:
    checked: Sequence[str]
    failures: Mapping[str, str]
    size_only: Sequence[str]
    """Files that were copied on the Hub without being read, and so have no checksum."""
    unlisted: Sequence[str]

    @property
    def ok(self) -> bool:
        return not self.failures

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, **asdict(self)}

    def __str__(self) -> str:
        lines = [
            *([f"Checked by size alone: {some(self.size_only, 8)}"] if self.size_only else []),
            *([f"Added since, and not checked: {some(self.unlisted, 8)}"] if self.unlisted else []),
            *(f"{path}: {reason}" for path, reason in self.failures.items()),
            f"OK: {len(self.checked)} files match their checksums."
            if self.ok
            else f"FAILED: {len(self.failures)} files differ.",
        ]
        return "\n".join(map(printable, lines))


def audit(folder: Folder, entry: str | None, limits: Limits, progress: Progress) -> Audit:
    failures: dict[str, str] = {}
    expected: dict[str, tuple[Node, str]] = {}
    size_only, unlisted = [], []
    if (own := own_checksums(folder, entry)) is not None:
        expected = own
    else:
        records, present = _read_manifest(folder), set(folder.names)
        unlisted = sorted(present - {*records, MANIFEST})
        # A loader may pick up a stray weight file in place of the recorded ones.
        failures |= {
            path: "is a weight file that was not part of the output" for path in unlisted if ".safetensors" in path
        }
        for path, record in records.items():
            if path not in present:
                failures[path] = "is missing"
            elif (file := folder.file(path)).size != record["size"]:
                failures[path] = f"has {file.size} bytes, and had {record['size']}"
            elif "crc32" in record:
                expected[path] = whole_file(file), record["crc32"]
            else:
                size_only.append(path)

    found = _checksums({path: node for path, (node, _) in expected.items()}, limits, progress)
    failures |= {
        path: f"has CRC32 {found[path]}, and had {crc}" for path, (_, crc) in expected.items() if found[path] != crc
    }
    return Audit(list(expected), failures, size_only, unlisted)


def _read_manifest(folder: Folder) -> dict[str, Any]:
    if MANIFEST not in folder.names:
        raise RefusedError(
            f"{folder.label} has no {MANIFEST}, so it has no checksums. Name a reference to compare it with."
        )
    file = folder.file(MANIFEST)
    manifest = read_object(file)
    version, records = manifest.get("format_version"), manifest.get("files")
    if isinstance(version, int) and version > MANIFEST_VERSION:
        raise RefusedError(f"{file.label} has format version {version}. Upgrade lazyckpt to check it.")
    if not isinstance(records, dict) or not all(
        isinstance(item, dict) and type(item.get("size")) is int for item in records.values()
    ):
        raise RefusedError(f"{file.label}: expected `files` to give the size of each file as a whole number.")
    return records


def _checksums(files: Mapping[str, Node], limits: Limits, progress: Progress) -> dict[str, str]:
    sums = {path: Checksum(node.nbytes) for path, node in files.items()}
    computation = Computation(files.values(), limits)
    with tracking(progress, "Checking", sum(node.nbytes for node in files.values())) as advance:

        def task(node: Node, checksum: Checksum) -> Task:
            def deliver(region: Region, arrays: Sequence[HostArray]) -> None:
                checksum.add(region[0][0], arrays[0].data)
                advance(arrays[0].nbytes)

            return Task(node, deliver)

        computation.run(task(node, sums[path]) for path, node in files.items())
    return {path: f"{checksum.value:08x}" for path, checksum in sums.items()}
