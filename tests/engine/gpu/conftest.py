import pytest

from tests.engine.gpu.jobs import write_inputs


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("inputs"))


@pytest.fixture
def attach(monkeypatch):
    """`attach(*gpus)` makes them this host's, and any job large enough for them. Chunks become small, to be many."""
    from lazyckpt.engine import devices
    from lazyckpt.engine.gpu import memory, routing
    from lazyckpt.storage import system

    def attach(*gpus, chunk_bytes=64 << 10):
        monkeypatch.setattr(system, "has_gpu_driver", lambda: True)
        monkeypatch.setattr(devices, "_open_gpus", lambda indexes: [gpus[i] for i in indexes or range(len(gpus))])
        monkeypatch.setattr(routing, "_START_SECONDS", -1)
        if chunk_bytes:
            monkeypatch.setattr(memory, "_TARGET_CHUNK", chunk_bytes)
        return gpus[0]

    return attach
