"""Tells containers apart: a file by its first bytes, a folder by the names in it."""

from enum import Enum, auto

SIGNATURE_BYTES = 512
DISTRIBUTED_INDEX = ".metadata"
ZARR_METADATA = "zarr.json"
_TORCH_MAGIC = b"\x8a\x0a" + (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


class Kind(Enum):
    SAFETENSORS = auto()
    ZIP = auto()
    LEGACY_TORCH = auto()
    PICKLE = auto()
    TAR = auto()
    GZIP = auto()


def kind_of(start: bytes) -> Kind | None:
    if start[4:9] == b"\0\0\0\0{":  # First, since its length can spell any other signature.
        return Kind.SAFETENSORS
    if start.startswith(b"PK\x03\x04"):
        return Kind.ZIP
    if start[257:262] == b"ustar":
        return Kind.TAR
    if start.startswith(b"\x1f\x8b\x08"):
        return Kind.GZIP
    if start[:2] in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"):
        return Kind.LEGACY_TORCH if _TORCH_MAGIC in start[:32] else Kind.PICKLE
    return None
