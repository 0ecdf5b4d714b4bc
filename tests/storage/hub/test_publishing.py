"""The branch changes once, and only the model at the destination does, however long or large the job."""

import json
import threading

import pytest
import torch

from lazyckpt import Checkpoint, JobError, RefusedError
from lazyckpt.cli import main
from lazyckpt.storage.hub import commits, pull_request
from tests.storage.hub import routes
from tests.storage.hub.checks import SHARD, assert_as_local, convert, uploaded_bytes
from tests.support import assert_same_bits, computed, read_files, write_checkpoint

OLD = {"model.safetensors": b"old weights", "config.json": b"{}", "README.md": b"old card"}
OTHERS = {
    "model-q4_k_m.gguf": b"1",
    "fp8/model.safetensors": b"2",
    "fp8/config.json": b"{}",
    "gguf/model.gguf": b"3",
    "adapter/adapter_config.json": b"{}",
}


@pytest.fixture(params=["one commit", "pull request"])
def route(request, hub, monkeypatch):
    """The route of the last step, for a job that is small or that has many files."""
    if request.param == "one commit":
        return "commit"
    monkeypatch.setattr(commits, "MOST_FILES", 3)
    hub.most_files_in_commit = 3
    return "merge"


def edit(hub, changes):
    """Someone else's commit to the output's repo."""
    with hub.lock:
        repo = hub.repos["me/out"]
        hub.add("me/out", repo.commits[repo.resolve("main")] | changes)


def watch_heads(hub, branch="main"):
    """The list of the heads that the branch gets from now on."""
    repo = hub.repos["me/out"]
    heads = []

    class Watched(dict):
        def __setitem__(self, name, commit):
            heads.extend([commit] * (name == branch))
            super().__setitem__(name, commit)

    repo.branches = Watched(repo.branches)
    return heads


def statuses(hub):
    return [pull_request.status for pull_request in hub.repos["me/out"].pull_requests.values()]


@pytest.mark.parametrize("old", [{}, OLD])
def test_other_models_in_the_repo_stay_and_need_no_overwrite(hub, source, tmp_path, route, old):
    hub.add("me/out", OTHERS | old)
    convert("hf://me/out", overwrite=bool(old))
    files = hub.files("me/out")
    assert {path: files.pop(path) for path in OTHERS} == OTHERS
    assert_as_local(files, source, tmp_path / "local")


@pytest.mark.parametrize(
    "naming",
    [{"lazyckpt.json": {"files": {"vae/model.safetensors": {}}}}, {"model_index.json": {"vae": ["diffusers", "A"]}}],
)
def test_a_subfolder_that_the_old_model_names_goes_with_it(hub, source, tmp_path, naming):
    part = {"vae/model.safetensors": b"4", "vae/config.json": b"{}"}
    hub.add("me/out", OTHERS | part | {path: json.dumps(value).encode() for path, value in naming.items()})
    with pytest.raises(RefusedError, match=r"already holds a model \(vae/model"):
        convert("hf://me/out")
    convert("hf://me/out", overwrite=True)
    files = hub.files("me/out")
    assert {path: files.pop(path) for path in OTHERS} == OTHERS
    assert_as_local(files, source, tmp_path / "local")


def test_a_subfolder_that_the_output_writes_weights_to_needs_overwrite(hub, source):
    write_checkpoint(source / "fp8", {"a": torch.ones(2)}, {})
    hub.add("me/out", OTHERS)
    with pytest.raises(RefusedError, match=r"already holds a model \(fp8/model"):
        Checkpoint.open(source).save("hf://me/out")


def test_a_thousand_shards_change_the_branch_once_in_commits_of_a_hundred(hub, tmp_path):
    tensors = {f"t{number}": torch.full([4], number) for number in range(1000)}
    hub.add("me/out", OLD)
    hub.most_files_in_commit = 100
    heads = watch_heads(hub)
    job = Checkpoint.open(write_checkpoint(tmp_path / "in", tensors, {}))
    job.save("hf://me/out", max_shard_size=1, overwrite=True, commit_message="Many")
    files = hub.files("me/out")
    assert len(heads) == 1 and statuses(hub) == ["merged"] and hub.repos["me/out"].messages[-1] == "Many"
    assert files.pop("README.md") and len(files) == 1003
    (tmp_path / "copy").mkdir()
    for path, data in files.items():
        (tmp_path / "copy" / path).write_bytes(data)
    assert_same_bits(computed(Checkpoint.open(tmp_path / "copy")), tensors)


def test_a_job_of_three_days_loses_no_upload(hub, source, transfer, tmp_path, clock, monkeypatch):
    monkeypatch.setattr(pull_request, "POLL_SECONDS", 0.01)
    monkeypatch.setattr("lazyckpt.engine.writing.MOST_OPEN_FILES", 1)
    hub.add("me/out", {})
    repo = hub.repos["me/out"]
    heads = watch_heads(hub)

    def a_day_passes():
        clock.seconds += 24 * 3600
        for _ in range(1000):  # The job is busy with one file all day. The Hub collects at the end of it.
            if repo.objects.keys() <= {blob.sha256 for files in [*repo.commits.values()] for blob in files.values()}:
                break
            threading.Event().wait(0.01)
        with hub.lock:
            repo.drop_uncommitted()

    hub.fail("put_xorb" if transfer == "xet" else "put_part", a_day_passes, after=1, times=3)
    convert("hf://me/out")
    assert len(heads) == 1 and statuses(hub) == ["closed"] and clock.seconds == 3 * 24 * 3600
    assert_as_local(hub.files("me/out"), source, tmp_path / "local")


