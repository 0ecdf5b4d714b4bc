"""GGUFs as others have published them: by Ollama, and by older or optional paths of llama.cpp's converter."""

import json
import shutil

import numpy as np
import pytest
import torch

from lazyckpt import Checkpoint, RefusedError
from tests import llama_cpp
from tests.containers.gguf import models
from tests.containers.gguf.models import IDS, distance, transformers_logits, write_model
from tests.containers.gguf.tiny.decoders import THETA, YARN
from tests.ollama import Ollama
from tests.settings_judge import config_from, random_model
from tests.support import read_config


def rewritten(path, change):
    """A copy of a GGUF by llama.cpp's own package, after `change(keys, tensors)`, which go by name."""
    gguf = llama_cpp.gguf()
    reader = gguf.GGUFReader(path)
    fields = {name: field for name, field in reader.fields.items() if not name.startswith(("GGUF.", "lazyckpt."))}
    keys = {name: (field.contents(), *field.types) for name, field in fields.items()}
    tensors = {tensor.name: (np.array(tensor.data), tensor.tensor_type) for tensor in reader.tensors}
    change(keys, tensors)
    writer = gguf.GGUFWriter(path.with_name("published.gguf"), keys.pop("general.architecture")[0])
    for name, entry in keys.items():
        writer.add_key_value(name, *entry)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path.with_name("published.gguf")


def test_fused_gate_and_up_stacks_decode_as_separate_ones_do(tmp_path):
    def fuse(keys, tensors):
        for name in [name for name in tensors if "gate_exps" in name]:
            (gate, kind), (up, _) = tensors.pop(name), tensors.pop(name.replace("gate", "up"))
            tensors[name.replace("gate", "gate_up")] = np.concatenate([gate, up], 1), kind

    Checkpoint.open(write_model(tmp_path / "source", "deepseek_v3")).quantize("q8_0").save(tmp_path / "m.gguf")
    published = rewritten(tmp_path / "m.gguf", fuse)
    assert distance(llama_cpp.logits(published, IDS), llama_cpp.logits(tmp_path / "m.gguf", IDS)) < 1e-6
    assert Checkpoint.open(published).verify(tmp_path / "m.gguf", max_error=0)


@pytest.mark.parametrize("kind", ["F32", "Q8_0"])
def test_a_deepseek_from_before_latent_attention_decodes(kind, tmp_path):
    source = write_model(tmp_path / "source", "deepseek_v2")
    weights = Checkpoint.open(source)
    gguf = llama_cpp.gguf()

    def expand(keys, tensors):
        keys["deepseek2.attention.head_count_kv"] = keys["deepseek2.attention.head_count"]
        for name in ("key_length", "value_length"):
            keys[f"deepseek2.attention.{name}"] = keys.pop(f"deepseek2.attention.{name}_mla")
        for layer in range(3):
            del tensors[f"blk.{layer}.attn_k_b.weight"], tensors[f"blk.{layer}.attn_v_b.weight"]
            matrix = weights[f"model.layers.{layer}.self_attn.kv_b_proj.weight"].numpy()
            number = gguf.GGMLQuantizationType[kind]
            tensors[f"blk.{layer}.attn_kv_b.weight"] = gguf.quants.quantize(matrix, number), number

    weights.save(tmp_path / "m.gguf")
    published = rewritten(tmp_path / "m.gguf", expand)
    Checkpoint.open(published).dequantize("float32").save(tmp_path / "back")
    assert Checkpoint.open(tmp_path / "back").verify(source, max_error=0 if kind == "F32" else 0.01)
    if kind == "F32":
        assert distance(transformers_logits(tmp_path / "back"), llama_cpp.logits(published, IDS)) < 1e-4


def test_ollamas_gemma3_decodes_without_its_tower_and_is_written_anew_for_llama_cpp(tmp_path):
    def as_ollama(keys, tensors):
        keys["gemma3.rope.global.freq_base"] = keys.pop("gemma3.rope.freq_base")
        keys["gemma3.rope.local.freq_base"] = keys.pop("gemma3.rope.freq_base_swa")
        keys["gemma3.vision.block_count"] = keys["gemma3.block_count"]
        tensors["v.post_layernorm.weight"] = tensors["mm.mm_soft_emb_norm.weight"] = tensors["output_norm.weight"]

    source = write_model(tmp_path / "source", "gemma3_text")
    Checkpoint.open(source).save(tmp_path / "m.gguf")
    opened = Checkpoint.open(rewritten(tmp_path / "m.gguf", as_ollama))
    assert "tower in this file is not read" in str(opened.describe())
    opened.quantize("f16").save(tmp_path / "again.gguf")
    assert distance(llama_cpp.logits(tmp_path / "again.gguf", IDS), transformers_logits(source)) < 1e-2


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with Ollama(tmp_path_factory.mktemp("ollama")).serving() as server:
        yield server


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore:.*tower")
@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("llama", {"head_dim": 16, "attention_bias": False, "mlp_bias": False, "rope_parameters": THETA}),
        (
            "gpt_oss",
            {"rope_parameters": YARN | {"truncate": False}, "experts_per_token": 3, "initial_context_length": 128},
        ),
        ("olmo3", {"rope_parameters": {"full_attention": THETA, "sliding_attention": THETA}}),
        # Its converter loses other values of these settings.
        *((name, {"rope_parameters": None}) for name in ("gemma2", "gemma3_text")),
        *((name, {"rope_parameters": THETA, "n_group": 1}) for name in ("glm4_moe_lite", "deepseek_v3")),
        *((name, {}) for name in ("cohere", "mistral3", "qwen3_5", "qwen3_5_moe")),
    ],
)
def test_what_ollama_converts_comes_back(model_type, changes, ollama, tmp_path):
    source = write_model(tmp_path / "source", model_type, torch.bfloat16, **changes)
    dense = source
    if model_type == "gpt_oss":  # Ollama takes its experts only as they were published.
        source = tmp_path / "packed"
        Checkpoint.open(dense).quantize("mxfp4").save(source)
        Checkpoint.open(source).dequantize().save(dense, overwrite=True)
    expected = transformers_logits(dense)
    config = read_config(source)
    for section in (config, config.get("text_config", {})):
        if rope := section.get("rope_parameters"):  # Ollama reads the spelling of transformers 4.
            rope = rope.get("full_attention", rope)
            scaling = rope | {"type": rope["rope_type"]} if len(rope) > 2 else None
            section |= {"rope_theta": rope["rope_theta"], "rope_scaling": scaling}
    (source / "config.json").write_text(json.dumps(models.as_published(config)))
    path = shutil.copy(ollama.create(model_type, source), tmp_path / "m.gguf")
    opened = Checkpoint.open(path)
    assert opened.verify(source, max_error=0.01)
    opened.dequantize("float32").save(tmp_path / "back")
    assert distance(transformers_logits(tmp_path / "back"), expected) < 0.02


