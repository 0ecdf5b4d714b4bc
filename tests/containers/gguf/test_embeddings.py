"""Embedding models as GGUF: real ones against transformers, and their pooling and prompts both ways."""

import json

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download

from lazyckpt import Checkpoint, HazardError, LazyCkptWarning, RefusedError
from tests import llama_cpp
from tests.containers.gguf import models
from tests.settings_judge import random_model

TEXTS = ["A cat sat on the mat, twice in 1984.", "Übermorgen fährt der Zug nach Zürich!", "unaffable tokenizers"]


def vectors_in_llama_cpp(path):
    options = ("--embd-output-format", "array", "--embd-separator", "<#>", "-t", 2, "--no-warmup")
    return np.array(json.loads(llama_cpp.run("embedding", "-m", path, "-p", "<#>".join(TEXTS), *options)[0]))


def vectors_in_transformers(folder, pool):
    from transformers import AutoModel, AutoTokenizer

    model, tokenizer = AutoModel.from_pretrained(folder, dtype=torch.float32), AutoTokenizer.from_pretrained(folder)
    with torch.no_grad():
        pooled = [pool(model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0]) for text in TEXTS]
    return torch.nn.functional.normalize(torch.stack(pooled)).numpy()


@pytest.mark.parametrize(
    "repo",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        pytest.param("intfloat/e5-small-v2", marks=pytest.mark.sweep),
        pytest.param("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", marks=pytest.mark.sweep),
    ],
)
def test_a_real_models_vectors_match_transformers_and_it_comes_back(repo, tmp_path):
    folder = snapshot_download(repo, allow_patterns=["*.json", "model.safetensors", "vocab.txt"])
    expected = vectors_in_transformers(folder, lambda states: states.mean(0))
    Checkpoint.open(folder).quantize("q8_0").save(tmp_path / "m.gguf")
    cosines = (vectors_in_llama_cpp(tmp_path / "m.gguf") * expected).sum(1)
    assert cosines.min() > 0.999, cosines
    opened = Checkpoint.open(tmp_path / "m.gguf")
    assert opened.verify(folder)
    opened.dequantize("float32").save(tmp_path / "back")
    assert (vectors_in_transformers(tmp_path / "back", lambda states: states.mean(0)) * expected).sum(1).min() > 0.999
    assert json.loads((tmp_path / "back/1_Pooling/config.json").read_text())["pooling_mode_mean_tokens"]


def headless_qwen3(folder, **prompts):
    """As Qwen3-Embedding is published: untied, with no output head, and pooled by the last token."""
    random_model(models.config_of("qwen3")).model.save_pretrained(folder)
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_lasttoken": true}')
    (folder / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    return models.add_tokenizer(folder)


def test_a_decoder_without_a_head_is_written_only_as_an_embedding_model(tmp_path):
    prompts = {"query": "Instruct: find it\nQuery:", "document": ""}
    folder = headless_qwen3(tmp_path / "source", prompts=prompts, default_prompt_name=None)
    report = Checkpoint.open(folder).save(tmp_path / "m.gguf")
    assert "put the model's prompt before each text" in str(report.plan)
    expected = vectors_in_transformers(folder, lambda states: states[-1])
    assert (vectors_in_llama_cpp(tmp_path / "m.gguf") * expected).sum(1).min() > 0.9999
    Checkpoint.open(tmp_path / "m.gguf").save(tmp_path / "back")
    assert json.loads((tmp_path / "back/config_sentence_transformers.json").read_text())["prompts"] == prompts

    (folder / "1_Pooling/config.json").unlink()
    with pytest.raises(RefusedError, match=r"lm_head\.weight is missing"):
        Checkpoint.open(folder).save(tmp_path / "chat.gguf")


def test_a_prompt_that_every_text_gets_by_default_is_a_hazard(tmp_path):
    folder = headless_qwen3(tmp_path / "source", prompts={"query": "query: "}, default_prompt_name="query")
    with pytest.raises(HazardError, match="puts 'query: ' before every text"):
        Checkpoint.open(folder).save(tmp_path / "m.gguf")


@pytest.mark.parametrize("model_type", ["bert", "xlm-roberta", "modernbert"])
def test_a_masked_language_models_head_is_left_out_and_a_classifiers_is_refused(model_type, tmp_path):
    from transformers import AutoModel, AutoModelForMaskedLM, AutoModelForSequenceClassification

    config = models.config_of(model_type)
    models.perturbed(AutoModelForMaskedLM.from_config(config)).save_pretrained(tmp_path / "masked")
    with pytest.warns(LazyCkptWarning, match="leaves out .*, as llama.cpp gives only this model's hidden states"):
        Checkpoint.open(models.add_tokenizer(tmp_path / "masked")).save(tmp_path / "m.gguf")
    expected = models.logits_of(AutoModel.from_pretrained(tmp_path / "masked", attn_implementation="eager"))
    assert models.distance(llama_cpp.logits(tmp_path / "m.gguf", models.IDS), expected) < 3e-3

    AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path / "ranker")
    with pytest.raises(RefusedError, match="no place for classifier"):
        Checkpoint.open(models.add_tokenizer(tmp_path / "ranker")).save(tmp_path / "r.gguf")
