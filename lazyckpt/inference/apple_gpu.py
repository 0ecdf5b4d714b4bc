"""Runs a model on Apple's GPU, through torch's `mps` device. See https://docs.pytorch.org/docs/stable/mps.html.

That GPU shares the host's memory, so nothing is kept on it between uses. It has no float64, and little of torch's
linear algebra, so sums over many tokens and GPTQ's Hessians are left to the CPU.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from lazyckpt.engine.budget import Limits
from lazyckpt.engine.devices import APPLE_GPU
from lazyckpt.errors import JobError, RefusedError
from lazyckpt.storage.sizes import format_memory

DEVICE = torch.device(APPLE_GPU)
_TO_DO_WITHOUT = "Choose device auto or cpu (--device) to do without."


def for_arithmetic(device: torch.device) -> torch.device:
    """Where float64 sums and factorizations go when a model runs on `device`: there too, unless it is Apple's GPU."""
    return torch.device("cpu") if device.type == DEVICE.type else device


def in_float64(tensor: Tensor) -> Tensor:
    """A tensor's values in float64, on the device `for_arithmetic`."""
    return tensor.to(for_arithmetic(tensor.device)).double()


def trim_cache(device: torch.device, room: int) -> None:
    """Has torch give back the freed memory of Apple's GPU, if that GPU holds more than `room` bytes."""
    if device.type == DEVICE.type and torch.mps.driver_allocated_memory() > room:
        torch.mps.empty_cache()


@contextmanager
def running_model(limits: Limits, needed: int) -> Iterator[torch.device]:
    """A context for a run that needs so many bytes of the GPU at a time. It explains that GPU's failures."""
    if not torch.backends.mps.is_available():
        raise RefusedError(f"This job cannot run on {APPLE_GPU}: torch finds no Apple GPU. {_TO_DO_WITHOUT}")
    if limits.max_device_memory is not None and limits.max_device_memory < needed:
        raise RefusedError(
            f"max_device_memory is {format_memory(limits.max_device_memory)}, but running the model needs "
            f"{format_memory(needed)}. Raise max_device_memory (--max-device-memory)."
        )
    try:
        yield DEVICE
    except (RuntimeError, TypeError, RefusedError) as error:
        failure = error.__cause__ if isinstance(error, RefusedError) else error  # It may have come from a model's code.
        if "MPS" not in str(failure):  # torch names it for a missing operator or dtype, and when it is out of memory.
            raise
        cause = str(failure).partition("\n")[0].partition(". ")[0].rstrip(".")
        raise JobError(f"Apple's GPU cannot run this model: {cause}. {_TO_DO_WITHOUT}") from error
    finally:
        torch.mps.empty_cache()
