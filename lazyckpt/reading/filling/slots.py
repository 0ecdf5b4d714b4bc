"""A torch module's parameters and buffers, as places to put values. One may be on the meta device, or a DTensor.

Buffers that no checkpoint holds, such as RoPE's frequencies, have no values on the meta device, and are recomputed.
"""

import itertools
import sys
from collections.abc import Iterator
from typing import Any

from lazyckpt.architectures.names import without_wrappers
from lazyckpt.errors import RefusedError, some
from lazyckpt.graph.dtypes import DType, find_dtype
from lazyckpt.graph.node import Node
from lazyckpt.graph.regions import Shape
from lazyckpt.graph.views import concatenate, cut

_UNSET = -(2**31)


class ModuleSlot:
    """One parameter or buffer of a torch module that is to be filled. A tied one has several names."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor
        self.names: list[str] = []

    @property
    def shape(self) -> Shape:
        """The shape of the whole tensor, of which this process may hold only a shard."""
        return tuple(self.tensor.shape)

    @property
    def dtype(self) -> DType:
        import torch

        dtype = find_dtype(self.tensor.dtype)
        is_plain = type(self._local) in (torch.Tensor, torch.nn.Parameter) and self._local.layout == torch.strided
        if dtype is None or not is_plain:
            raise RefusedError(
                f"load_into: {self.names[0]} is a {type(self.tensor).__name__} of {self.tensor.dtype}. "
                "Only plain tensors and DTensors can be filled."
            )
        return dtype

    @property
    def _is_distributed(self) -> bool:
        library = sys.modules.get("torch.distributed.tensor")
        return library is not None and isinstance(self.tensor, library.DTensor)

    @property
    def _local(self) -> Any:
        return self.tensor.detach().to_local() if self._is_distributed else self.tensor

    def local_part(self, node: Node) -> Node:
        """Slices a lazy tensor to the DTensor shard that this process holds. A plain tensor stays whole."""
        if not self._is_distributed:
            return node
        for axis in range(len(self.shape)):
            stretches = list(_stretches(self._positions(axis))) or [range(0)]
            node = concatenate([cut(node, axis, stretch) for stretch in stretches], axis)
        if node.shape != self._local.shape and (node.nbytes or self._local.numel()):
            raise RefusedError(
                f"load_into: the placements of {self.names[0]} give this rank {list(node.shape)} of it, "
                f"but it holds {list(self._local.shape)}."
            )
        return node

    def _positions(self, axis: int) -> list[int]:
        """The positions along an axis that this process's shard holds, as torch itself computes them."""
        import torch
        from torch.distributed.tensor import Replicate, distribute_tensor

        placements = []
        for placement in self.tensor.placements:
            if placement.is_partial():
                raise RefusedError(f"load_into: {self.names[0]} is a sum over ranks ({placement}), and has no shard.")
            is_along_axis = not placement.is_replicate() and placement.dim % len(self.shape) == axis
            placements.append(placement if is_along_axis else Replicate())
        shape = [extent if other == axis else 1 for other, extent in enumerate(self.shape)]
        positions = torch.arange(self.shape[axis], device="cpu").reshape(shape)
        # Without a source rank, each takes its own shard, and nothing is sent.
        sharded = distribute_tensor(positions, self.tensor.device_mesh, placements, src_data_rank=None)
        return sharded.to_local().reshape(-1).tolist()

    def target_tensor(self) -> Any:
        """The torch tensor to load this process's values into: the module's own, or a new one if that is meta."""
        import torch

        local = self._local.detach()
        if not local.is_meta:
            return local
        device = self.tensor.device_mesh.device_type if self._is_distributed else _real_device()
        return torch.empty(local.shape, dtype=local.dtype, device=device)

    def fill_from(self, target: Any) -> None:
        """Swaps loaded values into a tensor on the meta device. It stays the same object, so weight ties hold."""
        import torch

        tensor = self.tensor
        if not self._local.is_meta:
            return
        if self._is_distributed:
            layout = {"shape": tensor.shape, "stride": tensor.stride()}
            target = type(tensor).from_local(target, tensor.device_mesh, tensor.placements, run_check=False, **layout)
        if isinstance(tensor, torch.nn.Parameter):
            target = torch.nn.Parameter(target, tensor.requires_grad)
        vars(target).update(vars(tensor))
        torch.utils.swap_tensors(tensor, target)  # type: ignore[no-untyped-call]


