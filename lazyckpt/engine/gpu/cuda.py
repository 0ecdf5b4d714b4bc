"""The backend on torch's CUDA interface, which ROCm builds offer too."""

import contextlib
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from lazyckpt.engine.gpu.backend import Event, Gpu, Stream, Tensor, UnusableError
from lazyckpt_kernels.gpu import kernel

_OLDEST_TORCH = (2, 11)
_OLDEST_TRITON = (3, 6)
_OLDEST_CAPABILITY = (8, 0)
# The assembler in Triton 3.6 fuses Blackwell's paired multiplies and adds, whatever the PTX asks for.
_BLACKWELL = 10
_OLDEST_TRITON_ON_BLACKWELL = (3, 7)


def visible_gpus(indexes: Sequence[int] | None) -> list[Gpu]:
    """Opens the GPUs of these indexes, or else all. They can run a model, but perhaps not the kernels."""
    if not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        raise UnusableError(f"torch {torch.__version__} was built without GPU support")
    # torch reports a broken or outdated driver only in a warning.
    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not count:
        raise UnusableError("torch finds no GPU" + "".join(f" ({item.message})" for item in complaints[:1]))
    for index in indexes or ():
        if index >= count:
            raise UnusableError(f"there is no cuda:{index}; the last GPU is cuda:{count - 1}")
    return [_CudaGpu(index, torch.cuda.get_device_properties(index).name) for index in indexes or range(count)]


def open_gpus(indexes: Sequence[int] | None) -> list[Gpu]:
    """Opens the GPUs of these indexes, or else all that can run the kernels."""
    import triton

    for library, oldest in ((torch, _OLDEST_TORCH), (triton, _OLDEST_TRITON)):
        if _version(library) < oldest:
            raise UnusableError(f"{library.__name__} {library.__version__} is older than {oldest[0]}.{oldest[1]}")
    visible = visible_gpus(indexes)
    if triton.knobs.runtime.interpret:
        raise UnusableError("TRITON_INTERPRET is set")
    gpus = []
    obstacles = []
    for gpu in visible:
        found = torch.cuda.get_device_properties(gpu.device.index)
        if (found.major, found.minor) < _OLDEST_CAPABILITY:
            obstacles.append(f"{gpu.label} ({gpu.model}) has compute capability {found.major}.{found.minor}, not 8.0")
        elif found.major >= _BLACKWELL and not torch.version.hip and _version(triton) < _OLDEST_TRITON_ON_BLACKWELL:
            obstacles.append(f"{gpu.label} ({gpu.model}) needs Triton 3.7 or later to round as the CPU does")
        else:
            gpus.append(gpu)
    if obstacles and (indexes or not gpus):
        raise UnusableError(obstacles[0])
    return gpus


def _version(library: Any) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", library.__version__)[:2]))


@contextlib.contextmanager
def _using(index: int) -> Iterator[None]:
    """Makes a GPU this thread's current one, which is where Triton launches."""
    try:
        with torch.cuda.device(index):
            yield
    except RuntimeError as error:
        # torch's allocator, the runtime and Triton's loader each raise another class, with these words.
        if "out of memory" in str(error):
            raise MemoryError(str(error)) from error
        raise


class _CudaGpu(Gpu):
    def __init__(self, index: int, model: str) -> None:
        self._index = index
        self.label = f"cuda:{index}"
        self.model = model
        self.device = torch.device(self.label)

    def free_bytes(self) -> int:
        with _using(self._index):
            return torch.cuda.mem_get_info(self._index)[0]

    def allocate(self, size: int) -> Tensor:
        with _using(self._index):
            memory = torch.empty(size, dtype=torch.uint8, device=self.label)
            # torch may hand out a block that the caller's own stream has freed but is still working on.
            torch.cuda.current_stream(self._index).synchronize()
        return memory

    def pin(self, size: int) -> Tensor:
        with _using(self._index):
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def stream(self) -> Stream:
        with _using(self._index):
            return _CudaStream(self._index)

    @contextlib.contextmanager
    def running_model(self, cap: int | None) -> Iterator[None]:
        index = self._index
        earlier = torch.cuda.get_per_process_memory_fraction(index)
        # The batches' threads start on the default stream, whichever the caller is on.
        with torch.cuda.device(index), torch.cuda.stream(torch.cuda.default_stream(index)):
            if cap is not None:
                torch.cuda.empty_cache()  # Or the run could take the cached blocks on top of its cap.
                _, total = torch.cuda.mem_get_info(index)
                share = (torch.cuda.memory_reserved(index) + cap) / total
                torch.cuda.set_per_process_memory_fraction(min(earlier, share), index)
            try:
                yield
            finally:
                torch.cuda.set_per_process_memory_fraction(earlier, index)


class _CudaStream(Stream):
    def __init__(self, index: int) -> None:
        self._index = index
        self._stream = torch.cuda.Stream(index)  # type: ignore[no-untyped-call]

    def copy(self, target: Tensor, source: Tensor) -> None:
        with _using(self._index), torch.cuda.stream(self._stream):
            target.copy_(source, non_blocking=True)

    def launch(self, kernel_name: str, arguments: Sequence[Any]) -> None:
        with _using(self._index), torch.cuda.stream(self._stream):
            kernel(kernel_name)(*arguments)

    def record(self) -> Event:
        with _using(self._index):
            # Blocking, so that a waiting thread sleeps and leaves its core to those that read and write.
            event = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
            event.record(self._stream)
        return event

    def wait(self, event: Any) -> None:
        with _using(self._index):
            self._stream.wait_event(event)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        with torch.cuda.device(self._index), torch.cuda.stream(self._stream):
            yield
