"""The default choice of weights and the skip lists, judged by transformers on real architectures."""

import pytest
import torch

from lazyckpt import Checkpoint, RefusedError
from tests.formats.fp4_cases import SMALL, assert_loads_as_decoded, tiny_model
from tests.support import assert_same_bits, computed, read_config, read_tensors, weights, write_checkpoint

TOKENS = torch.arange(1, 13)[None] * 5
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
IMAGES = {**TOWER, "image_size": 16, "patch_size": 8}
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
TEXT, MASKED, BOTH, SEQUENCES = (
    f"AutoModelFor{task}" for task in ("CausalLM", "MaskedLM", "ImageTextToText", "Seq2SeqLM")
)
ARCHITECTURES = {
    "gemma2": (TEXT, SMALL),
    "phi3": (TEXT, {**SMALL, "pad_token_id": 0}),
    "gpt_neox": (TEXT, {**SMALL, "tie_word_embeddings": True}),
    "opt": (TEXT, {**SMALL, "ffn_dim": 64, "word_embed_proj_dim": 32}),
    "gpt_bigcode": (TEXT, {"n_embd": 64, "n_layer": 2, "n_head": 4, "vocab_size": 96}),
    "phimoe": (TEXT, {**SMALL, "num_local_experts": 3}),
    "qwen2_moe": (
        TEXT,
        {**SMALL, "num_experts": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32},
    ),
    "zamba2": (
        TEXT,
        {
            "hidden_size": 64,
            "vocab_size": 96,
            "num_hidden_layers": 3,
            "layers_block_type": ["mamba", "hybrid", "hybrid"],
            "num_attention_heads": 4,
            "use_mamba_kernels": False,
            "chunk_size": 8,
        },
    ),
    "bert": (MASKED, SMALL),
    "t5": (SEQUENCES, {"d_model": 64, "d_ff": 64, "d_kv": 16, "num_layers": 2, "num_heads": 4, "vocab_size": 96}),
    "llava": (BOTH, {"text_config": SMALL, "vision_config": IMAGES, "vision_feature_layer": -1}),
    "gemma3": (BOTH, {"text_config": SMALL, "vision_config": IMAGES, "mm_tokens_per_image": 4}),
    "qwen2_5_vl": (
        BOTH,
        {"text_config": SMALL | ROPE, "vision_config": {**TOWER, "depth": 1, "num_heads": 2, "out_hidden_size": 64}},
    ),
}


def loader(auto):
    def load(folder):
        import transformers

        model, info = getattr(transformers, auto).from_pretrained(folder, output_loading_info=True)
        assert not any(info.values()), info
        return model.eval()

    return load