def _real_device() -> Any:
    """Where a tensor goes that was on the meta device: torch's default device, unless that is meta too."""
    import torch

    device = torch.get_default_device()
    return torch.device("cpu") if device.type == "meta" else device


def _stretches(positions: list[int]) -> Iterator[range]:
    for _, group in itertools.groupby(enumerate(positions), key=lambda pair: pair[1] - pair[0]):
        stretch = [position for _, position in group]
        yield range(stretch[0], stretch[-1] + 1)


def slots_of(module: Any) -> dict[str, ModuleSlot]:
    """By name, each parameter, and each buffer that is part of the module's state."""
    saved = {id(tensor) for tensor in module.state_dict(keep_vars=True).values()}
    buffers = [pair for pair in module.named_buffers(remove_duplicate=False) if id(pair[1]) in saved]
    by_identity: dict[int, ModuleSlot] = {}
    slots = {}
    for name, tensor in (*module.named_parameters(remove_duplicate=False), *buffers):
        slot = by_identity.setdefault(id(tensor), ModuleSlot(tensor))
        slot.names.append(without_wrappers(name))
        slots[slot.names[-1]] = slot
    return slots


def rebuild_unsaved_buffers(module: Any) -> list[str]:
    """Has a transformers model recompute non-persistent buffers. Returns warnings of any left empty."""
    import torch

    saved = {id(tensor) for tensor in module.state_dict(keep_vars=True).values()}
    buffers = module.named_buffers(remove_duplicate=False)
    empty = {name: buffer for name, buffer in buffers if buffer.is_meta and id(buffer) not in saved}
    # Each is marked first, so that one which nothing computes is known, and is put back.
    marked = [name for name, buffer in empty.items() if buffer.is_floating_point() or buffer.dtype is torch.int64]
    for name in marked:
        mark = torch.nan if empty[name].is_floating_point() else _UNSET
        _set(module, name, torch.full_like(empty[name], mark, device=_real_device()))
    for path, part, initialise in _inside_out("", module, None):
        holds_one = any(name.startswith(path) for name in marked)
        # Initialising a module would overwrite any parameter that has values.
        if initialise and holds_one and all(parameter.is_meta for parameter in part.parameters()):
            with torch.no_grad(), _real_device():
                initialise(part)
    for name in marked:
        buffer = module.get_buffer(name)
        if (buffer.isnan() if buffer.is_floating_point() else buffer == _UNSET).any():
            _set(module, name, empty[name])

    if left := some(name for name in empty if module.get_buffer(name).is_meta):
        return [f"No checkpoint holds the buffer {left}, which is still on the meta device. Give it its values."]
    return []


def _set(module: Any, name: str, buffer: Any) -> None:
    path, _, leaf = name.rpartition(".")
    setattr(module.get_submodule(path), leaf, buffer)


def _inside_out(path: str, module: Any, initialise: Any) -> Iterator[tuple[str, Any, Any]]:
    """Yields each torch submodule, children first, with its path and the `_init_weights` that applies to it."""
    if is_transformers_model(module):
        initialise = module._init_weights
    for name, child in module.named_children():
        yield from _inside_out(f"{path}{name}.", child, initialise)
    yield path, module, initialise


def uncompiled(module: Any) -> Any:
    """The module itself, or the one that `torch.compile` wrapped."""
    return getattr(module, "_orig_mod", module)


def is_transformers_model(module: Any) -> bool:
    """Whether a torch module is a transformers model, judged by its base classes."""
    return any(kind.__module__ == "transformers.modeling_utils" for kind in type(module).__mro__)
