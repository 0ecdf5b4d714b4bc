import json

import numpy as np
import pytest
from transformers import AutoTokenizer

from lazyckpt import Checkpoint, RefusedError
from tests.inference.support import START, TEXT, random_ids, write_reader

CHAT = [{"role": "user", "content": TEXT[:90]}, {"role": "assistant", "content": TEXT[:70]}]


def sequences_of(folder, data, **options):
    return Checkpoint.open(folder).calibrate(data, **options)._calibrated.sequences


def written(path, text, encoding="utf-8"):
    path.write_bytes(text.encode(encoding))
    return path


def test_a_text_is_cut_into_sequences_that_each_start_as_the_model_expects(reader, tmp_path):
    sequences = sequences_of(reader, written(tmp_path / "text.txt", TEXT), length=100)
    assert {ids[0] for ids in sequences} == {START}
    assert {len(ids) for ids in sequences[:-1]} == {100}
    joined = [token for ids in sequences for token in ids[1:]]
    assert AutoTokenizer.from_pretrained(reader).decode(joined) == TEXT.strip()


def test_samples_come_from_all_over_a_long_text(reader):
    sequences = sequences_of(reader, ["a" * 50_000 + "b" * 50_000], samples=4, length=64)
    tokenizer = AutoTokenizer.from_pretrained(reader)
    assert [tokenizer.decode(ids[1:]) for ids in sequences] == ["a" * 63] * 2 + ["b" * 63] * 2


def test_messages_go_through_the_chat_template(reader, tmp_path):
    file = written(tmp_path / "chats.jsonl", json.dumps({"messages": CHAT}))
    expected = AutoTokenizer.from_pretrained(reader).apply_chat_template(CHAT, return_dict=False)
    assert sequences_of(reader, file) == sequences_of(reader, [CHAT]) == [expected]


def test_token_ids_are_taken_as_they_are_without_a_tokenizer(llama, tmp_path):
    ids = random_ids(70, 600)
    assert sequences_of(llama, written(tmp_path / "ids.json", json.dumps(ids))) == ids
    assert sequences_of(llama, np.array(ids), samples=2, length=80) == [ids[0][:80], ids[35][:80]]


@pytest.mark.parametrize("name", ["text.txt", "text.jsonl", "TEXT.JSONL", "text.json"])
def test_a_file_as_windows_saves_it_gives_the_same_tokens(reader, tmp_path, name):
    record = json.dumps({"text": TEXT.strip()}, ensure_ascii=False)
    content = {"txt": TEXT, "jsonl": f"{record}\n\n", "json": f"[\n{record}\n]"}[name.lower().partition(".")[2]]
    file = written(tmp_path / name, content.replace("\n", "\r\n"), "utf-8-sig")
    assert sequences_of(reader, file) == sequences_of(reader, [TEXT.strip()])


def test_the_builtin_text_serves_a_model_without_a_chat_template(reader, tmp_path):
    plain = write_reader(tmp_path / "plain", template=None)
    for folder in (reader, plain):
        assert sum(map(len, sequences_of(folder, "builtin"))) > 8000
    with pytest.raises(RefusedError, match="no chat template"):
        sequences_of(plain, [CHAT])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("empty.txt", b" \n", "gives no text"),
        ("short.txt", b"Hello.", "only 7 tokens"),
        ("wide.txt", TEXT.encode("utf-16"), "not UTF-8"),
        ("latin.txt", "Grüße".encode("latin-1") * 99, "not UTF-8"),
        ("broken.jsonl", b'{"text": "a"}\n{"text": ', "line 2 is not valid JSON"),
        ("lines.json", b'{"text": "a"}\n{"text": "b"}', "name it .jsonl"),
        ("cut.jsonl", b'{"text": "a \\ud83d"}', "line 1 holds half of a character"),
        ("keys.jsonl", b'{"prompt": "a"}', "line 1: expected a text"),
        ("roles.jsonl", b'{"messages": [{"from": "human", "value": "a"}]}', "needs a `role`"),
        ("object.json", b'{"input_ids": []}', "expected a JSON list"),
        ("flat.json", b"[1, 2, 3]", "item 1: expected a text, a list of token ids"),
        ("foreign.json", json.dumps([[5, 50_000] * 99]).encode(), "token id 50000.*another tokenizer"),
        ("labels.json", json.dumps([[5, -100] * 99]).encode(), "token id -100"),
        ("long.json", json.dumps([[5] * 3000]).encode(), "the model takes 2048"),
    ],
    ids=lambda value: value if isinstance(value, str) and "." in value[-6:] else "",
)
def test_bad_data_is_refused_with_its_cause(reader, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(RefusedError, match=message):
        sequences_of(reader, tmp_path / name)


def test_what_is_no_data_is_refused(reader, llama, tmp_path):
    with (tmp_path / "huge.txt").open("wb") as file:
        file.truncate(1 << 40)
    for data, message in (
        (tmp_path / "huge.txt", "the limit is"),
        (tmp_path / "missing.txt", "missing.txt"),
        (tmp_path, str(tmp_path.name)),
        ([], "no text"),
        (7, "found int"),
    ):
        with pytest.raises(RefusedError, match=message):
            sequences_of(reader, data)
    with pytest.raises(RefusedError, match="no tokenizer"):
        sequences_of(llama, [TEXT])
    with pytest.raises(RefusedError, match="samples: expected a whole number"):
        sequences_of(reader, [TEXT], samples=0)