@pytest.mark.parametrize("route", ["pull request"], indirect=True)
def test_many_files_go_to_a_new_branch_or_to_a_pull_request_in_one_step(hub, source, tmp_path, route):
    head = hub.add("me/out", OLD)
    heads = watch_heads(hub, "fp8")
    convert("hf://me/out@fp8")
    assert len(heads) == 1 and statuses(hub) == ["closed"] and hub.repos["me/out"].branches["main"] == head
    report = convert("hf://org/model", create_pr=True, overwrite=True, commit_message="To FP8")
    (offered,) = hub.repos["org/model"].pull_requests.values()
    assert (offered.title, offered.status, report.destination[-14:]) == ("To FP8", "open", "/discussions/1")
    assert hub.files("org/model") == read_files(source)
    for number, files in enumerate([hub.files("me/out", "fp8"), hub.files("org/model", "refs/pr/1")]):
        assert_as_local(files, source, tmp_path / f"local{number}")


@pytest.mark.parametrize("route", ["pull request"], indirect=True)
@pytest.mark.parametrize(
    ("meanwhile", "expected"),
    [
        ("nothing", ["merged"]),
        ("closed", ["closed", "merged"]),
        ("another model", ["closed", "merged"]),
        ("another recipe", ["closed", "merged"]),
    ],
)
def test_a_stopped_job_carries_on_in_its_pull_request_if_it_can(hub, source, tmp_path, route, meanwhile, expected):
    hub.add("me/out", {})
    hub.fail("merge", 400)
    with pytest.raises(JobError, match="HTTP 400"):
        convert("hf://me/out", **({"max_shard_size": "500kB"} if meanwhile == "another recipe" else {}))
    assert not hub.files("me/out")
    if meanwhile == "closed":
        hub.repos["me/out"].pull_requests[1].status = "closed"
    if meanwhile == "another model":
        edit(hub, {"pytorch_model.bin": b"1", "config.json": b"{}"})
    assert bool(convert("hf://me/out", overwrite=True).resumed_files) == (meanwhile != "another recipe")
    assert statuses(hub) == expected
    assert_as_local(hub.files("me/out"), source, tmp_path / "local")


def test_a_repo_without_pull_requests_gets_one_large_commit(hub, source, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(commits, "MOST_FILES", 3)
    hub.add("me/out", {}, takes_pull_requests=False)
    convert("hf://me/out")
    assert len(hub.repos["me/out"].commits) == 2 and "no pull request holds the uploads" in caplog.text
    assert_as_local(hub.files("me/out"), source, tmp_path / "local")


@pytest.mark.parametrize("moment", ["upload", "last step", "between runs"])
def test_someone_editing_the_card_fails_no_job_and_loses_no_edit(hub, source, route, caplog, moment):
    hub.add("me/out", OLD)
    theirs = {"README.md": b"their card", "notes/a.txt": b"theirs"}
    if moment == "between runs":
        hub.fail(route, 400)
        with pytest.raises(JobError, match="HTTP 400"):
            convert("hf://me/out", overwrite=True)
        edit(hub, theirs)
    else:
        hub.fail("put_part" if moment == "upload" else route, lambda: edit(hub, theirs))
    convert("hf://me/out", overwrite=True)
    assert hub.files("me/out").items() >= theirs.items() and "model.safetensors" not in hub.files("me/out")
    assert "Someone changed README.md" in caplog.text and "open" not in statuses(hub)
    assert main(["verify", "hf://me/out"]) == 0


def test_someone_changing_the_model_stops_the_job(hub, source, route):
    hub.add("me/out", OLD)
    hub.fail(route, lambda: edit(hub, {"config.json": b'{"theirs": 1}'}))
    with pytest.raises(JobError, match=r"changed while this job ran \(config\.json\)"):
        convert("hf://me/out", overwrite=True)
    assert hub.files("me/out") == OLD | {"config.json": b'{"theirs": 1}'}


@pytest.mark.parametrize("lands", ["at once", "before the next attempt", "then the card is edited"])
def test_a_last_step_that_timed_out_but_landed_is_not_repeated(hub, source, route, lands):
    hub.add("me/out", {"tokenizer_config.json": b"{}"})
    heads = watch_heads(hub)

    def land():
        arguments = ("me/out", "main" if route == "commit" else "1")
        with hub.lock:
            getattr(routes, route)(hub, hub.seen(route)[0], *arguments)
        if lands == "then the card is edited":
            edit(hub, {"README.md": b"their card"})

    hub.fail(route, "lost" if lands == "at once" else 504)
    if lands != "at once":
        hub.fail(route, land)
    assert convert("hf://me/out").destination == "hf://me/out"
    assert len(heads) == 1 + (lands == "then the card is edited")


def test_a_finished_upload_run_again_reads_and_sends_no_weight(hub, source, route):
    first = convert("hf://me/out")
    edit(hub, {"README.md": b"their card"})
    heads = watch_heads(hub)
    job = Checkpoint.open("org/model").quantize("fp8")
    hub.requests.clear()
    assert job.save("hf://me/out", max_shard_size=SHARD).resumed_files == tuple(first.plan.files)
    assert not heads and not uploaded_bytes(hub) and not hub.seen("download")
    edit(hub, {"config.json": b"{}"})
    with pytest.raises(RefusedError, match="has changed since this job wrote it"):
        convert("hf://me/out")


def test_a_dry_run_checks_the_room_for_the_spool(hub, source, monkeypatch):
    monkeypatch.setattr("lazyckpt.storage.scratch.free_bytes", lambda: 1000)
    with pytest.raises(RefusedError, match="1 kB is free"):
        Checkpoint.open("org/model").explain("hf://me/out")
