import contextlib
import dataclasses
import json
import logging
import os

import huggingface_hub
import pytest
import yaml
from huggingface_hub import constants
from safetensors.torch import save, save_file

from lazyckpt import Checkpoint, JobError, RefusedError
from lazyckpt.cli import main
from lazyckpt.storage import scratch
from lazyckpt.storage.hub import library, uploads
from lazyckpt.storage.hub.card import with_base_model
from lazyckpt.storage.remote import ordering
from lazyckpt.storage.source import MemorySource
from tests.storage.hub.checks import SHARD, assert_as_local, convert, uploaded_bytes
from tests.storage.hub.loopback import READ_TOKEN, SIGNATURE, TOKEN, XET_TOKEN
from tests.support import (
    assert_same_bits,
    computed,
    load_model,
    logits,
    read_files,
    read_tensors,
    weights,
    write_checkpoint,
)

OLD = {"model.safetensors": b"old weights", "config.json": b"{}", "NOTES.md": b"mine"}


def test_hub_to_hub_gives_the_bytes_of_a_local_run(hub, source, transfer, tmp_path):
    hub.part_size = 250_000
    report = convert("hf://me/out", commit_message="To FP8")
    assert_as_local(hub.files("me/out"), source, tmp_path / "local")
    assert hub.repos["me/out"].private and hub.repos["me/out"].messages[1:] == ["To FP8"]
    assert bool(hub.seen("put_xorb")) == (transfer == "xet") != bool(hub.seen("put_part"))
    assert (report.destination, report.plan.disk_bytes == 0) == ("hf://me/out", transfer == "xet")
    assert not read_files(scratch.scratch_root())
    assert main(["verify", "hf://me/out"]) == 0


def test_transformers_loads_the_result_from_the_hub(hub, source, tmp_path):
    convert("hf://me/out", private=False)
    convert(tmp_path / "local", source)
    assert not hub.repos["me/out"].private
    found = logits(load_model("me/out", cache_dir=tmp_path / "cache"))
    assert_same_bits(found, logits(load_model(tmp_path / "local")))


def test_a_copied_card_keeps_its_licence_and_gains_its_base(hub, source):
    Checkpoint.open("org/model").save("hf://me/out")
    _, front, text = hub.files("me/out")["README.md"].decode().split("---\n")
    assert (yaml.safe_load(front), text) == ({"license": "apache-2.0", "base_model": "org/model"}, "# Modèle\n")


@pytest.mark.parametrize(
    ("card", "expected"),
    [
        (None, b"---\nbase_model: a/b\n---\n"),
        (b"Text\n---\nmore", b"---\nbase_model: a/b\n---\nText\n---\nmore"),
        (b"---\n---\nText", b"---\nbase_model: a/b\n---\nText"),
        (b"\xef\xbb\xbf---\r\na: b\r\n---\r\nText", b"\xef\xbb\xbf---\r\na: b\r\nbase_model: a/b\r\n---\r\nText"),
        (b"---\n[broken\n---\nText", b"---\n[broken\n---\nText"),
    ],
)
def test_odd_cards(card, expected):
    result = with_base_model(card and MemorySource(card), "a/b")
    assert result.read(0, result.size) == expected


KEPT = "# Legal: keep\nlanguage:\n- no\nversion: 1.10  # ünï\nid: 0123\ntime: 12:30\nx: &x [*x]\ny:\n  base_model: z\n"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (KEPT, f"{KEPT}base_model: a/b\n"),
        (f"base_model: old  # why\n{KEPT}", f"base_model: a/b  # why\n{KEPT}"),
        (f"base_model:\n- one\n- two\n\n{KEPT}", f"base_model: a/b\n\n{KEPT}"),
        (f"'base_model': [one,\n  two]\nbase_model_relation: merge\n{KEPT}", f"base_model: a/b\n{KEPT}"),
        (f"{KEPT}base_model_relation: merge\n", f"{KEPT}base_model: a/b\n"),
        (f"base_model: >\n  old\n\n{KEPT}", f"base_model: a/b\n\n{KEPT}"),
        (f"base_model:\n{KEPT}", f"base_model: a/b\n{KEPT}"),
        ("a: &a old\nbase_model: *a\n", "a: &a old\nbase_model: a/b\n"),
        ("base_model: &a old\nb: *a\n", "base_model: &a old\nb: *a\n"),
        ("  a: no\n", "  a: no\n  base_model: a/b\n"),
        ("# only this\n", "# only this\nbase_model: a/b\n"),
        ("{}\n", "{base_model: a/b}\n"),
        ('{"base_model_relation": "merge", "a": no}\n', '{base_model: a/b,  "a": no}\n'),
    ],
)
def test_only_the_lines_about_the_base_model_change(before, after):
    result = with_base_model(MemorySource(f"---\n{before}---\nText".encode()), "a/b")
    assert result.read(0, result.size).decode() == f"---\n{after}---\nText"


