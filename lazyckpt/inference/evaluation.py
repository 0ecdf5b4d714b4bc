"""Measures how far several models' predictions are from those of one reference, which runs once.

The models run one after another, and each leaves its last hidden states and its head. A group of them is then scored
together, so that the reference's logits are computed once for the group.
"""

import gc
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice

import torch
from torch import Tensor

from lazyckpt.engine.budget import Limits
from lazyckpt.engine.progress import Progress, stage, tracking
from lazyckpt.engine.work import RunBudget, RunNeeds, Work, pending_works
from lazyckpt.errors import RefusedError
from lazyckpt.inference.divergence import TokenScores, score_tokens
from lazyckpt.inference.head import BLOCK_COLUMNS, Head
from lazyckpt.inference.matrices import BLOCK_ELEMENTS
from lazyckpt.inference.network import Network
from lazyckpt.inference.resources import FLOAT, Processor, Sizes, batches_of, computing
from lazyckpt.inference.stash import Stash
from lazyckpt.inference.stream import LOGITS_AT_ONCE, HiddenStates
from lazyckpt.inference.weights import Weights
from lazyckpt.storage import system

_LARGEST_GROUP = 8  # Each member keeps its head and last hidden states, on disk if need be.
_TOKENS_AT_ONCE = 1024
_SCORE_BYTES = 2 * 8 * len(TokenScores._fields)  # For each token, in pieces and then joined.

_Opening = AbstractContextManager[Network]
"""Builds a model's network when its turn comes, and surrounds its run."""


