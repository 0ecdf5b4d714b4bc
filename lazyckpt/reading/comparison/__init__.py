"""`verify`: streams two checkpoints side by side, decoded, and measures how they differ."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace

import numpy as np

from lazyckpt.containers import towers_apart
from lazyckpt.engine.budget import Limits
from lazyckpt.engine.compute import Computation
from lazyckpt.engine.options import DEFAULT_COSINE
from lazyckpt.engine.progress import Progress
from lazyckpt.engine.schedule import Countdown, Task
from lazyckpt.errors import RefusedError, printable, some
from lazyckpt.graph.device import Findings, HostArray
from lazyckpt.graph.dtypes import DENSE_FLOATS, FLOAT64
from lazyckpt.graph.regions import Region, volume
from lazyckpt.hazards import refuse_hazards
from lazyckpt.model import Model
from lazyckpt.reading.comparison import damage
from lazyckpt.reading.comparison.sums import COLUMN_COUNT, RowSums, Sums, WideIntegerSums, fold
from lazyckpt.results import Row, Verification
from lazyckpt.steps.pairing import Pair, Unpaired, comparable_part, pair_up

_BYTES_PER_TENSOR = 900  # Its sums and its figures.
_BAND = 4096
"""How many rows are judged together. Only their sums are held at a time, however long the tensor."""
_BAND_COPIES = 4


@dataclass(frozen=True)
class Metrics:
    cosine: float
    mean_absolute_error: float
    max_absolute_error: float
    relative_error: float
    """The norm of the difference over the norm of the reference."""


def metrics_columns(metrics: Metrics | None) -> Row:
    """A weight's figures for a row of a table, or None for each if it could not be compared."""
    return dict(vars(metrics)) if metrics else dict.fromkeys(field.name for field in fields(Metrics))


@dataclass(frozen=True)
class PairSums:
    """The sums over each pair of two models' weights, from which `verify` and `diff` take their figures."""

    pairs: Mapping[str, Pair]
    unpaired: Mapping[str, Unpaired]
    totals: Mapping[str, HostArray]
    damaged: Mapping[str, str]
    """Where a weight has a row or a block that differs by more than rounding explains."""
    warnings: Sequence[str]

    def sums(self, key: str) -> Sums:
        return Sums(*self.totals[key].tolist())

    def is_identical(self, key: str) -> bool:
        sums = self.sums(key)
        return not sums.largest_error and not sums.not_finite

    def metrics(self, keys: Collection[str]) -> Metrics:
        """The figures of some weights together. They are added in the given order, whichever thread ended first."""
        sums = Sums(*fold(np.array([self.totals[key] for key in keys])).tolist())
        return _metrics(sums, sum(self.pairs[key].size for key in keys))


@dataclass(frozen=True, repr=False)
class Comparison(Verification):
    """The result of `Checkpoint.verify`. It is true when nothing failed."""

    overall: Metrics
    tensors: Mapping[str, Metrics]
    failures: Mapping[str, str]
    """Why each failing tensor failed."""
    warnings: Sequence[str]
    identical: int = 0
    """How many of the tensors have equal values on both sides."""

    def _rows(self) -> Iterator[Row]:
        for key in dict.fromkeys([*self.failures, *self.tensors]):
            yield {"tensor": key, **metrics_columns(self.tensors.get(key)), "failure": self.failures.get(key)}

    def __str__(self) -> str:
        def row(label: str, metrics: Metrics) -> str:
            return (
                f"{metrics.cosine:10.6f} {metrics.mean_absolute_error:10.3g} {metrics.max_absolute_error:10.3g} "
                f"{metrics.relative_error:10.3g}  {label}"
            )

        def likeness(key: str) -> tuple[float, float]:
            return self.tensors[key].cosine, -self.tensors[key].relative_error

        worst = sorted(self.tensors, key=likeness)[:5]
        lines = [
            f"{'cosine':>10} {'mean error':>10} {'max error':>10} {'relative':>10}",
            row(f"all {len(self.tensors)} tensors", self.overall),
            *(row(key, self.tensors[key]) for key in worst if self.tensors[key].max_absolute_error),
            f"{self.identical} of {len(self.tensors)} tensors are identical.",
            *(f"Warning: {warning}" for warning in self.warnings),
            *(f"{key}: {reason}" for key, reason in list(self.failures.items())[:20]),
            self._describe_verdict(),
        ]
        return "\n".join(map(printable, lines))

    __repr__ = __str__

    def _describe_verdict(self) -> str:
        if not self.ok:
            return f"FAILED: {len(self.failures)} of the tensors differ."
        if self.identical == len(self.tensors):
            return "OK"
        return "OK: no damage was found. A small change everywhere, such as a fine-tune, can pass too: diff shows it."


