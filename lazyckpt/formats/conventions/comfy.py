"""ComfyUI's scaled FP8, which is only read. `fp8_scales` recognises the weights.

Older files have a marker tensor, `scaled_fp8`. Newer ones name each layer's format, in a `comfy_quant` tensor or in
the header. See `convert_old_quants` in https://github.com/comfyanonymous/ComfyUI/blob/master/comfy/utils.py.
"""

from collections.abc import Iterable, Mapping

from lazyckpt.errors import RefusedError
from lazyckpt.formats.listing import Listing
from lazyckpt.graph.node import Node
from lazyckpt.model import marks
from lazyckpt.storage.jsonfile import parse_object

_DESCRIPTOR_ENDING = ".comfy_quant"
DESCRIPTOR = "{module}" + _DESCRIPTOR_ENDING
SCALE = "{module}.scale_weight"

_MARKER = "scaled_fp8"
# Its nvfp4 and mxfp8 have the tensor names of other formats, but their scales lie in another order.
_FORMATS = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fn_rowwise", "float8_e5m2_rowwise")
_HARMLESS_KEYS = {"format", "full_precision_matrix_mult", "orig_dtype", "orig_shape"}


def markers(tensors: Mapping[str, Node]) -> list[str]:
    """The names of ComfyUI's `scaled_fp8` marker tensors, of which a file has one for each scaled model."""
    return [name for name in tensors if name.endswith(_MARKER) and name.rpartition(".")[2] == _MARKER]


def plain_values(listing: Listing, unscaled: Iterable[str]) -> set[str]:
    """Picks the FP8 tensors for which a ComfyUI checkpoint needs no scale, from those that have none."""
    described = set(_described_layers(listing))
    if not described and not markers(listing.tensors):
        return set()
    return {name for name in unscaled if not marks.listed_layer(name, described)}


def refuse_other_formats(listing: Listing) -> None:
    """Refuses a layer in any of ComfyUI's formats but scaled FP8."""
    for layer, description in _described_layers(listing).items():
        settings = description if isinstance(description, dict) else {"format": description}
        unknown = [key for key, value in settings.items() if value and key not in _HARMLESS_KEYS]
        if settings.get("format") not in _FORMATS or unknown:
            options = f" with {unknown[0]}" if unknown else ""
            raise RefusedError(
                f"{layer} is in ComfyUI's format {settings.get('format')!r}{options}, which lazyckpt does not read. "
                "Such a checkpoint can be resharded, but not decoded or edited."
            )


def _described_layers(listing: Listing) -> dict[str, object]:
    names = [name for name in listing.tensors if name.endswith(_DESCRIPTOR_ENDING)]
    layers: dict[str, object] = {}
    for name, data in listing.read(names).items():
        layers[name.removesuffix(_DESCRIPTOR_ENDING)] = parse_object(data, name)
    return layers | marks.header_layers(listing.metadata)