class Evaluator:
    """Runs a reference and some models on token sequences. Call `plan` for each model, and then `scores`."""

    def __init__(self, reference: Network, sequences: Sequence[Sequence[int]]) -> None:
        self._reference = reference
        self._batches = batches_of(sequences)
        self._needs: list[RunNeeds] = []
        self._works: dict[Work, None] = {}
        self._member_bytes = 0
        """The most memory that one more model in a group takes."""
        self.plan(reference)

    def plan(self, network: Network) -> None:
        """Notes what a model needs. The network is not kept, so that memory does not grow with their number."""
        sizes = Sizes(network, self._batches)
        self._needs.append(sizes.needs())
        self._works |= dict.fromkeys(pending_works(network.byte_sources))
        states = max(batch.numel() for batch in self._batches) * sizes.hidden
        block = max(BLOCK_ELEMENTS, BLOCK_COLUMNS * sizes.hidden)
        in_head = FLOAT * (states + 2 * block) + _SCORE_BYTES * sizes.tokens
        self._member_bytes = max(self._member_bytes, sizes.network_bytes() + in_head)

    def scores(
        self, networks: Iterator[_Opening], limits: Limits, progress: Progress
    ) -> Generator[list[TokenScores], None, None]:
        """Yields the scores of each planned model in turn, for each sequence."""
        for work in self._works:  # First, or their memory would add to that of this run.
            work.run(limits, progress, among=self._works)
        # The first model of a group is scored in the room that every run has for logits.
        largest = replace(
            max(self._needs, key=lambda needs: needs.memory),
            layer_weights=max(needs.layer_weights for needs in self._needs),
            outer_weights=max(needs.outer_weights for needs in self._needs),
        )
        budget = RunBudget.settle(largest, limits)
        count = len(self._needs) - 1
        group_size = min(count, _LARGEST_GROUP, 1 + budget.allowance // 2 // self._member_bytes)
        allowance = budget.allowance - (group_size - 1) * self._member_bytes
        total = sum(needs.weight_bytes for needs in self._needs)
        passes = [count for needs in self._needs for count in needs.passes]
        with computing(limits, budget) as processor, tracking(progress, "Evaluating", total, passes=passes) as advance:
            stash = processor.stash(allowance, budget.needs, models=1 + group_size)
            run = partial(self._through_layers, processor=processor, stash=stash, advance=advance)
            with run(self._reference) as reference:
                for start in range(0, count, group_size):
                    if start:
                        gc.collect()  # The last group's networks refer to themselves.
                    yield from self._run_group(reference, islice(networks, group_size), run)

    def _run_group(
        self, reference: Head, networks: Iterator[_Opening], run: Callable[[Network], AbstractContextManager[Head]]
    ) -> list[list[TokenScores]]:
        heads = []
        with ExitStack() as stack:
            for opening in networks:
                with opening as network:
                    head = stack.enter_context(run(network))
                    if head.width != reference.width:
                        raise _other_vocabulary(head.width, reference.width)
                heads.append(head)
            with stage("Comparing predictions"):
                return self._score_group(reference, heads)

    @contextmanager
    def _through_layers(
        self, network: Network, processor: Processor, stash: Stash, advance: Callable[[int], None]
    ) -> Iterator[Head]:
        """Runs a model's layers on all batches, and yields its head."""
        layer_bytes = Sizes(network, self._batches).layer_bytes
        device = processor.device
        outside = Weights(stash, device)
        stash.next_layer()
        with network.prepared(device), HiddenStates(network, self._batches, outside, processor.gpu) as stream:
            for layer in stream.layers():
                stream.advance(Weights(stash, device))
                advance(layer_bytes[layer])
            yield Head(network, stream, outside)

    def _score_group(self, reference: Head, heads: Sequence[Head]) -> list[list[TokenScores]]:
        system.return_freed_memory()
        scores: dict[Head, list[TokenScores]] = {head: [] for head in heads}
        # A model is scored in the same way whatever else is in its group, so its figures do not depend on that.
        for in_blocks in (True, False):
            alike = [head for head in heads if (head.works_in_blocks and reference.works_in_blocks) == in_blocks]
            for number, ids in enumerate(self._batches if alike else ()):
                for head, own in zip(
                    alike, _score_batch(number, ids, reference, alike, in_blocks=in_blocks), strict=True
                ):
                    scores[head] += own
        if not all(each.reference_loss.isfinite().all() for each in scores[heads[0]]):
            raise RefusedError("The reference's logits hold NaN or infinity, so one of its weights is damaged.")
        return list(scores.values())


def _score_batch(
    number: int, ids: Tensor, reference: Head, heads: Sequence[Head], *, in_blocks: bool
) -> list[list[TokenScores]]:
    """Returns each model's scores for each sequence of one batch."""
    at_once = _TOKENS_AT_ONCE if in_blocks else max(1, LOGITS_AT_ONCE // reference.width)
    sides = [reference, *heads]
    pieces = []
    for following, *inputs in zip(
        torch.split(ids.roll(-1, 1).flatten().to(reference.stream.device), at_once),
        *(side.stream.last_hidden_states(number, at_once) for side in sides),
        strict=True,
    ):
        expected, *found = (
            side.logits(number, *own, in_blocks=in_blocks) for side, own in zip(sides, inputs, strict=True)
        )
        pieces.append(torch.stack([torch.stack(each, 1) for each in score_tokens(following, expected, found)]))
    # The last position of a sequence has no token to predict.
    scores = torch.cat(pieces, 1).cpu().view(len(heads), *ids.shape, -1)[:, :, :-1]
    return [[TokenScores(*sequence.T) for sequence in model] for model in scores]


def refuse_headless(network: Network) -> None:
    if not network.has_head:
        raise RefusedError(f"{type(network.model).__name__} predicts no next token, so it cannot be evaluated.")


def refuse_incomparable(network: Network, reference: Network) -> None:
    refuse_headless(network)
    if network.vocabulary != reference.vocabulary:
        raise _other_vocabulary(network.vocabulary, reference.vocabulary)


def _other_vocabulary(size: int, expected: int) -> RefusedError:
    return RefusedError(
        f"The model has {size} tokens and the reference {expected}, so their predictions cannot be compared."
    )
