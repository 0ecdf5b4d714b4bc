"""A store holds the bytes of an output. It knows nothing of the container that they make up."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple, Protocol, TypeAlias

from lazyckpt.errors import JobError, RefusedError
from lazyckpt.storage.folder import Folder
from lazyckpt.storage.journal import Journal
from lazyckpt.storage.sink import Receipt, Sink, write_whole
from lazyckpt.storage.source import ByteSource

Amendment: TypeAlias = Callable[[Folder], Mapping[str, bytes]]
"""A function that looks at a destination's folder, and gives the small files to write there, by path."""


class OccupiedError(RefusedError):
    """The destination holds something, and the job may not overwrite it."""


class SupersededError(JobError):
    """Raised when the destination's own version of a file, such as a model card, is to be kept over the output's."""

    def __init__(self, paths: Sequence[str], *, is_news: bool = True) -> None:
        super().__init__(paths)
        self.is_news = is_news
        """Whether someone changed the files while the job ran, as opposed to before it."""
        self.paths = paths


class Ability(enum.Enum):
    """A feature of a destination, such as in-place writes, that some output formats require."""

    MANY_FILES = enum.auto()
    """The store takes hundreds of thousands of files."""
    IN_PLACE = enum.auto()
    """Several sinks may write anywhere in an unfinished file, also over earlier writes."""
    AMENDS = enum.auto()
    """A few announced bytes, such as a checksum, may be overwritten just before their file is finished."""


@dataclass(frozen=True)
class StoreNeeds:
    """The memory and disk that a store itself uses on this machine, in bytes."""

    memory: int = 0
    disk: int = 0
    spare: int = 0
    """The part of `memory` that the store would do without under a smaller cap."""


class Leftovers(NamedTuple):
    """The finished and unfinished files that an earlier run left in a store, to be read back."""

    finished: Callable[[str], ByteSource]
    """Opens the finished file at a path."""
    unfinished: Callable[[str], ByteSource]
    """Opens the partly written file at a path, as `Store.reopen` would find it."""
    names: Sequence[str] = ()
    """The sorted paths in an output folder."""


class Contents(Protocol):
    """What a destination needs to know of the planned output: its files' paths and sizes, and how to check them."""

    @property
    def sizes(self) -> Mapping[str, int]:
        """The size of each file that the job writes, by its path."""

    @property
    def footprint(self) -> Collection[str]:
        """Every path that the job writes at the destination, including the files written last, such as a manifest."""

    @property
    def placeholders(self) -> Mapping[str, bytes]:
        """Files that mark the output as unfinished, for destinations where partial output is visible."""

    @property
    def published_last(self) -> Sequence[str]:
        """The files by which a loader finds the model, which a store without atomic rename writes last."""

    @property
    def editable(self) -> Collection[str]:
        """The files, such as a model card, that may change later and leave the output intact."""

    def is_intact(self, receipt: Receipt, leftovers: Leftovers) -> bool:
        """Whether an output file or byte range that an interrupted run wrote still matches its recorded checksum."""

    def stored_paths(self, receipt: Receipt) -> Collection[str]:
        """The paths at the destination that hold an already written piece of output, to be kept when resuming."""


