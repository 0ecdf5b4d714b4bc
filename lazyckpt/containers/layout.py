"""An output as a list of files whose every byte has a known place before any weight is read."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

from lazyckpt.containers.safetensors_seal import SealingSink
from lazyckpt.errors import LazyCkptError, RefusedError
from lazyckpt.graph.node import Node
from lazyckpt.graph.stored import whole_file
from lazyckpt.model import Model
from lazyckpt.storage.checksum import Checksum, crc32_of, read_in_pieces
from lazyckpt.storage.destination import Destination
from lazyckpt.storage.sink import Receipt, Sink
from lazyckpt.storage.source import ByteSource
from lazyckpt.storage.store import Ability, Leftovers, Store

Conclusion: TypeAlias = Callable[[Store, Sequence[Receipt]], Sequence[Receipt]]
"""A function that writes the closing files, such as a manifest, from the other files' receipts."""


class Placement(NamedTuple):
    """A tensor, or any other bytes, written row-major at an offset of an output file."""

    offset: int
    node: Node


class OutputFile(ABC):
    """One planned output file, such as a shard, whose size and contents are known before any weight is read.

    It is also one task on a cluster, so it can be pickled and written repeatedly. A subclass that is not stored as one
    file at `path` overrides `open`, `is_intact`, `stored_paths` and `footprint`.
    """

    path: str
    size: int
    tensor_count = 0
    original: ByteSource | None = None
    """The source file of which this one is an exact copy, if any."""
    splits_tensors = True
    """Whether a range from which the file resumes may end inside a tensor."""
    seal_start: int | None = None
    """The offset at which the file's header holds the file's own CRC32, if it does."""

    @abstractmethod
    def placements(self) -> Iterator[Placement]:
        """Yields each tensor or header with its offset, in file order, covering each byte once."""

    def nodes(self) -> Iterator[Node]:
        """Yields the lazy tensors that this output file contains. Planning calls this, so it should be cheap."""
        return (placement.node for placement in self.placements())

    def open(self, store: Store, *, in_ranges: bool) -> Sink:
        """Opens this file for writing in a store. With `in_ranges`, the write is resumable if the store allows."""
        sink = store.reopen(self.path, self.size) if in_ranges else store.create(self.path, self.size)
        return sink if self.seal_start is None else SealingSink(sink, self.size, self.seal_start)

    def is_intact(self, receipt: Receipt, leftovers: Leftovers) -> bool:
        """Whether what an interrupted run wrote of this file still matches its recorded CRC32. Raises if unreadable."""
        if not receipt.spans:
            return _is_stored_whole(receipt, leftovers)
        source = leftovers.unfinished(self.path)
        share = Checksum(self.size)
        for start, stop in receipt.spans:
            for offset, piece in read_in_pieces(source, start, stop):
                share.add(offset, piece)
        return share.value == receipt.crc32

    def stored_paths(self, receipt: Receipt) -> Collection[str]:
        """The paths at the destination that hold the already written bytes of this file, to be kept when resuming."""
        return [self.path]

    def footprint(self) -> Collection[str]:
        """The paths in the destination that writing this file will create."""
        return [self.path]


class CopiedFile(OutputFile):
    """An output file that is a byte copy of a source file."""

    original: ByteSource

    def __init__(self, path: str, source: ByteSource) -> None:
        self.path = path
        self.size = source.size
        self.original = source

    def placements(self) -> Iterator[Placement]:
        yield Placement(0, whole_file(self.original))


class ComputedFile(OutputFile):
    """An output file that holds the bytes of one lazy tensor."""

    def __init__(self, path: str, node: Node) -> None:
        self.path = path
        self.size = node.nbytes
        self._node = node

    def placements(self) -> Iterator[Placement]:
        yield Placement(0, self._node)


