"""What describes one kind of vision tower to llama.cpp, and the pieces that several kinds share."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lazyckpt.architectures.settings import is_same
from lazyckpt.architectures.settings_rope import PARAMETERS
from lazyckpt.errors import RefusedError
from lazyckpt.namings.checked import Settings
from lazyckpt.namings.naming import LAYER, WeightRule

MOST_LAYERS = 512
CLIP_COLOURS = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
GELUS = ("gelu", "gelu_pytorch_tanh", "gelu_new", "gelu_fast")
"""llama.cpp computes them all by the approximation with tanh."""
# With neither key, llama.cpp takes quick GELU.
_ACTIVATION_KEYS = {**dict.fromkeys(GELUS, "use_gelu"), "silu": "use_silu", "swish": "use_silu", "quick_gelu": None}


class TowerConfig(NamedTuple):
    """The settings from which an `mmproj` file is made, with transformers' defaults filled in."""

    vision: Settings
    whole: Settings
    """The top level of config.json."""
    language: Settings
    processor: Settings
    """The image processor's, which has no defaults filled in."""


class TowerPlan(NamedTuple):
    """The weights and metadata of one model's `mmproj` file."""

    rules: Sequence[WeightRule]
    sizes: Mapping[str, int]
    """The axes that the rules name. `width`, `mlp`, `layers`, `heads`, `patch` and `image` also become keys."""
    epsilon: float
    keys: Mapping[str, Any]
    """Further metadata, without `clip.` before each key."""


@dataclass(frozen=True)
class Tower:
    """How one kind of vision tower, with its projector, is written to an `mmproj` GGUF."""

    projector: str
    """llama.cpp's name for it."""
    vision_type: str
    """The model type whose defaults `vision_config` has."""
    modules: tuple[str, ...]
    """How the names of its weights start, after any `model.`."""
    plan: Callable[[TowerConfig], TowerPlan]
    """Refuses a setting that llama.cpp would not follow."""
    processor_defaults: Mapping[str, Any]
    unused: tuple[str, ...] = ()
    """How the names start of weights that transformers stores, and does not use on images."""
    token_rows: tuple[tuple[str, str], ...] = ()
    """Each tensor that is a row of the language model's embedding, with the text of its token."""


def require(settings: Settings, name: str, needed: str, *, holds: bool) -> None:
    """Refuses the setting `name` unless the condition `holds`. `needed` puts that condition in words."""
    if not holds:
        raise RefusedError(
            f"llama.cpp runs this vision tower only with {name} {needed}, "
            f"and {settings.label} has {settings.get(name)!r:.80}."
        )


def require_values(settings: Settings, **values: Any) -> None:
    """Refuses each setting that differs from the value that llama.cpp has built in."""
    for name, value in values.items():
        require(settings, name, f"= {value!r}", holds=is_same(value, settings.get(name)))


def require_rope(vision: Settings, theta: float) -> None:
    """Refuses any RoPE but the usual one over rows and columns, with the base that llama.cpp has built in."""
    require_values(vision, **{PARAMETERS: {"rope_type": "axial", "rope_theta": theta}})


def require_unequal_widths(vision: Settings, name: str, sizes: Mapping[str, int]) -> None:
    """Refuses a square MLP, which llama.cpp takes for an old file's, and whose two matrices it then exchanges."""
    needed = "such that the MLP's width differs from the tower's (hidden_size or embed_dim)"
    require(vision, name, needed, holds=sizes["mlp"] != sizes["width"])


def head_count(vision: Settings, name: str, width: int, multiple: int = 1) -> int:
    """The number of attention heads. Refuses one that gives heads whose size is no multiple of `multiple`."""
    heads = vision.count(name)
    needed = f"that divides the width, {width}, into heads of a multiple of {multiple}"
    require(vision, name, needed, holds=width % (heads * multiple) == 0)
    return heads


def activation_keys(vision: Settings, name: str) -> dict[str, bool]:
    """The metadata that selects the activation function of the tower's MLPs."""
    activation = str(vision.get(name))
    require(vision, name, f"among {', '.join(_ACTIVATION_KEYS)}", holds=activation in _ACTIVATION_KEYS)
    key = _ACTIVATION_KEYS[activation]
    return {key: True} if key else {}


def module(name: str, stored: str, shape: str, *, bias: bool = True) -> list[WeightRule]:
    """The rules for the weight of a linear layer, a convolution or a norm, and for its bias."""
    rules = [WeightRule(f"{name}.weight", f"{stored}.weight", shape)]
    return [*rules, WeightRule(f"{name}.bias", f"{stored}.bias", shape.split()[0])] if bias else rules


def under_layers(layers: str, rules: Iterable[WeightRule]) -> list[WeightRule]:
    """Places the rules of one layer under the tower's list of `layers`."""
    return [rule.under(f"{layers}.{LAYER}.", f"v.blk.{LAYER}.") for rule in rules]
