import json
import os
import subprocess
from pathlib import Path

import pytest

from benchmarks.measure import peer_python
from tests.quick import OUTSIDE_FIXTURES, is_quick

# The tests run two at a time.
os.environ.setdefault("OMP_NUM_THREADS", "1")

try:
    from hypothesis import HealthCheck, settings
except ImportError:  # A GPU host runs its own tests without it.
    pass
else:
    settings.register_profile(
        "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--quick", action="store_true", help="run only fast tests that need no network or other environment"
    )


def pytest_ignore_collect(collection_path, config):
    if config.getoption("--quick") and collection_path.name.startswith("test_"):
        return not is_quick(collection_path) or None
    return None


def pytest_collection_modifyitems(config, items):
    if config.getoption("--quick"):
        items[:] = [item for item in items if OUTSIDE_FIXTURES.isdisjoint(item.fixturenames)]


@pytest.fixture(scope="session")
def smollm():
    from huggingface_hub import snapshot_download

    from tests.support import SMOLLM

    return Path(snapshot_download(SMOLLM, allow_patterns=["*.json", "*.txt", "*.md", "model.safetensors"]))


@pytest.fixture(scope="session")
def gpt2():
    from huggingface_hub import snapshot_download

    from tests.support import GPT2

    return Path(snapshot_download(GPT2, allow_patterns=["*.json", "*.txt", "*.md", "model.safetensors"]))


@pytest.fixture
def llama(tmp_path):
    """A small Llama on disk."""
    from tests.support import llama_tensors, write_checkpoint

    return write_checkpoint(tmp_path / "llama", *llama_tensors())


@pytest.fixture(scope="session")
def llmcompressor(tmp_path_factory):
    """`llmcompressor(source, scheme, ignore)` gives the folder it wrote. A scheme is a preset's name, or a dict."""
    command = [peer_python("llmcompressor"), "-P", Path(__file__).with_name("llmcompressor_oracle.py")]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as oracle:

        def run(source, scheme, ignore=("lm_head", "model.embed_tokens")):
            target = tmp_path_factory.mktemp("llmcompressor")
            print(json.dumps([str(source), str(target), scheme, list(ignore)]), file=oracle.stdin, flush=True)
            failure = json.loads(oracle.stdout.readline())
            assert failure is None, failure
            return target

        yield run
