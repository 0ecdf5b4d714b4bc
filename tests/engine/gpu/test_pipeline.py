"""The real pipeline and kernels, on a simulated device."""

import ast
import contextlib
import itertools
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

from lazyckpt import Checkpoint
from lazyckpt.engine import gpu as gpu_package
from lazyckpt.engine.budget import Limits
from lazyckpt.engine.compute import Computation
from lazyckpt.engine.gpu import pipeline
from lazyckpt.engine.gpu.proving import Proofs
from lazyckpt.engine.materialize import materialize
from lazyckpt.engine.schedule import Task
from lazyckpt.errors import JobError, LazyCkptWarning, RefusedError
from lazyckpt.graph import views
from lazyckpt.graph.cast import cast
from lazyckpt.graph.dtypes import BFLOAT16, FLOAT32, INT64, UINT8
from lazyckpt.graph.passes import collect_into
from lazyckpt.graph.stored import constant
from tests.engine.gpu.jobs import JOBS, files, model, spoil, write_inputs, write_llama
from tests.engine.gpu.simulated import SimulatedGpu
from tests.engine.staged_jobs import Intermediate
from tests.kernels.cases import F16, F32, codes, normal
from tests.support import write_checkpoint

pytestmark = pytest.mark.triton

ROOMY = {"max_memory": "4GiB", "threads": 4}


@pytest.fixture
def on_cpu(inputs, tmp_path):
    def run(job, folder=inputs):
        JOBS[job](folder).save(tmp_path / "cpu", device="cpu", overwrite=True)
        return files(tmp_path / "cpu")

    return run


@pytest.fixture
def cpu_chunks(monkeypatch):
    """The chunks with kernels that the CPU computed in the GPU's place."""
    chunks, process = [], pipeline.Schedule.compute_on

    def noting(schedule, device, chunk):
        in_gpu_job = isinstance(device, pipeline._CheckingCpu)
        if in_gpu_job and any(link.kernels for link in pipeline.chain(chunk.task.producer)):
            chunks.append(chunk)
        process(schedule, device, chunk)

    monkeypatch.setattr(pipeline.Schedule, "compute_on", noting)
    return chunks


@pytest.fixture
def unchecked(monkeypatch):
    """Without the comparison on first chunks, so that a fault reaches the output."""
    monkeypatch.setattr(pipeline._CheckingCpu, "agrees", lambda *arguments: True)


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.filterwarnings("ignore::lazyckpt.errors.LazyCkptWarning")
def test_a_conversion_gives_the_cpus_files(job, inputs, tmp_path, attach, on_cpu, cpu_chunks):
    gpu = attach(SimulatedGpu(seed=len(job)))
    report = JOBS[job](inputs).save(tmp_path / "gpu", device="cuda", **ROOMY)
    assert files(tmp_path / "gpu") == on_cpu(job)
    assert report.plan.device == "cuda:0" and gpu.launched and not cpu_chunks and gpu.idle
    stages = itertools.cycle(["upload", "compute", "download"])
    assert all(stream.kinds <= {stage} for stream, stage in zip(gpu.streams, stages, strict=False))


def test_a_gguf_of_k_types_has_the_cpus_bytes(tmp_path, attach, monkeypatch):
    monkeypatch.setattr("lazyckpt_kernels.gpu.ggml_k.LANES", 4096)  # The interpreter's time goes by programs.
    gpu = attach(SimulatedGpu(), chunk_bytes=None)
    job = Checkpoint.open(write_llama(tmp_path / "model")).keep_layers([0]).quantize("q4_k_m")
    for device in ("cuda", "cpu"):
        (tmp_path / device).mkdir()
        job.save(tmp_path / device / "model.gguf", device=device, **ROOMY)
    assert files(tmp_path / "cuda") == files(tmp_path / "cpu")
    assert sum(name.startswith("ggml_k.") for name in gpu.launched) >= 9
    assert {"ggml_k.encode_with_minimums", "ggml_k.encode_centred"} <= set(gpu.launched)


