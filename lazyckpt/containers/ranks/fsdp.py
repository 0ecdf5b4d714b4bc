"""Indexes the `torch.save` of each FSDP rank's state dict of DTensors, under the names that verl gives those files.

Each DTensor records the whole shape, how each axis of its mesh cuts it, and where in the mesh its rank lies.
See https://docs.pytorch.org/docs/stable/distributed.tensor.html
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from lazyckpt.containers.checks import checked_name, checked_shape, whole_numbers
from lazyckpt.containers.folder_model import Found
from lazyckpt.containers.pytorch.files import SavedObject, open_saved
from lazyckpt.containers.pytorch.state_dict import not_tensors
from lazyckpt.containers.pytorch.tensors import rebuilds_tensor
from lazyckpt.containers.pytorch.unpickle import Call, Global
from lazyckpt.containers.ranks.names import FSDP_FILE, in_rank_order
from lazyckpt.containers.ranks.pieces import (
    TRAINING_STATE,
    damaged,
    fields_of,
    from_boxes,
    model_of,
    refuse_mixed_steps,
    refuse_unequal_copies,
)
from lazyckpt.errors import RefusedError, some
from lazyckpt.graph.regions import Region, Shape, ceil_div, extents, whole
from lazyckpt.graph.stored import Stored
from lazyckpt.model import Model
from lazyckpt.storage.folder import Folder
from lazyckpt.storage.source import ByteSource

_CONFIG_FOLDER = "huggingface"
_USE_DCP = "Save it with torch.distributed.checkpoint, which lazyckpt reads however it is cut."


class _Part(NamedTuple):
    """One FSDP rank's local shard of a tensor, with the full shape and the rank's place in the device mesh."""

    local: Stored
    shape: Shape
    cut_axes: tuple[int | None, ...] = ()
    """For each axis of the mesh, the tensor's axis that it cuts. None where it only repeats the tensor."""
    coordinate: Shape = ()


def read_fsdp(folder: Folder) -> Model:
    where = folder.label
    matches = [match for name in folder.names if (match := FSDP_FILE.fullmatch(name))]
    models = [match for match in matches if match["kind"] == "model"]
    if not models:
        raise RefusedError(f"{where} holds a trainer's state, but no model_world_size_*.pt files. Copy them.")
    count = max(int(match["count"]) for match in models)
    paths = in_rank_order([match[0] for match in models], f"model_world_size_{count}_rank_{{}}.pt", count, where)
    extras = [match[0] for match in matches if match["kind"] == "extra_state" and int(match["count"]) == count]
    refuse_mixed_steps(dict(zip(extras, folder.read_each(extras, _scheduler_step), strict=True)), where)

    ranks = dict(zip(paths, folder.read_each(paths, _read_rank), strict=True))
    first = ranks[paths[0]]
    for path, parts in ranks.items():
        if unshared := sorted(parts.keys() ^ first.keys()):
            raise RefusedError(f"{where} mixes models: only one of {paths[0]} and {path} has {some(unshared)}.")

    tensors = {}
    joined: dict[tuple[_Part, ...], Stored] = {}  # Tied weights have the same parts, and become one node.
    for name, part in first.items():
        if part is None:
            continue
        by_path = {path: own for path, parts in ranks.items() if (own := parts[name])}
        key = tuple(by_path.values())
        if key not in joined:
            joined[key] = _join(name, by_path, where)
        tensors[name] = joined[key]
    if not tensors:
        raise RefusedError(f"{where} holds no tensors.")

    notes = [f"Joined the weights of {count} FSDP ranks."]
    if others := [name for name in first if name not in tensors]:
        notes.append(not_tensors(where, others))
    state = [match[0] for match in matches] + [name for name in folder.names if name == "fsdp_config.json"]
    return model_of(folder, Found(tensors, paths, notes), dict.fromkeys(state, TRAINING_STATE), _CONFIG_FOLDER)


def _scheduler_step(source: ByteSource) -> int | None:
    step = fields_of(fields_of(open_saved(source).value).get("lr_scheduler")).get("last_epoch")
    return step if type(step) is int and step.bit_length() < 64 else None


