"""`open(..., like=BASE)`: a training run's weights, under the names, config and side files of a transformers model."""

from collections.abc import Iterator
from dataclasses import replace

from lazyckpt.architectures.configs import with_language_settings
from lazyckpt.architectures.renaming import Operation
from lazyckpt.containers.weight_sets import ADAPTER_STEM, is_shard
from lazyckpt.errors import RefusedError, some
from lazyckpt.formats.reading import as_stored
from lazyckpt.graph.collector import collector_paused
from lazyckpt.hazards import Hazard, Risk
from lazyckpt.model import ROOT, Component, Model, Step
from lazyckpt.model.text import is_text_file
from lazyckpt.namings import megatron
from lazyckpt.namings.loaded import LoadedNaming
from lazyckpt.steps.like.adapter import adapter_of
from lazyckpt.steps.like.adapter_base import for_base
from lazyckpt.steps.like.best_fit import BestFit
from lazyckpt.steps.like.trained_with import with_settings_of_run, with_text_of_run
from lazyckpt.steps.like.weights import RunWeights
from lazyckpt.steps.lora import lora_merge

_BASE_WINS = "the base's config and other side files are taken"


@collector_paused()
def like(model: Model, base: Model) -> Model:
    """Converts a training checkpoint to the tensor names, config and other files of a transformers model, `base`."""
    if model.root.stem == ADAPTER_STEM:
        return for_base(model, base)
    _refuse_unfit(model, base)
    run = RunWeights(model.root, base.root)
    config, notes = with_settings_of_run(base.root, model, run.fit.naming)
    run.take()
    warnings = [
        f"The run's {head} differs from its embedding, so the config no longer ties them." for head in run.untied_heads
    ]
    if run.untied_heads:
        config = with_language_settings(config, {"tie_word_embeddings": False})
    if run.frozen:
        notes.append(f"The run lacks {some(run.frozen)}, which counts as frozen and is taken from the base.")
    elif run.unused:
        warnings.append(f"The base has no place for the run's {some(run.unused)}, which is left out.")

    root = replace(as_stored(run.tensors, base.root.config), config_file=base.root.config_file).with_config(config)
    step = Step(
        "like",
        {"base": dict(base.origin)},
        run.actions,
        {stored: name for stored, name in run.new_names.items() if stored != name},
        other_inputs=dict.fromkeys(run.frozen, "taken from the base"),
        notes=(*_notes(root, run.fit), *_padding_notes(model.root, run), *notes),
        warnings=tuple(warnings),
        hazards=tuple(_guesses(run, base.root)),
    )
    result = _with_side_files(base, model, step, root)
    if not run.factors:
        return result
    adapter = adapter_of(model, run.factors)
    return lora_merge(result, adapter, scaling=None, dtype=None, strength=1.0, expert_order=None, rounding="stochastic")


def _refuse_unfit(run: Model, base: Model) -> None:
    if len(run.listing) == 1 and is_shard(run.listing[0]):  # The rest would pass for frozen.
        raise RefusedError(f"like: {run.listing[0]} is one shard of several. Open its folder.")
    root = base.root
    if not root.tensors or root.config_name != "config.json" or not root.setting("model_type"):
        raise RefusedError("like: the base must be a transformers model, with weights and a config.json.")
    if run.root.scaling:
        raise RefusedError(
            "like: GPTQ has scaled this checkpoint's channels. Dequantize it, and open the saved result."
        )
    if root.quantization_config or root.scaling:
        raise RefusedError("like: the base is quantized. Name the dense model, or pass the base after dequantize().")


def _guesses(run: RunWeights, base: Component) -> Iterator[Hazard]:
    """Yields an objection wherever matching a training checkpoint's tensors to the base model's took a guess."""
    if run.frozen and run.unused:
        yield Hazard(
            Risk.UNUSED_WEIGHTS,
            f"like: the base has no place for the run's {some(run.unused)}, and the run has nothing for the base's "
            f"{some(run.frozen)}. These may be frozen, or they may be those under other names.",
            "Name the model that the run was trained from.",
        )
    may_rearrange = isinstance(run.fit.naming, LoadedNaming) and base.modules.rules
    if may_rearrange and (unsure := [name for name in run.origins if _is_rearranged_in_place(name, base)]):
        yield Hazard(
            Risk.UNKNOWN_LAYOUT,
            f"like: transformers rearranges {some(unsure)} on loading, under the same name. The run's values are taken "
            "as they are, which is right only if it saved them as the base's files have them.",
            "Save the trained model with save_pretrained.",
        )


def _is_rearranged_in_place(name: str, base: Component) -> bool:
    loaded = base.modules.loaded(name)
    return loaded.operation is Operation.REARRANGE and loaded.names == (name,)


def _notes(root: Component, fit: BestFit) -> Iterator[str]:
    under = f", under {fit.prefix}" if fit.prefix else ""
    owner = fit.naming.label + ("'" if fit.naming.label.endswith("s") else "'s")
    yield f"The run has {owner} names{under}."
    declared = root.declared_dtype
    stored = root.main_dtype()
    if declared and stored and declared is not stored:
        yield f"The weights are {stored}, and the config has them loaded as {declared}. To store that, add a cast."


def _padding_notes(saved: Component, run: RunWeights) -> Iterator[str]:
    for stored, name in run.new_names.items():
        if not megatron.has_vocabulary(stored):
            continue
        if cut := saved.tensors[stored].shape[0] - run.tensors[name].shape[0]:
            yield f"The last {cut} rows of {stored} lie beyond the base's vocabulary, and are taken for padding."


def _with_side_files(base: Model, run: Model, step: Step, root: Component) -> Model:
    """Gives a converted training checkpoint the base model's non-weight files, but keeps its own tokenizer."""
    # A subfolder's component, such as a draft head, was made for the base's weights.
    components = tuple(f"{folder}/" for folder in base.components if folder)
    files = {path: file for path, file in base.files.items() if not path.startswith(components)}
    bare = replace(run, components={ROOT: root}, files=files, container=None)
    adoption = with_text_of_run(bare, run)
    own_files = [*run.files, *([run.root.config_name] if run.root.config is not None else [])]
    unused = [
        path
        for path in own_files
        if not is_text_file(path) and adoption.files.get(path, True) is not run.files.get(path)
    ]
    result = adoption.model
    result = replace(result, left_behind={**result.left_behind, **dict.fromkeys(unused, _BASE_WINS)})
    dropped = [key for key, _ in run.items() if key not in run.root.tensors]
    step = replace(
        step,
        actions={**step.actions, **dict.fromkeys(dropped, "left out: it lies in a subfolder")},
        notes=(*step.notes, *adoption.notes),
        hazards=(*step.hazards, *adoption.hazards),
    )
    return result.after(step, {}, reading=base)
