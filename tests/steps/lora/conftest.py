import pytest

from tests.steps.lora.peft_models import tiny_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(kind)` gives the folder of a small float32 model, as transformers saves it."""
    folders = {}

    def folder(kind):
        if kind not in folders:
            folders[kind] = tiny_model(kind, tmp_path_factory.mktemp(kind))
        return folders[kind]

    return folder
