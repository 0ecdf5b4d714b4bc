"""Collects computed chunks into arrays, and finishes the passes of statistics and stages."""

import threading
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from lazyckpt.graph.device import HostArray
from lazyckpt.graph.node import Histogram, Statistic
from lazyckpt.graph.regions import Region, whole, within
from lazyckpt.graph.scratch_array import ScratchArray
from lazyckpt.graph.stages import LargeStatistic, Stage
from lazyckpt.graph.stored import Stored

Deliver: TypeAlias = Callable[[Region, Sequence[HostArray]], None]
"""A callback that receives a computed chunk: one array for a node, or one for each output of a joint."""


def collect_into(out: HostArray) -> Deliver:
    """Returns a callback that copies each computed chunk of a tensor to its place in `out`."""

    def deliver(region: Region, arrays: Sequence[HostArray]) -> None:
        out[within(region, whole(out.shape))] = arrays[0]

    return deliver


def _add_into(totals: HostArray) -> Deliver:
    """Returns a thread-safe callback that adds the rows of each computed chunk to `totals`."""
    lock = threading.Lock()

    def deliver(region: Region, arrays: Sequence[HostArray]) -> None:
        columns = totals[slice(*region[1])]
        with lock:
            for row in arrays[0]:
                columns += row

    return deliver


def collectors_for(statistic: Statistic) -> tuple[list[HostArray], list[Deliver]]:
    """Allocates arrays for a reduction's partial results, such as row maxima, with callbacks that fill them."""
    arrays = []
    deliveries = []
    for position, node in enumerate(statistic.partials):
        if position == 0 and isinstance(statistic, Histogram):
            arrays.append(np.zeros(node.shape[1], np.int64))
            deliveries.append(_add_into(arrays[-1]))
        else:
            arrays.append(np.empty(node.shape, node.dtype.carrier))
            deliveries.append(collect_into(arrays[-1]))
    return arrays, deliveries


def write_into(array: ScratchArray) -> Deliver:
    """Returns a callback that writes each computed chunk of a tensor to its place in a scratch array."""
    return lambda region, arrays: array.write(region, arrays[0])


def reduced(statistic: Statistic, partials: Sequence[HostArray]) -> HostArray:
    """Combines partial results, such as row maxima, into a whole-tensor value such as a scale, and checks its dtype."""
    value = np.asarray(statistic.reduce(partials)).reshape(statistic.shape)
    if value.dtype != statistic.dtype.carrier:
        raise TypeError(f"{type(statistic).__name__} promised {statistic.dtype} and gave {value.dtype}")
    return value


def finish_stage(stage: Stage, partials: Sequence[ScratchArray], out: ScratchArray) -> Stored:
    """Completes a large intermediate tensor, such as a Hessian, by reducing any partial results into `out`."""
    if isinstance(stage, LargeStatistic):
        stage.reduce_into(partials, out)
        for array in partials:
            array.close()
    return out.stored