def test_threads_wait_for_a_proof_only_if_their_own_calls_are_unproven():
    proofs, asked = Proofs(required=True), []

    def ask(calls):
        with proofs.turn(calls) as is_unproven:
            asked.append((calls, is_unproven))

    proofs.record("old")
    with proofs.turn("new") as is_unproven:
        threads = [threading.Thread(target=ask, args=(calls,)) for calls in ("new", "new", "old")]
        for thread in threads:
            thread.start()
        threads[-1].join()
        assert is_unproven and asked == [("old", False)]
        proofs.record("new")
    for thread in threads:
        thread.join()
    assert asked[1:] == [("new", False)] * 2


def foreign_layout(method):
    """Tensors and a config as another tool writes them, and the kernels that they lead to."""
    if method == "mxfp4":
        name = "model.layers.0.mlp.experts.down_proj"
        arrays = {f"{name}_blocks": codes(2, 64, 2, 16), f"{name}_scales": codes(2, 64, 2) % 16 + 112}
        config = {"model_type": "gpt_oss", "quantization_config": {"quant_method": method}}
        return arrays, config, {"fp4.decode_mx_transposed", "fp4.encode_mx_transposed"}
    arrays = {"qzeros": codes(4, 8, dtype="int32") & 0x77777777, "scales": normal((4, 64), F16).view("float16")}
    if method == "gptq":
        arrays |= {"qweight": codes(16, 64, dtype="int32"), "g_idx": np.arange(128, dtype="int32") % 4}
        settings, decoder = {"desc_act": True, "sym": False}, "integer.decode_indexed"
    else:
        arrays |= {"qweight": codes(128, 8, dtype="int32")}
        settings, decoder = {"version": "gemm", "zero_point": True}, "integer.decode_interleaved"
    settings |= {"quant_method": method, "bits": 4, "group_size": 32}
    arrays = {f"model.layers.0.mlp.down_proj.{part}": array for part, array in arrays.items()}
    return arrays, {"model_type": "llama", "quantization_config": settings}, {decoder, "integer.unpack_rows"}


@pytest.mark.parametrize("method", ["gptq", "awq", "mxfp4"])
def test_transposed_and_packed_layouts(method, tmp_path, attach, cpu_chunks):
    arrays, config, kernels = foreign_layout(method)
    write_checkpoint(tmp_path / "model", {name: torch.from_numpy(array) for name, array in arrays.items()}, config)
    gpu, job = attach(SimulatedGpu()), model(tmp_path).dequantize()
    job = job.quantize("mxfp4") if method == "mxfp4" else job
    job.save(tmp_path / "gpu", device="cuda", **ROOMY)
    job.save(tmp_path / "cpu", device="cpu")
    assert files(tmp_path / "gpu") == files(tmp_path / "cpu") and kernels <= set(gpu.launched) and not cpu_chunks


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_statistics_cannot_deadlock_the_ring(threads, inputs, tmp_path, attach, on_cpu):
    attach(SimulatedGpu(seed=threads))
    JOBS["nvfp4"](inputs).save(tmp_path / "gpu", device="cuda", max_memory="4GiB", threads=threads)
    assert files(tmp_path / "gpu") == on_cpu("nvfp4")


def waits_in_the_pipeline():
    """Every call that orders a stream or the host after an event, in the order written."""
    for path in sorted(Path(gpu_package.__file__).parent.glob("*.py")):
        if path.name != "cuda.py":
            calls = [item for item in ast.walk(ast.parse(path.read_text())) if isinstance(item, ast.Call)]
            lines = [call.lineno for call in calls if getattr(call.func, "attr", "") in ("wait", "synchronize")]
            yield from ((str(path), line) for line in sorted(lines))


def fail_launch(gpu, number, error):
    def on_queue(name, arguments):
        if len(gpu.launched) >= number:
            raise error

    gpu.on_queue = on_queue


