"""Sums up the inputs of each matrix as the original model runs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lazyckpt.errors import RefusedError, some
from lazyckpt.formats.importance import FEW_TOKENS
from lazyckpt.inference.apple_gpu import in_float64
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
        return means.clamp(min=_FLOOR * float(means.mean())).float()


@dataclass
class _Sums:
    """`Inputs` while they are summed. All are tensors on the model's device, so that nothing waits for a GPU."""

    squares: Tensor
    amax: Tensor
    tokens: Tensor


class InputTally(Weights):
    """Runs a layer's matmuls, and records calibration statistics of each weight matrix's input activations."""

    def __init__(self, stash: Stash, device: torch.device) -> None:
        super().__init__(stash, device, is_exact=False)
        self._sums: dict[Matrix, _Sums] = {}
        self._conditions: dict[str, Tensor] = {}
        """What has to hold on a GPU, by the message that refuses the model if it does not."""
        self.skipped_outputs: int | None = None
        """The width of the head, whose inputs are recorded but whose product is not computed."""

    def product(self, matrix: Matrix, inputs: Tensor, bias: Tensor | None, *, inputs_first: bool) -> Tensor:
        self._count(matrix, inputs.reshape(-1, inputs.shape[-1]))
        if matrix.shape[inputs_first] == self.skipped_outputs:
            return inputs.new_zeros((*inputs.shape[:-1], 1))
        return super().product(matrix, inputs, bias, inputs_first=inputs_first)

    def results(self, parameters: Mapping[str, Sequence[Matrix]]) -> Iterator[tuple[Matrix, Inputs]]:
        """Yields each weight matrix that ran, with its input statistics. Experts' are blended with their layer's."""
        self.finish()
        for name, matrices in parameters.items():
            own = ((matrix, self._sums[matrix]) for matrix in matrices if matrix in self._sums)
            seen = {matrix: Inputs(sums.squares.cpu(), float(sums.amax), int(sums.tokens)) for matrix, sums in own}
            if len(matrices) == 1:
                yield from seen.items()
            elif seen:
                yield from self._blended(matrices, seen, shares_inputs="down" not in name.rpartition(".")[2])

    def finish(self) -> None:
        """Waits for a GPU to finish the batches so far, and refuses the model if it found damage."""
        conditions, self._conditions = self._conditions, {}
        for refusal, holds in conditions.items():
            if not holds:
                raise RefusedError(refusal)

    def _require(self, holds: Tensor, refusal: str) -> None:
        """Refuses the model unless a condition holds: at once on the CPU, and in `finish` on a GPU."""
        self._conditions[refusal] = holds & self._conditions.get(refusal, holds)
        if holds.is_cpu:
            InputTally.finish(self)

    def _count(self, matrix: Matrix, rows: Tensor) -> None:
        largest = torch.maximum(rows.amax(1), -rows.amin(1))
        amax = largest.max() if len(rows) else rows.new_zeros(())
        damaged = f"The inputs of {some(matrix.names)} hold NaN or infinity, so a weight before it is damaged."
        self._require(amax < 1e18, damaged)  # Its square must be finite too.
        squares = in_float64(rows.square().sum(0))
        # Some mixtures give every token to every expert, as zeros where it was not chosen.
        tokens = largest.count_nonzero()
        if sums := self._sums.get(matrix):
            squares, amax, tokens = sums.squares + squares, torch.maximum(sums.amax, amax), sums.tokens + tokens
        self._sums[matrix] = _Sums(squares, amax, tokens)

    def _blended(
        self, experts: Sequence[Matrix], inputs_of: Mapping[Matrix, Inputs], *, shares_inputs: bool
    ) -> Iterator[tuple[Matrix, Inputs]]:
        seen = list(inputs_of.values())
        means = torch.stack([inputs.squares for inputs in seen]).sum(0) / max(1, sum(each.tokens for each in seen))
        if not shares_inputs:  # An input of one expert's last matrix has nothing to do with another's.
            means = means.mean().expand_as(means)
        amax = max(inputs.amax for inputs in seen)
        for matrix in experts:
            own = inputs_of.get(matrix) or Inputs(torch.zeros_like(seen[0].squares))
            own_amax = own.amax if own.tokens >= FEW_TOKENS else amax
            yield matrix, Inputs(own.squares, own_amax, own.tokens, FEW_TOKENS * means)
