"""Translates a language model's settings into the config keys that mlx-lm reads, and finds those it cannot follow."""

import re
from collections.abc import Iterator
from typing import Any

from lazyckpt.architectures.configs import Config
from lazyckpt.architectures.settings import ModelSettings, is_same
from lazyckpt.architectures.settings_rope import PARAMETERS, PARTIAL, SCALING, THETA
from lazyckpt.architectures.settings_rules import FULL_ATTENTION, SLIDING_ATTENTION
from lazyckpt.architectures.settings_table import schema_of
from lazyckpt.architectures.sizes import is_size
from lazyckpt.namings.checked import Settings
from lazyckpt.namings.mlx.record import MlxModel, code_of
from lazyckpt.namings.mlx.rope import plain_rope

CONTEXT = "max_position_embeddings"
WINDOW = "sliding_window"
LAYER_TYPES = "layer_types"
TIED = "tie_word_embeddings"
# The exact GELU and its approximations differ by far less than a rounding to eight bits.
GELU = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")
_MOST_LAYERS = 10_000
_MAY_BE_NULL = ("q_lora_rank", "block_ffn_dim_multiplier")
_SIZE = re.compile(r".*(_size|_heads|_rank|_dim|_per_tok|_experts|_state|_conv|_kernel|_topk|_group|_top_k|_blocks)")
# They concern training, kernels, other heads or multi-token layers, or else are judged with the weights or with RoPE.
_INERT = re.compile(
    r"model_type|id2label|tie_word_embeddings|(original_)?max_position_embeddings|.*(mtp|nextn).*|summary_.*"
    r"|(mamba_)?chunk_size|use_(mamba_kernels|\w*mambapy|associative_scan)|time_step_(min|max|floor|scale|init_scheme)"
    r"|rescale_prenorm_residual|residual_in_fp32|num_logits_to_keep|use_sliding_window|max_window_layers"
)


