"""An output takes a model's own files, lists the others, and names no local path or login."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import save_file

from lazyckpt import Checkpoint, RefusedError, verify_checksums
from lazyckpt.cli import main
from lazyckpt.containers.gguf.header import read_header
from lazyckpt.containers.gguf.writer import GgufFile
from lazyckpt.model.redaction import Redactor
from lazyckpt.storage import filenames
from lazyckpt.storage.local.reading import LocalFile
from tests.containers.gguf.models import write_llama
from tests.containers.support import WRITTEN, add, saved, side_files, tar_of, tiny
from tests.support import read_config, read_files, read_tensors, write_checkpoint

STRAYS = [
    *(".env", ".gitattributes", ".ssh/config.json", "train.py", "run.sh", "train.jsonl", "train.bin", "slurm-3.out"),
    *("trainer_state.json", "all_results.json", "ds_config.json", "training_config.json", "notes.md", "loss.png"),
    *("data/README.md", "data/vocab.txt", "runs/events.out.tfevents.1", "wandb/run-1/files/config.yaml"),
    *("checkpoint-5/tokenizer.json", "checkpoint-5/config.json"),
]
HOME = "/home/someone/clients/run-7"


@pytest.mark.parametrize("scheme", ["", "local://"])
@pytest.mark.parametrize("name", ["out", "out.zarr"])
def test_what_lies_in_a_run_folder_is_left_out_and_listed(llama, tmp_path, scheme, name):
    own = {"tokenizer_config.json": "{}", "LICENSE.txt": "terms", "README.md": "card"}
    add(llama, own | dict.fromkeys(STRAYS, "confidential"))
    report = Checkpoint.open(f"{scheme}{llama}").save(tmp_path / name)
    assert report.plan.left_behind.keys() == set(STRAYS) and "--copy" in str(report)
    assert not any(b"confidential" in data for data in read_files(tmp_path / name).values())
    assert set(Checkpoint.open(tmp_path / name).describe().to_dict()["side_files"]) == own.keys()


@pytest.mark.parametrize("subfolder", ["checkpoint-5", "old/checkpoint-5", "epoch_2", "best_model"])
def test_a_runs_other_checkpoints_are_no_parts_of_its_model(llama, subfolder):
    tiny(llama / subfolder)
    assert Checkpoint.open(llama).explain().left_behind.keys() == {
        f"{subfolder}/{name}" for name in WRITTEN - {"lazyckpt.json"}
    }


def test_a_run_that_still_writes_its_logs_is_no_obstacle(llama, tmp_path):
    (llama / "latest-run").symlink_to("gone")
    os.mkfifo(llama / "pipe")
    job = Checkpoint.open(add(llama, {"train.log": "step 1"}))
    job.save(tmp_path / "out")
    add(llama, {"train.log": "step 1, step 2"})
    assert set(Checkpoint.open(llama).save(tmp_path / "out").resumed_files) == WRITTEN - {"lazyckpt.json"}


def test_copy_adds_files_by_glob_or_by_folder(llama, tmp_path):
    add(llama, dict.fromkeys(STRAYS, "x"))
    assert side_files(llama, copy="*.py") == {"train.py"}
    assert main(["convert", str(llama), str(tmp_path / "out"), "--copy", "data/", "--copy", ".env"]) == 0
    assert read_files(tmp_path / "out").keys() - WRITTEN == {"data/README.md", "data/vocab.txt", ".env"}
    assert verify_checksums(tmp_path / "out").ok
    for destination, copy, message in [
        ("a", "*.txy", "matches no file"),
        ("a", [3], "expected a pattern"),
        ("a.safetensors", "*.py", "one file"),
    ]:
        with pytest.raises(RefusedError, match=message):
            Checkpoint.open(llama).save(tmp_path / destination, copy=copy)


def test_the_base_of_like_brings_only_its_own_files(llama, tmp_path):
    run = add(write_checkpoint(tmp_path / "run", read_tensors(llama)), {"train.py": "x"})
    add(llama, {"tokenizer.model": "x", ".env": "x"})
    plan = Checkpoint.open(run, like=llama).explain()
    assert plan.files.keys() - WRITTEN == {"tokenizer.model"} and {".env", "train.py"} <= plan.left_behind.keys()


def test_every_file_that_a_tokenizer_of_transformers_reads_is_known(tmp_path):
    import transformers

    code = "".join(path.read_text() for path in Path(transformers.__file__).parent.glob("models/*/tokenization_*.py"))
    tables = re.findall(r"^VOCAB_FILES_NAMES = (\{.*?\})", code, re.DOTALL | re.MULTILINE)
    names = {name for table in tables for name in re.findall(r': "([^"]+)"', table)}
    assert len(names) > 20 and names <= {*filenames.CONFIGS, *filenames.OTHER_SIDE_FILES}


LAYOUTS = {
    "mistral": dict.fromkeys(["params.json", "tekken.json", "tokenizer.model.v7", "SYSTEM_PROMPT.txt"], "{}"),
    "templates": dict.fromkeys(["additional_chat_templates/tools.jinja", "qformer_tokenizer/vocab.txt"], "x"),
    "licences": dict.fromkeys(["LICENSE", "MODEL_LICENSE.md", "Notice.txt", "USE_POLICY.md", "README_zh.md"], "x"),
    "additions": dict.fromkeys(["value_head.safetensors", "mm_projector.bin", "sparse_linear.pt"], "x"),
    "sentence-transformers": {
        "modules.json": [{"path": "", "type": "custom_st.Transformer"}, {"path": "1_Pooling", "type": "a.Pooling"}],
        "custom_st.py": "",
        "1_Pooling/config.json": {},
        "sentence_bert_config.json": {},
        "config_sentence_transformers.json": {},
    },
    "diffusers": {
        "model_index.json": {"scheduler": ["diffusers", "A"], "tokenizer_2": ["a", "B"], "guide": ["mine", "C"]},
        "scheduler/scheduler_config.json": {},
        "tokenizer_2/spiece.model": "x",
        "guide/guider_config.json": {},
        "guide/mine.py": "",
    },
    "pictures": {
        "README.md": '![a](figures/a%20b.png?raw=true) <img src="./logo.svg">\n[c]: c.jpg\n![d](<my d.gif>)',
        **dict.fromkeys(["figures/a b.png", "logo.svg", "c.jpg", "my d.gif"], "x"),
    },
    "nemo": {"model_config.yaml": "a: nemo:t.bpe\n", "t.bpe": "x", f"{'0a' * 16}_words.txt": "x"},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_model_keeps_what_its_loaders_and_its_card_need(tmp_path, layout):
    source = tiny(tmp_path / "source", **LAYOUTS[layout], **dict.fromkeys(STRAYS, "x"))
    assert side_files(source) == LAYOUTS[layout].keys()


def test_remote_code_keeps_its_imports_and_still_loads(tmp_path, monkeypatch):
    from transformers import AutoConfig, dynamic_module_utils

    code = {
        "net.py": "from transformers import PretrainedConfig\nfrom .sizes import WIDTH\n\n"
        "class Settings(PretrainedConfig):\n    model_type = 'net'\n    width = WIDTH\n    table = 'table.npy'\n",
        "sizes.py": "from .units import (\n    UNIT,\n)\nWIDTH = 3 * UNIT\nEXAMPLE = 'train.jsonl'\n",
        "units.py": "UNIT = 7\n",
        "table.npy": "x",
    }
    config = {"model_type": "net", "auto_map": {"AutoConfig": "net.Settings"}}
    source = tiny(tmp_path / "source", config, **code, **{"train.py": "import net", "train.jsonl": "x"})
    Checkpoint.open(source).save(tmp_path / "out")
    assert read_files(tmp_path / "out").keys() - WRITTEN == code.keys()
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("sys.path", [*sys.path])
    assert AutoConfig.from_pretrained(tmp_path / "out", trust_remote_code=True).width == 21


def test_a_real_model_in_the_hub_cache_keeps_every_file_unchanged(smollm):
    plan = Checkpoint.open(smollm).explain()
    expected = {path.name: path.stat().st_size for path in smollm.iterdir() if path.suffix != ".safetensors"}
    assert (smollm / "tokenizer.json").is_symlink()
    assert {path: size for path, size in plan.files.items() if path != "model.safetensors"} == expected


def test_a_nemo_keeps_its_artefacts_and_not_what_lies_beside_it(tmp_path):
    config = f"# kept\nrestore_from_path: {HOME}/base.nemo\nexp_dir: /results/mine\nwidth: ${{size}}\n"
    members = {"model_config.yaml": config.encode(), "model_weights.ckpt": saved({"w": torch.ones(2)}), "a.lm": b"x"}
    source = add(tmp_path / "source", {".env": "x", "README.md": "card"})
    (source / "m.nemo").write_bytes(tar_of(members))
    Checkpoint.open(source).save(tmp_path / "out")
    files = read_files(tmp_path / "out")
    assert files.keys() - WRITTEN == {"model_config.yaml", "a.lm", "README.md"}
    assert files["model_config.yaml"] == b"# kept\nrestore_from_path: local-path\nexp_dir: local-path\nwidth: ${size}\n"


def test_a_link_out_of_the_folder_is_followed_only_when_asked(llama, tmp_path):
    elsewhere = add(shutil.copytree(llama, tmp_path / "elsewhere"), {"text": "confidential"})
    (llama / "base").symlink_to(elsewhere)
    (llama / "README.md").symlink_to(elsewhere / "text")
    add(llama, {"terms": "ours"})
    (llama / "LICENSE").symlink_to("terms")
    plan = Checkpoint.open(llama).explain()
    assert plan.files.keys() - WRITTEN == {"LICENSE"} and "link" in plan.left_behind["README.md"]

    (llama / "tokenizer.model").symlink_to(elsewhere / "text")
    (llama / "config.json").unlink()
    (llama / "config.json").symlink_to(elsewhere / "config.json")
    with pytest.raises(RefusedError, match=r"--copy tokenizer\.model --copy config\.json"):
        Checkpoint.open(llama).cast("float16").save(tmp_path / "out")
    assert side_files(llama, copy=["tokenizer.model", "config.json"]) == {"LICENSE", "tokenizer.model"}


def test_no_local_path_or_login_reaches_a_folder(tmp_path):
    kept = {"id2label": {"0": "/Arts/Music"}, "vision_config": {"_name_or_path": "org/tower"}}
    config = {"_name_or_path": HOME, "cache_dir": f"{HOME}/cache", "mirror": "https://me:someone@host/a", **kept}
    tokens = {"additional_special_tokens": ["/a/b"], "eos_token": "</s>"}
    files = {
        "tokenizer_config.json": {"name_or_path": "./someone/x", "tokenizer_file": f"{HOME}/t.json", **tokens},
        "generation_config.json": {"use_auth_token": "someone", "top_k": 3},
        "README.md": f"---\nlicense: mit\nbase_model: {HOME}\n---\nFrom [{HOME}](https://huggingface.co/{HOME}).\n",
    }
    source = tiny(tmp_path / "source", config, **files)
    metadata = {"output_dir": "C:\\Users\\someone", "args": json.dumps({"data": HOME, "steps": 3}), "format": "pt"}
    save_file({"w": torch.ones(2)}, source / "model.safetensors", metadata)
    Checkpoint.open(source).save(tmp_path / "out")

    found = read_files(tmp_path / "out")
    assert not [path for path, data in found.items() if b"someone" in data]
    assert read_config(tmp_path / "out") == {"cache_dir": "", "mirror": "https://host/a", **kept}
    assert json.loads(found["tokenizer_config.json"]) == {"name_or_path": None, **tokens}
    assert json.loads(found["generation_config.json"]) == {"top_k": 3}
    assert yaml.safe_load(found["README.md"].split(b"---")[1]) == {"license": "mit"}
    with safe_open(tmp_path / "out" / "model.safetensors", "pt") as file:
        assert json.loads(file.metadata()["args"]) == {"data": "", "steps": 3}


@pytest.mark.parametrize(
    ("base", "expected"),
    [
        (HOME, None),
        ("outputs/run-7", None),
        ("../base", None),
        ("/home/someone/.cache/huggingface/hub/models--org--base/snapshots/0abc", "org/base"),
        ("/home/someone/.cache/huggingface/hub/models--org--base/snapshots/0abc/small", None),
        ("org/base", "org/base"),
    ],
)
def test_an_adapter_names_its_base_only_by_repo(tmp_path, base, expected):
    source = add(tmp_path / "source", {"adapter_config.json": {"base_model_name_or_path": base}})
    save_file({"w": torch.ones(2)}, source / "adapter_model.safetensors")
    Checkpoint.open(source).save(tmp_path / "out")
    assert json.loads((tmp_path / "out" / "adapter_config.json").read_text()) == {"base_model_name_or_path": expected}


def test_a_path_that_the_loader_opens_is_refused_until_the_user_sets_it(tmp_path):
    job = Checkpoint.open(tiny(tmp_path / "source", {"mm_vision_tower": HOME}))
    with pytest.raises(RefusedError, match="--set mm_vision_tower="):
        job.save(tmp_path / "out")
    job.with_config({"mm_vision_tower": HOME}).save(tmp_path / "out")
    assert [path for path, data in read_files(tmp_path / "out").items() if b"someone" in data] == ["config.json"]


def test_a_gguf_loses_the_keys_that_hold_paths(tmp_path):
    Checkpoint.open(write_llama(tmp_path / "source", layers=1)).save(tmp_path / "plain.gguf")
    header = read_header(LocalFile(tmp_path / "plain.gguf"))
    added = {"quantize.imatrix.file": f"{HOME}/i.dat", "quantize.imatrix.dataset": "someone/chats.txt"}
    file = GgufFile(
        "a", {**header.keys, **added, "quantize.imatrix.chunks_count": np.uint32(4)}, header.tensors, is_sealed=False
    )
    stored = (node.source.read(node.offset, node.nbytes) for _, node in file.placements())
    (tmp_path / "in.gguf").write_bytes(b"".join(stored))
    Checkpoint.open(tmp_path / "in.gguf").save(tmp_path / "out.gguf")
    keys = read_header(LocalFile(tmp_path / "out.gguf")).keys
    assert [key for key in keys if key.startswith("quantize.")] == ["quantize.imatrix.chunks_count"]


@pytest.mark.parametrize("damaged", ["", "3", "\udcff", "[" * 900 + "]" * 900, "---\nbase_model: [\n---\n"])
def test_a_damaged_side_file_is_copied_as_it_is(tmp_path, damaged):
    source = tiny(tmp_path / "source", **dict.fromkeys(STRAYS, "x"))
    files = dict.fromkeys(
        ["tokenizer_config.json", "modules.json", "model_index.json", "README.md", "modeling_a.py"],
        damaged.encode(errors="surrogateescape"),
    )
    for name, data in files.items():
        (source / name).write_bytes(data)
    Checkpoint.open(source).save(tmp_path / "out")
    assert files.items() <= read_files(tmp_path / "out").items()


def test_text_that_only_looks_like_a_path_or_a_secret_stays():
    config = {"classes": ["/Arts/Music"], "id2topic": {"0": "/m/01"}, "prompts": {"secret": "Find: "}}
    assert Redactor().data(config) == config
    card = r'prompt = "Q:\nWhy?\nA:\n" or "A:\\n" or "B:\t"'
    assert Redactor().text(card) == card
    assert Redactor().text(r"In C:\Users\me or D:\\me or /content/drive/me") == "In" + " or".join([" local-path"] * 3)


def test_a_url_neither_hides_a_drive_nor_starts_the_search_for_paths(monkeypatch):
    url = "See https://example.org/paper"
    assert Redactor().text(f"{url} and D:/work/ann") == f"{url} and local-path"
    monkeypatch.setattr("lazyckpt.model.redaction._PATH_IN_TEXT", None)
    assert Redactor().text(url) == url


def test_metadata_loses_paths_within_text_and_as_keys():
    metadata = {"command": f"train.py --data {HOME} -v", "counts": json.dumps({HOME: 3, "all": 3})}
    assert Redactor().metadata(metadata) == {"command": "train.py --data local-path -v", "counts": '{"all": 3}'}


KEYS = st.sampled_from(["a", "model", "_name_or_path", "vocab_file", "output_dir", "text_config"])
PATHS = st.sampled_from([HOME, "~/someone/a", "D:\\someone", "\\\\server\\someone", "file:///someone/a"])


def configs(texts):
    leaves = st.none() | st.integers() | texts
    return st.dictionaries(KEYS, st.recursive(leaves, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner)))


@given(configs(PATHS))
def test_a_path_goes_from_any_depth(config):
    assert "someone" not in json.dumps(Redactor().data(config))


@given(configs(st.text(st.characters(exclude_characters="/\\"))))
def test_a_config_without_paths_is_unchanged(config):
    assert Redactor().data(config) == config
