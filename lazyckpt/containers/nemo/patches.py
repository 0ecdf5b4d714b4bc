"""Works out which bytes of a .nemo a changed tensor replaces, and which zip checksums that spoils."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from lazyckpt.containers.chunked import ChunkedSource
from lazyckpt.containers.members import Member
from lazyckpt.containers.nemo.reader import Archive
from lazyckpt.containers.pytorch.zip_index import ZipMember
from lazyckpt.errors import RefusedError
from lazyckpt.graph.dtypes import UINT8
from lazyckpt.graph.node import Node
from lazyckpt.graph.regions import Region, dense_strides, span, whole
from lazyckpt.graph.stored import Stored
from lazyckpt.storage.source import ByteSource

WAY_OUT = "Write safetensors or zarr instead."
_CONNECTIONS = 16


class Place(NamedTuple):
    """One unbroken range of the archive, which holds a box of a tensor with its axes in some order."""

    start: int
    size: int
    region: Region
    axes: tuple[int, ...]


class Patch(NamedTuple):
    node: Node
    places: Sequence[Place]


class Guarded(NamedTuple):
    """A range whose CRC32 a zip records: where, and with what bytes in the source."""

    start: int
    size: int
    fields: Sequence[tuple[int, bytes]]


def plan_patches(archive: Archive, tensors: Mapping[str, Node], step: int) -> tuple[list[Patch], list[Guarded]]:
    """Patches that cover the archive once: the changed tensors, then all else as copies of up to `step` bytes."""
    originals = {name: node for name, node in archive.original.tensors.items() if isinstance(node, Stored)}
    changed = {name: node for name, node in originals.items() if tensors[name] is not node}
    _refuse_shared_storage(originals, changed)
    patches = []
    guarded: dict[int, Guarded] = {}
    with ThreadPoolExecutor(_CONNECTIONS) as pool:
        for name, node in changed.items():
            boxes = node.source.chunks if isinstance(node.source, ChunkedSource) else None
            each = pool.map if archive.source.remote else map
            stored = [node] if boxes is None else list(each(lambda chunk: chunk.open(), boxes))
            regions = [whole(node.shape)] if boxes is None else [chunk.region for chunk in boxes]
            if node.nbytes:
                patches.append(
                    Patch(tensors[name], [_place(name, *pair) for pair in zip(stored, regions, strict=True)])
                )
                guarded |= {item.start: item for item in each(_guarded, [box.source for box in stored]) if item}
    taken = sorted((place.start, place.size) for patch in patches for place in patch.places)
    return [*patches, *_copies(archive, taken, step)], sorted(guarded.values())


def _position(source: ByteSource) -> int:
    return source.start + _position(source.parent) if isinstance(source, Member) else 0


def _guarded(source: ByteSource) -> Guarded | None:
    if not isinstance(source, ZipMember):
        return None
    base = _position(source.parent)
    return Guarded(base + source.start, source.size, [(base + at, old) for at, old in source.checksum_fields()])


def _place(name: str, node: Stored, region: Region) -> Place:
    strides = node.strides or dense_strides(node.shape)
    axes = tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))
    dense = dense_strides(tuple(node.shape[axis] for axis in axes))
    if any(node.shape[axis] > 1 and strides[axis] != stride for axis, stride in zip(axes, dense, strict=True)):
        raise RefusedError(
            f"{name} is stored with gaps or repeats, so a .nemo cannot take new values for it. {WAY_OUT}"
        )
    return Place(_position(node.source) + node.offset, node.nbytes, region, axes)


def _refuse_shared_storage(originals: Mapping[str, Stored], changed: Mapping[str, Stored]) -> None:
    views: dict[ByteSource, list[tuple[int, int, str]]] = {node.source: [] for node in changed.values()}
    for name, node in originals.items():
        if node.source in views and node.nbytes:
            length = span(whole(node.shape), node.strides or dense_strides(node.shape))[1] * node.dtype.itemsize
            views[node.source].append((node.offset, node.offset + length, name))
    for ranges in views.values():
        reach, holder = 0, ""
        for start, stop, name in sorted(ranges):
            if start < reach and (name in changed or holder in changed):
                raise RefusedError(
                    f"{holder} and {name} share their storage, so a .nemo cannot give either new values of its own. "
                    f"Exclude both. Or: {WAY_OUT}"
                )
            if stop > reach:
                reach, holder = stop, name


def _copies(archive: Archive, taken: Sequence[tuple[int, int]], step: int) -> Iterator[Patch]:
    position = 0
    for stop, size in (*taken, (archive.size, 0)):
        if stop < position:
            raise RefusedError(f"{archive.source.label} is damaged: two tensors lie at byte {stop}.")
        for start in range(position, stop, step):
            length = min(step, stop - start)
            yield Patch(Stored(archive.source, start, (length,), UINT8), [Place(start, length, ((0, length),), (0,))])
        position = stop + size
