"""What a loader needs to know to write the command that runs a model, for a model card."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from lazyckpt.containers.weight_sets import ADAPTER_STEM
from lazyckpt.model import Model
from lazyckpt.model.text import pooling_path

_CLASS = re.compile(r"[A-Z][A-Za-z0-9_]*")
# What each `quant_method` needs installed beside transformers or diffusers, by its quantizer's `validate_environment`.
_PACKAGES = {
    "bitsandbytes": "bitsandbytes accelerate",
    "compressed-tensors": "compressed-tensors",
    "fp8": "accelerate",
    "mxfp4": "accelerate",
}


class ModelKind(NamedTuple):
    """What a model is used for, whatever its format."""

    class_name: str | None
    """Its class in transformers. None if the config names none, or a class in the model's own code."""
    generates_text: bool
    embeds: bool
    is_adapter: bool
    is_pipeline: bool

    @classmethod
    def of(cls, model: Model) -> "ModelKind":
        config = model.root.config or {}
        listed = config.get("architectures")
        name = str(listed[0]) if isinstance(listed, list) and listed else ""
        embeds = pooling_path(model.files) is not None
        return cls(
            class_name=name if _CLASS.fullmatch(name) and not config.get("auto_map") else None,
            generates_text=name.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")) and not embeds,
            embeds=embeds,
            is_adapter=model.adapts is not None or model.root.stem == ADAPTER_STEM,
            is_pipeline="model_index.json" in (*model.files, model.root.config_name),
        )


class Usage(NamedTuple):
    """A model as its user finds it. No path begins with a dash, or holds a control character."""

    folder: str
    """A repo id, or a relative path."""
    files: Sequence[str]
    """The paths of its weight files."""
    kind: ModelKind
    tags: Sequence[str] = ()
    """Its tags on the Hub, among which is its `quant_method`."""

    @property
    def install_comment(self) -> str:
        """A line of Python that names the packages which the model's format needs. Empty if it needs none."""
        return "".join(f"# Needs: pip install {_PACKAGES[tag]}\n" for tag in self.tags if tag in _PACKAGES)


class Example(NamedTuple):
    """Code that runs a model."""

    language: str
    code: str
