"""Tells containers apart: a file by its first bytes, a folder by the names in it."""

import re
from enum import Enum, auto

from lazyckpt.storage.folder import Folder
from lazyckpt.storage.source import ByteSource

SIGNATURE_BYTES = 512
DISTRIBUTED_INDEX = ".metadata"
ZARR_METADATA = "zarr.json"

_PICKLE_STARTS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")  # Protocols 2 to 5.
# `torch.serialization.MAGIC_NUMBER`, pickled as an integer of ten bytes.
_TORCH_MAGIC = b"\x8a\x0a" + (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_DISTRIBUTED_FILE = re.compile(r"(model_weights/|weights/)?(\.metadata|metadata\.json|[^/]*\.distcp)")
_NEMO_WEIGHT_FILE = re.compile(r"([^/]*rank[^/]*/)?model_weights\.ckpt")


class Kind(Enum):
    """The file formats that are recognised by their first bytes."""

    SAFETENSORS = auto()
    ZIP = auto()
    LEGACY_TORCH = auto()
    PICKLE = auto()
    TAR = auto()
    GZIP = auto()
    GGUF = auto()


def first_bytes(source: ByteSource) -> bytes:
    return source.read(0, min(source.size, SIGNATURE_BYTES))


def kind_of(start: bytes) -> Kind | None:
    """Detects a file's format, such as safetensors, zip or tar, from its first bytes. None if it is unknown."""
    # The upper half of the header's length, then its JSON. It comes first, because the lower half
    # can spell any other signature.
    if start[4:9] == b"\0\0\0\0{":
        return Kind.SAFETENSORS
    if start.startswith(b"GGUF"):
        return Kind.GGUF
    if start.startswith(b"PK\x03\x04"):
        return Kind.ZIP
    if start[257:262] == b"ustar":
        return Kind.TAR
    if start.startswith(b"\x1f\x8b\x08"):
        return Kind.GZIP
    if start.startswith(_PICKLE_STARTS):
        return Kind.LEGACY_TORCH if _TORCH_MAGIC in start[:32] else Kind.PICKLE
    return None


def is_zarr_store(folder: Folder) -> bool:
    """Whether the folder is a zarr group, or an unfinished one that has arrays but no root yet."""
    if ZARR_METADATA in folder.names:
        return True
    only_subfolders = all("/" in path for path in folder.names)
    return only_subfolders and any(map(_describes_zarr_child, folder.names))


def _describes_zarr_child(path: str) -> bool:
    """Whether a path is the `zarr.json` of a direct subfolder, other than a separate `*.zarr` store."""
    subfolder, _, rest = path.partition("/")
    return rest == ZARR_METADATA and not subfolder.endswith(".zarr")


def is_nemo_or_distributed(folder: Folder) -> bool:
    """Whether the folder's file names suggest an unpacked .nemo or a torch distributed checkpoint."""
    return any(_DISTRIBUTED_FILE.fullmatch(path) or _NEMO_WEIGHT_FILE.fullmatch(path) for path in folder.names)
