"""SigLIP towers: those of SmolVLM and Idefics3, and of Gemma 3."""

import math

from lazyckpt.namings.arrangements import PlusOne
from lazyckpt.namings.checked import Settings
from lazyckpt.namings.gguf.towers.record import (
    MOST_LAYERS,
    Tower,
    TowerConfig,
    TowerPlan,
    activation_keys,
    head_count,
    module,
    require,
    require_unequal_widths,
    require_values,
    under_layers,
)
from lazyckpt.namings.naming import WeightRule

_LAYER = [
    *module("layer_norm1", "ln1", "width"),
    *module("layer_norm2", "ln2", "width"),
    *(
        rule
        for part in ("q", "k", "v", "out")
        for rule in module(f"self_attn.{part}_proj", f"attn_{part}", "width width")
    ),
    *module("mlp.fc1", "ffn_up", "mlp width"),
    *module("mlp.fc2", "ffn_down", "width mlp"),
]
_HALVES = {"image_mean": 0.5, "image_std": 0.5}
_SCALE_FACTOR = "vision.projector.scale_factor"


def _encoder(root: str) -> list[WeightRule]:
    return [
        *module(f"{root}.embeddings.patch_embedding", "v.patch_embd", "width 3 patch patch"),
        *module(f"{root}.embeddings.position_embedding", "v.position_embd", "positions width", bias=False),
        *under_layers(f"{root}.encoder.layers", _LAYER),
        *module(f"{root}.post_layernorm", "v.post_ln", "width"),
    ]


def _sizes(vision: Settings) -> dict[str, int]:
    require_values(vision, num_channels=3)
    width, image, patch = map(vision.count, ("hidden_size", "image_size", "patch_size"))
    require(vision, "image_size", "of at least patch_size", holds=image >= patch)
    sizes = {
        "width": width,
        "mlp": vision.count("intermediate_size"),
        "layers": vision.count("num_hidden_layers", most=MOST_LAYERS),
        "heads": head_count(vision, "num_attention_heads", width),
        "image": image,
        "patch": patch,
        "positions": (image // patch) ** 2,
    }
    require_unequal_widths(vision, "intermediate_size", sizes)
    return sizes


def _longest_edge(processor: Settings, name: str) -> int:
    size = processor[name]
    edges = size if isinstance(size, dict) else {"longest_edge": size}
    return Settings.of(edges, f"{name} of {processor.label}").count("longest_edge")


def _idefics3(config: TowerConfig) -> TowerPlan:
    vision, whole, _, processor = config
    sizes = _sizes(vision)
    tile, scale = sizes["image"], whole.count("scale_factor")
    require(whole, "scale_factor", "of 2 or more", holds=scale > 1)
    require(whole, "scale_factor", "that divides image_size / patch_size", holds=tile // sizes["patch"] % scale == 0)
    is_tile = _longest_edge(processor, "max_image_size") == tile
    require(processor, "max_image_size", f"equal to the tower's image_size, {tile}", holds=is_tile)
    edge = _longest_edge(processor, "size") if processor.get("do_image_splitting", True) else tile
    projection = module("connector.modality_projection.proj", "mm.model.fc", "text merged", bias=False)
    return TowerPlan(
        [*_encoder("vision_model"), *projection],
        sizes | {"merged": sizes["width"] * scale**2},
        vision.number("layer_norm_eps"),
        {**activation_keys(vision, "hidden_act"), _SCALE_FACTOR: scale, "vision.preproc_image_size": edge},
    )


def _gemma3(config: TowerConfig) -> TowerPlan:
    vision, whole = config.vision, config.whole
    sizes = _sizes(vision)
    patches, tokens = sizes["image"] // sizes["patch"], whole.count("mm_tokens_per_image")
    side = math.isqrt(tokens)
    needed = "the square of a divisor of image_size / patch_size"
    require(whole, "mm_tokens_per_image", needed, holds=side**2 == tokens and patches % side == 0)
    rules = [
        *_encoder("vision_tower"),
        WeightRule("multi_modal_projector.mm_input_projection_weight", "mm.input_projection.weight", "width text"),
        WeightRule(
            "multi_modal_projector.mm_soft_emb_norm.weight", "mm.soft_emb_norm.weight", "width", lambda _: PlusOne()
        ),
    ]
    keys = {**activation_keys(vision, "hidden_act"), _SCALE_FACTOR: patches // side}
    return TowerPlan(rules, sizes, vision.number("layer_norm_eps"), keys)


_IDEFICS3 = Tower(
    "idefics3",
    "idefics3_vision",
    ("vision_model.", "connector."),
    _idefics3,
    _HALVES | {"size": 4 * 364, "max_image_size": 364},
)
_GEMMA3 = Tower(
    "gemma3",
    "siglip_vision_model",
    ("vision_tower.", "multi_modal_projector."),
    _gemma3,
    _HALVES,
    unused=("vision_tower.head.", "vision_tower.embeddings.position_ids"),
)

TOWERS = {"idefics3": _IDEFICS3, "smolvlm": _IDEFICS3, "gemma3": _GEMMA3}
