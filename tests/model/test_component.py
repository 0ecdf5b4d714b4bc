"""Weights are recognised once, and stored names and the quantization config follow them."""

import pytest
import torch

from lazyckpt import Checkpoint, RefusedError
from lazyckpt.formats import reading
from tests.formats.fp4_cases import assert_loads_as_decoded, tiny_model
from tests.support import assert_same_bits, computed, load_model, logits, weights, write_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::lazyckpt.LazyCkptWarning")

QUERY = "model.layers.0.self_attn.q_proj"


@pytest.fixture
def recognitions(monkeypatch):
    calls = []
    recognise = reading._recognise
    monkeypatch.setattr(reading, "_recognise", lambda listing: calls.append(listing) or recognise(listing))
    return calls


def test_a_chain_recognises_its_weights_once(tmp_path, llama, recognitions):
    Checkpoint.open(llama).quantize("int4").save(tmp_path / "int4")
    recognitions.clear()
    chain = Checkpoint.open(tmp_path / "int4").cast("float16").rename({"model.layers.1": "model.layers.5"})
    chain = chain.drop("layers.0.mlp").dequantize(include="self_attn").quantize("nvfp4", include="self_attn")
    chain.save(tmp_path / "out", allow="config-mismatch")
    assert len(recognitions) == 1


def test_resharding_recognises_nothing(tmp_path, llama, recognitions):
    Checkpoint.open(llama).save(tmp_path / "out", max_shard_size="100kB")
    assert not recognitions


@pytest.mark.parametrize("remove", [lambda c: c.dequantize(include="self_attn"), lambda c: c.drop("self_attn")])
def test_a_group_goes_with_its_last_weight(llama, remove):
    mixed = Checkpoint.open(llama).quantize("fp8", include="self_attn").quantize("int4", include="mlp")
    entry = remove(mixed).config["quantization_config"]
    assert entry["format"] == "pack-quantized"
    assert [group["format"] for group in entry["config_groups"].values()] == ["pack-quantized"]


def test_a_mixed_checkpoint_that_was_decoded_down_to_one_format_loads_either_way(tmp_path, llama):
    from transformers import CompressedTensorsConfig

    mixed = Checkpoint.open(llama).quantize("int8", include="self_attn").quantize("int4", include="mlp")
    single = mixed.dequantize(include="self_attn")
    assert_loads_as_decoded(single, tmp_path)
    single.save(tmp_path / "single")
    loaded = load_model(tmp_path / "single", quantization_config=CompressedTensorsConfig(dequantize=True))
    assert torch.equal(logits(loaded), logits(load_model(tmp_path / "decoded")))


@pytest.mark.parametrize(("format", "key"), [("fp8", "ignore"), ("nf4", "llm_int8_skip_modules")])
def test_a_quantized_weight_that_takes_a_dense_ones_name_is_not_skipped(llama, format, key):
    quantized = Checkpoint.open(llama).quantize(format, exclude=QUERY)
    assert QUERY in quantized.config["quantization_config"][key]
    moved = quantized.drop(QUERY).rename({QUERY.replace("0", "1"): QUERY})
    assert QUERY not in moved.config["quantization_config"][key]


def test_a_conv1d_weight_keeps_its_orientation_or_the_rename_is_refused(tmp_path):
    source = tiny_model(tmp_path / "in", "gpt2", n_embd=64, n_layer=1, n_head=2, vocab_size=96)
    quantized = Checkpoint.open(source).quantize("nf4")
    with pytest.raises(RefusedError, match=r"c_proj\.weight would be read transposed"):
        quantized.rename(lambda name: name.replace("c_proj", "out_proj"))
    moved = quantized.rename({"transformer": "net"})
    moved.save(tmp_path / "out", allow="config-mismatch")
    assert_same_bits(computed(Checkpoint.open(tmp_path / "out").dequantize()), computed(moved.dequantize()))


def test_a_packed_weight_keeps_an_ending_that_readers_know(llama):
    with pytest.raises(RefusedError, match=r"must end in \.weight"):
        Checkpoint.open(llama).quantize("nvfp4").rename({f"{QUERY}.weight": "query"})


def test_a_scale_under_an_unknown_name_is_found_once_it_is_renamed(tmp_path):
    codes = weights(4, 8).to(torch.float8_e4m3fn)
    source = Checkpoint.open(write_checkpoint(tmp_path, {"a.weight": codes, "a.factor": torch.tensor(0.5)}))
    decoded = source.rename({"a.factor": "a.weight_scale"}).dequantize("float32")
    assert_same_bits(computed(decoded), {"a.weight": codes.float() * 0.5})


def test_a_part_never_overwrites_another_tensor(tmp_path):
    source = Checkpoint.open(write_checkpoint(tmp_path, {"a.weight": weights(8, 128), "a.weight_shape": weights(2)}))
    with pytest.raises(RefusedError, match=r"would overwrite a\.weight_shape"):
        source.quantize("int4")