class Translation(Settings):
    """A language model's settings, with the config keys under which mlx-lm computes what transformers does.

    `name` is that of its `MlxModel`, and `section` the language model's part of the config.
    """

    def __init__(self, name: str, model: MlxModel, section: Config) -> None:
        self.model = model
        self.code = code_of(name)
        self.section = {**section, "model_type": model.config_type or name}
        schema = schema_of(self.section["model_type"])
        assert schema is not None
        self._aliases = schema.aliases
        # A setting that transformers works out in a way of its own is None, until a translator fills it in.
        super().__init__(dict.fromkeys(schema.defaults) | ModelSettings(self.section).language)
        self.keys_to_write: dict[str, Any] = {}
        self.unfollowed: dict[str, Any] = {}
        """The settings, with their values, under which mlx-lm is not known to compute what transformers does."""
        self.ignored_window: int | None = None
        """A sliding window that mlx-lm ignores, and that is shorter than the context."""
        for key in schema.inputs:
            self.pop(key, None)
        self._judged = {*model.inert.split()}

        for translate in model.translators:
            translate(self)
        if WINDOW not in self._judged:
            self._judge_without_windows()
        if PARAMETERS in self and PARAMETERS not in self._judged:
            plain_rope(self)
        for key in self.code.keys:
            if key not in self.keys_to_write and key not in ("model_type", TIED):
                self._pass_on(key)
        for key in self:
            if key in model.fixed:
                self.require(key, self[key] in model.fixed[key])
            elif key == "head_dim" and key not in self._judged:
                self.require_usual_heads()
            elif key not in self._judged and not _INERT.fullmatch(key):
                self.require(key, self._is_built_in(key))
        if "per_layer_config" not in self._judged:
            self.require("per_layer_config", not section.get("per_layer_config"))

    def state(self, **keys: Any) -> None:
        """Sets config keys for mlx-lm. A setting of the same name counts as followed."""
        self.keys_to_write |= keys
        self._judged.update(keys)

    def accept(self, *keys: str) -> None:
        """Notes that mlx-lm follows these settings, through other keys or because they have no effect."""
        self._judged.update(keys)

    def require(self, key: str, condition: object, value: Any = None) -> None:
        """Notes that mlx-lm follows a setting only if `condition` holds. `value` is for the message."""
        self._judged.add(key)
        if not condition:
            self.unfollowed[key] = self.get(key, self.section.get(key)) if value is None else value

    def assume(self, **keys: Any) -> None:
        """Sets config keys that transformers has built in. Objects to a config that gives them other values."""
        for key, value in keys.items():
            self.require(key, self.section.get(key, value) == value)
        self.state(**keys)

    def require_usual_heads(self) -> None:
        """Objects to a `head_dim` other than the hidden size over the number of heads."""
        size, usual = self["head_dim"], self.count("hidden_size") // self.count("num_attention_heads")
        self.require("head_dim", size in (None, usual), f"{size}, not hidden_size / num_attention_heads")

    @property
    def layers(self) -> range:
        return range(self.count("num_hidden_layers", most=_MOST_LAYERS))

    def by_layer(self, key: str) -> list[Any]:
        """The value of a setting that is a list with an item for each layer. Refuses any other value."""
        items = self.get(key)
        if not isinstance(items, list) or len(items) != len(self.layers):
            raise self.unexpected(key, f"a list with an item for each of {len(self.layers)} layers")
        return items

    def misstated(self, section: Config) -> Iterator[tuple[str, Any]]:
        """Yields the keys of an MLX folder's config from which mlx-lm takes other values than it should."""
        for key, wanted in self.keys_to_write.items():
            found = section.get(key, self.code.defaults.get(key))
            if key == SCALING or (key == PARAMETERS and found):  # transformers reads the same key.
                is_right = _attention_scales(found) == _attention_scales(wanted) or (key == SCALING and not wanted)
            elif key == THETA and self.code.reads(PARAMETERS) and key not in section:
                is_right = bool(section.get(PARAMETERS)) or found == wanted
            elif key == PARTIAL and self.code.reads(PARAMETERS) and section.get(PARAMETERS):
                is_right = True
            else:  # It works out for itself what is None by default.
                is_right = is_same(found, wanted) or (found is None and self.code.defaults.get(key, 0) is None)
            if not is_right and self.code.reads(key):
                yield (PARAMETERS, self.get(PARAMETERS)) if key in (THETA, SCALING) else (key, found)

    def _pass_on(self, key: str) -> None:
        """Gives one of mlx-lm's keys the value of transformers' setting. If there is none, it must be the default."""
        setting = key if key in self else self._aliases.get(key, key)
        is_open = self.code.reads(key) and setting not in self._judged
        is_required = key in self.code.required
        if setting not in self:
            if is_required:
                self.keys_to_write[key] = self.section.get(key)
            elif is_open:
                self.require(key, self.section.get(key, self.code.defaults[key]) == self.code.defaults[key])
            return
        may_be_null = key in _MAY_BE_NULL or self.code.defaults.get(key, 0) is None
        if self[setting] is not None or key in _MAY_BE_NULL or is_required:
            self.keys_to_write[key] = self[setting]
        if is_open:
            is_empty = self[setting] == 0 and _SIZE.fullmatch(setting)  # transformers builds some such layers.
            self.require(setting, not is_empty and (self[setting] is not None or may_be_null))

    def _is_built_in(self, key: str) -> bool:
        """Whether a setting that mlx-lm does not read has the value that its code was written for."""
        spellings = {key, *(alias for alias, setting in self._aliases.items() if setting == key)}
        if spellings.isdisjoint(self.section):
            return True
        usual = ModelSettings({name: self.section[name] for name in self.section.keys() - spellings}).get(key)
        return is_same(self[key], usual) or (self[key] in GELU and usual in GELU)

    def _judge_without_windows(self) -> None:
        """Objects to sliding-window layers, in a model to which mlx-lm gives full attention throughout."""
        kinds = self.get(LAYER_TYPES) or [SLIDING_ATTENTION]
        if LAYER_TYPES in self and LAYER_TYPES not in self._judged:
            is_list = isinstance(kinds, list)
            self.require(LAYER_TYPES, is_list and all(kind in (FULL_ATTENTION, SLIDING_ATTENTION) for kind in kinds))
        window: Any = self.get(WINDOW)
        context = self.get(CONTEXT)
        slides = window is not None and (not isinstance(kinds, list) or SLIDING_ATTENTION in kinds)
        is_narrow = slides and not (is_size(window) and is_size(context) and window >= context)
        self.require(WINDOW, not is_narrow)
        if is_narrow and is_size(window):
            self.ignored_window = window


def _attention_scales(rope: Any) -> list[Any] | None:
    """The values of YaRN's `mscale` in RoPE parameters, for all layers or for each type. None without parameters."""
    if not isinstance(rope, dict) or not rope:
        return None
    parts = [part for _, part in sorted(rope.items()) if isinstance(part, dict)] or [rope]
    return [part["mscale"] for part in parts if part.get("mscale") is not None]
