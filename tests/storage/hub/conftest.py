import pytest
from huggingface_hub import constants

from lazyckpt.storage.hub import client
from tests.storage.hub.loopback import LoopbackHub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A loopback Hub that this process, and any it starts, takes for the real one. Xet is off."""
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
        monkeypatch.setattr(client, "FIRST_BACKOFF_SECONDS", 0.001)
        yield hub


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
    (folder / "extras").mkdir()
    (folder / "extras" / "empty note.txt").touch()
    hub.add("org/model", folder)
    return folder