def ordering_holds(wait, inputs, folder, attach, expected):
    """Whether a job gives the right files, and a failed launch leaves no work behind that could touch freed memory."""
    attach(SimulatedGpu(ignored_wait=wait))
    try:
        JOBS["fp8"](inputs).save(folder / "gpu", device="cuda", **ROOMY)
    except RefusedError:  # Noise in place of weights, or of a flag.
        return False
    gpu = attach(SimulatedGpu(ignored_wait=wait))
    fail_launch(gpu, 0, RuntimeError("no"))
    with pytest.raises(JobError):
        JOBS["fp8"](inputs).save(folder / "failed", device="cuda", **ROOMY)
    return files(folder / "gpu") == expected and gpu.idle


@pytest.mark.parametrize("wait", [None, *waits_in_the_pipeline()], ids=lambda wait: str(wait and wait[1]))
def test_every_wait_is_needed(wait, inputs, tmp_path, attach, on_cpu, unchecked):
    assert ordering_holds(wait, inputs, tmp_path, attach, on_cpu("fp8")) == (wait is None)


def test_stages_of_different_chunks_overlap(inputs, tmp_path, attach, monkeypatch):
    """The device runs nothing until three chunks are queued, which needs threads that do not wait for each other."""
    gpu = attach(SimulatedGpu())
    monkeypatch.setattr(Proofs, "turn", lambda proofs, calls: contextlib.nullcontext(enter_result=False))
    run_until, deadline, queued_at_start = gpu.run_until, time.monotonic() + 60, []

    def held_back(event):
        while len(gpu.launched) < 3 and time.monotonic() < deadline:
            time.sleep(0.001)
        queued_at_start.append(len(gpu.launched))
        run_until(event)

    gpu.run_until = held_back
    JOBS["fp8"](inputs).save(tmp_path / "gpu", device="cuda", **ROOMY)
    assert queued_at_start[0] >= 3


def test_several_gpus_share_the_chunks(inputs, tmp_path, attach, on_cpu):
    gpus = [SimulatedGpu(index, seed=index) for index in range(3)]
    attach(*gpus, chunk_bytes=1)
    report = JOBS["cast"](inputs).save(tmp_path / "gpu", device="cuda:0,2", **ROOMY)
    assert files(tmp_path / "gpu") == on_cpu("cast")
    assert report.plan.device == "cuda:0,2" and [bool(gpu.launched) for gpu in gpus] == [True, False, True]


def test_only_converted_weights_travel_and_each_once(inputs, tmp_path, attach):
    gpu = attach(SimulatedGpu())
    model(inputs).fake_quantize("fp8", include="q_proj").save(tmp_path / "gpu", device="cuda", **ROOMY)
    assert 128 * 128 * 2 <= gpu.uploaded < 128 * 128 * 2 + 1024
    assert {"fp8.encode_rows", "fp8.decode"} <= set(gpu.launched)


def test_a_stage_is_computed_and_read_on_the_device(attach, cpu_chunks):
    attach(SimulatedGpu())
    narrow = cast(constant(normal((40, 24), F32), FLOAT32), BFLOAT16, "x")
    node = cast(views.transpose(Intermediate(narrow, "narrow x")), FLOAT32, "x")
    out = np.empty(node.shape, node.dtype.carrier)
    Computation([node], Limits(4 << 30, 2, "cuda")).run([Task(node, collect_into(out))])
    assert not cpu_chunks
    assert out.tobytes() == materialize(cast(views.transpose(narrow), FLOAT32, "x")).tobytes()


