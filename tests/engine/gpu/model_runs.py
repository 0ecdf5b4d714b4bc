"""What a model's run moves to and from a GPU, and how often it waits. `test_running_a_model.py` runs these tests."""

import gc
import re

import numpy as np
import pytest
import torch

from lazyckpt import Checkpoint
from lazyckpt.engine import devices
from lazyckpt.errors import JobError, RefusedError
from lazyckpt.formats.codecs.fp4_grids import Mxfp4Grid
from lazyckpt.formats.codecs.integer_grids import integer_grid
from lazyckpt.graph.dtypes import BFLOAT16
from lazyckpt.inference import apple_gpu, backward, resources, stream
from lazyckpt.inference.gptq import solver
from lazyckpt.inference.gptq.curvature import Columns
from lazyckpt.inference.gptq.gpu_rounding import GpuRounding
from lazyckpt.storage import system
from lazyckpt.storage.sizes import MIB
from tests.engine.gpu import torch_device
from tests.engine.gpu.torch_device import COUNTS, DEVICE, TorchGpu
from tests.inference.support import random_ids, saved
from tests.support import llama_tensors, read_tensors, write_checkpoint
from tools.transformers_loading import save_tiny

pytestmark = pytest.mark.filterwarnings("ignore::lazyckpt.errors.LazyCkptWarning")

SIZES = {"hidden": 64, "mlp": 128}


@pytest.fixture(autouse=True)
def gpu(monkeypatch, tmp_path):
    """Runs of the model take it under `auto`, whatever their size. Conversions stay on the CPU."""
    gpu = TorchGpu()
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr(system, "has_gpu_driver", lambda: True)
    monkeypatch.setattr(devices, "_OPERATIONS_PER_CORE", 0)
    monkeypatch.setattr(resources, "_TOKENS_IN_A_BATCH", 128)
    for name in ("_visible_gpus", "_open_gpus"):
        monkeypatch.setattr(devices, name, lambda indexes: [gpu])
    return gpu


def llama(folder, layers=1, **sizes):
    return Checkpoint.open(write_checkpoint(folder / f"llama-{layers}", *llama_tensors(layers=layers, **SIZES | sizes)))


def gptq(source, ids, folder, **options):
    return saved(source.quantize("int4", method="gptq", calibration=ids), folder / "int4", overwrite=True, **options)


def calibrate(source, ids, folder, **options):
    return saved(source.calibrate(ids), folder / "calibration.safetensors", overwrite=True, **options)


def evaluate(source, ids, folder, **options):
    return source.evaluate(source, ids, **options)


def counted(job, *arguments, **options):
    backward._sign_table.cache_clear()
    COUNTS.reset()
    job(*arguments, **options)
    return COUNTS.events.copy()


@pytest.mark.parametrize("job", [gptq, evaluate])
def test_a_layers_transfers_and_waits_do_not_grow_with_the_batches(job, gpu, tmp_path):
    shallow, deep = llama(tmp_path, 2), llama(tmp_path, 3)
    # With enough tokens in both, or errors would pass between rows in only one.
    few, many = (
        counted(job, deep, ids, tmp_path) - counted(job, shallow, ids, tmp_path)
        for ids in (random_ids(4, 128), random_ids(6, 128))
    )
    assert few == many and few["waits"] < 250
    matrices = [tensor for name, tensor in llama_tensors(**SIZES)[0].items() if re.search(r"layers\.0.*proj", name)]
    # Forward and backward, or for each of two models.
    assert few["uploaded ahead"] == 2 * sum(tensor.nbytes for tensor in matrices)
    assert gpu.most_allocations == 2  # Never more layers than the current and the next.


def test_the_next_layer_arrives_while_this_one_runs(tmp_path, monkeypatch):
    arrived, advance = [], stream.HiddenStates.advance

    def noting(states, weights):
        network = states._network
        uploads = states._uploads.items()
        arrived.append([layer for layer, own in uploads if all(map(own.blocks_of, network.matrices_of(layer)))])
        advance(states, weights)

    monkeypatch.setattr(stream.HiddenStates, "advance", noting)
    source = llama(tmp_path, 3)
    with torch.inference_mode():
        evaluate(source, random_ids(1, 128), tmp_path)
    assert arrived == 2 * [[0, 1], [1, 2], [2]]


