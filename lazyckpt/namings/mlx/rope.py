"""Restates a model's rotary position embedding (RoPE) as mlx-lm reads it."""

import math
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from lazyckpt.architectures.configs import Config
from lazyckpt.architectures.settings import is_same
from lazyckpt.architectures.settings_rope import PARAMETERS, PARTIAL, SCALING, THETA, as_stated, unread_parameters
from lazyckpt.architectures.sizes import is_positive, is_size
from lazyckpt.namings.checked import Settings

if TYPE_CHECKING:
    from lazyckpt.namings.mlx.translation import Translation

TYPE = "rope_type"
ORIGINAL_CONTEXT = "original_max_position_embeddings"
UNSCALED = ("default",)
SCALED = ("default", "linear", "dynamic", "llama3", "yarn")
"""The usual kinds of RoPE in mlx-lm. Of longrope it takes the long factors at every length, unlike transformers."""
_FOLLOWED = {
    "linear": ("factor",),
    "dynamic": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "attention_factor"),
    "proportional": ("factor", PARTIAL),
}
# Sections only tell a picture's axes apart, and text has one position for all three.
_ALWAYS_FOLLOWED = (TYPE, THETA, ORIGINAL_CONTEXT, "max_position_embeddings", "mrope_section", "mrope_interleaved")


def checked_rope(
    model: "Translation", rope: Config, kinds: Collection[str], also: Collection[str] = ()
) -> dict[str, Any]:
    """One set of RoPE parameters, as mlx-lm must be given them. Objects to any that it does not follow.

    mlx-lm follows these `kinds` of RoPE here, with their usual parameters and those in `also`.
    """
    kind = str(rope.get(TYPE))
    if PARTIAL in rope:
        Settings(rope).number(PARTIAL)
    model.accept(PARAMETERS)
    model.require(f"{PARAMETERS}.{TYPE}", kind in kinds, kind)
    if kind not in kinds:
        return as_stated(rope)
    followed = {*_ALWAYS_FOLLOWED, *_FOLLOWED.get(kind, ()), *also, *unread_parameters(rope)}
    for name in [name for name in rope if name not in followed]:
        model.require(f"{PARAMETERS}.{name}", condition=False, value=rope[name])
    if "qk_rope_head_dim" not in model and kind != "proportional":
        _require_pairs(model, rope.get(PARTIAL, 1))
    partial = {PARTIAL: rope.get(PARTIAL, 1.0)} if PARTIAL in also else {}
    return as_stated(rope) | partial | (_attention_scale(model, rope) if kind == "yarn" else {})


def _require_pairs(model: "Translation", share: Any) -> None:
    """Objects unless RoPE turns a positive, even number of each head's channels. transformers runs others too."""
    size = model.get("head_dim") or model.count("hidden_size") // model.count("num_attention_heads")
    turned = int(size * share) if is_size(size) and is_positive(share) and share <= 1 else 0
    if not turned or turned % 2:
        cause = f"{share} of head_dim = {size}, with hidden_size and num_attention_heads as they are"
        model.require(f"{PARAMETERS}.{PARTIAL}", condition=False, value=cause)


def _attention_scale(model: "Translation", yarn: Config) -> dict[str, float]:
    """The `mscale` from which mlx-lm derives the attention factor that transformers has, if it would derive another."""
    factor, top, bottom, stated = map(yarn.get, ("factor", "mscale", "mscale_all_dim", "attention_factor"))
    if not all(map(is_positive, (factor, top or 1, bottom or 1, stated or 1))):
        model.require(PARAMETERS, condition=False)
        return {}
    growth = 0.1 * math.log(max(yarn["factor"], 1))

    def scale(weight: float) -> float:
        return 1 + growth * weight

    wanted = stated or (scale(top) / scale(bottom) if top and bottom else scale(1))
    if is_same(float(wanted), scale(1 if top is None else top or 0) / scale(bottom or 0)):
        return {}
    model.require(f"{PARAMETERS}.attention_factor", growth, wanted)
    # transformers goes by `attention_factor` where there is one, so it still reads the same model.
    return {"attention_factor": wanted, "mscale": (wanted * scale(bottom or 0) - 1) / growth} if growth else {}


def scaling_of(rope: Config) -> dict[str, Any] | None:
    """RoPE parameters as a value for the older key `rope_scaling`. None if there is nothing to say."""
    if rope.get(TYPE) == "default" and "mrope_section" not in rope:
        return None
    # Some of mlx-lm's models look only for `type`.
    return {"type": rope.get(TYPE), **{name: value for name, value in rope.items() if name not in (THETA, PARTIAL)}}


def plain_rope(model: "Translation", also: Collection[str] = ()) -> dict[str, Any]:
    """States a RoPE that all layers share, under each key that mlx-lm reads, and returns its parameters."""
    code = model.code
    kinds = model.model.ropes or (SCALED if code.reads(SCALING) else UNSCALED)
    rope = checked_rope(model, model[PARAMETERS], kinds, [*also, *[PARTIAL] * code.reads(PARTIAL)])
    model.state(rope_theta=rope.get(THETA))
    if code.reads(PARAMETERS) and model.model.ropes:  # It takes all from the newer key.
        model.accept(SCALING)
    elif SCALING in code.keys:
        model.state(rope_scaling=scaling_of(rope))
    if PARTIAL in rope:
        model.state(partial_rotary_factor=rope[PARTIAL])
    if PARAMETERS in code.keys:
        model.state(rope_parameters=rope)
    return rope


def rope_by_layer_type(model: "Translation", also: Collection[str] = ()) -> None:
    """States `rope_parameters` with a RoPE for each type of layer."""
    stated = model.section.get(PARAMETERS)
    ropes = {
        kind: checked_rope(model, rope, model.model.ropes or SCALED, also) for kind, rope in model[PARAMETERS].items()
    }
    model.state(rope_parameters=(stated if isinstance(stated, dict) else {}) | ropes)
