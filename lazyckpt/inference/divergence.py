"""Each token's KL divergence, top-1 agreement and loss, from logits that arrive in blocks of the vocabulary."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lazyckpt.inference.apple_gpu import in_float64


class TokenScores(NamedTuple):
    """How a model's predictions compare with a reference's, as float64 vectors with an entry for each token."""

    divergence: Tensor
    agreement: Tensor
    loss: Tensor
    reference_loss: Tensor


class _RunningSoftmax:
    """The log-sum-exp, the likeliest token and the true next token's logit, over the blocks of logits seen so far."""

    def __init__(self, following: Tensor) -> None:
        self._following = following
        self._columns = 0
        # Finite, so that a first block which is all minus infinity gives no NaN.
        self._largest = torch.full_like(following, torch.finfo(torch.float32).min, dtype=torch.float32)
        self._true_logit = torch.full_like(self._largest, torch.nan)
        self.likeliest = torch.zeros_like(following)
        self.total = in_float64(torch.zeros_like(following))
        """The sum of `exp(logit - largest)`."""

    def add(self, logits: Tensor) -> Tensor:
        """Takes the next block, and overwrites it with `exp(logit - largest)`. Returns the factor for earlier sums."""
        places = self._following - self._columns
        found = logits.gather(1, places.clamp(0, logits.shape[1] - 1)[:, None])[:, 0]
        self._true_logit = torch.where((places >= 0) & (places < logits.shape[1]), found, self._true_logit)
        largest = torch.maximum(self._largest, logits.amax(-1))
        rose = largest > self._largest
        if logits.is_cpu:  # There argmax is slow, and most blocks hold few new maxima.
            self.likeliest[rose] = logits[rose].argmax(-1) + self._columns
        else:  # Indexing by a mask would wait for the GPU.
            self.likeliest = torch.where(rose, logits.argmax(-1) + self._columns, self.likeliest)
        factor = (in_float64(self._largest) - in_float64(largest)).exp_()
        self.total.mul_(factor).add_(in_float64(logits.sub_(largest[:, None]).exp_().sum(-1)))
        self._largest = largest
        self._columns += logits.shape[1]
        return factor

    @property
    def log_sum_exp(self) -> Tensor:
        return self.total.log() + in_float64(self._largest)

    @property
    def loss(self) -> Tensor:
        return self.log_sum_exp - in_float64(self._true_logit)


def score_tokens(
    following: Tensor, reference_blocks: Iterator[Tensor], models_blocks: Sequence[Iterator[Tensor]]
) -> list[TokenScores]:
    """Compares several models' logits with a reference's. All come in equal blocks, which are overwritten.

    With the reference's probabilities p, the divergence is `sum(p * (its logits - the model's))`, plus the model's
    log-sum-exp, minus the reference's.
    """
    reference = _RunningSoftmax(following)
    models = [_RunningSoftmax(following) for _ in models_blocks]
    gaps = [torch.zeros_like(reference.total) for _ in models_blocks]
    for expected in reference_blocks:
        weights = expected.clone()
        factor = reference.add(weights)
        # A model may rule tokens out with logits of minus infinity.
        ruled_out = expected == -torch.inf if not expected.is_cpu or expected.min() == -torch.inf else None
        terms = torch.empty_like(expected)
        for model, blocks, gap in zip(models, models_blocks, gaps, strict=True):
            found = next(blocks)
            torch.sub(expected, found, out=terms).mul_(weights)
            if ruled_out is not None:
                terms.masked_fill_(ruled_out, 0)
            gap.mul_(factor).add_(in_float64(terms.sum(-1)))
            model.add(found)
            del found  # Or it would be held while the next is computed.
    return [
        TokenScores(
            divergence=gap / reference.total + (model.log_sum_exp - reference.log_sum_exp),
            agreement=in_float64(model.likeliest == reference.likeliest),
            loss=model.loss,
            reference_loss=reference.loss,
        )
        for model, gap in zip(models, gaps, strict=True)
    ]