def test_max_device_memory_bounds_a_run_and_changes_no_result(tmp_path, monkeypatch):
    # The usual room for one batch's work would dwarf this model.
    for name, value in (("LOGITS_AT_ONCE", 1 << 14), ("BLOCK_ELEMENTS", 512 * 512), ("_TOKENS_IN_A_BATCH", 32)):
        monkeypatch.setattr(resources, name, value)
    source, ids = llama(tmp_path, 3, hidden=512, mlp=256), random_ids(4, 32)

    def result(cap):
        gc.collect()
        COUNTS.reset()
        before = COUNTS.held
        found = calibrate(source, ids, tmp_path, max_device_memory=cap)
        assert COUNTS.peak > before
        return found.read_bytes(), COUNTS.peak - before

    with pytest.raises(RefusedError, match="max_device_memory") as refusal:
        calibrate(source, ids, tmp_path, max_device_memory=MIB)
    least = int(re.search(r"needs (\d+)MiB", str(refusal.value))[1]) * MIB
    expected, unbounded = result(None)
    assert unbounded > least + 3 * MIB
    for cap in (least, least + 3 * MIB):
        found, peak = result(cap)
        assert peak <= cap and found == expected


@pytest.mark.parametrize("architecture", ["gpt2", "qwen3_moe"])
def test_the_results_are_the_cpus(architecture, tmp_path):
    source, ids = Checkpoint.open(save_tiny(architecture, tmp_path / "model")), random_ids(2, 128)
    ours, theirs = (read_tensors(calibrate(source, ids, tmp_path, device=device)) for device in ("auto", "cpu"))
    torch.testing.assert_close(ours, theirs, rtol=0.02, atol=1e-6)
    rounded = source.fake_quantize("int4")
    ours, theirs = (rounded.evaluate(source, ids, device=device) for device in ("auto", "cpu"))
    assert (ours.kl, ours.top1) == pytest.approx((theirs.kl, theirs.top1), rel=0.01)


def test_gptq_of_experts_is_as_accurate_as_on_the_cpu(tmp_path):
    source, ids = Checkpoint.open(save_tiny("qwen3_moe", tmp_path / "model")), random_ids(2, 128)
    COUNTS.reset()
    ours, theirs = (
        Checkpoint.open(gptq(source, ids, tmp_path, device=device, threads=2)).evaluate(source, ids, device="cpu").kl
        for device in ("auto", "cpu")
    )
    assert COUNTS.events["launches"] and ours == pytest.approx(theirs, rel=0.25)


def block(rows):
    """The arguments of `round_block`, with the columns on the host and on the device."""
    generator = torch.Generator().manual_seed(0)
    weights, gradients = torch.randn(rows, 64, generator=generator), torch.randn(512, rows, generator=generator)
    feedback, pivots = torch.randn(64, 64, generator=generator).triu(1) / 6 + torch.eye(64), torch.ones(64)
    order = np.arange(64)[::-1].copy()
    on_both = [Columns(order, feedback.to(device), pivots.to(device)) for device in ("cpu", DEVICE)]
    return weights, *on_both, gradients.T @ gradients


@pytest.mark.parametrize("grid", [integer_grid(4, 32, BFLOAT16, has_zeros=True), Mxfp4Grid()], ids=["int4", "mxfp4"])
def test_a_block_is_rounded_to_the_cpus_bytes(grid, gpu):
    weights, on_host, on_device, hessian = block(72)
    ours = solver.round_block(weights, grid, on_device, hessian, 1.0, GpuRounding(gpu, 1, required=True))
    np.testing.assert_equal(ours, solver.round_block(weights, grid, on_host, hessian, 1.0))


def test_rounding_waits_no_more_for_many_tiles_than_for_few(gpu):
    grid, rounding = integer_grid(4, 32, BFLOAT16, has_zeros=False), GpuRounding(gpu, 1, required=True)
    proving, few, many = (
        counted(solver.round_block, weights, grid, columns, hessian, 1.0, rounding)
        for weights, _, columns, hessian in map(block, (64, 64, 512))
    )
    assert (few["launches"], many["launches"]) == (2, 16) and few["waits"] == many["waits"] < proving["waits"]


def test_a_rounding_kernel_that_differs_is_not_used(gpu, tmp_path, caplog):
    source, ids = llama(tmp_path), random_ids(1, 128)
    expected = (gptq(source, ids, tmp_path) / "model.safetensors").read_bytes()
    gpu.after_kernel = lambda arrays: arrays[-2].fill(0)
    assert counted(gptq, source, ids, tmp_path, threads=2)["launches"] == 1
    assert (tmp_path / "int4" / "model.safetensors").read_bytes() == expected
    assert caplog.text.count("did not give the CPU's bytes in gptq.round_tile") == 1
    with pytest.raises(JobError, match="did not give the CPU's bytes"):
        gptq(source, ids, tmp_path, device="cuda", max_memory="4GiB")