def test_views_between_kernels_stay_on_the_device(attach, cpu_chunks):
    attach(SimulatedGpu())
    narrow = cast(constant(normal((6, 40, 24), F32), FLOAT32), BFLOAT16, "x")
    turned = views.permute(views.sliced(narrow, [range(1, 6, 2), range(40), range(1, 21)]), (2, 0, 1))
    joined = views.reshape(views.concatenate([turned, turned], 1), (15, 320))
    shifted = views.sliced(views.reshape(views.reinterpret(narrow, UINT8), (11520,)), [range(3, 803)])
    scalar = views.reshape(views.sliced(narrow, [range(1, 2)] * 3), ())
    for node in (joined, views.transpose(joined), views.reinterpret(shifted, INT64), cast(scalar, FLOAT32, "x")):
        out = np.empty(node.shape, node.dtype.carrier)
        Computation([node], Limits(4 << 30, 2, "cuda")).run([Task(node, collect_into(out))])
        assert out.tobytes() == materialize(node).tobytes()
    assert not cpu_chunks


def flip_a_bit(name, arguments):
    arguments[2].reshape(-1)[-1] ^= 1


@contextlib.contextmanager
def warns_once(pattern):
    with pytest.warns(LazyCkptWarning, match=pattern) as caught:
        yield
    assert len(caught) == 1


def test_auto_falls_back_when_a_kernel_differs(inputs, tmp_path, attach, on_cpu):
    attach(SimulatedGpu()).after_kernel = flip_a_bit
    with warns_once("cuda:0 did not give the CPU's bytes in fp8.encode_rows"):
        JOBS["fp8"](inputs).save(tmp_path / "gpu", **ROOMY)
    assert files(tmp_path / "gpu") == on_cpu("fp8")


def test_a_lossy_last_step_does_not_hide_an_earlier_kernels_error(inputs, tmp_path, attach):
    def lose_a_low_bit(name, arguments):
        if name == "dense.cast":
            arguments[1].view(torch.int32)[5] ^= 1

    attach(SimulatedGpu()).after_kernel = lose_a_low_bit
    job = model(inputs).select("*_proj").cast("float32").quantize("int4")
    with pytest.raises(JobError, match="did not give the CPU's bytes"):
        job.save(tmp_path / "gpu", device="cuda", **ROOMY)


def test_a_job_runs_in_inference_mode(inputs, tmp_path, attach, on_cpu):
    attach(SimulatedGpu())
    with torch.inference_mode():
        JOBS["fp8"](inputs).save(tmp_path / "gpu", device="cuda", **ROOMY)
    assert files(tmp_path / "gpu") == on_cpu("fp8")


def test_a_required_gpu_that_differs_is_an_error(inputs, tmp_path, attach):
    attach(SimulatedGpu()).after_kernel = flip_a_bit
    with pytest.raises(JobError, match=r"did not give the CPU's bytes.*--device cpu"):
        JOBS["fp8"](inputs).save(tmp_path / "gpu", device="cuda", **ROOMY)
    assert not (tmp_path / "gpu").exists()


def test_a_flag_that_the_cpu_does_not_raise_is_a_fault_of_the_gpu(inputs, tmp_path, attach, on_cpu):
    attach(SimulatedGpu()).after_kernel = lambda name, arguments: arguments[-1].fill_(1)
    with warns_once("did not give the CPU's bytes"):
        JOBS["fp8"](inputs).save(tmp_path / "gpu", **ROOMY)
    assert files(tmp_path / "gpu") == on_cpu("fp8")


@pytest.mark.parametrize("threads", [1, 8])
def test_only_first_chunks_are_computed_twice(threads, inputs, tmp_path, attach, monkeypatch):
    gpu, checks, agrees = attach(SimulatedGpu()), [], pipeline._CheckingCpu.agrees
    monkeypatch.setattr(pipeline._CheckingCpu, "agrees", lambda *arguments: checks.append(1) or agrees(*arguments))
    JOBS["fp8"](inputs).save(tmp_path / "gpu", max_memory="4GiB", threads=threads)
    assert len(checks) == 2 < len(gpu.launched)  # One for each width of weight.


