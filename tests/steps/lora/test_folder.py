"""The other files of an adapter's folder: its tokenizer, further weights, and the rest."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer, GenerationConfig

from lazyckpt import Checkpoint, HazardError, LazyCkptWarning
from tests.steps.lora.by_hand import PAIR, PREFIX, plus, write_adapter
from tests.storage.hub.conftest import hub  # noqa: F401
from tests.support import assert_same_bits, computed, read_config, read_files, read_tensors, weights

pytestmark = pytest.mark.filterwarnings("error::lazyckpt.LazyCkptWarning")

Q = "model.layers.0.self_attn.q_proj.weight"
NORM = {"model.norm.weight": weights(128, seed=7)}
BASE_TEMPLATE = "base: {{ messages[0].content }}"
CHAT_TEMPLATE = "chat: {{ messages[0].content }}{{ eos_token }}"


def save_tokenizer(folder, end, template=None, *, old_style=False, added=()):
    """As transformers saves it. Its end tokens have the ids 2 and 3."""
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = ["<unk>", "hello", "<end_of_text>", "<end_of_turn>", *map(str, range(92))]
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<unk>"))
    backend.add_special_tokens(["<end_of_text>", "<end_of_turn>", *added])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=end, chat_template=template)
    tokenizer.save_pretrained(folder)
    if old_style:
        update(folder / "special_tokens_map.json", eos_token=end)
    if old_style and template:
        (folder / "chat_template.jinja").unlink()
        update(folder / "tokenizer_config.json", chat_template=template)


def update(path, **values):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | values))


def fates_of(plan_or_report):
    return plan_or_report.to_dict()["steps"][0]["other_files"]


def prompt_of(folder):
    return AutoTokenizer.from_pretrained(folder).apply_chat_template(
        [{"role": "user", "content": "hi"}], tokenize=False
    )


@pytest.fixture
def adapter(tmp_path):
    return write_adapter(tmp_path / "adapter", PAIR)


@pytest.mark.parametrize("old_adapter", [False, True])
@pytest.mark.parametrize("old_base", [False, True])
def test_the_merged_model_prompts_and_stops_as_it_was_trained_to(llama, adapter, tmp_path, old_base, old_adapter):
    save_tokenizer(llama, "<end_of_text>", BASE_TEMPLATE, old_style=old_base)
    update(llama / "chat_template.json", chat_template=BASE_TEMPLATE)
    update(llama / "config.json", eos_token_id=2)
    update(llama / "generation_config.json", eos_token_id=2, max_length=77)
    save_tokenizer(adapter, "<end_of_turn>", CHAT_TEMPLATE, old_style=old_adapter)
    Checkpoint.open(llama).lora_merge(adapter).save(out := tmp_path / "out")

    assert prompt_of(out) == prompt_of(adapter) == "chat: hi<end_of_turn>"
    assert (out / "chat_template.jinja").read_text() == CHAT_TEMPLATE
    assert not (out / "chat_template.json").exists()
    assert AutoTokenizer.from_pretrained(out).eos_token_id == read_config(out)["eos_token_id"] == 3
    generation = GenerationConfig.from_pretrained(out)
    assert (generation.eos_token_id, generation.max_length) == ([3, 2], 77)


@pytest.mark.parametrize("old_base", [False, True])
def test_an_adapter_without_a_template_keeps_the_bases(llama, adapter, tmp_path, old_base):
    save_tokenizer(llama, "<end_of_text>", BASE_TEMPLATE, old_style=old_base)
    save_tokenizer(adapter, "<end_of_text>")
    Checkpoint.open(llama).lora_merge(adapter).save(tmp_path / "out")
    assert prompt_of(tmp_path / "out") == "base: hi"
    assert (tmp_path / "out" / "config.json").read_bytes() == (llama / "config.json").read_bytes()


def test_the_adapters_generation_config_replaces_the_bases(llama, adapter, tmp_path):
    update(llama / "generation_config.json", eos_token_id=2)
    update(adapter / "generation_config.json", eos_token_id=[3, 4])
    Checkpoint.open(llama).lora_merge(adapter).save(tmp_path / "out")
    assert GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == [3, 4]


def test_the_file_the_folder_and_the_repo_give_the_same_model(hub, llama, adapter, tmp_path):  # noqa: F811
    save_tokenizer(llama, "<end_of_text>")
    save_tokenizer(adapter, "<end_of_turn>", CHAT_TEMPLATE)
    hub.add("org/adapter", adapter)
    outputs = []
    for number, source in enumerate([adapter, adapter / "adapter_model.safetensors", "org/adapter"]):
        Checkpoint.open(llama).lora_merge(source).save(tmp_path / str(number))
        outputs.append(read_files(tmp_path / str(number)) | {"lazyckpt.json": None})
    assert outputs[0] == outputs[1] == outputs[2]
    assert prompt_of(tmp_path / "2") == "chat: hi<end_of_turn>"


def test_a_stranger_beside_a_lone_file_is_not_adopted(llama, adapter, tmp_path):
    (adapter / "adapter_config.json").unlink()
    save_tokenizer(adapter, "<end_of_turn>")
    plan = Checkpoint.open(llama).lora_merge(adapter / "adapter_model.safetensors", scaling=2).explain()
    assert "tokenizer.json" not in plan.files


def test_an_end_token_without_an_id_is_refused(llama, adapter):
    update(adapter / "tokenizer_config.json", eos_token={"content": "<stop>"})
    with pytest.raises(HazardError, match="end token of the adapter is <stop>, but its tokenizer lists no id"):
        Checkpoint.open(llama).lora_merge(adapter).explain()


def test_tokens_that_the_model_has_no_rows_for_are_refused(llama, adapter):
    save_tokenizer(llama, "<end_of_text>", added=["<image>"])
    save_tokenizer(adapter, "<end_of_text>", added=["<image>", "<new>"])
    with pytest.raises(HazardError, match="adds <new>, beyond the model's 96 tokens"):
        Checkpoint.open(llama).lora_merge(adapter).explain()


def test_every_file_has_a_fate_in_the_report_and_in_its_text(llama, adapter, tmp_path):
    save_tokenizer(llama, "<end_of_text>")
    save_tokenizer(adapter, "<end_of_text>", CHAT_TEMPLATE)
    shutil.copytree(adapter, adapter / "checkpoint-5", ignore=shutil.ignore_patterns("tok*", "chat*"))
    shutil.copy(llama / "model.safetensors", adapter)
    shutil.copy(llama / "config.json", adapter)
    for name in ("README.md", "training_args.bin", "optimizer.pt", "adapter_model.bin"):
        (adapter / name).write_text("never read")
    report = Checkpoint.open(llama).lora_merge(adapter).save(tmp_path / "out")

    another = "left out, as it belongs to another adapter, or another copy of this one"
    assert fates_of(report) == {
        "README.md": "left out, as it is the adapter's, and no part of the merged model",
        "adapter_config.json": "read for the adapter's settings",
        "adapter_model.bin": another,
        "adapter_model.safetensors": "merged",
        "chat_template.jinja": "added to the model",
        "checkpoint-5/adapter_config.json": another,
        "checkpoint-5/adapter_model.safetensors": another,
        "config.json": "left out, as the base's config is kept",
        "model.safetensors": "left out, as it belongs to a whole model",
        "optimizer.pt": "left out, as only training uses it",
        "tokenizer.json": "replaces the base's",
        "tokenizer_config.json": "replaces the base's",
        "training_args.bin": "left out, as only training uses it",
    }
    assert all(path in str(report) for path in read_files(adapter))
    assert not report.plan.left_behind
    assert read_files(tmp_path / "out").keys() - read_files(llama).keys() == {"chat_template.jinja", "lazyckpt.json"}


def save_weights(path, tensors):
    path.parent.mkdir(exist_ok=True)
    (save_file if path.suffix == ".safetensors" else torch.save)(tensors, path)


def merged_alone(llama):
    tensors = read_tensors(llama)
    return tensors | {Q: plus(tensors[Q], PAIR, 2)}


@pytest.mark.parametrize("name", ["non_lora_trainables.bin", "extra.safetensors"])
def test_a_second_file_that_fits_is_merged(llama, adapter, tmp_path, name):
    save_weights(adapter / name, {PREFIX + key: value for key, value in NORM.items()})
    report = Checkpoint.open(llama).lora_merge(adapter, rounding="nearest").save(tmp_path / "out")
    assert_same_bits(read_tensors(tmp_path / "out"), merged_alone(llama) | NORM)
    assert fates_of(report)[name] == "merged"
    fates = report.to_dict()["steps"][0]["other_inputs"]
    assert fates[f"{name}/{PREFIX}model.norm.weight"] == "replaces model.norm.weight"


def test_a_resized_embedding_and_head_may_lie_in_two_files(llama, adapter):
    save_tokenizer(adapter, "<end_of_text>", added=["<a>", "<b>"])
    ends = {"model.embed_tokens.weight": weights(98, 128), "lm_head.weight": weights(98, 128, seed=1)}
    for number, (name, value) in enumerate(ends.items()):
        save_weights(adapter / f"end{number}.safetensors", {name: value})
    merged = Checkpoint.open(llama).lora_merge(adapter, rounding="nearest")
    assert_same_bits(computed(merged), merged_alone(llama) | ends)
    assert merged.config["vocab_size"] == 98


@pytest.mark.parametrize(
    ("name", "tensors", "reason"),
    [
        ("value_head.safetensors", NORM | {"v_head.summary.weight": weights(1, 128)}, "no place for"),
        ("norm.pt", {"model.norm.weight": weights(64)}, "which it replaces"),
        ("ema.safetensors", PAIR, "an adapter of its own"),
        ("merged.safetensors", {Q: weights(128, 128)}, "delta in it already"),
        ("2_Dense/model.safetensors", NORM, "subfolder"),
        ("notes.pt", {"loss": 0.5}, ""),
        ("embeddings.npy", NORM, "does not read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_second_file_that_does_not_fit_is_refused_or_left_out_whole(llama, adapter, tmp_path, name, tensors, reason):
    save_weights(adapter / name, tensors)
    merged = Checkpoint.open(llama).lora_merge(adapter, rounding="nearest")
    message = f"{name} lies with the adapter .* is not merged.*{reason}"
    with pytest.raises(HazardError, match=message):
        merged.save(tmp_path / "out")
    with pytest.warns(LazyCkptWarning, match=message):
        merged.save(tmp_path / "out", allow="unused-weights")
    assert_same_bits(read_tensors(tmp_path / "out"), merged_alone(llama))


def test_of_two_files_for_one_weight_neither_is_merged_but_a_third_is(llama, adapter, tmp_path):
    head = {"lm_head.weight": weights(96, 128)}
    for name, tensors in {"epoch1.pt": NORM, "epoch2.pt": NORM, "head.pt": head, "v.pt": {"v": weights(3)}}.items():
        save_weights(adapter / name, tensors)
    with pytest.warns(LazyCkptWarning, match="is not merged") as caught:
        Checkpoint.open(llama).lora_merge(adapter, rounding="nearest").save(tmp_path / "out", allow="unused-weights")
    assert [str(warning.message).split()[0] for warning in caught] == ["epoch1.pt", "epoch2.pt", "v.pt"]
    assert_same_bits(read_tensors(tmp_path / "out"), merged_alone(llama) | head)


def test_naming_the_adapters_file_leaves_a_second_file_alone(llama, adapter):
    save_weights(adapter / "extra.safetensors", NORM)
    merged = Checkpoint.open(llama).lora_merge(adapter / "adapter_model.safetensors", rounding="nearest")
    assert_same_bits(computed(merged), merged_alone(llama))
