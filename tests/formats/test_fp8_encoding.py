"""Each FP8 encoder against its format's own tool, bit for bit."""

from types import SimpleNamespace

import pytest
import torch

from lazyckpt import Checkpoint, LazyCkptWarning, RefusedError
from tests.support import assert_same_bits, computed, read_tensors, weights, write_checkpoint

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def awkward(dtype, rows=256, columns=384):
    """Ordinary values, with zero rows and blocks, signed zeros, ties, subnormals and extremes among them."""
    weight = weights(rows, columns, dtype=dtype)
    weight[1] = 0
    weight[2, ::2] = -0.0
    weight[3] = torch.linspace(-448, 448, columns).round() / 64
    weight[4] *= 1e-4
    weight[5, 0] = 30000
    weight[6] = weights(columns, dtype=dtype, scale=1.0) * torch.finfo(dtype).tiny
    weight[7] = torch.logspace(-8, 2, columns)
    weight[128:, 128:256] = 0
    return weight


@pytest.mark.parametrize("dtype", DTYPES)
def test_fp8_equals_llmcompressor(tmp_path, llmcompressor, dtype):
    tensors = {"a.weight": awkward(dtype), "b.weight": weights(37, 53, dtype=dtype)}
    source = write_checkpoint(tmp_path / "in", tensors, {})
    Checkpoint.open(source).quantize("fp8").save(tmp_path / "out")
    assert_same_bits(read_tensors(tmp_path / "out"), read_tensors(llmcompressor(source, "FP8_DYNAMIC")))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("block", [(128, 128), (32, 64)])
def test_fp8_block_equals_transformers(tmp_path, dtype, block):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    tensors = {"a.weight": awkward(dtype)}
    oracle = Fp8Quantize(SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=block)))
    ours = Checkpoint.open(write_checkpoint(tmp_path, tensors)).quantize("fp8-block", block_size=block)
    assert_same_bits(computed(ours), oracle.convert(tensors))


@pytest.mark.parametrize("dtype", DTYPES)
def test_fp8_grok_stores_a_scale_that_divides_and_warns(tmp_path, dtype):
    weight = awkward(dtype)
    with pytest.warns(LazyCkptWarning, match="transformers ignores"):
        ours = computed(Checkpoint.open(write_checkpoint(tmp_path, {"a.weight": weight})).quantize("fp8-grok"))
    amax = weight.float().abs().amax(dim=1)
    scale = torch.where(amax > 0, (torch.tensor(448.0) / amax).clamp(max=2.0**126), 1.0)
    codes = (weight.float() * scale[:, None]).clamp(-448, 448).to(torch.float8_e4m3fn)
    assert_same_bits(ours, {"a.weight": codes, "a.weight.scale": scale})


@pytest.mark.filterwarnings("ignore::lazyckpt.LazyCkptWarning")
@pytest.mark.parametrize("format", ["fp8", "fp8-block", "fp8-grok"])
class TestEveryLayout:
    def test_zero_and_tiny_blocks_get_finite_scales(self, tmp_path, format):
        tensors = {
            "zero.weight": torch.zeros(128, 128).bfloat16(),
            "tiny.weight": torch.full((128, 128), 1e-39).bfloat16(),
        }
        quantized = Checkpoint.open(write_checkpoint(tmp_path, tensors)).quantize(format)
        assert all(tensor.float().isfinite().all() for tensor in computed(quantized).values())
        decoded = computed(quantized.dequantize())
        assert_same_bits(decoded["zero.weight"], tensors["zero.weight"])
        assert decoded["tiny.weight"].float().abs().max() < 2e-39

    @pytest.mark.parametrize("bad", [float("nan"), float("inf"), -float("inf")])
    @pytest.mark.parametrize("dtype", DTYPES)
    def test_one_bad_value_is_refused_by_name_and_nothing_is_left(self, tmp_path, format, bad, dtype):
        weight = weights(256, 128, dtype=dtype)
        weight[200, 77] = bad
        source = write_checkpoint(tmp_path / "in", {"a.weight": weights(128, 128, dtype=dtype), "b.weight": weight})
        with pytest.raises(RefusedError, match=r"b\.weight holds NaN or infinity"):
            Checkpoint.open(source).quantize(format).save(tmp_path / "out", max_shard_size="20kB")
        assert [path.name for path in tmp_path.iterdir()] == ["in"]

    def test_fake_quantize_equals_a_round_trip_through_disk(self, tmp_path, llama, format):
        Checkpoint.open(llama).quantize(format).save(tmp_path / "out")
        faked = Checkpoint.open(llama).fake_quantize(format)
        assert faked.config == Checkpoint.open(llama).config
        assert_same_bits(computed(faked), computed(Checkpoint.open(tmp_path / "out").dequantize()))

    def test_quantizing_twice_points_to_dequantize(self, llama, format):
        with pytest.raises(RefusedError, match=r"already quantized.*dequantize"):
            Checkpoint.open(llama).quantize(format).quantize("fp8")
