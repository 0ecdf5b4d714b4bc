"""Integer weights as compressed-tensors decodes them."""

from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme


def arguments(bits, group_size=128, *, asymmetric=False):
    layout = {"strategy": "channel"} if group_size == -1 else {"strategy": "group", "group_size": group_size}
    return {"num_bits": bits, "type": "int", "symmetric": not asymmetric, **layout}


def compressor(settings, format="pack-quantized"):
    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**settings))
    return BaseCompressor.get_value_from_registry(format), scheme


def their_decoding(tensors, settings, format="pack-quantized"):
    tool, scheme = compressor(settings, format)
    parts = {name.removeprefix("a."): part for name, part in tensors.items() if name.startswith("a.")}
    return tool.decompress(parts, scheme)["weight"]
