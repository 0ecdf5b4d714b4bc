"""The interface of a GPU, which `cuda` implements, and so does the tests' simulated device."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeAlias

Tensor: TypeAlias = Any


class UnusableError(Exception):
    """Says why no GPU can run a job, in a clause that fits into the plan or into an error."""


class Event(Protocol):
    def synchronize(self) -> None:
        """Blocks this thread until the work before the event has finished."""


class Stream(ABC):
    """A CUDA stream. Its calls return at once, and only events order it against other streams and the host."""

    @abstractmethod
    def copy(self, target: Tensor, source: Tensor) -> None:
        """Queues a copy between tensors of equal shape and type. A side on the host is pinned and contiguous."""

    @abstractmethod
    def launch(self, kernel_name: str, arguments: Sequence[Any]) -> None: ...

    @abstractmethod
    def record(self) -> Event:
        """Records a CUDA event that completes once all work queued so far on this stream has."""

    @abstractmethod
    def wait(self, event: Event) -> None:
        """Makes all later work on this stream wait until the event has completed."""

    @abstractmethod
    def current(self) -> AbstractContextManager[None]:
        """A context in which this thread's torch operations are queued on this stream."""


class Gpu(ABC):
    """One GPU. Any call, its streams' included, raises MemoryError when memory runs out."""

    label: str
    """The GPU as the user names it, such as `cuda:0`."""
    model: str
    device: Any
    """The GPU as a `torch.device`."""

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def allocate(self, size: int) -> Tensor:
        """Allocates bytes on the device, which no earlier work still touches."""

    @abstractmethod
    def pin(self, size: int) -> Tensor:
        """Allocates page-locked bytes on the host, which every GPU can reach."""

    @abstractmethod
    def stream(self) -> Stream: ...

    @abstractmethod
    def running_model(self, cap: int | None) -> AbstractContextManager[None]:
        """A context in which torch works on the GPU's default stream, and takes at most `cap` more bytes of it."""
