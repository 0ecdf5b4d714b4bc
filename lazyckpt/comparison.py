"""`verify`: streams two checkpoints side by side, decoded, and measures how they differ."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from lazyckpt.engine.budget import Limits
from lazyckpt.engine.compute import Computation
from lazyckpt.engine.progress import Progress, tracking
from lazyckpt.engine.schedule import Countdown, Task
from lazyckpt.errors import RefusedError, printable, some
from lazyckpt.graph.device import Array, Device, HostArray
from lazyckpt.graph.dtypes import FLOAT64
from lazyckpt.graph.node import Need, Node, Producer
from lazyckpt.graph.regions import Region, Shape, ceil_div, extents, volume
from lazyckpt.model import Model
from lazyckpt.transforms.pairing import pair_up

_BLOCK = 1 << 16
_BYTES_PER_TENSOR = 600  # Its sums and its figures.
_COLUMNS = _DOT, _OUR_SQUARES, _THEIR_SQUARES, _ABSOLUTE, _SQUARED, _LARGEST, _NOT_FINITE = range(7)


@dataclass(frozen=True)
class Metrics:
    cosine: float
    mean_absolute_error: float
    max_absolute_error: float
    relative_error: float
    """The norm of the difference over the norm of the reference."""


@dataclass(frozen=True, repr=False)
class Comparison:
    """The result of `Checkpoint.verify`. It is true when nothing failed."""

    overall: Metrics
    tensors: Mapping[str, Metrics]
    failures: Mapping[str, str]
    """Why each failing tensor failed."""
    warnings: Sequence[str]

    @property
    def ok(self) -> bool:
        return not self.failures

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, **asdict(self)}

    def __str__(self) -> str:
        def row(label: str, metrics: Metrics) -> str:
            return (
                f"{metrics.cosine:10.6f} {metrics.mean_absolute_error:10.3g} {metrics.max_absolute_error:10.3g} "
                f"{metrics.relative_error:10.3g}  {label}"
            )

        worst = sorted(self.tensors, key=lambda key: (self.tensors[key].cosine, -self.tensors[key].relative_error))[:5]
        lines = [
            f"{'cosine':>10} {'mean error':>10} {'max error':>10} {'relative':>10}",
            row(f"all {len(self.tensors)} tensors", self.overall),
            *(row(key, self.tensors[key]) for key in worst if self.tensors[key].max_absolute_error),
            *(f"Warning: {warning}" for warning in self.warnings),
            *(f"{key}: {reason}" for key, reason in list(self.failures.items())[:20]),
            "OK" if self.ok else f"FAILED: {len(self.failures)} of the tensors differ.",
        ]
        return "\n".join(map(printable, lines))

    __repr__ = __str__


class _BlockSums(Node):
    """One row of sums for each fixed block of two flat tensors."""

    __slots__ = ("ours", "theirs")
    kernels = ("dense.compare",)

    def __init__(self, ours: Node, theirs: Node) -> None:
        self.ours, self.theirs = ours, theirs
        self.shape, self.dtype = (ceil_div(ours.shape[0], _BLOCK), len(_COLUMNS)), FLOAT64

    @property
    def inputs(self) -> Sequence[Producer]:
        return self.ours, self.theirs

    @property
    def grain(self) -> Shape:
        return 1, len(_COLUMNS)

    def needs(self, region: Region) -> Sequence[Need]:
        flat = ((region[0][0] * _BLOCK, min(region[0][1] * _BLOCK, self.ours.shape[0])),)
        return (self.ours, flat), (self.theirs, flat)

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        sums = device.empty(extents(region), FLOAT64)
        device.run("dense.compare", *arrays, _BLOCK, sums)
        return sums


def compare(model: Model, reference: Model, min_cosine: float, limits: Limits, progress: Progress) -> Comparison:
    if not isinstance(min_cosine, int | float) or not -1 <= min_cosine <= 1:
        raise RefusedError(f"min_cosine: expected a number from -1 to 1, found {min_cosine!r}.")
    matched, failures = pair_up(model, reference)
    pairs = {key: _BlockSums(pair.ours, pair.theirs) for key, pair in matched.items()}

    totals = _run(pairs, limits, progress)
    tensors = {key: _metrics(sums, pairs[key].ours.shape[0]) for key, sums in totals.items()}
    for key, metrics in tensors.items():
        if count := int(totals[key][_NOT_FINITE]):
            failures[key] = f"differs at {count} places where one side is NaN or infinite"
        elif metrics.max_absolute_error and matched[key].whole_numbers:
            failures[key] = f"holds whole numbers, which differ by up to {metrics.max_absolute_error:g}"
        elif metrics.cosine < min_cosine:
            failures[key] = f"has cosine {metrics.cosine:.6f}, below {min_cosine}"
    rescaled = [key for key, metrics in tensors.items() if key not in failures and metrics.relative_error > 0.3]
    warnings = [f"{some(rescaled)} passed on cosine but is far off in size. Is a scale wrong?"] if rescaled else []
    overall = _metrics(_fold(np.array(list(totals.values()))), sum(pair.ours.shape[0] for pair in pairs.values()))
    return Comparison(overall, tensors, failures, warnings)


def _run(pairs: Mapping[str, _BlockSums], limits: Limits, progress: Progress) -> dict[str, HostArray]:
    totals = {}
    reserved = 2 * max((pair.nbytes for pair in pairs.values()), default=0) + _BYTES_PER_TENSOR * len(pairs)
    computation = Computation(pairs.values(), limits, reserved)
    with tracking(progress, "Comparing", sum(pair.ours.nbytes for pair in pairs.values())) as advance:

        def tasks(key: str, pair: _BlockSums) -> Iterator[Task]:
            rows = np.zeros(pair.shape)

            def deliver(region: Region, arrays: Sequence[HostArray]) -> None:
                rows[slice(*region[0])] = arrays[0]
                advance(volume(pair.needs(region)[0][1]) * pair.ours.dtype.itemsize)

            def fold() -> None:
                totals[key] = _fold(rows)

            countdown = Countdown(1, fold)
            yield Task(pair, deliver, countdown=countdown)
            countdown.done()

        computation.run(task for key, pair in pairs.items() for task in tasks(key, pair))
    return {key: totals[key] for key in pairs}


def _fold(rows: HostArray) -> HostArray:
    rows = rows.reshape(-1, len(_COLUMNS))
    sums: HostArray = rows.sum(axis=0)
    sums[_LARGEST] = rows[:, _LARGEST].max(initial=0)
    return sums


def _metrics(sums: HostArray, count: int) -> Metrics:
    dot, ours, theirs, absolute, squared, largest, _ = map(float, sums)
    norms = math.sqrt(ours) * math.sqrt(theirs)
    cosine = 1.0 if not largest else max(-1.0, min(1.0, dot / norms)) if 0 < norms < math.inf else 0.0
    # Against a reference of zeros, the error is taken relative to our own norm.
    return Metrics(cosine, absolute / max(count, 1), largest, math.sqrt(squared / (theirs or ours or 1)))
