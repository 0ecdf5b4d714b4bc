"""Writes a job's files on Dask workers. A task is one file: it can be repeated, and returns only a receipt."""

import contextlib
import os
import pickle
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lazyckpt.containers.layout import OutputFile
from lazyckpt.engine.budget import Limits
from lazyckpt.engine.compute import Computation
from lazyckpt.engine.writing import write_files
from lazyckpt.errors import JobError, LazyCkptError, RefusedError, import_extra
from lazyckpt.graph.evaluate import chain
from lazyckpt.graph.stored import Stored
from lazyckpt.storage.destination import Destination, Receipt
from lazyckpt.storage.file_sink import writing_to
from lazyckpt.storage.source import ByteSource, MemorySource
from lazyckpt.storage.staging import LocalDestination
from lazyckpt.version import __version__

WORKER_WAIT_SECONDS = 60.0
CONNECT_SECONDS = 15.0
_PURPOSE = "Running on a cluster"

# On a worker. A file uses all the cores and the whole memory cap, so each process writes one at a time.
_one_at_a_time = threading.Lock()
_stopped_runs: deque[str] = deque(maxlen=64)


class _Parcel:
    """Arguments that Dask neither searches nor prints: they are large, and may hold a token."""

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
    files: Sequence[OutputFile],
    destination: Destination,
    limits: Limits,
    scheduler: Any,
    finished: Callable[[Receipt], None],
    advance: Callable[[int], None],
) -> None:
    """`scheduler` is a `distributed.Client`, a cluster, or a scheduler's address."""
    distributed = import_extra("distributed", "dask", _PURPOSE)
    limits = replace(limits, whole_process=False)
    run, waiting, news = uuid.uuid4().hex, deque(files), threading.Event()
    running: dict[Any, tuple[OutputFile, str]] = {}
    with _connected(distributed, scheduler) as client, _marker(destination) as marker:
        inspection = _Parcel(destination, marker, _sources(files))
        approved: set[str] = set()
        try:
            while waiting or running:
                workers = _wait_for_workers(client)
                if newcomers := sorted(workers - approved):
                    approved |= _inspect(client, newcomers, inspection)
                for worker in sorted((workers & approved) - {worker for _, worker in running.values()}):
                    if waiting:
                        file = waiting.popleft()
                        future = client.submit(
                            _write_file,
                            _Parcel(file, destination, limits),
                            run,
                            key=f"lazyckpt-{uuid.uuid4().hex}",
                            workers=[worker],
                            allow_other_workers=True,
                        )
                        future.add_done_callback(lambda _: news.set())
                        running[future] = file, worker
                news.wait(1)  # Workers also come and go.
                news.clear()
                for future in [future for future in running if future.done()]:
                    if (receipt := _outcome(distributed, future, running[future][0])) is not None:
                        finished(receipt)
                        advance(running.pop(future)[0].size)
                        future.release()  # Or Dask would write the file again if its worker were lost later.
        finally:
            if running:
                with contextlib.suppress(Exception):
                    client.cancel(list(running))
                    client.run(_stop, run, on_error="ignore")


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


@contextlib.contextmanager
def _marker(destination: Destination) -> Iterator[Path | None]:
    """A file that only a worker which shares the destination's folder can see."""
    if not isinstance(destination, LocalDestination):
        yield None
        return
    marker = destination.scratch / f"{uuid.uuid4().hex}.marker"
    with writing_to(destination.label):
        marker.touch()
    try:
        yield marker
    finally:
        marker.unlink(missing_ok=True)


def _sources(files: Sequence[OutputFile]) -> list[ByteSource]:
    """Every local input, and one file from each remote folder."""
    links = (link for file in files for node in file.nodes() for link in chain(node))
    sources = {link.source for link in links if isinstance(link, Stored) and not isinstance(link.source, MemorySource)}
    return list({os.path.dirname(item.label) if item.remote else item.label: item for item in sources}.values())


def _wait_for_workers(client: Any) -> set[str]:
    deadline = time.monotonic() + WORKER_WAIT_SECONDS
    while not (workers := set(client.nthreads())):
        if time.monotonic() > deadline:
            raise JobError("The Dask cluster has no workers. Start some with `dask worker`, and run the job again.")
        time.sleep(0.25)
    return workers


def _inspect(client: Any, workers: Sequence[str], inspection: _Parcel) -> set[str]:
    """Refuses a worker that cannot do its part, and returns those that can. One that has just died is neither."""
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
    """None if the receipt was lost with its worker, so that Dask is writing the file again."""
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


def _find_fault(inspection: _Parcel, version: str) -> str | None:
    if version != __version__:
        return f"it has lazyckpt {__version__}, and the client has {version}"
    destination, marker, sources = inspection.open()
    if marker and not (os.path.exists(marker) and os.access(marker.parent, os.W_OK)):
        return f"it cannot write to {destination.label}. Use the Hub, or a folder that all share under one path"
    try:
        if not marker:
            destination.check_access()
        for source in sources:
            source.read(0, min(1, source.size))
    except LazyCkptError as error:
        return str(error)
    return None


def _write_file(parcel: _Parcel, run: str) -> Receipt | LazyCkptError:
    """Returns its own errors, since Dask would log a raised one as a crash."""

    def stop_if_asked(count: int) -> None:
        if run in _stopped_runs:
            raise JobError("The job was stopped.")

    receipts: list[Receipt] = []
    with _one_at_a_time:
        try:
            stop_if_asked(0)
            file, destination, limits = parcel.open()
            reserved = destination.demand({file.path: file.size}).memory
            computation = Computation(file.nodes(), limits, reserved, count_compiler=False)
            write_files([file], destination, computation, receipts.append, stop_if_asked)
        except LazyCkptError as error:
            return (RefusedError if isinstance(error, RefusedError) else JobError)(str(error))
    return receipts[0]


def _stop(run: str) -> None:
    """Waits briefly for the file in hand, which could otherwise land in a folder that the client has just cleared."""
    _stopped_runs.append(run)
    if _one_at_a_time.acquire(timeout=1):
        _one_at_a_time.release()
