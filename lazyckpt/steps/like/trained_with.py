"""Keeps what a run was trained with: its settings, tokenizer, template and stop tokens."""

import operator
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from lazyckpt.architectures.configs import Config, language_path, sections
from lazyckpt.architectures.settings import ModelSettings, is_same
from lazyckpt.architectures.settings_edits import setting_named, with_setting
from lazyckpt.architectures.settings_rope import PARAMETERS, SCALING, THETA, as_stated
from lazyckpt.architectures.sizes import read_sizes
from lazyckpt.containers.pytorch.files import read_plain_object
from lazyckpt.containers.ranks.pieces import fields_of
from lazyckpt.errors import RefusedError, some
from lazyckpt.model import Component, Model
from lazyckpt.model.text import GENERATION_CONFIG, TextInterface
from lazyckpt.namings import megatron
from lazyckpt.namings.naming import Naming
from lazyckpt.steps.adoption import Adoption, add_stop_ids, adopt
from lazyckpt.storage.jsonfile import json_source, read_object

_MEGATRON_ARGUMENTS = ("common.pt", "weights/common.pt")
_HEADS = "num_attention_heads"
_LAYERS = "num_hidden_layers"
# The base's weights decide these, and the base may have been edited on purpose.
_OF_THE_WEIGHTS = ("model_type", "vocab_size", "tie_word_embeddings", "hidden_layers", "predict_layers", "mtp_layers")
_EPSILONS = ("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_eps")


def with_settings_of_run(base: Component, run: Model, naming: Naming) -> tuple[Config, list[str]]:
    """The base model's config with the settings that training changed, such as `rope_theta`, and a note on each.

    Refuses a training checkpoint with another head count, fewer layers, or features that the base architecture lacks.
    """
    config = base.config or {}
    stated = {**sections(run.root.config)[-1]}
    if isinstance(naming, megatron.MegatronNaming):
        stated |= _megatron_arguments(run)
        if other := megatron.other_arithmetic(stated):
            raise RefusedError(f"like: the run was trained with {some(other)}, which the base's model does not have.")
    sizes = read_sizes(stated)
    _refuse_other_sizes(sizes, read_sizes(config))
    is_transformers = run.root.config_name == "config.json" and run.root.setting("model_type")
    notes = []
    for key, value in _transformers_settings(run.root, base) if is_transformers else _others(sizes, config):
        changed = with_setting(config, key, value)
        if not is_same(dict(ModelSettings(changed)), dict(ModelSettings(config))):
            config = changed
            notes.append(f"The run's {key} is kept: {value!r:.200}.")
    return config, notes


def _refuse_other_sizes(of_run: Config, of_base: Config) -> None:
    """Refuses a training checkpoint with another count of attention heads, or fewer layers, than the base."""
    for key, misfits in ((_HEADS, operator.ne), (_LAYERS, operator.lt)):
        if key in of_run and key in of_base and misfits(of_run[key], of_base[key]):
            raise RefusedError(
                f"like: {key} is {of_run[key]} in the run and {of_base[key]} in the base. "
                "Name the model that the run was trained from."
            )


def _transformers_settings(run: Component, base: Component) -> Iterator[tuple[str, Any]]:
    """The settings that a training checkpoint's config.json states, under the base config's keys."""
    config = run.config or {}
    stated = {setting_named(config, key) for key in _dotted_keys(config)}
    run_path, base_path = run.settings.language_path, base.settings.language_path
    for key, value in run.settings.items():
        own = base_path + key.removeprefix(run_path) if key.startswith(run_path) else key
        follows_from_stated = key.endswith(("layer_types", "sliding_window")) and f"{run_path}hidden_size" in stated
        if (key in stated or follows_from_stated) and own in base.settings and not key.endswith(_OF_THE_WEIGHTS):
            yield own, as_stated(value) if key.endswith(PARAMETERS) else value


def _dotted_keys(section: Config, path: str = "") -> Iterator[str]:
    for key, value in section.items():
        if key.endswith("config") and isinstance(value, dict):
            yield from _dotted_keys(value, f"{path}{key}.")
        else:
            yield path + key


def _others(sizes: dict[str, Any], config: Config) -> Iterator[tuple[str, Any]]:
    """The RoPE and norm settings that a Megatron, NeMo or Meta checkpoint states, under the base config's keys."""
    path = language_path(config)
    own = ModelSettings(config).language
    if PARAMETERS in own:
        yield from ((path + key, sizes[key]) for key in (THETA, SCALING) if key in sizes)
    if "rms_norm_eps" in sizes:
        yield from ((path + key, sizes["rms_norm_eps"]) for key in _EPSILONS if key in own)


def _megatron_arguments(run: Model) -> dict[str, Any]:
    """The command-line arguments that Megatron-LM saved beside the weights."""
    for path in _MEGATRON_ARGUMENTS:
        if file := run.neighbour(path):
            arguments = fields_of(fields_of(read_plain_object(file)).get("args"))
            return {name: value for name, value in arguments.items() if isinstance(value, str | int | float)}
    return {}


def with_text_of_run(model: Model, run: Model) -> Adoption:
    """Replaces the base's tokenizer, template, processors and generation config by a training run's.

    Generation stops wherever the run or the base would stop.
    """
    of_base = TextInterface(model.files, model.root.config)
    of_run = TextInterface(run.files, run.root.config)
    processors = {path: file for path, file in run.files.items() if path.endswith("processor_config.json")}
    files = dict(of_run.files)
    if GENERATION_CONFIG in files and GENERATION_CONFIG in model.files:
        own = read_object(files[GENERATION_CONFIG])
        # A trainer that made its own from the config has dropped how the base samples.
        if (both := read_object(model.files[GENERATION_CONFIG]) | own) != own:
            files[GENERATION_CONFIG] = json_source(both, GENERATION_CONFIG)
    adoption = adopt(replace(model, files={**model.files, **processors}), files, "the run")
    add_stop_ids(adoption, [*of_run.stop_ids, *of_base.stop_ids])
    return adoption
