"""Indexes the master weights of a DeepSpeed ZeRO checkpoint, of stage 1, 2 or 3.

The `model_states` file lists names and shapes. The values lie in the `optim_states` files, flattened and cut up.
The layout is defined by https://github.com/deepspeedai/DeepSpeed/blob/master/deepspeed/utils/zero_to_fp32.py
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from posixpath import basename, dirname
from typing import Any, NamedTuple

from lazyckpt.containers.checks import checked_name, checked_shape, whole_numbers
from lazyckpt.containers.folder_model import Found
from lazyckpt.containers.pytorch.files import SavedObject, SavedZip, open_saved
from lazyckpt.containers.pytorch.tensors import TensorBuilder, rebuilds_tensor
from lazyckpt.containers.pytorch.unpickle import Call
from lazyckpt.containers.ranks.names import LATEST, ZERO_FILE, in_rank_order
from lazyckpt.containers.ranks.pieces import (
    TRAINING_STATE,
    EndToEnd,
    EqualShares,
    bytes_of,
    damaged,
    fields_of,
    first_values,
    model_of,
    refuse_mixed_steps,
)
from lazyckpt.errors import RefusedError, some
from lazyckpt.graph.dtypes import FLOAT64, DType
from lazyckpt.graph.regions import Shape, ceil_div
from lazyckpt.graph.stored import Stored
from lazyckpt.model import ROOT, Model, key_of
from lazyckpt.storage.folder import Folder
from lazyckpt.storage.sizes import MIB
from lazyckpt.storage.source import ByteSource

_LONGEST_TAG = 1024
_PICKLES_AT_ONCE = 4 * MIB  # Indexing a file takes about ten times its pickle in memory.
_SCRIPTS = ("zero_to_fp32.py", "zero_to_torch.py")
_ONLY_DATA_PARALLEL = "lazyckpt joins only ZeRO's own partitions. Convert it with DeepSpeed's ds_to_universal.py."


@dataclass(frozen=True)
class _Partition:
    """One ZeRO rank's partition of the master weights, from its `optim_states` file."""

    is_stage_3: bool
    rank_count: int
    dtype: DType
    groups: Sequence[ByteSource]
    """This rank's share of each flattened group of parameters."""
    gaps: Any
    """For each group, the padding elements that follow each parameter. None if there is no padding."""
    step: int | None


@dataclass(frozen=True)
class _Listing:
    """The parameter names, shapes and buffers in a ZeRO `model_states` file. Stage 3 has one for each rank."""

    groups: Sequence[Mapping[str, Shape]]
    buffers: Mapping[str, Stored]
    running_copy: Mapping[str, Stored]
    """The model's weights in the dtype that it ran in. Stage 3 leaves them empty."""
    frozen: Mapping[str, tuple[Shape, object]]
    """The shape of each parameter that is not trained, and the pickled tensor that is a rank's part of it."""
    shared: Mapping[str, str]
    step: int | None


class _RankState(NamedTuple):
    """What is kept of each rank's `model_states` file: its training step, and its parts of the frozen parameters."""

    step: int | None
    frozen: Mapping[str, Stored]

    @classmethod
    def of(cls, listing: _Listing, builder: TensorBuilder, label: str) -> "_RankState":
        parts = {name: builder.build(part, f"{label}: {name}") for name, (_, part) in listing.frozen.items()}
        return cls(listing.step, parts)


