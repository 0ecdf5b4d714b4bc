"""How mlx-lm holds the models that it is known to load, and what it needs of their configs.

Others it may rename, turn or shift as they load. A test loads each of these, and compares logits.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from lazyckpt.architectures.configs import Config
from lazyckpt.architectures.experts import DOWN, GATE, PROJECTIONS, UP
from lazyckpt.architectures.record import ExpertLayout
from lazyckpt.architectures.sizes import is_size
from lazyckpt.graph.node import Node
from lazyckpt.graph.views import concatenate, member, reshape, sliced, transpose

MODEL_TYPES = (
    *("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi3", "granite", "smollm3"),
    *("olmo2", "olmo3", "glm4", "cohere", "starcoder2", "seed_oss"),
    *("mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "glm4_moe", "deepseek_v3"),
)
ALWAYS_TIED = ("gemma", "gemma2", "cohere")
"""It builds these without an output head."""
IGNORE_ROPE_SCALING = (
    "gemma",
    "gemma2",
    "glm4",
    "cohere",
    "starcoder2",
    "mixtral",
    "qwen2_moe",
    "qwen3_moe",
    "glm4_moe",
)

SWITCH = re.compile(rf"(?P<parent>.+\.)switch_mlp\.(?P<projection>{GATE}|{UP}|{DOWN})\.weight")
"""A stack of one projection of all experts, as `[experts, out, in]`."""
_LATENT_HEADS = "kv_b_proj.weight"  # mlx-lm holds it as two stacks, with a matrix for each head.
_LATENT_KEYS = "embed_q.weight"
_LATENT_VALUES = "unembed_out.weight"
_FULL = "full_attention"
_SLIDING = "sliding_attention"


def is_stack(name: str) -> bool:
    """Whether a tensor with three axes is one of mlx-lm's stacks of `[out, in]` matrices."""
    return name.endswith((_LATENT_KEYS, _LATENT_VALUES)) or SWITCH.fullmatch(name) is not None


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


def older_keys(config: Config) -> dict[str, Any]:
    """What mlx-lm asks for, and transformers 5 leaves out or calls otherwise."""
    keys = _older_rope_keys(config)
    if config.get("model_type") == "qwen3_moe" and "num_local_experts" in config:
        keys["num_experts"] = config["num_local_experts"]
    needs_head_size = config.get("model_type") in ("qwen3_moe", "glm4_moe")
    if needs_head_size and is_size(config.get("hidden_size")) and is_size(config.get("num_attention_heads")):
        keys["head_dim"] = config["hidden_size"] // config["num_attention_heads"]
    return keys


def ignored_settings(config: Config) -> Iterator[str]:
    """Those of the config that change the results, and that mlx-lm does not follow."""
    if config.get("rope_scaling") and config.get("model_type") in IGNORE_ROPE_SCALING:
        yield "rope_scaling"
    theta = _older_rope_keys(config).get("rope_theta")
    if theta is not None and theta != config.get("rope_theta"):
        yield "rope_parameters"
    period: Any = config.get("sliding_window_pattern")
    kinds = config.get("layer_types") or ()
    if config.get("model_type") == "gemma3_text" and is_size(period):
        regular = [_SLIDING if number % period else _FULL for number in range(1, len(kinds) + 1)]
        if list(kinds) != regular:
            yield "layer_types"


def _older_rope_keys(config: Config) -> dict[str, Any]:
    """mlx-lm ignores the `rope_parameters` of transformers 5, and would silently take its own defaults."""
    rope = config.get("rope_parameters")
    if not isinstance(rope, dict):
        return {}
    keys: dict[str, Any] = {}
    if isinstance(rope.get(_FULL), dict):
        keys["rope_local_base_freq"] = rope.get(_SLIDING, {}).get("rope_theta")
        if _FULL in config.get("layer_types", ()):
            keys["sliding_window_pattern"] = config["layer_types"].index(_FULL) + 1
        rope = rope[_FULL]
    keys |= {key: rope.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    keys = {key: value for key, value in keys.items() if value is not None}
    is_scaled = rope.get("rope_type", "default") != "default"
    # Some of its models look only for `type`.
    return keys | {"rope_scaling": {"type": rope["rope_type"], **rope} if is_scaled else None}
