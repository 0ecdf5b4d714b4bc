"""An output as a list of files whose every byte has a known place before any weight is read."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any, ClassVar, NamedTuple

from lazyckpt.graph.node import Node
from lazyckpt.graph.stored import whole_file
from lazyckpt.model import Model
from lazyckpt.storage.destination import Destination, Sink
from lazyckpt.storage.locate import HUB_SCHEME, local_path
from lazyckpt.storage.source import ByteSource
from lazyckpt.storage.staging import LocalDestination


class Placement(NamedTuple):
    """A tensor, or any other bytes, written row-major at an offset."""

    offset: int
    node: Node


class OutputFile(ABC):
    """The unit of resuming and of cluster work. It can be pickled, and written any number of times."""

    path: str
    size: int
    tensor_count = 0
    original: ByteSource | None = None
    """The source file that this one equals, if any."""

    @abstractmethod
    def placements(self) -> Iterator[Placement]:
        """In file order, covering each byte once."""

    def nodes(self) -> Iterator[Node]:
        """Everything that has to be computed or read. Planning calls this, so it should be cheap."""
        return (placement.node for placement in self.placements())

    def open(self, destination: Destination) -> Sink:
        return destination.create(self.path, self.size)


class CopiedFile(OutputFile):
    def __init__(self, path: str, source: ByteSource) -> None:
        self.path, self.size, self.original, self._source = path, source.size, source, source

    def placements(self) -> Iterator[Placement]:
        yield Placement(0, whole_file(self._source))


@dataclass(frozen=True)
class Layout:
    files: Sequence[OutputFile]
    left_behind: Mapping[str, str] = field(default_factory=dict)
    """Why a side file has no place in this output."""
    memory: int = 0
    """What writing needs beyond the engine's own buffers."""
    has_manifest: bool = True
    """Whether provenance and checksums go into a file beside the others."""


@dataclass(frozen=True)
class Target:
    """Where and how the user asked for the output."""

    location: str | os.PathLike[str]
    max_shard_size: int
    overwrite: bool = False
    token: str | bool | None = field(default=None, repr=False)
    private: bool = True
    create_pr: bool = False
    commit_message: str | None = None
    compression: str | None = None

    @property
    def on_hub(self) -> bool:
        return isinstance(self.location, str) and self.location.startswith(HUB_SCHEME)

    @property
    def name(self) -> str:
        """The last part of a local destination. A Hub repo is always a folder, whatever it is called."""
        return "" if self.on_hub else PurePosixPath(local_path(self.location, "destination")).name


class Writer(ABC):
    """One container's way of turning a model into files."""

    container: ClassVar[str]
    single_file: ClassVar[bool] = False

    def __init__(self, target: Target) -> None:
        self.target = target

    @abstractmethod
    def lay_out(self, model: Model, provenance: Mapping[str, Any]) -> Layout:
        """Refuses a model that the container cannot hold."""

    def destination(self) -> Destination:
        target = self.target
        if target.on_hub:
            from lazyckpt.storage.hub.destination import HubDestination

            return HubDestination(
                str(target.location),
                overwrite=target.overwrite,
                token=target.token,
                private=target.private,
                create_pr=target.create_pr,
                commit_message=target.commit_message,
            )
        return LocalDestination(local_path(target.location, "destination"), target.overwrite, self.single_file)
