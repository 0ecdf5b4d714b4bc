"""WordPiece, Unigram, tiktoken and Gemma 4's BPE, and each of llama.cpp's pre-tokenizers, against llama.cpp."""

import base64
import functools
import json
import random
import re
import shutil
from pathlib import Path

import pytest
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers

from lazyckpt import RefusedError
from lazyckpt.containers.gguf import header, tokenizer_files, tokenizer_keys
from lazyckpt.model.text import TextInterface
from lazyckpt.namings.gguf.pre_tokenizers import PRE_TOKENIZERS, TABLE, named
from lazyckpt.storage.local.reading import LocalFile
from tests import llama_cpp
from tests.containers.gguf.models import sampled
from tests.containers.gguf.vocabularies import tiktoken_file
from tools.llama_cpp_tokenizers import table

_PLAIN = """
    the rain Tax HIGH it's WE'LL don't a/b x_y (z) ... ?! $5 + <= 3.14 7 42 1000 1234567 ½ ٣٤
    café Straße naïve привет Мир αβγ 你好 世界。 カタカナ ひらがな שלום مرحبا 😀 € “so” —
"""
PLAIN = _PLAIN.split()
MARKS = ["नमस्ते", "สวัสดี", "한국어", "q\u0301", "camelCase", "малыйБольшой", "1234th", "\r\n"]
SPACES = [" ", " ", " ", " ", "  ", "    ", "\n", "\n\n", "\t", " \n ", "\u00a0", "\u3000"]


def generated(words, gaps=(*SPACES, *[""] * 5)):
    generator = random.Random(0)
    return ["".join(generator.choice(words) + generator.choice(gaps) for _ in range(10)) for _ in range(60)]


def write_keys(path, keys):
    """A GGUF without weights, which is enough for llama.cpp to tokenize."""
    data = header.keys_as_bytes({**keys, "general.architecture": "llama"}, 0)
    path.write_bytes(data + bytes(-len(data) % 32))
    return path


def keys_of(folder, size, architecture="llama", pre_tokenizer=None, notes=None):
    files = {path.name: LocalFile(path) for path in folder.iterdir() if path.is_file()}
    config = json.loads((folder / "config.json").read_text()) if "config.json" in files else None
    keys, remarks = {"general.architecture": architecture}, tokenizer_keys.Remarks(notes=[] if notes is None else notes)
    tokenizer_keys.add_tokenizer(keys, TextInterface(files, config), size, pre_tokenizer, remarks)
    assert remarks.hazards == []
    return keys


def folder_of(keys, folder):
    folder.mkdir()
    for name, file in tokenizer_files.from_keys(keys, pytest.fail).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(file.read(0, file.size))
    return folder


def assert_ids(texts, found, expected):
    assert [text for text, ours, theirs in zip(texts, found, expected, strict=True) if ours != theirs] == []


def assert_both_ways(keys, folder, texts, expected):
    assert_ids(texts, llama_cpp.token_ids(write_keys(folder / "m.gguf", keys), texts), expected)
    back = Tokenizer.from_file(str(folder_of(keys, folder / "back") / "tokenizer.json"))
    assert_ids(texts, [back.encode(text).ids for text in texts], expected)


def test_the_table_is_what_llama_cpp_and_transformers_say():
    assert table(llama_cpp.SOURCE) == TABLE, "Run tools/llama_cpp_tokenizers.py."


