"""Tells whether an adapter was trained on a model whose channels GPTQ has scaled, or on the original."""

from typing import TYPE_CHECKING

from lazyckpt.errors import RefusedError
from lazyckpt.model import Model
from lazyckpt.steps.lora.training_base import short_name

if TYPE_CHECKING:
    from lazyckpt.model.channel_scaling import ChannelScaling

ORIGINAL, SCALED = "original", "scaled"


def scaling_in_training(
    model: Model, adapter: Model, base_name: str, trained_on: str | None
) -> "ChannelScaling | None":
    """The channel scaling of the weights that an adapter fits. None if it fits the original's.

    `base_name` is the base that the adapter's config names, and `trained_on` what the user says.
    """
    if trained_on not in (None, ORIGINAL, SCALED):
        raise RefusedError(f"trained_on: expected {ORIGINAL!r} or {SCALED!r}, found {trained_on!r:.200}.")
    if adapter.root.scaling:
        if trained_on == ORIGINAL:
            raise RefusedError("This adapter records that it is for scaled channels. Leave out trained_on.")
        return adapter.root.scaling
    if trained_on == SCALED:
        if not (scaling := model.source_scaling or model.root.scaling):
            raise RefusedError("trained_on: this base records no scaling of its channels. Open the one that does.")
        return scaling
    if trained_on == ORIGINAL or not model.source_scaling or not short_name(base_name):
        return None
    # Even the same path or repo may have held the original: on another branch, or before it was replaced.
    if short_name(base_name) in (short_name(model.origin.get("repo", "")), *(path.name for path in model.local_inputs)):
        raise RefusedError(
            f"The adapter was trained on a model called {short_name(base_name)!r}. That may be this one, whose "
            "channels GPTQ has scaled, or its original. Say which with trained_on (--lora-trained-on): "
            f"{SCALED} or {ORIGINAL}."
        )
    return None


def scaling_notes(model: Model, in_training: "ChannelScaling | None") -> list[str]:
    """Tells for the plan which weights the adapter is taken to fit, if the base's channels are or were scaled."""
    if in_training:
        return ["The adapter is taken to be trained on the weights whose channels GPTQ has scaled."]
    if not (model.root.scaling or model.source_scaling):
        return []
    return [
        "The adapter is taken to be trained on the original model, before GPTQ scaled its channels. "
        f"If it was trained on the quantized one, pass trained_on={SCALED!r} (--lora-trained-on)."
    ]
