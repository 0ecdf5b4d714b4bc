import pytest
import torch

from lazyckpt import Checkpoint
from tests.inference.conftest import scratch  # noqa: F401
from tests.steps.scaling.support import scaled, write_original


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("scaling")
    scaled(Checkpoint.open(write_original(root / "original"))).save(root / "scaled")
    write_original(root / "narrow", torch.bfloat16)
    return root


@pytest.fixture
def original(folders):
    return Checkpoint.open(folders / "original")


@pytest.fixture
def dense(folders):
    """The original with scaled channels, in float32, read from a folder."""
    return Checkpoint.open(folders / "scaled")


@pytest.fixture
def narrow(folders):
    """The original in bfloat16."""
    return Checkpoint.open(folders / "narrow")