REAL = {
    "uncased": ("sentence-transformers/all-MiniLM-L6-v2", "tokenizer.json"),
    "uncased-txt": ("sentence-transformers/all-MiniLM-L6-v2", "vocab.txt"),
    "cased": ("google-bert/bert-base-cased", "tokenizer.json"),
    "cased-txt": ("google-bert/bert-base-cased", "vocab.txt"),
    "xlm": ("FacebookAI/xlm-roberta-base", "tokenizer.json"),
    "xlm-model": ("FacebookAI/xlm-roberta-base", "sentencepiece.bpe.model"),
    "t5": ("google-t5/t5-small", "tokenizer.json"),
    "t5-model": ("google-t5/t5-small", "spiece.model"),
    "roberta": ("FacebookAI/roberta-base", "tokenizer.json"),
    "gpt2-merges": ("openai-community/gpt2", "vocab.json", "merges.txt"),
    "granite3": ("ibm-granite/granite-3.1-1b-a400m-instruct", "tokenizer.json"),
    "granite4": ("ibm-granite/granite-4.0-350m", "tokenizer.json"),
    "smolvlm": ("HuggingFaceTB/SmolVLM-256M-Instruct", "tokenizer.json"),
}


@pytest.mark.parametrize("name", sampled(REAL, "uncased", "cased-txt", "t5", "t5-model", "roberta", "gpt2-merges"))
def test_a_published_tokenizer_gives_the_ids_of_autotokenizer(name, tmp_path):
    from huggingface_hub import snapshot_download
    from transformers import AutoTokenizer

    repo, *files = REAL[name]
    files += ["config.json", "tokenizer_config.json"]
    whole = Path(snapshot_download(repo, allow_patterns=[*files, "tokenizer.json"]))
    (tmp_path / "source").mkdir()
    for file in files:
        shutil.copyfile(whole / file, tmp_path / "source" / file)
    tokenizer = AutoTokenizer.from_pretrained(whole)
    marks = MARKS[3:] if name.startswith("uncased") else MARKS
    texts = ["", " a ", *generated([*PLAIN, *marks, *tokenizer.all_special_tokens[:7]])]
    if name == "roberta":  # llama.cpp drops only ASCII spaces before its mask.
        texts = [text.replace("\u00a0", " ").replace("\u3000", " ") for text in texts]
    pre_tokenizer = None
    if name == "smolvlm":  # It was trained on single digits, as its file says. AutoTokenizer drops that rule.
        notes, as_trained = [], Tokenizer.from_file(str(whole / "tokenizer.json"))
        keys = keys_of(tmp_path / "source", len(tokenizer) + 3, notes=notes)
        assert_both_ways(keys, tmp_path / "source", texts, [as_trained.encode(text).ids for text in texts])
        pre_tokenizer = re.search(r"--pre-tokenizer ([\w-]+)", " ".join(notes))[1]
    keys = keys_of(tmp_path / "source", len(tokenizer) + 3, pre_tokenizer=pre_tokenizer)
    assert_both_ways(keys, tmp_path, texts, tokenizer(texts)["input_ids"])


PUBLISHED = "bert-bge command-r deepseek-coder deepseek-llm falcon gemma-4 gpt-2 mpt nomic-bert-moe qwen35 starcoder"


@pytest.mark.parametrize("name", sampled(PUBLISHED.split(), "bert-bge", "deepseek-coder"))
def test_a_published_vocabulary_comes_back_and_goes_again(name, tmp_path):
    path = llama_cpp.SOURCE / f"models/ggml-vocab-{name}.gguf"
    keys = header.read_header(LocalFile(path)).keys
    if name == "qwen35":  # Unlike a model's, this file names Qwen2, for which AutoTokenizer has other rules.
        with pytest.raises(pytest.fail.Exception, match="AutoTokenizer splits text as qwen2"):
            folder_of(keys, tmp_path / "as qwen2")
        keys = {**keys, "general.architecture": name}
    texts = generated(PLAIN)
    expected = llama_cpp.token_ids(path, texts)
    folder = folder_of(keys, tmp_path / "first")
    again = keys_of(folder, keys[tokenizer_keys.TOKENS].count, keys["general.architecture"])
    assert again[tokenizer_keys.KIND] == keys[tokenizer_keys.KIND]
    assert_both_ways(again, tmp_path, texts, expected)


