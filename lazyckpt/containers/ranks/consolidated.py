"""Indexes Meta's and Mistral's `consolidated.NN.pth` files, which hold one tensor-parallel rank each."""

from collections.abc import Mapping
from typing import Any

from lazyckpt.architectures.sizes import read_sizes
from lazyckpt.containers.folder_model import Found
from lazyckpt.containers.pytorch.files import read_file
from lazyckpt.containers.ranks.names import CONSOLIDATED_FILE, in_rank_order
from lazyckpt.containers.ranks.pieces import from_boxes, model_of, refuse_unequal_copies
from lazyckpt.errors import RefusedError, some
from lazyckpt.graph.node import Node
from lazyckpt.graph.regions import whole
from lazyckpt.graph.stored import Stored
from lazyckpt.model import Model
from lazyckpt.model.marks import PARAMS
from lazyckpt.namings import meta
from lazyckpt.storage.folder import Folder
from lazyckpt.storage.jsonfile import read_object


def read_consolidated(folder: Folder) -> Model | None:
    """Joins the tensor-parallel `consolidated.NN.pth` files into one model. None if there is only one rank."""
    where = folder.label
    numbers = {name: int(match["rank"]) for name in folder.names if (match := CONSOLIDATED_FILE.fullmatch(name))}
    lowest = min(numbers, key=numbers.__getitem__)
    sizes = _sizes(folder)
    count = counted_ranks(folder, lowest) or max(numbers.values()) + 1
    if count == len(numbers) == 1 and numbers[lowest] == 0:
        return None
    paths = in_rank_order(numbers, f"consolidated.{{:02d}}.{lowest.rpartition('.')[2]}", count, where)
    if not sizes:
        raise RefusedError(f"{where} lacks the {PARAMS} that tells how its {count} ranks join. Copy it.")

    ranks = dict(zip(paths, folder.read_each(paths, read_file), strict=True))
    first = ranks[paths[0]]
    for path, rank in ranks.items():
        differing = _outline(rank.tensors).items() ^ _outline(first.tensors).items()
        if names := sorted({name for name, _ in differing}):
            raise RefusedError(f"{where} mixes models: {paths[0]} and {path} differ in {some(names)}.")
    tensors = {}
    for name in first.tensors:
        parts = {path: node for path, rank in ranks.items() if isinstance(node := rank.tensors[name], Stored)}
        tensors[name] = _join(name, parts, sizes, where)
    if not tensors:
        raise RefusedError(f"{where} holds no tensors.")
    found = Found(tensors, paths, [f"Joined the weights of {count} ranks.", *first.notes], stem="consolidated")
    return model_of(
        folder, found, {name: "it lists the ranks' files" for name in folder.names if name == "checklist.chk"}
    )


def counted_ranks(folder: Folder, name: str) -> int | None:
    """Infers the number of tensor-parallel ranks, from one rank's tensor shapes and `params.json`."""
    sizes = _sizes(folder)
    return meta.rank_count(read_file(folder.file(name)).tensors, sizes) if sizes else None


def _sizes(folder: Folder) -> Mapping[str, Any]:
    params = folder.neighbour(PARAMS)
    return read_sizes(read_object(params)) if params else {}


def _outline(tensors: Mapping[str, Node]) -> dict[str, object]:
    return {name: (node.dtype, node.shape) for name, node in tensors.items()}


def _join(name: str, parts: Mapping[str, Stored], sizes: Mapping[str, Any], where: str) -> Stored:
    nodes = list(parts.values())
    cut = meta.cut_of(name, nodes[0].shape, len(nodes), sizes)
    if cut is None:
        raise RefusedError(
            f"{where}: lazyckpt does not know how the {len(nodes)} ranks' parts of {name} {list(nodes[0].shape)} "
            f"make up the model of {PARAMS}. Merge the ranks with the model's own code."
        )
    files = list(parts.items())
    for start in range(0, len(files), cut.copies):
        if cut.copies > 1:
            refuse_unequal_copies(name, dict(files[start : start + cut.copies]), where)
    nodes = nodes[:: cut.copies]
    if len(nodes) == 1:
        return nodes[0]

    shape = list(nodes[0].shape)
    share = shape[cut.axis]
    shape[cut.axis] *= len(nodes)
    boxes = {}
    for number, node in enumerate(nodes):
        region = list(whole(node.shape))
        region[cut.axis] = (number * share, (number + 1) * share)
        boxes[tuple(region)] = node
    return from_boxes(tuple(shape), boxes, f"{where}: {name}")
