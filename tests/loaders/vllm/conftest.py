import pytest

from tests.loaders.vllm.process import VllmProcess
from tests.loaders.vllm.sweep import Sweep


@pytest.fixture(scope="session")
def vllm():
    with VllmProcess() as process:
        yield process


@pytest.fixture(scope="session")
def sweep(vllm, tmp_path_factory):
    return Sweep(vllm, tmp_path_factory.mktemp("vllm"))
