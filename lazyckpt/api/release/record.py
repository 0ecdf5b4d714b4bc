"""`release.json`, by which a later release into the same place knows the builds that are there, and their figures."""

import json
import re
from dataclasses import asdict, dataclass, field

from lazyckpt.cards.build import Build
from lazyckpt.containers import own_checksums
from lazyckpt.errors import RefusedError
from lazyckpt.storage.filenames import MANIFEST
from lazyckpt.storage.folder import Folder
from lazyckpt.storage.identity import digest_of
from lazyckpt.storage.jsonfile import read_object

RECORD = "release.json"
_VERSION = 1
_FOLDER = re.compile(r"[A-Za-z][A-Za-z0-9_.-]{0,79}")
_MOST_SIBLINGS = 200


@dataclass(frozen=True)
class RecordedBuild:
    """One build of a release, with digests of what it was made from and measured on. It holds no path."""

    build: Build
    source: str | None
    """The model before it was quantized. None if that cannot be recognised again."""
    request: str | None
    """All that decides the build's bytes: the inputs, the steps and the options. None likewise."""
    checksum: str | None
    """What its files record of their own content, after the kind of that record and a colon. None if nothing."""
    calibration: str | None = None
    """The name of the calibration's data, if the build used it."""
    data: str | None = None
    """The name of the data that it was measured on."""
    tokens: str | None = None
    """The tokens that were taken from that data."""

    def is_in(self, folder: Folder) -> bool:
        """Whether the folder still has this very build, and not another under its name."""
        files = ((folder.neighbour(path), size) for path, size in self.build.files.items())
        if not self.build.files or not all(file and file.size == size for file, size in files):
            return False
        recorded, found = ((text or "").partition(":") for text in (self.checksum, checksum_of(self.build, folder)))
        # A copy in another store may have another kind, which tells nothing.
        return recorded[0] != found[0] or recorded == found


def checksum_of(build: Build, folder: Folder) -> str | None:
    """A digest of the checksums that a saved build records, for `RecordedBuild.checksum`. It reads no weight."""
    try:
        if not build.has_own_file:
            listed = read_object(folder.file(MANIFEST)).get("files") if folder.neighbour(MANIFEST) else None
            present = set(folder.names)
            missing = [path for path in listed if path not in present] if isinstance(listed, dict) else []
            return f"manifest:{digest_of([json.dumps([listed, missing])])}"
        if all(hashes := [folder.file(path).sha256 or "" for path in build.files]):
            return f"sha256:{digest_of(hashes)}"
        seals = own_checksums(folder, next(iter(build.files))) or {}
    except RefusedError:
        return None
    return f"crc32:{digest_of(seal[1] for seal in seals.values() if isinstance(seal, tuple))}"


@dataclass(frozen=True)
class ReleaseRecord:
    """What one folder of a release holds, and the names of the family's other folders."""

    entries: list[RecordedBuild] = field(default_factory=list)
    siblings: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, folder: Folder) -> "ReleaseRecord":
        """The folder's record, which is empty if it has none. Refuses a file of that name that is something else."""
        file = folder.neighbour(RECORD)
        if file is None:
            return cls()
        data = read_object(file)
        version = data.get("lazyckpt_release")
        if type(version) is int and version > _VERSION:
            raise RefusedError(f"{file.label} is of version {version}. Upgrade lazyckpt to add to this release.")
        try:
            entries = [
                RecordedBuild(**{**entry, "build": Build.from_dict(entry["build"])}) for entry in data["entries"]
            ]
            record = cls(entries, data["siblings"])
        except (LookupError, TypeError, RefusedError):
            record = None
        if version != _VERSION or record is None or not record._is_well_formed():
            raise RefusedError(f"{file.label} is damaged, or is not lazyckpt's. Move it, or name another destination.")
        return record

    def to_bytes(self) -> bytes:
        return (json.dumps({"lazyckpt_release": _VERSION, **asdict(self)}, indent=2) + "\n").encode()

    def _is_well_formed(self) -> bool:
        texts = [value for entry in self.entries for name, value in vars(entry).items() if name != "build"]
        return (
            all(isinstance(text, str | None) for text in texts)
            and isinstance(self.siblings, list)
            and len(self.siblings) <= _MOST_SIBLINGS
            and all(isinstance(name, str) and _FOLDER.fullmatch(name) for name in self.siblings)
        )
