"""mlx-lm's adapters: `lora_a` and `lora_b`, which are the transposes of PEFT's, and DoRA's `m`.

https://github.com/ml-explore/mlx-lm/blob/main/mlx_lm/tuner/lora.py
"""

from collections.abc import Container

from lazyckpt.errors import RefusedError
from lazyckpt.graph.node import Node
from lazyckpt.graph.views import transpose

_LETTERS = {"lora_a": "A", "lora_b": "B"}


def as_in_peft(key: str, node: Node, keys: Container[str]) -> tuple[str, Node]:
    """Converts one tensor of an mlx-lm adapter to PEFT's name and orientation. Any other is returned as it is."""
    module, _, leaf = key.rpartition(".")
    is_embedding = "embed" in module.rpartition(".")[2]
    if leaf == "m" and f"{module}.lora_a" in keys:
        if is_embedding:
            raise RefusedError(f"{key}: mlx-lm's DoRA of an embedding is not supported. Fuse it with mlx_lm.fuse.")
        return f"{module}.lora_magnitude_vector", node
    if leaf not in _LETTERS:
        return key, node
    letter = _LETTERS[leaf]
    if len(node.shape) != 2:  # A stack, with one matrix for each expert, is not transposed.
        return f"{module.replace('.switch_mlp.', '.experts.')}.lora_{letter}.weight", node
    return f"{module}.lora_embedding_{letter}" if is_embedding else f"{module}.lora_{letter}.weight", transpose(node)
