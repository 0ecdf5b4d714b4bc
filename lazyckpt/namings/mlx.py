"""How mlx-lm holds the weights of the models that `mlx_models.py` lists. Others it may change as they load."""

import re
from collections.abc import Mapping

from lazyckpt.architectures.configs import Config
from lazyckpt.architectures.experts import DOWN, GATE, PROJECTIONS, UP
from lazyckpt.architectures.record import ExpertLayout
from lazyckpt.graph.node import Node
from lazyckpt.graph.views import concatenate, member, reshape, sliced, transpose

SWITCH = re.compile(rf"(?P<parent>.+\.)switch_mlp\.(?P<projection>{GATE}|{UP}|{DOWN})\.weight")
"""A stack of one projection of all experts, as `[experts, out, in]`."""
_LATENT_HEADS = "kv_b_proj.weight"  # mlx-lm holds it as two stacks, with a matrix for each head.
_LATENT_KEYS = "embed_q.weight"
_LATENT_VALUES = "unembed_out.weight"


def unsplit(name: str) -> str:
    """The name of the weight that transformers has, if mlx-lm holds that one split by head."""
    return name.removesuffix(_LATENT_KEYS) + _LATENT_HEADS if name.endswith(_LATENT_KEYS) else name


def latent_stacks(name: str, node: Node, config: Config) -> dict[str, Node]:
    """What mlx-lm has in place of the matrix that expands latent keys and values. Nothing for any other tensor."""
    parent = name.removesuffix(_LATENT_HEADS)
    heads, keys, values = (config.get(key) for key in ("num_attention_heads", "qk_nope_head_dim", "v_head_dim"))
    if parent == name or not (heads and keys and values) or node.shape[0] != heads * (keys + values):
        return {}
    by_head = reshape(node, (heads, keys + values, node.shape[1]))
    columns = range(node.shape[1])
    return {
        parent + _LATENT_KEYS: transpose(sliced(by_head, [range(heads), range(keys), columns])),
        parent + _LATENT_VALUES: sliced(by_head, [range(heads), range(keys, keys + values), columns]),
    }


def switch_name(layer: str, projection: str) -> str:
    """`layer` is the module of the experts."""
    return f"{layer.removesuffix('experts')}switch_mlp.{PROJECTIONS[projection]}.weight"


def as_in_transformers(tensors: Mapping[str, Node], layout: ExpertLayout | None) -> dict[str, dict[str, Node]]:
    """For each dense tensor that mlx-lm holds otherwise, those that transformers has in its place."""
    layout = layout or ExpertLayout()
    leaves = {GATE: layout.gate, UP: layout.up, DOWN: layout.down}
    changes: dict[str, dict[str, Node]] = {}
    for name, node in tensors.items():
        if len(node.shape) != 3:
            continue
        if found := SWITCH.fullmatch(name):
            template = f"{found['parent']}experts.{{}}.{leaves[found['projection']]}.weight"
            changes[name] = {template.format(expert): member(node, expert) for expert in range(node.shape[0])}
        parent = name.removesuffix(_LATENT_KEYS)
        if parent != name and (values := tensors.get(parent + _LATENT_VALUES)):
            by_head = concatenate([transpose(node), values], 1)
            heads, rows, rank = by_head.shape
            changes[name] = {parent + _LATENT_HEADS: reshape(by_head, (heads * rows, rank))}
            changes[parent + _LATENT_VALUES] = {}
    return changes
