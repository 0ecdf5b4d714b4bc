"""What is private stays so, and what a repo's owner wrote stays there."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save

from lazyckpt import Checkpoint, JobError, RefusedError, verify_checksums
from tests.containers.gguf.models import write_llama
from tests.support import read_config, read_files, weights

SECRET = "me/project-codename"


def naming(hub, repo):
    """Where a repo has the private one's name: in any file of any commit, a message, or a pull request's title."""
    stored = hub.repos[repo]
    paths = {path for files in stored.commits.values() for path, blob in files.items() if b"codename" in blob.data}
    texts = [*stored.messages, *(request.title for request in stored.pull_requests.values())]
    return [*paths, *(text for text in texts if "codename" in text)]


def adapter():
    factors = {"A": weights(4, 256, dtype=torch.float32), "B": weights(256, 4, dtype=torch.float32, scale=1)}
    tensors = {f"base_model.model.model.layers.0.self_attn.q_proj.lora_{k}.weight": v for k, v in factors.items()}
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 4, "target_modules": ["q_proj"]}
    return {"adapter_model.safetensors": save(tensors), "adapter_config.json": json.dumps(config).encode()}


CHAINS = {
    "source": lambda: Checkpoint.open(SECRET).cast("float16"),
    "adapter": lambda: Checkpoint.open("org/model").lora_merge(f"{SECRET}-lora"),
    "merged": lambda: Checkpoint.open("org/model").merge(SECRET),
    "like": lambda: Checkpoint.open("org/model", like=SECRET),
    "extracted": lambda: Checkpoint.open("org/model").lora_merge("org/lora").extract_lora(SECRET, rank=4),
    "tensor": lambda: Checkpoint.open("org/model").with_tensors(
        {"lm_head.weight": Checkpoint.open(SECRET)["lm_head.weight"]}
    ),
}


@pytest.fixture
def private(hub, source):
    card = f"---\nlicense: mit\n---\n# project-codename\nSee https://huggingface.co/{SECRET}/tree/main.\n"
    files = {
        "README.md": card.encode(),
        "config.json": json.dumps(read_config(source) | {"_name_or_path": SECRET}).encode(),
        "generation_config.json": json.dumps({"name_or_path": SECRET}).encode(),
    }
    hub.add(SECRET, read_files(source) | files, private=True)
    hub.add(f"{SECRET}-lora", adapter(), private=True)
    hub.add("org/lora", adapter())
    hub.add("me/public", {})


@pytest.mark.parametrize("chain", CHAINS)
def test_any_private_input_needs_consent_and_is_then_not_named(hub, private, chain):
    job = CHAINS[chain]()
    for attempt in (job.explain, job.save):
        with pytest.raises(RefusedError, match="--no-private"):
            attempt("hf://me/public")
    assert hub.files("me/public") == {}
    job.save("hf://me/public", private=False)
    assert verify_checksums("me/public").ok and not naming(hub, "me/public")


def test_a_pull_request_and_a_gguf_do_not_name_it_and_a_private_repo_does(hub, tmp_path):
    hub.add(SECRET, write_llama(tmp_path / "source", layers=1), private=True)
    hub.add("me/public", {})
    job = Checkpoint.open(SECRET)
    job.save("hf://me/public", private=False, create_pr=True)
    job.save("hf://me/public/m.gguf", private=False)
    assert hub.repos["me/public"].pull_requests and "m.gguf" in hub.files("me/public")
    assert not naming(hub, "me/public")
    job.save("hf://me/new")
    assert {"README.md", "lazyckpt.json"} <= set(naming(hub, "me/new"))


def test_a_cached_snapshot_is_as_private_as_its_repo(hub, private):
    from huggingface_hub import snapshot_download

    with pytest.raises(RefusedError, match="--no-private"):
        Checkpoint.open(snapshot_download(SECRET)).save("hf://me/public")


@pytest.mark.parametrize("link", ["folder", "files", "blobs"])
def test_so_is_what_links_to_a_cached_snapshot(hub, private, tmp_path, link):
    from huggingface_hub import snapshot_download

    snapshot, linked = Path(snapshot_download(SECRET)), tmp_path / "linked"
    if link == "folder":
        linked.symlink_to(snapshot)
    else:
        linked.mkdir()
        for path in snapshot.iterdir():
            (linked / path.name).symlink_to(path.resolve() if link == "blobs" else path)
    with pytest.raises(RefusedError, match="--no-private"):
        Checkpoint.open(linked).save("hf://me/public")


def test_a_local_model_does_not_name_its_private_base(hub, private, source):
    (source / "README.md").write_text(f"---\nbase_model:\n- {SECRET}\n- org/model\n---\nTuned from {SECRET}.\n")
    Checkpoint.open(source).save("hf://me/public")
    assert hub.files("me/public")["README.md"] == b'---\nbase_model: ["org/model"]\n---\nTuned from private-repo.\n'


def test_a_repo_that_is_made_public_during_the_job_gets_nothing(hub, private):
    hub.add("me/out", {}, private=True)
    hub.fail("preupload", lambda: setattr(hub.repos["me/out"], "private", False))
    with pytest.raises(JobError, match="has become public"):
        CHAINS["source"]().save("hf://me/out")
    assert hub.files("me/out") == {}
    CHAINS["source"]().save("hf://me/out", private=False)
    assert not naming(hub, "me/out")


def test_a_hub_source_brings_only_its_own_files(hub, source):
    hub.add("org/run", read_files(source) | {".env": b"x", "runs/events": b"x"})
    Checkpoint.open("org/run").save("hf://me/out", copy="runs")
    assert {".env", "runs/events"} & hub.files("me/out").keys() == {"runs/events"}


def test_a_card_and_a_licence_that_are_there_stay_unless_overwritten(hub, source):
    (source / "LICENSE").write_text("The source's terms.")
    own = {"README.md": b"Our card.", "LICENSE": b"Our terms."}
    hub.add("me/out", own)
    job = Checkpoint.open(source).cast("float16")
    report = job.save("hf://me/out")
    assert own.items() <= hub.files("me/out").items() and verify_checksums("me/out").ok
    assert own.keys() <= report.plan.left_behind.keys() - report.plan.files.keys()
    commits = len(hub.repos["me/out"].commits)
    job.save("hf://me/out")
    assert len(hub.repos["me/out"].commits) == commits
    job.save("hf://me/out", overwrite=True)
    found = hub.files("me/out")
    assert found["LICENSE"] == b"The source's terms." and found["README.md"].endswith("# Modèle\n".encode())
