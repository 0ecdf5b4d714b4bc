"""Turns a multimodal config and its image processor's into the keys of an `mmproj` GGUF, and each weight's place."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from lazyckpt.architectures.configs import Config
from lazyckpt.architectures.settings import ModelSettings
from lazyckpt.namings.checked import Settings
from lazyckpt.namings.gguf.blueprint import Place
from lazyckpt.namings.gguf.settings import schema_for
from lazyckpt.namings.gguf.towers import gemma4, pixtral, qwen, siglip
from lazyckpt.namings.gguf.towers.record import Tower, TowerConfig
from lazyckpt.namings.naming import LAYER, TableNaming

TOWERS = {
    model_type: tower for family in (siglip, qwen, pixtral, gemma4) for model_type, tower in family.TOWERS.items()
}
"""The tower of each multimodal model type whose `mmproj` file is written."""

PROJECTOR_ARCHITECTURE = "clip"
"""The architecture that every `mmproj` file states, whatever its tower."""

_SIZE_KEYS = {
    "projection_dim": "text",
    "image_size": "image",
    "patch_size": "patch",
    "embedding_length": "width",
    "feed_forward_length": "mlp",
    "block_count": "layers",
    "attention.head_count": "heads",
}
_WRAPPER = re.compile(r"^model\.(language_model\.(?=visual\.))?|(?<=vision_tower\.)vision_model\.")
# llama.cpp convolves with these, adds them or transposes them, and cannot do that in every 16-bit type.
_FLOAT32 = ("v.patch_embd.", "v.position_embd.", "mm.patch_merger.", "mm.input_projection.")
_LARGEST_COLOUR = 1e6


def tower_of(config: Config | None) -> Tower | None:
    """The record of a model's vision tower. None if it has none, or one that is not written."""
    return TOWERS.get(str((config or {}).get("model_type")))


def plain_name(name: str) -> str:
    """Normalizes the name of a tower's weight, which releases of transformers have saved under several prefixes."""
    return _WRAPPER.sub("", name)


class TowerBlueprint(TableNaming):
    """One model's `mmproj` tensor names, shapes and metadata keys. Refuses settings that llama.cpp cannot follow."""

    def __init__(self, tower: Tower, config: Config, language: Settings, processor: Settings) -> None:
        stated = config.get("vision_config") or {}
        if not isinstance(stated, dict):
            raise Settings(config).unexpected("vision_config", "an object")
        stated = {**stated, "model_type": tower.vision_type}
        vision = Settings.of({**stated, **ModelSettings(stated)}, "vision_config")
        whole = Settings({**schema_for(config["model_type"]).defaults, **config})
        given = {name: value for name, value in processor.items() if value is not None}
        processor = Settings.of({**tower.processor_defaults, **given}, processor.label)
        plan = tower.plan(TowerConfig(vision, whole, language, processor))
        super().__init__("llama.cpp", plan.rules, vision)
        self._sizes = {**plan.sizes, "text": language.count("hidden_size")}
        self.places: Mapping[str, Place] = dict(self._places())
        """The tensors of each weight, by its `plain_name`."""
        mean, deviation = _colours(processor)
        self.keys: dict[str, Any] = {
            "has_vision_encoder": True,
            "projector_type": tower.projector,
            **{f"vision.{key}": self._sizes[size] for key, size in _SIZE_KEYS.items()},
            "vision.attention.layer_norm_epsilon": plan.epsilon,
            "vision.image_mean": mean,
            "vision.image_std": deviation,
            **plan.keys,
        }
        """Without `clip.` before them."""
        for name, value in self.keys.items():
            if type(value) is int:
                Settings(self.keys).count(name)

    def _places(self) -> Iterator[tuple[str, Place]]:
        for rule in self.rules:
            shape = tuple(int(axis) if axis.isdecimal() else self._sizes[axis] for axis in rule.shape.split())
            is_matrix = len(shape) == 2 and not rule.stored.startswith(_FLOAT32)
            for layer in range(self._sizes["layers"] if LAYER in rule.name else 1):
                tensors = tuple(rule.stored.format(layer=layer).split())
                place = Place(tensors, rule.arrangement(self.settings), None, shape, is_matrix)
                yield rule.name.format(layer=layer), place


def _colours(processor: Settings) -> tuple[list[float], list[float]]:
    """The mean and deviation of each colour channel, for pixels from 0 to 1, which is how llama.cpp scales them."""
    scale = 1.0
    if not processor.get("do_rescale", True):
        scale = 255.0
    elif "rescale_factor" in processor:
        scale = 255 * processor.number("rescale_factor")
    if not processor.get("do_normalize", True):
        return [0.0] * 3, [1 / scale] * 3
    mean, deviation = _channels(processor, "image_mean"), _channels(processor, "image_std")
    if not all(deviation):
        raise processor.unexpected("image_std", "no zero")
    return [value / scale for value in mean], [value / scale for value in deviation]


def _channels(processor: Settings, name: str) -> list[float]:
    values = processor[name] if isinstance(processor[name], list) else [processor[name]] * 3
    if len(values) != 3 or not all(type(value) in (int, float) and abs(value) < _LARGEST_COLOUR for value in values):
        raise processor.unexpected(name, "a number, or one for each of three colours")
    return values
