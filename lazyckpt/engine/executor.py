"""The interface of what computes chunks: the CPU, or GPUs."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from lazyckpt.engine.budget import Budget
from lazyckpt.engine.schedule import Schedule


class Executor(ABC):
    """The base of the CPU and GPU back ends, whose threads compute tensors chunk by chunk within a memory cap."""

    device: str
    """The device as the user names it, such as `cpu` or `cuda:0,1`."""
    reason: str
    """Why this device was chosen, for the plan."""
    budget: Budget

    @abstractmethod
    def workers(self, schedule: Schedule) -> list[Callable[[], None]]:
        """Returns one function for each worker thread, which computes chunks from the queue until none is left."""