def test_a_model_is_replaced_only_when_asked_and_leaves_nothing_stale(hub, source, tmp_path):
    stale = {"pytorch_model.bin": b"1", "additional_chat_templates/a.jinja": b"2", "hf_quant_config.json": b"{}"}
    stale |= dict.fromkeys(["tokenizer.json", "generation_config.json", "chat_template.jinja", "merges.txt"], b"{}")
    head = hub.add("me/out", OLD | stale | {".gitignore": b"*.json\n*.safetensors"})
    with pytest.raises(RefusedError, match=r"already holds a model.*overwrite"):
        convert("hf://me/out")
    assert hub.repos["me/out"].branches["main"] == head and not uploaded_bytes(hub)
    convert("hf://me/out", overwrite=True)
    files = hub.files("me/out")
    assert files.pop("NOTES.md") == b"mine" and files.pop(".gitignore") and len(hub.seen("commit")) == 1
    assert_as_local(files, source, tmp_path / "local")


def test_a_new_branch_a_subfolder_and_a_pull_request(hub, source, transfer, tmp_path):
    hub.add("me/out", OLD)
    convert("hf://me/out@fp8")
    convert("hf://me/out/small")
    report = convert("hf://org/model", create_pr=True, overwrite=True)
    assert report.destination == f"{hub.url}/org/model/discussions/1"
    assert hub.files("org/model") == read_files(source)
    main_files, branch_files = hub.files("me/out"), hub.files("me/out", "fp8")
    assert main_files.items() >= OLD.items() and branch_files.pop("NOTES.md")
    inner = {path.removeprefix("small/"): data for path, data in main_files.items() if path not in OLD}
    for number, files in enumerate([inner, branch_files, hub.files("org/model", "refs/pr/1")]):
        assert_as_local(files, source, tmp_path / f"local{number}")


@pytest.mark.parametrize(
    ("destination", "options", "message"),
    [
        ("hf://me/new", {"token": False}, "needs a token"),
        ("hf://me/new", {"token": READ_TOKEN}, "read-only"),
        ("hf://me/empty", {"token": READ_TOKEN}, "may not write"),
        ("hf://me/empty", {"token": "wrong"}, "rejected the token"),
        ("hf://them/new", {}, "only under me"),
        ("hf://org/model@other", {}, "may not write.*create_pr"),
        ("hf://me/empty@v1", {}, "tag or a commit"),
        ("hf://me/empty@absent", {"create_pr": True}, "no such branch"),
        ("hf://me/empty", {"commit_message": " "}, "commit_message"),
        ("hf://me", {}, "Expected a Hub address"),
        ("hf://me/new", {"max_memory": "16MiB"}, "needs at least"),
    ],
)
def test_refusals_come_before_any_work(hub, source, destination, options, message):
    hub.repos["me/empty"].tags["v1"] = hub.add("me/empty", {})
    checkpoint = Checkpoint.open("org/model")
    hub.requests.clear()
    with pytest.raises(RefusedError, match=message):
        checkpoint.save(destination, **options)
    assert not hub.seen("download", "create_repo", "preupload", "commit")


def test_the_source_a_bad_card_and_offline_mode_are_refused(hub, source, monkeypatch):
    hub.add("me/model", source)
    with pytest.raises(RefusedError, match="is an input"):
        convert("hf://me/model", "me/model", overwrite=True)
    (source / "README.md").write_text("---\nlicense: not-a-licence\n---\n")
    with pytest.raises(RefusedError, match=r"README\.md.*license"):
        convert("hf://me/out", source)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(RefusedError, match="Offline"):
        convert("hf://me/out", source)
    assert "me/out" not in hub.repos


@pytest.mark.parametrize("same_region", [True, False])
def test_unchanged_files_are_copied_on_the_server_where_it_can(hub, source, same_region):
    projector = os.urandom(3_000_000)
    hub.add("org/model", read_files(source) | {"mm_projector.bin": projector})
    hub.copies_between_repos = same_region
    convert("hf://me/out")
    assert hub.files("me/out")["mm_projector.bin"] == projector
    blob = hub.repos["me/out"].commits[hub.repos["me/out"].branches["main"]]["mm_projector.bin"]
    assert any(blob.sha256 in request.path for request in hub.seen("download", "put_part")) != same_region


