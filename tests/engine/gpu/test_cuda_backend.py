"""The CUDA backend, against stand-ins that have the signatures of torch's own functions."""

import contextlib
import threading
import types
from unittest import mock

import pytest
import torch
import triton
from torch.overrides import TorchFunctionMode

from lazyckpt.engine.gpu import cuda
from lazyckpt.engine.gpu.backend import UnusableError
from lazyckpt.errors import JobError
from tests.engine.gpu.jobs import JOBS, files
from tests.engine.gpu.simulated import SimulatedGpu


@pytest.fixture
def fake(monkeypatch):
    """An sm_90 and an sm_75."""
    models = [types.SimpleNamespace(name="New", major=9, minor=0), types.SimpleNamespace(name="Old", major=7, minor=5)]
    for name, effect in {
        "is_available": lambda: True,
        "device_count": lambda: len(models),
        "get_device_properties": models.__getitem__,
        "mem_get_info": lambda index: (5, 9),
        "device": lambda index: contextlib.nullcontext(),
    }.items():
        monkeypatch.setattr(torch.cuda, name, mock.create_autospec(getattr(torch.cuda, name), side_effect=effect))
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)


def test_only_recent_gpus_and_libraries_are_usable(fake, monkeypatch):
    assert [(gpu.label, gpu.model, gpu.free_bytes()) for gpu in cuda.open_gpus(None)] == [("cuda:0", "New", 5)]
    with pytest.raises(UnusableError, match=r"cuda:1 \(Old\) has compute capability 7.5"):
        cuda.open_gpus([0, 1])
    with pytest.raises(UnusableError, match="there is no cuda:2"):
        cuda.open_gpus([2])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UnusableError, match="torch finds no GPU"):
        cuda.open_gpus(None)
    monkeypatch.setattr(triton, "__version__", "3.5.1")
    with pytest.raises(UnusableError, match=r"triton 3\.5\.1 is older than 3\.6"):
        cuda.open_gpus(None)


class _QueuedCopies(TorchFunctionMode):
    def __init__(self, stream):
        super().__init__()
        self._stream = stream

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.copy_ and kwargs == {"non_blocking": True}:
            return self._stream.copy(*args)
        return function(*args, **(kwargs or {}))


@pytest.fixture
def simulated(fake, monkeypatch):
    """torch's interface over a simulated GPU, on which work in the wrong stream or order gives wrong bytes."""
    gpu = SimulatedGpu()
    callers_stream = gpu.stream()
    current = threading.local()
    empty = torch.empty

    @contextlib.contextmanager
    def in_stream(stream):
        current.stream = stream.queue
        with _QueuedCopies(stream.queue):
            yield
        del current.stream

    def new_stream(index):
        queue = gpu.stream()
        return types.SimpleNamespace(queue=queue, wait_event=lambda event: queue.wait(event.recorded))

    def new_event(blocking):
        event = types.SimpleNamespace(synchronize=lambda: event.recorded.synchronize())
        event.record = lambda stream: setattr(event, "recorded", stream.queue.record())
        return event

    def allocate(*sizes, device="cpu", pin_memory=False, **options):
        if str(device) == "cpu":
            return gpu.pin(*sizes) if pin_memory else empty(*sizes, **options)
        block = gpu.allocate(*sizes)
        # The caller has freed this block, but its own stream is yet to write to it, at the worst moment.
        callers_stream.queue.append(lambda: block.fill_(0xFF))
        gpu.after_kernel = lambda name, arguments: gpu.run_until(callers_stream.record())
        return block

    def queued_kernel(name):
        return lambda *arguments: getattr(current, "stream", callers_stream).launch(name, arguments)

    waiting = types.SimpleNamespace(synchronize=lambda: callers_stream.record().synchronize())
    for name, replacement in {
        "device": lambda index: contextlib.nullcontext(),
        "stream": in_stream,
        "Stream": new_stream,
        "Event": new_event,
        "current_stream": lambda index: waiting,
        "mem_get_info": lambda index: (1 << 30, 1 << 30),
    }.items():
        monkeypatch.setattr(torch.cuda, name, replacement)
    monkeypatch.setattr(torch, "empty", allocate)
    monkeypatch.setattr(cuda, "kernel", queued_kernel)
    monkeypatch.setattr("lazyckpt.engine.gpu.memory._TARGET_CHUNK", 64 << 10)
    return gpu


@pytest.mark.triton
def test_a_conversion_through_torchs_streams_and_events_gives_the_cpus_files(inputs, tmp_path, simulated):
    for device in ("cuda:0", "cpu"):
        JOBS["nvfp4 and back"](inputs).save(tmp_path / device, device=device, max_memory="4GiB")
    assert simulated.launched
    assert files(tmp_path / "cuda:0") == files(tmp_path / "cpu")


@pytest.mark.triton
def test_it_would_not_if_new_memory_did_not_wait_for_the_callers_stream(inputs, tmp_path, simulated, monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_stream", lambda index: mock.Mock())
    with pytest.raises(JobError, match="did not give the CPU's bytes"):
        JOBS["fp8"](inputs).save(tmp_path / "out", device="cuda:0", max_memory="4GiB", threads=1)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 MiB"), MemoryError),
        (RuntimeError("Triton Error [CUDA]: out of memory"), MemoryError),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), RuntimeError),
    ],
)
def test_running_out_of_memory_is_told_from_other_errors(error, expected, fake, monkeypatch):
    monkeypatch.setattr(torch, "empty", mock.Mock(side_effect=error))
    with pytest.raises(expected):
        cuda.open_gpus([0])[0].pin(64)


def test_blackwell_needs_a_triton_that_does_not_fuse(fake, monkeypatch):
    torch.cuda.get_device_properties(0).major = 10
    monkeypatch.setattr(triton, "__version__", "3.7.0")
    assert cuda.open_gpus([0])
    monkeypatch.setattr(triton, "__version__", "3.6.0")
    with pytest.raises(UnusableError, match=r"needs Triton 3\.7"):
        cuda.open_gpus([0])


@pytest.mark.parametrize(("cap", "share"), [(None, 0.75), (2, 3 / 9), (8, 0.75)])
def test_a_run_of_the_model_lowers_torchs_limit_and_restores_it(cap, share, fake, monkeypatch):
    shares = [0.75]
    for name, effect in {
        "get_per_process_memory_fraction": lambda index: shares[-1],
        "set_per_process_memory_fraction": lambda fraction, index: shares.append(fraction),
        "memory_reserved": lambda index: 1,
        "default_stream": lambda index: None,
        "stream": lambda stream: contextlib.nullcontext(),
    }.items():
        monkeypatch.setattr(torch.cuda, name, mock.create_autospec(getattr(torch.cuda, name), side_effect=effect))
    old = cuda.visible_gpus(None)[1]  # It cannot run the kernels, but it can run a model.
    with old.running_model(cap):
        assert shares[-1] == share
    assert shares[-1] == 0.75
