"""The values that a model of vLLM's holds once it is loaded, decoded as its kernels read them."""

import torch

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_FOUR_BIT_FLOATS = torch.cat([_E2M1, -_E2M1])
_EXPERT_PREFIXES = ("w13_", "w2_")


def held_values(model):
    """Each weight and bias by name, as float32, and the names of those that are held quantized."""
    values = {}
    quantized = []
    for path, module in model.named_modules():
        parameters = {name: parameter.data for name, parameter in module.named_parameters(recurse=False)}
        for prefix in ("", *_EXPERT_PREFIXES):
            start = f"{prefix}weight"
            parts = {name.removeprefix(start): data for name, data in parameters.items() if name.startswith(start)}
            if "_scale" in parts or "_scale_inv" in parts:
                values[f"{path}.{start}"] = _decode(module, prefix, parts)
                quantized.append(f"{path}.{start}")
        for name, data in parameters.items():
            values.setdefault(f"{path}.{name}", data.float())
    return values, quantized


def _decode(module, prefix, parts):
    codes = parts.get("_packed", parts.get(""))
    scales = parts.get("_scale_inv", parts.get("_scale"))
    if codes.dtype is torch.uint8:
        return _four_bit_floats(codes, scales, parts.get("_global_scale"), is_experts=bool(prefix))
    if codes.dtype is torch.int32:
        if prefix and getattr(getattr(module, f"{prefix}weight_packed"), "is_transposed", False):
            codes = codes.mT
            scales = scales.mT
        scheme = getattr(module, "scheme", None) or module.quant_method
        return _integers(codes, scales, parts.get("_zero_point"), scheme.num_bits)
    block = getattr(module, "weight_block_size", None) or (1, codes.shape[-1])
    return codes.float() * _spread(scales, block, codes.shape)


def _four_bit_floats(codes, scales, global_scales, is_experts):
    nibbles = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2)
    values = _FOUR_BIT_FLOATS[nibbles.long()]
    if global_scales is None:
        return values * _spread(2 ** (scales.float() - 127), (1, 32), values.shape)
    # `process_weights_after_loading` keeps each expert's first global scale, and a joined matrix's largest.
    kept = global_scales.reshape(len(codes), -1, 1)[:, :1] if is_experts else global_scales.max()
    return values * _spread(scales, (1, 16), values.shape) / kept


def _integers(words, scales, zero_words, bits):
    values = _unpacked(words, bits)
    group = (1, values.shape[-1] // scales.shape[-1])
    zeros = 1 << (bits - 1)
    if zero_words is not None:
        zeros = _spread(_unpacked(zero_words.mT, bits).mT, group, values.shape)
    return (values - zeros) * _spread(scales, group, values.shape)


def _unpacked(words, bits):
    fields = words[..., None] >> torch.arange(0, 32, bits)
    return (fields & ((1 << bits) - 1)).flatten(-2).float()


def _spread(grid, block, shape):
    """One value for each element, from one for each block. The last blocks may be partial."""
    height, width = block
    rows, columns = shape[-2:]
    return grid.float().repeat_interleave(height, -2).repeat_interleave(width, -1)[..., :rows, :columns]
