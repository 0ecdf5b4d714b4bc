"""The translations of settings that several model types share: patterns of layers, windows and routing."""

from typing import Any

from lazyckpt.architectures.settings_rope import PARAMETERS
from lazyckpt.architectures.settings_rules import FULL_ATTENTION, SLIDING_ATTENTION
from lazyckpt.architectures.sizes import is_size
from lazyckpt.namings.mlx.record import Translator
from lazyckpt.namings.mlx.rope import plain_rope
from lazyckpt.namings.mlx.translation import LAYER_TYPES, WINDOW, Translation

FULL, SLIDING = FULL_ATTENTION, SLIDING_ATTENTION
LINEAR = "linear_attention"
MLP_TYPES = "mlp_layer_types"
_DENSE_COUNT = "first_k_dense_replace"


def stating(**keys: Any) -> Translator:
    """Builds a translator that gives mlx-lm these config keys, whatever the config says."""
    return lambda model: model.state(**keys)


def assuming(**keys: Any) -> Translator:
    """Builds a translator for config keys that transformers has built in, and that mlx-lm must be told."""
    return lambda model: model.assume(**keys)


def require_layer_types(model: Translation, allowed: tuple[str, ...], needed: tuple[str, ...] = ()) -> list[Any]:
    """Returns `layer_types`. Objects unless each is `allowed`, and there is a layer of each `needed` type."""
    kinds = model.by_layer(LAYER_TYPES)
    model.require(LAYER_TYPES, all(kind in allowed for kind in kinds))
    if missing := [kind for kind in needed if kind not in kinds]:
        lack = f"no {missing[0]} among num_hidden_layers = {len(kinds)}"
        model.require(LAYER_TYPES, condition=False, value=lack)
    return kinds


def pass_window(model: Translation) -> None:
    """Gives mlx-lm the size of the sliding window, if any layer has one."""
    model.require(WINDOW, SLIDING not in model[LAYER_TYPES] or is_size(model.get(WINDOW)))


def listed_windows(*needed: str) -> Translator:
    """Builds a translator for a model whose `layer_types` mlx-lm reads. It needs a layer of each of these types."""

    def translate(model: Translation) -> None:
        model.state(layer_types=require_layer_types(model, (FULL, SLIDING), needed))
        pass_window(model)

    return translate


def periodic(key: str, usual: str) -> Translator:
    """Builds a translator for a model in which mlx-lm gives full attention to each nth layer, with n under `key`."""

    def translate(model: Translation) -> None:
        kinds = require_layer_types(model, (FULL, usual), (FULL, usual) if usual == LINEAR else (FULL,))
        if usual == SLIDING:
            pass_window(model)
        if FULL in kinds:
            period = kinds.index(FULL) + 1
            model.require(LAYER_TYPES, kinds == [usual if (number + 1) % period else FULL for number in model.layers])
            model.state(**{key: period})
        elif key in model.section:
            model.require(key, condition=False)

    return translate


def no_listed_windows(model: Translation) -> None:
    """Objects to sliding layers in `layer_types`, where mlx-lm reads that list and transformers does not."""
    kinds = model.section.get(LAYER_TYPES)
    model.require(LAYER_TYPES, kinds is None or kinds == [FULL] * len(model.layers))
    if WINDOW not in model:
        model.accept(WINDOW)


def mlp_types(model: Translation) -> list[Any]:
    """Returns `mlp_layer_types`, the list that tells dense layers from those with experts, worked out if unstated."""
    if model.get(MLP_TYPES) is None:
        count = model.count(_DENSE_COUNT, least=0)
        model[MLP_TYPES] = ["dense" if number < count else "sparse" for number in model.layers]
    kinds = model.by_layer(MLP_TYPES)
    model.require(MLP_TYPES, all(kind in ("dense", "sparse") for kind in kinds))
    model.accept(_DENSE_COUNT)
    return kinds


def dense_layers_first(model: Translation) -> None:
    """Tells mlx-lm how many dense layers come before those with experts. Objects to any other order."""
    kinds = mlp_types(model)
    model.require(MLP_TYPES, kinds == sorted(kinds, key=lambda kind: kind != "dense"))
    model.state(first_k_dense_replace=kinds.count("dense"))


def normalized_routing(model: Translation) -> None:
    """Objects to one expert per token with a normalized weight: transformers makes that 1, and mlx-lm leaves it."""
    if model.get("num_experts_per_tok") == 1 and model.get("norm_topk_prob", True):
        model.require("num_experts_per_tok", condition=False)


def latent_attention(model: Translation) -> None:
    """Accepts the sizes that multi-head latent attention works out from others. Refuses a rank of zero."""
    for key in ("kv_lora_rank", "q_lora_rank"):
        if model.get(key) is not None:
            model.count(key)
    model.accept("head_dim", "qk_head_dim", "num_key_value_heads")


def rope_sections(*usual: int) -> Translator:
    """Builds a translator that states multimodal RoPE's sections, for which mlx-vlm has other defaults or none."""

    def translate(model: Translation) -> None:
        model[PARAMETERS] = {"mrope_section": list(usual)} | model[PARAMETERS]
        plain_rope(model, also=["interleaved"])

    return translate


def with_older_keys(model: Translation, **older: str) -> None:
    """Lets each older spelling of a setting override the newer one, as transformers does for this model type."""
    for old, new in older.items():
        if model.section.get(old) is not None:
            model[new] = model.section[old]
        model.accept(old)
