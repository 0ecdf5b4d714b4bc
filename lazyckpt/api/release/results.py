"""What a release would take, and what it made."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from lazyckpt.engine.report import Plan, Report, duration
from lazyckpt.errors import printable, some
from lazyckpt.results import Displayable, Row
from lazyckpt.storage.sizes import format_memory, format_size


@dataclass(frozen=True)
class ReleasedBuild:
    """One variant in a release's table. Its figures are those of an `Evaluation`, or None if it was not measured."""

    variant: str
    destination: str
    size: int
    """The bytes of its weight files, without the config and the tokenizer of a folder."""
    bits_per_weight: float | None
    is_new: bool
    """False if an earlier run made it."""
    kl: float | None = None
    kl_p99: float | None = None
    top1: float | None = None


@dataclass(frozen=True, repr=False)
class Release(Displayable):
    """The result of `Checkpoint.release`: every build of the family, those of earlier runs included."""

    builds: Sequence[ReleasedBuild]
    reports: Mapping[str, Report]
    """The report of each variant that this call saved."""
    seconds: float
    peak_memory: int
    cards: Sequence[str] = ()
    """The path or address of the family's card in each folder."""
    plots: Sequence[str] = ()
    """Likewise for the plot of KL against size. There is none if no build was measured."""
    notes: Sequence[str] = ()

    def to_dict(self) -> dict[str, Any]:
        texts = {name: list(getattr(self, name)) for name in ("cards", "plots", "notes")}
        return {"builds": self.rows(), "seconds": self.seconds, "peak_memory": self.peak_memory, **texts}

    def _rows(self) -> Iterator[Row]:
        return map(asdict, self.builds)

    def _caption(self) -> str:
        made = sum(build.is_new for build in self.builds)
        memory = format_memory(self.peak_memory)
        documents = {"Model cards": self.cards, "Plots of KL against size": self.plots}
        lines = [
            f"Made {made} of {len(self.builds)} builds in {self.seconds:.1f} s, peak memory {memory}.",
            *(f"{title}: {some(paths)}" for title, paths in documents.items() if paths),
            *(f"Note: {note}" for note in self.notes),
        ]
        return "\n".join(map(printable, lines))

    def __str__(self) -> str:
        return "\n".join([*map(printable, _table(self.builds)), self._caption()])

    __repr__ = __str__


@dataclass(frozen=True, repr=False)
class ReleasePlan(Displayable):
    """What `Checkpoint.release` would do, as `dry_run=True` returns it. Sizes are in bytes."""

    builds: Sequence[ReleasedBuild]
    plans: Mapping[str, Plan]
    """The plan of each variant that has yet to be made, as if it were saved alone."""
    download_bytes: int
    upload_bytes: int
    disk_bytes: int
    max_memory: int
    min_memory: int
    expected_memory: int
    operations: float
    """An estimate of the floating-point operations of calibration, GPTQ and evaluation."""
    seconds: float
    """A rough estimate of the time on this machine's cores, without that of the network."""

    def to_dict(self) -> dict[str, Any]:
        totals = {name: value for name, value in vars(self).items() if name != "plans"}
        return {**totals, "builds": self.rows(), "warnings": list(self._warnings())}

    def _rows(self) -> Iterator[Row]:
        return map(asdict, self.builds)

    def _warnings(self) -> Iterator[str]:
        return (f"{name}: {warning}" for name, plan in self.plans.items() for warning in plan.warnings)

    def _caption(self) -> str:
        sizes = map(format_size, (self.download_bytes, self.upload_bytes, self.disk_bytes))
        arithmetic = f" Running the model is {self.operations / 1e12:,.3g} TFLOP of that." if self.operations else ""
        lines = [
            "Download: {}. Upload: {}. Disk: {}.".format(*sizes),
            f"Memory: about {format_memory(self.expected_memory)} under a cap of {format_memory(self.max_memory)}; "
            f"the least cap that works is {format_memory(self.min_memory)}.",
            f"Time: roughly {duration(self.seconds)} on this machine's cores, plus any transfers.{arithmetic}",
            *(f"Warning: {warning}" for warning in self._warnings()),
        ]
        return "\n".join(map(printable, lines))

    def __str__(self) -> str:
        return "\n".join([*map(printable, _table(self.builds)), self._caption()])

    __repr__ = __str__


def _table(builds: Iterable[ReleasedBuild]) -> Iterator[str]:
    rows = [["Variant", "Size", "Bits", "KL", "KL p99", "Top-1", "Where"]]
    for build in builds:
        figures = (build.bits_per_weight, ".2f"), (build.kl, ".4f"), (build.kl_p99, ".3f"), (build.top1, ".1%")
        cells = ["" if value is None else format(value, pattern) for value, pattern in figures]
        where = build.destination + ("" if build.is_new else " (made earlier)")
        rows.append([build.variant, format_size(build.size), *cells, where])
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    for name, *numbers, where in zip(*columns, strict=True):
        yield "  ".join([name.ljust(widths[0]), *map(str.rjust, numbers, widths[1:]), where])
