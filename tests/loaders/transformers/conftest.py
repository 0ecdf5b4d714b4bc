import functools

import pytest
import torch

from tools.transformers_loading import save_tiny


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(model_type, dtype)` gives the folder of a tiny random model, which is not to be changed."""

    @functools.cache
    def folder_of(model_type, dtype=torch.bfloat16):
        return save_tiny(model_type, tmp_path_factory.mktemp(model_type), dtype)

    return folder_of


@pytest.fixture(autouse=True)
def plain_transformers(monkeypatch):
    """Earlier tests may have switched on ModelOpt's checkpointing, which loads in its own way for good."""
    from transformers import PreTrainedModel

    if original := getattr(PreTrainedModel, "_modelopt_cache", {}).get("from_pretrained"):
        monkeypatch.setattr(PreTrainedModel, "from_pretrained", classmethod(original.__func__))
