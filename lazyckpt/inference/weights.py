"""Computes with matrices that are loaded on first use and then stashed."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lazyckpt.errors import RefusedError, some
from lazyckpt.inference.matrices import Matrix, Replaced
from lazyckpt.inference.stash import Kept, Stash


class Weights:
    """What one layer computes with, or the rest of the model. Subclasses watch or change its products."""

    def __init__(self, stash: Stash, device: torch.device, replaced: Replaced | None = None) -> None:
        self.stash = stash
        self._device = device
        self._replaced = {} if replaced is None else replaced
        self._blocks: dict[Matrix, list[Kept]] = {}
        self.context: AbstractContextManager[Any] = nullcontext()
        """Surrounds each run of the layer."""

    def start_batch(self) -> None:
        """Called before each batch is taken through the layer."""

    def unwatched(self) -> "Weights":
        """Plain products with the same loaded matrices."""
        plain = Weights(self.stash, self._device, self._replaced)
        plain._blocks = self._blocks
        return plain

    def forget_weights(self) -> None:
        self._blocks.clear()

    def product(self, matrix: Matrix, inputs: Tensor, bias: Tensor | None, inputs_first: bool) -> Tensor:
        """A linear layer's outputs. With `inputs_first`, the matrix is `[in, out]`."""
        if inputs_first:
            whole = self.whole(matrix)
            if bias is None or inputs.ndim != 2:
                return inputs @ whole if bias is None else inputs @ whole + bias
            return torch.addmm(bias, inputs, whole)
        pieces = []
        for rows, block in self._each_block(matrix):
            pieces.append(functional.linear(inputs, block, None if bias is None else bias[rows]))
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, -1)

    def rows(self, matrix: Matrix, ids: Tensor) -> Tensor:
        """An embedding's outputs."""
        out = torch.full((*ids.shape, matrix.shape[1]), torch.nan, device=self._device)
        blocks = self._kept(matrix)
        numbers = ids // matrix.block_rows
        for number in torch.unique(numbers).tolist():
            wanted = numbers == number
            out[wanted] = self._widened(blocks[number]()[ids[wanted].cpu() % matrix.block_rows])
        return out

    def whole(self, matrix: Matrix) -> Tensor:
        out = torch.empty(matrix.shape, device=self._device)
        for rows, block in self._each_block(matrix):
            out[rows] = block
        return out

    def _each_block(self, matrix: Matrix) -> Iterator[tuple[slice, Tensor]]:
        for number, kept in enumerate(self._kept(matrix)):
            start = number * matrix.block_rows
            yield slice(start, start + matrix.block_rows), self._widened(kept())

    def _widened(self, block: Tensor) -> Tensor:
        return block.to(self._device).float()

    def _kept(self, matrix: Matrix) -> list[Kept]:
        if matrix not in self._blocks:
            self._blocks[matrix] = [self._keep(matrix, block) for block in matrix.blocks(self._replaced)]
        return self._blocks[matrix]

    def _keep(self, matrix: Matrix, block: Tensor) -> Kept:
        if block.shape[1:] != matrix.shape[1:]:
            raise RefusedError(f"{some(matrix.names)} does not have the shape that the config gives it.")
        return self.stash.keep(block)
