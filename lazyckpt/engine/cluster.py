"""Writes a job's files on Dask workers. A task is one file: it can be repeated, and returns only a receipt."""

import contextlib
import os
import pickle
import threading
import time
import uuid
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from lazyckpt.containers.layout import OutputFile
from lazyckpt.engine.budget import Limits
from lazyckpt.engine.compute import Computation
from lazyckpt.engine.writing import Delivery, Listener, write_files
from lazyckpt.errors import JobError, LazyCkptError, RefusedError, import_extra
from lazyckpt.graph.evaluate import chain
from lazyckpt.graph.stored import Stored
from lazyckpt.storage import system
from lazyckpt.storage.sink import Receipt
from lazyckpt.storage.source import ByteSource, MemorySource
from lazyckpt.storage.store import Store
from lazyckpt.version import __version__

WORKER_WAIT_SECONDS = 60.0
CONNECT_SECONDS = 15.0
_PURPOSE = "Running on a cluster"

# On a worker. A file uses all the cores and the whole memory cap, so each process writes one at a time.
_one_at_a_time = system.fork_safe_lock()
_stopped_runs: deque[str] = deque(maxlen=64)


class _PickledArguments:
    """Task arguments as opaque bytes, so that Dask neither searches nor prints them. They may hold a token."""

    def __init__(self, *contents: Any) -> None:
        try:
            self._data: bytes = import_extra("cloudpickle", "dask", _PURPOSE).dumps(contents)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise RefusedError(
                f"This job cannot be sent to workers ({error}). A function given to `map` must be picklable."
            ) from error

    def open(self) -> Any:
        return pickle.loads(self._data)


def write_on_cluster(
    files: Sequence[OutputFile], store: Store, limits: Limits, scheduler: Any, listener: Listener
) -> None:
    """Writes each file on a Dask worker. `scheduler` is a client, a cluster, or a scheduler's address."""
    distributed = import_extra("distributed", "dask", _PURPOSE)
    with _connected(distributed, scheduler) as client:
        dispatcher = _Dispatcher(client, files, store, replace(limits, whole_process=False))
        try:
            while dispatcher.has_work:
                dispatcher.hand_out()
                for receipt in dispatcher.collect(distributed):
                    listener.record(receipt)
                    listener.advance(receipt.size)
        finally:
            dispatcher.stop()


class _Assignment(NamedTuple):
    file: OutputFile
    worker: str


class _Dispatcher:
    """Hands each idle Dask worker one output file at a time, after checking its version and file access."""

    def __init__(self, client: Any, files: Sequence[OutputFile], store: Store, limits: Limits) -> None:
        self._client = client
        self._store = store
        self._limits = limits
        self._run = uuid.uuid4().hex
        self._waiting = deque(files)
        self._running: dict[Any, _Assignment] = {}
        """The file and worker of each running task, by its future."""
        self._approved: set[str] = set()
        self._news = threading.Event()
        store.leave_mark(self._run)
        self._inspection = _PickledArguments(store, self._run, _sources(files))

    @property
    def has_work(self) -> bool:
        return bool(self._waiting or self._running)

    def hand_out(self) -> None:
        workers = _wait_for_workers(self._client)
        if newcomers := sorted(workers - self._approved):
            self._approved |= _inspect(self._client, newcomers, self._inspection)
        busy = {assignment.worker for assignment in self._running.values()}
        idle = (workers & self._approved) - busy
        for worker in sorted(idle)[: len(self._waiting)]:
            self._submit(self._waiting.popleft(), worker)

    def collect(self, distributed: Any) -> Iterator[Receipt]:
        """Yields the size and checksum of each file that a Dask worker has finished. Waits at most a second."""
        self._news.wait(1)
        self._news.clear()
        for future in [future for future in self._running if future.done()]:
            receipt = _outcome(distributed, future, self._running[future].file)
            if receipt is not None:
                yield receipt
                del self._running[future]
                future.release()  # Or Dask would write the file again if its worker were lost later.

    def stop(self) -> None:
        if self._running:
            with contextlib.suppress(Exception):
                self._client.cancel(list(self._running))
                self._client.run(_stop, self._run, on_error="ignore")

    def _submit(self, file: OutputFile, worker: str) -> None:
        future = self._client.submit(
            _write_file,
            _PickledArguments(file, self._store, self._limits),
            self._run,
            key=f"lazyckpt-{uuid.uuid4().hex}",
            workers=[worker],
            allow_other_workers=True,
        )
        future.add_done_callback(lambda _: self._news.set())
        self._running[future] = _Assignment(file, worker)


