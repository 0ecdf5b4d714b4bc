"""The ids that llama.cpp gives for our files, against those of the tokenizers and sentencepiece libraries."""

import json
import random
import shutil

import pytest
import torch
from tokenizers import Tokenizer

from lazyckpt import Checkpoint, LazyCkptWarning, RefusedError
from lazyckpt.cli import main
from lazyckpt.containers.gguf import tokenizer_files
from lazyckpt.containers.gguf.header import read_header
from lazyckpt.storage.local.reading import LocalFile
from tests import llama_cpp
from tests.containers.gguf.models import PROSE, VOCABULARY, sampled, write_llama
from tests.containers.gguf.vocabularies import trained_sentencepiece
from tests.support import SMOLLM, llama_tensors, write_checkpoint


def varied_texts(*special):
    generator = random.Random(0)
    pieces = [*PROSE.split(" "), " ", "  ", "   ", "\n", "\n\n", "\r\n", "\t", "'s", "'LL", "42", "1000", "...", "a/b"]
    mixed = ["".join(generator.choices(pieces + list(special) * 9, k=12)) for _ in range(150)]
    return [PROSE, *PROSE.splitlines(), "", " ", "  leading and trailing  ", "x  12  345 6789", *mixed]


def model_with(folder, files, vocabulary):
    """The smallest model that has these tokenizer files."""
    tensors, config = llama_tensors(8, 8, 1, 1)
    tensors = {name: tensor for name, tensor in tensors.items() if name != "lm_head.weight"}
    tensors["model.embed_tokens.weight"] = torch.zeros(vocabulary, 8)
    write_checkpoint(folder, tensors, config | {"vocab_size": vocabulary, "tie_word_embeddings": True})
    for name, content in files.items():
        (folder / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return folder


def assert_same_ids(source, folder, texts, encode=None, **options):
    """In llama.cpp, and again once the GGUF is a folder."""
    from transformers import AutoTokenizer

    if encode is None:
        tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
        expected = [tokenizer.encode(text).ids for text in texts]
    else:
        expected = list(map(encode, texts))
    Checkpoint.open(source).save(folder / "m.gguf", **options)
    for text, found, wanted in zip(texts, llama_cpp.token_ids(folder / "m.gguf", texts), expected, strict=True):
        assert found == wanted, text
    Checkpoint.open(folder / "m.gguf").save(folder / "back")
    back = AutoTokenizer.from_pretrained(folder / "back")
    assert back(texts)["input_ids"] == expected
    assert back.decode(back.encode(PROSE, add_special_tokens=False)) == PROSE
    return back


def test_smollm_goes_from_the_hub_to_q4_k_m_and_chats(smollm, tmp_path):
    path = tmp_path / "m.gguf"
    assert main(["convert", SMOLLM, str(path), "--quantize", "Q4_K_M"]) == 0
    options = ["--jinja", "-cnv", "--single-turn", "--temp", 0, "-n", 16, "-t", 1, "-c", 128, "--no-warmup"]
    answer, _ = llama_cpp.run("completion", "-m", path, "-p", "What is the capital of France?", *options)
    assert "Paris" in answer and "SmolLM" in answer  # The template's own system prompt.
    texts = varied_texts("<|im_start|>", "<|im_end|>")
    tokenizer = Tokenizer.from_file(str(smollm / "tokenizer.json"))
    assert llama_cpp.token_ids(path, texts) == [tokenizer.encode(text).ids for text in texts]
    assert read_header(LocalFile(path)).keys["tokenizer.ggml.pre"] == "smollm"


def test_gpt2s_tokenizer(gpt2, tmp_path):
    source = model_with(tmp_path / "source", {"tokenizer.json": (gpt2 / "tokenizer.json").read_bytes()}, 50304)
    assert_same_ids(source, tmp_path, varied_texts("<|endoftext|>"))


def files_of_vocabulary(name):
    """Those of a real model, from the vocabularies with which llama.cpp tests itself."""
    keys = read_header(LocalFile(llama_cpp.SOURCE / f"models/ggml-vocab-{name}.gguf")).keys
    files = tokenizer_files.from_keys(keys, pytest.fail)
    return keys, {path: file.read(0, file.size) for path, file in files.items()}


@pytest.mark.parametrize("name", sampled(["llama-spm", "llama-bpe", "qwen2", "refact"], "llama-spm", "refact"))
def test_a_real_vocabulary_gives_the_ids_that_its_model_gave(name):
    """Beside each lie texts, and the ids that the original tokenizer gave for them."""
    path = llama_cpp.SOURCE / f"models/ggml-vocab-{name}.gguf"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()]
    tokenizer = Tokenizer.from_buffer(files_of_vocabulary(name)[1]["tokenizer.json"])
    assert [tokenizer.encode(text, add_special_tokens=False).ids for text in texts] == expected


