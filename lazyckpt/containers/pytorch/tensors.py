"""Turns the calls that would rebuild a tensor into a node."""

from collections.abc import Callable
from typing import Any, NamedTuple

from lazyckpt.containers.checks import checked_shape, whole_numbers
from lazyckpt.containers.pytorch.unpickle import Call, Global, Persistent
from lazyckpt.errors import RefusedError
from lazyckpt.graph import dtypes
from lazyckpt.graph.dtypes import DType
from lazyckpt.graph.regions import span, whole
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
# How many arguments come before the optional flags.
_ARGUMENT_COUNTS = {f"{_REBUILD}tensor": 4, f"{_REBUILD}tensor_v2": 6, f"{_REBUILD}tensor_v3": 7}


class Storage(NamedTuple):
    key: str
    dtype: DType
    size: int
    """In bytes."""


def rebuilds_tensor(value: Call) -> bool:
    return value.name.startswith((_REBUILD, *_WITH_ATTRIBUTES))


def dtype_of(value: object, what: str) -> DType:
    if isinstance(value, Global) and value.name in _BY_NAME:
        return _BY_NAME[value.name]
    raise _unknown_dtype(value, what)


def storage_of(value: object, what: str) -> Storage:
    key = value.key if isinstance(value, Persistent) else None
    if not isinstance(key, tuple) or len(key) not in (5, 6) or not isinstance(key[2], str):
        raise RefusedError(f"{what} is damaged: it names no storage.")
    if len(key) == 6 and key[5] is not None:
        raise RefusedError(f"{what} is a storage view from before torch 0.4. Load it with torch, and save it again.")
    dtype = _BY_STORAGE.get(key[1].name.rpartition(".")[2]) if isinstance(key[1], Global) else None
    if dtype is None:
        raise _unknown_dtype(key[1], what)
    return Storage(key[2], dtype, whole_numbers(key[4:5], f"The storage of {what}")[0] * dtype.itemsize)


class TensorBuilder:
    """Names that view the same elements get the same node."""

    def __init__(self, find_storage: Callable[[Storage], ByteSource]) -> None:
        self._find_storage = find_storage
        self._sources: dict[str, ByteSource] = {}
        self._built: dict[Any, Stored] = {}

    def build(self, value: object, what: str) -> Stored:
        call = _unwrapped(value, what)
        count = _ARGUMENT_COUNTS[call.name]
        if len(call.arguments) not in (count, count + 1):
            raise RefusedError(f"{what} is damaged: {call.name} has {len(call.arguments)} arguments.")
        if any(call.arguments[count:]):
            raise RefusedError(f"{what} is a negated or conjugated view. Save `tensor.resolve_conj().resolve_neg()`.")
        storage = storage_of(call.arguments[0], what)
        dtype = dtype_of(call.arguments[6], what) if count == 7 else storage.dtype
        (offset,) = whole_numbers(call.arguments[1:2], f"The offset of {what}")
        shape = checked_shape(call.arguments[2], dtype, what)
        strides = whole_numbers(call.arguments[3], f"The strides of {what}")
        if len(strides) != len(shape):
            raise RefusedError(f"{what} is damaged: it has {len(shape)} axes and {len(strides)} strides.")
        strides = tuple(stride if extent > 1 else 0 for stride, extent in zip(strides, shape, strict=True))

        if storage.key not in self._sources:
            self._sources[storage.key] = self._find_storage(storage)
        source = self._sources[storage.key]
        if 0 in shape:
            return Stored(source, 0, shape, dtype)
        if (end := (offset + span(whole(shape), strides)[1]) * dtype.itemsize) > min(source.size, storage.size):
            raise RefusedError(
                f"{what} is damaged: it reaches byte {end} of a storage that has {min(source.size, storage.size)}."
            )
        node = Stored(source, offset * dtype.itemsize, shape, dtype, strides)
        return self._built.setdefault((storage.key, offset, shape, node.strides, dtype), node)


def _unwrapped(value: object, what: str) -> Call:
    for _ in range(4):
        if not isinstance(value, Call):
            break
        if value.name in _ARGUMENT_COUNTS:
            return value
        arguments = value.arguments
        if value.name in (f"{_REBUILD}parameter", f"{_REBUILD}parameter_with_state") and arguments:
            value = arguments[0]
        elif value.name in _WITH_ATTRIBUTES and len(arguments) == 4 and isinstance(arguments[1], Global):
            function, kind, inner, _ = arguments
            plain = kind in _PLAIN_CLASSES and isinstance(function, Global) and isinstance(inner, tuple)
            value = Call(function.name, inner) if plain else Call(kind.name, ())
        else:
            break
    kind = value.name.removeprefix(_REBUILD) if isinstance(value, Call) else "bare storage"
    if kind.endswith(("DTensor", "ShardedTensor")):
        raise RefusedError(
            f"{what} is one rank's part of a sharded tensor. Save the whole with torch.distributed.checkpoint."
        )
    raise RefusedError(
        f"{what} is not a plain tensor with data (found {kind}), and lazyckpt runs no code to rebuild it. "
        "Load the file with torch, and save a state dict of dense tensors."
    )


def _unknown_dtype(value: object, what: str) -> RefusedError:
    name = value.name if isinstance(value, Global) else "no dtype"
    return RefusedError(f"{what} has {name}, which safetensors cannot hold. Convert it with torch, and save it again.")
