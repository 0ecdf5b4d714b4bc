"""transformers loads what lazyckpt writes and gives the logits of the decoded weights, and the other way round."""

import pytest
from bitsandbytes.nn import Linear4bit
from transformers import BitsAndBytesConfig

from lazyckpt import Checkpoint, HazardError, LazyCkptWarning, RefusedError
from tests.formats.fp4_cases import SMALL, assert_loads_as_decoded, tiny_model
from tests.support import assert_same_bits, computed, load_model, logits, read_config, read_tensors

INTEGERS = [
    ("int4", {"group_size": 32}),
    ("int4", {"group_size": 32, "asymmetric": True}),
    ("int4", {"group_size": -1}),
    ("int8", {"group_size": 32}),
    ("int8", {"group_size": -1, "asymmetric": True}),
]
NF4 = [("nf4", {}), ("nf4", {"double_quant": True}), ("nf4", {"block_size": 32})]


def load_exactly(folder):
    """With AVX-512, bitsandbytes would repack the weights and round their scales to bfloat16."""
    model = load_model(folder)
    for module in model.modules():
        if isinstance(module, Linear4bit):
            module.support_avx512bf16_for_cpu = False
    return model


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    settings = {
        "llama": SMALL,
        "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4, "vocab_size": 96},
        "qwen3_moe": {**SMALL, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    }
    return {name: tiny_model(tmp_path_factory.mktemp(name), name, **settings[name]) for name in settings}


@pytest.mark.parametrize(("format", "options"), INTEGERS + NF4, ids=str)
def test_llama(tmp_path, models, format, options):
    source = Checkpoint.open(models["llama"])
    quantized = source.quantize(format, exclude="layers.1.mlp.up_proj", **options)
    found, dense = assert_loads_as_decoded(quantized, tmp_path, load_exactly), logits(load_model(models["llama"]))
    assert 0 < (found - dense).norm() / dense.norm() < 0.35
    faked = source.fake_quantize(format, exclude="layers.1.mlp.up_proj", **options)
    assert_same_bits(computed(faked), read_tensors(tmp_path / "decoded"))


@pytest.mark.parametrize(("format", "options"), NF4, ids=str)
def test_gpt2(tmp_path, models, format, options):
    source = Checkpoint.open(models["gpt2"])
    assert_loads_as_decoded(source.quantize(format, **options), tmp_path, load_exactly)
    assert source.verify(tmp_path / "quantized").ok
    assert_same_bits(computed(source.fake_quantize(format, **options)), read_tensors(tmp_path / "decoded"))


@pytest.mark.parametrize(("format", "options"), INTEGERS + NF4[:2], ids=str)
def test_qwen3_moe(tmp_path, models, format, options):
    source, expert = Checkpoint.open(models["qwen3_moe"]), "model.layers.0.mlp.experts.0.up_proj.weight"
    if "asymmetric" in options:
        with pytest.raises(RefusedError, match=r"experts with zero points.*Leave out asymmetric"):
            source.quantize(format, **options)
        return
    if format == "nf4":
        with pytest.warns(LazyCkptWarning, match=r"experts.*left dense"):
            quantized = source.quantize(format, **options)
        assert quantized[expert].shape == source[expert].shape
        with pytest.raises(RefusedError, match=r"transformers.*experts"):
            source.quantize(format, include="experts", **options)
    else:
        quantized = source.quantize(format, **options)
        assert f"{expert}_packed" in quantized
    assert_loads_as_decoded(quantized, tmp_path, load_exactly)


def test_blocks_that_cross_rows_are_refused(models):
    with pytest.raises(HazardError, match=r"cross the rows.*AVX-512.*block_size=64"):
        Checkpoint.open(models["llama"]).quantize("nf4", block_size=128).explain()


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_nf4_equals_what_transformers_saves(tmp_path, models, model_type):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype="bfloat16")
    load_model(models[model_type], quantization_config=config).save_pretrained(tmp_path)
    ours = Checkpoint.open(models[model_type]).quantize("nf4")
    assert_same_bits(computed(ours), read_tensors(tmp_path))
    entry = dict(ours.config["quantization_config"])
    assert "lm_head" in entry.pop("llm_int8_skip_modules")
    assert entry.items() <= read_config(tmp_path)["quantization_config"].items()


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
@pytest.mark.parametrize(
    "settings",
    [
        {"load_in_8bit": True},
        {"load_in_4bit": True, "bnb_4bit_use_double_quant": True, "bnb_4bit_quant_storage": "bfloat16"},
    ],
    ids=["int8", "fp4"],
)
def test_what_transformers_saves_is_decoded(tmp_path, models, model_type, settings):
    load_model(models[model_type], quantization_config=BitsAndBytesConfig(**settings)).save_pretrained(tmp_path)
    ours = Checkpoint.open(tmp_path).dequantize()
    assert ours.verify(models[model_type]).ok
    assert "quantization_config" not in ours.config
    theirs = load_model(tmp_path).dequantize().state_dict()
    for name, found in computed(ours).items():
        is_conv1d = model_type == "gpt2" and ".c_" in name and found.ndim == 2
        # Adding zero drops the sign that bitsandbytes gives FP4's second zero on some processors only.
        assert_same_bits(found.T if is_conv1d else found, theirs[name].to(found.dtype) + 0.0, name)


def test_decoding_some_weights_keeps_the_others_loadable_in_any_storage_type(tmp_path, models):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype="bfloat16", bnb_4bit_quant_storage="bfloat16")
    load_model(models["llama"], quantization_config=config).save_pretrained(tmp_path / "in")
    assert_loads_as_decoded(Checkpoint.open(tmp_path / "in").dequantize(include="o_proj"), tmp_path, load_exactly)
