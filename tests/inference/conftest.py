from functools import partialmethod

import pytest

from tests.inference.support import write_reader
from tools.transformers_loading import save_tiny


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """Where unfinished work is kept."""
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    return tmp_path / "assets"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(model_type)` gives a folder, which must not be changed."""
    root = tmp_path_factory.mktemp("tiny")
    return lambda name: root / name if (root / name).exists() else save_tiny(name, root / name)


@pytest.fixture(scope="session")
def reader(tmp_path_factory):
    return write_reader(tmp_path_factory.mktemp("reader"))


@pytest.fixture
def runs(monkeypatch):
    """The label and the thread limit of each work that computes."""
    from lazyckpt.inference.calibration import CalibrationWork
    from lazyckpt.inference.gptq.work import GptqWork
    from lazyckpt.inference.sensitivity import SensitivityWork

    seen = []

    def watched(work, compute, limits, *others):
        seen.append((work.label, limits.threads))
        compute(work, limits, *others)

    for kind in (CalibrationWork, SensitivityWork, GptqWork):
        monkeypatch.setattr(kind, "compute", partialmethod(watched, kind.compute))
    return seen
