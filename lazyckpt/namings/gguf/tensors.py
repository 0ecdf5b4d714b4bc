"""What llama.cpp tells from the name of a GGUF tensor: its layer, and whether it may be quantized."""

import math
import re

from lazyckpt.graph.regions import Shape

_LAYER = re.compile(r"blk\.(\d{1,9})\.")
# Those of `tensor_allows_quantization` in https://github.com/ggml-org/llama.cpp/blob/master/src/llama-quant.cpp.
_NEVER_QUANTIZED = re.compile(
    r"_norm\.weight|ffn_gate_(inp|tid2eid)\.weight|^(position_embd|token_types)\.weight$|attn_rel_b\.weight"
    r"|altup|laurel|per_layer_model_proj|ssm_conv1d|shortconv\.conv\.weight|indexer\.[kq]_proj\.weight"
    r"|time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused)\.weight"
    r"|\.(position_embd|rel_pos|patch_embd|patch_merger)|sam\.(pos_embd|neck\.|net_)|a\.rvq\.codebook|mm\.a\.code_embd"
)
_NEVER_QUANTIZED_IN = {
    "glm5-next": re.compile(
        r"hc_|indexer\.(attn_q_b|attn_k|proj)|indexer_compressor_(gate|ape)"
        r"|(ssm_[fg]_[ab]|ssm_beta|attn_kv_a_mqa|attn_[kv]_b)\.weight"
    )
}


def layer_of(name: str) -> int:
    """The layer number in a GGUF tensor's name, or -1 for a tensor outside the layers."""
    match = _LAYER.match(name)
    return int(match[1]) if match else -1


def is_quantizable(architecture: str, name: str, shape: Shape) -> bool:
    """Whether `llama-quantize` quantizes a GGUF tensor. It leaves vectors, norms, routers and convolutions alone."""
    if math.prod(shape[:-1]) <= 1 or not name.endswith("weight") or _NEVER_QUANTIZED.search(name):
        return False
    return architecture not in _NEVER_QUANTIZED_IN or not _NEVER_QUANTIZED_IN[architecture].search(name)