@pytest.mark.parametrize("xet", ["off", "moved"])
def test_twenty_shards_pass_through_a_spool_of_two(hub, tmp_path, monkeypatch, xet):
    shards = [{f"t{number}": weights(500, 1000, seed=number)} for number in range(20)]
    hub.add("org/twenty", write_checkpoint(tmp_path / "twenty", shards))
    if xet == "moved":
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
        monkeypatch.setattr(uploads, "UPLOADED", {"_a_field_that_is_gone": True})
    files, most, make = [], [0], scratch.scratch_file

    def counted():
        files.append(make())
        most.append(sum(not file.closed for file in files))
        return files[-1]

    monkeypatch.setattr(scratch, "scratch_file", counted)
    monkeypatch.setattr(scratch, "free_bytes", lambda: 3_000_000)
    report = Checkpoint.open("org/twenty").save("hf://me/out", max_shard_size="1.1MB")
    assert (len(files), max(most)) == (20, 2) and report.plan.disk_bytes < 2_100_000
    assert_same_bits(computed(Checkpoint.open("me/out")), read_tensors(tmp_path / "twenty"))
    with pytest.raises(RefusedError, match="Lower max_shard_size"):
        Checkpoint.open("org/twenty").save("hf://me/other")


def test_the_library_still_has_the_hooks_that_streaming_needs(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    assert uploads.UPLOADED.keys() <= {field.name for field in dataclasses.fields(huggingface_hub.CommitOperationAdd)}
    assert uploads.can_stream()


@pytest.mark.parametrize(
    ("route", "fault"),
    [("commit", 500), ("commit", 429), ("commit", "lost"), ("commit", "stall"), ("create_repo", "lost"),
     ("put_part", 403), ("put_part", "reset"), ("put_part", "stall"), ("preupload", 503)],
)  # fmt: skip
def test_passing_faults_end_in_one_commit(hub, source, tmp_path, monkeypatch, route, fault):
    monkeypatch.setattr(library, "SILENCE_SECONDS", 2 if fault == "stall" else 60)
    hub.fail(route, fault)
    convert("hf://me/out")
    assert len(hub.repos["me/out"].commits) == 2
    assert_as_local(hub.files("me/out"), source, tmp_path / "local")


@pytest.mark.parametrize("transfer", ["xet"], indirect=True)
@pytest.mark.parametrize("fault", [503, "reset", "lost"])
def test_xet_survives_passing_faults(hub, source, transfer, tmp_path, fault):
    hub.fail("put_xorb", fault, after=1)
    convert("hf://me/out")
    assert_as_local(hub.files("me/out"), source, tmp_path / "local")


def test_a_failed_upload_leaves_the_branch_alone_and_resumes(hub, source, transfer, tmp_path):
    hub.add("me/out", OLD)
    hub.fail("put_xorb" if transfer == "xet" else "put_part", 400, after=3, times=1000)
    with pytest.raises(JobError, match=r"hf://me/out/.*400"):
        convert("hf://me/out", overwrite=True)
    assert hub.files("me/out") == OLD
    hub.mend()
    assert convert("hf://me/out", overwrite=True).resumed_files
    assert_as_local({k: v for k, v in hub.files("me/out").items() if k != "NOTES.md"}, source, tmp_path / "local")


def test_a_target_that_moves_is_not_overwritten(hub, source, transfer):
    hub.add("me/out", {})
    hub.fail("commit", lambda: hub.add("me/out", OLD) and None)
    with pytest.raises(JobError, match="changed while this job ran"):
        convert("hf://me/out")
    with pytest.raises(RefusedError, match="already holds a model"):
        convert("hf://me/out")
    assert hub.files("me/out") == OLD
    sent = uploaded_bytes(hub)
    convert("hf://me/out", overwrite=True)
    assert uploaded_bytes(hub) == sent and "model.safetensors" not in hub.files("me/out")


def test_uploads_dropped_before_the_commit_are_sent_again(hub, source, transfer, tmp_path):
    hub.fail("commit", lambda: hub.repos["me/out"].drop_uncommitted(2))
    with pytest.raises(JobError, match="no longer has"):
        convert("hf://me/out@fp8")
    assert list(hub.repos["me/out"].branches) == ["main"]
    report = convert("hf://me/out@fp8")
    assert 0 < len(report.resumed_files) < len(report.plan.files)
    assert_as_local(hub.files("me/out", "fp8"), source, tmp_path / "local")


def test_an_unconfirmed_pull_request_is_not_opened_twice(hub, source):
    hub.fail("commit", "lost")
    assert convert("hf://me/out", create_pr=True).destination == f"{hub.url}/me/out/discussions/1"
    assert len(hub.seen("commit")) == 1


def test_another_recipe_reuses_nothing(hub, source):
    hub.fail("commit", 422)
    with pytest.raises(JobError, match="HTTP 422"):
        convert("hf://me/out")
    checkpoint = Checkpoint.open("org/model").quantize("fp8", exclude="*.0.mlp.up_proj")
    assert not checkpoint.save("hf://me/out", max_shard_size=SHARD).resumed_files


def test_secrets_reach_no_log_journal_output_or_other_host(hub, source, transfer, tmp_path, caplog, capfd, monkeypatch):
    caplog.set_level(logging.DEBUG)
    caplog.set_level(logging.DEBUG, "huggingface_hub")
    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "propagate", True)
    for route in ("download", "put_part", "put_xorb"):
        hub.fail(route, 503)
    hub.fail("put_xorb" if transfer == "xet" else "put_part", 400, after=3, times=1000)
    with pytest.raises(JobError) as failure:
        convert("hf://me/out", token=TOKEN)
    texts = [str(failure.getrepr(style="native")).encode(), *read_files(tmp_path / "home").values()]
    assert any(b'"sha256"' in text for text in texts)
    hub.mend()
    report = convert("hf://me/out", token=TOKEN)
    texts += [*hub.files("me/out").values(), f"{report.to_dict()}{caplog.text}{capfd.readouterr()}".encode()]
    for secret in (TOKEN, XET_TOKEN, SIGNATURE):
        assert not any(secret.encode() in text for text in texts), secret
    assert not any(TOKEN in str(request.headers) for request in hub.requests if request.host == "localhost")


