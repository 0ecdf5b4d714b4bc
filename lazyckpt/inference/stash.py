"""Keeps tensors between their uses: in memory while an allowance lasts, and then in a scratch file."""

import weakref
from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from lazyckpt.errors import JobError
from lazyckpt.storage.hub import scratch

Kept: TypeAlias = Callable[[], Tensor]
"""Gives the tensor back, on the CPU. It must not be changed in place. Its room is freed with this function."""


class _File:
    """Only ever grows, and is closed once nothing in it is wanted."""

    def __init__(self) -> None:
        self._file = scratch.scratch_file()
        self._size = 0
        weakref.finalize(self, self._file.close)

    def append(self, tensor: Tensor) -> int:
        offset = self._size
        scratch.write_at(self._file, offset, bytes_of(tensor))
        self._size += tensor.nbytes
        return offset

    def read(self, offset: int, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype)
        scratch.read_at(self._file, offset, bytes_of(tensor))
        return tensor


class Stash:
    def __init__(self, allowance: int) -> None:
        self._free_bytes = allowance
        self._file: _File | None = None

    def keep(self, tensor: Tensor) -> Kept:
        """The caller must not change the tensor afterwards."""
        tensor = tensor.detach().cpu().contiguous()
        if tensor.nbytes <= self._free_bytes:
            return self._in_memory(tensor)
        return self._on_disk(tensor)

    def turn_over(self) -> None:
        """What comes next goes to a new file, so that the old one can go with what is in it."""
        self._file = None

    def _in_memory(self, tensor: Tensor) -> Kept:
        if tensor.untyped_storage().nbytes() > tensor.nbytes:  # A view would keep all of its base.
            tensor = tensor.clone()

        def kept() -> Tensor:
            return tensor

        self._free_bytes -= tensor.nbytes
        weakref.finalize(kept, self._give_back, tensor.nbytes)
        return kept

    def _give_back(self, size: int) -> None:
        self._free_bytes += size

    def _on_disk(self, tensor: Tensor) -> Kept:
        try:
            file = self._file = self._file or _File()
            offset = file.append(tensor)
        except OSError as error:
            raise JobError(
                f"Cannot write scratch data in {scratch.scratch_root()}: {error.strerror}. "
                "Free some space, raise max_memory (--max-memory), or set HF_ASSETS_CACHE to another disk."
            ) from error
        shape = tensor.shape
        dtype = tensor.dtype
        return lambda: file.read(offset, shape, dtype)


def bytes_of(tensor: Tensor) -> memoryview:
    """Of a contiguous tensor on the CPU, without a copy."""
    return tensor.reshape(-1).view(torch.uint8).numpy().data
