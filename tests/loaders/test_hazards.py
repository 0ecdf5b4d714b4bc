"""A save refuses what a loader would misread, and names a remedy that works."""

import importlib.util

import pytest
import torch

from lazyckpt import Checkpoint, HazardError, RefusedError
from lazyckpt.architectures.names import kind_of
from tests.containers.gguf.models import write_model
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


@pytest.mark.parametrize("model_type", ["qwen2", "qwen3_5_text", "deepseek_v3", "gpt_oss"])
def test_any_one_parameter_that_a_layer_lacks_is_refused(tmp_path, model_type):
    source = write_model(tmp_path / "source", model_type)
    Checkpoint.open(source).save(tmp_path / "whole")
    tensors, config = read_tensors(source), read_config(source)
    for name in {kind_of(name): name for name in sorted(tensors) if ".layers." in name}.values():
        rest = Checkpoint.from_tensors({other: one for other, one in tensors.items() if other != name}, config=config)
        assert name.partition(".layers.")[2] in str(refusal(rest, tmp_path / "out"))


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


def with_stored_head(folder, model_type, *, is_tied, offset):
    source = save_tiny(model_type, folder)
    tensors = read_tensors(source)
    head = next(tensor for name, tensor in tensors.items() if "embed_tokens" in name or "embed_in" in name).clone()
    head[-1] += offset
    tensors["embed_out.weight" if model_type == "gpt_neox" else "lm_head.weight"] = head
    return Checkpoint.from_tensors(tensors, config=read_config(source) | {"tie_word_embeddings": is_tied})


@pytest.mark.parametrize("model_type", ["cohere2", "gpt_neox"])
def test_a_tied_head_that_vllm_ignores_is_refused_if_it_differs(tmp_path, model_type):
    with_stored_head(tmp_path / "a", model_type, is_tied=True, offset=0).quantize("fp8").save(tmp_path / "same")
    apart = with_stored_head(tmp_path / "b", model_type, is_tied=True, offset=1)
    assert refusal(apart, tmp_path / "plain").hazards == ["untied-head"]
    error = refusal(apart.quantize("fp8"), tmp_path / "out")
    assert error.hazards == ["untied-head"] and "--target transformers" in str(error)
    apart.quantize("fp8", target="transformers").save(tmp_path / "followed")


def test_a_tied_head_that_both_loaders_use_is_kept(tmp_path):
    source = with_stored_head(tmp_path / "source", "llama", is_tied=True, offset=1)
    source.quantize("fp8").save(tmp_path / "out")
    assert torch.equal(load(tmp_path / "out")[0].lm_head.weight, source["lm_head.weight"].torch())


def test_a_step_that_unties_a_head_which_vllm_ignores_is_refused(tmp_path):
    with_stored_head(tmp_path / "tiny", "cohere2", is_tied=True, offset=0).save(tmp_path / "source")
    untied = Checkpoint.open(tmp_path / "source").with_config({"tie_word_embeddings": False})
    assert refusal(untied, tmp_path / "out").hazards == ["misread"]


def test_decoding_only_some_experts_is_refused(mixture, tmp_path):
    mixture.quantize("fp8-block", block_size=32).save(tmp_path / "source")
    source = Checkpoint.open(tmp_path / "source")
    refusal(source.dequantize(include="*.experts.1.*"), tmp_path / "out")
    source.dequantize(include="self_attn").save(tmp_path / "attention")


def test_dropping_one_weight_does_not_excuse_the_lack_of_another(tmp_path):
    tensors, config = llama_tensors()
    del tensors[GATE]
    assert GATE in str(refusal(Checkpoint.from_tensors(tensors, config=config).drop("lm_head"), tmp_path / "out"))


def test_a_draft_head_with_the_config_of_a_plain_llama_is_no_broken_llama(tmp_path):
    tensors, config = llama_tensors(layers=1)
    lacking = ("lm_head", "model.norm", "input_layernorm")
    head = {name.removeprefix("model."): one for name, one in tensors.items() if not any(x in name for x in lacking)}
    Checkpoint.from_tensors(head | {"fc.weight": weights(128, 256)}, config=config).save(tmp_path / "out")
    assert read_tensors(tmp_path / "out").keys() == {*head, "fc.weight"}


@pytest.mark.parametrize(("model_type", "path"), [("llama", ""), ("llava", "text_config.")])
def test_a_rope_scaling_that_makes_loaders_forget_the_base_is_refused_until_it_is_set(tmp_path, model_type, path):
    from transformers import AutoConfig

    folder = save_tiny(model_type, tmp_path / "source")
    config = read_config(folder)
    section = config["text_config"] if path else config
    section["rope_parameters"]["rope_theta"] = 500000.0
    section["rope_scaling"] = {"rope_type": "linear", "factor": 2.0}
    source = Checkpoint.open(write_checkpoint(folder, read_tensors(folder), config))
    assert AutoConfig.from_pretrained(folder).get_text_config().rope_parameters["rope_theta"] == 10000
    assert not source.check()
    assert f"--set {path}rope_theta=500000.0" in str(refusal(source, tmp_path / "out"))
    source.with_config({f"{path}rope_theta": 500000.0}).save(tmp_path / "out")
    rope = AutoConfig.from_pretrained(tmp_path / "out").get_text_config().rope_parameters
    assert (rope["rope_theta"], rope["factor"]) == (500000, 2)


def test_an_embedding_model_needs_no_head_though_its_config_names_a_class_with_one(tmp_path):
    tensors, config = llama_tensors()
    base = {name.removeprefix("model."): tensor for name, tensor in tensors.items() if "lm_head" not in name}
    source = write_checkpoint(tmp_path / "source", base, config)
    assert "no output head" in str(refusal(Checkpoint.open(source), tmp_path / "out"))
    (source / "modules.json").write_text('[{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]')
    (source / "1_Pooling").mkdir()
    (source / "1_Pooling/config.json").write_text('{"pooling_mode_lasttoken": true}')
    Checkpoint.open(source).quantize("fp8").save(tmp_path / "out")
    assert Checkpoint.open(tmp_path / "out").check().loaders["transformers"] == "loads"


def test_a_format_that_only_another_engine_reads_can_be_resharded(tmp_path):
    tensors, config = llama_tensors()
    tensors[GATE.replace("weight", "trellis")] = tensors.pop(GATE).view(torch.int16)
    source = write_checkpoint(tmp_path / "source", tensors, config | {"quantization_config": {"quant_method": "exl3"}})
    Checkpoint.open(source).save(tmp_path / "out", max_shard_size="200KB")
    assert read_tensors(tmp_path / "out").keys() == tensors.keys()
