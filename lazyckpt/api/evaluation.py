"""`evaluate` and `evaluate_all`: how far models' predictions are from a reference's."""

import functools
import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from lazyckpt.engine.budget import Limits
from lazyckpt.engine.progress import Progress
from lazyckpt.engine.work import RunNeeds
from lazyckpt.errors import RefusedError, prefixed_errors, printable
from lazyckpt.hazards import give_warnings, refuse_hazards
from lazyckpt.inference import Data
from lazyckpt.model import Model
from lazyckpt.results import Displayable, Row
from lazyckpt.steps.calibrate import runnable
from lazyckpt.storage import watchdog
from lazyckpt.storage.credentials import without_credentials

if TYPE_CHECKING:
    from lazyckpt.inference.data import Tokens
    from lazyckpt.inference.divergence import TokenScores
    from lazyckpt.inference.network import Network

Name = TypeVar("Name")

_LARGEST_LOSS = 700  # Its exponential is still finite.


@dataclass(frozen=True, repr=False)
class Evaluation(Displayable):
    """The result of `Checkpoint.evaluate`. Its figures are over the predicted tokens."""

    kl: float
    """The mean Kullback-Leibler divergence of the model's predictions from the reference's, in nats."""
    kl_error: float
    """The standard error of `kl` over the sequences. NaN if there is only one."""
    top1: float
    """The share of tokens for which both models predict the same likeliest token."""
    perplexity: float
    reference_perplexity: float
    tokens: int
    kl_p99: float
    """The 99th percentile of the tokens' KL divergences, which shows rare large errors that the mean hides."""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def _rows(self) -> Iterator[Row]:
        yield self.to_dict()

    def __str__(self) -> str:
        error = "" if math.isnan(self.kl_error) else f", with a standard error of {self.kl_error:.2g}"
        return (
            f"KL divergence: {self.kl:.4g} nats a token{error}, over {self.tokens:,} tokens.\n"
            f"For 99% of them it is at most {self.kl_p99:.4g}.\n"
            f"The likeliest token is the reference's for {self.top1:.1%} of them.\n"
            f"Perplexity: {self.perplexity:.4g}, and the reference's {self.reference_perplexity:.4g}."
        )

    __repr__ = __str__


class Evaluations(Displayable, dict[Name, Evaluation]):
    """The result of `evaluate_all`: a dict of each candidate's `Evaluation`, which prints as a table."""

    def to_dict(self) -> dict[str, Any]:
        return {without_credentials(name): each.to_dict() for name, each in self.items()}

    def _rows(self) -> Iterator[Row]:
        return ({"name": without_credentials(name), **each.to_dict()} for name, each in self.items())

    def _caption(self) -> str:
        return "How far each model's predictions are from the reference's:"

    def __str__(self) -> str:
        lines = [f"{'KL':>10} {'std error':>10} {'KL p99':>10} {'top-1':>7} {'perplexity':>10}"]
        for name, each in self.items():
            figures = f"{each.kl:10.4g} {each.kl_error:10.2g} {each.kl_p99:10.4g} {each.top1:7.1%}"
            lines.append(f"{figures} {each.perplexity:10.4g}  {without_credentials(name)}")
        if first := next(iter(self.values()), None):
            lines.append(
                f"Over {first.tokens:,} tokens. The reference's perplexity is {first.reference_perplexity:.4g}."
            )
        return "\n".join(map(printable, lines))

    __repr__ = __str__


def evaluate(
    candidates: Mapping[Name, Callable[[], Model]],
    reference: Model,
    data: Data,
    samples: int | None,
    length: int | None,
    limits: Limits,
    progress: Progress,
) -> Evaluations[Name]:
    """Runs some models and a reference on the data, and compares their predictions. Prefers the reference's tokenizer.

    Each candidate is a function that opens it. It is opened to be checked before anything runs, and again in its turn.
    """
    warnings = refuse_hazards(reference.hazards, limits.allowed)
    dense_reference, reference_network = runnable(reference, "Evaluating")
    from lazyckpt.inference.data import tokens_of
    from lazyckpt.inference.evaluation import Evaluator, refuse_headless, refuse_incomparable
    from lazyckpt.inference.tokenizing import has_tokenizer

    @functools.lru_cache(maxsize=1)  # So that a single candidate is opened once.
    def opened(name: Name) -> tuple[Model, "Network"]:
        model = candidates[name]()
        warnings.extend(refuse_hazards(model.hazards, limits.allowed))
        return runnable(model, "Evaluating")

    @contextmanager
    def network_of(name: Name) -> Iterator["Network"]:
        """Opens a candidate. If there are several, an error within the block is given its name."""
        with prefixed_errors(without_credentials(name) if len(candidates) > 1 else ""):
            yield opened(name)[1]

    def tokens_by(reader: Model) -> Sequence[Sequence[int]]:
        return tokens_of(data, reader, reference_network, samples, length).sequences

    refuse_headless(reference_network)
    reference_reads = has_tokenizer(dense_reference)
    sequences = tokens_by(dense_reference) if reference_reads else None
    evaluator = None
    for name in candidates:
        with network_of(name) as network:
            refuse_incomparable(network, reference_network)
            if not reference_reads:
                own = tokens_by(opened(name)[0])
                if own != (sequences or own):
                    raise RefusedError(
                        "The reference has no tokenizer, and this one reads the data otherwise than the first "
                        "candidate's. Give the data as token ids."
                    )
                sequences = own
        assert sequences
        evaluator = evaluator or Evaluator(reference_network, sequences)
        evaluator.plan(network)
        del network
    assert evaluator
    give_warnings(dict.fromkeys(warnings), stacklevel=4)
    watchdog.stop()
    with closing(evaluator.scores(map(network_of, candidates), limits, progress)) as scores:
        return Evaluations(zip(candidates, map(_summed, scores), strict=True))


def tokens_and_needs(
    reference: Model, data: Data, samples: int | None, length: int | None
) -> tuple["Tokens", RunNeeds]:
    """The tokens on which a release measures its builds against a reference, and what one pass over them needs."""
    dense, network = runnable(reference, "Evaluating")
    from lazyckpt.inference.data import tokens_of
    from lazyckpt.inference.evaluation import refuse_headless
    from lazyckpt.inference.resources import Sizes, batches_of

    refuse_headless(network)
    tokens = tokens_of(data, dense, network, samples, length, option_prefix="data_")
    return tokens, Sizes(network, batches_of(tokens.sequences)).needs()


def _summed(scores: Sequence["TokenScores"]) -> Evaluation:
    divergences, agreements, losses, reference_losses = map(np.concatenate, zip(*scores, strict=True))
    is_finite = bool(np.isfinite(divergences).all())
    each = [float(score.divergence.mean()) for score in scores]
    # Between two infinities, interpolating gives NaN.
    percentile = np.quantile(divergences, 0.99, method="linear" if is_finite else "higher")
    return Evaluation(
        kl=max(float(divergences.mean()), 0.0),  # Rounding can take it just below.
        kl_error=statistics.stdev(each) / math.sqrt(len(each)) if len(each) > 1 and is_finite else math.nan,
        top1=float(agreements.mean()),
        perplexity=math.exp(min(losses.mean(), _LARGEST_LOSS)),
        reference_perplexity=math.exp(min(reference_losses.mean(), _LARGEST_LOSS)),
        tokens=len(divergences),
        kl_p99=max(float(percentile), 0.0),
    )
