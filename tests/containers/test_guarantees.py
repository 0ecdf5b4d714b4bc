"""Resuming, whole-or-absent publishing, the memory cap and the Hub, for each container."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from benchmarks import containers
from benchmarks.measure import measure
from lazyckpt import Checkpoint, JobError, RefusedError
from lazyckpt.storage.journal import FileLog, Journal
from lazyckpt.storage.staging import Staging
from tests.containers.support import SAMPLES, read_raw_zarr, saved, tar_of, write_nemo
from tests.storage.hub.conftest import hub  # noqa: F401
from tests.support import assert_same_bits, computed, read_files, read_tensors, weights, write_checkpoint


@pytest.fixture
def small_nemo(tmp_path):
    tensors = {"up.weight": weights(64, 128), "down.weight": weights(32, 128, seed=1)}
    (tmp_path / "in.nemo").write_bytes(tar_of({"./model_weights.ckpt": saved(tensors)}))
    return tmp_path / "in.nemo"


def contents(path):
    return read_files(path) if path.is_dir() else path.read_bytes()


@pytest.mark.parametrize("name", ["out.nemo", "out.zarr"])
def test_a_kill_at_every_step_leaves_the_old_output_or_the_new(tmp_path, small_nemo, name):
    driver = Path(__file__).with_name("crash_driver.py")
    deaths, resumed = map(int, measure([sys.executable, driver, tmp_path, small_nemo, name]).stdout.split())
    assert deaths > 15
    assert resumed > 5


@pytest.mark.parametrize("name", ["out.nemo", "out.zarr"])
@pytest.mark.parametrize("mishap", ["none", "damaged", "other recipe", "other source"])
def test_only_intact_work_of_the_same_job_is_reused(tmp_path, small_nemo, monkeypatch, name, mishap):
    def job(include="up"):
        return Checkpoint.open(small_nemo).fake_quantize("fp8", include=include)

    def full_disk(*_):
        raise JobError("No space left")

    with monkeypatch.context() as patch, pytest.raises(JobError):
        patch.setattr(Staging, "publish", full_disk)
        job().save(tmp_path / name, max_shard_size=17_000)
    assert not (tmp_path / name).exists()
    (staging,) = tmp_path.glob(".*partial")
    finished = set(Journal(FileLog(staging)).files)
    if mishap == "damaged":
        (file,) = staging.glob("unfinished/*" if name == "out.nemo" else "new/up.weight/c/0/0")
        data = bytearray(file.read_bytes())
        data[5000] ^= 1
        file.write_bytes(data)
    elif mishap == "other source":
        small_nemo.write_bytes(
            small_nemo.read_bytes().replace(weights(64, 128).view(torch.uint8).numpy().tobytes(), bytes(16384))
        )

    rerun = job("down" if mishap == "other recipe" else "up")
    resumed = rerun.save(tmp_path / name, max_shard_size=17_000).resumed_files
    assert len(finished) > 1
    assert len(resumed) == {"none": len(finished), "damaged": len(finished) - 1}.get(mishap, 0)
    rerun.save(tmp_path / f"clean-{name}")
    assert contents(tmp_path / name) == contents(tmp_path / f"clean-{name}")


def test_files_larger_than_the_cap_convert_within_it(tmp_path):
    peaks = containers.run(tmp_path, megabytes=160, cap_mib=128, thorough=False)
    assert len(peaks) == 2
    assert max(peaks.values()) < 128


@pytest.mark.parametrize("name", ["out.nemo", "out.zarr"])
def test_a_cluster_writes_the_same_bytes(tmp_path, name):
    from distributed import Client

    job = Checkpoint.open(write_nemo(tmp_path, "torch_dist")).fake_quantize("nf4-nemo", include="linear_fc1.weight")
    with Client(processes=False, n_workers=2, threads_per_worker=1, dashboard_address=None) as client:
        job.save(tmp_path / name, scheduler=client, max_shard_size="20kB")
    job.save(tmp_path / f"local-{name}")
    assert contents(tmp_path / name) == contents(tmp_path / f"local-{name}")


def test_a_torch_file_on_the_hub_opens_in_two_requests(hub, tmp_path):  # noqa: F811
    tensors = {f"layers.{number}.weight": weights(256, 512, seed=number) for number in range(40)}
    (folder := tmp_path / "model").mkdir()
    torch.save(tensors, folder / "pytorch_model.bin")
    hub.add("org/model", folder)
    checkpoint = Checkpoint.open("org/model")
    assert len([request for request in hub.requests if "range" in request.headers]) == 2
    checkpoint.save(tmp_path / "out")
    assert_same_bits(read_tensors(tmp_path / "out"), tensors)


@pytest.mark.parametrize("layout", ["torch_dist", "zarr"])
def test_a_hub_repo_that_holds_one_nemo(hub, tmp_path, layout):  # noqa: F811
    (folder := tmp_path / "repo").mkdir()
    source = shutil.move(write_nemo(tmp_path, layout), folder / "model.nemo")
    (folder / "README.md").write_text("A card.")
    hub.add("org/model", folder)
    Checkpoint.open("org/model").save(tmp_path / "out")
    assert_same_bits(read_tensors(tmp_path / "out"), read_raw_zarr(SAMPLES / "megatron-zarr"))
    assert (tmp_path / "out" / "README.md").read_text() == "A card."
    Checkpoint.open("hf://org/model/model.nemo").map(torch.neg).save(tmp_path / "out.nemo")
    expected = {name: -tensor for name, tensor in computed(Checkpoint.open(source)).items()}
    assert_same_bits(computed(Checkpoint.open(tmp_path / "out.nemo")), expected)


@pytest.mark.parametrize("name", ["megatron-torch-dist", "megatron-zarr", "version-1.zarr"])
def test_folders_on_the_hub(hub, name):  # noqa: F811
    hub.add("org/model", SAMPLES / name)
    assert_same_bits(computed(Checkpoint.open("org/model")), computed(Checkpoint.open(SAMPLES / name)))


def test_a_safetensors_destination_is_that_one_file(llama, tmp_path):
    (llama / "tokenizer.json").write_text("{}")
    report = Checkpoint.open(llama).save(tmp_path / "out" / "one.safetensors", max_shard_size="1kB")
    assert read_files(tmp_path / "out").keys() == {"one.safetensors"}
    assert_same_bits(read_tensors(tmp_path / "out" / "one.safetensors"), read_tensors(llama))
    assert report.plan.left_behind.keys() == {"config.json", "tokenizer.json"}
    assert "tokenizer.json" in str(report)


def test_a_safetensors_destination_refuses_what_needs_a_folder(llama, tmp_path):
    with pytest.raises(RefusedError, match="quantization config"):
        Checkpoint.open(llama).quantize("fp8").save(tmp_path / "one.safetensors")
    write_checkpoint(llama / "draft", {"fc.weight": weights(2, 2)}, {})
    with pytest.raises(RefusedError, match="draft/"):
        Checkpoint.open(llama).save(tmp_path / "one.safetensors")


def test_an_extra_safetensors_file_comes_along_and_a_copy_of_the_model_does_not(llama, tmp_path):
    copies = ["consolidated.safetensors", "model.fp16.safetensors", "old-00001-of-00002.safetensors"]
    for name in ("value_head.safetensors", *copies):
        save_file({"v_head.weight": weights(1, 8)}, llama / name)
    report = Checkpoint.open(llama).save(tmp_path / "out")
    assert sorted(report.plan.left_behind) == copies
    assert read_files(tmp_path / "out")["value_head.safetensors"] == (llama / "value_head.safetensors").read_bytes()
    assert sorted(Checkpoint.open(tmp_path / "out")) == sorted(Checkpoint.open(llama))


def test_opening_safetensors_imports_no_other_reader(llama):
    script = "import sys, lazyckpt; lazyckpt.Checkpoint.open(sys.argv[1]).explain(); print(*sys.modules)"
    loaded = measure([sys.executable, "-c", script, llama]).stdout.split()
    assert not {"torch", "zarr", "yaml", "tarfile", "fsspec", "lazyckpt.containers.pytorch"} & set(loaded)