@contextlib.contextmanager
def _connected(distributed: Any, scheduler: Any) -> Iterator[Any]:
    given = isinstance(scheduler, distributed.Client)
    if not (given or (isinstance(scheduler, str) and scheduler) or hasattr(scheduler, "scheduler_address")):
        raise RefusedError(
            f"scheduler: expected a Dask client or an address such as tcp://host:8786, found {scheduler!r}."
        )
    try:
        client = scheduler if given else distributed.Client(scheduler, timeout=CONNECT_SECONDS, set_as_default=False)
    except ValueError as error:
        raise RefusedError(f"scheduler: {scheduler!r} is not an address such as tcp://host:8786 ({error}).") from error
    except (OSError, RuntimeError) as error:
        raise JobError(f"Cannot reach the Dask scheduler at {scheduler}. Start it with `dask scheduler`.") from error
    try:
        if client.status != "running":
            raise RefusedError(f"The Dask client is {client.status}. Connect it, or pass the scheduler's address.")
        yield client
    except OSError as error:
        raise JobError(f"The Dask scheduler was lost ({error}). Run the job again to resume it.") from error
    finally:
        if not given:
            client.close()


def _sources(files: Sequence[OutputFile]) -> list[ByteSource]:
    """Picks input files to test Dask workers' access with: every local file, and one from each remote folder."""
    samples = {}
    for file in files:
        for node in file.nodes():
            for link in chain(node):
                if isinstance(link, Stored) and not isinstance(link.source, MemorySource):
                    source = link.source
                    place = os.path.dirname(source.label) if source.remote else source.label
                    samples[place] = source
    return list(samples.values())


def _wait_for_workers(client: Any) -> set[str]:
    deadline = time.monotonic() + WORKER_WAIT_SECONDS
    while not (workers := set(client.nthreads())):
        if time.monotonic() > deadline:
            raise JobError("The Dask cluster has no workers. Start some with `dask worker`, and run the job again.")
        time.sleep(0.25)
    return workers


def _inspect(client: Any, workers: Sequence[str], inspection: _PickledArguments) -> set[str]:
    """Checks each worker's version and access, and returns those that pass. Refuses a worker that fails."""
    # As tasks, since a call would hold up the worker's heartbeat while it waits for the Hub.
    futures = {
        worker: client.submit(_find_fault, inspection, __version__, workers=[worker], pure=False) for worker in workers
    }
    approved = set()
    for worker, future in futures.items():
        while worker in client.nthreads():
            try:
                fault = future.result(timeout=1)
            except TimeoutError:
                continue
            except Exception as error:
                if worker not in client.nthreads():
                    break
                fault = f"{error!r}. Install the same lazyckpt there"
            if fault:
                raise RefusedError(f"The Dask worker {worker} cannot take part: {fault.rstrip('.')}.")
            approved.add(worker)
            break
        future.cancel()
    return approved


def _outcome(distributed: Any, future: Any, file: OutputFile) -> Receipt | None:
    """The size and checksum of the file that a Dask task wrote. None if its worker was lost and Dask is retrying."""
    try:
        outcome: Receipt | LazyCkptError = future.result(timeout=5)
    except TimeoutError:
        return None
    except distributed.KilledWorker:
        raise JobError(
            f"Several workers died while writing {file.path}. Set max_memory below their memory limit, "
            "and run the job again to resume it."
        ) from None
    except distributed.CancelledError:
        raise JobError(f"The cluster cancelled {file.path}. Run the job again to resume it.") from None
    if isinstance(outcome, LazyCkptError):
        raise outcome
    return outcome


def _find_fault(inspection: _PickledArguments, version: str) -> str | None:
    """On a worker: the reason why it cannot write this job's files, or None."""
    if version != __version__:
        return f"it has lazyckpt {__version__}, and the client has {version}"
    store, mark, sources = inspection.open()
    try:
        store.check_access(mark)
        for source in sources:
            source.read(0, min(1, source.size))
    except LazyCkptError as error:
        return str(error)
    return None


def _write_file(arguments: _PickledArguments, run: str) -> Receipt | LazyCkptError:
    """On a Dask worker: writes one output file. Errors are returned, since Dask logs raised ones as crashes."""

    def stop_if_asked(count: int) -> None:
        if run in _stopped_runs:
            raise JobError("The job was stopped.")

    receipts: list[Receipt] = []
    with _one_at_a_time:
        try:
            stop_if_asked(0)
            file, store, limits = arguments.open()
            reserved = store.needs({file.path: file.size}).memory
            computation = Computation(file.nodes(), limits, reserved, count_compiler=False)
            write_files([Delivery([file], store, Listener(receipts.append, stop_if_asked))], computation)
        except LazyCkptError as error:
            return (RefusedError if isinstance(error, RefusedError) else JobError)(str(error))
    return receipts[0]


def _stop(run: str) -> None:
    """On a worker: cancels a run, and waits briefly so that its current file cannot land after the cleanup."""
    _stopped_runs.append(run)
    if _one_at_a_time.acquire(timeout=1):
        _one_at_a_time.release()
