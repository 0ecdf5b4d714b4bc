"""The rule that a GPU's kernel is compared with the CPU's on first use, and what follows if it fails."""

import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

import numpy as np

from lazyckpt.errors import JobError
from lazyckpt.graph.device import HostArray


class Proofs:
    """The kernel calls that have given the CPU's bytes in one job.

    A fault ends the job if the GPU was `required`, and otherwise the CPU takes over.
    """

    def __init__(self, *, required: bool) -> None:
        self._required = required
        self._passed: set[Hashable] = set()
        self._proving = threading.Lock()
        self.fault: str | None = None
        """The warning to report, once a GPU has failed."""

    @contextmanager
    def turn(self, calls: Hashable) -> Iterator[bool]:
        """Yields whether this thread has to prove these calls, and then `record` them.

        One thread proves at a time, and any other with unproven calls waits. So Triton compiles each kernel once, and
        only one compiler takes memory.
        """
        if calls not in self._passed:
            with self._proving:
                if calls not in self._passed:
                    yield True
                    return
        yield False

    def record(self, calls: Hashable) -> None:
        self._passed.add(calls)

    def give_up(self, fault: str, cause: Exception | None = None, *, recoverable: bool = False) -> None:
        if isinstance(cause, MemoryError):
            fault += ": it ran out of memory"
        elif cause is not None:
            fault += f" ({type(cause).__name__}: {' '.join(str(cause).split())[-300:]})"
        self.fault = self.fault or f"{fault}. The CPU computed the rest, and the output is unaffected."
        if self._required and not recoverable:
            raise JobError(f"{fault}. Run the job again with device='cpu' (--device cpu), and it resumes.") from cause


def same_bytes(left: HostArray, right: HostArray) -> bool:
    bits = f"u{left.itemsize}"
    return left.dtype == right.dtype and np.array_equal(left.view(bits), right.view(bits))
