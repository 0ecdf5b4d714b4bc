"""Whatever users call their files, data and settings, it is text in a card: for Markdown, YAML, Python and a shell."""

import ast
import json
import subprocess
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lazyckpt import Checkpoint
from lazyckpt.api.cards import Build, family_files
from lazyckpt.cards.seal import unedited_text
from lazyckpt.errors import printable
from lazyckpt.storage.source import MemorySource
from tests.cards.reading import ReadCard
from tests.support import llama_tensors, write_checkpoint

PIECES = [
    *(
        "`",
        "``",
        "```",
        "~~~",
        "|",
        "\\",
        "\\|",
        "\n",
        "\n\n",
        "\r",
        "\n---\n",
        "\u2028",
        "\x85",
        "\x00",
        "\x1b[2J",
        "\t",
    ),
    *(
        "<b>",
        "<!--",
        "-->",
        "&amp;",
        "[a](b)",
        "![a](b)",
        "]",
        ")",
        "*a*",
        "_",
        "__",
        "~~",
        "# ",
        "- ",
        "www.example.com",
    ),
    *("{{ 7*7 }}", "{% raw %}", "$(echo x)", "$HOME", "$$", ";", "'", '"', " ", "-", "a", "1.", ": ", "模", "\u202e"),
]
TEXT = st.lists(st.sampled_from(PIECES), min_size=1, max_size=5).map("".join)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    tensors, config = llama_tensors(layers=1)
    config["architectures"] = ["LlamaForCausalLM"]
    return Checkpoint.open(write_checkpoint(tmp_path_factory.mktemp("text") / "model", tensors, config))._model


def terms(text):
    # To PyYAML, with which huggingface_hub writes, this is a line break that reads back as a space.
    return dict.fromkeys(("license_name", "extra_gated_prompt"), text.replace("\x85", " "))


def card_with(source, text, *, on_hub, own_file):
    """A card that has `text` wherever a user can put some."""
    metadata = json.dumps(terms(text))
    files = {"README.md": MemorySource(f"---\n{metadata}\n---\n".encode()), f"{text}x/LICENSE": MemorySource(b"")}
    origin = {"repo": "org/_a_.b--c", "revision": text, "subfolder": text}
    # A line end is no part of any Hub address.
    folder = "d" + text.replace("\n", "n")
    place = f"hf://me/_x_/{folder}" if on_hub else folder
    recipe = [{"step": "quantize", "exclude": [text], text + "!": {text: 1}}]
    one = Build(text, place, {f"{text}.safetensors": 5}, 4.0, {"transformers": "loads", "vllm": "loads"}, recipe)
    other = Build(text, f"{place}2", {f"{text}.gguf": 9}, 4.0, {"llama.cpp": "loads"}, [{"step": text}])
    here = other if own_file else one
    model = replace(source, files=files, origin=origin)
    data = family_files(model, [one, other], here.place, "unused", {}, calibration=text, data=text)["README.md"]
    assert unedited_text(MemorySource(data))
    return ReadCard(data), printable(folder + "2" * own_file)


def structure(card):
    """All that the parser finds, apart from text and code."""
    return [token.type for token in (*card.blocks, *card.inline) if token.type not in ("text", "code_inline")]


def shell_words(command):
    """The arguments that a real shell makes of a command, which is not run."""
    printed = subprocess.run(["sh", "-c", f"printf '%s\\n' {command}"], capture_output=True, check=True).stdout
    return printed.decode().split("\n")[:-1]


@settings(max_examples=100)
@given(text=TEXT, on_hub=st.booleans(), own_file=st.booleans())
def test_users_text_stays_text(source, text, on_hub, own_file):
    card, folder = card_with(source, text, on_hub=on_hub, own_file=own_file)
    harmless, _ = card_with(source, "word", on_hub=on_hub, own_file=own_file)
    assert structure(card) == structure(harmless)
    assert card.metadata == harmless.metadata | terms(text)
    assert all(link.startswith(("./", "#recipe", "https://huggingface.co/")) for link in card.links)
    assert printable(text) in [token.content for token in card.inline if token.type == "code_inline"]
    for comment in (token.content for token in card.blocks if token.type == "html_block"):
        assert comment.count("<") == comment.count(">") == 1 and comment.count("--") == 2

    path = f"./_x_/{folder}" if on_hub else "."
    if on_hub:
        wanted = f"{folder}/{printable(text)}.gguf" if own_file else f"--include={folder}/*"
        assert shell_words(card.commands[0]) == ["hf", "download", "me/_x_", "--local-dir", "_x_", wanted]
    if own_file:
        assert shell_words(card.commands[-1]) == ["llama-server", "--model", f"{path}/{printable(text)}.gguf"]
    else:
        assert shell_words(card.commands[-1]) == ["vllm", "serve", path]
        _, assignment = ast.parse(card.commands[-2]).body
        assert [argument.value for argument in assignment.value.args] == [path]
