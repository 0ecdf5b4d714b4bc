import numpy as np
import pytest
import torch

from lazyckpt import Checkpoint, HazardError, LazyCkptWarning, RefusedError
from tests.steps.lora.by_hand import PAIR, pair, write_adapter
from tests.support import (
    MTP,
    STORED_FORMATS,
    assert_same_bits,
    computed,
    llama_tensors,
    read_tensors,
    weights,
    write_checkpoint,
    write_with_mtp,
)

FLOATS = [torch.bfloat16, torch.float16, torch.float32, torch.float64]
Q = "model.layers.0.self_attn.q_proj"


def every_value(dtype):
    """All codes of a narrow type; for a wide one, all that lie on or beside a narrow type's ties."""
    if dtype.itemsize <= 2:
        return torch.arange(256**dtype.itemsize).to(torch.int16 if dtype.itemsize == 2 else torch.uint8).view(dtype)
    bits = (torch.arange(1 << 20) << 12)[:, None] + torch.tensor([-1, 0, 1])
    return bits.to(torch.int32).view(torch.float32).to(dtype)


@pytest.mark.filterwarnings("ignore::lazyckpt.LazyCkptWarning")
@pytest.mark.parametrize("source", [*FLOATS, torch.float8_e4m3fn, torch.float8_e5m2])
def test_cast_equals_torch_on_every_value_nan_and_infinity_included(tmp_path, source):
    values, steps = every_value(source), torch.arange(3)
    checkpoint = Checkpoint.open(write_checkpoint(tmp_path, {"x": values, "steps": steps}, {"torch_dtype": "float32"}))
    for target in FLOATS:
        found = {name: tensor.torch(allow="overflow") for name, tensor in checkpoint.cast(target).items()}
        assert_same_bits(found, {"x": values.to(target), "steps": steps})
    assert checkpoint.cast("half").config == {"torch_dtype": "float16"}


@pytest.mark.filterwarnings("ignore::lazyckpt.LazyCkptWarning")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_what_transformers_keeps_in_float32_is_not_rounded_to_16_bits(tmp_path, dtype):
    from transformers import AutoModelForCausalLM, Glm4MoeConfig

    sizes = {"hidden_size": 16, "intermediate_size": 16, "moe_intermediate_size": 8, "vocab_size": 16, "head_dim": 8}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    model = AutoModelForCausalLM.from_config(
        Glm4MoeConfig(**sizes, **counts, n_routed_experts=4, num_experts_per_tok=2)
    )
    bias = "model.layers.1.mlp.gate.e_score_correction_bias"
    model.get_buffer(bias).copy_(torch.tensor([20.001, 20.002, 20.003, 20.004]))  # In 16 bits, these are all 20.
    model.save_pretrained(tmp_path / "wide")
    AutoModelForCausalLM.from_pretrained(tmp_path / "wide", dtype=dtype).save_pretrained(tmp_path / "theirs")
    expected, source = read_tensors(tmp_path / "theirs"), Checkpoint.open(tmp_path / "wide")

    assert_same_bits(computed(source.cast(dtype)), expected)
    assert_same_bits(computed(source.cast("float64").cast(dtype)), expected)
    assert_same_bits(computed(source.dequantize(dtype)), expected)
    assert source.cast(dtype).explain().left_alone[bias] == "transformers keeps it in float32"
    merged = computed(source.lora_merge(write_adapter(tmp_path / "adapter", pair(Q, 16, 16)), dtype=dtype))
    assert_same_bits(merged | {f"{Q}.weight": expected[f"{Q}.weight"]}, expected)


def test_a_routers_bias_in_float16_is_not_rounded_to_bfloat16():
    bias, values = "model.layers.1.mlp.gate.e_score_correction_bias", torch.tensor([20.0, 20.015625, 20.03125])
    model = Checkpoint.from_tensors({bias: values.half()}, config={"model_type": "glm4_moe"})
    assert_same_bits(computed(model.cast("bfloat16")), {bias: values})


def test_cast_is_refused_when_a_finite_value_overflows(tmp_path):
    source = write_checkpoint(
        tmp_path / "in", {"big": torch.tensor([65520.0]), "fits": torch.tensor([65519.0, torch.inf])}
    )
    with pytest.raises(HazardError, match="big has values too large for float16"):
        Checkpoint.open(source).cast("float16").save(tmp_path / "out")
    with pytest.warns(LazyCkptWarning, match="big has values too large for float16"):
        report = Checkpoint.open(source).cast("float16").save(tmp_path / "out", allow="overflow")
    assert len(report.warnings) == 1


