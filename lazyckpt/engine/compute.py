"""The one entry that computes a set of tensors: for a save, a comparison, an audit or a read."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial

from lazyckpt.engine.budget import Limits, end_planning
from lazyckpt.engine.cache import ResultCache
from lazyckpt.engine.census import ProducerCensus
from lazyckpt.engine.cpu import with_room_to_compile
from lazyckpt.engine.devices import choose_executor
from lazyckpt.engine.progress import Progress, tracking
from lazyckpt.engine.schedule import Schedule, Task
from lazyckpt.engine.thread_pool import ThreadPool
from lazyckpt.engine.work import LIBRARY_BYTES, RunBudget, Work, loaded_library_bytes, pending_works
from lazyckpt.graph.node import Node
from lazyckpt.storage.sizes import KIB

_SMALL_PASS = 256 * KIB


class Computation:
    """Plans and runs the computing of lazy tensors (`nodes`) within `limits`: on which device, and in what chunks.

    Planning reads no weight, and refuses limits that are too tight. `reserved` is memory that the caller needs under
    the cap. With `count_compiler`, the cap must also cover the kernel compiler, if it has to run. Any calibration or
    GPTQ that the tensors depend on runs first, under `work_limits` if given. If `resumable`, its results stay on disk
    for a later process. The `earlier` works are planned and run too, though no tensor reads them.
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
        earlier: Iterable[Work] = (),
    ) -> None:
        self._census = ProducerCensus(nodes)
        self._work_limits = work_limits or limits
        self._resumable = resumable
        works = pending_works([*earlier, *self._census.pending_sources])
        self.work_budgets = {work: RunBudget.settle(work.needs, self._work_limits) for work in works}
        if works:
            reserved += LIBRARY_BYTES - loaded_library_bytes(limits)
        if count_compiler:
            limits = with_room_to_compile(limits, self._census)
        self._executor = choose_executor(self._census, limits, reserved)
        self.budget = self._executor.budget
        self.device = self._executor.device
        self.device_reason = self._executor.reason

    @property
    def download_bytes(self) -> int:
        """The bytes that must be downloaded from remote sources to compute all planned tensors once."""
        chunker = self.budget.chunker
        fetched = sum(kind.count * chunker.tiling(kind.example).download for kind in self._census.kinds)
        return fetched - self._census.reread_bytes + self.work_download_bytes

    @property
    def work_download_bytes(self) -> int:
        """The part of `download_bytes` that calibration and GPTQ take, if those that can share a pass do."""
        passes: list[Work] = []
        total = 0
        for work in self.work_budgets:
            reads = work.further_reads
            if not any(earlier.can_serve(work) for earlier in passes):
                passes.append(work)
                reads += work.reads_in_pass
            total += reads * sum(source.size for source in work.inputs if source.remote)
        return total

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
        end_planning(self._work_limits)
        for work in self.work_budgets:
            work.run(self._work_limits, progress, resumable=self._resumable, among=self.work_budgets)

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
        """Computes tensors chunk by chunk on worker threads, passing each to its task's callback. Raises any failure.

        Tasks must be for the planned tensors (see `producer_of`), and each queue is drawn in order as threads become
        free. A caller with threads of its own passes their `pool`, to have them awaited too. `on_failure` must wake any
        blocked callback. `statistics` caches values such as global scales between runs.
        """
        self.run_works(progress=None)
        pool = pool or ThreadPool()
        schedule = Schedule(queues, self.budget, pool, statistics)
        with closing(schedule):
            pool.run(partial(self._executor.workers, schedule), on_failure)
