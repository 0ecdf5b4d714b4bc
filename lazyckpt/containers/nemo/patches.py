"""Works out which bytes of a .nemo a changed tensor replaces, and which zip checksums that spoils."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from lazyckpt.containers.chunked import ChunkedSource
from lazyckpt.containers.members import Member
from lazyckpt.containers.nemo.reader import Archive
from lazyckpt.containers.pytorch.zip_index import ZipMember
from lazyckpt.errors import RefusedError
from lazyckpt.graph.dtypes import UINT8
from lazyckpt.graph.node import Node
from lazyckpt.graph.regions import Region, dense_strides, span, whole
from lazyckpt.graph.stored import Stored
from lazyckpt.storage.remote.downloads import download_pool
from lazyckpt.storage.source import ByteSource

WAY_OUT = "Write safetensors or zarr instead."


class StoredBox(NamedTuple):
    """A contiguous byte range of a .nemo archive that stores one block of a tensor, perhaps transposed."""

    start: int
    size: int
    region: Region
    axes: tuple[int, ...]
    """The tensor's axes in stored order, from the slowest varying to the fastest."""


class Patch(NamedTuple):
    """A lazy tensor, and the byte ranges of the .nemo archive that its values are written to."""

    node: Node
    boxes: Sequence[StoredBox]


class ChecksummedRange(NamedTuple):
    """The byte range of a zip member inside a .nemo, and where the zip records that member's CRC32."""

    start: int
    size: int
    fields: Sequence[tuple[int, bytes]]
    """Each position at which the zip records it, and the bytes that the source has there."""


def plan_patches(
    archive: Archive, tensors: Mapping[str, Node], step: int
) -> tuple[list[Patch], list[ChecksummedRange]]:
    """Plans the writes that make up a modified .nemo, and lists the zip members whose CRC32s they change.

    The changed tensors come first, then all else as copies of up to `step` bytes.
    """
    originals = {name: node for name, node in archive.original.tensors.items() if isinstance(node, Stored)}
    changed = {name: node for name, node in originals.items() if tensors[name] is not node}
    _refuse_shared_storage(originals, changed)
    patches = []
    members: dict[int, ChecksummedRange] = {}
    with download_pool() as pool:
        # Finding a box or a checksum reads a header, which may be a request.
        each: Callable[..., Iterator[Any]] = pool.map if archive.source.remote else map
        for name, node in changed.items():
            if not node.nbytes:
                continue
            if isinstance(node.source, ChunkedSource):
                stored = list(each(lambda box: box.open(), node.source.chunks))
                regions = [box.region for box in node.source.chunks]
            else:
                stored = [node]
                regions = [whole(node.shape)]
            boxes = [_stored_box(name, part, region) for part, region in zip(stored, regions, strict=True)]
            patches.append(Patch(tensors[name], boxes))
            for member in each(_checksummed_range, [part.source for part in stored]):
                if member:
                    members[member.start] = member
    taken = sorted((box.start, box.size) for patch in patches for box in patch.boxes)
    return [*patches, *_copies(archive, taken, step)], sorted(members.values())


def _position(source: ByteSource) -> int:
    """The byte offset in the outermost archive at which a nested member file starts."""
    if isinstance(source, Member):
        return _position(source.parent) + source.start
    return 0


def _checksummed_range(source: ByteSource) -> ChecksummedRange | None:
    if not isinstance(source, ZipMember):
        return None
    base = _position(source.parent)
    return ChecksummedRange(
        base + source.start, source.size, [(base + at, old) for at, old in source.checksum_fields()]
    )


def _stored_box(name: str, node: Stored, region: Region) -> StoredBox:
    strides = node.strides or dense_strides(node.shape)
    axes = tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))
    dense = dense_strides(tuple(node.shape[axis] for axis in axes))
    if any(node.shape[axis] > 1 and strides[axis] != stride for axis, stride in zip(axes, dense, strict=True)):
        raise RefusedError(
            f"{name} is stored with gaps or repeats, so a .nemo cannot take new values for it. {WAY_OUT}"
        )
    return StoredBox(_position(node.source) + node.offset, node.nbytes, region, axes)


def _refuse_shared_storage(originals: Mapping[str, Stored], changed: Mapping[str, Stored]) -> None:
    views: dict[ByteSource, list[tuple[int, int, str]]] = {node.source: [] for node in changed.values()}
    for name, node in originals.items():
        if node.source in views and node.nbytes:
            length = span(whole(node.shape), node.strides or dense_strides(node.shape))[1] * node.dtype.itemsize
            views[node.source].append((node.offset, node.offset + length, name))
    for ranges in views.values():
        reach = 0  # How far the tensors so far extend, and which of them extends furthest.
        holder = ""
        for start, stop, name in sorted(ranges):
            if start < reach and (name in changed or holder in changed):
                raise RefusedError(
                    f"{holder} and {name} share their storage, so a .nemo cannot give either new values of its own. "
                    f"Exclude both. Or: {WAY_OUT}"
                )
            if stop > reach:
                reach = stop
                holder = name


def _copies(archive: Archive, taken: Sequence[tuple[int, int]], step: int) -> Iterator[Patch]:
    """Plans copies of the bytes of a .nemo that stay unchanged: all outside the (start, size) ranges `taken`."""
    position = 0
    for stop, size in (*taken, (archive.size, 0)):
        if stop < position:
            raise RefusedError(f"{archive.source.label} is damaged: two tensors lie at byte {stop}.")
        for start in range(position, stop, step):
            length = min(step, stop - start)
            source_bytes = Stored(archive.source, start, (length,), UINT8)
            yield Patch(source_bytes, [StoredBox(start, length, whole((length,)), (0,))])
        position = stop + size