@pytest.mark.parametrize(
    ("device", "error", "message"),
    [
        ("auto", RuntimeError("no C compiler"), "no C compiler"),
        ("auto", MemoryError(), "ran out of memory"),
        ("cuda", MemoryError(), "ran out of memory"),
    ],
)
def test_a_failure_midway_loses_nothing(device, error, message, inputs, tmp_path, attach, on_cpu):
    fail_launch(attach(SimulatedGpu()), 2, error)
    with warns_once(message):
        JOBS["fp8"](inputs).save(tmp_path / "gpu", device=device, **ROOMY)
    assert files(tmp_path / "gpu") == on_cpu("fp8")


@pytest.mark.parametrize("name", ["fp8", "nvfp4"])
def test_weights_cut_into_ranges_give_the_same_bytes(name, inputs, tmp_path, attach, on_cpu, monkeypatch):
    expected = on_cpu(name)
    attach(SimulatedGpu())
    monkeypatch.setattr("lazyckpt.engine.ranges.RANGE_BYTES", 10_000)
    JOBS[name](inputs).save(tmp_path / "gpu", device="cuda", **ROOMY)
    assert files(tmp_path / "gpu") == expected


def test_the_cpu_resumes_what_a_required_gpu_left(inputs, tmp_path, attach):
    job, options = JOBS["fp8"](inputs), {"max_shard_size": 20_000, "max_memory": "4GiB", "threads": 1}
    fail_launch(attach(SimulatedGpu()), 3, RuntimeError("illegal memory access"))
    with pytest.raises(JobError, match=r"cuda:0 failed.*illegal memory access"):
        job.save(tmp_path / "gpu", device="cuda", **options)
    job.save(tmp_path / "gpu", device="cpu", **options)
    job.save(tmp_path / "cpu", device="cpu", **options)
    assert files(tmp_path / "gpu") == files(tmp_path / "cpu")


def test_a_crowded_gpu_gets_fewer_slots(inputs, tmp_path, attach, on_cpu, cpu_chunks):
    gpu = attach(SimulatedGpu(memory=100_000))
    JOBS["fp8"](inputs).save(tmp_path / "gpu", device="cuda", **ROOMY)
    assert files(tmp_path / "gpu") == on_cpu("fp8") and gpu.launched and not cpu_chunks


def test_a_full_gpu(inputs, tmp_path, attach, on_cpu):
    attach(SimulatedGpu(memory=0))
    with pytest.raises(JobError, match="cuda:0 could not start: it ran out of memory"):
        JOBS["fp8"](inputs).save(tmp_path / "gpu", device="cuda", **ROOMY)
    with warns_once("ran out of memory"):
        JOBS["fp8"](inputs).save(tmp_path / "gpu", **ROOMY)
    assert files(tmp_path / "gpu") == on_cpu("fp8")


def test_a_chunk_that_outgrows_its_slot_goes_to_the_cpu(inputs, tmp_path, attach, on_cpu, monkeypatch, cpu_chunks):
    attach(SimulatedGpu())
    monkeypatch.setattr(pipeline, "slot_bytes", lambda size: 40 << 10)
    JOBS["fp8"](inputs).save(tmp_path / "gpu", device="cuda", **ROOMY)
    assert files(tmp_path / "gpu") == on_cpu("fp8") and cpu_chunks


def test_nan_keeps_the_cpus_bits_or_is_refused(tmp_path, attach, on_cpu, cpu_chunks):
    def like_hardware(name, arguments):
        if name == "dense.cast":
            arguments[1][arguments[1].view(torch.float16).isnan()] = 0x7FFF

    spoil(write_inputs(tmp_path))
    attach(SimulatedGpu()).after_kernel = like_hardware
    with warnings.catch_warnings():
        warnings.simplefilter("error", LazyCkptWarning)
        JOBS["cast"](tmp_path).save(tmp_path / "gpu", **ROOMY)
    assert files(tmp_path / "gpu") == on_cpu("cast", tmp_path) and len(cpu_chunks) == 1
    with pytest.raises(RefusedError, match="q_proj"):
        JOBS["fp8"](tmp_path).save(tmp_path / "refused", device="cuda", **ROOMY)
