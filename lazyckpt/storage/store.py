"""A store holds the bytes of an output. It knows nothing of the container that they make up."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple, Protocol

from lazyckpt.errors import JobError, RefusedError
from lazyckpt.storage import checksum
from lazyckpt.storage.folder import Folder
from lazyckpt.storage.journal import Journal
from lazyckpt.storage.sink import Receipt, Sink
from lazyckpt.storage.source import ByteSource


class OccupiedError(RefusedError):
    """The destination holds something, and the job may not overwrite it."""


class SupersededError(JobError):
    """The destination's own version of these side files stays, so the output is to be published without them."""

    def __init__(self, paths: Sequence[str], *, is_news: bool = True) -> None:
        super().__init__(paths)
        self.is_news = is_news
        """Whether they were changed while the job ran, and not there before."""
        self.paths = paths


class Ability(enum.Enum):
    """What a container may need of a store."""

    LARGE_FILES = enum.auto()
    """Takes a file in pieces. Without this, a store takes only what `put` is given whole."""
    MANY_FILES = enum.auto()
    """Takes hundreds of thousands of files."""
    IN_PLACE = enum.auto()
    """Lets several sinks write anywhere in an unfinished file, also over earlier writes."""
    AMENDS = enum.auto()
    """Lets a few bytes that were announced be replaced just before their file is finished."""


@dataclass(frozen=True)
class Demand:
    """What a store itself takes from this machine, in bytes."""

    memory: int = 0
    disk: int = 0
    spare: int = 0
    """The part of `memory` that it would do without under a smaller cap."""


class Leftovers(NamedTuple):
    """What an earlier run left in a store, to be read back."""

    finished: Folder
    unfinished: Callable[[str], ByteSource]
    """The file at a path as `Store.reopen` would find it."""


class Contents(Protocol):
    """What staging has to know of an output. A container's `Layout` provides it."""

    @property
    def sizes(self) -> Mapping[str, int]:
        """The size of each file that the job writes, by its path."""

    @property
    def footprint(self) -> Collection[str]:
        """Every file or folder of the store that the job writes, its closing files included."""

    @property
    def placeholders(self) -> Mapping[str, bytes]:
        """Files that tell readers that the output is unfinished, for a store that cannot hide it."""

    @property
    def published_last(self) -> Sequence[str]:
        """The files by which a loader finds the model. Such a store shows them last, in this order."""

    def is_intact(self, receipt: Receipt, leftovers: Leftovers) -> bool:
        """Whether the bytes that a receipt stands for are as they were written."""

    def stored_paths(self, receipt: Receipt) -> Collection[str]:
        """The files or folders of the store in which those bytes lie."""


