"""`load_into` in one process. `steps/edit/test_shapes.py` has it on more architectures."""

import sys

import pytest
import torch
import transformers
from torch import nn

from benchmarks.measure import measure
from benchmarks.models import write_model
from lazyckpt import Checkpoint, LazyCkptWarning, RefusedError
from tests.steps.edit import sweep
from tests.support import assert_same_bits, computed, llama_tensors, load_model, logits, read_tensors, write_checkpoint
from tools.transformers_models import on_meta


def built(folder, kind=transformers.AutoModelForCausalLM, device="meta", **settings):
    with torch.device(device):
        return kind.from_config(transformers.AutoConfig.from_pretrained(folder, **settings)).eval()


@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_a_tied_model_stays_tied_and_keeps_its_parameters(tmp_path, device):
    tensors, config = llama_tensors()
    del tensors["lm_head.weight"]
    folder = write_checkpoint(tmp_path / "in", tensors, config | {"tie_word_embeddings": True})
    model = built(folder, device=device)
    model.model.norm.weight.requires_grad = False
    before = list(model.parameters())
    Checkpoint.open(folder).load_into(model)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert all(ours is theirs for ours, theirs in zip(model.parameters(), before, strict=True))
    assert [name for name, value in model.named_parameters() if not value.requires_grad] == ["model.norm.weight"]
    assert torch.equal(logits(model), logits(load_model(folder)))

    apart = built(folder, device=device, tie_word_embeddings=False)
    Checkpoint.open(folder).load_into(apart)
    assert torch.equal(logits(apart), logits(model))


def test_a_chain_is_decoded_to_the_modules_dtype(llama):
    quantized = Checkpoint.open(llama).quantize("nvfp4")
    model = built(llama, dtype=torch.float32)
    quantized.load_into(torch.compile(model))
    assert_same_bits(model.state_dict(), computed(quantized.dequantize("float32")))


def test_a_base_model_is_filled_without_the_head(llama):
    model = built(llama, transformers.AutoModel)
    assert Checkpoint.open(llama).load_into(model, strict=False) == ([], ["lm_head.weight"])
    assert_same_bits(model.state_dict(), load_model(llama).model.state_dict())


def test_split_tensors_and_single_experts_find_their_places(tmp_path):
    sweep.check_load_into(sweep.saved("nomic_bert", tmp_path / "split"), tmp_path / "split", None)
    model = sweep.saved("llama4", tmp_path / "stacks")
    quantized = Checkpoint.open(tmp_path / "stacks").quantize("int8")
    assert any(".experts.0." in name for name in quantized)
    empty = on_meta(type(model), model.config)
    quantized.load_into(empty)
    assert_same_bits(empty.state_dict(), computed(quantized.dequantize()))


def test_a_module_with_places_for_the_parts_gets_them_as_they_are(llama):
    quantized = Checkpoint.open(llama).quantize("fp8").select("layers.0.mlp.up_proj")
    quantized = quantized.rename({"model.layers.0.mlp.up_proj": "0"})
    module = nn.Sequential(nn.Module())
    for name, tensor in computed(quantized).items():
        module[0].register_buffer(name.removeprefix("0."), torch.empty_like(tensor, device="meta"))
    quantized.load_into(module)
    assert_same_bits(module.state_dict(), computed(quantized))


def test_any_module_is_filled_by_the_stored_names():
    def make():
        module = nn.Sequential(nn.Conv1d(2, 3, 2), nn.BatchNorm1d(3))
        module.register_buffer("unsaved", torch.ones(2), persistent=False)
        return module

    source = make()
    source(torch.randn(4, 2, 5))
    with torch.device("meta"):
        module = make()
    with pytest.warns(LazyCkptWarning, match="the buffer unsaved, which is still on the meta device"):
        Checkpoint.from_tensors(source.state_dict()).load_into(module)
    assert_same_bits(module.state_dict(), source.state_dict())


def test_a_refusal_leaves_the_module_as_it_was(llama):
    checkpoint = Checkpoint.open(llama)
    cases = [
        (checkpoint.drop("model.norm"), {}, "has nothing for model.norm.weight"),
        (checkpoint, {"num_hidden_layers": 1}, "has no place for model.layers.1"),
        (checkpoint, {"intermediate_size": 64}, r"has shape \[128, 256\], but the module's .* has \[128, 64\]"),
        (checkpoint, {"tie_word_embeddings": True}, "ties .* but the checkpoint has different values"),
        (checkpoint.with_tensors({"model.norm.weight": torch.ones(128).long()}), {}, "is int64, but the module"),
    ]
    for source, settings, message in cases:
        model = built(llama, **settings)
        with pytest.raises(RefusedError, match=message):
            source.load_into(model)
        assert all(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
    with pytest.raises(RefusedError, match=r"expected a torch\.nn\.Module"):
        checkpoint.load_into(read_tensors(llama))


_FILLING = """
import resource, sys, torch
from lazyckpt import Checkpoint
module = torch.nn.Linear(8192, 12288, bias=False, device="meta").to_empty(device="cpu")
module.weight.data.zero_()
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
Checkpoint.open(sys.argv[1]).load_into(module, max_memory="192MiB")
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) // 1024, module.weight.std().item())
"""


def test_filling_adds_no_more_than_the_cap_to_the_module(tmp_path):
    """The weight is as large as the cap where it is stored, and twice that in the module."""
    write_model(tmp_path / "in", {"weight": (12288, 8192)}, {})
    added, spread = map(float, measure([sys.executable, "-c", _FILLING, tmp_path / "in"]).stdout.split())
    assert added < 128 and spread == pytest.approx(0.02, rel=0.01)
