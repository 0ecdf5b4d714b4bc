"""NeMo's round trip against ModelOpt's CPU path, bit for bit."""

import pytest
import torch

from lazyckpt import Checkpoint, RefusedError
from lazyckpt.formats.codecs import nf4
from tests.formats.integer_cases import DTYPES, awkward, opened
from tests.formats.nemo_oracle import round_trip
from tests.support import assert_same_bits, computed, read_tensors, weights


def every_quotient():
    """Each bfloat16 from -1 to 1, in blocks whose largest magnitude is 1."""
    values = torch.arange(0x3F81 // 63 * 63 + 63, dtype=torch.int16).view(torch.bfloat16).clamp(max=1).reshape(-1, 63)
    return torch.nn.functional.pad(torch.cat([values, -values]), (1, 0), value=1)


@pytest.mark.parametrize("dtype", DTYPES)
def test_equals_modelopt(tmp_path, dtype):
    tensors = {
        "one_group": weights(128, 128),
        "awkward": awkward(dtype, 200),
        "ties": every_quotient(),
        "ragged": weights(37, 53, dtype=dtype),
        "blocks_257": weights(257, 64, dtype=dtype),
        "zero": torch.zeros(128, 128),
        "constant": torch.full((128, 128), 0.3),
        "tiny": weights(128, 128, scale=1e-39),
    }
    tensors = {f"{name}.weight": weight.to(dtype) for name, weight in tensors.items()}
    ours = computed(opened(tmp_path, tensors).fake_quantize("nf4-nemo"))
    assert_same_bits(ours, {name: round_trip(weight) for name, weight in tensors.items()})


@pytest.mark.parametrize("most_sums", [nf4._MOST_SUMS, 1], ids=["summed once", "summed twice"])
def test_stacked_layers_are_quantized_one_by_one(tmp_path, monkeypatch, most_sums):
    monkeypatch.setattr(nf4, "_MOST_SUMS", most_sums)
    layers = [weights(1030, 1100, seed=layer, scale=0.01 * 3**layer) for layer in range(3)]
    name, norm = "model.decoder.layers.mlp.linear_fc1.weight", "model.decoder.layers.mlp.linear_fc1.layer_norm_weight"
    tensors = {name: torch.stack(layers), norm: weights(3, 1100)}
    faked = opened(tmp_path / "in", tensors).fake_quantize("nf4-nemo", include="linear_fc1.weight")
    faked.save(tmp_path / "out")
    expected = torch.stack([round_trip(layer) for layer in layers])
    assert_same_bits(read_tensors(tmp_path / "out"), tensors | {name: expected})
    assert_same_bits(faked[name][1:, 500:, 3:99].torch(), expected[1:, 500:, 3:99])


def test_it_cannot_be_stored(llama):
    with pytest.raises(RefusedError, match=r"no stored form.*fake_quantize"):
        Checkpoint.open(llama).quantize("nf4-nemo")
