"""Keeps tensors between their uses: on a GPU and in memory while their allowances last, then in a scratch file."""

import weakref
from collections.abc import Callable, Container
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from lazyckpt.errors import JobError
from lazyckpt.graph.device import HostArray
from lazyckpt.inference.gpu_memory import GpuShare
from lazyckpt.storage import scratch, system
from lazyckpt.storage.sizes import KIB

_WORTH_OWN_PAGES = 128 * KIB

Kept: TypeAlias = Callable[[], Tensor]
"""A function that returns a stashed tensor, on either device and read-only. Dropping it frees the tensor's space."""


class _File:
    """An append-only scratch file of tensors, which is closed once none of them is referred to."""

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
    """Stores tensors between their uses: in memory up to `allowance` bytes, and then on disk.

    On a GPU they first fill its shares for `activations` and for `weights`.
    """

    def __init__(self, allowance: int, activations: GpuShare | None = None, weights: GpuShare | None = None) -> None:
        self._activations = activations
        self._weights = weights
        self._free_bytes = allowance
        self._returned: list[tuple[int, HostArray]] = []
        """The buffers of freed tensors. Finalizers add to this list at any moment."""
        self._spare: dict[int, list[HostArray]] = {}
        """Free buffers by size. Every layer asks for the same few large sizes, and new pages are slow."""
        self._asked: set[int] = set()
        """The sizes that this layer asked for."""
        self._file: _File | None = None

    def keep(self, tensor: Tensor, *, is_weight: bool = False) -> Kept:
        """Stores a copy of a tensor, and returns the function that gives it back."""
        tensor = tensor.detach()
        size = tensor.nbytes
        if not size:
            return held(tensor)
        share = self._weights if is_weight else self._activations
        if share and (is_weight or not tensor.is_cpu) and (on_gpu := share.copy_of(tensor)) is not None:
            return held(on_gpu)
        buffer = self._buffer(size)
        if buffer is None:
            return self._on_disk(tensor.cpu().contiguous())
        view = buffer[:size]  # torch holds on to it for as long as any tensor shares its memory.
        weakref.finalize(view, self._returned.append, (size, buffer))
        return held(torch.from_numpy(view).view(tensor.dtype).view(tensor.shape).copy_(tensor))

    def next_layer(self) -> None:
        """Starts a new scratch file for the next layer, and frees the buffers that the last one did not use."""
        self._file = None
        self._free_spares(but_for=self._asked)
        self._asked = set()

    def _buffer(self, size: int) -> HostArray | None:
        """Gets a buffer to hold an activation, reusing a freed one if possible. None if over the memory limit."""
        self._sort_returned()
        self._asked.add(size)
        if spare := self._spare.get(size):
            return spare.pop()
        if size > self._free_bytes:
            self._free_spares()
        if size > self._free_bytes:
            return None
        self._free_bytes -= size
        # Within the heap, a large one would keep the temporaries around it from being reused.
        return system.untouched_buffer(size) if size >= _WORTH_OWN_PAGES else np.empty(size, np.uint8)

    def _sort_returned(self) -> None:
        while self._returned:
            size, buffer = self._returned.pop()
            self._spare.setdefault(size, []).append(buffer)

    def _free_spares(self, but_for: Container[int] = ()) -> None:
        for size in [size for size in self._spare if size not in but_for]:
            self._free_bytes += size * len(self._spare.pop(size))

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


def held(tensor: Tensor) -> Kept:
    return lambda: tensor


def bytes_of(tensor: Tensor) -> memoryview:
    """The bytes of a contiguous tensor on the CPU, without a copy."""
    return tensor.reshape(-1).view(torch.uint8).numpy().data
