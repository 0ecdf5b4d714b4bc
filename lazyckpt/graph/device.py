"""The interface through which a node computes on the CPU or a GPU."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from lazyckpt.errors import RefusedError
from lazyckpt.graph.dtypes import INT32, DType
from lazyckpt.graph.regions import Region, Shape
from lazyckpt.hazards import Hazard

if TYPE_CHECKING:
    from lazyckpt.graph.node import Precomputed, Producer, Statistic
    from lazyckpt.graph.stages import Stage
    from lazyckpt.graph.stored import Stored

Array: TypeAlias = Any
"""A NumPy array on the CPU, a torch tensor on a GPU, of its dtype's carrier type.

Nodes use only `.shape`, `.reshape` and plain slices on it; the rest goes through the `Device`.
"""
HostArray: TypeAlias = np.ndarray[Any, np.dtype[Any]]


class Findings:
    """Collects what a job learns from tensor values as it computes: hazards, warnings, and running sums."""

    def __init__(self) -> None:
        self.hazards: set[Hazard] = set()
        self.warnings: set[str] = set()
        self.sums: dict[str, list[float]] = {}
        self._lock = threading.Lock()

    def warn(self, message: str) -> None:
        self.warnings.add(message)

    def add(self, key: str, values: Sequence[float]) -> None:
        with self._lock:
            totals = self.sums.get(key, [0.0] * len(values))
            self.sums[key] = [total + float(value) for total, value in zip(totals, values, strict=True)]

    def to_dict(self) -> dict[str, Any]:
        hazards = [hazard.to_dict() for hazard in sorted(self.hazards)]
        recorded = {"hazards": hazards, "warnings": sorted(self.warnings), "sums": self.sums}
        return {key: value for key, value in recorded.items() if value}

    def absorb(self, recorded: Mapping[str, Any]) -> None:
        self.hazards.update(map(Hazard.from_dict, recorded.get("hazards", ())))
        self.warnings.update(recorded.get("warnings", ()))
        for key, values in recorded.get("sums", {}).items():
            self.add(key, values)


Observer: TypeAlias = Callable[[HostArray, Findings], None]
"""Looks at a small result of a chunk. It may record findings, or raise to refuse the job."""


class Device(ABC):
    """The CPU or GPU backend that computes one chunk of a tensor at a time, perhaps asynchronously.

    Every array is valid until the chunk has been delivered, and no longer.
    """

    _precomputed: Mapping["Precomputed", Any]
    """The values of the statistics and stages that the current chunk needs."""

    lender: Callable[["Producer", Region, Any], Array | None] | None = None
    """Given the device too, it returns a region that was computed for another output, or None if there is none."""

    is_warm_up = False
    """Whether the values are made up, only to load the kernels. Nothing may be read then."""

    @abstractmethod
    def run(self, kernel_name: str, /, *arguments: Any) -> None:
        """Runs the kernel `family.function` of `lazyckpt_kernels`."""

    @abstractmethod
    def empty(self, shape: Shape, dtype: DType) -> Array: ...

    @abstractmethod
    def zeros(self, shape: Shape, dtype: DType) -> Array: ...

    @abstractmethod
    def copy(self, target: Array, source: Array) -> None:
        """Copies `source` into `target`. Either may be a strided view."""

    @abstractmethod
    def contiguous(self, array: Array) -> Array:
        """Returns the array itself if it is contiguous, or else a contiguous copy."""

    @abstractmethod
    def permute(self, array: Array, axes: Sequence[int]) -> Array:
        """Returns a contiguous copy of the array with its axes reordered."""

    @abstractmethod
    def reinterpret(self, array: Array, dtype: DType) -> Array:
        """Views the array's bytes as another dtype. The last axis grows or shrinks to fit."""

    @abstractmethod
    def upload(self, array: HostArray) -> Array:
        """Copies a small host array, such as a table, to the device."""

    @abstractmethod
    def read(self, node: "Stored", region: Region) -> Array: ...

    def statistic(self, node: "Statistic") -> HostArray:
        """Looks up a small whole-tensor value, such as a global scale, that an earlier pass computed."""
        value: HostArray = self._precomputed[node]
        return value

    def stage(self, node: "Stage") -> "Stored":
        """Looks up an intermediate tensor that an earlier pass computed and stored, for passing to `read`."""
        stored: Stored = self._precomputed[node]
        return stored

    @abstractmethod
    def watch(self, array: Array, observe: Observer) -> None:
        """Registers a callback `observe` that sees a small array, such as an error flag, once the chunk is computed."""

    def flag(self, fault: str | Hazard) -> Array:
        """Allocates an int32 error flag for a kernel. If the kernel sets it, `fault` is raised or recorded."""

        def observe(value: HostArray, findings: Findings) -> None:
            if not value[0]:
                return
            if not isinstance(fault, Hazard):
                raise RefusedError(fault)
            findings.hazards.add(fault)

        flag = self.zeros((1,), INT32)
        self.watch(flag, observe)
        return flag
