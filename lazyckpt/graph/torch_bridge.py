"""Host arrays as torch tensors, and back. Importing this module does not import torch."""

from typing import Any

from lazyckpt.errors import import_extra
from lazyckpt.graph.device import HostArray
from lazyckpt.graph.dtypes import DType


def as_torch(array: HostArray, dtype: DType) -> Any:
    """A torch tensor of `dtype` that shares memory with `array`, which is of the carrier type."""
    torch = import_extra("torch", "torch", "A torch tensor")
    return torch.from_numpy(array).view(getattr(torch, dtype.name))


def from_torch(tensor: Any, dtype: DType) -> HostArray:
    """The values of a tensor of `dtype`, in its carrier type. They share its memory if that is on the CPU."""
    torch = import_extra("torch", "torch", "A torch tensor")
    plain = tensor.detach().cpu().resolve_conj().resolve_neg()
    array: HostArray = plain.view(getattr(torch, dtype.carrier.name)).numpy()
    return array
