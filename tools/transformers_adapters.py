"""Reads off transformers the facts that only merging an adapter needs: task heads, and rotary permutations."""

import contextlib
import copy
from typing import Any

import transformers
from transformers import core_model_loading as loading
from transformers.models.auto import modeling_auto

from lazyckpt.architectures.names import kind_of
from tools.transformers_models import on_meta

_TASKS = (
    "SEQUENCE_CLASSIFICATION",
    "TOKEN_CLASSIFICATION",
    "QUESTION_ANSWERING",
    "IMAGE_CLASSIFICATION",
    "AUDIO_CLASSIFICATION",
)


def task_classes(model_type: str, model: Any) -> dict[str, list[str]]:
    """For each class with a task head, its modules that are no part of the usual class's base model."""
    prefix = f"{model.base_model_prefix}."
    usual = {prefix + kind for kind in _parameters(model.base_model)}
    classes = {}
    for task in _TASKS:
        name = getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").get(model_type)
        if not isinstance(name, str):
            continue
        with contextlib.suppress(Exception):  # Models refuse a config in all manner of ways.
            built = on_meta(getattr(transformers, name), copy.deepcopy(model.config))
            own = [kind.rpartition(".")[0] or kind for kind in _parameters(built) if kind not in usual]
            # A class that keeps its layers elsewhere would not find them in the usual class's files.
            if own and not any("*" in module and _is_within_base(built, module) for module in own):
                classes[name] = list(dict.fromkeys(own))
    return classes


def _is_within_base(model: Any, module: str) -> bool:
    return model.base_model is model or module.startswith(f"{model.base_model_prefix}.")


def _parameters(model: Any) -> list[str]:
    """The kind of each parameter, in the model's order."""
    return [kind_of(name) for name, _ in model.named_parameters(remove_duplicate=False)]


def rotary_targets(model: Any, transforms: list[Any]) -> dict[str, list[Any]]:
    """The targets of each conversion that at most cuts a tensor's rows up, and permutes them for rotary embedding."""
    targets: dict[str, list[Any]] = {}
    for transform in transforms:
        *earlier, last = getattr(transform, "operations", None) or [None]
        only_cuts = all(isinstance(step, loading.Chunk) and step.dim == 0 for step in earlier)
        if not isinstance(last, loading.PermuteForRope) or last.inverse or not only_cuts:
            continue
        section = getattr(model.config, last.subconfig_key or "", model.config)
        path = "" if section is model.config else f"{last.subconfig_key}."
        heads = [f"{path}num_attention_heads", type(section)().num_attention_heads]
        for target in transform.target_patterns:
            is_permuted = last.permute_layer_names is None or any(name in target for name in last.permute_layer_names)
            targets[target] = heads if is_permuted else []
    return targets
