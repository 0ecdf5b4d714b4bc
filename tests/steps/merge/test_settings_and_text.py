"""A merge compares more than weights: settings, vocabularies, chat templates and stop tokens."""

import base64
import json
import shutil

import pytest
import sentencepiece
from tokenizers import Tokenizer, models
from transformers import AutoTokenizer, GenerationConfig
from transformers.convert_slow_tokenizer import bytes_to_unicode

from lazyckpt import Checkpoint, HazardError, RefusedError
from tests.inference.support import TEXT, write_reader
from tests.support import llama_tensors, read_config, write_checkpoint

CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"


def model_with(folder, **settings):
    tensors, config = llama_tensors(hidden=16, mlp=16)
    return write_checkpoint(folder, tensors, config | settings)


@pytest.mark.parametrize(
    "setting", [{"rope_theta": 1e6}, {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, {"hidden_act": "gelu"}]
)
def test_other_arithmetic_is_refused_until_the_user_says_which_the_result_has(tmp_path, setting):
    first, second = model_with(tmp_path / "first"), model_with(tmp_path / "second", **setting)
    merged = Checkpoint.open(first).merge(second)
    with pytest.raises(HazardError, match="--set") as refusal:
        merged.with_config({"use_cache": False}).save(tmp_path / "out")
    assert refusal.value.hazards == ["different-settings"]
    assert merged.with_config(setting).save(tmp_path / "out").warnings == []
    assert read_config(tmp_path / "out") == read_config(second)
    with pytest.raises(HazardError, match="An adapter cannot carry that"):
        Checkpoint.open(second).extract_lora(first, rank=2).save(tmp_path / "adapter")


def test_models_that_two_versions_of_transformers_saved_merge_without_a_word(tmp_path):
    old = model_with(tmp_path / "old", rope_theta=5e5, rope_scaling=None, torch_dtype="bfloat16", pretraining_tp=1)
    new = model_with(tmp_path / "new", rope_parameters={"rope_type": "default", "rope_theta": 5e5}, head_dim=4)
    assert Checkpoint.open(old).merge(new).explain().warnings == []


def train_sentencepiece(folder, text):
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(text.splitlines()),
            model_writer=file,
            vocab_size=310,
            model_type="bpe",
            byte_fallback=True,
            minloglevel=2,
            num_threads=1,
        )


def test_sentencepiece_is_compared_with_tokenizer_json(tmp_path):
    slow, fast, other = (model_with(tmp_path / name) for name in ("slow", "fast", "other"))
    train_sentencepiece(slow, TEXT)
    train_sentencepiece(other, TEXT.upper())
    pieces = sentencepiece.SentencePieceProcessor(str(slow / "tokenizer.model")).id_to_piece(list(range(310)))
    Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, [])).save(str(fast / "tokenizer.json"))
    Checkpoint.open(slow).merge(fast).explain()
    for first in (slow, fast):
        with pytest.raises(RefusedError, match=r"another vocabulary.*id \d+ is"):
            Checkpoint.open(first).merge(other)


@pytest.mark.parametrize("name", ["tokenizer.model", "qwen.tiktoken", "tekken.json"])
def test_lists_of_bytes_are_compared_with_tokenizer_json(tmp_path, name):
    fast = write_reader(tmp_path / "fast")
    ids = AutoTokenizer.from_pretrained(fast).get_vocab()
    tokens = sorted(bytes_to_unicode(), key=lambda byte: ids[bytes_to_unicode()[byte]])

    def merge_with(order):
        other = shutil.copytree(fast, tmp_path / "other", ignore=shutil.ignore_patterns("tok*"), dirs_exist_ok=True)
        encoded = [base64.b64encode(bytes([byte])).decode() for byte in order]
        tekken = {
            "config": {"default_vocab_size": 256, "default_num_special_tokens": 3},
            "vocab": [{"token_bytes": token} for token in encoded[3:]],
        }
        lines = "".join(f"{token} {rank}\n" for rank, token in enumerate(encoded))
        (other / name).write_text(json.dumps(tekken) if name == "tekken.json" else lines)
        return Checkpoint.open(fast).merge(other)

    merge_with(tokens)
    with pytest.raises(RefusedError, match="another vocabulary"):
        merge_with(tokens[::-1])


def tuned(folder, template, stop):
    write_reader(folder, template)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": stop}))
    return folder


@pytest.mark.parametrize("untuned", [None, "{{ messages[0].content }}"])
def test_the_result_has_the_only_tuned_template_and_stops_where_any_model_does(tmp_path, untuned):
    base, maths = (tuned(tmp_path / name, untuned, 1) for name in ("base", "maths"))
    chat = tuned(tmp_path / "chat", CHATML, [2])
    Checkpoint.open(maths).merge(chat, method="task_arithmetic", base=base).save(tmp_path / "out")
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == CHATML
    assert GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == [2, 1]


def test_a_model_that_kept_the_template_of_a_chat_base_counts_as_tuned_with_it(tmp_path):
    base, kept = (tuned(tmp_path / name, CHATML, 2) for name in ("base", "kept"))
    other = tuned(tmp_path / "other", "[INST] {{ messages[0].content }} [/INST]", 2)
    for first, second in ((kept, other), (other, kept)):
        with pytest.raises(HazardError, match="different-templates"):
            Checkpoint.open(first).merge(second, method="task_arithmetic", base=base).explain()
    without = Checkpoint.open(tuned(tmp_path / "without", None, 2))
    without.merge(kept, method="task_arithmetic", base=base).save(tmp_path / "out")
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == CHATML


def test_templates_of_one_format_merge_and_those_of_two_are_refused(tmp_path):
    first = Checkpoint.open(tuned(tmp_path / "first", CHATML, 2))
    first.merge(tuned(tmp_path / "second", f"<tools></tools>{CHATML}", 2)).save(tmp_path / "out")
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == CHATML
    with pytest.raises(HazardError, match=r"model 2 was tuned with another chat template.*different-templates"):
        first.merge(tuned(tmp_path / "third", "[INST] {{ messages[0].content }} [/INST]", 2)).explain()
    with pytest.raises(HazardError, match="different-templates"):  # As Phi-4's has one more marker than ChatML.
        first.merge(tuned(tmp_path / "fourth", CHATML.replace("\n", "<|im_sep|>"), 2)).explain()
