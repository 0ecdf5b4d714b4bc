"""All that the pipeline asks of a GPU. `cuda` provides it, and so does the tests' simulated device."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

Tensor: TypeAlias = Any


class UnusableError(Exception):
    """Why the GPU cannot take a job, as a clause that fits into the plan or into an error."""


class Event(Protocol):
    def synchronize(self) -> None:
        """Blocks this thread until the work before the event has finished."""


class Stream(ABC):
    """A queue of work. Its calls return at once, and only events order it against other streams and the host."""

    @abstractmethod
    def copy(self, target: Tensor, source: Tensor) -> None:
        """Between equal shapes and types. A side on the host is pinned and contiguous."""

    @abstractmethod
    def launch(self, kernel_name: str, arguments: Sequence[Any]) -> None: ...

    @abstractmethod
    def record(self) -> Event:
        """An event that follows all work queued so far."""

    @abstractmethod
    def wait(self, event: Event) -> None:
        """Holds back all work queued from now on until the event."""


class Gpu(ABC):
    """Any call, its streams' included, raises MemoryError when memory runs out."""

    label: str
    """As the user names it, such as `cuda:0`."""
    model: str

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def allocate(self, size: int) -> Tensor:
        """Bytes on the device, which no earlier work still touches."""

    @abstractmethod
    def pin(self, size: int) -> Tensor:
        """Page-locked bytes on the host, which every GPU can reach."""

    @abstractmethod
    def stream(self) -> Stream: ...
