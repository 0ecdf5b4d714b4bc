"""File formats that hold tensors: recognising and indexing them, and laying out new ones."""

from collections.abc import Mapping

from lazyckpt.containers.detection import read_model
from lazyckpt.containers.safetensors_seal import RecordedChecksum, unseal
from lazyckpt.containers.signatures import Kind, first_bytes, is_zarr_store, kind_of
from lazyckpt.containers.writers import CONTAINERS, writer_for
from lazyckpt.model import Component, Model
from lazyckpt.storage.folder import Folder

__all__ = ["CONTAINERS", "own_checksums", "read_model", "towers_apart", "usual_name", "writer_for"]


def usual_name(model: Model) -> str:
    """A dummy output name for a dry run: `output.gguf` if the model has llama.cpp's types, or else `output`."""
    needs_gguf = model.adapts or model.root.holdings.has_own_names or not model.root.fits_in_folder
    return "output.gguf" if needs_gguf else "output"


def towers_apart(first: Model, second: Model) -> list[tuple[Model, dict[str, Component]]]:
    """Splits the vision tower off each of two models that are compared, if one has its tower in an `mmproj` file."""
    if not (first.companion() or second.companion()):
        return [(first, {}), (second, {})]
    from lazyckpt.containers.gguf.compared_towers import take_towers

    return take_towers(first, second)


def own_checksums(folder: Folder, entry: str | None) -> Mapping[str, RecordedChecksum] | None:
    """Reads the checksums that a single-file or zarr output stores inside itself, or that the Hub has for it."""
    if entry is None:
        if not is_zarr_store(folder):
            return None
        from lazyckpt.containers.zarr_store.reader import recorded_checksums

        return recorded_checksums(folder)
    source = folder.file(entry)
    kind = kind_of(first_bytes(source))
    if kind is Kind.GGUF:
        from lazyckpt.containers.gguf.writer import unseal_splits

        return unseal_splits(folder, entry)
    if kind is not Kind.TAR:
        return {entry: unseal(source)}
    from lazyckpt.containers.nemo import seal

    return {entry: seal.unseal(source)}
