import pytest

from lazyckpt import Checkpoint
from tests.containers.gguf.models import write_llama
from tests.inference.conftest import runs, scratch  # noqa: F401
from tests.inference.support import random_ids, saved


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """A Llama with a tokenizer, whose rows are whole blocks of every type. It must not be changed."""
    return write_llama(tmp_path_factory.mktemp("fit") / "model", mlp=256)


@pytest.fixture(scope="session")
def calibration(source):
    """The saved calibration of `source` on `random_ids()`."""
    return saved(Checkpoint.open(source).calibrate(random_ids()), source.parent / "calibration.safetensors")
