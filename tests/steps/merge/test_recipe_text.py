"""A recipe's tokenizer and chat template, against mergekit's."""

import json
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, GenerationConfig, PreTrainedTokenizerFast

from lazyckpt import Checkpoint, HazardError, RefusedError
from tests.steps.merge.recipe_judge import by_mergekit, write_tuned, written
from tests.support import llama_tensors, load_model, read_config, read_tensors

CHATML = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"
INST = "{% for m in messages %}[INST]{{ m.content }}[/INST]{% endfor %}"
CHAT = [{"role": "system", "content": "a"}, {"role": "user", "content": " b\n"}]


def write_model(folder, number, added=(), letters="abcdefgh", *, padding=0, template=None, end="</s>"):
    tokenizer = Tokenizer(models.BPE({letter: place for place, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["</s>", *added])
    size = tokenizer.get_vocab_size() + padding
    tensors, config = llama_tensors(hidden=16, mlp=16, vocabulary=size, dtype=torch.float32)
    write_tuned(folder, tensors, config | {"eos_token_id": tokenizer.token_to_id(end)}, number)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=end, chat_template=template).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vocabularies")
    return {
        "base": write_model(folder / "base", 0, padding=3),
        "chat": write_model(folder / "chat", 1, ["<|im_start|>", "<|im_end|>"], template=CHATML, end="<|im_end|>"),
        "tools": write_model(folder / "tools", 2, ["<tool>", "<|im_end|>"], "abcdhgf"),
        "inst": write_model(folder / "inst", 3, padding=3, template=INST),
        "plain-chat": write_model(folder / "plain-chat", 4, padding=3, template=CHATML),
    }


def recipe_of(family, *names, method="task_arithmetic", **keys):
    entries = [{"model": family[name], "parameters": {"weight": 0.3 + 0.2 * place}} for place, name in enumerate(names)]
    base = {} if method == "linear" else {"base_model": family["base"]}
    return {"merge_method": method, "models": entries, **base, **keys}


def saved(recipe, folder):
    Checkpoint.from_recipe(written(folder / "recipe.yml", recipe)).save(folder / "ours")
    return AutoTokenizer.from_pretrained(folder / "ours")


def with_tokens(family):
    tokens = {
        "<|im_end|>": {"source": family["chat"], "force": True},
        "<tool>": {"source": {"kind": "zero"}},
        "<new>": {"source": {"kind": "model_token", "model": family["tools"], "token": "h"}},
        "a": {"source": {"kind": "model_token", "model": family["base"], "token_id": 3}, "force": True},
    }
    return {"tokenizer": {"tokens": tokens, "pad_to_multiple_of": 8}}


@pytest.mark.parametrize(
    ("method", "keys"),
    [
        ("task_arithmetic", lambda family: {"tokenizer_source": "base"}),
        ("task_arithmetic", lambda family: {"tokenizer_source": "union"}),
        ("linear", lambda family: {"tokenizer_source": family["tools"]}),
        ("linear", lambda family: {"tokenizer": {"source": family["chat"], "pad_to_multiple_of": 16}}),
        ("ties", with_tokens),
    ],
)
def test_each_token_gets_the_rows_that_mergekit_gives_it(family, tmp_path, method, keys):
    recipe = recipe_of(family, "chat", "tools", method=method, **keys(family))
    ours = saved(recipe, tmp_path)
    expected, found = by_mergekit(recipe, tmp_path / "theirs"), read_tensors(tmp_path / "ours")
    theirs = AutoTokenizer.from_pretrained(tmp_path / "theirs")
    assert ours.get_vocab().keys() == theirs.get_vocab().keys()
    assert ours.eos_token == theirs.eos_token
    for skips in (True, False):
        texts = [each.decode(each.encode("a<tool>h<|im_end|>"), skip_special_tokens=skips) for each in (ours, theirs)]
        assert texts[0] == texts[1]
    size = read_config(tmp_path / "theirs")["vocab_size"]
    assert load_model(tmp_path / "ours").config.vocab_size == size
    # The order in which mergekit appends tokens changes from run to run.
    order = [*theirs.convert_tokens_to_ids(ours.convert_ids_to_tokens(range(len(ours)))), *range(len(ours), size)]
    for name, tensor in expected.items():
        is_table = name in ("lm_head.weight", "model.embed_tokens.weight")
        torch.testing.assert_close(found[name], tensor[order] if is_table else tensor, rtol=0, atol=1e-6, msg=name)


def test_a_union_has_the_tuned_models_template_and_stops_at_its_renumbered_end_token(family, tmp_path):
    tokenizer = saved(recipe_of(family, "tools", "chat", tokenizer_source="union"), tmp_path)
    assert tokenizer.chat_template == CHATML
    stops = GenerationConfig.from_model_config(load_model(tmp_path / "ours").config).eos_token_id
    assert set(tokenizer.convert_ids_to_tokens(stops)) == {"</s>", "<|im_end|>"}


def test_other_vocabularies_are_refused_with_the_key_that_aligns_them(family, tmp_path):
    for names in (["chat"], ["inst", "tools"]):
        with pytest.raises(RefusedError, match="add tokenizer_source"):
            saved(recipe_of(family, *names), tmp_path)


def test_a_token_that_no_merged_model_has_is_refused(family, tmp_path):
    with pytest.raises(HazardError, match=r"has '<\|im_start\|>', '<\|im_end\|>', so its rows for them would be zeros"):
        saved(recipe_of(family, "inst", tokenizer_source=family["chat"]), tmp_path)


def test_rival_templates_are_refused_until_the_recipe_chooses(family, tmp_path):
    recipe = recipe_of(family, "inst", "plain-chat")
    with pytest.raises(HazardError, match="Say which it has with chat_template"):
        saved(recipe, tmp_path)
    assert saved(recipe | {"tokenizer_source": family["plain-chat"]}, tmp_path).chat_template == CHATML


@pytest.mark.parametrize("template", ["auto", "chatml", "{% for m in messages %}é {{ m.content }}\n{% endfor %}"])
def test_a_chat_template_renders_as_mergekits_does(family, tmp_path, template):
    second = Path(write_model(tmp_path / "second", 5, padding=3))
    settings = json.loads((second / "tokenizer_config.json").read_text())
    (second / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": CHATML}))
    recipe = recipe_of(family | {"second": str(second)}, "inst", "plain-chat", "second", chat_template=template)
    ours = saved(recipe, tmp_path)
    by_mergekit(recipe, tmp_path / "theirs", copy_tokenizer=True)
    theirs = AutoTokenizer.from_pretrained(tmp_path / "theirs")
    for prompts in (True, False):
        texts = [
            each.apply_chat_template(CHAT, tokenize=False, add_generation_prompt=prompts) for each in (ours, theirs)
        ]
        assert texts[0] == texts[1]
