"""Any region of any stack of views equals NumPy's, whatever the chunk size."""

import math
import pickle
from dataclasses import replace

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from lazyckpt.api.tensor import LazyTensor
from lazyckpt.engine.budget import Limits
from lazyckpt.engine.compute import Computation
from lazyckpt.engine.materialize import materialize
from lazyckpt.engine.schedule import Task
from lazyckpt.graph import views
from lazyckpt.graph.cast import cast
from lazyckpt.graph.chunking import Chunker
from lazyckpt.graph.dtypes import BFLOAT16, FLOAT32, FLOAT64, INT32, UINT8
from lazyckpt.graph.node import Statistic
from lazyckpt.graph.passes import collect_into
from lazyckpt.graph.stored import Stored, constant
from lazyckpt.storage.source import MemorySource


def some_range(draw, extent):
    return range(extent)[draw(st.slices(extent))] or range(extent)


def factorised(draw, count):
    shape = []
    for _ in range(draw(st.integers(0, 3))):
        shape.append(draw(st.sampled_from([n for n in range(1, count + 1) if count % n == 0])))
        count //= shape[-1]
    return (*shape, count)


@st.composite
def stacked_views(draw):
    shape = tuple(draw(st.lists(st.integers(1, 6), min_size=1, max_size=4)))
    array = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
    node = constant(array, INT32)
    for step in draw(st.lists(st.sampled_from(["reshape", "slice", "permute", "join", "bytes"]), max_size=5)):
        if step == "reshape":
            array = array.reshape(factorised(draw, array.size))
            node = views.reshape(node, array.shape)
        elif step == "slice":
            ranges = [some_range(draw, extent) for extent in array.shape]
            array, node = array[np.ix_(*ranges)], views.sliced(node, ranges)
        elif step == "permute":
            axes = draw(st.permutations(range(array.ndim)))
            array, node = array.transpose(axes), views.permute(node, axes)
        elif step == "join":
            axis = draw(st.integers(0, array.ndim - 1))
            array, node = (
                np.concatenate([array, -array], axis),
                views.concatenate([node, constant(-array, INT32)], axis),
            )
        else:
            node = views.reinterpret(views.reinterpret(node, UINT8), INT32)
    return array, node


@settings(max_examples=400)
@given(stacked_views(), st.data())
def test_any_slice_of_stacked_views_equals_numpy(pair, data):
    array, node = pair
    index = tuple(data.draw(st.slices(extent) | st.integers(-extent, extent - 1)) for extent in array.shape)
    np.testing.assert_array_equal(materialize(pickle.loads(pickle.dumps(node))), array, strict=True)
    np.testing.assert_array_equal(LazyTensor(node)[index].numpy(), np.asarray(array[index]), strict=True)


class Total(Statistic):
    def __init__(self, source):
        self.source, self.shape, self.dtype, self.reductions = source, (1,), FLOAT64, 0

    @property
    def inputs(self):
        return (self.source,)

    def reduce(self, values):
        self.reductions += 1
        return values[0].sum(keepdims=True).reshape(1)


def test_a_statistic_is_reduced_once_before_the_tasks_that_share_it():
    values = np.arange(100_000, dtype=np.float32)
    inner = Total(cast(constant(values, FLOAT32), FLOAT64, "values"))
    outer = Total(views.concatenate([inner, inner], 0))
    results = [np.zeros(1) for _ in range(3)]
    computation = Computation([outer, inner], Limits(threads=4))
    computation.budget = replace(computation.budget, chunker=Chunker(1, 1))

    computation.run(map(Task, [outer, inner, outer], map(collect_into, results)))

    total = values.sum(dtype=np.float64)
    assert [result[0] for result in results] == [2 * total, total, 2 * total]
    assert inner.reductions == outer.reductions == 1


def test_a_large_transpose_gets_chunks_that_share_their_reads():
    stored = Stored(MemorySource(b""), 0, (8192, 14336), BFLOAT16)
    tiling = Chunker(4 << 20, 50 << 20).tiling(views.transpose(stored))
    assert tiling.memory <= 50 << 20
    assert tiling.tile[0] >= 1024
    assert Chunker(4 << 20, 50 << 20).tiling(cast(stored, FLOAT32, "")).memory <= 4 << 20
