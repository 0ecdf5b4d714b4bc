"""The manifest of a .nemo: its last member, with its provenance and the CRC32 of every byte before that member."""

import tarfile
from collections.abc import Mapping
from typing import Any

from lazyckpt.containers.folder_model import MANIFEST
from lazyckpt.containers.nemo.tar_index import BLOCK, read_tar
from lazyckpt.errors import RefusedError
from lazyckpt.graph.dtypes import UINT8
from lazyckpt.graph.node import Node
from lazyckpt.graph.stored import Stored
from lazyckpt.storage.jsonfile import json_source, read_object
from lazyckpt.storage.source import ByteSource

_VERSION = 1


def trailer(provenance: Mapping[str, Any], size: int, checksum: int) -> bytes:
    """Builds the last bytes of a .nemo whose other members take `size` bytes: the manifest and the tar's end."""
    text = json_source({**provenance, "archive": {"version": _VERSION, "crc32": f"{checksum:08x}"}}, MANIFEST).data
    header = tarfile.TarInfo(f"./{MANIFEST}")
    header.size = len(text)
    data = header.tobuf(tarfile.USTAR_FORMAT) + text + bytes(-len(text) % BLOCK + 2 * BLOCK)
    return data + bytes(-(size + len(data)) % tarfile.RECORDSIZE)


def unseal(source: ByteSource) -> tuple[Node, str]:
    """Reads a .nemo's manifest. Returns the bytes that its checksum covers, and the checksum."""
    index = read_tar(source)
    name, size = index.last
    record = read_object(index.files[name]).get("archive") if name == MANIFEST and name in index.files else None
    if not isinstance(record, dict) or not isinstance(record.get("crc32"), str):
        raise RefusedError(f"{source.label} records no checksum of its own. Name a reference to compare it with.")
    if record.get("version") != _VERSION:
        raise RefusedError(f"{source.label} has a version {record.get('version')} checksum. Upgrade lazyckpt.")
    return Stored(source, 0, (size,), UINT8), record["crc32"]
