"""Adapters that bring a head for classifying or answering, against PEFT's unmerged model."""

import json

import pytest
import torch
import transformers

from lazyckpt import Checkpoint, RefusedError
from tests.steps.lora.by_hand import PAIR, PREFIX, write_adapter
from tests.steps.lora.peft_models import train
from tests.support import assert_same_bits, read_config, read_tensors, weights
from tools.transformers_loading import load, save_tiny
from tools.transformers_models import outputs_of

pytestmark = pytest.mark.filterwarnings("error::lazyckpt.LazyCkptWarning")

SCORE = {f"{PREFIX}score.weight": weights(3, 128, dtype=torch.float32)}


def trained(base, folder, model_class, labels, **options):
    """The unmerged model, which gets a padding token if it has none."""
    model = getattr(transformers, model_class).from_pretrained(
        base, num_labels=labels, dtype=torch.float32, ignore_mismatched_sizes=True
    )
    model.config.pad_token_id = getattr(model.config, "pad_token_id", None) or 0
    train(model, folder, **options)
    padding = {"pad_token": "<pad>", "added_tokens_decoder": {model.config.pad_token_id: {"content": "<pad>"}}}
    (folder / "tokenizer_config.json").write_text(json.dumps(padding))
    return model


@pytest.mark.parametrize(
    ("model_type", "model_class", "labels", "options"),
    [
        ("llama", "LlamaForSequenceClassification", 1, {"task_type": "SEQ_CLS"}),
        ("llama", "LlamaForTokenClassification", 5, {"task_type": "TOKEN_CLS"}),
        ("llama", "LlamaForTokenClassification", 5, {"modules_to_save": ["score"]}),
        ("gemma3_text", "Gemma3TextForSequenceClassification", 3, {"task_type": "SEQ_CLS"}),
        ("gpt2", "GPT2ForQuestionAnswering", 2, {"task_type": "QUESTION_ANS", "target_modules": ["c_attn"]}),
        ("roberta", "RobertaForSequenceClassification", 3, {"task_type": "SEQ_CLS", "target_modules": ["query"]}),
        ("distilbert", "DistilBertForSequenceClassification", 3, {"task_type": "SEQ_CLS", "target_modules": ["q_lin"]}),
        ("modernbert", "ModernBertForTokenClassification", 4, {"task_type": "TOKEN_CLS", "target_modules": ["Wqkv"]}),
        ("vit", "ViTForImageClassification", 7, {"modules_to_save": ["classifier"]}),
    ],
    ids=str,
)
def test_the_merged_model_loads_as_its_class_and_gives_the_unmerged_logits(
    tmp_path, model_type, model_class, labels, options
):
    base = save_tiny(model_type, tmp_path / "base", torch.float32)
    unmerged = trained(base, tmp_path / "adapter", model_class, labels, **{"target_modules": ["q_proj"]} | options)
    Checkpoint.open(base).lora_merge(tmp_path / "adapter").save(tmp_path / "out")
    model, misfits = load(tmp_path / "out")
    assert (type(model).__name__, model.config.num_labels, misfits) == (model_class, labels, {})
    torch.testing.assert_close(outputs_of(model), outputs_of(unmerged), atol=1e-4, rtol=0)


def test_a_module_that_nobody_saved_is_refused(tmp_path):
    base = save_tiny("bert", tmp_path / "base", torch.float32)
    trained(base, tmp_path / "a", "BertForSequenceClassification", 3, task_type="SEQ_CLS", target_modules=["query"])
    with pytest.raises(RefusedError, match=r"also has bert.pooler.dense, which neither.*--allow wrong-base"):
        Checkpoint.open(base).lora_merge(tmp_path / "a").explain()


def test_a_head_that_fits_several_classes_needs_its_task(llama, tmp_path):
    with pytest.raises(RefusedError, match=r"names no task_type.*Set task_type"):
        Checkpoint.open(llama).lora_merge(write_adapter(tmp_path / "adapter", PAIR | SCORE)).explain()


def test_the_head_takes_the_models_dtype_and_its_labels_and_every_tensor_is_accounted_for(llama, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", PAIR | SCORE, task_type="SEQ_CLS")
    labels = {"0": "no", "1": "perhaps", "2": "yes"}
    (adapter / "config.json").write_text(json.dumps({"id2label": labels, "problem_type": "multi_label_classification"}))
    report = Checkpoint.open(llama).lora_merge(adapter).save(tmp_path / "out")

    tensors = read_tensors(tmp_path / "out")
    assert tensors.keys() ^ read_tensors(llama).keys() == {"score.weight", "lm_head.weight"}
    assert_same_bits(tensors["score.weight"], SCORE[f"{PREFIX}score.weight"].bfloat16())
    assert read_config(tmp_path / "out") == read_config(llama) | {
        "architectures": ["LlamaForSequenceClassification"],
        "id2label": labels,
        "label2id": {"no": 0, "perhaps": 1, "yes": 2},
        "problem_type": "multi_label_classification",
    }
    assert report.plan.tensors["lm_head.weight"] == "dropped, as LlamaForSequenceClassification lacks it"
    assert report.to_dict()["steps"][0]["other_inputs"][f"{PREFIX}score.weight"] == "added as score.weight"


def test_a_new_head_stays_out_of_the_quantization_config(llama, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", PAIR | SCORE, task_type="SEQ_CLS")
    Checkpoint.open(llama).quantize("int8").lora_merge(adapter).save(tmp_path / "out")
    model, misfits = load(tmp_path / "out")
    assert misfits == {}
    assert_same_bits(model.score.weight.detach(), SCORE[f"{PREFIX}score.weight"].bfloat16())


@pytest.mark.parametrize("head", [weights(3, 64), weights(128), torch.ones(3, 128, dtype=torch.int8)], ids=range(3))
def test_a_head_that_cannot_be_this_models_is_refused(llama, tmp_path, head):
    adapter = write_adapter(tmp_path / "adapter", PAIR | {f"{PREFIX}score.weight": head}, task_type="SEQ_CLS")
    with pytest.raises(RefusedError, match=r"score\.weight"):
        Checkpoint.open(llama).lora_merge(adapter)