def test_llama_2s_sentencepiece_tokenizer(tmp_path):
    source = model_with(tmp_path / "source", files_of_vocabulary("llama-spm")[1], 32000)
    texts = varied_texts("<s>", "</s>")
    assert_same_ids(source, tmp_path, texts)
    original = llama_cpp.SOURCE / "models/ggml-vocab-llama-spm.gguf"
    assert llama_cpp.token_ids(tmp_path / "m.gguf", texts) == llama_cpp.token_ids(original, texts)


@pytest.mark.parametrize("options", [{}, {"add_dummy_prefix": False, "user_defined_symbols": ["\u2581\u2581", "<b>"]}])
def test_a_sentencepiece_model_without_tokenizer_json(options, tmp_path):
    data, processor = trained_sentencepiece(**options)
    settings = {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "tokenizer_class": "LlamaTokenizer"}
    files = {"tokenizer.model": data, "tokenizer_config.json": settings}
    source = model_with(tmp_path / "source", files, 608)
    assert_same_ids(source, tmp_path, varied_texts("<b>"), lambda text: processor.encode(text, add_bos=True))


def test_a_sentencepiece_tokenizer_as_transformers_saves_it(tmp_path):
    from transformers import LlamaTokenizer

    document = json.loads(files_of_vocabulary("llama-spm")[1]["tokenizer.json"])["model"]
    merges = [tuple(merge.split(" ")) for merge in document["merges"]]
    source = model_with(tmp_path / "source", {}, 32000)
    LlamaTokenizer(vocab=document["vocab"], merges=merges, add_bos_token=True).save_pretrained(source)
    # It adds no space before a text that starts with one, and llama.cpp does.
    assert_same_ids(source, tmp_path, [text for text in varied_texts() if not text.startswith(" ")])


@pytest.mark.parametrize(
    ("kind", "name"), [("Qwen2Tokenizer", "qwen2"), ("Qwen3_5Tokenizer", "qwen35"), ("GPT2Tokenizer", "gpt-2")]
)
def test_the_rules_of_transformers_own_classes_have_their_names(kind, name, tmp_path):
    import transformers

    source = write_llama(tmp_path / "source", 8, 8, 1)
    document = json.loads((source / "tokenizer.json").read_text())["model"]
    getattr(transformers, kind)(vocab=document["vocab"], merges=list(map(tuple, document["merges"]))).save_pretrained(
        source
    )
    Checkpoint.open(source).save(tmp_path / "m.gguf")
    assert llama_cpp.read(tmp_path / "m.gguf")[0]["tokenizer.ggml.pre"] == name


def edit(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def test_unknown_splitting_is_refused_unless_the_user_names_it(tmp_path, capsys):
    source = write_llama(tmp_path / "source", 8, 8, 1)
    edit(source / "tokenizer.json", lambda document: document["pre_tokenizer"].update(add_prefix_space=True))
    command = ["convert", str(source), str(tmp_path / "m.gguf")]
    assert main(command) != 0
    assert "--pre-tokenizer" in capsys.readouterr().err
    assert main([*command, "--pre-tokenizer", "whitespace"]) == 0
    assert llama_cpp.read(tmp_path / "m.gguf")[0]["tokenizer.ggml.pre"] == "whitespace"
    report = Checkpoint.open(tmp_path / "m.gguf").save(tmp_path / "back")
    assert "does not know how the pre-tokenizer 'whitespace' splits" in str(report)
    assert not (tmp_path / "back" / "tokenizer.json").exists()
    Checkpoint.open(tmp_path / "m.gguf").quantize("f16").save(tmp_path / "again.gguf")
    assert llama_cpp.token_ids(tmp_path / "again.gguf", ["taxes"]) == llama_cpp.token_ids(
        tmp_path / "m.gguf", ["taxes"]
    )
    with pytest.raises(RefusedError, match="Only a GGUF has a pre_tokenizer"):
        Checkpoint.open(source).save(tmp_path / "folder", pre_tokenizer="falcon")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda document: document["model"].update(type="WordPiece"), "is a WordPiece tokenizer"),
        (lambda document: document.update(normalizer={"type": "Lowercase"}), "knows no name"),
        (lambda document: document["model"].update(ignore_merges=True, merges=[]), "knows no name"),
        (lambda document: document.update(pre_tokenizer={"type": "Whitespace"}), "nothing like the step"),
        (lambda document: document["model"]["vocab"].update(far=VOCABULARY), "the embedding has 400 rows"),
        (lambda document: document["added_tokens"].append({"id": 399, "content": "a"}), "two ids for 'a'"),
        (lambda document: document["model"]["vocab"].update(a="7"), "id for 'a' is not a whole number"),
        (lambda document: document["model"]["merges"].append(3), "not a tokenizer that lazyckpt reads"),
        (lambda document: document.pop("model"), "not a tokenizer that lazyckpt reads"),
    ],
)
def test_a_tokenizer_that_gguf_cannot_hold_is_refused(change, message, tmp_path):
    source = write_llama(tmp_path / "source", 8, 8, 1)
    edit(source / "tokenizer.json", change)
    with pytest.raises(RefusedError, match=message):
        Checkpoint.open(source).save(tmp_path / "m.gguf")