class Store(ABC):
    """An output's destination (disk, URL or Hub), which receives files one by one and publishes them together.

    Creating one changes nothing at the destination. The methods are listed in the order in which a job calls them. A
    pickled copy can write files on another machine, but only the original locks the destination and publishes.
    """

    label: str
    """Names the output in messages. It holds no secret."""
    address: str
    """The destination in canonical form, the same however the user spelled it."""
    kept_at: str
    """Where unpublished work waits for a later run, for messages."""
    lacks: ClassVar[Mapping[Ability, str]] = {}
    """For each ability that the store does not have, the refusal of a container that needs it."""
    files_at_once: ClassVar[int] = 1
    """How many files the threads should spread over."""
    reclaimable_disk = 0
    """The bytes on a local destination's disk that the job can free while it writes, and so count as room."""

    # Planning

    def has_unfinished_work(self) -> bool:
        """Whether a run has left unpublished work at `kept_at`. False where finding out would take a request."""
        return False

    def protect_inputs(self, sources: Iterable[ByteSource]) -> None:  # noqa: B027
        """Tells the store which files the job reads, so that it can refuse to overwrite a remote one."""

    def private_repos(self, inputs: Iterable[str], mentioned: Iterable[str]) -> set[str]:
        """The private Hub repos among `inputs` and `mentioned` whose names must be kept out of a public output.

        Refuses to publish a model made from private `inputs` unless the user asked for a public repo.
        """
        return set()

    def keeps(self, paths: Collection[str]) -> Collection[str]:
        """Those of `paths`, such as README.md or LICENSE, that the destination already has and will not replace."""
        return ()

    def side_files(
        self, files: Mapping[str, ByteSource], origin: Mapping[str, str], *, has_new_card: bool
    ) -> Mapping[str, ByteSource]:
        """Adapts the non-weight files for this destination. For the Hub, it sets `base_model` in a copied card."""
        return files

    def publish_with(self, amendment: Amendment) -> None:  # noqa: B027
        """On the Hub, has the commit of a single-file output also write small files into the folder around it."""

    def scale_to(self, memory: int) -> None:  # noqa: B027
        """Sizes the store's buffers and connections for a memory cap, or with 0 to the least. `needs` follows it."""

    def needs(self, sizes: Mapping[str, int]) -> StoreNeeds:
        """The memory and disk that the store uses to write files of these sizes."""
        return StoreNeeds()

    def pending_disk(self, contents: Contents) -> tuple[Path, int] | None:
        """The local folder that the output goes to, and the bytes still to be written there. None if it is remote."""
        return None

    @abstractmethod
    def check(self, inputs: Sequence[Path], contents: Contents) -> None:
        """Refuses a destination that cannot be written, that overlaps the local `inputs`, or that has no room."""

    def warnings(self, contents: Contents) -> list[str]:
        """Warnings of what may stop the output from being stored, such as a quota that cannot be checked."""
        return []

    @abstractmethod
    def holds(self, receipts: Sequence[Receipt], contents: Contents) -> str | None:
        """Checks that the destination already has all these output files, intact. Returns its path or URL, or None."""

    # Staging

    @abstractmethod
    def claim(self, job: str | None, contents: Contents) -> Journal:
        """Locks the destination against other jobs, and returns the resume journal that an earlier run left there."""

    def recover(self, receipts: Sequence[Receipt], contents: Contents) -> str | None:
        """Cleans up after a run that stopped while publishing. Returns the output's location if it is complete."""
        return self.holds(receipts, contents)

    @abstractmethod
    def surviving(self, receipts: Sequence[Receipt], contents: Contents) -> list[Receipt]:
        """Picks, of the files and byte ranges that an interrupted run wrote, those still intact at the destination."""

    def prepare(self, kept: Sequence[Receipt], contents: Contents) -> None:  # noqa: B027
        """Deletes an earlier run's partial output except `kept`, and refuses if the rest of the output will not fit."""

    def preserve(self, receipt: Receipt) -> None:  # noqa: B027
        """Keeps a newly uploaded file from expiring, where unpublished uploads are deleted in time, as on the Hub."""

    @abstractmethod
    def publish(self, receipts: Sequence[Receipt]) -> str:
        """Makes the written files visible at the destination, as by a rename or a commit. Returns its path or URL.

        Just before that, it notes in the resume journal that publishing has begun.
        """

    @abstractmethod
    def release(self, *, published: bool, keep_progress: bool) -> None:
        """Unlocks the destination. Unpublished files are kept for a later resume only if `keep_progress`."""

    # Writing

    @abstractmethod
    def create(self, path: str, size: int) -> Sink:
        """Opens an output file for writing from its start. Two writers of the same path do not disturb each other."""

    def reopen(self, path: str, size: int, *, in_order: bool = True) -> Sink:
        """Opens an output file for writing, and keeps the byte ranges that an interrupted run already wrote to it.

        A destination that cannot resume starts the file again. With `in_order=False`, which needs `Ability.IN_PLACE`,
        writes may come at any offsets, and not only at roughly rising ones.
        """
        return self.create(path, size)

    def copy_on_server(self, path: str, source: ByteSource) -> Receipt | None:
        """Copies an unchanged file without moving its bytes through this machine, if that is possible."""
        return None

    def put(self, path: str, data: bytes | memoryview) -> Receipt:
        """Writes a whole file that is already in memory."""
        return write_whole(self.create(path, len(data)), data)

    # Small files in a folder that is published already

    def published(self) -> Folder:
        """The files that the destination's folder has now. It is empty if there is no such folder."""
        raise NotImplementedError

    def amend(self, amendment: Amendment) -> None:
        """Adds or replaces small files in the destination's folder. Each is written whole or not at all."""
        raise NotImplementedError

    # Clusters

    def leave_mark(self, mark: str) -> None:  # noqa: B027
        """Writes a marker file at the destination, by which workers check that they see the same place."""

    @abstractmethod
    def check_access(self, mark: str) -> None:
        """On a worker: refuses unless it can write to the destination and sees the marker file `mark`."""


def covers(paths: Collection[str], name: str) -> bool:
    """Whether `name` is one of `paths`, or lies beneath one."""
    while name and name not in paths:
        name = name.rpartition("/")[0]
    return bool(name)