def read_zero(folder: Folder) -> Model:
    """Opens a DeepSpeed ZeRO checkpoint as a model: the folder itself, or the step that its file `latest` names."""
    tag = _tag_of(folder)
    where = f"{folder.label}/{tag}".rstrip("/")
    optimizer_paths, listing_paths = _files_of_step(folder, tag, where)

    partitions = folder.read_each(optimizer_paths, _read_partition)
    refuse_mixed_steps({path: part.step for path, part in zip(optimizer_paths, partitions, strict=True)}, where)
    first = partitions[0]
    for path, part in zip(optimizer_paths, partitions, strict=True):
        if _kind_of(part) != _kind_of(first):
            raise RefusedError(f"{where} mixes files of different runs: {optimizer_paths[0]} and {path}.")

    listing, ranks = _read_listings(folder, listing_paths)
    refuse_mixed_steps({path: rank.step for path, rank in zip(listing_paths, ranks, strict=True)}, where)
    tensors = dict(listing.buffers)
    tensors |= _frozen(listing, ranks, where)
    if first.is_stage_3:
        tensors |= _from_shares(listing.groups, partitions, where)
    else:
        tensors |= _from_groups(listing.groups, partitions, where)
    tensors |= {name: tensors[twin] for name, twin in listing.shared.items() if twin in tensors}
    if not first.is_stage_3:  # Stage 1 has its frozen parameters nowhere else, and zero_to_fp32 loses them.
        tensors = {**listing.running_copy, **tensors}
    if not tensors:
        raise RefusedError(f"{where} holds no tensors.")

    note = f"Read ZeRO's master weights from {len(partitions)} ranks{f', at {tag}' if tag else ''}."
    found = Found(tensors, [*listing_paths, *optimizer_paths], [note])
    steps = {dirname(path) for path in folder.names if ZERO_FILE.fullmatch(basename(path))} - {ROOT}
    state = [path for path in folder.names if dirname(path) in steps or path in (LATEST, *_SCRIPTS)]
    state += filter(ZERO_FILE.fullmatch, folder.names)
    return model_of(folder, found, dict.fromkeys(state, TRAINING_STATE))


def _kind_of(partition: _Partition) -> tuple[object, ...]:
    return partition.is_stage_3, partition.rank_count, partition.dtype, len(partition.groups)


def _tag_of(folder: Folder) -> str:
    """The subfolder (DeepSpeed's tag) of the training step to read. Empty if the folder itself is that step."""
    tags = sorted({dirname(path) for path in folder.names if ZERO_FILE.fullmatch(basename(path))})
    if ROOT in tags:
        return ROOT
    if LATEST not in folder.names:
        if len(tags) > 1:
            raise RefusedError(f"{folder.label} has no file `latest` to choose among {some(tags)}. Open one of them.")
        return tags[0]
    latest = folder.file(LATEST)
    tag = latest.read(0, min(latest.size, _LONGEST_TAG)).decode("utf-8-sig", "replace").strip()
    if tag not in tags:
        raise RefusedError(f"{latest.label} names {tag[:80]!r}, but the steps there are {some(tags)}. Open one.")
    return tag


def _files_of_step(folder: Folder, tag: str, where: str) -> tuple[list[str], list[str]]:
    """The paths of the `optim_states` files and of the `model_states` files, in the order of their ranks."""
    names = [basename(path) for path in folder.names if dirname(path) == tag]
    matches = [match for name in names if (match := ZERO_FILE.fullmatch(name))]
    parallel = [match[0] for match in matches if int(match["slice"])]
    parallel += [name for name in names if name.startswith(("layer_", "expert_", "expp_rank_"))]
    if parallel:
        raise RefusedError(f"{where} is split by tensor, pipeline or expert ({some(parallel)}). {_ONLY_DATA_PARALLEL}")

    optimizers = [match for match in matches if match["kind"] == "optim" and match["rank"]]
    if not optimizers:
        raise RefusedError(f"{where} lacks its *_optim_states.pt files, in which ZeRO keeps the weights. Copy them.")
    first = _read_partition(folder.file(key_of(tag, optimizers[0][0])))
    template = f"{optimizers[0]['precision'] or ''}zero_pp_rank_{{}}_mp_rank_00_optim_states.pt"
    optimizer_names = in_rank_order([match[0] for match in optimizers], template, first.rank_count, where)

    if first.is_stage_3:
        present = [match[0] for match in matches if match["kind"] == "model"]
        listing_names = in_rank_order(present, "zero_pp_rank_{}_mp_rank_00_model_states.pt", first.rank_count, where)
    else:
        listing_names = ["mp_rank_00_model_states.pt"]
        if listing_names[0] not in names:
            raise RefusedError(f"{where} lacks {listing_names[0]}, which names the weights. Copy it.")
    return [key_of(tag, name) for name in optimizer_names], [key_of(tag, name) for name in listing_names]