def test_a_missing_or_normalizing_tokenizer_is_refused(tmp_path):
    with pytest.raises(RefusedError, match=r"neither tokenizer\.json nor tokenizer\.model"):
        Checkpoint.open(model_with(tmp_path / "none", {}, 8)).save(tmp_path / "m.gguf")
    files = {"tokenizer.model": trained_sentencepiece(normalization_rule_name="nfkc")[0]}
    with pytest.raises(RefusedError, match="only as BPE, without normalization"):
        Checkpoint.open(model_with(tmp_path / "nfkc", files, 600)).save(tmp_path / "m.gguf")


def test_special_tokens_and_chat_templates_go_there_and_back(tmp_path):
    from tokenizers import AddedToken, processors

    source = write_llama(tmp_path / "source", 8, 8, 1)
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("<|start|> $A", special_tokens=[("<|start|>", 1)])
    tokenizer.add_tokens(["<|turn|>"])
    tokenizer.save(str(source / "tokenizer.json"))
    (source / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, VOCABULARY - 3]}))
    (source / "chat_template.jinja").write_bytes("\ufeff{{ messages[0].content }}é\r\n<|turn|>".encode())
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates" / "tool_use.jinja").write_text("tools")
    back = assert_same_ids(source, tmp_path, ["one<|turn|>two<|end|>"])
    keys, _ = llama_cpp.read(tmp_path / "m.gguf")
    assert [keys[f"tokenizer.ggml.{role}_token_id"] for role in ("bos", "eos", "eot")] == [1, 2, VOCABULARY - 3]
    assert keys["tokenizer.ggml.token_type"][-4:] == [1, 3, 5, 5]
    assert keys["tokenizer.chat_templates"] == ["tool_use"]
    assert back.chat_template == {"default": "{{ messages[0].content }}é\n<|turn|>", "tool_use": "tools"}
    assert json.loads((tmp_path / "back" / "generation_config.json").read_text())["eos_token_id"] == [2, VOCABULARY - 3]

    shutil.rmtree(source / "additional_chat_templates")
    tokenizer.add_tokens([AddedToken("<mask>", lstrip=True), "<last>", "<beyond>"])
    tokenizer.save(str(source / "tokenizer.json"))
    with pytest.warns(LazyCkptWarning) as caught:
        Checkpoint.open(source).save(tmp_path / "m.gguf", overwrite=True, allow="tokenizer-mismatch")
    said = " ".join(str(warning.message) for warning in caught)
    assert "no row for the added token <beyond>" in said and "<mask>" in said


def test_tokens_that_swallow_spaces_as_phi_3s_do(tmp_path):
    keys, files = files_of_vocabulary("phi-3")
    assert any(token["rstrip"] for token in json.loads(files["tokenizer.json"])["added_tokens"])
    source = model_with(tmp_path / "source", files, keys["tokenizer.ggml.tokens"].count)
    assert_same_ids(source, tmp_path, ["<|user|>\n  Hello<|end|>\n<|assistant|>\n", "<s> a</s> b<|endoftext|> c"])
