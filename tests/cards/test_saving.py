"""The card that a save writes."""

import json
import shlex
import subprocess
import sys

import pytest
from huggingface_hub import snapshot_download
from safetensors.torch import save_file

from lazyckpt import Checkpoint, RefusedError, verify_checksums
from lazyckpt.cli import main
from tests.cards.reading import ReadCard
from tests.containers.gguf.models import write_llama
from tests.storage.hub.conftest import hub, transfer  # noqa: F401
from tests.storage.hub.repos import Blob
from tests.support import read_files, weights

METADATA = """\
license: other
license_name: acme-1
license_link: LICENSE
language:
- no
- en
pipeline_tag: text-generation
library_name: transformers
base_model: org/older
base_model_relation: finetune
tags: [bf16, not-for-all-audiences]
extra_gated_prompt: |
  Agree first.
  ---
  © Acme
extra_gated_eu_disallowed: true
extra_gated_fields:
  Commercial: {type: select, options: [Yes, No]}
model-index:
- name: model
  results:
  - task: {type: text-generation}
    dataset: {name: MMLU, type: mmlu}
    metrics: [{type: accuracy, value: 0.61}]
"""
TEXT = "# Acme\n\nThis is the bf16 model. Built with Acme, © 2025.\n"
SOURCE_CARD = f"---\n{METADATA}---\n{TEXT}"
INHERITED = {
    "license": "other",
    "license_name": "acme-1",
    "license_link": "LICENSE",
    "language": ["no", "en"],
    "pipeline_tag": "text-generation",
    "extra_gated_prompt": "Agree first.\n---\n© Acme\n",
    "extra_gated_eu_disallowed": True,
    "extra_gated_fields": {"Commercial": {"type": "select", "options": ["Yes", "No"]}},
}


@pytest.fixture(scope="module")
def model_files(tmp_path_factory):
    folder = write_llama(tmp_path_factory.mktemp("cards") / "model", layers=1)
    return read_files(folder) | {"README.md": SOURCE_CARD.encode(), "LICENSE": b"Acme's terms."}


@pytest.fixture
def local(model_files, tmp_path):
    (tmp_path / "secret-folder").mkdir()
    for path, data in model_files.items():
        (tmp_path / "secret-folder" / path).write_bytes(data)
    return tmp_path / "secret-folder"


@pytest.fixture
def model(hub, model_files):
    hub.add("org/model", model_files)
    return Checkpoint.open("org/model")


def card_in(folder):
    return ReadCard((folder / "README.md").read_bytes())


def card_on(hub, repo):
    return ReadCard(hub.files(repo)["README.md"])


def test_a_quantized_model_has_the_sources_terms_and_nothing_else_of_its_card(hub, model):
    report = model.quantize("mlx").save("hf://me/out")
    card = card_on(hub, "me/out")
    assert card.metadata == INHERITED | {
        "base_model": "org/model",
        "base_model_relation": "quantized",
        "library_name": "mlx",
        "tags": ["mlx", "not-for-all-audiences", "lazyckpt"],
    }
    assert "bf16" not in card.text and "MMLU" not in card.text
    assert f"https://huggingface.co/org/model/blob/{hub.repos['org/model'].branches['main']}/README.md" in card.links
    row = card.table["mlx"]
    assert float(row["Size"].removesuffix(" kB")) == round(len(hub.files("me/out")["model.safetensors"]) / 1000)
    assert float(row["Bits a weight"]) == round(report.plan.bits_per_weight, 2) and "KL" not in row
    assert card.commands == ["mlx_lm.generate --model me/out --prompt Hello"]
    assert 'quantize(format="mlx", bits=4' in card.text


def test_the_cards_code_loads_the_model(local, tmp_path, monkeypatch):
    Checkpoint.open(local).quantize("fp8").save(tmp_path / "out")
    card, scope = card_in(tmp_path / "out"), {}
    monkeypatch.chdir(tmp_path / "out")
    exec(card.commands[0], scope)
    assert scope["model"].config.num_hidden_layers == 1 and card.commands[1] == "vllm serve ."
    assert card.metadata["library_name"] == "transformers" and "compressed-tensors" in card.metadata["tags"]


