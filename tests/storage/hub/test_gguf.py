"""A GGUF on the Hub is a file among others."""

import pytest

from lazyckpt import Checkpoint, JobError, RefusedError
from lazyckpt.storage.staging import Staging
from tests import llama_cpp
from tests.containers.gguf.models import write_llama
from tests.containers.gguf.towers import write_multimodal
from tests.storage.hub.checks import uploaded_bytes
from tests.support import read_files

OTHERS = {"README.md": b"mine", "other.gguf": b"GGUF", "gguf/config.json": b"{}", "gguf/model.safetensors": b"old"}


@pytest.fixture
def job(hub, tmp_path):
    hub.add("me/model", read_files(write_llama(tmp_path / "source")))
    return Checkpoint.open("me/model").quantize("q4_k_m")


def test_it_streams_from_repo_to_repo_and_replaces_only_itself(hub, job, transfer, tmp_path):
    hub.add("me/out", OTHERS)
    report = job.save("hf://me/out/gguf/m.gguf")
    assert (report.plan.disk_bytes == 0) == (transfer == "xet")
    files = hub.files("me/out")
    assert {path: files[path] for path in OTHERS} == OTHERS

    (tmp_path / "fetched.gguf").write_bytes(files["gguf/m.gguf"])
    job.save(tmp_path / "local.gguf")
    (keys, found), (_, expected) = (llama_cpp.read(tmp_path / f"{name}.gguf") for name in ("fetched", "local"))
    assert all(found[name][2].tobytes() == data.tobytes() for name, (_, _, data) in expected.items())
    assert keys["general.name"] == "model" and '"repo": "me/model"' in keys["lazyckpt.provenance"]
    assert Checkpoint.open("hf://me/out/gguf/m.gguf").verify("me/model")

    other = Checkpoint.open("me/model").quantize("q8_0")
    with pytest.raises(RefusedError, match=r"already holds a model \(m\.gguf\)"):
        other.save("hf://me/out/gguf/m.gguf")
    other.save("hf://me/out/gguf/m.gguf", overwrite=True)
    assert hub.files("me/out").keys() == files.keys()


def test_it_may_go_beside_its_source_but_not_over_it(hub, job):
    before = hub.files("me/model")
    job.save("hf://me/model/m.gguf")
    assert hub.files("me/model").keys() - before.keys() <= {"m.gguf", ".gitattributes"}
    with pytest.raises(RefusedError, match="is an input of this job"):
        Checkpoint.open("hf://me/model/m.gguf").save("hf://me/model/m.gguf", overwrite=True)


def test_splits_resume_and_appear_together(hub, job, monkeypatch):
    def stop(*_):
        raise JobError("stopped")

    with monkeypatch.context() as patch, pytest.raises(JobError, match="stopped"):
        patch.setattr(Staging, "publish", stop)
        job.save("hf://me/out/m.gguf", max_shard_size="300kB")
    assert not any(path.endswith(".gguf") for path in hub.files("me/out"))
    sent = uploaded_bytes(hub)
    assert len(job.save("hf://me/out/m.gguf", max_shard_size="300kB").resumed_files) == 4
    assert uploaded_bytes(hub) == sent
    assert Checkpoint.open("me/out").verify(job, max_error=0)


def test_a_large_one_is_split_unasked_only_on_the_hub(hub, job, monkeypatch, tmp_path):
    monkeypatch.setattr("lazyckpt.containers.gguf.writer._SPLIT_ON_HUB", 300_000)
    job.save("hf://me/out/m.gguf")
    assert sum(path.endswith("-of-00004.gguf") for path in hub.files("me/out")) == 4
    job.save("hf://me/whole/m.gguf", max_shard_size="1GB")
    job.save(tmp_path / "m.gguf")
    assert "m.gguf" in hub.files("me/whole") and (tmp_path / "m.gguf").exists()


def test_a_model_and_its_mmproj_arrive_in_one_commit_and_are_replaced_together(hub, tmp_path):
    source = Checkpoint.open(write_multimodal(tmp_path / "source", "qwen3_vl"))
    hub.add("me/out", {"mmproj-m.gguf": b"GGUF"})
    with pytest.raises(RefusedError, match=r"already holds a model \(mmproj-m\.gguf\)"):
        source.save("hf://me/out/m.gguf")
    with pytest.raises(RefusedError, match=r"mmproj-m\.gguf lies beside"):
        source.text_only().save("hf://me/out/m.gguf", overwrite=True)
    source.save("hf://me/out/m.gguf", overwrite=True, max_shard_size="300kB")
    names = sorted(name for name in hub.files("me/out") if name.endswith(".gguf"))
    assert names == ["m-00001-of-00003.gguf", "m-00002-of-00003.gguf", "m-00003-of-00003.gguf", "mmproj-m.gguf"]
    assert sum("/commit/" in request.path for request in hub.requests) == 1
    comparison = Checkpoint.open("me/out").verify(source, max_error=0)
    assert comparison and "mmproj/mm.0.weight" in comparison.tensors
