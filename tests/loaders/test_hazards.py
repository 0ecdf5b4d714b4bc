"""A save refuses what a loader would misread, and names a remedy that works."""

import importlib.util

import pytest
import torch

from lazyckpt import Checkpoint, HazardError, RefusedError
from lazyckpt.architectures.names import kind_of
from tests.support import llama_tensors, read_config, read_tensors, weights, write_checkpoint
from tools.transformers_loading import load, observe, save_tiny

pytestmark = pytest.mark.filterwarnings("ignore::lazyckpt.LazyCkptWarning")
GATE = "model.layers.1.mlp.gate_proj.weight"


def refusal(checkpoint, folder):
    with pytest.raises(HazardError) as caught:
        checkpoint.save(folder)
    assert not folder.exists()
    return caught.value


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return Checkpoint.open(save_tiny("qwen3_moe", tmp_path_factory.mktemp("mixture")))


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe", "phi3", "gemma3_text"])
def test_any_one_matrix_that_is_missing_is_refused_by_name(tmp_path, model_type):
    source = save_tiny(model_type, tmp_path / "source")
    tensors, config = read_tensors(source), read_config(source)
    matrices = {kind_of(name): name for name in sorted(tensors) if name.endswith("_proj.weight")}
    assert len(matrices) >= 4
    for name in matrices.values():
        rest = {other: tensor for other, tensor in tensors.items() if other != name}
        for_fp8 = Checkpoint.from_tensors(rest, config=config)
        for checkpoint in (for_fp8, for_fp8.quantize("fp8")):
            error = refusal(checkpoint, tmp_path / "out")
            assert error.hazards == ["config-mismatch"] and f"no tensor for {name}" in str(error)


def test_a_misshapen_weight_is_refused_even_in_an_excerpt(tmp_path):
    tensors, config = llama_tensors()
    source = Checkpoint.from_tensors(tensors | {GATE: weights(128, 128)}, config=config)
    for checkpoint in (source, source.quantize("int4"), source.drop("layers.0")):
        assert f"{GATE} is [128, 128], not [256, 128]" in str(refusal(checkpoint, tmp_path / "out"))


def test_what_select_or_drop_asked_for_is_written_but_a_gap_in_the_source_is_not(tmp_path):
    tensors, config = llama_tensors()
    whole = Checkpoint.from_tensors(tensors, config=config)
    assert GATE in " ".join(whole.drop(GATE).save(tmp_path / "dropped").warnings)
    whole.select("layers.0").quantize("fp8").save(tmp_path / "selected")
    del tensors[GATE]
    broken = Checkpoint.from_tensors(tensors | {"extra": weights(2)}, config=config)
    assert GATE in str(refusal(broken.drop("extra"), tmp_path / "out"))


def test_weights_under_the_names_of_peft_are_refused(llama, tmp_path):
    import peft

    model = peft.get_peft_model(load(llama)[0], peft.LoraConfig(r=4, target_modules=["q_proj"]))
    run = Checkpoint.from_tensors(model.state_dict(), config=read_config(llama))
    said = str(refusal(run, tmp_path / "out"))
    assert "q_proj.lora_A.default.weight" in said and "--like BASE" in said
    assert "loads" not in run.check().loaders.values()


def test_a_format_that_one_loader_misreads_needs_a_target_unless_it_was_the_sources(mixture, tmp_path):
    error = refusal(mixture.quantize("nvfp4"), tmp_path / "out")
    assert error.hazards == ["misread"] and "--target vllm" in str(error)
    mixture.quantize("nvfp4", target="vllm").save(tmp_path / "served")
    assert observe(tmp_path / "served").outcome == "loads wrongly"
    report = Checkpoint.open(tmp_path / "served").save(tmp_path / "resharded", max_shard_size="100KB")
    assert report.plan.loaders == {"transformers": "loads wrongly", "vllm": "loads"}


def test_an_output_that_no_loader_reads_is_refused_without_the_advice_to_name_one(mixture, tmp_path):
    said = str(refusal(mixture.quantize("int4", exclude="*.experts.0.*"), tmp_path / "out"))
    assert "Include or exclude them together" in said and "--target" not in said


def test_a_format_with_one_reader_names_that_reader(mixture, llama, tmp_path):
    assert Checkpoint.open(llama).quantize("nf4").save(tmp_path / "nf4").warnings == []
    assert "left dense" in " ".join(mixture.quantize("nf4", block_size=32).save(tmp_path / "mixture").warnings)
    assert Checkpoint.open(llama).quantize("fp8-grok").save(tmp_path / "grok").warnings


def test_leaving_most_weights_dense_needs_a_target_or_an_exclusion(tmp_path):
    source = Checkpoint.open(save_tiny("granitemoe", tmp_path / "source"))
    error = refusal(source.quantize("int4"), tmp_path / "out")
    assert error.hazards == ["mostly-dense"] and "--target vllm" in str(error)
    sizes = [
        source.quantize("int4", **options).explain().total_bytes
        for options in ({"target": "vllm"}, {"target": "transformers"}, {"exclude": "block_sparse_moe"})
    ]
    assert 2 * sizes[0] < sizes[1] == sizes[2]
    assert source.quantize("int4").dequantize().explain().warnings