def compare(
    model: Model,
    reference: Model,
    min_cosine: float | None,
    max_error: float | None,
    limits: Limits,
    progress: Progress,
) -> Comparison:
    """Measures each weight of `model` against its counterpart in `reference`."""
    if min_cosine is not None and not (isinstance(min_cosine, int | float) and -1 <= min_cosine <= 1):
        raise RefusedError(f"min_cosine: expected a number from -1 to 1, found {min_cosine!r}.")
    if max_error is not None and not (isinstance(max_error, int | float) and max_error >= 0):
        raise RefusedError(f"max_error: expected a number that is 0 or more, found {max_error!r}.")
    measured = measure_pairs(model, reference, limits, progress, DEFAULT_COSINE if min_cosine is None else min_cosine)
    failures = {key: each.reason for key, each in measured.unpaired.items()}
    tensors = {}
    oddly_sized = []
    identical = 0
    unexplained = set()
    for key, pair in measured.pairs.items():
        sums = measured.sums(key)
        tensors[key] = metrics = _metrics(sums, pair.size)
        if measured.is_identical(key):
            identical += 1
        elif fault := _fault(pair, sums, metrics, min_cosine, max_error):
            failures[key] = fault
        elif fault := _damage(pair, sums, metrics, min_cosine) or measured.damaged.get(key):
            failures[key] = fault
            unexplained.add(key)
        elif damage.has_odd_size(sums, metrics.cosine):
            oddly_sized.append(key)
    for key in _sound_as_rounded(model, reference, unexplained, min_cosine, limits):
        del failures[key]

    warnings = list(measured.warnings)
    if oddly_sized:
        warnings.append(f"{some(oddly_sized)} passed, but is over 5% off in size. Is a scale wrong?")
    return Comparison(measured.metrics(measured.pairs), tensors, failures, warnings, identical)


def measure_pairs(
    model: Model,
    reference: Model,
    limits: Limits,
    progress: Progress,
    min_cosine: float = DEFAULT_COSINE,
    *,
    reserved: int = 0,
) -> PairSums:
    """Pairs two models' weights, and streams them to sum their differences.

    `min_cosine` bears only on `damaged`. `reserved` is memory that the caller needs under the cap.
    """
    hazards = [hazard for side in (model, reference) for hazard in side.hazards if hazard.spoils_values]
    refuse_hazards(hazards, limits.allowed)
    model, reference, skipped_warnings = _comparable_parts(model, reference)
    pairs, unpaired = pair_up(model, reference)
    findings = Findings()
    totals, damaged = _sum_pairs(pairs, damage.block_tolerance(min_cosine), limits, progress, findings, reserved)
    allowed_warnings = refuse_hazards([*hazards, *sorted(findings.hazards)], limits.allowed)
    return PairSums(pairs, unpaired, totals, damaged, allowed_warnings + skipped_warnings)


def _comparable_parts(model: Model, reference: Model) -> tuple[Model, Model, list[str]]:
    """Reduces two models to what both file formats hold, with any tower in a file of its own, and warns of the rest."""
    (model, our_tower), (reference, their_tower) = towers_apart(model, reference)
    model, our_warnings = comparable_part(model, reference)
    reference, their_warnings = comparable_part(reference, model)
    model = replace(model, components={**model.components, **our_tower})
    reference = replace(reference, components={**reference.components, **their_tower})
    return model, reference, our_warnings + their_warnings


def _fault(pair: Pair, sums: Sums, metrics: Metrics, min_cosine: float | None, max_error: float | None) -> str | None:
    """Why a tensor that differs from its reference fails however it was rounded, or None."""
    if sums.not_finite:
        return f"differs at {int(sums.not_finite)} places where one side is NaN or infinite"
    if pair.whole_numbers:
        return f"holds whole numbers, which differ by up to {metrics.max_absolute_error:g}"
    if min_cosine is not None and (fault := _below(metrics.cosine, min_cosine)):
        return fault
    if max_error is not None and (metrics.relative_error > max_error or not max_error):
        return f"has relative error {metrics.relative_error:.3g}, above {max_error:g}"
    return None


def _damage(pair: Pair, sums: Sums, metrics: Metrics, min_cosine: float | None) -> str | None:
    """How a whole tensor differs from its reference by more than rounding explains, or None."""
    least = min(DEFAULT_COSINE, damage.rounding_cosine(sums, pair)) if min_cosine is None else -1
    return _below(metrics.cosine, least) or damage.wrong_size(sums, metrics.cosine)


def _below(cosine: float, least: float) -> str | None:
    return f"has cosine {cosine:.6f}, below {least:.6g}" if cosine < least else None


