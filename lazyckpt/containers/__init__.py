"""File formats that hold tensors: recognising and indexing them, and laying out new ones."""

from lazyckpt.containers import safetensors_writer
from lazyckpt.containers.detection import read_model
from lazyckpt.containers.layout import Target, Writer
from lazyckpt.containers.safetensors_seal import unseal
from lazyckpt.containers.signatures import Kind, is_zarr_store, kind_of_file
from lazyckpt.errors import RefusedError
from lazyckpt.graph.node import Node
from lazyckpt.model import Model
from lazyckpt.storage.folder import Folder

__all__ = ["CONTAINERS", "own_checksums", "read_model", "writer_for"]

CONTAINERS = ("safetensors", "nemo", "zarr")
# A folder of safetensors under one of these names would pass for what it is not.
_FOREIGN_ENDINGS = (
    *(".bin", ".ckpt", ".distcp", ".pickle", ".pkl", ".pt", ".pte", ".pth"),
    *(".engine", ".ggml", ".gguf", ".mlmodel", ".mlpackage", ".onnx", ".tflite"),
    *(".h5", ".hdf5", ".keras", ".msgpack", ".npy", ".npz", ".pb"),
    *(".tar", ".tar.gz", ".tgz", ".zip"),
)


def writer_for(target: Target, container: str | None, model: Model | None = None) -> Writer:
    """Without a `container`, the destination's name decides."""
    if container not in (None, *CONTAINERS):
        raise RefusedError(f"Unknown container {container!r}. Choose from: {', '.join(CONTAINERS)}.")
    name = target.name.lower()
    if container is None:
        _refuse_foreign_ending(name)
    container = container or next((kind for kind in CONTAINERS if name.endswith(f".{kind}")), "safetensors")
    if container != "nemo" and model and model.container:
        from lazyckpt.containers.nemo.reader import refuse_unmerged_ranks

        refuse_unmerged_ranks(model)
    if container == "zarr":
        from lazyckpt.containers.zarr_store.writer import ZarrWriter

        return ZarrWriter(target)
    if target.compression is not None:
        raise RefusedError(f"Only a zarr store can be compressed, and this output is {container}.")
    if isinstance(target.location, str) and "://" in target.location and not target.on_hub:
        raise RefusedError("Only a zarr store can be written to a URL. End it in .zarr, or name a local path.")
    if container == "nemo":
        from lazyckpt.containers.nemo.writer import NemoWriter

        return NemoWriter(target)
    if name.endswith(".safetensors"):
        return safetensors_writer.SingleFileWriter(target)
    return safetensors_writer.FolderWriter(target)


def _refuse_foreign_ending(name: str) -> None:
    for ending in _FOREIGN_ENDINGS:
        if name.endswith(ending):
            raise RefusedError(
                f"lazyckpt cannot write a {ending} file. Name a folder, or end the name in .safetensors, .nemo or "
                '.zarr. For a safetensors folder of this very name, pass container="safetensors" (--container).'
            )


def own_checksums(folder: Folder, entry: str | None) -> dict[str, tuple[Node, str]] | None:
    """For an output that has no manifest beside it: each run of bytes, and the CRC32 that it had."""
    if entry is None:
        if not is_zarr_store(folder):
            return None
        from lazyckpt.containers.zarr_store.reader import recorded_checksums

        return recorded_checksums(folder)
    source = folder.file(entry)
    if kind_of_file(source) is not Kind.TAR:
        return {entry: unseal(source)}
    from lazyckpt.containers.nemo import seal

    return {entry: seal.unseal(source)}