@pytest.mark.parametrize("transfer", ["xet"], indirect=True)
@pytest.mark.parametrize("format", ["nvfp4", "nf4", "int4"])
def test_parts_far_from_their_place_pass_through_a_small_window(hub, source, transfer, tmp_path, monkeypatch, format):
    for name, value in {"RING": 20_000, "ASIDE": 2_000, "PIECE": 9_000}.items():
        monkeypatch.setattr(ordering, name, value)
    monkeypatch.setattr("lazyckpt.engine.budget._USUAL_CHUNK", 100_000)
    checkpoint = Checkpoint.open("org/model").quantize(format)
    checkpoint.save("hf://me/out", threads=5)
    checkpoint.save(tmp_path / "local")
    assert hub.files("me/out")["model.safetensors"] == (tmp_path / "local" / "model.safetensors").read_bytes()


def test_an_adapter_that_the_job_reads_is_not_replaced(hub, source, tmp_path):
    module = "base_model.model.model.layers.0.self_attn.q_proj"
    factors = {f"{module}.lora_A.weight": weights(2, 256), f"{module}.lora_B.weight": weights(256, 2)}
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["layers.0.self_attn.q_proj"]}
    hub.add(
        "me/adapter", {"adapter_model.safetensors": save(factors), "adapter_config.json": json.dumps(config).encode()}
    )
    with pytest.raises(RefusedError, match="is an input"):
        Checkpoint.open("org/model").lora_merge("me/adapter").save("hf://me/adapter", overwrite=True)


def test_an_upload_starts_before_the_download_ends(hub, tmp_path, transfer):
    shards = [{f"t{number}": weights(500, 1000, seed=number)} for number in range(12)]
    hub.add("org/twelve", write_checkpoint(tmp_path / "twelve", shards))
    hub.latency = 0.02
    Checkpoint.open("org/twelve").cast("float32").save("hf://me/out", max_shard_size="2.1MB", threads=2)
    assert hub.seen("put_part", "put_xorb")[0].time < hub.seen("download")[-1].time


def test_a_source_that_moved_between_two_runs_reuses_nothing(hub, source, tmp_path):
    from tests.storage.hub.checks import assert_as_local, convert

    hub.fail("commit", 422)
    with pytest.raises(JobError, match="HTTP 422"):
        convert("hf://me/out")
    for file in source.glob("*.safetensors"):
        save_file({name: -tensor for name, tensor in read_tensors(file).items()}, file, {"format": "pt"})
    hub.add("org/model", source)
    assert not convert("hf://me/out").resumed_files
    assert_as_local(hub.files("me/out"), source, tmp_path / "local")


@pytest.mark.parametrize(
    "front",
    [b"- a", b"text", b"a: \xff", b"a: " + b"[" * 5000, b"a: 2026-13-45", b"? [a]\n: b", b"a: !!int x", b"1: 2\nb: 3"],
    ids=lambda front: repr(front[:16]),
)
def test_a_damaged_card_is_kept_or_refused(front):
    from lazyckpt.storage.hub.card import with_base_model
    from lazyckpt.storage.source import MemorySource

    with contextlib.suppress(RefusedError):
        result = with_base_model(MemorySource(b"---\n" + front + b"\n---\nText"), "a/b")
        assert result.read(0, result.size).endswith(b"Text")
