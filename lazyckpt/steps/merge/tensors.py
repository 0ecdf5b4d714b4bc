"""Builds the lazy tensor that merges one weight of several models, by any method."""

import math
from collections.abc import Sequence

import numpy as np

from lazyckpt.errors import RefusedError
from lazyckpt.graph.cast import cast
from lazyckpt.graph.dtypes import FLOAT32, FLOAT64, KERNEL_FLOATS, DType
from lazyckpt.graph.node import Node
from lazyckpt.graph.rounding import Dither, updated
from lazyckpt.graph.stored import constant
from lazyckpt.graph.views import sliced
from lazyckpt.steps.merge.intermediates import StockByRow, Trimmed, drawn_by_rank
from lazyckpt.steps.merge.nodes import Blend, WeightedDelta, WithDeltas, weighted_sum
from lazyckpt.steps.merge.options import LINEAR, MODEL_STOCK, SLERP, MergeMethod, Sparsifier, TensorOptions
from lazyckpt.steps.merge.statistics import DareMask, RestoringScales, SphericalFactors, StockFactors
from lazyckpt.steps.merge.trimming import cut_of_largest

_NO_WEIGHT = 1e-8  # mergekit does not divide by a smaller sum of weights.


def common_dtype(tensors: Sequence[Node]) -> DType:
    """The narrowest float type that holds the values of all the tensors, as torch promotes them."""
    dtypes = {node.dtype for node in tensors}
    if len(dtypes) == 1:
        return dtypes.pop()
    return FLOAT64 if FLOAT64 in dtypes else FLOAT32


def merged_tensor(
    method: MergeMethod, options: TensorOptions, key: str, tensors: Sequence[Node], dtype: DType, dither: Dither
) -> Node:
    """Merges the models' versions of the weight `key` in float32, and rounds to `dtype`. A base comes last."""
    if len({node.dtype for node in tensors}) > 1 or tensors[0].dtype not in KERNEL_FLOATS:
        tensors = [cast(node, FLOAT32, key) for node in tensors]
    rounded = dtype if dtype in KERNEL_FLOATS else FLOAT32
    *models, base = tensors
    if method is LINEAR:
        node = weighted_sum(key, tensors, options.shares(), rounded, dither)
    elif method is SLERP:
        first, second = tensors
        node = Blend(key, first, second, SphericalFactors(first, second, options.t), rounded, dither)
    elif method is MODEL_STOCK and options.filter_wise and len(base.shape) > 1:
        node = weighted_sum(key, [StockByRow([cast(node, FLOAT32, key) for node in tensors])], [1], rounded, dither)
    elif method is MODEL_STOCK:
        mean = weighted_sum(key, models, [1 / len(models)] * len(models))
        node = Blend(key, mean, base, StockFactors(base, models), rounded, dither)
    elif not models:
        node = weighted_sum(key, [base], [1], rounded, dither)
    else:
        total = math.fsum(options.weights)
        divides = options.normalize and not method.elects and abs(total) >= _NO_WEIGHT
        node = WithDeltas(
            key,
            base,
            _deltas(method, options, key, models, base),
            elects=method.elects,
            averages=options.normalize and method.elects,
            factor=options.lambda_ / total if divides else options.lambda_,
            dtype=rounded,
            dither=dither,
        )
    return updated(cast(node, dtype, key), before=tensors[-1 if method.has_base else 0])


def _deltas(
    method: MergeMethod, options: TensorOptions, key: str, models: Sequence[Node], base: Node
) -> list[WeightedDelta]:
    # With a density of 0 nothing is kept, as if the model were the base.
    deltas = [
        WeightedDelta(values if density else base, weight)
        for values, weight, density in zip(models, options.weights, options.density, strict=True)
    ]
    thinned = {number: density for number, density in enumerate(options.density) if 0 < density < 1}
    if method.sparsifier is not Sparsifier.RANDOM:
        for number in thinned:
            deltas[number] = _thinned(method, options, key, number, models[number], base)
    elif thinned:
        masks = [DareMask.of(options.seed, number, key, density) for number, density in thinned.items()]
        scales = RestoringScales.of_masks(base, [models[number] for number in thinned], masks)
        for place, (number, mask) in enumerate(zip(thinned, masks, strict=True)):
            scale = sliced(scales, [range(place, place + 1)]) if options.rescale else _one()
            deltas[number] = deltas[number]._replace(statistic=scale, mask=mask)
    return deltas


def _thinned(
    method: MergeMethod, options: TensorOptions, key: str, number: int, values: Node, base: Node
) -> WeightedDelta:
    """The delta of the model with this `number`, sparsified by TIES or DELLA, and rescaled if the options say so."""
    weight, density, epsilon = options.weights[number], options.density[number], options.epsilon[number]
    sparse: Node
    if method.sparsifier is Sparsifier.LARGEST:
        cut = cut_of_largest(values, base, max(1, int(density * math.prod(base.shape))))
        if not options.rescale:
            return WeightedDelta(values, weight, cut)
        sparse = Trimmed(values, base, cut)
    elif abs(epsilon) < density and density + abs(epsilon) < 1:
        sparse = drawn_by_rank(values, base, DareMask.of(options.seed, number, key, density), epsilon)
    else:
        raise RefusedError(
            f"epsilon: an element stays with a probability of density ± epsilon, which must lie between 0 and 1. For "
            f"{key} that is {density:g} ± {epsilon:g}. Choose a smaller epsilon."
        )
    scale = RestoringScales.of_sparse(values, base, sparse) if options.rescale else _one()
    return WeightedDelta(sparse, weight, scale, is_sparse=True)


def _one() -> Node:
    return constant(np.ones(1, np.float32), FLOAT32)
