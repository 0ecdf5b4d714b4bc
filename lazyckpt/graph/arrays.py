"""The caller's own arrays as leaves of the graph. They are read a region at a time, and never copied whole."""

import math
import sys
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from lazyckpt.errors import RefusedError
from lazyckpt.graph.device import Array, Device, HostArray
from lazyckpt.graph.dtypes import DType, find_dtype
from lazyckpt.graph.node import Node, Producer
from lazyckpt.graph.regions import Region, Shape, extents, whole, within
from lazyckpt.graph.torch_bridge import from_torch


class _Given(Node):
    """A NumPy array as a lazy tensor. Subclasses fetch the values of other libraries' arrays."""

    __slots__ = ("array", "name")
    host_only = True

    def __init__(self, name: str, array: Any, dtype: DType) -> None:
        self.name = name
        self.array = array
        self.shape = tuple(array.shape)
        self.dtype = dtype

    @property
    def inputs(self) -> Sequence[Producer]:
        return ()

    def scratch(self, region: Region) -> int:
        return 2 * super().scratch(region)  # Fetching may make a copy of its own.

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        if device.is_warm_up:
            return device.zeros(extents(region), self.dtype)
        out = device.empty(extents(region), self.dtype)
        device.copy(out, self.fetch((*within(region, whole(self.shape)), ...)))
        return out

    def fetch(self, index: tuple[Any, ...]) -> HostArray:
        """Reads a slice of the user's array into NumPy, with narrow floats viewed as integers."""
        return _carried(self.array[index], self.dtype)


class _TorchTensor(_Given):
    __slots__ = ()

    def fetch(self, index: tuple[Any, ...]) -> HostArray:
        return from_torch(self.array[index], self.dtype)


class _DaskArray(_Given):
    """A Dask array as a lazy tensor. It is read in whole Dask blocks, each computed by one thread."""

    __slots__ = ()

    @property
    def grain(self) -> Shape:
        return tuple([max(1, extent) for extent in self.array.chunksize])

    @property
    def variant(self) -> Hashable:
        return self._blocks_at_once

    @property
    def _blocks_at_once(self) -> int:
        """How many Dask blocks one chunk may touch: two along each axis on which they are uneven."""
        axes = zip(self.array.chunks, self.grain, strict=True)
        return 1 << sum(any(size != step for size in sizes[:-1]) for sizes, step in axes)

    def scratch(self, region: Region) -> int:
        block = math.prod(self.grain) * self.dtype.itemsize
        return super().scratch(region) * 3 // 2 + self._blocks_at_once * block

    def fetch(self, index: tuple[Any, ...]) -> HostArray:
        piece = self.array[index]
        values = np.asarray(piece.compute(scheduler="synchronous"))
        if values.shape != piece.shape or values.dtype.name != piece.dtype.name:
            raise RefusedError(
                f"{self.name}: the Dask array promised {piece.dtype}{list(piece.shape)}, "
                f"and gave {values.dtype}{list(values.shape)}."
            )
        return _carried(values, self.dtype)


def _carried(values: Any, dtype: DType) -> HostArray:
    return np.asarray(values, values.dtype.newbyteorder("=") if not values.dtype.isnative else None).view(dtype.carrier)


def identity_of(array: Any) -> Hashable:
    """A key that is equal for torch tensors that are identical views of the same memory, such as tied weights."""
    if _is_instance(array, "torch", "Tensor") and _obstacle(array) is None and array.numel():
        return array.device, array.data_ptr(), array.dtype, array.shape, array.stride(), array.is_conj(), array.is_neg()
    return id(array)


def node_of(name: str, array: Any) -> Node:
    """Wraps a torch, NumPy or Dask array as a lazy tensor, without copying it. `name` is for error messages."""
    kind: type[_Given]
    if _is_instance(array, "torch", "Tensor"):
        if obstacle := _obstacle(array):
            raise RefusedError(f"{name} is {obstacle}, so its values cannot be read. Give a plain tensor.")
        kind = _TorchTensor
        array = array.detach()
        dtype = find_dtype(array.dtype)
    elif isinstance(array, np.ndarray | np.generic) and not isinstance(array, np.ma.MaskedArray):
        kind = _Given
        array = np.asarray(array)
        dtype = find_dtype(array.dtype.name)
    elif _is_instance(array, "dask.array", "Array"):
        if any(map(math.isnan, array.shape)):
            raise RefusedError(f"{name} is a Dask array of unknown shape. Call compute_chunk_sizes() on it first.")
        kind = _DaskArray
        dtype = find_dtype(array.dtype.name)
    else:
        raise RefusedError(
            f"{name}: expected a torch, NumPy or Dask array, or a LazyTensor, found {type(array).__name__}."
        )
    if dtype is None:
        raise RefusedError(f"{name} is of {array.dtype}, which safetensors cannot hold.")
    return kind(name, array, dtype)


def _is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` for a class of an optional library, without importing that library."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def _obstacle(tensor: Any) -> str | None:
    torch = sys.modules["torch"]
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter, torch.nn.Buffer):
        return f"a {type(tensor).__name__}"
    if tensor.is_meta:
        return "on the meta device"
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        return "sparse, nested or in one of torch's own quantized types"
    return None
