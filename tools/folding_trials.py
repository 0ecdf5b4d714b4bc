"""Finds by trial which rules of channel scaling leave a tiny random model's outputs unchanged.

    python -m tools.folding_trials [TYPE ...]

It prints where the outcome differs from `lazyckpt/architectures/folding.py`. By default it tries all types there.
"""

import copy
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from lazyckpt import Checkpoint
from lazyckpt.architectures.folding import RULES, FoldRule
from lazyckpt.model import Component
from lazyckpt.model.folds import Fold, folds_of
from tools.transformers_models import classes_of, completed_config, outputs_of, overridden, silence

TOLERANCE = 1e-4
"""The relative change of the outputs that float32 explains. A wrong rule changes them by a hundredth or more."""
_GROUPED_QUERIES = {"num_attention_heads": 4, "num_key_value_heads": 2}
# The tiny sizes of these fit only two heads.
_TWO_HEADS = ("glm4v", "helium", "qwen2_5_vl", "qwen2_vl")
_SWITCHES = {"clip_qkv": 0.1, "num_kv_shared_layers": 2, "num_local_experts": 0, "q_lora_rank": None}
_WITHOUT_EFFECT = ("use_cache", "return_dict", "output_", "is_encoder_decoder", "tie_word_embeddings")


def variants(model_type: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields a name and the changed settings of the usual tiny model, and of one with each switch flipped."""
    settings = completed_config(model_type).get_text_config().to_dict()
    usual = {} if "kv_lora_rank" in settings else _GROUPED_QUERIES
    if model_type.startswith(_TWO_HEADS):
        usual = {"num_key_value_heads": 1}
    yield "usual", usual
    for key, value in settings.items():
        if key in _SWITCHES or (isinstance(value, bool) and not key.startswith(_WITHOUT_EFFECT)):
            changed = _SWITCHES.get(key, not value)
            yield f"{key}={changed}", usual | {key: changed}


def random_model(model_type: str, settings: dict[str, Any], dtype: torch.dtype = torch.float32) -> Any:
    """A tiny model with these settings of its language model, whose norms and biases are random too."""
    if model_type.startswith(_TWO_HEADS):  # Only the whole multimodal model has tiny settings for its RoPE.
        model_type = model_type.removesuffix("_text")
    tiny = completed_config(model_type)
    values = tiny.to_dict()
    config = tiny.from_dict(overridden(values, {"text_config": settings} if "text_config" in values else settings))
    torch.manual_seed(0)
    model = classes_of(model_type)[0](config)
    for name, parameter in model.named_parameters():
        if name.endswith("weight") and parameter.ndim == 1:
            parameter.data += torch.empty_like(parameter).uniform_(-0.5, 0.5)
        elif name.endswith(".bias") or parameter.ndim in (2, 3):
            parameter.data.normal_(std=0.08)
    return model.to(dtype).eval()


def component_of(model: Any) -> Component:
    return Checkpoint.from_tensors(model.state_dict(), config=model.config)._model.root


def change_by(model: Any, folds: Sequence[Fold]) -> float:
    """How much the model's outputs change, relative to their norm, if these folds get random factors."""
    scaled = copy.deepcopy(model)
    tensors = scaled.state_dict()
    for fold in folds:
        factors = torch.empty(len(fold.rows)).uniform_(-2, 2).exp2()
        rows = slice(fold.rows.start, fold.rows.stop)
        written = tensors[fold.writer][rows]
        written.add_(fold.plus_one).div_(factors[:, None] if written.ndim == 2 else factors).sub_(int(fold.plus_one))
        if fold.bias:
            tensors[fold.bias][rows] /= factors
        for name in fold.readers:
            tensors[name] *= factors[fold.channels]
    expected = outputs_of(model)
    return float((outputs_of(scaled) - expected).norm() / expected.norm())


def runnable_variants(model_type: str) -> Iterator[tuple[str, Any]]:
    """Yields the name and the model of each variant, but for those that transformers cannot build or run."""
    for label, settings in variants(model_type):
        try:
            model = random_model(model_type, settings)
            outputs_of(model)
        except Exception:
            if label == "usual":
                raise
        else:
            yield label, model


def differences(model_type: str) -> Iterator[str]:
    """Describes each rule that the type has and that is not exact, and each that it lacks and that always is."""
    candidates = dict.fromkeys(rule for rules in RULES.values() for rule in rules)
    unused: dict[FoldRule, bool] = {}
    for label, model in runnable_variants(model_type):
        component = component_of(model)
        in_use = set(folds_of(component))
        for rule in candidates:
            folds = folds_of(component, [rule])
            is_exact = bool(folds) and change_by(model, folds) < TOLERANCE
            if in_use.intersection(folds) and not is_exact:
                yield f"wrong with {label}: {rule}"
            elif not in_use.issuperset(folds):
                unused[rule] = unused.get(rule, True) and is_exact
    yield from (f"exact, and not in the table: {rule}" for rule, is_exact in unused.items() if is_exact)


def main(model_types: Sequence[str]) -> None:
    silence()
    for model_type in model_types or RULES:
        print(model_type, *differences(model_type), sep="\n  ")


if __name__ == "__main__":
    main(sys.argv[1:])