@pytest.mark.parametrize("spelling", ["bf16", "BF16", "bfloat16", "torch.bfloat16", torch.bfloat16])
def test_dtype_spellings(tmp_path, spelling):
    assert Checkpoint.open(write_checkpoint(tmp_path, {"x": torch.ones(1)})).cast(spelling)["x"].dtype == "bfloat16"


@pytest.mark.parametrize(
    ("pattern", "count"),
    [
        ("q_proj", 2),
        ("self_attn.q_proj.weight", 2),
        ("layers.1", 9),
        ("model.layers.0.*", 9),
        ("*norm", 5),
        ("[qk]_proj", 4),
        (r"re:.*\.(gate|up)_proj$", 4),
        ("re:^lm_head", 1),
    ],
)
def test_patterns(llama, pattern, count):
    checkpoint = Checkpoint.open(llama)
    selected, rest = checkpoint.select(pattern), checkpoint.drop(pattern)
    assert len(selected) == count
    assert sorted([*selected, *rest]) == sorted(checkpoint)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: c.quantize("fp8", exclude="q_porj"), "q_porj matches no tensor. The nearest names are: q_proj"),
        (lambda c: c.select("proj"), "matches no tensor"),
        (lambda c: c.select("re:^layers"), "matches no tensor"),
        (lambda c: c.select("re:("), "not a valid regular expression"),
        (lambda c: c.drop("*"), "leaves no tensor"),
        (lambda c: c.quantize("fp9"), "Unknown format 'fp9'. Choose from: .*fp8-block"),
        (lambda c: c.quantize("fp8", group_size=8), "no option group_size"),
        (lambda c: c.cast("int8"), "use quantize"),
        (lambda c: c.quantize("fp8").drop("weight_scale"), "would spoil"),
        (lambda c: c.quantize("fp8").map(torch.neg), "Dequantize first"),
        (lambda c: c.quantize("fp8").rename({f"{Q}.weight_scale": "s"}), "belongs to"),
        (lambda c: c.rename({"model": None}), "from names to names"),
        (lambda c: c.add_draft_head().select("draft/*"), "leaves only a subfolder"),
        (lambda c: c.rename(lambda name: "same"), "gives both"),
        (lambda c: c.rename({"lm_haed.weight": "x"}), "nearest names are: lm_head.weight"),
        (lambda c: c.map(torch.sum)[f"{Q}.weight"].torch(), r"expected a tensor of shape \[128, 128\]"),
        (lambda c: c.map(lambda rows: 1 / 0)[f"{Q}.weight"].torch(), "failed on .*q_proj.*ZeroDivisionError"),
        (lambda c: c.explain(max_shard_size="5 gigs"), "max_shard_size: expected a positive size"),
        (lambda c: c.explain(shard_size=1), "no option shard_size"),
        (lambda c: c["nothing"], "no tensor named nothing"),
    ],
)
def test_a_mistake_raises_at_the_call_that_makes_it(llama, call, message):
    with pytest.raises(RefusedError, match=message):
        call(Checkpoint.open(llama))


def test_a_quantized_weight_moves_with_its_scales(llama):
    quantized = Checkpoint.open(llama).quantize("fp8")
    assert sorted(quantized.select(f"{Q}.weight")) == [f"{Q}.weight", f"{Q}.weight_scale"]
    assert f"{Q}.weight_scale" not in quantized.drop(f"{Q}.weight")
    assert "quantization_config" not in quantized.select("lm_head").config
    assert quantized.cast("float32")[f"{Q}.weight_scale"].dtype == "bfloat16"

    assert "norm.weight" in quantized.rename({"model": ""})
    renamed = quantized.rename({f"{Q}.weight": "query.weight", "lm_head": "output"})
    assert "output" in renamed.config["quantization_config"]["ignore"]
    assert_same_bits(renamed.dequantize()["query.weight"].torch(), quantized.dequantize()[f"{Q}.weight"].torch())
    assert (
        renamed.explain(allow="config-mismatch").tensors[f"{Q}.weight"] == "quantized to fp8; renamed to query.weight"
    )