def _sound_as_rounded(
    model: Model, reference: Model, keys: Collection[str], min_cosine: float | None, limits: Limits
) -> list[str]:
    """Those of the suspect weights that show no damage under the scaling of channels in which GPTQ rounded them.

    Once that is undone, their errors are uneven, and their values no longer tell how coarse they are.
    """
    if not keys or not (model.root.undone_scaling or reference.root.undone_scaling):
        return []
    model, reference, _ = _comparable_parts(model, reference)
    pairs = {key: pair for key, pair in pair_up(model, reference, as_rounded=True)[0].items() if key in keys}
    tolerance = damage.block_tolerance(DEFAULT_COSINE if min_cosine is None else min_cosine)
    totals, damaged = _sum_pairs(pairs, tolerance, limits, None, Findings(), _BYTES_PER_TENSOR * model.tensor_count)
    sums = {key: Sums(*totals[key].tolist()) for key in pairs if key not in damaged}
    return [
        key
        for key, own in sums.items()
        if not own.not_finite and not _damage(pairs[key], own, _metrics(own, pairs[key].size), min_cosine)
    ]


def _sum_pairs(
    pairs: Mapping[str, Pair], tolerance: float, limits: Limits, progress: Progress, findings: Findings, reserved: int
) -> tuple[dict[str, HostArray], dict[str, str]]:
    """Compares each pair of weights in chunks. Returns their error sums, and where any has a corrupt row or block."""
    nodes = {}
    for key, pair in pairs.items():
        kind = RowSums if pair.ours.dtype in DENSE_FLOATS else WideIntegerSums
        nodes[key] = kind(pair, tolerance)
    band_bytes = _BAND * COLUMN_COUNT * FLOAT64.itemsize
    reserved += _BAND_COPIES * band_bytes + _BYTES_PER_TENSOR * len(nodes)
    computation = Computation(nodes.values(), limits, reserved=reserved)
    totals = {}
    damaged = {}
    with computation.tracking(progress, "Comparing", sum(pair.ours.nbytes for pair in pairs.values())) as advance:

        def tasks(key: str, node: RowSums) -> Iterator[Task]:
            starts = range(0, node.shape[0], _BAND)
            bands = np.zeros((len(starts), COLUMN_COUNT))
            places: dict[int, str] = {}

            def conclude() -> None:
                totals[key] = fold(bands)
                if places:
                    damaged[key] = places[min(places)]

            unfinished_bands = Countdown(len(starts) + 1, conclude)

            def take_band(start: int, rows: HostArray) -> None:
                bands[start // _BAND] = total = fold(rows)
                if place := damage.damaged_place(rows, Sums(*total.tolist()), start, node.pair, tolerance):
                    places[start] = place
                unfinished_bands.done()

            for start in starts:
                yield from _band_task(node, start, findings, advance, take_band)
            unfinished_bands.done()

        computation.run(task for key, node in nodes.items() for task in tasks(key, node))
    return totals, damaged


def _band_task(
    node: RowSums,
    start: int,
    findings: Findings,
    advance: Callable[[int], None],
    then: Callable[[int, HostArray], None],
) -> Iterator[Task]:
    """Yields the task that sums two compared weights' errors for a block of rows, and passes the sums to `then`."""
    stop = min(start + _BAND, node.shape[0])
    rows = np.empty((stop - start, COLUMN_COUNT))

    def deliver(region: Region, arrays: Sequence[HostArray]) -> None:
        first, end = region[0]
        rows[first - start : end - start] = arrays[0]
        advance(volume(node.elements(region)) * node.pair.ours.dtype.itemsize)

    countdown = Countdown(1, lambda: then(start, rows))
    yield Task(node, deliver, findings, countdown, region=((start, stop), (0, COLUMN_COUNT)))
    countdown.done()


def _metrics(sums: Sums, element_count: int) -> Metrics:
    return Metrics(
        cosine=_cosine(sums),
        mean_absolute_error=sums.absolute_error / max(element_count, 1) * sums.unit,
        max_absolute_error=sums.largest_error,
        relative_error=_relative_error(sums),
    )


def _relative_error(sums: Sums) -> float:
    if not sums.largest_error:
        return 0.0
    if not sums.peak:  # Against a reference of zeros, the error is taken relative to our own norm.
        return 1.0
    # A norm that is far below the unit has vanished from the squares. Its largest element stands in for it.
    error = math.sqrt(sums.squared_error) or sums.largest_error / sums.unit
    reference = math.sqrt(sums.their_squares) or sums.peak / sums.unit
    return error / reference if reference else math.inf


def _cosine(sums: Sums) -> float:
    """The cosine similarity. It is 1 for equal tensors, even of zeros, and otherwise 0 if one is all zeros."""
    if not sums.largest_error:
        return 1.0
    norms = math.sqrt(sums.our_squares) * math.sqrt(sums.their_squares)
    if not norms:
        return 0.0
    return max(-1.0, min(1.0, sums.dot / norms))
