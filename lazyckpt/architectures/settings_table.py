"""How transformers reads each model type's config, from the table that `python -m tools.settings_table` writes."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lazyckpt.architectures.transformers_table import table_line

SETTINGS_TABLE = Path(__file__).with_name("settings.json")
ALL_LAYERS = ""
"""The label of rotary parameters that are not given by type of layer."""


@dataclass(frozen=True)
class RopeSchema:
    """How transformers reads the RoPE settings of one layer type from a config: their defaults and older keys."""

    unstated: Mapping[str, Any] = field(default_factory=dict)
    """Its parameters when the config has neither `rope_parameters` nor `rope_scaling`."""
    filled: Mapping[str, Any] = field(default_factory=dict)
    """What is added to parameters that the config states."""
    older_keys: Mapping[str, str] = field(default_factory=dict)
    """For a parameter, the key that states it in a config of transformers 4."""
    unstated_wins: bool = False
    """Whether the older keys count only beside stated parameters."""
    scaling_states: bool = False
    """Whether a config with `rope_scaling` and no `rope_parameters` is completed from `filled`, and not `unstated`."""
    scaled: bool = True
    """Whether `rope_scaling` applies to these layers."""


@dataclass(frozen=True)
class ConfigSchema:
    """How transformers reads one model type's config: its defaults, aliases and derived settings."""

    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Each key that changes what the model computes, with its value when the config omits it."""
    rules: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """How a key that is null follows from others: the name of a rule in `settings_rules`, then its arguments."""
    switches: Mapping[str, str] = field(default_factory=dict)
    """For a key that counts only while another is true, that other key."""
    inputs: Sequence[str] = ()
    """The keys of `defaults` that no layer reads. They only decide other keys."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Other spellings of keys."""
    inert: Sequence[str] = ()
    """Keys that the config class has, and that leave a trained model's results alone."""
    rope: Mapping[str, RopeSchema] = field(default_factory=dict)
    """By type of layer, or under `ALL_LAYERS`. Empty for a model without `rope_parameters`."""
    parts: Mapping[str, str] = field(default_factory=dict)
    """For each section of the config, such as `text_config`, the line that holds unless it names a model type."""


@functools.lru_cache(maxsize=32)
def schema_of(model_type: str) -> ConfigSchema | None:
    """Looks up the defaults and aliases of a model type's config class. None if transformers lacks that type."""
    line = table_line(SETTINGS_TABLE, model_type)
    return None if line is None else schema_from(line)


def schema_from(line: Mapping[str, Any]) -> ConfigSchema:
    rope = {label: RopeSchema(**entry) for label, entry in line.get("rope", {}).items()}
    return ConfigSchema(**{**line, "rope": rope})
