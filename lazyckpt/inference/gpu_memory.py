"""Divides a GPU's memory for a run of the model, and brings each layer's weights there ahead of their use."""

import contextvars
import weakref
from collections import deque
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from lazyckpt.engine.gpu.backend import Gpu
from lazyckpt.engine.work import RunNeeds
from lazyckpt.inference.matrices import BLOCK_ELEMENTS, Matrix

STAGING_BYTES = 4 * BLOCK_ELEMENTS
"""The size of the pinned buffer through which weights are uploaded."""
_ALIGNMENT = 512


class GpuShare:
    """Some bytes of a GPU's memory, in which tensors are kept between their uses."""

    def __init__(self, device: torch.device, size: int) -> None:
        self.device = device
        self._free_bytes = size
        self._returned: deque[int] = deque()
        """The sizes of freed tensors. Finalizers add to it at any moment."""

    def copy_of(self, tensor: Tensor) -> Tensor | None:
        """Copies a tensor to the GPU if there is room. Dropping the copy gives the room back."""
        while self._returned:
            self._free_bytes += self._returned.pop()
        size = aligned(tensor.nbytes)
        if size > self._free_bytes:
            return None
        self._free_bytes -= size
        copy = tensor.to(self.device, copy=True, memory_format=torch.contiguous_format)
        weakref.finalize(copy.untyped_storage(), self._returned.append, size)
        return copy


class GpuMemory:
    """What a run of the model may hold on its GPU.

    One batch's work comes first, and then the weights of the current layer and of the next. Callers `take` the rest.
    """

    def __init__(self, gpu: Gpu, cap: int, needs: RunNeeds, *, required: bool) -> None:
        self.gpu = gpu
        self.required = required
        """Whether the user named the device."""
        self._spare = max(0, cap - needs.working) * 7 // 8  # torch's cache holds some blocks that fit nothing.
        self._layer_bytes = self.take(needs.layer_weights)
        self.looks_ahead = self._spare >= needs.layer_weights
        """Whether there is room for the next layer's weights beside the current one's."""
        if self.looks_ahead:
            self.take(needs.layer_weights)
        self._stream = gpu.stream()
        self._staging = gpu.pin(STAGING_BYTES)
        self._uploader = ThreadPoolExecutor(1)

    def take(self, size: int) -> int:
        """Sets aside up to `size` bytes, and returns how many."""
        granted = min(size, self._spare)
        self._spare -= granted
        return granted

    def share(self, size: int) -> GpuShare:
        return GpuShare(self.gpu.device, self.take(size))

    def start_upload(self, sizes: Mapping[Matrix, int]) -> "LayerUpload":
        """Begins to load those of a layer's matrices that fit, on another thread and stream."""
        places, end = {}, 0
        for matrix, size in sizes.items():
            if end + aligned(size) <= self._layer_bytes:
                places[matrix] = slice(end, end + size)
                end += aligned(size)
        with torch.inference_mode(mode=False):  # Another thread could not write to the caller's inference tensors.
            memory = self.gpu.allocate(end)
        return LayerUpload(
            {
                matrix: self._uploader.submit(
                    contextvars.copy_context().run, self._upload, matrix.blocks(), memory[own]
                )
                for matrix, own in places.items()
            }
        )

    def close(self) -> None:
        self._uploader.shutdown(cancel_futures=True)

    def _upload(self, blocks: Iterable[Tensor], memory: Tensor) -> list[Tensor] | None:
        uploaded = []
        for block in blocks:
            if block.nbytes > len(memory):  # transformers has converted it to a wider type.
                return None
            target, memory = memory[: block.nbytes], memory[block.nbytes :]
            source = block.contiguous().view(-1).view(torch.uint8)
            for start in range(0, len(source), STAGING_BYTES):
                piece = source[start : start + STAGING_BYTES]
                staged = self._staging[: len(piece)]
                staged.numpy()[:] = piece.numpy()  # torch's own copy would start a pool of threads for this one.
                self._stream.copy(target[start : start + len(piece)], staged)
                self._stream.record().synchronize()
            uploaded.append(target.view(block.dtype).view(block.shape))
        return uploaded


class LayerUpload:
    """The weights of one layer on their way to the GPU. A failure to load one is raised only where it is used."""

    def __init__(self, futures: dict[Matrix, Future[list[Tensor] | None]]) -> None:
        self._futures = futures

    def blocks_of(self, matrix: Matrix) -> list[Tensor] | None:
        """Waits until a matrix is on the GPU, and returns its blocks of rows. None if it found no room."""
        return self._futures[matrix].result() if matrix in self._futures else None

    def release(self) -> None:
        """Lets go of the GPU's memory, once nothing writes to it. Text may have passed some experts by."""
        for future in [future for future in self._futures.values() if not future.cancel()]:
            future.exception()
        self._futures = {}


def aligned(size: int) -> int:
    """What a tensor of this size takes in torch's allocator."""
    return size + -size % _ALIGNMENT
