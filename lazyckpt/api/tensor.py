"""A tensor that is computed only when its values are asked for."""

import operator
from collections.abc import Hashable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from lazyckpt.engine.materialize import materialize
from lazyckpt.errors import RefusedError
from lazyckpt.graph.arrays import identity_of, node_of
from lazyckpt.graph.node import Node
from lazyckpt.graph.torch_bridge import as_torch
from lazyckpt.graph.views import reshape, sliced
from lazyckpt.hazards import Allow, Hazard, Risk, allowed_risks, give_warnings, refuse_hazards

if TYPE_CHECKING:
    from torch import Tensor


class _BadIndexError(RefusedError, IndexError):
    """The refusal of a bad index. It is also an IndexError, which ends iteration over a sequence."""


class LazyTensor:
    """One tensor of a `Checkpoint`. Indexing gives another lazy tensor, which computes only what it needs."""

    __slots__ = ("_hazards", "_node")

    def __init__(self, node: Node, hazards: Iterable[Hazard] = ()) -> None:
        """Not for direct use: get one as `checkpoint[name]`. `hazards` are reasons its values may be wrong."""
        self._node = node
        self._hazards = tuple(hazard for hazard in hazards if hazard.spoils_values)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._node.shape

    @property
    def ndim(self) -> int:
        return len(self._node.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        """A NumPy dtype; bfloat16 and the FP8 types are ml_dtypes'."""
        return self._node.dtype.numpy

    @property
    def nbytes(self) -> int:
        return self._node.nbytes

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A tensor without axes has no len().")
        return self.shape[0]

    def __bool__(self) -> bool:
        """Always true, as in `if checkpoint.get(name)`. Neither the values nor the length decide."""
        return True

    def __getitem__(self, index: Any) -> "LazyTensor":
        """Slices the tensor lazily, by integers, slices, `...` and `None`, as NumPy does."""
        ranges: list[range] = []
        shape = []
        for item in _expand_index(index, self.shape):
            if item is None:
                shape.append(1)
                continue
            positions = _positions(item, self.shape[len(ranges)])
            ranges.append(positions)
            if isinstance(item, slice):
                shape.append(len(positions))
        return LazyTensor(reshape(sliced(self._node, ranges), shape), self._hazards)

    def numpy(self, *, allow: Allow = None) -> np.ndarray[Any, np.dtype[Any]]:
        """Reads and computes the values, into a new array."""
        return materialize(self._node, self._cleared(allow)).view(self.dtype)

    def torch(self, device: Any = None, *, allow: Allow = None) -> "Tensor":
        """Reads and computes the values, into a new tensor on `device`."""
        tensor: Tensor = as_torch(materialize(self._node, self._cleared(allow)), self._node.dtype)
        return tensor if device is None else tensor.to(device)

    def to_dask(self, *, allow: Allow = None) -> Any:
        """A lazy `dask.array`, whose blocks are computed as slices of this tensor."""
        from lazyckpt.engine.dask_array import as_dask_array

        return as_dask_array(self._node, partial(self._values_at, self._cleared(allow)))

    def __array__(self, dtype: Any = None, *, copy: bool | None = None) -> np.ndarray[Any, np.dtype[Any]]:
        return np.asarray(self.numpy(), dtype)

    def __repr__(self) -> str:
        return f"LazyTensor(shape={self.shape}, dtype={self._node.dtype})"

    def _values_at(self, allowed: frozenset[Risk], index: Any) -> np.ndarray[Any, np.dtype[Any]]:
        return materialize(self[index]._node, allowed).view(self.dtype)

    def _cleared(self, allow: Allow) -> frozenset[Risk]:
        """Refuses to compute values that may be wrong, unless `allow` names the risk. Returns the allowed risks."""
        allowed = allowed_risks(allow)
        if self._hazards:
            give_warnings(refuse_hazards(self._hazards, allowed), stacklevel=3)
        return allowed


def hazards_of(tensors: Mapping[str, Any]) -> tuple[Hazard, ...]:
    """Collects the known reasons why the values of any `LazyTensor` among these tensors may be wrong."""
    lazy = (value for value in tensors.values() if isinstance(value, LazyTensor))
    return tuple(dict.fromkeys(hazard for tensor in lazy for hazard in tensor._hazards))


def nodes_of(tensors: Mapping[str, Any], step: str) -> dict[str, Node]:
    """Wraps the user's arrays and lazy tensors as nodes of the lazy graph. One array under two names gives one."""
    if not isinstance(tensors, Mapping):
        raise RefusedError(f"{step}: expected a mapping from names to tensors, found {type(tensors).__name__}.")
    nodes = {}
    known: dict[Hashable, Node] = {}
    # The list keeps each array alive, so that no later one takes its place in memory.
    for name, value in list(tensors.items()):
        if isinstance(value, LazyTensor):
            nodes[name] = value._node
        else:
            nodes[name] = known.setdefault(identity_of(value), node_of(name, value))
    return nodes


def _expand_index(index: Any, shape: tuple[int, ...]) -> list[Any]:
    """The items of an index, with a full slice for each axis that `...` or the end leaves out."""
    items = list(index) if isinstance(index, tuple) else [index]
    ellipses = [position for position, item in enumerate(items) if item is ...]
    named_axes = sum(item is not None and item is not ... for item in items)
    if named_axes > len(shape) or len(ellipses) > 1:
        raise _BadIndexError(f"Too many indices for a tensor of shape {list(shape)}.")
    gap = ellipses[0] if ellipses else len(items)
    items[gap : gap + 1] = [slice(None)] * (len(shape) - named_axes)
    return items


def _positions(item: Any, extent: int) -> range:
    """The positions that an integer or a slice picks along an axis."""
    try:
        if isinstance(item, slice):
            return _without_needless_step(range(extent)[item])
        if not isinstance(item, bool):
            position = range(extent)[operator.index(item)]
            return range(position, position + 1)
    except IndexError:
        raise _BadIndexError(f"Index {item} is out of range for an axis of {extent}.") from None
    except (TypeError, ValueError):
        pass
    raise _BadIndexError(f"Expected an integer or a slice as an index, found {item!r}. For more, call .numpy() first.")


def _without_needless_step(picked: range) -> range:
    """Turns a range of at most one position into a forward range, which is cheaper to read."""
    if len(picked) > 1:
        return picked
    start = max(picked.start, 0)
    return range(start, start + len(picked))
