"""The language model within a multimodal one: its config, and what its tensors are called when it stands alone."""

from typing import Any

from lazyckpt.architectures.configs import DTYPE_KEYS, Config, sections
from lazyckpt.architectures.modules import Modules
from lazyckpt.architectures.names import ending_of
from lazyckpt.architectures.renaming import Operation
from lazyckpt.architectures.sizes import read_sizes
from lazyckpt.architectures.table import architecture_of
from lazyckpt.architectures.transformers_table import facts_of
from lazyckpt.errors import RefusedError

PROCESSOR_FILES = (
    *("preprocessor_config.json", "processor_config.json", "chat_template.json"),
    *("video_preprocessor_config.json", "audio_tokenizer_config.json"),
)
_SECTION = "text_config"
_HEAD = "lm_head."
_MULTI_TOKEN = "mtp."
_TIED = "tie_word_embeddings"
# What the whole model's config may state on behalf of its language model.
_INHERITED = ("bos_token_id", "eos_token_id", "pad_token_id", "transformers_version")
_MUST_BE_STATED = ("num_attention_heads", "num_key_value_heads", "rope_theta", "rms_norm_eps")
_NOT_FOR_TEXT = ("vision_", "image_", "video_", "audio_", "auto_map", "_name_or_path")


class NoTextClassError(RefusedError):
    """Raised when transformers cannot run a multimodal model's language model by itself."""


class TextModel:
    """The config and tensor names that a multimodal model's language model has when it is extracted to stand alone."""

    def __init__(self, whole: Modules, config: Config, *, is_tied: bool) -> None:
        if not whole.is_known:
            raise (NoTextClassError if _SECTION in config else RefusedError)(
                f"text_only: transformers has no model type {whole.model_type!r}, so its language model is not known. "
                "Use select, rename and with_config."
            )
        if _SECTION not in whole.facts.parts:
            raise RefusedError(f"text_only: a {whole.model_type} model has no language model as a part of it.")
        self._whole = whole
        self._prefix, _ = whole.facts.parts[_SECTION]
        own_type = whole.language_type
        architecture = architecture_of(own_type, {})
        text_type = architecture.text_type or own_type
        facts = facts_of(text_type)
        if facts is None or not facts.model_class.endswith("ForCausalLM"):
            raise NoTextClassError(f"text_only: transformers has no class that runs a {own_type} model by itself.")
        self.model_class = facts.model_class
        self.base = "model."

        section = _text_section(config)
        if text_type != own_type:
            _refuse_defaults(section, own_type, text_type)
            section = _with_plain_rope(section) | dict(architecture.text_settings)
        ties = {_TIED: is_tied or config.get(_TIED) is True}
        self.config = section | ties | {"architectures": [self.model_class], "model_type": text_type}
        self._alone = Modules(self.config)

    def stored_name(self, name: str) -> str | None:
        """A multimodal checkpoint tensor's name in the text-only model. None if it belongs to another part."""
        if name.startswith(_MULTI_TOKEN):
            return name
        loaded = self._whole.loaded(name)
        short = self._whole.short_name(loaded.names[0])
        if short.removeprefix(self._prefix).startswith(_HEAD):
            return short.removeprefix(self._prefix)
        if not short.startswith(self._prefix):
            return None
        wanted = self.base + short.removeprefix(self._prefix).removeprefix(self.base)
        as_stored = self.base + ending_of(name)
        found = self._alone.loaded(as_stored)
        if found.names[0] == wanted or (as_stored == wanted and found.operation is Operation.STACK):
            return as_stored
        if loaded.operation is Operation.RENAME and self._alone.loaded(wanted).names == (wanted,):
            return wanted
        raise NoTextClassError(f"text_only: {self.model_class} would not read {name} as the whole model does.")


def _text_section(config: Config) -> dict[str, Any]:
    """The language model's section of the config. An older config has those settings at its top."""
    section = {key: value for key, value in sections(config)[-1].items() if not key.startswith(_NOT_FOR_TEXT)}
    for key in _INHERITED:
        if section.get(key) is None and config.get(key) is not None:
            section[key] = config[key]
    # Generation stops at the whole model's end tokens, of which it may have more.
    if config.get("eos_token_id") is not None:
        section["eos_token_id"] = config["eos_token_id"]
    if dtypes := {key: config[key] for key in DTYPE_KEYS if config.get(key)}:
        section = {key: value for key, value in section.items() if key not in DTYPE_KEYS} | dtypes
    return section


def _refuse_defaults(section: Config, own_type: str, text_type: str) -> None:
    """Refuses a config that omits settings whose defaults would change with the model type."""
    if unstated := [key for key in _MUST_BE_STATED if key not in read_sizes(section)]:
        raise RefusedError(
            f"text_only: the config leaves {', '.join(unstated)} to the defaults of {own_type}, which are not those "
            f"of {text_type}. State it with with_config (--set) first."
        )


def _with_plain_rope(section: dict[str, Any]) -> dict[str, Any]:
    """Replaces multimodal RoPE (M-RoPE) with the usual kind, which is the same on text."""
    section = {key: value for key, value in section.items() if key != "head_dim" or value}
    for key in ("rope_scaling", "rope_parameters"):
        if isinstance(section.get(key), dict):
            rope = {name: value for name, value in section[key].items() if not name.startswith("mrope")}
            section[key] = {name: "default" if value == "mrope" else value for name, value in rope.items()}
    return section
