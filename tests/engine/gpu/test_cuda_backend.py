"""The CUDA backend, against stand-ins that have the signatures of torch's own functions."""

import contextlib
import types
from unittest import mock

import pytest
import torch
import triton

from lazyckpt.engine.gpu import cuda
from lazyckpt.engine.gpu.backend import UnusableError


@pytest.fixture
def fake(monkeypatch):
    """An sm_90 and an sm_75. `current` holds the device and the stream that are in force."""
    current = []

    @contextlib.contextmanager
    def entering(item):
        current.append(item)
        try:
            yield
        finally:
            current.pop()

    models = [types.SimpleNamespace(name="New", major=9, minor=0), types.SimpleNamespace(name="Old", major=7, minor=5)]
    for name, effect in {
        "is_available": lambda: True,
        "device_count": lambda: len(models),
        "get_device_properties": models.__getitem__,
        "mem_get_info": lambda index: (5, 9),
        "device": entering,
        "stream": entering,
        "current_stream": None,
    }.items():
        monkeypatch.setattr(torch.cuda, name, mock.create_autospec(getattr(torch.cuda, name), side_effect=effect))
    for name in ("Stream", "Event"):
        instance = mock.create_autospec(getattr(torch.cuda, name), instance=True)
        monkeypatch.setattr(torch.cuda, name, mock.Mock(return_value=instance))
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    return current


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


def test_work_is_queued_on_its_own_device_and_stream(fake, monkeypatch):
    stream, seen = cuda.open_gpus([0])[0].stream(), []
    native = torch.cuda.Stream.return_value
    monkeypatch.setattr(cuda, "kernel", lambda name: lambda *arguments: seen.append((*fake, name, *arguments)))
    stream.launch("a.b", [1, 2])
    stream.copy(types.SimpleNamespace(copy_=lambda source, non_blocking: seen.append((*fake, non_blocking))), None)
    assert seen == [(0, native, "a.b", 1, 2), (0, native, True)] and not fake

    event = stream.record()
    stream.wait(event)
    event.record.assert_called_once_with(native)
    native.wait_event.assert_called_once_with(event)


def test_new_memory_waits_for_the_callers_stream(fake, monkeypatch):
    monkeypatch.setattr(torch, "empty", lambda size, dtype, device: (size, device))
    assert cuda.open_gpus([0])[0].allocate(64) == (64, "cuda:0")
    torch.cuda.current_stream.return_value.synchronize.assert_called_once_with()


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