def _read_partition(source: ByteSource) -> _Partition:
    label = source.label
    saved = open_saved(source)
    state = fields_of(fields_of(saved.value).get("optimizer_state_dict"))
    is_stage_3 = "fp32_flat_groups" in state
    flat = state.get("fp32_flat_groups" if is_stage_3 else "single_partition_of_fp32_groups")
    if not isinstance(flat, list) or not flat:
        raise damaged(label, "it holds no master weights")
    nodes = [saved.builder.build(tensor, f"{label}: a flat group") for tensor in flat]
    if len({node.dtype for node in nodes}) > 1:
        raise damaged(label, "its master weights are of several dtypes")

    counts = state.get("partition_count")
    counts = counts if isinstance(counts, list) else [counts]
    if not counts or not all(type(count) is int for count in counts):
        raise damaged(label, "it does not count its ranks")
    if len(set(counts)) > 1:
        raise RefusedError(f"{label} has groups that are split over different ranks. {_ONLY_DATA_PARALLEL}")
    groups = [bytes_of(node, label) for node in nodes]
    gaps = state.get("param_alignment_paddings")
    return _Partition(is_stage_3, counts[0], nodes[0].dtype, groups, gaps, _optimizer_step(state, saved, label))


def _optimizer_step(state: Mapping[Any, Any], saved: SavedObject, label: str) -> int | None:
    """The training step that the optimizer recorded. None for one that does not count, such as plain SGD."""
    inner = fields_of(state.get("base_optimizer_state") or state.get("optimizer_state_dict"))
    steps = [fields_of(entry).get("step") for entry in fields_of(inner.get("state")).values()]
    steps.append(fields_of(next(iter(_list_of(inner.get("param_groups"))), None)).get("step"))
    step = next((step for step in steps if step is not None), state.get("base_optimizer_state_step"))
    if isinstance(step, Call):
        values = first_values(saved.builder.build(step, f"{label}: the optimizer's step"))
        step = values.item() if values.size == 1 else None
    if isinstance(step, float) and step.is_integer():
        return int(step)
    return step if isinstance(step, int) and step.bit_length() < 64 else None


