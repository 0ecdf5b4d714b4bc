import warnings

import pytest
import torch


@pytest.fixture
def megatron_load():
    """`megatron_load(folder)` gives the tensors as megatron-core loads them."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from megatron.core.dist_checkpointing import load_plain_tensors

    def load(folder):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return {name: value for name, value in load_plain_tensors(str(folder)).items() if torch.is_tensor(value)}

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield load
    torch.distributed.destroy_process_group()
