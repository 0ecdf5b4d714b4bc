"""The GGUF keys, built-in settings and limits that many architectures share."""

from collections.abc import Sequence
from typing import Any

from lazyckpt.architectures.settings_rules import FULL_ATTENTION, SLIDING_ATTENTION
from lazyckpt.namings.checked import Settings
from lazyckpt.namings.gguf import rope
from lazyckpt.namings.gguf.record import TENSOR_NAMES, Derived, Key, Limit, common_keys
from lazyckpt.namings.gguf.rules import size_of
from lazyckpt.namings.naming import Condition

MOST_LAYERS = 512
"""llama.cpp's own limit."""
WINDOW = "attention.sliding_window"
PATTERN = "attention.sliding_window_pattern"
SHARED_WIDTH = "expert_shared_feed_forward_length"
LINEAR_ATTENTION = "linear_attention"
GATING = "expert_gating_func"
SOFTMAX, SIGMOID = 1, 2
"""The values of `GATING`."""

WIDTH = Key("feed_forward_length", "intermediate_size")
KEY_HEADS = Key("attention.head_count_kv", "num_key_value_heads")
HEADS = (KEY_HEADS, Key("attention.key_length", "head_dim"))
DENSE = (WIDTH, *HEADS)
USED_EXPERTS = Key("expert_used_count", "num_experts_per_tok")
EXPERT_WIDTH = Key("expert_feed_forward_length", "moe_intermediate_size")
LOCAL_EXPERTS = (Key("expert_count", "num_local_experts"), USED_EXPERTS)
EXPERTS = (Key("expert_count", "num_experts"), USED_EXPERTS, EXPERT_WIDTH)
DENSE_LAYERS = Key("leading_dense_block_count", "first_k_dense_replace", absent=0)
ROUTED_SCALE = Key("expert_weights_scale", "routed_scaling_factor", float, absent=1.0)
ROUTED_EXPERTS = (
    Key("expert_count", "n_routed_experts"),
    USED_EXPERTS,
    EXPERT_WIDTH,
    Key("expert_shared_count", "n_shared_experts"),
    Key("expert_group_count", "n_group", absent=1),
    Key("expert_group_used_count", "topk_group", absent=1),
    DENSE_LAYERS,
    ROUTED_SCALE,
    Key("expert_weights_norm", "norm_topk_prob", bool, absent=False),
)
"""The keys of DeepSeek-V3's kind of router, with shared experts and some dense layers first."""