@pytest.mark.parametrize("format", ["fp8", "int4"])
def test_an_encoder_decoder_generates_what_its_decoded_weights_do(tmp_path, format):
    Checkpoint.open(save_tiny("t5", tmp_path / "source")).quantize(format).save(tmp_path / "out")
    Checkpoint.open(tmp_path / "out").dequantize().save(tmp_path / "dense")

    def generated(folder):
        return load(folder)[0].generate(torch.tensor([[3, 4, 5]]), max_new_tokens=4, decoder_start_token_id=0).tolist()

    assert generated(tmp_path / "out") == generated(tmp_path / "dense")

    config = read_config(tmp_path / "out")
    del config["quantization_config"]["dequantize"]
    write_checkpoint(tmp_path / "older", read_tensors(tmp_path / "out"), config)
    assert Checkpoint.open(tmp_path / "older").check().loaders["transformers"] == "fails"
    assert observe(tmp_path / "older").outcome == "fails"


def test_an_encoder_decoder_in_two_formats_is_refused(tmp_path):
    source = Checkpoint.open(save_tiny("bart", tmp_path / "source"))
    mixed = source.quantize("fp8", include="fc1").quantize("int4", include="fc2", group_size=32)
    with pytest.raises(RefusedError, match=r"generate.*Use one format"):
        mixed.quantize("fp8", include="q_proj", target="transformers")


@pytest.mark.parametrize(("model_type", "format"), [("bert", "fp8"), ("bert", "int4"), ("qwen3", "int4")])
def test_sentence_transformers_encodes_what_the_decoded_weights_give(tmp_path, model_type, format):
    import tokenizers
    import transformers
    from sentence_transformers import SentenceTransformer

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"pad": 0, "rain": 7, "falls": 9}, "pad"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    plain = save_tiny(model_type, tmp_path / "plain")
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad").save_pretrained(plain)
    SentenceTransformer(str(plain), device="cpu").save(str(tmp_path / "source"), create_model_card=False)

    Checkpoint.open(tmp_path / "source").quantize(format).save(tmp_path / "out")
    Checkpoint.open(tmp_path / "out").dequantize().save(tmp_path / "dense")
    found, expected = (SentenceTransformer(str(tmp_path / name)).encode("rain falls") for name in ("out", "dense"))
    assert found == pytest.approx(expected, abs=1e-6) and expected.any()


def test_check_says_when_it_could_not_ask_transformers_and_still_finds_a_missing_weight(monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "accelerate" else find_spec(name))
    tensors, config = llama_tensors()
    check = Checkpoint.from_tensors(tensors, config=config).check()
    assert check and check.tensors is None and "pip install accelerate" in str(check)
    del tensors[GATE]
    check = Checkpoint.from_tensors(tensors, config=config).check()
    assert not check and GATE in str(check)


def group_of(checkpoint):
    return checkpoint.config["quantization_config"]["config_groups"]["group_0"]["weights"]["group_size"]


@pytest.mark.parametrize(
    ("width", "heads", "group", "said"),
    [(1024, 8, 128, None), (768, 8, 32, None), (768, 4, 64, None), (1408, 8, 32, "up to 4 GPUs"), (1408, 1, 128, None)],
)
def test_for_vllm_groups_are_the_largest_that_the_most_gpus_can_split(width, heads, group, said):
    tensors, config = llama_tensors(hidden=1024, mlp=width, layers=1)
    source = Checkpoint.from_tensors(
        tensors, config=config | {"num_attention_heads": heads, "num_key_value_heads": heads}
    )
    served = source.quantize("int4", target="vllm")
    assert group_of(served) == group and group_of(source.quantize("int4")) == 128
    for text in (str(served.explain()), str(served.check(target="vllm"))):
        assert said in text if said else "parallelism" not in text
    assert served.explain().warnings == []


def test_a_large_model_gets_such_groups_without_a_target():
    tensors, config = llama_tensors(hidden=1024, mlp=768, layers=1)
    layer = {name: tensor for name, tensor in tensors.items() if ".layers." in name}
    layers = {name.replace(".0.", f".{number}."): layer[name] for number in range(1600) for name in layer}
    assert group_of(Checkpoint.from_tensors(tensors | layers, config=config).quantize("int4")) == 64


def test_groups_that_were_asked_for_stay_and_their_limit_is_told(llama):
    assert "only one GPU" in str(Checkpoint.open(llama).quantize("int4", group_size=128, target="vllm").explain())
    with pytest.raises(RefusedError, match="Marlin kernels take groups of 32, 64, 128 or a whole row"):
        Checkpoint.open(llama).quantize("int4", group_size=16, target="vllm")


def test_mxfp4_of_a_float16_model_is_refused_until_it_is_cast(llama, tmp_path):
    half = Checkpoint.open(llama).cast("float16")
    with pytest.raises(RefusedError, match=r"Marlin.*--cast bfloat16"):
        half.quantize("mxfp4", target="vllm")
    assert refusal(half.quantize("mxfp4"), tmp_path / "out").hazards == ["unloadable"]
    assert half.cast("bfloat16").quantize("mxfp4").save(tmp_path / "out").warnings == []
