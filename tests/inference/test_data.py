import gzip
import json
import tracemalloc

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from lazyckpt import Checkpoint, RefusedError
from lazyckpt.inference.data_files import records_in
from tests.inference.support import START, TEMPLATE, TEXT, random_ids, write_reader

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
    assert len(sequences_of(plain, [{"question": TEXT, "answer": TEXT}], length=128)) == 1, "a chat gives one sequence"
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
        ("lines.json", b"[5, 6]\n[7, 8]", "name it .jsonl"),
        ("lines.txt", b'{"text": "a"}\n{"text": "b"}', "holds JSON records.*Name it .jsonl"),
        ("cut.json", b'[{"text": "a"}, {"te', "not valid JSON after 1 items"),
        ("deep.json", b"[" * 500 + b"]" * 500, "item 1 has over .* 100 levels"),
        ("wrapped.json", b'{"data": [%b""]}' % (b'"%b",' % (b"a" * 9000) * 2000), "no object around it"),
        ("several.zip", b"PK", "is an archive"),
        ("cut.jsonl.gz", gzip.compress(TEXT.encode())[:-30], "Cannot read .* as gzip"),
        ("packed.jsonl", gzip.compress(TEXT.encode()), "not UTF-8.*compressed file its usual ending"),
        ("cut.parquet", b"PAR1 and no more", "as Parquet"),
        ("cut.jsonl", b'{"text": "a \\ud83d"}', "line 1 holds half of a character"),
        ("keys.jsonl", b'{"prompt": "a"}', "line 1: expected a text"),
        ("roles.jsonl", b'{"messages": [{"speaker": "human", "value": "a"}]}', "needs a `role`"),
        ("empty.jsonl", b'{"messages": [{"role": "user", "body": "a"}]}', "its `content`. Found role, body"),
        ("parts.jsonl", b'{"messages": [{"role": "user", "content": [{"body": "a"}]}]}', "parts with `text`"),
        ("object.json", b'{"data": []}', "item 1: expected a text.*Found the keys data"),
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
        (tmp_path / "huge.txt", "not UTF-8"),
        (tmp_path / "missing.txt", "missing.txt"),
        (tmp_path, str(tmp_path.name)),
        ([], "no text"),
        (7, "found int"),
        ("nosuchscheme://me:se/cret@host/a.txt", "^(?!.*cret).* is a URL"),
    ):
        with pytest.raises(RefusedError, match=message):
            sequences_of(reader, data)
    with pytest.raises(RefusedError, match="no tokenizer"):
        sequences_of(llama, [TEXT])
    with pytest.raises(RefusedError, match="samples: expected a whole number"):
        sequences_of(reader, [TEXT], samples=0)


QUESTION, ANSWER = (message["content"] for message in CHAT)
FORMS = {
    "parts": {
        "messages": [
            {**turn, "content": [{"type": "image"}, {"type": "text", "text": turn["content"]}]} for turn in CHAT
        ]
    },
    "sharegpt": {"conversations": [{"from": "human", "value": QUESTION}, {"from": "gpt", "value": ANSWER}]},
    "gemini": {"contents": [{"role": "user", "parts": [{"text": QUESTION}]}, {"role": "model", "parts": [ANSWER]}]},
    "alpaca": {"instruction": QUESTION, "input": "", "output": ANSWER},
    "completion": {"prompt": CHAT[:1], "completion": CHAT[1:]},
    "preference": {"prompt": QUESTION, "chosen": CHAT, "rejected": CHAT[:1]},
    "json text": {"messages": json.dumps(CHAT)},
}


@pytest.mark.parametrize("form", FORMS)
def test_each_usual_form_of_a_chat_gives_the_same_tokens(reader, form):
    assert sequences_of(reader, [FORMS[form]]) == sequences_of(reader, [CHAT])


def test_the_usual_forms_of_texts_and_ids(reader):
    assert sequences_of(reader, [{"prompt": QUESTION, "completion": ANSWER}]) == sequences_of(
        reader, [QUESTION + ANSWER]
    )
    (ids,) = random_ids(1, 200)
    assert sequences_of(reader, [{"input_ids": [*ids, 0, 0], "attention_mask": [1] * 200 + [0, 0]}]) == [ids]


def test_a_template_that_takes_only_parts_gets_them_and_one_that_shows_no_text_is_refused(reader, tmp_path):
    of_parts = TEMPLATE.replace("{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}")
    assert sequences_of(write_reader(tmp_path / "parts", of_parts), [CHAT]) == sequences_of(reader, [CHAT])
    with pytest.raises(RefusedError, match="leaves their text out"):
        sequences_of(write_reader(tmp_path / "mute", TEMPLATE.replace("m.content", "m.body")), [CHAT])


