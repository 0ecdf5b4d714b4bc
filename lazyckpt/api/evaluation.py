"""`evaluate`: how far a model's predictions are from a reference's."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from lazyckpt.engine.budget import Limits
from lazyckpt.engine.progress import Progress
from lazyckpt.hazards import give_warnings, refuse_hazards
from lazyckpt.inference import Data
from lazyckpt.model import Model
from lazyckpt.steps.calibrate import runnable
from lazyckpt.storage import watchdog

if TYPE_CHECKING:
    from lazyckpt.inference.evaluation import Scores

_LARGEST_LOSS = 700  # Its exponential is still finite.


@dataclass(frozen=True, repr=False)
class Evaluation:
    """The result of `Checkpoint.evaluate`. Each figure is a mean over the predicted tokens."""

    kl: float
    """The Kullback-Leibler divergence of the model's predictions from the reference's, in nats."""
    kl_error: float
    """The standard error of `kl` over the sequences. NaN if there is only one."""
    top1: float
    """The share of tokens for which both models predict the same likeliest token."""
    perplexity: float
    reference_perplexity: float
    tokens: int

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        error = "" if math.isnan(self.kl_error) else f", with a standard error of {self.kl_error:.2g}"
        return (
            f"KL divergence: {self.kl:.4g} nats a token{error}, over {self.tokens:,} tokens.\n"
            f"The likeliest token is the reference's for {self.top1:.1%} of them.\n"
            f"Perplexity: {self.perplexity:.4g}, and the reference's {self.reference_perplexity:.4g}."
        )

    __repr__ = __str__


def evaluate(
    model: Model,
    reference: Model,
    data: Data,
    samples: int | None,
    length: int | None,
    limits: Limits,
    progress: Progress,
) -> Evaluation:
    """Runs a model and a reference on the data, and compares their predictions. Prefers the reference's tokenizer."""
    give_warnings(refuse_hazards(model.hazards + reference.hazards, limits.allowed), stacklevel=3)
    dense, network = runnable(model, "Evaluating")
    dense_reference, reference_network = runnable(reference, "Evaluating")
    from lazyckpt.inference.data import tokens_of
    from lazyckpt.inference.evaluation import refuse_incomparable, scores_of
    from lazyckpt.inference.tokenizing import has_tokenizer

    refuse_incomparable(network, reference_network)
    reader = dense_reference if has_tokenizer(dense_reference) else dense
    tokens = tokens_of(data, reader, reference_network, samples, length)
    watchdog.stop()
    return _summed(scores_of(network, reference_network, tokens.sequences, limits, progress))


def _summed(scores: Sequence["Scores"]) -> Evaluation:
    tokens, divergence, agreements, loss, reference_loss = map(sum, zip(*scores, strict=True))
    each = [score.divergence / score.tokens for score in scores]
    has_spread = len(each) > 1 and math.isfinite(divergence)
    return Evaluation(
        kl=max(divergence / tokens, 0.0),  # Rounding can take it just below.
        kl_error=statistics.stdev(each) / math.sqrt(len(each)) if has_spread else math.nan,
        top1=agreements / tokens,
        perplexity=math.exp(min(loss / tokens, _LARGEST_LOSS)),
        reference_perplexity=math.exp(min(reference_loss / tokens, _LARGEST_LOSS)),
        tokens=tokens,
    )