def run(model):
    with torch.no_grad():
        return model(
            TOKENS, **({"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {})
        ).logits.float()


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_an_architecture_loads_as_decoded(tmp_path, model_type):
    auto, settings = ARCHITECTURES[model_type]
    source = Checkpoint.open(tiny_model(tmp_path / "in", model_type, auto=auto, **settings))
    assert_loads_as_decoded(source.quantize("mxfp4"), tmp_path / "usual", loader(auto), run)
    in_blocks = source.quantize("fp8-block", block_size=16, target="transformers")
    assert_loads_as_decoded(in_blocks, tmp_path / "block", loader(auto), run)
    if "moe" not in model_type and model_type != "zamba2":  # bitsandbytes takes neither experts nor that shape.
        assert_loads_as_decoded(source.quantize("nf4"), tmp_path / "nf4", loader(auto), run, tolerance=0.03)


@pytest.mark.parametrize("model_type", ["llava", "qwen2_5_vl"])
def test_dense_and_mixed_layers_are_found_under_the_names_that_loading_gives_them(tmp_path, model_type):
    auto, settings = ARCHITECTURES[model_type]
    source = Checkpoint.open(tiny_model(tmp_path / "in", model_type, auto=auto, **settings))
    kept = ["model.layers.0.mlp", "model.layers.1.mlp"]
    mixed = source.quantize("mxfp4", exclude=kept).quantize("nvfp4", include=kept[0])
    assert_loads_as_decoded(mixed, tmp_path / "mixed", loader(auto), run)
    assert_loads_as_decoded(source.quantize("nf4", exclude=kept), tmp_path / "nf4", loader(auto), run, tolerance=0.03)


@pytest.mark.parametrize("format", ["mxfp4", "nf4"])
def test_a_checkpoint_without_the_base_prefix_loads_with_its_dense_layers(tmp_path, format):
    folder = tiny_model(tmp_path / "in", "qwen3", **SMALL, tie_word_embeddings=True)
    tensors = {name.removeprefix("model."): tensor for name, tensor in read_tensors(folder).items()}
    source = Checkpoint.open(write_checkpoint(tmp_path / "bare", tensors, read_config(folder)))
    quantized = source.quantize(format, exclude="layers.1.mlp")
    assert_loads_as_decoded(quantized, tmp_path, tolerance=0.03 if format == "nf4" else 0)


@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("fp8", {}),
        ("fp8-block", {"block_size": 64}),
        ("mxfp4", {}),
        ("nvfp4", {}),
        ("int8", {"group_size": 64}),
        ("int4", {"group_size": 64}),
        ("nf4", {}),
    ],
)
def test_smollm_loads_as_decoded(tmp_path, smollm, format, options):
    quantized = Checkpoint.open(smollm).quantize(format, **options)
    assert len(quantized.explain().left_alone) == 1
    assert_loads_as_decoded(quantized, tmp_path, tolerance=0.03 if format == "nf4" else 0)


@pytest.fixture(scope="module")
def tiny_gpt2(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("gpt2"), "gpt2", n_embd=128, n_layer=2, n_head=4, vocab_size=96)


def test_gpt2_loads_as_decoded_in_nf4(tmp_path, tiny_gpt2):
    assert_loads_as_decoded(Checkpoint.open(tiny_gpt2).quantize("nf4"), tmp_path, tolerance=0.03)


@pytest.mark.parametrize("format", ["fp8", "fp8-block", "mxfp4", "nvfp4", "int8", "int4"])
def test_gpt2_is_refused_elsewhere_but_rounds_along_its_inputs(tmp_path, tiny_gpt2, format):
    source, name = Checkpoint.open(tiny_gpt2), "transformer.h.0.mlp.c_fc.weight"
    with pytest.raises(RefusedError, match=r"Conv1D.*Use nf4"):
        source.quantize(format)
    upright = Checkpoint.open(write_checkpoint(tmp_path, {"a.weight": source[name].torch().T.contiguous()}))
    assert_same_bits(source.fake_quantize(format)[name].torch(), upright.fake_quantize(format)["a.weight"].torch().T)


def test_of_megatrons_stacked_layers_only_the_linear_ones_are_chosen(tmp_path):
    shapes = {"mlp.linear_fc1.weight": (2, 64, 64), "mlp.router.weight": (2, 4, 64), "input_layernorm.weight": (2, 64)}
    tensors = {f"model.decoder.layers.{name}": weights(*shape) for name, shape in shapes.items()}
    faked = computed(Checkpoint.open(write_checkpoint(tmp_path, tensors)).fake_quantize("nf4-nemo"))
    assert [not torch.equal(faked[name], tensor) for name, tensor in tensors.items()] == [True, False, False]


def test_a_model_that_is_only_a_tower_is_quantized(tmp_path):
    tensors = {"vit.encoder.layer.0.output.dense.weight": weights(32, 32), "classifier.weight": weights(2, 32)}
    quantized = Checkpoint.open(write_checkpoint(tmp_path, tensors, {"model_type": "vit"})).quantize("fp8")
    assert [name for name, tensor in computed(quantized).items() if tensor.dtype is torch.float8_e4m3fn] == [
        "vit.encoder.layer.0.output.dense.weight"
    ]
