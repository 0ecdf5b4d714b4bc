"""Leaving files and paths out never costs a model what its loader reads, and takes no data that has a like name."""

import re
import shlex
from pathlib import Path

import pytest
import torch

from lazyckpt import Checkpoint, RefusedError
from lazyckpt.cli import main
from lazyckpt.hazards import HazardError
from lazyckpt.storage import filenames
from tests.containers.support import add, saved, side_files, tar_of, tiny
from tests.support import read_config, read_files

HOME = "/home/someone/clients/run-7"

KEPT = {
    "decision-head": ["decision.json", "decision_config.json", "head.safetensors", "calibration.json"],
    "word-embeddings": ["wordembedding_config.json", "whitespacetokenizer_config.json"],
    "voices": ["voices/af_heart.pt", "voice_embedding/casual.pt"],
    "modality-adapters": ["speech-lora/adapter_config.json", "speech-lora/adapter_model.safetensors"],
    "ctc-decoder": ["alphabet.json", "language_model/5gram.bin", "language_model/unigrams.txt"],
    "licences": ["LICENSE-2.0.txt", "Llama 3.1 LICENSE.txt"],
}
LOOKALIKES = [
    *("calibration.json", "context/contract.txt", "language_model/corpus.txt", "voices/customer.wav"),
    *("license_key.txt", "optimizer.safetensors"),
]


@pytest.mark.parametrize("layout", KEPT)
def test_a_model_keeps_these(tmp_path, layout):
    assert side_files(tiny(tmp_path / "source", **dict.fromkeys(KEPT[layout], "{}"))) == set(KEPT[layout])


def test_a_users_files_of_like_names_stay_behind(tmp_path):
    assert side_files(tiny(tmp_path / "source", **dict.fromkeys(LOOKALIKES, "x"))) == set()


def test_every_config_that_transformers_names_is_known():
    import transformers

    code = "".join(path.read_text() for path in Path(transformers.__file__).parent.glob("**/configuration_*.py"))
    lines = re.findall(r"^(?:\w*CONFIG_NAME\b|\s+extra_config_files:).*", code, re.MULTILINE)
    names = {name for line in lines for name in re.findall(r'"([\w.]+\.json)"', line)}
    assert names and names - {"calibration.json"} <= set(filenames.CONFIGS)


def test_code_keeps_what_it_names_in_pieces_or_through_a_setting(tmp_path):
    code = """
VOCAB_FILES_NAMES = {"vocab_file": "tokenizer.jsonl"}
mel = load(os.path.join(root, "assets", "mel.npz"))
adapter = snapshot_download(root) + "/" + "adapters"
speakers = load(cached_file(root, config.speaker_table))
example = open("train.jsonl") if mode == "train" else None
"""
    needed = ["tokenizer.jsonl", "assets/mel.npz", "adapters/adapter_config.json", "tables/speakers.npy"]
    strays = ["train.jsonl", "assets/customers.npz", "adapters/notes.txt", "train/a.safetensors", "train.json"]
    config = {"speaker_table": "tables/speakers.npy", "train_file": "train.json"}
    source = tiny(tmp_path / "source", config, **{"modeling_a.py": code}, **dict.fromkeys(needed + strays, "{}"))
    assert side_files(source) == {"modeling_a.py", *needed}


@pytest.mark.parametrize("use", ["config.llm_path", 'getattr(config, "llm_path", None)'])
def test_a_path_that_the_models_code_reads_is_not_emptied_in_silence(tmp_path, use):
    config = {"llm_path": HOME, "_name_or_path": HOME, "output_dir": HOME}
    source = tiny(tmp_path / "source", config, **{"modeling_a.py": f"load({use}, config._name_or_path)"})
    with pytest.raises(HazardError, match="--set llm_path=") as refusal:
        Checkpoint.open(source).save(tmp_path / "out")
    assert "output_dir" not in str(refusal.value) and "_name_or_path" not in str(refusal.value)
    Checkpoint.open(source).with_config({"llm_path": "org/llm"}).save(tmp_path / "out")
    assert read_config(tmp_path / "out") == {"llm_path": "org/llm", "output_dir": ""}


def test_a_path_that_a_processor_opens_is_not_removed_in_silence(tmp_path):
    processor = {"audio_tokenizer": {"audio_tokenizer_class": "DacModel", "audio_tokenizer_name_or_path": HOME}}
    with pytest.raises(HazardError, match=r"audio_tokenizer_name_or_path in processor_config\.json"):
        Checkpoint.open(tiny(tmp_path / "source", **{"processor_config.json": processor})).explain()


def test_every_card_and_config_loses_its_paths(tmp_path):
    files = {"README_zh.md": f"From {HOME} here.", "sentence_roberta_config.json": {"tokenizer_name_or_path": HOME}}
    Checkpoint.open(tiny(tmp_path / "source", **files)).save(tmp_path / "out")
    found = read_files(tmp_path / "out")
    assert (found["README_zh.md"], found["sentence_roberta_config.json"]) == (b"From local-path here.", b"{}\n")


def test_the_remedy_for_a_folder_of_links_works_at_the_first_try(tmp_path):
    names = ["tokenizer.json", "vocab.json", "merges.txt", "generation_config.json", "my chat.jinja"]
    store = tiny(tmp_path / "store", **dict.fromkeys(names, "{}"))
    (tmp_path / "links").mkdir()
    for path in store.iterdir():
        (tmp_path / "links" / path.name).symlink_to(path)
    with pytest.raises(RefusedError) as refusal:
        Checkpoint.open(tmp_path / "links").explain()
    flags = shlex.split(re.search(r"\((--copy.*)\)", str(refusal.value))[1])
    assert main(["convert", str(tmp_path / "links"), str(tmp_path / "out"), *flags]) == 0
    assert set(names) <= read_files(tmp_path / "out").keys()


def test_a_nemo_output_says_that_it_keeps_its_paths(tmp_path):
    members = {"model_config.yaml": f"exp_dir: {HOME}\n".encode(), "model_weights.ckpt": saved({"w": torch.ones(2)})}
    source = add(tmp_path / "source", {"README.md": "card"}) / "m.nemo"
    source.write_bytes(tar_of(members))
    assert "with any local paths in them" in str(Checkpoint.open(source).save(tmp_path / "out.nemo"))


def test_copy_takes_what_a_folder_of_ranks_leaves_behind(tmp_path):
    source = add(tmp_path / "ranks", {"params.json": {"dim": 4, "n_heads": 2, "n_layers": 1}, "checklist.chk": "x"})
    for rank in range(2):
        (source / f"consolidated.0{rank}.pth").write_bytes(saved({"norm.weight": torch.ones(4)}))
    assert side_files(source, copy="*.chk") - side_files(source) == {"checklist.chk"}
