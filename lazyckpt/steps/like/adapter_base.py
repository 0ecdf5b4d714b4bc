"""`open(adapter, like=BASE)`: gives each of an adapter's factors the name of the base's weight that it updates."""

from collections.abc import Iterator
from dataclasses import replace

from lazyckpt.errors import RefusedError, some
from lazyckpt.hazards import Hazard, Risk
from lazyckpt.model import ROOT, Component, Dense, Model, Step
from lazyckpt.model.model import AdapterBase
from lazyckpt.model.text import TextInterface
from lazyckpt.steps.lora import lora_merge
from lazyckpt.steps.lora.adapter import Adapter, read_adapter
from lazyckpt.steps.lora.overlay import MergeTarget, Overlay
from lazyckpt.steps.lora.scaled_base import scaling_in_training
from lazyckpt.steps.lora.settings import AdapterSettings
from lazyckpt.steps.lora.working_copy import WorkingCopy

_MERGE = "Merge the adapter into its base with lora_merge (--lora) instead."
_FOR_SCALED = "GPTQ has scaled the base's channels, and the factors follow. So this LoRA fits that very base alone."


def for_base(source: Model, base: Model) -> Model:
    """Converts a LoRA adapter to a pair of factors for each weight of `base` that it updates, for llama.cpp."""
    # Whatever would stop a merge, or make it wrong, does the same to the adapter that is applied on loading.
    merged = lora_merge(base, source, scaling=None, dtype=None, strength=1.0, expert_order=None, rounding="nearest")
    adapter = read_adapter(source.root.tensors, scoped=False)
    _refuse_more_than_factors(adapter)
    settings = AdapterSettings(source, adapter, None, 1.0, None)
    in_training = scaling_in_training(base, source, settings.trained_on, None)
    target = MergeTarget(ROOT, WorkingCopy(base.root, None, "", stochastic=False, in_training=in_training))
    Overlay(target, "", replace(adapter, replacements={}), settings).apply()
    deltas = target.deltas | {name: delta for experts in target.experts.values() for name, delta in experts.deltas()}

    factors: list[Dense] = []
    for name, delta in deltas.items():
        factors += Dense(name + AdapterBase.DOWN, delta.right), Dense(name + AdapterBase.UP, delta.left)
    left_out = {tensor.key: "left out, as it is no LoRA factor" for tensor in adapter.replacements.values()}
    step = Step(
        "like",
        {"base": dict(base.origin)},
        dict.fromkeys(source.root.tensors, "named after the base's weight") | adapter.unused | left_out,
        notes=(_FOR_SCALED,) if base.root.scaling else (),
        warnings=merged.steps[-1].warnings,
        hazards=(*merged.steps[-1].hazards, *_losses(merged, base, adapter)),
        gives_weights=False,
    )
    adapts = AdapterBase(base.root.config or {}, {name: delta.scale for name, delta in deltas.items()})
    root = replace(Component.of(factors), scaling=base.root.scaling)
    result = replace(source, components={ROOT: root}, files={}, container=None, adapts=adapts)
    return result.after(step, {}, reading=replace(base, sources=merged.sources, hazards=()))


def _refuse_more_than_factors(adapter: Adapter) -> None:
    extras = [extra for factors in adapter.factors for extra in (factors.magnitudes, factors.bias) if extra]
    if found := some(tensor.key for tensor in (*extras, *adapter.token_rows.values())):
        raise RefusedError(f"like: llama.cpp applies only plain LoRA factors, and the adapter has {found}. {_MERGE}")


def _losses(merged: Model, base: Model, adapter: Adapter) -> Iterator[Hazard]:
    """Yields a hazard for whatever a merge would take from the adapter besides its LoRA factors."""
    factors = {key for pair in adapter.factors for key in pair.keys}
    whole = [key for key in merged.steps[-1].other_inputs if key not in factors and key not in adapter.unused]
    if whole:
        yield Hazard(Risk.UNUSED_WEIGHTS, f"llama.cpp cannot apply the adapter's whole weights: {some(whole)}.", _MERGE)
    ours, theirs = (TextInterface(model.files, model.root.config) for model in (merged, base))
    parts = {"tokens": "ids", "chat template": "templates", "stop tokens": "all_stop_ids"}
    if changed := [label for label, name in parts.items() if getattr(ours, name) != getattr(theirs, name)]:
        cause = f"The adapter brings its own {' and '.join(changed)}, and llama.cpp would use the base's."
        yield Hazard(Risk.TOKENIZER_MISMATCH, cause, _MERGE)
