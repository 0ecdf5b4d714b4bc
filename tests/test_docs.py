"""Runs the code of each page, in order, in a folder that holds `model`, `adapter`, `gpt-oss`, and `base` with data.

`chat-model` has a tokenizer that GGUF can hold, and `multimodal` a projector.
"""

import inspect
import json
import re
import shlex
import shutil

import pytest
from safetensors.torch import save_file

import lazyckpt
from benchmarks.measure import ROOT
from lazyckpt import Checkpoint
from lazyckpt.cli import main
from lazyckpt.cli.commands import build_parser
from lazyckpt.cli.steps import STEPS
from tests.containers.gguf.models import write_llama
from tests.inference.support import TEXT, write_reader
from tests.support import llama_tensors, weights, write_checkpoint

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(<!-- not run: .*? -->\n)?```(python|sh)\n(.*?)```", re.DOTALL)


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    write_checkpoint(folder / "model", *llama_tensors(layers=8))
    write_llama(folder / "chat-model", 128, 256)
    write_reader(folder / "base")
    (folder / "held-out.txt").write_text(TEXT, "utf-8")
    (folder / "chats.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": TEXT}]}))
    (folder / "adapter").mkdir()
    module = "base_model.model.model.layers.1.self_attn.q_proj"
    factors = {
        f"{module}.lora_A.weight": weights(4, 128, scale=0.1),
        f"{module}.lora_B.weight": weights(128, 4, scale=0.1),
    }
    save_file(factors, folder / "adapter" / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": ["q_proj"]}
    (folder / "adapter" / "adapter_config.json").write_text(json.dumps(settings))
    experts = {
        f"model.layers.0.mlp.experts.{name}": weights(4, 64, width)
        for name, width in (("gate_up_proj", 128), ("down_proj", 64))
    }
    dense = write_checkpoint(tmp_path_factory.mktemp("dense"), experts, {"model_type": "gpt_oss"})
    Checkpoint.open(dense).quantize("mxfp4").save(folder / "gpt-oss")
    tensors, config = llama_tensors()
    tensors = {f"language_model.{name}": tensor for name, tensor in tensors.items()}
    tensors["multi_modal_projector.linear_1.weight"] = weights(128, 64)
    write_checkpoint(folder / "multimodal", tensors, {"model_type": "llava", "text_config": config})
    return folder


@pytest.mark.filterwarnings("ignore::lazyckpt.LazyCkptWarning")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_runs_and_links_lead_somewhere(page, inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(inputs, tmp_path / "work"))
    text, scope = page.read_text(), {}
    for not_run, language, code in BLOCK.findall(text):
        if language == "python":
            program = compile(code, page.name, "exec")
            if not not_run:
                exec(program, scope)
            continue
        for line in code.replace("\\\n", " ").splitlines():
            if line.startswith("lazyckpt "):
                arguments = shlex.split(line, comments=True)[1:]
                assert build_parser().parse_args(arguments) if not_run else main(arguments) == 0, line

    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / (target or page.name)
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_api_page_describes_everything_public():
    text = (ROOT / "docs" / "api.md").read_text()
    methods = [name for kind in (Checkpoint, lazyckpt.LazyTensor) for name in vars(kind)]
    # Each must begin a piece of code, as in `select(*patterns)`, or be a heading. A word in a sentence is no entry.
    documented = set(re.findall(r"`(?:with |Checkpoint\.|\.)?(\w+)[`(]", text) + re.findall(r"## (\w+)\n", text))
    assert [name for name in (*lazyckpt.__all__, *methods) if name[0] != "_" and name not in documented] == []


def test_the_manual_shows_each_parameter_option_and_flag():
    api, cli = ((ROOT / "docs" / page).read_text() for page in ("api.md", "cli.md"))
    code = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", api))))
    methods = [getattr(Checkpoint, name) for name in vars(Checkpoint) if name[0] != "_" and name != "config"]
    parameters = {name for method in methods for name in inspect.signature(method).parameters}
    assert parameters - code == {"self"}
    step_flags = {flag.flag for step in STEPS for flag in (step, *step.options)}
    assert step_flags - set(re.findall(r"`(--[a-z-]+)", cli)) == set()
