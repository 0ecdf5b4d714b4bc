"""Buffers that no checkpoint holds, such as RoPE's frequencies. Built on the meta device, they have no values."""

from collections.abc import Iterator
from typing import Any

from lazyckpt.errors import some
from lazyckpt.reading.filling.slots import real_device

_UNSET = -(2**31)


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
        _set(module, name, torch.full_like(empty[name], mark, device=real_device()))
    for path, part, initialise in _inside_out("", module, None):
        holds_one = any(name.startswith(path) for name in marked)
        # Initialising a module would overwrite any parameter that has values.
        if initialise and holds_one and all(parameter.is_meta for parameter in part.parameters()):
            with torch.no_grad(), real_device():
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
