"""Measures how far one model's predictions are from another's."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from lazyckpt.engine.budget import Limits
from lazyckpt.engine.progress import Progress, tracking
from lazyckpt.engine.work import RunBudget, pending_works
from lazyckpt.errors import RefusedError
from lazyckpt.inference.network import Network
from lazyckpt.inference.resources import Sizes, batches_of, computing
from lazyckpt.inference.stash import Stash
from lazyckpt.inference.stream import HiddenStates
from lazyckpt.inference.weights import Weights
from lazyckpt.storage import system


class Scores(NamedTuple):
    """The divergence, top-1 agreements and losses of one sequence, summed over its predicted tokens."""

    tokens: int
    divergence: float
    agreements: float
    loss: float
    reference_loss: float


def scores_of(
    network: Network, reference: Network, sequences: Sequence[Sequence[int]], limits: Limits, progress: Progress
) -> list[Scores]:
    """Runs a model and a reference on token sequences, and returns each one's KL divergence, agreement and losses."""
    for work in pending_works([*network.byte_sources, *reference.byte_sources]):
        # First, or its memory would add to that of this run.
        work.run(limits, progress)
    batches = batches_of(sequences)
    sizes = [Sizes(each, batches) for each in (network, reference)]
    first, second = (each.needs() for each in sizes)
    needs = replace(first, memory=max(first.memory, second.memory), stashed=first.stashed + second.stashed)
    budget = RunBudget.settle(needs, limits)
    with ExitStack() as stack:
        device = stack.enter_context(computing(limits))
        advance = stack.enter_context(tracking(progress, "Evaluating", first.weight_bytes + second.weight_bytes))
        stash = Stash(budget.allowance)
        streams = []
        for each, own_sizes in zip((network, reference), sizes, strict=True):
            stack.enter_context(each.prepared(device))
            stream = stack.enter_context(HiddenStates(each, batches, Weights(stash, device)))
            streams.append(stream)
            for layer in stream.layers():
                stream.advance(Weights(stash, device))
                advance(own_sizes.layer_bytes[layer])
        system.return_freed_memory()
        scores: list[Scores] = []
        for number, ids in enumerate(batches):
            scores += _scores_of_batch(ids.to(device), *(stream.logits(number) for stream in streams))
    if not all(math.isfinite(each.reference_loss) for each in scores):
        raise RefusedError("The reference's logits hold NaN or infinity, so one of its weights is damaged.")
    return scores


def refuse_incomparable(network: Network, reference: Network) -> None:
    for each in (network, reference):
        if not each.has_head:
            raise RefusedError(f"{type(each.model).__name__} predicts no next token, so it cannot be evaluated.")
    if network.vocabulary != reference.vocabulary:
        raise RefusedError(
            f"The model has {network.vocabulary} tokens and the reference {reference.vocabulary}, "
            "so their predictions cannot be compared."
        )


def _scores_of_batch(ids: Tensor, logits: Iterator[Tensor], reference_logits: Iterator[Tensor]) -> list[Scores]:
    following = ids.roll(-1, 1).flatten()[:, None]
    pieces: list[Tensor] = []
    while (start := sum(map(len, pieces))) < len(following):
        # No name holds a piece of logits while the next is computed, since each takes tens of megabytes.
        pieces.append(
            _scores_of_tokens(next(logits).log_softmax(-1), next(reference_logits).log_softmax(-1), following[start:])
        )
    # The last position of a sequence has no token to predict.
    by_sequence = torch.cat(pieces).double().view(*ids.shape, -1)[:, :-1].sum(1)
    return [Scores(ids.shape[1] - 1, *sums) for sums in by_sequence.tolist()]


def _scores_of_tokens(found: Tensor, expected: Tensor, following: Tensor) -> Tensor:
    """Each token's KL divergence, top-1 agreement and two losses. It overwrites the given log-probabilities."""
    losses = [-each.gather(1, following[: len(found)])[:, 0] for each in (found, expected)]
    agreement = (found.argmax(-1) == expected.argmax(-1)).float()
    # A model may rule tokens out with logits of minus infinity.
    gaps = found.neg_().add_(expected).masked_fill_(expected == -torch.inf, 0)
    return torch.stack([gaps.mul_(expected.exp_()).sum(-1), agreement, *losses], 1)
