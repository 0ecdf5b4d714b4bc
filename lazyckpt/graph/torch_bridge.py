"""Host arrays as torch tensors, and back. Importing this module does not import torch."""

from typing import Any

from lazyckpt.errors import import_extra
from lazyckpt.graph.device import HostArray
from lazyckpt.graph.dtypes import DType


def as_torch(array: HostArray, dtype: DType) -> Any:
    """Views a NumPy array's bits as a torch tensor of `dtype`, without a copy."""
    torch = import_extra("torch", "torch", "A torch tensor")
    return torch.from_numpy(array).view(getattr(torch, dtype.name))


def from_torch(tensor: Any, dtype: DType) -> HostArray:
    """Converts a torch tensor to NumPy, with narrow floats as integers. A CPU tensor's memory is shared."""
    torch = import_extra("torch", "torch", "A torch tensor")
    plain = tensor.detach().cpu().resolve_conj().resolve_neg()
    array: HostArray = plain.view(getattr(torch, dtype.carrier.name)).numpy()
    return array
