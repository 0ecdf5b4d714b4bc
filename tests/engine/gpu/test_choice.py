"""Which device a job gets, with how much memory, and what the plan says about it."""

import subprocess
import sys

import pytest

from benchmarks.measure import checkout_environment
from lazyckpt.engine import devices
from lazyckpt.engine.gpu import memory, routing
from lazyckpt.engine.gpu.backend import UnusableError
from lazyckpt.errors import RefusedError
from lazyckpt.storage import system
from lazyckpt.storage.sizes import MIB
from tests.engine.gpu.jobs import JOBS, LINEAR, model, write_inputs
from tests.engine.gpu.simulated import SimulatedGpu


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("large"), {"mlp.down_proj": (2048, 4096)})


@pytest.mark.parametrize(("driver", "reason"), [(False, "no GPU was found"), (True, "too small")])
def test_choosing_the_cpu_imports_neither_torch_nor_triton(driver, reason, inputs):
    script = f"""
import sys, lazyckpt, lazyckpt.engine.devices as devices
devices.system.has_gpu_driver = lambda: {driver}
plan = lazyckpt.Checkpoint.open(sys.argv[1]).quantize("fp8").explain()
assert plan.device == "cpu" and {reason!r} in plan.device_reason, plan
assert not {{"torch", "triton"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script, inputs / "model"], env=checkout_environment(), check=True)


def test_auto_takes_a_gpu_and_says_why(inputs, attach):
    gpu = attach(SimulatedGpu())
    assert "Device: cuda:0 (the job is large enough for Simulated GPU)" in str(
        JOBS["fp8"](inputs).explain(max_memory="4GiB")
    )
    assert not gpu.allocated and not gpu.pinned


def test_auto_takes_a_gpu_sooner_for_a_search(inputs, attach, monkeypatch):
    attach(SimulatedGpu())
    weights = sum(rows * columns for rows, columns in LINEAR.values())
    monkeypatch.setattr(devices, "_ELEMENTS_PER_CORE", 3 * weights)
    options = {"max_memory": "4GiB", "threads": 1}
    assert JOBS["int4"](inputs).explain(**options).device == "cpu"
    assert JOBS["int4 by search"](inputs).explain(**options).device == "cuda:0"


def test_auto_stays_on_the_cpu_and_says_why(inputs, attach, monkeypatch):
    def reason(job, max_memory="4GiB", **options):
        plan = job.explain(max_memory=max_memory, **options)
        assert plan.device == "cpu"
        return plan.device_reason

    def unusable(indexes):
        raise UnusableError("the driver is old")

    attach(SimulatedGpu())
    job = JOBS["fp8"](inputs)
    assert reason(model(inputs)) == "this job only copies"
    assert reason(model(inputs).map(abs)) == "there is no GPU kernel for map"
    assert "cap has no room" in reason(job, "256MiB")
    assert "needs 20MiB on each GPU" in reason(job, max_device_memory="1MiB")
    monkeypatch.setattr(devices, "_open_gpus", unusable)
    assert reason(job) == "no GPU is usable: the driver is old"


def test_a_full_gpu_is_passed_over_unless_it_was_named(inputs, attach):
    attach(SimulatedGpu(0), SimulatedGpu(1)).free_bytes = lambda: 10 * MIB
    job = JOBS["fp8"](inputs)
    assert {job.explain(device=device, max_memory="8GiB").device for device in ("auto", "cuda")} == {"cuda:1"}
    with pytest.raises(RefusedError, match="cuda:0 is full or busy"):
        job.explain(device="cuda:0,1", max_memory="8GiB")


def test_the_plan_names_what_has_no_twin(inputs, attach, monkeypatch):
    attach(SimulatedGpu())
    monkeypatch.setattr(routing, "TWINS", {"dense.cast"})
    plan = model(inputs).cast("float16").quantize("fp8").explain(max_memory="4GiB")
    assert plan.device == "cuda:0" and "tensors that need fp8.encode_rows stay on the CPU" in plan.device_reason


@pytest.mark.parametrize("device", ["gpu", "cuda:", "cuda:-1", "cuda:0,", "cuda:a", "mps", "cuda:" + "9" * 5000])
def test_an_unknown_device_is_refused(device, inputs):
    with pytest.raises(RefusedError, match="Unknown device"):
        model(inputs).explain(device=device)


def test_a_device_that_cannot_work_is_refused_before_anything_is_written(inputs, tmp_path, monkeypatch):
    with pytest.raises(RefusedError, match=r"cannot run on cuda:999: .*--device"):
        JOBS["fp8"](inputs).save(tmp_path / "out", device="cuda:999", max_memory="4GiB")
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(RefusedError, match=r"triton is not installed.*pip install .*'triton>="):
        JOBS["fp8"](inputs).save(tmp_path / "out", device="cuda", max_memory="4GiB")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("extra", [0, 40 * MIB, 2000 * MIB])
@pytest.mark.parametrize("device_cap", [20 * MIB, 47 * MIB, None])
def test_the_ring_fits_both_caps(count, extra, device_cap, large, attach):
    gpus = [SimulatedGpu(index) for index in range(count)]
    attach(*gpus, chunk_bytes=None)
    job, options = JOBS["fp8"](large), {"device": "cuda:0,1"[: 4 + 2 * count], "max_device_memory": device_cap}
    least = job.explain(max_memory="8GiB", **options).min_memory
    with pytest.raises(RefusedError, match=f"at least {least // MIB}MiB"):
        job.explain(max_memory=least - 6 * MIB, **options)

    executor = job._plan(large / "out", max_memory=least + extra, threads=8, **options)._computation._executor
    ring, budget = executor._make_ring(), executor.budget
    assert len(ring) == budget.threads >= count and all(slot.size > budget.chunk_bytes for _, slot in ring)
    held = memory.runtime_bytes(count) + sum(gpu.pinned for gpu in gpus) + budget.threads * budget.chunk_bytes
    assert held < budget.peak <= least + extra
    assert all(0 < memory.device_bytes(gpu.allocated) <= (device_cap or 512 * MIB) for gpu in gpus)
    assert gpus[0].pinned.bit_count() == 1  # torch would round any other size up.


def test_libraries_that_outgrow_their_allowance_shrink_the_ring(large, attach, monkeypatch):
    def plan(taken):
        resident = [0]
        monkeypatch.setattr(system, "resident_bytes", lambda: resident[0])
        gpu.free_bytes = lambda: resident.insert(0, taken * MIB) or 1 << 30
        return JOBS["fp8"](large).explain(max_memory="1GiB", threads=8)

    gpu = attach(SimulatedGpu(), chunk_bytes=None)
    assert plan(400).threads == 8 > plan(680).threads
    assert plan(680).device == "cuda:0" and plan(680).expected_memory <= 1024 * MIB
    assert plan(800).device == "cpu" and "max_memory" in plan(800).device_reason