def test_a_damaged_weight_is_refused(tmp_path):
    tensors, config = llama_tensors(**SIZES)
    tensors["model.layers.0.mlp.up_proj.weight"][3, 5] = torch.nan
    with pytest.raises(RefusedError, match=r"inputs of model\.layers\.0\.mlp\.down_proj.* NaN"):
        calibrate(Checkpoint.open(write_checkpoint(tmp_path / "model", tensors, config)), random_ids(2, 128), tmp_path)


def test_running_out_of_memory_is_told_as_such(tmp_path, monkeypatch):
    def fail(*arguments, **options):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr("lazyckpt.inference.weights.Weights.product", fail)
    with pytest.raises(JobError, match="cuda:0 ran out of memory"):
        evaluate(llama(tmp_path), random_ids(1, 128), tmp_path)


def test_auto_keeps_a_run_on_the_cpu_if_it_is_small_or_the_gpu_is_full(gpu, tmp_path, monkeypatch):
    arguments = evaluate, llama(tmp_path), random_ids(1, 128), tmp_path
    with monkeypatch.context() as patch:
        patch.setattr(gpu, "free_bytes", lambda: 100 * MIB)
        assert not counted(*arguments)
    assert counted(*arguments)
    monkeypatch.setattr(devices, "_OPERATIONS_PER_CORE", 1e12)
    assert not counted(*arguments) and counted(*arguments, device="cuda")


@pytest.fixture
def apple(monkeypatch):
    """Makes the device stand for Apple's GPU, which has no float64 and on which nothing may be factored."""
    allocated = torch_device._allocated
    cholesky = torch.linalg.cholesky_ex

    def without_float64(tensor):
        if tensor.dtype is torch.float64:
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype. Please use float32 instead.")
        return allocated(tensor)

    def on_the_host(matrix, **options):
        assert matrix.is_cpu
        return cholesky(matrix, **options)

    monkeypatch.setattr(torch_device, "_allocated", without_float64)
    monkeypatch.setattr(torch.linalg, "cholesky_ex", on_the_host)
    monkeypatch.setattr(apple_gpu, "DEVICE", DEVICE)
    # A Mac's CPU multiplies in float32, as its GPU does, so their results can be compared closely.
    monkeypatch.setattr("lazyckpt.inference.weights._is_quick_in_bfloat16", lambda device: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: 1 << 40)
    monkeypatch.setattr(torch.mps, "empty_cache", lambda: COUNTS.add("trims"))


@pytest.mark.parametrize("architecture", ["gpt2", "qwen3_moe"])
def test_apples_gpu_gives_the_cpus_results_without_float64(architecture, apple, tmp_path):
    source, ids = Checkpoint.open(save_tiny(architecture, tmp_path / "model")), random_ids(2, 128)
    COUNTS.reset()
    ours, theirs = (read_tensors(calibrate(source, ids, tmp_path, device=device)) for device in ("mps", "cpu"))
    assert COUNTS.events["uploaded"] and COUNTS.events["trims"] > 1 and not COUNTS.events["uploaded ahead"]
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-6)
    rounded = source.fake_quantize("int4")
    ours, theirs = (rounded.evaluate(source, ids, device=device) for device in ("mps", "cpu"))
    assert (ours.kl, ours.top1) == pytest.approx((theirs.kl, theirs.top1), rel=1e-4)


def test_gptq_on_apples_gpu_is_as_accurate_as_on_the_cpu(apple, tmp_path):
    source, ids = llama(tmp_path), random_ids(2, 128)
    COUNTS.reset()
    ours, theirs = (
        Checkpoint.open(gptq(source, ids, tmp_path, device=device)).evaluate(source, ids, device="cpu").kl
        for device in ("mps", "cpu")
    )
    assert COUNTS.events["uploaded"] and not COUNTS.events["launches"] and ours == pytest.approx(theirs, rel=0.25)


def test_what_apples_gpu_cannot_do_is_explained(apple, tmp_path, monkeypatch):
    arguments = llama(tmp_path), random_ids(1, 128), tmp_path
    with pytest.raises(RefusedError, match="max_device_memory"):
        evaluate(*arguments, device="mps", max_device_memory=MIB)
    monkeypatch.setattr(
        "lazyckpt.inference.weights.Weights.product", lambda _, __, inputs, *___, **____: inputs.double()
    )
    with pytest.raises(JobError, match=r"cannot run this model: .* float64 dtype\. Choose device"):
        evaluate(*arguments, device="mps")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(RefusedError, match="no Apple GPU"):
        evaluate(*arguments, device="mps")
