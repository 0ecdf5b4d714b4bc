"""Missing, unexpected and misshapen tensors, and contradictions that only the table can tell."""

import json
import subprocess
import sys

import pytest
import torch

from lazyckpt import Checkpoint
from tests.support import read_config, read_tensors, write_checkpoint
from tools.transformers_loading import load

pytestmark = pytest.mark.filterwarnings("ignore::lazyckpt.LazyCkptWarning")

NOTHING = {"missing": [], "unexpected": [], "misshapen": []}


def damaged(source, folder):
    """One matrix is gone, another has lost a row, and there is a stranger."""
    tensors = read_tensors(source)
    gone, cut, *_ = sorted(name for name in tensors if "1.self_attn" in name and tensors[name].ndim == 2)
    del tensors[gone]
    tensors[cut] = tensors[cut][1:].clone()
    return write_checkpoint(folder, tensors | {"stranger.weight": torch.ones(3)}, read_config(source))


@pytest.mark.parametrize("model_type", ["llama", "gemma3", "mixtral"])
def test_check_lists_what_transformers_finds_on_loading(tiny, tmp_path, model_type):
    assert Checkpoint.open(tiny(model_type)).check().tensors == NOTHING
    folder = damaged(tiny(model_type), tmp_path)
    _, theirs = load(folder, ignore_mismatched_sizes=True)
    check = Checkpoint.open(folder).check()
    assert check.tensors["missing"] == theirs["missing_keys"]
    assert check.tensors["unexpected"] == theirs["unexpected_keys"] == ["stranger.weight"]
    (misshapen,) = check.tensors["misshapen"]
    assert [misshapen in entry for entry in theirs["mismatched_keys"]] == [True]
    assert not check and check.loaders["transformers"] == "fails"
    assert json.loads(json.dumps(check.to_dict()))["tensors"] == check.tensors


def test_a_quantized_weight_counts_as_the_dense_one(tiny):
    quantized = Checkpoint.open(tiny("llama")).quantize("int4")
    assert quantized.check().tensors == NOTHING
    check = quantized.drop("layers.1.mlp.down_proj").check()
    assert check.tensors == NOTHING | {"missing": ["model.layers.1.mlp.down_proj.weight"]}
    assert not check


def test_an_unexpected_tensor_alone_does_no_harm(tiny, tmp_path):
    tensors = read_tensors(tiny("llama")) | {"value_head.weight": torch.ones(1, 64)}
    check = Checkpoint.open(write_checkpoint(tmp_path, tensors, read_config(tiny("llama")))).check()
    assert check and check.loaders["transformers"] == "loads"
    assert check.tensors == NOTHING | {"unexpected": ["value_head.weight"]}


def test_a_config_cannot_make_check_fetch_kernels_or_build_without_end(tiny, tmp_path):
    tensors = read_tensors(tiny("llama"))
    config = read_config(tiny("llama"))
    with_kernels = write_checkpoint(tmp_path / "kernels", tensors, config | {"attn_implementation": "no/such"})
    assert Checkpoint.open(with_kernels).check().tensors == NOTHING
    endless = write_checkpoint(tmp_path / "endless", tensors, config | {"num_hidden_layers": 10**9})
    check = Checkpoint.open(endless).check()
    assert check.tensors is None and not check


def test_a_save_never_imports_transformers_and_check_does_without_it(tiny, tmp_path):
    program = f"""
import sys
from lazyckpt import Checkpoint
quantized = Checkpoint.open({str(tiny("llama"))!r}).quantize("fp8", target="transformers")
quantized.save({str(tmp_path / "out")!r})
assert "transformers" not in sys.modules
sys.modules["transformers"] = None
check = quantized.check()
assert check.ok and check.tensors is None
"""
    subprocess.run([sys.executable, "-c", program], check=True)


# A model type, what is dropped or set, and what the plan must say.
CONTRADICTIONS = [
    ("gemma3", "vision_tower.encoder.layers.3", {}, "no tensor of vision_tower.encoder.layers.3"),
    ("t5", "decoder.block.3", {}, "no tensor of decoder.block.3"),
    ("bart", None, {"encoder_layers": 3}, "ignore model.encoder.layers.3"),
    ("bert", None, {"vocab_size": 400}, "vocab_size is 400"),
    ("bert", None, {"tie_word_embeddings": False}, "no output head, such as cls.predictions.decoder"),
    ("mllama", "language_model.lm_head", {}, "no output head"),
    ("gpt_neox", "embed_out", {}, "no output head"),
]


@pytest.mark.parametrize(("model_type", "dropped", "settings", "said"), CONTRADICTIONS)
def test_every_stack_vocabulary_and_tie_is_held_to_the_config(tiny, tmp_path, model_type, dropped, settings, said):
    tensors = read_tensors(tiny(model_type))
    kept = {name: tensor for name, tensor in tensors.items() if not (dropped and name.startswith(dropped))}
    folder = write_checkpoint(tmp_path, kept, read_config(tiny(model_type)) | settings)
    assert load(folder, ignore_mismatched_sizes=True)[1]
    assert said in " ".join(Checkpoint.open(folder).explain(allow="config-mismatch").warnings)


def test_real_models_have_nothing_missing(smollm, gpt2):
    for folder in (smollm, gpt2):
        check = Checkpoint.open(folder).check(target="transformers")
        assert (check.contradictions, check.loaders) == ([], {"transformers": "loads"})
        assert check.tensors["missing"] == check.tensors["misshapen"] == []
