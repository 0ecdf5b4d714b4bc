"""Host arrays as torch tensors. Importing this module does not import torch."""

from typing import Any

from lazyckpt.errors import import_extra
from lazyckpt.graph.device import HostArray
from lazyckpt.graph.dtypes import DType


def as_torch(array: HostArray, dtype: DType) -> Any:
    """Shares memory with `array`, which is of `dtype`'s carrier type."""
    torch = import_extra("torch", "torch", "A torch tensor")
    return torch.from_numpy(array).view(getattr(torch, dtype.name))
