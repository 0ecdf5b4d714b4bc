"""Writes a .nemo as a copy of its source in which only the changed tensors' bytes differ.

So the config, artifacts, extra state and whatever else NeMo put there survive without being understood.
"""

from collections.abc import Mapping
from typing import Any

from lazyckpt.containers.layout import Layout, Target, Writer
from lazyckpt.containers.nemo.patches import WAY_OUT, plan_patches
from lazyckpt.containers.nemo.reader import Archive
from lazyckpt.containers.nemo.staging import ArchiveDestination, Blueprint, Part
from lazyckpt.containers.packed import batches
from lazyckpt.errors import RefusedError, some
from lazyckpt.model import Model
from lazyckpt.storage.destination import Destination
from lazyckpt.storage.locate import local_path
from lazyckpt.storage.sizes import KIB, MIB

_SMALLEST_PART = 16 * KIB
_COPIES = 16 * MIB  # Of chunks that are split by columns, or transposed, on their way into the archive.
_BYTES_PER_RANGE = 600


class NemoWriter(Writer):
    container = "nemo"
    single_file = True

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        if target.on_hub:
            raise RefusedError("A .nemo is not written in order, so it cannot stream to the Hub. Save it, then upload.")
        self._destination = ArchiveDestination(local_path(target.location, "destination"), target.overwrite)

    def destination(self) -> Destination:
        return self._destination

    def lay_out(self, model: Model, provenance: Mapping[str, Any]) -> Layout:
        archive, name = model.container, self.target.name
        if not isinstance(archive, Archive):
            raise RefusedError(f"{name} can only be written from a .nemo file, whose layout it keeps. {WAY_OUT}")
        if change := _other_change(model, archive):
            raise RefusedError(f"{name} can only take new values for its source's tensors, but {change}. {WAY_OUT}")

        limit = max(self.target.max_shard_size, _SMALLEST_PART)
        patches, guarded = plan_patches(archive, model.root.tensors, limit)
        groups, tensors = batches(patches, lambda patch: patch.node.nbytes, limit), set(model.root.tensors.values())
        parts = [
            Part(
                name if len(groups) == 1 else f"{name} (part {number} of {len(groups)})",
                group,
                sum(patch.node in tensors for patch in group),
            )
            for number, group in enumerate(groups, start=1)
        ]
        ranges = {
            part.path: sorted((place.start, place.size) for patch in part.patches for place in patch.places)
            for part in parts
        }
        self._destination.blueprint = Blueprint(archive.size, ranges, guarded, provenance)
        return Layout(
            parts,
            left_behind={path: "it is not part of the archive" for path in model.files if path not in archive.files},
            memory=_COPIES + _BYTES_PER_RANGE * sum(map(len, ranges.values())),
            has_manifest=False,
        )


def _other_change(model: Model, archive: Archive) -> str | None:
    old, new = archive.original.tensors, model.root.tensors
    if added := [key for key, _ in model.items() if key not in old]:
        return f"this job adds {some(added)}"
    if removed := [name for name in old if name not in new]:
        return f"this job removes {some(removed)}"
    for name, node in new.items():
        if (node.dtype, node.shape) != (old[name].dtype, old[name].shape):
            return (
                f"this job turns {name} from {old[name].dtype}{list(old[name].shape)} to {node.dtype}{list(node.shape)}"
            )
    if model.root.config_file is not archive.original.config_file or (model.root.config and not model.root.config_file):
        return "this job changes the config"
    if edited := [path for path, file in archive.files.items() if model.files.get(path) is not file]:
        return f"this job changes {some(edited)}"
    return None