SILU = {"hidden_act": "silu"}
NO_WINDOW = {**SILU, "use_sliding_window": False}
SIGMOID_ROUTING = {**SILU, "scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}


def _even_head_size(settings: Settings) -> int:
    size, rest = divmod(settings.count("hidden_size"), settings.count("num_attention_heads"))
    if rest:
        raise settings.unexpected("hidden_size", "a multiple of num_attention_heads")
    return size


HEADS_FILL_WIDTH: dict[str, Any] = {"head_dim": _even_head_size}
"""For architectures in which llama.cpp takes the query heads together to be as wide as the hidden state."""
ALL_KEY_HEADS: dict[str, Any] = {"num_key_value_heads": lambda settings: settings.count("num_attention_heads")}
LOCAL_THETA = {"rope.freq_base_swa": rope.local_theta}

# transformers has 1e-6 built in for some inner norms, where llama.cpp takes the setting.
SMALL_EPSILON = Limit("rms_norm_eps", "of at most 1e-5", lambda settings: settings.number("rms_norm_eps") <= 1e-5)
ONE_THETA = Limit(
    "rope_parameters",
    "whose rope_theta is the same in all layers",
    lambda settings: rope.local_theta(settings) == rope.parameters(settings).get("rope_theta"),
)
"""For architectures in which llama.cpp gives the sliding layers the RoPE base of the others."""
_GELUS = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")


def gelu(setting: str) -> Limit:
    """Requires one of the forms of GELU. They differ by less than llama.cpp's float16 table of it rounds."""
    return Limit(setting, f"among {', '.join(_GELUS)}", lambda settings: settings.get(setting) in _GELUS)


def positive(setting: str) -> Limit:
    """Requires a count, such as that of shared experts, to be at least one."""
    return Limit(setting, "of at least 1", lambda settings: settings.count(setting, least=0) > 0)


def both_kinds(kind: str, setting: str = "layer_types") -> Limit:
    """Requires some layers to be of this kind and some not. llama.cpp aborts if one of its two caches is unused."""
    needed = f"in which some of the num_hidden_layers are {kind}, but not all"
    return Limit(setting, needed, lambda settings: len(set(layers_of_kind(settings, kind, setting))) == 2)


def layer_norm_keys(epsilon: str) -> Sequence[Key]:
    """The common GGUF keys of a decoder with LayerNorm, whose config calls the norm's epsilon `epsilon`."""
    return common_keys(Key("attention.layer_norm_epsilon", epsilon, float))


def size(name: str) -> Derived:
    """A function that computes a size from the settings, given as in a weight's shape: `4*hidden`."""
    return lambda settings: size_of(name, settings)


def constant(value: Any) -> Derived:
    """A function of the settings, or of a GGUF's keys, that always gives `value`."""
    return lambda settings: value


def full_every(period: int, settings: Settings, others: str = SLIDING_ATTENTION) -> list[str]:
    """The `layer_types` in which each `period`th layer has full attention."""
    return [others if (layer + 1) % period else FULL_ATTENTION for layer in layer_numbers(settings)]


def windows(period: int) -> dict[str, Any]:
    """The built-in `layer_types` of an architecture in which all layers slide, except each `period`th."""
    return {"layer_types": lambda settings: full_every(period, settings)}


def layers_of_kind(settings: Settings, kind: str, setting: str = "layer_types") -> list[bool]:
    """For each layer, whether a per-layer list of the config, such as `layer_types`, says `kind`."""
    kinds = settings.get(setting)
    count = settings.count("num_hidden_layers")
    if not isinstance(kinds, list) or len(kinds) < count:
        raise settings.unexpected(setting, f"a list with an entry for each of the {count} layers")
    return [entry == kind for entry in kinds[:count]]


def by_layer(keys: Settings, name: str) -> list[Any]:
    """The value in each layer of a GGUF key that holds either one value for all layers, or a list."""
    value = keys.get(name)
    count = keys.count("block_count", most=MOST_LAYERS)
    if value is None or (isinstance(value, list) and len(value) < count):
        raise keys.unexpected(name, f"one value, or one for each of the {count} layers")
    return value[:count] if isinstance(value, list) else [value] * count


def counts_by_layer(keys: Settings, name: str) -> list[int]:
    """The count in each layer, zero or more, of a GGUF key that holds either one for all layers, or a list."""
    return [Settings.of({name: count}, keys.label).count(name, least=0) for count in by_layer(keys, name)]


def layer_numbers(settings: Settings) -> range:
    return range(settings.count("num_hidden_layers", most=MOST_LAYERS))


def listed(settings: Settings, name: str) -> list[Any]:
    """The first entries of a list in the config, one for each layer."""
    layers_of_kind(settings, "", name)
    return list(settings[name][: settings["num_hidden_layers"]])


def section(settings: Settings, name: str) -> dict[str, Any]:
    """A nested object of the config. Empty if it has none."""
    found = settings.get(name) or {}
    if not isinstance(found, dict):
        raise settings.unexpected(name, "an object")
    return found


def in_layers(kind: str, setting: str = "layer_types", *, wanted: bool = True) -> Condition:
    """A condition for a weight rule: that the layer is of this kind, or with `wanted=False` that it is not."""
    return lambda settings, layer: layers_of_kind(settings, kind, setting)[layer] == wanted


def has_tensor(keys: Settings, name: str) -> list[bool]:
    """For each layer of a GGUF, whether it has the tensor `name`, such as `ffn_gate_inp.weight`."""
    return [f"blk.{layer}.{name}" in keys[TENSOR_NAMES] for layer in range(keys.count("block_count"))]


def sliding_layers(settings: Settings) -> list[bool]:
    return layers_of_kind(settings, SLIDING_ATTENTION)


def sliding_types(keys: Settings, period: int = 0, *, full_first: bool = False) -> list[str]:
    """The `layer_types` that a GGUF's pattern of sliding windows stands for: a list, or a period of full attention."""
    pattern = keys.get(PATTERN, period)
    if not isinstance(pattern, list):
        period = Settings.of({PATTERN: pattern}, keys.label).count(PATTERN)
        pattern = [(layer + (not full_first)) % period for layer in range(keys.count("block_count"))]
    slides = by_layer(Settings.of({**keys, PATTERN: pattern}, keys.label), PATTERN)
    return [SLIDING_ATTENTION if flag else FULL_ATTENTION for flag in slides]


def hybrid_key_heads(settings: Settings) -> list[int]:
    """The key heads of each layer of a hybrid model, where zero tells llama.cpp that a layer has no attention."""
    return [settings.count("num_key_value_heads") * attends for attends in layers_of_kind(settings, FULL_ATTENTION)]


def hybrid_types(keys: Settings, others: str = LINEAR_ATTENTION) -> list[str]:
    """The `layer_types` of a hybrid GGUF, in which the layers without key heads are of the kind `others`."""
    return [FULL_ATTENTION if count else others for count in counts_by_layer(keys, KEY_HEADS.gguf)]


def most_key_heads(keys: Settings) -> int:
    return max(counts_by_layer(keys, KEY_HEADS.gguf))


def leading_dense_layers(settings: Settings) -> int:
    """How many of the first `mlp_layer_types` are dense."""
    return [*layers_of_kind(settings, "dense", "mlp_layer_types"), False].index(False)


def dense_then_sparse(settings: Settings) -> list[str]:
    """The `mlp_layer_types` in which the first `first_k_dense_replace` layers have no experts."""
    dense = settings.count("first_k_dense_replace", least=0)
    return ["dense" if layer < dense else "sparse" for layer in layer_numbers(settings)]


def with_dense_layers(stated: Settings) -> dict[str, Any]:
    """Completes `first_k_dense_replace` from `mlp_layer_types`, which decides in transformers, or the reverse."""
    if stated.get("mlp_layer_types") is not None:
        return {"first_k_dense_replace": leading_dense_layers(stated)}
    kinds = dense_then_sparse(Settings({"first_k_dense_replace": 1, **stated}))
    return {"mlp_layer_types": kinds, "first_k_dense_replace": kinds.count("dense")}


def mlp_types(keys: Settings) -> list[str]:
    """Tells the layers with experts from those without, by whether a GGUF has a router for them."""
    return ["sparse" if has_router else "dense" for has_router in has_tensor(keys, "ffn_gate_inp.weight")]


DENSE_FIRST = {"mlp_layer_types": dense_then_sparse}
"""For architectures in which llama.cpp has experts in all layers after the first few."""
WINDOW_LIMITS = (both_kinds(SLIDING_ATTENTION), positive("sliding_window"))
"""For architectures in which llama.cpp always keeps one cache for the sliding layers and one for the others."""
IS_DENSE, IS_SPARSE = (in_layers("dense", "mlp_layer_types", wanted=wanted) for wanted in (True, False))
NORMALIZED_SIGMOID: dict[str, Derived] = {"expert_weights_norm": constant(value=True), GATING: constant(SIGMOID)}


def every_fourth_full(period: str) -> Limit:
    """Requires each fourth layer to have full attention, and the others to slide. The setting `period` implies that."""
    needed = f"(or {period}) that give each fourth of num_hidden_layers full attention"
    return Limit("layer_types", needed, lambda settings: settings.get("layer_types") == full_every(4, settings))


def clamps(setting: str) -> Derived:
    """A function that gives each layer's limit on SwiGLU's factors, from a number or a list. Zero is no limit."""

    def of_layers(settings: Settings) -> list[float] | None:
        stated = settings.get(setting)
        limits = listed(settings, setting) if isinstance(stated, list) else [stated for _ in layer_numbers(settings)]
        numbers = [Settings({setting: limit}).number(setting) if limit else 0.0 for limit in limits]
        return None if stated is None else numbers

    return of_layers


def stated_clamps(key: str) -> Derived:
    """A function that gives a GGUF's limits on SwiGLU's factors by layer, or None if it has none."""
    return lambda stated: by_layer(stated, key) if key in stated else None
