"""Which device a job gets, with how much memory, and what the plan says about it."""

import re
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
from tests.engine.gpu.jobs import JOBS, model, write_inputs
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


@pytest.mark.parametrize(
    ("family", "billions", "cores", "takes_a_gpu"),
    [
        *(("fp8", 700, 1, False), ("search", 70, 2, True), ("search", 700, 16, False)),
        *(("ggml_k", 14, 2, True), ("ggml_k", 8, 2, False), ("ggml_k", 70, 4, True), ("ggml_k", 700, 16, False)),
    ],
)
def test_auto_takes_a_gpu_only_for_a_long_search(family, billions, cores, takes_a_gpu):
    elements = billions * 10**9
    work = routing.Workload(elements, elements * routing._SECONDS.get(family, routing._PLAIN_SECONDS), [])
    assert work.repays_a_gpu(cores) == takes_a_gpu


def test_auto_tells_a_search_from_a_plain_conversion(inputs, attach, monkeypatch):
    attach(SimulatedGpu())
    monkeypatch.setattr(routing, "_START_SECONDS", 0)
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


@pytest.mark.parametrize("device", ["gpu", "cuda:", "cuda:-1", "cuda:0,", "cuda:a", "mps:1", "cuda:" + "9" * 5000])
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
def test_the_ring_fits_both_caps(count, extra, device_cap, large, attach, monkeypatch):
    monkeypatch.setattr(system, "resident_bytes", lambda: 300 * MIB * sum(gpu.is_started for gpu in gpus))
    gpus = [SimulatedGpu(index) for index in range(count)]
    attach(*gpus, chunk_bytes=None)
    job, options = JOBS["fp8"](large), {"device": "cuda:0,1"[: 4 + 2 * count], "max_device_memory": device_cap}

    def plan(max_memory):
        for gpu in gpus:
            gpu.is_started = False
        return job._plan(large / "out", max_memory=max_memory, threads=8, **options)._computation._executor

    least = plan("8GiB").budget.least
    with pytest.raises(RefusedError, match=f"at least {least // MIB}MiB"):
        plan(least - 6 * MIB)

    executor = plan(least + extra)
    ring, budget = executor._make_ring(), executor.budget
    assert len(ring) == budget.threads >= count and all(slot.size > budget.chunk_bytes for _, slot in ring)
    held = 300 * MIB * count + memory._COMPILER + sum(gpu.pinned for gpu in gpus) + budget.threads * budget.chunk_bytes
    assert held < budget.peak <= least + extra
    assert all(0 < memory.device_bytes(gpu.allocated) <= (device_cap or 512 * MIB) for gpu in gpus)
    assert gpus[0].pinned.bit_count() == 1  # torch would round any other size up.


@pytest.fixture
def plan_with_libraries(large, attach, monkeypatch):
    """Plans a job in a process that has yet to import torch and Triton, given the MiB that they and a context take."""
    gpu, imported = attach(SimulatedGpu(), chunk_bytes=None), []
    monkeypatch.setattr(memory, "_library_bytes", lambda: 0 if imported else 768 * MIB)
    monkeypatch.setattr(devices, "_open_gpus", lambda indexes: imported.append(1) or [gpu])

    def plan(libraries, context, cap, device="cuda"):
        imported.clear()
        gpu.is_started = False
        monkeypatch.setattr(
            system, "resident_bytes", lambda: (libraries * len(imported) + context * gpu.is_started) * MIB
        )
        try:
            return JOBS["fp8"](large).explain(max_memory=cap * MIB, threads=8, device=device)
        finally:
            assert system.resident_bytes() <= cap * MIB

    return plan


def test_the_libraries_count_with_what_they_really_take(plan_with_libraries):
    small, large = (plan_with_libraries(libraries, 150, 1024) for libraries in (300, 520))
    assert small.threads == 8 > large.threads
    assert small.min_memory < 900 * MIB and small.expected_memory < 1024 * MIB >= large.expected_memory
    assert plan_with_libraries(1300, 300, 1600, "auto").device == "cpu"


@pytest.mark.parametrize("cap", [700, 900, 1200])
def test_nothing_starts_that_could_pass_the_cap_and_the_refusal_names_one_that_works(cap, plan_with_libraries):
    with pytest.raises(RefusedError, match="at least") as refusal:
        plan_with_libraries(768, 320, cap)
    named = int(re.search(r"at least (\d+)MiB", str(refusal.value))[1])
    assert plan_with_libraries(768, 320, named).device == "cuda:0"
