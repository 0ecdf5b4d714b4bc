"""What only hardware can show. These need torch, Triton and pytest, and some need transformers or sentencepiece."""

import gc

import pytest
import torch

from benchmarks.models import write_standard_model
from lazyckpt import Checkpoint
from lazyckpt.engine.gpu import pipeline
from lazyckpt.errors import LazyCkptWarning
from lazyckpt.storage.sizes import GIB, MIB
from lazyckpt_kernels import gpu
from tests.engine.gpu.jobs import JOBS, files, spoil, write_inputs, write_llama
from tests.kernels.cases import assert_like_cpu

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Dozens of full-sized chunks, so that the streams really run side by side."""
    linear = {f"self_attn.{name}_proj": (4096, 4096) for name in "qkvo"}
    return write_inputs(tmp_path_factory.mktemp("large"), linear)


def assert_same_files(job, folder, **options):
    report = job.save(folder / "gpu", **{"device": "cuda", "max_memory": "8GiB"} | options)
    job.save(folder / "cpu", device="cpu")
    assert report.plan.device.startswith("cuda")
    assert files(folder / "gpu") == files(folder / "cpu")


@pytest.mark.parametrize("name", sorted(gpu.TWINS))
def test_a_kernel_gives_the_cpus_bits(name):
    assert_like_cpu(name, gpu.kernel(name), "cuda")


@pytest.mark.parametrize("job", JOBS)
def test_a_conversion_gives_the_cpus_files(job, large, tmp_path, monkeypatch):
    process = pipeline.Schedule.compute_on

    def copy_only(schedule, device, chunk):
        assert not (isinstance(device, pipeline._CheckingCpu) and pipeline.suits_gpu(chunk.task.producer))
        process(schedule, device, chunk)

    monkeypatch.setattr(pipeline.Schedule, "compute_on", copy_only)
    assert_same_files(JOBS[job](large), tmp_path)


def test_a_gguf_has_the_cpus_bytes(tmp_path):
    job = Checkpoint.open(write_llama(tmp_path / "model")).quantize("q4_k_m")
    for device in ("cuda", "cpu"):
        (tmp_path / device).mkdir()
        job.save(tmp_path / device / "model.gguf", device=device, max_memory="8GiB")
    assert files(tmp_path / "cuda") == files(tmp_path / "cpu")


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe"])
def test_calibration_gptq_and_evaluation_are_as_accurate_as_on_the_cpu(architecture, tmp_path):
    pytest.importorskip("transformers", reason="running a model needs transformers")
    from tools.transformers_models import tiny_model

    tiny_model(architecture).save_pretrained(tmp_path / "model")
    source = Checkpoint.open(tmp_path / "model")
    ids = torch.randint(5, 90, (8, 256), generator=torch.Generator().manual_seed(0)).tolist()
    for method in ("search", "gptq"):
        divergences = {}
        for device in ("cuda", "cpu"):
            output = tmp_path / f"{method}-{device}"
            source.quantize("int4", method=method, calibration=ids).save(output, device=device, max_memory="8GiB")
            divergences[device] = Checkpoint.open(output).evaluate(source, ids, device="cpu").kl
        assert divergences["cuda"] == pytest.approx(divergences["cpu"], rel=0.25)
    assert Checkpoint.open(output).evaluate(source, ids, device="cuda").kl == pytest.approx(
        divergences["cpu"], rel=0.01
    )


def test_nan_keeps_the_cpus_bits(tmp_path):
    spoil(write_inputs(tmp_path))
    assert_same_files(JOBS["cast"](tmp_path), tmp_path)


def test_offsets_pass_32_bits():
    rows, columns = (1 << 19) + 16, 4096
    if torch.cuda.mem_get_info()[0] < 7 * GIB:
        pytest.skip("needs 7 GiB on the GPU")
    weight = torch.zeros(rows, columns, dtype=torch.bfloat16, device="cuda")
    weight[-1] = 448
    codes = torch.zeros(rows, columns, dtype=torch.uint8, device="cuda")
    scales, invalid = torch.zeros(rows, device="cuda"), torch.zeros(1, dtype=torch.int32, device="cuda")
    gpu.kernel("fp8.encode_rows_multiplied")(weight.view(torch.uint16), codes, scales, invalid)
    assert (codes[-1] == 0x7E).all() and not codes[:16].any() and not invalid.item()


def test_device_memory_stays_under_its_cap(large, tmp_path):
    gc.collect()
    torch.cuda.init()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(0)
    before = torch.cuda.memory_reserved(0)
    assert_same_files(JOBS["nvfp4"](large), tmp_path, device="cuda:0", max_device_memory="24MiB")
    assert 0 < torch.cuda.max_memory_reserved(0) - before <= 24 * MIB


def test_a_run_of_the_model_keeps_to_max_device_memory(tmp_path):
    pytest.importorskip("transformers", reason="running a model needs transformers")
    source = Checkpoint.open(write_standard_model(tmp_path / "model", layers=3))
    ids = torch.randint(5, 90, (16, 512), generator=torch.Generator().manual_seed(0)).tolist()
    gc.collect()
    torch.cuda.init()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(0)
    before = torch.cuda.memory_reserved(0)
    options = {"device": "cuda:0", "max_device_memory": "2GiB", "max_memory": "8GiB"}
    source.calibrate(ids).save(tmp_path / "calibration.safetensors", **options)
    assert 0 < torch.cuda.max_memory_reserved(0) - before <= 2 * GIB


def test_running_out_of_device_memory_loses_nothing(large, tmp_path, monkeypatch):
    monkeypatch.setattr("lazyckpt.engine.gpu.routing._START_SECONDS", -1e9)
    gc.collect()
    torch.cuda.empty_cache()
    indexes = range(torch.cuda.device_count())
    try:
        for index in indexes:
            torch.cuda.set_per_process_memory_fraction(0.0, index)
        with pytest.warns(LazyCkptWarning, match="ran out of memory"):
            assert_same_files(JOBS["fp8"](large), tmp_path, device="auto")
    finally:
        for index in indexes:
            torch.cuda.set_per_process_memory_fraction(1.0, index)
