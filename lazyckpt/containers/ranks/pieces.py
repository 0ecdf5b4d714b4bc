"""What the readers of rank files share: checked access to what was saved, and ways to join the ranks' pieces."""

import bisect
import itertools
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from lazyckpt.containers.chunked import ChunkedSource, PlainChunk, refuse_gaps_and_overlaps
from lazyckpt.containers.folder_model import Found, assemble, local_inputs, spare_files
from lazyckpt.containers.members import Member, MemberFolder
from lazyckpt.containers.pytorch.unpickle import Call
from lazyckpt.errors import RefusedError
from lazyckpt.graph.device import HostArray
from lazyckpt.graph.regions import Region, Shape, volume, whole
from lazyckpt.graph.stored import Stored
from lazyckpt.model import ROOT, Model
from lazyckpt.storage.folder import Folder
from lazyckpt.storage.source import ByteSource

TRAINING_STATE = "it is a trainer's state, and no part of the model"
_COMPARED_ELEMENTS = 4096


def fields_of(value: object) -> dict[Any, Any]:
    """The items of an unpickled dict, or the attributes of an unpickled object, as a dict. Empty for anything else."""
    if isinstance(value, Call):
        value = value.items or value.state
    if isinstance(value, tuple):  # An object with slots is saved as its dictionary, and then those.
        return {key: item for part in value if isinstance(part, dict) for key, item in part.items()}
    return value if isinstance(value, dict) else {}


def damaged(label: str, problem: str) -> RefusedError:
    return RefusedError(f"{label} is damaged, or of a kind that lazyckpt does not know: {problem}.")


def first_values(node: Stored) -> HostArray:
    """A few elements from the start of a tensor."""
    if not node.nbytes:
        return np.empty(0, node.dtype.carrier)
    last = [min(extent, _COMPARED_ELEMENTS) for extent in node.shape[-1:]]
    shape = (*(1 for _ in node.shape[:-1]), *last)
    values = np.empty(shape, node.dtype.carrier)
    node.read_into(whole(shape), values)
    return values


def refuse_mixed_steps(steps: Mapping[str, object], where: str) -> None:
    """Refuses rank files from different training steps. `steps` has each file's step, or None."""
    first_file = {step: path for path, step in reversed(list(steps.items())) if step is not None}
    if len(first_file) > 1:
        found = ", and ".join(f"{path} is of step {step}" for step, path in list(first_file.items())[:3])
        raise RefusedError(f"{where} mixes files of different steps: {found}. Copy all ranks of one step.")


def refuse_unequal_copies(name: str, copies: Mapping[str, Stored], where: str) -> None:
    """Refuses rank files whose copies of a replicated tensor differ, and so are of different saves."""
    (first_path, first), *others = copies.items()
    expected = first_values(first).tobytes()
    for path, copy in others:
        if first_values(copy).tobytes() != expected:
            raise RefusedError(
                f"{where} mixes files of different steps or models: {name} differs between {first_path} and {path}. "
                "Copy all ranks of one step."
            )


def model_of(folder: Folder, found: Found, left_behind: Mapping[str, str], config_folder: str = ROOT) -> Model:
    """Builds a model from the tensors joined from rank files. Files in `config_folder` move to its top level."""
    weight_files = set(found.paths)
    left_behind = {path: reason for path, reason in left_behind.items() if path not in weight_files}
    files = {path: folder.file(path) for path in folder.names if path not in left_behind}
    for path in list(files):
        name = path.removeprefix(f"{config_folder}/")
        if name not in files:
            files[name] = files.pop(path)
    model = assemble(MemberFolder(folder.label, folder.origin, files), {ROOT: found})
    inputs = local_inputs(folder, model.sources)
    spare = {**model.spare_files, **spare_files(folder, left_behind)}
    return replace(model, left_behind={**model.left_behind, **left_behind}, spare_files=spare, local_inputs=inputs)


def bytes_of(node: Stored, label: str) -> ByteSource:
    """The bytes of a contiguous stored tensor, as a byte source. Refuses a strided tensor."""
    if node.strides is not None:
        raise damaged(label, "a flat tensor has gaps")
    return Member(node.source, node.offset, node.nbytes, label)


class EndToEnd(ByteSource):
    """The concatenation of several byte sources."""

    def __init__(self, label: str, sources: Sequence[ByteSource]) -> None:
        self.label = label
        self.remote = any(source.remote for source in sources)
        self._sources = sources
        self._starts = [0, *itertools.accumulate(source.size for source in sources)]
        self.size = self._starts[-1]

    @property
    def identity(self) -> str:
        return f"{self.label}:{self.size}"

    def read_into(self, offset: int, buffer: memoryview) -> None:
        while buffer:
            source, start, available = self._locate(offset)
            source.read_into(start, buffer[:available])
            offset += available
            buffer = buffer[available:]

    def window(self, offset: int, length: int) -> AbstractContextManager[memoryview | None]:  # type: ignore[override]
        if not length:
            return nullcontext()
        source, start, available = self._locate(offset)
        return source.window(start, length) if length <= available else nullcontext()

    def _locate(self, offset: int) -> tuple[ByteSource, int, int]:
        """Maps an offset to the underlying source, the offset within that, and the bytes available from there."""
        number = bisect.bisect_right(self._starts, offset) - 1
        return self._sources[number], offset - self._starts[number], self._starts[number + 1] - offset


class EqualShares(EndToEnd):
    """A ZeRO stage 3 parameter's bytes: `share` bytes from offset `start` of each rank's data, concatenated."""

    def __init__(self, label: str, sources: Sequence[ByteSource], start: int, share: int) -> None:
        self.label = label
        self.remote = sources[0].remote
        self.size = share * len(sources)
        self._sources = sources
        self._start = start
        self._share = share

    def _locate(self, offset: int) -> tuple[ByteSource, int, int]:
        rank, within = divmod(offset, self._share)
        return self._sources[rank], self._start + within, self._share - within


def from_boxes(shape: Shape, boxes: Mapping[Region, Stored], what: str) -> Stored:
    """Joins the ranks' rectangular shards of a tensor into one lazy tensor. Refuses gaps and overlaps."""
    first = next(iter(boxes.values()))
    filled = {region: node for region, node in boxes.items() if volume(region)}
    refuse_gaps_and_overlaps(shape, list(filled), what)
    if len(filled) == 1:
        return next(iter(filled.values()))
    if all(region[1:] == whole(shape[1:]) and node.strides is None for region, node in filled.items()):
        # Whole rows can be mapped into memory, where boxes have to be copied.
        rows = [bytes_of(filled[region], what) for region in sorted(filled)]
        return Stored(EndToEnd(what, rows), 0, shape, first.dtype)
    chunks = [PlainChunk(region, node) for region, node in filled.items()]
    return ChunkedSource(what, shape, first.dtype, chunks, remote=first.source.remote).tensor()
