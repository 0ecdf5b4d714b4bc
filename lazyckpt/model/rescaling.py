"""Takes weights from one scaling of their channels to another: scales them, or undoes that."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from lazyckpt.architectures.names import ending_of
from lazyckpt.errors import RefusedError
from lazyckpt.graph.cast import cast
from lazyckpt.graph.device import Array, Device
from lazyckpt.graph.dtypes import DENSE_FLOATS, FLOAT32, INT8
from lazyckpt.graph.node import Need, Node, Producer
from lazyckpt.graph.regions import Region, extents, whole
from lazyckpt.model.folds import Fold, divided, divided_columns, divided_rows, factors_of
from lazyckpt.model.weights import Dense, Weight

if TYPE_CHECKING:
    from lazyckpt.model.channel_scaling import ChannelScaling


class Rescaling:
    """Converts weights that have the channel scaling `old` to `new`. None stands for the original, unscaled model.

    `weights` are those of the old scaling. A matrix's columns then also make up for how the norm before it is rounded.
    """

    def __init__(
        self, old: "ChannelScaling | None", new: "ChannelScaling | None", weights: Mapping[str, Weight] | None = None
    ) -> None:
        before, after = (scaling.exponents if scaling else {} for scaling in (old, new))
        self._by_rows: dict[str, list[tuple[Fold, Node]]] = {}
        self._by_columns: dict[str, list[tuple[Fold, Node]]] = {}
        for fold in {**before, **after}:
            if before.get(fold) is after.get(fold):
                continue
            exponents = _Difference(after.get(fold), before[fold]) if fold in before else after[fold]
            for name in fold.names:
                (self._by_columns if name in fold.readers else self._by_rows).setdefault(name, []).append(
                    (fold, exponents)
                )
        vectors = (one for one in (weights or {}).values() if len(one.shape) == 1) if self._by_rows else ()
        self._norms = {ending_of(one.name): one.node for one in vectors if isinstance(one, Dense)}

    def __bool__(self) -> bool:
        return bool(self._by_rows)

    def changes(self, name: str) -> bool:
        return bool(self) and (ending_of(name) in self._by_rows or ending_of(name) in self._by_columns)

    def weight(self, name: str, node: Node) -> Node:
        """A whole weight, converted. A matrix that changes is then float32, and a norm or a bias keeps its dtype."""
        return self.columns(name, self.rows(name, node))

    def rows(self, name: str, node: Node) -> Node:
        """Scales a tensor whose first axis is that of the weight `name`, such as LoRA's B."""
        for fold, exponents in self._by_rows.get(ending_of(name), ()):
            is_matrix = len(node.shape) == 2
            _check(name, node, fits=len(node.shape) in (1, 2) and fold.rows.stop <= node.shape[0])
            node = (divided_rows if is_matrix else divided)(node, ending_of(name), fold, exponents)
        return node

    def columns(self, name: str, node: Node) -> Node:
        """Scales a matrix whose columns are those of the weight `name`, such as LoRA's A."""
        for fold, exponents in self._by_columns.get(ending_of(name), ()):
            _check(name, node, fits=node.shape[1:] == (len(fold.rows) * fold.repeats,))
            norms = []
            if norm := self._norms.get(fold.writer):
                _check(fold.writer, norm, fits=fold.rows.stop <= norm.shape[0])
                rounded = divided(norm, fold.writer, fold, exponents)
                norms = [cast(each, FLOAT32, fold.writer) for each in (norm, rounded)]
            node = divided_columns(node, name, _ColumnDivisors(fold, exponents, norms))
        return node


def _check(name: str, node: Node, *, fits: bool) -> None:
    if not fits or node.dtype not in DENSE_FLOATS:
        raise RefusedError(
            f"The record of channel scaling does not fit {name}, which is {node.dtype}{list(node.shape)}. "
            "Is it another model's?"
        )


class _Difference(Node):
    """One vector of exponents less another. None stands for zeros."""

    __slots__ = ("_inputs",)
    host_only = True

    def __init__(self, first: Node | None, second: Node) -> None:
        self._inputs = (second, first) if first else (second,)
        self.shape = second.shape
        self.dtype = INT8

    @property
    def inputs(self) -> Sequence[Producer]:
        return self._inputs

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        out = device.empty(extents(region), INT8)
        np.subtract(arrays[1] if len(arrays) > 1 else 0, arrays[0], out=out)
        return out


class _ColumnDivisors(Node):
    """What each column of a fold's readers is divided by. `norms` is the fold's norm before and after, or nothing."""

    __slots__ = ("_inputs", "fold")
    host_only = True

    def __init__(self, fold: Fold, exponents: Node, norms: Sequence[Node]) -> None:
        self._inputs = (exponents, *norms)
        self.fold = fold
        self.shape = (len(fold.rows) * fold.repeats,)
        self.dtype = FLOAT32

    @property
    def inputs(self) -> Sequence[Producer]:
        return self._inputs

    def needs(self, region: Region) -> Sequence[Need]:
        return [(node, whole(node.shape)) for node in self._inputs]

    def scratch(self, region: Region) -> int:
        return 8 * self.nbytes

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        fold = self.fold
        divisors = factors_of(-arrays[0])
        if len(arrays) > 1:
            before, after = (norm[fold.rows.start : fold.rows.stop] + np.float32(fold.plus_one) for norm in arrays[1:])
            np.divide(after, before, out=divisors, where=(before != 0) & (after != 0) & np.isfinite(before))
        out = device.empty(extents(region), FLOAT32)
        out[...] = divisors[fold.channels[slice(*region[0])]]
        return out