def test_tools_and_their_calls_reach_the_template(tmp_path):
    calls = "{% for call in m.tool_calls or [] %}{{ call.function.arguments.city }}{% endfor %}{% endfor %}"
    folder = write_reader(tmp_path / "model", "{{ tools[0].name }}" + TEMPLATE.replace("{% endfor %}", calls))
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"arguments": '{"city": "Oslo"}'}}]}
    (ids,) = sequences_of(folder, [{"messages": [CHAT[0], call], "tools": '[{"name": "weather"}]'}])
    assert AutoTokenizer.from_pretrained(folder).decode(ids) == f"weather[user]{QUESTION}[assistant]Oslo"


@pytest.mark.parametrize("is_rendered", [False, True])
def test_a_long_system_prompt_leaves_room_for_each_samples_own_text(reader, is_rendered):
    tokenizer = AutoTokenizer.from_pretrained(reader)
    system = {"role": "system", "content": "Follow the policy. " * 40}
    chats = [[system, {"role": "user", "content": f"{number} is asked. " * 30}] for number in range(4)]
    data = tokenizer.apply_chat_template(chats, tokenize=False) if is_rendered else chats
    for number, ids in enumerate(sequences_of(reader, data, samples=4, length=128)):
        text = tokenizer.decode(ids, skip_special_tokens=True)
        assert len(ids) == 128
        assert text.startswith("[system]Follow") and f"policy. [user]{number} is asked. {number} is" in text


def test_a_rendered_chat_gets_no_second_start_token(reader):
    for samples in (1, 4):
        assert sequences_of(reader, [f"<s>{TEXT}"], samples=samples) == sequences_of(reader, [TEXT], samples=samples)


def write_rows(path, rows):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=70)
        return path
    is_list = path.name.startswith("list")
    data = (json.dumps(rows, indent=1) if is_list else "\n".join(map(json.dumps, rows))).encode()
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return path


FILES = ["a.jsonl", "a.jsonl.gz", "a.jsonl.txt", "a.json", "list.json", "list.json.gz", "a.parquet"]


@pytest.mark.parametrize("name", FILES)
def test_each_kind_of_file_gives_the_samples_of_a_list(reader, tmp_path, name):
    rows = [{"messages": [{"role": "user", "content": f"Question {number}"}], "id": number} for number in range(300)]
    assert sequences_of(reader, write_rows(tmp_path / name, rows)) == sequences_of(reader, rows)


@pytest.mark.parametrize("name", [*FILES, "a.txt"])
def test_a_large_file_is_not_held(tmp_path, name):
    path = tmp_path / name
    if name == "a.txt":
        path.write_text(TEXT * 30_000, "utf-8")
    else:
        write_rows(path, [{"text": TEXT * 4}] * 6000)
    tracemalloc.start()
    records = records_in(path)
    (last,) = records.picked([records.count - 1])
    found = next(last.value.passages([len(last.value) - 5], 9)) if name == "a.txt" else last.value["text"][-6:-1]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert found == "shut."
    assert peak < 12 << 20


@settings(max_examples=40)
@given(st.text(" \nab雪", max_size=60), st.integers(1, 9))
def test_passages_of_a_file_are_those_of_its_stripped_text(tmp_path_factory, text, size):
    (record,) = records_in(written(tmp_path_factory.mktemp("text") / "a.txt", text)).picked([0])
    places = range(0, len(text.strip()), size + 2)
    assert len(record.value) == len(text.strip())
    assert list(record.value.passages(places, size)) == [text.strip()[place : place + size] for place in places]


def test_a_column_of_pandas_and_a_null_text(reader):
    import pandas

    expected = sequences_of(reader, [TEXT, ""])
    assert sequences_of(reader, pandas.Series([TEXT, ""], index=[7, 9])) == expected
    assert sequences_of(reader, [{"text": TEXT}, {"text": None}]) == expected


def test_a_template_gets_arguments_as_text_if_it_needs_that_and_a_tools_result_as_it_is(tmp_path):
    calls = "{% for call in m.tool_calls or [] %}{{ ':' + call.function.arguments }}{% endfor %}{% endfor %}"
    folder = write_reader(tmp_path / "model", TEMPLATE.replace("{% endfor %}", calls))
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"arguments": '{"city":"Oslo"}'}}]}
    chat = [CHAT[0], call, {"role": "tool", "content": {"degrees": 3}}]
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(chat, return_dict=False)
    assert sequences_of(folder, [chat]) == [expected]
