"""File formats that hold tensors: recognising and indexing them, and laying out new ones."""

from lazyckpt.containers import safetensors_reader, safetensors_writer
from lazyckpt.containers.layout import Target, Writer
from lazyckpt.errors import RefusedError, some
from lazyckpt.graph.model import Model
from lazyckpt.storage.folder import Folder

CONTAINERS = ("safetensors",)


def read_model(folder: Folder, entry: str | None) -> Model:
    """Indexes a folder, or the one file `entry` in it."""
    if model := safetensors_reader.read(folder, entry):
        return model
    raise RefusedError(f"{folder.label} holds no weights that lazyckpt reads: found {some(folder.names) or 'nothing'}.")


def writer_for(target: Target, container: str | None) -> Writer:
    if container not in (None, *CONTAINERS):
        raise RefusedError(f"Unknown container {container!r}. Choose from: {', '.join(CONTAINERS)}.")
    if target.name.endswith(".safetensors"):
        return safetensors_writer.SingleFileWriter(target)
    return safetensors_writer.FolderWriter(target)
