"""`verify`: streams two checkpoints side by side, decoded, and measures how they differ."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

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
from lazyckpt.transforms.pairing import Pair, pair_up

_BLOCK = 1 << 16
_BYTES_PER_TENSOR = 600  # Its sums and its figures.
_SUSPICIOUS_RELATIVE_ERROR = 0.3


class _Sums(NamedTuple):
    """What the kernel `dense.compare` finds in a stretch of two tensors, in the order of its columns."""

    dot: float
    our_squares: float
    their_squares: float
    absolute_error: float
    squared_error: float
    largest_error: float
    not_finite: float
    """The count of places that differ where one side is NaN or infinite."""


_COLUMNS = _Sums._fields
_LARGEST_ERROR = _COLUMNS.index("largest_error")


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

        def likeness(key: str) -> tuple[float, float]:
            return self.tensors[key].cosine, -self.tensors[key].relative_error

        worst = sorted(self.tensors, key=likeness)[:5]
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
        self.ours = ours
        self.theirs = theirs
        self.shape = (ceil_div(ours.shape[0], _BLOCK), len(_COLUMNS))
        self.dtype = FLOAT64

    @property
    def inputs(self) -> Sequence[Producer]:
        return self.ours, self.theirs

    @property
    def grain(self) -> Shape:
        return 1, len(_COLUMNS)

    def needs(self, region: Region) -> Sequence[Need]:
        first_block, end_block = region[0]
        flat = ((first_block * _BLOCK, min(end_block * _BLOCK, self.ours.shape[0])),)
        return (self.ours, flat), (self.theirs, flat)

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        sums = device.empty(extents(region), FLOAT64)
        device.run("dense.compare", *arrays, _BLOCK, sums)
        return sums


def compare(model: Model, reference: Model, min_cosine: float, limits: Limits, progress: Progress) -> Comparison:
    """Measures each weight of `model` against its counterpart in `reference`."""
    if not isinstance(min_cosine, int | float) or not -1 <= min_cosine <= 1:
        raise RefusedError(f"min_cosine: expected a number from -1 to 1, found {min_cosine!r}.")
    pairs, failures = pair_up(model, reference)
    totals = _sum_pairs(pairs, limits, progress)

    tensors = {}
    rescaled = []
    for key, pair in pairs.items():
        sums = _Sums(*totals[key].tolist())
        tensors[key] = metrics = _metrics(sums, pair.ours.shape[0])
        if sums.not_finite:
            failures[key] = f"differs at {int(sums.not_finite)} places where one side is NaN or infinite"
        elif pair.whole_numbers and metrics.max_absolute_error:
            failures[key] = f"holds whole numbers, which differ by up to {metrics.max_absolute_error:g}"
        elif metrics.cosine < min_cosine:
            failures[key] = f"has cosine {metrics.cosine:.6f}, below {min_cosine}"
        elif metrics.relative_error > _SUSPICIOUS_RELATIVE_ERROR:
            rescaled.append(key)

    warnings = []
    if rescaled:
        warnings.append(f"{some(rescaled)} passed on cosine but is far off in size. Is a scale wrong?")
    # Added in the order of the pairs, so that the threads cannot change the last digits.
    all_sums = _fold(np.array([totals[key] for key in pairs]))
    element_count = sum(pair.ours.shape[0] for pair in pairs.values())
    return Comparison(_metrics(_Sums(*all_sums.tolist()), element_count), tensors, failures, warnings)


def _sum_pairs(pairs: Mapping[str, Pair], limits: Limits, progress: Progress) -> dict[str, HostArray]:
    """One row of `_Sums` for each pair."""
    nodes = {key: _BlockSums(pair.ours, pair.theirs) for key, pair in pairs.items()}
    largest = max((node.nbytes for node in nodes.values()), default=0)
    computation = Computation(nodes.values(), limits, reserved=2 * largest + _BYTES_PER_TENSOR * len(nodes))
    totals = {}
    with tracking(progress, "Comparing", sum(pair.ours.nbytes for pair in pairs.values())) as advance:

        def tasks(key: str, node: _BlockSums) -> Iterator[Task]:
            rows = np.zeros(node.shape)

            def deliver(region: Region, arrays: Sequence[HostArray]) -> None:
                rows[slice(*region[0])] = arrays[0]
                _, compared = node.needs(region)[0]
                advance(volume(compared) * node.ours.dtype.itemsize)

            def fold() -> None:
                totals[key] = _fold(rows)

            countdown = Countdown(1, fold)
            yield Task(node, deliver, countdown=countdown)
            countdown.done()

        computation.run(task for key, node in nodes.items() for task in tasks(key, node))
    return totals


def _fold(rows: HostArray) -> HostArray:
    """Rows of `_Sums` as one row."""
    rows = rows.reshape(-1, len(_COLUMNS))
    sums: HostArray = rows.sum(axis=0)
    sums[_LARGEST_ERROR] = rows[:, _LARGEST_ERROR].max(initial=0)
    return sums


def _metrics(sums: _Sums, element_count: int) -> Metrics:
    # Against a reference of zeros, the error is taken relative to our own norm.
    reference_squares = sums.their_squares or sums.our_squares or 1
    return Metrics(
        cosine=_cosine(sums),
        mean_absolute_error=sums.absolute_error / max(element_count, 1),
        max_absolute_error=sums.largest_error,
        relative_error=math.sqrt(sums.squared_error / reference_squares),
    )


def _cosine(sums: _Sums) -> float:
    """1 for equal tensors, even of zeros. 0 for others that have no angle between them."""
    if not sums.largest_error:
        return 1.0
    norms = math.sqrt(sums.our_squares) * math.sqrt(sums.their_squares)
    if not 0 < norms < math.inf:
        return 0.0
    return max(-1.0, min(1.0, sums.dot / norms))
