"""Sums up the inputs of each matrix as the original model runs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lazyckpt.errors import RefusedError, some
from lazyckpt.formats.importance import FEW_TOKENS
from lazyckpt.inference.matrices import Matrix
from lazyckpt.inference.stash import Stash
from lazyckpt.inference.weights import Weights

_FLOOR = 1e-6  # Of the mean importance: an input that was always zero may not always be.


@dataclass
class Inputs:
    """The statistics of one matrix's inputs: each channel's sum of squares, the maximum, and the token count."""

    squares: Tensor
    """Each input channel's squares, summed over the tokens, in float64."""
    amax: float = 0.0
    tokens: int = 0
    prior: Tensor | None = None
    """For an expert: what is added to `squares`, as if from `FEW_TOKENS` more tokens."""

    def importance(self) -> Tensor:
        if self.prior is None:
            means = self.squares / max(self.tokens, 1)
        else:
            means = (self.squares + self.prior) / (self.tokens + FEW_TOKENS)
        if not means.any():
            return torch.ones(len(means))
        return means.clamp(min=_FLOOR * float(means.mean())).float().cpu()


class InputTally(Weights):
    """Runs a layer's matmuls, and records calibration statistics of each weight matrix's input activations."""

    def __init__(self, stash: Stash, device: torch.device) -> None:
        super().__init__(stash, device, is_exact=False)
        self._inputs: dict[Matrix, Inputs] = {}
        self.skipped_outputs: int | None = None
        """The width of the head, whose inputs are recorded but whose product is not computed."""

    def product(self, matrix: Matrix, inputs: Tensor, bias: Tensor | None, *, inputs_first: bool) -> Tensor:
        self._count(matrix, inputs.reshape(-1, inputs.shape[-1]))
        if matrix.shape[inputs_first] == self.skipped_outputs:
            return inputs.new_zeros((*inputs.shape[:-1], 1))
        return super().product(matrix, inputs, bias, inputs_first=inputs_first)

    def results(self, parameters: Mapping[str, Sequence[Matrix]]) -> Iterator[tuple[Matrix, Inputs]]:
        """Yields each weight matrix that ran, with its input statistics. Experts' are blended with their layer's."""
        for name, matrices in parameters.items():
            seen = [self._inputs[matrix] for matrix in matrices if matrix in self._inputs]
            if len(matrices) == 1 and seen:
                yield matrices[0], seen[0]
            elif seen:
                yield from self._blended(matrices, seen, shares_inputs="down" not in name.rpartition(".")[2])

    def _count(self, matrix: Matrix, rows: Tensor) -> None:
        largest = torch.maximum(rows.amax(1), -rows.amin(1))
        amax = float(largest.max()) if len(rows) else 0.0
        if not amax < 1e18:  # Its square must be finite too.
            raise RefusedError(
                f"The inputs of {some(matrix.names)} hold NaN or infinity, so a weight before it is damaged."
            )
        squares = rows.square().sum(0).double()
        inputs = self._inputs.setdefault(matrix, Inputs(torch.zeros_like(squares)))
        inputs.squares += squares
        inputs.amax = max(inputs.amax, amax)
        # Some mixtures give every token to every expert, as zeros where it was not chosen.
        inputs.tokens += int(largest.count_nonzero())

    def _blended(
        self, experts: Sequence[Matrix], seen: Sequence[Inputs], *, shares_inputs: bool
    ) -> Iterator[tuple[Matrix, Inputs]]:
        means = torch.stack([inputs.squares for inputs in seen]).sum(0) / max(1, sum(each.tokens for each in seen))
        if not shares_inputs:  # An input of one expert's last matrix has nothing to do with another's.
            means = means.mean().expand_as(means)
        amax = max(inputs.amax for inputs in seen)
        for matrix in experts:
            own = self._inputs.get(matrix) or Inputs(torch.zeros_like(seen[0].squares))
            own_amax = own.amax if own.tokens >= FEW_TOKENS else amax
            yield matrix, Inputs(own.squares, own_amax, own.tokens, FEW_TOKENS * means)
