"""Turns the calls that would rebuild a tensor into a node.

The functions that they name are in https://github.com/pytorch/pytorch/blob/main/torch/_utils.py
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from lazyckpt.containers.checks import checked_shape, whole_numbers
from lazyckpt.containers.pytorch.unpickle import Call, Global, Persistent
from lazyckpt.errors import RefusedError
from lazyckpt.graph import dtypes
from lazyckpt.graph.dtypes import DType
from lazyckpt.graph.regions import Shape, span, whole
from lazyckpt.graph.stored import Stored
from lazyckpt.storage.source import ByteSource

_BY_NAME = {f"torch.{dtype.name}": dtype for dtype in dtypes.BY_CODE.values()}
_BY_STORAGE = {
    "BFloat16Storage": dtypes.BFLOAT16,
    "HalfStorage": dtypes.FLOAT16,
    "FloatStorage": dtypes.FLOAT32,
    "DoubleStorage": dtypes.FLOAT64,
    "BoolStorage": dtypes.BOOL,
    "ByteStorage": dtypes.UINT8,
    "UntypedStorage": dtypes.UINT8,
    "CharStorage": dtypes.INT8,
    "ShortStorage": dtypes.INT16,
    "IntStorage": dtypes.INT32,
    "LongStorage": dtypes.INT64,
    "ComplexFloatStorage": dtypes.COMPLEX64,
}
_REBUILD = "torch._utils._rebuild_"
_WITH_ATTRIBUTES = ("torch._tensor._rebuild_from_type", "torch._tensor._rebuild_from_type_v2")
_PLAIN_CLASSES = (Global("torch.Tensor"), Global("torch.nn.parameter.Parameter"))
_WRAPPING_PARAMETER = (f"{_REBUILD}parameter", f"{_REBUILD}parameter_with_state")
_MOST_WRAPPERS = 3
# How many arguments come before the optional flags.
_ARGUMENT_COUNTS = {f"{_REBUILD}tensor": 4, f"{_REBUILD}tensor_v2": 6, f"{_REBUILD}tensor_v3": 7}


class Storage(NamedTuple):
    """A torch storage as a pickle refers to it: the flat buffer of which tensors are views."""

    key: str
    dtype: DType
    size: int
    """The storage's size in bytes."""


def rebuilds_tensor(value: Call) -> bool:
    return value.name.startswith((_REBUILD, *_WITH_ATTRIBUTES))


def dtype_of(value: object, what: str) -> DType:
    """The dtype that a pickled `torch.dtype` names."""
    if isinstance(value, Global) and value.name in _BY_NAME:
        return _BY_NAME[value.name]
    raise _unknown_dtype(value, what)


def storage_of(value: object, what: str) -> Storage:
    """Parses a pickle's reference to a torch storage: `("storage", class, key, device, elements)`."""
    fields = value.key if isinstance(value, Persistent) else None
    if not isinstance(fields, tuple) or len(fields) not in (5, 6) or not isinstance(fields[2], str):
        raise RefusedError(f"{what} is damaged: it names no storage.")
    _, storage_class, key, _, element_count, *view = fields
    if view and view[0] is not None:
        raise RefusedError(f"{what} is a storage view from before torch 0.4. Load it with torch, and save it again.")
    class_name = storage_class.name if isinstance(storage_class, Global) else ""
    dtype = _BY_STORAGE.get(class_name.rpartition(".")[2])
    if dtype is None:
        raise _unknown_dtype(storage_class, what)
    (element_count,) = whole_numbers([element_count], f"The storage of {what}")
    return Storage(key, dtype, element_count * dtype.itemsize)


