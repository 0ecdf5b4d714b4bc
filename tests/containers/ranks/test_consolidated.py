"""Meta's layout. Its own code needs a GPU, so the judge is its forward pass, written out here."""

import json

import pytest
import torch
from torch.nn import functional
from transformers import AutoConfig

from lazyckpt import Checkpoint, RefusedError
from tests.containers.ranks.meta_files import HEAD, PARAMS, meta_tensors, write_ranks
from tests.support import assert_same_bits, computed, load_model, logits


def meta_logits(tensors):
    tokens = torch.arange(1, 13) * 5
    angles = torch.outer(torch.arange(12.0), PARAMS["rope_theta"] ** (-torch.arange(0, HEAD, 2) / HEAD))
    turns = torch.polar(torch.ones_like(angles), angles)

    def linear(values, name):
        return values @ tensors[f"{name}.weight"].T

    def norm(values, name):
        return functional.rms_norm(values, (48,), tensors[f"{name}.weight"], PARAMS["norm_eps"])

    def heads(values):
        return values.reshape(12, -1, HEAD).transpose(0, 1)

    def rotated(values):
        return torch.view_as_real(torch.view_as_complex(heads(values).unflatten(-1, (-1, 2))) * turns).flatten(-2)

    state = tensors["tok_embeddings.weight"][tokens]
    for layer in ("layers.0", "layers.1"):
        query, key, value = (linear(norm(state, f"{layer}.attention_norm"), f"{layer}.attention.w{x}") for x in "qkv")
        mixed = functional.scaled_dot_product_attention(
            rotated(query), rotated(key), heads(value), is_causal=True, enable_gqa=True
        )
        state = state + linear(mixed.transpose(0, 1).flatten(1), f"{layer}.attention.wo")
        gate, up = (linear(norm(state, f"{layer}.ffn_norm"), f"{layer}.feed_forward.w{x}") for x in "13")
        state = state + linear(functional.silu(gate) * up, f"{layer}.feed_forward.w2")
    return linear(norm(state, "norm"), "output")[None]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 48, "intermediate_size": 80, "num_attention_heads": 4, "num_key_value_heads": 2}
    folder = tmp_path_factory.mktemp("base")
    LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=64)).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(("ranks", "embedding_axis"), [(1, 0), (2, 0), (2, 1), (4, 0)])
def test_ranks_join_and_give_metas_logits(tmp_path, base, ranks, embedding_axis):
    tensors = meta_tensors()
    source = write_ranks(tmp_path / "meta", tensors, ranks, embedding_axis)
    assert_same_bits(computed(Checkpoint.open(source)), tensors)
    Checkpoint.open(source, like=base).save(tmp_path / "out")
    torch.testing.assert_close(logits(load_model(tmp_path / "out")), meta_logits(tensors), atol=5e-5, rtol=0)


def test_mistrals_safetensors_give_the_same_model(tmp_path, base):
    source = write_ranks(tmp_path / "meta", meta_tensors(), 2)
    assert "consolidated.safetensors" in Checkpoint.open(source).save(tmp_path / "mistral").plan.files
    expected = computed(Checkpoint.open(source, like=base))
    assert_same_bits(computed(Checkpoint.open(tmp_path / "mistral", like=base)), expected)


def test_any_rows_of_a_reordered_matrix_can_be_read(tmp_path, base):
    source = write_ranks(tmp_path / "meta", meta_tensors(), 2)
    query = Checkpoint.open(source, like=base)["model.layers.1.self_attn.q_proj.weight"]
    for rows in (slice(0, 1), slice(5, 7), slice(11, 26), slice(47, 48)):
        assert torch.equal(query[rows].torch(), query.torch()[rows])


@pytest.mark.parametrize(("ranks", "missing"), [(2, 0), (2, 1), (4, 3)])
def test_a_missing_rank_is_named_even_if_it_is_the_last(tmp_path, ranks, missing):
    write_ranks(tmp_path, meta_tensors(), ranks)
    (tmp_path / f"consolidated.0{missing}.pth").unlink()
    with pytest.raises(RefusedError, match=rf"saved by {ranks} ranks, but lacks consolidated\.0{missing}\.pth"):
        Checkpoint.open(tmp_path)


def test_one_rank_alone_and_a_rank_of_another_model_are_refused(tmp_path):
    source = write_ranks(tmp_path / "one", meta_tensors(), 2)
    for name in ("consolidated.00.pth", "consolidated.01.pth"):
        with pytest.raises(RefusedError, match="the file of one rank"):
            Checkpoint.open(source / name)
    (source / "consolidated.01.pth").unlink()
    with pytest.raises(RefusedError, match="the file of one rank"):
        Checkpoint.open(source / "consolidated.00.pth")
    (write_ranks(tmp_path / "other", meta_tensors(seed=100), 2) / name).replace(source / name)
    with pytest.raises(RefusedError, match=r"norm\.weight differs between consolidated\.00\.pth and consolidated\.01"):
        Checkpoint.open(source)


def test_a_tensor_whose_cut_is_unknown_is_refused(tmp_path):
    write_ranks(tmp_path, meta_tensors() | {"vision.proj.weight": torch.ones(8, 48)}, 2)
    with pytest.raises(RefusedError, match=r"does not know how the 2 ranks' parts of vision\.proj\.weight"):
        Checkpoint.open(tmp_path)


def test_params_are_held_against_the_base(tmp_path, base):
    write_ranks(tmp_path, meta_tensors(), 1)
    (tmp_path / "params.json").write_text(json.dumps(PARAMS | {"rope_theta": 5e5}))
    assert AutoConfig.for_model(**Checkpoint.open(tmp_path, like=base).config).rope_parameters["rope_theta"] == 5e5
    (tmp_path / "params.json").write_text(json.dumps(PARAMS | {"n_heads": 8, "n_kv_heads": 4}))
    with pytest.raises(RefusedError, match="num_attention_heads is 8 in the run and 4 in the base"):
        Checkpoint.open(tmp_path, like=base)
