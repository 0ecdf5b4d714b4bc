import pytest

from tests.support import llama_tensors, write_checkpoint


@pytest.fixture
def make_base(tmp_path_factory):
    """`make_base(tensors={...}, **config)` writes an eight-layer Llama with those changes. None removes an entry."""

    def make(layers=8, tensors=None, **settings):
        stored, config = llama_tensors(hidden=64, mlp=96, layers=layers)
        stored, config = stored | (tensors or {}), config | {"num_key_value_heads": 2} | settings
        for name in [name for name in stored if name.endswith(("k_proj.weight", "v_proj.weight"))]:
            stored[name] = stored[name][:32].clone()
        return write_checkpoint(
            tmp_path_factory.mktemp("base"),
            {name: tensor for name, tensor in stored.items() if tensor is not None},
            {key: value for key, value in config.items() if value is not None},
        )

    return make


@pytest.fixture
def base(make_base):
    return make_base()
