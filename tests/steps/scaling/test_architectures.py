"""Every model type's rules of channel scaling, against transformers' own model."""

import warnings

import pytest
import torch

from lazyckpt import Checkpoint
from lazyckpt.architectures.folding import RULES
from lazyckpt.model.folds import folds_of
from tests.containers.gguf.models import sampled
from tests.steps.scaling.support import distance, scaled
from tests.support import computed
from tools import folding_trials
from tools.folding_trials import TOLERANCE, change_by, component_of, random_model, runnable_variants, variants
from tools.transformers_models import outputs_of

WRAPPERS = ["gemma3", "gemma4", "idefics3", "llava", "mistral3", "qwen2_5_vl", "qwen3_5", "qwen3_vl", "voxtral"]


@pytest.fixture(autouse=True)
def quiet():
    with warnings.catch_warnings(action="ignore"):
        yield


def usual_model(model_type, dtype=torch.float32):
    return random_model(model_type, next(variants(model_type))[1], dtype)


@pytest.mark.parametrize("model_type", sampled([*RULES, *WRAPPERS], "gemma2", "phi3", "starcoder2", "olmo"))
def test_folding_leaves_the_dense_models_logits_unchanged_whatever_its_settings(model_type):
    for label, model in runnable_variants(model_type):
        expected = outputs_of(model)
        source = Checkpoint.from_tensors(model.state_dict(), config=model.config)
        folds = folds_of(source._model.root)
        assert folds and not [fold for fold in folds if "vis" in fold.writer or "audio" in fold.writer], label
        tensors = computed(scaled(source))
        assert distance(tensors[folds[0].readers[0]], model.state_dict()[folds[0].readers[0]]) > 0.5
        model.load_state_dict(tensors, strict=False)
        assert distance(outputs_of(model), expected) < TOLERANCE, label


@pytest.mark.parametrize(
    ("model_type", "rules_of"), [("gemma2", "llama"), ("cohere", "llama"), ("gemma4_text", "olmo"), ("arcee", "olmo")]
)
def test_the_trial_finds_a_wrong_rule(model_type, rules_of):
    """In turn: norms that add one, parallel blocks, a norm of the values, and an MLP without a gate."""
    model = usual_model(model_type)
    component = component_of(model)
    assert change_by(model, folds_of(component, RULES[rules_of])) > 0.01
    assert change_by(model, folds_of(component)) < TOLERANCE


def test_the_tool_names_wrong_and_missing_rules(monkeypatch):
    monkeypatch.setattr(folding_trials, "variants", lambda model_type: [("usual", {})])
    monkeypatch.setitem(RULES, "arcee", RULES["olmo"])
    found = list(folding_trials.differences("arcee"))
    assert [line for line in found if line.startswith("wrong") and "mlp.down_proj" in line]
    assert [line for line in found if line.startswith("exact") and "input_layernorm" in line]


def test_a_model_with_code_of_its_own_has_no_folds(original):
    code = {"auto_map": {"AutoModelForCausalLM": "modeling.Other"}, "architectures": ["Other"]}
    assert folds_of(original._model.root) and not folds_of(original.with_config(code)._model.root)
