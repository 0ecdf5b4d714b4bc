"""Runs tasks to their end on whatever computes chunks."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

from lazyckpt.engine.budget import Budget
from lazyckpt.engine.schedule import Schedule, Task
from lazyckpt.errors import JobError

_STOP_SECONDS = 1.0


class Executor(ABC):
    device: str
    reason: str
    """Why this device was chosen, for the plan."""
    budget: Budget

    @abstractmethod
    def workers(self, schedule: Schedule) -> list[Callable[[], None]]:
        """One function for each thread. Each returns once the schedule has no more chunks, or has failed."""

    def run(self, tasks: Iterable[Task]) -> None:
        crew = Crew(Schedule(tasks, self.budget.chunker))
        crew.work(self)


class Crew:
    """The threads of one run. The first error, or Ctrl-C, stops them all."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._running = 0
        self._changed = threading.Condition()

    def start(self, work: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                work()
            except MemoryError as error:
                self._schedule.fail(JobError(f"The machine ran out of memory ({error}). Lower max_memory."))
            except BaseException as error:
                self._schedule.fail(error)
            finally:
                with self._changed:
                    self._running -= 1
                    self._changed.notify_all()

        with self._changed:
            self._running += 1
        # A daemon, so that one stalled on the network cannot hold up an exit.
        threading.Thread(target=guarded, name="lazyckpt", daemon=True).start()

    def work(self, executor: Executor, on_failure: Callable[[], None] = lambda: None) -> None:
        schedule = self._schedule
        try:
            for worker in executor.workers(schedule):
                self.start(worker)
            with self._changed:
                while self._running and not schedule.error:
                    self._changed.wait(0.1)
        except BaseException as error:
            schedule.fail(error)
        if schedule.error:
            on_failure()
            deadline = time.monotonic() + _STOP_SECONDS
            with self._changed:
                self._changed.wait_for(lambda: not self._running, deadline - time.monotonic())
            on_failure()
            raise schedule.error