def _read_rank(source: ByteSource) -> dict[str, _Part | None]:
    """Reads one rank's part of each tensor, by name. None stands for an entry that is no tensor."""
    saved = open_saved(source)
    parts = {}
    for name, value in fields_of(saved.value).items():
        if not isinstance(name, str):
            raise damaged(source.label, "an entry has no name")
        parts[checked_name(name, source.label)] = _part_of(value, saved, f"{source.label}: {name}")
    return parts


def _part_of(value: object, saved: SavedObject, what: str) -> _Part | None:
    if isinstance(value, dict) and value:
        raise damaged(what, "it is a dictionary, where a flat state dict has a tensor")
    if isinstance(value, Call) and "ShardedTensor" in value.name:
        raise RefusedError(f"{what} is a ShardedTensor, from FSDP without a device mesh. {_USE_DCP}")
    if not isinstance(value, Call) or not rebuilds_tensor(value):
        return None
    match value.arguments:
        case (_, Global(name=class_name), (_, _, shape, *_), attributes) if class_name.endswith(".DTensor"):
            fields = fields_of(attributes)
        case _:
            node = saved.builder.build(value, what)
            return _Part(node, node.shape)

    local = saved.builder.build(fields.get("_local_tensor"), what)
    spec = fields_of(fields.get("_spec"))
    placements = spec.get("placements")
    coordinate = whole_numbers(fields_of(spec.get("mesh")).get("_coordinate_on_dim"), f"The mesh of {what}")
    if not isinstance(placements, tuple | list) or len(placements) != len(coordinate):
        raise damaged(what, "its placements do not fit its mesh")
    whole_shape = checked_shape(shape, local.dtype, what)
    cut_axes = tuple(_cut_axis(placement, len(whole_shape), what) for placement in placements)
    return _Part(local, whole_shape, cut_axes, coordinate)


def _cut_axis(placement: object, axis_count: int, what: str) -> int | None:
    if not isinstance(placement, Call):
        raise damaged(what, "it has no placement")
    kind = placement.name.rpartition(".")[2]
    if kind == "Replicate":
        return None
    if kind != "Shard":
        raise RefusedError(f"{what} is placed as {kind}, and only Shard and Replicate are joined. {_USE_DCP}")
    axis = fields_of(placement).get("dim")
    if type(axis) is not int or not -axis_count <= axis < axis_count:
        raise damaged(what, "it is cut along an axis that it lacks")
    return axis % axis_count


def _join(name: str, parts: Mapping[str, _Part], where: str) -> Stored:
    first_path, first = next(iter(parts.items()))
    for path, part in parts.items():
        if (part.shape, part.local.dtype, part.cut_axes) != (first.shape, first.local.dtype, first.cut_axes):
            raise RefusedError(f"{where} mixes models: {name} is not the same tensor in {first_path} and {path}.")
    if not first.cut_axes:  # A buffer. Each rank may have its own, as with batch norm, and the first one's counts.
        return first.local

    mesh = [max(positions) + 1 for positions in zip(*(part.coordinate for part in parts.values()), strict=True)]
    holders: dict[Region, dict[str, Stored]] = {}
    for path, part in parts.items():
        region = _region_of(part, mesh)
        if extents(region) != part.local.shape:
            raise RefusedError(
                f"{where}: {path} holds {list(part.local.shape)} of {name}, where its place among the ranks has "
                f"{list(extents(region))}. It is of another save, or a copy of another rank's file."
            )
        holders.setdefault(region, {})[path] = part.local
    for copies in holders.values():
        if len(copies) > 1 and len(first.shape) == 1:  # The norms are enough to tell, and are small.
            refuse_unequal_copies(name, copies, where)
    boxes = {region: next(iter(copies.values())) for region, copies in holders.items()}
    return from_boxes(first.shape, boxes, f"{where}: {name}")


def _region_of(part: _Part, mesh: Sequence[int]) -> Region:
    """The region of a tensor that a rank holds. Each axis of the mesh cuts it further, as `torch.chunk` does."""
    region = list(whole(part.shape))
    for axis, position, count in zip(part.cut_axes, part.coordinate, mesh, strict=True):
        if axis is not None:
            start, stop = region[axis]
            share = ceil_div(stop - start, count)
            region[axis] = (min(start + position * share, stop), min(start + (position + 1) * share, stop))
    return tuple(region)