@functools.cache
def unsplit_bpe():
    """It is learnt without splitting, so its merges cross every boundary that a pre-tokenizer might have."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=1200, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(generated(PLAIN + MARKS) + generated(PLAIN, SPACES), trainer)
    tokenizer.add_special_tokens(["<|end|>"])
    return tokenizer.to_str()


def splitting_by(rules):
    tokenizer = Tokenizer.from_str(unsplit_bpe())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*map(split, rules.expressions), tokenizer.pre_tokenizer])
    tokenizer.model.ignore_merges = bool(rules.ignores_merges)
    return tokenizer


def texts_for(rules):
    """Without the kinds of text that llama.cpp is known to split otherwise."""
    known = rules.difference or ""
    words = [word for word in PLAIN if word != "٣٤" or "digits beyond" not in known]
    gaps = [gap for gap in SPACES if gap.isascii() or "spaces beyond" not in known]
    gaps = [gap for gap in gaps if len(gap) == 1 or "several spaces" not in known]
    if any(kind in known for kind in ("capitals", "marks", "returns")):
        return generated([*words, "<|end|>"], gaps)
    return generated([*words, *MARKS, "<|end|>"], [*gaps, "", ""])


FIRST_NAMES = {rules.expressions: rules.names[0] for rules in PRE_TOKENIZERS}.values()


@pytest.mark.parametrize("name", sampled([name for rules in PRE_TOKENIZERS for name in rules.names], *FIRST_NAMES))
def test_each_pre_tokenizer_is_recognised_and_rebuilt(name, tmp_path):
    rules = named(name)
    tokenizer, texts = splitting_by(rules), texts_for(rules)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    keys = keys_of(tmp_path, 1210)
    assert named(keys[tokenizer_keys.PRE_TOKENIZER]).expressions == rules.expressions
    keys[tokenizer_keys.PRE_TOKENIZER] = name
    assert_both_ways(keys, tmp_path, texts, [tokenizer.encode(text).ids for text in texts])


def split(expression, behavior="isolated"):
    return pre_tokenizers.Split(Regex(expression), behavior)


PUBLISHED_STEPS = {
    "laguna": lambda: [split(r"(?:\r?\n)+(?!\r?\n)", "merged_with_next"), split(named("qwen2").expressions[0])],
    "bloom": lambda: [split(" ?[^(\\s|[.,!?…。\uff0c、।\u06d4،])]+")],
    "qwen2": lambda: [
        split(
            r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
        )
    ],
    "afmoe": lambda: [
        split(r"\p{Nd}{1,510}(?=(?>\p{Nd}{510})*(?:\P{Nd}|$))|\G\p{Nd}{510}"),
        split(r"\A\p{Nd}{1,2}(?=\p{Nd}{3}+\z)"),
        split(r"\A\p{Nd}{3}|\G\p{Nd}{3}"),
        *map(split, named("afmoe").expressions[1:]),
    ],
}


@pytest.mark.parametrize("name", PUBLISHED_STEPS)
def test_steps_that_are_spelled_otherwise_than_in_llama_cpp(name, tmp_path):
    tokenizer = Tokenizer.from_str(unsplit_bpe())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*PUBLISHED_STEPS[name](), tokenizer.pre_tokenizer])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    keys = keys_of(tmp_path, 1210)
    assert keys[tokenizer_keys.PRE_TOKENIZER] == name
    texts = [text.replace("½", "2") for text in texts_for(named(name))]
    assert_both_ways(keys, tmp_path, texts, [tokenizer.encode(text).ids for text in texts])


@pytest.mark.parametrize("name", ["kimi-k2", "qwen2"])
def test_tiktokens_pattern_is_read_from_code_that_is_not_run(name, tmp_path):
    rules = named(name)
    tokenizer, texts = splitting_by(rules), texts_for(rules)
    data = tiktoken_file(tokenizer)
    (tmp_path / "tiktoken.model").write_bytes(data)
    with pytest.raises(RefusedError, match="holds no special tokens"):
        keys_of(tmp_path, 1210)
    end = tokenizer.token_to_id("<|end|>")
    settings = {"added_tokens_decoder": {end: {"content": "<|end|>", "special": True}}, "eos_token": "<|end|>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(RefusedError, match="--pre-tokenizer"):
        keys_of(tmp_path, 1210)
    given = keys_of(tmp_path, 1210, pre_tokenizer=name)
    parts = rules.expressions[0].split("|")
    (tmp_path / "tokenization_x.py").write_text(f"raise SystemExit\nclass X:\n    pat_str = '|'.join({parts!r})\n")
    keys = keys_of(tmp_path, 1210)
    assert keys[tokenizer_keys.PRE_TOKENIZER] == given[tokenizer_keys.PRE_TOKENIZER] == name

    from transformers.convert_slow_tokenizer import TikTokenConverter

    converter = TikTokenConverter("", rules.expressions[0], extra_special_tokens=["<|end|>"])
    ranks = {base64.b64decode(token): int(rank) for token, rank in map(bytes.split, data.splitlines())}
    converter.load_tiktoken_bpe = lambda _: ranks
    theirs = converter.converted()
    assert_both_ways(keys, tmp_path, texts, [theirs.encode(text).ids for text in texts])


@pytest.mark.parametrize(
    ("model_type", "stated"),
    [("llama", "GPT2Tokenizer"), ("phi3", "GPT2Tokenizer"), ("qwen2", "LlamaTokenizerFast"), ("cohere", None)],
)
def test_tokenizer_json_outranks_the_class_and_a_note_names_the_other_rules(model_type, stated, tmp_path):
    from transformers import AutoTokenizer

    tokenizer, texts = splitting_by(named("dbrx")), generated(PLAIN)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": stated} if stated else {}))
    notes = []
    assert_both_ways(keys_of(tmp_path, 1210, notes=notes), tmp_path, texts, [tokenizer.encode(t).ids for t in texts])
    advised = re.search(r"--pre-tokenizer ([\w-]+)", " ".join(notes))
    path = write_keys(tmp_path / "class.gguf", keys_of(tmp_path, 1210, pre_tokenizer=advised and advised[1]))
    assert_ids(texts, llama_cpp.token_ids(path, texts), AutoTokenizer.from_pretrained(tmp_path)(texts)["input_ids"])


def test_unknown_rules_are_refused_whatever_the_class(tmp_path):
    tokenizer = Tokenizer.from_str(unsplit_bpe())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split(r"\p{N}{2}"), tokenizer.pre_tokenizer])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "GPT2Tokenizer"}))
    with pytest.raises(RefusedError, match="knows no name"):
        keys_of(tmp_path, 1210)


def test_a_template_is_found_in_the_processors_config_and_takes_in_its_includes(tmp_path):
    import jinja2

    splitting_by(named("gpt-2")).save(str(tmp_path / "tokenizer.json"))
    template = "a \n  {% include 'turn.jinja' %}\nb {%- include 'turn.jinja' -%} c{# {% include 'no' %} #}"
    (tmp_path / "processor_config.json").write_text(json.dumps({"chat_template": template}))
    with pytest.raises(RefusedError, match=r"includes 'turn\.jinja'"):
        keys_of(tmp_path, 1210)
    (tmp_path / "turn.jinja").write_text("\n<{{ word }}>\n")
    options = {"trim_blocks": True, "lstrip_blocks": True}
    expected = jinja2.Environment(loader=jinja2.FileSystemLoader(tmp_path), **options).from_string(template)
    whole = jinja2.Environment(**options).from_string(keys_of(tmp_path, 1210)["tokenizer.chat_template"])
    assert whole.render(word="x") == expected.render(word="x")
    (tmp_path / "turn.jinja").write_text("{% include 'turn.jinja' %}")
    with pytest.raises(RefusedError, match="includes itself"):
        keys_of(tmp_path, 1210)
