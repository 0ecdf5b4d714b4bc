"""Reduces an output to a few digests, leaving out only the version of lazyckpt that wrote it."""

import hashlib
import json
import re
import struct
import tarfile

import zarr

# The version, and the seal, a checksum that covers it. Each is JSON, perhaps inside a JSON string.
VERSION = re.compile(rb'lazyckpt_(version|crc32)\\?": ?\\?"[^"\\]*')
GGUF_SEAL = re.compile(rb"lazyckpt\.crc32.{20}", re.DOTALL)  # The key, its value's type and length, and eight digits.


def digest(*parts):
    """Takes bytes, and anything that JSON can hold."""
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(part if isinstance(part, bytes) else json.dumps(part).encode())
    return hasher.hexdigest()[:16]


def digest_checkpoint(checkpoint):
    """What a program sees without saving: the config, and each tensor's type and values."""
    tensors = sorted(checkpoint.items())
    return {
        "config": digest(checkpoint.config),
        "listing": digest([(name, tensor.dtype.name, tensor.shape) for name, tensor in tensors]),
        "values": digest(*(tensor.numpy().tobytes() for _, tensor in tensors)),
    }


def digest_output(path):
    """A digest for each file of a folder or a .nemo, or for each array of a zarr store."""
    if path.suffix == ".zarr":
        return _digest_zarr(path)
    return {name: _digest_file(name, data) for name, data in sorted(_files_of(path).items())}


def _files_of(path):
    if path.is_dir():
        files = filter(lambda file: file.is_file(), path.rglob("*"))
        return {file.relative_to(path).as_posix(): file.read_bytes() for file in files}
    if path.suffix == ".nemo":
        with tarfile.open(path) as archive:
            return {member.name: archive.extractfile(member).read() for member in archive}
    return {path.name: path.read_bytes()}


def _digest_file(name, data):
    if name.endswith("lazyckpt.json"):
        return digest(VERSION.sub(b"", data))
    if name.endswith(".gguf"):
        return digest(GGUF_SEAL.sub(b"", VERSION.sub(b"", data)))
    if not name.endswith(".safetensors"):
        return digest(data)
    (length,) = struct.unpack_from("<Q", data)
    header = VERSION.sub(b"", data[8 : 8 + length]).rstrip()
    return f"header {digest(header)}, data {digest(data[8 + length :])}"


def _digest_zarr(path):
    """Goes through the zarr library, since the files' bytes depend on its version and its codecs'."""
    digests = {}
    for name, array in sorted(zarr.open_group(path, mode="r").members(max_depth=None)):
        if isinstance(array, zarr.Array):
            layout = [array.dtype.name, array.shape, array.chunks, dict(array.attrs)]
            digests[name] = digest(layout, array[...].tobytes())
    return digests