def _list_of(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _read_listings(folder: Folder, paths: Sequence[str]) -> tuple[_Listing, list[_RankState]]:
    """Reads the first rank's listing of the parameters, and checks every rank's file while keeping little of it."""
    file = SavedZip.open(folder.file(paths[0]))
    listing = _listing_in(file)
    ranks = [_RankState.of(listing, file.builder, file.label)]
    read = partial(_read_rank, listing, file.outline())
    count = max(1, _PICKLES_AT_ONCE // len(file.pickle))
    del file
    for start in range(1, len(paths), count):
        ranks += folder.read_each(paths[start : start + count], read)
    return listing, ranks


def _read_rank(first: _Listing, outline: bytes, source: ByteSource) -> _RankState:
    """Checks a rank's `model_states` file. One with the `outline` of the first is as sound, and is not unpickled."""
    file = SavedZip.open(source)
    listing = first if file.outline() == outline else _listing_in(file)
    return _RankState.of(listing, file.builder, file.label)


def _listing_in(file: SavedZip) -> _Listing:
    label = file.label
    saved = file.unpickled()
    state = fields_of(saved.value)
    if state.get("ds_autoep_layers") or state.get("autoep_layers"):
        raise RefusedError(f"{label} is of a run whose experts were split over ranks. {_ONLY_DATA_PARALLEL}")
    groups = state.get("param_shapes")
    if not isinstance(groups, list) or not isinstance(state.get("buffer_names"), list):
        raise damaged(label, "it does not list the parameters")

    buffer_names = {name for name in state["buffer_names"] if isinstance(name, str)}
    module = {
        checked_name(name, label): saved.builder.build(value, f"{label}: {name}")
        for name, value in fields_of(state.get("module")).items()
        if isinstance(name, str) and isinstance(value, Call) and rebuilds_tensor(value)
    }
    buffers = {name: node for name, node in module.items() if name in buffer_names}
    running_copy = {name: node for name, node in module.items() if node.nbytes}
    fragments = fields_of(state.get("frozen_param_fragments"))
    frozen_shapes = _shapes(state.get("frozen_param_shapes"), label)
    frozen = {name: (shape, fragments.get(name)) for name, shape in frozen_shapes.items()}
    shared = fields_of(state.get("shared_params"))
    if not all(isinstance(name, str) for pair in shared.items() for name in pair):
        raise damaged(label, "a shared parameter has no name")
    shared = {checked_name(name, label): twin for name, twin in shared.items()}
    step = state.get("global_steps")
    step = step if type(step) is int and step.bit_length() < 64 else None
    return _Listing([_shapes(group, label) for group in groups], buffers, running_copy, frozen, shared, step)


def _shapes(saved: object, label: str) -> dict[str, Shape]:
    shapes = {}
    for name, shape in fields_of(saved).items():
        if not isinstance(name, str):
            raise damaged(label, "a parameter has no name")
        shapes[checked_name(name, label)] = checked_shape(shape, FLOAT64, f"{label}: {name}")
    return shapes


def _frozen(listing: _Listing, ranks: Sequence[_RankState], where: str) -> dict[str, Stored]:
    """Rebuilds a ZeRO checkpoint's frozen parameters, which have no master copy and so keep the training dtype."""
    tensors = {}
    for name, (shape, _) in listing.frozen.items():
        first = ranks[0].frozen[name]
        what = f"{where}: {name}"
        if len(ranks) == 1 and first.shape == shape:
            tensors[name] = first
            continue
        share = (ceil_div(math.prod(shape), len(ranks)),)
        parts = [rank.frozen[name] for rank in ranks if name in rank.frozen]
        if [(part.shape, part.dtype) for part in parts] != [(share, first.dtype)] * len(ranks):
            raise damaged(where, f"the ranks' parts of {name} do not make up {list(shape)}")
        tensors[name] = Stored(EndToEnd(what, [bytes_of(part, what) for part in parts]), 0, shape, first.dtype)
    return tensors


def _from_groups(
    groups: Sequence[Mapping[str, Shape]], partitions: Sequence[_Partition], where: str
) -> dict[str, Stored]:
    """Rebuilds the parameters of ZeRO stages 1 and 2, where each rank holds a slice of each flattened group."""
    first = partitions[0]
    if len(groups) != len(first.groups):
        raise damaged(where, f"it lists {len(groups)} groups of parameters, and holds {len(first.groups)}")
    itemsize = first.dtype.itemsize
    alignment = 2 * len(partitions) * itemsize
    tensors = {}
    for number, shapes in enumerate(groups):
        flat = EndToEnd(f"{where}: group {number}", [partition.groups[number] for partition in partitions])
        offset = 0
        for (name, shape), gap in zip(shapes.items(), _gaps(first, number, len(shapes), where), strict=True):
            tensors[name] = Stored(flat, offset, shape, first.dtype)
            if offset + tensors[name].nbytes > flat.size:
                raise _other_size(where)
            offset += tensors[name].nbytes + gap * itemsize
        if ceil_div(offset, alignment) != ceil_div(flat.size, alignment):
            raise _other_size(where)
    return tensors


def _gaps(partition: _Partition, group: int, count: int, where: str) -> list[int]:
    if partition.gaps is None:
        return [0] * count
    of_groups = _list_of(partition.gaps)
    gaps = _list_of(of_groups[group]) if group < len(of_groups) else []
    if len(gaps) != count:
        raise damaged(where, "its padding does not fit its parameters")
    return [whole_numbers([gap], f"{where}: the padding of a parameter")[0] for gap in gaps]


def _from_shares(
    groups: Sequence[Mapping[str, Shape]], partitions: Sequence[_Partition], where: str
) -> dict[str, Stored]:
    """Rebuilds the parameters of ZeRO stage 3, where each rank holds an equal share of each padded parameter."""
    dtype = partitions[0].dtype
    ranks = [EndToEnd(where, partition.groups) for partition in partitions]
    tensors = {}
    offset = 0
    for shapes in groups:
        for name, shape in shapes.items():
            share = ceil_div(math.prod(shape), len(ranks)) * dtype.itemsize
            tensors[name] = Stored(EqualShares(f"{where}: {name}", ranks, offset, share), 0, shape, dtype)
            offset += share
    if any(rank.size != offset for rank in ranks):
        raise _other_size(where)
    return tensors


def _other_size(where: str) -> RefusedError:
    return RefusedError(
        f"{where}: the master weights have another size than the parameters that are listed. "
        "The folder mixes files of different runs, or one is damaged."
    )
