"""The interface of what computes chunks: the CPU, or GPUs."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from lazyckpt.engine.budget import Budget
from lazyckpt.engine.schedule import Schedule


class Executor(ABC):
    """Computes a schedule's chunks on one kind of device, within a budget."""

    device: str
    """The device as the user names it, such as `cpu` or `cuda:0,1`."""
    reason: str
    """Why this device was chosen, for the plan."""
    budget: Budget

    @abstractmethod
    def workers(self, schedule: Schedule) -> list[Callable[[], None]]:
        """One function for each thread, which computes chunks until the schedule has no more."""
