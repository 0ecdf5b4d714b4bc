"""The one entry that computes a set of tensors: for a save, a comparison, an audit or a read."""

from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial

from lazyckpt.engine.budget import Limits
from lazyckpt.engine.cache import ResultCache
from lazyckpt.engine.census import ProducerCensus
from lazyckpt.engine.cpu import with_room_to_compile
from lazyckpt.engine.devices import choose_executor
from lazyckpt.engine.schedule import Schedule, Task
from lazyckpt.engine.thread_pool import ThreadPool
from lazyckpt.graph.node import Node
from lazyckpt.storage import watchdog
from lazyckpt.storage.sizes import KIB

_SMALL_PASS = 256 * KIB


class Computation:
    """The plan for computing `nodes` within `limits`: on which device, and in what chunks.

    Making one reads no weight, and refuses limits that are too tight. `reserved` is the memory
    that the caller itself needs under the cap. With `count_compiler`, the cap must also cover the
    process that compiles kernels, if one of them has never been compiled on this machine.
    """

    def __init__(
        self, nodes: Iterable[Node], limits: Limits, reserved: int = 0, *, count_compiler: bool = True
    ) -> None:
        self._census = ProducerCensus(nodes)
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
        """The name and size of each stage that goes to disk, since the cap has no room for it."""
        if not self.budget.stages_on_disk:
            return {}
        return {stage.name: stage.held_bytes for stage in self._census.stages}

    @property
    def takes_several_queues(self) -> bool:
        """Whether several files may be computed at once. The budget has room for large passes in only one."""
        census = self._census
        has_large_passes = census.stages or census.partial_bytes + census.largest_statistic > _SMALL_PASS
        return not has_large_passes and not census.reread_bytes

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
        watchdog.stop()
        pool = pool or ThreadPool()
        schedule = Schedule(queues, self.budget, pool, statistics)
        with closing(schedule):
            pool.run(partial(self._executor.workers, schedule), on_failure)
