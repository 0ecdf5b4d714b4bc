"""The containers that can be written, and the choice among them."""

import pkgutil

from lazyckpt.containers.layout import Writer
from lazyckpt.errors import RefusedError
from lazyckpt.model import Model
from lazyckpt.storage.destination import Destination

# A container's name is also its ending. Each writer is imported only when it is chosen.
_WRITERS = {
    "safetensors": "lazyckpt.containers.safetensors_writer:SafetensorsWriter",
    "nemo": "lazyckpt.containers.nemo.writer:NemoWriter",
    "zarr": "lazyckpt.containers.zarr_store.writer:ZarrWriter",
    "gguf": "lazyckpt.containers.gguf.writer:GgufWriter",
}
CONTAINERS = tuple(_WRITERS)

# A folder of safetensors under one of these names would pass for what it is not.
_FOREIGN_ENDINGS = (
    *(".bin", ".ckpt", ".distcp", ".pickle", ".pkl", ".pt", ".pte", ".pth"),
    *(".engine", ".ggml", ".mlmodel", ".mlpackage", ".onnx", ".tflite"),
    *(".h5", ".hdf5", ".keras", ".msgpack", ".npy", ".npz", ".pb"),
    *(".tar", ".tar.gz", ".tgz", ".zip"),
)


def _choose_container(destination: Destination, container: str | None) -> str:
    """The output's file format: `container` if it is given, or else by the destination's ending, as in `.zarr`."""
    if container is not None:
        if container not in CONTAINERS:
            raise RefusedError(f"Unknown container {container!r}. Choose from: {', '.join(CONTAINERS)}.")
        return container
    name = destination.name.lower()
    for known in CONTAINERS:
        if name.endswith(f".{known}"):
            return known
    for ending in _FOREIGN_ENDINGS:
        if name.endswith(ending):
            endings = ", ".join(f".{known}" for known in CONTAINERS)
            raise RefusedError(
                f"lazyckpt cannot write a {ending} file. Name a folder, or use one of the endings {endings}. "
                'For a safetensors folder of this very name, pass container="safetensors" (--container).'
            )
    return "safetensors"


def unusable_options(destination: Destination, container: str | None) -> set[str]:
    """The options of `save` that only other containers or stores take, and that this output would refuse."""
    container = _choose_container(destination, container)
    writer: Writer = pkgutil.resolve_name(_WRITERS[container])(destination, 1, None)
    is_usable = {
        "pre_tokenizer": container == "gguf",
        "compression": writer.compresses,
        "copy": writer.takes_side_files,
        "create_pr": destination.on_hub,
        "commit_message": destination.on_hub,
    }
    return {name for name, usable in is_usable.items() if not usable}


def writer_for(
    model: Model,
    destination: Destination,
    container: str | None,
    max_shard_size: int,
    compression: str | None,
    pre_tokenizer: str | None,
) -> Writer:
    """Chooses the writer of the output's file format: the `container` named, or else by the destination's ending."""
    container = _choose_container(destination, container)
    if container != "gguf" and not model.root.fits_in_folder:
        raise RefusedError(
            f"Only a GGUF can hold weights in llama.cpp's types, and {destination.label} does not end in .gguf. "
            "For a transformers folder, call dequantize (--dequantize) first."
        )
    if container != "gguf" and model.adapts:
        raise RefusedError(
            f"like makes a LoRA for llama.cpp of an adapter, and {destination.label} does not end in .gguf. "
            "For a merged model, open the base and call lora_merge (--lora)."
        )
    if container != "gguf" and pre_tokenizer is not None:
        raise RefusedError(f"Only a GGUF has a pre_tokenizer, and this output is {container}.")
    if container != "nemo" and model.container:
        from lazyckpt.containers.nemo.reader import refuse_unmerged_ranks

        refuse_unmerged_ranks(model)
    writer: Writer = pkgutil.resolve_name(_WRITERS[container])(destination, max_shard_size, compression)
    if compression is not None and not writer.compresses:
        raise RefusedError(f"Only a zarr store can be compressed, and this output is {container}.")
    return writer
