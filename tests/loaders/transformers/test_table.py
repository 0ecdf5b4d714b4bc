"""The table that is generated from transformers, and what is derived from it."""

import json

import pytest
import torch

from lazyckpt import Checkpoint
from lazyckpt.architectures.modules import ModuleClass, Modules
from lazyckpt.architectures.transformers_table import TABLE, facts_of
from lazyckpt.namings.loaded import LoadedNaming
from tests.loaders.transformers.true_tensors import false_alarms
from tests.support import llama_tensors, read_config, read_tensors, write_checkpoint
from tools.transformers_loading import load
from tools.transformers_sizes import TINY_TYPES
from tools.transformers_table import generated, model_types, read_table

SAMPLE = ["bert", "falcon", "gpt2", "gpt_neox", "mamba", "mixtral", "mllama", "nomic_bert", "t5", *model_types()[::50]]


@pytest.mark.parametrize("model_type", SAMPLE)
def test_the_table_is_what_transformers_gives_today(model_type):
    table = read_table()
    assert generated([model_type], table) == {model_type: table[model_type]}, "Run python -m tools.transformers_table."


@pytest.mark.parametrize("model_type", [*SAMPLE, "dots3_note"])  # Its tower has experts too, and fewer.
def test_a_models_true_tensors_contradict_nothing(model_type):
    assert false_alarms(model_type) == []


def test_each_line_can_be_read_alone():
    assert model_types() == list(json.loads(TABLE.read_text()))
    assert [name for name in model_types() if facts_of(name).tried] == TINY_TYPES


@pytest.mark.parametrize("model_type", ["deepseek_v4", "gemma3", "gpt_neox", "mixtral", "nomic_bert", "vit"])
def test_stored_and_loaded_names_map_to_each_other(tiny, model_type):
    stored = read_tensors(tiny(model_type))
    model, _ = load(tiny(model_type))
    sources = LoadedNaming(Modules(read_config(tiny(model_type))), stored).sources(stored)
    parameters = {name: value for name, value in model.state_dict().items() if name not in model.all_tied_weights_keys}
    assert sorted(sources) == sorted(parameters)
    for name, parameter in parameters.items():
        values = torch.cat([stored[source].flatten() for source in sources[name]])
        assert torch.isin(parameter.float(), values.float()).all(), name


def test_a_part_of_another_type_brings_its_own_facts():
    modules = Modules({"model_type": "llava", "text_config": {"model_type": "mixtral"}})
    layer = "language_model.model.layers.0.block_sparse_moe"
    assert modules.class_of_stored(f"{layer}.gate.weight") is ModuleClass.CUSTOM
    stack = "model.language_model.layers.0.mlp.experts.down_proj"
    assert modules.loaded(f"{layer}.experts.3.w2.weight").names == (stack,)


@pytest.mark.parametrize(("model_type", "is_guessed"), [("llama", False), ("not_yet_invented", True)])
def test_the_plan_says_when_roles_were_guessed(tmp_path, model_type, is_guessed):
    tensors, config = llama_tensors()
    source = Checkpoint.open(write_checkpoint(tmp_path, tensors, config | {"model_type": model_type}))
    notes = source.quantize("fp8").explain().notes
    assert any("guessed" in note and model_type in note for note in notes) == is_guessed