@pytest.mark.sweep
@pytest.mark.parametrize("repo", ["ibm-granite/granite-4.0-350m", "ibm-granite/granite-3.1-1b-a400m-instruct"])
def test_a_real_granite_answers_and_stops_in_llama_cpp_and_ollama(repo, ollama, tmp_path):
    path = tmp_path / "m.gguf"
    Checkpoint.open(repo).quantize("q4_k_m").save(path)
    question = "What is the capital of France? Answer in one sentence."
    answer, _ = llama_cpp.run("completion", "-m", path, "--jinja", "-st", "-p", question, "--temp", 0, "-c", 512)
    assert "Paris" in answer and "[end of text]" in answer
    # Ollama runs no Jinja, and has no template of its own for these.
    template = "<|start_of_role|>user<|end_of_role|>{{ .Prompt }}<|end_of_text|>\n"
    ollama.create("granite", path, f"{template}<|start_of_role|>assistant<|end_of_role|>")
    answer, ending = ollama.chat("granite", question)
    assert "Paris" in answer and ending == "stop"


def _converted_by_llama_cpp(folder, model_type, **settings):
    """A GGUF of an architecture that lazyckpt lacks."""
    sizes = {"vocab_size": models.VOCABULARY, "hidden_size": 256, "num_hidden_layers": 3, "num_attention_heads": 4}
    model = random_model(config_from({"model_type": model_type, **sizes, **settings}))
    model.save_pretrained(folder / "source")
    return llama_cpp.convert(models.add_tokenizer(folder / "source"), folder / "m.gguf", "MOSTLY_F16")


@pytest.mark.parametrize("mix", ["q4_k_m", "q8_0", "iq3_xs"])
def test_an_architecture_that_we_lack_is_quantized_as_llama_quantize_does(mix, tmp_path):
    latent = {"q_lora_rank": 256, "kv_lora_rank": 32, "qk_nope_head_dim": 32, "qk_rope_head_dim": 32, "pad_token_id": 0}
    path = _converted_by_llama_cpp(tmp_path, "minicpm3", intermediate_size=512, num_key_value_heads=4, **latent)
    options, calibration = [], None
    if mix == "iq3_xs":
        calibration = tmp_path / "i.gguf"
        (tmp_path / "text.txt").write_text(models.PROSE)
        llama_cpp.run("imatrix", "-m", path, "-f", tmp_path / "text.txt", "-o", calibration, "-c", 128, "--chunks", 1)
        options = ["--imatrix", calibration]
    llama_cpp.run("quantize", *options, path, tmp_path / "theirs.gguf", mix, 1)
    opened = Checkpoint.open(path)
    assert opened.check().loaders == {"llama.cpp": "unknown"}
    quantized = opened.quantize(mix, calibration=calibration)
    quantized.save(tmp_path / "ours.gguf")
    (keys, found), (their_keys, expected) = (llama_cpp.read(tmp_path / f"{name}.gguf") for name in ("ours", "theirs"))
    assert {name: (*rest, data.tobytes()) for name, (*rest, data) in found.items()} == {
        name: (*rest, data.tobytes()) for name, (*rest, data) in expected.items()
    }
    assert all(keys[key] == value for key, value in their_keys.items() if not key.startswith("quantize."))
    listed = Checkpoint.open(tmp_path / "ours.gguf").describe().to_dict()["tensors"]["blk.0.ffn_down.weight"]
    assert (listed["format"].upper(), listed["weight_shape"]) == (expected["blk.0.ffn_down.weight"][0], [256, 512])
    for step in (lambda: quantized.save(tmp_path / "folder"), lambda: opened.quantize("fp8"), quantized.dequantize):
        with pytest.raises(RefusedError, match="does not know the GGUF architecture 'minicpm3'"):
            step()
