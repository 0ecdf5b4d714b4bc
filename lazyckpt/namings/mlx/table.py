"""Finds the records of a config's model type, and rewrites that config for mlx-lm and back."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from lazyckpt.architectures.configs import Config, sections, with_stated_setting
from lazyckpt.architectures.settings import ModelSettings
from lazyckpt.architectures.settings_rope import PARAMETERS
from lazyckpt.namings.mlx.decoders import DECODERS
from lazyckpt.namings.mlx.hybrids import HYBRIDS
from lazyckpt.namings.mlx.multimodal import MULTIMODAL
from lazyckpt.namings.mlx.record import MlxModel, MlxMultimodal, code_of
from lazyckpt.namings.mlx.rope import TYPE
from lazyckpt.namings.mlx.step import STEP3P5
from lazyckpt.namings.mlx.translation import CONTEXT, TIED, WINDOW, Translation

LANGUAGE_MODELS = DECODERS | HYBRIDS | {"step3p5": STEP3P5}
_TEXT = "text_config"
_ONLY_AS_PARTS = {name for record in MULTIMODAL.values() for name in record.languages.values() if "_text" in name}
_ONLY_AS_PARTS -= {"gemma3_text", "gemma4_text"}
MODEL_TYPES = sorted([*LANGUAGE_MODELS.keys() - _ONLY_AS_PARTS, *MULTIMODAL])
"""The values of `model_type` that an MLX folder may have."""
SHORTEST_CONTEXT = 512
"""A sliding window that mlx-lm ignores becomes the model's context, unless it is shorter than this."""


class MlxRecords(NamedTuple):
    """What is known of one model's type in MLX: its language model, and any multimodal model around that."""

    name: str
    """The language model's key in `LANGUAGE_MODELS`."""
    language: MlxModel
    multimodal: MlxMultimodal | None

    @property
    def may_tie_head(self) -> bool:
        """Whether mlx-lm can use the embedding as the output head."""
        if self.multimodal and self.multimodal.stores_head:
            return False
        return self.language.head is not None or code_of(self.name).reads(TIED)

    def translated(self, config: Config) -> Translation:
        return Translation(self.name, self.language, sections(config)[-1])

    def config_for_mlx(self, config: Config, *, is_tied: bool) -> tuple[Config, tuple[str, ...]]:
        """Adds to a config every key that mlx-lm needs to compute what transformers does. Also returns notes."""
        translation = self.translated(config)
        notes: tuple[str, ...] = ()
        window = translation.ignored_window or 0
        # Dynamic scaling starts at the end of the context, so that must stay.
        if window >= SHORTEST_CONTEXT and translation.get(PARAMETERS, {}).get(TYPE) != "dynamic":
            translation.state(max_position_embeddings=window)
            config = with_stated_setting(config, CONTEXT, window)
            notes = (f"mlx-lm ignores the sliding window, so the context ({CONTEXT}) is now {window} tokens.",)
        keys = {**translation.keys_to_write, TIED: is_tied}
        if not isinstance(config.get(_TEXT), dict):
            config = {**config, **keys}
        else:
            config = {**config, _TEXT: {**config[_TEXT], **keys}, TIED: is_tied}
        return (self.multimodal.complete(_with_tower_defaults(config)) if self.multimodal else config), notes

    def unfollowed(self, config: Config) -> dict[str, Any]:
        """The settings of an MLX folder's config under which MLX is not known to compute what transformers does."""
        translation = self.translated(self.language.restore(config))
        found = translation.unfollowed or dict(translation.misstated(sections(config)[-1]))
        return found | dict(self._unfollowed_in_towers(config))

    def hidden(self, source: Config, written: Config) -> dict[str, Any]:
        """The settings of a `source` config that mlx-lm does not follow, and that the `written` one no longer shows."""
        before = self.translated(source)
        shown = {*self.unfollowed(written), *[WINDOW] * bool(before.ignored_window)} if before.unfollowed else set()
        return {key: value for key, value in before.unfollowed.items() if key not in shown}

    def _unfollowed_in_towers(self, config: Config) -> Iterator[tuple[str, Any]]:
        if self.multimodal and config.get("vision_config"):
            settings = ModelSettings(config)
            fixed = self.multimodal.fixed.items()
            yield from ((key, settings[key]) for key, values in fixed if settings.get(key, values[0]) not in values)


def records_of(config: Config | None) -> MlxRecords | None:
    """Looks up the records for a config that mlx-lm or mlx-vlm can load. None for a model type that is not known."""
    config = config or {}
    model_type = str(config.get("model_type"))
    if model_type not in MODEL_TYPES:
        return None
    multimodal = MULTIMODAL.get(model_type)
    if multimodal is None:
        return MlxRecords(model_type, LANGUAGE_MODELS[model_type], None)
    stated = sections(config)[-1].get("model_type") or next(iter(multimodal.languages))
    name = multimodal.languages.get(str(stated))
    return None if name is None else MlxRecords(name, LANGUAGE_MODELS[name], multimodal)


def not_followed(config: Config, settings: Mapping[str, Any]) -> str:
    """The sentence that tells the user that mlx-lm does not follow these settings of a config."""
    listed = ", ".join(f"{key} = {value!r:.160}" for key, value in settings.items())
    model_type = config.get("model_type")
    return f"In a {model_type} model mlx-lm is not known to follow {listed}, so it may compute something else."


def wrapped(config: Config) -> Config:
    """Puts a language model's config into that of its multimodal model, if mlx-lm knows it only so."""
    record = LANGUAGE_MODELS.get(str(config.get("model_type")))
    if record is None or not record.wrapper:
        return config
    outer = {key: value for key, value in config.items() if key.endswith(("architectures", "dtype", "_token_id"))}
    return {**outer, "model_type": record.wrapper, _TEXT: config}


def _with_tower_defaults(config: Config) -> Config:
    """Writes out transformers' defaults for the towers and the projector, since mlx-vlm has others."""
    filled = dict(config)
    for key, value in ModelSettings(config).items():
        part, _, name = key.rpartition(".")
        if value is None or name == PARAMETERS or part == _TEXT:
            continue
        if not part:
            filled.setdefault(name, value)
        elif isinstance(filled.get(part), dict):
            filled[part] = {name: value, **filled[part]}
    return filled
