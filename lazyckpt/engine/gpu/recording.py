"""Records a chunk as work for a GPU: reads its inputs into pinned memory, and queues its copies and kernels."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from lazyckpt.engine.gpu.backend import Stream, Tensor
from lazyckpt.graph.device import Array, Device, HostArray, Observer
from lazyckpt.graph.dtypes import FLOAT16, FLOAT32, INT32, DType
from lazyckpt.graph.evaluate import Computed, evaluate
from lazyckpt.graph.node import Joint, Node, Precomputed, Producer
from lazyckpt.graph.regions import Region, Shape, extents
from lazyckpt.graph.stored import Stored

_ALIGNMENT = 64
# torch has few kernels for the wider unsigned types, so copies go by size alone.
_SAME_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Smaller whole numbers choose a kernel's variant; larger ones are positions and seeds.
_LARGEST_SWITCH = 256


class DoesNotFitError(Exception):
    """Raised when a chunk does not fit in its thread's GPU buffer, so that the CPU computes it instead."""


class Slot:
    """One thread's staging buffer: pinned host memory, and an equal GPU buffer with arrays at the same offsets.

    Inputs are allocated from its start, so that one copy uploads them all. Kernel outputs are allocated from its end.
    """

    def __init__(self, pinned: Tensor, device: Tensor) -> None:
        self.pinned = pinned
        self.device = device
        self.size = len(device)
        self.host: HostArray = pinned.numpy()

    def array(self, start: int, shape: Shape, carrier: np.dtype[Any]) -> Tensor:
        stop = start + math.prod(shape) * carrier.itemsize
        return self.device[start:stop].view(getattr(torch, carrier.name)).view(shape)

    def offset(self, array: Tensor) -> int:
        start: int = array.data_ptr() - self.device.data_ptr() if array.numel() else 0
        # Reshaping a strided view makes torch copy it there and then, before its values exist.
        if not 0 <= start < self.size:
            raise DoesNotFitError
        return start