def test_without_a_hub_id_the_sources_text_is_kept_under_its_own_heading(local, tmp_path):
    for name in ("one", "two"):
        Checkpoint.open(local).quantize("fp8").save(tmp_path / name)
    assert read_files(tmp_path / "one") == read_files(tmp_path / "two")
    card = card_in(tmp_path / "one")
    assert INHERITED.items() <= card.metadata.items() and not card.metadata.keys() & {"base_model", "model-index"}
    ours, theirs = card.text.split("## The source's card\n")
    assert theirs.endswith(TEXT) and "bf16" not in ours and "secret-folder" not in card.text


@pytest.mark.parametrize(
    "data",
    [
        SOURCE_CARD.encode("utf-8-sig"),
        SOURCE_CARD.encode("utf-16"),
        SOURCE_CARD.replace("\n", "\r\n").encode(),
        SOURCE_CARD.replace("\n", "\r").encode(),
        f"\n{SOURCE_CARD}\n\n".encode(),
    ],
    ids=["mark", "utf-16", "crlf", "cr", "blank lines"],
)
def test_a_source_card_saved_another_way_gives_the_same_card(local, tmp_path, data):
    Checkpoint.open(local).cast("float16").save(tmp_path / "expected")
    (local / "README.md").write_bytes(data)
    Checkpoint.open(local).cast("float16").save(tmp_path / "found")
    assert read_files(tmp_path / "found") == read_files(tmp_path / "expected")


@pytest.mark.parametrize("bad", ["license: [mit", "license: mit\nlicense: gpl", "- mit", "license: &a [*a, mit]"])
def test_metadata_that_cannot_be_read_is_quoted_and_reported(local, tmp_path, bad):
    (local / "README.md").write_text(f"---\n{bad}\n---\nText")
    report = Checkpoint.open(local).cast("float16").save(tmp_path / "out")
    card = card_in(tmp_path / "out")
    assert "license" not in card.metadata and bad in card.commands
    assert any("states no licence" in note for note in report.plan.notes)


def test_a_plain_copy_keeps_the_card_and_so_does_asking_for_it(local, tmp_path):
    Checkpoint.open(local).save(tmp_path / "resharded", max_shard_size="300kB")
    Checkpoint.open(local).quantize("fp8").save(tmp_path / "asked", copy="README.md")
    assert {(tmp_path / name / "README.md").read_bytes() for name in ("resharded", "asked")} == {SOURCE_CARD.encode()}


