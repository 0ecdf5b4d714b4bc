"""A model's output head, which turns last hidden states into logits a block of the vocabulary at a time."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from lazyckpt.errors import RefusedError
from lazyckpt.inference.matrices import Matrix
from lazyckpt.inference.network import Network
from lazyckpt.inference.stream import HiddenStates, with_forward
from lazyckpt.inference.weights import Weights

BLOCK_COLUMNS = 1024
"""How many tokens of the vocabulary a block of logits has."""
_TRIAL_TOKENS = 4


class Head:
    """Gives the logits of a model whose batches have passed all layers. `weights` holds the head's matrix.

    The model's own code always runs, since it may scale, cap or mask the logits. For a block of the vocabulary, only
    the head's product is narrowed.
    """

    def __init__(self, network: Network, stream: HiddenStates, weights: Weights) -> None:
        self.stream = stream
        self._weights = weights
        self._module = network.model.get_output_embeddings()
        matrices: Sequence[Matrix] = getattr(getattr(self._module, "weight", None), "matrices", ())
        self._matrix = matrices[0] if len(matrices) == 1 else None
        weights.forget(but_for=matrices)
        stream.shrink()
        ids, states = next(stream.last_hidden_states(0, _TRIAL_TOKENS))
        expected = stream.logits_of(0, ids, states)
        self.width = expected.shape[-1]
        """How many logits a token has."""
        self.works_in_blocks = self._matrix is not None and self._blocks_give(expected, ids, states)
        """False if a logit depends on its place or on other logits, or the head is no plain product."""

    def logits(self, number: int, ids: Tensor, states: Tensor, *, in_blocks: bool) -> Iterator[Tensor]:
        """Yields the logits of some tokens of a batch: whole, or in blocks of columns for one read of the matrix."""
        if not in_blocks:
            yield self.stream.logits_of(number, ids, states)
            return
        assert self._matrix
        bias = getattr(self._module, "bias", None)
        for rows, block in self._weights.in_blocks_of(self._matrix, BLOCK_COLUMNS):
            product = partial(_product, block, None if bias is None else bias[rows])
            yield self._logits_with(product, number, ids, states)

    def _logits_with(self, product: partial[Tensor], number: int, ids: Tensor, states: Tensor) -> Tensor:
        with with_forward(self._module, product):
            return self.stream.logits_of(number, ids, states)

    def _blocks_give(self, expected: Tensor, ids: Tensor, states: Tensor) -> bool:
        """Whether a trial in blocks gives the logits that the model gives for its whole vocabulary."""
        pairs = zip(self.logits(0, ids, states, in_blocks=True), torch.split(expected, BLOCK_COLUMNS, -1), strict=True)
        try:
            return all(
                found.shape == wanted.shape and torch.allclose(found, wanted, rtol=1e-4, atol=1e-4)
                for found, wanted in pairs
            )
        except (RefusedError, ValueError):  # The model's code failed on a block, or the counts of blocks differ.
            return False


def _product(block: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    return functional.linear(inputs, block.float(), bias)
