"""Writes a .nemo as a copy of its source in which only the changed tensors' bytes differ.

So the config, artifacts, extra state and whatever else NeMo put there survive without being understood.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lazyckpt.containers.layout import Layout, Writer
from lazyckpt.containers.nemo.patches import WAY_OUT, plan_patches
from lazyckpt.containers.nemo.reader import Archive
from lazyckpt.containers.nemo.sections import ArchiveFile, Section
from lazyckpt.containers.packed import batches
from lazyckpt.errors import RefusedError, some
from lazyckpt.model import Model
from lazyckpt.storage.sizes import KIB, MIB
from lazyckpt.storage.store import Ability

_SMALLEST_SECTION = 16 * KIB
_COPIES = 16 * MIB  # Of chunks that are split by columns, or transposed, on their way into the archive.
_BYTES_PER_BOX = 600


class NemoWriter(Writer):
    """Writes a .nemo archive, by patching the changed tensors into a copy of its source."""

    container = "nemo"
    needs = (Ability.IN_PLACE,)
    single_file = True
    takes_side_files = False

    def prepare(self, model: Model, pre_tokenizer: str | None) -> Model:
        note = "A .nemo output keeps its source's config and pickles as they are, with any local paths in them."
        return replace(super().prepare(model, pre_tokenizer), notes=(*model.notes, note))

    def lay_out(self, model: Model, provenance: Mapping[str, Any]) -> Layout:
        name = self.name
        source = model.container
        if not isinstance(source, Archive):
            raise RefusedError(f"{name} can only be written from a .nemo file, whose layout it keeps. {WAY_OUT}")
        if change := _other_change(model, source):
            raise RefusedError(f"{name} can only take new values for its source's tensors, but {change}. {WAY_OUT}")

        limit = max(self.max_shard_size, _SMALLEST_SECTION)
        patches, members = plan_patches(source, model.root.tensors, limit)
        archive = ArchiveFile(name, source.size, members, provenance)
        groups = batches(patches, lambda patch: patch.node.nbytes, limit)
        tensors = set(model.root.tensors.values())
        sections = []
        for number, group in enumerate(groups, start=1):
            path = name if len(groups) == 1 else f"{name} (part {number} of {len(groups)})"
            tensor_count = sum(patch.node in tensors for patch in group)
            sections.append(Section(path, archive, group, tensor_count))
        return Layout(
            sections,
            conclude=archive.conclude,
            left_behind={path: "it is not part of the archive" for path in model.files if path not in source.files},
            memory=_COPIES + _BYTES_PER_BOX * sum(len(patch.boxes) for patch in patches),
        )


def _other_change(model: Model, archive: Archive) -> str | None:
    """Describes what a job changes besides the values of tensors. None if it changes nothing else."""
    old = archive.original.tensors
    new = model.root.tensors
    if added := [key for key, _ in model.items() if key not in old]:
        return f"this job adds {some(added)}"
    if removed := [name for name in old if name not in new]:
        return f"this job removes {some(removed)}"
    for name, after in new.items():
        before = old[name]
        if (after.dtype, after.shape) != (before.dtype, before.shape):
            return f"this job turns {name} from {before.dtype}{list(before.shape)} to {after.dtype}{list(after.shape)}"
    config_replaced = model.root.config_file is not archive.original.config_file
    config_added = model.root.config and not model.root.config_file
    if config_replaced or config_added:
        return "this job changes the config"
    if edited := [path for path, file in archive.files.items() if model.files.get(path) is not file]:
        return f"this job changes {some(edited)}"
    return None
