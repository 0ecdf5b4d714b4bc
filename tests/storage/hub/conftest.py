import threading

import pytest
from huggingface_hub import constants

from lazyckpt.storage.hub import connections
from lazyckpt.storage.remote import retry
from tests.storage.hub.loopback import LoopbackHub


class FastClock(retry.Clock):
    """Sleeping takes no time. Threads that sleep side by side move it on only once."""

    def __init__(self):
        super().__init__()
        self.seconds = 0.0
        self.pauses = []
        self._seen = threading.local()

    def now(self):
        self._seen.seconds = self.seconds
        return self.seconds

    def sleep(self, seconds, stopped):
        if not stopped.is_set():
            self.pauses.append(seconds)
            self.seconds = max(self.seconds, self._seen.seconds + seconds)


@pytest.fixture
def clock(hub):
    return retry.clock


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A loopback Hub that this process, and any it starts, takes for the real one. Xet is off; waits are skipped."""
    monkeypatch.setattr(retry, "clock", FastClock())
    with LoopbackHub() as hub:
        home = tmp_path / "home"
        for name, value in hub.environment(home).items():
            monkeypatch.setenv(name, value)
        settings = {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_ASSETS_CACHE": str(home / "assets"),
            "HF_TOKEN_PATH": str(home / "token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        yield hub
    # Each test has a port of its own, so kept connections would pile up.
    while connections._idle:
        for connection in connections._idle.popitem()[1]:
            connection.close()


@pytest.fixture(params=["lfs", "xet"])
def transfer(request, hub, monkeypatch):
    """Runs a test once for each way of uploading."""
    if request.param == "xet":
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
        monkeypatch.setenv("HF_HUB_DISABLE_XET", "0")
        monkeypatch.setenv("HF_XET_CLIENT_RETRY_BASE_DELAY", "1ms")
    return request.param


@pytest.fixture
def source(hub, tmp_path):
    """The folder of a small Llama in three shards, which is also org/model on the Hub."""
    from tests.support import llama_tensors, write_checkpoint

    tensors, config = llama_tensors(hidden=256, mlp=768)
    shards = [dict(list(tensors.items())[number::3]) for number in range(3)]
    folder = write_checkpoint(tmp_path / "source", shards, config)
    (folder / "README.md").write_text("---\nlicense: apache-2.0\nbase_model: org/older\n---\n# Modèle\n")
    (folder / "tokenizer.model").write_bytes(b"\0binary" * 100)
    (folder / "licenses").mkdir()
    (folder / "licenses" / "empty note.txt").touch()
    hub.add("org/model", folder)
    return folder