@dataclass
class Layout:
    """The files of an output, with their sizes and contents fixed before any weight is read."""

    files: Sequence[OutputFile]
    conclude: Conclusion = lambda store, receipts: ()
    closing_paths: Collection[str] = ()
    """The files that `conclude` adds."""
    left_behind: Mapping[str, str] = field(default_factory=dict)
    """For each side file that this output cannot hold, the reason."""
    memory: int = 0
    """The bytes that writing needs beyond the engine's own buffers."""
    placeholders: Mapping[str, bytes] = field(default_factory=dict)
    """Files that mark the output as unfinished, where a store cannot hide it. `conclude` replaces them."""
    published_last: Sequence[str] = ()
    """The files by which a loader finds the model, which a store without atomic rename writes last."""
    editable: Collection[str] = ()
    """The files that may be edited or replaced later, and leave the output intact. No manifest lists them."""

    def __post_init__(self) -> None:
        self.sizes = {file.path: file.size for file in self.files}
        self._by_path = {file.path: file for file in self.files}
        if len(self._by_path) < len(self.files):
            ((twice, _),) = Counter(file.path for file in self.files).most_common(1)
            raise RefusedError(f"{twice} is both a side file of the source and a file that this job writes.")

    def with_editable(self, path: str, source: ByteSource) -> "Layout":
        """This layout with one more file, such as a model card, that `conclude` does not get to see."""

        def conclude(store: Store, receipts: Sequence[Receipt]) -> Sequence[Receipt]:
            return self.conclude(store, [receipt for receipt in receipts if receipt.path != path])

        # The configs stay last, so that an unfinished folder does not load.
        first = [file for file in self.files if file.path not in self.published_last]
        last = [file for file in self.files if file.path in self.published_last]
        files = [*first, CopiedFile(path, source), *last]
        return replace(self, files=files, conclude=conclude, editable=[*self.editable, path])

    @property
    def footprint(self) -> Collection[str]:
        return [*(path for file in self.files for path in file.footprint()), *self.closing_paths]

    def is_intact(self, receipt: Receipt, leftovers: Leftovers) -> bool:
        file = self._by_path.get(receipt.path)
        try:
            if file is None or (receipt.size != file.size and not receipt.spans):  # One that `conclude` wrote.
                return _is_stored_whole(receipt, leftovers)
            return file.is_intact(receipt, leftovers)
        except (LazyCkptError, OSError):
            return False

    def stored_paths(self, receipt: Receipt) -> Collection[str]:
        return self._by_path[receipt.path].stored_paths(receipt)


class Writer(ABC):
    """The base class that plans a model's output files in one format. Its constructor checks the options."""

    container: str
    """The container's name, such as `safetensors`."""
    needs: Sequence[Ability] = ()
    """What a store must be able to do, to take this output."""
    single_file = False
    """Whether the destination names one file, and not a folder."""
    compresses = False
    takes_side_files = True
    """Whether the output uses the files beside the weights, such as the tokenizer."""
    carries_card = True
    """Whether the model card is among the side files that the output holds."""
    unasked_shard_size: int | None = None
    """The size of a shard when `max_shard_size` is not given, if it differs from the usual default."""

    def __init__(self, destination: Destination, max_shard_size: int, compression: str | None) -> None:
        self.name = destination.name
        self.max_shard_size = max_shard_size
        self.private_repos: Collection[str] = ()
        """The Hub repos that the output must not name, in whatever the container itself carries over."""

    def prepare(self, model: Model, pre_tokenizer: str | None) -> Model:
        """Adapts the model to the output's file format, and notes for the report any tensors renamed or left out."""
        return model

    @abstractmethod
    def lay_out(self, model: Model, provenance: Mapping[str, Any]) -> Layout:
        """Plans the output files and each tensor's place in them. Refuses a model that the format cannot hold."""


def _is_stored_whole(receipt: Receipt, leftovers: Leftovers) -> bool:
    source = leftovers.finished(receipt.path)
    return source.size == receipt.size and crc32_of(source) == receipt.crc32
