"""The one entry that computes a set of tensors: for a save, a comparison, an audit or a read."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial

from lazyckpt.engine.budget import Limits
from lazyckpt.engine.cache import ResultCache
from lazyckpt.engine.census import ProducerCensus
from lazyckpt.engine.cpu import with_room_to_compile
from lazyckpt.engine.devices import choose_executor
from lazyckpt.engine.progress import Progress, tracking
from lazyckpt.engine.schedule import Schedule, Task
from lazyckpt.engine.thread_pool import ThreadPool
from lazyckpt.engine.work import LIBRARY_BYTES, RunBudget, pending_works
from lazyckpt.graph.node import Node
from lazyckpt.storage import watchdog
from lazyckpt.storage.sizes import KIB

_SMALL_PASS = 256 * KIB


class Computation:
    """The plan for computing `nodes` within `limits`: on which device, and in what chunks.

    Making one reads no weight, and refuses limits that are too tight. `reserved` is the memory
    that the caller itself needs under the cap. With `count_compiler`, the cap must also cover the
    process that compiles kernels, if one of them has never been compiled on this machine.

    The works that the nodes read, such as GPTQ, run first, under the same limits unless there are `work_limits`.
    If they are `resumable`, their results outlive the process until `Work.release`.
    """

    def __init__(
        self,
        nodes: Iterable[Node],
        limits: Limits,
        reserved: int = 0,
        *,
        count_compiler: bool = True,
        work_limits: Limits | None = None,
        resumable: bool = False,
    ) -> None:
        self._census = ProducerCensus(nodes)
        self._work_limits = work_limits or limits
        self._resumable = resumable
        works = pending_works(self._census.pending_sources)
        self.work_budgets = {work: RunBudget.settle(work.needs, self._work_limits) for work in works}
        if works:
            reserved += LIBRARY_BYTES
        if count_compiler:
            limits = with_room_to_compile(limits, self._census)
        self._executor = choose_executor(self._census, limits, reserved)
        self.budget = self._executor.budget
        self.device = self._executor.device
        self.device_reason = self._executor.reason

    @property
    def download_bytes(self) -> int:
        """The bytes that computing every node once downloads."""
        chunker = self.budget.chunker
        fetched = sum(kind.count * chunker.tiling(kind.example).download for kind in self._census.kinds)
        return fetched - self._census.reread_bytes

    @property
    def disk_bytes(self) -> int:
        """The most scratch space that computing takes at one time."""
        # One group of weights arrives while the last is read back.
        rereads = 2 * self._census.largest_reread
        if self.budget.stages_on_disk:
            return rereads + self._census.stage_bytes
        return rereads

    @property
    def disk_stages(self) -> dict[str, int]:
        """The name and size of each intermediate tensor that is spilled to disk for lack of memory."""
        if not self.budget.stages_on_disk:
            return {}
        return {stage.name: stage.held_bytes for stage in self._census.stages}

    @property
    def takes_several_queues(self) -> bool:
        """Whether the memory budget allows several output files to be computed at the same time."""
        census = self._census
        has_large_passes = census.stages or census.partial_bytes + census.largest_statistic > _SMALL_PASS
        return not has_large_passes and not census.reread_bytes

    def run_works(self, progress: Progress) -> None:
        """Runs any pending calibration or GPTQ whose results the tensors need. `tracking` and `run` call it."""
        watchdog.stop()
        for work in self.work_budgets:
            work.run(self._work_limits, progress, resumable=self._resumable)

    @contextmanager
    def tracking(
        self, progress: Progress, description: str, total: int, done: int = 0
    ) -> Iterator[Callable[[int], None]]:
        """Runs any pending calibration or GPTQ, then shows a progress bar while the `with` block runs."""
        self.run_works(progress)
        with tracking(progress, description, total, done) as advance:
            yield advance

    def run(
        self,
        *queues: Iterable[Task],
        pool: ThreadPool | None = None,
        on_failure: Callable[[], None] = lambda: None,
        statistics: ResultCache | None = None,
    ) -> None:
        """Computes each task and delivers its chunks, or raises the first failure.

        A task's producer is what `producer_of` gives for one of the planned nodes. A queue's tasks
        are drawn in order, and only as threads become free. A caller that starts threads of its own passes
        their `pool`: the run then waits for them too. `on_failure` must wake whatever a delivery
        may be waiting for. `statistics` carries their values from one run to the next.
        """
        self.run_works(progress=None)
        pool = pool or ThreadPool()
        schedule = Schedule(queues, self.budget, pool, statistics)
        with closing(schedule):
            pool.run(partial(self._executor.workers, schedule), on_failure)
