"""Sampling, pooling and stop tokens survive the way to a GGUF and back, and other writers' keys are read."""

import json
import re

import numpy as np
import pytest
from tokenizers import Tokenizer

from lazyckpt import Checkpoint, HazardError, RefusedError
from tests import llama_cpp
from tests.containers.gguf.models import write_llama, write_model
from tests.support import read_config, read_tensors, write_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::lazyckpt.LazyCkptWarning")


def as_gguf(folder):
    Checkpoint.open(folder).save(folder.with_suffix(".gguf"))
    return folder.with_suffix(".gguf")


def as_folder(path):
    Checkpoint.open(path).dequantize("float32").save(path.with_name("back"))
    return path.with_name("back")


def with_keys(path, changes):
    """A copy such as another writer makes. A key whose value is None is left out."""
    gguf = llama_cpp.gguf()
    reader = gguf.GGUFReader(path)
    writer = gguf.GGUFWriter(path.with_name("other.gguf"), reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if key not in changes and not key.startswith(("GGUF.", "lazyckpt.", "general.architecture")):
            writer.add_key_value(key, field.contents(), *field.types[:2])
    for key, value in changes.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path.with_name("other.gguf")


@pytest.mark.parametrize("top_k", [20, 0])
def test_sampling_is_written_as_by_the_converter_and_comes_back(tmp_path, top_k):
    sampling = {"do_sample": True, "temperature": 0.6, "top_k": top_k, "top_p": 0.95, "repetition_penalty": 1.1}
    source = write_model(tmp_path / "source", "llama")
    (source / "generation_config.json").write_text(json.dumps(sampling))
    llama_cpp.convert(source, tmp_path / "theirs.gguf")
    ours, theirs = (
        {key: value for key, value in llama_cpp.read(path)[0].items() if key.startswith("general.sampling.")}
        for path in (as_gguf(source), tmp_path / "theirs.gguf")
    )
    assert ours == theirs and len(ours) == 4
    back = as_folder(tmp_path / "source.gguf")
    assert json.loads((back / "generation_config.json").read_text()).items() >= sampling.items()


def test_greedy_search_and_suppressed_tokens_go_there_and_back(tmp_path):
    settings = {"do_sample": False, "suppress_tokens": [5, 7], "penalty_last_n": -1}
    source = write_llama(tmp_path / "source", 64, 64)
    (source / "generation_config.json").write_text(json.dumps(settings))
    keys = llama_cpp.read(as_gguf(source))[0]
    assert (keys["general.sampling.temp"], keys["tokenizer.ggml.suppress_tokens"]) == (0, [5, 7])
    back = as_folder(tmp_path / "source.gguf")
    assert json.loads((back / "generation_config.json").read_text()).items() >= settings.items()


def write_embedder(folder, mode):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer

    source = write_model(folder.with_name("decoder"), "qwen3", tie_word_embeddings=True)
    settings = json.loads((source / "tokenizer_config.json").read_text()) | {"pad_token": "<|end|>"}
    (source / "tokenizer_config.json").write_text(json.dumps(settings))
    pooling = Pooling(read_config(source)["hidden_size"], mode)
    model = SentenceTransformer(modules=[Transformer(str(source)), pooling, Normalize()], device="cpu")
    model.save(str(folder), create_model_card=False)
    return model


@pytest.mark.parametrize(("mode", "name"), [("lasttoken", "LAST"), ("mean", "MEAN")])
def test_an_embedding_model_keeps_its_pooling(tmp_path, mode, name):
    from sentence_transformers import SentenceTransformer

    original = write_embedder(tmp_path / "source", mode)
    path = as_gguf(tmp_path / "source")
    Checkpoint.open(path).quantize("q8_0").save(tmp_path / "small.gguf")
    assert llama_cpp.read(tmp_path / "small.gguf")[0]["qwen3.pooling_type"] == llama_cpp.gguf().PoolingType[name]
    back = SentenceTransformer(str(as_folder(path)), device="cpu")
    np.testing.assert_allclose(back.encode("the tax is high"), original.encode("the tax is high"), atol=1e-5)


def test_a_pooling_that_llama_cpp_lacks_is_refused(tmp_path):
    write_embedder(tmp_path / "source", "max")
    with pytest.raises(HazardError, match=r"pools all tokens.*--allow misread"):
        as_gguf(tmp_path / "source")


@pytest.mark.parametrize(
    "added",
    [["<|im_end|>", "<|eot_id|>", "<|other|>"], ["<|return|>", "<|call|>"], ["<turn|>", "<|file_sep|>", "</s>"]],
)
def test_a_folder_stops_where_llama_cpp_stops_with_its_gguf(tmp_path, added):
    source = write_llama(tmp_path / "source", 64, 64)
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    tokenizer.add_special_tokens(added)
    tokenizer.save(str(source / "tokenizer.json"))
    (source / "tokenizer_config.json").write_text(json.dumps({"eos_token": added[0]}))
    write_checkpoint(source, read_tensors(source), read_config(source) | {"eos_token_id": None})
    path = as_gguf(source)
    listed = re.findall(r"EOG token\s+= (\d+)", "".join(llama_cpp.run("tokenize", "-m", path, "-p", "a")))
    stops = json.loads((as_folder(path) / "generation_config.json").read_text())["eos_token_id"]
    assert set(stops) == set(map(int, listed)) and len(stops) > 1


@pytest.mark.parametrize("name", ["glm4", "llama-bpe"])
def test_without_a_key_the_start_token_is_added_as_in_llama_cpp(tmp_path, name):
    changes = {"tokenizer.ggml.pre": name, "tokenizer.ggml.add_bos_token": None}
    path = with_keys(as_gguf(write_llama(tmp_path / "source", 64, 64)), changes)
    expected = json.loads(llama_cpp.run("tokenize", "-m", path, "-p", "tax", "--ids", "--log-disable")[0])
    assert Tokenizer.from_file(str(as_folder(path) / "tokenizer.json")).encode("tax").ids == expected


def test_keys_that_list_one_size_for_all_layers_or_change_nothing_are_read(tmp_path):
    path = as_gguf(write_llama(tmp_path / "source", 64, 64))
    config = Checkpoint.open(path).config
    changes = {"llama.attention.head_count_kv": [config["num_key_value_heads"]] * 2}
    assert Checkpoint.open(with_keys(path, changes | {"llama.expert_shared_feed_forward_length": 0})).config == config


def test_decoding_names_the_key_that_is_not_known_and_quantizing_keeps_it(tmp_path):
    path = with_keys(as_gguf(write_llama(tmp_path / "source", 64, 64)), {"llama.rope.scale_linear": 4.0})
    with pytest.raises(RefusedError, match="scale_linear"):
        Checkpoint.open(path).dequantize()
    Checkpoint.open(path).quantize("q8_0").save(tmp_path / "q8.gguf")
    assert llama_cpp.read(tmp_path / "q8.gguf")[0]["llama.rope.scale_linear"] == 4
