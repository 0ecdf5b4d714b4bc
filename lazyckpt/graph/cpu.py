"""The CPU as a device: it computes a chunk with NumPy and the compiled kernels."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from lazyckpt.errors import JobError
from lazyckpt.graph.device import Array, Device, Findings, HostArray, Observer
from lazyckpt.graph.dtypes import DType
from lazyckpt.graph.evaluate import as_arrays, evaluate
from lazyckpt.graph.node import Precomputed, Producer
from lazyckpt.graph.passes import Deliver
from lazyckpt.graph.regions import Region, Shape, extents
from lazyckpt.graph.stored import Stored
from lazyckpt.storage import system
from lazyckpt_kernels.cpu import CompileError, kernel

_CACHE_LINE = 64

Lender: TypeAlias = Callable[[Producer, Region, "CpuDevice"], Array | None]


def run_kernel(name: str, /, *arguments: Any) -> None:
    try:
        kernel(name)(*arguments)
    except CompileError as error:
        raise JobError(str(error)) from error


class CpuDevice(Device):
    """Computes chunks on one CPU thread. Its arrays are cut from one buffer, which each chunk reuses."""

    def __init__(self, buffer_bytes: int, *, skips_gaps: bool = False) -> None:
        self._skips_gaps = skips_gaps
        self._buffer = system.untouched_buffer(buffer_bytes)
        self._used_bytes = 0
        self._watched: list[tuple[HostArray, Observer]] = []
        self._precomputed = {}

    def compute(
        self,
        producer: Producer,
        region: Region,
        precomputed: Mapping[Precomputed, Any],
        findings: Findings,
        deliver: Deliver,
    ) -> None:
        """Computes one chunk (`region`) of a lazy tensor on this thread, and passes the arrays to `deliver`."""
        self._start(precomputed)
        result = evaluate(producer, region, self)
        for array, observe in self._watched:
            observe(array, findings)
        deliver(region, as_arrays(producer, result))

    def compute_aside(
        self, producer: Producer, region: Region, findings: Findings, deliver: Deliver, lender: Lender
    ) -> None:
        """Computes another chunk in the middle of the current one, in the part of the buffer that is still free."""
        aside = copy.copy(self)
        aside._buffer = self._buffer[self._used_bytes :]
        aside.lender = lender
        aside.compute(producer, region, self._precomputed, findings, deliver)

    def _start(self, precomputed: Mapping[Precomputed, Any]) -> None:
        """Resets the buffer for a new chunk."""
        self._used_bytes = 0
        self._watched = []
        self._precomputed = precomputed

    def run(self, kernel_name: str, /, *arguments: Any) -> None:
        run_kernel(kernel_name, *arguments)

    def empty(self, shape: Shape, dtype: DType) -> Array:
        return self._allocate(shape, dtype.carrier)

    def zeros(self, shape: Shape, dtype: DType) -> Array:
        array = self.empty(shape, dtype)
        array.fill(0)
        return array

    def copy(self, target: Array, source: Array) -> None:
        np.copyto(target, source, casting="no")

    def contiguous(self, array: Array) -> Array:
        if array.flags.c_contiguous:
            return array
        out = self._allocate(array.shape, array.dtype)
        self.copy(out, array)
        return out

    def permute(self, array: Array, axes: Sequence[int]) -> Array:
        rank = array.ndim
        swaps_last_two = list(axes) == [*range(rank - 2), rank - 1, rank - 2]
        if not swaps_last_two or array.itemsize > 4:
            return self.contiguous(array.transpose(axes))
        *lead, rows, columns = array.shape
        out = self._allocate((*lead, columns, rows), array.dtype)
        bits = f"u{array.itemsize}"
        self.run(
            "dense.transpose",
            array.reshape(-1, rows, columns).view(bits),
            out.reshape(-1, columns, rows).view(bits),
        )
        return out

    def reinterpret(self, array: Array, dtype: DType) -> Array:
        return array.view(dtype.carrier)

    def upload(self, array: HostArray) -> Array:
        return self.contiguous(array)

    def read(self, node: Stored, region: Region) -> Array:
        out = self.empty(extents(region), node.dtype)
        if self._skips_gaps:
            node.read_exactly_into(region, out)
        else:
            node.read_into(region, out)
        return out

    def watch(self, array: Array, observe: Observer) -> None:
        self._watched.append((array, observe))

    def _allocate(self, shape: Shape, carrier: np.dtype[Any]) -> HostArray:
        start = self._used_bytes
        size = math.prod(shape) * carrier.itemsize
        if start + size > len(self._buffer):
            return np.empty(shape, carrier)
        self._used_bytes += size + -size % _CACHE_LINE
        return np.ndarray(shape, carrier, self._buffer, start)