def test_map_sees_the_same_whole_rows_under_any_cap(tmp_path):
    tensors = {"w": weights(3000, 300), "stack": weights(2, 5, 7), "bias": weights(9), "steps": torch.arange(3)}
    source = Checkpoint.open(write_checkpoint(tmp_path / "in", tensors))
    source.map(lambda rows: rows.float().flip(-1) * 3).save(tmp_path / "out")
    expected = {
        name: (t.float().flip(-1) * 3).bfloat16() if t.is_floating_point() else t for name, t in tensors.items()
    }
    assert_same_bits(read_tensors(tmp_path / "out"), expected)

    centred = source.map(lambda rows: rows - rows.mean(), include="w")
    with pytest.warns(LazyCkptWarning, match="depends on which rows"):
        centred.save(tmp_path / "small", max_memory=centred.explain().min_memory, allow="map-pieces")
        whole = {name: tensor.torch(allow="map-pieces") for name, tensor in centred.items()}
    assert_same_bits(read_tensors(tmp_path / "small"), whole)


def test_a_checkpoint_is_an_immutable_mapping_compared_by_identity(llama):
    first, second = Checkpoint.open(llama), Checkpoint.open(llama)
    first.config["vocab_size"] = 0
    first.quantize("fp8")
    assert first.config == llama_tensors()[1]
    assert first == first != second
    assert len({first, second}) == 2
    assert "lm_head.weight" in first and 3 not in first and first.get("nothing") is None
    head = first["lm_head.weight"]
    assert (head.shape, head.dtype, head.nbytes) == ((96, 128), "bfloat16", 96 * 128 * 2)
    np.testing.assert_array_equal(np.asarray(head[None, ..., 3], np.float32), head.torch()[None, ..., 3].float())
    assert head[:: 10**20, 5:0:2].numpy().shape == (1, 0)
    with pytest.raises(IndexError):
        head[96]


def test_transforms_read_no_weights_and_a_slice_reads_only_its_rows(tmp_path, monkeypatch):
    from lazyckpt.graph.stored import Stored

    source, read = Checkpoint.open(write_checkpoint(tmp_path, {"a.weight": weights(4096, 256)})), []
    original = Stored.read_into
    monkeypatch.setattr(
        Stored, "read_into", lambda node, region, out: read.append(region) or original(node, region, out)
    )
    rounded = source.quantize("fp8-block").dequantize()
    rounded.explain()
    assert read == []
    rows = rounded["a.weight"][300:310, :5].torch()
    assert read == [((256, 384), (0, 128))]
    assert_same_bits(rows, rounded["a.weight"].torch()[300:310, :5])


@pytest.mark.parametrize("format", STORED_FORMATS)
def test_multi_token_tensors_survive_every_transform_and_the_config_lists_them(tmp_path, format):
    source, adapter = Checkpoint.open(write_with_mtp(tmp_path / "in")), write_adapter(tmp_path / "adapter", PAIR)
    packed = source.quantize(format)
    for result in (packed, packed.lora_merge(adapter), packed.dequantize(), source.fake_quantize(format)):
        assert_same_bits({name: result[name].torch() for name in MTP}, MTP)
        assert result.config["num_nextn_predict_layers"] == 1
    if format != "fp8-grok":
        entry = packed.config["quantization_config"]
        skipped = entry.get("ignore") or entry.get("llm_int8_skip_modules") or entry["modules_to_not_convert"]
        assert {name.removesuffix(".weight") for name in MTP} <= set(skipped)


def test_a_config_does_not_promise_multi_token_layers_that_were_dropped(tmp_path):
    assert Checkpoint.open(write_with_mtp(tmp_path)).drop("mtp").config["num_nextn_predict_layers"] == 1
    assert Checkpoint.open(write_with_mtp(tmp_path)).drop("mtp", "layers.2").config["num_nextn_predict_layers"] == 0


def test_with_config_changes_what_is_saved(llama, tmp_path):
    source = Checkpoint.open(llama)
    source.with_config({"rms_norm_eps": 0.5, "notes.rate": 1e6}).save(tmp_path / "out", allow="ignored-setting")
    assert Checkpoint.open(tmp_path / "out").config == source.config | {"rms_norm_eps": 0.5, "notes": {"rate": 1e6}}
    assert "with_config" in Checkpoint.config.__doc__
    with pytest.raises(RefusedError, match="follows the weights"):
        source.with_config({"quantization_config.quant_method": "fp8"})
    with pytest.raises(RefusedError, match="vocab_size is 96, so it has no key"):
        source.with_config({"vocab_size.a": 1})