def write_adapter(folder):
    folder.mkdir()
    module = "base_model.model.model.layers.0.self_attn.q_proj"
    factors = {f"{module}.lora_A.weight": weights(4, 256, scale=1), f"{module}.lora_B.weight": weights(256, 4, scale=1)}
    save_file(factors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": ["q_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return folder


def test_bases_and_relations_follow_the_recipe(hub, model, model_files, local, tmp_path):
    hub.add("org/other", model_files)
    hub.add("org/adapter", write_adapter(tmp_path / "adapter"))
    tuned = model.lora_merge("org/adapter")
    jobs = {
        "merged": (model.merge("org/other", local).quantize("fp8"), ["org/model", "org/other"], "merge"),
        "tuned": (tuned.quantize("fp8"), "org/model", "finetune"),
        "extracted": (tuned.extract_lora("org/other", rank=4), "org/other", "adapter"),
        "cast": (model.cast("float16"), "org/model", None),
        "decoded": (model.quantize("fp8").dequantize(), "org/model", None),
        "deeper": (model.keep_layers([0, 0]).quantize("fp8"), "org/model", None),
        "lora/a.gguf": (Checkpoint.open("org/adapter", like="org/model"), "org/model", "adapter"),
    }
    for name, (job, bases, relation) in jobs.items():
        job.save(f"hf://me/{name}")
        card = card_on(hub, f"me/{name.partition('/')[0]}")
        assert (card.metadata["base_model"], card.metadata.get("base_model_relation")) == (bases, relation), name
        assert "secret-folder" not in card.text
    assert "https://huggingface.co/org/adapter" in card_on(hub, "me/tuned").links
    assert card_on(hub, "me/extracted").metadata["library_name"] == "peft"
    assert "--lora" in card_on(hub, "me/lora").commands[-1]


@pytest.mark.parametrize("destination", ["me/out", "me/out/m.gguf"])
def test_a_public_card_names_no_private_repo(hub, model_files, tmp_path, destination):
    hub.add("me/hidden-base", model_files, private=True)
    hub.add("me/hidden-adapter", write_adapter(tmp_path / "adapter"), private=True)
    Checkpoint.open("me/hidden-base").lora_merge("me/hidden-adapter").save(f"hf://{destination}", private=False)
    assert b"hidden" not in hub.files("me/out")["README.md"]
    card = card_on(hub, "me/out")
    assert card.text.endswith(TEXT) and "base_model" not in card.metadata


def test_editing_the_card_leaves_the_output_intact(local, tmp_path):
    job, out = Checkpoint.open(local).quantize("fp8"), tmp_path / "out"
    job.save(out)
    assert "README.md" in verify_checksums(out).checked
    with (out / "README.md").open("a") as card:
        card.write("My own words.")
    audit = verify_checksums(out)
    assert audit.ok and audit.unlisted == ["README.md"]
    assert job.save(out).resumed_files and card_in(out).text.endswith("My own words.")


def test_the_first_gguf_brings_a_card_and_the_licence_and_later_ones_join_it(hub, model):
    model.quantize("q8_0").save("hf://me/out/q8.gguf")
    assert hub.files("me/out")["LICENSE"] == b"Acme's terms." and len(hub.seen("commit")) == 1
    card = card_on(hub, "me/out")
    assert INHERITED.items() <= card.metadata.items() and card.metadata["library_name"] == "gguf"
    assert [shlex.split(command) for command in card.commands] == [
        ["hf", "download", "me/out", "--local-dir", "out", "q8.gguf"],
        ["llama-server", "--model", "./out/q8.gguf"],
    ]
    model.quantize("q4_0").save("hf://me/out/q4.gguf")
    model.quantize("q8_0").save("hf://me/out/q8.gguf")
    assert list(card_on(hub, "me/out").table) == ["q4_0", "q8_0"] and len(hub.seen("commit")) == 2
    model.quantize("q4_1").save("hf://me/out/q4.gguf", overwrite=True)
    assert list(card_on(hub, "me/out").table) == ["q4_1", "q8_0"]


def test_a_gguf_leaves_an_edited_card_and_that_of_another_model(hub, model, model_files):
    hub.add("org/other", model_files)
    model.quantize("q8_0").save("hf://me/out/a.gguf")
    first = hub.files("me/out")["README.md"]
    Checkpoint.open("org/other").quantize("q8_0").save("hf://me/out/b.gguf")
    assert hub.files("me/out")["README.md"] == first
    hub.add("me/out", hub.files("me/out") | {"README.md": first + b"Mine."})
    model.quantize("q4_0").save("hf://me/out/a.gguf", overwrite=True)
    assert hub.files("me/out")["README.md"] == first + b"Mine."


def with_terms(files, licence, text):
    return files | {"README.md": f"---\nlicense: {licence}\n---\n".encode(), "LICENSE": text}


def test_ggufs_that_another_model_overwrites_one_by_one_always_have_a_true_card(hub, model, model_files):
    hub.add("org/other", with_terms(model_files, "mit\nlicense_link: LICENSE", b"Other terms."))
    for name in ("q4_0", "q8_0"):
        model.quantize(name).save(f"hf://me/out/{name}.gguf")
    Checkpoint.open("org/other").quantize("q4_1").save("hf://me/out/q4_0.gguf", overwrite=True)
    card = card_on(hub, "me/out")
    assert (card.metadata["base_model"], card.metadata["license"], list(card.table)) == ("org/other", "mit", ["q4_1"])
    assert "does not describe `q8_0.gguf`" in card.text
    linked = card.metadata["license_link"]
    assert (hub.files("me/out")[linked], hub.files("me/out")["LICENSE"]) == (b"Other terms.", b"Acme's terms.")
    assert f"./{linked}" in card.links and "./LICENSE" not in card.links

    Checkpoint.open("org/other").quantize("q8_0").save("hf://me/out/q8_0.gguf", overwrite=True)
    card = card_on(hub, "me/out")
    assert list(card.table) == ["q4_1", "q8_0"] and "does not describe" not in card.text


@pytest.mark.parametrize("destination", ["me/out", "me/out/m.gguf"])
def test_a_merge_has_every_inputs_terms_and_no_single_licence_if_they_differ(hub, model_files, tmp_path, destination):
    hub.add("org/model", with_terms(model_files, "mit", b"Free."))
    hub.add("org/alike", with_terms(model_files, "mit", b"Free."))
    hub.add("me/hidden", with_terms(model_files, "cc-by-nc-4.0\ntags: [not-for-all-audiences]", b"Not."), private=True)
    hub.add("org/adapter", with_terms(read_files(write_adapter(tmp_path / "adapter")), "apache-2.0", b"Apache."))
    model = Checkpoint.open("org/model")

    def card_and_licences(job):
        hub.repos.pop("me/out", None)
        job.save(f"hf://{destination}", private=False)
        card = card_on(hub, "me/out")
        licences = {path: data for path, data in hub.files("me/out").items() if "LICENSE" in path}
        assert {f"./{path}" for path in licences} <= set(card.links)
        return card, sorted(licences.values())

    card, licences = card_and_licences(model.merge("org/alike").lora_merge(tmp_path / "adapter"))
    assert (card.metadata["license"], licences) == ("mit", [b"Free."])
    assert "One other input has no card that states its licence." in card.text
    card, licences = card_and_licences(model.merge("me/hidden", model.lora_merge("org/adapter")))
    assert "license" not in card.metadata and licences == [b"Apache.", b"Free.", b"Not."]
    assert all(f"licence as `{name}`" in card.text for name in ("mit", "cc-by-nc-4.0", "apache-2.0"))
    assert "hidden" not in card.text and "not-for-all-audiences" in card.metadata["tags"]


def test_the_card_of_a_local_merge_is_in_plain_words_and_cuts_no_value(local, tmp_path):
    model = Checkpoint.open(local)
    tuned = model.lora_merge(write_adapter(tmp_path / "adapter"))
    patterns = [f"*.layers.0.self_attn.q_proj{'*' * count}" for count in range(1, 12)]
    model.merge(model, tuned).quantize("fp8", exclude=patterns).save(tmp_path / "out")
    card = ReadCard((tmp_path / "out/README.md").read_bytes())
    assert "A merge of 3 local or private models, with a local or private adapter merged in." in card.text
    assert "Each of 2 other inputs gives its licence as" in card.text
    assert '"a local or private model, after lora_merge"}' in card.text
    assert f'"{patterns[0]}", ' in card.text and '*", ...]' in card.text and str(tmp_path) not in card.text
    assert any(code.startswith("# Needs: pip install compressed-tensors\n") for code in card.commands)


@pytest.mark.parametrize("is_cached", [False, True])
def test_a_gguf_from_a_subfolder_has_the_terms_of_its_repo(hub, local, tmp_path, is_cached):
    Checkpoint.open(local).save(tmp_path / "m.gguf")
    terms = {name: (local / name).read_bytes() for name in ("README.md", "LICENSE")}
    hub.add("org/ggufs", terms | {"bf16/deep/m.gguf": (tmp_path / "m.gguf").read_bytes()})
    source = f"{snapshot_download('org/ggufs') if is_cached else 'hf://org/ggufs'}/bf16/deep/m.gguf"
    Checkpoint.open(source).quantize("q8_0").save("hf://me/out/q8/m.gguf")
    card = ReadCard(hub.files("me/out")["q8/README.md"])
    assert INHERITED.items() <= card.metadata.items() and hub.files("me/out")["q8/LICENSE"] == terms["LICENSE"]
    assert f"https://huggingface.co/org/ggufs/blob/{hub.repos['org/ggufs'].branches['main']}/README.md" in card.links
    assert "https://huggingface.co/me/out/blob/main/q8/m.gguf" in card.links
    assert card.commands == ["hf download me/out --local-dir out q8/m.gguf", "llama-server --model ./out/q8/m.gguf"]


def test_a_card_that_someone_commits_while_a_gguf_is_published_stays(hub, model):
    hub.add("me/out", {})
    hub.fail("commit", lambda: hub.add("me/out", {"README.md": b"Mine."}))
    model.quantize("q8_0").save("hf://me/out/m.gguf")
    assert hub.files("me/out")["README.md"] == b"Mine." and "m.gguf" in hub.files("me/out")


def test_a_gguf_made_from_a_gguf_has_the_terms_that_lay_beside_it(hub, model):
    model.save("hf://me/full/m.gguf")
    Checkpoint.open("hf://me/full/m.gguf").quantize("q8_0").save("hf://me/out/m.gguf")
    assert (INHERITED | {"base_model": "me/full"}).items() <= card_on(hub, "me/out").metadata.items()
    Checkpoint.open("me/full").dequantize().save("hf://me/folder")
    assert "LICENSE" in hub.files("me/out").keys() & hub.files("me/folder").keys()
    assert card_on(hub, "me/folder").metadata["license_name"] == "acme-1"


def test_a_base_in_the_cards_own_repo_is_called_so(hub, model):
    model.save("hf://me/full")
    Checkpoint.open("me/full").quantize("fp8").save("hf://me/full/fp8")
    card = ReadCard(hub.files("me/full")["fp8/README.md"])
    assert "Quantized from a model in this repo." in card.text and "base_model" not in card.metadata


def test_an_imatrix_brings_no_card_and_does_not_keep_the_first_gguf_from_bringing_one(hub, model):
    model.calibrate([list(range(64))] * 2).save("hf://me/out/imatrix.gguf")
    assert "README.md" not in hub.files("me/out")
    model.quantize("q8_0").save("hf://me/out/m.gguf")
    assert list(card_on(hub, "me/out").table) == ["q8_0"]


def test_a_zarr_store_holds_the_new_card(local, tmp_path):
    Checkpoint.open(local).cast("float16").save(tmp_path / "out.zarr")
    Checkpoint.open(tmp_path / "out.zarr").save(tmp_path / "back")
    card = card_in(tmp_path / "back")
    assert 'cast(dtype="float16")' in card.text and INHERITED.items() <= card.metadata.items()


def test_a_card_that_the_hub_would_reject_stops_a_gguf_before_any_upload(hub, local):
    (local / "README.md").write_text("---\nlicense: not-a-licence\n---\n")
    with pytest.raises(RefusedError, match=r"README\.md.*license"):
        Checkpoint.open(local).save("hf://me/out/m.gguf")
    assert "me/out" not in hub.repos


def test_an_uploaded_gguf_is_verified_by_its_hash(hub, model, transfer, monkeypatch, capsys):
    monkeypatch.setattr("lazyckpt.storage.remote.hashing._PIECE", 70_001)
    model.quantize("q8_0").save("hf://me/out/m.gguf")
    assert main(["verify", "hf://me/out/m.gguf"]) == 0
    repo = hub.repos["me/out"]
    stored = repo.commits[repo.branches["main"]]["m.gguf"]
    damaged = bytearray(stored.data)
    damaged[-1000] ^= 1
    hub.add("me/out", {"m.gguf": Blob(bytes(damaged), large=True, sha256=stored.sha256)})
    assert main(["verify", "hf://me/out/m.gguf"]) == 1
    assert "m.gguf: has SHA-256" in capsys.readouterr().out


def test_writing_a_card_imports_no_http_client_and_a_copy_not_even_the_library(local, tmp_path):
    script = f"""
import sys
from lazyckpt import Checkpoint
Checkpoint.open({str(local)!r}).save({str(tmp_path / "copy")!r})
assert "huggingface_hub" not in sys.modules
Checkpoint.open({str(local)!r}).cast("float16").save({str(tmp_path / "cast")!r})
assert "huggingface_hub.repocard_data" in sys.modules and "huggingface_hub.hf_api" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
