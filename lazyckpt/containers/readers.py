"""The containers that lazyckpt reads. A new one is a module, and an entry in one of the two tables.

An entry names its function as text, so that a reader is imported only for a source that needs it.
The function indexes tensors as `Stored` nodes, and hands them to `folder_model.assemble`.
"""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass

from lazyckpt.containers.ranks.names import is_consolidated, is_fsdp, is_zero
from lazyckpt.containers.signatures import Kind, is_nemo_or_distributed, is_zarr_store, kind_of
from lazyckpt.model import Model
from lazyckpt.storage.folder import Folder


@dataclass(frozen=True)
class FileReader:
    """An entry in the table of single-file checkpoint formats: how to recognise a file, and what reads it."""

    name: str
    """What messages call a file of this container."""
    recognises: Callable[[bytes], bool]
    """Whether a file is of this container, judging by its first `SIGNATURE_BYTES`."""
    function: str
    """The reader, as `module:name`. It takes a folder and a file's path in it, and returns a `Model`."""
    lone_ending: str | None = None
    """The file ending by which a folder with one such file, and no other model, opens as that file."""

    def read(self, folder: Folder, path: str) -> Model:
        model: Model = pkgutil.resolve_name(self.function)(folder, path)
        return model


# In each table, the first reader that recognises a source gets it.
FILE_READERS = (
    FileReader(
        "safetensors",
        lambda start: kind_of(start) is Kind.SAFETENSORS,
        "lazyckpt.containers.safetensors_reader:read_lone_file",
    ),
    FileReader(
        "torch",
        lambda start: kind_of(start) in (Kind.ZIP, Kind.LEGACY_TORCH),
        "lazyckpt.containers.pytorch.files:read_lone_file",
    ),
    FileReader(
        ".nemo",
        lambda start: kind_of(start) is Kind.TAR,
        "lazyckpt.containers.nemo.reader:read_archive",
        lone_ending=".nemo",
    ),
    FileReader(
        "GGUF",
        lambda start: kind_of(start) is Kind.GGUF,
        "lazyckpt.containers.gguf.reader:read_file",
        lone_ending=".gguf",
    ),
)
# A test of the names in a folder, and a reader that takes the folder and returns a `Model`, or None after all.
FOLDER_READERS = (
    (is_zarr_store, "lazyckpt.containers.zarr_store.reader:read_store"),
    (is_nemo_or_distributed, "lazyckpt.containers.nemo.reader:read_nemo_folder"),
    (is_zero, "lazyckpt.containers.ranks.zero:read_zero"),
    (is_fsdp, "lazyckpt.containers.ranks.fsdp:read_fsdp"),
    (is_consolidated, "lazyckpt.containers.ranks.consolidated:read_consolidated"),
)
IMATRIX_WRITER = "lazyckpt.containers.gguf.imatrix:as_imatrix"
IMATRIX_READER = "lazyckpt.containers.gguf.imatrix:read_imatrix"
IMATRIX_ENDINGS = (".gguf", ".imatrix", ".dat")
