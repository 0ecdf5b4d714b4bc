"""Builds and loads models with vLLM's own code, on a CPU and without its compiled parts. For vLLM's process only.

The config parsing, the model classes, the choice of scheme and the weight loaders are all vLLM's. Only the choice of
a kernel to multiply with is replaced, so what a particular GPU's kernels demand of a shape is not seen here.
"""

import contextlib
import importlib
import pkgutil
import re
import sys
import tempfile
from unittest.mock import MagicMock

import torch

# torchvision's operators are built for CUDA, and vLLM needs only its Python.
sys.modules["torchvision._meta_registrations"] = MagicMock()

from vllm import distributed  # noqa: E402
from vllm.config import set_current_vllm_config  # noqa: E402
from vllm.engine.arg_utils import EngineArgs  # noqa: E402
from vllm.model_executor.layers import quantization  # noqa: E402
from vllm.model_executor.layers.attention.mla_attention import MLACommonImpl  # noqa: E402
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors_moe  # noqa: E402
from vllm.model_executor.model_loader import get_model_loader  # noqa: E402
from vllm.model_executor.model_loader.utils import initialize_model  # noqa: E402
from vllm.model_executor.models import registry  # noqa: E402
from vllm.platforms import current_platform  # noqa: E402
from vllm.utils.torch_utils import set_default_torch_dtype  # noqa: E402

_LINEAR_KERNEL_CHOICE = re.compile(r"init_\w+_linear_kernel|choose_mp_linear_kernel")
_EXPERT_KERNEL_CHOICE = re.compile(r"select_\w+_moe_backend")
_EXPERT_SCHEMES = re.compile(r"w8a8_fp8|wna16|w4a4")


def configure(folder):
    arguments = EngineArgs(
        model=str(folder), dtype="bfloat16", max_model_len=64, enforce_eager=True, skip_tokenizer_init=True
    )
    return arguments.create_engine_config()


@contextlib.contextmanager
def built(config):
    """The model, with NaN in every float parameter, so that what a checkpoint leaves unfilled shows."""
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16), torch.no_grad():
        _join_groups(config)
        model = initialize_model(vllm_config=config, model_config=config.model_config)
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.data.fill_(torch.nan)
        yield model


def load(folder):
    config = configure(folder)
    with built(config) as model:
        get_model_loader(config.load_config).load_weights(model, config.model_config)
    return model


def _join_groups(config):
    """vLLM's layers ask for their process groups even when there is one process."""
    if not torch.distributed.is_initialized():
        distributed.init_distributed_environment(1, 0, f"file://{_MEETING_PLACE.name}/group", 0, "gloo")
    lacks_expert_group = config.model_config.is_moe and distributed.parallel_state._EP is None
    if lacks_expert_group:
        distributed.destroy_model_parallel()
    if not distributed.model_parallel_is_initialized():
        distributed.ensure_model_parallel_initialized(1, 1)


def _replace_kernel_choices():
    for method in ("fp8", "mxfp4", "compressed-tensors"):
        quantization.get_quantization_config(method)
    for found in pkgutil.iter_modules(compressed_tensors_moe.__path__):
        if _EXPERT_SCHEMES.search(found.name):
            importlib.import_module(f"{compressed_tensors_moe.__name__}.{found.name}")
    layers = [module for name, module in sys.modules.items() if name.startswith("vllm.model_executor.layers")]
    for module in layers:
        for name in list(vars(module)):
            if _LINEAR_KERNEL_CHOICE.fullmatch(name):
                setattr(module, name, _no_kernel)
            elif _EXPERT_KERNEL_CHOICE.fullmatch(name):
                setattr(module, name, _choosing(_usual_backend(module)))


def _no_kernel(*_, **__):
    return MagicMock(__name__="NoKernel")


def _choosing(backend):
    return lambda *_, **__: (backend, MagicMock())


def _usual_backend(module):
    """The backend for experts that most GPUs get, of those that the module knows."""
    for name, backends in vars(module).items():
        if name.lower().endswith("moebackend") and isinstance(backends, type):
            for usual in ("MARLIN", "TRITON"):
                if hasattr(backends, usual):
                    return getattr(backends, usual)
    return MagicMock()


def _without_sparse_attention(choose):
    return lambda backend, attn_selector_config, **options: choose(
        backend, attn_selector_config._replace(use_sparse=False), **options
    )


_MEETING_PLACE = tempfile.TemporaryDirectory()
# The CPU platform's check asks for a build of Triton that is not published.
type(current_platform).check_and_update_config = classmethod(lambda cls, config: None)
# Attention is never run, and neither are the activations that some layers look up as they are built.
type(current_platform).get_attn_backend_cls = staticmethod(
    _without_sparse_attention(current_platform.get_attn_backend_cls)
)
MLACommonImpl.is_sparse = True
for activation in ("gelu_new", "gelu_fast", "gelu_quick"):
    setattr(torch.ops._C, activation, MagicMock())
registry._run_in_subprocess = lambda function: function()
_replace_kernel_choices()