class TensorBuilder:
    """Turns one file's unpickled tensors into lazy tensors. Identical views of a storage share one object."""

    def __init__(self, find_storage: Callable[[Storage], ByteSource]) -> None:
        self._find_storage = find_storage
        self._sources: dict[str, ByteSource] = {}
        self._built: dict[Any, Stored] = {}

    def build(self, value: object, what: str) -> Stored:
        """Turns a tensor record from a torch pickle into a lazy tensor over its storage. Refuses any other value."""
        storage, dtype, offset, shape, strides = _view_of(_unwrapped(value, what), what)
        if storage.key not in self._sources:
            self._sources[storage.key] = self._find_storage(storage)
        source = self._sources[storage.key]
        if 0 in shape:
            return Stored(source, 0, shape, dtype)
        _, reach = span(whole(shape), strides)
        end = (offset + reach) * dtype.itemsize
        available = min(source.size, storage.size)
        if end > available:
            raise RefusedError(f"{what} is damaged: it reaches byte {end} of a storage that has {available}.")
        node = Stored(source, offset * dtype.itemsize, shape, dtype, strides)
        return self._built.setdefault((storage.key, offset, shape, node.strides, dtype), node)


def _view_of(call: Call, what: str) -> tuple[Storage, DType, int, Shape, Shape]:
    """Parses a pickled `_rebuild_tensor` call into storage, dtype, offset, shape and strides, counted in elements."""
    arguments = call.arguments
    count = _ARGUMENT_COUNTS[call.name]
    if len(arguments) not in (count, count + 1):
        raise RefusedError(f"{what} is damaged: {call.name} has {len(arguments)} arguments.")
    if any(arguments[count:]):
        raise RefusedError(f"{what} is a negated or conjugated view. Save `tensor.resolve_conj().resolve_neg()`.")
    storage = storage_of(arguments[0], what)
    dtype = dtype_of(arguments[6], what) if count == 7 else storage.dtype
    (offset,) = whole_numbers([arguments[1]], f"The offset of {what}")
    shape = checked_shape(arguments[2], dtype, what)
    strides = whole_numbers(arguments[3], f"The strides of {what}")
    if len(strides) != len(shape):
        raise RefusedError(f"{what} is damaged: it has {len(shape)} axes and {len(strides)} strides.")
    # The stride of an axis of length 1 means nothing, and torch leaves any number there.
    strides = tuple(stride if extent > 1 else 0 for stride, extent in zip(strides, shape, strict=True))
    return storage, dtype, offset, shape, strides


def _unwrapped(value: object, what: str) -> Call:
    """Unwraps a pickled Parameter or tensor with attributes to its `_rebuild_tensor` call. Refuses other values."""
    for _ in range(_MOST_WRAPPERS + 1):
        if not isinstance(value, Call):
            break
        if value.name in _ARGUMENT_COUNTS:
            return value
        arguments = value.arguments
        if value.name in _WRAPPING_PARAMETER and arguments:
            value = arguments[0]
        elif value.name in _WITH_ATTRIBUTES and len(arguments) == 4 and isinstance(arguments[1], Global):
            function, tensor_class, inner_arguments, _attributes = arguments
            if tensor_class in _PLAIN_CLASSES and isinstance(function, Global) and isinstance(inner_arguments, tuple):
                value = Call(function.name, inner_arguments)
            else:
                value = Call(tensor_class.name, ())
        else:
            break
    kind = value.name.removeprefix(_REBUILD) if isinstance(value, Call) else "bare storage"
    if kind.endswith(("DTensor", "ShardedTensor")):
        raise RefusedError(
            f"{what} is one rank's part of a sharded tensor. Open a folder with every rank's file, named as in "
            "model_world_size_2_rank_0.pt, or save the whole with torch.distributed.checkpoint."
        )
    raise RefusedError(
        f"{what} is not a plain tensor with data (found {kind}), and lazyckpt runs no code to rebuild it. "
        "Load the file with torch, and save a state dict of dense tensors."
    )


def _unknown_dtype(value: object, what: str) -> RefusedError:
    name = value.name if isinstance(value, Global) else "no dtype"
    return RefusedError(f"{what} has {name}, which safetensors cannot hold. Convert it with torch, and save it again.")
