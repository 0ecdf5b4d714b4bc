"""Writes an imatrix as llama.cpp does."""

import struct

import numpy as np

from tests import llama_cpp


def write_imatrix(path, dense, *, flat=False, outlier=None):
    """Random sums for each matrix of a GGUF. One expert of each stack saw no token. One input may be an outlier."""
    generator = np.random.default_rng(0)
    entries = {}
    for name, (_, shape, _) in llama_cpp.read(dense)[1].items():
        if len(shape) > 1 and name.startswith("blk.") and name.endswith(".weight"):
            counts = generator.integers(1, 99, (int(np.prod(shape[2:])), 1)).astype(np.float32)
            counts[1:2] = 0
            entries[name] = generator.random((len(counts), shape[0]), np.float32) ** 4 * 50, counts
            if outlier:
                entries[name][0][:, 5] = outlier
    if flat:
        pieces = [struct.pack("<i", len(entries))]
        for name, (sums, _) in entries.items():
            pieces += [struct.pack(f"<i{len(name)}sii", len(name), name.encode(), 3, sums.size), sums.tobytes()]
        path.write_bytes(b"".join(pieces))
        return path
    writer = llama_cpp.gguf().GGUFWriter(path, "none")
    writer.add_type("imatrix")
    writer.add_array("imatrix.datasets", ["random"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 64)
    for name, (sums, counts) in entries.items():
        writer.add_tensor(f"{name}.in_sum2", sums)
        writer.add_tensor(f"{name}.counts", counts)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
