"""A job that runs the model claims its destination, and adds up its disk, before it starts."""

import shutil

import pytest

from lazyckpt import Checkpoint, RefusedError
from lazyckpt.engine.work import Work, pending_works
from lazyckpt.storage.local import checks


@pytest.fixture
def job(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    return Checkpoint.open(llama).quantize("int4", method="gptq", calibration=[list(range(3, 90))] * 4)


def test_a_second_job_is_refused_while_gptq_runs(job, llama, tmp_path, monkeypatch):
    finish_stage = Work.finish_stage
    refusals = []

    def with_a_rival(work):
        with pytest.raises(RefusedError, match="Another job is writing") as caught:
            Checkpoint.open(llama).save(tmp_path / "out")
        refusals.append(caught.value)
        finish_stage(work)

    monkeypatch.setattr(Work, "finish_stage", with_a_rival)
    job.save(tmp_path / "out")
    assert refusals and "quantization_config" in Checkpoint.open(tmp_path / "out").config


def test_the_results_and_the_output_must_fit_their_disk_together(job, tmp_path, monkeypatch):
    (work,) = pending_works(job._model.sources)
    needed = work.size + job.explain(tmp_path / "out").total_bytes
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=needed))
    job.explain(tmp_path / "out")

    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=needed - 1))
    for attempt in (job.explain, job.save):
        with pytest.raises(RefusedError, match="Running the model and writing the output take"):
            attempt(tmp_path / "out")
    assert not work.finished_stages
    monkeypatch.setattr(checks, "share_a_disk", lambda *folders: False)
    job.explain(tmp_path / "out")
