"""Computes with matrices that are loaded on first use and then stashed."""

import functools
from collections.abc import Container, Iterator
from contextvars import ContextVar

import torch
from torch import Tensor
from torch.nn import functional

from lazyckpt.errors import RefusedError, some
from lazyckpt.inference import apple_gpu
from lazyckpt.inference.gpu_memory import LayerUpload
from lazyckpt.inference.matrices import Matrix
from lazyckpt.inference.stash import Kept, Stash, held
from lazyckpt.storage import system

_ROW_COUNTS = (16, 64, 128, 256, 384, 512, 768, 1024)

TRIM_ABOVE: ContextVar[int | None] = ContextVar("trim_above", default=None)
"""The size of the process above which each product first returns freed memory to the system.

The heap keeps freed blocks, for speed. Temporaries of many sizes, as experts have, would fragment it beyond the cap.
"""


class Weights:
    """Runs a layer's matmuls and embedding lookups, loading each weight matrix on first use and caching it."""

    def __init__(self, stash: Stash, device: torch.device, *, is_exact: bool = True) -> None:
        """Sets up the cache of matrices. Unless `is_exact`, products run in bfloat16 where that is faster."""
        self._is_narrow = not is_exact and _is_quick_in_bfloat16(device)
        self.stash = stash
        self._device = device
        self._blocks: dict[Matrix, list[Kept]] = {}
        self.upload: LayerUpload | None = None
        """On a GPU, the matrices of the current layer that were sent there ahead."""

    def forget(self, but_for: Container[Matrix] = ()) -> None:
        """Frees the loaded matrices."""
        self._blocks = {matrix: blocks for matrix, blocks in self._blocks.items() if matrix in but_for}

    def product(self, matrix: Matrix, inputs: Tensor, bias: Tensor | None, *, inputs_first: bool) -> Tensor:
        """Computes a linear layer's outputs. With `inputs_first`, the matrix is `[in, out]`."""
        if inputs_first:
            whole = self.whole(matrix)
            if bias is None or inputs.ndim != 2:
                return inputs @ whole if bias is None else inputs @ whole + bias
            return torch.addmm(bias, inputs, whole)
        pieces = []
        for rows, block in self.each_block(matrix):
            pieces.append(self._linear(inputs, block, None if bias is None else bias[rows]))
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, -1)

    def backward_product(self, matrix: Matrix, gradients: Tensor, *, inputs_first: bool) -> Tensor:
        """The gradients of a linear layer's inputs, from those of its outputs."""
        if inputs_first:
            return Weights.product(self, matrix, gradients, None, inputs_first=False)
        pieces = (self._linear(gradients[..., rows], block.T, None) for rows, block in self.each_block(matrix))
        return functools.reduce(Tensor.add_, pieces)

    def rows(self, matrix: Matrix, ids: Tensor) -> Tensor:
        """Looks up token ids in an embedding matrix, block by block."""
        out = torch.full((*ids.shape, matrix.shape[1]), torch.nan, device=self._device)
        blocks = self._kept(matrix)
        numbers = ids // matrix.block_rows
        for number in torch.unique(numbers).tolist():
            wanted, block = numbers == number, blocks[number]()
            out[wanted] = block[ids[wanted].to(block.device) % matrix.block_rows].to(out)
        return out

    def whole(self, matrix: Matrix) -> Tensor:
        out = torch.empty(matrix.shape, device=self._device)
        for rows, block in self.each_block(matrix):
            out[rows] = block
        return out

    def _linear(self, inputs: Tensor, block: Tensor, bias: Tensor | None) -> Tensor:
        if (size := TRIM_ABOVE.get()) is not None:
            room = size - system.resident_bytes()
            if room < 0:
                system.return_freed_memory()
            apple_gpu.trim_cache(self._device, room)
        if not self._is_narrow or block.dtype is not torch.bfloat16:
            return functional.linear(inputs, block.float(), bias)
        outputs = _bfloat16_product(inputs, block)
        return outputs if bias is None else outputs.add_(bias)

    def each_block(self, matrix: Matrix) -> Iterator[tuple[slice, Tensor]]:
        """Yields a matrix in blocks of rows, in its stored dtype, each with the rows that it has."""
        for number, kept in enumerate(self._kept(matrix)):
            start = number * matrix.block_rows
            yield slice(start, start + matrix.block_rows), kept().to(self._device)

    def in_blocks_of(self, matrix: Matrix, size: int) -> Iterator[tuple[slice, Tensor]]:
        """Like `each_block`, but every block except the last has `size` rows."""
        start = 0
        pieces: list[Tensor] = []
        for _, rest in self.each_block(matrix):
            while len(rest):
                stop = min(start + size, matrix.shape[0])
                missing = stop - start - sum(map(len, pieces))
                pieces.append(rest[:missing])
                rest = rest[missing:]
                if len(pieces[-1]) == missing:
                    yield slice(start, stop), pieces[0] if len(pieces) == 1 else torch.cat(pieces)
                    start, pieces = stop, []

    def _kept(self, matrix: Matrix) -> list[Kept]:
        if matrix not in self._blocks:
            uploaded = self.upload.blocks_of(matrix) if self.upload else None
            keep = held if uploaded else functools.partial(self.stash.keep, is_weight=True)
            self._blocks[matrix] = [keep(_checked(matrix, block)) for block in uploaded or matrix.blocks()]
        return self._blocks[matrix]


def _checked(matrix: Matrix, block: Tensor) -> Tensor:
    if block.shape[1:] != matrix.shape[1:]:
        raise RefusedError(f"{some(matrix.names)} does not have the shape that the config gives it.")
    return block


def _bfloat16_product(inputs: Tensor, block: Tensor) -> Tensor:
    """Computes `inputs @ block.T` in bfloat16, padding the rows to one of a few fixed counts. Returns float32.

    oneDNN compiles and keeps code for each shape. Without padding, the varying token counts of experts would make that
    code take hundreds of megabytes.
    """
    rows = inputs.reshape(-1, inputs.shape[-1])
    outputs = rows.new_empty(len(rows), len(block))
    for given, wanted in zip(torch.split(rows, _ROW_COUNTS[-1]), torch.split(outputs, _ROW_COUNTS[-1]), strict=True):
        padded = block.new_empty(next(count for count in _ROW_COUNTS if count >= len(given)), block.shape[1])
        padded[: len(given)] = given
        padded[len(given) :] = 0
        wanted.copy_(functional.linear(padded, block)[: len(given)])
    return outputs.view(*inputs.shape[:-1], len(block))


@functools.cache
def _is_quick_in_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type != apple_gpu.DEVICE.type and any(
        torch.cpu.get_capabilities().get(feature) for feature in ("avx512_bf16", "amx_bf16")
    )