class Recording(Device):
    """The copies and kernel launches that compute one chunk of a tensor on a GPU, queued to be run later on streams."""

    def __init__(self, slot: Slot, producer: Producer, region: Region, precomputed: Mapping[Precomputed, Any]) -> None:
        self._slot = slot
        self._precomputed = precomputed
        self._bottom = 0
        self._top = slot.size
        self._steps: list[Callable[[Stream], None]] = []
        self._wanted: list[slice] = []
        self.watched: list[tuple[HostArray, Observer]] = []
        self.calls: list[Hashable] = []
        """The name and argument signature of each kernel call, in order."""
        self._computed: Computed = {}
        self.intermediates: dict[Any, tuple[HostArray, DType]] = {}
        """Each kernel's result by producer and region, once `fetch_intermediates` has asked for them."""

        result = evaluate(producer, region, self, self._computed)
        if isinstance(producer, Joint):
            outputs = list(zip(result, [output.dtype for output in producer.outputs], strict=True))
        else:
            assert isinstance(producer, Node)
            outputs = [(result, producer.dtype)]
        self.results = [self._fetch(array) for array, _ in outputs]
        # Every NaN becomes the same bfloat16. In these types, its bits depend on the processor.
        self._nan_flags = [self._find_nan(array) for array, dtype in outputs if dtype in (FLOAT16, FLOAT32)]

    @property
    def holds_nan(self) -> bool:
        return any(flag[0] for flag in self._nan_flags)

    def fetch_intermediates(self) -> None:
        """Queues the download of every kernel's intermediate result too, so that each can be checked against the CPU.

        Checking only the final result could miss an earlier kernel's error, which rounding hides in some chunks.
        """
        for (producer, region), array in self._computed.items():
            if isinstance(producer, Node) and producer.kernels:
                self.intermediates[producer, region] = self._fetch(array), producer.dtype

    def upload_on(self, stream: Stream) -> None:
        if self._bottom:
            stream.copy(self._slot.device[: self._bottom], self._slot.pinned[: self._bottom])

    def compute_on(self, stream: Stream) -> None:
        for step in self._steps:
            step(stream)

    def download_on(self, stream: Stream) -> None:
        for stretch in self._wanted:
            stream.copy(self._slot.pinned[stretch], self._slot.device[stretch])

    def run(self, kernel_name: str, /, *arguments: Any) -> None:
        plain = [_as_python(argument) for argument in arguments]
        signature = [self._signature_of(argument, kernel_name) for argument in plain]
        self.calls.append((kernel_name, *signature))
        self._steps.append(lambda stream: stream.launch(kernel_name, plain))

    def _signature_of(self, argument: Any, kernel_name: str) -> Hashable:
        """The properties of a kernel argument that may make Triton compile or run another variant."""
        if isinstance(argument, torch.Tensor):
            if not argument.is_contiguous():
                raise ValueError(f"{kernel_name} takes contiguous arrays only")
            is_aligned = self._slot.offset(argument) % 16 == 0
            return argument.dtype, argument.shape, is_aligned
        if isinstance(argument, int) and argument > _LARGEST_SWITCH:
            return None
        scalar: Hashable = argument
        return scalar

    def empty(self, shape: Shape, dtype: DType) -> Array:
        return self._scratch(shape, dtype.carrier)

    def zeros(self, shape: Shape, dtype: DType) -> Array:
        staged, array = self._input(shape, dtype.carrier)
        staged.fill(0)
        return array

    def copy(self, target: Array, source: Array) -> None:
        if target.dtype != source.dtype:
            raise TypeError(f"cannot copy {source.dtype} into {target.dtype}")
        for side in (target, source):
            self._slot.offset(side)
        bits = _SAME_SIZE[target.element_size()]
        self._steps.append(lambda stream: stream.copy(target.view(bits), source.view(bits)))

    def contiguous(self, array: Array) -> Array:
        return array if array.is_contiguous() else self._duplicate(array)

    def permute(self, array: Array, axes: Sequence[int]) -> Array:
        return self._duplicate(array.permute(*axes))

    def reinterpret(self, array: Array, dtype: DType) -> Array:
        if not array.is_contiguous() or self._slot.offset(array) % dtype.itemsize:
            array = self._duplicate(array)
        last = [extent * array.element_size() // dtype.itemsize for extent in array.shape[-1:]]
        return self._slot.array(self._slot.offset(array), (*array.shape[:-1], *last), dtype.carrier)

    def upload(self, array: HostArray) -> Array:
        staged, uploaded = self._input(array.shape, array.dtype)
        staged[...] = array
        return uploaded

    def read(self, node: Stored, region: Region) -> Array:
        staged, array = self._input(extents(region), node.dtype.carrier)
        node.read_into(region, staged)
        return array

    def watch(self, array: Array, observe: Observer) -> None:
        self.watched.append((self._fetch(array), observe))

    def _find_nan(self, array: Tensor) -> HostArray:
        found = self.zeros((1,), INT32)
        self.run("dense.find_nan", array, found)
        return self._fetch(found)

    def _fetch(self, array: Tensor) -> HostArray:
        """Queues the download of a contiguous array, and returns the host array that will receive it."""
        if not array.is_contiguous():
            raise ValueError("only a contiguous array can be downloaded")
        start = self._slot.offset(array)
        self._wanted.append(slice(start, start + array.nbytes))
        return np.ndarray(tuple(array.shape), _carrier(array), self._slot.host, start)

    def _duplicate(self, array: Tensor) -> Tensor:
        out = self._scratch(tuple(array.shape), _carrier(array))
        self.copy(out, array)
        return out

    def _input(self, shape: Shape, carrier: np.dtype[Any]) -> tuple[HostArray, Tensor]:
        start = self._bottom
        self._bottom += self._room_for(shape, carrier)
        return np.ndarray(shape, carrier, self._slot.host, start), self._slot.array(start, shape, carrier)

    def _scratch(self, shape: Shape, carrier: np.dtype[Any]) -> Tensor:
        self._top -= self._room_for(shape, carrier)
        return self._slot.array(self._top, shape, carrier)

    def _room_for(self, shape: Shape, carrier: np.dtype[Any]) -> int:
        size = math.prod(shape) * carrier.itemsize
        size += -size % _ALIGNMENT
        if size > self._top - self._bottom:
            raise DoesNotFitError
        return size


def _as_python(argument: Any) -> Any:
    return argument.item() if isinstance(argument, np.generic) else argument


def _carrier(array: Tensor) -> np.dtype[Any]:
    return np.dtype(str(array.dtype).removeprefix("torch."))