class Store(ABC):
    """Receives files one by one, and makes them visible all at once.

    A store is made from a `Destination`, which changes nothing. The job asks the questions of
    planning; `Staging` makes the calls from `claim` to `release`, in the order below; containers
    write. A pickled copy can write on another machine, but only the original claims and publishes.
    """

    label: str
    """Names the output in messages. It holds no secret."""
    address: str
    """Names the place however the user spelled it."""
    kept_at: str
    """Where unpublished work waits for a later run, for messages."""
    lacks: ClassVar[Mapping[Ability, str]] = {}
    """For each ability that the store does not have, the refusal of a container that needs it."""
    files_at_once: ClassVar[int] = 1
    """How many files the threads should spread over."""

    # Planning

    def protect(self, sources: Iterable[ByteSource]) -> None:  # noqa: B027
        """Names every file that the job reads, for a store that could replace a remote one."""

    def private_repos(self, inputs: Iterable[str], mentioned: Iterable[str]) -> set[str]:
        """Those of the job's Hub repos that the output must not name, since it will be public and they are not.

        Refuses to publish private `inputs` unasked. Only a store that needs them iterates over either.
        """
        return set()

    def keeps(self, paths: Collection[str]) -> Collection[str]:
        """Those of the output's side files for which the destination has a version of its own that stays."""
        return ()

    def side_files(self, files: Mapping[str, ByteSource], origin: Mapping[str, str]) -> Mapping[str, ByteSource]:
        """The side files as this store wants them."""
        return files

    def scale_to(self, memory: int) -> None:  # noqa: B027
        """Called before `demand` with the job's likely cap, for a store that goes faster with more."""

    def demand(self, sizes: Mapping[str, int]) -> Demand:
        return Demand()

    def pending_disk(self, contents: Contents) -> tuple[Path, int] | None:
        """A folder on the local disk that takes the output, and how many bytes are yet to be written there."""
        return None

    @abstractmethod
    def check(self, inputs: Sequence[Path], contents: Contents) -> None:
        """Refuses a place that cannot be written, that overlaps the local `inputs`, or that has no room."""

    def cautions(self, contents: Contents) -> list[str]:
        """What may stop this output from being stored, where that cannot be known beforehand."""
        return []

    @abstractmethod
    def holds(self, receipts: Sequence[Receipt], contents: Contents) -> str | None:
        """Where these files are published, if they are and are intact. It needs no claim."""

    # Staging

    @abstractmethod
    def claim(self, job: str | None, contents: Contents) -> Journal:
        """Takes the place for this job, and returns its journal as the last run left it."""

    def recover(self, receipts: Sequence[Receipt], contents: Contents) -> str | None:
        """Tidies up after a run that stopped while publishing, and then answers as `holds` does."""
        return self.holds(receipts, contents)

    @abstractmethod
    def surviving(self, receipts: Sequence[Receipt], contents: Contents) -> list[Receipt]:
        """Those of an earlier run's receipts whose bytes the store still holds."""

    def prepare(self, kept: Sequence[Receipt], contents: Contents) -> None:  # noqa: B027
        """Discards all earlier work but `kept`, and refuses if there is no room for the rest."""

    def secure(self, receipt: Receipt) -> None:  # noqa: B027
        """Called with each new receipt, for a store that would in time discard what is not published."""

    @abstractmethod
    def publish(self, receipts: Sequence[Receipt]) -> str:
        """Makes these files the output, and returns where it is.

        It calls the journal's `mark_publishing` just before the step that readers can see.
        """

    @abstractmethod
    def release(self, published: bool, keep_progress: bool) -> None:
        """Gives up the claim, if there is one. Unpublished work is wanted only if `keep_progress`."""

    # Writing

    @abstractmethod
    def create(self, path: str, size: int) -> Sink:
        """A sink for a whole file. Two that write the same path do not disturb each other."""

    def reopen(self, path: str, size: int, in_order: bool = True) -> Sink:
        """A sink whose writes outlast a stop, and that carries on with those of earlier runs.

        A store that cannot do that starts the file again. Writes may come in any order, and not only
        in a roughly rising one, if the store has `Ability.IN_PLACE` and `in_order` is false.
        """
        return self.create(path, size)

    def adopt(self, path: str, source: ByteSource) -> Receipt | None:
        """Copies an unchanged file without moving its bytes through this machine, if that is possible."""
        return None

    def put(self, path: str, data: bytes | memoryview) -> Receipt:
        """Writes a whole file that is already in memory."""
        sink = self.create(path, len(data))
        try:
            sink.write(0, memoryview(data))
            return sink.finish(checksum.crc32(data))
        except BaseException:
            sink.abort()
            raise

    # Clusters

    def leave_mark(self, mark: str) -> None:  # noqa: B027
        """Leaves a sign in the claimed place, for a store whose name may mean another place elsewhere."""

    @abstractmethod
    def check_access(self, mark: str) -> None:
        """On a worker: refuses unless this machine can write to the place that holds `mark`."""


def covers(paths: Collection[str], name: str) -> bool:
    """Whether `name` is one of `paths`, or lies beneath one."""
    while name and name not in paths:
        name = name.rpartition("/")[0]
    return bool(name)
